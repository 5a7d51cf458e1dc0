/* budget.c - the cache and the sequences share one budget. */
#include "pager/cache/cache.h"
#include "tests/prefix/cases.h"

static void fill_cache(struct rig *rig, struct kvp_namespace *space, uint32_t nr_prompts)
{
	for (uint32_t i = 0; i < nr_prompts; i++) {
		int32_t *prompt = prefix_prompt(100 + i, 256);

		prefix_request(rig, space, prompt, 256);
		require_ok(kvp_pager_flush(rig->pager));
		free(prompt);
	}
}

static uint32_t longest_sequence(struct rig *rig)
{
	struct shadow *shadow = shadow_create(&rig->model, 0);
	uint32_t nr_tokens;

	while (!shadow_grow(shadow, BLOCK_TOKENS))
		;
	nr_tokens = shadow->nr_tokens;
	shadow_free(shadow);
	return nr_tokens;
}

START_TEST(test_a_full_cache_costs_sequences_nothing)
{
	struct rig *rig = rig_open(_i, 2 * MIB, RIG_NO_DISK);
	struct kvp_namespace *space = prefix_space(rig, "weights");
	uint32_t nr_tokens = longest_sequence(rig);

	fill_cache(rig, space, 12);
	ck_assert_uint_gt(rig_stats(rig).blocks_evicted, 0);
	ck_assert_uint_gt(rig_stats(rig).cache_bytes, (uint64_t)(nr_tokens - 96) * RIG_TOKEN_BYTES);
	validate_pager(rig->pager);
	ck_assert_uint_eq(longest_sequence(rig), nr_tokens);
	ck_assert_uint_le(rig_stats(rig).resident_peak_bytes, 2 * MIB);
	rig_close(rig);
}
END_TEST

START_TEST(test_blocks_go_before_an_idle_sequence_and_never_to_swap)
{
	struct rig *rig = (prefix_use_folder(), rig_open(_i, 4 * MIB, 64 * MIB));
	struct kvp_namespace *space = prefix_space(rig, "weights");
	struct shadow *idle = shadow_of_length(&rig->model, 512);

	require_ok(kvp_seq_advise(idle->seq, KVP_ADVICE_COLD));
	fill_cache(rig, space, 20);
	settle_pager(rig->pager);
	ck_assert_uint_gt(rig_stats(rig).blocks_evicted, 0);
	ck_assert_uint_eq(rig_stats(rig).pages_spilled, 0);
	ck_assert_uint_eq(rig_stats(rig).swap_file_bytes, 0);
	ck_assert_uint_eq(rig_stats(rig).store_blocks, 160);
	ck_assert_uint_le(rig_stats(rig).resident_peak_bytes, 4 * MIB);
	shadow_free(idle);
	rig_close(rig);
}
END_TEST

START_TEST(test_a_lower_budget_evicts_all_but_the_blocks_in_use)
{
	struct rig *rig = rig_open(_i, 8 * MIB, RIG_NO_DISK);
	struct kvp_namespace *space = prefix_space(rig, "weights");
	int32_t *prompt = prefix_prompt(0, 257);
	struct shadow *running = prefix_shadow(&rig->model, space, NULL, prompt);

	prefix_serve(running, 256);
	fill_cache(rig, space, 12);
	require_ok(rig_set_budget(rig, MIB));
	ck_assert_uint_le(rig_stats(rig).resident_bytes, MIB);
	validate_pager(rig->pager);
	fill_cache(rig, space, 4);
	ck_assert_uint_eq(prefix_peek(rig, space, prompt, 257), 256);
	shadow_free(running);
	free(prompt);
	rig_close(rig);
}
END_TEST

/* The variants: no room for the running sequence; for its pin; for its swap; for the buffers. */
START_TEST(test_a_refused_budget_evicts_nothing)
{
	static const uint64_t disk_bytes[] = { RIG_NO_DISK, 64 * MIB, 4 * MIB, 64 * MIB };
	int variant = _i / NR_RIG_KINDS;
	struct rig *rig =
		(prefix_use_folder(), rig_open(_i % NR_RIG_KINDS, 16 * MIB, disk_bytes[variant]));
	struct kvp_namespace *space = prefix_space(rig, "weights");
	struct shadow *running = shadow_of_length(&rig->model, 4096);
	struct kvp_stats before;

	if (variant == 1)
		require_ok(kvp_seq_pin(running->seq));
	fill_cache(rig, space, 4);
	before = rig_stats(rig);
	require_error(rig_set_budget(rig, variant == 3 ? 64 * KIB : MIB),
		      variant == 2 ? -ENOSPC : -ENOMEM, variant == 2 ? "disk tier" : "short of");
	ck_assert_uint_eq(rig_stats(rig).budget_bytes, 16 * MIB);
	ck_assert_uint_eq(rig_stats(rig).blocks_evicted, 0);
	ck_assert_uint_eq(rig_stats(rig).cache_bytes, before.cache_bytes);
	ck_assert_uint_eq(rig_stats(rig).store_blocks, before.store_blocks);
	shadow_free(running);
	rig_close(rig);
}
END_TEST

