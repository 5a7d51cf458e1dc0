/*
 * mirror.h - know where a device's copy of a table is out of date.
 *
 * The copy is refreshed by the attention that reads it, so a decode step
 * uploads one entry. Spans may cover more than has changed, but never less.
 */
#ifndef KVP_PAGER_MIRROR_H
#define KVP_PAGER_MIRROR_H

#include "pager/backend.h"

/* Rising and apart. */
struct kvp_spans {
	uint32_t nr_spans;
	struct kvp_span spans[KVP_MAX_SPANS];
};

struct kvp_mirror {
	void *copy; /* the backend's */
	uint32_t most_entries; /* that the copy was asked to hold */
	struct kvp_spans entries; /* under the lock */
	struct kvp_spans slots; /* entries whose ledger has changed, which takes only the turn */
};

void kvp_spans_add(struct kvp_spans *spans, uint32_t first, uint32_t end);

/* Needs the lock and the turn. Counts [@first, @end) as fresh, and says how to make it so. */
struct kvp_refresh kvp_mirror_refresh(struct kvp_mirror *mirror, uint32_t nr_entries,
				      uint32_t first, uint32_t end);
/* Needs both too. Drops the copy, as after a refresh that failed. */
void kvp_mirror_forget(struct kvp_mirror *mirror, struct kvp_backend *backend);

#endif
