/* lag.c - decode on a device does not wait for it, and loses little by that. */
#include <math.h>

#include "pager/build.h"
#include "tests/policy/cases.h"
#include "tests/policy/runner.h"
#include "tests/support/reference.h"

#define NR_LAYERS 2
#define NR_TABLES (NR_LAYERS * KV_HEADS)
#define PROMPT 512
/* Scales are fitted again at twice the prompt. */
#define LENGTH 1090
#define RATIO 5
#define MAX_ROUNDS 12
/* What a device holds of a lossy table's entry. */
#define ENTRY_BYTES (32 + 4 * PAGE_TOKENS)

static const uint32_t lags[] = { 0, 2, 9 };

static void open_device(uint32_t nr_layers, uint32_t nr_tokens)
{
	stage_open_on(rig_open(RIG_DEFERRED, 16 * MIB, RIG_NO_DISK), stage_model(nr_layers),
		      nr_tokens);
}

static struct player prefilled(const struct rig_model *model, const char *policy, uint32_t length)
{
	struct player player = player_start(model, stage.script, "%s", policy);

	player.unchecked = true;
	player_step(&player, length);
	player.unchecked = false;
	return player;
}

static bool meets_ratio(const struct player *player, uint32_t ratio)
{
	struct kvp_seq_stats stats = player_stats(player);

	return ratio * stats.footprint_bytes <= stats.dense_16bit_bytes;
}

struct record {
	uint32_t nr_plans; /* steps that evicted */
	uint32_t nr_plain_steps; /* that uploaded no more than each table's last entry */
	uint32_t nr_late_steps; /* that ended above the ratio */
	uint32_t longest_lag; /* of those, in a row */
	uint64_t table_bytes; /* summed over the steps */
};

static struct record decode_to_the_end(struct runner *runner, struct player *player)
{
	struct record record = { 0 };
	uint32_t lag = 0;

	while (player->nr_tokens < LENGTH) {
		struct kvp_stats before = rig_stats(stage.rig), after;

		runner_decode(runner, player, 1);
		after = rig_stats(stage.rig);
		record.nr_plans += after.tokens_evicted > before.tokens_evicted;
		record.nr_plain_steps += after.table_upload_bytes - before.table_upload_bytes <=
					 NR_TABLES * ENTRY_BYTES;
		lag = meets_ratio(player, RATIO) ? 0 : lag + 1;
		record.nr_late_steps += lag > 0;
		record.longest_lag = kvp_max(record.longest_lag, lag);
		for (uint32_t i = 0; i < NR_TABLES; i++)
			record.table_bytes += player->seq->tables[i].nr_pages * ENTRY_BYTES;
	}
	return record;
}

/* What attention to the whole script would pay to each token, times the bits that it keeps. */
static double attended_bits(const struct player *player)
{
	float(*keys)[DIM] = test_alloc(player->nr_tokens, sizeof(*keys));
	double sum = 0;

	for_each_head(player, layer, kv_head) {
		const struct script_token *tokens = player->script->layers[layer];
		double *mass = test_alloc(player->nr_tokens, sizeof(*mass)), output[DIM];
		struct head head = player_read(player, layer, kv_head);
		struct reference_row row = { .keys = *keys,
					     .values = *keys,
					     .key_dim = DIM,
					     .value_dim = 1,
					     .end = player->nr_tokens,
					     .scale = 1 / sqrt(DIM) };

		for (uint32_t at = 0; at < player->nr_tokens; at++)
			memcpy(keys[at], tokens[at].keys[kv_head], sizeof(*keys));
		for (uint32_t at = 0; at < 64; at++) {
			row.query = tokens[at].queries[kv_head * GROUP];
			reference_solve(&row, output, mass);
		}
		/* The newest are kept whatever their scores, and more bits than 4 gain little. */
		for (uint32_t i = 0; head.tokens[i].position < player->nr_tokens - 64; i++)
			sum += mass[head.tokens[i].position] * kvp_min(head.tokens[i].key_bits, 4);
		head_free(&head);
		free(mass);
	}
	free(keys);
	return sum;
}

static double attended_bits_on_the_cpu(const char *policy)
{
	struct kvp_config config = KVP_INIT(kvp_config, .ram_bytes = 16 * MIB, .nr_threads = 1);
	struct rig_model model = stage_model(NR_LAYERS);
	struct rig rig = { .kind = RIG_CPU };
	struct player player;
	double bits;

	require_ok(kvp_pager_open(&config, &rig.pager));
	rig_add_model(&rig, &model);
	player = prefilled(&model, policy, PROMPT);
	player.unchecked = true;
	player_decode(&player, LENGTH - PROMPT);
	bits = attended_bits(&player);
	kvp_pager_close(rig.pager);
	return bits;
}

