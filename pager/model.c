/* model.c - turn a model's description into its geometry. */
#include "pager/model.h"

#include <stdlib.h>

#include "pager/abi.h"
#include "pager/budget.h"

#define DEFAULT_PAGE_TOKENS 32
#define MIN_FRAME_ALIGN_BYTES 512

int kvp_model_layer(const struct kvp_model *model, uint32_t index, const struct kvp_layer **out)
{
	if (index >= model->nr_layers)
		return kvp_fail(-EINVAL, "there is no layer %u in a model of %u layers", index,
				model->nr_layers);
	*out = &model->layers[index];
	return 0;
}

static int import_model(const struct kvp_model_desc *given, struct kvp_model_desc *desc)
{
	int err = kvp_abi_import(desc, sizeof(*desc), given, "kvp_model_desc");

	if (err)
		return err;
	if (!desc->page_tokens)
		desc->page_tokens = DEFAULT_PAGE_TOKENS;
	if (!desc->nr_layer_descs)
		desc->nr_layer_descs = desc->nr_layers;
	if (desc->reserved)
		return kvp_fail(-EINVAL, "kvp_model_desc.reserved is not zero");
	if (desc->dtype < KVP_F32 || desc->dtype > KVP_BF16)
		return kvp_fail(-EINVAL, "the dtype is %u; choose KVP_F32, KVP_F16 or KVP_BF16",
				desc->dtype);
	if (desc->page_tokens % KVP_TILE_TOKENS || desc->page_tokens > KVP_MAX_PAGE_TOKENS)
		return kvp_fail(-EINVAL, "a page of %u tokens is not a multiple of %d up to %d",
				desc->page_tokens, KVP_TILE_TOKENS, KVP_MAX_PAGE_TOKENS);
	if (!desc->nr_layers || desc->nr_layers > KVP_MAX_LAYERS)
		return kvp_fail(-EINVAL, "a model has 1 to %d layers, not %u", KVP_MAX_LAYERS,
				desc->nr_layers);
	return kvp_abi_require(desc->layers, "kvp_model_desc.layers");
}

static int import_layer(const struct kvp_model_desc *model, uint32_t index,
			struct kvp_layer_desc *desc)
{
	size_t offset = (size_t)(index % model->nr_layer_descs) * model->layers->size;
	int err = kvp_abi_import(desc, sizeof(*desc), (const char *)model->layers + offset,
				 "kvp_layer_desc");

	if (err)
		return err;
	if (!desc->nr_kv_heads)
		desc->nr_kv_heads = desc->nr_q_heads;
	if (!desc->value_dim)
		desc->value_dim = desc->key_dim;
	if (desc->reserved)
		return kvp_fail(-EINVAL, "layer %u: the reserved field is not zero", index);
	if (!desc->nr_q_heads || desc->nr_q_heads > KVP_MAX_HEADS)
		return kvp_fail(-EINVAL, "layer %u: it can have 1 to %d query heads, not %u", index,
				KVP_MAX_HEADS, desc->nr_q_heads);
	if (desc->nr_q_heads % desc->nr_kv_heads)
		return kvp_fail(-EINVAL,
				"layer %u: %u query heads are not a multiple of %u KV heads", index,
				desc->nr_q_heads, desc->nr_kv_heads);
	if (!desc->key_dim || kvp_max(desc->key_dim, desc->value_dim) > KVP_MAX_HEAD_DIM)
		return kvp_fail(-EINVAL, "layer %u: head sizes go from 1 to %d, but are %u and %u",
				index, KVP_MAX_HEAD_DIM, desc->key_dim, desc->value_dim);
	if (desc->shares_back > index)
		return kvp_fail(-EINVAL, "layer %u: there is no layer %u before it to share with",
				index, desc->shares_back);
	return 0;
}

static int add_layer(struct kvp_model *model, const struct kvp_model_desc *model_desc,
		     uint32_t index)
{
	struct kvp_layer *layer = &model->layers[index];
	const struct kvp_layer *source;
	struct kvp_layer_desc desc;
	int err = import_layer(model_desc, index, &desc);

	if (err)
		return err;
	*layer = (struct kvp_layer){
		.layout = kvp_layout_make(model->page_tokens, desc.key_dim, desc.value_dim),
		.nr_q_heads = desc.nr_q_heads,
		.nr_kv_heads = desc.nr_kv_heads,
		.window = desc.window,
		.first_stream = model->nr_streams,
		.appends = !desc.shares_back,
	};
	model->has_windows |= layer->window != 0;
	model->min_scratch_bytes =
		kvp_max(model->min_scratch_bytes,
			kvp_max(KVP_ATTN_LANE_ROWS, desc.nr_q_heads / desc.nr_kv_heads) *
				(layer->layout.value_pitch + KVP_STATE_EXTRA) * sizeof(float));
	if (layer->appends) {
		model->nr_streams += layer->nr_kv_heads;
		model->token_bytes += (uint64_t)layer->nr_kv_heads *
				      (desc.key_dim + desc.value_dim) *
				      kvp_format_bytes(model->format);
		return 0;
	}
	source = layer - desc.shares_back;
	if (source->nr_kv_heads != desc.nr_kv_heads || source->layout.key_dim != desc.key_dim ||
	    source->layout.value_dim != desc.value_dim)
		return kvp_fail(-EINVAL,
				"layer %u: it shares with layer %u, whose KV has another shape",
				index, index - desc.shares_back);
	layer->first_stream = source->first_stream;
	return 0;
}

