/* ranking.c - order one tier's blocks for eviction. */
#include "blockstore/reuse/ranking.h"

#include <errno.h>
#include <stdlib.h>

#include "base/error.h"

struct kvp_ranking {
	struct kvp_list queue;
};

int kvp_ranking_create(const struct kvp_forecast *forecast, struct kvp_ranking **out)
{
	struct kvp_ranking *ranking = malloc(sizeof(*ranking));

	(void)forecast;
	if (!ranking)
		return kvp_fail(-ENOMEM, "no memory for a ranking");
	kvp_list_init(&ranking->queue);
	*out = ranking;
	return 0;
}

void kvp_ranking_destroy(struct kvp_ranking *ranking)
{
	free(ranking);
}

uint64_t kvp_ranking_bytes(const struct kvp_ranking *ranking)
{
	return sizeof(*ranking);
}

void kvp_ranking_add(struct kvp_ranking *ranking, struct kvp_rank *rank)
{
	struct kvp_list *at = ranking->queue.prev;

	for (; at != &ranking->queue; at = at->prev) {
		struct kvp_stamp other = container_of(at, struct kvp_rank, link)->stamp;

		if (other.time != rank->stamp.time || other.depth >= rank->stamp.depth)
			break;
	}
	kvp_list_add(at, &rank->link);
}

void kvp_ranking_recover(struct kvp_ranking *ranking, struct kvp_rank *rank)
{
	rank->stamp.time = 0;
	kvp_list_add_tail(&ranking->queue, &rank->link);
}

void kvp_ranking_remove(struct kvp_ranking *ranking, struct kvp_rank *rank)
{
	(void)ranking;
	kvp_list_remove(&rank->link);
}

struct kvp_rank *kvp_ranking_victim(struct kvp_ranking *ranking)
{
	return kvp_list_empty(&ranking->queue) ?
		       NULL :
		       kvp_list_first(&ranking->queue, struct kvp_rank, link);
}
