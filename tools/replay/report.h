/* report.h - what kvpager replay was asked, and what it found. */
#ifndef KVP_TOOLS_REPLAY_REPORT_H
#define KVP_TOOLS_REPLAY_REPORT_H

#include <stdio.h>

#include "tools/replay/simulate.h"

#define KVP_REPLAY_MAX_ROWS 64

/* The values of enum kvp_replacement, and then the optimum. */
#define KVP_REPLAY_OPTIMUM 2
#define KVP_REPLAY_NR_RULES 3

extern const char *const kvp_replay_rules[KVP_REPLAY_NR_RULES];

struct kvp_replay_row {
	uint64_t capacity_blocks;
	struct kvp_replay_counts counts[KVP_REPLAY_NR_RULES];
};

struct kvp_replay {
	const char *path;
	struct kvp_trace trace;
	uint64_t block_bytes; /* 0: no sizes are shown */
	int replacement;
	bool compares; /* every rule is run, not only the replacement */
	uint32_t nr_rows;
	struct kvp_replay_row rows[KVP_REPLAY_MAX_ROWS];
};

void kvp_replay_print(const struct kvp_replay *replay, FILE *out);
bool kvp_replay_print_json(const struct kvp_replay *replay, FILE *out);

#endif
