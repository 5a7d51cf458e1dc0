/* memory.c - what latent pages take, and how they are shared, spilled and lost. */
#include "pager/latent/feed.h"
#include "tests/latent/cases.h"
#include "tests/policy/runner.h"
#include "tests/prefix/cases.h"
#include "tests/support/deferred.h"
#include "tests/support/sandbox.h"

static void open_projected(int index, uint64_t ram_bytes, uint64_t disk_bytes, uint32_t rank)
{
	fixture_open(index, fixture_model(1, KVP_F16), ram_bytes, disk_bytes);
	fixture_project(rank, rank);
}

START_TEST(test_the_footprint_shrinks_with_the_rank_and_the_bits)
{
	static const struct {
		const char *parameters;
		double most; /* of the dense cache's bytes */
	} cases[] = { { "", 0.25 + 0.08 }, { ",quant=int4", 0.25 / 4 + 0.1 } };
	struct rig_model model = fixture_model(1, KVP_F16);

	model.layers[0].nr_kv_heads = 4;
	model.layers[0].key_dim = model.layers[0].value_dim = 64;
	fixture_open(SETUP_CPU, model, AMPLE_BYTES, RIG_NO_DISK);
	fixture_project(64, 64);
	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		uint64_t before = rig_committed_bytes(scene.rig);
		struct kvp_seq_stats stats =
			shadow_stats(fixture_projected(1020, cases[i].parameters));

		ck_assert_uint_eq(stats.dense_16bit_bytes, 1020 * KIB);
		ck_assert_uint_eq(stats.logical_bytes, 1020 * KIB);
		ck_assert_uint_eq(stats.page_bytes, rig_committed_bytes(scene.rig) - before);
		ck_assert_uint_eq(stats.resident_bytes, stats.page_bytes);
		ck_assert_uint_ge(stats.footprint_bytes, stats.page_bytes + stats.metadata_bytes);
		ck_assert_double_le(stats.footprint_bytes, cases[i].most * 1020 * KIB);
		ck_assert_uint_ge(stats.projection_bytes, sizeof(float[4][256][64]));
	}
	ck_assert_uint_eq(rig_stats(scene.rig).sequences, 2);
	ck_assert_uint_eq(rig_stats(scene.rig).logical_bytes, 2 * 1020 * KIB);
	ck_assert_uint_eq(rig_stats(scene.rig).tokens_evicted, 0);
}
END_TEST

START_TEST(test_forks_share_latent_pages_and_go_their_own_ways)
{
	struct shadow *parent, *child;
	uint64_t bytes, digest;

	open_projected(_i, AMPLE_BYTES, RIG_NO_DISK, 20);
	parent = fixture_create(fixture_policy(projections, _i ? ",quant=int8" : "").text, 0);
	scene_grow(parent, 130);
	bytes = rig_committed_bytes(scene.rig);
	digest = fixture_digest(&parent, 1, 1);
	require_ok(shadow_fork(parent, &child));
	ck_assert_uint_eq(rig_committed_bytes(scene.rig), bytes);
	ck_assert_uint_eq(fixture_digest(&child, 1, 1), digest);
	require_ok(shadow_truncate(scene_add(child), 50));
	scene_grow(child, 100);
	ck_assert_uint_eq(fixture_digest(&parent, 1, 1), digest);
	fixture_step((struct shadow *[]){ parent, child }, 2, 27, NULL);
	ck_assert_uint_eq(fixture_check(parent), 128);
	validate_pager(scene.rig->pager);
	shadow_free(parent);
	ck_assert_uint_eq(fixture_check(child), 96);
}
END_TEST

/* Its latents alone are larger than the budget. */
START_TEST(test_spilled_latents_give_the_bits_of_resident_ones)
{
	struct rig_model model = fixture_model(2, KVP_F32);
	struct shadow *shadow;
	uint64_t digest, nr_faulted;

	fixture_open(_i, model, AMPLE_BYTES, 0);
	fixture_project(48, 48);
	shadow = fixture_projected(rig_scaled(scene.rig, 1300, 100), "");
	digest = fixture_digest(&shadow, 1, 1);
	scene_page_out(shadow);
	ck_assert_uint_eq(fixture_digest(&shadow, 1, 1), digest);
	nr_faulted = rig_stats(scene.rig).pages_faulted;
	ck_assert_uint_gt(nr_faulted, 0);
	if (shadow->nr_tokens < 1300)
		return;
	require_ok(rig_set_budget(scene.rig, 896 * KIB));
	ck_assert_uint_gt(shadow_stats(shadow).page_bytes, 896 * KIB);
	ck_assert_uint_eq(fixture_digest(&shadow, 1, 1), digest);
	ck_assert_uint_gt(rig_stats(scene.rig).pages_faulted, nr_faulted);
	scene_grow(shadow, 1350);
	fixture_step(&shadow, 1, 1, NULL);
}
END_TEST

