/*
 * loan.h - read values where they lie in RAM, for a server that passes them on.
 *
 * A lent value neither moves nor changes, and others may be waiting for its memory. So give
 * it back before waiting for anything, a socket included. Call these without the lock.
 */
#ifndef KVP_PAGER_VALUES_LOAN_H
#define KVP_PAGER_VALUES_LOAN_H

#include <stdbool.h>
#include <sys/uio.h>

#include "pager/kvpager.h"

#define KVP_MAX_LOANS 64

struct kvp_value;

/*
 * A get that never waits, of a valid batch whose segments are ignored. It settles leading
 * items, and returns how many: up to KVP_MAX_LOANS, none once @max_bytes are lent, and none
 * from the first that only the store has or, with @only_hits, that RAM lacks. @loans has a
 * value for each, or NULL for a miss. nr_leading is not set.
 */
uint32_t kvp_loans_take(struct kvp_block_batch *batch, uint64_t max_bytes, bool only_hits,
			struct kvp_value **loans);

/*
 * The same for a caller whose room is fixed: it lends no more than @room_bytes. If it stops
 * early, the next item has its value_bytes, and -ERANGE, or -EAGAIN if only the store has it.
 */
uint32_t kvp_loans_take_within(struct kvp_block_batch *batch, uint64_t room_bytes,
			       struct kvp_value **loans);

void kvp_loans_return(struct kvp_pager *pager, struct kvp_value *const *loans, uint32_t nr_loans);

/* Lists the value's bytes from @offset_bytes on, in up to @max_parts. Returns how many. */
uint32_t kvp_loan_parts(struct kvp_value *loan, uint64_t offset_bytes, struct iovec *parts,
			uint32_t max_parts);

/* Copies the value's last @len_bytes. It has so many. */
void kvp_loan_copy_tail(struct kvp_value *loan, void *tail, uint32_t len_bytes);

#endif
