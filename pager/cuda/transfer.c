/*
 * transfer.c - move pages between the device and page-locked RAM, beside the timeline.
 *
 * Each direction is a channel with a stream of its own. One thread uses it, so
 * it needs no lock, and it reads the timeline without taking that one.
 */
#include "pager/cuda/transfer.h"

#include <stdlib.h>

#include "pager/cuda/memory.h"
#include "pager/cuda/upload.h"

/* The copy engine spends about 0.5 us on each piece, so a kernel gathers the smaller ones. */
#define ENGINE_MIN_BYTES (32 * KIB)
/* Enough to fill the link, and few enough to leave the device to attention. */
#define GATHER_BLOCKS 12

#define LISTS_BYTES ((size_t)KVP_MAX_TRANSFERS * KVP_CUDA_UPLOAD_BYTES)

struct kvp_channel {
	struct kvp_cuda_queue queue;
	cudaEvent_t ends[KVP_MAX_TRANSFERS];
	uint64_t nr_started;
	uint64_t nr_ended;

	char *lists; /* page-locked [KVP_MAX_TRANSFERS][KVP_CUDA_UPLOAD_BYTES] */
	size_t list_bytes; /* used, of the transfer that is starting */
	void *inbox; /* on the device */

	/* That transfer's pieces, by who copies them. */
	uint32_t nr_small;
	uint32_t nr_large;
	struct kvp_copy small[KVP_MAX_TRANSFER_COPIES];
	void *to[KVP_MAX_TRANSFER_COPIES];
	const void *from[KVP_MAX_TRANSFER_COPIES];
	size_t len_bytes[KVP_MAX_TRANSFER_COPIES];
};

static cudaError_t upload_list(struct kvp_cuda_queue *queue, const void *data, size_t len_bytes,
			       const void **out)
{
	struct kvp_channel *channel = container_of(queue, struct kvp_channel, queue);
	char *staged = channel->lists +
		       channel->nr_started % KVP_MAX_TRANSFERS * KVP_CUDA_UPLOAD_BYTES +
		       channel->list_bytes;

	if (channel->list_bytes + len_bytes > KVP_CUDA_UPLOAD_BYTES)
		return cudaErrorInvalidValue;
	memcpy(staged, data, len_bytes);
	channel->list_bytes += len_bytes;
	*out = channel->inbox;
	return kvp_deliver(queue, channel->inbox, staged, len_bytes);
}

cudaError_t kvp_channel_open(struct kvp_op *op, struct kvp_channel **out)
{
	struct kvp_channel *channel = *out = calloc(1, sizeof(*channel));
	int lowest, highest;
	cudaError_t error;

	if (!channel)
		return cudaErrorMemoryAllocation;
	channel->queue.nr_multiprocessors = op->queue.nr_multiprocessors;
	channel->queue.upload = upload_list;
	/* A gather's few blocks must not queue behind all those of a large kernel. */
	error = cudaDeviceGetStreamPriorityRange(&lowest, &highest);
	if (!error)
		error = cudaStreamCreateWithPriority(&channel->queue.stream, cudaStreamNonBlocking,
						     highest);
	for (size_t i = 0; !error && i < KVP_MAX_TRANSFERS; i++)
		error = kvp_event_create(&channel->ends[i]);
	if (!error)
		error = kvp_pinned_alloc(LISTS_BYTES, (void **)&channel->lists);
	return error ? error : kvp_op_alloc(op, KVP_CUDA_UPLOAD_BYTES, &channel->inbox);
}

void kvp_channel_close(struct kvp_gpu *gpu, struct kvp_channel *channel)
{
	if (!channel)
		return;
	if (channel->queue.stream) {
		kvp_insist(cudaStreamSynchronize(channel->queue.stream));
		cudaStreamDestroy(channel->queue.stream);
	}
	for (size_t i = 0; i < KVP_MAX_TRANSFERS; i++)
		if (channel->ends[i])
			cudaEventDestroy(channel->ends[i]);
	kvp_pinned_free(channel->lists, LISTS_BYTES);
	kvp_gpu_release(gpu, channel->inbox);
	free(channel);
}

