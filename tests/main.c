/* main.c - run the suites, each test in a process of its own. CK_RUN_SUITE picks one. */
#include <stdlib.h>

#include "tests/suites.h"

int main(void)
{
	SRunner *runner;
	int status;

	/* Only a hang should time out, however slow the machine or the sanitizer. */
	setenv("CK_DEFAULT_TIMEOUT", "240", 0);
	runner = srunner_create(kvp_page_suite());
	srunner_add_suite(runner, kvp_attention_suite());
	srunner_add_suite(runner, kvp_slots_suite());
	srunner_add_suite(runner, kvp_swap_suite());
	srunner_add_suite(runner, kvp_arguments_suite());
	srunner_add_suite(runner, kvp_sequence_suite());
	srunner_add_suite(runner, kvp_attend_suite());
	srunner_add_suite(runner, kvp_reclaim_suite());
	srunner_add_suite(runner, kvp_pin_suite());
	srunner_add_suite(runner, kvp_failure_suite());
	srunner_add_suite(runner, kvp_stress_suite());
	srunner_add_suite(runner, kvp_tools_suite());
	srunner_run_all(runner, CK_ENV);
	status = srunner_ntests_failed(runner) || !srunner_ntests_run(runner);
	srunner_free(runner);
	return status;
}
