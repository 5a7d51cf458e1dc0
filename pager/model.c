/* model.c - turn a model's description into its geometry. */
#include "pager/model.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/kernel.h"
#include "pager/abi.h"
#include "pager/budget.h"
#include "pager/gather.h"
#include "pager/latent/attend.h"
#include "pager/latent/projections.h"

#define DEFAULT_PAGE_TOKENS 32
#define FRAME_ALIGN_BYTES 512
#define FINE_FRAME_ALIGN_BYTES 128

int kvp_model_layer(const struct kvp_model *model, uint32_t index, const struct kvp_layer **out)
{
	if (index >= model->nr_layers)
		return kvp_fail(-EINVAL, "there is no layer %u in a model of %u layers", index,
				model->nr_layers);
	*out = &model->layers[index];
	return 0;
}

bool kvp_model_has_rope(const struct kvp_model *model)
{
	for (uint32_t i = 0; i < model->nr_layers; i++)
		if (model->layers[i].rope)
			return true;
	return false;
}

uint32_t kvp_layer_frame_bytes(const struct kvp_pager *pager, const struct kvp_layer *layer,
			       uint8_t format, bool fine)
{
	uint64_t align = fine ? FINE_FRAME_ALIGN_BYTES : FRAME_ALIGN_BYTES;

	return kvp_round_up(kvp_coded_page_bytes(&layer->layout, format),
			    pager->swap ? pager->swap->unit_bytes : align);
}

struct kvp_class *kvp_layer_class(struct kvp_pager *pager, const struct kvp_layer *layer,
				  uint8_t format, bool fine)
{
	return kvp_pool_class(&pager->pool, kvp_layer_frame_bytes(pager, layer, format, fine),
			      fine);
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
	if (desc->nr_token_classes > INT32_MAX || !desc->token_classes != !desc->nr_token_classes)
		return kvp_fail(-EINVAL,
				"token classes need both an array and its length, below 2^31");
	for (uint64_t id = 0; id < desc->nr_token_classes; id++)
		if (desc->token_classes[id] > KVP_TOKEN_PUNCTUATION)
			return kvp_fail(-EINVAL, "token %u has the unknown class %u", (uint32_t)id,
					desc->token_classes[id]);
	if (desc->weights_id && strlen(desc->weights_id) >= KVP_WEIGHTS_ID_BYTES)
		return kvp_fail(-EINVAL, "weights_id is longer than %d bytes",
				KVP_WEIGHTS_ID_BYTES - 1);
	return kvp_abi_require(desc->layers, "kvp_model_desc.layers");
}

static int check_rope(const struct kvp_layer_desc *desc, uint32_t index)
{
	if (!desc->rope_frequencies != !desc->nr_rope_pairs ||
	    desc->nr_rope_pairs > desc->key_dim / 2)
		return kvp_fail(-EINVAL,
				"layer %u: RoPE needs both its frequencies and 1 to %u pairs",
				index, desc->key_dim / 2);
	for (uint32_t i = 0; i < desc->nr_rope_pairs; i++)
		if (!isfinite(desc->rope_frequencies[i]))
			return kvp_fail(-EINVAL, "layer %u: RoPE frequency %u is not finite", index,
					i);
	return 0;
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
	if (desc->latent_dim == 1 || desc->latent_dim > KVP_MAX_LATENT_DIM)
		return kvp_fail(-EINVAL, "layer %u: a latent has 2 to %d values, not %u", index,
				KVP_MAX_LATENT_DIM, desc->latent_dim);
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
	return check_rope(desc, index);
}

static bool same_rope(const struct kvp_layer_desc *a, const struct kvp_layer_desc *b)
{
	return a->nr_rope_pairs == b->nr_rope_pairs &&
	       !a->rope_interleaved == !b->rope_interleaved &&
	       !memcmp(a->rope_frequencies, b->rope_frequencies, a->nr_rope_pairs * sizeof(float));
}

