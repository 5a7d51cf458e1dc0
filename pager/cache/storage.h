/* storage.h - the pager's hold on its store, which may come and go. */
#ifndef KVP_PAGER_CACHE_STORAGE_H
#define KVP_PAGER_CACHE_STORAGE_H

#include "pager/cache/cache.h"

/* Opens the store, unless it is open. Needs a cache and a disk. May sleep. */
int kvp_storage_open(struct kvp_pager *pager);

/* Waits for its users, and flushes it. May sleep. */
int kvp_storage_close(struct kvp_pager *pager);

/*
 * The store, which stays open until it is put back; NULL if there is none. Sleeps while
 * it is being opened or closed, so a caller must not hold it already.
 */
struct kvp_store *kvp_storage_get(struct kvp_pager *pager);

/* One more hold, for a request that may outlast the caller's own. */
static inline void kvp_storage_hold(struct kvp_pager *pager)
{
	pager->cache->nr_store_users++;
}

/* kvp_pager_leave() then wakes whoever waits to close it. */
static inline void kvp_storage_put(struct kvp_pager *pager)
{
	pager->cache->nr_store_users--;
}

/* Makes a request that has no key, and sleeps until it has ended. The caller holds the store. */
int kvp_storage_run(struct kvp_pager *pager, enum kvp_store_op op,
		    const struct kvp_space_id *space);

/* For upkeep.c: raises the store's memory, or else lowers it, to suit a RAM budget. May sleep. */
void kvp_storage_size_memory(struct kvp_pager *pager, uint64_t ram_bytes, bool may_grow);

#endif
