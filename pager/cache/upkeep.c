/* upkeep.c - size what the cache cannot evict: its indexes, its history and the store's memory. */
#include <sched.h>

#include "pager/cache/share.h"
#include "pager/cache/storage.h"

/* The most of the RAM budget that the learner's history may take. */
#define HISTORY_SHARE 8

/* Only growth may sleep. A smaller copy takes a moment's memory that is not charged. */
static bool reserve(struct kvp_pager *pager, uint64_t old_bytes, uint64_t new_bytes)
{
	if (new_bytes > old_bytes)
		return !kvp_cache_charge_growth(pager, new_bytes);
	pager->cache_bytes += new_bytes;
	return true;
}

static void size_index(struct kvp_pager *pager, struct kvp_index *index, bool may_grow)
{
	uint64_t nr_buckets = kvp_index_ideal_buckets(index, index->nr_entries + 1);
	uint64_t old_bytes = kvp_index_bytes(index->nr_buckets);
	uint64_t new_bytes = kvp_index_bytes(nr_buckets);

	if (new_bytes != old_bytes && (may_grow || new_bytes < old_bytes) &&
	    reserve(pager, old_bytes, new_bytes))
		kvp_cache_uncharge(pager,
				   kvp_index_resize(index, nr_buckets) ? new_bytes : old_bytes);
}

static void size_history(struct kvp_pager *pager, uint64_t limit_bytes, bool may_grow)
{
	struct kvp_cache *cache = pager->cache;
	uint64_t old_bytes = kvp_learner_bytes(cache->learner), new_bytes;
	struct kvp_store_stats stored = { 0 };

	if (cache->store)
		kvp_store_stats(cache->store, &stored);
	new_bytes = kvp_learner_ideal_bytes(
		cache->learner, kvp_max(cache->index.nr_entries, stored.nr_values), limit_bytes);
	if (new_bytes == old_bytes || (new_bytes > old_bytes && !may_grow) ||
	    !reserve(pager, old_bytes, new_bytes))
		return;
	(void)kvp_learner_resize(cache->learner, new_bytes);
	kvp_cache_uncharge(pager, old_bytes + new_bytes - kvp_learner_bytes(cache->learner));
}

/* A failure leaves a part as large as it was, which only makes it slower or more forgetful. */
static void size_all(struct kvp_pager *pager, uint64_t ram_bytes, bool may_grow)
{
	struct kvp_cache *cache = pager->cache;

	cache->resizing = true;
	size_index(pager, &cache->index, may_grow);
	size_index(pager, &cache->namespaces, may_grow);
	size_history(pager, ram_bytes / HISTORY_SHARE, may_grow);
	if (ram_bytes)
		kvp_storage_size_memory(pager, ram_bytes, may_grow);
	cache->resizing = false;
}

void kvp_cache_maintain(struct kvp_pager *pager)
{
	if (!pager->cache->resizing)
		size_all(pager, kvp_budget_ram_bytes(pager), true);
}

void kvp_cache_pause(struct kvp_pager *pager)
{
	kvp_pager_leave(pager);
	sched_yield();
	pthread_mutex_lock(&pager->lock);
	kvp_cache_maintain(pager);
}

void kvp_cache_fit(struct kvp_pager *pager, uint64_t ram_bytes)
{
	if (!pager->cache)
		return;
	while (pager->cache->resizing)
		kvp_pager_sleep(pager);
	size_all(pager, ram_bytes, false);
}

bool kvp_cache_shed(struct kvp_pager *pager)
{
	uint64_t former_bytes = pager->cache_bytes;

	if (!pager->cache->resizing)
		size_all(pager, 0, false);
	return pager->cache_bytes < former_bytes;
}
