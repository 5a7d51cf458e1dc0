/* projections.c - keep a model's projections in the backend's memory, within the budget. */
#include "pager/latent/projections.h"

#include <assert.h>
#include <stdlib.h>

#include "pager/abi.h"
#include "pager/budget.h"
#include "pager/latent/attend.h"

#define UPLOAD_BYTES (4 * MIB)

static uint64_t head_bytes(const struct kvp_model *model)
{
	return sizeof(struct kvp_projections) +
	       model->nr_layers * sizeof(struct kvp_layer_projection);
}

static uint64_t cost_of(const struct kvp_model *model, const struct kvp_projections *projections)
{
	return kvp_metadata_cost(head_bytes(model)) +
	       kvp_metadata_cost(strlen(projections->path) + 1) +
	       kvp_metadata_cost(projections->len_bytes);
}

static void destroy(struct kvp_backend *backend, struct kvp_projections *projections)
{
	if (backend->host_memory)
		free(projections->block);
	else if (projections->block)
		backend->ops->free(backend, projections->block, projections->len_bytes,
				   KVP_FENCE_ALL);
	free(projections->path);
	free(projections);
}

static int upload(struct kvp_pager *pager, struct kvp_projections *projections, const float *block)
{
	struct kvp_backend *backend = pager->backend;
	const uint64_t most = kvp_clamp(pager->plan.dma_bytes / 2, 4 * KIB, UPLOAD_BYTES) / 64 * 64;
	struct kvp_order order = { .queue = KVP_QUEUE_COMPUTE };
	void *to, *loan;
	int err = backend->ops->alloc(backend, projections->len_bytes, &to);

	if (err)
		return err;
	projections->block = to;
	err = kvp_dma_borrow(pager, most, &loan);
	if (err)
		return err;
	pthread_mutex_unlock(&pager->lock);
	for (uint64_t done = 0; !err && done < projections->len_bytes; done += most) {
		struct kvp_copy part = { (char *)to + done, loan,
					 kvp_min(projections->len_bytes - done, most) };

		memcpy(loan, (const char *)block + done, part.len_bytes);
		err = kvp_order_wait(backend, &order,
				     backend->ops->copy(backend, &order, &part, 1));
	}
	pthread_mutex_lock(&pager->lock);
	kvp_dma_return(pager, loan);
	return err;
}

/* Metadata counts against both budgets, which covers a device's block while RAM has it too. */
static int fill(struct kvp_model *model, const struct kvp_safetensors *file,
		struct kvp_projections *projections)
{
	struct kvp_pager *pager = model->pager;
	float *block;
	int err;

	pthread_mutex_unlock(&pager->lock);
	block = aligned_alloc(64, projections->len_bytes);
	err = block ? kvp_projection_file_read(file, model, projections,
					       memset(block, 0, projections->len_bytes)) :
		      kvp_system_refused(projections->len_bytes);
	pthread_mutex_lock(&pager->lock);
	if (pager->backend->host_memory) {
		projections->block = block;
		return err;
	}
	if (!err)
		err = upload(pager, projections, block);
	free(block);
	return err;
}

static int admit_and_fill(struct kvp_model *model, const struct kvp_safetensors *file,
			  struct kvp_projections *projections)
{
	struct kvp_pager *pager = model->pager;
	const uint64_t cost = cost_of(model, projections);
	int err = kvp_budget_admit(pager, &(struct kvp_demand){ .metadata_bytes = cost });

	if (err)
		return kvp_fail(err, "they take %s, and %s", kvp_size_format(cost).text,
				kvp_error_message());
	pager->metadata_bytes += cost;
	kvp_budget_note_peak(pager);
	err = fill(model, file, projections);
	if (err)
		pager->metadata_bytes -= cost;
	return err;
}

