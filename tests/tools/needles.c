/* needles.c - kvpager load --needles, end to end. */
#include <signal.h>
#include <stdio.h>

#include "base/util.h"
#include "tests/latent/fixture.h"
#include "tests/tools/cases.h"
#include "tests/tools/child.h"

#define SMALL "load --needles 8 --model tiny --head-dim 64 --context 4k --threads 2 "
#define NR_QUESTIONS 16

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

static double part(const char *key, const char *member)
{
	return kvp_json_number(json_object_get(report, key), member);
}

static void search(int status, const char *options)
{
	char line[PATH_MAX + 512];

	release();
	snprintf(line, sizeof(line), SMALL "--json %s", options);
	kvp_child_run(&child, status, line);
	report = kvp_child_json(&child);
	ck_assert_int_eq(json_is_true(json_object_get(report, "ok")), !status);
	ck_assert_double_le(number("resident_peak_bytes"), number("budget_bytes"));
}

START_TEST(test_exact_attention_finds_all_and_reads_all)
{
	const json_t *by_depth;

	search(0, _i ? "--gap 0 --context 2k --ram 6M --disk DIR --policy "
		       "auto:ratio=20,tolerance=0 --chunk 2k" :
		       "--gap 0 --context 2k --ram 1M --disk DIR --dtype f32");
	by_depth = json_object_get(report, "recall_by_depth");
	ck_assert_double_eq(number("found"), NR_QUESTIONS);
	ck_assert_uint_eq(json_array_size(by_depth), 8);
	for (size_t i = 0; i < 8; i++)
		ck_assert_double_eq(json_number_value(json_array_get(by_depth, i)), 1);
	ck_assert_double_lt(part("ordinary_error", "p90"), 1e-3);
	ck_assert_double_gt(number("verified_steps"), NR_QUESTIONS);
	/* Some of what a ratio lets go of may still be in RAM that nothing else wants. */
	ck_assert_double_le(number("read_share"), 1.1);
	ck_assert(_i || number("read_share") > 0.9);
}
END_TEST

START_TEST(test_eviction_loses_the_needles)
{
	search(0, _i ? "--gap 0 --policy auto:ratio=30,recall=off --disk DIR" :
		       "--gap 0 --policy streaming:ratio=10");
	ck_assert_double_eq(number("exact_found"), NR_QUESTIONS);
	ck_assert_double_le(number("recall"), 0.25);
	ck_assert_double_gt(number("tokens_evicted"), 0);
}
END_TEST

START_TEST(test_recall_finds_them_and_reads_only_a_part)
{
	search(0, "--policy auto:ratio=8 --ram 8M --disk DIR --chunk 4k --gap 1");
	ck_assert_double_ge(number("recall"), 0.85);
	ck_assert_double_ge(number("compression"), 8);
	ck_assert_double_gt(number("read_share"), 0);
	ck_assert_double_lt(number("read_share"), 0.9);
	ck_assert_double_gt(number("skipped_mass"), 0);
	/* The counters are of the timed steps, without the prompt and the checks. */
	ck_assert_double_eq(number("recall_tokens"), 16);
	ck_assert_double_eq(part("attention_ms", "count"), 16);
	ck_assert_double_lt(16 * number("read_bytes_per_step"), number("disk_read_bytes"));
}
END_TEST

START_TEST(test_seed_decides_the_needles_and_angles_may_hide_them)
{
	double weight;

	search(0, "--margin angle --gap 0 --seed 5");
	weight = part("needle_weight", "mean");
	ck_assert_double_lt(number("exact_recall"), 1);
	ck_assert_double_eq(number("recall"), number("exact_recall"));
	search(0, "--margin angle --gap 0 --seed 5 --chunk 4k --policy quest:budget=64,dense=1");
	ck_assert_double_eq(part("needle_weight", "mean"), weight);
	search(0, "--margin angle --gap 0 --seed 6");
	ck_assert_double_ne(part("needle_weight", "mean"), weight);
}
END_TEST

