/* simulate.c - run a trace through the index, the learner and a ranking. */
#include "tools/replay/simulate.h"

#include <errno.h>
#include <stdlib.h>

#include "base/random.h"
#include "blockstore/index.h"
#include "blockstore/reuse/ranking.h"

struct block {
	struct kvp_index_node node;
	struct kvp_rank rank;
};

struct cache {
	uint64_t capacity_blocks;
	struct kvp_index index;
	struct kvp_learner *learner;
	struct kvp_ranking *ranking;
	struct block *blocks; /* [nr_distinct], cached or not */
	uint64_t *hashes; /* [max_request_blocks], as are the stamps */
	struct kvp_stamp *stamps;
	struct kvp_replay_counts counts;
};

static struct kvp_key key_of(uint32_t id)
{
	uint64_t hash = kvp_mix64(id + UINT64_C(1));
	struct kvp_key key = { 0 };

	memcpy(key.bytes, &hash, sizeof(hash));
	return key;
}

static int cache_init(struct cache *cache, const struct kvp_trace *trace,
		      enum kvp_replacement replacement)
{
	uint64_t max_entries =
		kvp_min(cache->capacity_blocks, trace->nr_distinct) + trace->max_request_blocks;
	int err;

	cache->blocks = calloc(trace->nr_distinct + UINT64_C(1), sizeof(*cache->blocks));
	cache->hashes = calloc(trace->max_request_blocks + UINT64_C(1), sizeof(*cache->hashes));
	cache->stamps = calloc(trace->max_request_blocks + UINT64_C(1), sizeof(*cache->stamps));
	if (!cache->blocks || !cache->hashes || !cache->stamps)
		return kvp_fail(-ENOMEM, "no memory to replay %u blocks", trace->nr_distinct);
	for (uint32_t id = 0; id < trace->nr_distinct; id++)
		cache->blocks[id].node.key = key_of(id);
	err = kvp_index_resize(&cache->index, kvp_index_ideal_buckets(&cache->index, max_entries));
	if (!err)
		err = kvp_learner_create(replacement, &cache->learner);
	if (!err)
		err = kvp_ranking_create(kvp_learner_forecast(cache->learner), &cache->ranking);
	return err;
}

static void evict_down_to(struct cache *cache, uint64_t nr_blocks)
{
	while (cache->index.nr_entries > nr_blocks) {
		struct kvp_rank *victim = kvp_ranking_victim(cache->ranking);

		kvp_ranking_remove(cache->ranking, victim);
		kvp_index_remove(&cache->index, &container_of(victim, struct block, rank)->node);
		cache->counts.evictions++;
	}
}

static void cache_destroy(struct cache *cache)
{
	evict_down_to(cache, 0);
	(void)kvp_index_resize(&cache->index, 0);
	kvp_ranking_destroy(cache->ranking);
	kvp_learner_destroy(cache->learner);
	free(cache->stamps);
	free(cache->hashes);
	free(cache->blocks);
}

/* The learner gets the size that the pager would give it when memory is not short. */
static int fit_learner(struct cache *cache)
{
	uint64_t len_bytes =
		kvp_learner_ideal_bytes(cache->learner, cache->index.nr_entries, UINT64_MAX);

	if (len_bytes == kvp_learner_bytes(cache->learner))
		return 0;
	return kvp_learner_resize(cache->learner, len_bytes);
}

static void serve(struct cache *cache, const uint32_t *ids, uint32_t nr_blocks)
{
	bool hitting = true;

	for (uint32_t i = 0; i < nr_blocks; i++)
		cache->hashes[i] = kvp_key_hash(&cache->blocks[ids[i]].node.key);
	kvp_learner_request(cache->learner, cache->hashes, nr_blocks, KVP_HINT_NONE, cache->stamps);
	for (uint32_t i = 0; i < nr_blocks; i++) {
		struct block *block = &cache->blocks[ids[i]];

		if (kvp_index_find(&cache->index, &block->node.key)) {
			cache->counts.hit_blocks += hitting;
			kvp_ranking_remove(cache->ranking, &block->rank);
		} else {
			hitting = false;
			kvp_index_add(&cache->index, &block->node);
		}
		block->rank.stamp = cache->stamps[i];
		kvp_ranking_add(cache->ranking, &block->rank);
	}
	evict_down_to(cache, cache->capacity_blocks);
	cache->counts.requests++;
	cache->counts.blocks += nr_blocks;
}

int kvp_replay_trace(const struct kvp_trace *trace, uint64_t capacity_blocks,
		     enum kvp_replacement replacement, struct kvp_replay_counts *out)
{
	struct cache cache = { .capacity_blocks = capacity_blocks };
	int err = cache_init(&cache, trace, replacement);

	for (uint64_t i = 0; !err && i < trace->nr_requests; i++) {
		const struct kvp_trace_request *request = &trace->requests[i];

		err = fit_learner(&cache);
		serve(&cache, kvp_trace_blocks(trace, request), request->nr_blocks);
	}
	if (!err) {
		*out = cache.counts;
		out->learner_bytes = kvp_learner_bytes(cache.learner);
	}
	cache_destroy(&cache);
	return err;
}
