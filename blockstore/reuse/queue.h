/*
 * queue.h - the ranked blocks of one class, with the oldest and the youngest at hand.
 *
 * Blocks of depth 0 that come about in order, as single values do, are on a sorted list.
 * The others are in a tree, whose cache misses the blocks of a run share.
 */
#ifndef KVP_BLOCKSTORE_REUSE_QUEUE_H
#define KVP_BLOCKSTORE_REUSE_QUEUE_H

#include "blockstore/reuse/ranking.h"

/* All zeros, and then its list initialized, is an empty queue. */
struct kvp_rank_queue {
	struct kvp_list list; /* oldest first */
	struct kvp_rank *root;
	struct kvp_rank *oldest, *youngest; /* of the tree; NULL until asked for again */
};

/* The greatest would be LRU's victim. */
static inline uint64_t kvp_rank_seniority(const struct kvp_rank *rank, uint32_t now)
{
	return (uint64_t)(uint32_t)(now - rank->stamp.time) << 24 | rank->stamp.depth;
}

static inline bool kvp_rank_queue_empty(const struct kvp_rank_queue *queue)
{
	return !queue->root && kvp_list_empty(&queue->list);
}

void kvp_rank_queue_add(struct kvp_rank_queue *queue, struct kvp_rank *rank, uint32_t now);
void kvp_rank_queue_remove(struct kvp_rank_queue *queue, struct kvp_rank *rank);
void kvp_rank_queue_move(struct kvp_rank_queue *queue, struct kvp_rank *from, struct kvp_rank *to,
			 uint32_t now);

/* The deepest block of the greatest age, or of the least. The queue must not be empty. */
struct kvp_rank *kvp_rank_queue_oldest(struct kvp_rank_queue *queue, uint32_t now);
struct kvp_rank *kvp_rank_queue_youngest(struct kvp_rank_queue *queue, uint32_t now);

#endif
