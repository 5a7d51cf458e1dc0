/* suite.c - the suite for lossy policies. CK_RUN_CASE picks a part. */
#include "tests/policy/cases.h"

static const struct {
	const char *name;
	void (*add_tests)(TCase *tcase);
	bool adds_no_race; /* its threads meet in no way that those of the others do not */
	const char *on_deferred; /* the name of a second run, if it has one */
} parts[] = {
	{ "specs", add_spec_tests, false, NULL },
	{ "baselines", add_baseline_tests, true, "baselines-deferred" },
	{ "scissorhands", add_scissorhands_tests, true, "scissorhands-deferred" },
	{ "snapkv", add_snapkv_tests, true, "snapkv-deferred" },
	{ "cascade", add_cascade_tests, true, "cascade-deferred" },
	{ "fastgen", add_fastgen_tests, true, "fastgen-deferred" },
	{ "pyramid", add_pyramid_tests, true, NULL },
	{ "quantizers", add_quantizer_tests, true, "quantizers-deferred" },
	{ "positions", add_position_tests, true, NULL },
	{ "scorer", add_scorer_tests, false, NULL },
	{ "bounds", add_bound_tests, true, "bounds-deferred" },
	{ "attention", add_attention_tests, false, NULL },
	{ "lifecycle", add_lifecycle_tests, true, NULL },
	{ "extremes", add_extreme_tests, true, NULL },
	{ "auto", add_auto_tests, false, "auto-deferred" },
	{ "pressure", add_pressure_tests, true, "pressure-deferred" },
	{ "lag", add_lag_tests, true, NULL },
	{ "inflight", add_inflight_tests, true, NULL },
	{ "stress", add_stress_tests, false, NULL },
};

Suite *kvp_policy_suite(void)
{
	Suite *suite = suite_create("policy");
	int nr_skipped = 0;

	for (size_t i = 0; i < ARRAY_SIZE(parts); i++) {
		if (HUNTING_RACES && parts[i].adds_no_race) {
			nr_skipped++;
			continue;
		}
		parts[i].add_tests(stage_case(suite, parts[i].name));
		/* The stress test has the device's races. */
		if (parts[i].on_deferred && HUNTING_RACES)
			nr_skipped++;
		else if (parts[i].on_deferred)
			parts[i].add_tests(stage_deferred_case(suite, parts[i].on_deferred));
	}
	if (nr_skipped)
		kvp_skip_tests(nr_skipped, "whole files of the policy suite, which are slow under "
					   "TSan and give it no further race to find");
	return suite;
}
