/* memory.h - device memory from a pool of our own, in stream order, so that nothing waits. */
#ifndef KVP_PAGER_CUDA_MEMORY_H
#define KVP_PAGER_CUDA_MEMORY_H

#include "pager/cuda/op.h"

cudaError_t kvp_pool_create(const struct kvp_device *device, cudaMemPool_t *out);

/* For the op's work from here on, and all that follows it. */
cudaError_t kvp_op_alloc(struct kvp_op *op, size_t len_bytes, void **out);

/* Gives the op its operands, once. They are its own until it ends. */
cudaError_t kvp_op_reserve(struct kvp_op *op, size_t len_bytes);

/* What an operand takes of them. */
static inline size_t kvp_operand_bytes(size_t len_bytes)
{
	return kvp_round_up(len_bytes, 16);
}

static inline void *kvp_op_operand(struct kvp_op *op, size_t len_bytes)
{
	char *operand = op->operands + op->operands_used_bytes;

	op->operands_used_bytes += kvp_operand_bytes(len_bytes);
	return operand;
}

/* These take the lock, with the device entered, and act after all work so far. */
void kvp_gpu_release(struct kvp_gpu *gpu, void *base);
void kvp_spare_return(struct kvp_gpu *gpu, struct kvp_spare *spare, void *base);
void kvp_spare_drop(struct kvp_gpu *gpu, struct kvp_spare *spare);

void kvp_gpu_enter_and_release(struct kvp_gpu *gpu, void *base);

/* Waits for all work, and gives what the pool has free back to the device. */
int kvp_gpu_trim(struct kvp_backend *backend);

int kvp_gpu_alloc(struct kvp_backend *backend, size_t len_bytes, void **out);
void kvp_gpu_free(struct kvp_backend *backend, void *base, size_t len_bytes, uint64_t fence);
int kvp_gpu_scratch_alloc(struct kvp_backend *backend, struct kvp_order *order, size_t len_bytes,
			  void **out);
void kvp_gpu_scratch_free(struct kvp_backend *backend, struct kvp_order *order, void *base);
int kvp_gpu_dma_alloc(struct kvp_backend *backend, size_t len_bytes, void **out);
void kvp_gpu_dma_free(struct kvp_backend *backend, void *base, size_t len_bytes);

#endif
