/* gather.c - collect tokens from any slots of a table into other pages or rows. */
#include "pager/gather.h"

#include "base/order.h"
#include "pager/scan.h"

/* Narrow heads are padded, so a quantized page can outgrow an f32 one. */
#define PADDING_BYTES_PER_TOKEN 128
#define BATCH_MOVES 64

static uint64_t page_room(const struct kvp_layout *layout)
{
	return kvp_page_bytes(layout, KVP_FORMAT_F32) +
	       (uint64_t)layout->page_tokens * PADDING_BYTES_PER_TOKEN;
}

static uint64_t rows_room(const struct kvp_layout *layout, uint32_t dim)
{
	return kvp_round_up(
		kvp_max(KVP_SAMPLE_TOKENS, layout->page_tokens + 2) * dim * sizeof(float), 64);
}

uint64_t kvp_staging_bytes(const struct kvp_layout *layout)
{
	return page_room(layout) + rows_room(layout, layout->key_dim) +
	       rows_room(layout, layout->value_dim);
}

struct kvp_staging kvp_staging_at(void *memory, uint64_t len_bytes, const struct kvp_layout *layout)
{
	uint64_t nr_rows = (len_bytes - page_room(layout)) /
			   ((layout->key_dim + layout->value_dim) * sizeof(float));
	float *keys = (void *)((char *)memory + page_room(layout));

	return (struct kvp_staging){ memory, keys, keys + nr_rows * layout->key_dim,
				     (nr_rows - 2) / layout->page_tokens * layout->page_tokens };
}

int kvp_bay_open(struct kvp_bay *bay, const struct kvp_table *table,
		 const struct kvp_staging *staging, uint32_t nr_pages, struct kvp_order *order)
{
	struct kvp_pager *pager = table->seq->pager;
	int err;

	*bay = (struct kvp_bay){ staging->page,
				 kvp_round_up(page_room(&table->ledger->layer->layout), 256),
				 .nr_pages = 1 };
	if (pager->backend->host_memory)
		return 0;
	pthread_mutex_lock(&pager->lock);
	bay->nr_pages = kvp_clamp(pager->plan.scratch_bytes / 4 / bay->page_bytes, 1,
				  kvp_min(nr_pages, KVP_MAX_GATHERINGS));
	err = kvp_state_get(pager, order, bay->nr_pages * bay->page_bytes, &bay->scratch);
	pthread_mutex_unlock(&pager->lock);
	bay->pages = bay->scratch.data;
	return err;
}

void kvp_bay_close(const struct kvp_bay *bay, struct kvp_pager *pager, struct kvp_order *order)
{
	if (!bay->scratch.data)
		return;
	pthread_mutex_lock(&pager->lock);
	kvp_state_put(pager, order, &bay->scratch);
	pthread_mutex_unlock(&pager->lock);
}

uint32_t kvp_pick_all(const struct kvp_table *table, uint64_t *picks)
{
	uint32_t nr_picks = 0;

	for (uint32_t slot = 0; slot < table->nr_slots; slot++) {
		uint32_t position = table->ledger->positions[slot];

		picks[nr_picks] = kvp_pick(position, slot);
		nr_picks += !(position & KVP_HOLE);
	}
	return nr_picks;
}

bool kvp_picks_are_mapped(const struct kvp_table *table, const uint64_t *picks, uint32_t nr_picks)
{
	uint32_t first = 0, nr_slots = 0; /* of the page that was checked last */

	for (uint32_t i = 0; i < nr_picks; i++) {
		if (kvp_pick_slot(picks[i]) - first < nr_slots)
			continue;
		if (kvp_entry_state(table, kvp_pick_entry(table, picks[i])) != KVP_ENTRY_MAPPED)
			return false;
		nr_slots = kvp_page_tokens(table);
		first = kvp_pick_entry(table, picks[i]) * nr_slots;
	}
	return true;
}

/* Splits a gathering into one move for each page that it takes from. */
struct splitter {
	const struct kvp_table *table;
	const struct kvp_gathering *page;
	uint32_t next;
	uint64_t by_slot[KVP_LAYOUT_MAX_TOKENS]; /* the old slot above the new one */
};

static void start_split(struct splitter *splitter, const struct kvp_table *table,
			const struct kvp_gathering *page)
{
	uint64_t spare[KVP_LAYOUT_MAX_TOKENS];

	splitter->table = table;
	splitter->page = page;
	splitter->next = 0;
	for (uint32_t i = 0; i < page->nr_picks; i++)
		splitter->by_slot[i] = (uint64_t)kvp_pick_slot(page->picks[i]) << 32 | i;
	kvp_sort(splitter->by_slot, spare, page->nr_picks);
}

static uint32_t next_source(const struct splitter *splitter)
{
	return (splitter->by_slot[splitter->next] >> 32) / kvp_page_tokens(splitter->table);
}

