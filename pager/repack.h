/*
 * repack.h - give a table's tokens the formats wished for, and close the gaps.
 *
 * Dropping three tokens in four at random empties hardly a page, so survivors
 * must be packed together before a frame comes free.
 */
#ifndef KVP_PAGER_REPACK_H
#define KVP_PAGER_REPACK_H

#include "pager/recode.h"

struct kvp_repack {
	struct kvp_recoder recoder;
	const uint8_t *wishes; /* optional [slots]: a format of the ladder, or 0 to stay */
	/* Holes may gather in one page of so many, so that each copy frees more. 0: in none. */
	uint32_t spare_share;
	uint64_t *picks; /* [slots] of scratch */
	uint64_t *spare; /* the same */
	bool changed; /* output: pages came or went */
};

/*
 * Called with the sequence's turn and its scratch, and without the lock. The table has no
 * shadow pages, but on a device it may be left with some: see build.h.
 */
int kvp_repack(struct kvp_repack *repack);

#endif
