/* sweeps.c - each allocation and each I/O of each errand fails in turn. */
#include <stdio.h>

#include "tests/faults/cases.h"
#include "tests/faults/trial.h"

/* An index is WAY_INDEXES * way + errand. */
#define WAY_INDEXES 20
/* All sweeps together take as long as so many rounds of the quick ones. */
#define ALL_SWEEPS_ROUNDS 20

static const struct way {
	struct trial trial;
	const char *quick; /* the errands that every run sweeps */
} ways[] = {
	{ { .kind = RIG_CPU, .fault = FAULT_RESOURCE },
	  " open exact lossy recalling latent prefix values " },
	{ { .kind = RIG_CPU, .fault = FAULT_IO }, " open lossy outgrow prefix " },
	{ { .kind = RIG_CPU_THREAD_IO, .fault = FAULT_IO }, " exact recalling latent delete " },
	{ { .kind = RIG_CPU, .fault = FAULT_SHORT }, " outgrow " },
	{ { .kind = RIG_CPU_THREAD_IO, .fault = FAULT_SHORT }, " exact invalidate " },
	{ { .kind = RIG_CPU, .fault = FAULT_ZEROS }, " exact " },
	{ { .kind = RIG_CPU, .fault = FAULT_RESOURCE, .lasts = true }, "" },
	{ { .kind = RIG_CPU, .fault = FAULT_IO, .lasts = true }, " values " },
	{ { .kind = RIG_DEFERRED, .fault = FAULT_RESOURCE }, "" },
	{ { .kind = RIG_DEFERRED, .fault = FAULT_RESOURCE, .has_host_tier = true }, "" },
	{ { .kind = RIG_DEFERRED, .fault = FAULT_RESOURCE, .lasts = true, .has_host_tier = true },
	  "" },
	{ { .kind = RIG_DEFERRED, .fault = FAULT_IO }, "" },
	{ { .kind = RIG_CPU_THREAD_IO, .fault = FAULT_RESOURCE }, "" },
	{ { .kind = RIG_CPU_THREAD_IO, .fault = FAULT_IO, .lasts = true }, "" },
};

static bool is_quick(const struct way *way, const struct errand *errand)
{
	char word[32];

	snprintf(word, sizeof(word), " %s ", errand->name);
	return strstr(way->quick, word);
}

START_SEEDED_TEST(test_a_fault_at_any_point_is_an_error_or_a_right_result)
{
	struct trial trial = ways[_i / WAY_INDEXES].trial;

	trial.errand = &errands[_i % WAY_INDEXES];
	ck_assert_uint_gt(trial_sweep(&trial), 0);
}
END_TEST

void add_sweep_tests(TCase *tcase)
{
	const TTest *test = test_a_fault_at_any_point_is_an_error_or_a_right_result;
	const int nr_slow_rounds = (test_nr_rounds() + ALL_SWEEPS_ROUNDS - 2) / ALL_SWEEPS_ROUNDS;
	int nr_skipped = 0;

	for (int index = 0; index < WAY_INDEXES * (int)ARRAY_SIZE(ways); index++) {
		if (index % WAY_INDEXES >= nr_errands)
			continue;
		if (is_quick(&ways[index / WAY_INDEXES], &errands[index % WAY_INDEXES])) {
			test_add_seeded(tcase, test, index, index + 1);
			continue;
		}
		nr_skipped += !nr_slow_rounds;
		for (int round = 0; round < nr_slow_rounds; round++)
			tcase_add_loop_test(tcase, test, round * TEST_ROUND_INDEXES + index,
					    round * TEST_ROUND_INDEXES + index + 1);
	}
	if (nr_skipped)
		kvp_skip_tests(nr_skipped,
			       "sweeps of faults that take minutes: set KVP_TEST_LONG=2");
}
