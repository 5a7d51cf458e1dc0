/* fastgen.c - each head gets the first rule that recovers its attention, and keeps to it. */
#include <math.h>

#include "tests/policy/cases.h"
#include "tests/policy/dense.h"

#define PROMPT 200
#define LENGTH 240

/* Each adds to the one before it. */
enum rule {
	SPECIAL,
	PUNCTUATION,
	HEAVY,
	LOCAL,
	EVERYTHING,
	NR_RULES
};

/* A query head can follow each kind of token by a channel of its own. Recency takes two. */
static void open_with_marked_keys(void)
{
	struct rig_model model = stage_model(1);

	/* So that sines are stored as they are. */
	model.dtype = KVP_F32;
	stage_open_with(model, LENGTH);
	for (uint32_t at = 0; at < LENGTH; at++) {
		float *key = stage.script->layers[0][at].keys[0];

		key[SPECIAL] = stage.script->ids[at] == KVP_TOKEN_SPECIAL;
		key[PUNCTUATION] = stage.script->ids[at] != KVP_TOKEN_ORDINARY;
		key[HEAVY] = at % 9 == 0;
		key[LOCAL] = cosf((float)at / 100);
		key[LOCAL + 1] = sinf((float)at / 100);
	}
}

static void make_head_need(uint32_t q_head, enum rule rule)
{
	for (uint32_t at = 0; at < LENGTH; at++) {
		float *query = stage.script->layers[0][at].queries[q_head];

		memset(query, 0, (LOCAL + 2) * sizeof(*query));
		if (rule < LOCAL)
			query[rule] = 60;
		if (rule == LOCAL) {
			query[LOCAL] = 200 * cosf((float)at / 100);
			query[LOCAL + 1] = 200 * sinf((float)at / 100);
		}
	}
}

static double sums[LENGTH], heavy_threshold;
/* By default, 0.3 of the prompt. */
static uint32_t nr_heavy = 60, nr_local = 60;

static bool keeps(enum rule rule, uint32_t at, uint32_t nr_seen)
{
	return stage.script->ids[at] == KVP_TOKEN_SPECIAL ||
	       (rule >= PUNCTUATION && stage.script->ids[at] == KVP_TOKEN_PUNCTUATION) ||
	       (rule >= HEAVY && sums[at] >= heavy_threshold) ||
	       (rule >= LOCAL && at + nr_local >= nr_seen) || rule == EVERYTHING;
}

/* The mass that a rule keeps, averaged over the prompt's rows, in the worse of the query heads. */
static double recovery(enum rule rule)
{
	struct kept all = kept_all(PROMPT);
	double mass[GROUP] = { 0 };

	for (uint32_t position = 0; position < PROMPT; position++) {
		const struct dense_row *row = dense_attend(stage.script, 0, 0, position, &all);

		for (uint32_t at = 0; at <= position; at++)
			for (uint32_t i = 0; i < GROUP && keeps(rule, at, position + 1); i++)
				mass[i] += row->weights[i][at];
	}
	return fmin(mass[0], mass[1]) / PROMPT;
}

/* The second time round, with other shares. */
START_TEST(test_head_gets_the_first_rule_that_reaches_the_target)
{
	const enum rule rule = _i % NR_RULES;
	struct kept got, expected = kept_all(PROMPT);
	struct player player;

	if (_i >= NR_RULES) {
		nr_heavy = PROMPT / 4;
		nr_local = PROMPT / 2;
	}
	open_with_marked_keys();
	/* The more demanding query head decides. */
	make_head_need(0, SPECIAL);
	make_head_need(1, rule);
	dense_add_columns(stage.script, 0, 0, 0, PROMPT, sums);
	heavy_threshold = dense_threshold(sums, PROMPT, nr_heavy);
	ck_assert_double_ge(recovery(rule), 0.95);
	ck_assert(rule == SPECIAL || recovery(rule - 1) < 0.95);

	player = stage_player(_i < NR_RULES ? "fastgen" : "fastgen:heavy=0.25,local=0.5");
	player_step(&player, PROMPT);
	for (uint32_t at = 0; at < PROMPT; at++)
		expected.has[at] = keeps(rule, at, PROMPT);
	got = kept_of(&player, 0, 0);
	require_same_kept(&got, &expected);
}
END_TEST

START_TEST(test_rule_is_frozen_and_applied_in_decode)
{
	const enum rule rule = _i;
	uint32_t nr_by_sum = 0;
	struct player player;
	struct kept kept;

	open_with_marked_keys();
	for (uint32_t q_head = 0; q_head < GROUP; q_head++)
		make_head_need(q_head, rule);
	player = stage_player("fastgen");
	player_step(&player, PROMPT);
	/* The head now attends in another way. */
	for (uint32_t q_head = 0; q_head < GROUP; q_head++)
		make_head_need(q_head, rule == EVERYTHING ? SPECIAL : EVERYTHING);
	player_decode(&player, LENGTH - PROMPT);
	kept = kept_of(&player, 0, 0);
	heavy_threshold = INFINITY;
	for (uint32_t at = 0; at < LENGTH; at++) {
		require_msg(kept.has[at] || !keeps(rule, at, LENGTH), "position %u is gone", at);
		nr_by_sum += kept.has[at] && !keeps(rule, at, LENGTH);
	}
	if (rule == HEAVY || rule == LOCAL)
		ck_assert(nr_by_sum > nr_heavy / 2 && nr_by_sum <= LENGTH * nr_heavy / PROMPT);
	else
		ck_assert_uint_eq(nr_by_sum, 0);
}
END_TEST

START_TEST(test_raising_the_target_never_shrinks_a_head)
{
	static const double targets[] = { 0.001, 0.05, 0.3, 0.6, 0.7, 0.8, 0.9, 1 };
	struct kept before[KV_HEADS] = { 0 };
	uint32_t nr_growths = 0;

	stage_open(1, PROMPT);
	for (size_t i = 0; i < ARRAY_SIZE(targets); i++) {
		struct player player = stage_player("fastgen:recovery=%g", targets[i]);

		player_step(&player, PROMPT);
		for_each_head(&player, layer, head) {
			struct kept kept = kept_of(&player, layer, head);

			for (uint32_t at = 0; at < PROMPT; at++)
				require(kept.has[at] || !before[head].has[at]);
			nr_growths += kept.count > before[head].count;
			before[head] = kept;
		}
	}
	ck_assert_uint_ge(nr_growths, 4 * KV_HEADS);
	ck_assert_uint_eq(before[0].count + before[1].count, KV_HEADS * PROMPT);
}
END_TEST

START_TEST(test_model_without_token_classes_is_refused)
{
	struct kvp_seq_options options = KVP_INIT(kvp_seq_options, .policy = "fastgen");
	struct kvp_seq *seq;

	stage_open(1, 0);
	require_error(kvp_seq_create(stage.rig->model.handle, &options, &seq), -EINVAL, "class");
}
END_TEST

void add_fastgen_tests(TCase *tcase)
{
	tcase_add_loop_test(tcase, test_head_gets_the_first_rule_that_reaches_the_target, 0,
			    NR_RULES);
	tcase_add_loop_test(tcase, test_head_gets_the_first_rule_that_reaches_the_target,
			    NR_RULES + HEAVY, NR_RULES + EVERYTHING);
	tcase_add_loop_test(tcase, test_rule_is_frozen_and_applied_in_decode, 0, NR_RULES);
	tcase_add_test(tcase, test_raising_the_target_never_shrinks_a_head);
	tcase_add_test(tcase, test_model_without_token_classes_is_refused);
}
