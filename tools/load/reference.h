/*
 * reference.h - one token's attention in double precision.
 *
 * It is fed a piece at a time, so its memory does not depend on the context, and
 * it does not care where the pieces come from.
 */
#ifndef KVP_TOOLS_LOAD_REFERENCE_H
#define KVP_TOOLS_LOAD_REFERENCE_H

#include "tools/load/kept.h"
#include "tools/load/synth.h"

struct kvp_reference {
	const struct kvp_geometry *geometry;
	struct kvp_reference_head *heads; /* [nr_q_heads] */
};

/* Returns -ENOMEM or 0. */
int kvp_reference_init(struct kvp_reference *reference, const struct kvp_geometry *geometry);
void kvp_reference_destroy(struct kvp_reference *reference);

/* Starts over with @queries, [nr_q_heads][key_dim]. */
void kvp_reference_begin(struct kvp_reference *reference, const float *queries);

/* Attends to the tokens of @span, which @piece holds. */
void kvp_reference_add(struct kvp_reference *reference, const struct kvp_span *span,
		       const struct kvp_piece *piece);

/* Attends to what @kept holds from position @first on, and its latest query did not skip. */
void kvp_reference_add_kept(struct kvp_reference *reference, const struct kvp_kept *kept,
			    uint32_t first);

/*
 * How far a query head's @output, [value_dim], and @log_sum_exp are off, in units of
 * what single-precision rounding could explain. Above 1 is wrong; NaN gives infinity.
 */
double kvp_reference_error(const struct kvp_reference *reference, uint32_t q_head,
			   const float *output, float log_sum_exp);

/*
 * The same where the head also attended to tokens that the reference has not seen, whose values
 * are within @value_bound. It counts only what no such tokens could explain.
 */
double kvp_reference_excess(const struct kvp_reference *reference, uint32_t q_head,
			    const float *output, float log_sum_exp, double value_bound);

/* For outputs of 16 bits: the distance from the right one, over its norm. NaN gives infinity. */
double kvp_reference_relative_error(const struct kvp_reference *reference, uint32_t q_head,
				    const float *output);

#endif
