/* choice.h - find the archived pages that one unit of attention has to read. */
#ifndef KVP_PAGER_RECALL_CHOICE_H
#define KVP_PAGER_RECALL_CHOICE_H

#include "pager/recall/recall.h"

struct kvp_choice {
	const struct kvp_attn *attn;
	const struct kvp_attn_unit
		*unit; /* with its queries in the host, and the archive's pages */
	const struct kvp_table *hot;
	uint32_t layer;
	const float *hot_sums; /* [nr_queries][group]: the log-sum-exp over the hot tokens */

	/* In kvp_choice_bytes() of scratch, by kvp_choice_place(). */
	uint16_t
		*masks; /* for each tile of the table, a bit for each slot that is not to be read */
	float *masses;
	uint64_t *keys;
	uint8_t *marks;
	uint32_t *pages; /* output: rising */

	uint32_t nr_pages;
	double skipped_mass; /* estimated, and summed over the rows */
};

/* A multiple of 64. */
uint64_t kvp_choice_bytes(const struct kvp_attn *attn, const struct kvp_table *hot);
void kvp_choice_place(struct kvp_choice *choice, void *memory);

/* Needs the turn, and not the lock. Also updates the pages' heat. */
void kvp_choose_pages(struct kvp_choice *choice);

#endif
