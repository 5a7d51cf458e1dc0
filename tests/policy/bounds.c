/* bounds.c - what every evictor promises: to lose nothing within its bound, and to keep to it. */
#include "tests/policy/cases.h"

#define NR_LAYERS 2
#define NR_STREAMS (NR_LAYERS * KV_HEADS)
#define BUDGET 64

START_TEST(test_budget_of_the_whole_length_is_full_attention)
{
	struct player player, exact;

	stage_open(NR_LAYERS, 100);
	player = stage_player("%s,budget=100", evictors[_i]);
	exact = stage_player("exact");
	player_step(&exact, 100);
	player_step(&player, 90);
	player_decode(&player, 10);
	require_same_contents(&player, &exact);
	ck_assert_uint_eq(rig_stats(stage.rig).tokens_evicted, 0);
}
END_TEST

/* A prompt, decode, a later turn and decode again, with @check after every step. */
static void converse(struct player *player, uint32_t prompt, void (*check)(const struct player *))
{
	player->unchecked = true;
	for (uint32_t step = 0; step < 70; step++) {
		player_step(player, !step ? prompt : step == 35 ? 110 : 1);
		check(player);
	}
}

static void require_budget(const struct player *player)
{
	struct kvp_seq_stats stats = player_stats(player);
	uint64_t listed = 0;

	for_each_head(player, layer, head)
		listed += kept_of(player, layer, head).count;
	require(stats.nr_streams == NR_STREAMS && stats.kept_tokens == listed);
	require_msg(listed <= BUDGET * NR_STREAMS && listed >= BUDGET * NR_STREAMS / 3,
		    "%lu tokens are kept of %u", listed, player->nr_tokens);
	/* Gaps may leave a stream a few pages more than its tokens fill. */
	require_msg(stats.page_bytes <= (BUDGET / PAGE_TOKENS + 3) * NR_STREAMS * RIG_PAGE_BYTES,
		    "%lu bytes of pages hold %lu tokens", stats.page_bytes, listed);
	require(rig_stats(stage.rig).tokens_evicted == player->nr_tokens * NR_STREAMS - listed);
}

START_TEST(test_budget_holds_through_decode_and_later_turns)
{
	struct player player;

	stage_open(NR_LAYERS, 460);
	player = stage_player("%s,budget=%u", evictors[_i], BUDGET);
	converse(&player, 250, require_budget);
	require_faithful(&player);
}
END_TEST

static void require_ratio(const struct player *player)
{
	struct kvp_seq_stats stats = player_stats(player);

	require(stats.dense_16bit_bytes == player->nr_tokens * stats.nr_streams * 2 * DIM * 2);
	require(stats.footprint_bytes >= stats.page_bytes + stats.metadata_bytes);
	require_msg(3 * stats.footprint_bytes <= stats.dense_16bit_bytes &&
			    9 * stats.footprint_bytes > stats.dense_16bit_bytes,
		    "%u tokens take %lu bytes, of %lu when dense", player->nr_tokens,
		    stats.footprint_bytes, stats.dense_16bit_bytes);
}

START_TEST(test_ratio_holds_through_decode_and_later_turns)
{
	struct rig_model model = stage_model(1);
	struct player player;

	/* A ratio is to 16 bits, whatever the model's type. */
	model.dtype = _i % 3 ? KVP_F16 : KVP_F32;
	stage_open_with(model, 820);
	player = stage_player("%s,ratio=3%s", evictors[_i], _i % 2 ? ",quant=int8" : "");
	converse(&player, 600, require_ratio);
	require_faithful(&player);
}
END_TEST

START_TEST(test_evicted_frames_serve_a_context_far_beyond_ram)
{
	const uint64_t ram_bytes = 512 * KIB;
	struct player player;

	stage_open_on(rig_open(stage_kind, ram_bytes, RIG_NO_DISK), stage_model(NR_LAYERS),
		      MAX_TOKENS);
	player = stage_player("%s,budget=%u", evictors[_i], BUDGET);
	player.unchecked = true;
	while (player.nr_tokens < MAX_TOKENS)
		player_step(&player, 128);
	ck_assert_uint_ge(rig_stats(stage.rig).logical_bytes, 2 * ram_bytes);
	ck_assert_uint_le(rig_stats(stage.rig).resident_peak_bytes, ram_bytes);
	require_faithful(&player);
}
END_TEST

START_TEST(test_sinks_are_never_evicted)
{
	static const char *const names[] = { "h2o",	    "tova",	  "snapkv",
					     "pyramidkv",   "ada-snapkv", "ada-pyramid",
					     "scissorhands" };
	struct player player;

	stage_open(NR_LAYERS, 200);
	for (uint32_t at = 0; at < 3; at++)
		for (uint32_t i = 0; i < NR_STREAMS; i++)
			stage.script->layers[i / KV_HEADS][at].keys[i % KV_HEADS][0] = -8;
	player = stage_player("%s:budget=%u,sinks=3", names[_i], BUDGET);
	player_step(&player, 160);
	player_decode(&player, 40);
	ck_assert_uint_le(player_stats(&player).kept_tokens, BUDGET * NR_STREAMS);
	for_each_head(&player, layer, head) {
		struct kept kept = kept_of(&player, layer, head);

		require(kept.has[0] && kept.has[1] && kept.has[2]);
	}
}
END_TEST

void add_bound_tests(TCase *tcase)
{
	tcase_add_loop_test(tcase, test_budget_of_the_whole_length_is_full_attention, 0,
			    NR_EVICTORS);
	tcase_add_loop_test(tcase, test_budget_holds_through_decode_and_later_turns, 0,
			    NR_EVICTORS);
	tcase_add_loop_test(tcase, test_ratio_holds_through_decode_and_later_turns, 0, NR_EVICTORS);
	tcase_add_loop_test(tcase, test_evicted_frames_serve_a_context_far_beyond_ram, 0,
			    NR_EVICTORS);
	tcase_add_loop_test(tcase, test_sinks_are_never_evicted, 0, 7);
}