START_TEST(test_auto_decodes_without_a_wait_and_as_well_as_on_the_cpu)
{
	const uint32_t lag = lags[_i];
	uint64_t nr_syncs, upload_bytes;
	struct runner *runner;
	struct player player;
	struct record record;

	open_device(NR_LAYERS, LENGTH);
	runner = runner_open(stage.rig, lag);
	player = prefilled(&stage.model, "auto:ratio=5", PROMPT);
	require(meets_ratio(&player, RATIO));
	nr_syncs = runner_syncs(runner);
	upload_bytes = rig_stats(stage.rig).table_upload_bytes;
	record = decode_to_the_end(runner, &player);
	upload_bytes = rig_stats(stage.rig).table_upload_bytes - upload_bytes;

	ck_assert_uint_eq(runner_syncs(runner), nr_syncs);
	ck_assert_uint_ge(record.nr_plans, 3);
	for (uint32_t i = 0; i < NR_TABLES; i++)
		ck_assert_uint_ge(player.seq->tables[i].ledger->fitted_at, 2 * PROMPT);
	ck_assert_uint_gt(record.nr_plain_steps, (LENGTH - PROMPT) * 4 / 5);
	ck_assert_uint_lt(upload_bytes, record.table_bytes / 6);
	ck_assert_uint_le(record.longest_lag, MAX_ROUNDS * (lag + 1));
	require(lag > 2 || record.nr_late_steps < (LENGTH - PROMPT) / 2);
	ck_assert_uint_eq(rig_stats(stage.rig).compressions_failed, 0);

	validate_pager(stage.rig->pager);
	for (uint32_t layer = 0; layer < NR_LAYERS; layer++)
		player_probe(&player, layer, 2);
	require_ok(kvp_seq_compress(player.seq));
	require(meets_ratio(&player, RATIO));
	require_faithful(&player);
	ck_assert_double_gt(attended_bits(&player),
			    0.93 * attended_bits_on_the_cpu("auto:ratio=5"));
	runner_close(runner);
}
END_TEST

/* Its first scales come by mail too. */
START_TEST(test_a_batch_that_starts_empty_never_waits)
{
	static const char *const policies[] = { "auto:ratio=2", "auto", "streaming:budget=70",
						"exact" };
	struct player players[ARRAY_SIZE(policies)];
	struct runner *runner;

	open_device(1, 260);
	runner = runner_open(stage.rig, 2);
	for (size_t i = 0; i < ARRAY_SIZE(players); i++)
		players[i] = stage_player("%s", policies[i]);
	while (players->nr_tokens < 255)
		runner_decode(runner, players, ARRAY_SIZE(players));
	ck_assert_uint_eq(runner_syncs(runner), 0);
	require(meets_ratio(&players[0], 2));
	ck_assert_uint_eq(kept_of(&players[2], 0, 0).count, 70);
	ck_assert_uint_gt(rig_stats(stage.rig).pages_repacked, 0);
	require_same_contents(&players[1], &players[3]);
	for (size_t i = 0; i < ARRAY_SIZE(players); i++) {
		player_step(&players[i], 1);
		require_faithful(&players[i]);
	}
	runner_close(runner);
}
END_TEST

START_TEST(test_recall_costs_no_wait_until_a_token_has_left_the_hot_set)
{
	struct runner *runner;
	struct player player;

	stage_open_on(rig_open_tiers(RIG_DEFERRED, 16 * MIB, 16 * MIB, RIG_NO_DISK), stage_model(1),
		      101);
	runner = runner_open(stage.rig, 2);
	player = stage_player("auto:recall=on");
	while (player.nr_tokens < 100)
		runner_decode(runner, &player, 1);
	ck_assert_uint_eq(runner_syncs(runner), 0);
	ck_assert_uint_eq(player_stats(&player).archived_tokens, KV_HEADS * 100);
	player_step(&player, 1);
	runner_close(runner);
}
END_TEST