START_TEST(test_latent_tokens_are_no_mismatch)
{
	struct rig_model tiny = fixture_model(2, KVP_F16);
	struct projections *made = projections_create(&tiny, "cskv", 32, 24);
	char options[PATH_MAX + 256];

	snprintf(options, sizeof(options), "--head-dim 32 --context 256 --gap 0 --policy %s",
		 fixture_policy(made, "").text);
	search(0, options);
	projections_free(made);
	ck_assert_double_gt(number("verified_steps"), 8);
}
END_TEST

START_TEST(test_one_wrong_token_fails_the_run)
{
	static const char *const policies[] = { "exact", "auto:ratio=8 --disk DIR",
						"streaming:budget=64,quant=int4" };
	char options[128];

	snprintf(options, sizeof(options),
		 "--context 1k --chunk 1k --gap 0 --wrong-token --policy %s", policies[_i]);
	search(1, options);
	ck_assert_double_gt(number("mismatches"), 0);
	assert_contains(child.err, "position 1023 reads back changed");
}
END_TEST

START_TEST(test_report_and_a_lack_of_room_are_in_words)
{
	kvp_child_run(&child, 0, SMALL "--context 512 --quiet");
	assert_contains(child.out, "100.0%: 16 of 16 questions");
	assert_contains(child.out, "result       ok\n");
	ck_assert_str_eq(child.err, "");
	search(1, "--ram 1M");
	assert_contains(child.err, "add --disk DIR");
	ck_assert(json_is_null(json_object_get(report, "recall")));
}
END_TEST

START_TEST(test_signal_ends_the_search_with_a_report)
{
	kvp_child_start(&child, SMALL "--json --needles 256 --gap 1k --margin angle");
	kvp_child_await(&child, "decode ");
	ck_assert(!kill(child.pid, SIGINT));
	kvp_child_finish(&child, 0);
	report = kvp_child_json(&child);
	ck_assert(json_is_true(json_object_get(report, "interrupted")));
	ck_assert_double_lt(number("questions"), 512);
}
END_TEST

START_TEST(test_options_that_make_no_sense_are_refused)
{
	static const char *const cases[][2] = {
		{ "load --needles 0", "--needles" },
		{ SMALL "--sequences 2", "--sequences" },
		{ SMALL "--seconds 1", "--seconds" },
		{ SMALL "--needles 257", "--context of at least 4112" },
		{ SMALL "--context 100", "--context" },
		{ SMALL "--margin wide", "angle" },
		{ SMALL "--window 100", "--window 0" },
		{ SMALL "--value-dim 8", "at least 32" },
		{ SMALL "--policy auto:recall=on", "a disk" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		kvp_child_run(&child, 2, cases[i][0]);
		assert_contains(child.err, cases[i][1]);
	}
}
END_TEST

TCase *kvp_needles_case(void)
{
	TCase *tcase = tcase_create("needles");

	tcase_add_checked_fixture(tcase, NULL, release);
	tcase_add_loop_test(tcase, test_exact_attention_finds_all_and_reads_all, 0, 2);
	tcase_add_loop_test(tcase, test_eviction_loses_the_needles, 0, 2);
	tcase_add_test(tcase, test_recall_finds_them_and_reads_only_a_part);
	tcase_add_test(tcase, test_seed_decides_the_needles_and_angles_may_hide_them);
	tcase_add_test(tcase, test_latent_tokens_are_no_mismatch);
	tcase_add_loop_test(tcase, test_one_wrong_token_fails_the_run, 0, 3);
	tcase_add_test(tcase, test_report_and_a_lack_of_room_are_in_words);
	tcase_add_test(tcase, test_signal_ends_the_search_with_a_report);
	tcase_add_test(tcase, test_options_that_make_no_sense_are_refused);
	return tcase;
}
