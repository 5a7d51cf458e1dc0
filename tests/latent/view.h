/* view.h - a layer as attention sees it, held to what its projections make of the shadow. */
#ifndef KVP_TESTS_LATENT_VIEW_H
#define KVP_TESTS_LATENT_VIEW_H

#include "tests/latent/projections.h"
#include "tests/support/probe.h"

struct view {
	const struct shadow *shadow;
	uint32_t layer;
	uint32_t first; /* a window may have left the positions before it behind */
	uint32_t end;
	/* The latent positions are consecutive. Both are 0 if there are none. */
	uint32_t latent_first;
	uint32_t latent_end;
	uint8_t fewest_bits[2]; /* of keys, and of values */
	struct kvp_kept_token *tokens; /* [end] */
	float *rows[2]; /* keys and values, [nr_kv_heads][end][dim] */
};

struct view view_read(const struct shadow *shadow, uint32_t layer);
void view_free(struct view *view);

/*
 * Fails the test unless each token is what was appended or, if it is latent, what @projections
 * make of that, as closely as its bits allow.
 */
void view_check_tokens(const struct view *view, const struct projections *projections);

/* kvp_seq_read() gives the same from position @first on. */
void view_check_read(const struct view *view, uint32_t first);

/* Compares @item's outputs with the reference over these rows. */
void view_check_attention(const struct view *view, const struct kvp_attend_call *call,
			  const struct kvp_attend_item *item);

#endif
