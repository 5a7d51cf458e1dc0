/*
 * projected.c - attention for a sequence that has latent pages.
 *
 * Keys must be expanded, since RoPE comes after that. Values need not be: the weights are
 * applied to their latents, and only each row's sum is expanded. The exact tokens are
 * attended as in any sequence, and the two results merge by log-sum-exp.
 */
#include "pager/abi.h"
#include "pager/latent/attend.h"
#include "pager/latent/latent.h"
#include "pager/latent/tiling.h"

#define MAX_PART_QUERIES 1024

struct projected {
	struct kvp_tiling tiling;
	struct kvp_converter converter;
	const struct kvp_attend_item *item;
	/* For a part of the queries, [queries][query heads] of each. */
	struct kvp_rows sums; /* of the values' latents, if the tiling has slices */
	struct kvp_rows outputs[2]; /* over the latents, and over the exact tokens */
	float *log_sum_exps[2];
};

uint64_t kvp_latent_least_scratch(const struct kvp_layer *layer,
				  const struct kvp_layer_projection *projection)
{
	const struct kvp_projection *keys = &projection->halves[KVP_KEYS];
	const struct kvp_projection *values = &projection->halves[KVP_VALUES];
	const struct kvp_layout widest = kvp_layout_make(
		layer->layout.page_tokens, layer->layout.key_dim,
		kvp_max(layer->layout.value_dim, values->rank / projection->nr_slices));

	/* The latents count twice, for the page that they are gathered in. */
	return kvp_tiling_least_scratch(&widest, layer->nr_q_heads * projection->nr_slices) +
	       (uint64_t)widest.page_tokens * sizeof(float) *
		       (keys->width + values->width + 2 * (keys->rank + values->rank));
}

static void carve(struct kvp_tiling *tiling, struct kvp_carving *carving, uint32_t nr_tokens)
{
	struct kvp_converter *converter =
		&container_of(tiling, struct projected, tiling)->converter;

	kvp_converter_carve(converter, carving, nr_tokens, tiling->nr_slices ? 1 : KVP_NR_HALVES);
	tiling->keys = converter->dense[KVP_KEYS];
	tiling->values = (tiling->nr_slices ? converter->latents : converter->dense)[KVP_VALUES];
}

static int make(struct kvp_tiling *tiling, uint32_t position, uint32_t nr_tokens)
{
	struct kvp_converter *converter =
		&container_of(tiling, struct projected, tiling)->converter;
	int err = kvp_feed_read(&tiling->feed, position, nr_tokens, converter->latents[KVP_KEYS],
				converter->latents[KVP_VALUES], &tiling->order);

	return err ? err : kvp_converter_expand(converter, position, nr_tokens);
}

static const struct kvp_maker_ops projection_ops = { carve, make };

/* With many rows, their wider sums cost more than expanding each token's values once. */
static void choose_layout(struct kvp_tiling *tiling, uint64_t nr_rows)
{
	const struct kvp_layer *inner = tiling->feed.layer;
	struct kvp_layout *layout = &tiling->attn.layout;
	const uint64_t nr_slices = inner->nr_kv_heads, slice_dim = inner->layout.value_dim;

	if (nr_rows * nr_slices * (layout->key_dim + slice_dim) <=
	    nr_rows * (layout->key_dim + layout->value_dim) +
		    nr_slices * slice_dim * layout->value_dim) {
		tiling->nr_slices = nr_slices;
		*layout = kvp_layout_make(layout->page_tokens, layout->key_dim, slice_dim);
	}
	layout->state_values = layout->value_pitch;
}

static void carve_results(struct projected *own, struct kvp_carving *carving, uint32_t nr_queries)
{
	const struct kvp_tiling *tiling = &own->tiling;
	const struct kvp_layer *layer = tiling->batch->layer;
	const bool on_device = !tiling->batch->pager->backend->host_memory;

	own->sums = kvp_carve_rows(carving, nr_queries, layer->nr_q_heads,
				   tiling->nr_slices * tiling->attn.layout.value_dim, on_device);
	for (int i = 0; i < 2; i++) {
		own->outputs[i] = kvp_carve_rows(carving, nr_queries, layer->nr_q_heads,
						 layer->layout.value_dim, on_device);
		own->log_sum_exps[i] =
			kvp_carve(carving, sizeof(float) * nr_queries * layer->nr_q_heads);
	}
}

static int attend_latents(struct projected *own, struct kvp_attn_unit unit)
{
	uint32_t first_visible[MAX_PART_QUERIES];

	for (uint32_t i = 0; i < unit.nr_queries; i++)
		first_visible[i] = kvp_max(unit.first_visible ? unit.first_visible[i] : 0,
					   own->item->seq->policy->spec.sinks);
	unit.first_visible = first_visible;
	unit.sink_logits = NULL;
	unit.output = own->tiling.nr_slices ? own->sums : own->outputs[0];
	unit.log_sum_exp = own->log_sum_exps[0];
	return kvp_tiling_run(&own->tiling, &unit);
}

