/* room.c - direct reclaim. */
#include "pager/room.h"

#include "pager/budget.h"
#include "pager/compact.h"
#include "pager/reclaim.h"
#include "pager/transfer.h"

/* By how much B4 would be broken. Without a disk, admission has seen to it. */
static uint64_t dirty_excess(const struct kvp_pager *pager, const struct kvp_need *need)
{
	int64_t excess;

	if (!pager->swap || need->for_swap_map || (need->class && !need->dirty_bytes))
		return 0;
	excess = (int64_t)(pager->dirty_bytes + need->dirty_bytes) -
		 kvp_budget_capacity(pager, need->metadata_bytes);
	return excess > 0 ? excess : 0;
}

/* By how much B1 would be broken. */
static uint64_t memory_excess(const struct kvp_pager *pager, const struct kvp_need *need)
{
	uint64_t added = need->metadata_bytes;
	uint64_t budget =
		kvp_max(pager->budget_bytes, need->for_swap_map ? pager->former_budget_bytes : 0);

	if (need->class && need->class->nr_free >= need->nr_frames)
		return 0;
	if (need->class)
		added += kvp_arena_cost(&pager->pool, need->class);
	return kvp_excess(kvp_budget_spoken_for(pager) + added, budget);
}

/* 0 if the memory is there, -EAGAIN if it is in use, or the system's refusal. */
static int provide_memory(struct kvp_pager *pager, const struct kvp_need *need)
{
	int err = 0;

	while (memory_excess(pager, need))
		if (!kvp_pool_release_one(&pager->pool, need->class))
			return -EAGAIN;
	if (need->class && need->class->nr_free < need->nr_frames) {
		err = kvp_arena_add(&pager->pool, need->class);
		kvp_budget_note_peak(pager);
	}
	return need->resized_arenas && kvp_compact_has_oversized(pager) ? -EAGAIN : err;
}

bool kvp_room_ready(struct kvp_pager *pager, const struct kvp_need *need)
{
	return !dirty_excess(pager, need) && !provide_memory(pager, need);
}

bool kvp_room_to_spare(struct kvp_pager *pager, struct kvp_class *class)
{
	return !pager->nr_starved &&
	       kvp_room_ready(pager, &(struct kvp_need){ .class = class, .nr_frames = 1 });
}

static int no_room(const struct kvp_pager *pager)
{
	if (kvp_writeback_stuck(pager))
		return kvp_writeback_error(pager);
	return kvp_fail(-ENOMEM, "the RAM budget of %s is taken up by pages that cannot move%s",
			kvp_size_format(pager->budget_bytes).text,
			pager->pinned_bytes ? "; unmap or unpin a sequence" : "");
}

static void sleep_as(struct kvp_pager *pager, bool starved, bool compacting)
{
	pager->nr_starved += starved;
	pager->nr_compacting += compacting;
	kvp_pager_sleep(pager);
	pager->nr_starved -= starved;
	pager->nr_compacting -= compacting;
}

/* Whether something was set on its way out. */
static bool reclaim_directly(struct kvp_pager *pager, uint64_t short_bytes)
{
	uint64_t batch_bytes = kvp_max(short_bytes, pager->plan.window_bytes / 4);

	if (!pager->swap)
		return false;
	/* Enough is leaving already; taking more would only empty the tables. */
	if (pager->outgoing_bytes >= batch_bytes && !kvp_writeback_stuck(pager))
		return false;
	/* A window is about to be used, and its frames come back by themselves. */
	return kvp_reclaim(pager, batch_bytes,
			   kvp_transfers_pending(pager) ? KVP_RECLAIM_TAILS : KVP_RECLAIM_WINDOWS);
}

/* One attempt to get closer. 0: look again. */
static int make_progress(struct kvp_pager *pager, const struct kvp_need *need, bool starved)
{
	bool worth_waiting = kvp_transfers_pending(pager) || pager->nr_holders ||
			     pager->scratch_bytes > pager->plan.scratch_bytes;
	uint64_t dirty_bytes = dirty_excess(pager, need);

	if (dirty_bytes && kvp_writeback_stuck(pager))
		return kvp_writeback_error(pager);
	if (starved) {
		int err = kvp_compact(pager, need->class);

		if (err == -EBUSY && (kvp_transfers_pending(pager) || pager->nr_holders)) {
			sleep_as(pager, true, true);
			return 0;
		}
		if (err != -EBUSY && err != -ENOENT)
			return err;
	}
	if (reclaim_directly(pager, kvp_max(dirty_bytes, starved ? need->metadata_bytes : 0)))
		return 0;
	if (!worth_waiting)
		return no_room(pager);
	sleep_as(pager, starved, false);
	return 0;
}

int kvp_room_wait(struct kvp_pager *pager, const struct kvp_need *need)
{
	int err = 0;

	if (kvp_room_ready(pager, need))
		return 0;
	pager->stats.direct_reclaims++;
	kvp_writeback_retry(pager);
	while (!err) {
		int memory = provide_memory(pager, need);

		if (memory != -EAGAIN && (memory || !dirty_excess(pager, need))) {
			err = memory;
			break;
		}
		kvp_transfers_start(pager);
		err = make_progress(pager, need, memory == -EAGAIN);
	}
	/* For those who yielded to us. */
	pthread_cond_broadcast(&pager->progress);
	return err;
}
