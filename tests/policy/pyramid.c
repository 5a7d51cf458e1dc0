/* pyramid.c - PyramidInfer beside its rules, computed from dense attention. */
#include <math.h>

#include "tests/policy/cases.h"
#include "tests/policy/dense.h"
#include "tests/prefix/cases.h"

#define FEWEST_TOKENS 64
#define BATCH_TOKENS 16
#define EVERY_LAYER RIG_MAX_LAYERS

struct rules {
	double keep, decode, recent;
	uint32_t every, window, sinks;
};

static const struct rules defaults = { 0.9, 0.1, 0.2, 1, 32, 4 };
static const struct rules steep = { 0.5, 0.3, 0.2, 1, 8, 4 };

/* Knows what each layer must hold. Between near ties it follows the pager. */
struct judge {
	struct player player;
	struct rules rules;
	uint32_t judged_end;
	uint32_t nr_protected;
	struct kept held[RIG_MAX_LAYERS];
	double scores[RIG_MAX_LAYERS][MAX_TOKENS];
};

static struct judge judges[2];

static void open_stage(enum rig_kind kind, uint32_t nr_layers, uint32_t nr_tokens)
{
	stage_open_on(rig_open(kind, 16 * MIB, RIG_NO_DISK), stage_model(nr_layers), nr_tokens);
}

static struct judge *judge_start(struct judge *judge, const struct rules *rules)
{
	memset(judge, 0, sizeof(*judge));
	judge->rules = *rules;
	judge->player = rules == &defaults ?
				stage_player("pyramidinfer") :
				stage_player("pyramidinfer:keep=%g,decode=%g,recent=%g,every=%u,"
					     "window=%u,sinks=%u",
					     rules->keep, rules->decode, rules->recent,
					     rules->every, rules->window, rules->sinks);
	for (uint32_t layer = 0; layer < stage.model.nr_layers; layer++)
		for (uint32_t at = 0; at < rules->sinks; at++)
			judge->scores[layer][at] = INFINITY;
	return judge;
}

static double share_at(uint32_t layer, double least)
{
	return least + (1 - least) * (1 + cos(M_PI * layer / stage.model.nr_layers)) / 2;
}

static struct kept part_of(const struct kept *kept, uint32_t first, uint32_t end)
{
	struct kept part = { .nr_seen = kept->nr_seen };

	for (uint32_t at = first; at < end; at++) {
		part.has[at] = kept->has[at];
		part.count += kept->has[at];
	}
	return part;
}

/* Of [@first, @end), @layer must now hold just the best @nr_kept of the @candidates. */
static void follow_cut(struct judge *judge, uint32_t layer, const struct kept *candidates,
		       const double *scores, uint32_t nr_kept, uint32_t first, uint32_t end)
{
	struct kept got = kept_of(&judge->player, layer, 0);

	got = part_of(&got, first, end);
	nr_kept = kvp_max(nr_kept, kvp_excess(kvp_min(judge->rules.sinks, end), first));
	require_msg(got.count == kvp_min(nr_kept, candidates->count),
		    "layer %u holds %u of the positions %u to %u, not the best %u of %u", layer,
		    got.count, first, end - 1, nr_kept, candidates->count);
	require_best_kept(candidates, &got, scores, first, end);
	memcpy(judge->held[layer].has + first, got.has + first, end - first);
}

static void follow_prompt(struct judge *judge, uint32_t first, uint32_t end)
{
	for (uint32_t layer = 0; layer + 1 < stage.model.nr_layers; layer++) {
		struct kept candidates = part_of(&judge->held[layer], first, end);
		double share = layer % judge->rules.every ? 1 : share_at(layer, judge->rules.keep);
		uint32_t nr_kept = (uint32_t)(share * candidates.count);

		follow_cut(judge, layer + 1, &candidates, judge->scores[layer],
			   nr_kept > FEWEST_TOKENS ? nr_kept : candidates.count, first, end);
	}
	judge->judged_end = end;
}

static void follow_batches(struct judge *judge, uint32_t limit)
{
	for (; judge->judged_end + BATCH_TOKENS <= limit; judge->judged_end += BATCH_TOKENS) {
		const uint32_t first = judge->judged_end, end = first + BATCH_TOKENS;

		for (uint32_t layer = 0; layer < stage.model.nr_layers; layer++) {
			struct kept candidates =
				part_of(&judge->held[kvp_excess(layer, 1)], first, end);
			double share = 0.9 * share_at(layer, judge->rules.decode);

			follow_cut(judge, layer, &candidates, judge->scores[layer],
				   kvp_max((uint32_t)(BATCH_TOKENS * share), 1), first, end);
		}
	}
}

