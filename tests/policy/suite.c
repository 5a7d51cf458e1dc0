/* suite.c - the suite for lossy policies. CK_RUN_CASE picks a part. */
#include "tests/policy/cases.h"

#ifdef __SANITIZE_THREAD__
#define HUNTING_RACES true
#else
#define HUNTING_RACES false
#endif

static const struct {
	const char *name;
	void (*add_tests)(TCase *tcase);
	bool adds_no_race; /* its threads meet in no way that those of the others do not */
} parts[] = {
	{ "specs", add_spec_tests, false },
	{ "baselines", add_baseline_tests, true },
	{ "scissorhands", add_scissorhands_tests, true },
	{ "snapkv", add_snapkv_tests, true },
	{ "cascade", add_cascade_tests, true },
	{ "fastgen", add_fastgen_tests, true },
	{ "quantizers", add_quantizer_tests, true },
	{ "positions", add_position_tests, true },
	{ "scorer", add_scorer_tests, false },
	{ "bounds", add_bound_tests, true },
	{ "attention", add_attention_tests, false },
	{ "lifecycle", add_lifecycle_tests, true },
	{ "extremes", add_extreme_tests, true },
	{ "auto", add_auto_tests, false },
	{ "pressure", add_pressure_tests, true },
	{ "lag", add_lag_tests, true },
	{ "inflight", add_inflight_tests, true },
	{ "stress", add_stress_tests, false },
};

Suite *kvp_policy_suite(void)
{
	Suite *suite = suite_create("policy");
	int nr_skipped = 0;

	for (size_t i = 0; i < ARRAY_SIZE(parts); i++) {
		if (HUNTING_RACES && parts[i].adds_no_race)
			nr_skipped++;
		else
			parts[i].add_tests(stage_case(suite, parts[i].name));
	}
	if (nr_skipped)
		kvp_skip_tests(nr_skipped, "whole files of the policy suite, which are slow under "
					   "TSan and give it no further race to find");
	return suite;
}
