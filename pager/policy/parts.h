/*
 * parts.h - the scorers and rules that presets are made of.
 *
 * They run with the sequence's turn and without the lock, and never touch a frame.
 */
#ifndef KVP_PAGER_POLICY_PARTS_H
#define KVP_PAGER_POLICY_PARTS_H

#include "base/order.h"
#include "pager/policy/policy.h"

/* Models park their spare attention on the first few tokens, whatever a policy calls sinks. */
#define KVP_NR_SINKS 4

static inline bool kvp_trims_windows(const struct kvp_seq *seq)
{
	return seq->model->has_windows && (seq->flags & KVP_SEQ_TRIM_WINDOWS);
}

/* ---- Scorers ---- */

/* What one query paid to one table. */
struct kvp_sight {
	struct kvp_table *table;
	const struct kvp_spec *spec;
	const struct kvp_history *history;
	uint32_t layer;
	uint32_t position;
	uint32_t previous_end; /* the position after the query that was observed before it */
	uint32_t nr_rows;
	uint32_t nr_slots;
	float *weights; /* [nr_rows][nr_slots]; the scorer may overwrite them */
	struct kvp_rows output; /* [1][nr_rows][value_dim], if the scorer reads it */
};

struct kvp_scorer_ops {
	void (*observe)(const struct kvp_sight *sight);
	/* The rest are optional. The state of a slot, for @group query heads. Default: 1. */
	uint32_t (*nr_words)(const struct kvp_spec *spec, uint32_t group);
	/* The state of a head: a multiple of four bytes, which start as zeros. Default: none. */
	uint32_t (*head_bytes)(const struct kvp_layout *layout);
	/* The position from which it observes the open step's queries. Default: all. */
	uint32_t (*first_observed)(const struct kvp_seq *seq);
	void (*arrive)(struct kvp_table *table, uint32_t slot, const struct kvp_arrival *arrival);
	/* If it learns by mail: stands in for arrive() until that is called, if it ever is. */
	void (*guess)(struct kvp_table *table, uint32_t slot);
	/* Default: the first word, as a float. */
	float (*score)(const struct kvp_table *table, uint32_t slot);
	uint32_t interval; /* of shorter steps, it observes one query in so many */
	bool reads_output;
};

/* One key or query that is not finite spoils a whole row of weights, which then counts as 0. */
static inline float kvp_weight(float weight)
{
	uint32_t bits = kvp_float_bits(weight);

	/* On the bits, or loops would not vectorize. */
	return kvp_float_from_bits(kvp_choose((int32_t)(bits & INT32_MAX) < 0x7f800000, bits, 0));
}

/* Leaves the mean over the rows in the first. */
const float *kvp_sight_mean(const struct kvp_sight *sight);

extern const struct kvp_scorer_ops kvp_scorer_sum; /* H2O */
extern const struct kvp_scorer_ops kvp_scorer_window; /* SnapKV */
extern const struct kvp_scorer_ops kvp_scorer_last; /* TOVA */
extern const struct kvp_scorer_ops kvp_scorer_hits; /* Scissorhands */
extern const struct kvp_scorer_ops kvp_scorer_cascade;
extern const struct kvp_scorer_ops kvp_scorer_recovery; /* FastGen */
extern const struct kvp_scorer_ops kvp_scorer_saliency; /* ZipCache */
extern const struct kvp_scorer_ops kvp_scorer_pyramid; /* PyramidInfer */
extern const struct kvp_scorer_ops kvp_scorer_influence; /* ours */

/* ---- What rules work with ---- */

/* Scratch with room for one table's slots or, if the policy spans a layer, for all of those. */
struct kvp_workspace {
	uint64_t *picks;
	uint64_t *keys;
	float *scores;
	uint8_t *wishes; /* of one table */
	void *staging;
	uint64_t staging_bytes;
};

static inline struct kvp_staging kvp_pass_staging(const struct kvp_pass *pass,
						  const struct kvp_table *table)
{
	return kvp_staging_at(pass->workspace->staging, pass->workspace->staging_bytes,
			      &table->ledger->layer->layout);
}

