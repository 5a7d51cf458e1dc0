/*
 * latent.h - sequences whose older tokens are projected into latent pages.
 *
 * Those pages belong to an inner sequence, seq->latent, on the projections' inner model.
 * It is an ordinary one, so it quantizes, spills and forks as any other, and it is in its
 * outer sequence's turn. Invariants:
 *
 *  Z1. The inner sequence has the positions [0, its length), and is never in a step between calls.
 *  Z2. The outer tables have the positions from that length on, and the sinks.
 *
 * A sink is in both, and only the outer one counts.
 */
#ifndef KVP_PAGER_LATENT_LATENT_H
#define KVP_PAGER_LATENT_LATENT_H

#include "pager/latent/feed.h"
#include "pager/latent/projections.h"
#include "pager/policy/policy.h"

/* The positions [first, end) of a layer that attention takes from latents. */
static inline struct kvp_span kvp_latent_span(const struct kvp_seq *seq, uint32_t layer)
{
	const struct kvp_seq *inner = seq->latent;
	const struct kvp_layer *own = &inner->model->layers[layer];
	uint32_t first = seq->policy->spec.sinks;

	for (uint32_t i = own->first_stream; i < own->first_stream + own->nr_kv_heads; i++)
		first = kvp_max(first, inner->nr_tokens - kvp_table_kept_tokens(&inner->tables[i]));
	return (struct kvp_span){ kvp_min(first, inner->nr_tokens), inner->nr_tokens };
}

/* For any sequence. */
static inline uint32_t kvp_latent_count(const struct kvp_seq *seq, uint32_t layer)
{
	const struct kvp_span span =
		seq->latent ? kvp_latent_span(seq, layer) : (struct kvp_span){ 0 };

	return span.end - span.first;
}

/* Some tokens of one layer, in both forms. The rows are in the backend's memory. */
struct kvp_converter {
	const struct kvp_seq *seq;
	uint32_t layer;
	const struct kvp_executor *executor;
	struct kvp_order *order;
	struct kvp_rows latents[KVP_NR_HALVES]; /* [tokens][slices][dim] */
	struct kvp_rows dense[KVP_NR_HALVES]; /* [tokens][heads][dim] */
};

/* None of these needs the lock. Only the first @nr_dense halves get dense rows. */
void kvp_converter_carve(struct kvp_converter *converter, struct kvp_carving *carving,
			 uint32_t nr_tokens, uint32_t nr_dense);
/* Makes both latents. Takes RoPE off the dense keys for that. */
int kvp_converter_project(const struct kvp_converter *converter, uint32_t position,
			  uint32_t nr_tokens);
/* Makes the halves that have dense rows. */
int kvp_converter_expand(const struct kvp_converter *converter, uint32_t position,
			 uint32_t nr_tokens);
/* Values from weighted sums of their latents: [@nr_queries][query heads] of each. */
int kvp_converter_expand_sums(const struct kvp_converter *converter, struct kvp_rows sums,
			      struct kvp_rows values, uint32_t nr_queries);

/* The rest need the lock, and may sleep. */

/* Projects the whole pages of tokens that are old enough. A failure loses nothing. */
int kvp_latent_fold(struct kvp_seq *seq);

/*
 * Expands a part of a layer's span into a caller's rows, [tokens][@nr_heads][dim], for the
 * heads from @first_head on.
 */
struct kvp_reading;
int kvp_latent_read(struct kvp_seq *seq, uint32_t layer, uint32_t first_head, uint32_t nr_heads,
		    const struct kvp_reading *reading);

#endif
