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
	bool lags; /* it is not to wait for the device, if memory allows */
	uint32_t first_vacant; /* no entry before it is */
};

struct kvp_new_page {
	const uint64_t *picks; /* by rising position */
	uint32_t nr_picks;
	uint8_t format;
	bool refused; /* it inherits KVP_PAGE_REFUSED */
	bool promoted; /* from the format that was wished for */
	struct kvp_scales *scales; /* NULL until they are chosen */
};

/*
 * Gives scales to the quantized pages that have none. @made starts as NULLs, and gets a
 * reference to each block that is new, even on failure.
 */
int kvp_recode_choose_scales(const struct kvp_recoder *recoder, struct kvp_new_page *pages,
			     uint32_t nr_pages, struct kvp_scales **made);

/* The page has its scales. Waits for the device if it is quantized. One free frame is enough. */
int kvp_recode(struct kvp_recoder *recoder, const struct kvp_new_page *page);

/* ---- Its parts, which build.h shares. They need the lock, and never sleep. ---- */

static inline struct kvp_gathering kvp_new_page_gathering(const struct kvp_new_page *page, void *to,
							  struct kvp_coding_error *errors)
{
	bool quantized = kvp_format_is_quantized(page->format);

	return (struct kvp_gathering){ page->picks,
				       page->nr_picks,
				       { to, quantized ? page->scales : NULL, page->format },
				       quantized ? errors : NULL };
}

/* The capacity that gives the table entries for @nr_pages more, and what they add to metadata. */
uint32_t kvp_recode_capacity(struct kvp_recoder *recoder, uint32_t nr_pages);
uint64_t kvp_recode_metadata(const struct kvp_table *table, uint32_t nr_pages, uint32_t capacity);

/* Gives the page an empty, mapped entry. There is room for that and for its frame. */
int kvp_recode_place(struct kvp_recoder *recoder, const struct kvp_new_page *page, uint32_t *out);
void kvp_recode_vacate(struct kvp_recoder *recoder, uint32_t index);

/* The work that fills entry @index is queued: the picks move there, and leave holes. */
void kvp_recode_adopt(struct kvp_recoder *recoder, const struct kvp_new_page *page, uint32_t index);

#endif
