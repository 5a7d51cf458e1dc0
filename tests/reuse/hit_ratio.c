/* hit_ratio.c - learned replacement beside LRU, on generated traffic and on public traces. */
#include <limits.h>
#include <math.h>
#include <stdio.h>

#include "tests/reuse/cases.h"
#include "tests/reuse/traffic.h"
#include "tools/replay/simulate.h"

/* In percentage points. */
#define TOLERANCE 0.5

/* In mean requests. */
static const uint32_t capacities[] = { 16, 40, 100, 200, 400 };

/* The least that learning must gain at its best capacity, where there is something to learn. */
static const double gains[NR_TRAFFIC_KINDS] = {
	[TRAFFIC_CHAT] = 4,  [TRAFFIC_AGENTS] = 10,   [TRAFFIC_DOCUMENTS] = 8,
	[TRAFFIC_LOOP] = 25, [TRAFFIC_ZIPF_KEYS] = 8, [TRAFFIC_TWICE] = 8,
};

static double percent(const struct kvp_trace *trace, uint64_t capacity_blocks,
		      enum kvp_replacement replacement)
{
	struct kvp_replay_counts counts;

	require_ok(kvp_replay_trace(trace, capacity_blocks, replacement, &counts));
	return 100 * kvp_replay_hit_ratio(&counts);
}

static double gain_at(const struct kvp_trace *trace, uint64_t capacity_blocks)
{
	return percent(trace, capacity_blocks, KVP_REPLACE_LEARNED) -
	       percent(trace, capacity_blocks, KVP_REPLACE_LRU);
}

/* KVP_TEST_GAINS prints them all. */
static double check_gains(const enum traffic_kind *kinds, int nr_kinds, uint32_t nr_requests,
			  int seed)
{
	struct kvp_trace trace;
	double best = 0;

	traffic_make(&trace, kinds, nr_kinds, nr_requests, test_seed(seed));
	for (size_t i = 0; i < ARRAY_SIZE(capacities); i += IS_SANITIZED ? 2 : 1) {
		uint64_t nr_blocks =
			capacities[i] * kvp_min(trace.nr_blocks / trace.nr_requests, 12);
		double gain = gain_at(&trace, nr_blocks);
		char text[128];

		snprintf(text, sizeof(text), "%s%s%s, %u requests, %u blocks: %+.2f points",
			 traffic_names[kinds[0]], nr_kinds > 1 ? " then " : "",
			 nr_kinds > 1 ? traffic_names[kinds[1]] : "", (unsigned)trace.nr_requests,
			 (unsigned)nr_blocks, gain);
		if (getenv("KVP_TEST_GAINS"))
			dprintf(1, "%s\n", text);
		require_msg(gain >= -TOLERANCE, "%s", text);
		best = fmax(best, gain);
	}
	traffic_free(&trace);
	return best;
}

/* KVP_TEST_ROUNDS tries more seeds. */
static int nr_rounds(void)
{
	const char *text = getenv("KVP_TEST_ROUNDS");

	return text ? (int)kvp_clamp(strtoul(text, NULL, 10), 1, 1000) : 1;
}

START_TEST(test_steady_traffic_gains_or_matches_lru)
{
	enum traffic_kind kind = _i;

	ck_assert_double_ge(check_gains(&kind, 1, 4000, _i), gains[kind]);
}
END_TEST

/* Here a long request that hits or misses by luck is worth a point by itself. */
START_TEST(test_short_traces_stay_with_lru)
{
	enum traffic_kind kind = _i;

	for (int round = 0; round < nr_rounds(); round++) {
		check_gains(&kind, 1, 200, _i + round * NR_TRAFFIC_KINDS);
		check_gains(&kind, 1, 800, _i + round * NR_TRAFFIC_KINDS);
	}
}
END_TEST

START_TEST(test_change_of_traffic_is_followed)
{
	for (int round = 0; round < nr_rounds(); round++) {
		int step = 1 + (4 + round) % (NR_TRAFFIC_KINDS - 1);
		enum traffic_kind kinds[] = { _i, (_i + step) % NR_TRAFFIC_KINDS };

		check_gains(kinds, 2, 2000, _i + round * NR_TRAFFIC_KINDS);
	}
}
END_TEST

/* Its evidence is in bands so wide that they take many refits to pass. */
START_TEST(test_slow_reuse_raises_no_false_alarm)
{
	struct kvp_trace trace;

	traffic_make_keys(&trace, 1000000, 300000, test_seed(0));
	ck_assert_double_ge(gain_at(&trace, 10000), 3);
	traffic_free(&trace);
}
END_TEST

