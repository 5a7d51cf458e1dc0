/* resident.c - what a step costs the host while its pages are on the device. */
#include "pager/seq.h"
#include "tests/cuda/cases.h"

#define NR_LAYERS 2
#define NR_HEADS (2 * NR_LAYERS)
/* Enough to start a new page. */
#define NR_STEPS 33

struct cost {
	uint64_t host_syncs;
	uint64_t table_bytes;
	/* By the emulator's count. */
	uint64_t blocking_calls;
	uint64_t launches;
	uint64_t copied_bytes;
};

static struct cost cost_so_far(const struct rig *rig)
{
	struct kvp_emu_counts counts = emulator_counts();
	struct kvp_stats stats = rig_stats(rig);

	return (struct cost){ stats.host_syncs, stats.table_upload_bytes, counts.blocking_calls,
			      counts.calls[KVP_EMU_LAUNCH], counts.to_device_bytes };
}

static struct cost decode_cost(uint32_t nr_tokens)
{
	struct rig *rig = open_small_rig(NR_LAYERS, 16 * MIB, 16 * MIB);
	struct shadow *shadow = shadow_of_length(&rig->model, nr_tokens);
	struct cost before, after;

	require_ok(probe_step(&shadow, 1, 1));
	before = cost_so_far(rig);
	for (int step = 0; step < NR_STEPS; step++)
		require_ok(probe_step(&shadow, 1, 1));
	after = cost_so_far(rig);
	shadow_free(shadow);
	rig_close(rig);
	return (struct cost){ after.host_syncs - before.host_syncs,
			      after.table_bytes - before.table_bytes,
			      after.blocking_calls - before.blocking_calls,
			      after.launches - before.launches,
			      after.copied_bytes - before.copied_bytes };
}

START_TEST(test_decode_neither_waits_nor_uploads_more_for_a_longer_table)
{
	struct cost costs[] = { decode_cost(40), decode_cost(1000) };

	for (size_t i = 0; i < ARRAY_SIZE(costs); i++) {
		ck_assert_uint_eq(costs[i].host_syncs, 0);
		ck_assert_uint_eq(costs[i].table_bytes,
				  NR_STEPS * NR_HEADS * sizeof(struct kvp_page_ref));
		if (!emulator())
			continue;
		/* The engine's own, for each layer's output. */
		ck_assert_uint_eq(costs[i].blocking_calls, NR_STEPS * NR_LAYERS);
		/* Store, refresh, decode and merge, and a copy for each table that grows. */
		ck_assert_uint_le(costs[i].launches, NR_STEPS * NR_LAYERS * 4 + NR_HEADS);
	}
	ck_assert_uint_eq(costs[0].copied_bytes, costs[1].copied_bytes);
}
END_TEST

static void swap_first_pages(struct shadow *shadow)
{
	struct kvp_table *tables = shadow->seq->tables;

	for (uint32_t i = 0; i < 10; i++) {
		void *data = tables[0].refs[i].data;

		tables[0].refs[i].data = tables[1].refs[i].data;
		tables[1].refs[i].data = data;
	}
}

/* This does not take the counter's word for it. */
START_TEST(test_old_entries_are_not_uploaded_again_even_when_the_copy_grows)
{
	struct rig *rig = open_small_rig(1, 16 * MIB, 0);
	struct shadow *shadow = shadow_of_length(&rig->model, 330);

	require_ok(probe_step(&shadow, 1, 1));
	swap_first_pages(shadow);
	require_ok(probe_step(&shadow, 1, 1));
	require_ok(shadow_grow(shadow, 1000));
	require_ok(probe_step(&shadow, 1, 1));
	swap_first_pages(shadow);
	shadow_free(shadow);
	rig_close(rig);
}
END_TEST

