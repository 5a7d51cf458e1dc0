/* positions.c - positions by cache rank are RoPE applied to the ranks. */
#include <math.h>

#include "tests/policy/cases.h"
#include "tests/support/reference.h"

#define PROMPT 90
#define LENGTH 200
#define BUDGET 44

/* The stage's script becomes what an engine would pass. Returns it as it was before RoPE. */
static struct script *rotate_script(void)
{
	struct script *plain = script_copy(stage.script);

	for (uint32_t at = 0; at < LENGTH; at++) {
		struct script_token *token = &stage.script->layers[0][at];

		for (uint32_t head = 0; head < Q_HEADS; head++)
			script_rotate(stage.model.layers, token->queries[head], at);
		for (uint32_t head = 0; head < KV_HEADS; head++)
			script_rotate(stage.model.layers, token->keys[head], at);
	}
	return plain;
}

/* Attends again in the open step. No position in the reference exceeds the budget. */
static void require_attention_by_rank(const struct player *player, const struct script *plain)
{
	static float keys[BUDGET + 1][DIM], values[BUDGET + 1][DIM];
	float output[Q_HEADS][DIM], log_sum_exp[Q_HEADS], query[DIM];
	struct kvp_attend_call call = KVP_INIT(kvp_attend_call);
	struct kvp_attend_item item = KVP_INIT(
		kvp_attend_item, .seq = player->seq, .nr_queries = 1,
		.queries = { stage.script->layers[0][player->nr_tokens].queries, .dtype = KVP_F32 },
		.output = { output, .dtype = KVP_F32 }, .log_sum_exp = log_sum_exp);
	double mass[BUDGET + 1] = { 0 };

	require_ok(kvp_attend(&call, &item, 1));
	for (uint32_t head = 0; head < Q_HEADS; head++) {
		struct kept kept = kept_of(player, 0, head / GROUP);
		struct reference_row row = {
			query, *keys, *values, DIM, DIM, .scale = 1 / sqrt(DIM)
		};

		require(kept.count <= BUDGET + 1);
		for (uint32_t at = 0; at < kept.nr_seen; at++) {
			if (!kept.has[at])
				continue;
			memcpy(keys[row.end], plain->layers[0][at].keys[head / GROUP],
			       sizeof(*keys));
			memcpy(values[row.end], plain->layers[0][at].values[head / GROUP],
			       sizeof(*values));
			script_rotate(stage.model.layers, keys[row.end], row.end);
			row.end++;
		}
		memcpy(query, plain->layers[0][player->nr_tokens].queries[head], sizeof(query));
		script_rotate(stage.model.layers, query, row.end - 1);
		reference_check_row(&row, output[head], KVP_FORMAT_F32, log_sum_exp[head], mass);
	}
}

static const char *const by_rank[] = { "streaming:sinks=4", "cascade:sinks=4" };

START_TEST(test_attention_is_that_of_keys_rotated_to_their_ranks)
{
	struct rig_model model = stage_model(1);
	struct player player;
	struct script *plain;

	/* So that rotated keys are stored as they are. */
	model.dtype = KVP_F32;
	stage_add_rope(&model, _i / 2 == 2 ? DIM / 4 : DIM / 2, _i / 2 == 1);
	stage_open_with(model, LENGTH);
	plain = rotate_script();
	player = stage_player("%s,budget=%u", by_rank[_i % 2], BUDGET);
	for (player_step(&player, PROMPT); player.nr_tokens < LENGTH; player_commit(&player)) {
		require_ok(player_forward(&player, 1));
		if (player.nr_tokens % 11 == 0)
			require_attention_by_rank(&player, plain);
	}
	script_free(plain);
}
END_TEST

START_TEST(test_original_positions_leave_keys_alone)
{
	struct rig_model model = stage_model(1);
	struct player player;

	stage_add_rope(&model, DIM / 2, false);
	stage_open_with(model, LENGTH);
	player = stage_player("%s,budget=%u,positions=original", by_rank[_i], BUDGET);
	player_step(&player, PROMPT);
	player_decode(&player, 10);
	ck_assert_uint_le(player_stats(&player).kept_tokens, KV_HEADS * BUDGET);
	require_faithful(&player);
}
END_TEST

/* The player compares attention with the shifted keys that read back. */
START_TEST(test_quantized_keys_are_shifted_too)
{
	struct rig_model model = stage_model(1);
	uint32_t nr_shifted = 0;
	struct player player;
	struct head head;

	stage_add_rope(&model, DIM / 2, false);
	stage_open_on(rig_open(_i, 64 * MIB, RIG_NO_DISK), model, 540);
	player = stage_player("cascade:budget=260,sinks=4,quant=int8");
	player_step(&player, 500);
	player_decode(&player, 40);
	head = player_read(&player, 0, 0);
	for (uint32_t i = 0; i < head.nr_tokens; i++) {
		const struct kvp_kept_token *token = &head.tokens[i];
		float *written = stage.script->layers[0][token->position].keys[0];

		require(token->position + token->shift == 540 - head.nr_tokens + i);
		script_rotate(stage.model.layers, written, token->shift);
		require(row_distance(head.keys[i], written) < 0.01);
		nr_shifted += token->shift && token->key_bits == 8;
	}
	ck_assert_uint_gt(nr_shifted, PAGE_TOKENS);
	head_free(&head);
}
END_TEST

START_TEST(test_ranks_cannot_be_asked_of_a_model_without_rope)
{
	struct kvp_seq_options options =
		KVP_INIT(kvp_seq_options, .policy = "streaming:positions=rank");
	struct kvp_seq *seq;

	stage_open(1, 0);
	require_error(kvp_seq_create(stage.model.handle, &options, &seq), -EINVAL, "RoPE");
}
END_TEST

void add_position_tests(TCase *tcase)
{
	/* Each policy with halves, interleaved pairs, and RoPE on half of the channels. */
	tcase_add_loop_test(tcase, test_attention_is_that_of_keys_rotated_to_their_ranks, 0, 6);
	tcase_add_loop_test(tcase, test_original_positions_leave_keys_alone, 0, 2);
	rig_add_test(tcase, test_quantized_keys_are_shifted_too);
	tcase_add_test(tcase, test_ranks_cannot_be_asked_of_a_model_without_rope);
	rig_add_cuda(test_attention_is_that_of_keys_rotated_to_their_ranks, 1, 3);
}
