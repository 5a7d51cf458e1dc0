/* expander.c - a callback that checks the latents it is given, and answers with a shadow's rows. */
#include "tests/latent/expander.h"

#include <math.h>

#include "tests/support/engine.h"

float expander_tolerance;
_Atomic bool expander_saw_loss;

float *expansion_fetch(const struct rig_model *model, const struct kvp_expansion *expansion)
{
	size_t count =
		(1 + (size_t)expansion->nr_tokens) * model->layers[expansion->layer].latent_dim;
	float *latents = test_alloc(count, sizeof(*latents));

	if (expansion->memory == KVP_MEMORY_DEVICE)
		engine_download(model, latents, expansion->latents, count * sizeof(*latents));
	else
		memcpy(latents, expansion->latents, count * sizeof(*latents));
	return latents;
}

void expansion_answer(const struct rig_model *model, const struct kvp_expansion *expansion,
		      const float *keys, const float *values)
{
	const struct kvp_layer_desc *desc = &model->layers[expansion->layer];
	const size_t column_bytes = sizeof(float) * expansion->nr_tokens * desc->nr_kv_heads;

	if (expansion->memory == KVP_MEMORY_DEVICE) {
		engine_send(model, expansion->keys, keys, column_bytes * desc->key_dim);
		engine_send(model, expansion->values, values, column_bytes * desc->value_dim);
	} else {
		memcpy(expansion->keys, keys, column_bytes * desc->key_dim);
		memcpy(expansion->values, values, column_bytes * desc->value_dim);
	}
}

static void check_latents(const struct shadow *shadow, uint32_t layer, const float *got,
			  uint32_t first, uint32_t nr_tokens)
{
	const size_t dim = shadow->model->layers[layer].latent_dim;
	float *appended = shadow_latents(shadow, layer, first, nr_tokens);

	for (size_t i = 0; i < nr_tokens * dim; i++) {
		if (got[i] == appended[i])
			continue;
		require_msg(fabsf(got[i] - appended[i]) <= expander_tolerance,
			    "layer %u, position %zu: value %zu of the latent is %g, not %g", layer,
			    first + i / dim, i % dim, got[i], appended[i]);
		expander_saw_loss = true;
	}
	free(appended);
}

void expander_check_read(const struct shadow *shadow, uint32_t layer)
{
	const uint32_t nr_tokens = shadow->layer_tokens[layer];
	const size_t count = (size_t)nr_tokens * shadow->model->layers[layer].latent_dim;
	struct kvp_tensor got[2] = { { test_alloc(count, sizeof(float)), .dtype = KVP_F32 } };

	require_ok(shadow->uses_host_tensors ?
			   kvp_seq_read(shadow->seq, layer, 0, nr_tokens, got, NULL) :
			   engine_read(shadow->model, shadow->seq, layer, 0, nr_tokens, got));
	check_latents(shadow, layer, got->data, 0, nr_tokens);
	free(got->data);
}

static void check_inputs(const struct shadow *shadow, const struct kvp_expansion *expansion)
{
	const size_t dim = shadow->model->layers[expansion->layer].latent_dim;
	const uint32_t skipped = !expansion->position, first = expansion->position + skipped - 1;
	const uint32_t count = expansion->nr_tokens + 1 - skipped;
	float *latents = expansion_fetch(shadow->model, expansion);

	for (size_t i = 0; i < skipped * dim; i++)
		require(latents[i] == 0 && expansion->token_ids[0] == KVP_TOKEN_UNKNOWN);
	check_latents(shadow, expansion->layer, latents + skipped * dim, first, count);
	require(!memcmp(expansion->token_ids + skipped, shadow->ids + first,
			count * sizeof(*shadow->ids)));
	free(latents);
}

int expander_expand(void *context, const struct kvp_expansion *expansion)
{
	struct expander *expander = context;
	const struct shadow *shadow;
	float *keys, *values;

	require(expansion->size == sizeof(*expansion) && expansion->layer == expander->layer &&
		expansion->item < expander->nr_shadows);
	shadow = expander->shadows[expansion->item];
	require(expansion->nr_tokens && expansion->position + expansion->nr_tokens <=
						shadow->layer_tokens[expander->layer]);
	require((expansion->memory == KVP_MEMORY_DEVICE) ==
		(shadow->model->guest_ops && !shadow->uses_host_tensors));
	if (!expander->nr_calls++ || expansion->position < expander->lowest_position)
		expander->lowest_position = expansion->position;
	check_inputs(shadow, expansion);
	keys = shadow_tokens(shadow, expansion->layer, false, expansion->position,
			     expansion->nr_tokens);
	values = shadow_tokens(shadow, expansion->layer, true, expansion->position,
			       expansion->nr_tokens);
	expansion_answer(shadow->model, expansion, keys, values);
	free(keys);
	free(values);
	return 0;
}
