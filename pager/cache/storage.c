/* storage.c - open, size, flush and close the pager's store. */
#include "pager/cache/storage.h"

#include "pager/cache/backing.h"
#include "pager/cache/share.h"
#include "pager/cache/writer.h"
#include "pager/values/values.h"

#define DEFAULT_MAX_BYTES (64 * GIB)

/* For its index and buffers. A byte of index finds many on disk, but sequences come first. */
static uint64_t memory_limit(const struct kvp_pager *pager, uint64_t ram_bytes)
{
	return kvp_max(ram_bytes / (kvp_list_empty(&pager->models) ? 2 : 4),
		       KVP_STORE_MIN_MEMORY_BYTES);
}

static void log_message(void *pager, const char *message)
{
	kvp_pager_log(pager, KVP_LOG_WARNING, "%s", message);
}

static void await_change(struct kvp_pager *pager)
{
	while (pager->cache->store_changing)
		kvp_pager_sleep(pager);
}

struct kvp_store *kvp_storage_get(struct kvp_pager *pager)
{
	await_change(pager);
	pager->cache->nr_store_users += pager->cache->store != NULL;
	return pager->cache->store;
}

/* Swap never shrinks, so the store gets no more than swap has left of the disk size. */
static int plan_size(const struct kvp_pager *pager, struct kvp_store_config *config)
{
	const struct kvp_cache_config *wanted = &pager->cache_config;
	uint64_t left_bytes = kvp_excess(wanted->disk_limit_bytes, kvp_swap_file_bytes(pager));

	config->default_bytes =
		kvp_min(kvp_min(wanted->disk_limit_bytes / 2, DEFAULT_MAX_BYTES), left_bytes);
	config->default_bytes = kvp_max(config->default_bytes, KVP_STORE_MIN_BYTES);
	config->size_bytes = wanted->store_bytes;
	if (!wanted->has_disk_size)
		return 0;
	config->size_bytes = kvp_min(config->size_bytes, left_bytes);
	if (config->size_bytes < KVP_STORE_MIN_BYTES)
		return kvp_fail(
			-ENOSPC,
			"the store needs %s, but has %s of a disk size of %s, of which swap "
			"has taken %s",
			kvp_size_format(KVP_STORE_MIN_BYTES).text,
			kvp_size_format(config->size_bytes).text,
			kvp_size_format(wanted->disk_limit_bytes).text,
			kvp_size_format(kvp_swap_file_bytes(pager)).text);
	return 0;
}

static void limit_swap(struct kvp_pager *pager, uint64_t store_bytes)
{
	pager->swap->limit_bytes =
		kvp_max(kvp_excess(pager->cache_config.disk_limit_bytes, store_bytes),
			kvp_swap_file_bytes(pager));
}

/* As much as it might need to index what it finds. Little of that is touched, so it is no peak. */
static int reserve_memory(struct kvp_pager *pager)
{
	struct kvp_demand demand = { .cache_bytes =
					     memory_limit(pager, kvp_budget_ram_bytes(pager)) };
	int err;

	while ((err = kvp_budget_admit(pager, &demand))) {
		/* Batches hold memory for a moment, and what the store evicts is gone for good. */
		if (kvp_values_await(pager, true))
			continue;
		if (demand.cache_bytes == KVP_STORE_MIN_MEMORY_BYTES)
			break;
		demand.cache_bytes = kvp_max(demand.cache_bytes / 2, KVP_STORE_MIN_MEMORY_BYTES);
	}
	if (!err)
		pager->cache_bytes += pager->cache->store_memory_bytes = demand.cache_bytes;
	return err;
}

static void release_memory(struct kvp_pager *pager, uint64_t kept_bytes)
{
	kvp_cache_uncharge(pager, pager->cache->store_memory_bytes - kept_bytes);
	pager->cache->store_memory_bytes = kept_bytes;
}

static void shrink_memory(struct kvp_pager *pager, struct kvp_store *store, uint64_t len_bytes)
{
	pthread_mutex_unlock(&pager->lock);
	kvp_store_limit_memory(store, len_bytes);
	pthread_mutex_lock(&pager->lock);
	release_memory(pager, len_bytes);
}

static int open_store(struct kvp_pager *pager)
{
	struct kvp_cache *cache = pager->cache;
	struct kvp_store_config config = {
		.dir = pager->cache_config.dir,
		.memory_bytes = cache->store_memory_bytes,
		.deadline_ns = pager->cache_config.deadline_ns,
		.io = pager->swap->io,
		.forecast = kvp_learner_forecast(cache->learner),
		.log = log_message,
		.log_context = pager,
	};
	struct kvp_store_stats stats;
	struct kvp_store *store;
	int err;

	while (pager->swap_growing)
		kvp_pager_sleep(pager);
	err = plan_size(pager, &config);
	if (err)
		return err;
	limit_swap(pager, pager->cache_config.has_disk_size ? config.size_bytes : 0);
	pthread_mutex_unlock(&pager->lock);
	err = kvp_store_open(&config, &store);
	pthread_mutex_lock(&pager->lock);
	if (err)
		return err;
	kvp_store_stats(store, &stats);
	/* The default disk size comes from the free space, which the file is no part of. */
	if (!pager->cache_config.has_disk_size)
		limit_swap(pager, kvp_min(kvp_excess(stats.size_bytes, stats.file_bytes),
					  pager->cache_config.disk_limit_bytes / 2));
	shrink_memory(pager, store, kvp_min(kvp_store_ideal_memory(store), config.memory_bytes));
	/* What the store has for a key may be older than what memory has, and would outlive it. */
	kvp_cache_clear(pager);
	cache->store = store;
	cache->era++;
	return 0;
}

