/* listing.h - check attention against the tokens that a head lists as read. */
#ifndef KVP_TESTS_RECALL_LISTING_H
#define KVP_TESTS_RECALL_LISTING_H

#include "tests/support/manner.h"

/* By rising position. */
struct listing {
	uint32_t nr_tokens;
	struct kvp_kept_token *tokens;
	float *keys;
	float *values;
};

/* Fails the test unless each token is as it was appended, as closely as its bits allow. */
struct listing listing_read(const struct shadow *shadow, uint32_t layer, uint32_t head);
void listing_free(struct listing *listing);

/*
 * Right after the call. A listing speaks for the last query, and for the others only if the
 * pager took them @together, or skips nothing. Adds to @tally, which may be NULL.
 */
void listing_check(const struct shadow *shadow, const struct kvp_attend_call *call,
		   const struct kvp_attend_item *item, bool together, struct tally *tally);

/* One checked batch. Passes the pager's error on. */
int listing_attend(struct shadow *const *shadows, uint32_t nr_shadows, uint32_t layer,
		   uint32_t nr_queries, struct manner *manner);

/* Every layer of a step, which it leaves open. After an error it has been aborted. */
int listing_forward(struct shadow *const *shadows, uint32_t nr_shadows, uint32_t nr_tokens,
		    struct manner *manner);

/* The same with a commit. */
void listing_step(struct shadow *const *shadows, uint32_t nr_shadows, uint32_t nr_tokens,
		  struct manner *manner);

#endif
