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

/* On the fastest kernel, and on the deferring backend with device tensors. */
static inline void add_on_cpu_and_device(TCase *tcase, const TTest *test)
{
	tcase_add_loop_test(tcase, test, SETUP_CPU, SETUP_CPU + 1);
	tcase_add_loop_test(tcase, test, SETUP_DEVICE, SETUP_DEVICE + 1);
}

#endif
