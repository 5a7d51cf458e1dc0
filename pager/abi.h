/* abi.h - take arguments from callers that were built against any version of the header. */
#ifndef KVP_PAGER_ABI_H
#define KVP_PAGER_ABI_H

#include <errno.h>

#include "base/error.h"
#include "kernels/page.h"
#include "pager/kvpager.h"

/* A size outside these is an unset field, not another version of a struct. */
#define KVP_ABI_MIN_BYTES 8
#define KVP_ABI_MAX_BYTES 4096

/* None of these needs a lock. @name is what an error message calls the argument. */

static inline int kvp_abi_require(const void *pointer, const char *name)
{
	return pointer ? 0 : kvp_fail(-EINVAL, "%s is NULL", name);
}

static inline int kvp_abi_check_threads(uint32_t nr_threads)
{
	if (nr_threads > KVP_MAX_THREADS)
		return kvp_fail(-EINVAL, "%u threads are more than the limit of %d", nr_threads,
				KVP_MAX_THREADS);
	return 0;
}

/* Zero-extends a shorter struct. Accepts a longer one if what we do not know of it is zero. */
int kvp_abi_import(void *ours, size_t our_bytes, const void *theirs, const char *name);

/* The elements of an array are used in place, so they must have all of our fields. */
int kvp_abi_check_items(const void *items, size_t our_bytes, const char *name);

/* Fills as much as the caller's size field says, and leaves that field alone. */
int kvp_abi_export(void *theirs, const void *ours, size_t our_bytes, const char *name);

/* Resolves the defaults of a tensor that is [any][@nr_heads][@dim]. */
int kvp_abi_rows(const struct kvp_tensor *tensor, const struct kvp_model *model, uint32_t nr_heads,
		 uint32_t dim, const char *name, struct kvp_rows *out);

/* Checks a layer's keys and values, either of which may be NULL, and leaves those rows alone. */
struct kvp_layer;
int kvp_abi_layer_rows(const struct kvp_model *model, const struct kvp_layer *layer,
		       const struct kvp_tensor *keys, const struct kvp_tensor *values,
		       struct kvp_rows *key_rows, struct kvp_rows *value_rows);

/* Refuses a caller's @values, which may be NULL or empty, for a layer that has a latent. */
int kvp_abi_check_latent(const struct kvp_layer *layer, const struct kvp_tensor *values);

static inline struct kvp_tensor kvp_tensor_of(struct kvp_rows rows)
{
	return (struct kvp_tensor){ rows.data, rows.token_stride, rows.head_stride, rows.format,
				    rows.on_device };
}

#endif
