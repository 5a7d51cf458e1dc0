/*
 * attend_round.c - run a batch in rounds whose scratch fits the budget.
 *
 * A unit is one KV head of one item. A round takes as many units as its
 * scratch holds, scans their pages once, and writes their outputs. A unit that
 * is too large by itself is cut by queries, and its pages are scanned again.
 */
#include <string.h>

#include "pager/attend_report.h"
#include "pager/budget.h"
#include "pager/scratch.h"

/* Far enough to keep the disk busy while the engine runs the rest of a layer. */
#define LAYERS_AHEAD 4

struct round {
	struct kvp_scan scan;
	const struct kvp_batch *batch;
	struct kvp_attn_unit units[KVP_SCAN_MAX_RANGES];
	uint32_t item_of[KVP_SCAN_MAX_RANGES];
	struct kvp_refresh refreshes[KVP_SCAN_MAX_RANGES]; /* of the wave's runs */
	struct kvp_report report;
	uint64_t cost_bytes;
	bool writes_host; /* so the call waits for its work */

	/* What the next round starts with. */
	uint32_t item;
	uint32_t head;
	uint32_t query;
};

static uint32_t nr_tokens_of(const struct kvp_batch *batch, const struct kvp_attend_item *item)
{
	return item->seq->tables[batch->layer->first_stream].nr_tokens;
}

static struct kvp_table *next_table(const struct round *round)
{
	const struct kvp_batch *batch = round->batch;

	return &kvp_batch_item(batch, round->item)
			->seq->tables[batch->layer->first_stream + round->head];
}

/* Lanes are laid over the whole unit's pages, so its parts keep them all. */
static void fit_pages(const struct round *round, struct kvp_attn_unit *unit)
{
	if (unit->nr_lanes == 1)
		kvp_unit_set_pages(&round->batch->attn, next_table(round), unit);
}

/* Weights are costly to keep, so the queries before those that need them are a unit apart. */
static void keep_wanted_weights(const struct round *round, struct kvp_attn_unit *unit)
{
	const struct kvp_batch *batch = round->batch;
	const struct kvp_attend_item *item = kvp_batch_item(batch, round->item);
	uint32_t first = kvp_observe_first(next_table(round), batch->layer - batch->model->layers);

	unit->keeps_weights = item->page_mass || item->token_mass || first <= unit->position;
	if (!unit->keeps_weights && first < unit->position + unit->nr_queries) {
		unit->nr_queries = first - unit->position;
		fit_pages(round, unit);
	}
}

/* Narrows an item's unit to the head and first query that come next. */
static void narrow(const struct round *round, struct kvp_attn_unit *unit)
{
	const struct kvp_attn *attn = &round->batch->attn;
	size_t q_head = (size_t)round->head * attn->group;
	size_t nr_tokens = unit->position + unit->nr_queries;
	const struct kvp_table *table = next_table(round);

	if (table->ledger) {
		kvp_unit_set_pages(attn, table, unit);
		unit->nr_lanes = kvp_batch_lanes(round->batch, unit);
	}

	unit->queries = kvp_rows_at(unit->queries, round->query, (int64_t)q_head);
	unit->output = kvp_rows_at(unit->output, round->query, (int64_t)q_head);
	unit->position += round->query;
	unit->nr_queries -= round->query;
	if (unit->first_visible)
		unit->first_visible += round->query;
	if (unit->sink_logits)
		unit->sink_logits += q_head;
	if (unit->log_sum_exp)
		unit->log_sum_exp += (size_t)round->query * unit->log_sum_exp_pitch + q_head;
	if (unit->page_mass)
		unit->page_mass += (size_t)round->head * unit->end_page;
	if (unit->token_mass)
		unit->token_mass += round->head * nr_tokens;
	if (round->query)
		fit_pages(round, unit);
	if (table->ledger)
		keep_wanted_weights(round, unit);
}

