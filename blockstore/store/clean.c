/* clean.c - free regions by moving their live pieces. What lives is for the ranking to say. */
#include "blockstore/store/internal.h"

#define MAX_MOVES 128
#define MAX_SAMPLED 2048
/* Dead bytes that are read along rather than start another read. */
#define MAX_GAP_BYTES (64 * KIB)
/* For the pieces that the ends of regions cut in two. */
#define NR_SPARE_CELLS 2
#define MAX_FUTILE_ROUNDS 4

struct move {
	struct kvp_piece *piece;
	struct kvp_place to; /* may take only the front of it */
	uint64_t checksum; /* of that much */
	int err;
};

struct cleaning {
	struct kvp_store *store;
	uint32_t index;
	uint32_t read_from, read_to; /* what the scratch holds of the region */
	uint32_t nr_moves; /* appended, and not yet applied (S3) */
	struct move moves[MAX_MOVES];
};

static uint32_t room_bytes(const struct kvp_store *store)
{
	return store->root.region_bytes - 2 * DISK_PAGE;
}

static uint32_t nr_free(const struct kvp_store *store)
{
	return store->nr_regions - store->nr_used;
}

static struct kvp_piece *piece_of(struct kvp_list *link)
{
	return container_of(link, struct kvp_piece, link);
}

static bool is_live(struct kvp_piece *piece)
{
	return kvp_piece_entry(piece)->piece.kind == KVP_CELL_LIVE;
}

/* Reads from @offset_bytes in @piece on, through the live pieces that follow closely. */
static int read_ahead(struct cleaning *cleaning, struct kvp_piece *piece, uint32_t offset_bytes)
{
	struct kvp_store *store = cleaning->store;
	struct iovec scratch = kvp_store_scratch(store);
	uint32_t from = offset_bytes / DISK_PAGE * DISK_PAGE, to = offset_bytes + 1;
	int err;

	for (struct kvp_list *at = &piece->link;
	     at != &store->regions[cleaning->index].pieces && to < from + scratch.iov_len;
	     at = at->next) {
		if (piece_of(at)->offset_bytes > to + MAX_GAP_BYTES)
			break;
		if (is_live(piece_of(at)))
			to = kvp_max(to, piece_of(at)->offset_bytes + piece_of(at)->len_bytes);
	}
	if (to > from + scratch.iov_len)
		kvp_store_want_buffer(store, &store->writer.lane);
	scratch.iov_len = kvp_min(scratch.iov_len, kvp_round_up(to, DISK_PAGE) - from);
	err = kvp_store_do_io(store, false,
			      kvp_disk_region_offset(&store->root, cleaning->index) + from,
			      scratch);
	cleaning->read_from = from;
	cleaning->read_to = err ? from : from + scratch.iov_len;
	return err;
}

static int fetch(struct cleaning *cleaning, struct kvp_piece *piece, uint32_t offset_bytes,
		 struct iovec to)
{
	const char *scratch = kvp_store_scratch(cleaning->store).iov_base;

	for (size_t at = 0, len_bytes; at < to.iov_len;
	     at += len_bytes, offset_bytes += len_bytes) {
		if (offset_bytes < cleaning->read_from || offset_bytes >= cleaning->read_to) {
			int err = read_ahead(cleaning, piece, offset_bytes);

			if (err)
				return err;
		}
		len_bytes = kvp_min(to.iov_len - at, cleaning->read_to - offset_bytes);
		pthread_mutex_unlock(&cleaning->store->lock);
		memcpy((char *)to.iov_base + at, scratch + offset_bytes - cleaning->read_from,
		       len_bytes);
		pthread_mutex_lock(&cleaning->store->lock);
	}
	return 0;
}

static void copy(struct cleaning *cleaning, struct move *move)
{
	struct kvp_store *store = cleaning->store;
	struct kvp_piece *piece = move->piece;
	const struct kvp_stored *entry = kvp_piece_entry(piece);
	uint64_t salt = kvp_disk_salt(&entry->node.key, entry->sequence);
	uint64_t offset =
		kvp_disk_region_offset(&store->root, move->to.region) + move->to.offset_bytes;

	for (uint32_t at = 0; at < move->to.len_bytes && !move->err;) {
		struct iovec run =
			kvp_store_append_copy(store, offset + at, move->to.len_bytes - at,
					      kvp_disk_is_packed(piece->value_bytes));

		move->err = fetch(cleaning, piece, piece->offset_bytes + at, run);
		pthread_mutex_unlock(&store->lock);
		move->checksum +=
			kvp_disk_checksum(salt, piece->start_bytes + at, run.iov_base, run.iov_len);
		pthread_mutex_lock(&store->lock);
		at += run.iov_len;
		if (at < move->to.len_bytes)
			kvp_store_issue(store, false);
	}
}