static int add_rope(struct kvp_model *model, const struct kvp_model_desc *model_desc,
		    uint32_t index, const struct kvp_layer_desc *desc)
{
	struct kvp_rope **rope = &model->layers[index].rope;
	struct kvp_layer_desc earlier;

	for (uint32_t i = 0; i < index && !*rope; i++)
		if (model->layers[i].appends && !import_layer(model_desc, i, &earlier) &&
		    same_rope(desc, &earlier))
			*rope = model->layers[i].rope;
	if (*rope)
		return 0;
	*rope = malloc(kvp_rope_bytes(desc->nr_rope_pairs));
	if (!*rope)
		return kvp_fail(-ENOMEM, "the system refused memory for a model's RoPE");
	model->layers[index].owns_rope = true;
	model->extra_bytes += kvp_metadata_cost(kvp_rope_bytes(desc->nr_rope_pairs));
	kvp_rope_init(*rope, desc->rope_frequencies, desc->nr_rope_pairs, desc->rope_interleaved);
	return 0;
}

/* Values are copied the faster, so they get all that they hold without padding. */
static struct kvp_layout latent_layout(uint32_t page_tokens, uint32_t latent_dim)
{
	uint32_t value_dim = kvp_clamp((latent_dim - 1) / KVP_VALUE_ALIGN * KVP_VALUE_ALIGN, 1,
				       KVP_LAYOUT_MAX_DIM);

	return kvp_layout_make(page_tokens, latent_dim - value_dim, value_dim);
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
		.latent_dim = desc.latent_dim,
		.nr_made_heads = desc.nr_kv_heads,
		.appends = !desc.shares_back,
	};
	layer->made_layout = layer->layout;
	if (layer->latent_dim) {
		layer->layout = latent_layout(model->page_tokens, layer->latent_dim);
		layer->nr_kv_heads = 1;
		model->has_latent_dims = true;
		model->min_scratch_bytes =
			kvp_max(model->min_scratch_bytes, kvp_callback_least_scratch(layer));
	}
	model->has_windows |= layer->window != 0;
	model->max_kv_heads = kvp_max(model->max_kv_heads, layer->nr_kv_heads);
	model->max_group = kvp_max(model->max_group, desc.nr_q_heads / desc.nr_kv_heads);
	model->min_scratch_bytes =
		kvp_max(model->min_scratch_bytes,
			kvp_max(KVP_ATTN_LANE_ROWS, desc.nr_q_heads / desc.nr_kv_heads) *
				(layer->layout.value_pitch + KVP_STATE_EXTRA) * sizeof(float));
	if (layer->appends) {
		model->nr_streams += layer->nr_kv_heads;
		model->token_bytes += (uint64_t)layer->nr_kv_heads *
				      (layer->layout.key_dim + layer->layout.value_dim) *
				      kvp_format_bytes(model->format);
		model->lossy_scratch_bytes =
			kvp_max(model->lossy_scratch_bytes, 2 * kvp_staging_bytes(&layer->layout));
		return desc.nr_rope_pairs ? add_rope(model, model_desc, index, &desc) : 0;
	}
	source = layer - desc.shares_back;
	if (source->nr_kv_heads != layer->nr_kv_heads || source->latent_dim != layer->latent_dim ||
	    memcmp(&source->layout, &layer->layout, sizeof(layer->layout)) != 0)
		return kvp_fail(-EINVAL,
				"layer %u: it shares with layer %u, whose KV has another shape",
				index, index - desc.shares_back);
	layer->first_stream = source->first_stream;
	layer->rope = source->rope;
	return 0;
}

/* As a window. An expansion also sees the token before it. */
static uint32_t tokens_read(const struct kvp_layer *layer)
{
	if (!layer->window || !layer->latent_dim)
		return layer->window;
	return kvp_min((uint64_t)layer->window + 1, UINT32_MAX);
}