/* Its state, or the weights that a device sends to the host if those are more. */
static uint64_t cost_of(const struct round *round, const struct kvp_attn_unit *unit)
{
	const struct kvp_attn *attn = &round->batch->attn;
	uint64_t state_bytes = kvp_batch_state_bytes(round->batch, unit);

	if (!unit->keeps_weights || round->batch->pager->backend->host_memory)
		return state_bytes;
	return kvp_max(state_bytes, kvp_unit_rows(attn, unit) * kvp_unit_pages(unit) *
					    attn->layout.page_tokens * sizeof(float));
}

/* Cuts the unit's queries down to a cost of @limit_bytes, or to one. */
static void cut(const struct round *round, struct kvp_attn_unit *unit, uint64_t limit_bytes)
{
	uint64_t nr_parts = kvp_div_up(cost_of(round, unit), limit_bytes);

	if (nr_parts <= 1)
		return;
	/* Even parts: every part costs a scan, however few queries it has. */
	unit->nr_queries = kvp_div_up(unit->nr_queries, nr_parts);
	fit_pages(round, unit);
	/* Some state does not shrink with the queries. */
	for (uint32_t step = 1; unit->nr_queries > 1 && cost_of(round, unit) > limit_bytes;
	     step *= 2) {
		unit->nr_queries -= kvp_min(step, unit->nr_queries / 2);
		fit_pages(round, unit);
	}
}

/* Adds units of the next item. Returns whether it added all that were left of it. */
static bool add_units(struct round *round, uint64_t limit_bytes)
{
	const struct kvp_batch *batch = round->batch;
	struct kvp_attend_item *item = kvp_batch_item(batch, round->item);
	struct kvp_scan *scan = &round->scan;
	struct kvp_attn_unit whole;

	if (item->status || kvp_batch_unit(batch, item, &whole))
		return true;
	for (; round->head < batch->layer->nr_kv_heads; round->head++, round->query = 0) {
		struct kvp_attn_unit unit = whole;

		narrow(round, &unit);
		if (!scan->nr_ranges)
			cut(round, &unit, limit_bytes);
		else if (scan->nr_ranges == KVP_SCAN_MAX_RANGES ||
			 round->cost_bytes + cost_of(round, &unit) > limit_bytes)
			return false;
		round->units[scan->nr_ranges] = unit;
		round->item_of[scan->nr_ranges] = round->item;
		scan->ranges[scan->nr_ranges++] = (struct kvp_range){
			next_table(round),
			unit.first_page,
			unit.end_page,
		};
		round->cost_bytes += cost_of(round, &unit);
		round->query += unit.nr_queries;
		if (round->query < item->nr_queries)
			return false;
	}
	return true;
}

static void plan_round(struct round *round)
{
	const struct kvp_pager *pager = round->batch->pager;
	/* Half at most, so that one long prefill does not hold up another thread's decode. */
	uint64_t limit_bytes = pager->plan.scratch_bytes / kvp_max(2, pager->nr_scans + 1) + 1;

	round->scan.nr_ranges = 0;
	round->cost_bytes = 0;
	while (round->item < round->batch->nr_items && add_units(round, limit_bytes)) {
		round->item++;
		round->head = round->query = 0;
	}
}

/* The units that this call has left, and then, within a step, those of the next layers. */
static bool predict(struct kvp_scan *scan, uint32_t nth, struct kvp_range *range)
{
	const struct round *round = container_of(scan, struct round, scan);
	const struct kvp_batch *batch = round->batch;
	const struct kvp_layer *layer = batch->layer;
	const struct kvp_layer *end = batch->model->layers + batch->model->nr_layers;
	uint64_t unit = (uint64_t)round->item * layer->nr_kv_heads + round->head + nth;
	const struct kvp_attend_item *item;
	struct kvp_table *table;
	uint32_t position;

	for (; unit >= (uint64_t)batch->nr_items * layer->nr_kv_heads; layer++) {
		if (layer + 1 == end || layer - batch->layer == LAYERS_AHEAD)
			return false;
		unit -= (uint64_t)batch->nr_items * layer->nr_kv_heads;
	}
	item = kvp_batch_item(batch, unit / layer->nr_kv_heads);
	table = &item->seq->tables[layer->first_stream + unit % layer->nr_kv_heads];
	position = nr_tokens_of(batch, item) - item->nr_queries;
	*range = (struct kvp_range){
		table,
		kvp_max(kvp_table_first_visible(table, layer->window, position), table->first_page),
		kvp_table_used_pages(table),
	};
	/* Only the end of a step takes back what was read ahead in vain. */
	if (item->status || (layer != batch->layer && !item->seq->step_tokens))
		range->end_page = 0;
	return true;
}

