/*
 * share.h - the cache's share of the budget.
 *
 * A prefix block's pages are committed like any others. All else that the cache has
 * is in pager->cache_bytes, which is RAM's alone, even beside a device. While there
 * are idle entries, all committed pages fit in memory, so none goes to swap for them.
 */
#ifndef KVP_PAGER_CACHE_SHARE_H
#define KVP_PAGER_CACHE_SHARE_H

#include "pager/budget.h"

/* Charges what the cache needs to work, for which pages may have to move. May sleep. */
int kvp_cache_charge(struct kvp_pager *pager, uint64_t len_bytes);

/* The same for growth that can be put off, and is while values in use hold the memory. */
int kvp_cache_charge_growth(struct kvp_pager *pager, uint64_t len_bytes);

/* Charges memory that is free or that idle entries give up, or else -ENOMEM. May sleep. */
int kvp_cache_charge_spare(struct kvp_pager *pager, uint64_t len_bytes);

/* Whether that would succeed without evicting. */
bool kvp_cache_has_spare(const struct kvp_pager *pager, uint64_t len_bytes);
void kvp_cache_uncharge(struct kvp_pager *pager, uint64_t len_bytes);

/*
 * Sizes the index, the learner and the store's memory for what they hold and for the
 * budget. Call it now and then while adding blocks: it is cheap. May sleep.
 */
void kvp_cache_maintain(struct kvp_pager *pager);

/* For long loops: lets other threads have the lock, and maintains the cache. May sleep. */
void kvp_cache_pause(struct kvp_pager *pager);

/* Gives up the history, and spare buckets. Never sleeps. Returns whether that freed anything. */
bool kvp_cache_shed(struct kvp_pager *pager);

/* The rest are for the pager, which may have no cache. */

/* Evicts until @demand fits in memory, or nothing is idle. */
void kvp_cache_make_way(struct kvp_pager *pager, const struct kvp_demand *demand);
/* The same, but it sleeps while values in use hold the memory. */
void kvp_cache_await_way(struct kvp_pager *pager, const struct kvp_demand *demand);

/*
 * Before a refusal. Evicts or, given @waiting_since_ns, sleeps for a write or sheds. That is 0
 * at first, and kept between the calls for one demand. Returns whether it did anything.
 */
bool kvp_cache_give_way(struct kvp_pager *pager, uint64_t *waiting_since_ns);

/* Frees frames of idle blocks, or sends them to the host tier. Returns how many bytes. */
uint64_t kvp_cache_reclaim(struct kvp_pager *pager, uint64_t target_bytes);

/* What the top tier's capacity would gain, or its committed pages lose, without the cache. */
uint64_t kvp_cache_yield_bytes(const struct kvp_pager *pager);
bool kvp_cache_has_idle(const struct kvp_pager *pager);

/* The most that the cache could give up. */
struct kvp_cache_minimum {
	uint64_t own_bytes; /* pager->cache_bytes would be no lower */
	uint64_t page_yield_bytes; /* committed pages that would go */
	bool has_carriers; /* whose metadata would go too */
};

struct kvp_cache_minimum kvp_cache_minimum(const struct kvp_pager *pager);

/* Shrinks what cannot be evicted to suit a RAM budget that is about to be set. May sleep. */
void kvp_cache_fit(struct kvp_pager *pager, uint64_t ram_bytes);

#endif
