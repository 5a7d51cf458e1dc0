/* promise.h - what a policy string commits the pager to. */
#ifndef KVP_TOOLS_LOAD_PROMISE_H
#define KVP_TOOLS_LOAD_PROMISE_H

#include <stdbool.h>

#include "tools/load/geometry.h"

/* All zeros is "exact". */
struct kvp_promise {
	bool lossy;
	bool evicts;
	uint32_t budget; /* mean tokens per KV head. 0: no such bound */
	double ratio; /* 0: no such bound */
	uint64_t nr_protected; /* tokens per head that its parameters exempt from loss */
};

/* Passes on the pager's error for a bad @policy. */
int kvp_promise_read(struct kvp_promise *promise, const char *policy);

/* The most that a sequence with these @stats may keep between steps. */
uint64_t kvp_promise_max_tokens(const struct kvp_promise *promise,
				const struct kvp_seq_stats *stats);
uint64_t kvp_promise_max_footprint(const struct kvp_promise *promise,
				   const struct kvp_geometry *geometry,
				   const struct kvp_seq_stats *stats);

#endif
