/* cases.h - the groups of tests that every backend runs. */
#ifndef KVP_TESTS_BACKEND_CASES_H
#define KVP_TESTS_BACKEND_CASES_H

#include <stdint.h>

#include "tests/suites.h"

struct group {
	TCase *tcase; /* NULL: the tests are only counted */
	int nr_tests;
};

void add_loop_test(struct group *group, const TTest *test, int nr_loops);

static inline void add_test(struct group *group, const TTest *test)
{
	add_loop_test(group, test, 1);
}

void add_decode_tests(struct group *group);
void add_prefill_tests(struct group *group);
void add_tile_tests(struct group *group);
void add_lane_tests(struct group *group);
void add_batch_tests(struct group *group);
void add_page_tests(struct group *group);
void add_move_tests(struct group *group);
void add_quant_tests(struct group *group);
void add_copy_tests(struct group *group);
void add_algebra_tests(struct group *group);
/* These two are for the CPU only. */
void add_widening_tests(struct group *group);
void add_sharing_tests(struct group *group);
/* These two are for devices only. */
void add_device_tests(struct group *group);
void add_small_tests(struct group *group);

/* Parts of the above that the small tests share. */
void add_round_trip_tests(struct group *group);
void check_recoding(uint8_t from, uint8_t to, uint64_t *state);

#endif
