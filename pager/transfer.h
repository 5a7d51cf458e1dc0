/* transfer.h - move queued frames to and from their slots, in clusters. */
#ifndef KVP_PAGER_TRANSFER_H
#define KVP_PAGER_TRANSFER_H

#include "pager/pager.h"

/* The memory that one request takes. */
uint64_t kvp_transfer_cost(const struct kvp_pager *pager);

/* Submits from the read queue and the laundry as far as the plan allows. Completions go on. */
void kvp_transfers_start(struct kvp_pager *pager);

/* Whether a completion is coming, and with it a wake-up. */
static inline bool kvp_transfers_pending(const struct kvp_pager *pager)
{
	return pager->nr_reads || pager->nr_writes;
}

/* After kvp_transfers_start(): the laundry cannot be written, for lack of slots or by an error. */
static inline bool kvp_writeback_stuck(const struct kvp_pager *pager)
{
	return !kvp_list_empty(&pager->laundry) && !pager->nr_writes && !pager->writes_delayed;
}

/* Explains stuck writeback. */
int kvp_writeback_error(const struct kvp_pager *pager);

/* Gives a disk that refused a write another chance. */
static inline void kvp_writeback_retry(struct kvp_pager *pager)
{
	pager->write_error = 0;
}

#endif