static void require_nested(const struct player *player)
{
	struct kept before = kept_of(player, 0, 0);

	for_each_head(player, layer, head) {
		struct kept got = kept_of(player, layer, head);

		for (uint32_t at = 0; at < got.nr_seen; at++)
			require_msg(got.has[at] == before.has[at] || (!head && before.has[at]),
				    "layer %u, head %u differs from the one before at position %u",
				    layer, head, at);
		before = got;
	}
}

static void require_held(const struct judge *judge)
{
	for_each_head(&judge->player, layer, head) {
		struct kept got = kept_of(&judge->player, layer, head);

		require_same_kept(&got, &judge->held[layer]);
	}
	require_nested(&judge->player);
}

/* Returns how many tokens it ran. Without @selects, that is all of them. */
static uint32_t run_layer(const struct player *player, uint32_t layer, bool selects,
			  struct kept *held)
{
	uint32_t indices[MAX_TOKENS], count = player->step_tokens;

	for (uint32_t i = 0; i < count; i++)
		indices[i] = selects ? UINT32_MAX : i;
	if (selects)
		require_ok(kvp_step_select(player->seq, layer, indices, &count));
	for (uint32_t i = 0; i < count; i++) {
		require(indices[i] < (i + 1 < count ? indices[i + 1] : player->step_tokens));
		if (held)
			held->has[player->nr_tokens + indices[i]] = true;
	}
	require_ok(player_run_selected(player, layer, indices, count));
	return count;
}

/* The rows from @first to @end count, each @gain more than the one before. */
static void add_scores(struct judge *judge, uint32_t first, uint32_t end, double gain)
{
	for_each_head(&judge->player, layer, head) {
		for (uint32_t row = first; row < end; row++) {
			const struct dense_row *dense = dense_attend(
				judge->player.script, layer, head, row, &judge->held[layer]);

			for (uint32_t at = 0; at <= row; at++)
				judge->scores[layer][at] +=
					(1 + gain * (row - first)) * dense->mean[at];
		}
	}
}

/* Asks for a selection in the layers up to @last_selecting. Returns how many tokens it spared. */
static uint32_t run_step(struct judge *judge, uint32_t nr_tokens, uint32_t last_selecting)
{
	uint32_t nr_spared = 0;

	require_ok(player_begin(&judge->player, nr_tokens));
	for (uint32_t layer = 0; layer < stage.model.nr_layers; layer++) {
		judge->held[layer].nr_seen += nr_tokens;
		nr_spared += nr_tokens - run_layer(&judge->player, layer,
						   layer && layer <= last_selecting,
						   &judge->held[layer]);
	}
	player_commit(&judge->player);
	return nr_spared;
}

/* One span, in steps of up to @chunk_tokens. Returns how many tokens the engine was spared. */
static uint32_t play(struct judge *judge, uint32_t nr_tokens, uint32_t chunk_tokens,
		     uint32_t last_selecting)
{
	const uint32_t first = judge->player.nr_tokens, end = first + nr_tokens;
	const uint32_t nr_protected = (uint32_t)(judge->rules.recent * nr_tokens) + 1;
	/* The decode rule never gets a sequence's first span. */
	const bool is_prompt = nr_tokens > nr_protected + (first ? FEWEST_TOKENS : 0);
	uint32_t nr_spared = 0;

	if (chunk_tokens < nr_tokens)
		require_ok(kvp_seq_expect_prompt(judge->player.seq, end));
	while (judge->player.nr_tokens < end) {
		require_held(judge);
		nr_spared += run_step(judge, kvp_min(chunk_tokens, end - judge->player.nr_tokens),
				      last_selecting);
	}
	if (is_prompt) {
		add_scores(judge, end - nr_protected, end, 0.2 / kvp_max(nr_protected - 1, 1));
		judge->nr_protected = nr_protected;
		follow_batches(judge, first);
		follow_prompt(judge, first, end - nr_protected);
	} else {
		add_scores(judge, first, end, 0);
	}
	follow_batches(judge, kvp_excess(end, kvp_max(judge->rules.window, judge->nr_protected)));
	require_held(judge);
	return nr_spared;
}

