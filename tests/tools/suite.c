/* suite.c - the suite for the kvpager command. */
#include "base/util.h"
#include "tests/suites.h"
#include "tests/tools/cases.h"

/* Only there to end a hang. */
#define TIMEOUT_SECONDS 240

Suite *kvp_tools_suite(void)
{
	TCase *cases[] = {
		kvp_options_case(),	  kvp_measures_case(),	kvp_scheduler_case(),
		kvp_verify_case(),	  kvp_loss_case(),	kvp_load_case(),
		kvp_load_failures_case(), kvp_bench_case(),	kvp_stat_case(),
		kvp_fsck_case(),	  kvp_purge_case(),	kvp_survey_case(),
		kvp_device_case(),	  kvp_no_device_case(), kvp_trace_files_case(),
		kvp_trace_load_case(),
	};
	Suite *suite = suite_create("tools");

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		tcase_set_timeout(cases[i], TIMEOUT_SECONDS);
		suite_add_tcase(suite, cases[i]);
	}
	return suite;
}
