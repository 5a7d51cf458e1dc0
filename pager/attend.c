/* attend.c - check a call for attention and take its sequences' turns. */
#include "pager/attend.h"

#include <math.h>

#include "pager/abi.h"
#include "pager/latent/attend.h"
#include "pager/policy/pruning.h"
#include "pager/reclaim.h"

void kvp_executor_openmp(void *context, void (*work)(void *arg), void *arg, uint32_t nr_threads)
{
	void (*gomp_parallel)(void (*)(void *), void *, unsigned int, unsigned int) = context;

	gomp_parallel(work, arg, nr_threads, 0);
}

void kvp_unit_skip(struct kvp_attn_unit *unit, uint32_t nr_queries, size_t nr_heads)
{
	unit->queries = kvp_rows_at(unit->queries, nr_queries, (int64_t)nr_heads);
	unit->output = kvp_rows_at(unit->output, nr_queries, (int64_t)nr_heads);
	unit->position += nr_queries;
	unit->nr_queries -= nr_queries;
	if (unit->first_visible)
		unit->first_visible += nr_queries;
	if (unit->sink_logits)
		unit->sink_logits += nr_heads;
	if (unit->log_sum_exp)
		unit->log_sum_exp += (size_t)nr_queries * unit->log_sum_exp_pitch + nr_heads;
}

uint32_t kvp_unit_first_seen(const struct kvp_attn *attn, const struct kvp_attn_unit *unit)
{
	uint32_t first = kvp_attn_first_visible(attn, unit, 0);

	for (uint32_t query = 1; unit->first_visible && query < unit->nr_queries; query++)
		first = kvp_min(first, kvp_attn_first_visible(attn, unit, query));
	return first;
}

void kvp_unit_set_pages(const struct kvp_attn *attn, const struct kvp_table *table,
			struct kvp_attn_unit *unit)
{
	uint32_t end = unit->position + unit->nr_queries, first;

	if (table->ledger) {
		/* Only the open step's tokens are known to be in order, at the end. */
		uint32_t nr_later = table->nr_tokens - kvp_max(end, table->seq->nr_tokens);

		unit->first_page = 0;
		unit->end_page = kvp_div_up(table->nr_slots - nr_later, attn->layout.page_tokens);
		unit->end_slot =
			unit->position >= table->seq->nr_tokens ? table->nr_slots - nr_later : 0;
		return;
	}
	first = kvp_unit_first_seen(attn, unit);
	unit->end_page = kvp_div_up(end, attn->layout.page_tokens);
	unit->first_page = first < end ? first / attn->layout.page_tokens : unit->end_page;
}

int kvp_batch_unit(const struct kvp_batch *batch, const struct kvp_attend_item *item,
		   struct kvp_attn_unit *out)
{
	const struct kvp_layer *layer = batch->layer;
	const struct kvp_table *table = &kvp_item_source(item)->tables[layer->first_stream];
	struct kvp_attn_unit unit = {
		.nr_queries = item->nr_queries,
		.position = table->nr_tokens - batch->nr_later - item->nr_queries,
		.first_visible = item->first_visible,
		.sink_logits = batch->sink_logits,
		.log_sum_exp = item->log_sum_exp,
		.log_sum_exp_pitch = layer->nr_q_heads,
		.page_mass = table->ledger ? NULL : item->page_mass,
		.token_mass = table->ledger ? NULL : item->token_mass,
		.format = table->ledger ? 0 : table->format,
		.type = table->format,
	};
	int err = kvp_seq_check_intact(item->seq);

	if (!err && (!item->nr_queries || item->nr_queries > table->nr_tokens))
		err = kvp_fail(-EINVAL, "cannot attend with %u queries: layer %u holds %u tokens",
			       item->nr_queries, (uint32_t)(layer - batch->model->layers),
			       table->nr_tokens);
	if (!err)
		err = kvp_abi_rows(&item->queries, batch->model, layer->nr_q_heads,
				   layer->made_layout.key_dim, "query", &unit.queries);
	if (!err)
		err = kvp_abi_rows(&item->output, batch->model, layer->nr_q_heads,
				   layer->made_layout.value_dim, "output", &unit.output);
	if (err)
		return err;
	kvp_unit_set_pages(&batch->attn, table, &unit);
	unit.nr_lanes = kvp_batch_lanes(batch, &unit);
	*out = unit;
	if (table->seq->recall) {
		table = kvp_archive_table(table);
		kvp_unit_set_pages(&batch->attn, table, &unit);
	}
	if (unit.first_page < table->first_page)
		return kvp_fail(-ERANGE, "the queries see tokens before %u, which were trimmed",
				table->first_page * layer->layout.page_tokens);
	return 0;
}