static uint32_t prefill(struct judge *judge, uint32_t nr_tokens)
{
	return play(judge, nr_tokens, nr_tokens, EVERY_LAYER);
}

static void decode(struct judge *judge, uint32_t nr_steps, uint32_t nr_tokens)
{
	while (nr_steps--)
		require(!prefill(judge, nr_tokens));
}

static uint32_t nr_held(const struct judge *judge, uint32_t layer)
{
	return kept_of(&judge->player, layer, 0).count;
}

/* 61 are protected. Of the other 239, 0.985 are 235, and 0.95 of those are 223. */
START_TEST(test_by_default_a_prompts_layers_shrink_by_the_recurrence)
{
	struct judge *judge = (open_stage(_i, 4, 300), judge_start(judges, &defaults));

	ck_assert_uint_eq(prefill(judge, 300), 4 + 16);
	ck_assert(nr_held(judge, 1) == 300 && nr_held(judge, 2) == 61 + 235 &&
		  nr_held(judge, 3) == 61 + 223);
	ck_assert_uint_eq(rig_stats(stage.rig).tokens_evicted, KV_HEADS * (4 + 16));
	ck_assert_uint_eq(player_stats(&judge->player).kept_tokens, KV_HEADS * (4 * 300 - 20));
	require_faithful(&judge->player);
}
END_TEST

START_TEST(test_each_layer_selects_what_the_one_before_heeded_most)
{
	struct judge *judge = (open_stage(_i, 3, 170), judge_start(judges, &steep));

	ck_assert_uint_gt(prefill(judge, 150), 0);
	decode(judge, 2, 9);
	require_faithful(&judge->player);
	player_probe(&judge->player, 2, 2);
}
END_TEST

START_TEST(test_parameters_shape_the_pyramid)
{
	static const struct rules cases[] = {
		{ 0.5, 0.1, 0.2, 2, 32, 4 }, /* layers 1 and 3 pass everything on */
		{ 0, 0, 0.1, 1, 4, 0 }, /* the deep layers would be left with too few */
		{ 0.4, 1, 0, 1, 40, 150 }, /* more sinks than places, and one protected token */
	};
	struct judge *judge = (open_stage(RIG_CPU, 6, 290), judge_start(judges, &cases[_i]));

	ck_assert_uint_gt(prefill(judge, 220), 0);
	decode(judge, 2, 35);
}
END_TEST

/* With 3 layers and keep=0, layer 1 passes on three quarters: 64 of 86, or 65 of 87. */
START_TEST(test_a_layer_is_never_cut_to_64_tokens)
{
	static const struct rules rules = { 0, 0.1, 0, 1, 32, 4 };

	open_stage(RIG_CPU, 3, 88);
	ck_assert_uint_eq(prefill(judge_start(judges, &rules), 1 + 86), 0);
	ck_assert_uint_eq(prefill(judge_start(judges, &rules), 1 + 87), 87 - 65);
}
END_TEST

START_TEST(test_ties_keep_the_newer)
{
	struct judge *judge = (open_stage(RIG_CPU, 3, 150), judge_start(judges, &steep));
	uint32_t nr_spared;

	for (uint32_t at = 0; at < 150; at++)
		memset(stage.script->layers[1][at].keys, 0, sizeof(float[KV_HEADS][DIM]));
	nr_spared = prefill(judge, 150);
	ck_assert_uint_gt(nr_spared, 0);
	for (uint32_t at = 0; at < 150; at++)
		require(judge->held[2].has[at] == (at < 4 || at >= 4 + nr_spared));
}
END_TEST

/* The last chunk is shorter than the protected part. */
START_TEST(test_what_an_engine_does_not_skip_is_cut_at_the_commit)
{
	static const struct {
		uint32_t chunk_tokens, last_selecting;
	} cases[] = { { 200, 0 }, { 200, 2 }, { 90, EVERY_LAYER } };
	struct judge *judge =
		(open_stage(_i % 2 ? RIG_CPU : RIG_DEFERRED, 4, 220), judge_start(judges, &steep));
	uint32_t nr_spared = play(judge, 200, cases[_i].chunk_tokens, cases[_i].last_selecting);

	ck_assert_uint_eq(nr_spared, _i == 1 ? 200 - nr_held(judge, 2) : 0);
	ck_assert_uint_lt(nr_held(judge, 3), nr_held(judge, 2));
	decode(judge, 2, 10);
	require_faithful(&judge->player);
}
END_TEST

