/* main.c - run the suites, each test in a process of its own. CK_RUN_SUITE picks one. */
#include <stdio.h>
#include <stdlib.h>

#include "tests/support/rig.h"

static int nr_skipped;
static bool only_lists;

void kvp_skip_tests(int nr_tests, const char *reason)
{
	printf("SKIPPED %d: %s\n", nr_tests, reason);
	fflush(stdout);
	nr_skipped += nr_tests;
}

void kvp_tag_cuda_case(TCase *tcase, const char *name, const char *tags)
{
	tcase_set_tags(tcase, tags);
	if (only_lists)
		printf("case %s\n", name);
}

/* With --cuda-cases it names those, so that they can be run side by side. */
int main(int argc, char **argv)
{
	SRunner *runner;
	int nr_run, nr_failed;

	only_lists = argc == 2 && !strcmp(argv[1], "--cuda-cases");
	/* Only a hang should time out, however slow the machine or the sanitizer. */
	setenv("CK_DEFAULT_TIMEOUT", "240", 0);
	runner = srunner_create(kvp_page_suite());
	srunner_add_suite(runner, kvp_rope_suite());
	srunner_add_suite(runner, kvp_summaries_suite());
	kvp_add_backend_suites(runner);
	srunner_add_suite(runner, kvp_slots_suite());
	srunner_add_suite(runner, kvp_swap_suite());
	srunner_add_suite(runner, kvp_reuse_suite());
	srunner_add_suite(runner, kvp_store_suite());
	srunner_add_suite(runner, kvp_arguments_suite());
	srunner_add_suite(runner, kvp_sequence_suite());
	srunner_add_suite(runner, kvp_attend_suite());
	srunner_add_suite(runner, kvp_reclaim_suite());
	srunner_add_suite(runner, kvp_pin_suite());
	srunner_add_suite(runner, kvp_failure_suite());
	srunner_add_suite(runner, kvp_stress_suite());
	srunner_add_suite(runner, kvp_tiers_suite());
	srunner_add_suite(runner, kvp_prefix_suite());
	srunner_add_suite(runner, kvp_blocks_suite());
	srunner_add_suite(runner, kvp_native_suite());
	srunner_add_suite(runner, kvp_cuda_suite());
	srunner_add_suite(runner, kvp_policy_suite());
	srunner_add_suite(runner, kvp_recall_suite());
	srunner_add_suite(runner, kvp_latent_suite());
	srunner_add_suite(runner, kvp_faults_suite());
	srunner_add_suite(runner, kvp_scale_suite());
	srunner_add_suite(runner, kvp_tools_suite());
	srunner_add_suite(runner, kvp_daemon_suite());
	srunner_add_suite(runner, kvp_resp_suite());
	srunner_add_suite(runner, kvp_remote_suite());
	rig_report_skips();
	if (only_lists) {
		srunner_free(runner);
		return 0;
	}
	srunner_run_all(runner, CK_ENV);
	nr_run = srunner_ntests_run(runner);
	nr_failed = srunner_ntests_failed(runner);
	srunner_free(runner);
	printf("%d passed, %d failed, %d skipped\n", nr_run - nr_failed, nr_failed, nr_skipped);
	return nr_failed || !nr_run;
}