START_TEST(test_a_refused_ram_budget_beside_a_device_evicts_nothing)
{
	struct rig *rig = rig_open_tiers(_i, 2 * MIB, 16 * MIB, RIG_NO_DISK);
	struct kvp_namespace *space = prefix_space(rig, "weights");
	struct shadow *running = shadow_of_length(&rig->model, 4096);

	fill_cache(rig, space, 4);
	require_error(kvp_pager_set_budget(rig->pager, MIB), -ENOMEM, "RAM budget of 1");
	require_error(kvp_pager_set_budget(rig->pager, 64 * KIB), -ENOMEM, "RAM budget of 64");
	ck_assert_uint_eq(rig_stats(rig).blocks_evicted, 0);
	shadow_free(running);
	rig_close(rig);
}
END_TEST

/* Without a cache, and from above. */
static uint64_t least_budget(struct rig *rig)
{
	uint64_t bytes = 2 * MIB;

	while (!rig_set_budget(rig, bytes - 4 * KIB))
		bytes -= 4 * KIB;
	return bytes;
}

/* The variants: the cache's blocks are of the same model, or of a larger one that was freed. */
START_TEST(test_a_full_cache_lets_the_budget_go_as_low)
{
	struct rig *rig = rig_open(_i % NR_RIG_KINDS, 2 * MIB, RIG_NO_DISK);
	struct kvp_namespace *space = prefix_space(rig, "weights");
	struct shadow *running = shadow_of_length(&rig->model, 512);
	uint64_t least_bytes = least_budget(rig);
	struct rig_model other = rig->model;
	int32_t *prompt = prefix_prompt(0, 8192);
	struct shadow *ended;

	require_ok(rig_set_budget(rig, 32 * MIB));
	if (_i / NR_RIG_KINDS) {
		other.page_tokens *= 4;
		rig_add_model(rig, &other);
	}
	ended = prefix_shadow(&other, space, NULL, prompt);
	prefix_serve(ended, 8192);
	shadow_free(ended);
	if (_i / NR_RIG_KINDS)
		kvp_model_free(other.handle);
	ck_assert_uint_gt(rig_stats(rig).cache_bytes, 8 * MIB);
	require_ok(rig_set_budget(rig, least_bytes + 4 * KIB));
	probe_all(running);
	shadow_free(running);
	free(prompt);
	rig_close(rig);
}
END_TEST

START_TEST(test_a_prompt_larger_than_ram_stays_shared_while_it_runs)
{
	struct rig *rig = (prefix_use_folder(), rig_open(_i, MIB, 64 * MIB));
	struct kvp_namespace *space = prefix_space(rig, "weights");
	int32_t *prompt = prefix_prompt(0, 1537);
	struct shadow *first = prefix_shadow(&rig->model, space, NULL, prompt);

	prefix_serve(first, 1536);
	ck_assert_uint_eq(prefix_peek(rig, space, prompt, 1537), 1536);
	ck_assert_uint_eq(rig_stats(rig).blocks_hit_memory, 48);
	validate_pager(rig->pager);
	shadow_free(first);
	/* What was in swap has left memory's cache, and comes from the store. */
	ck_assert_uint_eq(prefix_peek(rig, space, prompt, 1537), 1536);
	ck_assert_uint_gt(rig_stats(rig).blocks_hit_store, 0);
	ck_assert_uint_le(rig_stats(rig).resident_peak_bytes, MIB);
	free(prompt);
	rig_close(rig);
}
END_TEST

START_TEST(test_blocks_that_leave_a_device_are_kept_in_ram)
{
	struct rig *rig = rig_open_tiers(_i, MIB, 4 * MIB, RIG_NO_DISK);
	struct kvp_namespace *space = prefix_space(rig, "weights");
	int32_t *prompt = prefix_prompt(100, 256);

	fill_cache(rig, space, 8);
	settle_pager(rig->pager);
	ck_assert_uint_eq(rig_stats(rig).blocks_evicted, 0);
	ck_assert_uint_gt(rig_stats(rig).host_tier_bytes, MIB);
	ck_assert_uint_eq(prefix_peek(rig, space, prompt, 256), 255);
	ck_assert_uint_gt(rig_stats(rig).pages_onloaded, 0);
	fill_cache(rig, space, 20);
	ck_assert_uint_gt(rig_stats(rig).blocks_evicted, 0);
	require_ok(kvp_pager_set_budget(rig->pager, MIB));
	ck_assert_uint_le(rig_tier_stats(rig).resident_bytes, MIB);
	free(prompt);
	rig_close(rig);
}
END_TEST

