/* ranking.h - order one tier's blocks for eviction. Its owner embeds the nodes, and locks. */
#ifndef KVP_BLOCKSTORE_REUSE_RANKING_H
#define KVP_BLOCKSTORE_REUSE_RANKING_H

#include "base/list.h"
#include "blockstore/reuse/learner.h"

/* Only the stamp is for the owner to read, and to set while the node is not ranked. */
struct kvp_rank {
	union {
		struct kvp_list link;
		struct kvp_rank *children[2];
	};
	struct kvp_stamp stamp;
};

struct kvp_ranking;

/* Without a @forecast, the oldest go first. It never allocates again. */
int kvp_ranking_create(const struct kvp_forecast *forecast, struct kvp_ranking **out);
void kvp_ranking_destroy(struct kvp_ranking *ranking); /* NULL is ignored */
uint64_t kvp_ranking_bytes(const struct kvp_ranking *ranking);

/* By its stamp, which need not be the latest, in at most logarithmic time. */
void kvp_ranking_add(struct kvp_ranking *ranking, struct kvp_rank *rank);

/*
 * Adds a block from before a restart, in constant time. They come oldest first, and before
 * any other. Its stamp may hold anything, and is changed. Those of one time go deepest first.
 */
void kvp_ranking_recover(struct kvp_ranking *ranking, struct kvp_rank *rank);
void kvp_ranking_remove(struct kvp_ranking *ranking, struct kvp_rank *rank);

/* @to, which has the same stamp, takes the place of @from. */
void kvp_ranking_move(struct kvp_ranking *ranking, struct kvp_rank *from, struct kvp_rank *to);

/* The block that is worth least, still ranked; NULL if there is none. */
struct kvp_rank *kvp_ranking_victim(struct kvp_ranking *ranking);

#endif
