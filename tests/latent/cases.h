/* cases.h - the parts of the latent suite. */
#ifndef KVP_TESTS_LATENT_CASES_H
#define KVP_TESTS_LATENT_CASES_H

#include "tests/latent/fixture.h"

#define AMPLE_BYTES (16 * MIB)

void add_projected_tests(TCase *tcase);
void add_latent_memory_tests(TCase *tcase);
void add_projection_file_tests(TCase *tcase);
void add_expansion_tests(TCase *tcase);
void add_goldfinch_tests(TCase *tcase);
void add_latent_stress_tests(TCase *tcase);
void add_latent_thread_tests(TCase *tcase);

static inline void add_on(TCase *tcase, const TTest *test, enum setup setup)
{
	tcase_add_loop_test(tcase, test, setup, setup + 1);
}

static inline void add_on_cpu_and_device(TCase *tcase, const TTest *test)
{
	add_on(tcase, test, SETUP_CPU);
	add_on(tcase, test, SETUP_DEVICE);
}

static inline void add_on_cuda(const TTest *test)
{
	rig_add_cuda(test, SETUP_DEVICE, SETUP_DEVICE + 1);
}

#endif