/* The budget decides how tokens are tiled, and into how many parts many queries are cut. */
START_TEST(test_the_bits_do_not_depend_on_the_budget_of_any_step)
{
	int32_t *prompt = prefix_prompt(0, 400);
	uint64_t digests[2];

	open_projected(_i, AMPLE_BYTES, 0, 40);
	for (int i = 0; i < 2; i++) {
		struct shadow *shadow = fixture_projected(0, ",kquant=int4");

		shadow->script = prompt;
		scene_grow(shadow, 400);
		digests[i] = fixture_digest(&shadow, 1, 90) ^ fixture_digest(&shadow, 1, 3);
		require_ok(rig_set_budget(scene.rig, 640 * KIB));
	}
	ck_assert_uint_eq(digests[0], digests[1]);
	require_ok(
		fixture_attend(scene.shadows, 1, 0, 90, &(struct manner){ .first_visible = 250 }));
	free(prompt);
}
END_TEST

START_TEST(test_pins_and_advice_reach_the_latents)
{
	struct kvp_kept_token tokens[130];
	struct shadow *shadow;
	uint32_t count;

	open_projected(_i, AMPLE_BYTES, 0, 32);
	shadow = fixture_projected(130, "");
	scene_page_out(shadow);
	require_ok(kvp_seq_read_head(shadow->seq, 0, 1, 130, tokens, NULL, NULL, &count));
	ck_assert(tokens[50].tier == KVP_TIER_DISK && tokens[50].flags == KVP_KEPT_LATENT);
	require_ok(kvp_seq_advise(shadow->seq, KVP_ADVICE_WILLNEED));
	settle_pager(scene.rig->pager);
	ck_assert_uint_eq(shadow_stats(shadow).resident_bytes, shadow_stats(shadow).page_bytes);
	scene_page_out(shadow);

	require_ok(kvp_seq_pin(shadow->seq));
	scene_grow(shadow, 230);
	require_ok(kvp_seq_advise(shadow->seq, KVP_ADVICE_PAGEOUT));
	ck_assert_uint_eq(shadow_stats(shadow).resident_bytes, shadow_stats(shadow).page_bytes);
	ck_assert_uint_eq(rig_stats(scene.rig).pinned_bytes, shadow_stats(shadow).page_bytes);
	validate_pager(scene.rig->pager);
	kvp_seq_unpin(shadow->seq);
	ck_assert_uint_eq(rig_stats(scene.rig).pinned_bytes, 0);
	scene_page_out(shadow);
	ck_assert_uint_eq(fixture_check(shadow), 192);
}
END_TEST

/* A second time repairs it. */
static void flip_byte(const struct kvp_table *table, uint32_t index)
{
	sandbox_flip_byte(rig_swap_fd(scene.rig),
			  table->pages[index]->slot * scene.rig->pager->swap->unit_bytes + 123);
}

static void require_only_second_to_fail(int err)
{
	struct kvp_attend_call call = KVP_INIT(kvp_attend_call);
	struct kvp_attend_item items[3];

	for (int i = 0; i < 3; i++)
		items[i] = probe_item(scene.shadows[i], 0, 1, false);
	require_error(probe_attend(scene.shadows[0], &call, items, 3), err, err ? "damaged" : "");
	for (int i = 0; i < 3; i++) {
		ck_assert_int_eq(items[i].status, i == 1 ? err : 0);
		if (!items[i].status) {
			struct view view = view_read(scene.shadows[i], 0);

			view_check_attention(&view, &call, &items[i]);
			view_free(&view);
		}
		probe_free(&items[i]);
	}
	validate_pager(scene.rig->pager);
}

START_TEST(test_a_damaged_latent_page_fails_only_its_item)
{
	struct shadow *damaged;
	uint32_t count;
	float keys[130][32];

	open_projected(_i, AMPLE_BYTES, 0, 32);
	for (int i = 0; i < 3; i++)
		scene_page_out(fixture_projected(130, ""));
	damaged = scene.shadows[1];
	flip_byte(damaged->seq->latent->tables, 2);
	require_only_second_to_fail(-EIO);
	require_error(kvp_seq_read_head(damaged->seq, 0, 0, 130, NULL, *keys, NULL, &count), -EIO,
		      "damaged");
	require_ok(shadow_truncate(damaged, 64));
	scene_grow(damaged, 130);
	require_only_second_to_fail(0);
}
END_TEST

