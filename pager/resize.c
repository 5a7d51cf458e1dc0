/* resize.c - change the budget of a pager that is in use. */
#include "pager/budget.h"
#include "pager/cache/share.h"
#include "pager/host_tier.h"
#include "pager/mail.h"
#include "pager/model.h"
#include "pager/page.h"
#include "pager/policy/pressure.h"
#include "pager/ram.h"
#include "pager/room.h"

static void install_budget(struct kvp_pager *pager, uint64_t budget_bytes, uint64_t arena_bytes)
{
	pager->budget_bytes = budget_bytes;
	pager->pool.arena_bytes = arena_bytes;
	kvp_budget_plan(pager);
}

/* ---- Rehearsal ---- */

/* What a rehearsal changes of the pager, and puts back before it lets go of the lock. */
struct books {
	uint64_t budget_bytes, arena_bytes, ram_bytes;
	uint64_t committed_bytes, metadata_bytes, cache_bytes, dma_bytes;
};

static struct books read_books(const struct kvp_pager *pager)
{
	return (struct books){
		pager->budget_bytes,	pager->pool.arena_bytes, kvp_budget_ram_bytes(pager),
		pager->committed_bytes, pager->metadata_bytes,	 pager->cache_bytes,
		pager->dma_bytes
	};
}

static void install_books(struct kvp_pager *pager, const struct books *books)
{
	pager->committed_bytes = books->committed_bytes;
	pager->metadata_bytes = books->metadata_bytes;
	pager->cache_bytes = books->cache_bytes;
	pager->dma_bytes = books->dma_bytes;
	if (pager->host)
		pager->host->budget_bytes = books->ram_bytes;
	install_budget(pager, books->budget_bytes, books->arena_bytes);
}

/* Lower bounds, for when the cache has gone and lossy sequences have given up all that they can. */
static void assume_the_best(const struct kvp_pager *pager, struct books *books)
{
	const struct kvp_cache_minimum cache = kvp_cache_minimum(pager);
	uint64_t descriptor_bytes = cache.page_yield_bytes / pager->plan.smallest_frame_bytes *
				    kvp_metadata_cost(sizeof(struct kvp_page));

	books->cache_bytes = cache.own_bytes;
	books->dma_bytes = 0;
	books->committed_bytes = pager->nr_lossy ?
					 pager->pinned_bytes :
					 kvp_excess(books->committed_bytes, cache.page_yield_bytes);
	books->metadata_bytes = pager->nr_lossy || cache.has_carriers ?
					0 :
					kvp_excess(books->metadata_bytes, descriptor_bytes);
}

/* Such a model's allowances may go with its last cached block. */
static bool has_freed_model(struct kvp_pager *pager)
{
	kvp_list_for_each_item(model, &pager->models, struct kvp_model, link)
		if (model->is_freed)
			return true;
	return false;
}

/*
 * Refuses budgets that would fail even in the best case, so that nothing is evicted or compressed
 * for them. Never sleeps.
 */
static int rehearse(struct kvp_pager *pager, uint64_t budget_bytes, uint64_t ram_bytes)
{
	const struct books real = read_books(pager);
	struct books best = real;
	int err;

	if ((budget_bytes >= real.budget_bytes && ram_bytes >= real.ram_bytes) ||
	    (pager->cache && has_freed_model(pager)))
		return 0;
	best.budget_bytes = budget_bytes;
	best.arena_bytes = kvp_min(real.arena_bytes, kvp_budget_arena_bytes(budget_bytes));
	best.ram_bytes = ram_bytes;
	assume_the_best(pager, &best);
	install_books(pager, &best);
	err = pager->host ? kvp_ram_check_fixed(pager) : 0;
	if (!err)
		err = kvp_budget_check_limits(pager);
	install_books(pager, &real);
	return err;
}

/* ---- The change ---- */

static int try_budget(struct kvp_pager *pager, uint64_t budget_bytes, uint64_t arena_bytes)
{
	int err;

	install_budget(pager, budget_bytes, arena_bytes);
	err = kvp_budget_admit(pager, &(struct kvp_demand){ 0 });
	return err ? err : kvp_room_wait(pager, &(struct kvp_need){ .resized_arenas = true });
}

static uint64_t capacity_lost(struct kvp_pager *pager, uint64_t budget_bytes, uint64_t arena_bytes)
{
	uint64_t former_bytes = pager->budget_bytes, former_arena_bytes = pager->pool.arena_bytes;
	int64_t lost_bytes = kvp_budget_capacity(pager, 0);

	install_budget(pager, budget_bytes, arena_bytes);
	lost_bytes -= kvp_budget_capacity(pager, 0);
	install_budget(pager, former_bytes, former_arena_bytes);
	return lost_bytes > 0 ? lost_bytes : 0;
}

static int change_budget(struct kvp_pager *pager, uint64_t budget_bytes)
{
	uint64_t arena_bytes = kvp_budget_arena_bytes(budget_bytes), former_arena_bytes;
	int err;

	while (pager->former_budget_bytes)
		kvp_pager_sleep(pager);
	pager->former_budget_bytes = pager->budget_bytes;
	former_arena_bytes = pager->pool.arena_bytes;
	/* Under the old budget, which still has room to work in. */
	if (budget_bytes < pager->budget_bytes)
		kvp_pressure_relieve(
			pager, NULL,
			&(struct kvp_demand){
				.page_bytes = capacity_lost(pager, budget_bytes, arena_bytes) });
	err = try_budget(pager, budget_bytes, arena_bytes);
	/* Larger arenas can take more slack than a slightly larger budget brings. */
	if (err && arena_bytes > former_arena_bytes)
		err = try_budget(pager, budget_bytes, former_arena_bytes);
	if (err)
		install_budget(pager, pager->former_budget_bytes, former_arena_bytes);
	pager->former_budget_bytes = 0;
	kvp_mail_shrink(pager);
	return err;
}

int kvp_pager_set_budget(struct kvp_pager *pager, uint64_t ram_bytes)
{
	int err = kvp_budget_check("RAM", ram_bytes);

	if (!err)
		err = kvp_pager_enter(pager);
	if (err)
		return err;
	err = rehearse(pager, pager->host ? pager->budget_bytes : ram_bytes, ram_bytes);
	if (!err) {
		kvp_cache_fit(pager, ram_bytes);
		err = pager->host ? kvp_ram_set_budget(pager, ram_bytes) :
				    change_budget(pager, ram_bytes);
	}
	kvp_pager_leave(pager);
	return err;
}

int kvp_pager_set_device_budget(struct kvp_pager *pager, uint64_t device_bytes)
{
	int err = kvp_budget_check("device", device_bytes);

	if (!err)
		err = kvp_pager_enter(pager);
	if (err)
		return err;
	err = pager->host ? rehearse(pager, device_bytes, pager->host->budget_bytes) :
			    kvp_fail(-EINVAL, "the pager was opened without a device");
	if (!err)
		err = change_budget(pager, device_bytes);
	kvp_pager_leave(pager);
	/* Arenas go back to the device once the work on them has run. */
	return err ? err : pager->backend->ops->wait(pager->backend, KVP_FENCE_ALL);
}
