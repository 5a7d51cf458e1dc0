/* entries.c - the life of an entry: made, live, ended, buried. */
#include <stdlib.h>

#include "base/random.h"
#include "blockstore/checksum.h"
#include "blockstore/store/internal.h"

struct kvp_stored *kvp_store_find(struct kvp_store *store, const struct kvp_key *key)
{
	struct kvp_index_node *node = kvp_index_find(&store->index, key);

	return node ? container_of(node, struct kvp_stored, node) : NULL;
}

static struct kvp_key key_of_space(const struct kvp_space_id *id)
{
	uint64_t hash = kvp_checksum(id, sizeof(*id));
	struct kvp_key key;

	memcpy(key.bytes, &hash, sizeof(hash));
	memcpy(key.bytes + sizeof(hash), id, sizeof(*id));
	return key;
}

struct kvp_store_space *kvp_store_find_space(struct kvp_store *store, const struct kvp_space_id *id)
{
	struct kvp_key key = key_of_space(id);
	struct kvp_index_node *node = kvp_index_find(&store->spaces, &key);

	return node ? container_of(node, struct kvp_store_space, node) : NULL;
}

static struct kvp_store_space *get_space(struct kvp_store *store, const struct kvp_space_id *id)
{
	struct kvp_store_space *space = store->last_space;

	if (!space || space->invalidated || memcmp(&space->id, id, sizeof(*id)) != 0)
		space = kvp_store_find_space(store, id);
	if (!space) {
		space = malloc(sizeof(*space));
		if (!space)
			return NULL;
		*space = (struct kvp_store_space){ .node.key = key_of_space(id), .id = *id };
		store->space_bytes += sizeof(*space);
		kvp_index_add(&store->spaces, &space->node);
		kvp_store_fit_buckets(store, &store->spaces, store->spaces.nr_entries);
	}
	space->nr_entries++;
	return store->last_space = space;
}

static void put_space(struct kvp_store *store, struct kvp_store_space *space)
{
	if (--space->nr_entries)
		return;
	if (!space->invalidated)
		kvp_index_remove(&store->spaces, &space->node);
	store->last_space = NULL;
	store->space_bytes -= sizeof(*space);
	free(space);
}

struct kvp_stored *kvp_store_new_entry(struct kvp_store *store, const struct kvp_space_id *id,
				       const struct kvp_key *key, uint32_t value_bytes)
{
	struct kvp_store_space *space = get_space(store, id);
	struct kvp_stored *entry;

	if (!space)
		return NULL;
	entry = kvp_store_take_cell(store);
	entry->piece = (struct kvp_piece){
		.region = NO_REGION,
		.kind = KVP_CELL_WRITING,
		.value_bytes = value_bytes,
	};
	entry->space = space;
	entry->node.key = *key;
	entry->nr_readers = 0;
	return entry;
}

struct kvp_piece *kvp_store_new_piece(struct kvp_store *store, struct kvp_stored *entry)
{
	struct kvp_stored *cell;

	if (entry->piece.region == NO_REGION)
		return &entry->piece;
	cell = kvp_store_take_cell(store);
	cell->piece = (struct kvp_piece){
		.next = entry->piece.next,
		.kind = KVP_CELL_PIECE,
		.value_bytes = entry->piece.value_bytes,
	};
	cell->owner = entry;
	entry->piece.next = &cell->piece;
	return &cell->piece;
}

void kvp_store_enliven(struct kvp_store *store, struct kvp_stored *entry)
{
	uint32_t value_bytes = entry->piece.value_bytes;

	if (entry->piece.kind == KVP_CELL_WRITING) {
		for (struct kvp_piece *piece = &entry->piece; piece; piece = piece->next) {
			store->regions[piece->region].nr_writing--;
			kvp_store_touch(store, &store->regions[piece->region]);
		}
	}
	entry->piece.kind = KVP_CELL_LIVE;
	entry->space->nr_values++;
	entry->space->value_bytes += value_bytes;
	store->stats.nr_values++;
	store->stats.value_bytes += value_bytes;
	store->used_bytes += kvp_store_cost(store, value_bytes);
}