START_TEST(test_an_engine_need_attend_only_with_the_protected_rows)
{
	struct judge *judge = (open_stage(RIG_CPU, 3, 150), judge_start(judges, &steep));
	struct player lazy = judge_start(judges + 1, &steep)->player;
	uint32_t nr_queries;

	play(judge, 150, 150, 0);
	require_ok(player_forward(&lazy, 150));
	require_ok(kvp_step_observed_queries(lazy.seq, &nr_queries));
	ck_assert_uint_eq(nr_queries, 31);
	player_commit(&lazy);
	require_same_contents(&lazy, &judge->player);
}
END_TEST

START_TEST(test_decoding_cuts_each_batch_that_leaves_the_window)
{
	struct judge *judge = (open_stage(_i, 4, 100), judge_start(judges, &defaults));

	/* From position 15 on, and with p = 1, 0.868, 0.55 and 0.232. */
	prefill(judge, 20);
	decode(judge, 6, 7);
	ck_assert_uint_eq(nr_held(judge, 3), 62);
	decode(judge, 1, 1);
	ck_assert(nr_held(judge, 0) == 47 + 14 && nr_held(judge, 1) == 47 + 12 &&
		  nr_held(judge, 2) == 47 + 7 && nr_held(judge, 3) == 47 + 3);
	decode(judge, 17, 1);
	require_faithful(&judge->player);
}
END_TEST

START_TEST(test_sinks_outlast_the_decode_rule)
{
	static const struct rules rules = { 0.9, 0, 0.2, 1, 4, 19 };
	struct judge *judge = (open_stage(RIG_CPU, 6, 60), judge_start(judges, &rules));

	decode(judge, 1, 1);
	decode(judge, 2, 27);
	ck_assert_uint_eq(nr_held(judge, 5), 19 + 1 + 7);
}
END_TEST

/* A turn of 81 tokens has 64 unprotected ones, and so is left to the decode rule. */
START_TEST(test_a_later_turn_is_a_prompt_only_if_it_is_long)
{
	struct judge *judge = (open_stage(_i, 3, 440), judge_start(judges, &steep));

	prefill(judge, 120);
	decode(judge, 1, 81);
	ck_assert_uint_gt(prefill(judge, 130), 0);
	prefill(judge, 82);
	decode(judge, 2, 11);
}
END_TEST

START_TEST(test_a_step_that_has_selected_can_be_aborted)
{
	struct judge *judge = (open_stage(_i, 4, 190), judge_start(judges, &steep));

	prefill(judge, 20);
	for (uint32_t nr_layers = 2; nr_layers <= 4; nr_layers++) {
		uint32_t indices[150], count;

		require_ok(player_begin(&judge->player, 150));
		for (uint32_t layer = 0; layer < nr_layers; layer++)
			run_layer(&judge->player, layer, layer, NULL);
		if (nr_layers < 4)
			require_ok(kvp_step_select(judge->player.seq, nr_layers, indices, &count));
		validate_pager(stage.rig->pager);
		player_abort(&judge->player);
		require_held(judge);
	}
	ck_assert_uint_eq(rig_stats(stage.rig).tokens_evicted, 0);
	script_rewrite(stage.script, 20, 2);
	ck_assert_uint_gt(prefill(judge, 160), 0);
	require_faithful(&judge->player);
}
END_TEST

START_TEST(test_forks_of_a_pruned_sequence_go_their_own_ways)
{
	struct judge *judge = (open_stage(_i, 3, 290), judge_start(judges, &steep));
	struct script *other = script_copy(stage.script);

	prefill(judge, 150);
	script_rewrite(other, 150, 2);
	judges[1] = *judge;
	judges[1].player = player_fork(&judge->player, other);
	ck_assert_uint_gt(prefill(judges + 1, 130), 0);
	decode(judge, 3, 12);
	require_held(judges + 1);
	require_faithful(&judges[0].player);
	require_faithful(&judges[1].player);
	script_free(other);
}
END_TEST

START_TEST(test_truncation_cannot_go_back_into_a_pruned_prompt)
{
	struct judge *judge = (open_stage(RIG_CPU, 3, 160), judge_start(judges, &steep));
	struct player player = judge->player;

	prefill(judge, 150);
	player_step(&judge->player, 5);
	require_ok(player_truncate(&judge->player, 150));
	require_held(judge);
	require_error(player_truncate(&judge->player, 100), -ERANGE, "");
	require_ok(player_truncate(&judge->player, 0));
	judge_start(judge, &steep)->player = player;
	ck_assert_uint_gt(prefill(judge, 160), 0);
}
END_TEST

