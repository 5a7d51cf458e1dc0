/*
 * tree.h - keep ranked blocks sorted by time and, within a time, deepest first.
 *
 * Blocks arrive in no useful order: shallow first, or long after they were stamped. A treap
 * sorts them with the two pointers of a list node, since its priorities are hashes of addresses.
 * Times compare as plain numbers, so that the order stays total when the clock wraps.
 */
#ifndef KVP_BLOCKSTORE_REUSE_TREE_H
#define KVP_BLOCKSTORE_REUSE_TREE_H

#include "blockstore/reuse/ranking.h"

void kvp_tree_add(struct kvp_rank **root, struct kvp_rank *rank);
void kvp_tree_remove(struct kvp_rank **root, struct kvp_rank *rank);

/* The deepest block of the greatest age, or of the least. The tree must not be empty. */
struct kvp_rank *kvp_tree_oldest(struct kvp_rank *root, uint32_t now);
struct kvp_rank *kvp_tree_youngest(struct kvp_rank *root, uint32_t now);

#endif