/* Layer 0 observes the same queries as it does with the host's tensors. */
START_TEST(test_scores_by_mail_are_those_of_waiting)
{
	struct rig_model on_host;
	struct player players[2];
	struct head heads[2];
	struct runner *runner;

	open_device(1, 150);
	runner = runner_open(stage.rig, _i ? RUNNER_NEVER : 2);
	on_host = stage.model;
	on_host.guest_ops = NULL;
	players[0] = prefilled(&stage.model, "auto", 70);
	players[1] = prefilled(&on_host, "auto", 70);
	players[1].unchecked = true;
	/* What the mail says of the tokens that were taken back is not for their successors. */
	for (uint32_t turn = 0; turn < 2; turn++) {
		for (int i = 0; i < 2; i++)
			require_ok(player_truncate(&players[i], 70));
		script_rewrite(stage.script, 70, turn);
		while (players[0].nr_tokens < 150)
			runner_decode(runner, players, 1);
		player_decode(&players[1], 80);
	}
	for (int i = 0; i < 2; i++)
		heads[i] = player_read(&players[i], 0, 1);
	ck_assert_float_gt(heads[0].tokens[100].score, 0);
	for (uint32_t at = 0; at < 150; at++)
		ck_assert_float_eq_tol(heads[0].tokens[at].score, heads[1].tokens[at].score,
				       1e-3f * heads[1].tokens[at].score + 1e-30f);
	ck_assert_mem_eq(players[0].seq->tables->ledger->query_power,
			 players[1].seq->tables->ledger->query_power, DIM * sizeof(float));
	head_free(&heads[0]);
	head_free(&heads[1]);
	runner_close(runner);
}
END_TEST

static bool is_heavy(uint32_t position)
{
	return position % 41 == 20;
}

/* At this lag, a lesson is in the mail whenever slots move. */
START_TEST(test_weights_follow_tokens_that_move)
{
	float least_heavy = INFINITY, most_light = 0;
	struct runner *runner;
	struct player player;
	struct head head;

	open_device(1, 760);
	for (uint32_t at = 0; at < 760; at++)
		stage.script->layers[0][at].keys[1][0] = is_heavy(at) ? 3 : 0;
	runner = runner_open(stage.rig, 9);
	player = prefilled(&stage.model, "auto:ratio=4", 400);
	while (player.nr_tokens < 760)
		runner_decode(runner, &player, 1);
	head = player_read(&player, 0, 1);
	for (const struct kvp_kept_token *token = head.tokens; token < head.tokens + head.nr_tokens;
	     token++) {
		if (!is_heavy(token->position))
			most_light = fmaxf(most_light, token->score);
		else if (token->position < 600)
			least_heavy = fminf(least_heavy, token->score);
	}
	ck_assert_float_gt(least_heavy, 1000 * most_light);
	ck_assert(isfinite(least_heavy));
	head_free(&head);
	runner_close(runner);
}
END_TEST

START_TEST(test_a_full_allowance_costs_lessons_and_no_wait)
{
	struct player players[2];
	struct runner *runner;
	uint64_t nr_syncs;

	stage_open_on(rig_open(RIG_DEFERRED, 2 * MIB, RIG_NO_DISK), stage_model(1), 900);
	runner = runner_open(stage.rig, RUNNER_NEVER);
	for (int i = 0; i < 2; i++)
		players[i] = prefilled(&stage.model, "auto", 300);
	nr_syncs = runner_syncs(runner);
	while (players[0].nr_tokens < 900)
		runner_decode(runner, players, 1);
	ck_assert_uint_eq(runner_syncs(runner), nr_syncs);
	ck_assert_uint_le(stage.rig->pager->dma_bytes, stage.rig->pager->plan.dma_bytes);

	/* The first now lies idle, and its mail must not keep the second from learning. */
	runner->lag = 0;
	runner_sample(runner);
	while (players[1].nr_tokens < 340)
		runner_decode(runner, &players[1], 1);
	ck_assert_uint_eq(runner_syncs(runner), nr_syncs);
	ck_assert_uint_eq(players[1].seq->tables->ledger->nr_observed, 256 + 5);
	ck_assert_uint_gt(players[0].seq->tables->ledger->nr_observed, 256);
	ck_assert_uint_lt(players[0].seq->tables->ledger->nr_observed, 256 + 600 / 8);
	require_faithful(&players[0]);
	runner_close(runner);
}
END_TEST

