/*
 * learner.h - learn from requests how likely a block is to be wanted again.
 *
 * One learner serves all tiers. It knows nothing of what they hold: it stamps
 * blocks, and publishes a forecast by which each tier's ranking compares stamps.
 * Its owner does the locking. Blocks are named by kvp_key_hash().
 */
#ifndef KVP_BLOCKSTORE_REUSE_LEARNER_H
#define KVP_BLOCKSTORE_REUSE_LEARNER_H

#include <stdint.h>

enum kvp_replacement {
	KVP_REPLACE_LEARNED,
	KVP_REPLACE_LRU,
};

/* The values of enum kvp_reuse_hint. */
enum kvp_hint {
	KVP_HINT_NONE,
	KVP_HINT_LIKELY,
	KVP_HINT_NEVER,
};

/* A block's latest use. */
struct kvp_stamp {
	uint32_t time; /* in requests; it wraps */
	uint32_t depth : 24; /* its place in its prefix */
	uint32_t class : 8;
};

struct kvp_learner;
/* Any thread may read it without the learner's lock, for as long as the learner lives. */
struct kvp_forecast;

/* "learned" or "lru". NULL is the first. */
int kvp_replacement_parse(const char *name, enum kvp_replacement *out);

/* It starts with a short history and no statistics, in a few KiB. */
int kvp_learner_create(enum kvp_replacement replacement, struct kvp_learner **out);
void kvp_learner_destroy(struct kvp_learner *learner); /* NULL is ignored */

const struct kvp_forecast *kvp_learner_forecast(const struct kvp_learner *learner);

/* All that it has allocated. Only kvp_learner_resize() changes this. */
uint64_t kvp_learner_bytes(const struct kvp_learner *learner);

/*
 * The size that it would like beside tiers that hold @nr_blocks, within @limit_bytes
 * unless that is below its first. Cheap, and mostly its present size.
 */
uint64_t kvp_learner_ideal_bytes(const struct kvp_learner *learner, uint64_t nr_blocks,
				 uint64_t limit_bytes);

/*
 * To such a size. It keeps as much history as fits, or none if sorting that out would take
 * long. After -ENOMEM it works as before.
 */
int kvp_learner_resize(struct kvp_learner *learner, uint64_t len_bytes);

/* A request for it is about to follow. */
void kvp_learner_prefetch(const struct kvp_learner *learner, uint64_t block);

/* A request wants these blocks, cached or not, which are in prefix order from the start. */
void kvp_learner_request(struct kvp_learner *learner, const uint64_t *blocks, uint32_t nr_blocks,
			 enum kvp_hint hint, struct kvp_stamp *stamps);

/*
 * Stamps consecutive blocks that are being stored, without counting that as reuse.
 * Those that a request has wanted get its stamp. Others, such as a reply's, continue
 * the request that *@parent was in, or else count as a new one. @parent may be NULL.
 * A hint revises their class; NEVER, only of those that this conversation has to itself.
 */
void kvp_learner_admit(struct kvp_learner *learner, const uint64_t *parent, const uint64_t *blocks,
		       uint32_t nr_blocks, enum kvp_hint hint, struct kvp_stamp *stamps);

#endif
