/*
 * backend.h - the seam between paging and the memory that pages live in.
 *
 * The pager never dereferences a frame. It asks a backend, which may run the
 * work later. Fences are points on one timeline per backend: a fence is reached
 * when all work up to it has run, so the larger of two stands for both, and 0
 * is always reached.
 *
 * Work can reach frames, scratch, a caller's device memory, and DMA memory:
 * host memory from dma_alloc(). Only rows may be in other host memory, when they
 * are not on_device, and a hook that writes such rows may wait for its work.
 *
 * Every hook may be called from several threads at once. Arguments, and host
 * rows that are only read, are consumed before the hook returns; all other memory
 * must stay valid until the fence. A hook that fails may have queued a part of
 * its work, and has then moved the fence.
 */
#ifndef KVP_PAGER_BACKEND_H
#define KVP_PAGER_BACKEND_H

#include "kernels/algebra.h"
#include "kernels/attention.h"
#include "kernels/copy.h"

/* Later than everything submitted so far. */
#define KVP_FENCE_ALL UINT64_MAX

/* Nothing but fences orders work between queues. */
enum kvp_queue {
	KVP_QUEUE_COMPUTE,
	KVP_QUEUE_TRANSFER,
	KVP_QUEUE_CALLER, /* after what the caller's stream holds, and before what it gets next */
	KVP_NR_QUEUES,
};

/* Work starts on @queue once @fence is reached, and moves @fence to its own end. */
struct kvp_order {
	enum kvp_queue queue;
	uint64_t fence;
	void *stream; /* the caller's; NULL is the device's default one */
};

/* The entries [first, end) of a table. */
struct kvp_span {
	uint32_t first;
	uint32_t end;
};

#define KVP_MAX_SPANS 4

/*
 * Keeps a device's copy of a table up to date. Of a piece's entries, with their
 * extras, positions and shifts, only those in @stale differ from the copy.
 */
struct kvp_refresh {
	void **copy; /* the backend's handle, until forget(); NULL before it has one */
	uint32_t nr_entries; /* in the whole table */
	uint32_t nr_stale;
	struct kvp_span stale[KVP_MAX_SPANS]; /* rising, apart, and within the piece */
};

enum kvp_direction {
	KVP_TO_DEVICE,
	KVP_TO_HOST,
	KVP_NR_DIRECTIONS,
};

/* Since the backend was opened. */
struct kvp_backend_counters {
	uint64_t host_syncs; /* hooks but wait_transfer() that had to wait for the device */
	uint64_t table_upload_bytes; /* of entries and scales */
};

struct kvp_backend;

struct kvp_backend_ops {
	/*
	 * Memory for an arena, aligned to 4 KiB in the host and 256 bytes in a device.
	 * It is ready for later work and transfers, and for others after a wait for all.
	 * Called under the pager's lock, as are the next two.
	 */
	int (*alloc)(struct kvp_backend *backend, size_t len_bytes, void **out);
	/* Gives it back once @fence is reached. */
	void (*free)(struct kvp_backend *backend, void *base, size_t len_bytes, uint64_t fence);
	/* No two of the copies overlap. */
	int (*copy)(struct kvp_backend *backend, struct kvp_order *order,
		    const struct kvp_copy *copies, uint32_t nr_copies);

	/* No two of the @ios write the same page. */
	int (*store)(struct kvp_backend *backend, struct kvp_order *order,
		     const struct kvp_layout *layout, const struct kvp_page_io *ios,
		     uint32_t nr_ios);
	int (*load)(struct kvp_backend *backend, struct kvp_order *order,
		    const struct kvp_layout *layout, const struct kvp_page_io *ios,
		    uint32_t nr_ios);
	/* As kvp_page_move(). Moves into one page are neighbours, and none reads such a page. */
	int (*move)(struct kvp_backend *backend, struct kvp_order *order,
		    const struct kvp_layout *layout, const struct kvp_move *moves,
		    uint32_t nr_moves);