static void add_piece(struct kvp_channel *channel, const struct kvp_copy *piece)
{
	if (piece->len_bytes < ENGINE_MIN_BYTES || !piece->from) {
		channel->small[channel->nr_small] = *piece;
		channel->nr_small += piece->len_bytes != 0;
		return;
	}
	channel->to[channel->nr_large] = piece->to;
	channel->from[channel->nr_large] = piece->from;
	channel->len_bytes[channel->nr_large++] = piece->len_bytes;
}

static void sort_pieces(struct kvp_channel *channel, const struct kvp_copy *copies,
			uint32_t nr_copies)
{
	channel->nr_small = channel->nr_large = 0;
	channel->list_bytes = 0;
	for (uint32_t i = 0; i < nr_copies;) {
		struct kvp_copy piece = copies[i++];

		while (i < nr_copies && kvp_copy_join(&piece, &copies[i]))
			i++;
		add_piece(channel, &piece);
	}
}

static cudaError_t copy_large(struct kvp_channel *channel, enum kvp_direction direction)
{
	enum cudaMemcpyKind kind =
		direction == KVP_TO_DEVICE ? cudaMemcpyHostToDevice : cudaMemcpyDeviceToHost;
	cudaError_t error = cudaSuccess;

#if CUDART_VERSION >= 13000
	struct cudaMemcpyAttributes attributes = { .srcAccessOrder =
							   cudaMemcpySrcAccessOrderStream };
	size_t first = 0;

	if (channel->nr_large > 1)
		return cudaMemcpyBatchAsync(channel->to, channel->from, channel->len_bytes,
					    channel->nr_large, &attributes, &first, 1,
					    channel->queue.stream);
#endif
	for (uint32_t i = 0; !error && i < channel->nr_large; i++)
		error = cudaMemcpyAsync(channel->to[i], channel->from[i], channel->len_bytes[i],
					kind, channel->queue.stream);
	return error;
}

static cudaError_t start(struct kvp_gpu *gpu, enum kvp_direction direction, uint64_t fence)
{
	struct kvp_channel *channel = gpu->channels[direction];
	cudaStream_t stream = channel->queue.stream;
	/* A frame exists only once its arena's allocation has run. */
	cudaError_t error =
		kvp_timeline_follow(&gpu->timeline, stream, kvp_max(fence, gpu->arena_fence));

	if (!error)
		error = copy_large(channel, direction);
	if (!error && channel->nr_small)
		error = kvp_cuda_copy(&channel->queue, channel->small, channel->nr_small,
				      GATHER_BLOCKS);
	if (!error)
		error = cudaEventRecord(channel->ends[channel->nr_started % KVP_MAX_TRANSFERS],
					stream);
	if (error)
		cudaStreamSynchronize(stream);
	else
		channel->nr_started++;
	return error;
}

static const char *purpose(enum kvp_direction direction)
{
	return direction == KVP_TO_DEVICE ? "copy pages from RAM" : "copy pages to RAM";
}

int kvp_gpu_start_transfer(struct kvp_backend *backend, enum kvp_direction direction,
			   uint64_t fence, const struct kvp_copy *copies, uint32_t nr_copies)
{
	struct kvp_gpu *gpu = kvp_gpu_of(backend);
	struct kvp_channel *channel = gpu->channels[direction];
	struct kvp_visit visit;
	cudaError_t error = kvp_device_enter(&gpu->device, &visit);

	if (nr_copies > KVP_MAX_TRANSFER_COPIES ||
	    channel->nr_started - channel->nr_ended == KVP_MAX_TRANSFERS)
		error = cudaErrorInvalidValue;
	if (!error) {
		sort_pieces(channel, copies, nr_copies);
		error = start(gpu, direction, fence);
	}
	return kvp_device_leave(&gpu->device, &visit, error, purpose(direction));
}

int kvp_gpu_wait_transfer(struct kvp_backend *backend, enum kvp_direction direction)
{
	struct kvp_gpu *gpu = kvp_gpu_of(backend);
	struct kvp_channel *channel = gpu->channels[direction];
	cudaError_t error = cudaErrorInvalidValue;
	struct kvp_visit visit;

	kvp_device_enter(&gpu->device, &visit);
	if (channel->nr_ended < channel->nr_started)
		error = kvp_event_wait(channel->ends[channel->nr_ended++ % KVP_MAX_TRANSFERS]);
	return kvp_device_leave(&gpu->device, &visit, error, purpose(direction));
}
