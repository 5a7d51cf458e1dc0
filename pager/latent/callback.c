/* callback.c - attention in a layer whose keys and values the engine makes from a latent. */
#include "pager/abi.h"
#include "pager/latent/attend.h"
#include "pager/latent/tiling.h"

struct expander {
	struct kvp_tiling tiling;
	struct kvp_seq *seq;
	struct kvp_rows latents; /* the token before the tile comes first */
	uint32_t nr_made; /* tokens in the last tile; 0 before the first */
	bool on_device;
};

uint64_t kvp_callback_least_scratch(const struct kvp_layer *layer)
{
	const struct kvp_layout *made = &layer->made_layout;

	return kvp_tiling_least_scratch(made, layer->nr_q_heads) +
	       (layer->nr_made_heads + 1) * kvp_page_bytes(made, KVP_FORMAT_F32) +
	       2 * kvp_page_bytes(&layer->layout, KVP_FORMAT_F32);
}

static void carve(struct kvp_tiling *tiling, struct kvp_carving *carving, uint32_t nr_tokens)
{
	struct expander *own = container_of(tiling, struct expander, tiling);
	const struct kvp_layout *layout = &tiling->attn.layout;

	own->latents = kvp_carve_rows(carving, nr_tokens + 1, 1, tiling->feed.layer->latent_dim,
				      own->on_device);
	tiling->keys = kvp_carve_rows(carving, nr_tokens, tiling->nr_heads, layout->key_dim,
				      own->on_device);
	tiling->values = kvp_carve_rows(carving, nr_tokens, tiling->nr_heads, layout->value_dim,
					own->on_device);
	own->nr_made = 0;
}

static int read_latents(struct expander *own, uint32_t row, uint32_t position, uint32_t nr_tokens)
{
	struct kvp_feed *feed = &own->tiling.feed;
	struct kvp_rows to = kvp_rows_at(own->latents, row, 0);

	return kvp_feed_read(feed, position, nr_tokens, to, kvp_latent_rest(feed->layer, to),
			     &own->tiling.order);
}

/* Carried over from the last tile, whose last page may have gone back to the disk by now. */
static int read_predecessor(struct expander *own, uint32_t position)
{
	struct kvp_backend *backend = own->seq->pager->backend;
	const struct kvp_copy row = {
		own->latents.data,
		position ? kvp_rows_at(own->latents, own->nr_made, 0).data : NULL,
		own->tiling.feed.layer->latent_dim * sizeof(float),
	};

	if (position && !own->nr_made)
		return read_latents(own, 0, position - 1, 1);
	if (own->on_device)
		return backend->ops->copy(backend, &own->tiling.order, &row, 1);
	if (position)
		memcpy(row.to, row.from, row.len_bytes);
	else
		memset(row.to, 0, row.len_bytes);
	return 0;
}

static int call_engine(struct expander *own, uint32_t position, uint32_t nr_tokens)
{
	const struct kvp_batch *batch = own->tiling.batch;
	const int32_t *known = own->seq->token_ids;
	int32_t token_ids[1 + KVP_MAX_TILE_TOKENS];
	const struct kvp_expansion expansion = KVP_INIT(
		kvp_expansion, .layer = batch->layer - batch->model->layers,
		.item = batch->first_item, .position = position, .nr_tokens = nr_tokens,
		.memory = own->on_device, .latents = own->latents.data, .token_ids = token_ids,
		.keys = own->tiling.keys.data, .values = own->tiling.values.data);
	int err;

	for (uint32_t i = 0; i <= nr_tokens; i++)
		token_ids[i] = known && position + i ? known[position + i - 1] : KVP_TOKEN_UNKNOWN;
	err = batch->expand(batch->expand_context, &expansion);
	if (err)
		return kvp_fail(err < 0 ? err : -EINVAL,
				"expand() returned %d for the tokens from position %u", err,
				position);
	return 0;
}

static int make(struct kvp_tiling *tiling, uint32_t position, uint32_t nr_tokens)
{
	struct expander *own = container_of(tiling, struct expander, tiling);
	int err = read_predecessor(own, position);

	if (!err)
		err = read_latents(own, 1, position, nr_tokens);
	own->nr_made = nr_tokens;
	return err ? err : call_engine(own, position, nr_tokens);
}

static const struct kvp_maker_ops callback_ops = { carve, make };

int kvp_attend_by_callback(const struct kvp_batch *batch)
{
	const struct kvp_attend_item *item = kvp_batch_item(batch, 0);
	const bool on_device = item->output.memory;
	struct expander own = {
		.tiling = { .batch = batch,
			    .ops = &callback_ops,
			    .attn = batch->attn,
			    .nr_heads = batch->layer->nr_made_heads,
			    .makes_on_host = !on_device,
			    .feed = kvp_feed_of(item->seq, batch->layer - batch->model->layers,
						kvp_batch_item_tokens(batch, item)),
			    .order = kvp_item_order(item) },
		.seq = item->seq,
		.on_device = on_device,
	};
	struct kvp_attn_unit whole;
	int err = kvp_batch_unit(batch, item, &whole);
	uint32_t most;

	if (err)
		return err;
	own.tiling.attn.layout.state_values = own.tiling.attn.layout.value_pitch;
	most = kvp_tiling_plan(&own.tiling, &whole);
	for (uint32_t done = 0; !err && done < whole.nr_queries; done += most) {
		const struct kvp_attn_unit part = kvp_unit_part(&whole, done, most);

		err = kvp_tiling_run(&own.tiling, &part);
	}
	return on_device ? err : kvp_order_complete(batch->pager, &own.tiling.order, err);
}
