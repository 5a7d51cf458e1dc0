/* ram.c - the RAM budget of a pager that has a device. */
#include "pager/ram.h"

#include "pager/budget.h"
#include "pager/cache/share.h"
#include "pager/demote.h"
#include "pager/host_tier.h"
#include "pager/mail.h"
#include "pager/model.h"
#include "pager/swap_space.h"
#include "pager/transfer.h"

/* Metadata can grow by this share of the budget before a page has to leave for it. */
#define HEADROOM_SHARE 32
#define MAX_HEADROOM_BYTES (1024 * MIB)
#define MAX_WINDOW_BYTES (32 * MIB)
#define MARGIN_SHARE 32
#define MAX_MARGIN_BYTES (256 * MIB)

#define FIXED_CONTENTS "the tables and the buffers for the device"

void kvp_ram_plan(struct kvp_pager *pager)
{
	struct kvp_host_tier *host = pager->host;
	struct kvp_plan *plan = &pager->plan;

	/* The policies' weights for a step are a few times one layer's state. */
	plan->dma_bytes = kvp_min(4 * plan->scratch_bytes, host->budget_bytes / 8);
	kvp_list_for_each_item(model, &pager->models, struct kvp_model, link) {
		if (model->nr_lossy)
			plan->dma_bytes = kvp_max(plan->dma_bytes, 4 * model->lossy_scratch_bytes);
		if (model->nr_lossy || model->has_latent_dims)
			plan->host_scratch_bytes = plan->scratch_bytes;
	}
	host->pool.arena_bytes = kvp_budget_arena_bytes(host->budget_bytes);
	host->pool.fine_arena_bytes = kvp_budget_fine_arena_bytes(host->budget_bytes);
	host->slack_bytes = host->window_bytes = 0;
	if (!pager->spills)
		return;
	kvp_list_for_each_item(class, &pager->pool.classes, struct kvp_class, link)
		host->slack_bytes += class->nr_users ? kvp_arena_cost(&host->pool, class) : 0;
	if (pager->swap)
		host->window_bytes =
			kvp_clamp(kvp_min(plan->window_bytes, host->budget_bytes / 16),
				  2 * (uint64_t)plan->largest_frame_bytes, MAX_WINDOW_BYTES);
}

uint64_t kvp_ram_resident(const struct kvp_pager *pager)
{
	return pager->host->pool.bytes + pager->metadata_bytes + pager->transfer_bytes +
	       pager->dma_bytes + pager->host->scratch_bytes + pager->cache_bytes;
}

/* Only policies use DMA memory. */
static uint64_t beside_frames(const struct kvp_pager *pager)
{
	const struct kvp_plan *plan = &pager->plan;

	return pager->metadata_bytes + pager->cache_bytes +
	       kvp_max(plan->transfer_bytes, pager->transfer_bytes) +
	       kvp_max(pager->nr_lossy ? plan->dma_bytes : 0, pager->dma_bytes) +
	       kvp_max(plan->host_scratch_bytes, pager->host->scratch_bytes);
}

bool kvp_ram_fits(const struct kvp_pager *pager, uint64_t len_bytes)
{
	return pager->host->pool.bytes + beside_frames(pager) + len_bytes <=
	       pager->host->budget_bytes;
}

bool kvp_ram_free_up(struct kvp_pager *pager, uint64_t len_bytes)
{
	while (!kvp_ram_fits(pager, len_bytes))
		if (!kvp_host_shrink(pager))
			return false;
	return true;
}

/* The pages that fit beside @len_bytes more. Negative if those do not fit themselves. */
static int64_t room_for_pages(const struct kvp_pager *pager, uint64_t len_bytes)
{
	const struct kvp_host_tier *host = pager->host;

	return kvp_budget_in_frames(pager, (int64_t)(host->budget_bytes - beside_frames(pager) -
						     host->slack_bytes - len_bytes)) -
	       (int64_t)host->window_bytes;
}

static int64_t room_below_headroom(const struct kvp_pager *pager, uint64_t len_bytes)
{
	return room_for_pages(pager, len_bytes + kvp_min(pager->host->budget_bytes / HEADROOM_SHARE,
							 MAX_HEADROOM_BYTES));
}

int64_t kvp_ram_spare(const struct kvp_pager *pager, uint64_t len_bytes)
{
	return room_below_headroom(pager, len_bytes) - (int64_t)pager->host->stored_bytes;
}

uint64_t kvp_host_capacity(const struct kvp_pager *pager, uint64_t metadata_bytes)
{
	int64_t bytes;

	if (!pager->host || !pager->host->stores_pages)
		return 0;
	bytes = room_below_headroom(pager, metadata_bytes);
	return bytes > 0 ? bytes : 0;
}

uint64_t kvp_host_room(const struct kvp_pager *pager)
{
	const struct kvp_host_tier *host = pager->host;

	return host ? kvp_excess(kvp_host_capacity(pager, host->awaited_bytes),
				 host->stored_bytes) :
		      0;
}

