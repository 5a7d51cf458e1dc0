/* inflight.c - whatever happens to a sequence while it has mail and shadow pages. */
#include "pager/build.h"
#include "tests/policy/cases.h"
#include "tests/policy/runner.h"
#include "tests/support/deferred.h"
#include "tests/support/engine.h"

#define PROMPT 250
#define LENGTH 420
/* Nothing is evicted for it. */
#define RATIO 1.4

static struct runner *runner;
static struct player player;

static const struct kvp_backend_ops *fast_ops;
static _Atomic uint64_t awaited_fence;

static int wait_and_note(struct kvp_backend *backend, uint64_t fence)
{
	awaited_fence = kvp_max((uint64_t)awaited_fence, fence);
	return fast_ops->wait(backend, fence);
}

static bool was_awaited(struct kvp_backend *backend, uint64_t fence)
{
	return fence <= awaited_fence && fast_ops->is_reached(backend, fence);
}

/* A real GPU would deliver the mail before the test could find it in flight. */
static void admit_only_awaited_work(struct kvp_pager *pager)
{
	static struct kvp_backend_ops slow_ops;

	fast_ops = pager->backend->ops;
	slow_ops = *fast_ops;
	slow_ops.wait = wait_and_note;
	slow_ops.is_reached = was_awaited;
	pager->backend->ops = &slow_ops;
}

static void decode_until_in_flight(void)
{
	do
		runner_decode(runner, &player, 1);
	while (!kvp_builds_pending(player.seq));
	require(!kvp_list_empty(&kvp_seq_mail(player.seq)->news));
	validate_pager(stage.rig->pager);
}

static void start(struct rig *rig)
{
	stage_open_on(rig, stage_model(1), LENGTH);
	runner = runner_open(rig, 2);
	player = stage_player("auto:ratio=%g,recall=off", RATIO);
	player.unchecked = true;
	player_step(&player, PROMPT);
	player.unchecked = false;
	if (rig->kind == RIG_CUDA)
		admit_only_awaited_work(rig->pager);
	decode_until_in_flight();
}

static void start_resident(void)
{
	start(rig_open(RIG_DEFERRED, 4 * MIB, RIG_NO_DISK));
}

/* Goes on with other tokens, and must end up whole and with nothing left behind. */
static void end_well(void)
{
	struct kvp_seq_stats stats;

	validate_pager(stage.rig->pager);
	script_rewrite(stage.script, player.nr_tokens, 7);
	for (int i = 0; i < 12; i++)
		runner_decode(runner, &player, 1);
	player_step(&player, 1);
	require_ok(kvp_seq_compress(player.seq));
	require_faithful(&player);
	stats = player_stats(&player);
	require(player.nr_tokens < PROMPT ||
		RATIO * (double)stats.footprint_bytes <= (double)stats.dense_16bit_bytes);
	validate_pager(stage.rig->pager);
	kvp_seq_free(player.seq);
	ck_assert_uint_eq(stage.rig->pager->committed_bytes, 0);
	runner_close(runner);
}

START_TEST(test_attention_sees_each_token_once)
{
	start_resident();
	player_probe(&player, 0, 3);
	require(kvp_builds_pending(player.seq));
	require_faithful(&player);
	end_well();
}
END_TEST

START_TEST(test_abort_takes_its_step_out_of_the_mail)
{
	struct kept before, after;

	start_resident();
	require_ok(runner_forward(runner, &player, 1, 9));
	player_abort(&player);
	before = kept_of(&player, 0, 0);
	require(kvp_builds_pending(player.seq));
	require_ok(runner_forward(runner, &player, 1, 9));
	player_abort(&player);
	after = kept_of(&player, 0, 0);
	require_same_kept(&after, &before);
	ck_assert_uint_le(player.seq->tables->ledger->observed_end, player.nr_tokens);
	end_well();
}
END_TEST

/* Into the shadow pages, through them, and to nothing. */
START_TEST(test_truncation_cuts_shadow_pages_too)
{
	static const uint32_t nr_cut[] = { 5, 100, LENGTH };

	start_resident();
	require_ok(player_truncate(&player, kvp_excess(player.nr_tokens, nr_cut[_i])));
	ck_assert_uint_eq(player_stats(&player).kept_tokens, KV_HEADS * player.nr_tokens);
	end_well();
}
END_TEST

START_TEST(test_speculation_learns_and_compresses_without_a_wait)
{
	uint64_t nr_syncs, nr_quantized;
	uint32_t nr_observed;

	start_resident();
	nr_syncs = runner_syncs(runner);
	nr_quantized = rig_stats(stage.rig).pages_quantized;
	nr_observed = player.seq->tables->ledger->nr_observed;
	for (uint32_t step = 0; player.nr_tokens < LENGTH - 30; step++) {
		require_ok(runner_forward(runner, &player, 1, 5));
		player_commit_deferred(&player);
		require_ok(player_truncate(&player, player.nr_tokens - step % 5));
		require_ok(kvp_seq_compress(player.seq));
		runner_sample(runner);
		script_rewrite(stage.script, player.nr_tokens, step);
		validate_pager(stage.rig->pager);
	}
	ck_assert_uint_eq(runner_syncs(runner), nr_syncs);
	ck_assert_uint_gt(rig_stats(stage.rig).pages_quantized, nr_quantized + 2);
	ck_assert_uint_gt(player.seq->tables->ledger->nr_observed, nr_observed + 10);
	end_well();
}
END_TEST

