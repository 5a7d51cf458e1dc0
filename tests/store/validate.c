/* validate.c - recount a store's state against the invariants in its internal.h. */
#include "tests/store/shelf.h"

struct totals {
	uint64_t nr_cells, nr_indexed, nr_values, nr_stale, value_bytes, used_bytes;
};

static void count_entry(struct kvp_store *store, struct kvp_stored *entry, struct totals *totals)
{
	uint64_t len_bytes = 0;

	for (const struct kvp_piece *piece = &entry->piece; piece; piece = piece->next)
		len_bytes += piece->len_bytes;
	require(len_bytes == entry->piece.value_bytes);
	require(kvp_store_find(store, &entry->node.key) == entry);
	totals->nr_indexed++;
	totals->used_bytes += kvp_store_cost(store, len_bytes);
	if (entry->space->invalidated) {
		totals->nr_stale++;
	} else {
		totals->nr_values++;
		totals->value_bytes += len_bytes;
	}
}

static void validate_region(struct kvp_store *store, uint32_t index, struct totals *totals)
{
	const struct kvp_region *region = &store->regions[index];
	uint64_t live_bytes = 0, end_bytes = DISK_PAGE, nr_unpaged = 0, nr_pages;

	kvp_list_for_each(at, &region->pieces) {
		struct kvp_piece *piece = container_of(at, struct kvp_piece, link);
		uint8_t kind = kvp_piece_entry(piece)->piece.kind;

		require(piece->region == index && piece->offset_bytes >= end_bytes);
		end_bytes = piece->offset_bytes + piece->len_bytes;
		require(end_bytes <= region->end_bytes); /* S2 */
		require(kind == KVP_CELL_LIVE || kind == KVP_CELL_ENDED);
		require(piece->record == UNPAGED || piece->record < region->nr_paged);
		nr_unpaged += piece->record == UNPAGED;
		live_bytes += kind == KVP_CELL_LIVE ? kvp_piece_weight(piece) : 0;
		totals->nr_cells++;
		if (piece->kind == KVP_CELL_LIVE)
			count_entry(store, kvp_piece_cell(piece), totals);
	}
	require(live_bytes == region->live_bytes && nr_unpaged == region->nr_unpaged);
	require(!region->nr_writing && !region->nr_readers);
	require(!region->changed || store->dirty_ns || store->failure); /* S1 */
	nr_pages = region->nr_pages + kvp_div_up(kvp_excess(nr_unpaged, KVP_DISK_STATE_RECORDS),
						 KVP_DISK_PAGE_RECORDS);
	require(region->end_bytes + (nr_pages + 1) * DISK_PAGE <=
		store->root.region_bytes); /* S5 */
}

/* The writer commits, sweeps and replans by itself, and must not be caught in the middle. */
static void lock_when_idle(struct kvp_store *store)
{
	pthread_mutex_lock(&store->lock);
	while (store->memory_stale || !store->writer.is_idle) {
		pthread_mutex_unlock(&store->lock);
		sched_yield();
		pthread_mutex_lock(&store->lock);
	}
}

void shelf_validate(struct shelf *shelf)
{
	struct kvp_store *store = shelf->store;
	struct totals totals = { 0 };
	uint32_t nr_used = 0;

	lock_when_idle(store);
	for (uint32_t i = 0; i < store->nr_slots; i++) {
		validate_region(store, i, &totals);
		nr_used += store->regions[i].end_bytes != 0;
	}
	require(nr_used == store->nr_used);
	require(totals.nr_cells == store->nr_cells - store->nr_free_cells);
	require(totals.nr_indexed == store->index.nr_entries && totals.nr_stale == store->nr_stale);
	require(totals.nr_values == store->stats.nr_values);
	require(totals.value_bytes == store->stats.value_bytes);
	require(totals.used_bytes == store->used_bytes);
	require(store->used_bytes <= kvp_store_capacity(store) || store->full_ns);
	require(!store->latest.nr_entries && !store->writer.started_bytes);
	require(!store->writer.nr_queued && !store->writer.queued_bytes);
	require(kvp_store_memory(store) <= store->limit_bytes);
	require(store->stats.file_bytes <= store->root.size_bytes || store->failure);
	pthread_mutex_unlock(&store->lock);
}
