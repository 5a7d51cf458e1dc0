/* upload.c - bring host data to the device through the ring. */
#include "pager/cuda/upload.h"

#define RING_ALIGN 16

static cudaError_t enter_next_part(struct kvp_gpu *gpu)
{
	struct kvp_ring *ring = &gpu->ring;
	uint32_t next = (ring->part + 1) % KVP_RING_PARTS;
	cudaError_t error;

	if (ring->fences[next] > gpu->timeline.last)
		return cudaErrorMemoryAllocation;
	/* This waits only for a launcher that has uploaded more than its op had room for. */
	error = kvp_gpu_wait_if_behind(gpu, ring->fences[next]);
	if (error)
		return error;
	ring->part = next;
	ring->used_bytes = 0;
	return cudaSuccess;
}

static cudaError_t take(struct kvp_gpu *gpu, size_t len_bytes, void **out)
{
	struct kvp_ring *ring = &gpu->ring;
	cudaError_t error = cudaSuccess;

	if (len_bytes > KVP_STAGE_BYTES)
		return cudaErrorInvalidValue;
	if (ring->used_bytes + len_bytes > KVP_RING_PART_BYTES)
		error = enter_next_part(gpu);
	if (error)
		return error;
	*out = ring->base + ring->part * KVP_RING_PART_BYTES + ring->used_bytes;
	ring->used_bytes += kvp_round_up(len_bytes, RING_ALIGN);
	ring->fences[ring->part] = gpu->timeline.last + 1;
	return cudaSuccess;
}

cudaError_t kvp_op_upload(struct kvp_cuda_queue *queue, const void *data, size_t len_bytes,
			  const void **out)
{
	struct kvp_gpu *gpu = container_of(queue, struct kvp_op, queue)->gpu;
	void *staged;
	cudaError_t error = take(gpu, len_bytes, &staged);

	if (error)
		return error;
	memcpy(staged, data, len_bytes);
	*out = gpu->ring.inbox;
	return kvp_deliver(queue, gpu->ring.inbox, staged, len_bytes);
}

cudaError_t kvp_op_flush(struct kvp_op *op)
{
	uint32_t nr_sends = op->nr_sends;

	op->nr_sends = 0;
	return nr_sends ? kvp_cuda_copy(&op->queue, op->sends, nr_sends, 0) : cudaSuccess;
}

/* For one more send. The list is counted too, since the launcher may upload it. */
static cudaError_t make_room(struct kvp_op *op, size_t len_bytes)
{
	size_t cost_bytes = kvp_round_up(len_bytes, RING_ALIGN) + sizeof(struct kvp_copy);
	cudaError_t error = cudaSuccess;

	if (op->staged_bytes + cost_bytes > KVP_RING_PART_BYTES)
		error = kvp_op_yield(op);
	else if (op->nr_sends == KVP_OP_MAX_SENDS)
		error = kvp_op_flush(op);
	op->staged_bytes += cost_bytes;
	return error;
}

cudaError_t kvp_op_stage(struct kvp_op *op, size_t len_bytes, void **out)
{
	cudaError_t error = make_room(op, len_bytes);

	return error ? error : take(op->gpu, len_bytes, out);
}

static void add_send(struct kvp_op *op, struct kvp_copy copy)
{
	if (!op->nr_sends || !kvp_copy_join(&op->sends[op->nr_sends - 1], &copy))
		op->sends[op->nr_sends++] = copy;
}

cudaError_t kvp_op_post(struct kvp_op *op, void *to, size_t len_bytes, void **out)
{
	cudaError_t error = kvp_op_stage(op, len_bytes, out);

	if (!error)
		add_send(op, (struct kvp_copy){ to, *out, len_bytes });
	return error;
}

cudaError_t kvp_op_send(struct kvp_op *op, void *to, const void *from, size_t len_bytes)
{
	cudaError_t error = cudaSuccess;

	if (!from && len_bytes) {
		error = make_room(op, 0);
		if (!error)
			add_send(op, (struct kvp_copy){ to, NULL, len_bytes });
		return error;
	}
	for (size_t done = 0; !error && done < len_bytes; done += KVP_STAGE_BYTES) {
		size_t part_bytes = kvp_min(len_bytes - done, KVP_STAGE_BYTES);
		void *staged;

		error = kvp_op_post(op, (char *)to + done, part_bytes, &staged);
		if (!error)
			memcpy(staged, (const char *)from + done, part_bytes);
	}
	return error;
}