static struct kvp_namespace *first_debtor(struct kvp_cache *cache)
{
	kvp_list_for_each_item(space, &cache->spaces, struct kvp_namespace, link)
		if (space->owes_tombstone)
			return space;
	return NULL;
}

/* Before anyone else may use the store. A failure hides the blocks all the same. */
static int catch_up(struct kvp_pager *pager)
{
	struct kvp_namespace *space;
	bool any = false;

	while ((space = first_debtor(pager->cache))) {
		(void)kvp_storage_run(pager, KVP_STORE_INVALIDATE, &space->id);
		space->owes_tombstone = false;
		kvp_namespace_put(space);
		any = true;
	}
	return any ? kvp_storage_run(pager, KVP_STORE_FLUSH, NULL) : 0;
}

int kvp_storage_open(struct kvp_pager *pager)
{
	struct kvp_cache *cache = pager->cache;
	uint64_t former_share_bytes;
	int err;

	await_change(pager);
	if (cache->store)
		return 0;
	/* A store that was closed still has its file. */
	former_share_bytes =
		kvp_excess(pager->cache_config.disk_limit_bytes, pager->swap->limit_bytes);
	cache->store_changing = true;
	err = reserve_memory(pager);
	if (!err)
		err = open_store(pager);
	if (err) {
		release_memory(pager, 0);
		limit_swap(pager, former_share_bytes);
	} else {
		err = catch_up(pager);
	}
	cache->store_changing = false;
	return err;
}

int kvp_storage_close(struct kvp_pager *pager)
{
	struct kvp_cache *cache = pager->cache;
	struct kvp_store *store;
	int err;

	await_change(pager);
	store = cache->store;
	if (!store)
		return 0;
	cache->store_changing = true;
	while (cache->nr_store_users)
		kvp_pager_sleep(pager);
	cache->store = NULL;
	pthread_mutex_unlock(&pager->lock);
	err = kvp_store_close(store);
	pthread_mutex_lock(&pager->lock);
	release_memory(pager, 0);
	/* Its next user may replace or invalidate any of it. */
	kvp_cache_clear(pager);
	cache->store_changing = false;
	return err;
}

void kvp_storage_size_memory(struct kvp_pager *pager, uint64_t ram_bytes, bool may_grow)
{
	struct kvp_cache *cache = pager->cache;
	uint64_t len_bytes;

	if (!cache->store)
		return;
	kvp_storage_hold(pager);
	len_bytes = kvp_min(kvp_store_ideal_memory(cache->store), memory_limit(pager, ram_bytes));
	if (len_bytes < cache->store_memory_bytes && !may_grow) {
		shrink_memory(pager, cache->store, len_bytes);
	} else if (len_bytes > cache->store_memory_bytes && may_grow &&
		   !kvp_cache_charge_growth(pager, len_bytes - cache->store_memory_bytes)) {
		cache->store_memory_bytes = len_bytes;
		kvp_store_limit_memory(cache->store, len_bytes);
	}
	kvp_storage_put(pager);
}

struct waited_req {
	struct kvp_store_req req;
	struct kvp_pager *pager;
	struct kvp_first_error failure;
	bool done;
};

static void wake_waiter(struct kvp_store_req *req, int err)
{
	struct waited_req *waited = container_of(req, struct waited_req, req);
	struct kvp_pager *pager = waited->pager;

	kvp_first_error_note(&waited->failure, err);
	pthread_mutex_lock(&pager->lock);
	waited->done = true;
	kvp_pager_leave(pager);
}

int kvp_storage_run(struct kvp_pager *pager, enum kvp_store_op op, const struct kvp_space_id *space)
{
	struct waited_req waited = { .req = { .op = op, .done = wake_waiter }, .pager = pager };

	if (space)
		waited.req.space = *space;
	kvp_store_submit(pager->cache->store, &waited.req);
	while (!waited.done)
		kvp_pager_sleep(pager);
	return kvp_first_error_raise(&waited.failure);
}

int kvp_pager_open_store(struct kvp_pager *pager)
{
	int err = kvp_pager_enter(pager);

	if (err)
		return err;
	if (pager->client)
		err = kvp_fail(-EINVAL, "the pager's daemon takes the place of a store, and its "
					"disk folder is for swap alone");
	else if (!pager->swap)
		err = kvp_fail(-EINVAL, "the pager was opened without a disk folder");
	else
		err = kvp_cache_start(pager);
	if (!err)
		err = kvp_storage_open(pager);
	kvp_pager_leave(pager);
	return err;
}

int kvp_pager_close_store(struct kvp_pager *pager)
{
	int err = kvp_pager_enter(pager);

	if (err)
		return err;
	if (pager->cache) {
		kvp_values_drain(pager);
		err = kvp_storage_close(pager);
	}
	kvp_pager_leave(pager);
	return err;
}

static int flush(struct kvp_pager *pager)
{
	struct kvp_first_error first = { 0 }, backing = { 0 };

	/* Before the store is held: a batch may be waiting for it to be closed. */
	kvp_values_drain(pager);
	kvp_writer_drain(pager);
	kvp_first_error_note(&backing, pager->cache->backing->flush(pager));
	/* All may have one cause, which is to fail one flush. */
	kvp_first_error_note(&first, kvp_writer_take_failure(pager));
	kvp_first_error_note(&first, kvp_first_error_raise(&backing));
	kvp_first_error_note(&first, kvp_values_take_failure(pager));
	return kvp_first_error_raise(&first);
}

int kvp_pager_flush(struct kvp_pager *pager)
{
	int err = kvp_pager_enter(pager);

	if (err)
		return err;
	if (pager->cache)
		err = flush(pager);
	kvp_pager_leave(pager);
	return err;
}
