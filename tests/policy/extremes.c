/* extremes.c - a token that is NaN, infinite or huge harms no other, and constants are harmless. */
#include <math.h>

#include "tests/policy/cases.h"

#define PROMPT 200
#define LENGTH 232
#define BUDGET 128

/* The last is finite in f16. */
static const float extremes[] = { NAN, INFINITY, -INFINITY, 60000 };

static bool is_extreme(uint32_t position)
{
	return position % 50 == 10;
}

/* In head 0 only: keys, values, or both along with a query. */
static void plant(float extreme)
{
	for (uint32_t at = 0; at < LENGTH; at++) {
		struct script_token *token = &stage.script->layers[0][at];

		if (!is_extreme(at))
			continue;
		if (at / 50 % 3 != 0)
			token->keys[0][at % DIM] = extreme;
		if (at / 50 % 3 != 1)
			token->values[0][at % DIM] = extreme;
		if (at / 50 % 3 == 2)
			token->queries[0][1] = extreme;
	}
}

static struct player start(int index)
{
	if (index < NR_EVICTORS)
		return stage_player("%s,budget=%u,quant=int4", evictors[index], BUDGET);
	return stage_lossy_player(index, 0);
}

static void play_all(struct player *player, int index)
{
	player_step(player, PROMPT);
	while (player->nr_tokens < LENGTH) {
		player_step(player, player->nr_tokens % 2 ? 1 : 7);
		require(index >= NR_EVICTORS ||
			player_stats(player).kept_tokens <= KV_HEADS * BUDGET);
	}
}

START_TEST(test_extreme_token_damages_no_other)
{
	const int index = _i / ARRAY_SIZE(extremes);
	struct player player;

	stage_open_on(rig_open(_i % NR_RIG_KINDS, 4 * MIB, RIG_NO_DISK), stage_model(1), LENGTH);
	plant(extremes[_i % ARRAY_SIZE(extremes)]);
	player = start(index);
	player.unchecked = true;
	play_all(&player, index);
	for_each_head(&player, layer, kv_head) {
		struct head head = player_read(&player, layer, kv_head);

		ck_assert_uint_gt(head.nr_tokens, 0);
		for (uint32_t i = 0; i < head.nr_tokens; i++)
			if (kv_head || !is_extreme(head.tokens[i].position))
				require_token_faithful(&player, layer, kv_head, &head, i);
		head_free(&head);
	}
}
END_TEST

/* Every range is empty and every score ties. */
START_TEST(test_constant_tokens_read_back_as_they_were)
{
	const float constant = _i % 2 ? 0.5f : 0;
	struct player player;

	stage_open(1, LENGTH);
	for (uint32_t at = 0; at < LENGTH; at++) {
		struct script_token *token = &stage.script->layers[0][at];

		for (uint32_t i = 0; i < KV_HEADS * DIM; i++)
			token->keys[i / DIM][i % DIM] = token->values[i / DIM][i % DIM] = constant;
	}
	player = start(_i / 2);
	play_all(&player, _i / 2);
	for_each_head(&player, layer, kv_head) {
		struct head head = player_read(&player, layer, kv_head);
		const float *written = stage.script->layers[0][0].keys[0];

		ck_assert_uint_gt(head.nr_tokens, 0);
		for (uint32_t i = 0; i < head.nr_tokens; i++)
			require(row_distance(head.keys[i], written) < 1e-3 &&
				row_distance(head.values[i], written) < 1e-3);
		head_free(&head);
	}
}
END_TEST

/* The scales are f16, and so cannot reach it. */
START_TEST(test_value_beyond_f16_survives_in_a_bf16_model)
{
	static const char *const policies[] = { "keep:quant=int8", "kivi:residual=32", "zipcache" };
	struct rig_model model = stage_model(1);
	struct player player;
	struct head head;

	model.dtype = KVP_BF16;
	stage_open_with(model, PROMPT);
	stage.script->layers[0][70].values[0][3] = 0x1p100f;
	player = stage_player("%s", policies[_i]);
	player.unchecked = true;
	player_step(&player, PROMPT);
	require_faithful(&player);
	head = player_read(&player, 0, 0);
	ck_assert_uint_eq(head.tokens[70].value_bits, 16);
	ck_assert_uint_gt(rig_stats(stage.rig).pages_quantized, 0);
	head_free(&head);
}
END_TEST

void add_extreme_tests(TCase *tcase)
{
	tcase_add_loop_test(tcase, test_extreme_token_damages_no_other, 0,
			    NR_LOSSY_POLICIES * ARRAY_SIZE(extremes));
	tcase_add_loop_test(tcase, test_constant_tokens_read_back_as_they_were, 0,
			    2 * NR_LOSSY_POLICIES);
	tcase_add_loop_test(tcase, test_value_beyond_f16_survives_in_a_bf16_model, 0, 3);
	/* keep, kivi, zipcache, auto and quest. */
	for (int i = 1; i < NR_OTHER_POLICIES; i++) {
		int index = (NR_EVICTORS + i) * (int)ARRAY_SIZE(extremes) +
			    (i - 1) % (int)ARRAY_SIZE(extremes);

		rig_add_cuda(test_extreme_token_damages_no_other, index, index + 1);
	}
	rig_add_cuda(test_value_beyond_f16_survives_in_a_bf16_model, 0, 3);
}
