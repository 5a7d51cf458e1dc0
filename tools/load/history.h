/*
 * history.h - what a sequence should contain, in a few hundred bytes.
 *
 * Content is a function of a position and the branch that wrote it. A fork or a
 * truncation starts a new branch, so a page that either should have replaced
 * never holds the right bytes by accident.
 */
#ifndef KVP_TOOLS_LOAD_HISTORY_H
#define KVP_TOOLS_LOAD_HISTORY_H

#include <stdbool.h>
#include <stdint.h>

#define KVP_HISTORY_SEGMENTS 64

struct kvp_history {
	uint32_t nr_tokens;
	uint32_t nr_segments;
	/* In rising order. The last one also covers the tokens yet to come. */
	struct {
		uint32_t first;
		uint32_t branch;
	} segments[KVP_HISTORY_SEGMENTS];
};

static inline bool kvp_history_can_branch(const struct kvp_history *history)
{
	return history->nr_segments < KVP_HISTORY_SEGMENTS;
}

/* Keeps the first @nr_tokens and gives later ones to @branch. Needs room, or @nr_tokens 0. */
static inline void kvp_history_branch(struct kvp_history *history, uint32_t nr_tokens,
				      uint32_t branch)
{
	uint32_t kept = history->nr_segments;

	while (kept && history->segments[kept - 1].first >= nr_tokens)
		kept--;
	history->segments[kept].first = nr_tokens;
	history->segments[kept].branch = branch;
	history->nr_segments = kept + 1;
	history->nr_tokens = nr_tokens;
}

static inline uint32_t kvp_history_branch_at(const struct kvp_history *history, uint32_t position)
{
	uint32_t i = 0;

	while (i + 1 < history->nr_segments && history->segments[i + 1].first <= position)
		i++;
	return history->segments[i].branch;
}

#endif