static int attend_exact(struct projected *own, const struct kvp_attn_unit *part)
{
	struct kvp_attend_item item = KVP_INIT(
		kvp_attend_item, .nr_queries = part->nr_queries, .seq = own->item->seq,
		.queries = kvp_tensor_of(part->queries), .output = kvp_tensor_of(own->outputs[1]),
		.first_visible = part->first_visible, .log_sum_exp = own->log_sum_exps[1]);
	struct kvp_batch batch = *own->tiling.batch;

	batch.items = (char *)&item;
	batch.nr_later = kvp_batch_item_tokens(&batch, &item) - part->position - part->nr_queries;
	batch.order = &own->tiling.order;
	return kvp_batch_run(&batch);
}

static int merge(struct projected *own, const struct kvp_attn_unit *part)
{
	const struct kvp_batch *batch = own->tiling.batch;
	struct kvp_backend *backend = batch->pager->backend;
	const struct kvp_merger merger = {
		.parts = { { own->outputs[0].data, own->log_sum_exps[0] },
			   { own->outputs[1].data, own->log_sum_exps[1] } },
		.output = part->output,
		.log_sum_exp = part->log_sum_exp,
		.nr_queries = part->nr_queries,
		.nr_heads = batch->layer->nr_q_heads,
		.dim = batch->layer->layout.value_dim,
	};
	int err = 0;

	pthread_mutex_unlock(&batch->pager->lock);
	if (own->tiling.nr_slices)
		err = kvp_converter_expand_sums(&own->converter, own->sums, own->outputs[0],
						part->nr_queries);
	if (!err)
		err = backend->ops->merge(backend, &own->tiling.order, &merger);
	pthread_mutex_lock(&batch->pager->lock);
	return err;
}

/*
 * The results are held while each half waits for the allowance, so they come from the reserve.
 * Lowers *@most to as many queries as that has room for.
 */
static int get_results(struct projected *own, uint32_t *most, struct kvp_scratch *out)
{
	struct kvp_pager *pager = own->tiling.batch->pager;

	for (*most = kvp_min(*most, MAX_PART_QUERIES);; *most = kvp_div_up(*most, 2)) {
		struct kvp_carving results = { 0 };
		int err;

		carve_results(own, &results, *most);
		if (*most > 1 && results.len_bytes > pager->plan.reserve_bytes / 4)
			continue;
		err = kvp_state_overdraw(pager, &own->tiling.order, results.len_bytes, out);
		if (err != -ENOMEM || *most == 1)
			return err;
	}
}

static int attend_in_parts(struct projected *own, const struct kvp_attn_unit *whole, uint32_t most)
{
	struct kvp_pager *pager = own->tiling.batch->pager;
	struct kvp_scratch scratch;
	int err = get_results(own, &most, &scratch);

	if (err)
		return err;
	carve_results(own, &(struct kvp_carving){ scratch.data, 0 }, most);
	for (uint32_t done = 0; !err && done < whole->nr_queries; done += most) {
		const struct kvp_attn_unit part = kvp_unit_part(whole, done, most);

		err = attend_latents(own, part);
		if (!err)
			err = attend_exact(own, &part);
		if (!err)
			err = merge(own, &part);
	}
	kvp_state_put(pager, &own->tiling.order, &scratch);
	return err;
}

int kvp_attend_projected(const struct kvp_batch *batch)
{
	const struct kvp_attend_item *item = kvp_batch_item(batch, 0);
	const uint32_t layer = batch->layer - batch->model->layers;
	struct kvp_seq *inner = item->seq->latent;
	struct projected own = {
		.tiling = { .batch = batch,
			    .ops = &projection_ops,
			    .attn = batch->attn,
			    .nr_heads = batch->layer->nr_kv_heads,
			    .feed = kvp_feed_of(inner, layer, inner->nr_tokens),
			    .order = kvp_item_order(item) },
		.converter = { item->seq, layer, &batch->executor, .order = &own.tiling.order },
		.item = item,
	};
	struct kvp_attn_unit whole;
	int err = kvp_batch_unit(batch, item, &whole);

	if (err)
		return err;
	choose_layout(&own.tiling, kvp_unit_rows(&batch->attn, &whole));
	err = attend_in_parts(&own, &whole, kvp_tiling_plan(&own.tiling, &whole));
	return item->output.memory ? err : kvp_order_complete(batch->pager, &own.tiling.order, err);
}
