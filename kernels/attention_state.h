/*
 * attention_state.h - the layout of a unit's scratch:
 *
 *	[nr_lanes][nr_rows]	running softmaxes, as kernel.h describes them
 *	[nr_rows][nr_pages]	mass records, if mass was asked for
 */
#ifndef KVP_KERNELS_ATTENTION_STATE_H
#define KVP_KERNELS_ATTENTION_STATE_H

#include "kernels/attention.h"

#define KVP_LOG2_E 1.44269504088896340736f

/*
 * Work, in multiply-adds, that is worth a thread: about 10 microseconds, which
 * is what waking one costs.
 */
#define KVP_THREAD_WORK (1u << 18)

/* What one row gave one page. It becomes a mass once the row's final sum is known. */
enum {
	KVP_RECORD_MAX, /* the row's, after this page */
	KVP_RECORD_SUM, /* of the weights; 0 if the row does not see the page */
	KVP_RECORD_WEIGHTS, /* [page_tokens] 2^(logit - max), for token mass only */
};

static inline size_t kvp_unit_rows(const struct kvp_attn *attn, const struct kvp_attn_unit *unit)
{
	return (size_t)unit->nr_queries * attn->group;
}

static inline size_t kvp_state_pitch(const struct kvp_attn *attn)
{
	return attn->layout.value_pitch + KVP_STATE_EXTRA;
}

static inline float *kvp_row_state(const struct kvp_attn *attn, const struct kvp_attn_unit *unit,
				   size_t lane, size_t row)
{
	return unit->state + (lane * kvp_unit_rows(attn, unit) + row) * kvp_state_pitch(attn);
}

/* 0 if the unit keeps no records. */
static inline size_t kvp_record_floats(const struct kvp_attn *attn,
				       const struct kvp_attn_unit *unit)
{
	if (unit->token_mass)
		return KVP_RECORD_WEIGHTS + attn->layout.page_tokens;
	return unit->page_mass ? KVP_RECORD_WEIGHTS : 0;
}

static inline float *kvp_row_record(const struct kvp_attn *attn, const struct kvp_attn_unit *unit,
				    size_t row, uint32_t page)
{
	size_t index = row * (unit->end_page - unit->first_page) + page - unit->first_page;

	return kvp_row_state(attn, unit, unit->nr_lanes, 0) + index * kvp_record_floats(attn, unit);
}

#endif
