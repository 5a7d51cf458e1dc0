/* scissorhands.c - it counts recent hits, and drops a fixed number at each overflow. */
#include <math.h>

#include "tests/policy/cases.h"
#include "tests/policy/dense.h"

#define PROMPT 40
#define LENGTH 180
#define BUDGET 48
#define WINDOW 24
#define RECENT 10
/* Less than one hit over the whole length, and more than require_best_kept() calls a tie. */
#define AGE_PENALTY (1.0 / 256)

static bool hits[LENGTH][LENGTH]; /* by query, then token */

static void record_hits(uint32_t head, uint32_t position, const struct kept *seen)
{
	const struct dense_row *row = dense_attend(stage.script, 0, head, position, seen);

	for (uint32_t at = 0; at <= position; at++) {
		double shares = row->mean[at] * (position + 1);

		require_msg(!position || fabs(shares - 1) > 5e-6,
			    "the script leaves a hit to rounding");
		hits[position][at] = shares > 1;
	}
}

static uint32_t count_hits(uint32_t at, uint32_t first_query, uint32_t end_query)
{
	uint32_t count = 0;

	for (uint32_t query = first_query; query < end_query; query++)
		count += hits[query][at];
	return count;
}

START_TEST(test_each_overflow_drops_those_with_the_fewest_hits_in_the_window)
{
	const uint32_t head = _i % KV_HEADS, nr_dropped = _i < KV_HEADS ? BUDGET / 2 : BUDGET / 4;
	uint32_t nr_overflows = 0, nr_expired = 0;
	struct kept before = kept_all(PROMPT), after;
	struct player player;

	stage_open(1, LENGTH);
	player = stage_player("scissorhands:budget=%u,window=%u,growth=0%s", BUDGET, WINDOW,
			      _i < KV_HEADS ? "" : ",drop=0.25");
	player_step(&player, PROMPT);
	for (uint32_t position = 0; position < PROMPT; position++)
		record_hits(head, position, &before);
	for (uint32_t n = PROMPT + 1; n <= LENGTH; n++, before = after) {
		double counts[LENGTH], ranking[LENGTH];

		kept_add_next(&before);
		record_hits(head, n - 1, &before);
		player_step(&player, 1);
		after = kept_of(&player, 0, head);
		for (uint32_t at = 0; at < n; at++) {
			counts[at] = count_hits(at, n - WINDOW, n);
			ranking[at] = counts[at] + AGE_PENALTY * at;
			nr_expired += before.has[at] && count_hits(at, 0, n - WINDOW);
		}
		require(after.count == before.count - (before.count > BUDGET ? nr_dropped : 0));
		require_best_kept(&before, &after, ranking, 0, n - RECENT);
		require_scores(&player, 0, head, counts, n);
		nr_overflows += before.count > BUDGET;
	}
	ck_assert_uint_ge(nr_overflows, 5);
	ck_assert_uint_gt(nr_expired, 0);
}
END_TEST

START_TEST(test_later_layers_get_more)
{
	uint32_t peaks[3] = { 0 };
	struct player player;

	stage_open(ARRAY_SIZE(peaks), LENGTH);
	player = stage_player("scissorhands:budget=%u,window=%u", BUDGET, WINDOW);
	player.unchecked = true;
	for (player_step(&player, PROMPT + BUDGET); player.nr_tokens < LENGTH;
	     player_step(&player, 1))
		for_each_head(&player, layer, head)
			peaks[layer] = kvp_max(peaks[layer], kept_of(&player, layer, head).count);
	ck_assert_uint_eq(peaks[0], BUDGET * 3 / 4);
	ck_assert_uint_eq(peaks[1], BUDGET);
	ck_assert_uint_eq(peaks[2], BUDGET * 5 / 4);
}
END_TEST

void add_scissorhands_tests(TCase *tcase)
{
	tcase_add_loop_test(tcase,
			    test_each_overflow_drops_those_with_the_fewest_hits_in_the_window, 0,
			    2 * KV_HEADS);
	tcase_add_test(tcase, test_later_layers_get_more);
}
