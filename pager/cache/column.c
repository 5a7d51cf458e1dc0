/* column.c - move one block's tokens into and out of sequences. */
#include "pager/cache/column.h"

#include "pager/append.h"
#include "pager/read.h"
#include "pager/step.h"

/* Views the next @nr_heads × page_tokens rows of *@packed, and moves past them. */
static struct kvp_tensor take_tensor(const struct kvp_model *model, char **packed,
				     uint32_t nr_heads, uint32_t dim)
{
	struct kvp_tensor tensor = { .data = *packed,
				     .token_stride = dim,
				     .head_stride = (int64_t)model->page_tokens * dim };

	*packed += (size_t)nr_heads * tensor.head_stride * kvp_format_bytes(model->format);
	return tensor;
}

static struct kvp_append_item take_layer(struct kvp_seq *seq, const struct kvp_layer *layer,
					 char **packed)
{
	struct kvp_append_item item = KVP_INIT(kvp_append_item, .seq = seq);

	item.keys = take_tensor(seq->model, packed, layer->nr_kv_heads, layer->layout.key_dim);
	item.values = take_tensor(seq->model, packed, layer->nr_kv_heads, layer->layout.value_dim);
	return item;
}

int kvp_column_pack(struct kvp_seq *seq, uint32_t index, void *packed)
{
	const struct kvp_model *model = seq->model;
	char *next = packed;
	int err = 0;

	/* Nobody takes a carrier's turn, but reclaim must see that it is being read. */
	seq->busy = true;
	for (const struct kvp_layer *layer = model->layers;
	     !err && layer < model->layers + model->nr_layers; layer++) {
		struct kvp_append_item item;

		if (!layer->appends)
			continue;
		item = take_layer(seq, layer, &next);
		err = kvp_read_layer(seq, layer, index * model->page_tokens, model->page_tokens,
				     &item.keys, &item.values);
	}
	seq->busy = !seq->hidden;
	return err;
}

int kvp_column_fill(struct kvp_seq *seq, void *packed, uint32_t nr_tokens)
{
	const struct kvp_model *model = seq->model;
	char *next = packed;
	int err = 0;

	for (uint32_t i = 0; !err && i < model->nr_layers; i++) {
		struct kvp_append_item item;

		if (!model->layers[i].appends)
			continue;
		item = take_layer(seq, &model->layers[i], &next);
		item.nr_tokens = nr_tokens;
		err = kvp_append_in_turn(i, &item, NULL);
	}
	return err;
}

void kvp_column_commit(struct kvp_seq *seq, uint32_t length)
{
	if (length == seq->nr_tokens) {
		kvp_seq_set_length(seq, length);
		return;
	}
	seq->step_tokens = length - seq->nr_tokens;
	kvp_step_finish(seq);
}

static int make_room_to_share(struct kvp_seq *seq, uint32_t nr_tokens, const int32_t *token_ids)
{
	uint32_t nr_pages = seq->tables->nr_pages + 1, length = seq->nr_tokens + nr_tokens;
	struct kvp_demand demand = {
		.metadata_bytes = kvp_lineage_growth(seq->lineage, nr_pages) +
				  kvp_seq_token_growth(seq, length, token_ids),
		.for_cache = seq->hidden,
	};
	int err;

	for (uint32_t i = 0; i < seq->model->nr_streams; i++)
		demand.metadata_bytes += kvp_table_growth(&seq->tables[i], nr_pages);
	err = kvp_budget_admit(seq->pager, &demand);
	for (uint32_t i = 0; !err && i < seq->model->nr_streams; i++)
		err = kvp_table_resize(&seq->tables[i],
				       kvp_table_capacity(&seq->tables[i], nr_pages));
	if (!err)
		err = kvp_lineage_reserve(seq, nr_pages);
	return err ? err : kvp_seq_record_tokens(seq, length, token_ids);
}

int kvp_column_share(struct kvp_seq *seq, const struct kvp_key *key, uint32_t nr_tokens,
		     const int32_t *token_ids)
{
	struct kvp_lineage *lineage = seq->lineage;
	struct kvp_block *block;
	int err;

	if (!kvp_block_find(seq->pager, key))
		return -ENOENT;
	err = make_room_to_share(seq, nr_tokens, token_ids);
	/* Holding the block meanwhile would be holding frames while waiting for room. */
	block = kvp_lineage_is_current(lineage) ? kvp_block_find(seq->pager, key) : NULL;
	if (err || !block)
		return err ? err : -ENOENT;
	for (uint32_t i = 0; i < seq->model->nr_streams; i++)
		kvp_table_adopt(&seq->tables[i], block->pages[i], nr_tokens, block->fence);
	if (nr_tokens == seq->model->page_tokens) {
		kvp_block_get(seq, block);
		lineage->links[lineage->nr_links++] = (struct kvp_link){ *key, block };
	} else {
		lineage->borrowed = *key;
	}
	kvp_seq_set_length(seq, seq->nr_tokens + nr_tokens);
	return 0;
}

int kvp_column_seal(struct kvp_seq *seq, uint32_t index, struct kvp_key key, struct kvp_stamp stamp)
{
	struct kvp_lineage *lineage = seq->lineage;
	uint32_t nr_links = kvp_max(lineage->nr_links, index + 1);
	struct kvp_demand demand = { .metadata_bytes = kvp_lineage_growth(lineage, nr_links),
				     .cache_bytes = kvp_block_cost(seq->model) };
	struct kvp_block *block, *former;
	int err = kvp_budget_admit(seq->pager, &demand);

	if (!err)
		err = kvp_lineage_reserve(seq, nr_links);
	if (err)
		return err;
	if (index == lineage->nr_links)
		lineage->links[lineage->nr_links++] = (struct kvp_link){ .key = key };
	if (!kvp_lineage_is_current(lineage))
		return -ESTALE;
	if (kvp_block_find(seq->pager, &key))
		return 0;
	block = kvp_block_create(lineage->space, &key, stamp, seq, index);
	if (!block)
		return -ENOMEM;
	former = lineage->links[index].block;
	lineage->links[index].block = block;
	if (former)
		kvp_block_put(seq, former);
	return 0;
}

int kvp_carrier_create(const struct kvp_seq *seq, struct kvp_seq **out)
{
	struct kvp_demand demand = {
		.metadata_bytes = kvp_metadata_cost(kvp_seq_bytes(seq->model)) +
				  kvp_metadata_cost(sizeof(struct kvp_lineage)),
		.for_cache = true,
	};
	struct kvp_seq *carrier;
	int err = kvp_budget_admit(seq->pager, &demand);

	if (!err)
		err = kvp_seq_create_hidden(seq->model, &carrier);
	if (err)
		return err;
	err = kvp_lineage_attach(carrier, seq->lineage->space);
	if (err) {
		kvp_seq_destroy(carrier);
		return err;
	}
	carrier->lineage->generation = seq->lineage->generation;
	*out = carrier;
	return 0;
}
