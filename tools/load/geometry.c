/* geometry.c - the shapes of real models' KV caches. */
#include "tools/load/geometry.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/util.h"

#define ROPE_BASE 1e6
#define PUNCTUATION_ONE_IN 12

#define SHAPE(layers, q_heads, kv_heads, dim) \
	.nr_layers = (layers), .nr_q_heads = (q_heads), .nr_kv_heads = (kv_heads), .key_dim = (dim)

const struct kvp_geometry kvp_geometry_presets[] = {
	{ "smollm2-135m", KVP_F16, SHAPE(30, 9, 3, 64) },
	{ "qwen2.5-0.5b", KVP_BF16, SHAPE(24, 14, 2, 64) },
	{ "llama-3-8b", KVP_BF16, SHAPE(32, 32, 8, 128) },
	{ "mistral-7b", KVP_BF16, SHAPE(32, 32, 8, 128), .window = 4096 },
	{ "gemma-2-2b", KVP_BF16, SHAPE(26, 8, 4, 256), .window = 4096, .full_every = 2,
	  .softcap = 50 },
	{ "gpt2", KVP_F32, SHAPE(12, 12, 12, 64) },
	{ "tiny", KVP_F16, SHAPE(2, 4, 2, 32) },
	{ .name = NULL },
};

const char *const kvp_geometry_dtypes[] = { "f32", "f16", "bf16", NULL };

const struct kvp_geometry *kvp_geometry_find(const char *name)
{
	for (const struct kvp_geometry *preset = kvp_geometry_presets; preset->name; preset++)
		if (!strcasecmp(name, preset->name))
			return preset;
	return NULL;
}

static uint32_t layer_window(const struct kvp_geometry *geometry, uint32_t layer)
{
	if (geometry->full_every && (layer + 1) % geometry->full_every == 0)
		return 0;
	return geometry->window;
}

uint32_t kvp_geometry_first_visible(const struct kvp_geometry *geometry, uint32_t layer,
				    uint32_t position)
{
	uint32_t window = layer_window(geometry, layer);

	return window ? kvp_excess(position + 1, window) : 0;
}

float kvp_geometry_rope_frequency(uint32_t key_dim, uint32_t pair)
{
	uint32_t nr_pairs = key_dim / 2;

	return (float)pow(ROPE_BASE, -(double)(nr_pairs - 1 - pair) / nr_pairs);
}

static enum kvp_token_class class_of(uint32_t token_id)
{
	if (token_id < KVP_SPECIAL_TOKENS)
		return KVP_TOKEN_SPECIAL;
	return token_id % PUNCTUATION_ONE_IN ? KVP_TOKEN_ORDINARY : KVP_TOKEN_PUNCTUATION;
}

int kvp_geometry_create_model(const struct kvp_geometry *geometry, struct kvp_pager *pager,
			      struct kvp_model **out)
{
	uint32_t nr_pairs = kvp_min(geometry->key_dim, KVP_MAX_HEAD_DIM) / 2;
	struct kvp_layer_desc layers[KVP_MAX_LAYERS];
	float frequencies[KVP_MAX_HEAD_DIM / 2];
	uint8_t classes[KVP_VOCABULARY];
	struct kvp_model_desc desc = KVP_INIT(
		kvp_model_desc, .dtype = geometry->dtype, .page_tokens = geometry->page_tokens,
		.nr_layers = geometry->nr_layers, .layers = layers, .token_classes = classes,
		.nr_token_classes = KVP_VOCABULARY);

	for (uint32_t i = 0; i < nr_pairs; i++)
		frequencies[i] = kvp_geometry_rope_frequency(geometry->key_dim, i);
	for (uint32_t i = 0; i < KVP_VOCABULARY; i++)
		classes[i] = class_of(i);
	for (uint32_t i = 0; i < kvp_min(geometry->nr_layers, KVP_MAX_LAYERS); i++)
		layers[i] = (struct kvp_layer_desc){
			.size = sizeof(layers[i]),
			.nr_q_heads = geometry->nr_q_heads,
			.nr_kv_heads = geometry->nr_kv_heads,
			.key_dim = geometry->key_dim,
			.value_dim = geometry->value_dim,
			.window = layer_window(geometry, i),
			.rope_frequencies = frequencies,
			.nr_rope_pairs = nr_pairs,
		};
	return kvp_model_create(pager, &desc, out);
}

struct kvp_geometry_text kvp_geometry_describe(const struct kvp_geometry *geometry)
{
	char values[32] = "", window[32] = "", full[48] = "", softcap[32] = "";
	struct kvp_geometry_text out;

	if (geometry->value_dim && geometry->value_dim != geometry->key_dim)
		snprintf(values, sizeof(values), " (values %u)", geometry->value_dim);
	if (geometry->window)
		snprintf(window, sizeof(window), ", window %u", geometry->window);
	if (geometry->window && geometry->full_every)
		snprintf(full, sizeof(full), " (1 in %u full)", geometry->full_every);
	if (geometry->softcap != 0)
		snprintf(softcap, sizeof(softcap), ", cap %g", geometry->softcap);
	snprintf(out.text, sizeof(out.text), "%u layers, %u/%u heads of %u%s, %s%s%s%s",
		 geometry->nr_layers, geometry->nr_q_heads, geometry->nr_kv_heads,
		 geometry->key_dim, values, kvp_geometry_dtypes[geometry->dtype - KVP_F32], window,
		 full, softcap);
	return out;
}
