/* snapkv.c - SnapKV's selection, and the budgets that PyramidKV and Ada-KV give it. */
#include <math.h>

#include "tests/policy/cases.h"
#include "tests/policy/dense.h"

#define PROMPT 300
#define BUDGET 96
#define NR_LAYERS 4

struct selection {
	uint32_t window;
	uint32_t width;
	bool by_max;
};

static const struct selection snapkv = { 32, 5, false };
static const struct selection pyramidkv = { 8, 7, true };
static const struct selection ada = { 32, 7, true };

static void window_means(const struct selection *selection, uint32_t layer, uint32_t head,
			 double *means)
{
	memset(means, 0, PROMPT * sizeof(*means));
	dense_add_columns(stage.script, layer, head, PROMPT - selection->window, PROMPT, means);
	for (uint32_t at = 0; at < PROMPT; at++)
		means[at] /= selection->window;
}

/* Writes a score for each token before the window. */
static void pooled_scores(const struct selection *selection, uint32_t layer, uint32_t head,
			  double *scores)
{
	uint32_t end = PROMPT - selection->window, reach = selection->width / 2;
	double means[PROMPT];

	window_means(selection, layer, head, means);
	for (uint32_t at = 0; at < end; at++) {
		scores[at] = 0;
		for (uint32_t i = kvp_excess(at, reach); i < kvp_min(at + reach + 1, end); i++)
			scores[at] = selection->by_max ? fmax(scores[at], means[i]) :
							 scores[at] + means[i] / selection->width;
	}
}

/* The head has its window and its best tokens. Returns how many of those. */
static uint32_t require_selected(const struct player *player, const struct selection *selection,
				 uint32_t layer, uint32_t head)
{
	struct kept all = kept_all(PROMPT), kept = kept_of(player, layer, head);
	double scores[PROMPT];

	pooled_scores(selection, layer, head, scores);
	require_best_kept(&all, &kept, scores, 0, PROMPT - selection->window);
	return kept.count - selection->window;
}

static struct player prefilled(const char *policy, uint32_t budget)
{
	struct player player = stage_player("%s,budget=%u", policy, budget);

	player_step(&player, PROMPT);
	return player;
}

START_TEST(test_snapkv_keeps_its_window_and_the_best_pooled_means)
{
	const struct selection *selection = _i ? &pyramidkv : &snapkv;
	struct player player;

	stage_open(1, PROMPT);
	player = prefilled(_i ? "snapkv:window=8,pool=max,width=7" : "snapkv:sinks=0", BUDGET);
	for_each_head(&player, layer, head) {
		double means[PROMPT];

		ck_assert_uint_eq(require_selected(&player, selection, layer, head),
				  BUDGET - selection->window);
		window_means(selection, layer, head, means);
		require_scores(&player, layer, head, means, PROMPT - selection->window);
	}
}
END_TEST

START_TEST(test_a_spike_carries_its_neighbours_under_max_pooling)
{
	struct kept got, expected = kept_all(PROMPT);
	const uint32_t spike = 100;
	struct player player;

	stage_open(1, PROMPT);
	stage.script->layers[0][spike].keys[0][0] = 16;
	player = prefilled("snapkv:window=8,pool=max,width=7", 8 + 7);
	for (uint32_t at = 0; at < PROMPT - 8; at++)
		expected.has[at] = at >= spike - 3 && at <= spike + 3;
	got = kept_of(&player, 0, 0);
	require_same_kept(&got, &expected);
}
END_TEST

START_TEST(test_snapkv_goes_on_in_strides_and_spares_its_window)
{
	const uint32_t stride = 16;
	uint32_t count = BUDGET, nr_drops = 0;
	struct player player;

	stage_open(1, PROMPT + 4 * stride);
	player = prefilled("snapkv:stride=16", BUDGET);
	while (player.nr_tokens < stage.script->nr_tokens) {
		struct kept kept;

		player_step(&player, 1);
		kept = kept_of(&player, 0, 0);
		nr_drops += count == BUDGET;
		count += count == BUDGET ? 1 - stride : 1;
		ck_assert_uint_eq(kept.count, count);
		for (uint32_t at = player.nr_tokens - snapkv.window; at < player.nr_tokens; at++)
			require(kept.has[at]);
	}
	ck_assert_uint_eq(nr_drops, 4);
}
END_TEST

/* The paper's schedule, without its window and without flooring the step. */
static double pyramid_budget(uint32_t budget, uint32_t window, uint32_t layer)
{
	uint32_t mean = budget - window;
	uint32_t high = kvp_min(2 * mean - mean / 20, PROMPT - window), low = 2 * mean - high;

	if (PROMPT < 2 * mean)
		return mean;
	return high - (double)layer * (high - low) / (NR_LAYERS - 1);
}

