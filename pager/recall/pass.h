/*
 * pass.h - the second pass of a round of attention, over archived pages.
 *
 * The round attends to the hot tokens first, into the host's memory. Their log-sum-exp says how
 * much an archived page would have to weigh to matter. The pages that do are read in one scan,
 * and the two results are merged into the caller's output.
 */
#ifndef KVP_PAGER_RECALL_PASS_H
#define KVP_PAGER_RECALL_PASS_H

#include "pager/attend.h"
#include "pager/recall/choice.h"
#include "pager/scan.h"
#include "pager/scratch.h"

/* A softmax over a part of the tokens. */
struct kvp_recall_part {
	float *output; /* [nr_queries][group][value_dim] */
	float *log_sum_exp; /* [nr_queries][group] */
};

struct kvp_recalling {
	struct kvp_table *hot;
	struct kvp_attn_unit *hot_unit; /* the round's, until that is finished */
	int *err; /* the round's, for this unit */
	struct kvp_attn_unit given; /* as the caller asked for it */
	struct kvp_attn_unit unit; /* over the chosen pages */
	struct kvp_recall_part hot_part;
	struct kvp_recall_part chosen_part;
	struct kvp_choice choice;
	double skipped_mass; /* estimated, and summed over the rows */

	/* A table of some of the chosen pages, for the kernels. */
	struct kvp_page_ref *refs;
	struct kvp_page_extra *extras;
	uint32_t *positions;
	void *copy; /* a device's */
};

struct kvp_recall_pass {
	const struct kvp_batch *batch;
	struct kvp_scratch scratch;
	struct kvp_recalling *units;
	uint32_t nr_units;
};

/* Whether attention through this table goes on to the archive. */
static inline bool kvp_table_recalls(const struct kvp_table *table)
{
	return table->seq->recall && table->seq->recall->is_active;
}

/* The scratch that such a unit takes beside its state. */
uint64_t kvp_recalling_bytes(const struct kvp_attn *attn, const struct kvp_table *hot,
			     const struct kvp_attn_unit *unit);

/*
 * These need the lock, and the first two may sleep. Opening points those of @scan's @units that
 * recall at the host's memory. Running comes after they are finished, and their state is freed.
 */
int kvp_recall_pass_open(struct kvp_recall_pass *pass, const struct kvp_batch *batch,
			 struct kvp_scan *scan, struct kvp_attn_unit *units);
/* Each unit that fails has its error set. Returns one of those. */
int kvp_recall_pass_run(struct kvp_recall_pass *pass, struct kvp_order *order);
void kvp_recall_pass_close(struct kvp_recall_pass *pass);

/* A part of running: attends to the chosen pages. */
int kvp_recall_fetch(struct kvp_recall_pass *pass, struct kvp_order *order);

#define KVP_PIECE_PAGES 128

#define kvp_for_each_recalling(unit, pass) \
	for (struct kvp_recalling * (unit) = (pass)->units; \
	     (unit) < (pass)->units + (pass)->nr_units; (unit)++)

#endif