START_TEST(test_a_conversation_that_is_over_goes_first)
{
	struct rig *rig = rig_open(RIG_CPU, 2 * MIB, RIG_NO_DISK);
	struct kvp_namespace *space = prefix_space(rig, "weights");
	int32_t *older = prefix_prompt(0, 513), *ended = prefix_prompt(1, 513);
	struct shadow *shadow = prefix_shadow(&rig->model, space, NULL, ended);

	prefix_request(rig, space, older, 512);
	prefix_serve(shadow, 512);
	require_ok(kvp_seq_publish(shadow->seq, UINT32_MAX, KVP_REUSE_NEVER, NULL));
	require_ok(shadow_truncate(shadow, 0));
	shadow->script = NULL;
	while (rig_stats(rig).blocks_evicted < 8)
		require_ok(shadow_grow(shadow, BLOCK_TOKENS));
	shadow_free(shadow);
	ck_assert_uint_eq(prefix_peek(rig, space, older, 513), 512);
	/* The deepest blocks went, so what is left still matches. */
	ck_assert_uint_eq(prefix_peek(rig, space, ended, 513),
			  512 - rig_stats(rig).blocks_evicted * BLOCK_TOKENS);
	free(older);
	free(ended);
	rig_close(rig);
}
END_TEST

START_TEST(test_the_index_grows_while_a_long_prefix_is_restored)
{
	enum {
		NR_BLOCKS = 1100,
		NR_TOKENS = 16 * NR_BLOCKS
	};
	int32_t *prompt = prefix_prompt(0, NR_TOKENS + 1);

	prefix_use_folder();
	for (uint32_t round = 0; round < 2; round++) {
		struct rig *rig = rig_open(RIG_CPU, 32 * MIB, 64 * MIB);
		struct rig_model model = rig_default_model();
		struct shadow *shadow;

		model.page_tokens = 16;
		model.nr_layers = model.layers[0].nr_kv_heads = 1;
		rig_add_model(rig, &model);
		shadow = prefix_shadow(&model, prefix_space(rig, "weights"), NULL, prompt);
		ck_assert_uint_eq(prefix_match(shadow, NR_TOKENS + 1), round ? NR_TOKENS : 0);
		if (!round) {
			require_ok(shadow_grow(shadow, NR_TOKENS));
			prefix_publish(shadow);
			require_ok(kvp_pager_flush(rig->pager));
		}
		ck_assert_uint_ge(rig->pager->cache->index.nr_buckets, NR_BLOCKS / 4);
		require_ok(shadow_check_read(shadow, 0, 0, NR_TOKENS));
		shadow_free(shadow);
		rig_close(rig);
	}
	free(prompt);
}
END_TEST

void add_budget_tests(Suite *suite)
{
	TCase *tcase = rig_case(suite, "budget", prefix_teardown);

	tcase_add_loop_test(tcase, test_a_full_cache_costs_sequences_nothing, 0, NR_RIG_KINDS);
	tcase_add_loop_test(tcase, test_blocks_go_before_an_idle_sequence_and_never_to_swap, 0,
			    NR_RIG_KINDS);
	tcase_add_loop_test(tcase, test_a_lower_budget_evicts_all_but_the_blocks_in_use, 0,
			    NR_RIG_KINDS);
	tcase_add_loop_test(tcase, test_a_refused_budget_evicts_nothing, 0, 4 * NR_RIG_KINDS);
	rig_add_device_test(tcase, test_a_refused_ram_budget_beside_a_device_evicts_nothing);
	tcase_add_loop_test(tcase, test_a_full_cache_lets_the_budget_go_as_low, 0,
			    2 * NR_RIG_KINDS);
	tcase_add_loop_test(tcase, test_a_prompt_larger_than_ram_stays_shared_while_it_runs, 0,
			    NR_RIG_KINDS);
	rig_add_device_test(tcase, test_blocks_that_leave_a_device_are_kept_in_ram);
	tcase_add_test(tcase, test_the_index_grows_while_a_long_prefix_is_restored);
	tcase_add_test(tcase, test_a_conversation_that_is_over_goes_first);
}
