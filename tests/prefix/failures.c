/* failures.c - prefixes beside a store that is absent, slow or out of reach. */
#include "pager/budget.h"
#include "tests/blocks/stall.h"
#include "tests/prefix/cases.h"

static struct rig *open_rig(uint64_t ram_bytes)
{
	prefix_use_folder();
	return rig_open(RIG_CPU, ram_bytes, 32 * MIB);
}

static void empty_memory(struct rig *rig)
{
	require_ok(kvp_pager_close_store(rig->pager));
	require_ok(kvp_pager_open_store(rig->pager));
}

START_TEST(test_an_invalidation_reaches_a_store_that_was_closed_at_the_time)
{
	struct rig *rig = open_rig(4 * MIB);
	struct kvp_namespace *space = prefix_space(rig, "weights");
	int32_t *prompt = prefix_prompt(0, 129);

	prefix_request(rig, space, prompt, 128);
	require_ok(kvp_pager_close_store(rig->pager));
	require_ok(kvp_namespace_invalidate(space));
	require_ok(kvp_namespace_invalidate(space));
	kvp_namespace_close(space);
	space = prefix_space(rig, "weights");
	ck_assert_uint_eq(prefix_request(rig, space, prompt, 64), 0);
	/* Only once. */
	empty_memory(rig);
	ck_assert_uint_eq(prefix_peek(rig, space, prompt, 129), 64);
	free(prompt);
	rig_close(rig);
}
END_TEST

START_TEST(test_a_flush_says_when_a_block_never_reached_the_store)
{
	struct rig *rig = open_rig(MIB);
	struct kvp_namespace *space = prefix_space(rig, "weights");
	struct rig_model model = rig_default_model();
	int32_t *prompt = prefix_prompt(0, 33);
	struct shadow *shadow;

	/* A block is as large as RAM. */
	model.nr_layers = 8;
	for (uint32_t i = 0; i < model.nr_layers; i++) {
		model.layers[i].nr_q_heads = model.layers[i].nr_kv_heads = 8;
		model.layers[i].key_dim = model.layers[i].value_dim = 128;
	}
	rig_add_model(rig, &model);
	shadow = prefix_shadow(&model, space, NULL, prompt);
	require_ok(shadow_grow(shadow, 32));
	ck_assert_uint_eq(prefix_publish(shadow), 32);
	require_error(kvp_pager_flush(rig->pager), -ENOMEM, "did not reach the store");
	require_ok(kvp_pager_flush(rig->pager));
	ck_assert_uint_eq(rig_stats(rig).blocks_declined, 1);

	/* The next request for it tries again. */
	require_ok(rig_set_budget(rig, 8 * MIB));
	require_ok(kvp_seq_publish(shadow->seq, UINT32_MAX, KVP_REUSE_LIKELY, NULL));
	require_ok(kvp_pager_flush(rig->pager));
	ck_assert_uint_eq(rig_stats(rig).store_blocks, 1);
	shadow_free(shadow);
	free(prompt);
	rig_close(rig);
}
END_TEST

START_TEST(test_a_read_that_passes_its_deadline_ends_the_match)
{
	struct rig *rig = open_rig(4 * MIB);
	struct kvp_namespace *space = prefix_space(rig, "weights");
	int32_t *prompt = prefix_prompt(0, 641);
	struct shadow *late = prefix_shadow(&rig->model, space, _i ? "keep" : NULL, prompt);
	struct stall *stall;

	prefix_request(rig, space, prompt, 640);
	rig->pager->cache_config.deadline_ns = 20000000;
	empty_memory(rig);
	prefix_request(rig, space, prompt, 545);
	require_ok(kvp_pager_flush(rig->pager));
	stall = stall_begin(rig->pager);
	ck_assert_uint_eq(prefix_match(late, 641), 544);
	ck_assert_uint_gt(rig_stats(rig).store_timeouts, 0);
	require_ok(shadow_grow(late, 97));
	stall_end(stall);
	/* The reads that came late have harmed neither the sequence nor the store. */
	rig->pager->cache_config.deadline_ns = 0;
	empty_memory(rig);
	probe_all(late);
	ck_assert_uint_eq(prefix_peek(rig, space, prompt, 641), 640);
	shadow_free(late);
	free(prompt);
	rig_close(rig);
}
END_TEST

