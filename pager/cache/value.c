/* value.c - find room for values, and keep them as entries of the cache. */
#include "pager/cache/value.h"

#include <assert.h>
#include <stdlib.h>

#include "pager/cache/job.h"
#include "pager/cache/share.h"

#define HEADER_BYTES offsetof(struct kvp_value, extents)
#define MIN_CHUNK_BYTES (16 * KIB)
#define MAX_FILLERS 4
#define MAX_MARGIN_BYTES (4 * MIB)
/* New slabs for a value's record and for its write. */
#define NR_EXTRA_PAGES 2

static bool is_short(uint64_t len_bytes)
{
	return HEADER_BYTES + len_bytes <= KVP_RECORD_MAX_BYTES;
}

static uint64_t pages_for(uint64_t len_bytes)
{
	return is_short(len_bytes) ? 0 : kvp_div_up(len_bytes, KVP_HEAP_PAGE_BYTES);
}

static uint32_t record_bytes(uint64_t len_bytes)
{
	return kvp_max(sizeof(struct kvp_value),
		       is_short(len_bytes) ? HEADER_BYTES + len_bytes : 0);
}

/* ---- Room ---- */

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

/* Returns whether it freed something. May sleep. */
static bool make_room(struct kvp_pager *pager)
{
	return grow(pager) || kvp_slabs_squeeze(&kvp_values_of(pager)->heap) ||
	       kvp_cache_evict(pager);
}

/* Whether the heap could have @len_bytes, by growing into what is spare or idle. */
static bool could_reach(const struct kvp_pager *pager, uint64_t len_bytes)
{
	const struct kvp_values *values = kvp_values_of(pager);
	uint64_t lacking_bytes = kvp_excess(len_bytes, values->heap.nr_pages * KVP_HEAP_PAGE_BYTES);

	return !lacking_bytes ||
	       kvp_cache_has_spare(
		       pager, kvp_excess(kvp_chunk_cost(lacking_bytes) + MIN_CHUNK_BYTES +
						 margin_bytes(pager),
					 kvp_excess(pager->cache->idle_bytes, values->idle_bytes)));
}

static uint64_t demand_of(uint64_t len_bytes)
{
	return (pages_for(len_bytes) + NR_EXTRA_PAGES) * KVP_HEAP_PAGE_BYTES;
}

bool kvp_value_could_fit(const struct kvp_pager *pager, uint64_t len_bytes)
{
	return could_reach(pager, demand_of(len_bytes));
}

static void note_unpinned(struct kvp_values *values, uint64_t len_bytes)
{
	values->pinned_bytes -= len_bytes;
	kvp_job_wake_first(&values->starved);
}

struct kvp_record *kvp_values_borrow(struct kvp_pager *pager, uint32_t len_bytes)
{
	struct kvp_values *values = kvp_values_of(pager);
	struct kvp_record *record;

	while (!(record = kvp_record_alloc(&values->heap, len_bytes)))
		if (!make_room(pager))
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
	note_unpinned(values, kvp_record_cost(len_bytes));
}

/* ---- Entries ---- */

static struct kvp_value *value_of(struct kvp_entry *entry)
{
	return container_of(entry, struct kvp_value, entry);
}

static void wake(struct kvp_pager *pager, struct kvp_entry *entry)
{
	struct kvp_values *values = kvp_values_of(pager);
	struct kvp_value *value = value_of(entry);

	kvp_record_pin(&values->heap, &value->record);
	if (!is_short(value->len_bytes))
		kvp_list_for_each_item(extent, &value->extents, struct kvp_extent, link)
			kvp_chunk_pin(&values->heap, extent->chunk);
	values->idle_bytes -= entry->len_bytes;
	values->pinned_bytes += entry->len_bytes;
}

static bool rest(struct kvp_pager *pager, struct kvp_entry *entry)
{
	struct kvp_values *values = kvp_values_of(pager);
	struct kvp_value *value = value_of(entry);

	kvp_record_unpin(&values->heap, &value->record);
	if (!is_short(value->len_bytes))
		kvp_list_for_each_item(extent, &value->extents, struct kvp_extent, link)
			kvp_chunk_unpin(&values->heap, extent->chunk);
	values->idle_bytes += entry->len_bytes;
	note_unpinned(values, entry->len_bytes);
	return true;
}

static void destroy(struct kvp_pager *pager, struct kvp_entry *entry)
{
	struct kvp_values *values = kvp_values_of(pager);
	struct kvp_value *value = value_of(entry);

	if (value->record.pinned)
		rest(pager, entry);
	values->idle_bytes -= entry->len_bytes;
	while (!is_short(value->len_bytes) && !kvp_list_empty(&value->extents))
		kvp_extent_free(&values->heap,
				kvp_list_first(&value->extents, struct kvp_extent, link));
	kvp_record_free(&values->heap, &value->record);
}

static const struct kvp_entry_ops value_ops = { .rest = rest, .wake = wake, .destroy = destroy };

static bool add_extents(struct kvp_pager *pager, struct kvp_value *value, uint64_t nr_pages)
{
	struct kvp_values *values = kvp_values_of(pager);

	while (values->heap.nr_free_pages < nr_pages)
		if (!make_room(pager))
			return false;
	value->entry.len_bytes += nr_pages * KVP_HEAP_PAGE_BYTES;
	values->pinned_bytes += nr_pages * KVP_HEAP_PAGE_BYTES;
	while (nr_pages) {
		struct kvp_extent *extent =
			kvp_extent_alloc(&values->heap, nr_pages, KVP_EXTENT_DATA);

		kvp_chunk_pin(&values->heap, extent->chunk);
		kvp_list_add_tail(&value->extents, &extent->link);
		nr_pages -= extent->nr_pages;
	}
	return true;
}

