/* suite.c - the suite for lossy policies. CK_RUN_CASE picks a part. */
#include "tests/policy/cases.h"

Suite *kvp_policy_suite(void)
{
	Suite *suite = suite_create("policy");

	add_spec_tests(stage_case(suite, "specs"));
	add_baseline_tests(stage_case(suite, "baselines"));
	add_scissorhands_tests(stage_case(suite, "scissorhands"));
	add_snapkv_tests(stage_case(suite, "snapkv"));
	add_cascade_tests(stage_case(suite, "cascade"));
	add_fastgen_tests(stage_case(suite, "fastgen"));
	add_quantizer_tests(stage_case(suite, "quantizers"));
	add_position_tests(stage_case(suite, "positions"));
	add_scorer_tests(stage_case(suite, "scorer"));
	add_bound_tests(stage_case(suite, "bounds"));
	add_attention_tests(stage_case(suite, "attention"));
	add_lifecycle_tests(stage_case(suite, "lifecycle"));
	add_extreme_tests(stage_case(suite, "extremes"));
	add_auto_tests(stage_case(suite, "auto"));
	add_stress_tests(stage_case(suite, "stress"));
	return suite;
}
