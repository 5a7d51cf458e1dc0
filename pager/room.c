/* room.c - direct reclaim. */
#include "pager/room.h"

#include "pager/background.h"
#include "pager/budget.h"
#include "pager/cache/share.h"
#include "pager/compact.h"
#include "pager/reclaim.h"
#include "pager/swap_space.h"
#include "pager/transfer.h"

/* By how much @spare_bytes more would break B4. Without a lower tier, admission saw to it. */
static uint64_t excess_with(const struct kvp_pager *pager, const struct kvp_need *need,
			    uint64_t spare_bytes)
{
	int64_t excess;

	if (!pager->spills || need->may_borrow || (need->class && !need->dirty_bytes))
		return 0;
	excess = (int64_t)(pager->dirty_bytes + need->dirty_bytes + spare_bytes) -
		 kvp_budget_capacity(pager, need->metadata_bytes) -
		 (int64_t)pager->plan.reserve_bytes;
	return excess > 0 ? excess : 0;
}

/*
 * A prompt dirties pages faster than a disk takes them, and would snatch every frame that a write
 * frees from a step that needs just one. So it stops short of B4 by this much.
 */
static uint64_t left_to_others(const struct kvp_pager *pager, const struct kvp_need *need)
{
	return need->is_bulk && pager->spills ? kvp_watermark_gap(pager) / 2 : 0;
}

/* What is left to others counts only while a write is under way, which will wake the waiter. */
static uint64_t dirty_excess(const struct kvp_pager *pager, const struct kvp_need *need)
{
	return excess_with(pager, need, pager->nr_writes ? left_to_others(pager, need) : 0);
}

/*
 * Scratch from before the budget was lowered. Whoever holds it needs frames to
 * finish, so only the others wait for it to go.
 */
static bool waits_for_scratch(const struct kvp_pager *pager, const struct kvp_need *need)
{
	return !need->class && !need->may_borrow &&
	       pager->scratch_bytes > pager->plan.scratch_bytes;
}

/* Whether B1 would be broken. */
static bool lacks_memory(const struct kvp_pager *pager, const struct kvp_need *need)
{
	uint64_t total = kvp_budget_spoken_for(pager) + need->metadata_bytes;

	if (need->class && need->class->nr_free >= need->nr_frames)
		return false;
	if (need->class)
		total += kvp_arena_cost(&pager->pool, need->class);
	if (need->class || need->with_headroom)
		total += pager->plan.headroom_bytes +
			 kvp_pool_unplaced_bytes(&pager->pool, need->class);
	if (!waits_for_scratch(pager, need))
		total -= kvp_excess(pager->scratch_bytes, pager->plan.scratch_bytes);
	return total >
	       kvp_max(pager->budget_bytes, need->may_borrow ? pager->former_budget_bytes : 0);
}

/* 0 if the memory is there, -EAGAIN if it is in use, or the system's refusal. */
static int provide_memory(struct kvp_pager *pager, const struct kvp_need *need)
{
	int err = 0;

	while (lacks_memory(pager, need))
		if (!kvp_pool_release_one(&pager->pool, need->class))
			return -EAGAIN;
	if (need->class && need->class->nr_free < need->nr_frames) {
		err = kvp_arena_add(&pager->pool, need->class);
		kvp_budget_note_peak(pager);
	}
	return need->resized_arenas && kvp_pool_oversized(&pager->pool) ? -EAGAIN : err;
}

bool kvp_room_ready(struct kvp_pager *pager, const struct kvp_need *need)
{
	return !excess_with(pager, need, left_to_others(pager, need)) &&
	       !provide_memory(pager, need);
}

bool kvp_room_to_spare(struct kvp_pager *pager, struct kvp_class *class)
{
	return !pager->nr_starved &&
	       kvp_room_ready(pager, &(struct kvp_need){ .class = class, .nr_frames = 1 });
}

struct waiter {
	struct kvp_pager *pager;
	const struct kvp_need *need;
	bool starved; /* of memory, and not only of the right to dirty it */
	bool compacting;
};

static int no_room(const struct kvp_pager *pager)
{
	return kvp_fail(-ENOMEM, "the %s budget of %s is taken up by pages that cannot move%s",
			kvp_budget_name(pager), kvp_size_format(pager->budget_bytes).text,
			pager->pinned_bytes ? "; unmap or unpin a sequence" : "");
}

static void set_compacting(struct waiter *waiter, bool compacting)
{
	struct kvp_pager *pager = waiter->pager;

	pager->nr_compacting += compacting - waiter->compacting;
	if (waiter->compacting && !pager->nr_compacting)
		pthread_cond_broadcast(&pager->progress);
	waiter->compacting = compacting;
}

