/* manner.h - attend on a batch of shadows with a call's options, and have each result checked. */
#ifndef KVP_TESTS_SUPPORT_MANNER_H
#define KVP_TESTS_SUPPORT_MANNER_H

#include "tests/support/probe.h"

/* Of tokens that were in an archive alone. */
struct tally {
	uint64_t nr_recalled;
	uint64_t nr_skipped;
};

/* How to attend in a step. */
struct manner {
	float sharpness; /* times the usual scale; 0: 1 */
	float softcap;
	bool has_sinks;
	uint32_t first_visible; /* of the first query; each further one sees a token less */
	bool together; /* as for listing_check() */
	struct tally tally;
};

typedef void manner_check_fn(const struct shadow *shadow, const struct kvp_attend_call *call,
			     const struct kvp_attend_item *item, struct manner *manner);

/* One batch, for the layer of @call. Checks each item that succeeds, and passes the error on. */
int manner_attend(struct shadow *const *shadows, uint32_t nr_shadows, struct kvp_attend_call call,
		  uint32_t nr_queries, struct manner *manner, manner_check_fn *check);

#endif
