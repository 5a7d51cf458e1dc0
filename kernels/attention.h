/*
 * attention.h - causal attention through a block table, a few pages at a time.
 *
 * A unit is some consecutive queries against one stream. Its pages arrive in
 * order, in pieces of any size, and are folded into a running softmax, so they
 * need never be in memory together. Threads split a unit by tiles of rows or,
 * when it has few rows, by lanes: interleaved spans of pages whose results are
 * merged by log-sum-exp. Neither depends on the pieces, so the result does not.
 */
#ifndef KVP_KERNELS_ATTENTION_H
#define KVP_KERNELS_ATTENTION_H

#include "kernels/quant.h"
#include "kernels/rope.h"
#include "kernels/workers.h"

/* On the CPU, a unit that has lanes keeps no more rows of state than this. */
#define KVP_ATTN_LANE_ROWS 64

#define KVP_LOG2_E 1.44269504088896340736f

struct kvp_kernel;

/* What all units of a call have in common. */
struct kvp_attn {
	struct kvp_layout layout;
	uint32_t group; /* query heads for each stream */
	uint32_t window; /* 0: none */
	float scale;
	float softcap; /* 0: none */
	const struct kvp_rope *rope; /* for pieces that have shifts */
};

struct kvp_attn_unit {
	struct kvp_rows queries; /* [nr_queries][group][key_dim] */
	struct kvp_rows output; /* [nr_queries][group][value_dim] */
	uint32_t nr_queries;
	uint32_t position; /* of the first query */
	const uint32_t *first_visible; /* optional [nr_queries] */
	const float *sink_logits; /* optional [group] */

	uint32_t first_page; /* the pieces cover [first_page, end_page) of the table */
	uint32_t end_page;
	/*
	 * A hint, with extras: unless it is 0, positions are consecutive from the first
	 * query's slot to the end, and the last query's is just before this one. Without
	 * extras, every slot's number is its position.
	 */
	uint32_t end_slot;
	uint32_t nr_lanes;
	float *state; /* kvp_attn_state_bytes() of scratch, 64-byte aligned */

	float *log_sum_exp; /* optional [nr_queries][log_sum_exp_pitch] */
	uint32_t log_sum_exp_pitch;
	/* Optional, and added to. Units that are finished together must not share them. */
	float *page_mass; /* [end_page] */
	float *token_mass; /* [end_page][page_tokens], up to the last query's slot */
	/* Where a device leaves the kept weights, query after query. The CPU has them in state. */
	float *weights;
	bool keeps_weights; /* for kvp_attn_weights(); excludes the two masses */
	/* Its pages all have this format, unless it is 0 and its pieces have extras. */
	uint8_t format;
	enum kvp_format type; /* of most of the table's floats */
};

/* Set in the position of a slot whose token was evicted. Its bytes may be anything. */
#define KVP_HOLE (1u << 31)

/* What a table that a lossy policy edits knows of a page, beside its reference. */
struct kvp_page_extra {
	struct kvp_scales *scales; /* NULL unless the page is quantized */
	uint16_t nr_holes; /* among its first nr_tokens slots */
	uint16_t owner_bits; /* kernels ignore them */
};

struct kvp_attn_piece {
	const struct kvp_attn_unit *unit;
	const struct kvp_page_ref *pages; /* [nr_pages]: the table from first_page on */
	uint32_t first_page;
	uint32_t nr_pages;

	/*
	 * Both or neither, from first_page on. With them, any page may be partly
	 * filled, and a reference's position means nothing. Positions rise within a
	 * page, those of holes included, but not from page to page.
	 */
	const struct kvp_page_extra *extras; /* [nr_pages] */
	const uint32_t *positions; /* [nr_pages][page_tokens] */
	/* Optional [nr_pages][page_tokens], never rising within a page: see kvp_rope_shift(). */
	const uint32_t *shifts;
};

KVP_ANYWHERE size_t kvp_unit_rows(const struct kvp_attn *attn, const struct kvp_attn_unit *unit)
{
	return (size_t)unit->nr_queries * attn->group;
}

KVP_ANYWHERE size_t kvp_unit_pages(const struct kvp_attn_unit *unit)
{
	return unit->end_page - unit->first_page;
}

KVP_ANYWHERE bool kvp_unit_wants_mass(const struct kvp_attn_unit *unit)
{
	return unit->page_mass || unit->token_mass;
}

/* The lowest position that query @query of the unit sees. */
KVP_ANYWHERE uint32_t kvp_attn_first_visible(const struct kvp_attn *attn,
					     const struct kvp_attn_unit *unit, uint32_t query)
{
	uint32_t end = unit->position + query + 1;
	uint32_t first = attn->window && end > attn->window ? end - attn->window : 0;

	if (unit->first_visible && unit->first_visible[query] > first)
		return unit->first_visible[query];
	return first;
}

/* How many lanes suit a unit whose queries and pages are set. */
uint32_t kvp_attn_lanes(const struct kvp_attn *attn, const struct kvp_attn_unit *unit,
			uint32_t nr_threads);

/* A multiple of 64. */
size_t kvp_attn_state_bytes(const struct kvp_attn *attn, const struct kvp_attn_unit *unit);

/* Folds in at most one piece of each unit. */
void kvp_attn_accumulate(const struct kvp_attn *attn, const struct kvp_kernel *kernel,
			 const struct kvp_executor *executor, const struct kvp_attn_piece *pieces,
			 uint32_t nr_pieces);

/* Writes the outputs of units that have had all their pages. */
void kvp_attn_finish(const struct kvp_attn *attn, const struct kvp_executor *executor,
		     const struct kvp_attn_unit *units, uint32_t nr_units);

/*
 * Of a finished unit that keeps weights: one query's softmax,
 * [group][end_page - first_page][page_tokens], with 0 for the slots it does not see.
 */
float *kvp_attn_weights(const struct kvp_attn *attn, const struct kvp_attn_unit *unit,
			uint32_t query);

#endif
