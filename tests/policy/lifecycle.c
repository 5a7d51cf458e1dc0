/* lifecycle.c - forks, chunks, aborts and truncations under every lossy policy. */
#include "pager/seq.h"
#include "tests/policy/cases.h"

#define PROMPT 200
#define LENGTH 260
#define BUDGET 64

static struct player prefilled(int policy)
{
	struct player player = stage_lossy_player(policy, BUDGET);

	player_step(&player, PROMPT);
	return player;
}

/* Each is compared with a sequence that had the same tokens and was never forked. */
START_TEST(test_forks_go_their_own_ways)
{
	struct player parent, child, lone_parent, lone_child, idle, lone_idle;
	struct script *other;

	stage_open_on(rig_open(_i % NR_RIG_KINDS, 4 * MIB, RIG_NO_DISK), stage_model(1), LENGTH);
	other = script_copy(stage.script);
	script_rewrite(other, PROMPT, 2);
	parent = prefilled(_i);
	child = player_fork(&parent, other);
	idle = player_fork(&parent, other);
	lone_parent = prefilled(_i);
	lone_child = prefilled(_i);
	lone_idle = prefilled(_i);
	lone_child.script = other;
	lone_parent.unchecked = lone_child.unchecked = true;
	for (uint32_t step = 0; step < 20; step++) {
		uint32_t nr_tokens = step == 10 ? 40 : 1;

		player_step(&parent, nr_tokens);
		player_step(&child, nr_tokens);
		player_step(&lone_parent, nr_tokens);
		player_step(&lone_child, nr_tokens);
	}
	validate_pager(stage.rig->pager);
	require_same_contents(&parent, &lone_parent);
	kvp_seq_free(parent.seq);
	require_same_contents(&child, &lone_child);
	require_same_contents(&idle, &lone_idle);
	require_faithful(&child);
	script_free(other);
}
END_TEST

START_TEST(test_announced_chunks_keep_what_one_step_keeps)
{
	/* The last is shorter than any window of queries. */
	static const uint32_t chunks[] = { 70, 33, 94, 3 };
	struct player whole, chunked;

	stage_open(2, PROMPT);
	whole = prefilled(_i);
	chunked = stage_lossy_player(_i, BUDGET);
	require_ok(kvp_seq_expect_prompt(chunked.seq, PROMPT));
	for (size_t i = 0; i < ARRAY_SIZE(chunks); i++) {
		ck_assert_uint_eq(player_stats(&chunked).kept_tokens,
				  2 * KV_HEADS * chunked.nr_tokens);
		player_step(&chunked, chunks[i]);
	}
	/* An archive holds every token once more. */
	ck_assert_uint_lt(kvp_seq_page_bytes(chunked.seq), PROMPT * RIG_TOKEN_BYTES / 2);
	/* Its forecast also learns from the ends of the earlier chunks. */
	if (!strncmp(stage_policy(_i, BUDGET).text, "auto", strlen("auto")))
		return;
	require_same_sets(&chunked, &whole);
	ck_assert_uint_eq(player_stats(&chunked).page_bytes, player_stats(&whole).page_bytes);
}
END_TEST

START_TEST(test_withdrawn_prompt_is_no_longer_waited_for)
{
	struct player player;

	stage_open(1, PROMPT);
	player = stage_player("h2o:budget=%u", BUDGET);
	require_ok(kvp_seq_expect_prompt(player.seq, PROMPT));
	player_step(&player, 100);
	require_ok(_i ? player_truncate(&player, 90) : kvp_seq_expect_prompt(player.seq, 0));
	player_step(&player, 1);
	ck_assert_uint_eq(kept_of(&player, 0, 0).count, BUDGET);
}
END_TEST

START_TEST(test_aborted_step_leaves_what_was_kept)
{
	struct player player, untouched;

	stage_open_on(rig_open(_i % NR_RIG_KINDS, 4 * MIB, RIG_NO_DISK), stage_model(1), LENGTH);
	player = prefilled(_i);
	player_decode(&player, 3);
	untouched = player_fork(&player, stage.script);
	require_ok(player_forward(&player, 40));
	player_abort(&player);
	require_same_contents(&player, &untouched);
	validate_pager(stage.rig->pager);
	script_rewrite(stage.script, player.nr_tokens, 2);
	player_step(&player, 40);
	require_faithful(&player);
}
END_TEST

