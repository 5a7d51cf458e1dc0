/* attend_round.c - run the rounds of a batch. */
#include "pager/attend_round.h"

#include <string.h>

#include "pager/scratch.h"

static struct kvp_attn_piece piece_of(const struct kvp_round *round, const struct kvp_run *run)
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

	container_of(scan, struct kvp_round, scan)->refreshes[nth] = kvp_mirror_refresh(
		table->mirror, table->nr_pages, run->first_page, run->first_page + run->nr_pages);
}

static int accumulate(struct kvp_scan *scan, const struct kvp_run *runs, uint32_t nr_runs)
{
	const struct kvp_round *round = container_of(scan, struct kvp_round, scan);
	struct kvp_backend *backend = scan->pager->backend;
	struct kvp_attn_piece pieces[KVP_SCAN_MAX_RANGES];

	for (uint32_t i = 0; i < nr_runs; i++)
		pieces[i] = piece_of(round, &runs[i]);
	return backend->ops->accumulate(backend, &scan->order, &round->batch->attn,
					&round->batch->executor, pieces,
					scan->prepare ? round->refreshes : NULL, nr_runs);
}

static void fail_unit(const struct kvp_round *round, uint32_t unit, int err)
{
	struct kvp_attend_item *item = kvp_batch_item(round->batch, round->item_of[unit]);

	if (!item->status)
		item->status = err;
}

int kvp_batch_finish(const struct kvp_batch *batch, struct kvp_order *order,
		     const struct kvp_attn_unit *units, uint32_t nr_units)
{
	struct kvp_backend *backend = batch->pager->backend;
	int err;

	pthread_mutex_unlock(&batch->pager->lock);
	err = backend->ops->finish(backend, order, &batch->attn, &batch->executor, units, nr_units);
	pthread_mutex_lock(&batch->pager->lock);
	return err;
}

/* Writes the outputs of the units that had all their pages. Drops the lock meanwhile. */
static int finish(struct kvp_round *round)
{
	struct kvp_scan *scan = &round->scan;
	uint32_t nr_units = 0;
	int err;

	for (uint32_t i = 0; i < scan->nr_ranges; i++)
		if (!scan->errors[i])
			round->units[nr_units++] = round->units[i];
	err = kvp_batch_finish(round->batch, &scan->order, round->units, nr_units);
	return round->writes_host || round->recall.nr_units ? kvp_scan_complete(scan, err) : err;
}

static int prepare_report(struct kvp_round *round)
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

int kvp_batch_get_state(const struct kvp_batch *batch, struct kvp_order *order,
			struct kvp_attn_unit *const *units, uint32_t nr_units,
			struct kvp_scratch *out)
{
	uint64_t offsets[KVP_SCAN_MAX_RANGES], len_bytes = 0;
	int err;

	for (uint32_t i = 0; i < nr_units; i++) {
		offsets[i] = len_bytes;
		len_bytes += kvp_batch_state_bytes(batch, units[i]);
	}
	err = kvp_state_get(batch->pager, order, len_bytes, out);
	for (uint32_t i = 0; !err && i < nr_units; i++)
		units[i]->state = (void *)((char *)out->data + offsets[i]);
	return err;
}

static int get_state(struct kvp_round *round, struct kvp_scratch *scratch)
{
	struct kvp_attn_unit *units[KVP_SCAN_MAX_RANGES];

	for (uint32_t i = 0; i < round->scan.nr_ranges; i++)
		units[i] = &round->units[i];
	return kvp_batch_get_state(round->batch, &round->scan.order, units, round->scan.nr_ranges,
				   scratch);
}

/* An error that is some units' own is noted in @failure. One that is returned fails them all. */
static int attend_tables(struct kvp_round *round, struct kvp_first_error *failure)
{
	struct kvp_scratch scratch = { 0 };
	int err = prepare_report(round);

	if (!err)
		err = get_state(round, &scratch);
	if (!err) {
		kvp_report_locate(&round->report);
		kvp_first_error_note(failure, kvp_scan_run(&round->scan));
		err = finish(round);
	}
	err = kvp_report_end(&round->report, &round->scan.order, err);
	if (scratch.data)
		kvp_state_put(round->batch->pager, &round->scan.order, &scratch);
	return err;
}

static void run_round(struct kvp_round *round, struct kvp_first_error *failure)
{
	struct kvp_scan *scan = &round->scan;
	int err = kvp_recall_pass_open(&round->recall, round->batch, scan, round->units);

	if (!err)
		err = attend_tables(round, failure);
	kvp_first_error_note(failure,
			     err ? err : kvp_recall_pass_run(&round->recall, &scan->order));
	kvp_recall_pass_close(&round->recall);
	for (uint32_t i = 0; i < scan->nr_ranges; i++)
		fail_unit(round, i, err ? err : scan->errors[i]);
}

static int clear_mass(struct kvp_round *round, const struct kvp_attend_item *item, float *mass,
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
static void clear_masses(struct kvp_round *round, struct kvp_first_error *failure)
{
	const struct kvp_batch *batch = round->batch;

	for (uint32_t i = 0; i < batch->nr_items; i++) {
		struct kvp_attend_item *item = kvp_batch_item(batch, i);
		uint32_t nr_tokens = kvp_batch_item_tokens(batch, item);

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
		struct kvp_table *tables = &kvp_item_source(kvp_batch_item(batch, i))
						    ->tables[batch->layer->first_stream];

		for (uint32_t head = 0; head < batch->layer->nr_kv_heads; head++)
			kvp_table_close_window(&tables[head]);
	}
}

static void start(struct kvp_round *round, const struct kvp_batch *batch)
{
	bool on_device = false, resident = true;

	round->batch = batch;
	round->item = round->head = round->query = 0;
	round->writes_host = false;
	for (uint32_t i = 0; i < batch->nr_items; i++) {
		const struct kvp_attend_item *item = kvp_batch_item(batch, i);

		on_device |= item->queries.memory || item->output.memory;
		round->writes_host |= !item->output.memory;
		resident &= kvp_item_source(item)->stays_resident;
	}
	round->scan = (struct kvp_scan){
		.pager = batch->pager,
		.order = batch->order ? *batch->order :
					kvp_seq_order(kvp_batch_item(batch, 0)->seq, on_device),
		.prepare = batch->pager->backend->host_memory ? NULL : plan_refresh,
		.visit = accumulate,
		.predict = resident ? NULL : kvp_round_predict,
	};
}

int kvp_batch_run(const struct kvp_batch *batch)
{
	struct kvp_first_error failure = { 0 };
	struct kvp_round round;

	start(&round, batch);
	pthread_mutex_unlock(&batch->pager->lock);
	clear_masses(&round, &failure);
	pthread_mutex_lock(&batch->pager->lock);
	for (kvp_round_plan(&round); round.scan.nr_ranges; kvp_round_plan(&round))
		run_round(&round, &failure);
	close_windows(batch);
	if (batch->order)
		*batch->order = round.scan.order;
	return kvp_first_error_raise(&failure);
}
