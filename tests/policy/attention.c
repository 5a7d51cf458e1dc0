/*
 * attention.c - paged attention equals dense attention over the kept set, wherever it lies.
 *
 * The player makes that comparison in every step; these tests bring it the cases.
 */
#include "tests/policy/cases.h"

#define PROMPT 200
#define LENGTH 260
#define BUDGET 128

static const struct {
	const char *parameters;
	uint8_t key_bits, value_bits;
} quants[] = {
	{ "quant=none", 16, 16 },
	{ "quant=int8", 8, 8 },
	{ "quant=int4", 4, 4 },
	{ "quant=int2", 2, 2 },
	{ "kquant=int8,vquant=int2,scales=channel", 8, 2 },
	{ "vquant=int4", 16, 4 },
};

static void converse(struct player *player, bool spilling)
{
	for (uint32_t step = 0; player->nr_tokens < LENGTH; step++) {
		/* Also so that compression meets pages that are on disk. */
		if (spilling && step % 4 == 1)
			require_ok(kvp_seq_advise(player->seq, KVP_ADVICE_PAGEOUT));
		player_step(player, !step ? PROMPT : step == 5 ? 50 : 1);
		validate_pager(stage.rig->pager);
	}
	player_probe(player, 0, 3);
	require_faithful(player);
	ck_assert_int_eq(rig_stats(stage.rig).pages_faulted > 0, spilling);
}

/* Over the loop, each quant= meets each backend with and without spilling. */
START_TEST(test_evictor_with_each_quant)
{
	const int quant = _i % ARRAY_SIZE(quants), place = _i / ARRAY_SIZE(quants);
	const int evictor = (_i + _i / NR_EVICTORS) % NR_EVICTORS;
	const bool spilling = place / NR_RIG_KINDS;
	uint32_t nr_as_asked = 0;
	struct player player;

	stage_open_on(rig_open(place % NR_RIG_KINDS, 4 * MIB, spilling ? 0 : RIG_NO_DISK),
		      stage_model(1), LENGTH);
	player = stage_player("%s,budget=%u,%s", evictors[evictor], BUDGET,
			      quants[quant].parameters);
	converse(&player, spilling);
	for_each_head(&player, layer, kv_head) {
		struct head head = player_read(&player, layer, kv_head);

		for (uint32_t i = 0; i < head.nr_tokens; i++)
			nr_as_asked += head.tokens[i].key_bits == quants[quant].key_bits &&
				       head.tokens[i].value_bits == quants[quant].value_bits;
		head_free(&head);
	}
	ck_assert_uint_gt(nr_as_asked, 0);
	ck_assert_uint_le(player_stats(&player).kept_tokens, KV_HEADS * BUDGET);
}
END_TEST

START_TEST(test_policy_without_a_budget_on_each_backend)
{
	const bool spilling = _i % 2;
	struct kvp_stats stats;
	struct player player;

	stage_open_on(rig_open(_i % NR_RIG_KINDS, 4 * MIB, spilling ? 0 : RIG_NO_DISK),
		      stage_model(1), LENGTH);
	player = stage_lossy_player(NR_EVICTORS + _i / NR_RIG_KINDS, 0);
	converse(&player, spilling);
	stats = rig_stats(stage.rig);
	ck_assert_uint_gt(stats.tokens_evicted + stats.tokens_archived + stats.pages_quantized, 0);
}
END_TEST

START_TEST(test_what_is_kept_does_not_depend_on_the_tier)
{
	struct policy_text policy = stage_policy(_i, BUDGET);
	/* Under a ratio an archive is on disk from the start. */
	const char *recall = strncmp(policy.text, "auto", strlen("auto")) ? "" : ",recall=off";
	struct player resident, spilled;

	stage_open_on(rig_open(_i % NR_RIG_KINDS, 4 * MIB, 0), stage_model(1), LENGTH);
	resident = stage_player("%s%s", policy.text, recall);
	spilled = stage_player("%s%s", policy.text, recall);
	converse(&resident, false);
	converse(&spilled, true);
	require_same_contents(&spilled, &resident);
}
END_TEST

START_TEST(test_kept_set_larger_than_ram_is_streamed)
{
	const uint64_t ram_bytes = 512 * KIB;
	struct player player;

	stage_open_on(rig_open(_i, ram_bytes, 0), stage_model(4), 1202);
	player = stage_player("%s", _i == RIG_CPU ? "snapkv:budget=800,window=8,stride=4" :
						    "tova:budget=1100,quant=int8");
	while (player.nr_tokens < 1200)
		player_step(&player, 300);
	player_decode(&player, 2);
	require_faithful(&player);
	ck_assert_uint_gt(player_stats(&player).page_bytes, ram_bytes);
	ck_assert_uint_eq(rig_stats(stage.rig).compressions_failed, 0);
	ck_assert_uint_gt(rig_stats(stage.rig).tokens_evicted, 0);
}
END_TEST

START_TEST(test_windowed_and_shared_layers)
{
	struct rig_model model = stage_model(3);
	struct player player;

	model.layers[1].window = 70;
	model.layers[2].shares_back = 2;
	stage_open_on(rig_open(_i % NR_RIG_KINDS, 4 * MIB, RIG_NO_DISK), model, LENGTH);
	player = stage_lossy_player(_i, 48);
	converse(&player, false);
	player_probe(&player, 1, 1);
	player_probe(&player, 2, 1);
	for (uint32_t head = 0; head < KV_HEADS; head++) {
		struct kept owner = kept_of(&player, 0, head), reader = kept_of(&player, 2, head);

		require_same_kept(&reader, &owner);
	}
	ck_assert_uint_eq(player_stats(&player).nr_streams, 2 * KV_HEADS);
	if (_i < NR_EVICTORS)
		ck_assert_uint_le(player_stats(&player).kept_tokens, 2 * KV_HEADS * 48);
}
END_TEST

void add_attention_tests(TCase *tcase)
{
	tcase_add_loop_test(tcase, test_evictor_with_each_quant, 0,
			    2 * NR_RIG_KINDS * ARRAY_SIZE(quants));
	tcase_add_loop_test(tcase, test_policy_without_a_budget_on_each_backend, 0,
			    NR_OTHER_POLICIES * NR_RIG_KINDS);
	tcase_add_loop_test(tcase, test_what_is_kept_does_not_depend_on_the_tier, 0,
			    NR_LOSSY_POLICIES);
	rig_add_test(tcase, test_kept_set_larger_than_ram_is_streamed);
	tcase_add_loop_test(tcase, test_windowed_and_shared_layers, 0, NR_LOSSY_POLICIES);
	/* Each evictor, with each quant= among them, and the last two spilling. */
	rig_add_cuda(test_evictor_with_each_quant, 10, 20);
	for (int i = 0; i < NR_OTHER_POLICIES; i++)
		rig_add_cuda(test_policy_without_a_budget_on_each_backend, i * NR_RIG_KINDS,
			     i * NR_RIG_KINDS + 1);
	rig_add_cuda(test_windowed_and_shared_layers, NR_LOSSY_POLICIES - 2, NR_LOSSY_POLICIES);
}
