/*
 * mover.h - a thread that copies between a device and RAM, in one direction.
 *
 * Whatever has been submitted while it waited goes as one batch, and the next
 * batch is started before it waits again, so that the link is never idle.
 */
#ifndef KVP_PAGER_MOVER_H
#define KVP_PAGER_MOVER_H

#include "base/list.h"
#include "blockstore/swap.h"
#include "pager/backend.h"

struct kvp_haul {
	struct kvp_list link;
	uint64_t fence; /* the copies come after it */
	uint32_t nr_copies;
	struct kvp_copy copies[KVP_CLUSTER_PAGES];
	/* Runs on the mover's thread, whose error message says why it failed. */
	void (*done)(struct kvp_haul *haul, int err);
};

struct kvp_mover;

int kvp_mover_start(struct kvp_backend *backend, enum kvp_direction direction,
		    struct kvp_mover **out);
/* Completes all hauls first. NULL is ignored. */
void kvp_mover_stop(struct kvp_mover *mover);

/* Never blocks. The mover owns @haul until done(). */
void kvp_mover_submit(struct kvp_mover *mover, struct kvp_haul *haul);

#endif
