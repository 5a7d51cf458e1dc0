/* shadow.c - a sequence, and what it must hold. */
#include "tests/support/shadow.h"

#include <stdatomic.h>

#include "tests/support/engine.h"
#include "tests/support/reference.h"

static atomic_int next_id;

uint32_t shadow_source_layer(const struct rig_model *model, uint32_t layer)
{
	while (model->layers[layer].shares_back)
		layer -= model->layers[layer].shares_back;
	return layer;
}

void shadow_set_length(struct shadow *shadow, uint32_t nr_tokens)
{
	shadow->nr_tokens = nr_tokens;
	shadow->step_tokens = 0;
	for (uint32_t layer = 0; layer < RIG_MAX_LAYERS; layer++)
		shadow->layer_tokens[layer] = nr_tokens;
}

struct shadow *shadow_create_with(const struct rig_model *model, uint32_t flags, const char *policy)
{
	struct kvp_seq_options options =
		KVP_INIT(kvp_seq_options, .flags = flags, .policy = policy);
	struct shadow *shadow = test_alloc(0, sizeof(*shadow));

	shadow->model = model;
	shadow->ids = test_alloc(0, sizeof(*shadow->ids));
	require_ok(kvp_seq_create(model->handle, &options, &shadow->seq));
	return shadow;
}

struct shadow *shadow_create(const struct rig_model *model, uint32_t flags)
{
	return shadow_create_with(model, flags, NULL);
}

struct shadow *shadow_create_lossy(const struct rig_model *model, const char *policy)
{
	return shadow_create_with(model, 0, policy);
}

void shadow_free(struct shadow *shadow)
{
	kvp_seq_free(shadow->seq);
	free(shadow->ids);
	free(shadow);
}

int shadow_fork(struct shadow *shadow, struct shadow **out)
{
	struct kvp_seq *seq;
	int err = kvp_seq_fork(shadow->seq, &seq);

	if (err)
		return err;
	*out = test_alloc(0, sizeof(**out));
	**out = *shadow;
	(*out)->seq = seq;
	(*out)->ids = test_alloc(shadow->nr_tokens, sizeof(*shadow->ids));
	memcpy((*out)->ids, shadow->ids, shadow->nr_tokens * sizeof(*shadow->ids));
	return 0;
}

int shadow_truncate(struct shadow *shadow, uint32_t nr_tokens)
{
	int err = kvp_seq_truncate(shadow->seq, nr_tokens);

	if (!err)
		shadow_set_length(shadow, nr_tokens);
	return err;
}

int shadow_begin(struct shadow *shadow, uint32_t nr_tokens)
{
	int32_t *ids = realloc(shadow->ids, (shadow->nr_tokens + nr_tokens) * sizeof(*ids));
	int err;

	require(ids);
	shadow->ids = ids;
	for (uint32_t i = 0; i < nr_tokens; i++)
		ids[shadow->nr_tokens + i] =
			shadow->script ? shadow->script[shadow->nr_tokens + i] : next_id++;
	err = kvp_step_begin(shadow->seq, nr_tokens, ids + shadow->nr_tokens);
	if (!err)
		shadow->step_tokens = nr_tokens;
	return err;
}

int shadow_match(struct shadow *shadow, uint32_t nr_tokens)
{
	struct kvp_prompt prompt =
		KVP_INIT(kvp_prompt, .nr_tokens = nr_tokens, .token_ids = shadow->script);
	uint32_t nr_matched;
	int err = kvp_seq_match(shadow->seq, &prompt, &nr_matched);

	if (err)
		return err;
	free(shadow->ids);
	shadow->ids = test_alloc(nr_matched, sizeof(*shadow->ids));
	memcpy(shadow->ids, shadow->script, nr_matched * sizeof(*shadow->ids));
	shadow_set_length(shadow, nr_matched);
	return 0;
}

static uint32_t dim_of(const struct shadow *shadow, uint32_t layer, bool of_values)
{
	const struct kvp_layer_desc *desc = &shadow->model->layers[layer];

	return of_values ? desc->value_dim : desc->key_dim;
}

static void fill_stream(float *rows, const struct shadow *shadow, uint64_t stream, uint32_t dim,
			uint32_t first, uint32_t nr_tokens)
{
	for (uint32_t t = 0; t < nr_tokens; t++)
		reference_fill(rows + (size_t)t * dim, dim,
			       (uint64_t)shadow->ids[first + t] << 32 | stream, SHADOW_AMPLITUDE,
			       shadow->model->dtype);
}

static void fill_rows(float *rows, const struct shadow *shadow, uint32_t layer, uint32_t head,
		      bool of_values, uint32_t first, uint32_t nr_tokens)
{
	uint32_t owner = shadow->model->layers[layer].latent_dim ?
				 layer :
				 shadow_source_layer(shadow->model, layer);

	fill_stream(rows, shadow, owner << 16 | head << 1 | of_values,
		    dim_of(shadow, layer, of_values), first, nr_tokens);
}

float *shadow_latents(const struct shadow *shadow, uint32_t layer, uint32_t first,
		      uint32_t nr_tokens)
{
	uint32_t dim = shadow->model->layers[layer].latent_dim;
	float *latents = test_alloc((size_t)nr_tokens * dim, sizeof(*latents));

	fill_stream(latents, shadow, shadow_source_layer(shadow->model, layer) << 16 | UINT16_MAX,
		    dim, first, nr_tokens);
	return latents;
}

float *shadow_rows(const struct shadow *shadow, uint32_t layer, uint32_t head, bool of_values,
		   uint32_t first, uint32_t nr_tokens)
{
	float *rows =
		test_alloc((size_t)nr_tokens * dim_of(shadow, layer, of_values), sizeof(*rows));

	fill_rows(rows, shadow, layer, head, of_values, first, nr_tokens);
	return rows;
}