static int sleep_as(struct waiter *waiter, bool compacting)
{
	set_compacting(waiter, compacting);
	waiter->pager->nr_starved += waiter->starved;
	kvp_pager_sleep(waiter->pager);
	waiter->pager->nr_starved -= waiter->starved;
	return 0;
}

/* Whether something was set on its way out. */
static bool reclaim_directly(struct kvp_pager *pager, uint64_t short_bytes)
{
	uint64_t batch_bytes = kvp_max(short_bytes, pager->plan.window_bytes / 4);

	if (!pager->spills)
		return false;
	/* Enough is leaving already; taking more would only empty the tables. */
	if (pager->outgoing_bytes >= batch_bytes && !kvp_writeback_stuck(pager))
		return false;
	/* A window is about to be used, and its frames come back by themselves. */
	return kvp_reclaim(pager, batch_bytes,
			   kvp_transfers_pending(pager) ? KVP_RECLAIM_TAILS : KVP_RECLAIM_WINDOWS);
}

/* Only a write would help, and none can be made. */
static int unstick(struct waiter *waiter)
{
	set_compacting(waiter, false);
	if (waiter->need->may_borrow)
		return kvp_writeback_error(waiter->pager);
	return kvp_swap_space_unstick(waiter->pager);
}

static bool frames_are_busy(const struct kvp_pager *pager)
{
	return kvp_transfers_pending(pager) || pager->nr_holders;
}

/* Each remedy returns 0 to look again, an error to give up, or this to leave it to the next. */
#define NO_HELP 1

/* B4 calls for a write, which no freeing of frames can replace. */
static int restart_writeback(struct waiter *waiter)
{
	struct kvp_pager *pager = waiter->pager;
	uint64_t dirty_bytes = dirty_excess(pager, waiter->need);
	int err;

	if (!dirty_bytes || !kvp_writeback_stuck(pager))
		return NO_HELP;
	err = unstick(waiter);
	/* The holes that are left may fit smaller pages than those in the laundry. */
	if (err && kvp_swap_space_has_holes(pager) && reclaim_directly(pager, dirty_bytes))
		return 0;
	return err;
}

static int compact(struct waiter *waiter)
{
	struct kvp_pager *pager = waiter->pager;
	int err = waiter->starved ? kvp_compact(pager, waiter->need->class) : -ENOENT;

	if (err != -EBUSY)
		return err == -ENOENT ? NO_HELP : err;
	if (frames_are_busy(pager))
		return sleep_as(waiter, true);
	if (waiter->need->class)
		return NO_HELP;
	/* Mappings hold every arena, and evicting the rest would free none. */
	return kvp_cache_give_way(pager, NULL) ? 0 : no_room(pager);
}

static int reclaim(struct waiter *waiter)
{
	uint64_t short_bytes = kvp_max(dirty_excess(waiter->pager, waiter->need),
				       waiter->starved ? waiter->need->metadata_bytes : 0);

	return reclaim_directly(waiter->pager, short_bytes) ? 0 : NO_HELP;
}

static int await_others(struct waiter *waiter)
{
	return frames_are_busy(waiter->pager) || waits_for_scratch(waiter->pager, waiter->need) ?
		       sleep_as(waiter, false) :
		       NO_HELP;
}

static int shrink_cache(struct waiter *waiter)
{
	return kvp_cache_give_way(waiter->pager, NULL) ? 0 : NO_HELP;
}

static int find_slots(struct waiter *waiter)
{
	if (!kvp_writeback_stuck(waiter->pager))
		return NO_HELP;
	return kvp_swap_space_take_back(waiter->pager) ? 0 : unstick(waiter);
}

/* One attempt to get closer, by the first remedy that applies. 0: look again. */
static int make_progress(struct waiter *waiter)
{
	static int (*const remedies[])(struct waiter *) = {
		restart_writeback, compact, reclaim, await_others, shrink_cache, find_slots,
	};
	int result = NO_HELP;

	for (size_t i = 0; result == NO_HELP && i < ARRAY_SIZE(remedies); i++)
		result = remedies[i](waiter);
	return result == NO_HELP ? no_room(waiter->pager) : result;
}

int kvp_room_wait(struct kvp_pager *pager, const struct kvp_need *need)
{
	struct waiter waiter = { pager, need, false, false };
	int err = 0;

	if (kvp_room_ready(pager, need))
		return 0;
	/* The background thread may not have had a turn since the watermark was passed. */
	if (need->is_bulk && pager->spills && !pager->nr_writes)
		kvp_background_reclaim(pager);
	pager->stats.direct_reclaims++;
	kvp_writeback_retry(pager);
	while (!err) {
		err = provide_memory(pager, need);
		waiter.starved = err == -EAGAIN;
		if (!waiter.starved && (err || !dirty_excess(pager, need)))
			break;
		kvp_transfers_start(pager);
		err = make_progress(&waiter);
	}
	set_compacting(&waiter, false);
	return err;
}
