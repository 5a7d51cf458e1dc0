/* op.c - one hook's turn on the timeline. */
#include "pager/cuda/op.h"

#include "pager/cuda/blas.h"
#include "pager/cuda/memory.h"
#include "pager/cuda/upload.h"

static cudaError_t lock_with_room(struct kvp_op *op)
{
	struct kvp_gpu *gpu = op->gpu;

	for (;;) {
		uint64_t fence;
		cudaError_t error;

		pthread_mutex_lock(&gpu->lock);
		fence = gpu->ring.fences[(gpu->ring.part + op->size) % KVP_RING_PARTS];
		if (fence <= gpu->timeline.reached)
			return cudaSuccess;
		pthread_mutex_unlock(&gpu->lock);
		error = kvp_gpu_wait_if_behind(gpu, fence);
		if (error)
			return error;
	}
}

cudaError_t kvp_op_resume(struct kvp_op *op)
{
	cudaError_t error = lock_with_room(op);

	if (error)
		return error;
	error = kvp_timeline_join_locked(&op->gpu->timeline, &op->lane);
	if (error)
		pthread_mutex_unlock(&op->gpu->lock);
	op->is_running = !error;
	op->staged_bytes = 0;
	return error;
}

cudaError_t kvp_op_pause(struct kvp_op *op)
{
	cudaError_t error = kvp_timeline_mark_locked(&op->gpu->timeline, &op->lane);

	op->order->fence = op->gpu->timeline.last;
	op->is_running = false;
	pthread_mutex_unlock(&op->gpu->lock);
	return error;
}

cudaError_t kvp_op_yield(struct kvp_op *op)
{
	cudaError_t error = kvp_op_flush(op);

	if (!error)
		error = kvp_op_pause(op);
	return error ? error : kvp_op_resume(op);
}

cudaError_t kvp_op_begin(struct kvp_op *op, struct kvp_backend *backend, struct kvp_order *order,
			 enum kvp_op_size size)
{
	struct kvp_gpu *gpu = kvp_gpu_of(backend);
	cudaError_t error;

	memset(op, 0, offsetof(struct kvp_op, sends));
	op->gpu = gpu;
	op->order = order;
	op->size = size;
	error = kvp_device_enter(&gpu->device, &op->visit);
	if (!error)
		error = kvp_timeline_lane(&gpu->timeline, order, &op->lane);
	op->queue = (struct kvp_cuda_queue){
		.stream = op->lane.stream,
		.nr_multiprocessors = gpu->device.nr_multiprocessors,
		.upload = kvp_op_upload,
		.gemm = kvp_blas_gemm,
	};
	return error ? error : kvp_op_resume(op);
}

int kvp_op_end(struct kvp_op *op, cudaError_t error, const char *failed_to)
{
	if (op->is_running)
		error = kvp_first_failure(error, kvp_op_pause(op));
	if (op->operands)
		kvp_spare_return(op->gpu, &op->gpu->operands, op->operands);
	return kvp_device_leave(&op->gpu->device, &op->visit, error,
				op->blas_failed ? NULL : failed_to);
}