float *shadow_tokens(const struct shadow *shadow, uint32_t layer, bool of_values, uint32_t first,
		     uint32_t nr_tokens)
{
	const size_t nr_heads = shadow->model->layers[layer].nr_kv_heads;
	const size_t dim = dim_of(shadow, layer, of_values);
	float *rows = test_alloc(nr_tokens * nr_heads * dim, sizeof(*rows));

	for (size_t i = 0; i < nr_tokens * nr_heads; i++)
		fill_rows(rows + i * dim, shadow, layer, i % nr_heads, of_values,
			  first + i / nr_heads, 1);
	return rows;
}

/* Head-major f32, as transformers has it, so that strides and conversion are always in play. */
static struct kvp_tensor layer_tensor(const struct shadow *shadow, uint32_t layer, bool of_values,
				      uint32_t first, uint32_t nr_tokens)
{
	uint32_t nr_heads = shadow->model->layers[layer].nr_kv_heads;
	int64_t dim = dim_of(shadow, layer, of_values);
	float *data = test_alloc(nr_heads * dim * nr_tokens, sizeof(*data));

	for (uint32_t head = 0; head < nr_heads; head++)
		fill_rows(data + head * dim * nr_tokens, shadow, layer, head, of_values, first,
			  nr_tokens);
	return (struct kvp_tensor){ data, dim, dim * nr_tokens, .dtype = KVP_F32 };
}

int shadow_append_batch(struct shadow *const *shadows, uint32_t nr_shadows, uint32_t layer,
			uint32_t nr_tokens)
{
	struct kvp_append_item *items = test_alloc(nr_shadows, sizeof(*items));
	const struct rig_model *model = shadows[0]->model;
	int err;

	for (uint32_t i = 0; i < nr_shadows; i++) {
		uint32_t first = shadows[i]->layer_tokens[layer];

		items[i] = (struct kvp_append_item)KVP_INIT(kvp_append_item, .nr_tokens = nr_tokens,
							    .seq = shadows[i]->seq);
		if (model->layers[layer].latent_dim) {
			items[i].keys.data = shadow_latents(shadows[i], layer, first, nr_tokens);
			items[i].keys.dtype = KVP_F32;
			continue;
		}
		items[i].keys = layer_tensor(shadows[i], layer, false, first, nr_tokens);
		items[i].values = layer_tensor(shadows[i], layer, true, first, nr_tokens);
	}
	err = shadows[0]->uses_host_tensors ? kvp_append(layer, items, nr_shadows) :
					      engine_append(model, layer, items, nr_shadows);
	for (uint32_t i = 0; i < nr_shadows; i++) {
		for (uint32_t reader = layer; !err && reader < model->nr_layers; reader++)
			if (shadow_source_layer(model, reader) == layer)
				shadows[i]->layer_tokens[reader] += nr_tokens;
		free(items[i].keys.data);
		free(items[i].values.data);
	}
	free(items);
	return err;
}

int shadow_append(struct shadow *shadow, uint32_t layer, uint32_t nr_tokens)
{
	return shadow_append_batch(&shadow, 1, layer, nr_tokens);
}

int shadow_commit(struct shadow *shadow)
{
	int err = kvp_step_commit(shadow->seq);

	if (!err)
		shadow_set_length(shadow, shadow->nr_tokens + shadow->step_tokens);
	return err;
}

void shadow_abort(struct shadow *shadow)
{
	require_ok(kvp_step_abort(shadow->seq));
	shadow_set_length(shadow, shadow->nr_tokens);
}

int shadow_grow(struct shadow *shadow, uint32_t nr_tokens)
{
	int err = shadow_begin(shadow, nr_tokens);

	if (err)
		return err;
	for (uint32_t layer = 0; !err && layer < shadow->model->nr_layers; layer++)
		if (!shadow->model->layers[layer].shares_back)
			err = shadow_append(shadow, layer, nr_tokens);
	if (err)
		shadow_abort(shadow);
	return err ? err : shadow_commit(shadow);
}

struct shadow *shadow_of_length(const struct rig_model *model, uint32_t nr_tokens)
{
	struct shadow *shadow = shadow_create(model, 0);

	while (shadow->nr_tokens < nr_tokens)
		require_ok(shadow_grow(shadow, kvp_min(nr_tokens - shadow->nr_tokens, 256)));
	return shadow;
}

int shadow_check_read(const struct shadow *shadow, uint32_t layer, uint32_t first,
		      uint32_t nr_tokens)
{
	size_t nr_heads = shadow->model->layers[layer].nr_kv_heads;
	struct kvp_tensor expected[2], got[2];
	int err;

	for (int i = 0; i < 2; i++) {
		got[i] = expected[i] = layer_tensor(shadow, layer, i, first, nr_tokens);
		got[i].data = test_alloc(nr_heads * got[i].head_stride, sizeof(float));
	}
	err = shadow->uses_host_tensors ?
		      kvp_seq_read(shadow->seq, layer, first, nr_tokens, &got[0], &got[1]) :
		      engine_read(shadow->model, shadow->seq, layer, first, nr_tokens, got);
	for (int i = 0; i < 2; i++) {
		require_msg(err || !memcmp(got[i].data, expected[i].data,
					   nr_heads * got[i].head_stride * sizeof(float)),
			    "layer %u reads back wrong", layer);
		free(got[i].data);
		free(expected[i].data);
	}
	return err;
}

struct kvp_seq_stats shadow_stats(const struct shadow *shadow)
{
	struct kvp_seq_stats stats = KVP_INIT(kvp_seq_stats);

	require_ok(kvp_seq_stats(shadow->seq, &stats));
	return stats;
}
