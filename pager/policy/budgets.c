/* budgets.c - how many tokens each layer may keep. */
#include <math.h>

#include "pager/budget.h"
#include "pager/policy/parts.h"
#include "pager/recall/recall.h"

/* Under a ratio, this share of a head's pages is left for holes to gather in. */
#define SLACK_SHARE 32
/* Without need, holes are closed once they would fill this share of the pages. */
#define LAZY_SHARE 8

/* From 0 at the first layer that has streams of its own to 1 at the last. */
static double depth_of(const struct kvp_model *model, const struct kvp_layer *layer)
{
	uint32_t nr_before = 0, nr_layers = 0;

	for (const struct kvp_layer *other = model->layers;
	     other < model->layers + model->nr_layers; other++) {
		nr_before += other->appends && other < layer;
		nr_layers += other->appends;
	}
	return nr_layers > 1 ? (double)nr_before / (nr_layers - 1) : 0.5;
}

/* Halves round down, so that a pair of layers cannot pass the mean. */
static uint32_t nearest(double nr_tokens)
{
	return (uint32_t)ceil(nr_tokens - 0.5 - 1e-9);
}

/* PyramidKV's slope, about @mean. No layer gets more than there is. */
static double pyramid(double mean, double least, double most, double depth)
{
	double top = fmin(2 * mean - least, most);

	return top - 2 * (top - mean) * depth;
}

uint32_t kvp_layer_budget(const struct kvp_pass *pass, const struct kvp_layer *layer)
{
	const struct kvp_spec *spec = pass->spec;
	uint32_t budget = pass->budget, nr_tokens = pass->seq->nr_tokens;
	uint32_t nr_protected = spec->sinks + kvp_spec_recent(spec, budget);
	double nr_free = (double)kvp_excess(budget, nr_protected), most, depth;

	if (!spec->growth && spec->beta == 1)
		return budget;
	if (nr_tokens <= budget)
		return budget;
	depth = depth_of(pass->seq->model, layer);
	most = (double)kvp_excess(nr_tokens, nr_protected);
	if (spec->growth)
		return nearest(budget + fmin(spec->growth * budget, 2 * nr_free) * (depth - 0.5));
	if (spec->schedule == KVP_SCHEDULE_KVPRESS) {
		double last = pyramid(budget, budget / spec->beta, most, 1);

		if (last < nr_protected || last > budget)
			return budget;
		return (uint32_t)nearbyint(pyramid(budget, budget / spec->beta, most, depth));
	}
	if (nr_tokens < 2 * nr_free)
		return budget;
	return nr_protected + nearest(pyramid(nr_free, floor(nr_free / spec->beta), most, depth));
}

uint64_t kvp_page_cost(const struct kvp_table *table, uint8_t format)
{
	const struct kvp_layer *layer = table->ledger->layer;
	uint64_t bytes = kvp_layer_frame_bytes(table->seq->pager, layer, format, true) +
			 sizeof(struct kvp_frame) + kvp_metadata_cost(sizeof(struct kvp_page)) +
			 kvp_entry_bytes(table);

	if (kvp_format_scheme(format) == KVP_SCHEME_RANGED_32)
		bytes += kvp_metadata_cost(kvp_scales_bytes(&layer->layout, KVP_SCHEME_RANGED_32));
	return bytes;
}

uint64_t kvp_fixed_bytes(const struct kvp_seq *seq)
{
	return kvp_seq_bytes(seq->model) + seq->policy->len_bytes +
	       seq->token_capacity * sizeof(*seq->token_ids);
}

uint64_t kvp_footprint_with_tails(const struct kvp_seq *seq)
{
	uint64_t bytes = kvp_seq_full_footprint(seq);

	for (const struct kvp_table *table = seq->tables;
	     table < seq->tables + seq->model->nr_streams; table++)
		if (table->nr_slots % kvp_page_tokens(table) == 0)
			bytes += kvp_page_cost(table, table->format);
	return bytes;
}

uint64_t kvp_ratio_limit(const struct kvp_seq *seq)
{
	double ratio = seq->policy->spec.ratio * KVP_POOL_MARGIN;

	return ratio ? kvp_max((uint64_t)((double)kvp_seq_dense_16bit_bytes(seq) / ratio), 1) : 0;
}

/* Every step reads all hot tokens, so their number is limited. Each is taken to be at int4. */
static uint64_t hot_limit(const struct kvp_seq *seq)
{
	const struct kvp_spec *spec = &seq->policy->spec;
	uint8_t format = spec->ladder.formats[kvp_min(KVP_CODE_INT4, spec->ladder.nr_rungs - 1)];
	uint64_t nr_pages = spec->tolerance ? kvp_div_up(spec->hot, seq->model->page_tokens) : 0;
	uint64_t bytes = kvp_fixed_bytes(seq);

	for (const struct kvp_layer *layer = seq->model->layers;
	     layer < seq->model->layers + seq->model->nr_layers; layer++)
		if (layer->appends)
			bytes += layer->nr_kv_heads * nr_pages *
				 kvp_page_cost(&seq->tables[layer->first_stream], format);
	return bytes;
}

uint64_t kvp_ratio_bytes(const struct kvp_seq *seq)
{
	uint64_t bytes = kvp_ratio_limit(seq);

	if (!bytes || !seq->recall)
		return bytes;
	if (!seq->policy->spec.preset->is_auto)
		return 0;
	bytes = kvp_excess(bytes, kvp_recall_fixed_bytes(seq));
	return kvp_clamp(bytes, 1, hot_limit(seq));
}