/* Needs the lock, for the size classes. */
static int add_streams(struct kvp_model *model, uint32_t index)
{
	struct kvp_pager *pager = model->pager;
	const struct kvp_layer *layer = &model->layers[index];
	/* Each rank is a page size, and large arenas for them all would take the budget. */
	struct kvp_class *class = kvp_layer_class(pager, layer, model->format, model->is_inner);
	uint32_t window = tokens_read(layer);

	if (!class)
		return kvp_fail(-ENOMEM, "the system refused memory for a size class");
	for (uint32_t head = 0; head < layer->nr_kv_heads; head++) {
		struct kvp_stream *stream = &model->streams[layer->first_stream + head];

		if (layer->appends) {
			*stream = (struct kvp_stream){ class, index, head, window };
			class->nr_users++;
		} else if (stream->window) {
			stream->window = window ? kvp_max(stream->window, window) : 0;
		}
	}
	return 0;
}

static uint64_t model_cost(const struct kvp_model *model)
{
	return kvp_metadata_cost(sizeof(*model) + model->nr_layers * sizeof(*model->layers)) +
	       kvp_metadata_cost(model->nr_streams * sizeof(*model->streams)) + model->extra_bytes;
}

static void model_destroy(struct kvp_model *model)
{
	for (uint32_t i = 0; i < model->nr_layers; i++)
		if (model->layers[i].owns_rope)
			free(model->layers[i].rope);
	free(model->token_classes);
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

static int copy_token_classes(struct kvp_model *model, const struct kvp_model_desc *desc)
{
	model->token_classes = malloc(desc->nr_token_classes);
	if (!model->token_classes)
		return kvp_fail(-ENOMEM, "the system refused memory for a model's token classes");
	memcpy(model->token_classes, desc->token_classes, desc->nr_token_classes);
	model->nr_token_classes = desc->nr_token_classes;
	model->extra_bytes += kvp_metadata_cost(desc->nr_token_classes);
	return 0;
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
	if (desc->weights_id)
		memcpy(model->weights_id, desc->weights_id, strlen(desc->weights_id));
	for (uint32_t i = 0; !err && i < model->nr_layers; i++)
		err = add_layer(model, desc, i);
	if (!err && desc->token_classes)
		err = copy_token_classes(model, desc);
	if (!err) {
		model->streams = calloc(kvp_max(model->nr_streams, 1), sizeof(*model->streams));
		if (!model->streams)
			err = kvp_fail(-ENOMEM, "the system refused memory for a model's streams");
	}
	if (err)
		model_destroy(model);
	else
		*out = model;
	return err;
}

/* Needs no lock. */
static int prepare_model(struct kvp_pager *pager, const struct kvp_model_desc *given,
			 struct kvp_model **out)
{
	struct kvp_model_desc desc;
	int err = import_model(given, &desc);

	if (!err)
		err = build_model(&desc, out);
	if (!err)
		(*out)->pager = pager;
	return err;
}

int kvp_model_create(struct kvp_pager *pager, const struct kvp_model_desc *desc,
		     struct kvp_model **out)
{
	struct kvp_model *model;
	int err = kvp_abi_require(out, "out");

	if (!err)
		err = prepare_model(pager, desc, &model);
	if (err)
		return err;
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

int kvp_model_create_inner(struct kvp_pager *pager, const struct kvp_model_desc *desc,
			   uint64_t scratch_bytes, struct kvp_model **out)
{
	struct kvp_model *model;
	int err = prepare_model(pager, desc, &model);

	if (err)
		return err;
	model->is_inner = true;
	model->min_scratch_bytes = scratch_bytes;
	err = register_model(model);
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
	kvp_projections_drop(model);
	model->pager->metadata_bytes -= model_cost(model);
	unregister_model(model);
	model_destroy(model);
}

void kvp_model_free(struct kvp_model *model)
{
	struct kvp_pager *pager = model ? model->pager : NULL;

	if (!pager || kvp_pager_enter(pager))
		return;
	model->is_freed = true;
	kvp_model_put(model);
	kvp_pager_leave(pager);
}