START_TEST(test_a_page_that_cannot_be_read_turns_latent_once_it_can)
{
	const struct kvp_table *table;
	struct shadow *shadow;
	uint32_t index;

	open_projected(_i, AMPLE_BYTES, 0, 32);
	shadow = fixture_projected(80, ",sinks=0");
	scene_page_out(shadow);
	table = &shadow->seq->tables[1];
	index = kvp_feed_slot(table, 40, 0) / 32;
	flip_byte(table, index);
	require_ok(shadow_grow(shadow, 12));
	ck_assert_uint_eq(rig_stats(scene.rig).compressions_failed, 1);
	validate_pager(scene.rig->pager);
	flip_byte(table, index);
	ck_assert_uint_eq(fixture_check(shadow), 32);
	require_ok(kvp_seq_compress(shadow->seq));
	ck_assert_uint_eq(fixture_check(shadow), 64);
}
END_TEST

START_TEST(test_too_little_ram_refuses_a_step_and_loses_nothing)
{
	struct rig_model model = fixture_model(1, KVP_F32);
	struct shadow *shadow;

	fixture_open(_i, model, MIB, RIG_NO_DISK);
	fixture_project(48, 48);
	shadow = fixture_projected(0, "");
	for (uint32_t nr_tokens = 256; nr_tokens; nr_tokens /= 4) {
		int err;

		while (!(err = shadow_grow(shadow, nr_tokens)))
			require(shadow->nr_tokens < 4096);
		require_msg(err == -ENOMEM, "%d: %s", err, kvp_error_message());
	}
	validate_pager(scene.rig->pager);
	ck_assert_uint_gt(shadow->nr_tokens, 512);
	ck_assert_uint_eq(fixture_check(shadow), (shadow->nr_tokens - 28) / 32 * 32);
	require_ok(fixture_attend(&shadow, 1, 0, 2, NULL));
	require_ok(shadow_truncate(shadow, 100));
	scene_grow(shadow, 160);
	ck_assert_uint_eq(fixture_check(shadow), 128);
	ck_assert_uint_le(rig_stats(scene.rig).resident_peak_bytes, MIB);
}
END_TEST

/* Each piece of a step's attention and compression fails in turn, until none is left to fail. */
START_TEST(test_a_backend_failure_anywhere_in_a_step_loses_nothing)
{
	struct kvp_attend_call call = KVP_INIT(kvp_attend_call);
	struct kvp_backend *backend;
	struct shadow *start;
	uint32_t nr_failures = 0;

	open_projected(SETUP_DEVICE, AMPLE_BYTES, RIG_NO_DISK, 16);
	backend = scene.rig->pager->backend;
	start = fixture_projected(63, ",recent=0");
	for (uint32_t nth = 1, has_failed = true; has_failed; nth++) {
		struct kvp_attend_item item;
		struct shadow *shadow;
		int err;

		require_ok(shadow_fork(start, &shadow));
		require_ok(shadow_begin(shadow, 1));
		require_ok(shadow_append(shadow, 0, 1));
		item = probe_item(shadow, 0, 1, false);
		deferred_fail_nth(backend, nth);
		err = probe_attend(shadow, &call, &item, 1);
		require(!err || (err == -EIO && item.status == err));
		require_ok(shadow_commit(shadow));
		has_failed = deferred_stop_failing(backend);
		nr_failures += err != 0;
		probe_free(&item);
		validate_pager(scene.rig->pager);
		require_ok(fixture_attend(&shadow, 1, 0, 1, NULL));
		require_ok(kvp_seq_compress(shadow->seq));
		require(fixture_check(shadow) == 64);
		shadow_free(shadow);
	}
	ck_assert_uint_gt(nr_failures, 2);
	ck_assert_uint_gt(rig_stats(scene.rig).compressions_failed, 0);
}
END_TEST

START_TEST(test_the_bits_do_not_depend_on_how_the_budget_cuts_the_queries)
{
	struct shadow *shadow;
	uint64_t ample;

	fixture_open(SETUP_CPU, fixture_model(1, KVP_F16), 64 * MIB, 0);
	fixture_project(40, 40);
	shadow = fixture_projected(1400, ",recent=1200");
	ample = fixture_digest(&shadow, 1, 31);
	require_ok(rig_set_budget(scene.rig, 640 * KIB));
	ck_assert_uint_eq(fixture_digest(&shadow, 1, 31), ample);
}
END_TEST