static struct kvp_attn_piece piece_of(const struct round *round, const struct kvp_run *run)
{
	const struct kvp_table *table = round->scan.ranges[run->range].table;
	size_t slot = (size_t)run->first_page * kvp_page_tokens(table);
	struct kvp_attn_piece piece = {
		.unit = &round->units[run->range],
		.pages = table->refs + run->first_page,
		.first_page = run->first_page,
		.nr_pages = run->nr_pages,
	};

	if (table->ledger) {
		piece.extras = table->ledger->extras + run->first_page;
		piece.positions = table->ledger->positions + slot;
		piece.shifts = table->ledger->has_shifts ? table->ledger->shifts + slot : NULL;
	}
	return piece;
}

static void plan_refresh(struct kvp_scan *scan, const struct kvp_run *run, uint32_t nth)
{
	struct kvp_table *table = scan->ranges[run->range].table;

	container_of(scan, struct round, scan)->refreshes[nth] = kvp_mirror_refresh(
		table->mirror, table->nr_pages, run->first_page, run->first_page + run->nr_pages);
}

static int accumulate(struct kvp_scan *scan, const struct kvp_run *runs, uint32_t nr_runs)
{
	const struct round *round = container_of(scan, struct round, scan);
	struct kvp_backend *backend = scan->pager->backend;
	struct kvp_attn_piece pieces[KVP_SCAN_MAX_RANGES];

	for (uint32_t i = 0; i < nr_runs; i++)
		pieces[i] = piece_of(round, &runs[i]);
	return backend->ops->accumulate(backend, &scan->order, &round->batch->attn,
					&round->batch->executor, pieces,
					scan->prepare ? round->refreshes : NULL, nr_runs);
}

static void fail_unit(const struct round *round, uint32_t unit, int err)
{
	struct kvp_attend_item *item = kvp_batch_item(round->batch, round->item_of[unit]);

	if (!item->status)
		item->status = err;
}

/* Writes the outputs of the units that had all their pages. Drops the lock meanwhile. */
static int finish(struct round *round)
{
	struct kvp_scan *scan = &round->scan;
	struct kvp_backend *backend = scan->pager->backend;
	uint32_t nr_units = 0;
	int err;

	for (uint32_t i = 0; i < scan->nr_ranges; i++) {
		if (scan->errors[i])
			fail_unit(round, i, scan->errors[i]);
		else
			round->units[nr_units++] = round->units[i];
	}
	pthread_mutex_unlock(&scan->pager->lock);
	err = backend->ops->finish(backend, &scan->order, &round->batch->attn,
				   &round->batch->executor, round->units, nr_units);
	pthread_mutex_lock(&scan->pager->lock);
	return round->writes_host ? kvp_scan_complete(scan, err) : err;
}

static int prepare_report(struct round *round)
{
	struct kvp_scan *scan = &round->scan;

	kvp_report_start(&round->report, round->batch);
	for (uint32_t i = 0; i < scan->nr_ranges; i++)
		if (scan->ranges[i].table->ledger)
			kvp_report_watch(&round->report,
					 kvp_batch_item(round->batch, round->item_of[i]),
					 scan->ranges[i].table, &round->units[i], &scan->errors[i]);
	return kvp_report_prepare(&round->report);
}

