/* tables.h - the device's copies of block tables and of scales. */
#ifndef KVP_PAGER_CUDA_TABLES_H
#define KVP_PAGER_CUDA_TABLES_H

#include "pager/cuda/op.h"

/* Sends what is stale, and points @piece at the copy. */
cudaError_t kvp_table_refresh(struct kvp_op *op, const struct kvp_layout *layout,
			      const struct kvp_refresh *refresh, struct kvp_attn_piece *piece);

/* Replaces *@scales, unless it is NULL, with their copy. Stages only to make a new one. */
cudaError_t kvp_scales_translate(struct kvp_op *op, const struct kvp_scales **scales);

void kvp_gpu_forget(struct kvp_backend *backend, void *copy);

#endif
