/* bench.c - kvpager bench, end to end. Its figures are not judged here, only its report. */
#include <signal.h>

#include "tests/support/test.h"
#include "tests/tools/cases.h"
#include "tests/tools/stock.h"
#include "tools/bench/decoder.h"
#include "tools/bench/fio.h"
#include "tools/bench/values.h"
#include "tools/process.h"

START_TEST(test_rows_name_their_baseline_ratio_and_target)
{
	struct kvp_child child = { 0 };
	json_t *report, *rows, *row;

	kvp_child_run(&child, 0, "bench --json --rounds 1 --working-set 1M --only 4k,");
	report = kvp_child_json(&child);
	rows = json_object_get(report, "rows");
	ck_assert_uint_eq(json_array_size(rows), 11);
	row = json_array_get(rows, 0);
	ck_assert_str_eq(kvp_json_text(row, "name"), "decode f16 4k, 1 thread");
	ck_assert_str_eq(kvp_json_text(row, "baseline"), "memory read bandwidth");
	ck_assert_double_eq_tol(kvp_json_number(row, "target"), 0.8, 1e-3);
	ck_assert_double_eq_tol(kvp_json_number(row, "ratio") *
					kvp_json_number(row, "baseline_gb_per_s") /
					kvp_json_number(row, "gb_per_s"),
				1, 1e-2);
	ck_assert(json_is_null(json_object_get(json_array_get(rows, 2), "target")));
	json_decref(report);
}
END_TEST

START_TEST(test_swap_races_fio_or_says_that_it_is_missing)
{
	static const char *const names[] = { "swap spill", "swap restore", "swap streaming" };
	const char *obstacle = kvp_fio_obstacle();
	struct kvp_child child = { 0 };
	char command[128];
	json_t *report, *row;

	snprintf(command, sizeof(command),
		 "bench --json --rounds 1 --working-set 1M --disk DIR --only %s",
		 names[_i] + strlen("swap "));
	kvp_child_run(&child, 0, command);
	report = kvp_child_json(&child);
	row = json_array_get(json_object_get(report, "rows"), 0);
	assert_contains(kvp_json_text(row, "name"), names[_i]);
	assert_contains(kvp_json_text(row, "baseline"), "fio");
	if (obstacle) {
		ck_assert_str_eq(kvp_json_text(row, "skipped"), obstacle);
	} else {
		ck_assert_double_gt(kvp_json_number(row, "ratio"), 0);
		assert_contains(kvp_json_text(row, "note"), "at depth");
	}
	json_decref(report);
}
END_TEST

/* The rows fail unless others were spilled and the running sequence was not. */
START_TEST(test_a_running_sequence_is_timed_beside_spills)
{
	struct kvp_child child = { 0 };
	json_t *report, *rows, *row;
	size_t index;

	kvp_child_run(&child, 0, "bench --json --rounds 1 --working-set 1M --only p99 --disk DIR");
	report = kvp_child_json(&child);
	rows = json_object_get(report, "rows");
	ck_assert_uint_eq(json_array_size(rows), 4);
	json_array_foreach(rows, index, row) {
		ck_assert_str_eq(kvp_json_text(row, "baseline"), "undisturbed p99");
		ck_assert_double_eq(kvp_json_number(row, "target"), 0.5);
		ck_assert_double_gt(kvp_json_number(row, "ratio"), 0);
		assert_contains(kvp_json_text(row, "note"), "100 steps, spills at");
	}
	json_decref(report);
}
END_TEST

START_TEST(test_a_row_that_needs_a_disk_says_so)
{
	static const char *const commands[] = { "bench --only swap", "bench --only recall",
						"bench --only store" };
	struct kvp_child child = { 0 };

	kvp_child_run(&child, 0, commands[_i]);
	assert_contains(child.out, "skipped: it needs --disk");
	ck_assert_ptr_null(strstr(child.err, "measuring"));
	ck_assert_int_eq(!strstr(child.out, "swap restore"), _i != 0);
}
END_TEST

START_TEST(test_recall_races_exact_streaming)
{
	struct kvp_child child = { 0 };
	json_t *report, *row;

	kvp_child_run(&child, 0,
		      "bench --json --rounds 1 --working-set 4M --only recall --disk DIR");
	report = kvp_child_json(&child);
	ck_assert_uint_eq(json_array_size(json_object_get(report, "rows")), 2);
	row = json_array_get(json_object_get(report, "rows"), 0);
	ck_assert_str_eq(kvp_json_text(row, "name"), "recall attention 10x 1k");
	ck_assert_str_eq(kvp_json_text(row, "baseline"), "exact streaming");
	ck_assert_double_eq(kvp_json_number(row, "target"), 3);
	ck_assert_double_gt(kvp_json_number(row, "ratio"), 0);
	assert_contains(kvp_json_text(row, "note"), "of what is spilled");
	json_decref(report);
}
END_TEST