static uint64_t free_bytes(const struct rig *rig)
{
	uint64_t bytes;

	pthread_mutex_lock(&rig->pager->lock);
	bytes = kvp_excess(kvp_budget_capacity(rig->pager, 0), rig->pager->committed_bytes);
	pthread_mutex_unlock(&rig->pager->lock);
	return bytes;
}

START_TEST(test_auto_loses_nothing_for_blocks_that_wait_for_the_disk)
{
	struct rig *rig = open_rig(8 * MIB);
	struct kvp_namespace *space = prefix_space(rig, "weights");
	struct shadow *running = shadow_create_lossy(&rig->model, "auto");
	int32_t *prompt = prefix_prompt(0, 2560);
	struct shadow *ended = prefix_shadow(&rig->model, space, NULL, prompt);
	struct stall *stall;

	require_ok(shadow_grow(ended, 2560));
	stall = stall_begin(rig->pager);
	prefix_publish(ended);
	shadow_free(ended);
	while (free_bytes(rig) > 2 * BLOCK_BYTES && !rig_stats(rig).pages_quantized)
		require_ok(shadow_grow(running, BLOCK_TOKENS));
	stall_end(stall);
	ck_assert_uint_eq(rig_stats(rig).pages_quantized, 0);
	shadow_free(running);
	free(prompt);
	rig_close(rig);
}
END_TEST

START_TEST(test_writing_blocks_from_swap_pushes_no_sequence_out)
{
	struct rig *rig = open_rig(4 * MIB);
	struct kvp_namespace *space = prefix_space(rig, "weights");
	int32_t *prompt = prefix_prompt(0, 2048);
	struct shadow *swapped = prefix_shadow(&rig->model, space, NULL, prompt), *idle;
	uint64_t nr_spilled;

	require_ok(shadow_grow(swapped, 2048));
	require_ok(kvp_seq_advise(swapped->seq, KVP_ADVICE_PAGEOUT));
	idle = shadow_of_length(&rig->model, 1024);
	require_ok(kvp_seq_advise(idle->seq, KVP_ADVICE_COLD));
	settle_pager(rig->pager);
	nr_spilled = rig_stats(rig).pages_spilled;
	prefix_publish(swapped);
	require_ok(kvp_pager_flush(rig->pager));
	settle_pager(rig->pager);
	ck_assert_uint_eq(rig_stats(rig).store_blocks, 64);
	ck_assert_uint_eq(rig_stats(rig).pages_spilled, nr_spilled);
	shadow_free(idle);
	shadow_free(swapped);
	free(prompt);
	rig_close(rig);
}
END_TEST

START_TEST(test_copies_for_the_store_go_to_swap_before_their_source)
{
	struct rig *rig = open_rig(4 * MIB);
	struct kvp_namespace *space = prefix_space(rig, "weights");
	int32_t *prompt = prefix_prompt(0, 1792);
	struct shadow *shadow = prefix_shadow(&rig->model, space, "keep", prompt);
	uint64_t resident_bytes;

	require_ok(shadow_grow(shadow, 1792));
	resident_bytes = shadow_stats(shadow).resident_bytes;
	ck_assert_uint_eq(prefix_publish(shadow), 1792);
	/* RAM was full, and the copy needs room to pass through. */
	ck_assert_uint_ge(shadow_stats(shadow).resident_bytes, resident_bytes / 4 * 3);
	require_ok(kvp_pager_flush(rig->pager));
	ck_assert_uint_gt(rig_stats(rig).pages_spilled, 0);
	shadow_free(shadow);
	ck_assert_uint_eq(prefix_peek(rig, space, prompt, 1792), 1791);
	free(prompt);
	rig_close(rig);
}
END_TEST

void add_prefix_failure_tests(Suite *suite)
{
	TCase *tcase = rig_case(suite, "prefix-failures", prefix_teardown);

	tcase_add_test(tcase, test_an_invalidation_reaches_a_store_that_was_closed_at_the_time);
	tcase_add_test(tcase, test_a_flush_says_when_a_block_never_reached_the_store);
	tcase_add_loop_test(tcase, test_a_read_that_passes_its_deadline_ends_the_match, 0, 2);
	tcase_add_test(tcase, test_auto_loses_nothing_for_blocks_that_wait_for_the_disk);
	tcase_add_test(tcase, test_writing_blocks_from_swap_pushes_no_sequence_out);
	tcase_add_test(tcase, test_copies_for_the_store_go_to_swap_before_their_source);
}
