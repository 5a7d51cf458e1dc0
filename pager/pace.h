/* pace.h - let other callers in during long work under the pager's lock. */
#ifndef KVP_PAGER_PACE_H
#define KVP_PAGER_PACE_H

#include "pager/pager.h"

/* Table entries that can be shared or dropped in about 100 microseconds. */
#define KVP_STINT_PAGES 2048

/*
 * Adds @nr_pages to the caller's *@nr_done, and ends a stint when it is long enough. It then may
 * sleep, so everything must be in order, and nothing admitted still to be allocated.
 */
void kvp_pace(struct kvp_pager *pager, uint64_t *nr_done, uint64_t nr_pages);

#endif
