/* promise.h - what a policy string commits the pager to. */
#ifndef KVP_TOOLS_LOAD_PROMISE_H
#define KVP_TOOLS_LOAD_PROMISE_H

#include <stdbool.h>

#include "tools/load/geometry.h"

/* All zeros is "exact". */
struct kvp_promise {
	bool lossy;
	bool evicts; /* for good */
	bool projects;
	bool recalls; /* it has an archive of every token */
	bool is_exact; /* it recalls, and may skip nothing */
	bool narrows; /* its archive may round an f32 model to 16 bits */
	bool has_bounds; /* it summarizes pages by their bounds, and not keys by sketches */
	uint32_t read_budget; /* archived tokens that a head's query may read. 0: no such bound */
	uint32_t nr_dense_layers; /* the first so many are exempt from that, and skip nothing */
	uint32_t budget; /* mean tokens per KV head. 0: no such bound */
	double ratio; /* 0: no such bound */
	uint64_t nr_protected; /* tokens per head that its parameters exempt from loss */
};

/* Passes on the pager's error for a bad @policy. */
int kvp_promise_read(struct kvp_promise *promise, const char *policy, bool has_lower_tier);

/* The most that a sequence with these @stats may keep between steps. */
uint64_t kvp_promise_max_tokens(const struct kvp_promise *promise,
				const struct kvp_seq_stats *stats);
uint64_t kvp_promise_max_footprint(const struct kvp_promise *promise,
				   const struct kvp_geometry *geometry,
				   const struct kvp_seq_stats *stats);

/* What counts against compression: the footprint, with the pages on disk that are no archive's. */
static inline uint64_t kvp_promise_charged_bytes(const struct kvp_seq_stats *stats)
{
	return stats->footprint_bytes + stats->page_bytes - stats->resident_bytes -
	       stats->spilled_bytes;
}

#endif
