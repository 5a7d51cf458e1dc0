/* baselines.c - streaming, h2o and tova do what their papers define, step by step. */
#include "tests/policy/cases.h"
#include "tests/policy/dense.h"

#define PROMPT 100
#define LENGTH 170
#define BUDGET 48

START_TEST(test_streaming_keeps_exactly_the_sinks_and_the_newest)
{
	const uint32_t sinks = _i ? 7 : 4;
	struct player player;

	stage_open(1, LENGTH);
	player = stage_player("streaming:budget=%u%s", BUDGET, _i ? ",sinks=7" : "");
	player_step(&player, _i ? PROMPT : 1);
	for (; player.nr_tokens < LENGTH; player_step(&player, 1)) {
		struct kept expected = kept_all(player.nr_tokens);

		for (uint32_t at = sinks; at + BUDGET - sinks < player.nr_tokens; at++)
			expected.has[at] = false;
		for_each_head(&player, layer, head) {
			struct kept got = kept_of(&player, layer, head);

			require_same_kept(&got, &expected);
		}
	}
	ck_assert_uint_eq(rig_stats(stage.rig).tokens_evicted, KV_HEADS * (LENGTH - BUDGET));
}
END_TEST

START_TEST(test_h2o_sums_total_the_length_before_any_eviction)
{
	struct player player;

	stage_open(1, LENGTH);
	player = stage_player("h2o:budget=%u", LENGTH);
	player_step(&player, PROMPT);
	player_decode(&player, 20);
	for_each_head(&player, layer, kv_head) {
		struct head head = player_read(&player, layer, kv_head);
		double total = 0;

		for (uint32_t i = 0; i < head.nr_tokens; i++)
			total += head.tokens[i].score;
		ck_assert_double_eq_tol(total, PROMPT + 20, 1e-2);
		head_free(&head);
	}
}
END_TEST

START_TEST(test_h2o_keeps_the_newest_and_the_largest_sums)
{
	const uint32_t head = _i % KV_HEADS, recent = _i < KV_HEADS ? BUDGET / 2 : 5;
	struct kept before = kept_all(PROMPT);
	double sums[LENGTH] = { 0 };
	struct player player;

	stage_open(1, LENGTH);
	player = stage_player("h2o:budget=%u%s", BUDGET, recent == 5 ? ",recent=5" : "");
	player_step(&player, PROMPT);
	dense_add_columns(stage.script, 0, head, 0, PROMPT, sums);
	while (player.nr_tokens < LENGTH) {
		struct kept after = kept_of(&player, 0, head);
		const struct dense_row *row;

		require(after.count == BUDGET);
		require_best_kept(&before, &after, sums, 0, player.nr_tokens - recent);
		require_scores(&player, 0, head, sums, LENGTH);
		before = after;
		kept_add_next(&before);
		row = dense_attend(stage.script, 0, head, player.nr_tokens, &before);
		for (uint32_t at = 0; at <= player.nr_tokens; at++)
			sums[at] += row->mean[at];
		player_step(&player, 1);
	}
}
END_TEST

START_TEST(test_tova_drops_from_all_heads_what_the_latest_query_heeds_least)
{
	struct kept before[2] = { kept_all(PROMPT), kept_all(PROMPT) };
	bool dropped_newest = false;
	struct player player;

	stage_open(2, LENGTH);
	player = stage_player("tova:budget=%u", BUDGET);
	for (player_step(&player, PROMPT); player.nr_tokens < LENGTH; player_step(&player, 1)) {
		for (uint32_t layer = 0; layer < 2; layer++) {
			struct kept after = kept_of(&player, layer, 0);
			double scores[LENGTH] = { 0 };

			for (uint32_t head = 0; head < KV_HEADS; head++) {
				const struct dense_row *row =
					dense_attend(stage.script, layer, head,
						     player.nr_tokens - 1, &before[layer]);
				struct kept other = kept_of(&player, layer, head);

				require_same_kept(&other, &after);
				for (uint32_t at = 0; at < player.nr_tokens; at++)
					scores[at] += row->mean[at];
			}
			require(after.count == BUDGET);
			require_best_kept(&before[layer], &after, scores, 0, player.nr_tokens);
			dropped_newest |= !after.has[player.nr_tokens - 1];
			before[layer] = after;
			kept_add_next(&before[layer]);
		}
	}
	ck_assert(dropped_newest);
}
END_TEST

void add_baseline_tests(TCase *tcase)
{
	tcase_add_loop_test(tcase, test_streaming_keeps_exactly_the_sinks_and_the_newest, 0, 2);
	tcase_add_test(tcase, test_h2o_sums_total_the_length_before_any_eviction);
	tcase_add_loop_test(tcase, test_h2o_keeps_the_newest_and_the_largest_sums, 0, 2 * KV_HEADS);
	tcase_add_test(tcase, test_tova_drops_from_all_heads_what_the_latest_query_heeds_least);
	stage_add_cuda(test_h2o_sums_total_the_length_before_any_eviction, 0, 1);
}
