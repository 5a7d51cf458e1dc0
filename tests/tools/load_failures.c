/* load_failures.c - kvpager load, end to end, when it must fail. */
#include "base/util.h"
#include "tests/tools/cases.h"
#include "tests/tools/child.h"

#define FOUR_MIB_LOAD "load --model tiny --sequences 8 --context 1024 --seconds 0 --ram 1M"

/* The run failed for lack of room, but all that the pager had accepted is intact. */
static void check_refusal(const struct kvp_child *child, const char *cause)
{
	json_t *report = kvp_child_json(child);

	ck_assert(json_is_false(json_object_get(report, "ok")));
	assert_contains(kvp_json_text(report, "error"), cause);
	assert_contains(child->err, cause);
	ck_assert_double_gt(kvp_json_number(report, "sequences_audited"), 0);
	ck_assert_double_eq(kvp_json_number(report, "mismatches"), 0);
	json_decref(report);
}

START_TEST(test_exhausted_budget_is_named_with_a_hint)
{
	struct kvp_child child = { 0 };

	kvp_child_run(&child, 1, FOUR_MIB_LOAD " --json");
	check_refusal(&child, "budget");
	assert_contains(child.err, "take 4.0 MiB; add --disk DIR");

	kvp_child_run(&child, 1, FOUR_MIB_LOAD);
	assert_contains(child.out, "result       FAILED");
}
END_TEST

START_TEST(test_budget_exhausted_while_decoding_leaves_the_batch_intact)
{
	struct kvp_child child = { 0 };

	kvp_child_run(
		&child, 1,
		"load --json --model llama-3-8b --layers 2 --q-heads 8 --ram 4M --sequences 4 "
		"--context 32 --output 1M --seconds 1h");
	check_refusal(&child, "cannot decode");
}
END_TEST

START_TEST(test_full_swap_is_named_with_a_hint)
{
	struct kvp_child child = { 0 };

	kvp_child_run(&child, 1, FOUR_MIB_LOAD " --json --disk DIR --disk-size 1M");
	check_refusal(&child, "disk");
	assert_contains(child.err, "raise --disk-size");
}
END_TEST

START_TEST(test_disk_that_refuses_writes_fails_the_run_cleanly)
{
	struct kvp_child child = { .max_file_bytes = MIB };

	kvp_child_run(&child, 1, FOUR_MIB_LOAD " --json --disk DIR");
	check_refusal(&child, "file size limit");
}
END_TEST

START_TEST(test_one_wrong_token_fails_the_run)
{
	struct kvp_child child = { 0 };
	json_t *report;

	kvp_child_run(&child, 1,
		      _i ? FOUR_MIB_LOAD " --json --disk DIR --wrong-token" :
			   "load --json --model tiny --context 1024 --sequences 2 --output 1 "
			   "--seconds 0 --wrong-token");
	report = kvp_child_json(&child);
	ck_assert_double_ge(kvp_json_number(report, "mismatches"), 2);
	assert_contains(child.err, "the flat probe at position 1024");
	assert_contains(child.err, "sequence 0, layer 1, KV head 1: the value at position 1023");
	json_decref(report);
}
END_TEST

START_TEST(test_one_wrong_token_fails_a_lossy_run)
{
	struct kvp_child child = { 0 };

	kvp_child_run(&child, 1,
		      "load --policy keep:quant=int4,residual=0 --model tiny --context 260 "
		      "--sequences 1 --seconds 0 --wrong-token");
	assert_contains(child.err, "KV head 1: the value at position 259 is further off");
	kvp_child_run(&child, 1,
		      "load --policy zipcache --model tiny --context 300 --sequences 1 --seconds 0 "
		      "--wrong-token");
	assert_contains(child.err, "KV head 1: the value at position 299 is further off");
}
END_TEST

TCase *kvp_load_failures_case(void)
{
	TCase *tcase = tcase_create("load-failures");

	tcase_add_test(tcase, test_exhausted_budget_is_named_with_a_hint);
	tcase_add_test(tcase, test_budget_exhausted_while_decoding_leaves_the_batch_intact);
	tcase_add_test(tcase, test_full_swap_is_named_with_a_hint);
	tcase_add_test(tcase, test_disk_that_refuses_writes_fails_the_run_cleanly);
	/* Once in a sequence that ends during the run, once in one that is left at the end. */
	tcase_add_loop_test(tcase, test_one_wrong_token_fails_the_run, 0, 2);
	tcase_add_test(tcase, test_one_wrong_token_fails_a_lossy_run);
	return tcase;
}
