/*
 * column.h - move one block's tokens into and out of sequences.
 *
 * Outside the pages, a block is *packed*: for each layer that appends, its keys and then
 * its values, both [head][token][dim] in the model's type. That is what the store holds,
 * whatever layout a backend's pages have.
 *
 * These need the sequence's turn, and may sleep.
 */
#ifndef KVP_PAGER_CACHE_COLUMN_H
#define KVP_PAGER_CACHE_COLUMN_H

#include "pager/cache/lineage.h"

static inline uint64_t kvp_packed_bytes(const struct kvp_model *model)
{
	return model->page_tokens * model->token_bytes;
}

/* Packs the sequence's pages at @index. */
int kvp_column_pack(struct kvp_seq *seq, uint32_t index, void *packed);

/* Appends the first @nr_tokens of a packed block, in a step from kvp_step_reserve(). */
int kvp_column_fill(struct kvp_seq *seq, void *packed, uint32_t nr_tokens);

/* Ends that step at @length tokens, which every layer has. Never sleeps. */
void kvp_column_commit(struct kvp_seq *seq, uint32_t length);

/*
 * Adds the first @nr_tokens of the cached block with @key to an exact sequence that
 * has a link for each page, by sharing. -ENOENT if memory does not have the block.
 */
int kvp_column_share(struct kvp_seq *seq, const struct kvp_key *key, uint32_t nr_tokens,
		     const int32_t *token_ids);

/*
 * Has the pages at @index of an exact sequence cached under @key, which is or becomes its
 * link there. Leaves a block that is cached already as it is. -ESTALE after an invalidation.
 */
int kvp_column_seal(struct kvp_seq *seq, uint32_t index, struct kvp_key key,
		    struct kvp_stamp stamp);

/* An exact sequence that no caller knows of, to hold blocks that come from or go to @seq. */
int kvp_carrier_create(const struct kvp_seq *seq, struct kvp_seq **out);

#endif
