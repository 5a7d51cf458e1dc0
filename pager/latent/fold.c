/*
 * fold.c - move a sequence's older tokens into latent pages.
 *
 * Each tile is one step of the inner sequence, and the exact tokens go only once that
 * is committed. A tile frees more than it takes, so it may draw on the reserve.
 */
#include "pager/abi.h"
#include "pager/append.h"
#include "pager/latent/latent.h"
#include "pager/pin.h"
#include "pager/step.h"

struct fold {
	struct kvp_seq *seq;
	struct kvp_executor executor;
	struct kvp_order order;
	struct kvp_feed feed;
	struct kvp_converter converter;
};

static void start_layer(struct fold *fold, uint32_t layer, uint32_t end,
			struct kvp_carving *carving, uint32_t nr_pages)
{
	fold->feed = kvp_feed_of(fold->seq, layer, end);
	fold->converter =
		(struct kvp_converter){ fold->seq, layer, &fold->executor, .order = &fold->order };
	kvp_feed_carve(&fold->feed, carving, nr_pages);
	kvp_converter_carve(&fold->converter, carving, nr_pages * fold->seq->model->page_tokens,
			    KVP_NR_HALVES);
}

static uint64_t scratch_bytes(struct fold *fold, uint32_t nr_pages)
{
	uint64_t most = 0;

	for (uint32_t layer = 0; layer < fold->seq->model->nr_layers; layer++) {
		struct kvp_carving carving = { 0 };

		start_layer(fold, layer, 0, &carving, nr_pages);
		most = kvp_max(most, carving.len_bytes);
	}
	return most;
}

static int fold_layer(struct fold *fold, uint32_t position, uint32_t nr_tokens)
{
	const struct kvp_converter *converter = &fold->converter;
	struct kvp_pager *pager = fold->seq->pager;
	const struct kvp_append_item item =
		KVP_INIT(kvp_append_item, .nr_tokens = nr_tokens, .seq = fold->seq->latent,
			 .keys = kvp_tensor_of(converter->latents[KVP_KEYS]),
			 .values = kvp_tensor_of(converter->latents[KVP_VALUES]));
	int err;

	pthread_mutex_unlock(&pager->lock);
	err = kvp_feed_read(&fold->feed, position, nr_tokens, converter->dense[KVP_KEYS],
			    converter->dense[KVP_VALUES], &fold->order);
	if (!err)
		err = kvp_converter_project(converter, position, nr_tokens);
	pthread_mutex_lock(&pager->lock);
	kvp_feed_close(&fold->feed);
	return err ? err : kvp_append_in_turn(converter->layer, &item, &fold->order);
}

/* The inner step is open. */
static int fill_step(struct fold *fold, uint32_t position, uint32_t nr_tokens)
{
	const struct kvp_model *model = fold->seq->model;
	const uint32_t nr_pages = kvp_div_up(nr_tokens, model->page_tokens);
	struct kvp_scratch scratch;
	int err =
		kvp_state_get(model->pager, &fold->order, scratch_bytes(fold, nr_pages), &scratch);

	if (err)
		return err;
	for (uint32_t layer = 0; !err && layer < model->nr_layers; layer++) {
		start_layer(fold, layer, position + nr_tokens,
			    &(struct kvp_carving){ scratch.data, 0 }, nr_pages);
		if (model->layers[layer].appends)
			err = fold_layer(fold, position, nr_tokens);
	}
	kvp_state_put(model->pager, &fold->order, &scratch);
	return err;
}

static void drop_exact(struct kvp_seq *seq, uint32_t first, uint32_t end)
{
	for (struct kvp_table *table = seq->tables; table < seq->tables + seq->model->nr_streams;
	     table++) {
		uint32_t slot = KVP_NO_TOKEN;

		for (uint32_t position = kvp_max(first, seq->policy->spec.sinks); position < end;
		     position++) {
			slot = kvp_feed_slot(table, position, slot + 1);
			kvp_ledger_punch(table, slot);
		}
		kvp_ledger_tidy(table);
	}
	seq->policy->history.has_lost = true;
	kvp_pin_recount(seq);
}

/* Windows are trimmed no further than lets the outer sequence's latest step be truncated away. */
static void commit_inner(struct kvp_seq *seq)
{
	struct kvp_seq *inner = seq->latent;

	inner->flags = inner->nr_tokens <= seq->policy->history.step_start ? seq->flags : 0;
	kvp_step_finish(inner);
}

static int fold_tile(struct fold *fold, uint32_t end)
{
	struct kvp_seq *inner = fold->seq->latent;
	const uint32_t position = inner->nr_tokens;
	int err = kvp_step_reserve(inner, end - position, NULL);

	if (err)
		return err;
	err = fill_step(fold, position, end - position);
	if (err) {
		kvp_seq_set_length(inner, position);
		return err;
	}
	commit_inner(fold->seq);
	drop_exact(fold->seq, position, end);
	return 0;
}

/* As many as fit the scratch, and the reserve with room to spare for others. */
static uint32_t tile_pages(struct fold *fold)
{
	const struct kvp_plan *plan = &fold->seq->pager->plan;
	const struct kvp_model *inner = fold->seq->latent->model;
	uint32_t nr_pages =
		kvp_clamp(plan->reserve_bytes / 2 / (inner->token_bytes * inner->page_tokens), 1,
			  kvp_most_tile_pages(inner));

	while (nr_pages > 1 && scratch_bytes(fold, nr_pages) > plan->scratch_bytes / 2)
		nr_pages /= 2;
	return nr_pages;
}

int kvp_latent_fold(struct kvp_seq *seq)
{
	struct kvp_pager *pager = seq->pager;
	const uint32_t page_tokens = seq->model->page_tokens;
	const uint32_t end_page =
		kvp_excess(seq->nr_tokens, seq->policy->spec.recent) / page_tokens;
	struct fold fold = { seq,
			     { kvp_workers_run, pager->workers, pager->nr_threads },
			     .order = kvp_seq_order(seq, false) };
	int err = 0;

	while (!err && seq->latent->nr_tokens < end_page * page_tokens)
		err = fold_tile(&fold, page_tokens * kvp_min(seq->latent->nr_tokens / page_tokens +
								     tile_pages(&fold),
							     end_page));
	return err;
}
