/* config.h - the cache's settings and figures, which a pager has even before it has a cache. */
#ifndef KVP_PAGER_CACHE_CONFIG_H
#define KVP_PAGER_CACHE_CONFIG_H

#include <stdbool.h>

#include "blockstore/reuse/learner.h"
#include "pager/kvpager.h"

struct kvp_cache_config {
	enum kvp_replacement replacement;
	bool manual_store;
	bool has_disk_size;
	char *dir; /* absolute, since the store is opened later; NULL without a disk */
	uint64_t disk_limit_bytes; /* for swap and the store together */
	uint64_t store_bytes; /* 0: it keeps its size */
	uint64_t deadline_ns; /* the store's, or the daemon's */
};

/* Needs no lock. Swap is open already, if there is a disk. The pager frees the folder's name. */
int kvp_cache_configure(struct kvp_pager *pager, const struct kvp_config *config);

void kvp_cache_add_stats(struct kvp_pager *pager, struct kvp_stats *stats);

#endif