START_TEST(test_a_step_can_attend_after_forks_have_used_the_reserve_up)
{
	struct shadow *forks[40], *stepping, *parent, *filler;

	fixture_open(SETUP_CPU, fixture_model(2, KVP_F16), 4 * MIB, RIG_NO_DISK);
	fixture_project(48, 48);
	stepping = fixture_projected(300, "");
	parent = fixture_projected(0, "");
	require_ok(fixture_forward(&parent, 1, 64, NULL));
	require_ok(kvp_step_commit_deferred(parent->seq));
	shadow_set_length(parent, 64);
	for (size_t i = 0; i < ARRAY_SIZE(forks); i++)
		require_ok(shadow_fork(parent, &forks[i]));
	require_ok(shadow_begin(stepping, 64));
	require_ok(shadow_append(stepping, 0, 64));
	for (filler = fixture_grown(0, NULL); !shadow_grow(filler, 32);)
		;
	for (size_t i = 0; i + 1 < ARRAY_SIZE(forks); i++)
		(void)!kvp_seq_compress(forks[i]->seq);
	require_error(kvp_seq_compress(forks[ARRAY_SIZE(forks) - 1]->seq), -ENOMEM, "budget");
	require_ok(fixture_attend(&stepping, 1, 0, 64, NULL));
	shadow_abort(stepping);
	for (size_t i = 0; i < ARRAY_SIZE(forks); i++)
		shadow_free(forks[i]);
}
END_TEST

/* Odd indexes are "lorc", and the last two quantize. */
START_TEST(test_decode_waits_for_the_device_only_at_a_commit_that_quantizes)
{
	const bool quantizes = _i >= 2;
	struct script *script = script_create(1, 200, 1);
	struct player player = { .model = &scene.model, .script = script, .unchecked = true };
	struct runner *runner;
	uint64_t nr_latent_tokens, nr_quantizing_commits = 0;

	open_projected(SETUP_DEVICE + _i % 2, AMPLE_BYTES, RIG_NO_DISK, 16);
	player.seq = fixture_projected(0, quantizes ? ",quant=int4" : "")->seq;
	player_step(&player, 100);
	nr_latent_tokens = player_stats(&player).latent_tokens;
	runner = runner_open(scene.rig, 0);
	while (player.nr_tokens < script->nr_tokens) {
		const uint64_t nr_syncs = runner_syncs(runner);
		const uint64_t nr_quantized = rig_stats(scene.rig).pages_quantized;

		require_ok(runner_forward(runner, &player, 1, 1));
		require(runner_syncs(runner) == nr_syncs);
		player_commit(&player);
		if (rig_stats(scene.rig).pages_quantized == nr_quantized)
			require(runner_syncs(runner) == nr_syncs);
		else
			nr_quantizing_commits++;
		runner_sample(runner);
	}
	ck_assert_uint_gt(player_stats(&player).latent_tokens, nr_latent_tokens);
	ck_assert_int_eq(nr_quantizing_commits > 0, quantizes);
	ck_assert_uint_le(nr_quantizing_commits, 100 / PAGE_TOKENS + 1);
	runner_close(runner);
	script_free(script);
}
END_TEST

void add_latent_memory_tests(TCase *tcase)
{
	tcase_add_test(tcase, test_the_footprint_shrinks_with_the_rank_and_the_bits);
	add_on_cpu_and_device(tcase, test_forks_share_latent_pages_and_go_their_own_ways);
	add_on_cpu_and_device(tcase, test_spilled_latents_give_the_bits_of_resident_ones);
	tcase_add_test(tcase, test_the_bits_do_not_depend_on_the_budget_of_any_step);
	tcase_add_test(tcase, test_the_bits_do_not_depend_on_how_the_budget_cuts_the_queries);
	tcase_add_test(tcase, test_a_step_can_attend_after_forks_have_used_the_reserve_up);
	add_on(tcase, test_pins_and_advice_reach_the_latents, SETUP_DEVICE);
	add_on_cpu_and_device(tcase, test_a_damaged_latent_page_fails_only_its_item);
	add_on(tcase, test_a_page_that_cannot_be_read_turns_latent_once_it_can, SETUP_SCALAR);
	tcase_add_test(tcase, test_too_little_ram_refuses_a_step_and_loses_nothing);
	tcase_add_test(tcase, test_a_backend_failure_anywhere_in_a_step_loses_nothing);
	tcase_add_loop_test(tcase, test_decode_waits_for_the_device_only_at_a_commit_that_quantizes,
			    0, 4);
	add_on_cuda(test_spilled_latents_give_the_bits_of_resident_ones);
}
