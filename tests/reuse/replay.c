/* replay.c - kvpager replay, run as a user would. */
#include <limits.h>
#include <stdio.h>
#include <unistd.h>

#include "tests/reuse/cases.h"
#include "tests/tools/child.h"

/* With room for three blocks, LRU hits 1 and then 1; knowing the future, 1 and then 3. */
static const char three_requests[] =
	"{\"input_length\": 1536, \"output_length\": 1, \"hash_ids\": [1, 2, 3]}\n"
	"{\"input_length\": 1536, \"output_length\": 1, \"hash_ids\": [1, 4, 5]}\n"
	"{\"input_length\": 1536, \"output_length\": 1, \"hash_ids\": [1, 2, 3]}\n";

static void replay(struct kvp_child *child, int status, const char *text, const char *options)
{
	char path[PATH_MAX], line[2 * PATH_MAX];
	FILE *file;

	snprintf(path, sizeof(path), "%s/replay-%d", test_dir(), getpid());
	file = fopen(path, "w");
	require(file && fputs(text, file) >= 0 && !fclose(file));
	snprintf(line, sizeof(line), "replay %s %s", path, options);
	*child = (struct kvp_child){ 0 };
	kvp_child_run(child, status, line);
	unlink(path);
}

START_TEST(test_one_capacity_gives_its_counts)
{
	struct kvp_child child;
	json_t *report;

	replay(&child, 0, three_requests, "--capacity-blocks 3 --replacement lru --json");
	report = kvp_child_json(&child);
	ck_assert_double_eq(kvp_json_number(report, "requests"), 3);
	ck_assert_double_eq(kvp_json_number(report, "blocks"), 9);
	ck_assert_double_eq(kvp_json_number(report, "hit_blocks"), 2);
	ck_assert_double_eq(kvp_json_number(report, "evictions"), 4);
	ck_assert_double_eq_tol(kvp_json_number(report, "hit_ratio"), 2.0 / 9, 1e-6);
	ck_assert_str_eq(kvp_json_text(report, "replacement"), "lru");
	json_decref(report);
	replay(&child, 0, three_requests, "--capacity-blocks 1k --block-bytes 2M");
	assert_contains(child.out, "1024 blocks (2.0 GiB), learned");
	assert_contains(child.out, "4 blocks, 44.44%");
}
END_TEST

START_TEST(test_several_capacities_are_compared_with_the_optimum)
{
	struct kvp_child child;
	json_t *report, *row;

	replay(&child, 0, three_requests, "--capacity-blocks 5,3 --block-bytes 1K --json");
	report = kvp_child_json(&child);
	ck_assert_uint_eq(json_array_size(json_object_get(report, "rows")), 2);
	row = json_array_get(json_object_get(report, "rows"), 1);
	ck_assert_double_eq(kvp_json_number(row, "capacity_bytes"), 3 * KIB);
	ck_assert_double_eq(kvp_json_number(json_object_get(row, "lru"), "hit_blocks"), 2);
	ck_assert_double_eq(kvp_json_number(json_object_get(row, "learned"), "hit_blocks"), 2);
	ck_assert_double_eq(kvp_json_number(json_object_get(row, "optimum"), "hit_blocks"), 4);
	json_decref(report);
	replay(&child, 0, three_requests, "--sweep");
	assert_contains(child.out, "blocks       lru   learned   optimum\n         1 ");
	assert_contains(child.out, "4    33.33%    33.33%    44.44%\n         8    44.44%");
}
END_TEST

START_TEST(test_lengths_alone_are_explained)
{
	static const char table[] = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
				    "2023-11-16 18:15:46,1300,5\n2023-11-16 18:15:47,1300,5\n";
	struct kvp_child child;
	json_t *report;

	replay(&child, 0, table, "--sweep");
	assert_contains(child.out, "only the lengths of prompts");
	replay(&child, 0, table, "--capacity-blocks 10 --json");
	report = kvp_child_json(&child);
	ck_assert(json_is_true(json_object_get(report, "lengths_only")));
	ck_assert_double_eq(kvp_json_number(report, "hit_blocks"), 0);
	json_decref(report);
}
END_TEST

START_TEST(test_empty_prompts_give_no_nan)
{
	struct kvp_child child;
	json_t *report;

	replay(&child, 0, "{\"input_length\": 0, \"output_length\": 1, \"hash_ids\": []}",
	       "--sweep --json");
	report = kvp_child_json(&child);
	ck_assert_double_eq(kvp_json_number(report, "unbounded_hit_ratio"), 0);
	json_decref(report);
}
END_TEST

START_TEST(test_bad_usage_and_input_name_the_cause)
{
	static const char *const cases[][2] = {
		{ "", "--capacity-blocks N, or --sweep" },
		{ "--capacity-blocks 0", "'0'" },
		{ "--capacity-blocks -5", "'-5'" },
		{ "--capacity-blocks 1.5", "'1.5'" },
		{ "--capacity-blocks 10,000", "'10,000'" },
		{ "--capacity-blocks 4,", "'4,'" },
		{ "--capacity-blocks 99999999999999999999M", "from 1 to 4294967295" },
		{ "--capacity-blocks 4 --sweep", "--sweep" },
		{ "--sweep --replacement arc", "learned" },
	};
	struct kvp_child child = { 0 };

	kvp_child_run(&child, 2, "replay --sweep");
	assert_contains(child.err, "TRACE");
	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		replay(&child, 2, three_requests, cases[i][0]);
		assert_contains(child.err, cases[i][1]);
		ck_assert_str_eq(child.out, "");
	}
	replay(&child, 2, "{\"input_length\": 1, \"hash_ids\": [1]}\n{\"input_length\": oops}\n",
	       "--sweep");
	assert_contains(child.err, "line 2");
}
END_TEST

void add_replay_tests(Suite *suite)
{
	TCase *tcase = test_case(suite, "replay");

	tcase_add_test(tcase, test_one_capacity_gives_its_counts);
	tcase_add_test(tcase, test_several_capacities_are_compared_with_the_optimum);
	tcase_add_test(tcase, test_lengths_alone_are_explained);
	tcase_add_test(tcase, test_empty_prompts_give_no_nan);
	tcase_add_test(tcase, test_bad_usage_and_input_name_the_cause);
}