struct kvp_value *kvp_value_create(struct kvp_pager *pager, uint64_t len_bytes)
{
	struct kvp_record *record;
	struct kvp_value *value;

	if (!could_reach(pager, demand_of(len_bytes) + kvp_values_of(pager)->pinned_bytes))
		return NULL;
	record = kvp_values_borrow(pager, record_bytes(len_bytes));
	if (!record)
		return NULL;
	value = container_of(record, struct kvp_value, record);
	*value = (struct kvp_value){
		.record = *record,
		.entry = { .ops = &value_ops,
			   .len_bytes = kvp_record_cost(record_bytes(len_bytes)) },
		.len_bytes = len_bytes,
	};
	kvp_list_init(&value->extents);
	if (add_extents(pager, value, pages_for(len_bytes)))
		return value;
	destroy(pager, &value->entry);
	return NULL;
}

void kvp_value_publish(struct kvp_value *value, struct kvp_namespace *space,
		       const struct kvp_key *key, struct kvp_stamp stamp)
{
	value->entry.node.key = *key;
	value->entry.rank.stamp = stamp;
	value->published = true;
	kvp_cache_add(space, &value->entry);
}

void kvp_value_put(struct kvp_pager *pager, struct kvp_value *value)
{
	if (value->published)
		kvp_entry_put(pager, &value->entry);
	else
		destroy(pager, &value->entry);
}

struct kvp_value *kvp_value_find(struct kvp_pager *pager, const struct kvp_key *key)
{
	struct kvp_entry *entry = kvp_cache_find(pager, key);

	assert(!entry || entry->ops == &value_ops);
	return entry ? value_of(entry) : NULL;
}

static void take_place(struct kvp_list *from, struct kvp_list *to)
{
	kvp_list_add(from, to);
	kvp_list_remove(from);
}

/* Only idle values are unpinned, and those are indexed and ranked (C1, C2). */
void kvp_value_moved(struct kvp_record *from_record, struct kvp_record *to_record)
{
	struct kvp_value *from = container_of(from_record, struct kvp_value, record);
	struct kvp_value *to = container_of(to_record, struct kvp_value, record);
	struct kvp_cache *cache = from->entry.space->pager->cache;

	kvp_ranking_remove(cache->ranking, &from->entry.rank);
	kvp_ranking_add(cache->ranking, &to->entry.rank);
	kvp_index_remove(&cache->index, &from->entry.node);
	kvp_index_add(&cache->index, &to->entry.node);
	take_place(&from->entry.link, &to->entry.link);
	if (!is_short(from->len_bytes))
		take_place(&from->extents, &to->extents);
}

/* ---- Bytes ---- */

struct cursor {
	const struct kvp_segment *segment;
	uint64_t offset_bytes;
};

static void copy_stretch(char *ours, uint64_t len_bytes, struct cursor *at, bool inward)
{
	while (len_bytes) {
		uint64_t part_bytes = kvp_min(len_bytes, at->segment->len_bytes - at->offset_bytes);
		char *theirs;

		if (!part_bytes) {
			*at = (struct cursor){ at->segment + 1, 0 };
			continue;
		}
		theirs = (char *)at->segment->data + at->offset_bytes;
		memcpy(inward ? ours : theirs, inward ? theirs : ours, part_bytes);
		at->offset_bytes += part_bytes;
		ours += part_bytes;
		len_bytes -= part_bytes;
	}
}

static char *short_bytes(struct kvp_value *value)
{
	return (char *)value + HEADER_BYTES;
}

static void copy(struct kvp_value *value, const struct kvp_segment *segments, bool inward)
{
	struct cursor at = { segments, 0 };
	uint64_t left_bytes = value->len_bytes;

	if (is_short(left_bytes)) {
		copy_stretch(short_bytes(value), left_bytes, &at, inward);
		return;
	}
	kvp_list_for_each_item(extent, &value->extents, struct kvp_extent, link)
	{
		uint64_t len_bytes = kvp_min(left_bytes, kvp_extent_bytes(extent));

		copy_stretch(kvp_extent_data(extent), len_bytes, &at, inward);
		left_bytes -= len_bytes;
	}
}

void kvp_value_copy_in(struct kvp_value *value, const struct kvp_segment *segments)
{
	copy(value, segments, true);
}

void kvp_value_copy_out(struct kvp_value *value, const struct kvp_segment *segments)
{
	copy(value, segments, false);
}

bool kvp_value_attach(struct kvp_value *value, struct kvp_store_req *req, struct iovec *single)
{
	uint64_t left_bytes = req->op == KVP_STORE_GET ? UINT64_MAX : value->len_bytes;
	struct iovec *vector = single;
	uint32_t nr_extents = 0;

	req->segments = single;
	req->nr_segments = 1;
	if (is_short(value->len_bytes)) {
		*single = (struct iovec){ short_bytes(value), value->len_bytes };
		return true;
	}
	kvp_list_for_each(at, &value->extents)
		nr_extents++;
	if (nr_extents > 1)
		vector = malloc(nr_extents * sizeof(*vector));
	if (!vector)
		return false;
	req->segments = vector;
	req->nr_segments = nr_extents;
	kvp_list_for_each_item(extent, &value->extents, struct kvp_extent, link)
	{
		*vector = (struct iovec){ kvp_extent_data(extent),
					  kvp_min(left_bytes, kvp_extent_bytes(extent)) };
		left_bytes -= vector++->iov_len;
	}
	return true;
}

void kvp_value_detach(struct kvp_store_req *req, const struct iovec *single)
{
	if (req->segments != single)
		free((void *)req->segments);
}
