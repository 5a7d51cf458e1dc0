/* scorer.c - a scorer registered through the public header decides what is kept. */
#include <math.h>

#include "tests/policy/cases.h"
#include "tests/policy/dense.h"

#define PROMPT 150
#define LENGTH 180
#define BUDGET 64
/* The defaults of "custom". */
#define SINKS 4
#define RECENT 32

static float score_from_table(void *context, const struct kvp_arrival *arrival)
{
	const struct script_token *token = &stage.script->layers[arrival->layer][arrival->position];

	require(arrival->size == sizeof(*arrival));
	require(arrival->key_dim == DIM && arrival->value_dim == DIM);
	require(arrival->token_id == stage.script->ids[arrival->position]);
	require(row_distance(arrival->key, token->keys[arrival->head]) == 0);
	require(row_distance(arrival->value, token->values[arrival->head]) == 0);
	return ((const float *)context)[arrival->position];
}

START_TEST(test_first_scores_decide_and_nan_is_lowest)
{
	static float table[LENGTH];
	struct kvp_scorer scorer = KVP_INIT(kvp_scorer, .name = "table",
					    .first_score = score_from_table, .context = table);
	struct kept all = kept_all(LENGTH);
	double scores[LENGTH];
	struct player player;

	for (uint32_t at = 0; at < LENGTH; at++) {
		table[at] = at % 7 ? (float)(at * 37 % 101) - 80 : NAN;
		scores[at] = at % 7 ? table[at] : -1000;
	}
	stage_open_on(rig_open(_i, 4 * MIB, RIG_NO_DISK), stage_model(2), LENGTH);
	require_ok(kvp_pager_add_scorer(stage.rig->pager, &scorer));
	player = stage_player("custom:scorer=table,budget=%u", BUDGET);
	player_step(&player, PROMPT);
	player_decode(&player, LENGTH - PROMPT);
	for_each_head(&player, layer, head) {
		struct kept kept = kept_of(&player, layer, head);

		ck_assert_uint_eq(kept.count, BUDGET);
		require_best_kept(&all, &kept, scores, SINKS, LENGTH - RECENT);
	}
}
END_TEST

static void add_weights(void *context, const struct kvp_observation *seen)
{
	_Atomic uint32_t *nr_calls = context;

	nr_calls[seen->position]++;
	for (uint32_t slot = 0; slot < seen->nr_slots; slot++) {
		bool visible = seen->positions[slot] <= seen->position;

		for (uint32_t row = 0; row < seen->nr_rows; row++) {
			float weight = seen->weights[row * seen->nr_slots + slot];

			require(visible == (weight > 0));
			seen->scores[slot] += weight / (float)seen->nr_rows;
		}
	}
}

static _Atomic uint32_t nr_calls[LENGTH]; /* by the query's position */

static struct player start_summing(uint32_t window)
{
	struct kvp_scorer scorer = KVP_INIT(kvp_scorer, .name = "sums", .window = window,
					    .observe = add_weights, .context = (void *)nr_calls);

	require_ok(kvp_pager_add_scorer(stage.rig->pager, &scorer));
	return stage_player("custom:scorer=sums,budget=%u,sinks=0", BUDGET);
}

START_TEST(test_observer_that_sums_weights_is_h2o)
{
	struct player custom, h2o;

	stage_open_on(rig_open(_i, 4 * MIB, RIG_NO_DISK), stage_model(2), LENGTH);
	custom = start_summing(0);
	h2o = stage_player("h2o:budget=%u", BUDGET);
	while (custom.nr_tokens < LENGTH) {
		player_step(&custom, custom.nr_tokens ? 1 : PROMPT);
		player_step(&h2o, h2o.nr_tokens ? 1 : PROMPT);
		require_same_sets(&custom, &h2o);
	}
	for (uint32_t at = 0; at < LENGTH; at++)
		require(nr_calls[at] == 2 * KV_HEADS);
}
END_TEST

START_TEST(test_observer_hears_only_of_its_window)
{
	double sums[PROMPT] = { 0 };
	struct player player;

	stage_open(1, PROMPT);
	player = start_summing(1);
	player_step(&player, PROMPT);
	player_probe(&player, 0, 1);
	for (uint32_t at = 0; at < PROMPT; at++)
		require(nr_calls[at] == (at == PROMPT - 1 ? KV_HEADS : 0));
	dense_add_columns(stage.script, 0, 1, PROMPT - 1, PROMPT, sums);
	require_scores(&player, 0, 1, sums, PROMPT);
}
END_TEST

START_TEST(test_bad_scorers_are_refused)
{
	static const char *const bad_names[] = { NULL, "", "Upper", "a,b",
						 "a-name-of-thirty-two-characters-" };
	struct kvp_seq_options options =
		KVP_INIT(kvp_seq_options, .policy = "custom:scorer=absent");
	struct kvp_scorer scorer = KVP_INIT(kvp_scorer, .name = "no-hooks");
	struct kvp_seq *seq;

	stage_open(1, 0);
	ck_assert_int_eq(kvp_pager_add_scorer(stage.rig->pager, &scorer), -EINVAL);
	scorer.observe = add_weights;
	for (size_t i = 0; i < ARRAY_SIZE(bad_names); i++) {
		scorer.name = bad_names[i];
		require_error(kvp_pager_add_scorer(stage.rig->pager, &scorer), -EINVAL, "name");
	}
	scorer.name = "first-channel";
	require_error(kvp_pager_add_scorer(stage.rig->pager, &scorer), -EEXIST, "first-channel");
	require_error(kvp_seq_create(stage.model.handle, &options, &seq), -EINVAL, "first-channel");
}
END_TEST

void add_scorer_tests(TCase *tcase)
{
	rig_add_test(tcase, test_first_scores_decide_and_nan_is_lowest);
	rig_add_test(tcase, test_observer_that_sums_weights_is_h2o);
	tcase_add_test(tcase, test_observer_hears_only_of_its_window);
	tcase_add_test(tcase, test_bad_scorers_are_refused);
}
