/* suite.c - the suite for the kvpager command. */
#include <stdbool.h>

#include "base/util.h"
#include "tests/suites.h"
#include "tests/tools/cases.h"

/* Only there to end a hang. */
#define TIMEOUT_SECONDS 240

static const struct {
	TCase *(*make)(void);
	bool adds_no_race; /* its threads meet in no way that those of the others do not */
} parts[] = {
	{ kvp_options_case, true },	   { kvp_measures_case, false },
	{ kvp_scheduler_case, false },	   { kvp_verify_case, false },
	{ kvp_loss_case, true },	   { kvp_load_case, false },
	{ kvp_load_failures_case, false }, { kvp_bench_case, true },
	{ kvp_stat_case, true },	   { kvp_fsck_case, false },
	{ kvp_purge_case, true },	   { kvp_survey_case, true },
	{ kvp_device_case, false },	   { kvp_no_device_case, false },
	{ kvp_trace_files_case, true },	   { kvp_trace_load_case, false },
	{ kvp_crowd_case, false },	   { kvp_crowd_checks_case, true },
	{ kvp_haystack_case, true },	   { kvp_needles_case, true },
};

Suite *kvp_tools_suite(void)
{
	Suite *suite = suite_create("tools");
	int nr_skipped = 0;

	for (size_t i = 0; i < ARRAY_SIZE(parts); i++) {
		TCase *tcase;

		if (HUNTING_RACES && parts[i].adds_no_race) {
			nr_skipped++;
			continue;
		}
		tcase = parts[i].make();
		tcase_set_timeout(tcase, TIMEOUT_SECONDS);
		suite_add_tcase(suite, tcase);
	}
	if (nr_skipped)
		kvp_skip_tests(nr_skipped, "whole files of the tools suite, which give TSan no "
					   "further race to find");
	return suite;
}
