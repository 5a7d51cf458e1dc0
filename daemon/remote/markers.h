/* markers.h - tell the servers of invalidations, and hear of other daemons'. */
#ifndef KVP_DAEMON_REMOTE_MARKERS_H
#define KVP_DAEMON_REMOTE_MARKERS_H

#include "daemon/remote/courier.h"
#include "daemon/remote/spaces.h"

/*
 * Reads @nr_samples markers of each space, evenly spread over the slots from stripe @first on,
 * and gives the highest epoch of each. All together are at most KVP_COURIER_CALLS.
 */
void kvp_markers_survey(struct kvp_courier *courier, struct kvp_shared_space *const *spaces,
			uint32_t nr_spaces, uint32_t first, uint32_t nr_samples, uint64_t *numbers);

/* Replaces the markers that are owed. Returns how many still are. */
uint32_t kvp_markers_settle(struct kvp_courier *courier, struct kvp_shared_space *space);

#endif