static int get_state(struct round *round, struct kvp_scratch *scratch)
{
	uint64_t offsets[KVP_SCAN_MAX_RANGES], len_bytes = 0;
	uint32_t nr_units = round->scan.nr_ranges;
	int err;

	for (uint32_t i = 0; i < nr_units; i++) {
		offsets[i] = len_bytes;
		len_bytes += kvp_batch_state_bytes(round->batch, &round->units[i]);
	}
	err = kvp_state_get(round->batch->pager, &round->scan.order, len_bytes, scratch);
	for (uint32_t i = 0; !err && i < nr_units; i++)
		round->units[i].state = (void *)((char *)scratch->data + offsets[i]);
	return err;
}

static int run_round(struct round *round)
{
	struct kvp_scratch scratch = { 0 };
	int scan_err = 0, err = prepare_report(round);

	if (!err)
		err = get_state(round, &scratch);
	if (!err) {
		kvp_report_locate(&round->report);
		scan_err = kvp_scan_run(&round->scan);
		err = finish(round);
	}
	err = kvp_report_end(&round->report, &round->scan.order, err);
	if (scratch.data)
		kvp_state_put(round->batch->pager, &round->scan.order, &scratch);
	for (uint32_t i = 0; err && i < round->scan.nr_ranges; i++)
		fail_unit(round, i, err);
	return err ? err : scan_err;
}

static int clear_mass(struct round *round, const struct kvp_attend_item *item, float *mass,
		      uint32_t nr_columns)
{
	struct kvp_backend *backend = round->batch->pager->backend;
	struct kvp_copy zeros = { mass, NULL,
				  sizeof(float) * round->batch->layer->nr_kv_heads * nr_columns };

	if (mass && item->output.memory)
		return backend->ops->copy(backend, &round->scan.order, &zeros, 1);
	if (mass)
		memset(mass, 0, zeros.len_bytes);
	return 0;
}

/* Units add to the masses. Called without the lock, as they can be large. */
static void clear_masses(struct round *round, struct kvp_first_error *failure)
{
	const struct kvp_batch *batch = round->batch;

	for (uint32_t i = 0; i < batch->nr_items; i++) {
		struct kvp_attend_item *item = kvp_batch_item(batch, i);
		uint32_t nr_tokens = nr_tokens_of(batch, item);

		item->status = clear_mass(round, item, item->page_mass,
					  kvp_div_up(nr_tokens, batch->model->page_tokens));
		if (!item->status)
			item->status = clear_mass(round, item, item->token_mass, nr_tokens);
		kvp_first_error_note(failure, item->status);
	}
}

/* A failed item leaves the pages that were read ahead for it. */
static void close_windows(const struct kvp_batch *batch)
{
	for (uint32_t i = 0; i < batch->nr_items; i++) {
		struct kvp_table *tables =
			&kvp_batch_item(batch, i)->seq->tables[batch->layer->first_stream];

		for (uint32_t head = 0; head < batch->layer->nr_kv_heads; head++)
			kvp_table_close_window(&tables[head]);
	}
}

static void start(struct round *round, const struct kvp_batch *batch)
{
	bool on_device = false;

	round->batch = batch;
	round->item = round->head = round->query = 0;
	round->writes_host = false;
	for (uint32_t i = 0; i < batch->nr_items; i++) {
		const struct kvp_attend_item *item = kvp_batch_item(batch, i);

		on_device |= item->queries.memory || item->output.memory;
		round->writes_host |= !item->output.memory;
	}
	round->scan = (struct kvp_scan){
		.pager = batch->pager,
		.order = kvp_seq_order(kvp_batch_item(batch, 0)->seq, on_device),
		.prepare = batch->pager->backend->host_memory ? NULL : plan_refresh,
		.visit = accumulate,
		.predict = predict,
	};
}

int kvp_batch_run(const struct kvp_batch *batch)
{
	struct kvp_first_error failure = { 0 };
	struct round round;

	start(&round, batch);
	pthread_mutex_unlock(&batch->pager->lock);
	clear_masses(&round, &failure);
	pthread_mutex_lock(&batch->pager->lock);
	for (plan_round(&round); round.scan.nr_ranges; plan_round(&round))
		kvp_first_error_note(&failure, run_round(&round));
	close_windows(batch);
	return kvp_first_error_raise(&failure);
}
