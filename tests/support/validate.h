/* validate.h - recount a pager's state and check its numbered invariants. */
#ifndef KVP_TESTS_SUPPORT_VALIDATE_H
#define KVP_TESTS_SUPPORT_VALIDATE_H

#include "pager/kvpager.h"

/* No call may be in progress on the pager; its own threads may be busy. */
void validate_pager(struct kvp_pager *pager);

/* Waits until the pager's own threads have nothing left to do. */
void settle_pager(struct kvp_pager *pager);

#endif
