/* memory.c - device memory from a pool of our own, in stream order, so that nothing waits. */
#include "pager/cuda/memory.h"

#include <stdio.h>

#define PHRASE_BYTES 64

cudaError_t kvp_pool_create(const struct kvp_device *device, cudaMemPool_t *out)
{
	struct cudaMemPoolProps properties = {
		.allocType = cudaMemAllocationTypePinned,
		.location = { cudaMemLocationTypeDevice, (int)device->index },
	};
	/* Otherwise every synchronization in the process unmaps what is free, which is slow. */
	uint64_t keep_bytes = UINT64_MAX;
	cudaError_t error = cudaMemPoolCreate(out, &properties);

	return error ? error :
		       cudaMemPoolSetAttribute(*out, cudaMemPoolAttrReleaseThreshold, &keep_bytes);
}

cudaError_t kvp_op_alloc(struct kvp_op *op, size_t len_bytes, void **out)
{
	void *base;
	cudaError_t error = cudaMallocFromPoolAsync(&base, kvp_max(len_bytes, 1), op->gpu->pool,
						    op->lane.stream);

	if (!error)
		*out = base;
	return error;
}

static void release_locked(struct kvp_gpu *gpu, void *base)
{
	kvp_insist(kvp_timeline_catch_up_locked(&gpu->timeline));
	cudaFreeAsync(base, gpu->timeline.stream);
}

void kvp_gpu_release(struct kvp_gpu *gpu, void *base)
{
	if (!base)
		return;
	pthread_mutex_lock(&gpu->lock);
	release_locked(gpu, base);
	pthread_mutex_unlock(&gpu->lock);
}

static bool lend_locked(struct kvp_spare *spare, size_t len_bytes, void **out)
{
	if (!spare->base || spare->is_lent || spare->len_bytes < len_bytes)
		return false;
	spare->is_lent = true;
	*out = spare->base;
	return true;
}

/* Lends the spare block, after replacing it if it is too small, or else gives another. */
static cudaError_t borrow(struct kvp_op *op, struct kvp_spare *spare, size_t len_bytes, void **out)
{
	cudaError_t error;

	if (lend_locked(spare, len_bytes, out))
		return cudaSuccess;
	if (spare->is_lent || len_bytes > spare->most_bytes)
		return kvp_op_alloc(op, len_bytes, out);
	if (spare->base)
		cudaFreeAsync(spare->base, op->lane.stream);
	spare->base = NULL;
	spare->len_bytes = len_bytes;
	error = kvp_op_alloc(op, len_bytes, &spare->base);
	lend_locked(spare, len_bytes, out);
	return error;
}

/* Returns whether @base was the spare block. */
static bool take_back(struct kvp_gpu *gpu, struct kvp_spare *spare, const void *base)
{
	bool is_spare;

	pthread_mutex_lock(&gpu->lock);
	is_spare = base == spare->base;
	spare->is_lent &= !is_spare;
	pthread_mutex_unlock(&gpu->lock);
	return is_spare;
}

void kvp_spare_return(struct kvp_gpu *gpu, struct kvp_spare *spare, void *base)
{
	if (!take_back(gpu, spare, base))
		kvp_gpu_release(gpu, base);
}

void kvp_spare_drop(struct kvp_gpu *gpu, struct kvp_spare *spare)
{
	pthread_mutex_lock(&gpu->lock);
	if (spare->base && !spare->is_lent)
		release_locked(gpu, spare->base);
	/* One that is lent is freed when it comes back. */
	spare->base = NULL;
	spare->is_lent = false;
	pthread_mutex_unlock(&gpu->lock);
}

cudaError_t kvp_op_reserve(struct kvp_op *op, size_t len_bytes)
{
	void *base = NULL;
	cudaError_t error =
		len_bytes ? borrow(op, &op->gpu->operands, len_bytes, &base) : cudaSuccess;

	op->operands = base;
	return error;
}

int kvp_gpu_trim(struct kvp_backend *backend)
{
	struct kvp_gpu *gpu = kvp_gpu_of(backend);
	struct kvp_visit visit;
	cudaError_t error = kvp_device_enter(&gpu->device, &visit);

	if (!error) {
		kvp_spare_drop(gpu, &gpu->scratch);
		error = kvp_gpu_wait(gpu, KVP_FENCE_ALL);
	}
	/* The pool counts a block as free only once the host has seen its release. */
	if (!error)
		error = cudaStreamSynchronize(gpu->timeline.stream);
	if (!error)
		error = cudaMemPoolTrimTo(gpu->pool, 0);
	return kvp_device_leave(&gpu->device, &visit, error, "finish its work");
}

