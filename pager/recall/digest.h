/*
 * digest.h - what stays in RAM of one stream's archived pages.
 *
 * Summaries lie in folios, which are runs of pages that forks share. One that is shared never
 * changes.
 */
#ifndef KVP_PAGER_RECALL_DIGEST_H
#define KVP_PAGER_RECALL_DIGEST_H

#include "pager/ledger.h"

enum kvp_summary {
	KVP_SUMMARY_NONE, /* every page is read */
	KVP_SUMMARY_SKETCH,
	KVP_SUMMARY_BOUNDS,
};

struct kvp_folio {
	struct kvp_scales *scales; /* of sketches */
	uint32_t refs;
	uint32_t first_page;
	uint32_t nr_pages; /* a truncation may have left its sharers fewer */
	uint32_t page_bytes;
	uint8_t summaries[];
};

/* A page's heat is a running mean of how often it was chosen. The lowest bit is the latest time. */
#define KVP_HEAT_CHOSEN 1

struct kvp_digest {
	struct kvp_folio **folios; /* by rising pages */
	uint8_t *heat; /* [capacity] */
	uint32_t nr_folios;
	uint32_t nr_pages; /* those below have summaries, unless they were trimmed */
	uint32_t capacity;
	uint64_t len_bytes; /* of all that it refers to */
};

static inline uint32_t kvp_folio_end(const struct kvp_digest *digest, uint32_t index)
{
	const struct kvp_folio *folio = digest->folios[index];

	return kvp_min(folio->first_page + folio->nr_pages,
		       index + 1 < digest->nr_folios ? digest->folios[index + 1]->first_page :
						       digest->nr_pages);
}

/* Of one page. */
uint32_t kvp_summary_bytes(enum kvp_summary summary, const struct kvp_layout *layout);

/* These need the lock. What sharing takes is admitted. */
uint64_t kvp_digest_share_bytes(const struct kvp_digest *parent);
int kvp_digest_share(struct kvp_pager *pager, struct kvp_digest *digest,
		     const struct kvp_digest *parent);

/* Keeps the summaries of the pages [@first_page, @end_page). */
void kvp_digest_cut(struct kvp_pager *pager, struct kvp_digest *digest, uint32_t first_page,
		    uint32_t end_page);

/*
 * Makes room for the summaries that @wanted describes, whose pages are past those that it
 * has. They count once digest->nr_pages covers them. May sleep, holding scratch.
 */
int kvp_digest_extend(struct kvp_pager *pager, struct kvp_digest *digest,
		      const struct kvp_folio *wanted, uint8_t **summaries);

/* In the turn, between steps, and may sleep. Summarizes all full pages of an archive's owner. */
int kvp_summarize(struct kvp_seq *seq);

#endif
