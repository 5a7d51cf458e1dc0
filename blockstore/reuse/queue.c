/* queue.c - keep a class's blocks on its list or in its tree. */
#include "blockstore/reuse/queue.h"

#include "blockstore/reuse/tree.h"

/* How far from the young end a block's place on the list is looked for. */
#define MAX_STEPS 16

static struct kvp_rank *rank_of(struct kvp_list *link)
{
	return container_of(link, struct kvp_rank, link);
}

/* A child in a tree never points back. */
static bool is_listed(const struct kvp_rank *rank)
{
	return !rank->stamp.depth && rank->link.next && rank->link.next->prev == &rank->link;
}

static bool is_older(const struct kvp_rank *rank, const struct kvp_rank *other, uint32_t now)
{
	return kvp_rank_seniority(rank, now) > kvp_rank_seniority(other, now);
}

static bool is_younger(const struct kvp_rank *rank, const struct kvp_rank *other, uint32_t now)
{
	if (rank->stamp.time == other->stamp.time)
		return rank->stamp.depth > other->stamp.depth;
	return now - rank->stamp.time < now - other->stamp.time;
}

static bool add_to_list(struct kvp_rank_queue *queue, struct kvp_rank *rank, uint32_t now)
{
	struct kvp_list *at = queue->list.prev;

	for (int steps = 0; at != &queue->list && is_older(rank, rank_of(at), now); at = at->prev)
		if (++steps == MAX_STEPS)
			return false;
	kvp_list_add(at, &rank->link);
	return true;
}

void kvp_rank_queue_add(struct kvp_rank_queue *queue, struct kvp_rank *rank, uint32_t now)
{
	if (!rank->stamp.depth && add_to_list(queue, rank, now))
		return;
	kvp_tree_add(&queue->root, rank);
	if (queue->oldest && is_older(rank, queue->oldest, now))
		queue->oldest = rank;
	if (queue->youngest && is_younger(rank, queue->youngest, now))
		queue->youngest = rank;
}

void kvp_rank_queue_remove(struct kvp_rank_queue *queue, struct kvp_rank *rank)
{
	if (is_listed(rank)) {
		kvp_list_remove(&rank->link);
		return;
	}
	kvp_tree_remove(&queue->root, rank);
	if (queue->oldest == rank)
		queue->oldest = NULL;
	if (queue->youngest == rank)
		queue->youngest = NULL;
}

void kvp_rank_queue_move(struct kvp_rank_queue *queue, struct kvp_rank *from, struct kvp_rank *to,
			 uint32_t now)
{
	if (is_listed(from))
		kvp_list_add(&from->link, &to->link);
	else
		kvp_rank_queue_add(queue, to, now);
	kvp_rank_queue_remove(queue, from);
}

struct kvp_rank *kvp_rank_queue_oldest(struct kvp_rank_queue *queue, uint32_t now)
{
	struct kvp_rank *first = rank_of(queue->list.next);

	if (!queue->root)
		return first;
	if (!queue->oldest)
		queue->oldest = kvp_tree_oldest(queue->root, now);
	return !kvp_list_empty(&queue->list) && is_older(first, queue->oldest, now) ? first :
										      queue->oldest;
}

struct kvp_rank *kvp_rank_queue_youngest(struct kvp_rank_queue *queue, uint32_t now)
{
	struct kvp_rank *last = rank_of(queue->list.prev);

	if (!queue->root)
		return last;
	if (!queue->youngest)
		queue->youngest = kvp_tree_youngest(queue->root, now);
	return !kvp_list_empty(&queue->list) && is_younger(last, queue->youngest, now) ?
		       last :
		       queue->youngest;
}