static uint32_t least_budget(const struct kvp_seq *seq)
{
	const struct kvp_spec *spec = &seq->policy->spec;

	return spec->sinks + kvp_spec_recent(spec, 0) + seq->model->page_tokens;
}

/* The slots that each head can have in @bytes, if those of windows up to @filled are full. */
static uint64_t slots_within(const struct kvp_seq *seq, uint64_t bytes, uint64_t filled)
{
	const struct kvp_model *model = seq->model;
	uint8_t format = kvp_spec_last_format(&seq->policy->spec);
	uint64_t row_bytes = 0;

	for (const struct kvp_layer *layer = model->layers;
	     layer < model->layers + model->nr_layers; layer++) {
		uint64_t cost =
			layer->appends ?
				layer->nr_kv_heads *
					kvp_page_cost(&seq->tables[layer->first_stream], format) :
				0;
		uint32_t window = model->streams[layer->first_stream].window;

		if (window && window <= filled)
			bytes = kvp_excess(bytes,
					   cost * (kvp_div_up(window, model->page_tokens) + 1));
		else
			row_bytes += cost;
	}
	return kvp_max(bytes * model->page_tokens / kvp_max(row_bytes, 1), filled);
}

/* The largest budget that is likely to fit @target_bytes. */
static uint32_t budget_within(const struct kvp_seq *seq, uint64_t target_bytes)
{
	const struct kvp_spec *spec = &seq->policy->spec;
	const struct kvp_model *model = seq->model;
	uint8_t format = kvp_spec_last_format(spec);
	uint32_t nr_exempt = kvp_format_is_quantized(format) ?
				     kvp_max(spec->sinks, KVP_NR_SINKS) + spec->residual :
				     0;
	/* The exempt tokens, and those that wait for a page's worth to gather. */
	uint64_t nr_fresh_pages = nr_exempt ? kvp_div_up(nr_exempt, model->page_tokens) + 1 : 0;
	uint64_t fixed_bytes = kvp_fixed_bytes(seq);
	uint64_t nr_slots;

	for (uint32_t i = 0; nr_exempt && i < model->nr_layers; i++) {
		const struct kvp_layer *layer = &model->layers[i];
		const struct kvp_table *table = &seq->tables[layer->first_stream];
		uint64_t head_bytes = nr_fresh_pages * kvp_page_cost(table, table->format);

		if (kvp_format_scheme(format) == KVP_SCHEME_ROTATED)
			head_bytes += kvp_scales_bytes(&layer->layout, KVP_SCHEME_ROTATED);
		fixed_bytes += layer->appends ? layer->nr_kv_heads * head_bytes : 0;
	}
	nr_slots = slots_within(seq, kvp_excess(target_bytes, fixed_bytes), 0);
	/* What narrow windows cannot use goes to the other layers. */
	if (model->has_windows)
		nr_slots = slots_within(seq, kvp_excess(target_bytes, fixed_bytes), nr_slots);
	return kvp_min(nr_exempt +
			       kvp_excess(nr_slots - nr_slots / SLACK_SHARE, model->page_tokens),
		       KVP_MAX_TOKENS);
}

/* Returns false if the budget is as low as it goes. */
static bool aim_budget(struct kvp_pass *pass, uint64_t excess_bytes)
{
	const struct kvp_seq *seq = pass->seq;
	uint32_t estimate = budget_within(seq, pass->target_bytes), least = least_budget(seq);
	uint32_t *cut = &pass->history->budget_cut;

	if (pass->round > KVP_TIGHT_ROUND) {
		/* In proportion, since what the tokens cost is just what the estimate got wrong. */
		double share = (double)excess_bytes / (double)(pass->target_bytes + excess_bytes);
		uint64_t budget = kvp_min(pass->budget, seq->nr_tokens);
		uint64_t nr_fewer = kvp_max((uint64_t)(share * (double)budget),
					    1u << (pass->round - KVP_TIGHT_ROUND));

		if (pass->budget == least)
			return false;
		*cut = kvp_excess(estimate, kvp_excess(budget, nr_fewer));
	} else if (!pass->round && seq->nr_tokens % seq->model->page_tokens == 0) {
		*cut -= kvp_div_up(*cut, 16);
	}
	*cut = kvp_min(*cut, kvp_excess(estimate, least));
	pass->budget = kvp_max(estimate - *cut, least);
	return true;
}

bool kvp_budget_needs_round(struct kvp_pass *pass)
{
	uint64_t excess_bytes;

	/* Beside latents, one exact page more is a large part of the whole. */
	pass->spare_share = pass->round < KVP_TIGHT_ROUND && !pass->seq->latent ? LAZY_SHARE : 0;
	if (!pass->target_bytes)
		return !pass->round;
	if (!pass->round)
		return aim_budget(pass, 0);
	excess_bytes = kvp_excess(kvp_seq_full_footprint(pass->seq), pass->target_bytes);
	/* Far below its floor a ratio cannot be met, and is not worth a rewrite at every step. */
	if (pass->budget == least_budget(pass->seq) && excess_bytes > pass->target_bytes)
		return false;
	return excess_bytes && aim_budget(pass, excess_bytes);
}
