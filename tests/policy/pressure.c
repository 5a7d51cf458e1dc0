/* pressure.c - who gives way when RAM is short, and that nobody gives more than is needed. */
#include "tests/policy/cases.h"
#include "tests/support/deferred.h"

#include "pager/pager.h"

#define NR_LAYERS 4
#define RAM_BYTES (3 * MIB)
/* Four fifths of what such a pager holds unquantized. */
#define LONG_PROMPT 1792
/* Longer sequences repeat it. */
#define SCRIPT_TOKENS 2048

static void open_small_pager(uint64_t disk_bytes)
{
	stage_open_on(rig_open(stage_kind, RAM_BYTES, disk_bytes), stage_model(NR_LAYERS),
		      SCRIPT_TOKENS);
}

/* Attention plays no part in these tests but to give scores, so only the last query attends. */
static int begin_and_append(struct player *player, uint32_t nr_tokens)
{
	static float queries[KVP_MAX_HEAD_DIM * 16], output[KVP_MAX_HEAD_DIM * 16];
	struct kvp_attend_item item = KVP_INIT(kvp_attend_item, .seq = player->seq, .nr_queries = 1,
					       .queries = { queries, .dtype = KVP_F32 },
					       .output = { output, .dtype = KVP_F32 });
	int err = kvp_step_begin(player->seq, nr_tokens, NULL);

	for (uint32_t layer = 0; !err && layer < NR_LAYERS; layer++) {
		struct script_token *first =
			&stage.script->layers[layer][player->nr_tokens % SCRIPT_TOKENS];
		struct kvp_tensor keys = { first->keys, sizeof(*first) / sizeof(float), DIM,
					   KVP_F32, 0 },
				  values = keys;

		values.data = first->values;
		require_ok(kvp_seq_append(player->seq, layer, nr_tokens, &keys, &values));
		require_ok(kvp_attend(
			&(struct kvp_attend_call)KVP_INIT(kvp_attend_call, .layer = layer), &item,
			1));
	}
	player->step_tokens = err ? 0 : nr_tokens;
	return err;
}

static struct player grown(const char *policy, uint32_t nr_tokens)
{
	struct player player = stage_player("%s", policy);

	while (player.nr_tokens < nr_tokens) {
		require_ok(begin_and_append(&player, 128));
		player_commit(&player);
	}
	return player;
}

static uint64_t tokens_per_head(const struct player *player)
{
	return player_stats(player).kept_tokens / player_stats(player).nr_streams;
}

START_TEST(test_forks_of_a_prompt_that_fills_ram_all_go_on)
{
	struct player players[3];

	open_small_pager(RIG_NO_DISK);
	players[0] = grown("auto", LONG_PROMPT);
	for (size_t i = 1; i < ARRAY_SIZE(players); i++)
		players[i] = player_fork(&players[0], stage.script);
	for (uint32_t step = 0; step < 40; step++) {
		for (size_t i = 0; i < ARRAY_SIZE(players); i++)
			require_ok(begin_and_append(&players[i], 8));
		for (size_t i = 0; i < ARRAY_SIZE(players); i++)
			player_commit(&players[i]);
	}
	ck_assert_uint_gt(rig_stats(stage.rig).pages_quantized, 0);
	for (size_t i = 0; i < ARRAY_SIZE(players); i++)
		ck_assert_uint_gt(tokens_per_head(&players[i]), LONG_PROMPT / 2);
}
END_TEST

START_TEST(test_a_lower_budget_is_met_by_compressing)
{
	struct player player;

	open_small_pager(RIG_NO_DISK);
	player = grown("auto", LONG_PROMPT);
	require_ok(rig_set_budget(stage.rig, RAM_BYTES / 2));
	ck_assert_uint_le(rig_stats(stage.rig).resident_bytes, RAM_BYTES / 2);
	ck_assert_uint_eq(tokens_per_head(&player), LONG_PROMPT);
}
END_TEST

/* _i: there is a disk. */
START_TEST(test_a_budget_that_could_never_do_compresses_nothing)
{
	open_small_pager(_i ? 64 * MIB : RIG_NO_DISK);
	grown("auto", 1024);
	require_error(rig_set_budget(stage.rig, 64 * KIB), -ENOMEM, "short of");
	ck_assert_uint_eq(
		rig_stats(stage.rig).pages_quantized + rig_stats(stage.rig).tokens_evicted, 0);
}
END_TEST

