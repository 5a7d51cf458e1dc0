/* trace_load.c - kvpager load --trace, end to end, on generated conversations. */
#include <stdarg.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "blockstore/store/store.h"
#include "tests/support/test.h"
#include "tests/tools/cases.h"
#include "tests/tools/child.h"
#include "tools/replay/simulate.h"

#define NR_CONVERSATIONS 200
#define MAX_TURN_BLOCKS 40

static char trace_path[256], store_dir[256], store_path[300];

static void name_files(void)
{
	snprintf(trace_path, sizeof(trace_path), "%s/trace-%d", test_dir(), getpid());
	snprintf(store_dir, sizeof(store_dir), "%s/trace-store-%d", test_dir(), getpid());
	snprintf(store_path, sizeof(store_path), "%s/" KVP_STORE_FILE, store_dir);
}

static void remove_files(void)
{
	unlink(trace_path);
	unlink(store_path);
	require(!rmdir(store_dir) || errno == ENOENT);
}

/* All share a system prompt. A third ask once; the others go on, and each turn ends mid-block. */
static void write_conversations(uint32_t nr_requests, uint64_t seed)
{
	struct {
		uint32_t number, nr_blocks;
	} open[NR_CONVERSATIONS] = { 0 };
	FILE *file = fopen(trace_path, "we");
	uint64_t random = kvp_mix64(seed);

	require(file);
	for (uint32_t i = 0; i < nr_requests; i++) {
		uint32_t at = kvp_random_below(&random, NR_CONVERSATIONS), number = i, nr_blocks;

		if (!kvp_random_below(&random, 3)) {
			nr_blocks = 2 + kvp_random_below(&random, 12);
		} else {
			if (!open[at].nr_blocks || open[at].nr_blocks > MAX_TURN_BLOCKS) {
				open[at].number = i;
				open[at].nr_blocks = 10;
			}
			number = open[at].number;
			nr_blocks = open[at].nr_blocks += 1 + kvp_random_below(&random, 3);
		}
		fprintf(file,
			"{\"timestamp\": %u, \"input_length\": %u, \"output_length\": 9, "
			"\"hash_ids\": [0",
			i, nr_blocks * 512 - 100);
		for (uint32_t depth = 1; depth < nr_blocks - 1; depth++)
			fprintf(file, ", \"%u/%u\"", number, depth);
		fprintf(file, ", \"end of %u\"]}\n", i);
	}
	require(!fclose(file));
}

static void write_text(const char *text)
{
	FILE *file = fopen(trace_path, "we");

	require(file && fputs(text, file) >= 0 && !fclose(file));
}

__attribute__((format(printf, 3, 4))) static void run(struct kvp_child *child, int status,
						      const char *format, ...)
{
	char line[1024];
	int len = snprintf(line, sizeof(line), "load --trace %s ", trace_path);
	va_list args;

	va_start(args, format);
	vsnprintf(line + len, sizeof(line) - len, format, args);
	va_end(args);
	kvp_child_run(child, status, line);
}

static double number(const struct kvp_child *child, const char *key)
{
	json_t *report = kvp_child_json(child);
	double value = kvp_json_number(report, key);

	json_decref(report);
	return value;
}

static double replay_ratio(uint64_t capacity_blocks, enum kvp_replacement replacement)
{
	struct kvp_replay_counts counts;
	struct kvp_trace trace;

	require_ok(kvp_trace_read(trace_path, 0, &trace));
	require_ok(kvp_replay_trace(&trace, capacity_blocks, replacement, &counts));
	kvp_trace_free(&trace);
	return kvp_replay_hit_ratio(&counts);
}

