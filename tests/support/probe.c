/* probe.c - attend on shadowed sequences, and check the outputs against the reference. */
#include "tests/support/probe.h"

#include <math.h>

#include "tests/support/engine.h"
#include "tests/support/reference.h"

/* Queries that the pages' type holds leave CUDA's prefill nothing to round but the weights. */
static enum kvp_format query_values(const struct rig_model *model, uint32_t nr_rows)
{
	return model->kind == RIG_CUDA && nr_rows >= RIG_PREFILL_ROWS ? model->dtype :
									KVP_FORMAT_F32;
}

struct kvp_attend_item probe_item(const struct shadow *shadow, uint32_t layer, uint32_t nr_queries,
				  bool with_mass)
{
	const struct kvp_layer_desc *desc = &shadow->model->layers[layer];
	size_t nr_rows = (size_t)nr_queries * desc->nr_q_heads;
	uint32_t nr_tokens = shadow->layer_tokens[layer];
	struct kvp_attend_item item = KVP_INIT(
		kvp_attend_item, .seq = shadow->seq, .nr_queries = nr_queries,
		.queries = { test_alloc(nr_rows * desc->key_dim, sizeof(float)), .dtype = KVP_F32 },
		.output = { test_alloc(nr_rows * desc->value_dim, sizeof(float)),
			    .dtype = KVP_F32 },
		.log_sum_exp = test_alloc(nr_rows, sizeof(float)));

	reference_fill(item.queries.data, nr_rows * desc->key_dim, nr_tokens * 8 + layer, 2,
		       query_values(shadow->model, nr_rows / desc->nr_kv_heads));
	if (with_mass) {
		size_t nr_pages = kvp_div_up(nr_tokens, shadow->model->page_tokens);

		item.page_mass = test_alloc(desc->nr_kv_heads * nr_pages, sizeof(float));
		item.token_mass = test_alloc((size_t)desc->nr_kv_heads * nr_tokens, sizeof(float));
		/* They are outputs: what they held must not matter. */
		item.page_mass[0] = item.token_mass[0] = NAN;
	}
	return item;
}

void probe_free(struct kvp_attend_item *item)
{
	free(item->queries.data);
	free(item->output.data);
	free(item->log_sum_exp);
	free(item->page_mass);
	free(item->token_mass);
}

void probe_check_head(const struct shadow *shadow, const struct kvp_attend_call *call,
		      const struct kvp_attend_item *item, uint32_t kv_head, const float *keys,
		      const float *values, double slack)
{
	const struct kvp_layer_desc *desc = &shadow->model->layers[call->layer];
	uint32_t nr_tokens = shadow->layer_tokens[call->layer];
	uint32_t page_tokens = shadow->model->page_tokens;
	uint32_t group = desc->nr_q_heads / desc->nr_kv_heads;
	double *mass = test_alloc(nr_tokens, sizeof(*mass));
	struct reference_row row = {
		.keys = keys,
		.values = values,
		.key_dim = desc->key_dim,
		.value_dim = desc->value_dim,
		.scale = call->scale ? call->scale : 1 / sqrt(desc->key_dim),
		.softcap = call->softcap,
		.slack = slack +
			 rig_rounding(shadow->model, item->nr_queries * group) * SHADOW_AMPLITUDE,
	};

	for (uint32_t i = 0; i < item->nr_queries * group; i++) {
		uint32_t query = i / group, head = kv_head * group + i % group;
		size_t index = (size_t)query * desc->nr_q_heads + head;

		row.query = (float *)item->queries.data + index * desc->key_dim;
		row.sink_logit = call->sink_logits ? &call->sink_logits[head] : NULL;
		row.end = nr_tokens - item->nr_queries + query + 1;
		row.first = kvp_max(desc->window ? kvp_excess(row.end, desc->window) : 0,
				    item->first_visible ? item->first_visible[query] : 0);
		reference_check_row(&row, (float *)item->output.data + index * desc->value_dim,
				    KVP_FORMAT_F32, item->log_sum_exp[index], mass);
	}
	if (item->token_mass)
		reference_check_mass(mass, nr_tokens, page_tokens,
				     item->page_mass + kv_head * kvp_div_up(nr_tokens, page_tokens),
				     item->token_mass + (size_t)kv_head * nr_tokens);
	free(mass);
}

