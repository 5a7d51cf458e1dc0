/*
 * backend.h - the seam between paging and the memory that pages live in.
 *
 * The pager never dereferences a frame. It asks a backend, which may run the
 * work later. Fences are points on one timeline per backend: a fence is reached
 * when all work up to it has run, so the larger of two stands for both, and 0
 * is always reached.
 *
 * Every hook may be called from several threads at once. Argument arrays and
 * the rows given to store() are consumed before the hook returns; all other
 * memory must stay valid until the fence.
 */
#ifndef KVP_PAGER_BACKEND_H
#define KVP_PAGER_BACKEND_H

#include "kernels/attention.h"

/* Later than everything submitted so far. */
#define KVP_FENCE_ALL UINT64_MAX

/* Nothing but fences orders work between queues. */
enum kvp_queue {
	KVP_QUEUE_COMPUTE,
	KVP_QUEUE_TRANSFER,
};

/* Work starts on @queue once @fence is reached, and moves @fence to its own end. */
struct kvp_order {
	enum kvp_queue queue;
	uint64_t fence;
};

enum kvp_copy {
	KVP_COPY_FRAME_TO_FRAME,
	KVP_COPY_FRAME_TO_HOST,
	KVP_COPY_HOST_TO_FRAME,
};

struct kvp_backend;

struct kvp_backend_ops {
	/* Memory for an arena, aligned to 4 KiB. Called under the pager's lock, as are the next
	 * two. */
	int (*alloc)(struct kvp_backend *backend, size_t len_bytes, void **out);
	/* Gives it back once @fence is reached. */
	void (*free)(struct kvp_backend *backend, void *base, size_t len_bytes, uint64_t fence);
	int (*copy)(struct kvp_backend *backend, struct kvp_order *order, enum kvp_copy direction,
		    void *to, const void *from, size_t len_bytes);

	int (*store)(struct kvp_backend *backend, struct kvp_order *order,
		     const struct kvp_layout *layout, const struct kvp_page_io *ios,
		     uint32_t nr_ios);
	int (*load)(struct kvp_backend *backend, struct kvp_order *order,
		    const struct kvp_layout *layout, const struct kvp_page_io *ios,
		    uint32_t nr_ios);
	/* As kvp_page_move(), from a frame into a page in host memory. */
	int (*move)(struct kvp_backend *backend, struct kvp_order *order,
		    const struct kvp_layout *layout, const struct kvp_move *move);
	/* As kvp_attn_accumulate() and kvp_attn_finish(). */
	int (*accumulate)(struct kvp_backend *backend, struct kvp_order *order,
			  const struct kvp_attn *attn, const struct kvp_executor *executor,
			  const struct kvp_attn_piece *pieces, uint32_t nr_pieces);
	int (*finish)(struct kvp_backend *backend, struct kvp_order *order,
		      const struct kvp_attn *attn, const struct kvp_executor *executor,
		      const struct kvp_attn_unit *units, uint32_t nr_units);

	/* Blocks until @fence is reached. Never called under the pager's lock. */
	int (*wait)(struct kvp_backend *backend, uint64_t fence);
	/* Runs what is left first. */
	void (*destroy)(struct kvp_backend *backend);
};

struct kvp_backend {
	const struct kvp_backend_ops *ops;
	const char *kernel_name;
	/* The disk can read and write frames in place. Otherwise swap I/O is staged. */
	bool host_memory;
};

/* Frames in anonymous host memory; work runs at once. */
int kvp_backend_open_cpu(const char *kernel_name, struct kvp_backend **out);

struct kvp_config;
struct kvp_pager;

/* kvp_pager_open() on a given backend, which the pager owns even if this fails. */
int kvp_pager_open_on(struct kvp_backend *backend, const struct kvp_config *config,
		      struct kvp_pager **out);

#endif