static void discount(struct kvp_store *store, struct kvp_stored *entry)
{
	uint32_t value_bytes = entry->piece.value_bytes;

	kvp_ranking_remove(store->ranking, &entry->rank);
	store->used_bytes -= kvp_store_cost(store, value_bytes);
	if (entry->space->invalidated) {
		store->nr_stale--;
		return;
	}
	entry->space->nr_values--;
	entry->space->value_bytes -= value_bytes;
	store->stats.nr_values--;
	store->stats.value_bytes -= value_bytes;
}

void kvp_store_end(struct kvp_store *store, struct kvp_stored *entry)
{
	bool writing = entry->piece.kind == KVP_CELL_WRITING;

	if (entry->piece.kind == KVP_CELL_LIVE)
		discount(store, entry);
	if (!writing)
		kvp_index_remove(&store->index, &entry->node);
	for (struct kvp_piece *piece = &entry->piece; piece && piece->region != NO_REGION;
	     piece = piece->next) {
		struct kvp_region *region = &store->regions[piece->region];

		region->live_bytes -= kvp_piece_weight(piece);
		if (writing)
			region->nr_writing--;
		else
			kvp_store_touch(store, region);
	}
	entry->piece.kind = KVP_CELL_ENDED;
	store->nr_ended++;
	if (!entry->nr_readers)
		kvp_list_add_tail(&store->graveyard, &entry->rank.link);
}

void kvp_store_drop(struct kvp_store *store, struct kvp_stored *entry, bool evicted)
{
	if (entry->piece.kind == KVP_CELL_ENDED)
		return;
	if (!entry->space->invalidated) {
		store->stats.evictions += evicted;
		if (store->tuning.dropped)
			store->tuning.dropped(store->tuning.context, store, entry, evicted);
	}
	kvp_store_end(store, entry);
}

void kvp_store_unpin(struct kvp_store *store, struct kvp_stored *entry)
{
	if (--entry->nr_readers || entry->piece.kind != KVP_CELL_ENDED)
		return;
	kvp_list_add_tail(&store->graveyard, &entry->rank.link);
	pthread_cond_signal(&store->writer.wake);
}

void kvp_store_bury(struct kvp_store *store)
{
	kvp_list_for_each_safe(at, &store->graveyard) {
		struct kvp_stored *entry = container_of(at, struct kvp_stored, rank.link);

		put_space(store, entry->space);
		for (struct kvp_piece *piece = &entry->piece; piece; piece = piece->next) {
			if (piece->region != NO_REGION)
				kvp_store_detach(store, piece);
			kvp_store_free_cell(store, kvp_piece_cell(piece));
		}
		store->nr_ended--;
	}
	kvp_list_init(&store->graveyard);
}

void kvp_store_sweep(struct kvp_store *store)
{
	store->next_swept = (store->next_swept + 1) % store->nr_slots;
	kvp_list_for_each(at, &store->regions[store->next_swept].pieces) {
		struct kvp_stored *entry =
			kvp_piece_entry(container_of(at, struct kvp_piece, link));

		if (entry->piece.kind == KVP_CELL_LIVE && entry->space->invalidated)
			kvp_store_end(store, entry);
	}
}

void kvp_store_sweep_and_pause(struct kvp_store *store)
{
	kvp_store_sweep(store);
	/* A mutex is not fair: without a real pause, callers could starve. */
	if (store->nr_ended)
		kvp_store_wait_until(store, &store->writer.wake, kvp_now_ns());
	kvp_store_bury(store);
}

bool kvp_store_evict(struct kvp_store *store)
{
	struct kvp_rank *victim;

	if (store->nr_stale) {
		kvp_store_sweep(store);
		return true;
	}
	victim = kvp_ranking_victim(store->ranking);
	if (victim)
		kvp_store_drop(store, container_of(victim, struct kvp_stored, rank), true);
	return victim;
}

void kvp_store_trim(struct kvp_store *store, uint64_t cost_bytes)
{
	uint64_t capacity_bytes = kvp_store_capacity(store);

	while (store->used_bytes + cost_bytes > capacity_bytes && kvp_store_evict(store))
		continue;
}
