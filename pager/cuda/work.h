/* work.h - the hooks that launch kernels; see struct kvp_backend_ops. */
#ifndef KVP_PAGER_CUDA_WORK_H
#define KVP_PAGER_CUDA_WORK_H

#include "pager/backend.h"

int kvp_gpu_copy(struct kvp_backend *backend, struct kvp_order *order,
		 const struct kvp_copy *copies, uint32_t nr_copies);
int kvp_gpu_store(struct kvp_backend *backend, struct kvp_order *order,
		  const struct kvp_layout *layout, const struct kvp_page_io *ios, uint32_t nr_ios);
int kvp_gpu_load(struct kvp_backend *backend, struct kvp_order *order,
		 const struct kvp_layout *layout, const struct kvp_page_io *ios, uint32_t nr_ios);
int kvp_gpu_move(struct kvp_backend *backend, struct kvp_order *order,
		 const struct kvp_layout *layout, const struct kvp_move *moves, uint32_t nr_moves);

int kvp_gpu_accumulate(struct kvp_backend *backend, struct kvp_order *order,
		       const struct kvp_attn *attn, const struct kvp_executor *executor,
		       const struct kvp_attn_piece *pieces, const struct kvp_refresh *refreshes,
		       uint32_t nr_pieces);
int kvp_gpu_finish(struct kvp_backend *backend, struct kvp_order *order,
		   const struct kvp_attn *attn, const struct kvp_executor *executor,
		   const struct kvp_attn_unit *units, uint32_t nr_units);

int kvp_gpu_multiply(struct kvp_backend *backend, struct kvp_order *order,
		     const struct kvp_executor *executor, const struct kvp_product *product);
int kvp_gpu_turn(struct kvp_backend *backend, struct kvp_order *order,
		 const struct kvp_executor *executor, const struct kvp_turning *turning);
int kvp_gpu_merge(struct kvp_backend *backend, struct kvp_order *order,
		  const struct kvp_merger *merger);

#endif
