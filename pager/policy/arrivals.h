/* arrivals.h - show a scorer the tokens that are appended. */
#ifndef KVP_PAGER_POLICY_ARRIVALS_H
#define KVP_PAGER_POLICY_ARRIVALS_H

#include "pager/courier.h"

struct kvp_arrivals {
	struct kvp_seq *seq;
	uint32_t layer;
	uint32_t position; /* of the first */
	uint32_t nr_tokens;
	struct kvp_rows keys;
	struct kvp_rows values;
};

/*
 * They were just appended to a lossy sequence. Rows on a device may go by @courier, which the
 * caller then flushes and posts. Needs the lock, and drops it meanwhile.
 */
int kvp_arrivals_report(struct kvp_arrivals arrivals, struct kvp_courier *courier);

#endif
