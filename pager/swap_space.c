/* swap_space.c - size the swap file. */
#include "pager/swap_space.h"

#include "pager/budget.h"
#include "pager/host_tier.h"
#include "pager/ram.h"
#include "pager/room.h"
#include "pager/transfer.h"

/* A nearly full disk is not asked for more than is needed at every step. */
#define RETRY_DELAY_NS 1000000000
#define SPARE_SLOTS 4

static uint64_t limit_bytes(const struct kvp_pager *pager)
{
	uint64_t unit = pager->swap->unit_bytes;

	return kvp_min(pager->swap->limit_bytes / unit, KVP_MAX_SWAP_UNITS) * unit;
}

bool kvp_any_slot_in_use(const struct kvp_pager *pager)
{
	return pager->slots.nr_used || (pager->host && pager->host->stored_bytes);
}

uint64_t kvp_spill_limit(const struct kvp_pager *pager)
{
	return (pager->swap ? limit_bytes(pager) : 0) + kvp_host_capacity(pager, 0);
}

uint32_t kvp_swap_space_take(struct kvp_pager *pager, uint32_t frame_bytes, uint32_t nr_slots,
			     uint64_t *first_unit)
{
	nr_slots = kvp_slots_alloc(&pager->slots, frame_bytes / pager->swap->unit_bytes, nr_slots,
				   first_unit);
	pager->stats.swap_peak_bytes =
		kvp_max(pager->stats.swap_peak_bytes, kvp_swap_used_bytes(pager));
	return nr_slots;
}

static uint64_t map_growth(const struct kvp_pager *pager, uint64_t to_bytes)
{
	return kvp_slots_map_bytes(to_bytes / pager->swap->unit_bytes) -
	       kvp_slots_map_bytes(pager->slots.nr_units);
}

static bool map_fits(const struct kvp_pager *pager, uint64_t to_bytes)
{
	return kvp_budget_capacity(pager, map_growth(pager, to_bytes)) >=
	       (int64_t)(pager->pinned_bytes + pager->plan.largest_frame_bytes);
}

/*
 * Making room for the map may mean writing to the file. So each call adds only
 * as much as half the window can map: by B4, that needs no write.
 */
static int extend(struct kvp_pager *pager, uint64_t wanted_bytes)
{
	uint64_t from_bytes = kvp_swap_file_bytes(pager);
	uint64_t to_bytes = kvp_min(wanted_bytes, from_bytes + pager->plan.window_bytes / 2 * 8 *
								       pager->swap->unit_bytes);
	struct kvp_need need = { .metadata_bytes = map_growth(pager, to_bytes),
				 .may_borrow = true };
	int err;

	pager->swap_growing = true;
	pthread_mutex_unlock(&pager->lock);
	err = kvp_swap_extend(pager->swap, from_bytes, to_bytes);
	pthread_mutex_lock(&pager->lock);
	if (!err)
		err = kvp_room_wait(pager, &need);

	if (!err && pager->host)
		kvp_ram_free_up(pager, need.metadata_bytes);
	if (!err)
		err = kvp_slots_grow(&pager->slots, to_bytes / pager->swap->unit_bytes);
	if (!err) {
		pager->metadata_bytes += need.metadata_bytes;
		kvp_budget_note_peak(pager);
	}
	pager->swap_growing = false;
	pthread_cond_broadcast(&pager->progress);
	return err;
}

uint64_t kvp_spare_slot_bytes(const struct kvp_pager *pager)
{
	return (uint64_t)SPARE_SLOTS * pager->plan.largest_frame_bytes;
}

static uint64_t least_bytes(const struct kvp_pager *pager, uint64_t needed_bytes)
{
	return needed_bytes ? kvp_round_up(needed_bytes + kvp_spare_slot_bytes(pager),
					   pager->swap->unit_bytes) :
			      0;
}

int kvp_swap_space_check(const struct kvp_pager *pager, uint64_t needed_bytes)
{
	uint64_t least = least_bytes(pager, needed_bytes), limit = limit_bytes(pager);

	if (least > limit)
		return kvp_fail(
			-ENOSPC,
			"the disk tier is full: the sequences need %s of swap beside %s of "
			"memory, and it is limited to %s",
			kvp_size_format(least).text,
			kvp_size_format(pager->budget_bytes + kvp_host_capacity(pager, 0)).text,
			kvp_size_format(limit).text);
	return 0;
}

