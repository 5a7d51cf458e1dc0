/*
 * attention_state.h - the layout of a unit's scratch:
 *
 *	[nr_lanes][nr_rows]	running softmaxes, as kernel.h describes them
 *	[nr_rows][nr_pages]	weights, [page_tokens] each, if they or token mass were asked for
 *	[nr_rows][nr_pages]	records, if weights or any mass were
 */
#ifndef KVP_KERNELS_ATTENTION_STATE_H
#define KVP_KERNELS_ATTENTION_STATE_H

#include "kernels/attention.h"
#include "kernels/kernel.h"

/* What one row gave one page. It becomes a mass once the row's final sum is known. */
enum {
	KVP_RECORD_MAX, /* the row's, after this page */
	KVP_RECORD_SUM, /* of the weights, if mass was asked for; 0 if the row sees none */
	KVP_RECORD_FLOATS,
};

static inline size_t kvp_state_pitch(const struct kvp_attn *attn)
{
	return attn->layout.state_values + KVP_STATE_EXTRA;
}

static inline float *kvp_row_state(const struct kvp_attn *attn, const struct kvp_attn_unit *unit,
				   size_t lane, size_t row)
{
	return unit->state + (lane * kvp_unit_rows(attn, unit) + row) * kvp_state_pitch(attn);
}

/* For each row and page. Either is 0 if the unit keeps none. */
static inline size_t kvp_weight_floats(const struct kvp_attn *attn,
				       const struct kvp_attn_unit *unit)
{
	return unit->keeps_weights || unit->token_mass ? attn->layout.page_tokens : 0;
}

static inline size_t kvp_record_floats(const struct kvp_attn_unit *unit)
{
	return unit->keeps_weights || kvp_unit_wants_mass(unit) ? KVP_RECORD_FLOATS : 0;
}

/* 2^(logit - max), with the max of each page's record, until the unit is finished. */
static inline float *kvp_row_weights(const struct kvp_attn *attn, const struct kvp_attn_unit *unit,
				     size_t row)
{
	return kvp_row_state(attn, unit, unit->nr_lanes, 0) +
	       row * kvp_unit_pages(unit) * kvp_weight_floats(attn, unit);
}

static inline float *kvp_row_records(const struct kvp_attn *attn, const struct kvp_attn_unit *unit,
				     size_t row)
{
	return kvp_row_weights(attn, unit, kvp_unit_rows(attn, unit)) +
	       row * kvp_unit_pages(unit) * KVP_RECORD_FLOATS;
}

#endif