START_TEST(test_the_store_races_fio_or_says_that_it_is_missing)
{
	struct kvp_child child = { 0 };
	json_t *report, *row;

	if (_i)
		ck_assert(!setenv("PATH", "/nonexistent", 1));
	kvp_child_run(&child, 0,
		      _i ? "bench --json --only 256K --disk DIR" :
			   "bench --json --rounds 1 --working-set 1M --only 1M --disk DIR");
	report = kvp_child_json(&child);
	ck_assert_uint_eq(json_array_size(json_object_get(report, "rows")), 2);
	row = json_array_get(json_object_get(report, "rows"), 1);
	ck_assert_str_eq(kvp_json_text(row, "name"), _i ? "store write 256K" : "store write 1M");
	if (!_i && !kvp_fio_obstacle()) {
		ck_assert_double_gt(kvp_json_number(row, "ratio"), 0);
		assert_contains(kvp_json_text(row, "note"), "fio's");
	} else {
		ck_assert_str_eq(kvp_json_text(row, "skipped"),
				 _i ? "fio is not on the PATH" : kvp_fio_obstacle());
		ck_assert(json_is_null(json_object_get(row, "ratio")));
	}
	json_decref(report);
}
END_TEST

START_TEST(test_reopening_is_measured_on_a_store_of_its_own)
{
	struct stock *stock = stock_filled();
	struct stock_bytes before = stock_read_file(stock);

	stock_run(stock, 0, "bench --rounds 1 --working-set 1M --only reopen --disk");
	assert_contains(stock->child.out, "2048 blocks of 4 KiB");
	stock_require_unchanged(stock, before);
	stock_destroy(stock);
}
END_TEST

START_TEST(test_a_store_of_its_own_is_measured_at_two_sizes)
{
	static const char *const names[] = { "scale disk: put", "scale disk: get",
					     "scale disk: restart" };
	struct stock *stock = stock_filled();
	struct stock_bytes before = stock_read_file(stock);
	json_t *report, *rows, *row;
	size_t index;

	stock_run(stock, 0, "bench --json --rounds 1 --working-set 1M --only disk: --disk");
	report = kvp_child_json(&stock->child);
	rows = json_object_get(report, "rows");
	ck_assert_uint_eq(json_array_size(rows), ARRAY_SIZE(names));
	json_array_foreach(rows, index, row) {
		ck_assert_str_eq(kvp_json_text(row, "name"), names[index]);
		ck_assert_double_gt(kvp_json_number(row, "ratio"), 0);
		assert_contains(kvp_json_text(row, "note"), "2560; ");
	}
	json_decref(report);
	stock_require_unchanged(stock, before);
	stock_destroy(stock);
}
END_TEST

START_TEST(test_an_interrupted_bench_removes_its_store)
{
	struct kvp_child child = { 0 };

	kvp_child_start(&child, "bench --rounds 10000 --working-set 1M --only reopen --disk DIR");
	kvp_child_await(&child, "measuring");
	ck_assert(!kill(child.pid, SIGINT));
	kvp_child_finish(&child, 1);
	assert_contains(child.err, "interrupted");
}
END_TEST

START_TEST(test_lossy_policies_have_rows)
{
	struct kvp_child child = { 0 };

	kvp_child_run(&child, 0, "bench --rounds 1 --working-set 1M --only 4k/f16");
	assert_contains(child.out, "quantized int4 4k/f16");
	kvp_child_run(&child, 0, "bench --rounds 1 --working-set 1M --only snapkv");
	assert_contains(child.out, "attention alone");
}
END_TEST

START_TEST(test_the_daemon_races_redis_or_says_that_it_is_missing)
{
	struct kvp_child child = { 0 };
	char path[PATH_MAX];
	json_t *report, *rows, *row;
	bool has_peer;
	size_t index;

	if (_i)
		ck_assert(!setenv("PATH", "/nonexistent", 1));
	has_peer = kvp_program_find("redis-server", false, path) ||
		   kvp_program_find("valkey-server", false, path);
	kvp_child_run(&child, 0, "bench --json --rounds 1 --working-set 1M --only x16");
	report = kvp_child_json(&child);
	rows = json_object_get(report, "rows");
	ck_assert_uint_eq(json_array_size(rows), 5);
	ck_assert_str_eq(kvp_json_text(json_array_get(rows, 0), "name"), "daemon get 64K x16");
	json_array_foreach(rows, index, row) {
		ck_assert_double_eq(kvp_json_number(row, "target"), index ? 1 : 2);
		if (has_peer)
			ck_assert_double_gt(kvp_json_number(row, "ratio"), 0);
		else
			assert_contains(kvp_json_text(row, "skipped"), "neither redis-server nor");
	}
	json_decref(report);
}
END_TEST