	/* As kvp_attn_lanes() and so on. These two do no work and take no lock. */
	uint32_t (*lanes)(const struct kvp_attn *attn, const struct kvp_attn_unit *unit,
			  uint32_t nr_threads);
	size_t (*state_bytes)(const struct kvp_attn *attn, const struct kvp_attn_unit *unit);
	/* @refreshes has one for each piece, or is NULL in host memory. */
	int (*accumulate)(struct kvp_backend *backend, struct kvp_order *order,
			  const struct kvp_attn *attn, const struct kvp_executor *executor,
			  const struct kvp_attn_piece *pieces, const struct kvp_refresh *refreshes,
			  uint32_t nr_pieces);
	/* A unit's log-sum-exp and masses are on the device if its output is. */
	int (*finish)(struct kvp_backend *backend, struct kvp_order *order,
		      const struct kvp_attn *attn, const struct kvp_executor *executor,
		      const struct kvp_attn_unit *units, uint32_t nr_units);

	/* As kvp_rows_multiply() and so on. */
	int (*multiply)(struct kvp_backend *backend, struct kvp_order *order,
			const struct kvp_executor *executor, const struct kvp_product *product);
	int (*turn)(struct kvp_backend *backend, struct kvp_order *order,
		    const struct kvp_executor *executor, const struct kvp_turning *turning);
	int (*merge)(struct kvp_backend *backend, struct kvp_order *order,
		     const struct kvp_merger *merger);

	/*
	 * Blocks until @fence is reached. Never called under the pager's lock. Only
	 * KVP_FENCE_ALL is sure to return freed memory to a device, which is slow.
	 */
	int (*wait)(struct kvp_backend *backend, uint64_t fence);
	/* Runs what is left first. */
	void (*destroy)(struct kvp_backend *backend);

	/* The rest are for devices only. None blocks, unless it says so. */

	/* Whether wait() would return 0 at once. */
	bool (*is_reached)(struct kvp_backend *backend, uint64_t fence);
	/* For units' state: aligned as an arena, and for the work that follows @order. */
	int (*scratch_alloc)(struct kvp_backend *backend, struct kvp_order *order, size_t len_bytes,
			     void **out);
	void (*scratch_free)(struct kvp_backend *backend, struct kvp_order *order, void *base);
	/* Frees a copy of a table or of scales, after all work so far. Under the pager's lock. */
	void (*forget)(struct kvp_backend *backend, void *copy);

	/* Aligned to 4 KiB. Both are slow, and may wait for the device. */
	int (*dma_alloc)(struct kvp_backend *backend, size_t len_bytes, void **out);
	/* No work that is still to run refers to it. */
	void (*dma_free)(struct kvp_backend *backend, void *base, size_t len_bytes);

	/*
	 * Copies between frames and DMA memory once @fence is reached. Transfers are not
	 * on the timeline, so no later work waits for them: the frames may be used again
	 * only after wait_transfer(), which blocks. For each direction one thread calls
	 * both, oldest first and with at most KVP_MAX_TRANSFERS open. A start that fails
	 * leaves no copy running.
	 */
	int (*start_transfer)(struct kvp_backend *backend, enum kvp_direction direction,
			      uint64_t fence, const struct kvp_copy *copies, uint32_t nr_copies);
	int (*wait_transfer)(struct kvp_backend *backend, enum kvp_direction direction);

	void (*count)(struct kvp_backend *backend, struct kvp_backend_counters *out);
};

/* Enough to keep the link busy while the thread that waits for one wakes up. */
#define KVP_MAX_TRANSFERS 4
#define KVP_MAX_TRANSFER_COPIES 1024

struct kvp_backend {
	const struct kvp_backend_ops *ops;
	const char *kernel_name; /* static */
	/* Frames are ordinary memory, and work has run when its hook returns. Else, a device. */
	bool host_memory;
	uint64_t free_bytes; /* of a device, when it was opened */
};

/* Frames in anonymous host memory. */
int kvp_backend_open_cpu(const char *kernel_name, struct kvp_backend **out);

struct kvp_config;
struct kvp_pager;

/* kvp_pager_open() on a given backend, which the pager owns even if this fails. */
int kvp_pager_open_on(struct kvp_backend *backend, const struct kvp_config *config,
		      struct kvp_pager **out);

#endif