START_TEST(test_hit_ratio_is_within_two_points_of_replay)
{
	enum kvp_replacement replacement = _i & 1 ? KVP_REPLACE_LRU : KVP_REPLACE_LEARNED;
	bool has_disk = _i & 2;
	struct kvp_child child = { 0 };
	double capacity, expected;

	write_conversations(800, 1);
	run(&child, 0, "--json --replacement %s %s", _i & 1 ? "lru" : "learned",
	    has_disk ? "--ram 3M --disk DIR --disk-size 8M" : "--ram 8M");
	capacity = number(&child, "capacity_blocks");
	expected = replay_ratio((uint64_t)capacity, replacement);

	/* The capacity is no excuse, and is small enough to matter. */
	ck_assert_double_ge(capacity, 0.75 * 2048);
	ck_assert_double_le(number(&child, "cached_blocks"), 1.1 * capacity + has_disk * 768);
	ck_assert_double_lt(expected, replay_ratio(1 << 20, replacement) - 0.05);
	ck_assert_double_eq_tol(number(&child, "replay_hit_ratio"), expected, 1e-5);
	ck_assert_double_eq_tol(number(&child, "hit_ratio"), expected, 0.02);

	ck_assert_double_eq(number(&child, "requests"), 800);
	ck_assert_double_gt(number(&child, "verified"), number(&child, "hit_blocks"));
	ck_assert_double_ge(number(&child, "blocks_hit_memory") +
				    number(&child, "blocks_hit_store"),
			    number(&child, "hit_blocks"));
	ck_assert_int_eq(number(&child, "blocks_hit_store") > 0, has_disk);
	if (has_disk)
		ck_assert_double_gt(number(&child, "write_amplification"), 1);
}
END_TEST

/* Odd lengths, and prompts too long for one batch. */
START_TEST(test_ample_tiers_hit_every_repeated_block)
{
	static const char *const options[] = {
		"--ram 16M --block-bytes 1",
		"--ram 1M --block-bytes 10001 --disk DIR --disk-size 16M --io-engine threads",
		"--ram 128M --block-bytes 9M",
	};
	struct kvp_child child = { 0 };

	write_text("{\"input_length\": 2560, \"hash_ids\": [1, 2, 3, 4, 5]}\n"
		   "{\"input_length\": 0, \"hash_ids\": []}\n"
		   "{\"input_length\": 2560, \"hash_ids\": [1, 2, 3, 4, 6]}\n");
	run(&child, 0, "--json %s", options[_i]);
	ck_assert_double_eq(number(&child, "blocks"), 10);
	ck_assert_double_eq(number(&child, "hit_blocks"), 4);
	ck_assert_double_eq(number(&child, "cached_blocks"), 6);
	ck_assert_double_eq(number(&child, "verified"), 4 + 6);
	ck_assert_double_gt(number(&child, "capacity_blocks"), 6);
}
END_TEST

START_TEST(test_one_wrong_byte_fails_the_run)
{
	struct kvp_child child = { 0 };

	write_conversations(20, 1);
	run(&child, 1, "--json --ram 8M --wrong-byte --block-bytes %d", 4096 + _i);
	ck_assert_double_gt(number(&child, "mismatches"), 0);
	ck_assert_double_lt(number(&child, "mismatches"), number(&child, "verified"));
	assert_contains(child.err, "mismatch: block 0 ");
}
END_TEST

START_TEST(test_run_that_caches_nothing_fails)
{
	struct kvp_child child = { 0 };

	write_conversations(3, 1);
	run(&child, 1, "--ram 2M --block-bytes 4M");
	assert_contains(child.err, "no tier had room for a block");
	assert_contains(child.out, "result       FAILED");
}
END_TEST

START_TEST(test_only_a_warm_run_touches_the_folders_store)
{
	struct kvp_child child = { 0 };
	struct stat before, after;
	double cold_hits;

	write_conversations(40, 1);
	run(&child, 0, "--json --ram 4M --disk %s --disk-size 8M --warm", store_dir);
	cold_hits = number(&child, "hit_blocks");
	ck_assert_double_lt(cold_hits, number(&child, "blocks"));

	require(!stat(store_path, &before));
	run(&child, 0, "--json --ram 4M --disk %s --disk-size 8M", store_dir);
	ck_assert_double_eq(number(&child, "hit_blocks"), cold_hits);
	require(!stat(store_path, &after));
	require(!memcmp(&before.st_mtim, &after.st_mtim, sizeof(after.st_mtim)));

	run(&child, 0, "--json --ram 4M --disk %s --disk-size 8M --warm", store_dir);
	ck_assert_double_eq(number(&child, "hit_ratio"), 1);

	/* The same ids, for other payloads and in another trace. */
	run(&child, 0, "--json --ram 4M --disk %s --disk-size 8M --warm --seed 2", store_dir);
	ck_assert_double_eq(number(&child, "hit_blocks"), cold_hits);
	write_conversations(40, 2);
	run(&child, 0, "--json --ram 4M --disk %s --disk-size 8M --warm", store_dir);
	ck_assert_double_eq(number(&child, "hit_blocks"), number(&child, "replay_hit_blocks"));
}
END_TEST

