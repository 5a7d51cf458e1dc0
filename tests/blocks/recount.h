/* recount.h - recount the value heap, and check its numbered invariants. */
#ifndef KVP_TESTS_BLOCKS_RECOUNT_H
#define KVP_TESTS_BLOCKS_RECOUNT_H

#include "pager/kvpager.h"

/* No batch may be under way. It waits for the store's requests to end. */
void recount_values(struct kvp_pager *pager);

#endif
