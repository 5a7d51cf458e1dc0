/*
 * recode.h - move some of a table's tokens into one new page.
 *
 * The new page is complete before the old slots become holes, so a failure
 * loses nothing. Called with the sequence's turn and its scratch, and without
 * the lock. The table needs kvp_ledger_tidy() afterwards.
 */
#ifndef KVP_PAGER_RECODE_H
#define KVP_PAGER_RECODE_H

#include "pager/gather.h"

#define KVP_MAX_RUNGS 6

/* The formats of a sequence's pages. A page that one would damage takes the one before it. */
struct kvp_ladder {
	uint8_t formats[KVP_MAX_RUNGS]; /* the first is the tables' own */
	uint8_t nr_rungs;
	float max_error; /* 0: what suits each code */
};

struct kvp_recoder {
	struct kvp_table *table;
	const struct kvp_ladder *ladder;
	struct kvp_staging staging;
	bool sharers_follow; /* the other tables will leave the shared pages too, right after this
				one */
	uint32_t first_vacant; /* no entry before it is */
};

struct kvp_new_page {
	const uint64_t *picks; /* by rising position */
	uint32_t nr_picks;
	uint8_t format;
	bool refused; /* it inherits KVP_PAGE_REFUSED */
	struct kvp_scales *scales; /* NULL: whichever suit it */
};

int kvp_recode(struct kvp_recoder *recoder, const struct kvp_new_page *page);

#endif
