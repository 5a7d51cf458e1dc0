/* scene.c - the pager, model and sequences of one test, which end with it. */
#include "tests/recall/scene.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>

/* Among heads of 64 channels, that is seven standard deviations of the other logits. */
#define NEEDLE_LOGIT 20

struct scene scene;

struct rig_model scene_model(uint32_t nr_layers)
{
	struct rig_model model = rig_default_model();

	model.nr_layers = nr_layers;
	for (uint32_t i = 0; i < nr_layers; i++)
		model.layers[i].key_dim = model.layers[i].value_dim = 64;
	return model;
}

void scene_open_on(struct rig *rig, struct rig_model model)
{
	scene = (struct scene){ .rig = rig, .model = model };
	rig_add_model(rig, &scene.model);
}

void scene_open(enum rig_kind kind, uint64_t ram_bytes)
{
	scene_open_on(rig_open(kind, ram_bytes, 0), scene_model(1));
}

void scene_close(void)
{
	for (uint32_t i = 0; i < scene.nr_shadows; i++) {
		scene.shadows[i]->seq = NULL;
		shadow_free(scene.shadows[i]);
	}
	if (scene.rig)
		rig_close(scene.rig);
	scene = (struct scene){ 0 };
}

struct shadow *scene_add(struct shadow *shadow)
{
	require(scene.nr_shadows < ARRAY_SIZE(scene.shadows));
	return scene.shadows[scene.nr_shadows++] = shadow;
}

void scene_grow(struct shadow *shadow, uint32_t length)
{
	while (shadow->nr_tokens < length)
		require_ok(shadow_grow(shadow, kvp_min(length - shadow->nr_tokens, 256)));
	require_ok(kvp_seq_compress(shadow->seq));
}

struct shadow *scene_grown(uint32_t nr_tokens, const char *policy, ...)
{
	struct shadow *shadow;
	char text[128];
	va_list args;

	va_start(args, policy);
	vsnprintf(text, sizeof(text), policy, args);
	va_end(args);
	shadow = scene_add(shadow_create_lossy(&scene.model, text));
	scene_grow(shadow, nr_tokens);
	return shadow;
}

void scene_page_out(const struct shadow *shadow)
{
	require_ok(kvp_seq_advise(shadow->seq, KVP_ADVICE_PAGEOUT));
	settle_pager(scene.rig->pager);
	require(!shadow_stats(shadow).resident_bytes);
}

struct kvp_attend_item needle_item(const struct shadow *shadow, uint32_t layer, uint32_t position)
{
	const struct kvp_layer_desc *desc = &shadow->model->layers[layer];
	struct kvp_attend_item item = probe_item(shadow, layer, 1, false);
	float *query = item.queries.data;

	for (uint32_t head = 0; head < desc->nr_q_heads; head++, query += desc->key_dim) {
		float *key = shadow_rows(shadow, layer, head * desc->nr_kv_heads / desc->nr_q_heads,
					 false, position, 1);
		float power = 0;

		for (uint32_t c = 0; c < desc->key_dim; c++)
			power += key[c] * key[c];
		for (uint32_t c = 0; c < desc->key_dim; c++)
			query[c] = key[c] * NEEDLE_LOGIT * sqrtf((float)desc->key_dim) / power;
		free(key);
	}
	return item;
}

bool needle_is_in_output(const struct shadow *shadow, uint32_t layer, uint32_t position,
			 const struct kvp_attend_item *item)
{
	const struct kvp_layer_desc *desc = &shadow->model->layers[layer];
	const float *output = item->output.data;
	bool is_near = true;

	for (uint32_t head = 0; head < desc->nr_q_heads; head++, output += desc->value_dim) {
		float *value =
			shadow_rows(shadow, layer, head * desc->nr_kv_heads / desc->nr_q_heads,
				    true, position, 1);

		/* A hot token may have four bits. */
		for (uint32_t c = 0; c < desc->value_dim; c++)
			is_near &= fabsf(output[c] - value[c]) < SHADOW_AMPLITUDE / 3;
		free(value);
	}
	return is_near;
}

bool finds_needle(const struct shadow *shadow, uint32_t position)
{
	struct kvp_attend_call call = KVP_INIT(kvp_attend_call);
	struct kvp_attend_item item = needle_item(shadow, 0, position);
	bool is_found;

	require_ok(probe_attend(shadow, &call, &item, 1));
	listing_check(shadow, &call, &item, true, NULL);
	is_found = needle_is_in_output(shadow, 0, position, &item);
	probe_free(&item);
	return is_found;
}
