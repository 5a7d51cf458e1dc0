/* fixture.c - the scene of one latent test, and checked steps on it. */
#include "tests/latent/fixture.h"

#include <stdio.h>

#include "tests/latent/expander.h"
#include "tests/policy/stage.h"

#define MAX_BATCH 4

struct projections *projections;

static enum setup setup;

struct rig_model fixture_model(uint32_t nr_layers, uint32_t dtype)
{
	struct rig_model model = rig_default_model();

	model.nr_layers = nr_layers;
	model.dtype = dtype;
	stage_add_rope(&model, DIM / 2, false);
	return model;
}

void fixture_open(int index, struct rig_model model, uint64_t ram_bytes, uint64_t disk_bytes)
{
	setup = index % NR_SETUPS;
	rig_use_kernel(setup == SETUP_SCALAR ? "scalar" : NULL);
	scene_open_on(rig_open(kvp_min((int)setup, (int)RIG_DEFERRED), ram_bytes, disk_bytes),
		      model);
	rig_use_kernel(NULL);
}

void fixture_project(uint32_t key_rank, uint32_t value_rank)
{
	projections =
		projections_create(&scene.model, setup % 2 ? "lorc" : "cskv", key_rank, value_rank);
}

void fixture_close(void)
{
	scene_close();
	if (projections)
		projections_free(projections);
	projections = NULL;
}

struct policy_name fixture_policy(const struct projections *of, const char *parameters)
{
	struct policy_name name;

	snprintf(name.text, sizeof(name.text), "%s:projections=\"%s\"%s", of->method, of->path,
		 parameters);
	return name;
}

struct shadow *fixture_create(const char *policy, uint32_t flags)
{
	struct shadow *shadow = shadow_create_with(&scene.model, flags, policy);

	shadow->uses_host_tensors = setup == SETUP_HOST_TENSORS;
	return shadow;
}

struct shadow *fixture_grown(uint32_t nr_tokens, const char *policy)
{
	struct shadow *shadow = scene_add(fixture_create(policy, 0));

	scene_grow(shadow, nr_tokens);
	return shadow;
}

struct shadow *fixture_projected(uint32_t nr_tokens, const char *parameters)
{
	return fixture_grown(nr_tokens, fixture_policy(projections, parameters).text);
}

uint32_t fixture_check(const struct shadow *shadow)
{
	uint32_t latent_end = 0;

	require(shadow_stats(shadow).nr_tokens == shadow->nr_tokens);
	for (uint32_t layer = shadow->model->nr_layers; layer--;) {
		struct view view;

		if (shadow->model->layers[layer].latent_dim) {
			expander_check_read(shadow, layer);
			continue;
		}
		view = view_read(shadow, layer);
		view_check_tokens(&view, projections);
		view_check_read(&view, view.first);
		latent_end = view.latent_end;
		view_free(&view);
	}
	return latent_end;
}

void fixture_check_item(const struct shadow *shadow, const struct kvp_attend_call *call,
			const struct kvp_attend_item *item, struct manner *unused)
{
	struct view view;

	(void)unused;
	if (call->expand) {
		probe_check(shadow, call, item);
		return;
	}
	view = view_read(shadow, call->layer);
	view_check_attention(&view, call, item);
	view_free(&view);
}

/* For the layer of @expander, which it uses if that has a latent_dim. */
static struct kvp_attend_call call_with(const struct rig_model *model, struct expander *expander)
{
	struct kvp_attend_call call = KVP_INIT(kvp_attend_call, .layer = expander->layer);

	if (model->layers[call.layer].latent_dim) {
		call.expand = expander_expand;
		call.expand_context = expander;
	}
	return call;
}

int fixture_attend(struct shadow *const *shadows, uint32_t nr_shadows, uint32_t layer,
		   uint32_t nr_queries, const struct manner *manner)
{
	struct expander expander = { shadows, nr_shadows, .layer = layer };
	struct manner how = manner ? *manner : (struct manner){ 0 };

	return manner_attend(shadows, nr_shadows, call_with(shadows[0]->model, &expander),
			     nr_queries, &how, fixture_check_item);
}

static int attend_in_manner(struct shadow *const *shadows, uint32_t nr_shadows, uint32_t layer,
			    uint32_t nr_queries, void *manner)
{
	return fixture_attend(shadows, nr_shadows, layer, nr_queries, manner);
}

int fixture_forward(struct shadow *const *shadows, uint32_t nr_shadows, uint32_t nr_tokens,
		    const struct manner *manner)
{
	return probe_forward(shadows, nr_shadows, nr_tokens, attend_in_manner, (void *)manner);
}

void fixture_step(struct shadow *const *shadows, uint32_t nr_shadows, uint32_t nr_tokens,
		  const struct manner *manner)
{
	require_ok(fixture_forward(shadows, nr_shadows, nr_tokens, manner));
	probe_commit(shadows, nr_shadows);
}

static uint64_t mix_in(uint64_t digest, const void *floats, size_t count)
{
	for (size_t i = 0; i < count; i++) {
		uint32_t bits;

		memcpy(&bits, (const float *)floats + i, sizeof(bits));
		digest = kvp_mix64(digest ^ bits);
	}
	return digest;
}

uint64_t fixture_digest(struct shadow *const *shadows, uint32_t nr_shadows, uint32_t nr_queries)
{
	uint64_t digest = 0;

	require(nr_shadows && nr_shadows <= MAX_BATCH);
	for (uint32_t layer = 0; layer < shadows[0]->model->nr_layers; layer++) {
		const struct kvp_layer_desc *desc = &shadows[0]->model->layers[layer];
		const size_t nr_rows = (size_t)nr_queries * desc->nr_q_heads;
		struct expander expander = { shadows, nr_shadows, .layer = layer };
		struct kvp_attend_call call = call_with(shadows[0]->model, &expander);
		struct kvp_attend_item items[MAX_BATCH];

		for (uint32_t i = 0; i < nr_shadows; i++)
			items[i] = probe_item(shadows[i], layer, nr_queries, false);
		require_ok(probe_attend(shadows[0], &call, items, nr_shadows));
		digest = mix_in(digest, items->output.data, nr_rows * desc->value_dim);
		digest = mix_in(digest, items->log_sum_exp, nr_rows);
		for (uint32_t i = 0; i < nr_shadows; i++)
			probe_free(&items[i]);
	}
	return digest;
}