START_TEST(test_deferred_step_can_be_truncated_away)
{
	struct player player;

	stage_open_on(rig_open(_i % NR_RIG_KINDS, 4 * MIB, RIG_NO_DISK), stage_model(1), LENGTH);
	player = prefilled(_i);
	for (uint32_t nr_accepted = 0; nr_accepted < 8; nr_accepted++) {
		struct kept expected = kept_of(&player, 0, 1), got;

		require_ok(player_forward(&player, 8));
		player_commit_deferred(&player);
		require_ok(player_truncate(&player, expected.nr_seen + nr_accepted));
		while (expected.nr_seen < player.nr_tokens)
			kept_add_next(&expected);
		got = kept_of(&player, 0, 1);
		require_same_kept(&got, &expected);
		script_rewrite(stage.script, player.nr_tokens, 2 + nr_accepted);
		require_ok(kvp_seq_compress(player.seq));
		require(_i >= NR_EVICTORS ||
			player_stats(&player).kept_tokens <= KV_HEADS * BUDGET);
		validate_pager(stage.rig->pager);
	}
	require_faithful(&player);
}
END_TEST

START_TEST(test_truncation_that_needs_evicted_tokens_is_refused)
{
	struct player player, untouched;

	stage_open(1, LENGTH);
	player = prefilled(_i);
	untouched = player_fork(&player, stage.script);
	require_error(player_truncate(&player, PROMPT / 2), -ERANGE, "evicted");
	require_same_contents(&player, &untouched);

	/* An empty sequence needs nothing, and starts afresh. */
	require_ok(player_truncate(&player, 0));
	player_step(&player, PROMPT);
	require_same_sets(&player, &untouched);
}
END_TEST

START_TEST(test_truncation_cuts_into_quantized_pages)
{
	static const char *const policies[] = { "keep:quant=int4", "kivi:residual=32", "zipcache",
						"h2o:budget=1000,quant=int8" };
	struct player player, uncut;
	struct script *other;

	stage_open_on(rig_open(_i % NR_RIG_KINDS, 4 * MIB, RIG_NO_DISK), stage_model(1), 300);
	other = script_copy(stage.script);
	script_rewrite(other, 77, 2);
	uncut = stage_player("%s", policies[_i / NR_RIG_KINDS]);
	player_step(&uncut, PROMPT);
	ck_assert_uint_gt(rig_stats(stage.rig).pages_quantized, 0);
	player = player_fork(&uncut, other);
	require_ok(player_truncate(&player, 77));
	player_probe(&player, 0, 1);
	player_decode(&player, 3);
	player_step(&player, 220);
	ck_assert_uint_eq(player_stats(&player).kept_tokens, KV_HEADS * 300);
	require_faithful(&player);
	require_faithful(&uncut);
	script_free(other);
}
END_TEST

START_TEST(test_reading_by_position_fails_only_for_evicted_tokens)
{
	float keys[KV_HEADS][DIM];
	struct kvp_tensor tensor = { keys, .dtype = KVP_F32 };
	const struct kvp_mapping *mapping;
	struct kvp_kept_token token;
	struct player player;
	uint32_t count;

	stage_open(1, PROMPT);
	player = stage_player("streaming:budget=%u", BUDGET);
	player_step(&player, PROMPT);
	require_ok(kvp_seq_read(player.seq, 0, PROMPT - 5, 1, &tensor, NULL));
	ck_assert_mem_eq(keys, stage.script->layers[0][PROMPT - 5].keys, sizeof(keys));
	ck_assert_int_eq(kvp_seq_read(player.seq, 0, 4, 1, &tensor, NULL), -ERANGE);
	ck_assert_int_eq(kvp_seq_read_head(player.seq, 0, 0, 1, &token, NULL, NULL, &count),
			 -ERANGE);
	ck_assert_uint_eq(count, BUDGET);
	ck_assert_int_eq(kvp_seq_read_head(player.seq, 0, KV_HEADS, 0, NULL, NULL, NULL, &count),
			 -EINVAL);
	ck_assert_int_eq(kvp_seq_map(player.seq, 0, &mapping), -ENOTSUP);
}
END_TEST

void add_lifecycle_tests(TCase *tcase)
{
	tcase_add_loop_test(tcase, test_forks_go_their_own_ways, 0, NR_LOSSY_POLICIES);
	tcase_add_loop_test(tcase, test_announced_chunks_keep_what_one_step_keeps, 0,
			    NR_LOSSY_POLICIES);
	tcase_add_loop_test(tcase, test_withdrawn_prompt_is_no_longer_waited_for, 0, 2);
	tcase_add_loop_test(tcase, test_aborted_step_leaves_what_was_kept, 0, NR_LOSSY_POLICIES);
	tcase_add_loop_test(tcase, test_deferred_step_can_be_truncated_away, 0, NR_LOSSY_POLICIES);
	tcase_add_loop_test(tcase, test_truncation_that_needs_evicted_tokens_is_refused, 0,
			    NR_EVICTORS);
	tcase_add_loop_test(tcase, test_truncation_cuts_into_quantized_pages, 0, 4 * NR_RIG_KINDS);
	tcase_add_test(tcase, test_reading_by_position_fails_only_for_evicted_tokens);
	rig_add_cuda(test_truncation_cuts_into_quantized_pages, 0, 1);
}
