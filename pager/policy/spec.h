/*
 * spec.h - a policy string, parsed.
 *
 * A policy is a composition: a scorer says who matters, a budget rule how many
 * stay in each layer and head, and a precision rule how they are stored. Each
 * published method is a preset of those parts.
 */
#ifndef KVP_PAGER_POLICY_SPEC_H
#define KVP_PAGER_POLICY_SPEC_H

#include "pager/recode.h"

#define KVP_SCORER_NAME_BYTES 32
/* A `recent` that stands for half of the budget. */
#define KVP_HALF_BUDGET UINT32_MAX

struct kvp_pass;
struct kvp_projections;
struct kvp_scorer_ops;

struct kvp_preset {
	const char *name;
	uint32_t traits; /* KVP_POLICY_*; 0 for "exact" */
	/* It takes the parameters named here, and those that its traits imply. */
	const char *defaults;
	const struct kvp_scorer_ops *scorer; /* optional, as are all hooks */
	/* Before each round of a compression. */
	int (*prepare)(struct kvp_pass *pass);
	/* Evicts from the tables of one layer. */
	void (*evict)(struct kvp_pass *pass, struct kvp_table *tables, uint32_t nr_tables);
	/* Returns whether it made a wish for any token of the table. It may also evict. */
	bool (*wish)(struct kvp_pass *pass, struct kvp_table *table);
	enum kvp_scheme scheme;
	bool scores_by_layer; /* a layer's heads pool their scores, and keep the same tokens */
	bool may_lag; /* it promises no bound after every step, when that would mean waiting */
	bool always_recalls; /* it needs no lower tier for that */
	bool is_auto; /* it aims at bytes, not tokens, and so can also yield to pressure */
};

/* The values of quant=. The first four are enum kvp_code. */
enum kvp_quant {
	KVP_QUANT_F16 = KVP_NR_CODES,
	KVP_QUANT_BF16
};
enum kvp_pool_kind {
	KVP_POOL_MEAN,
	KVP_POOL_MAX
};
enum kvp_schedule {
	KVP_SCHEDULE_PAPER,
	KVP_SCHEDULE_KVPRESS
};
enum kvp_positions {
	KVP_POSITIONS_ORIGINAL,
	KVP_POSITIONS_RANK
};
enum kvp_recall_choice {
	KVP_RECALL_IF_POSSIBLE,
	KVP_RECALL_ON,
	KVP_RECALL_OFF
};
enum kvp_scales_kind {
	KVP_SCALES_ROTATED,
	KVP_SCALES_CHANNEL
};

/* A stretch of a policy string. */
struct kvp_text {
	const char *at;
	size_t len;
};

/* docs/policies.md describes the parameters. */
struct kvp_spec {
	const struct kvp_preset *preset;
	uint32_t budget, sinks, recent, window, width, stride, rings, segment, residual;
	uint32_t quant, kquant, vquant, scales, pool, schedule, positions, recall, hot, dense,
		every;
	double ratio, alpha, beta, drop, growth, gamma, recovery, heavy, local, salient, probes;
	double max_error, tolerance, keep, decode, recent_share;
	char scorer_name[KVP_SCORER_NAME_BYTES];
	struct kvp_text path; /* of projections; valid only as long as the string is */
	bool positions_given;

	/* Set by kvp_spec_bind(). */
	const struct kvp_scorer_ops *scorer;
	const struct kvp_scorer *user_scorer;
	bool recalls;
	struct kvp_ladder ladder;
	uint8_t keys_only_format; /* beside the ladder, for pages whose values wait; or 0 */
	uint8_t nr_latent_rungs; /* of the ladder, whose first is all that exact tokens have */

	struct kvp_projections *projections; /* set by kvp_projections_get() */
};

/* @text may be NULL. */
int kvp_spec_parse(const char *text, struct kvp_spec *out);

/* Needs the lock. Settles what depends on the model, or says why it does not suit. */
int kvp_spec_bind(struct kvp_spec *spec, const struct kvp_model *model);

/* For the inner sequence of one that has @outer. */
struct kvp_spec kvp_spec_for_latents(const struct kvp_spec *outer);

/* NULL past the last. */
const struct kvp_preset *kvp_preset(uint32_t index);

static inline uint8_t kvp_spec_last_format(const struct kvp_spec *spec)
{
	return spec->ladder.formats[spec->ladder.nr_rungs - 1];
}

/* Whether heads compete with each other or vote, so that a layer is decided at once. */
static inline bool kvp_spec_spans_layer(const struct kvp_spec *spec)
{
	return spec->alpha < 1 || spec->preset->scores_by_layer;
}

#endif