static const char *allocating(char *phrase, size_t len_bytes, const char *what)
{
	snprintf(phrase, PHRASE_BYTES, "allocate %s %s", kvp_size_format(len_bytes).text, what);
	return phrase;
}

void kvp_gpu_enter_and_release(struct kvp_gpu *gpu, void *base)
{
	struct kvp_visit visit;

	kvp_device_enter(&gpu->device, &visit);
	kvp_gpu_release(gpu, base);
	kvp_device_leave(&gpu->device, &visit, cudaSuccess, NULL);
}

void kvp_gpu_free(struct kvp_backend *backend, void *base, size_t len_bytes, uint64_t fence)
{
	(void)len_bytes, (void)fence;
	kvp_gpu_enter_and_release(kvp_gpu_of(backend), (char *)base - KVP_GAP_BYTES);
}

int kvp_gpu_alloc(struct kvp_backend *backend, size_t len_bytes, void **out)
{
	struct kvp_order order = { .queue = KVP_QUEUE_COMPUTE };
	char phrase[PHRASE_BYTES];
	void *base = NULL;
	struct kvp_op op;
	cudaError_t error = kvp_op_begin(&op, backend, &order, KVP_OP_SMALL);
	int err;

	if (!error)
		error = kvp_op_alloc(&op, KVP_GAP_BYTES + len_bytes, &base);
	if (!error)
		op.gpu->arena_fence = op.gpu->timeline.last + 1;
	err = kvp_op_end(&op, error, allocating(phrase, len_bytes, "for frames"));
	if (!err)
		*out = (char *)base + KVP_GAP_BYTES;
	else if (base)
		kvp_gpu_enter_and_release(op.gpu, base);
	return err;
}

int kvp_gpu_scratch_alloc(struct kvp_backend *backend, struct kvp_order *order, size_t len_bytes,
			  void **out)
{
	struct kvp_gpu *gpu = kvp_gpu_of(backend);
	char phrase[PHRASE_BYTES];
	void *base = NULL;
	cudaError_t error;
	struct kvp_op op;
	bool has_spare;
	int err;

	pthread_mutex_lock(&gpu->lock);
	has_spare = lend_locked(&gpu->scratch, len_bytes, out);
	pthread_mutex_unlock(&gpu->lock);
	if (has_spare)
		return 0;
	error = kvp_op_begin(&op, backend, order, KVP_OP_SMALL);
	if (!error)
		error = borrow(&op, &gpu->scratch, len_bytes, &base);
	err = kvp_op_end(&op, error, allocating(phrase, len_bytes, "of scratch"));
	if (!err)
		*out = base;
	else if (base)
		kvp_gpu_scratch_free(backend, order, base);
	return err;
}

void kvp_gpu_scratch_free(struct kvp_backend *backend, struct kvp_order *order, void *base)
{
	struct kvp_gpu *gpu = kvp_gpu_of(backend);

	(void)order;
	if (!take_back(gpu, &gpu->scratch, base))
		kvp_gpu_enter_and_release(gpu, base);
}

int kvp_gpu_dma_alloc(struct kvp_backend *backend, size_t len_bytes, void **out)
{
	const struct kvp_device *device = &kvp_gpu_of(backend)->device;
	char phrase[PHRASE_BYTES];
	struct kvp_visit visit;
	cudaError_t error = kvp_device_enter(device, &visit);

	if (!error)
		error = kvp_pinned_alloc(len_bytes, out);
	return kvp_device_leave(device, &visit, error,
				allocating(phrase, len_bytes, "of page-locked RAM"));
}

void kvp_gpu_dma_free(struct kvp_backend *backend, void *base, size_t len_bytes)
{
	const struct kvp_device *device = &kvp_gpu_of(backend)->device;
	struct kvp_visit visit;

	kvp_device_enter(device, &visit);
	kvp_pinned_free(base, len_bytes);
	kvp_device_leave(device, &visit, cudaSuccess, NULL);
}
