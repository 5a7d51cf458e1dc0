/* share.c - the cache's share of the budget. */
#include "pager/cache/share.h"

#include "pager/cache/cache.h"
#include "pager/cache/writer.h"
#include "pager/host_tier.h"
#include "pager/hosting.h"
#include "pager/ram.h"
#include "pager/values/values.h"

/* How much would have to go for @demand to fit with no page in swap, nor on its way there. */
static uint64_t shortfall(const struct kvp_pager *pager, const struct kvp_demand *demand)
{
	uint64_t top_bytes = kvp_demand_top_bytes(pager, demand);
	uint64_t ram_bytes = kvp_demand_ram_bytes(demand);
	int64_t room = kvp_budget_capacity(pager, top_bytes);
	int64_t ram_short_bytes = 0, short_bytes;

	if (pager->spills)
		room -= (int64_t)kvp_watermark_gap(pager);
	if (pager->host) {
		/* A page may be both on the device and in RAM, so the two do not add up. */
		int64_t host_room = (int64_t)kvp_excess(kvp_host_demotion_mark(pager), ram_bytes);

		room = host_room && host_room > room ? host_room : room;
		ram_short_bytes = -kvp_ram_spare(pager, ram_bytes);
	}
	short_bytes = (int64_t)(pager->committed_bytes + demand->page_bytes) - room;
	short_bytes = ram_short_bytes > short_bytes ? ram_short_bytes : short_bytes;
	return short_bytes > 0 ? short_bytes : 0;
}

static bool evict(struct kvp_pager *pager)
{
	return !kvp_values_are_held(pager) && kvp_cache_evict(pager);
}

/* Trimming moves values, so those that have to go anyway go first. */
static bool free_some(struct kvp_pager *pager, uint64_t short_bytes)
{
	return (kvp_values_free_bytes(pager) < short_bytes && evict(pager)) ||
	       kvp_values_trim(pager) || evict(pager);
}

void kvp_cache_make_way(struct kvp_pager *pager, const struct kvp_demand *demand)
{
	uint64_t short_bytes;

	while (pager->cache && (short_bytes = shortfall(pager, demand)) &&
	       free_some(pager, short_bytes))
		;
}

void kvp_cache_await_way(struct kvp_pager *pager, const struct kvp_demand *demand)
{
	do
		kvp_cache_make_way(pager, demand);
	while (pager->cache && shortfall(pager, demand) &&
	       kvp_values_await(pager, kvp_demand_may_wait(demand)));
}

int kvp_cache_charge(struct kvp_pager *pager, uint64_t len_bytes)
{
	int err = kvp_budget_admit(pager, &(struct kvp_demand){ .cache_bytes = len_bytes });

	if (err)
		return err;
	pager->cache_bytes += len_bytes;
	kvp_budget_note_peak(pager);
	return 0;
}

int kvp_cache_charge_growth(struct kvp_pager *pager, uint64_t len_bytes)
{
	const struct kvp_demand demand = { .cache_bytes = len_bytes };

	kvp_cache_await_way(pager, &demand);
	if (shortfall(pager, &demand) && kvp_values_can_yield(pager))
		return kvp_fail(-ENOMEM,
				"values in use hold the RAM that the cache would grow into");
	return kvp_cache_charge(pager, len_bytes);
}

bool kvp_cache_has_spare(const struct kvp_pager *pager, uint64_t len_bytes)
{
	return !shortfall(pager, &(struct kvp_demand){ .cache_bytes = len_bytes });
}

int kvp_cache_charge_spare(struct kvp_pager *pager, uint64_t len_bytes)
{
	const struct kvp_demand demand = { .cache_bytes = len_bytes };

	while (shortfall(pager, &demand)) {
		if (kvp_values_trim(pager))
			continue;
		/* Nothing is evicted for what cannot fit in the end. */
		if (shortfall(pager, &demand) > pager->cache->idle_bytes || !evict(pager))
			return kvp_fail(-ENOMEM, "the RAM budget has no %s to spare for the cache",
					kvp_size_format(len_bytes).text);
	}
	return kvp_cache_charge(pager, len_bytes);
}

void kvp_cache_uncharge(struct kvp_pager *pager, uint64_t len_bytes)
{
	pager->cache_bytes -= len_bytes;
}

int kvp_pager_charge(struct kvp_pager *pager, uint64_t len_bytes)
{
	int err = kvp_pager_enter(pager);

	if (err)
		return err;
	err = kvp_cache_charge(pager, len_bytes);
	kvp_pager_leave(pager);
	return err;
}

void kvp_pager_uncharge(struct kvp_pager *pager, uint64_t len_bytes)
{
	pthread_mutex_lock(&pager->lock);
	kvp_cache_uncharge(pager, len_bytes);
	kvp_pager_leave(pager);
}

bool kvp_cache_give_way(struct kvp_pager *pager, uint64_t *waiting_since_ns)
{
	bool may_wait = waiting_since_ns;

	if (!pager->cache)
		return false;
	if (free_some(pager, 0) || kvp_values_await(pager, may_wait))
		return true;
	if (may_wait && pager->cache->nr_writing) {
		kvp_writer_await_memory(pager, waiting_since_ns);
		return true;
	}
	return may_wait && kvp_cache_shed(pager);
}

uint64_t kvp_cache_yield_bytes(const struct kvp_pager *pager)
{
	const struct kvp_cache *cache = pager->cache;

	if (!cache)
		return 0;
	return (pager->host ? cache->idle_page_bytes : cache->idle_bytes) + cache->carried_bytes;
}

struct kvp_cache_minimum kvp_cache_minimum(const struct kvp_pager *pager)
{
	const struct kvp_cache *cache = pager->cache;

	if (!cache)
		return (struct kvp_cache_minimum){ 0 };
	return (struct kvp_cache_minimum){
		.own_bytes = cache->store ? KVP_STORE_MIN_MEMORY_BYTES : 0,
		.page_yield_bytes = cache->idle_page_bytes + cache->carried_bytes,
		.has_carriers = cache->nr_writing,
	};
}

bool kvp_cache_has_idle(const struct kvp_pager *pager)
{
	return pager->cache && pager->cache->idle_bytes;
}