/* The rest stays behind, with what is left of the checksum: damage to the front shows there. */
static void split(struct kvp_store *store, const struct move *move)
{
	struct kvp_piece *piece = move->piece;
	struct kvp_piece *rest = kvp_store_new_piece(store, kvp_piece_entry(piece));
	struct kvp_region *region = &store->regions[piece->region];

	rest->checksum = piece->checksum - move->checksum;
	rest->start_bytes = piece->start_bytes + move->to.len_bytes;
	kvp_store_attach(store, rest,
			 (struct kvp_place){ piece->region,
					     piece->offset_bytes + move->to.len_bytes,
					     piece->len_bytes - move->to.len_bytes });
	region->nr_unpaged++;
	kvp_list_remove(&rest->link);
	kvp_list_add(&piece->link, &rest->link);
	piece->checksum = move->checksum;
}

static void apply(struct kvp_store *store, const struct move *move, int err)
{
	struct kvp_piece *piece = move->piece;
	struct kvp_region *from = &store->regions[piece->region];
	bool whole = move->to.len_bytes == piece->len_bytes;

	if (!err && whole && move->checksum != piece->checksum) {
		store->stats.checksum_errors++;
		kvp_store_log(store, "cleaning dropped a value with a wrong checksum");
		err = -EIO;
	}
	if (err || (!whole && !store->nr_free_cells))
		kvp_store_drop(store, kvp_piece_entry(piece), !err);
	if (!is_live(piece)) {
		store->regions[move->to.region].nr_unpaged--;
		return;
	}
	if (!whole)
		split(store, move);
	from->live_bytes -= kvp_piece_weight(piece);
	kvp_store_detach(store, piece);
	kvp_store_attach(store, piece, move->to);
	kvp_store_touch(store, from);
	kvp_store_touch(store, &store->regions[move->to.region]);
}

static void apply_all(struct cleaning *cleaning)
{
	int err = kvp_store_drain(cleaning->store);

	for (uint32_t i = 0; i < cleaning->nr_moves; i++)
		apply(cleaning->store, &cleaning->moves[i], err ? err : cleaning->moves[i].err);
	cleaning->nr_moves = 0;
}

static void move_all(struct cleaning *cleaning, bool packed)
{
	struct kvp_store *store = cleaning->store;
	struct kvp_list *pieces = &store->regions[cleaning->index].pieces;

	for (struct kvp_list *at = pieces->next; at != pieces;) {
		struct kvp_piece *piece = piece_of(at);
		struct move *move = &cleaning->moves[cleaning->nr_moves];

		at = at->next;
		if (!is_live(piece) || kvp_disk_is_packed(piece->value_bytes) != packed)
			continue;
		*move = (struct move){ .piece = piece };
		if (packed)
			kvp_store_keep_packing(store, piece->len_bytes);
		if (store->failure ||
		    kvp_store_place(store, KVP_STREAM_MOVED, piece->len_bytes, packed, &move->to)) {
			kvp_store_drop(store, kvp_piece_entry(piece), true);
			continue;
		}
		copy(cleaning, move);
		if (!packed)
			kvp_store_issue(store, false);
		if (++cleaning->nr_moves == MAX_MOVES || move->to.len_bytes < piece->len_bytes) {
			apply_all(cleaning);
			at = pieces->next;
		}
	}
}

/*
 * Leaves it without live pieces. Whole pages go first and packed values after them, so there
 * is no padding between any, and one free region is enough. Without that much it evicts.
 */
static void clean(struct kvp_store *store, uint32_t index)
{
	struct cleaning cleaning = { .store = store, .index = index };

	kvp_store_need_cells(store, NR_SPARE_CELLS);
	move_all(&cleaning, false);
	apply_all(&cleaning);
	move_all(&cleaning, true);
	apply_all(&cleaning);
}

static bool is_closed(const struct kvp_store *store, uint32_t index)
{
	return store->regions[index].end_bytes && !kvp_store_is_stream(store, index);
}

/* The emptiest. Favouring old regions too wrote up to a quarter more on real traffic. */
static uint32_t choose_victim(struct kvp_store *store)
{
	uint32_t most_bytes = room_bytes(store) - kvp_max(room_bytes(store) / 64, DISK_PAGE);
	uint32_t victim = NO_REGION;

	for (uint32_t i = 0; i < store->nr_regions && (i < MAX_SAMPLED || victim == NO_REGION);
	     i++) {
		uint32_t index = store->next_sampled =
			(store->next_sampled + 1) % store->nr_regions;
		const struct kvp_region *region = &store->regions[index];

		if (!is_closed(store, index) || !region->live_bytes || region->nr_writing ||
		    region->live_bytes > most_bytes)
			continue;
		most_bytes = region->live_bytes;
		victim = index;
	}
	return victim;
}

