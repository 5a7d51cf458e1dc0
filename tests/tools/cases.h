/* cases.h - the test cases of the tools suite. */
#ifndef KVP_TESTS_TOOLS_CASES_H
#define KVP_TESTS_TOOLS_CASES_H

#include <check.h>

TCase *kvp_options_case(void);
TCase *kvp_measures_case(void);
TCase *kvp_scheduler_case(void);
TCase *kvp_verify_case(void);
TCase *kvp_loss_case(void);
TCase *kvp_load_case(void);
TCase *kvp_load_failures_case(void);
TCase *kvp_haystack_case(void);
TCase *kvp_needles_case(void);
TCase *kvp_trace_files_case(void);
TCase *kvp_trace_load_case(void);
TCase *kvp_crowd_case(void);
TCase *kvp_crowd_checks_case(void);
TCase *kvp_bench_case(void);
TCase *kvp_stat_case(void);
TCase *kvp_fsck_case(void);
TCase *kvp_purge_case(void);
TCase *kvp_survey_case(void);
TCase *kvp_device_case(void);
TCase *kvp_no_device_case(void);

#endif
