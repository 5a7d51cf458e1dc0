/* classify.h - tell from the history what kind of request this is, and so class its blocks. */
#ifndef KVP_BLOCKSTORE_REUSE_CLASSIFY_H
#define KVP_BLOCKSTORE_REUSE_CLASSIFY_H

#include "blockstore/reuse/forecast.h"
#include "blockstore/reuse/history.h"

/* What the traffic has been like of late. All zeros is a good start. */
struct kvp_habits {
	float log_growth; /* the mean logarithm of the blocks that a request adds */
	uint32_t nr_growths;
	float tails_dropped; /* the share of next turns that left out the last block */
};

/* A request is a head that others use too, and then its conversation's own blocks. */
struct kvp_shape {
	uint32_t nr_blocks;
	uint32_t nr_known; /* the history has the last of these, and nearly all */
	uint32_t nr_shared;
	bool extends; /* it takes in all of an earlier request */
	bool drops_tail;
	uint8_t turn; /* from 1 */
	uint8_t class; /* of its own blocks, but for a hint */
};

/* Also adds the request to the @habits. */
struct kvp_shape kvp_classify_request(struct kvp_habits *habits, const struct kvp_history *history,
				      const uint64_t *blocks, uint32_t nr_blocks);

/* Of a block that has been requested @count times, at least once. */
unsigned kvp_classify_block(const struct kvp_shape *shape, uint32_t depth, unsigned count);

/* What a block of @class becomes under @hint. */
unsigned kvp_classify_hinted(unsigned class, bool exclusive, enum kvp_hint hint);

/* Of the blocks that are added after a request's last. */
unsigned kvp_classify_reply(unsigned class);

#endif
