/* backing_daemon.c - a kvpagerd behind the pager's prefix blocks. */
#include <stdlib.h>

#include "pager/cache/convoy.h"
#include "pager/cache/lineage.h"
#include "pager/cache/share.h"
#include "pager/cache/storage.h"
#include "pager/cache/writer.h"
#include "pager/client/client.h"

#define PROBE_BLOCK_BYTES (sizeof(struct kvp_block_item) + sizeof(struct kvp_block_name))

static int open_nothing(struct kvp_pager *pager)
{
	(void)pager;
	return 0;
}

static bool get(struct kvp_pager *pager)
{
	kvp_storage_hold(pager);
	return true;
}

/* An era begins only when the daemon answers again: until then, nothing could be sent. */
static void refresh(struct kvp_namespace *space)
{
	struct kvp_pager *pager = space->pager;
	uint64_t nr_foreign = kvp_client_evident_invalidations(space);
	struct kvp_stats stats = { 0 };

	if (space->nr_foreign != nr_foreign)
		kvp_namespace_expire(space);
	space->nr_foreign = nr_foreign;
	kvp_client_add_stats(pager->client, &stats);
	pager->cache->is_cut_off = !stats.daemon_connected;
	if (stats.daemon_connected)
		pager->cache->era = stats.daemon_failures;
}

static uint64_t patience_ns(const struct kvp_pager *pager)
{
	return pager->cache_config.deadline_ns;
}

static int flush(struct kvp_pager *pager)
{
	int err;

	kvp_pager_leave(pager);
	err = kvp_client_flush(pager->client);
	pthread_mutex_lock(&pager->lock);
	return err;
}

/* One that was never there has lost nothing, and its absence has been logged. */
static int close_quietly(struct kvp_pager *pager)
{
	struct kvp_stats stats = { 0 };

	kvp_client_add_stats(pager->client, &stats);
	return stats.daemon_connects ? flush(pager) : 0;
}

static int invalidate(struct kvp_namespace *space)
{
	struct kvp_pager *pager = space->pager;
	int err;

	space->nr_invalidating++;
	kvp_namespace_expire(space);
	/* A put that is on its way must not arrive afterwards. */
	kvp_writer_drain(pager);
	kvp_pager_leave(pager);
	err = kvp_client_invalidate(pager->client, space);
	pthread_mutex_lock(&pager->lock);
	space->nr_invalidating--;
	return err;
}

/* Needs no lock. */
static int run_probe(struct kvp_block_batch *batch, const struct kvp_key *keys, bool *has)
{
	struct kvp_block_item *items = calloc(kvp_max(batch->nr_items, 1), PROBE_BLOCK_BYTES);
	struct kvp_block_name *names;
	int err;

	if (!items)
		return kvp_system_refused(batch->nr_items * PROBE_BLOCK_BYTES);
	names = (void *)(items + batch->nr_items);
	for (uint32_t i = 0; i < batch->nr_items; i++)
		items[i] = (struct kvp_block_item)KVP_INIT(
			kvp_block_item, .key = kvp_block_name(&names[i], &keys[i]));
	batch->items = items;
	err = kvp_blocks_run(batch);
	for (uint32_t i = 0; !err && i < batch->nr_items; i++)
		has[i] = !items[i].status;
	free(items);
	return err;
}

static int probe(const struct kvp_chain *chain, const struct kvp_key *parent, uint32_t flags,
		 bool *has)
{
	struct kvp_pager *pager = chain->space->pager;
	struct kvp_block_batch batch =
		KVP_INIT(kvp_block_batch, .op = KVP_BLOCK_PROBE, .flags = KVP_BLOCKS_CHAIN | flags,
			 .hint = chain->hint, .space = chain->space,
			 .nr_items = kvp_min(chain->nr_blocks, KVP_MAX_BATCH_BLOCKS));
	uint64_t cost = kvp_metadata_cost(batch.nr_items * PROBE_BLOCK_BYTES);
	struct kvp_block_name parent_name;
	int err = kvp_cache_charge(pager, cost);

	memset(has, 0, chain->nr_blocks * sizeof(*has));
	if (err)
		return err;
	if (parent)
		batch.parent = kvp_block_name(&parent_name, parent);
	kvp_pager_leave(pager);
	err = run_probe(&batch, chain->keys, has);
	pthread_mutex_lock(&pager->lock);
	kvp_cache_uncharge(pager, cost);
	refresh(chain->space);
	return !err && pager->cache->is_cut_off ? kvp_fail(-ENOTCONN, "it does not answer") : err;
}

/* The daemon stamps for itself. */
static void announce(const struct kvp_chain *prompt, const struct kvp_stamp *stamps, bool *has)
{
	(void)stamps;
	if (prompt->space->nr_invalidating)
		memset(has, 0, prompt->nr_blocks * sizeof(*has));
	else
		(void)probe(prompt, NULL, 0, has);
}

/* A probe that has a parent is no request of its own, but its hint counts. */
static int survey(const struct kvp_chain *chain, bool *has)
{
	static const struct kvp_key before_first;

	if (chain->hint == KVP_HINT_NONE)
		return probe(chain, chain->parent, KVP_BLOCKS_PEEK, has);
	return probe(chain, chain->parent ? chain->parent : &before_first, 0, has);
}

static bool confirm(const struct kvp_lineage *lineage, uint32_t index, struct kvp_stamp stamp)
{
	(void)stamp;
	return index < lineage->nr_backed;
}

const struct kvp_backing kvp_daemon_backing = {
	.name = "daemon",
	.is_hinted_behind = true,
	.open = open_nothing,
	.close = close_quietly,
	.get = get,
	.refresh = refresh,
	.patience_ns = patience_ns,
	.flush = flush,
	.invalidate = invalidate,
	.announce = announce,
	.survey = survey,
	.confirm = confirm,
	.submit = kvp_convoy_submit,
	.await = kvp_convoy_await,
	.abandon = kvp_convoy_abandon,
};
