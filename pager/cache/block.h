/*
 * block.h - a prefix block: one page of every stream, sealed and shared.
 *
 * It holds a reference to each page, so a sequence that writes to one copies it first.
 * Its users are the sequences whose tables have all those pages, which then move between
 * tiers like any others. When it is idle, it maps their frames itself, all or none.
 */
#ifndef KVP_PAGER_CACHE_BLOCK_H
#define KVP_PAGER_CACHE_BLOCK_H

#include "pager/cache/cache.h"
#include "pager/seq.h"

struct kvp_block {
	struct kvp_entry entry;
	struct kvp_model *model;
	struct kvp_list resident_link; /* on the cache's list exactly while it maps its frames */
	uint64_t fence; /* covers the work that filled its pages */
	uint32_t nr_carriers; /* of its users */
	bool idle;
	bool writing; /* the writer has it */
	struct kvp_page *pages[];
};

/* NULL if the entry is a value. */
const struct kvp_block *kvp_block_of(const struct kvp_entry *entry);

/* The key is one of a sequence's chain, which no value can have. */
static inline struct kvp_block *kvp_block_find(struct kvp_pager *pager, const struct kvp_key *key)
{
	struct kvp_entry *entry = kvp_cache_find(pager, key);

	return entry ? container_of(entry, struct kvp_block, entry) : NULL;
}

/* @seq, whose tables have its pages, begins or ends using it. */
void kvp_block_get(const struct kvp_seq *seq, struct kvp_block *block);
void kvp_block_put(const struct kvp_seq *seq, struct kvp_block *block);

/* What a block adds to pager->cache_bytes, and what its pages take. */
uint64_t kvp_block_cost(const struct kvp_model *model);
uint64_t kvp_block_page_bytes(const struct kvp_model *model);

/*
 * Indexes the full pages at @index of an exact sequence, which becomes the block's
 * first user. Its cost is admitted. NULL if the system refuses memory.
 */
struct kvp_block *kvp_block_create(struct kvp_namespace *space, const struct kvp_key *key,
				   struct kvp_stamp stamp, const struct kvp_seq *seq,
				   uint32_t index);

#endif
