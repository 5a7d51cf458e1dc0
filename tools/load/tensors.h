/* tensors.h - an engine's arrays, which the pager finds on the device if there is one. */
#ifndef KVP_TOOLS_LOAD_TENSORS_H
#define KVP_TOOLS_LOAD_TENSORS_H

#include "tools/accel.h"
#include "tools/load/config.h"

enum kvp_array {
	/* A piece's worth. */
	KVP_ARRAY_KEYS,
	KVP_ARRAY_VALUES,
	/* For a batch, or for what a policy observes of a chunk. */
	KVP_ARRAY_QUERIES,
	KVP_ARRAY_OUTPUTS,
	/* For a batch. */
	KVP_ARRAY_KEPT_OUTPUTS,
	KVP_ARRAY_KEPT_LOG_SUM_EXPS,
	KVP_NR_ARRAYS,
};

struct kvp_tensors {
	struct kvp_accel *gpu; /* NULL: the pager works on the host's copies */
	uint32_t piece_tokens;
	struct {
		void *host;
		void *device;
		size_t token_bytes;
		enum kvp_dtype dtype;
	} arrays[KVP_NR_ARRAYS];
};

/* Destroy them even after an error, which is in kvp_last_error(). */
int kvp_tensors_init(struct kvp_tensors *tensors, const struct kvp_load_config *config);
void kvp_tensors_destroy(struct kvp_tensors *tensors);

/* From token @first on: the host's copy, and what to give the pager. */
void *kvp_tensors_host(const struct kvp_tensors *tensors, enum kvp_array array, size_t first);
struct kvp_tensor kvp_tensors_view(const struct kvp_tensors *tensors, enum kvp_array array,
				   size_t first);

/* Both take the first @nr_tokens, in the order of the stream. Only a fetch waits for it. */
int kvp_tensors_send(const struct kvp_tensors *tensors, enum kvp_array array, size_t nr_tokens);
int kvp_tensors_fetch(const struct kvp_tensors *tensors, enum kvp_array array, size_t nr_tokens);

#endif
