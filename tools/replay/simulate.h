/*
 * simulate.h - count a trace's hits in a cache without payloads.
 *
 * Requests run one at a time. Each hits the longest cached prefix of its blocks.
 * Then all of them are cached, and the cache is trimmed to its capacity.
 */
#ifndef KVP_TOOLS_REPLAY_SIMULATE_H
#define KVP_TOOLS_REPLAY_SIMULATE_H

#include "blockstore/reuse/learner.h"
#include "tools/trace/trace.h"

struct kvp_replay_counts {
	uint64_t requests;
	uint64_t blocks;
	uint64_t hit_blocks;
	uint64_t evictions;
	uint64_t learner_bytes; /* at the end */
};

static inline double kvp_replay_hit_ratio(const struct kvp_replay_counts *counts)
{
	return counts->blocks ? (double)counts->hit_blocks / (double)counts->blocks : 0;
}

/* Through the pager's own index, learner and ranking. Fails only for want of memory. */
int kvp_replay_trace(const struct kvp_trace *trace, uint64_t capacity_blocks,
		     enum kvp_replacement replacement, struct kvp_replay_counts *out);

/* What a cache that knew the future would hit. */
int kvp_replay_optimum(const struct kvp_trace *trace, uint64_t capacity_blocks,
		       struct kvp_replay_counts *out);

#endif