START_TEST(test_a_batch_is_appended_in_one_launch)
{
	struct rig *rig = open_small_rig(1, 4 * MIB, 0);
	struct shadow *shadows[8];
	uint64_t nr_launches;

	for (uint32_t i = 0; i < ARRAY_SIZE(shadows); i++) {
		shadows[i] = shadow_of_length(&rig->model, 26 + i);
		require_ok(shadow_begin(shadows[i], 3));
	}
	nr_launches = cost_so_far(rig).launches;
	require_ok(shadow_append_batch(shadows, ARRAY_SIZE(shadows), 0, 3));
	if (emulator())
		ck_assert_uint_eq(cost_so_far(rig).launches - nr_launches, 1);
	for (uint32_t i = 0; i < ARRAY_SIZE(shadows); i++) {
		require_ok(shadow_commit(shadows[i]));
		probe_all(shadows[i]);
		shadow_free(shadows[i]);
	}
	rig_close(rig);
}
END_TEST

static uint64_t prefill_launches(uint32_t nr_kv_heads)
{
	struct rig *rig = open_small_rig(1, 256 * MIB, 0);
	struct shadow *shadow;
	uint64_t nr_launches;

	kvp_model_free(rig->model.handle);
	rig->model.layers[0].nr_kv_heads = nr_kv_heads;
	rig->model.layers[0].nr_q_heads = 2 * nr_kv_heads;
	rig_add_model(rig, &rig->model);
	shadow = shadow_of_length(&rig->model, 300);
	nr_launches = cost_so_far(rig).launches;
	require_ok(probe_layer(&shadow, 1, 0, 64));
	nr_launches = cost_so_far(rig).launches - nr_launches;
	shadow_free(shadow);
	rig_close(rig);
	return nr_launches;
}

START_TEST(test_a_prefill_takes_no_more_launches_for_more_heads)
{
	ck_assert_uint_eq(prefill_launches(4), prefill_launches(1));
}
END_TEST

START_TEST(test_a_smaller_budget_gives_memory_back_to_the_device)
{
	struct rig *rig = open_small_rig(4, 4 * MIB, 16 * MIB);
	struct shadow *shadow = shadow_create(&rig->model, 0);
	uint64_t fixed_bytes = emulator_counts().device_bytes;

	shadow->uses_host_tensors = true;
	while (shadow->nr_tokens < 2048)
		require_ok(shadow_grow(shadow, 64));
	ck_assert_uint_ge(emulator_counts().device_bytes, fixed_bytes + 2 * MIB);
	require_ok(rig_set_budget(rig, 512 * KIB));
	ck_assert_uint_le(emulator_counts().device_bytes, fixed_bytes + 512 * KIB);
	require_ok(probe_step(&shadow, 1, 1));
	shadow_free(shadow);
	rig_close(rig);
}
END_TEST

/* Transfers join copies that touch, and the runtime refuses one that spans two allocations. */
START_TEST(test_no_two_arenas_touch)
{
	struct rig *rig = open_small_rig(1, MIB, 0);
	struct kvp_backend *backend = rig->pager->backend;
	const size_t len_bytes = 64 * KIB;
	void *arenas[16];

	for (size_t i = 0; i < ARRAY_SIZE(arenas); i++) {
		require_ok((i % 2 ? backend->ops->alloc :
				    backend->ops->dma_alloc)(backend, len_bytes, &arenas[i]));
		for (size_t other = 0; other < i; other++)
			require((size_t)labs((intptr_t)arenas[i] - (intptr_t)arenas[other]) >
				len_bytes);
	}
	for (size_t i = 0; i < ARRAY_SIZE(arenas); i += 2) {
		backend->ops->dma_free(backend, arenas[i], len_bytes);
		backend->ops->free(backend, arenas[i + 1], len_bytes, 0);
	}
	rig_close(rig);
	require_no_leak();
}
END_TEST

void add_resident_tests(TCase *tcase)
{
	(void)tcase;
	rig_add_cuda(test_decode_neither_waits_nor_uploads_more_for_a_longer_table, 0, 1);
	rig_add_cuda(test_old_entries_are_not_uploaded_again_even_when_the_copy_grows, 0, 1);
	rig_add_cuda(test_a_batch_is_appended_in_one_launch, 0, 1);
	add_emulated(test_a_prefill_takes_no_more_launches_for_more_heads, 1);
	rig_add_cuda(test_no_two_arenas_touch, 0, 1);
	add_emulated(test_a_smaller_budget_gives_memory_back_to_the_device, 1);
}
