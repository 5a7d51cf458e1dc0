/* budgets.c - how many tokens each layer may keep. */
#include <math.h>

#include "pager/budget.h"
#include "pager/policy/parts.h"

/* Under a ratio, this share of a head's pages is left for holes to gather in. */
#define SLACK_SHARE 32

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

uint64_t kvp_ratio_bytes(const struct kvp_seq *seq)
{
	double ratio = seq->policy->spec.ratio;

	return ratio ? kvp_max((uint64_t)((double)kvp_seq_dense_16bit_bytes(seq) / ratio), 1) : 0;
}

uint32_t kvp_least_budget(const struct kvp_seq *seq)
{
	const struct kvp_spec *spec = &seq->policy->spec;

	return spec->sinks + kvp_spec_recent(spec, 0) + seq->model->page_tokens;
}

uint32_t kvp_budget_within(const struct kvp_seq *seq, uint64_t target_bytes)
{
	const struct kvp_spec *spec = &seq->policy->spec;
	const struct kvp_model *model = seq->model;
	uint8_t format = kvp_spec_last_format(spec);
	uint32_t nr_exempt =
		kvp_format_is_quantized(format) ? kvp_max(spec->sinks, 4) + spec->residual : 0;
	/* The exempt tokens, and those that wait for a page's worth to gather. */
	uint64_t nr_fresh_pages = nr_exempt ? kvp_div_up(nr_exempt, model->page_tokens) + 1 : 0;
	uint64_t fixed_bytes = kvp_seq_bytes(model) + seq->policy->len_bytes +
			       seq->token_capacity * sizeof(*seq->token_ids);
	uint64_t row_bytes = 0, nr_slots;

	for (const struct kvp_layer *layer = model->layers;
	     layer < model->layers + model->nr_layers; layer++) {
		const struct kvp_table *table = &seq->tables[layer->first_stream];
		uint64_t nr_heads = layer->appends ? layer->nr_kv_heads : 0;

		row_bytes += nr_heads * kvp_page_cost(table, format);
		fixed_bytes += nr_heads * nr_fresh_pages * kvp_page_cost(table, table->format);
		if (nr_exempt && kvp_format_scheme(format) == KVP_SCHEME_ROTATED)
			fixed_bytes +=
				nr_heads * kvp_scales_bytes(&layer->layout, KVP_SCHEME_ROTATED);
	}
	nr_slots =
		kvp_excess(target_bytes, fixed_bytes) * model->page_tokens / kvp_max(row_bytes, 1);
	return kvp_min(nr_exempt +
			       kvp_excess(nr_slots - nr_slots / SLACK_SHARE, model->page_tokens),
		       KVP_MAX_TOKENS);
}
