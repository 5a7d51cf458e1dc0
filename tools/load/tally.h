/* tally.h - sum graded samples up into the figures of a report. */
#ifndef KVP_TOOLS_LOAD_TALLY_H
#define KVP_TOOLS_LOAD_TALLY_H

#include "tools/load/grading.h"

#define KVP_DEPTH_BINS 8

/* A question is one needle in one layer. */
struct kvp_score {
	uint32_t nr_questions;
	uint32_t nr_found;
	uint32_t nr_found_by_exact;
};

struct kvp_spread {
	uint32_t count;
	double mean, p10, p50, p90;
};

struct kvp_tally {
	struct kvp_score overall;
	struct kvp_score by_depth[KVP_DEPTH_BINS]; /* from the prompt's start */
	struct kvp_spread weight, margin_nats, cosine; /* of the needles */
	struct kvp_spread error, missed_mass; /* of the ordinary queries */
};

/* Leaves out samples that were not graded. Returns -ENOMEM or 0. */
int kvp_tally_samples(struct kvp_tally *tally, const struct kvp_sample *samples, size_t count,
		      uint32_t nr_needles);

#endif
