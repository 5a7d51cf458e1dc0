/* cache.c - the index of blocks in memory, and the life of an entry. */
#include "pager/cache/cache.h"

#include <assert.h>
#include <stdlib.h>

#include "pager/cache/backing.h"
#include "pager/cache/share.h"
#include "pager/cache/writer.h"
#include "pager/values/values.h"

static uint64_t cache_bytes(const struct kvp_cache *cache)
{
	return kvp_metadata_cost(sizeof(*cache)) + kvp_learner_bytes(cache->learner) +
	       kvp_ranking_bytes(cache->ranking) + kvp_index_bytes(cache->index.nr_buckets) +
	       kvp_index_bytes(cache->namespaces.nr_buckets);
}

static void cache_free(struct kvp_cache *cache)
{
	kvp_index_resize(&cache->index, 0);
	kvp_index_resize(&cache->namespaces, 0);
	if (cache->ranking)
		kvp_ranking_destroy(cache->ranking);
	if (cache->learner)
		kvp_learner_destroy(cache->learner);
	free(cache);
}

static int cache_init(struct kvp_cache *cache, enum kvp_replacement replacement)
{
	uint64_t nr_buckets = kvp_index_ideal_buckets(&cache->index, 1);
	int err = kvp_learner_create(replacement, &cache->learner);

	kvp_list_init(&cache->spaces);
	kvp_list_init(&cache->stale);
	kvp_list_init(&cache->spared);
	kvp_list_init(&cache->resident);
	if (!err)
		err = kvp_ranking_create(kvp_learner_forecast(cache->learner), &cache->ranking);
	if (!err)
		err = kvp_index_resize(&cache->index, nr_buckets);
	return err ? err : kvp_index_resize(&cache->namespaces, nr_buckets);
}

int kvp_cache_start(struct kvp_pager *pager)
{
	struct kvp_cache *cache;
	int err;

	if (pager->cache)
		return 0;
	cache = calloc(1, sizeof(*cache));
	if (!cache)
		return kvp_system_refused(sizeof(*cache));
	cache->backing = pager->client ? &kvp_daemon_backing : &kvp_store_backing;
	err = cache_init(cache, pager->cache_config.replacement);
	if (!err)
		err = kvp_cache_charge(pager, cache_bytes(cache));
	if (!err && !pager->cache) {
		pager->cache = cache;
		return 0;
	}
	/* Another thread made one while this one slept. */
	if (!err)
		kvp_cache_uncharge(pager, cache_bytes(cache));
	cache_free(cache);
	return err;
}

void kvp_cache_stop(struct kvp_pager *pager)
{
	int err;

	if (!pager->cache)
		return;
	/* The writer may need a queue of the block interface. */
	kvp_writer_drain(pager);
	kvp_values_stop(pager);
	err = pager->cache->backing->close(pager);
	if (err) {
		pthread_mutex_unlock(&pager->lock);
		kvp_pager_log(pager, KVP_LOG_ERROR, "%s", kvp_error_message());
		pthread_mutex_lock(&pager->lock);
	}
	kvp_writer_stop(pager);
}

void kvp_cache_destroy(struct kvp_pager *pager)
{
	struct kvp_cache *cache = pager->cache;

	if (!cache)
		return;
	kvp_cache_clear(pager);
	kvp_values_destroy(pager);
	kvp_list_for_each_safe(at, &cache->spaces)
		kvp_namespace_destroy(container_of(at, struct kvp_namespace, link));
	kvp_cache_uncharge(pager, cache_bytes(cache));
	assert(!pager->cache_bytes && !cache->idle_bytes && !cache->idle_page_bytes &&
	       !cache->carried_bytes && !cache->nr_writing && !cache->nr_store_users);
	pager->cache = NULL;
	cache_free(cache);
}

static struct kvp_entry *lookup(const struct kvp_cache *cache, const struct kvp_key *key)
{
	struct kvp_index_node *node = kvp_index_find(&cache->index, key);

	return node ? container_of(node, struct kvp_entry, node) : NULL;
}

struct kvp_entry *kvp_cache_find(struct kvp_pager *pager, const struct kvp_key *key)
{
	struct kvp_entry *entry = lookup(pager->cache, key);

	return entry && entry->generation == entry->space->generation ? entry : NULL;
}

void kvp_cache_add(struct kvp_namespace *space, struct kvp_entry *entry)
{
	struct kvp_cache *cache = space->pager->cache;
	struct kvp_entry *earlier = lookup(cache, &entry->node.key);

	entry->space = kvp_namespace_get(space);
	entry->generation = space->generation;
	entry->users = 1;
	entry->indexed = true;
	entry->is_spared = false;
	if (earlier)
		kvp_cache_remove(space->pager, earlier);
	kvp_index_add(&cache->index, &entry->node);
	kvp_list_add_tail(&space->entries, &entry->link);
}