static int read_file(struct kvp_model *model, struct kvp_projections *projections)
{
	struct kvp_safetensors file;
	int err;

	pthread_mutex_unlock(&model->pager->lock);
	err = kvp_safetensors_open(projections->path, &file);
	if (!err) {
		err = kvp_projection_file_survey(&file, model, projections);
		pthread_mutex_lock(&model->pager->lock);
		if (!err)
			err = admit_and_fill(model, &file, projections);
		pthread_mutex_unlock(&model->pager->lock);
		kvp_safetensors_close(&file);
	}
	pthread_mutex_lock(&model->pager->lock);
	return err;
}

static int load(struct kvp_model *model, struct kvp_spec *spec)
{
	struct kvp_projections *projections = calloc(1, head_bytes(model));
	int err;

	if (!projections)
		return kvp_system_refused(head_bytes(model));
	projections->method = spec->preset;
	projections->path = strndup(spec->path.at, spec->path.len);
	err = projections->path ? read_file(model, projections) :
				  kvp_system_refused(spec->path.len);
	if (err) {
		destroy(model->pager->backend, projections);
		return kvp_fail(err, "cannot use the projections in \"%.*s\": %s",
				(int)kvp_min(spec->path.len, KVP_MESSAGE_BYTES / 3), spec->path.at,
				kvp_error_message());
	}
	projections->next = model->projections;
	spec->projections = model->projections = projections;
	return 0;
}

/* Its heads are the slices. Its layers mirror the outer ones, so that windows trim it alike. */
static int make_inner_model(const struct kvp_model *model, struct kvp_projections *projections,
			    enum kvp_format type)
{
	struct kvp_layer_desc *layers = calloc(model->nr_layers, sizeof(*layers));
	const struct kvp_model_desc desc =
		KVP_INIT(kvp_model_desc, .dtype = type, .page_tokens = model->page_tokens,
			 .nr_layers = model->nr_layers, .layers = layers);
	uint64_t scratch_bytes = 0;
	int err;

	if (!layers)
		return kvp_system_refused(model->nr_layers * sizeof(*layers));
	for (uint32_t i = 0; i < model->nr_layers; i++) {
		const struct kvp_layer_projection *layer = &projections->layers[i];

		assert(layer->nr_slices);
		layers[i] = (struct kvp_layer_desc)KVP_INIT(
			kvp_layer_desc, .nr_q_heads = layer->nr_slices,
			.key_dim = layer->halves[KVP_KEYS].rank / layer->nr_slices,
			.value_dim = layer->halves[KVP_VALUES].rank / layer->nr_slices,
			.window = model->layers[i].window,
			.shares_back = i - kvp_layer_source(model, i));
		scratch_bytes =
			kvp_max(scratch_bytes, kvp_latent_least_scratch(&model->layers[i], layer));
	}
	err = kvp_model_create_inner(model->pager, &desc, scratch_bytes,
				     &projections->models[type]);
	free(layers);
	return err;
}

static struct kvp_projections *find(const struct kvp_model *model, const struct kvp_spec *spec)
{
	struct kvp_projections *at = model->projections;

	while (at && (at->method != spec->preset || strlen(at->path) != spec->path.len ||
		      memcmp(at->path, spec->path.at, spec->path.len) != 0))
		at = at->next;
	return at;
}

int kvp_projections_get(struct kvp_model *model, struct kvp_spec *spec)
{
	const enum kvp_format type = spec->ladder.formats[0];
	int err;

	while (model->is_loading)
		kvp_pager_sleep(model->pager);
	model->is_loading = true;
	spec->projections = find(model, spec);
	err = spec->projections ? 0 : load(model, spec);
	if (!err && !spec->projections->models[type])
		err = make_inner_model(model, spec->projections, type);
	model->is_loading = false;
	pthread_cond_broadcast(&model->pager->progress);
	return err;
}

void kvp_projections_drop(struct kvp_model *model)
{
	while (model->projections) {
		struct kvp_projections *projections = model->projections;

		model->projections = projections->next;
		for (size_t type = 0; type < ARRAY_SIZE(projections->models); type++)
			if (projections->models[type])
				kvp_model_put(projections->models[type]);
		model->pager->metadata_bytes -= cost_of(model, projections);
		destroy(model->pager->backend, projections);
	}
}
