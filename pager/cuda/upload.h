/*
 * upload.h - bring host data to the device through the ring.
 *
 * A send is staged at once, and arrives with the next flush: one launch that
 * scatters all of them straight from the ring. Whatever stages may yield.
 */
#ifndef KVP_PAGER_CUDA_UPLOAD_H
#define KVP_PAGER_CUDA_UPLOAD_H

#include "pager/cuda/op.h"

/* The most that is staged in one piece. */
#define KVP_STAGE_BYTES KVP_CUDA_UPLOAD_BYTES

/* By a kernel: on the copy engine, a few bytes would queue behind megabytes of pages. */
static inline cudaError_t kvp_deliver(struct kvp_cuda_queue *queue, void *to, const void *staged,
				      size_t len_bytes)
{
	return kvp_cuda_copy(queue, &(struct kvp_copy){ to, staged, len_bytes }, 1, 0);
}

/* As struct kvp_cuda_queue has it, for the queue of an op. */
cudaError_t kvp_op_upload(struct kvp_cuda_queue *queue, const void *data, size_t len_bytes,
			  const void **out);

/* Room in the ring, for work that is queued before the op next stages or pauses. */
cudaError_t kvp_op_stage(struct kvp_op *op, size_t len_bytes, void **out);

/* The same, bound for @to. The caller fills it. */
cudaError_t kvp_op_post(struct kvp_op *op, void *to, size_t len_bytes, void **out);

/* Of any length. @from NULL sends zeros. */
cudaError_t kvp_op_send(struct kvp_op *op, void *to, const void *from, size_t len_bytes);

cudaError_t kvp_op_flush(struct kvp_op *op);

#endif
