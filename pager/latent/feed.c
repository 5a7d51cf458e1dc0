/* feed.c - read consecutive positions of a layer's tables, tile after tile, as f32 rows. */
#include "pager/latent/feed.h"

#include "pager/abi.h"
#include "pager/read.h"
#include "pager/scan.h"

/* Reads are started for so many pages of each table, whenever under half of them are left. */
#define PAGES_AHEAD 128

void kvp_feed_carve(struct kvp_feed *feed, struct kvp_carving *carving, uint32_t nr_pages)
{
	struct kvp_bay *bay = &feed->bay;

	if (!feed->tables->ledger)
		return;
	/* The host is better off with each page while it is in the cache. */
	bay->nr_pages = feed->tables->mirror ? nr_pages : 1;
	bay->page_bytes = kvp_round_up(kvp_page_bytes(&feed->layer->layout, KVP_FORMAT_F32), 256);
	bay->pages = kvp_carve(carving, bay->nr_pages * bay->page_bytes);
}

static uint32_t slot_in_page(const struct kvp_table *table, uint32_t index, uint32_t position)
{
	const uint32_t first = index * kvp_page_tokens(table),
		       *positions = table->ledger->positions;

	for (uint32_t slot = first + table->refs[index].nr_tokens;
	     slot-- > first && (positions[slot] & ~KVP_HOLE) >= position;)
		if (positions[slot] == position)
			return slot;
	return KVP_NO_TOKEN;
}

uint32_t kvp_feed_slot(const struct kvp_table *table, uint32_t position, uint32_t guess)
{
	const uint32_t nr_pages = kvp_table_used_pages(table);
	uint32_t middle, slot = KVP_NO_TOKEN;

	if (!table->ledger)
		return position;
	if (guess < table->nr_slots && table->ledger->positions[guess] == position)
		return guess;
	/* Pages are nearly in order, so the search spreads out from where that would put it. */
	middle = kvp_min(kvp_excess(position, table->nr_tokens - table->ledger->nr_tokens) /
				 kvp_page_tokens(table),
			 nr_pages);
	for (uint32_t reach = 0; slot == KVP_NO_TOKEN && reach < nr_pages; reach++) {
		if (middle + reach < nr_pages)
			slot = slot_in_page(table, middle + reach, position);
		if (slot == KVP_NO_TOKEN && reach < middle)
			slot = slot_in_page(table, middle - reach - 1, position);
	}
	return slot;
}

struct lookout {
	struct kvp_scan scan;
	struct kvp_feed *feed;
	uint32_t first;
	uint32_t end;
};

static bool predict_page(struct kvp_scan *scan, uint32_t nth, struct kvp_range *range)
{
	const struct lookout *lookout = container_of(scan, struct lookout, scan);
	struct kvp_feed *feed = lookout->feed;
	const uint32_t nr_tables = feed->layer->nr_kv_heads;
	const uint32_t page_tokens = feed->layer->layout.page_tokens;
	struct kvp_table *table = &feed->tables[nth % nr_tables];
	uint32_t index;

	feed->fetched_end = kvp_min(lookout->first + nth / nr_tables * page_tokens, lookout->end);
	if (feed->fetched_end == lookout->end)
		return false;
	index = kvp_feed_slot(table, feed->fetched_end, feed->fetched_end) / page_tokens;
	*range = (struct kvp_range){ table, index, index + 1, NULL };
	return index >= table->first_page && index < table->nr_pages;
}

/* A scan without ranges only starts the reads that it predicts. */
static void read_ahead(struct kvp_feed *feed, uint32_t position)
{
	const uint32_t reach = PAGES_AHEAD * feed->layer->layout.page_tokens;
	struct kvp_pager *pager = feed->tables->seq->pager;
	struct lookout lookout = { .scan = { .pager = pager, .predict = predict_page },
				   .feed = feed,
				   .first = kvp_max(position, feed->fetched_end),
				   .end = kvp_min(position + reach, feed->end) };

	if (!pager->spills || lookout.first >= kvp_min(position + reach / 2, feed->end))
		return;
	pthread_mutex_lock(&pager->lock);
	(void)kvp_scan_run(&lookout.scan);
	pthread_mutex_unlock(&pager->lock);
}

static int trimmed(uint32_t position)
{
	return kvp_fail(-ERANGE, "the token at position %u is needed, but was trimmed", position);
}

static int gather_table(const struct kvp_feed *feed, uint32_t index,
			const struct kvp_reading *reading)
{
	struct kvp_table *table = &feed->tables[index];
	uint64_t picks[KVP_MAX_TILE_TOKENS];
	uint32_t slot = reading->first - 1;

	for (uint32_t i = 0; i < reading->nr_tokens; i++) {
		slot = kvp_feed_slot(table, reading->first + i, slot + 1);
		if (slot == KVP_NO_TOKEN)
			return trimmed(reading->first + i);
		picks[i] = kvp_pick(reading->first + i, slot);
	}
	return kvp_gather_through(table, &feed->bay, picks, reading->nr_tokens,
				  kvp_rows_at(reading->keys, 0, index),
				  kvp_rows_at(reading->values, 0, index), reading->order);
}

int kvp_feed_read(struct kvp_feed *feed, uint32_t position, uint32_t nr_tokens,
		  struct kvp_rows keys, struct kvp_rows values, struct kvp_order *order)
{
	const struct kvp_reading reading = { position, nr_tokens, keys, values, order };
	const struct kvp_layer *layer = feed->layer;
	struct kvp_pager *pager = feed->tables->seq->pager;
	int err = 0;

	if (position < feed->tables->first_page * layer->layout.page_tokens)
		return trimmed(position);
	read_ahead(feed, position);
	if (feed->tables->ledger) {
		for (uint32_t i = 0; !err && i < layer->nr_kv_heads; i++)
			err = gather_table(feed, i, &reading);
		return keys.on_device ? err : kvp_order_wait(pager->backend, order, err);
	}
	pthread_mutex_lock(&pager->lock);
	err = kvp_read_in_order(feed->tables, layer->nr_kv_heads, &layer->layout, &reading);
	pthread_mutex_unlock(&pager->lock);
	return err;
}

void kvp_feed_close(const struct kvp_feed *feed)
{
	for (uint32_t i = 0; i < feed->layer->nr_kv_heads; i++)
		kvp_table_close_window(&feed->tables[i]);
}
