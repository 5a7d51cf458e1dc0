/*
 * room.h - get memory that the budget allows but something else occupies.
 *
 * A thread that waits for room holds no frame, so whatever is in its way
 * belongs to a thread that can finish, or to a pin, which B3 bounds.
 */
#ifndef KVP_PAGER_ROOM_H
#define KVP_PAGER_ROOM_H

#include "pager/pager.h"

struct kvp_need {
	struct kvp_class *class;
	uint32_t nr_frames; /* free ones of that class */
	uint64_t dirty_bytes; /* about to be added, within B4 */
	uint64_t metadata_bytes;
	/* One of many in a row, which leaves room for small needs. A wait may end without that
	 * room. */
	bool is_bulk;
	bool may_borrow; /* from the window and a former budget, so that it needs no write */
	bool with_headroom; /* it is free, as is a first arena for each class; implied by frames */
	bool resized_arenas; /* no arena is larger than the plan assumes */
};

/* Whether @need is met now. Adds an arena if that helps and fits. */
bool kvp_room_ready(struct kvp_pager *pager, const struct kvp_need *need);

/* Direct reclaim: compacts, reclaims and sleeps until @need is met, or cannot be. */
int kvp_room_wait(struct kvp_pager *pager, const struct kvp_need *need);

/* Whether readahead can have a frame without anyone being the worse for it. */
bool kvp_room_to_spare(struct kvp_pager *pager, struct kvp_class *class);

#endif
