/* slots.c - the allocator of swap space. */
#include "blockstore/slots.h"

#include <stdbool.h>

#include "tests/support/test.h"

#define NR_UNITS 5000

static bool has_hole(const unsigned char *used, uint32_t nr_units)
{
	for (uint32_t unit = 0, run = 0; unit < NR_UNITS; unit++) {
		run = used[unit] ? 0 : run + 1;
		if (run == nr_units)
			return true;
	}
	return false;
}

START_TEST(test_slots_never_overlap_and_run_out_only_when_no_hole_fits)
{
	struct {
		uint64_t first;
		uint32_t nr_units;
	} held[400] = { 0 };
	unsigned char used[NR_UNITS] = { 0 };
	struct kvp_slots slots = { 0 };
	uint64_t state = _i, nr_used = 0, nr_refused = 0;

	require_ok(kvp_slots_grow(&slots, NR_UNITS / 3));
	require_ok(kvp_slots_grow(&slots, NR_UNITS));
	for (int round = 0; round < 5000; round++) {
		uint32_t i = kvp_random_below(&state, ARRAY_SIZE(held));
		uint32_t slot_units = 1 + kvp_random_below(&state, 20);
		uint32_t wanted = 1 + kvp_random_below(&state, 8);

		kvp_slots_free(&slots, held[i].first, held[i].nr_units);
		memset(used + held[i].first, 0, held[i].nr_units);
		nr_used -= held[i].nr_units;
		held[i].nr_units =
			slot_units * kvp_slots_alloc(&slots, slot_units, wanted, &held[i].first);
		require(held[i].nr_units <= slot_units * wanted);
		require(held[i].nr_units || !has_hole(used, slot_units));
		require(held[i].first + held[i].nr_units <= NR_UNITS);
		require(!memchr(used + held[i].first, 1, held[i].nr_units));
		memset(used + held[i].first, 1, held[i].nr_units);
		nr_used += held[i].nr_units;
		nr_refused += !held[i].nr_units;
		require(nr_used == slots.nr_used);
	}
	require(nr_refused);
	kvp_slots_destroy(&slots);
}
END_TEST

START_TEST(test_a_run_passes_small_holes_for_one_that_holds_it_whole)
{
	struct kvp_slots slots = { 0 };
	uint64_t first;

	require_ok(kvp_slots_grow(&slots, 800));
	require(kvp_slots_alloc(&slots, 8, 100, &first) == 100 && first == 0);
	kvp_slots_free(&slots, 16, 8);
	kvp_slots_free(&slots, 400, 160);
	require(kvp_slots_alloc(&slots, 8, 10, &first) == 10 && first == 400);
	require(kvp_slots_alloc(&slots, 8, 30, &first) == 10 && first == 480);
	require(kvp_slots_alloc(&slots, 8, 30, &first) == 1 && first == 16);
	require(kvp_slots_alloc(&slots, 8, 30, &first) == 0);
	kvp_slots_destroy(&slots);
}
END_TEST

Suite *kvp_slots_suite(void)
{
	Suite *suite = suite_create("slots");
	TCase *tcase = test_case(suite, "slots");

	tcase_add_loop_test(tcase, test_slots_never_overlap_and_run_out_only_when_no_hole_fits, 0,
			    3);
	tcase_add_test(tcase, test_a_run_passes_small_holes_for_one_that_holds_it_whole);
	return suite;
}
