/*
 * op.h - one hook's turn on the timeline.
 *
 *	error = kvp_op_begin(&op, ...);
 *	if (!error)
 *		error = launch(&op.queue, ...);
 *	return kvp_op_end(&op, error, "launch");
 *
 * In between it holds gpu->lock, except where it pauses. Other operations may
 * run during a pause, so what must outlast one is in the op's own operands.
 */
#ifndef KVP_PAGER_CUDA_OP_H
#define KVP_PAGER_CUDA_OP_H

#include "pager/cuda/timeline.h"

#define KVP_OP_MAX_SENDS 512

/* How many parts of the ring must be free before an op starts. */
enum kvp_op_size {
	/* May be under the pager's lock. It finds the room that the others wait for. */
	KVP_OP_SMALL = 1,
	/* Up to a part of staged data, which may straddle two, and a part for its launchers. */
	KVP_OP_STAGING = 3,
};

struct kvp_op {
	struct kvp_cuda_queue queue;
	struct kvp_gpu *gpu;
	struct kvp_order *order;
	enum kvp_op_size size;
	struct kvp_visit visit;
	struct kvp_lane lane;
	bool is_running; /* it holds the lock */
	bool blas_failed; /* and the message is set */

	char *operands; /* on the device */
	size_t operands_used_bytes;
	size_t staged_bytes; /* since it last paused */
	uint32_t nr_sends;
	struct kvp_copy sends[KVP_OP_MAX_SENDS];
};

/* kvp_op_end() must follow, even after a failure. */
cudaError_t kvp_op_begin(struct kvp_op *op, struct kvp_backend *backend, struct kvp_order *order,
			 enum kvp_op_size size);
int kvp_op_end(struct kvp_op *op, cudaError_t error, const char *failed_to);

/* Moves the order's fence and drops the lock. Sends must have been flushed. */
cudaError_t kvp_op_pause(struct kvp_op *op);
cudaError_t kvp_op_resume(struct kvp_op *op);

/* Flushes, pauses and resumes, which makes room in the ring again. */
cudaError_t kvp_op_yield(struct kvp_op *op);

#endif
