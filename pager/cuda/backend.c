/* backend.c - the CUDA plug-in: open and close a backend. */
#include <errno.h>
#include <stdlib.h>

#include "pager/cuda/blas.h"
#include "pager/cuda/guest.h"
#include "pager/cuda/memory.h"
#include "pager/cuda/tables.h"
#include "pager/cuda/transfer.h"
#include "pager/cuda/work.h"
#include "pager/kvpager.h"

/* Enough for a decode's; a prefill with rows in host memory can afford an allocation. */
#define SPARE_OPERAND_BYTES (256 * KIB)

static int gpu_wait(struct kvp_backend *backend, uint64_t fence)
{
	struct kvp_gpu *gpu = kvp_gpu_of(backend);
	struct kvp_visit visit;

	if (fence == KVP_FENCE_ALL)
		return kvp_gpu_trim(backend);
	if (fence <= gpu->timeline.reached)
		return 0;
	kvp_device_enter(&gpu->device, &visit);
	return kvp_device_leave(&gpu->device, &visit, kvp_gpu_wait(gpu, fence), "finish its work");
}

static bool gpu_is_reached(struct kvp_backend *backend, uint64_t fence)
{
	struct kvp_gpu *gpu = kvp_gpu_of(backend);
	struct kvp_visit visit;

	if (fence <= gpu->timeline.reached)
		return true;
	kvp_device_enter(&gpu->device, &visit);
	return !kvp_device_leave(&gpu->device, &visit, kvp_timeline_query(&gpu->timeline, fence),
				 NULL);
}

static void gpu_count(struct kvp_backend *backend, struct kvp_backend_counters *out)
{
	const struct kvp_gpu *gpu = kvp_gpu_of(backend);

	*out = (struct kvp_backend_counters){
		.host_syncs = gpu->host_syncs,
		.table_upload_bytes = gpu->table_upload_bytes,
	};
}

/* Also of one that is half open. */
static void gpu_destroy(struct kvp_backend *backend)
{
	struct kvp_gpu *gpu = kvp_gpu_of(backend);
	struct kvp_visit visit;

	kvp_device_enter(&gpu->device, &visit);
	kvp_gpu_wait(gpu, KVP_FENCE_ALL);
	for (size_t i = 0; i < KVP_NR_DIRECTIONS; i++)
		kvp_channel_close(gpu, gpu->channels[i]);
	kvp_blas_close(gpu);
	kvp_spare_drop(gpu, &gpu->scratch);
	kvp_spare_drop(gpu, &gpu->operands);
	kvp_gpu_release(gpu, gpu->ring.inbox);
	if (gpu->timeline.stream)
		kvp_insist(cudaStreamSynchronize(gpu->timeline.stream));
	if (gpu->pool)
		cudaMemPoolDestroy(gpu->pool);
	kvp_pinned_free(gpu->ring.base, KVP_RING_BYTES);
	kvp_pinned_free(gpu->outbox.base, KVP_OUTBOX_BYTES);
	kvp_timeline_close(&gpu->timeline);
	kvp_device_leave(&gpu->device, &visit, cudaSuccess, NULL);
	pthread_mutex_destroy(&gpu->outbox.lock);
	pthread_mutex_destroy(&gpu->lock);
	free(gpu);
}

static const struct kvp_backend_ops gpu_ops = {
	.alloc = kvp_gpu_alloc,
	.free = kvp_gpu_free,
	.copy = kvp_gpu_copy,
	.store = kvp_gpu_store,
	.load = kvp_gpu_load,
	.move = kvp_gpu_move,
	.lanes = kvp_cuda_lanes,
	.state_bytes = kvp_cuda_state_bytes,
	.accumulate = kvp_gpu_accumulate,
	.finish = kvp_gpu_finish,
	.multiply = kvp_gpu_multiply,
	.turn = kvp_gpu_turn,
	.merge = kvp_gpu_merge,
	.wait = gpu_wait,
	.destroy = gpu_destroy,
	.is_reached = gpu_is_reached,
	.scratch_alloc = kvp_gpu_scratch_alloc,
	.scratch_free = kvp_gpu_scratch_free,
	.forget = kvp_gpu_forget,
	.dma_alloc = kvp_gpu_dma_alloc,
	.dma_free = kvp_gpu_dma_free,
	.start_transfer = kvp_gpu_start_transfer,
	.wait_transfer = kvp_gpu_wait_transfer,
	.count = gpu_count,
};

static int create_parts(struct kvp_gpu *gpu)
{
	size_t free_bytes = 0, total_bytes;
	struct kvp_visit visit;
	cudaError_t error = kvp_device_enter(&gpu->device, &visit);

	if (!error)
		error = cudaMemGetInfo(&free_bytes, &total_bytes);
	gpu->backend.free_bytes = free_bytes;
	if (!error)
		error = kvp_timeline_open(&gpu->timeline);
	if (!error)
		error = kvp_pool_create(&gpu->device, &gpu->pool);
	if (!error)
		error = kvp_pinned_alloc(KVP_RING_BYTES, (void **)&gpu->ring.base);
	if (!error)
		error = kvp_pinned_alloc(KVP_OUTBOX_BYTES, (void **)&gpu->outbox.base);
	return kvp_device_leave(&gpu->device, &visit, error, "open a backend");
}

static int allocate_parts(struct kvp_gpu *gpu)
{
	struct kvp_order order = { .queue = KVP_QUEUE_COMPUTE };
	struct kvp_op op;
	cudaError_t error = kvp_op_begin(&op, &gpu->backend, &order, KVP_OP_SMALL);

	if (!error)
		error = kvp_op_alloc(&op, KVP_CUDA_UPLOAD_BYTES, &gpu->ring.inbox);
	for (size_t i = 0; !error && i < KVP_NR_DIRECTIONS; i++)
		error = kvp_channel_open(&op, &gpu->channels[i]);
	gpu->arena_fence = gpu->timeline.last + 1;
	return kvp_op_end(&op, error, "open a backend");
}

static int gpu_open(uint32_t index, kvp_error_fn *set_error, struct kvp_backend **out)
{
	struct kvp_device device;
	struct kvp_gpu *gpu;
	int err = kvp_device_find(&device, index, set_error);

	if (err)
		return err;
	gpu = calloc(1, sizeof(*gpu));
	if (!gpu) {
		set_error("out of memory for the backend");
		return -ENOMEM;
	}
	gpu->backend = (struct kvp_backend){ .ops = &gpu_ops, .kernel_name = "cuda" };
	gpu->device = device;
	gpu->scratch.most_bytes = SIZE_MAX;
	gpu->operands.most_bytes = SPARE_OPERAND_BYTES;
	pthread_mutex_init(&gpu->lock, NULL);
	pthread_mutex_init(&gpu->outbox.lock, NULL);
	err = create_parts(gpu);
	if (!err)
		err = allocate_parts(gpu);
	if (err)
		gpu_destroy(&gpu->backend);
	else
		*out = &gpu->backend;
	return err;
}

KVP_API const struct kvp_plugin kvp_plugin = {
	.abi = KVP_PLUGIN_ABI,
	.version = KVP_VERSION,
	.open = gpu_open,
	.guest = &kvp_cuda_guest_ops,
};
