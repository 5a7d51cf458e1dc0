/* device.c - kvpager load and bench on the plug-in's device, and without one. */
#include <stdlib.h>

#include "base/util.h"
#include "tests/suites.h"
#include "tests/tools/cases.h"
#include "tests/tools/child.h"
#include "tools/load/report.h"

#define NR_DEVICE_TESTS 11
#define ON_DISK "load --json --model tiny --disk DIR --threads 2 --seconds 0 "

static struct kvp_child child;
static json_t *report;

static void release(void)
{
	json_decref(report);
	report = NULL;
	child = (struct kvp_child){ 0 };
}

static double number(const char *key)
{
	return kvp_json_number(report, key);
}

static void run(int status, const char *line)
{
	release();
	kvp_child_run(&child, status, line);
	report = kvp_child_json(&child);
}

static void load(const char *line)
{
	run(0, line);
	ck_assert_str_eq(kvp_json_text(report, "kernel"), "cuda");
	ck_assert_double_eq(number("mismatches"), 0);
	ck_assert_double_ge(number("sequences_audited"), number("sequences"));
	ck_assert_double_ge(number("verified_steps"), number("sequences"));
	ck_assert_double_gt(number("device_peak_bytes"), 0);
	ck_assert_double_le(number("device_peak_bytes"), number("device_budget_bytes"));
	ck_assert_double_le(number("resident_peak_bytes"), number("budget_bytes"));
}

START_TEST(test_oversubscribed_load_verifies_across_three_tiers)
{
	static const char *const counters[] = { "pages_offloaded", "pages_onloaded",
						"pages_spilled", "pages_faulted",
						"table_upload_bytes" };

	load(_i ? ON_DISK "--device-mem 1200K --ram 2560K --head-dim 128 --q-heads 2 --sequences 3 "
			  "--context 450 --policy auto:ratio=1.2,recall=off --audit sample" :
		  ON_DISK "--device-mem 1M --ram 1M --layers 4 --sequences 6 --context 600");
	ck_assert_double_eq(number("device_budget_bytes"), _i ? 1200 * KIB : MIB);
	ck_assert(_i || number("host_tier_bytes") > 0);
	ck_assert_double_gt(number("logical_peak_bytes"), 2 * number("device_budget_bytes"));
	for (size_t i = 0; i < ARRAY_SIZE(counters); i++)
		ck_assert_msg(number(counters[i]) > 0, "%s is 0", counters[i]);
	ck_assert_int_eq(number("pages_quantized") > 0, _i);
}
END_TEST

START_TEST(test_recall_from_the_host_tier_verifies)
{
	load("load --json --model tiny --layers 1 --device-mem 4M --sequences 1 --context 1200 "
	     "--seconds 0 --policy auto:ratio=4,tolerance=0.02");
	ck_assert_double_gt(number("pages_refaulted"), 0);
	ck_assert_double_gt(number("skipped_mass"), 0);
	ck_assert_double_eq(number("tokens_evicted"), 0);
}
END_TEST

START_TEST(test_needles_are_recalled_from_the_host_tier)
{
	run(0, "load --json --needles 3 --gap 1 --model tiny --layers 1 --context 1k --chunk 512 "
	       "--device-mem 4M --policy auto:ratio=3,tolerance=0.002");
	ck_assert_str_eq(kvp_json_text(report, "kernel"), "cuda");
	ck_assert_double_eq(number("found"), 3);
	ck_assert_double_gt(number("refault_share"), 0);
}
END_TEST

/* Sequences pass between the workers' streams. */
START_TEST(test_forks_and_truncations_stay_correct_on_several_streams)
{
	static const char *const models[] = {
		"--dtype bf16 --head-dim 21 --value-dim 11 --window 40 --full-every 2 --softcap 5",
		"--dtype f32 --policy streaming:budget=48",
		"--policy h2o:budget=64,quant=int4",
	};
	unsigned int ms = 300;
	char line[512];

	do {
		snprintf(line, sizeof(line),
			 "load --json --device-mem 8M --model tiny --sequences 4 --context 90 "
			 "--output 6 --fork-rate 0.7 --truncate-rate 0.5 --verify-rate 1 "
			 "--threads 2 --workers 2 --seconds %ums %s",
			 ms, models[_i]);
		load(line);
		ms *= 2;
	} while (number("forks") == 0 || number("truncations") + number("drafts") == 0);
	ck_assert_double_eq(number("verified_steps"), number("tokens_decoded"));
}
END_TEST

START_TEST(test_one_wrong_token_shows_in_the_devices_output)
{
	kvp_child_run(&child, 1,
		      "load --device cuda:0 --model tiny --dtype bf16 --context 1024 --sequences 1 "
		      "--seconds 0 --wrong-token");
	assert_contains(child.err, "the flat probe at position 1024");
	assert_contains(child.out, "kernel cuda");
	assert_contains(child.out, "pages offloaded");
	assert_contains(child.out, "result       FAILED");
}
END_TEST

START_TEST(test_exhausted_budgets_are_named_with_a_hint)
{
	run(1, "load --json --model tiny --device-mem 1M --ram 2M --context 2048 --seconds 0");
	assert_contains(kvp_json_text(report, "error"), "budget");
	assert_contains(child.err, "raise --device-mem or --ram");
	ck_assert_double_eq(number("mismatches"), 0);
}
END_TEST

