/* transfer.h - move pages between the device and page-locked RAM, beside the timeline. */
#ifndef KVP_PAGER_CUDA_TRANSFER_H
#define KVP_PAGER_CUDA_TRANSFER_H

#include "pager/cuda/op.h"

/* Sets *@out even if it fails, for kvp_channel_close(). Its memory is ready after @op. */
cudaError_t kvp_channel_open(struct kvp_op *op, struct kvp_channel **out);
/* Waits for its transfers. NULL is ignored. */
void kvp_channel_close(struct kvp_gpu *gpu, struct kvp_channel *channel);

int kvp_gpu_start_transfer(struct kvp_backend *backend, enum kvp_direction direction,
			   uint64_t fence, const struct kvp_copy *copies, uint32_t nr_copies);
int kvp_gpu_wait_transfer(struct kvp_backend *backend, enum kvp_direction direction);

#endif
