/* problem.h - one unit of attention with its table, made from a seed, solved and checked. */
#ifndef KVP_TESTS_BACKEND_PROBLEM_H
#define KVP_TESTS_BACKEND_PROBLEM_H

#include "tests/backend/rows.h"

#define MAX_GROUP 71
#define MAX_BATCH 66
#define WHOLE UINT32_MAX

/* What a test chooses. The rest is random. */
struct spec {
	uint32_t nr_queries;
	uint32_t nr_slots; /* an edited table rounds them up to whole pages */
	bool edited; /* with holes, positions, and shifts if there is RoPE */
	uint8_t format; /* 0, if edited: a mixture */
	bool on_device;
	/* Powers of two, or 0 for 1. Queries shrink as keys grow. Not for edited tables. */
	float key_gain;
	float value_gain;
};

/* The arrays go by page, or by slot. */
struct table {
	uint32_t nr_pages;
	struct kvp_page_ref *refs;
	struct kvp_page_extra *extras;
	uint32_t *positions;
	uint32_t *shifts;
	float *keys; /* as the pages decode, and shifted */
	float *values;

	struct tokens sample; /* what edited pages draw from */
	struct kvp_scales *scales[NR_SCHEMES];
	struct buffer frames; /* on a device: two for each page, of which one is POISON */
	size_t frame_bytes;
	bool *stale; /* since the last solve */
	void *copy;
};

struct problem {
	const struct kvp_attn *attn;
	struct spec spec;
	struct table table;
	struct kvp_attn_unit unit;
	struct tensor queries;
	struct tensor output;
	struct buffer log_sum_exp;
	struct buffer page_mass;
	struct buffer token_mass;
	struct buffer weights;
	uint32_t *first_visible;
	float sink_logits[MAX_GROUP];
	uint32_t nr_earlier; /* solves whose masses the next one adds to; with 0 it clears them */
};

/* With RoPE in a third of the calls that may have @edited tables. */
struct kvp_attn attn_make(struct kvp_layout layout, uint32_t group, bool edited, uint64_t *state);
void attn_free(struct kvp_attn *attn);

struct problem *problem_make(const struct kvp_attn *attn, struct spec spec, uint64_t *state);
void problem_free(struct problem *p);
void problem_describe(const struct problem *p);

static inline size_t unit_slots(const struct problem *p)
{
	return (size_t)(p->unit.end_page - p->unit.first_page) * p->attn->layout.page_tokens;
}

void table_init(struct problem *p, uint64_t *state);
void table_destroy(struct problem *p);
/* Gives @page other tokens, in another frame. */
void table_renew(struct problem *p, uint32_t page, uint64_t *state);
/* Takes a page of a table that is not edited from the table's keys and values. */
void table_store(struct problem *p, uint32_t page);

/* Runs the units together, on dirty scratch, in pieces of 1 to @max_pages pages. */
void solve(struct problem *const *problems, uint32_t nr_problems, uint32_t max_pages,
	   uint64_t *state);

/* Against the reference: the queries [first, end), and the masses too if that is all of them. */
void check_queries(const struct problem *p, uint32_t first, uint32_t end);

static inline void check(const struct problem *p)
{
	check_queries(p, 0, p->unit.nr_queries);
}

bool query_sees(const struct problem *p, uint32_t query, size_t slot);

#endif
