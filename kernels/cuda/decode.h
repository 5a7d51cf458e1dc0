/* decode.h - attention for units with few rows, though right for any. The rest is as launch.h. */
#ifndef KVP_KERNELS_CUDA_DECODE_H
#define KVP_KERNELS_CUDA_DECODE_H

#include "kernels/cuda/launch.h"

/* The units of one launch, which travel in its parameters. No call here takes more. */
#define KVP_DECODE_BATCH 64

uint32_t kvp_decode_lanes(const struct kvp_attn *attn, const struct kvp_attn_unit *unit);
size_t kvp_decode_state_bytes(const struct kvp_attn *attn, const struct kvp_attn_unit *unit);
cudaError_t kvp_decode_accumulate(struct kvp_cuda_queue *queue, const struct kvp_attn *attn,
				  const struct kvp_attn_piece *pieces, uint32_t nr_pieces);
cudaError_t kvp_decode_finish(struct kvp_cuda_queue *queue, const struct kvp_attn *attn,
			      const struct kvp_attn_unit *units, uint32_t nr_units);

#endif
