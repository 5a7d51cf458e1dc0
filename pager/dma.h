/*
 * dma.h - a heap of host memory that a device's work can reach.
 *
 * Getting such memory from the backend is slow and may wait for the device, so the heap
 * grows by large chunks, up to plan.dma_bytes, and keeps them. Blocks are 64-byte aligned.
 * These need the lock. Those that take a block or may free a chunk may sleep.
 */
#ifndef KVP_PAGER_DMA_H
#define KVP_PAGER_DMA_H

#include "base/list.h"

struct kvp_pager;

struct kvp_dma_heap {
	struct kvp_list blocks; /* chunk after chunk, by address within each */
	struct kvp_list free_blocks;
	struct kvp_list orphans; /* given back, but work may still write to them */
	uint64_t used_bytes; /* orphans included */
	uint32_t nr_loans;
	bool growing;
};

void kvp_dma_init(struct kvp_dma_heap *heap);
/* Called without the lock, once all blocks have been given back. */
void kvp_dma_destroy(struct kvp_pager *pager);

/* A block that may outlive the call. NULL if more than @limit_bytes would then be in use. */
void *kvp_dma_try(struct kvp_pager *pager, uint64_t len_bytes, uint64_t limit_bytes);
/* It is used again once @fence is reached. */
void kvp_dma_put(struct kvp_pager *pager, void *data, uint64_t fence);

/*
 * A block for this call only. Waits for other loans, so a thread may hold just one. What the
 * heap has no room for even then is admitted as metadata.
 */
int kvp_dma_borrow(struct kvp_pager *pager, uint64_t len_bytes, void **out);
/* No work that is still to run refers to it. */
void kvp_dma_return(struct kvp_pager *pager, void *data);

/* Whether the heap is larger than the plan allows. While it is, it only drains. */
bool kvp_dma_is_oversized(const struct kvp_pager *pager);
/* Gives back empty chunks until it is not. Returns whether there were any. */
bool kvp_dma_trim(struct kvp_pager *pager);

#endif
