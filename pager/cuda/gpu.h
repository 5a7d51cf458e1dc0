/*
 * gpu.h - the state of the CUDA backend.
 *
 * Invariants:
 *  G1. Work is strictly serial, whichever streams it is on. A buffer on the device
 *      can therefore go from one operation to the next without any wait.
 *  G2. Fence f is events[f % KVP_NR_EVENTS], until a later fence takes that event.
 *  G3. A part of the ring is written again only once its fence is reached.
 *  G4. A caller's stream is used only during the call that brought it.
 *
 * Lock order: the pager's lock or outbox.lock, then gpu->lock. Since the pager's
 * lock may be waiting for it, gpu->lock is not held across a wait for the device,
 * except after a failure. A launch may still block while the driver's queue is full.
 */
#ifndef KVP_PAGER_CUDA_GPU_H
#define KVP_PAGER_CUDA_GPU_H

#include <stdatomic.h>

#include "kernels/cuda/launch.h"
#include "pager/cuda/device.h"

/* As many as the launches that a driver lets the host run ahead by. */
#define KVP_NR_EVENTS 1024

#define KVP_RING_PARTS 16
#define KVP_RING_PART_BYTES (512 * KIB)
#define KVP_RING_BYTES (KVP_RING_PARTS * KVP_RING_PART_BYTES)
#define KVP_OUTBOX_BYTES MIB

struct kvp_timeline {
	cudaStream_t stream; /* for work that is not a caller's */
	uint64_t stream_fence; /* what that stream is known to come after */
	bool ends_on_caller;
	unsigned long long caller_id; /* a handle could name a new stream by now */

	/* These are read without the lock. */
	_Atomic uint64_t last;
	_Atomic uint64_t reached; /* as far as anyone has seen */
	cudaEvent_t events[KVP_NR_EVENTS]; /* each is created before its first fence */
};

/* Page-locked memory for all that goes to the device. */
struct kvp_ring {
	char *base;
	uint32_t part;
	size_t used_bytes; /* of that part */
	uint64_t fences[KVP_RING_PARTS];
	void *inbox; /* on the device, for the launchers' uploads */
};

/* A block that is kept between calls, to spare each of them an allocation. */
struct kvp_spare {
	void *base;
	size_t len_bytes;
	size_t most_bytes; /* a larger block is not kept */
	bool is_lent;
};

struct kvp_outbox {
	pthread_mutex_t lock;
	char *base; /* page-locked */
};

struct kvp_blas;
struct kvp_channel;

struct kvp_gpu {
	struct kvp_backend backend;
	struct kvp_device device;
	cudaMemPool_t pool;
	struct kvp_outbox outbox;
	struct kvp_channel *channels[KVP_NR_DIRECTIONS];

	_Atomic uint64_t arena_fence; /* of the latest arena's allocation */
	_Atomic uint64_t host_syncs;
	_Atomic uint64_t table_upload_bytes;

	pthread_mutex_t lock; /* the rest, and the copies of scales */
	struct kvp_timeline timeline;
	struct kvp_ring ring;
	struct kvp_spare scratch;
	struct kvp_spare operands;
	struct kvp_blas *blas; /* NULL until the first product */
};

static inline struct kvp_gpu *kvp_gpu_of(struct kvp_backend *backend)
{
	return container_of(backend, struct kvp_gpu, backend);
}

#endif