START_TEST(test_a_device_that_does_not_exist_is_named)
{
	kvp_child_run(&child, 1, "load --model tiny --device cuda:999");
	assert_contains(child.err, "999");
	kvp_child_run(&child, 1, "bench --device cuda:999");
	assert_contains(child.err, "999");
}
END_TEST

START_TEST(test_bench_runs_every_row_and_says_if_the_device_is_emulated)
{
	static const struct {
		const char *name;
		double target;
	} expected[] = {
		{ "decode f16 1 x 256", 0.8 },
		{ "decode bf16 2 x 128", 0.8 },
		{ "quantized int4 1 x 256", 2 },
		{ "quantized int8 2 x 128", 0 },
		{ "host time f16 1 x 256", 0 },
		{ "prefill f16 32 of 1 x 256", 0 },
		{ "steps auto:ratio=5,recall=off 2 x 128", 0 },
		{ "transfer to the device", 0.85 },
		{ "transfer to the host", 0.85 },
	};
	size_t index, nr_found = 0;
	json_t *row;
	bool emulated;

	run(0, "bench --json --device cuda --rounds 1 --working-set 1M");
	emulated = strcasestr(kvp_json_text(report, "device"), "emulat");
	ck_assert_int_eq(json_is_true(json_object_get(report, "emulated")), emulated);
	ck_assert_int_eq(strstr(child.err, "figures mean nothing") != NULL, emulated);
	json_array_foreach(json_object_get(report, "rows"), index, row) {
		ck_assert_double_gt(kvp_json_number(row, "ratio"), 0);
		for (size_t i = 0; i < ARRAY_SIZE(expected); i++)
			nr_found += !strcmp(kvp_json_text(row, "name"), expected[i].name) &&
				    json_number_value(json_object_get(row, "target")) ==
					    expected[i].target;
	}
	ck_assert_uint_eq(nr_found, ARRAY_SIZE(expected));
}
END_TEST

TCase *kvp_device_case(void)
{
	const char *plugin = getenv("KVPAGER_CUDA_PLUGIN");
	TCase *tcase = tcase_create("device");

	if (!plugin || !*plugin) {
		kvp_skip_tests(NR_DEVICE_TESTS, "tools: KVPAGER_CUDA_PLUGIN is not set");
		return tcase;
	}
	kvp_tag_cuda_case(tcase, "device", "cuda");
	tcase_add_checked_fixture(tcase, NULL, release);
	tcase_add_loop_test(tcase, test_oversubscribed_load_verifies_across_three_tiers, 0, 2);
	tcase_add_loop_test(tcase, test_forks_and_truncations_stay_correct_on_several_streams, 0,
			    3);
	tcase_add_test(tcase, test_recall_from_the_host_tier_verifies);
	tcase_add_test(tcase, test_needles_are_recalled_from_the_host_tier);
	tcase_add_test(tcase, test_one_wrong_token_shows_in_the_devices_output);
	tcase_add_test(tcase, test_exhausted_budgets_are_named_with_a_hint);
	tcase_add_test(tcase, test_a_device_that_does_not_exist_is_named);
	tcase_add_test(tcase, test_bench_runs_every_row_and_says_if_the_device_is_emulated);
	return tcase;
}

START_TEST(test_a_missing_plug_in_is_a_failure_with_its_cause)
{
	setenv("KVPAGER_CUDA_PLUGIN", "no-such-folder/plugin.so", 1);
	run(1, "load --json --model tiny --device-mem 8M");
	assert_contains(kvp_json_text(report, "error"), "no-such-folder/plugin.so");
	assert_contains(child.err, "make cuda");
	kvp_child_run(&child, 1, "bench --device cuda");
	assert_contains(child.err, "make cuda");
}
END_TEST

START_TEST(test_bad_device_options_are_bad_usage)
{
	static const char *const cases[][2] = {
		{ "load --device tpu", "choose cuda or cuda:N" },
		{ "load --device cuda:-1", "choose cuda or cuda:N" },
		{ "load --device-mem 0", "--device-mem" },
		{ "load --device-mem lots", "--device-mem" },
		{ "load --device-mem 8M --kernel scalar", "--kernel is for the CPU" },
		{ "bench --device tpu", "choose cuda or cuda:N" },
		{ "bench --device cuda --disk DIR", "not for --device" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		kvp_child_run(&child, 2, cases[i][0]);
		assert_contains(child.err, cases[i][1]);
	}
}
END_TEST

START_TEST(test_a_peak_above_either_budget_fails_the_run)
{
	static struct kvp_load_run outcome = {
		.verdicts.made = { 1 },
		.final = { .budget_bytes = 5,
			   .resident_peak_bytes = 5,
			   .device_budget_bytes = 9,
			   .device_peak_bytes = 9 },
	};

	ck_assert_ptr_null(kvp_report_failure(&outcome));
	outcome.final.device_peak_bytes++;
	ck_assert_pstr_eq(kvp_report_failure(&outcome), "the pager exceeded its device budget");
	outcome.final.resident_peak_bytes++;
	ck_assert_pstr_eq(kvp_report_failure(&outcome), "the pager exceeded its RAM budget");
}
END_TEST

TCase *kvp_no_device_case(void)
{
	TCase *tcase = tcase_create("no-device");

	tcase_add_checked_fixture(tcase, NULL, release);
	tcase_add_test(tcase, test_a_missing_plug_in_is_a_failure_with_its_cause);
	tcase_add_test(tcase, test_bad_device_options_are_bad_usage);
	tcase_add_test(tcase, test_a_peak_above_either_budget_fails_the_run);
	return tcase;
}