START_TEST(test_trace_of_lengths_is_stored_and_read_back)
{
	struct kvp_child child = { 0 };

	write_text("TIMESTAMP;ContextTokens;GeneratedTokens\n2023-11-16 18:15:46;1024;5\n"
		   "2023-11-16 18:15:47;1024;5\n");
	run(&child, 0, "--ram 4M --disk DIR --disk-size 4M --block-tokens 16");
	assert_contains(child.err, "lengths only");
	assert_contains(child.out, "hits         0.00%");
	assert_contains(child.out, "verified     128 blocks, 0 mismatches");
	assert_contains(child.out, "for 512.0 KiB of new blocks: write amplification 1.");
}
END_TEST

START_TEST(test_store_that_ram_cannot_index_is_explained)
{
	struct kvp_child child = { 0 };

	write_conversations(600, 1);
	run(&child, 0, "--json --ram 1M --disk DIR --disk-size 32M");
	assert_contains(child.err, "raise --ram");
	ck_assert_double_lt(number(&child, "capacity_blocks"), 4096);
}
END_TEST

START_TEST(test_clients_share_the_first_requests)
{
	struct kvp_child child = { 0 };

	write_conversations(400, 1);
	run(&child, 0, "--json --ram 2M --disk DIR --disk-size 4M --threads 4 --requests 250");
	ck_assert_double_eq(number(&child, "requests"), 250);
	ck_assert_double_eq(number(&child, "trace_requests"), 400);
	ck_assert_double_gt(number(&child, "hit_blocks"), 250);

	run(&child, 0, "--json --ram 64M --block-bytes 1M --seconds 1ms");
	ck_assert_double_lt(number(&child, "requests"), 400);
}
END_TEST

static const struct {
	const char *options, *message;
} misuses[] = {
	{ "--context 4096", "load --trace: unknown option '--context'" },
	{ "--warm", "--warm needs --disk DIR" },
	{ "--disk-size 1G", "--disk-size needs --disk DIR" },
	{ "--replacement arc", "choose from learned, lru" },
	{ "--block-bytes 0", "the least is 1" },
	{ "--block-bytes 257M", "the most is" },
	{ "--disk /dev/null/store", "/dev/null" },
	{ "--disk DIR --disk-size 4K", "the least is 1048576" },
	{ "--trace DIR", "cannot read it: No such file" },
};

START_TEST(test_misuse_is_named_and_prints_no_report)
{
	struct kvp_child child = { 0 };

	write_conversations(1, 1);
	run(&child, 2, "--json %s", misuses[_i].options);
	assert_contains(child.err, misuses[_i].message);
	ck_assert_str_eq(child.out, "");
}
END_TEST

TCase *kvp_trace_load_case(void)
{
	TCase *tcase = tcase_create("trace-load");

	tcase_add_checked_fixture(tcase, name_files, remove_files);
	tcase_add_loop_test(tcase, test_hit_ratio_is_within_two_points_of_replay, 0, 4);
	tcase_add_loop_test(tcase, test_ample_tiers_hit_every_repeated_block, 0, 3);
	tcase_add_loop_test(tcase, test_one_wrong_byte_fails_the_run, 0, 2);
	tcase_add_test(tcase, test_run_that_caches_nothing_fails);
	tcase_add_test(tcase, test_only_a_warm_run_touches_the_folders_store);
	tcase_add_test(tcase, test_trace_of_lengths_is_stored_and_read_back);
	tcase_add_test(tcase, test_store_that_ram_cannot_index_is_explained);
	tcase_add_test(tcase, test_clients_share_the_first_requests);
	tcase_add_loop_test(tcase, test_misuse_is_named_and_prints_no_report, 0,
			    ARRAY_SIZE(misuses));
	return tcase;
}