/* Needs the lock, for the size classes. */
static int add_streams(struct kvp_model *model, uint32_t index)
{
	struct kvp_pager *pager = model->pager;
	const struct kvp_layer *layer = &model->layers[index];
	uint64_t align = pager->swap ? pager->swap->unit_bytes : MIN_FRAME_ALIGN_BYTES;
	struct kvp_class *class = kvp_pool_class(
		&pager->pool, kvp_round_up(kvp_page_bytes(&layer->layout, model->format), align));

	if (!class)
		return kvp_fail(-ENOMEM, "the system refused memory for a size class");
	for (uint32_t head = 0; head < layer->nr_kv_heads; head++) {
		struct kvp_stream *stream = &model->streams[layer->first_stream + head];

		if (layer->appends) {
			*stream = (struct kvp_stream){ class, index, head, layer->window };
			class->nr_users++;
		} else if (stream->window) {
			stream->window = layer->window ? kvp_max(stream->window, layer->window) : 0;
		}
	}
	return 0;
}

static uint64_t model_cost(const struct kvp_model *model)
{
	return kvp_metadata_cost(sizeof(*model) + model->nr_layers * sizeof(*model->layers)) +
	       kvp_metadata_cost(model->nr_streams * sizeof(*model->streams));
}

static void model_destroy(struct kvp_model *model)
{
	free(model->streams);
	free(model);
}

static void unregister_model(struct kvp_model *model)
{
	for (uint32_t i = 0; i < model->nr_streams && model->streams[i].class; i++)
		model->streams[i].class->nr_users--;
	kvp_list_remove(&model->link);
	kvp_budget_plan(model->pager);
}

static int register_model(struct kvp_model *model)
{
	struct kvp_pager *pager = model->pager;
	int err = 0;

	kvp_list_add_tail(&pager->models, &model->link);
	for (uint32_t i = 0; !err && i < model->nr_layers; i++)
		err = add_streams(model, i);
	kvp_budget_plan(pager);
	if (!err)
		err = kvp_budget_admit(pager,
				       &(struct kvp_demand){ .metadata_bytes = model_cost(model) });
	if (err)
		unregister_model(model);
	else
		pager->metadata_bytes += model_cost(model);
	return err;
}

static int build_model(const struct kvp_model_desc *desc, struct kvp_model **out)
{
	struct kvp_model *model =
		calloc(1, sizeof(*model) + desc->nr_layers * sizeof(*model->layers));
	int err = 0;

	if (!model)
		return kvp_fail(-ENOMEM, "the system refused memory for a model");
	model->refs = 1;
	model->format = desc->dtype;
	model->page_tokens = desc->page_tokens;
	model->nr_layers = desc->nr_layers;
	for (uint32_t i = 0; !err && i < model->nr_layers; i++)
		err = add_layer(model, desc, i);
	if (!err) {
		model->streams = calloc(model->nr_streams, sizeof(*model->streams));
		if (!model->streams)
			err = kvp_fail(-ENOMEM, "the system refused memory for a model's streams");
	}
	if (err)
		model_destroy(model);
	else
		*out = model;
	return err;
}

int kvp_model_create(struct kvp_pager *pager, const struct kvp_model_desc *given,
		     struct kvp_model **out)
{
	struct kvp_model_desc desc;
	struct kvp_model *model;
	int err = kvp_abi_require(out, "out");

	if (!err)
		err = import_model(given, &desc);
	if (!err)
		err = build_model(&desc, &model);
	if (err)
		return err;
	model->pager = pager;
	err = kvp_pager_enter(pager);
	if (!err) {
		err = register_model(model);
		kvp_pager_leave(pager);
	}
	if (err)
		model_destroy(model);
	else
		*out = model;
	return err;
}

void kvp_model_put(struct kvp_model *model)
{
	if (--model->refs)
		return;
	model->pager->metadata_bytes -= model_cost(model);
	unregister_model(model);
	model_destroy(model);
}

void kvp_model_free(struct kvp_model *model)
{
	struct kvp_pager *pager = model ? model->pager : NULL;

	if (!pager || kvp_pager_enter(pager))
		return;
	kvp_model_put(model);
	kvp_pager_leave(pager);
}
