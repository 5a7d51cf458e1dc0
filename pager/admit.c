/* admit.c - let demands in only where B1 to B4 of budget.h go on holding. */
#include "pager/budget.h"
#include "pager/cache/share.h"
#include "pager/dma.h"
#include "pager/host_tier.h"
#include "pager/ram.h"
#include "pager/room.h"
#include "pager/swap_space.h"

static int exhausted(const struct kvp_pager *pager, const char *purpose, uint64_t short_bytes,
		     const char *remedy)
{
	return kvp_fail(-ENOMEM, "the %s budget of %s is %s short of holding %s; %s",
			kvp_budget_name(pager), kvp_size_format(pager->budget_bytes).text,
			kvp_size_format(short_bytes).text, purpose, remedy);
}

static int check_lower_tiers(struct kvp_pager *pager, uint64_t stored, uint64_t capacity,
			     const struct kvp_demand *demand, bool may_grow)
{
	uint64_t host_bytes = kvp_host_capacity(pager, kvp_demand_ram_bytes(demand));
	uint64_t spare_bytes = kvp_spare_slot_bytes(pager);
	uint64_t homeless_bytes =
		kvp_excess(stored, capacity + kvp_excess(host_bytes, spare_bytes));

	if (!pager->swap && homeless_bytes)
		return kvp_fail(-ENOMEM,
				"the device budget of %s and the RAM budget of %s are %s short of "
				"holding the sequences; raise either budget, add a disk tier or "
				"free a sequence",
				kvp_size_format(pager->budget_bytes).text,
				kvp_size_format(pager->host->budget_bytes).text,
				kvp_size_format(homeless_bytes).text);
	if (pager->swap && !may_grow)
		return kvp_swap_space_check(pager, homeless_bytes);
	/* The file costs nothing until the tiers above it are about to fill. */
	if (!pager->swap || (!homeless_bytes && kvp_cache_has_idle(pager)) ||
	    stored + kvp_demand_top_bytes(pager, demand) <=
		    kvp_max(kvp_watermark_start(pager), host_bytes / 2))
		return 0;
	/* With a slot for every page, clean pages can keep theirs and are written only once. */
	return kvp_swap_space_grow(pager, homeless_bytes, stored);
}

/* Returns 1 if it slept to grow the swap file, so that the caller must look again. */
static int check_capacity(struct kvp_pager *pager, const struct kvp_demand *demand, bool may_grow)
{
	int64_t capacity = kvp_budget_capacity(pager, kvp_demand_top_bytes(pager, demand)) +
			   (int64_t)(demand->from_reserve ? pager->plan.reserve_bytes : 0);
	uint64_t pinned = pager->pinned_bytes + demand->pinned_bytes;
	uint64_t stored = pager->committed_bytes + demand->page_bytes;

	if (capacity >= 0 && pinned > (uint64_t)capacity)
		return exhausted(pager, "the pinned pages", pinned - capacity,
				 "raise it or unpin a sequence");
	if (!pager->spills && (int64_t)stored > capacity)
		return exhausted(
			pager, "the sequences", stored - capacity,
			pager->nr_lossy ?
				"raise it, add a disk tier, free a sequence or take shorter steps" :
				"raise it, add a disk tier or free a sequence");
	/* Appending needs room for one dirty page. */
	if (pager->spills && capacity - (int64_t)pinned < pager->plan.largest_frame_bytes)
		return exhausted(pager,
				 pager->swap ? "what cannot go to disk (tables, buffers and pins)" :
					       "what cannot go to RAM (tables, buffers and pins)",
				 pinned + pager->plan.largest_frame_bytes - capacity,
				 "raise it or free a sequence");
	return pager->spills ? check_lower_tiers(pager, stored, capacity, demand, may_grow) : 0;
}

int kvp_budget_check_limits(struct kvp_pager *pager)
{
	return check_capacity(pager, &(struct kvp_demand){ 0 }, false);
}

int kvp_budget_check_stored(struct kvp_pager *pager)
{
	int err;

	while ((err = check_capacity(pager, &(struct kvp_demand){ 0 }, true)) > 0)
		;
	return err;
}

int kvp_budget_admit(struct kvp_pager *pager, const struct kvp_demand *demand)
{
	const struct kvp_need need = { .metadata_bytes = kvp_demand_top_bytes(pager, demand),
				       .may_borrow = demand->holds_scratch };
	uint64_t since_ns = 0, *wait = kvp_demand_may_wait(demand) ? &since_ns : NULL;

	for (;;) {
		int err;

		kvp_cache_await_way(pager, demand);
		err = check_capacity(pager, demand, true);
		if (!err && pager->host)
			err = kvp_ram_admit(pager, kvp_demand_ram_bytes(demand));
		/* The heap outlasts its last user, since it is slow to get again. */
		if (err < 0 && (kvp_dma_trim(pager) || kvp_cache_give_way(pager, wait)))
			continue;
		if (!err && kvp_room_ready(pager, &need))
			return 0;
		if (!err)
			err = kvp_room_wait(pager, &need);
		if (err < 0)
			return err;
	}
}