/* Regions that a commit will free, once their readers have gone. */
static uint32_t nr_emptied(const struct kvp_store *store)
{
	uint32_t count = 0;

	for (uint32_t i = 0; i < store->nr_regions; i++)
		count += is_closed(store, i) && !store->regions[i].live_bytes;
	return count;
}

static uint64_t movable_bytes(const struct kvp_store *store)
{
	return (uint64_t)nr_free(store) * room_bytes(store) +
	       kvp_store_room(store, store->streams[KVP_STREAM_MOVED]);
}

/* Cleans as much as one commit should free. */
static void clean_round(struct kvp_store *store)
{
	uint32_t nr_wanted = 2 * kvp_store_reserve(store), nr_pending = nr_emptied(store);

	for (uint32_t i = 0; nr_free(store) + nr_pending < nr_wanted && i < 64 * nr_wanted; i++) {
		uint32_t victim = choose_victim(store);

		/* With a free region the victim fits; if it may not, a commit had better come
		 * first. */
		if (victim == NO_REGION ||
		    (nr_pending && !nr_free(store) &&
		     store->regions[victim].live_bytes + KVP_DISK_PACK_BYTES +
				     room_bytes(store) / 8 >
			     movable_bytes(store)))
			return;
		clean(store, victim);
		nr_pending++;
	}
}

static int commit_and_release(struct kvp_store *store)
{
	int err = kvp_store_commit(store);

	while (!err && nr_emptied(store) && nr_free(store) <= kvp_store_reserve(store)) {
		/* Readers hold them, or have just dropped their last value. */
		if (!store->dirty_ns)
			pthread_cond_wait(&store->writer.wake, &store->lock);
		err = kvp_store_commit(store);
	}
	return err;
}

/* For values so awkward that the capacity's worth of them does not fit. */
static bool evict_more(struct kvp_store *store)
{
	uint64_t used_bytes = store->used_bytes;
	bool was_filling = false;

	while (used_bytes - store->used_bytes < room_bytes(store) / 2 && kvp_store_evict(store))
		continue;
	if (used_bytes)
		return true;
	for (int i = 0; i < KVP_NR_STREAMS; i++) {
		was_filling |= store->streams[i] != NO_REGION;
		store->streams[i] = NO_REGION;
	}
	return was_filling;
}

int kvp_store_reclaim(struct kvp_store *store)
{
	uint64_t best_bytes = 0;
	int err = 0;

	kvp_store_drain(store);
	while (store->nr_stale)
		kvp_store_sweep_and_pause(store);
	kvp_store_trim(store, 0);
	kvp_store_release_regions(store);
	for (uint32_t nr_futile = 0; !err && nr_free(store) <= kvp_store_reserve(store);) {
		if (nr_futile == MAX_FUTILE_ROUNDS && !evict_more(store))
			return -ENOSPC;
		nr_futile %= MAX_FUTILE_ROUNDS;
		clean_round(store);
		err = nr_emptied(store) ? commit_and_release(store) : 0;
		nr_futile = movable_bytes(store) > best_bytes ? 0 : nr_futile + 1;
		best_bytes = kvp_max(best_bytes, movable_bytes(store));
	}
	return err;
}

static bool is_in_use_from(const struct kvp_store *store, uint32_t first)
{
	for (uint32_t i = first; i < store->nr_slots; i++)
		if (store->regions[i].end_bytes)
			return true;
	return false;
}

/* A region at a time, so that there is always a free one to clean into. */
static void give_up_last_region(struct kvp_store *store)
{
	uint32_t index = store->nr_regions - 1;

	if (!store->failure && nr_free(store) <= kvp_store_reserve(store))
		kvp_store_reclaim(store);
	store->nr_regions--;
	store->nr_used -= store->regions[index].end_bytes != 0;
	for (int i = 0; i < KVP_NR_STREAMS; i++)
		if (store->streams[i] == index)
			store->streams[i] = NO_REGION;
	if (store->regions[index].live_bytes)
		clean(store, index);
}

void kvp_store_shrink(struct kvp_store *store, uint32_t nr_regions)
{
	uint64_t len_bytes = kvp_disk_region_offset(&store->root, nr_regions);
	uint32_t nr_before = store->nr_regions;

	store->nr_regions = kvp_min(nr_regions, nr_before);
	kvp_store_trim(store, 0);
	for (store->nr_regions = nr_before; store->nr_regions > nr_regions;)
		give_up_last_region(store);
	while (kvp_store_commit(store), is_in_use_from(store, nr_regions))
		if (!store->dirty_ns || store->failure)
			pthread_cond_wait(&store->writer.wake, &store->lock);
	if (store->stats.file_bytes > len_bytes && !store->failure) {
		int err = kvp_store_resize_file(store, len_bytes);

		kvp_store_give_up(store, err ? err : kvp_store_sync(store));
	}
}
