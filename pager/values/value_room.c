/* value_room.c - get the heap its share of the budget, and make room in it. */
#include "pager/values/value_room.h"

#include "pager/cache/share.h"
#include "pager/values/job.h"

#define MIN_CHUNK_BYTES (16 * KIB)
#define MAX_FILLERS 4
#define MAX_MARGIN_BYTES (4 * MIB)

/* The heap leaves this free, or each small charge would cost a chunk that the next put regains. */
static uint64_t margin_bytes(const struct kvp_pager *pager)
{
	return kvp_min(kvp_budget_ram_bytes(pager) / 256, MAX_MARGIN_BYTES);
}

/* By a chunk of the usual size or, a few times, by a filler for what that leaves. May sleep. */
static bool grow(struct kvp_pager *pager)
{
	struct kvp_heap *heap = &kvp_values_of(pager)->heap;
	uint64_t budget_bytes = kvp_budget_ram_bytes(pager), margin = margin_bytes(pager);
	uint64_t usual_bytes = kvp_clamp(kvp_budget_arena_bytes(budget_bytes), MIN_CHUNK_BYTES,
					 KVP_CHUNK_MAX_BYTES);
	uint64_t len_bytes = heap->nr_fillers < MAX_FILLERS ?
				     kvp_max(usual_bytes / 16, MIN_CHUNK_BYTES) :
				     usual_bytes;
	uint32_t nr_sharing = kvp_clamp(budget_bytes / 16 / usual_bytes, 1, KVP_MAP_MAX_CHUNKS);

	if (!kvp_cache_has_spare(pager, kvp_chunk_cost(len_bytes) + margin))
		return false;
	while (len_bytes < usual_bytes &&
	       kvp_cache_has_spare(pager, kvp_chunk_cost(2 * len_bytes) + margin))
		len_bytes *= 2;
	if (kvp_cache_charge_spare(pager, kvp_chunk_cost(len_bytes)))
		return false;
	if (kvp_heap_grow(heap, len_bytes, nr_sharing, len_bytes < usual_bytes))
		return true;
	kvp_cache_uncharge(pager, kvp_chunk_cost(len_bytes));
	return false;
}

bool kvp_values_make_room(struct kvp_pager *pager)
{
	return grow(pager) || kvp_slabs_squeeze(&kvp_values_of(pager)->heap) ||
	       kvp_cache_evict(pager);
}

bool kvp_values_could_reach(const struct kvp_pager *pager, uint64_t len_bytes)
{
	const struct kvp_values *values = kvp_values_of(pager);
	uint64_t lacking_bytes = kvp_excess(len_bytes, values->heap.nr_pages * KVP_HEAP_PAGE_BYTES);

	return !lacking_bytes ||
	       kvp_cache_has_spare(
		       pager, kvp_excess(kvp_chunk_cost(lacking_bytes) + MIN_CHUNK_BYTES +
						 margin_bytes(pager),
					 kvp_excess(pager->cache->idle_bytes, values->idle_bytes)));
}

void kvp_values_note_unpinned(struct kvp_values *values, uint64_t len_bytes)
{
	values->pinned_bytes -= len_bytes;
	kvp_job_wake_first(&values->starved);
}

struct kvp_record *kvp_values_borrow(struct kvp_pager *pager, uint32_t len_bytes)
{
	struct kvp_values *values = kvp_values_of(pager);
	struct kvp_record *record;

	while (!(record = kvp_record_alloc(&values->heap, len_bytes)))
		if (!kvp_values_make_room(pager))
			return NULL;
	kvp_record_pin(&values->heap, record);
	values->pinned_bytes += kvp_record_cost(len_bytes);
	return record;
}

void kvp_values_repay(struct kvp_pager *pager, struct kvp_record *record, uint32_t len_bytes)
{
	struct kvp_values *values = kvp_values_of(pager);

	kvp_record_unpin(&values->heap, record);
	kvp_record_free(&values->heap, record);
	kvp_values_note_unpinned(values, kvp_record_cost(len_bytes));
}
