/* background.h - the thread that reclaims between the watermarks and prefetches on advice. */
#ifndef KVP_PAGER_BACKGROUND_H
#define KVP_PAGER_BACKGROUND_H

#include "pager/pager.h"

/* Called without the lock. The thread ends once pager->closing is set. */
int kvp_background_start(struct kvp_pager *pager);

/* Wakes the thread if it has work. */
void kvp_background_poke(struct kvp_pager *pager);

/* One batch of its reclaim, on this thread. Never sleeps. Returns whether there was any. */
bool kvp_background_reclaim(struct kvp_pager *pager);

#endif
