/*
 * backing.h - where prefix blocks go beyond memory: the pager's store, or a daemon.
 *
 * The store's index can be read under the lock. A daemon has to be asked, which only a
 * match and the writer do, so publishing goes by what the sequence's match was told.
 */
#ifndef KVP_PAGER_CACHE_BACKING_H
#define KVP_PAGER_CACHE_BACKING_H

#include "pager/cache/cache.h"

struct kvp_lineage;
struct kvp_relay;
struct kvp_relay_slot;

/* Consecutive blocks of one prefix. */
struct kvp_chain {
	struct kvp_namespace *space;
	const struct kvp_key *parent; /* the key before the first; NULL if there is none */
	const struct kvp_key *keys;
	uint32_t nr_blocks;
	enum kvp_hint hint;
};

/* All may sleep, unless they say otherwise. */
struct kvp_backing {
	const char *name;
	/* A publication's hint reaches it only by way of survey(). */
	bool is_hinted_behind;

	/* A namespace is being opened. The pager is being closed, and the writer has drained. */
	int (*open)(struct kvp_pager *pager);
	int (*close)(struct kvp_pager *pager);
	/* Whether it is there. If so, it stays until kvp_storage_put(). */
	bool (*get)(struct kvp_pager *pager);
	/* Catches up with what others have done to @space, and with cache->era. Never sleeps. */
	void (*refresh)(struct kvp_namespace *space);
	/* How long a sequence may wait for the memory of unwritten blocks. 0: without limit. */
	uint64_t (*patience_ns)(const struct kvp_pager *pager);
	int (*flush)(struct kvp_pager *pager);
	/* Includes kvp_namespace_expire(). */
	int (*invalidate)(struct kvp_namespace *space);

	/* The rest need it held. */

	/* Tells it of a request for a whole prompt. Sets @has for the blocks that it has. */
	void (*announce)(const struct kvp_chain *prompt, const struct kvp_stamp *stamps, bool *has);
	/* The same for blocks that are being published, which is no request. */
	int (*survey)(const struct kvp_chain *chain, bool *has);
	/* Whether link @index is known to need no write. Never sleeps. */
	bool (*confirm)(const struct kvp_lineage *lineage, uint32_t index, struct kvp_stamp stamp);

	/* Starts the slot's request, now or with the next few. Its end clears slot->busy. */
	void (*submit)(struct kvp_relay_slot *slot);
	/* Sleeps until something may have become of that request. */
	void (*await)(struct kvp_relay_slot *slot);
	/* Optional. The relay's owner is done with it. */
	void (*abandon)(struct kvp_relay *relay);
};

extern const struct kvp_backing kvp_store_backing, kvp_daemon_backing;

/* The pager's, held until kvp_storage_put(), or NULL if blocks have nowhere to go now. */
static inline const struct kvp_backing *kvp_backing_get(struct kvp_pager *pager)
{
	return pager->cache->backing->get(pager) ? pager->cache->backing : NULL;
}

#endif