static void destroy(struct kvp_pager *pager, struct kvp_entry *entry)
{
	struct kvp_namespace *space = entry->space;

	entry->ops->destroy(pager, entry);
	kvp_namespace_put(space);
}

static void rank(struct kvp_cache *cache, struct kvp_entry *entry)
{
	if (entry->is_spared) {
		kvp_list_add_tail(&cache->spared, &entry->rank.link);
		cache->spared_bytes += entry->len_bytes;
	} else {
		kvp_ranking_add(cache->ranking, &entry->rank);
	}
	cache->idle_bytes += entry->len_bytes;
}

static void unrank(struct kvp_cache *cache, struct kvp_entry *entry)
{
	if (entry->is_spared) {
		kvp_list_remove(&entry->rank.link);
		cache->spared_bytes -= entry->len_bytes;
	} else {
		kvp_ranking_remove(cache->ranking, &entry->rank);
	}
	cache->idle_bytes -= entry->len_bytes;
}

void kvp_cache_remove(struct kvp_pager *pager, struct kvp_entry *entry)
{
	if (!entry->indexed)
		return;
	entry->indexed = false;
	kvp_index_remove(&pager->cache->index, &entry->node);
	kvp_list_remove(&entry->link);
	if (entry->users)
		return;
	unrank(pager->cache, entry);
	destroy(pager, entry);
}

void kvp_entry_get(struct kvp_pager *pager, struct kvp_entry *entry)
{
	if (entry->users++)
		return;
	unrank(pager->cache, entry);
	if (entry->ops->wake)
		entry->ops->wake(pager, entry);
}

void kvp_entry_put(struct kvp_pager *pager, struct kvp_entry *entry)
{
	if (entry->users == 1 && entry->indexed && entry->ops->rest &&
	    !entry->ops->rest(pager, entry)) {
		pager->stats.blocks_evicted++;
		kvp_cache_remove(pager, entry);
	}
	if (--entry->users)
		return;
	if (!entry->indexed) {
		destroy(pager, entry);
		return;
	}
	rank(pager->cache, entry);
}

void kvp_entry_stamp(struct kvp_pager *pager, struct kvp_entry *entry, struct kvp_stamp stamp)
{
	if (!entry->users)
		unrank(pager->cache, entry);
	entry->rank.stamp = stamp;
	if (!entry->users)
		rank(pager->cache, entry);
}

static uint16_t now_s(void)
{
	return (uint16_t)(kvp_now_ns() / 1000000000);
}

void kvp_entry_spare(struct kvp_pager *pager, struct kvp_entry *entry, uint16_t seconds)
{
	if (!entry->users)
		unrank(pager->cache, entry);
	entry->is_spared = true;
	entry->spared_until_s = now_s() + seconds;
	if (!entry->users)
		rank(pager->cache, entry);
}

static void end_sparing(struct kvp_cache *cache)
{
	while (!kvp_list_empty(&cache->spared)) {
		struct kvp_entry *oldest =
			kvp_list_first(&cache->spared, struct kvp_entry, rank.link);

		if (cache->spared_bytes <= cache->idle_bytes / 4 * 3 &&
		    (int16_t)(oldest->spared_until_s - now_s()) >= 0)
			return;
		unrank(cache, oldest);
		oldest->is_spared = false;
		rank(cache, oldest);
	}
}

bool kvp_cache_touch(struct kvp_pager *pager, const struct kvp_key *key, struct kvp_stamp stamp)
{
	struct kvp_entry *entry = kvp_cache_find(pager, key);
	struct kvp_store *store = pager->cache->store;

	if (entry)
		kvp_entry_stamp(pager, entry, stamp);
	return (store && kvp_store_probe(store, key, &stamp)) || entry;
}

bool kvp_cache_evict(struct kvp_pager *pager)
{
	struct kvp_cache *cache = pager->cache;
	struct kvp_rank *victim;

	if (!kvp_list_empty(&cache->stale)) {
		kvp_cache_remove(pager, kvp_list_first(&cache->stale, struct kvp_entry, link));
		return true;
	}
	end_sparing(cache);
	victim = kvp_ranking_victim(cache->ranking);
	if (!victim)
		return false;
	pager->stats.blocks_evicted++;
	kvp_cache_remove(pager, container_of(victim, struct kvp_entry, rank));
	return true;
}

void kvp_cache_clear(struct kvp_pager *pager)
{
	struct kvp_cache *cache = pager->cache;

	kvp_list_for_each_item(space, &cache->spaces, struct kvp_namespace, link)
		kvp_list_splice(&cache->stale, &space->entries);
	while (!kvp_list_empty(&cache->stale))
		kvp_cache_evict(pager);
}