/* Its source is claimed. */
static void next_move(struct splitter *splitter, struct kvp_move *move)
{
	const struct kvp_table *table = splitter->table;
	const uint64_t *by_slot = splitter->by_slot;
	uint32_t index = next_source(splitter), page_tokens = kvp_page_tokens(table);
	uint64_t first = (uint64_t)index * page_tokens;
	uint32_t i = splitter->next, nr_tokens = 0;

	for (; i < splitter->page->nr_picks && by_slot[i] >> 32 < first + page_tokens; i++) {
		move->from_slots[nr_tokens] = (by_slot[i] >> 32) - first;
		move->to_slots[nr_tokens++] = (uint8_t)by_slot[i];
	}
	splitter->next = i;
	move->from = (struct kvp_coded_page){ table->refs[index].data,
					      table->ledger->extras[index].scales,
					      table->refs[index].format };
	move->to = splitter->page->to;
	move->nr_tokens = nr_tokens;
	move->errors = splitter->page->errors;
}

static int zero_pages(const struct kvp_table *table, const struct kvp_gathering *pages,
		      uint32_t nr_pages, struct kvp_order *order)
{
	struct kvp_backend *backend = table->seq->pager->backend;
	struct kvp_copy zeros[KVP_MAX_GATHERINGS];

	for (uint32_t i = 0; i < nr_pages; i++)
		zeros[i] = (struct kvp_copy){ pages[i].to.data, NULL,
					      kvp_coded_page_bytes(&table->ledger->layer->layout,
								   pages[i].to.format) };
	return nr_pages ? backend->ops->copy(backend, order, zeros, nr_pages) : 0;
}

static int move_all(const struct kvp_table *table, const struct kvp_gathering *pages,
		    uint32_t nr_pages, struct kvp_order *order)
{
	struct kvp_backend *backend = table->seq->pager->backend;
	const struct kvp_layout *layout = &table->ledger->layer->layout;
	struct kvp_move moves[BATCH_MOVES];
	struct splitter splitter;
	uint32_t nr_moves = 0;
	int err = zero_pages(table, pages, nr_pages, order);

	for (const struct kvp_gathering *page = pages; !err && page < pages + nr_pages; page++) {
		start_split(&splitter, table, page);
		while (!err && splitter.next < page->nr_picks) {
			next_move(&splitter, &moves[nr_moves++]);
			nr_moves %= BATCH_MOVES;
			if (!nr_moves)
				err = backend->ops->move(backend, order, layout, moves,
							 BATCH_MOVES);
		}
	}
	return err || !nr_moves ? err : backend->ops->move(backend, order, layout, moves, nr_moves);
}

int kvp_gather_mapped(struct kvp_table *table, const struct kvp_gathering *pages, uint32_t nr_pages,
		      struct kvp_order *order)
{
	struct kvp_pager *pager = table->seq->pager;
	int err;

	kvp_table_claim(table);
	order->fence = kvp_max(order->fence, table->fence);
	pager->nr_holders++;
	pthread_mutex_unlock(&pager->lock);
	err = move_all(table, pages, nr_pages, order);
	pthread_mutex_lock(&pager->lock);
	pager->nr_holders--;
	kvp_table_unclaim(table, order->fence);
	pthread_cond_broadcast(&pager->progress);
	return err;
}

struct gatherer {
	struct kvp_scan scan;
	struct splitter splitter;
};

static int move_next(struct kvp_scan *scan, const struct kvp_run *runs, uint32_t nr_runs)
{
	struct splitter *splitter = &container_of(scan, struct gatherer, scan)->splitter;
	struct kvp_backend *backend = scan->pager->backend;
	struct kvp_move move;

	(void)runs, (void)nr_runs;
	next_move(splitter, &move);
	return backend->ops->move(backend, &scan->order, &splitter->table->ledger->layer->layout,
				  &move, 1);
}

/* Needs the lock. Faults its sources in, one at a time. */
static int gather_by_scans(struct kvp_table *table, const struct kvp_gathering *page,
			   struct kvp_order *order)
{
	struct gatherer gatherer = {
		.scan = { table->seq->pager, .nr_ranges = 1, .order = *order, .visit = move_next },
	};
	int err = zero_pages(table, page, 1, &gatherer.scan.order);

	start_split(&gatherer.splitter, table, page);
	while (!err && gatherer.splitter.next < page->nr_picks) {
		uint32_t index = next_source(&gatherer.splitter);

		gatherer.scan.ranges[0] = (struct kvp_range){ table, index, index + 1, NULL };
		err = kvp_scan_run(&gatherer.scan);
	}
	*order = gatherer.scan.order;
	return err;
}

/* The entries that the first pages take from: as many pages as keep those within @most. */
static struct kvp_span sources_within(const struct kvp_table *table,
				      const struct kvp_gathering *pages, uint32_t nr_pages,
				      uint32_t most)
{
	struct kvp_span span = { UINT32_MAX, 0 }, wider = span;

	for (const struct kvp_gathering *page = pages; page < pages + nr_pages; page++) {
		for (uint32_t i = 0; i < page->nr_picks; i++) {
			wider.first = kvp_min(wider.first, kvp_pick_entry(table, page->picks[i]));
			wider.end = kvp_max(wider.end, kvp_pick_entry(table, page->picks[i]) + 1);
		}
		if (wider.end - wider.first > most)
			break;
		span = wider;
	}
	return span;
}

