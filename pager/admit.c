/* admit.c - let demands and budgets in only where B1 to B4 of budget.h go on holding. */
#include "pager/budget.h"
#include "pager/policy/pressure.h"
#include "pager/room.h"
#include "pager/swap_space.h"

static int ram_exhausted(const struct kvp_pager *pager, const char *purpose, uint64_t short_bytes,
			 const char *remedy)
{
	return kvp_fail(-ENOMEM, "the RAM budget of %s is %s short of holding %s; %s",
			kvp_size_format(pager->budget_bytes).text,
			kvp_size_format(short_bytes).text, purpose, remedy);
}

/* Returns 1 if it slept, so that the caller must look again. */
static int check_capacity(struct kvp_pager *pager, const struct kvp_demand *demand)
{
	int64_t capacity = kvp_budget_capacity(pager, demand->metadata_bytes) +
			   (int64_t)(demand->from_reserve ? pager->plan.reserve_bytes : 0);
	uint64_t pinned = pager->pinned_bytes + demand->pinned_bytes;
	uint64_t stored = pager->committed_bytes + demand->page_bytes;

	if (capacity >= 0 && pinned > (uint64_t)capacity)
		return ram_exhausted(pager, "the pinned pages", pinned - capacity,
				     "raise it or unpin a sequence");
	if (!pager->swap && (int64_t)stored > capacity)
		return ram_exhausted(
			pager, "the sequences", stored - capacity,
			pager->nr_lossy ?
				"raise it, add a disk tier, free a sequence or take shorter steps" :
				"raise it, add a disk tier or free a sequence");
	/* Appending needs room for one dirty page. */
	if (pager->swap && capacity - (int64_t)pinned < pager->plan.largest_frame_bytes)
		return ram_exhausted(pager, "what cannot go to disk (tables, buffers and pins)",
				     pinned + pager->plan.largest_frame_bytes - capacity,
				     "raise it or free a sequence");
	if (!pager->swap || stored + demand->metadata_bytes <= kvp_watermark_start(pager))
		return 0;
	/* With a slot for every page, clean pages can keep theirs and are written only once. */
	return kvp_swap_space_grow(pager, kvp_excess(stored, capacity), stored);
}

int kvp_budget_admit(struct kvp_pager *pager, const struct kvp_demand *demand)
{
	const struct kvp_need need = { .metadata_bytes = demand->metadata_bytes,
				       .may_borrow = demand->holds_scratch };

	for (;;) {
		int err = check_capacity(pager, demand);

		if (!err && kvp_room_ready(pager, &need))
			return 0;
		if (!err)
			err = kvp_room_wait(pager, &need);
		if (err < 0)
			return err;
	}
}

static void install_budget(struct kvp_pager *pager, uint64_t ram_bytes, uint64_t arena_bytes)
{
	pager->budget_bytes = ram_bytes;
	pager->pool.arena_bytes = arena_bytes;
	kvp_budget_plan(pager);
}

static int try_budget(struct kvp_pager *pager, uint64_t ram_bytes, uint64_t arena_bytes)
{
	int err;

	install_budget(pager, ram_bytes, arena_bytes);
	err = kvp_budget_admit(pager, &(struct kvp_demand){ 0 });
	return err ? err : kvp_room_wait(pager, &(struct kvp_need){ .resized_arenas = true });
}

static uint64_t capacity_lost(struct kvp_pager *pager, uint64_t ram_bytes, uint64_t arena_bytes)
{
	uint64_t former_bytes = pager->budget_bytes, former_arena_bytes = pager->pool.arena_bytes;
	int64_t lost_bytes = kvp_budget_capacity(pager, 0);

	install_budget(pager, ram_bytes, arena_bytes);
	lost_bytes -= kvp_budget_capacity(pager, 0);
	install_budget(pager, former_bytes, former_arena_bytes);
	return lost_bytes > 0 ? lost_bytes : 0;
}

static int change_budget(struct kvp_pager *pager, uint64_t ram_bytes)
{
	uint64_t arena_bytes = kvp_budget_arena_bytes(ram_bytes), former_arena_bytes;
	int err;

	while (pager->former_budget_bytes)
		kvp_pager_sleep(pager);
	pager->former_budget_bytes = pager->budget_bytes;
	former_arena_bytes = pager->pool.arena_bytes;
	/* Under the old budget, which still has room to work in. */
	if (ram_bytes < pager->budget_bytes)
		kvp_pressure_relieve(
			pager, NULL,
			&(struct kvp_demand){
				.page_bytes = capacity_lost(pager, ram_bytes, arena_bytes) });
	err = try_budget(pager, ram_bytes, arena_bytes);
	/* Larger arenas can take more slack than a slightly larger budget brings. */
	if (err && arena_bytes > former_arena_bytes)
		err = try_budget(pager, ram_bytes, former_arena_bytes);
	if (err)
		install_budget(pager, pager->former_budget_bytes, former_arena_bytes);
	pager->former_budget_bytes = 0;
	return err;
}

int kvp_pager_set_device_budget(struct kvp_pager *pager, uint64_t device_bytes)
{
	return kvp_pager_set_budget(pager, device_bytes);
}

int kvp_pager_set_budget(struct kvp_pager *pager, uint64_t ram_bytes)
{
	int err = kvp_budget_check(ram_bytes);

	if (!err)
		err = kvp_pager_enter(pager);
	if (err)
		return err;
	err = change_budget(pager, ram_bytes);
	kvp_pager_leave(pager);
	return err;
}
