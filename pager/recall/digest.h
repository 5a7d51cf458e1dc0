/*
 * digest.h - what stays in RAM of one stream's archived pages.
 *
 * Summaries lie in folios, which are short runs of pages. Forks share them, and they never change.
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
	uint32_t len_bytes;
	uint16_t centre[]; /* with scales, [key_dim]: its mean key, as f16. The summaries follow. */
};

/* A page's heat is a running mean of how often it was chosen. The lowest bit is the latest time. */
#define KVP_HEAT_CHOSEN 1

struct kvp_digest {
	struct kvp_folio **folios; /* by rising pages */
	uint8_t *heat; /* [nr_pages] */
	float *mean_value; /* [value_dim], of the finite ones that were ever sketched */
	uint32_t nr_values;
	uint32_t nr_folios;
	uint32_t nr_pages; /* those below have summaries, unless they were trimmed */
	uint64_t folio_bytes; /* with their scales */
};

static inline uint32_t kvp_folio_end(const struct kvp_digest *digest, uint32_t index)
{
	const struct kvp_folio *folio = digest->folios[index];

	return kvp_min(folio->first_page + folio->nr_pages,
		       index + 1 < digest->nr_folios ? digest->folios[index + 1]->first_page :
						       digest->nr_pages);
}

/* Of one page, and of a whole folio. */
uint32_t kvp_summary_bytes(enum kvp_summary summary, const struct kvp_layout *layout);
uint32_t kvp_folio_bytes(enum kvp_summary summary, const struct kvp_layout *layout,
			 uint32_t nr_pages);

static inline uint8_t *kvp_folio_summaries(struct kvp_folio *folio, const struct kvp_layout *layout)
{
	return (uint8_t *)(folio->centre + (folio->scales ? layout->key_dim : 0));
}

/* These need the lock. What sharing takes is admitted. */
uint64_t kvp_digest_share_bytes(const struct kvp_digest *parent);
int kvp_digest_share(struct kvp_pager *pager, struct kvp_digest *digest,
		     const struct kvp_digest *parent);

/* Keeps the summaries of the pages [@first_page, @end_page). */
void kvp_digest_cut(struct kvp_pager *pager, struct kvp_digest *digest, uint32_t first_page,
		    uint32_t end_page);

/*
 * Adds a folio like @wanted, for the caller to fill. It goes on from the last, or starts where
 * that does and replaces it. May sleep, holding scratch.
 */
int kvp_digest_add(struct kvp_pager *pager, struct kvp_digest *digest,
		   const struct kvp_folio *wanted, struct kvp_folio **out);

/* The most pages in a new folio. */
uint32_t kvp_folio_pages(const struct kvp_table *hot);

/* In the turn, between steps, and may sleep. Summarizes all full pages of an archive's owner. */
int kvp_summarize(struct kvp_seq *seq);

#endif
