/* hosting.h - what a server needs of a pager beyond kvpager.h. Call these without the lock. */
#ifndef KVP_PAGER_HOSTING_H
#define KVP_PAGER_HOSTING_H

#include "blockstore/key.h"
#include "pager/kvpager.h"

/* kvp_namespace_open() for a description that another pager has digested. */
int kvp_namespace_open_key(struct kvp_pager *pager, const struct kvp_key *key,
			   const struct kvp_space_id *id, struct kvp_namespace **out);

const struct kvp_key *kvp_namespace_key(const struct kvp_namespace *space);

/* Another handle to it, for kvp_namespace_close(). */
struct kvp_namespace *kvp_namespace_hold(struct kvp_namespace *space);

/* kvp_blocks_run(), which also says whether the batch waited for the store. */
int kvp_blocks_run_traced(struct kvp_block_batch *batch, bool *used_store);

/* kvp_blocks_run() for the server's own gets, which count as neither hits nor misses. */
int kvp_blocks_run_hushed(struct kvp_block_batch *batch);

/* Makes the server's own memory part of the RAM budget. It evicts, and may wait. */
int kvp_pager_charge(struct kvp_pager *pager, uint64_t len_bytes);
void kvp_pager_uncharge(struct kvp_pager *pager, uint64_t len_bytes);

#endif