START_TEST(test_a_step_that_could_never_fit_costs_nobody_anything)
{
	struct player player, greedy;

	open_small_pager(RIG_NO_DISK);
	player = grown("auto", 1024);
	greedy = stage_player("auto");
	require_error(kvp_step_begin(greedy.seq, 100000, NULL), -ENOMEM, "short of");
	require_ok(begin_and_append(&player, 1));
	player_commit(&player);
	ck_assert_uint_eq(
		rig_stats(stage.rig).pages_quantized + rig_stats(stage.rig).tokens_evicted, 0);
}
END_TEST

/* _i: the engine drops the refused request instead. */
START_TEST(test_a_sequence_in_a_step_makes_room_afterwards_only_for_a_retry)
{
	struct player running, arriving;

	open_small_pager(RIG_NO_DISK);
	running = grown("auto", LONG_PROMPT);
	arriving = stage_player("auto");
	require_ok(begin_and_append(&running, 1));
	require_error(begin_and_append(&arriving, 512), -ENOMEM, "short of");
	if (_i)
		kvp_seq_free(arriving.seq);
	player_commit(&running);
	ck_assert_int_eq(rig_stats(stage.rig).pages_quantized == 0, _i);
	require_ok(begin_and_append(&running, 1));
	if (!_i)
		require_ok(begin_and_append(&arriving, 512));
}
END_TEST

START_TEST(test_a_small_sequence_is_not_cut_for_a_margin)
{
	struct player small;

	open_small_pager(RIG_NO_DISK);
	small = grown("auto", 256);
	grown("exact", LONG_PROMPT);
	ck_assert_uint_eq(tokens_per_head(&small), 256);
}
END_TEST

/* _i: the disk is too small. */
START_TEST(test_a_disk_prevents_eviction_until_it_is_full)
{
	struct player player;

	stage_open_on(rig_open(stage_kind, 768 * KIB, _i ? 128 * KIB : 0), stage_model(NR_LAYERS),
		      SCRIPT_TOKENS);
	player = grown("auto:recall=off", 3072);
	ck_assert_uint_gt(rig_stats(stage.rig).pages_spilled, 0);
	ck_assert_int_eq(tokens_per_head(&player) < 3072, _i);
}
END_TEST

START_TEST(test_a_compression_that_fails_halfway_loses_no_further_token)
{
	const char *policy = _i % 2 ? "auto:ratio=10" : "snapkv:budget=300,quant=int4";
	struct kvp_backend *backend;
	struct player players[2];
	unsigned int nr_pieces;

	stage_open_on(rig_open(RIG_DEFERRED, 8 * MIB, RIG_NO_DISK), stage_model(NR_LAYERS), 1025);
	for (size_t i = 0; i < ARRAY_SIZE(players); i++) {
		players[i] = stage_player("%s", policy);
		require_ok(begin_and_append(&players[i], 1024));
		player_commit_deferred(&players[i]);
	}
	backend = stage.rig->pager->backend;
	nr_pieces = deferred_nr_pieces(backend);
	require_ok(kvp_seq_compress(players[0].seq));
	nr_pieces = deferred_nr_pieces(backend) - nr_pieces;
	deferred_fail_nth(backend, 1 + nr_pieces * (_i / 2) / 5);
	require_error(kvp_seq_compress(players[1].seq), -EIO, "refused work");
	ck_assert_uint_eq(rig_stats(stage.rig).compressions_failed, 1);
	validate_pager(stage.rig->pager);
	require_faithful(&players[1]);

	require_ok(kvp_seq_compress(players[1].seq));
	require_faithful(&players[1]);
	ck_assert_uint_ge(tokens_per_head(&players[1]), tokens_per_head(&players[0]) * 9 / 10);
	ck_assert_uint_le(player_stats(&players[1]).footprint_bytes,
			  player_stats(&players[0]).footprint_bytes * 11 / 10);
}
END_TEST

void add_pressure_tests(TCase *tcase)
{
	tcase_add_test(tcase, test_forks_of_a_prompt_that_fills_ram_all_go_on);
	tcase_add_test(tcase, test_a_lower_budget_is_met_by_compressing);
	tcase_add_loop_test(tcase, test_a_budget_that_could_never_do_compresses_nothing, 0, 2);
	tcase_add_test(tcase, test_a_step_that_could_never_fit_costs_nobody_anything);
	tcase_add_loop_test(tcase, test_a_sequence_in_a_step_makes_room_afterwards_only_for_a_retry,
			    0, 2);
	tcase_add_test(tcase, test_a_small_sequence_is_not_cut_for_a_margin);
	tcase_add_loop_test(tcase, test_a_disk_prevents_eviction_until_it_is_full, 0, 2);
	tcase_add_loop_test(tcase, test_a_compression_that_fails_halfway_loses_no_further_token, 0,
			    8);
}