void probe_check(const struct shadow *shadow, const struct kvp_attend_call *call,
		 const struct kvp_attend_item *item)
{
	uint32_t nr_tokens = shadow->layer_tokens[call->layer];

	for (uint32_t head = 0; head < shadow->model->layers[call->layer].nr_kv_heads; head++) {
		float *keys = shadow_rows(shadow, call->layer, head, false, 0, nr_tokens);
		float *values = shadow_rows(shadow, call->layer, head, true, 0, nr_tokens);

		probe_check_head(shadow, call, item, head, keys, values, 0);
		free(keys);
		free(values);
	}
}

int probe_attend(const struct shadow *first, const struct kvp_attend_call *call,
		 struct kvp_attend_item *items, uint32_t nr_items)
{
	if (first->uses_host_tensors)
		return kvp_attend(call, items, nr_items);
	return engine_attend(first->model, call, items, nr_items);
}

int probe_layer(struct shadow *const *shadows, uint32_t nr_shadows, uint32_t layer,
		uint32_t nr_queries)
{
	struct kvp_attend_call call = KVP_INIT(kvp_attend_call, .layer = layer);
	struct kvp_attend_item *items = test_alloc(nr_shadows, sizeof(*items));
	int err;

	for (uint32_t i = 0; i < nr_shadows; i++)
		items[i] = probe_item(shadows[i], layer, nr_queries, false);
	err = probe_attend(shadows[0], &call, items, nr_shadows);
	for (uint32_t i = 0; i < nr_shadows; i++) {
		require(err || !items[i].status);
		if (!items[i].status)
			probe_check(shadows[i], &call, &items[i]);
		probe_free(&items[i]);
	}
	free(items);
	return err;
}

int probe_forward(struct shadow *const *shadows, uint32_t nr_shadows, uint32_t nr_tokens,
		  probe_layer_fn *attend, void *context)
{
	const struct rig_model *model = shadows[0]->model;
	int err = 0;

	for (uint32_t i = 0; !err && i < nr_shadows; i++)
		err = shadow_begin(shadows[i], nr_tokens);
	for (uint32_t layer = 0; !err && layer < model->nr_layers; layer++) {
		if (!model->layers[layer].shares_back)
			err = shadow_append_batch(shadows, nr_shadows, layer, nr_tokens);
		if (!err)
			err = attend(shadows, nr_shadows, layer, nr_tokens, context);
	}
	for (uint32_t i = 0; err && i < nr_shadows; i++)
		shadow_abort(shadows[i]);
	return err;
}

void probe_commit(struct shadow *const *shadows, uint32_t nr_shadows)
{
	for (uint32_t i = 0; i < nr_shadows; i++)
		require_ok(shadow_commit(shadows[i]));
}

static int attend_plainly(struct shadow *const *shadows, uint32_t nr_shadows, uint32_t layer,
			  uint32_t nr_queries, void *unused)
{
	(void)unused;
	return probe_layer(shadows, nr_shadows, layer, nr_queries);
}

int probe_step(struct shadow *const *shadows, uint32_t nr_shadows, uint32_t nr_tokens)
{
	int err = probe_forward(shadows, nr_shadows, nr_tokens, attend_plainly, NULL);

	if (!err)
		probe_commit(shadows, nr_shadows);
	return err;
}

void probe_all(struct shadow *shadow)
{
	int32_t *ids = test_alloc(shadow->nr_tokens, sizeof(*ids));

	require(shadow_stats(shadow).nr_tokens == shadow->nr_tokens);
	require_ok(kvp_seq_read_tokens(shadow->seq, 0, shadow->nr_tokens, ids));
	require(!memcmp(ids, shadow->ids, shadow->nr_tokens * sizeof(*ids)));
	free(ids);
	for (uint32_t layer = 0; shadow->nr_tokens && layer < shadow->model->nr_layers; layer++) {
		require_ok(shadow_check_read(shadow, layer, 0, shadow->nr_tokens));
		require_ok(probe_layer(&shadow, 1, layer, 1));
	}
}