/* Also finds the model. */
static int import_items(struct kvp_batch *batch)
{
	for (uint32_t i = 0; i < batch->nr_items; i++) {
		struct kvp_attend_item item;
		int err = kvp_abi_import(&item, sizeof(item), kvp_batch_item(batch, i),
					 "kvp_attend_item");

		if (!err)
			err = kvp_seq_check_item(item.seq, i,
						 item.size == batch->item_bytes && !item.reserved,
						 &batch->model);
		if (err)
			return err;
	}
	batch->pager = batch->model->pager;
	return 0;
}

static bool any_lossy(const struct kvp_batch *batch)
{
	for (uint32_t i = 0; i < batch->nr_items; i++)
		if (kvp_batch_item(batch, i)->seq->policy)
			return true;
	return false;
}

static int import_call(struct kvp_batch *batch, const struct kvp_attend_call *given)
{
	struct kvp_attend_call call;
	int err = kvp_abi_import(&call, sizeof(call), given, "kvp_attend_call");

	if (!err)
		err = kvp_model_layer(batch->model, call.layer, &batch->layer);
	if (err)
		return err;
	if (!isfinite(call.scale) || !isfinite(call.softcap) || call.softcap < 0)
		return kvp_fail(
			-EINVAL,
			"the scale (%g) and soft cap (%g) must be finite, the cap not negative",
			call.scale, call.softcap);
	if (kvp_abi_check_threads(call.nr_threads))
		return -EINVAL;
	if (call.reserved)
		return kvp_fail(-EINVAL, "kvp_attend_call.reserved is not zero");
	if (!call.expand != !batch->layer->latent_dim)
		return kvp_fail(-EINVAL,
				call.expand ?
					"layer %u has no latent_dim, and so no use for expand()" :
					"layer %u holds latents, and needs expand()",
				call.layer);
	batch->expand = call.expand;
	batch->expand_context = call.expand_context;
	batch->attn = (struct kvp_attn){
		.layout = batch->layer->made_layout,
		.group = batch->layer->nr_q_heads / batch->layer->nr_made_heads,
		.window = batch->layer->window,
		.scale = call.scale ? call.scale :
				      1 / sqrtf((float)batch->layer->made_layout.key_dim),
		.softcap = call.softcap,
		.rope = batch->layer->rope,
	};
	if (!any_lossy(batch))
		batch->attn.layout.state_values = batch->attn.layout.value_pitch;
	batch->sink_logits = call.sink_logits;
	batch->executor = (struct kvp_executor){
		.run = call.executor ? call.executor : kvp_workers_run,
		.context = call.executor ? call.executor_context : batch->pager->workers,
		.nr_threads = call.nr_threads ? call.nr_threads : batch->pager->nr_threads,
	};
	return 0;
}

static bool any_busy(const struct kvp_batch *batch)
{
	for (uint32_t i = 0; i < batch->nr_items; i++)
		if (kvp_batch_item(batch, i)->seq->busy)
			return true;
	return false;
}

static int check_item(const struct kvp_batch *batch, uint32_t index)
{
	const struct kvp_attend_item *item = kvp_batch_item(batch, index);
	struct kvp_attn_unit unit;
	int err = kvp_seq_check_in_batch(item->seq, kvp_batch_item(batch, 0)->seq);

	if (!err)
		err = kvp_batch_unit(batch, item, &unit);
	if (!err)
		err = kvp_pruning_check(item, batch->layer);
	if (!err && (item->seq->latent || batch->expand) && (item->page_mass || item->token_mass))
		err = kvp_fail(-ENOTSUP, "attention through latents gives no masses");
	return err ? kvp_fail(err, "item %u: %s", index, kvp_error_message()) : 0;
}