START_TEST(test_misuse_of_a_selection_is_refused_and_harms_nothing)
{
	struct judge *judge = (open_stage(RIG_CPU, 4, 150), judge_start(judges, &steep));
	struct player player = judge_start(judges + 1, &steep)->player;
	uint32_t indices[150], all[150], count, again;

	prefill(judge, 150);
	require_error(kvp_step_select(player.seq, 1, indices, &count), -EINVAL, "step");
	require_ok(player_begin(&player, 150));
	require_error(kvp_step_select(player.seq, 1, indices, &count), -EINVAL, "attended");
	run_layer(&player, 0, true, NULL);
	require_error(kvp_step_select(NULL, 1, indices, &count), -EINVAL, "NULL");
	require_error(kvp_step_select(player.seq, 1, NULL, &count), -EINVAL, "indices");
	require_error(kvp_step_select(player.seq, 1, indices, NULL), -EINVAL, "nr_tokens");
	require_error(kvp_step_select(player.seq, 4, indices, &count), -EINVAL, "layer");
	require_error(kvp_step_select(player.seq, 2, indices, &count), -EINVAL, "layer 1");
	run_layer(&player, 1, true, NULL);

	require_ok(kvp_step_select(player.seq, 2, indices, &count));
	require_ok(kvp_step_select(player.seq, 2, all, &again));
	ck_assert(count < 150 && again == count && !memcmp(all, indices, count * sizeof(*all)));
	for (uint32_t i = 0; i < 150; i++)
		all[i] = i;
	require_error(player_run_selected(&player, 2, all, 150), -EINVAL, "layer 2");
	require_error(player_run_selected(&player, 2, all, count + 1), -EINVAL, "layer 2");
	require_ok(player_run_selected(&player, 2, indices, count));

	require_ok(kvp_step_select(player.seq, 3, indices, &count));
	require_error(kvp_step_select(player.seq, 2, all, &again), -EINVAL, "layer 2");
	require_ok(player_run_selected(&player, 3, indices, count - 1));
	require_error(kvp_step_commit(player.seq), -EINVAL, "layer 3");
	require_ok(player_run_selected(&player, 3, indices + count - 1, 1));
	player_commit(&player);
	require_same_contents(&player, &judge->player);
}
END_TEST

START_TEST(test_other_policies_select_every_token)
{
	open_stage(RIG_CPU, 3, 100);
	for (int i = 0; i < 3; i++) {
		struct player player =
			stage_player("%s", (const char *[]){ "exact", "h2o:budget=40", "kivi" }[i]);

		require_ok(player_begin(&player, 100));
		for (uint32_t layer = 0; layer < 3; layer++)
			ck_assert_uint_eq(run_layer(&player, layer, true, NULL), 100);
		player_commit(&player);
	}
}
END_TEST

/* Without a selection the prompt is exact until it is compressed. */
START_TEST(test_a_pruned_sequence_never_publishes)
{
	open_stage(RIG_CPU, 3, 160);
	for (int selects = 1; selects >= 0; selects--) {
		struct player player = judge_start(judges, &steep)->player;
		uint32_t nr_published;

		require_ok(kvp_seq_set_namespace(player.seq, prefix_space(stage.rig, "weights")));
		require_ok(player_begin(&player, 160));
		for (uint32_t layer = 0; layer < 3; layer++)
			run_layer(&player, layer, selects, NULL);
		player_commit_deferred(&player);
		require_ok(kvp_seq_publish(player.seq, 160, KVP_REUSE_UNKNOWN, &nr_published));
		ck_assert_uint_eq(nr_published, selects ? 0 : 160);
		require_ok(kvp_seq_compress(player.seq));
		ck_assert_uint_lt(kept_of(&player, 2, 0).count, 160);
	}
}
END_TEST