int kvp_swap_space_grow(struct kvp_pager *pager, uint64_t needed_bytes, uint64_t wanted_bytes)
{
	uint64_t unit = pager->swap->unit_bytes;
	uint64_t limit = limit_bytes(pager);
	uint64_t spare = kvp_spare_slot_bytes(pager);
	uint64_t least = least_bytes(pager, needed_bytes);
	uint64_t ample =
		kvp_min(kvp_round_up(wanted_bytes + wanted_bytes / 8 + spare, unit), limit);
	bool try_ample = kvp_swap_file_bytes(pager) < kvp_min(wanted_bytes + spare, limit) &&
			 kvp_now_ns() >= pager->ample_retry_ns && map_fits(pager, ample);
	int err = kvp_swap_space_check(pager, needed_bytes);

	if (err)
		return err;
	if (!try_ample && kvp_swap_file_bytes(pager) >= least)
		return 0;
	if (pager->swap_growing) {
		/* Only those who cannot do without wait for another thread's system call. */
		if (kvp_swap_file_bytes(pager) >= least)
			return 0;
		kvp_pager_sleep(pager);
		return 1;
	}
	if (try_ample) {
		if (extend(pager, ample))
			pager->ample_retry_ns = kvp_now_ns() + RETRY_DELAY_NS;
		return 1;
	}
	if (!map_fits(pager, least))
		return kvp_fail(-ENOMEM,
				"the %s budget of %s has no room for the map of %s of swap",
				kvp_budget_name(pager), kvp_size_format(pager->budget_bytes).text,
				kvp_size_format(least).text);
	err = extend(pager, least);
	return err ? err : 1;
}

int kvp_swap_space_unstick(struct kvp_pager *pager)
{
	uint64_t to_bytes = pager->swap ?
				    kvp_min(kvp_swap_file_bytes(pager) + pager->outgoing_bytes,
					    limit_bytes(pager)) :
				    0;

	if (pager->swap_growing) {
		kvp_pager_sleep(pager);
		return 0;
	}
	if (pager->write_error || to_bytes == kvp_swap_file_bytes(pager) ||
	    !map_fits(pager, to_bytes))
		return kvp_writeback_error(pager);
	return extend(pager, to_bytes);
}

static uint64_t take_back_from(struct kvp_pager *pager, struct kvp_arena *arena)
{
	uint64_t bytes = 0;

	for (uint32_t i = 0; i < arena->nr_frames; i++) {
		if (arena->frames[i].state == KVP_FRAME_CLEAN) {
			kvp_frame_dirty(pager, &arena->frames[i]);
			bytes += arena->class->frame_bytes;
		}
	}
	return bytes;
}

bool kvp_swap_space_take_back(struct kvp_pager *pager)
{
	uint64_t bytes = 0;

	if (pager->write_error || !pager->pinned_bytes)
		return false;
	kvp_list_for_each(class_at, &pager->pool.classes)
		kvp_for_each_arena(at, container_of(class_at, struct kvp_class, link))
			if (bytes < pager->plan.window_bytes)
				bytes += take_back_from(pager,
							container_of(at, struct kvp_arena, link));
	return bytes;
}

bool kvp_disk_has_holes(const struct kvp_pager *pager)
{
	return !pager->write_error && kvp_swap_file_bytes(pager) - kvp_swap_used_bytes(pager) >=
					      pager->plan.smallest_frame_bytes;
}

bool kvp_swap_space_has_holes(const struct kvp_pager *pager)
{
	return kvp_disk_has_holes(pager) ||
	       (pager->write_error != KVP_HOST_FAILED &&
		pager->plan.smallest_frame_bytes <= kvp_host_room(pager));
}

bool kvp_slot_is_scarce(const struct kvp_pager *pager, const struct kvp_page *page)
{
	uint64_t total_bytes =
		page->in_host ? kvp_host_capacity(pager, 0) : kvp_swap_file_bytes(pager);
	uint64_t used_bytes =
		page->in_host ? pager->host->stored_bytes : kvp_swap_used_bytes(pager);

	return total_bytes < pager->committed_bytes && used_bytes > total_bytes - total_bytes / 8;
}