/* All at once, so that overlapping batches cannot deadlock. They are taken even on error. */
static int take_turns(const struct kvp_batch *batch)
{
	int err = 0;

	while (any_busy(batch))
		kvp_pager_sleep(batch->pager);
	for (uint32_t i = 0; i < batch->nr_items; i++) {
		if (!err)
			err = check_item(batch, i);
		kvp_batch_item(batch, i)->seq->busy = true;
	}
	return err;
}

/* Attention outside a step is a forward pass too, as far as recency goes. */
static void note_runs(const struct kvp_batch *batch)
{
	for (uint32_t i = 0; batch->layer == batch->model->layers && i < batch->nr_items; i++)
		if (!kvp_batch_item(batch, i)->seq->step_tokens)
			kvp_reclaim_note_run(kvp_batch_item(batch, i)->seq);
}

/* Queries from before the step can see what a window has since dropped from the hot tokens. */
static void recall_behind_windows(const struct kvp_batch *batch)
{
	for (uint32_t i = 0; i < batch->nr_items; i++) {
		const struct kvp_attend_item *item = kvp_batch_item(batch, i);
		struct kvp_seq *seq = item->seq;

		if (seq->recall && seq->policy->history.lowest_evicted != KVP_NO_TOKEN &&
		    kvp_batch_item_tokens(batch, item) - item->nr_queries < seq->nr_tokens)
			seq->recall->is_active = true;
	}
}

static void renumber_pruned(const struct kvp_batch *batch, bool consecutive)
{
	for (uint32_t i = 0; i < batch->nr_items; i++)
		kvp_pruning_renumber(kvp_batch_item(batch, i)->seq, batch->layer, consecutive);
}

static int set_statuses(const struct kvp_batch *batch, int err)
{
	for (uint32_t i = 0; i < batch->nr_items; i++)
		kvp_batch_item(batch, i)->status = err;
	return err;
}

static bool needs_expanding(const struct kvp_batch *batch, uint32_t index)
{
	return batch->expand || kvp_seq_has_latents(kvp_batch_item(batch, index)->seq);
}

/* Items with latents run one by one, and the others between them together. */
static int run_items(const struct kvp_batch *batch)
{
	struct kvp_first_error failure = { 0 };
	struct kvp_batch part = *batch;

	for (; part.first_item < batch->nr_items; part.first_item += part.nr_items) {
		int err;

		part.items = (char *)kvp_batch_item(batch, part.first_item);
		part.nr_items = 0;
		while (part.first_item + part.nr_items < batch->nr_items &&
		       !needs_expanding(batch, part.first_item + part.nr_items))
			part.nr_items++;
		if (part.nr_items) {
			err = kvp_batch_run(&part);
		} else {
			part.nr_items = 1;
			err = set_statuses(&part, batch->expand ? kvp_attend_by_callback(&part) :
								  kvp_attend_projected(&part));
		}
		kvp_first_error_note(&failure, err);
	}
	return kvp_first_error_raise(&failure);
}

int kvp_attend(const struct kvp_attend_call *call, struct kvp_attend_item *items, uint32_t nr_items)
{
	struct kvp_batch batch = { .items = (char *)items, .nr_items = nr_items };
	int err;

	if (!nr_items)
		return 0;
	err = kvp_abi_check_items(items, sizeof(*items), "kvp_attend_item");
	if (err)
		return err;
	batch.item_bytes = items->size;
	err = import_items(&batch);
	if (!err)
		err = import_call(&batch, call);
	if (!err)
		err = kvp_pager_enter(batch.pager);
	if (err)
		return set_statuses(&batch, err);

	err = set_statuses(&batch, take_turns(&batch));
	if (!err) {
		note_runs(&batch);
		recall_behind_windows(&batch);
		renumber_pruned(&batch, true);
		err = run_items(&batch);
		renumber_pruned(&batch, false);
	}
	for (uint32_t i = 0; i < nr_items; i++)
		kvp_batch_item(&batch, i)->seq->busy = false;
	kvp_pager_leave(batch.pager);
	return err;
}
