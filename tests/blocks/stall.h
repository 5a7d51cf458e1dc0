/* stall.h - keep a pager's I/O engine busy, so that its disk seems to hang. */
#ifndef KVP_TESTS_BLOCKS_STALL_H
#define KVP_TESTS_BLOCKS_STALL_H

#include "pager/kvpager.h"

struct stall;

/* No read or write that is submitted from now on starts until the end. */
struct stall *stall_begin(struct kvp_pager *pager);
void stall_end(struct stall *stall);

#endif