/* Leaves the table's tokens in @picks by rising position. Uses the workspace's keys. */
uint32_t kvp_pass_list(const struct kvp_pass *pass, const struct kvp_table *table, uint64_t *picks);

/* Positions by cache rank are right again once the shifts are settled, which uses the workspace. */
void kvp_pass_evict(struct kvp_pass *pass, struct kvp_table *table, uint32_t slot);
void kvp_pass_settle_shifts(const struct kvp_pass *pass, struct kvp_table *table);

/* The wishes for @table, with none made yet. */
uint8_t *kvp_pass_wishes(const struct kvp_pass *pass, const struct kvp_table *table);

/* Orders tokens by score, and the older first among equals. */
static inline uint64_t kvp_rank_key(float score, uint32_t position)
{
	return (uint64_t)kvp_float_order(score) << 32 | position;
}

/* ---- Budget rules ---- */

static inline uint32_t kvp_spec_recent(const struct kvp_spec *spec, uint32_t budget)
{
	return spec->recent == KVP_HALF_BUDGET ? kvp_excess(budget, spec->sinks) / 2 : spec->recent;
}

/* The tokens that each head of @layer may keep, on average. */
uint32_t kvp_layer_budget(const struct kvp_pass *pass, const struct kvp_layer *layer);

/* What a page of @format adds to the footprint. */
uint64_t kvp_page_cost(const struct kvp_table *table, uint8_t format);

/* The part of the footprint that no eviction lowers. */
uint64_t kvp_fixed_bytes(const struct kvp_seq *seq);

/* kvp_seq_full_footprint() with a page in every table for the tokens to come. */
uint64_t kvp_footprint_with_tails(const struct kvp_seq *seq);

/* For the free frames of arenas, so that the pager as a whole shows the ratio too. */
#define KVP_POOL_MARGIN 1.03

/* What ratio= allows the footprint now; 0 without one. */
uint64_t kvp_ratio_limit(const struct kvp_seq *seq);

/* Needs the lock. The part of that which the policy aims its own tables at, or 0. */
uint64_t kvp_ratio_bytes(const struct kvp_seq *seq);

/*
 * Whether pass->round is to be run; if so, sets its budget. Under a ratio the first round is
 * lazy about holes, the tight one closes them all, and later ones lower the budget.
 */
bool kvp_budget_needs_round(struct kvp_pass *pass);

#define KVP_TIGHT_ROUND 1

/* ---- Eviction and precision rules: see struct kvp_preset ---- */

#define KVP_MAX_RINGS 16

void kvp_evict_lowest(struct kvp_pass *pass, struct kvp_table *tables, uint32_t nr_tables);
void kvp_evict_cascade(struct kvp_pass *pass, struct kvp_table *tables, uint32_t nr_tables);
void kvp_evict_full_pages(struct kvp_pass *pass, struct kvp_table *tables, uint32_t nr_tables);
void kvp_evict_pyramid(struct kvp_pass *pass, struct kvp_table *tables, uint32_t nr_tables);
void kvp_evict_fastgen(struct kvp_pass *pass, struct kvp_table *tables, uint32_t nr_tables);

/* Lists the tokens that are as they were appended, but for sinks and the residual window. */
uint32_t kvp_list_quantizable(const struct kvp_pass *pass, const struct kvp_table *table,
			      uint32_t nr_sinks);
uint32_t kvp_count_fresh(const struct kvp_table *table);

bool kvp_wish_uniform(struct kvp_pass *pass, struct kvp_table *table);
bool kvp_wish_all(struct kvp_pass *pass, struct kvp_table *table);
bool kvp_wish_kivi(struct kvp_pass *pass, struct kvp_table *table);
bool kvp_wish_salient(struct kvp_pass *pass, struct kvp_table *table);

/* ---- "auto" ---- */

/* The least that it makes of a footprint. */
uint64_t kvp_auto_floor(const struct kvp_seq *seq);

/* Whether pass->round is to be run. Each round but a quick first one makes a plan. */
bool kvp_auto_needs_round(struct kvp_pass *pass);
int kvp_auto_prepare(struct kvp_pass *pass);
bool kvp_auto_wish(struct kvp_pass *pass, struct kvp_table *table);

#endif