START_TEST(test_extreme_tokens_stay_unquantized)
{
	static const char *const policies[] = { "keep:quant=int4", "auto:ratio=1.5" };
	struct rig_model model = stage_model(1);
	struct runner *runner;
	struct player player;
	uint64_t nr_syncs;
	struct head head;

	model.dtype = KVP_BF16;
	stage_open_on(rig_open(RIG_DEFERRED, 16 * MIB, RIG_NO_DISK), model, 440);
	stage.script->layers[0][270].values[0][3] = 0x1p100f;
	stage.script->layers[0][330].keys[0][5] = NAN;
	runner = runner_open(stage.rig, 2);
	player = prefilled(&stage.model, policies[_i], 256);
	nr_syncs = runner_syncs(runner);
	while (player.nr_tokens < 440)
		runner_decode(runner, &player, 1);
	ck_assert_uint_eq(runner_syncs(runner), nr_syncs);
	ck_assert_uint_ge(rig_stats(stage.rig).pages_promoted, 2);
	validate_pager(stage.rig->pager);
	head = player_read(&player, 0, 0);
	for (uint32_t i = 0; i < head.nr_tokens; i++) {
		if (head.tokens[i].position == 330)
			require(isnan(head.keys[i][5]) && head.tokens[i].key_bits == 16);
		else
			require_token_faithful(&player, 0, 0, &head, i);
		require(head.tokens[i].position != 270 || head.tokens[i].value_bits == 16);
	}
	head_free(&head);
	runner_close(runner);
}
END_TEST

START_TEST(test_presets_that_need_fresh_answers_count_their_waits)
{
	static const char *const policies[] = { "h2o:budget=64", "kivi:residual=32",
						"custom:scorer=first-channel,budget=64" };
	struct runner *runner;
	struct player player;
	uint64_t nr_syncs;

	open_device(1, 140);
	runner = runner_open(stage.rig, 0);
	player = prefilled(&stage.model, policies[_i], 100);
	nr_syncs = runner_syncs(runner);
	while (player.nr_tokens < 140)
		runner_decode(runner, &player, 1);
	ck_assert_uint_ge(runner_syncs(runner) - nr_syncs, _i == 1 ? 1 : 40);
	require_faithful(&player);
	runner_close(runner);
}
END_TEST

/* The second time round, its pages have left the device. */
START_TEST(test_a_prompt_waits_for_batches_and_not_for_pages)
{
	static const char *const policies[] = { "auto:ratio=4,recall=off", "keep:quant=int4",
						"kivi", "zipcache" };
	struct player player;
	uint64_t nr_syncs;

	stage_open_on(rig_open_tiers(RIG_DEFERRED, 16 * MIB, 64 * MIB, RIG_NO_DISK), stage_model(1),
		      MAX_TOKENS);
	player = stage_player("%s", policies[_i % ARRAY_SIZE(policies)]);
	player.unchecked = true;
	require_ok(player_forward(&player, MAX_TOKENS));
	player_commit_deferred(&player);
	if (_i / ARRAY_SIZE(policies))
		require_ok(kvp_seq_advise(player.seq, KVP_ADVICE_PAGEOUT));
	nr_syncs = rig_stats(stage.rig).host_syncs;
	require_ok(kvp_seq_compress(player.seq));
	nr_syncs = rig_stats(stage.rig).host_syncs - nr_syncs;
	ck_assert_uint_gt(nr_syncs, 0);
	ck_assert_uint_lt(nr_syncs, rig_stats(stage.rig).pages_quantized / 8);
	require(!kvp_builds_pending(player.seq));
	require_faithful(&player);
}
END_TEST

void add_lag_tests(TCase *tcase)
{
	tcase_add_loop_test(tcase, test_auto_decodes_without_a_wait_and_as_well_as_on_the_cpu, 0,
			    ARRAY_SIZE(lags));
	rig_add_cuda(test_auto_decodes_without_a_wait_and_as_well_as_on_the_cpu, 1, 2);
	rig_add_device_test(tcase, test_a_batch_that_starts_empty_never_waits);
	rig_add_device_test(tcase, test_recall_costs_no_wait_until_a_token_has_left_the_hot_set);
	tcase_add_loop_test(tcase, test_scores_by_mail_are_those_of_waiting, 0, 2);
	rig_add_cuda(test_scores_by_mail_are_those_of_waiting, 0, 1);
	tcase_add_test(tcase, test_weights_follow_tokens_that_move);
	tcase_add_test(tcase, test_a_full_allowance_costs_lessons_and_no_wait);
	tcase_add_loop_test(tcase, test_extreme_tokens_stay_unquantized, 0, 2);
	rig_add_cuda(test_extreme_tokens_stay_unquantized, 0, 1);
	tcase_add_loop_test(tcase, test_presets_that_need_fresh_answers_count_their_waits, 0, 3);
	rig_add_cuda(test_presets_that_need_fresh_answers_count_their_waits, 0, 1);
	tcase_add_loop_test(tcase, test_a_prompt_waits_for_batches_and_not_for_pages, 0, 8);
}