START_TEST(test_optimum_bounds_both_and_all_agree_without_eviction)
{
	enum traffic_kind kind = _i;
	struct kvp_replay_counts best;
	struct kvp_trace trace;

	traffic_make(&trace, &kind, 1, 400, test_seed(_i));
	for (uint64_t nr_blocks = 1; nr_blocks < trace.nr_distinct; nr_blocks *= 8) {
		require_ok(kvp_replay_optimum(&trace, nr_blocks, &best));
		require(100 * kvp_replay_hit_ratio(&best) >=
			percent(&trace, nr_blocks, KVP_REPLACE_LRU));
		require(100 * kvp_replay_hit_ratio(&best) >=
			percent(&trace, nr_blocks, KVP_REPLACE_LEARNED));
	}
	require_ok(kvp_replay_optimum(&trace, trace.nr_distinct, &best));
	ck_assert_uint_eq(best.hit_blocks, trace.nr_blocks - trace.nr_distinct);
	ck_assert_double_eq(percent(&trace, trace.nr_distinct, KVP_REPLACE_LEARNED),
			    100 * kvp_replay_hit_ratio(&best));
	traffic_free(&trace);
}
END_TEST

static void read_mooncake(const char *name, struct kvp_trace *trace)
{
	char path[PATH_MAX];

	snprintf(path, sizeof(path), "%s/traces/mooncake/%s_trace.jsonl", getenv("KVP_TEST_DATA"),
		 name);
	require_ok(kvp_trace_read(path, 0, trace));
}

/* The figures for LRU and the optimum come from a simulator that shares no code with ours. */
START_TEST(test_conversation_trace_reaches_its_targets)
{
	static const struct {
		uint32_t nr_blocks;
		double lru, optimum, target;
	} rows[] = {
		{ 1827, 5.25, 24.64, 10 },   { 3655, 7.93, 31.42, 14 },
		{ 9139, 19.58, 36.64, 22 },  { 18279, 27.89, 36.64, 29 },
		{ 45697, 35.35, 36.64, 35 },
	};
	struct kvp_replay_counts best;
	struct kvp_trace trace;

	read_mooncake("conversation", &trace);
	for (size_t i = 0; i < ARRAY_SIZE(rows); i++) {
		require_ok(kvp_replay_optimum(&trace, rows[i].nr_blocks, &best));
		ck_assert_double_eq_tol(100 * kvp_replay_hit_ratio(&best), rows[i].optimum, 0.005);
		ck_assert_double_eq_tol(percent(&trace, rows[i].nr_blocks, KVP_REPLACE_LRU),
					rows[i].lru, 0.005);
		ck_assert_double_ge(percent(&trace, rows[i].nr_blocks, KVP_REPLACE_LEARNED),
				    rows[i].target);
	}
	kvp_trace_free(&trace);
}
END_TEST

START_TEST(test_synthetic_trace_never_falls_behind_lru)
{
	struct kvp_trace trace;

	read_mooncake("synthetic", &trace);
	for (uint32_t nr_blocks = 16; nr_blocks <= 65536; nr_blocks *= IS_SANITIZED ? 8 : 2) {
		double gain = gain_at(&trace, nr_blocks);

		require_msg(gain >= -TOLERANCE, "%u blocks: %+.2f points", nr_blocks, gain);
	}
	kvp_trace_free(&trace);
}
END_TEST

void add_hit_ratio_tests(Suite *suite)
{
	TCase *tcase = test_case(suite, "hit-ratio");

	tcase_add_loop_test(tcase, test_steady_traffic_gains_or_matches_lru, 0, NR_TRAFFIC_KINDS);
	tcase_add_loop_test(tcase, test_short_traces_stay_with_lru, 0, NR_TRAFFIC_KINDS);
	tcase_add_loop_test(tcase, test_change_of_traffic_is_followed, 0, NR_TRAFFIC_KINDS);
	tcase_add_test(tcase, test_slow_reuse_raises_no_false_alarm);
	tcase_add_loop_test(tcase, test_optimum_bounds_both_and_all_agree_without_eviction, 0,
			    NR_TRAFFIC_KINDS);
	if (!getenv("KVP_TEST_DATA")) {
		kvp_skip_tests(2, "KVP_TEST_DATA does not name the folder that holds traces/");
		return;
	}
	tcase_add_test(tcase, test_conversation_trace_reaches_its_targets);
	tcase_add_test(tcase, test_synthetic_trace_never_falls_behind_lru);
}
