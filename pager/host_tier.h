/*
 * host_tier.h - the frames in RAM that lie between a device and the disk.
 *
 * To the rest of the pager a host frame is a page's slot, as a place in the swap
 * file is, only nearer. Pages on their way between the device and the disk pass
 * through frames of the same pool.
 *
 * Invariants:
 *  H1. A frame's maps count its page, if it has one, and the transfers that use it.
 *      It moves only when no transfer does, and is free when none is left.
 *  H2. A frame that has a page is on the LRU list, unless it is WRITING to disk.
 */
#ifndef KVP_PAGER_HOST_TIER_H
#define KVP_PAGER_HOST_TIER_H

#include "pager/mover.h"
#include "pager/page.h"

/* Stands for the device's or the system's refusal to move a page, which failure describes. */
#define KVP_HOST_FAILED (-4096) /* no errno, so that no disk can give it */

struct kvp_host_tier {
	/* Constant. */
	struct kvp_mover *movers[KVP_NR_DIRECTIONS];
	bool stores_pages;

	/* The RAM budget: see ram.h. */
	uint64_t budget_bytes;
	uint64_t window_bytes; /* for pages that pass through, half in each direction */
	uint64_t slack_bytes; /* an arena for each class */
	uint64_t scratch_bytes; /* in use */
	uint64_t awaited_bytes; /* of metadata, for which pages are leaving */
	bool resizing;

	struct kvp_pool pool;
	struct kvp_list lru; /* least recently copied first */
	uint64_t stored_bytes; /* frames that have a page */
	uint64_t leaving_bytes; /* frames being demoted */
	uint64_t passing_bytes[KVP_NR_DIRECTIONS];
	struct kvp_first_error failure; /* the latest */
};

/* Called without the lock. Closing waits for the movers, and then every frame must be free. */
int kvp_host_tier_open(struct kvp_pager *pager, uint64_t ram_bytes, bool stores_pages);
void kvp_host_tier_close(struct kvp_pager *pager);

/* Keeps @err with this thread's message, and returns KVP_HOST_FAILED. */
int kvp_host_tier_fail(struct kvp_pager *pager, int err);

/*
 * Takes frames for a transfer of up to @nr_frames pages of the device's @class.
 * Returns how many, 0 if another transfer has to end first, or KVP_HOST_FAILED.
 */
int kvp_host_take(struct kvp_pager *pager, const struct kvp_class *class, struct kvp_frame **frames,
		  uint32_t nr_frames);
void kvp_host_put(struct kvp_pager *pager, struct kvp_frame *frame);

/* Makes @frame the slot of a page that has none. */
void kvp_host_attach(struct kvp_pager *pager, struct kvp_page *page, struct kvp_frame *frame);
void kvp_host_detach(struct kvp_pager *pager, struct kvp_page *page);
/* The page's frame, for a transfer that reads it now. */
struct kvp_frame *kvp_host_use(struct kvp_pager *pager, struct kvp_page *page);

/* Gives back one arena, moving its pages if need be. Returns whether it could. */
bool kvp_host_shrink(struct kvp_pager *pager);
/* Replaces the arenas of a larger budget. -EBUSY if transfers hold some. */
int kvp_host_resize_arenas(struct kvp_pager *pager);

#endif