START_TEST(test_pyramid_budgets_fall_evenly_around_the_mean)
{
	/* In the second the first layer would get more than there is, and the third stays flat. */
	static const uint32_t budgets[] = { BUDGET, 180, 200 };
	const struct selection *selection = _i ? &ada : &pyramidkv;
	const uint32_t budget = budgets[_i];
	struct player player;

	stage_open(NR_LAYERS, PROMPT);
	player = prefilled(_i ? "pyramidkv:window=32" : "pyramidkv:sinks=0", budget);
	for_each_head(&player, layer, head)
		ck_assert_double_eq_tol(require_selected(&player, selection, layer, head),
					pyramid_budget(budget, selection->window, layer), 1.01);
	ck_assert_uint_le(player_stats(&player).kept_tokens, budget * NR_LAYERS * KV_HEADS);
}
END_TEST

START_TEST(test_an_even_split_is_snapkv)
{
	static const char *const pairs[][2] = {
		{ "pyramidkv:beta=1", "snapkv:window=8,pool=max,width=7" },
		{ "ada-snapkv:alpha=1", "snapkv:pool=max,width=7" },
		{ "ada-pyramid:alpha=1", "pyramidkv:window=32" },
	};
	struct player got, expected;

	stage_open(NR_LAYERS, PROMPT);
	got = prefilled(pairs[_i][0], BUDGET);
	expected = prefilled(pairs[_i][1], BUDGET);
	ck_assert_uint_le(player_stats(&got).kept_tokens, BUDGET * NR_LAYERS * KV_HEADS);
	require_same_sets(&got, &expected);
}
END_TEST

/* How many of the layer's best @mean * KV_HEADS scores are head 0's. */
static uint32_t first_head_share(uint32_t layer, uint32_t mean)
{
	uint32_t end = PROMPT - ada.window, above[KV_HEADS] = { 0 }, tied[KV_HEADS] = { 0 };
	double scores[KV_HEADS * PROMPT], threshold;

	for (uint32_t head = 0; head < KV_HEADS; head++)
		pooled_scores(&ada, layer, head, scores + head * end);
	threshold = dense_threshold(scores, KV_HEADS * end, KV_HEADS * mean);
	for (uint32_t i = 0; i < KV_HEADS * end; i++) {
		above[i / end] += scores[i] > threshold;
		tied[i / end] += scores[i] == threshold;
	}
	/* Pooling makes ties, but only within a head. */
	return tied[0] ? KV_HEADS * mean - above[1] : above[0];
}

/* At alpha 0 that is the layer's best tokens, so no other split holds more of the scores. */
START_TEST(test_ada_moves_budget_to_the_head_with_the_best_scores)
{
	static const struct {
		const char *policy;
		double alpha;
		bool pyramid;
	} cases[] = { { "ada-snapkv:alpha=0", 0, false },
		      { "ada-snapkv:sinks=0", 0.2, false },
		      { "ada-pyramid:sinks=0", 0.2, true } };
	const double alpha = cases[_i].alpha;
	struct player player;

	stage_open(cases[_i].pyramid ? NR_LAYERS : 1, PROMPT);
	player = prefilled(cases[_i].policy, BUDGET);
	for (uint32_t layer = 0; layer < stage.model.nr_layers; layer++) {
		uint32_t first = require_selected(&player, &ada, layer, 0);
		uint32_t second = require_selected(&player, &ada, layer, 1);
		uint32_t mean = (first + second + 1) / KV_HEADS,
			 share = first_head_share(layer, mean);
		double tolerance = alpha == 0 ? 0.01 : 2;

		ck_assert_double_eq_tol((first + second) / 2.0,
					cases[_i].pyramid ?
						pyramid_budget(BUDGET, ada.window, layer) :
						BUDGET - ada.window,
					tolerance);
		ck_assert_double_eq_tol(first, (1 - alpha) * share + alpha * mean, tolerance);
		/* Or an even split would pass. */
		ck_assert(layer || fabs((double)share - mean) > 15);
	}
}
END_TEST

void add_snapkv_tests(TCase *tcase)
{
	tcase_add_loop_test(tcase, test_snapkv_keeps_its_window_and_the_best_pooled_means, 0, 2);
	tcase_add_test(tcase, test_a_spike_carries_its_neighbours_under_max_pooling);
	tcase_add_test(tcase, test_snapkv_goes_on_in_strides_and_spares_its_window);
	tcase_add_loop_test(tcase, test_pyramid_budgets_fall_evenly_around_the_mean, 0, 3);
	tcase_add_loop_test(tcase, test_an_even_split_is_snapkv, 0, 3);
	tcase_add_loop_test(tcase, test_ada_moves_budget_to_the_head_with_the_best_scores, 0, 3);
}
