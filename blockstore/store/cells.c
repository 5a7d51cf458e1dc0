/* cells.c - the memory of entries and pieces: chunks of equal cells, compacted to shrink. */
#include <sys/mman.h>
#include <unistd.h>

#include "base/pages.h"
#include "blockstore/store/internal.h"

/* Recovery takes cells faster than the processor fetches them by itself. */
#define PREFETCH_CELLS 16

struct kvp_chunk {
	struct kvp_chunk *older;
	uint32_t len_bytes;
	uint32_t nr_touched; /* cells. Only the newest chunk has others, which are on no list */
	_Alignas(16) struct kvp_stored cells[];
};

static uint32_t cells_in(uint64_t chunk_bytes)
{
	return kvp_excess(chunk_bytes, sizeof(struct kvp_chunk)) / sizeof(struct kvp_stored);
}

static void list_as_free(struct kvp_store *store, struct kvp_stored *cell)
{
	cell->piece.kind = KVP_CELL_FREE;
	kvp_list_add(&store->free_cells, &cell->piece.link);
}

struct iovec kvp_store_add_cells(struct kvp_store *store, uint32_t len_bytes)
{
	struct kvp_chunk *chunk, *older = store->chunks;

	len_bytes -= len_bytes % sysconf(_SC_PAGESIZE);
	chunk = len_bytes ? kvp_pages_map(len_bytes) : NULL;
	if (!chunk)
		return (struct iovec){ 0 };
	while (older && older->nr_touched < cells_in(older->len_bytes))
		list_as_free(store, &older->cells[older->nr_touched++]);
	*chunk = (struct kvp_chunk){ .older = older, .len_bytes = len_bytes };
	store->chunks = chunk;
	store->chunk_bytes += len_bytes;
	store->nr_cells += cells_in(len_bytes);
	store->nr_free_cells += cells_in(len_bytes);
	return (struct iovec){ chunk, len_bytes };
}

static struct kvp_stored *touch_next(struct kvp_chunk *chunk)
{
	struct kvp_stored *cell = &chunk->cells[chunk->nr_touched++];

	if (chunk->nr_touched + PREFETCH_CELLS < cells_in(chunk->len_bytes)) {
		__builtin_prefetch(&cell[PREFETCH_CELLS], 1);
		__builtin_prefetch((char *)&cell[PREFETCH_CELLS] + sizeof(*cell) / 2, 1);
	}
	return cell;
}

struct kvp_stored *kvp_store_take_cell(struct kvp_store *store)
{
	struct kvp_stored *cell;

	store->nr_free_cells--;
	if (kvp_list_empty(&store->free_cells))
		return touch_next(store->chunks);
	cell = kvp_list_first(&store->free_cells, struct kvp_stored, piece.link);
	kvp_list_remove(&cell->piece.link);
	return cell;
}

void kvp_store_free_cell(struct kvp_store *store, struct kvp_stored *cell)
{
	list_as_free(store, cell);
	store->nr_free_cells++;
}

static void move_entry(struct kvp_store *store, struct kvp_stored *from, struct kvp_stored *to)
{
	for (struct kvp_piece *piece = to->piece.next; piece; piece = piece->next)
		kvp_piece_cell(piece)->owner = to;
	if (to->piece.kind != KVP_CELL_ENDED) {
		kvp_index_remove(&store->index, &from->node);
		kvp_index_add(&store->index, &to->node);
	}
	if (to->piece.kind == KVP_CELL_LIVE)
		kvp_ranking_move(store->ranking, &from->rank, &to->rank);
	if (!to->nr_readers)
		return;
	kvp_list_for_each(at, &store->reader.gets) {
		if (kvp_store_req_of(at)->work.entry == from)
			kvp_store_req_of(at)->work.entry = to;
	}
}

static void move_cell(struct kvp_store *store, struct kvp_stored *from)
{
	struct kvp_stored *to = kvp_store_take_cell(store);
	struct kvp_piece *before;

	*to = *from;
	kvp_list_add(&from->piece.link, &to->piece.link);
	kvp_list_remove(&from->piece.link);
	if (to->piece.kind != KVP_CELL_PIECE) {
		move_entry(store, from, to);
		return;
	}
	for (before = &to->owner->piece; before->next != &from->piece;)
		before = before->next;
	before->next = &to->piece;
}

bool kvp_store_shed_cells(struct kvp_store *store, uint64_t len_bytes)
{
	struct kvp_chunk *chunk = store->chunks;
	uint32_t kept_bytes, nr_kept, nr_shed, nr_touched;

	if (!chunk)
		return false;
	kvp_store_bury(store);
	kept_bytes = kvp_excess(chunk->len_bytes, kvp_round_up(len_bytes, sysconf(_SC_PAGESIZE)));
	nr_kept = cells_in(kept_bytes);
	nr_shed = cells_in(chunk->len_bytes) - nr_kept;
	nr_touched = chunk->nr_touched;
	if (store->nr_free_cells < nr_shed)
		return false;
	for (uint32_t i = nr_kept; i < nr_touched; i++)
		if (chunk->cells[i].piece.kind == KVP_CELL_FREE)
			kvp_list_remove(&chunk->cells[i].piece.link);
	for (uint32_t i = nr_kept; i < nr_touched; i++) {
		if (chunk->cells[i].piece.kind != KVP_CELL_FREE) {
			move_cell(store, &chunk->cells[i]);
			store->nr_free_cells++;
		}
	}
	store->nr_cells -= nr_shed;
	store->nr_free_cells -= nr_shed;
	len_bytes = chunk->len_bytes - kept_bytes;
	store->chunk_bytes -= len_bytes;
	chunk->len_bytes = kept_bytes;
	chunk->nr_touched = kvp_min(nr_touched, nr_kept);
	if (!kept_bytes)
		store->chunks = chunk->older;
	munmap((char *)chunk + kept_bytes, len_bytes);
	return true;
}

void kvp_store_free_chunks(struct kvp_store *store)
{
	for (struct kvp_chunk *chunk = store->chunks, *older; chunk; chunk = older) {
		older = chunk->older;
		munmap(chunk, chunk->len_bytes);
	}
}