/* _i: the pages are quantized. */
START_TEST(test_attention_is_checked_before_it_is_timed)
{
	const struct kvp_decoder_spec spec = { KVP_BF16, _i ? "keep:quant=int4" : NULL, 1, 1024,
					       1,	 .clock_ns = kvp_now_ns };
	struct kvp_decoder decoder;
	uint64_t bytes, elapsed_ns;

	require_ok(kvp_decoder_open(&decoder, NULL, &spec));
	require_ok(kvp_decoder_run(&decoder, 1, KVP_MASS_NONE, 1, &bytes, &elapsed_ns));
	require_ok(kvp_decoder_check(&decoder));
	/* As if the kernel had left out the last page. */
	decoder.spec.nr_tokens -= 32;
	require_error(kvp_decoder_check(&decoder), -EIO, "attention is wrong");
	decoder.spec = spec;
	decoder.output[31 * KVP_DECODER_DIM] = UINT16_MAX;
	require_error(kvp_decoder_check(&decoder), -EIO, "head 31 is off by inf");
	kvp_decoder_close(&decoder);
}
END_TEST

START_TEST(test_a_raced_value_must_be_its_keys_own)
{
	struct kvp_bench_values values;
	char name[KVP_BENCH_KEY_BYTES], *bytes;
	uint32_t key;

	require_ok(kvp_bench_values_init(&values, 16 * KIB, 100, 1));
	bytes = kvp_bench_values_buffer(&values, 0);
	key = kvp_bench_values_draw(&values, 0, true, name);
	require_ok(kvp_bench_values_check(&values, 0, key));
	require_error(kvp_bench_values_check(&values, 0, key + 1), -EIO, "other bytes");
	bytes[8 * KIB] ^= 1;
	require_error(kvp_bench_values_check(&values, 0, key), -EIO, "other bytes");
	bytes[8 * KIB] ^= 1;
	values.thorough = true;
	require_ok(kvp_bench_values_check(&values, 0, key));
	bytes[5000] ^= 1;
	require_error(kvp_bench_values_check(&values, 0, key), -EIO, "other bytes");
	kvp_bench_values_destroy(&values);
}
END_TEST

START_TEST(test_bad_usage_names_the_choices)
{
	struct kvp_child child = { 0 };

	kvp_child_run(&child, 2, "bench --only nothing");
	assert_contains(child.err, "names begin with decode");
	kvp_child_run(&child, 2, "bench --working-set 1M --kernel neon");
	assert_contains(child.err, "auto, scalar or avx2");
	kvp_child_run(&child, 2, "bench --only ggml --ggml DIR");
	assert_contains(child.err, "cannot load ggml");
}
END_TEST

TCase *kvp_bench_case(void)
{
	TCase *tcase = tcase_create("bench");

	tcase_add_test(tcase, test_rows_name_their_baseline_ratio_and_target);
	tcase_add_loop_test(tcase, test_swap_races_fio_or_says_that_it_is_missing, 0, 3);
	tcase_add_test(tcase, test_a_running_sequence_is_timed_beside_spills);
	tcase_add_loop_test(tcase, test_a_row_that_needs_a_disk_says_so, 0, 3);
	tcase_add_test(tcase, test_recall_races_exact_streaming);
	tcase_add_loop_test(tcase, test_the_store_races_fio_or_says_that_it_is_missing, 0, 2);
	tcase_add_test(tcase, test_reopening_is_measured_on_a_store_of_its_own);
	tcase_add_test(tcase, test_a_store_of_its_own_is_measured_at_two_sizes);
	tcase_add_test(tcase, test_an_interrupted_bench_removes_its_store);
	tcase_add_test(tcase, test_lossy_policies_have_rows);
	tcase_add_loop_test(tcase, test_the_daemon_races_redis_or_says_that_it_is_missing, 0, 2);
	tcase_add_loop_test(tcase, test_attention_is_checked_before_it_is_timed, 0, 2);
	tcase_add_test(tcase, test_a_raced_value_must_be_its_keys_own);
	tcase_add_test(tcase, test_bad_usage_names_the_choices);
	return tcase;
}
