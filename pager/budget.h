/*
 * budget.h - account for memory, and decide what may be stored.
 *
 * The budget is that of the top tier: RAM, or a device, when ram.h has RAM's.
 * The capacity is what the budget leaves for pages at rest, after metadata and
 * the plan's allowances. Compression may overdraw it by the reserve. Invariants:
 *
 *  B1. Arenas, metadata and the allowances fit the budget, except while it is
 *      being lowered.
 *  B2. Committed pages fit the capacity plus the lower tiers, so every step that
 *      has begun can be completed, unless pages of different sizes have
 *      fragmented a file that cannot grow.
 *  B3. Pinned pages fit the capacity.
 *  B4. Dirty pages fit the capacity and reserve, give or take one for each
 *      appending thread. The window can thus be had without a write, and sequences can
 *      still be read when the disk is full or failing.
 */
#ifndef KVP_PAGER_BUDGET_H
#define KVP_PAGER_BUDGET_H

#include "pager/pager.h"

struct kvp_demand {
	uint64_t page_bytes;
	uint64_t archived_bytes; /* the part of those that is for an archive */
	uint64_t metadata_bytes;
	uint64_t pinned_bytes;
	uint64_t cache_bytes; /* of RAM alone; implies the next */
	bool for_cache; /* so it must not wait for the cache's writes, which may need it */
	bool from_reserve; /* it is brief, or frees more than it takes */
	bool holds_scratch; /* so it must not wait for scratch to be given back */
};

/* These need no lock. @name is what messages call a budget. */
static inline const char *kvp_budget_name(const struct kvp_pager *pager)
{
	return pager->backend->host_memory ? "RAM" : "device";
}

/* Whether it may sleep until the cache lets go of memory. */
static inline bool kvp_demand_may_wait(const struct kvp_demand *demand)
{
	return !demand->for_cache && !demand->cache_bytes && !demand->holds_scratch;
}

/* What @demand takes beside pages: of RAM, and of the top tier. */
static inline uint64_t kvp_demand_ram_bytes(const struct kvp_demand *demand)
{
	return demand->metadata_bytes + demand->cache_bytes;
}

static inline uint64_t kvp_demand_top_bytes(const struct kvp_pager *pager,
					    const struct kvp_demand *demand)
{
	return demand->metadata_bytes + (pager->host ? 0 : demand->cache_bytes);
}

int kvp_budget_check(const char *name, uint64_t budget_bytes);
uint64_t kvp_budget_arena_bytes(uint64_t budget_bytes);
uint64_t kvp_budget_fine_arena_bytes(uint64_t budget_bytes);

uint64_t kvp_budget_ram_bytes(const struct kvp_pager *pager);

/* Redoes the plan, after the budget, the arena size or the models changed. */
void kvp_budget_plan(struct kvp_pager *pager);

/* The frames that arenas of @len_bytes have for certain. What is negative stays so. */
int64_t kvp_budget_in_frames(const struct kvp_pager *pager, int64_t len_bytes);

/* The capacity once @metadata_bytes more are in use. Negative if they do not fit. */
int64_t kvp_budget_capacity(const struct kvp_pager *pager, uint64_t metadata_bytes);

/* What B1 counts, and what is really in use. */
uint64_t kvp_budget_spoken_for(const struct kvp_pager *pager);
uint64_t kvp_budget_resident(const struct kvp_pager *pager);
void kvp_budget_note_peak(struct kvp_pager *pager);

/* Background reclaim starts when more than the first is kept, and stops at the second. */
uint64_t kvp_watermark_start(const struct kvp_pager *pager);
uint64_t kvp_watermark_stop(const struct kvp_pager *pager);
/* From the capacity to the first, and from there to the second. */
uint64_t kvp_watermark_gap(const struct kvp_pager *pager);

/*
 * Makes room for @demand, or says why there is none. May sleep. The room is
 * the caller's only until it next drops the lock.
 */
int kvp_budget_admit(struct kvp_pager *pager, const struct kvp_demand *demand);

/* Whether B2 and B3 can hold as the budgets are now. Sleeps only to grow the swap file. */
int kvp_budget_check_stored(struct kvp_pager *pager);
/* The same, taking the file to be as large as it may get. Never sleeps. */
int kvp_budget_check_limits(struct kvp_pager *pager);

/* What a block of metadata costs, with the allocator's overhead. Needs no lock. */
static inline uint64_t kvp_metadata_cost(uint64_t len_bytes)
{
	return len_bytes ? kvp_round_up(len_bytes + 8, 16) : 0;
}

/* Admitted metadata, zeroed. NULL, with the error set, if the system refuses. */
void *kvp_metadata_alloc(struct kvp_pager *pager, uint64_t len_bytes);
void kvp_metadata_free(struct kvp_pager *pager, void *block, uint64_t len_bytes);

/* @block points to the pointer. What is added is not zeroed. Shrinking never fails. */
int kvp_metadata_resize(struct kvp_pager *pager, void *block, uint64_t old_bytes,
			uint64_t new_bytes);

/* The capacity for an array that must hold @needed: it grows early and shrinks late. */
static inline uint32_t kvp_array_capacity(uint32_t capacity, uint32_t needed)
{
	if (needed <= capacity && needed >= capacity / 4)
		return capacity;
	return needed ? needed + needed / 8 + 1 : 0;
}

/* Reports that the system has no @len_bytes to give. Needs no lock. */
int kvp_system_refused(uint64_t len_bytes);

#endif