static uint64_t mark(const struct kvp_pager *pager, uint64_t nr_margins)
{
	uint64_t capacity = kvp_host_capacity(pager, pager->host->awaited_bytes);

	return capacity - nr_margins * kvp_min(capacity / MARGIN_SHARE, MAX_MARGIN_BYTES);
}

uint64_t kvp_host_promotion_mark(const struct kvp_pager *pager)
{
	return mark(pager, 1);
}

uint64_t kvp_host_demotion_mark(const struct kvp_pager *pager)
{
	return mark(pager, 2);
}

static int ram_exhausted(const struct kvp_pager *pager, uint64_t short_bytes, const char *purpose)
{
	return kvp_fail(
		-ENOMEM,
		"the RAM budget of %s is %s short of holding %s; raise it or free a sequence",
		kvp_size_format(pager->host->budget_bytes).text, kvp_size_format(short_bytes).text,
		purpose);
}

/* Sends pages to disk for the sake of metadata. Returns 1 if it slept or some have gone. */
static int make_way(struct kvp_pager *pager, uint64_t room, uint64_t metadata_bytes)
{
	struct kvp_host_tier *host = pager->host;
	int err = pager->swap ? kvp_swap_space_grow(pager, 0, pager->committed_bytes) : 0;

	if (err)
		return err;
	kvp_writeback_retry(pager);
	kvp_demote_down_to(pager, room);
	if (host->stored_bytes <= room)
		return 1;
	/* With room on disk, the pages that are being read can follow. */
	if (!pager->swap || !(pager->nr_writes || (pager->nr_reads && kvp_disk_has_holes(pager))))
		return ram_exhausted(pager, host->stored_bytes - room,
				     "the tables beside the pages that have left the device");
	host->awaited_bytes += metadata_bytes;
	kvp_pager_sleep(pager);
	host->awaited_bytes -= metadata_bytes;
	return pager->write_error ? kvp_writeback_error(pager) : 1;
}

int kvp_ram_admit(struct kvp_pager *pager, uint64_t metadata_bytes)
{
	int64_t room = room_for_pages(pager, metadata_bytes);

	if (room < 0)
		return ram_exhausted(pager, -room, FIXED_CONTENTS);
	if (pager->host->stored_bytes > (uint64_t)room)
		return make_way(pager, room, metadata_bytes);
	if (kvp_ram_free_up(pager, metadata_bytes))
		return 0;
	if (!kvp_transfers_pending(pager))
		return ram_exhausted(pager,
				     pager->host->pool.bytes + beside_frames(pager) +
					     metadata_bytes - pager->host->budget_bytes,
				     "the tables beside its arenas");
	kvp_pager_sleep(pager);
	return 1;
}

int kvp_ram_check_fixed(const struct kvp_pager *pager)
{
	int64_t room = room_for_pages(pager, 0);

	return room < 0 ? ram_exhausted(pager, -room, FIXED_CONTENTS) : 0;
}

/* Refuses before any wait for pages, during which open steps would lack their room. */
static int check_budget(struct kvp_pager *pager)
{
	int err = kvp_ram_check_fixed(pager);

	return err ? err : kvp_budget_check_stored(pager);
}

/* Pages leave first, so that only those that stay are copied into smaller arenas. */
static int settle(struct kvp_pager *pager)
{
	for (;;) {
		int64_t room = room_for_pages(pager, 0);
		int err = (int64_t)pager->host->stored_bytes <= room ?
				  kvp_host_resize_arenas(pager) :
				  0;

		if (err == -EBUSY) {
			kvp_pager_sleep(pager);
			continue;
		}
		if (!err)
			err = kvp_ram_admit(pager, 0);
		if (err < 0)
			return err;
		if (!err && !kvp_pool_oversized(&pager->host->pool))
			return kvp_budget_admit(pager, &(struct kvp_demand){ 0 });
	}
}

static void install_budget(struct kvp_pager *pager, uint64_t ram_bytes)
{
	pager->host->budget_bytes = ram_bytes;
	kvp_budget_plan(pager);
}

/* This takes a while, so the old budget stays in force: the new one may yet be refused. */
static void shrink_mail_for(struct kvp_pager *pager, uint64_t ram_bytes)
{
	uint64_t former_bytes = pager->host->budget_bytes, dma_bytes;

	install_budget(pager, ram_bytes);
	dma_bytes = pager->plan.dma_bytes;
	install_budget(pager, former_bytes);
	pager->plan.dma_bytes = kvp_min(pager->plan.dma_bytes, dma_bytes);
	kvp_mail_shrink(pager);
}

int kvp_ram_set_budget(struct kvp_pager *pager, uint64_t ram_bytes)
{
	struct kvp_host_tier *host = pager->host;
	uint64_t former_bytes;
	int err;

	while (host->resizing)
		kvp_pager_sleep(pager);
	host->resizing = true;
	former_bytes = host->budget_bytes;
	shrink_mail_for(pager, ram_bytes);
	install_budget(pager, ram_bytes);
	kvp_cache_await_way(pager, &(struct kvp_demand){ 0 });
	err = check_budget(pager);
	if (!err)
		err = settle(pager);
	if (err)
		install_budget(pager, former_bytes);
	host->resizing = false;
	return err;
}