START_TEST(test_a_fork_inherits_what_was_in_the_mail)
{
	struct player child;
	struct head heads[2];

	start_resident();
	child = player_fork(&player, stage.script);
	require_same_contents(&child, &player);
	heads[0] = player_read(&player, 0, 1);
	heads[1] = player_read(&child, 0, 1);
	ck_assert_mem_eq(heads[0].tokens, heads[1].tokens,
			 heads[0].nr_tokens * sizeof(*heads[0].tokens));
	head_free(&heads[0]);
	head_free(&heads[1]);
	kvp_seq_free(player.seq);
	player = child;
	end_well();
}
END_TEST

/* Its letters are still to be written, so the next sequence must not get their memory. */
START_TEST(test_free_does_not_wait)
{
	uint64_t nr_syncs;

	start_resident();
	nr_syncs = runner_syncs(runner);
	kvp_seq_free(player.seq);
	ck_assert_uint_eq(runner_syncs(runner), nr_syncs);
	ck_assert_uint_gt(stage.rig->pager->dma.used_bytes, 0);
	player = stage_player("auto:ratio=%g", RATIO);
	end_well();
}
END_TEST

START_TEST(test_shadow_pages_can_leave_the_device)
{
	start(rig_open_tiers(RIG_DEFERRED, 4 * MIB, _i ? 0 : 16 * MIB, 0));
	require_ok(kvp_seq_advise(player.seq, KVP_ADVICE_PAGEOUT));
	ck_assert_uint_eq(player_stats(&player).resident_bytes, 0);
	end_well();
}
END_TEST

START_TEST(test_pressure_finishes_the_builds_of_an_idle_sequence)
{
	struct player other;

	start(rig_open(RIG_DEFERRED, 512 * KIB, RIG_NO_DISK));
	do {
		require(!kvp_list_empty(&kvp_seq_mail(player.seq)->news));
		other = stage_player("exact");
		other.unchecked = true;
		player_step(&other, 32);
	} while (kvp_builds_pending(player.seq));
	ck_assert_uint_eq(rig_stats(stage.rig).steps_refused, 0);
	require_faithful(&player);
	runner_close(runner);
}
END_TEST

START_TEST(test_a_lower_ram_budget_takes_the_heap_back)
{
	uint64_t dma_bytes;

	start(rig_open_tiers(RIG_DEFERRED, 64 * MIB, 64 * MIB, RIG_NO_DISK));
	dma_bytes = stage.rig->pager->dma_bytes;
	require_ok(kvp_pager_set_budget(stage.rig->pager, dma_bytes / 2));
	ck_assert_uint_le(rig_tier_stats(stage.rig).resident_bytes, dma_bytes / 2);
	end_well();
}
END_TEST

START_TEST(test_reading_into_device_tensors_decodes_what_is_kept)
{
	float rows[2][PROMPT][KV_HEADS][DIM];
	const struct kvp_tensor tensors[] = { { rows[0], .dtype = KVP_F32 },
					      { rows[1], .dtype = KVP_F32 } };
	uint64_t nr_syncs;

	start_resident();
	nr_syncs = runner_syncs(runner);
	require_ok(engine_read(&stage.model, player.seq, 0, 3, PROMPT, tensors));
	ck_assert_uint_eq(runner_syncs(runner), nr_syncs);
	for_each_head(&player, layer, kv_head) {
		struct head head = player_read(&player, layer, kv_head);

		for (uint32_t i = 0; i < PROMPT; i++) {
			ck_assert_mem_eq(rows[0][i][kv_head], head.keys[3 + i], sizeof(*head.keys));
			ck_assert_mem_eq(rows[1][i][kv_head], head.values[3 + i],
					 sizeof(*head.values));
		}
		head_free(&head);
	}
	end_well();
}
END_TEST

/* Only a step that starts builds has as many pieces of work as the higher indexes. */
START_TEST(test_a_backend_failure_anywhere_in_a_step_loses_nothing)
{
	int err = 0;

	start_resident();
	while (!err && !rig_stats(stage.rig).compressions_failed) {
		deferred_fail_nth(stage.rig->pager->backend, _i);
		err = runner_forward(runner, &player, 1, 1);
		require(!err || err == -EIO);
		if (err)
			player_abort(&player);
		else
			player_commit(&player);
		runner_sample(runner);
	}
	ck_assert_uint_eq(player_stats(&player).kept_tokens, KV_HEADS * player.nr_tokens);
	end_well();
}
END_TEST

void add_inflight_tests(TCase *tcase)
{
	rig_add_device_test(tcase, test_attention_sees_each_token_once);
	rig_add_device_test(tcase, test_abort_takes_its_step_out_of_the_mail);
	tcase_add_loop_test(tcase, test_truncation_cuts_shadow_pages_too, 0, 3);
	rig_add_cuda(test_truncation_cuts_shadow_pages_too, 0, 1);
	rig_tag_cuda("cuda eager");
	tcase_add_test(tcase, test_speculation_learns_and_compresses_without_a_wait);
	rig_add_device_test(tcase, test_a_fork_inherits_what_was_in_the_mail);
	rig_add_device_test(tcase, test_free_does_not_wait);
	tcase_add_loop_test(tcase, test_shadow_pages_can_leave_the_device, 0, 2);
	rig_add_cuda(test_shadow_pages_can_leave_the_device, 0, 1);
	tcase_add_test(tcase, test_pressure_finishes_the_builds_of_an_idle_sequence);
	tcase_add_test(tcase, test_a_lower_ram_budget_takes_the_heap_back);
	rig_add_device_test(tcase, test_reading_into_device_tensors_decodes_what_is_kept);
	tcase_add_loop_test(tcase, test_a_backend_failure_anywhere_in_a_step_loses_nothing, 1, 10);
}
