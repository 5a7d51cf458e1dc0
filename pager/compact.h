/* compact.h - empty an arena by moving its pages, so that its memory can serve something else. */
#ifndef KVP_PAGER_COMPACT_H
#define KVP_PAGER_COMPACT_H

#include "pager/pager.h"

/*
 * Gives back one arena of any class but @spared, which may be NULL. -ENOENT if
 * no arena's pages fit elsewhere; -EBUSY if some do, but cannot move now.
 */
int kvp_compact(struct kvp_pager *pager, const struct kvp_class *spared);

/* Gives back what fine classes have free, down to less than an arena each. Never sleeps. */
void kvp_compact_fine(struct kvp_pager *pager);

/*
 * If reads have long been cut up by the holes between resident pages, fills some with an arena's
 * pages, and keeps that arena for the reads. Never sleeps.
 */
void kvp_compact_holes(struct kvp_pager *pager, struct kvp_class *class);

#endif