void kvp_gather_read_ahead(struct kvp_table *table, const struct kvp_gathering *pages,
			   uint32_t nr_pages)
{
	struct kvp_scan scan = { table->seq->pager, .nr_ranges = 1, .keep = true };
	struct kvp_span span;

	if (scan.pager->backend->host_memory)
		return;
	span = sources_within(table, pages, nr_pages,
			      scan.pager->plan.window_bytes / 2 / table->class->frame_bytes);
	/* A scan cannot pass a vacant entry. */
	for (uint32_t first = span.first, end; first < span.end; first = end + 1) {
		for (end = first; end < span.end && table->pages[end];)
			end++;
		scan.ranges[0] = (struct kvp_range){ table, first, end, NULL };
		if (end > first && kvp_scan_run(&scan))
			break;
	}
}

int kvp_gather(struct kvp_table *table, const struct kvp_gathering *pages, uint32_t nr_pages,
	       struct kvp_order *order)
{
	struct kvp_pager *pager = table->seq->pager;
	int err = 0;

	pthread_mutex_lock(&pager->lock);
	for (uint32_t first = 0, end; !err && first < nr_pages; first = kvp_max(end, first + 1)) {
		if (!kvp_picks_are_mapped(table, pages[first].picks, pages[first].nr_picks))
			kvp_gather_read_ahead(table, pages + first, nr_pages - first);
		while (pager->nr_compacting)
			kvp_pager_sleep(pager);
		end = first;
		while (end < nr_pages &&
		       kvp_picks_are_mapped(table, pages[end].picks, pages[end].nr_picks))
			end++;
		err = end > first ? kvp_gather_mapped(table, pages + first, end - first, order) :
				    gather_by_scans(table, &pages[first], order);
	}
	pthread_mutex_unlock(&pager->lock);
	return err;
}

/* As many of the picks as the bay holds. */
static int gather_bayful(struct kvp_table *table, const struct kvp_bay *bay, const uint64_t *picks,
			 uint32_t nr_picks, const struct kvp_rows rows[2], struct kvp_order *order)
{
	struct kvp_backend *backend = table->seq->pager->backend;
	const struct kvp_layout *layout = &table->ledger->layer->layout;
	struct kvp_gathering pages[KVP_MAX_GATHERINGS];
	struct kvp_page_io ios[KVP_MAX_GATHERINGS];
	uint32_t n = 0;
	int err;

	for (uint32_t done = 0; n < bay->nr_pages && done < nr_picks; done += pages[n++].nr_picks) {
		pages[n] = (struct kvp_gathering){
			picks + done,
			kvp_min(nr_picks - done, layout->page_tokens),
			.to = { bay->pages + n * bay->page_bytes, NULL, KVP_FORMAT_F32 },
		};
		ios[n] = (struct kvp_page_io){
			.page = pages[n].to.data,
			.format = KVP_FORMAT_F32,
			.nr_slots = pages[n].nr_picks,
			.keys = kvp_optional_rows_at(rows[0], done, 0),
			.values = kvp_optional_rows_at(rows[1], done, 0),
		};
	}
	err = kvp_gather(table, pages, n, order);
	return err ? err : backend->ops->load(backend, order, layout, ios, n);
}

int kvp_gather_through(struct kvp_table *table, const struct kvp_bay *bay, const uint64_t *picks,
		       uint32_t nr_picks, struct kvp_rows keys, struct kvp_rows values,
		       struct kvp_order *order)
{
	int err = 0;

	for (uint32_t done = 0; !err && done < nr_picks;
	     done += bay->nr_pages * kvp_page_tokens(table))
		err = gather_bayful(table, bay, picks + done, nr_picks - done,
				    (struct kvp_rows[]){ kvp_optional_rows_at(keys, done, 0),
							 kvp_optional_rows_at(values, done, 0) },
				    order);
	return err;
}

int kvp_gather_rows(struct kvp_table *table, const uint64_t *picks, uint32_t nr_picks,
		    const struct kvp_staging *staging, struct kvp_rows keys, struct kvp_rows values)
{
	struct kvp_order order = kvp_seq_order(table->seq, keys.on_device || values.on_device);
	bool to_host = (keys.data && !keys.on_device) || (values.data && !values.on_device);
	uint32_t page_tokens = kvp_page_tokens(table);
	struct kvp_bay bay;
	int err = kvp_bay_open(&bay, table, staging, kvp_div_up(nr_picks, page_tokens), &order);

	if (!err)
		err = kvp_gather_through(table, &bay, picks, nr_picks, keys, values, &order);
	kvp_bay_close(&bay, table->seq->pager, &order);
	return to_host ? kvp_order_wait(table->seq->pager->backend, &order, err) : err;
}