/* Pages leave between the layers of the step that selects. */
START_TEST(test_a_prompt_larger_than_ram_is_pruned_and_quantized)
{
	struct player player;

	stage_open_on(rig_open(_i, 384 * KIB, 0), stage_model(8), 240);
	player = stage_player("pyramidinfer:keep=0.8,quant=int8");
	require_ok(player_begin(&player, 200));
	for (uint32_t layer = 0; layer < 8; layer++)
		run_layer(&player, layer, true, NULL);
	player_commit(&player);
	player_step(&player, 20);
	require_faithful(&player);
	ck_assert_uint_lt(kept_of(&player, 7, 0).count, 150);
	ck_assert(rig_stats(stage.rig).pages_quantized && rig_stats(stage.rig).pages_faulted);
}
END_TEST

START_TEST(test_random_turns_follow_the_rules)
{
	struct judge *judge = (open_stage(_i, 3, 520), judge_start(judges, &steep));
	uint64_t state = test_seed(1000 + _i);

	while (judge->player.nr_tokens < 360) {
		uint32_t nr_tokens =
			1 + kvp_random_below(&state, kvp_random(&state) % 2 ? 160 : 20);
		uint32_t nr_chunks = 1 + kvp_random_below(&state, 2);

		play(judge, nr_tokens, kvp_div_up(nr_tokens, nr_chunks),
		     kvp_random_below(&state, 3));
	}
}
END_TEST

/* Its steps are aborted, cut short or left uncompressed, and its prompts may never end. */
static void take_unruly_step(struct player *player, uint64_t *state)
{
	const uint32_t start = player->nr_tokens, ending = kvp_random_below(state, 6);
	const uint32_t nr_tokens = 1 + kvp_random_below(state, kvp_random(state) % 2 ? 160 : 20);
	const uint32_t last_selecting = kvp_random_below(state, 4);
	int err;

	if (!kvp_random_below(state, 4))
		require_ok(
			kvp_seq_expect_prompt(player->seq, start + kvp_random_below(state, 250)));
	require_ok(player_begin(player, nr_tokens));
	for (uint32_t layer = 0; layer < stage.model.nr_layers; layer++)
		run_layer(player, layer, layer <= last_selecting, NULL);
	(!ending ? player_abort : ending < 3 ? player_commit_deferred : player_commit)(player);
	if (ending != 2 && ending != 3)
		return;
	err = player_truncate(player, start + kvp_random_below(state, nr_tokens));
	require_msg(!err || err == -ERANGE, "%d: %s", err, kvp_error_message());
}

START_TEST(test_layers_stay_nested_whatever_an_engine_does)
{
	uint64_t state = test_seed(1010 + _i);
	struct player player;

	stage_open_on(rig_open(_i, MIB, 0), stage_model(4), 460);
	player = stage_player("pyramidinfer:keep=0.3,window=8,quant=int8");
	while (player.nr_tokens < 300) {
		take_unruly_step(&player, &state);
		validate_pager(stage.rig->pager);
		if (!kvp_random_below(&state, 4))
			require_ok(kvp_seq_advise(player.seq, KVP_ADVICE_PAGEOUT));
	}
	require_ok(kvp_seq_expect_prompt(player.seq, 0));
	require_ok(kvp_seq_compress(player.seq));
	require_nested(&player);
	require_faithful(&player);
}
END_TEST

START_TEST(test_models_with_windows_or_shared_kv_are_refused)
{
	struct kvp_seq_options options = KVP_INIT(kvp_seq_options, .policy = "pyramidinfer");
	struct rig_model windowed = stage_model(3), shared = stage_model(3);
	struct kvp_seq *seq;

	windowed.layers[1].window = 64;
	shared.layers[2].shares_back = 1;
	stage_open_with(windowed, 0);
	rig_add_model(stage.rig, &shared);
	require_error(kvp_seq_create(stage.model.handle, &options, &seq), -EINVAL, "window");
	require_error(kvp_seq_create(shared.handle, &options, &seq), -EINVAL, "shares");
}
END_TEST

static void add_on(TCase *tcase, const TTest *test, enum rig_kind kind)
{
	tcase_add_loop_test(tcase, test, kind, kind + 1);
}

static uint32_t nr_deepest_before(const struct player *player, uint32_t end)
{
	const struct kept kept = kept_of(player, stage.model.nr_layers - 1, 0);

	return part_of(&kept, 0, end).count;
}

