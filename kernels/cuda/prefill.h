/* prefill.h - attention for units with many rows, by matrix products. The rest is as launch.h. */
#ifndef KVP_KERNELS_CUDA_PREFILL_H
#define KVP_KERNELS_CUDA_PREFILL_H

#include "kernels/cuda/launch.h"

/* Never with one query or several lanes. The others are for such units only. */
bool kvp_prefill_suits(const struct kvp_attn *attn, const struct kvp_attn_unit *unit);
size_t kvp_prefill_state_bytes(const struct kvp_attn *attn, const struct kvp_attn_unit *unit);
cudaError_t kvp_prefill_accumulate(struct kvp_cuda_queue *queue, const struct kvp_attn *attn,
				   const struct kvp_attn_piece *pieces, uint32_t nr_pieces);
cudaError_t kvp_prefill_finish(struct kvp_cuda_queue *queue, const struct kvp_attn *attn,
			       const struct kvp_attn_unit *units, uint32_t nr_units);

#endif
