/* deferred_kernels.h - what the parts of the deferred backend share. */
#ifndef KVP_TESTS_SUPPORT_DEFERRED_KERNELS_H
#define KVP_TESTS_SUPPORT_DEFERRED_KERNELS_H

#include "tests/support/deferred_device.h"

/* Under the device's lock. */
struct deferred {
	struct kvp_backend backend;
	struct kvp_backend_ops ops;
	const struct kvp_kernel *kernel;
	struct kvp_list transfers[KVP_NR_DIRECTIONS];
	struct kvp_backend_counters counters;
	unsigned int nr_pieces;
	unsigned int until_failure;
};

static inline struct deferred *deferred_of(struct kvp_backend *backend)
{
	return container_of(backend, struct deferred, backend);
}

/* Counts a piece of work, and refuses it if it is the one to fail. */
int deferred_admit(struct kvp_backend *backend);

/* Needs the lock. Fails the test if an entry has changed unannounced. */
void deferred_refresh(struct deferred *deferred, const struct kvp_attn_piece *piece,
		      const struct kvp_refresh *refresh, size_t page_tokens);

void deferred_add_kernels(struct kvp_backend_ops *ops);

#endif
