/*
 * lineage.h - a sequence's place in the cache: its namespace, its keys and the blocks it uses.
 *
 * It belongs to the holder of the sequence's turn. Link i is for the pages at index i.
 */
#ifndef KVP_PAGER_CACHE_LINEAGE_H
#define KVP_PAGER_CACHE_LINEAGE_H

#include "pager/cache/block.h"

struct kvp_link {
	struct kvp_key key;
	struct kvp_block *block; /* that it uses, or NULL */
};

struct kvp_medium {
	struct kvp_key digest;
	uint32_t position;
};

struct kvp_lineage {
	struct kvp_namespace *space;
	uint64_t generation; /* the namespace's, when the first token came */
	uint64_t era; /* the cache's, when nr_published and nr_backed were counted */
	struct kvp_link *links;
	uint32_t capacity;
	uint32_t nr_links; /* at most its whole pages */
	uint32_t nr_backed; /* leading blocks that it matched, and that the backing had */
	uint32_t nr_published;
	uint32_t nr_hinted; /* those of them that were published with @hint */
	enum kvp_hint hint;
	uint32_t nr_trimmed; /* none of these uses a block */
	uint32_t first_damaged; /* the lowest index that could not be read, or KVP_NO_PAGE */
	struct kvp_key borrowed; /* of the block of which a match took only a part, if any */
	struct kvp_medium *media; /* by rising position */
	uint32_t nr_media;
};

static inline bool kvp_lineage_is_current(const struct kvp_lineage *lineage)
{
	return lineage->generation == lineage->space->generation;
}

/* Gives a sequence one, which is admitted. */
int kvp_lineage_attach(struct kvp_seq *seq, struct kvp_namespace *space);

/* Needs no lock. The key of block @index of @token_ids; *@parent is that of the one before. */
struct kvp_key kvp_lineage_key(const struct kvp_seq *seq, const struct kvp_key *parent,
			       const int32_t *token_ids, uint32_t index);

/* The metadata that room for @nr_links adds, and that room once it is admitted. */
uint64_t kvp_lineage_growth(const struct kvp_lineage *lineage, uint32_t nr_links);
int kvp_lineage_reserve(struct kvp_seq *seq, uint32_t nr_links);

/* The rest are for the pager, and do nothing to a sequence without a namespace. */

uint64_t kvp_lineage_bytes(const struct kvp_seq *seq);

/* As much as its parent has is admitted. The child gets the blocks' pages next. */
int kvp_lineage_fork(struct kvp_seq *child, const struct kvp_seq *parent);

/* Its first tokens are about to come. */
void kvp_lineage_begin(struct kvp_seq *seq);

/* Its tables are about to lose the tokens from @nr_tokens on, or some pages below @first_page. */
void kvp_lineage_truncate(struct kvp_seq *seq, uint32_t nr_tokens);
void kvp_lineage_trim(struct kvp_seq *seq, uint32_t first_page);

/* A page at @index could not be read, so no other sequence must be given it. */
void kvp_lineage_disown(struct kvp_seq *seq, uint32_t index);

/* From an empty sequence. */
void kvp_lineage_detach(struct kvp_seq *seq);

#endif
