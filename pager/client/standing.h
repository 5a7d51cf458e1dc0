/* standing.h - what a client keeps in each namespace of its pager. It starts as zeros. */
#ifndef KVP_PAGER_CLIENT_STANDING_H
#define KVP_PAGER_CLIENT_STANDING_H

#include <stdatomic.h>

#include "base/list.h"

/* Written under the client's lock. */
struct kvp_client_standing {
	_Atomic uint64_t nr_noticed; /* see kvp_client_invalidations() */
	_Atomic uint64_t nr_evident; /* see kvp_client_evident_invalidations() */
	_Atomic uint64_t nr_own; /* calls of kvp_client_invalidate() */
	uint64_t nr_told; /* how many of those the daemon has heard of */
	struct kvp_list debt_link; /* while the two differ; the list holds a reference */
	bool is_telling;
	uint32_t nr_putting; /* requests under way */

	/* From the latest reply. */
	uint64_t instance;
	uint64_t birth;
	uint64_t generation;
};

#endif
