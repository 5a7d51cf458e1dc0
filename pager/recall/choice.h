/* choice.h - find the archived pages that one unit of attention has to read. */
#ifndef KVP_PAGER_RECALL_CHOICE_H
#define KVP_PAGER_RECALL_CHOICE_H

#include "pager/recall/recall.h"

/* One row's estimated weights, as multiples of its hot tokens'. */
struct kvp_expectation {
	float chosen;
	float skipped;
};

struct kvp_choice {
	const struct kvp_attn *attn;
	const struct kvp_attn_unit *unit; /* with queries in the host, and the archive's pages */
	const struct kvp_table *hot;
	uint32_t layer;
	const float *hot_sums; /* [nr_queries][group]: the log-sum-exp over the hot tokens */

	/* In kvp_choice_bytes() of scratch, by kvp_choice_place(). */
	uint16_t *masks; /* for each tile, a bit for each slot that is not to be read */
	float *masses;
	float *energies;
	uint64_t *keys;
	uint8_t *marks;
	uint32_t *pages; /* output: rising */
	struct kvp_expectation *expected; /* output [nr_queries][group]; zeros without sketches */

	uint32_t nr_pages;
	bool may_stand_in; /* the head's mean value holds nothing that the queries must not see */
};

/* A multiple of 64. */
uint64_t kvp_choice_bytes(const struct kvp_attn *attn, const struct kvp_table *hot,
			  const struct kvp_attn_unit *unit);
void kvp_choice_place(struct kvp_choice *choice, void *memory);

/* Needs the turn, and not the lock. Also updates the pages' heat. */
void kvp_choose_pages(struct kvp_choice *choice);

#endif
