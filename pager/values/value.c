/* value.c - keep values as entries of the cache. */
#include "pager/values/value.h"

#include <assert.h>

#include "pager/values/value_room.h"

/* New slabs for a value's record and for its write. */
#define NR_EXTRA_PAGES 2

static uint64_t pages_for(uint64_t len_bytes)
{
	return kvp_value_is_short(len_bytes) ? 0 : kvp_div_up(len_bytes, KVP_HEAP_PAGE_BYTES);
}

static uint32_t record_bytes(uint64_t len_bytes)
{
	return kvp_max(sizeof(struct kvp_value),
		       kvp_value_is_short(len_bytes) ? KVP_VALUE_HEADER_BYTES + len_bytes : 0);
}

static uint64_t demand_of(uint64_t len_bytes)
{
	return (pages_for(len_bytes) + NR_EXTRA_PAGES) * KVP_HEAP_PAGE_BYTES;
}

bool kvp_value_could_fit(const struct kvp_pager *pager, uint64_t len_bytes)
{
	return kvp_values_could_reach(pager, demand_of(len_bytes));
}

static struct kvp_value *value_of(struct kvp_entry *entry)
{
	return container_of(entry, struct kvp_value, entry);
}

static void wake(struct kvp_pager *pager, struct kvp_entry *entry)
{
	struct kvp_values *values = kvp_values_of(pager);
	struct kvp_value *value = value_of(entry);

	kvp_record_pin(&values->heap, &value->record);
	if (!kvp_value_is_short(value->len_bytes))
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
	if (!kvp_value_is_short(value->len_bytes))
		kvp_list_for_each_item(extent, &value->extents, struct kvp_extent, link)
			kvp_chunk_unpin(&values->heap, extent->chunk);
	values->idle_bytes += entry->len_bytes;
	kvp_values_note_unpinned(values, entry->len_bytes);
	return true;
}

static void destroy(struct kvp_pager *pager, struct kvp_entry *entry)
{
	struct kvp_values *values = kvp_values_of(pager);
	struct kvp_value *value = value_of(entry);

	if (value->record.pinned)
		rest(pager, entry);
	values->idle_bytes -= entry->len_bytes;
	while (!kvp_value_is_short(value->len_bytes) && !kvp_list_empty(&value->extents))
		kvp_extent_free(&values->heap,
				kvp_list_first(&value->extents, struct kvp_extent, link));
	kvp_record_free(&values->heap, &value->record);
}

static const struct kvp_entry_ops value_ops = { .rest = rest, .wake = wake, .destroy = destroy };

static bool add_extents(struct kvp_pager *pager, struct kvp_value *value, uint64_t nr_pages)
{
	struct kvp_values *values = kvp_values_of(pager);

	while (values->heap.nr_free_pages < nr_pages)
		if (!kvp_values_make_room(pager))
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

	if (!kvp_values_could_reach(pager,
				    demand_of(len_bytes) + kvp_values_of(pager)->pinned_bytes))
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

void kvp_values_note_request(struct kvp_pager *pager, const struct kvp_key *key, enum kvp_hint hint)
{
	uint64_t hash = kvp_key_hash(key);
	struct kvp_stamp stamp;

	kvp_learner_request(pager->cache->learner, &hash, 1, hint, &stamp);
	kvp_cache_touch(pager, key, stamp);
}

static void prefetch_value(const struct kvp_value *value)
{
	__builtin_prefetch(value->record.slab);
	__builtin_prefetch(value->entry.rank.link.next, 1);
	__builtin_prefetch(value->entry.rank.link.prev, 1);
	if (!kvp_value_is_short(value->len_bytes))
		__builtin_prefetch(value->extents.next);
}

void kvp_values_prefetch(struct kvp_pager *pager, const struct kvp_key *keys, uint32_t nr_keys)
{
	const struct kvp_index *index = &pager->cache->index;

	for (uint32_t i = 0; i < nr_keys; i++) {
		kvp_index_prefetch_bucket(index, &keys[i]);
		kvp_learner_prefetch(pager->cache->learner, kvp_key_hash(&keys[i]));
	}
	for (uint32_t i = 0; i < nr_keys; i++)
		kvp_index_prefetch_node(index, &keys[i]);
	for (uint32_t i = 0; i < nr_keys; i++) {
		struct kvp_index_node *node = kvp_index_find(index, &keys[i]);

		if (node)
			prefetch_value(container_of(node, struct kvp_value, entry.node));
	}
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

	if (from->entry.is_spared) {
		take_place(&from->entry.rank.link, &to->entry.rank.link);
	} else {
		kvp_ranking_remove(cache->ranking, &from->entry.rank);
		kvp_ranking_add(cache->ranking, &to->entry.rank);
	}
	kvp_index_remove(&cache->index, &from->entry.node);
	kvp_index_add(&cache->index, &to->entry.node);
	take_place(&from->entry.link, &to->entry.link);
	if (!kvp_value_is_short(from->len_bytes))
		take_place(&from->extents, &to->extents);
}