START_TEST(test_a_prompt_that_misses_its_compression_stays_whole)
{
	struct player player = (open_stage(RIG_CPU, 3, 300), stage_player("pyramidinfer"));

	if (_i)
		require_ok(kvp_seq_expect_prompt(player.seq, 290));
	require_ok(player_forward(&player, 150));
	player_commit_deferred(&player);
	if (_i == 1)
		require_ok(kvp_seq_expect_prompt(player.seq, 300));
	if (_i == 2)
		require_ok(kvp_seq_expect_prompt(player.seq, 0));
	player_step(&player, _i == 2 ? 1 : 150);
	ck_assert_uint_eq(nr_deepest_before(&player, 119), 119);
}
END_TEST

START_TEST(test_a_prompt_that_is_all_recent_is_all_protected)
{
	struct player player = (open_stage(RIG_CPU, 3, 160), stage_player("pyramidinfer:recent=1"));

	player_step(&player, 150);
	player_decode(&player, 10);
	ck_assert_uint_eq(nr_deepest_before(&player, 160), 160);
}
END_TEST

START_TEST(test_a_prompt_that_is_taken_back_leaves_the_window_as_it_was)
{
	struct player player = (open_stage(RIG_CPU, 3, 300), stage_player("pyramidinfer:window=1"));
	uint32_t nr_before;

	player_step(&player, 200);
	nr_before = nr_deepest_before(&player, 200);
	require_ok(player_forward(&player, 90));
	player_commit_deferred(&player);
	require_ok(player_truncate(&player, 200));
	player_step(&player, 1);
	ck_assert_uint_eq(nr_deepest_before(&player, 200), nr_before);
}
END_TEST

START_TEST(test_pressure_cuts_no_prompt_before_its_scores_exist)
{
	struct player player = (open_stage(RIG_CPU, 3, 300), stage_player("pyramidinfer:keep=0.3"));
	struct kvp_seq *greedy;

	require_ok(kvp_seq_expect_prompt(player.seq, 300));
	player_step(&player, 200);
	require_ok(kvp_seq_create(stage.model.handle, NULL, &greedy));
	require_error(kvp_step_begin(greedy, 1 << 20, NULL), -ENOMEM, "budget");
	ck_assert_uint_eq(nr_deepest_before(&player, 200), 200);
}
END_TEST

void add_pyramid_tests(TCase *tcase)
{
	tcase_add_test(tcase, test_by_default_a_prompts_layers_shrink_by_the_recurrence);
	rig_add_device_test(tcase, test_each_layer_selects_what_the_one_before_heeded_most);
	tcase_add_loop_test(tcase, test_parameters_shape_the_pyramid, 0, 3);
	tcase_add_test(tcase, test_a_layer_is_never_cut_to_64_tokens);
	tcase_add_test(tcase, test_ties_keep_the_newer);
	tcase_add_loop_test(tcase, test_what_an_engine_does_not_skip_is_cut_at_the_commit, 0, 3);
	tcase_add_test(tcase, test_an_engine_need_attend_only_with_the_protected_rows);
	tcase_add_test(tcase, test_decoding_cuts_each_batch_that_leaves_the_window);
	tcase_add_test(tcase, test_sinks_outlast_the_decode_rule);
	tcase_add_test(tcase, test_a_later_turn_is_a_prompt_only_if_it_is_long);
	add_on(tcase, test_a_step_that_has_selected_can_be_aborted, RIG_DEFERRED);
	tcase_add_test(tcase, test_forks_of_a_pruned_sequence_go_their_own_ways);
	tcase_add_test(tcase, test_truncation_cannot_go_back_into_a_pruned_prompt);
	tcase_add_test(tcase, test_misuse_of_a_selection_is_refused_and_harms_nothing);
	tcase_add_test(tcase, test_other_policies_select_every_token);
	tcase_add_test(tcase, test_a_pruned_sequence_never_publishes);
	tcase_add_test(tcase, test_a_prompt_larger_than_ram_is_pruned_and_quantized);
	tcase_add_loop_test(tcase, test_a_prompt_that_misses_its_compression_stays_whole, 0, 3);
	tcase_add_test(tcase, test_a_prompt_that_is_all_recent_is_all_protected);
	tcase_add_test(tcase, test_a_prompt_that_is_taken_back_leaves_the_window_as_it_was);
	tcase_add_test(tcase, test_pressure_cuts_no_prompt_before_its_scores_exist);
	tcase_add_test(tcase, test_random_turns_follow_the_rules);
	add_on(tcase, test_layers_stay_nested_whatever_an_engine_does, RIG_CPU_THREAD_IO);
	tcase_add_test(tcase, test_models_with_windows_or_shared_kv_are_refused);
}
