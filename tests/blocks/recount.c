/* recount.c - recount the value heap, and check its numbered invariants. */
#include "tests/blocks/recount.h"

#include "pager/values/value.h"
#include "tests/support/test.h"

struct totals {
	uint64_t nr_chunks;
	uint64_t nr_pages_of[KVP_EXTENT_SLAB + 1];
	uint64_t nr_free_slots[KVP_SLAB_MAX_SLOTS + 1];
	uint64_t nr_value_pages;
	uint64_t idle_bytes;
	uint32_t nr_fillers;
};

static void recount_value(struct kvp_pager *pager, const struct kvp_extent *slab,
			  struct kvp_value *value, struct totals *totals)
{
	uint64_t nr_pages = 0;

	require(value->record.slab == slab && !value->record.pinned && !value->writing);
	require(value->entry.indexed && !value->entry.users);
	require(kvp_index_find(&pager->cache->index, &value->entry.node.key) == &value->entry.node);
	require(value->entry.link.next->prev == &value->entry.link);
	totals->idle_bytes += value->entry.len_bytes;
	if (value->entry.len_bytes < KVP_HEAP_PAGE_BYTES)
		return;
	kvp_list_for_each_item(extent, &value->extents, struct kvp_extent, link) {
		require(extent->kind == KVP_EXTENT_DATA);
		require((uintptr_t)kvp_extent_data(extent) % KVP_STORE_ALIGN_BYTES == 0);
		nr_pages += extent->nr_pages;
	}
	require(nr_pages == kvp_div_up(value->len_bytes, KVP_HEAP_PAGE_BYTES));
	totals->nr_value_pages += nr_pages;
}

static void recount_slab(struct kvp_pager *pager, const struct kvp_extent *slab,
			 struct totals *totals)
{
	uint32_t slot_bytes = KVP_HEAP_PAGE_BYTES / slab->nr_slots / 8 * 8;
	uint32_t nr_free = slab->nr_slots - __builtin_popcount(slab->taken);

	require(slab->taken && kvp_list_empty(&slab->link) == !nr_free);
	totals->nr_free_slots[slab->nr_slots] += nr_free;
	for (uint32_t slot = 0; slot < slab->nr_slots; slot++)
		if (slab->taken >> slot & 1)
			recount_value(pager, slab,
				      (void *)(kvp_extent_data(slab) + slot * slot_bytes), totals);
}

static void recount_chunk(struct kvp_pager *pager, const struct kvp_chunk *chunk,
			  struct totals *totals)
{
	const struct kvp_extent *extent = chunk->pages;
	uint32_t nr_used = 0;

	for (; extent < chunk->pages + chunk->nr_pages; extent += extent->nr_pages) {
		const struct kvp_extent *last = extent + extent->nr_pages - 1;
		bool is_free = extent->kind == KVP_EXTENT_FREE;

		require_msg(!is_free || extent == chunk->pages ||
				    extent[-1].kind != KVP_EXTENT_FREE,
			    "V1");
		require_msg(last->kind == extent->kind && last->nr_pages == extent->nr_pages, "V2");
		nr_used += is_free ? 0 : extent->nr_pages;
		totals->nr_pages_of[extent->kind] += extent->nr_pages;
		if (extent->kind == KVP_EXTENT_SLAB)
			recount_slab(pager, extent, totals);
	}
	require(extent == chunk->pages + chunk->nr_pages);
	require(nr_used == chunk->nr_used && !chunk->nr_pins);
	totals->nr_chunks++;
	totals->nr_fillers += chunk->is_filler;
}

static void recount_heap(struct kvp_pager *pager, const struct kvp_values *values)
{
	const struct kvp_heap *heap = &values->heap;
	struct totals totals = { 0 };
	const uint64_t *nr_pages_of = totals.nr_pages_of;
	uint64_t nr_listed = 0;

	for (size_t i = 0; i < ARRAY_SIZE(heap->chunks); i++)
		kvp_list_for_each_item(chunk, &heap->chunks[i], struct kvp_chunk, link)
			recount_chunk(pager, chunk, &totals);
	for (size_t i = 0; i < ARRAY_SIZE(heap->free); i++)
		kvp_list_for_each_item(extent, &heap->free[i], struct kvp_extent, link) {
			nr_listed += extent->nr_pages;
		}
	for (size_t i = 0; i < ARRAY_SIZE(heap->classes); i++)
		require(heap->classes[i].nr_free == totals.nr_free_slots[i]);
	require(nr_listed == heap->nr_free_pages && nr_listed == nr_pages_of[KVP_EXTENT_FREE]);
	require(totals.nr_value_pages == nr_pages_of[KVP_EXTENT_DATA]);
	require(heap->nr_pages ==
		nr_listed + nr_pages_of[KVP_EXTENT_DATA] + nr_pages_of[KVP_EXTENT_SLAB]);
	require(totals.nr_chunks == heap->nr_unpinned_chunks);
	require(totals.nr_fillers == heap->nr_fillers);
	require(totals.idle_bytes == values->idle_bytes);
	require(heap->nr_pages * KVP_HEAP_PAGE_BYTES <= pager->cache_bytes);
}

void recount_values(struct kvp_pager *pager)
{
	const struct kvp_values *values;

	pthread_mutex_lock(&pager->lock);
	values = pager->cache ? kvp_values_of(pager) : NULL;
	if (values) {
		while (values->nr_writes || values->nr_spare_errands < values->nr_errands)
			kvp_pager_sleep(pager);
		require(!values->nr_jobs && !values->pinned_bytes && !values->nr_overdue);
		require(!values->promotions.nr_entries && kvp_list_empty(&values->starved));
		recount_heap(pager, values);
	}
	pthread_mutex_unlock(&pager->lock);
}
