/*
 * commit.c - make the index durable, all at once.
 *
 * Three steps, each ended by a sync: payloads, new directory pages and the first state of
 * each changed region; the first root, which is the commit; the second states and root.
 * Each page that is overwritten therefore has a sound twin meanwhile.
 */
#include "blockstore/store/internal.h"

void kvp_store_touch(struct kvp_store *store, struct kvp_region *region)
{
	if (region)
		region->changed = true;
	if (!store->dirty_ns) {
		store->dirty_ns = kvp_now_ns();
		pthread_cond_signal(&store->writer.wake);
	}
}

int kvp_store_sync(struct kvp_store *store)
{
	int err;

	pthread_mutex_unlock(&store->lock);
	err = store->medium->ops->sync(store->medium);
	pthread_mutex_lock(&store->lock);
	store->stats.io_errors += err != 0;
	return err;
}

/* After a failed sync Linux calls the pages clean, so a second that succeeded would mean nothing.
 */
int kvp_store_give_up(struct kvp_store *store, int err)
{
	if (err && !store->failure) {
		store->failure = err;
		kvp_store_log(
			store,
			"the store could not sync, and writes no more until it is reopened: %s",
			kvp_strerror(err));
	}
	return store->failure;
}

int kvp_store_write_root(struct kvp_store *store, unsigned int copy)
{
	struct iovec page = { kvp_store_scratch(store).iov_base, DISK_PAGE };

	kvp_disk_root_encode(&store->root, page.iov_base);
	return kvp_store_do_io(store, true, kvp_disk_root_offset(copy), page);
}

static struct kvp_disk_state describe(const struct kvp_store *store, uint32_t index)
{
	const struct kvp_region *region = &store->regions[index];

	return (struct kvp_disk_state){
		.commit = store->root.commit,
		.generation = region->generation,
		.region = index,
		.end_bytes = region->end_bytes,
		.nr_pages = region->nr_pages,
		.nr_paged = region->nr_paged,
	};
}

static void encode(struct kvp_piece *piece, void *page, uint32_t index)
{
	const struct kvp_stored *entry = kvp_piece_entry(piece);
	struct kvp_disk_record record = {
		.key = entry->node.key,
		.space = entry->space->id,
		.sequence = entry->sequence,
		.checksum = piece->checksum,
		.value_bytes = piece->value_bytes,
		.start_bytes = piece->start_bytes,
		.len_bytes = piece->len_bytes,
		.offset_bytes = piece->offset_bytes,
		.time = entry->rank.stamp.time,
		.depth = entry->rank.stamp.depth,
		.class = entry->rank.stamp.class,
	};

	kvp_disk_record_encode(&record, page, index);
}

static bool needs_record(struct kvp_list *link)
{
	struct kvp_piece *piece = container_of(link, struct kvp_piece, link);

	return piece->record == UNPAGED && kvp_stored_is_visible(kvp_piece_entry(piece));
}

static void *blank_page(struct kvp_store *store, uint64_t offset)
{
	return memset(kvp_store_append_copy(store, offset, DISK_PAGE, false).iov_base, 0,
		      DISK_PAGE);
}

/* Fills page @number with the pieces before @at that need a record, and returns the earliest. */
static struct kvp_list *write_directory(struct kvp_store *store, uint32_t index,
					struct kvp_disk_directory directory, struct kvp_list *at)
{
	void *page =
		blank_page(store, kvp_disk_directory_offset(&store->root, index, directory.number));
	struct kvp_disk_state state = describe(store, index);
	struct kvp_region *region = &store->regions[index];

	/* If the reader has dropped some meanwhile, the first records stay blank, and dead. */
	for (uint32_t i = directory.nr_records; i && at->prev != &region->pieces;) {
		struct kvp_piece *piece = container_of(at->prev, struct kvp_piece, link);

		at = at->prev;
		if (needs_record(at)) {
			encode(piece, page, --i);
			piece->record = directory.first + i;
			region->nr_unpaged--;
		}
	}
	kvp_disk_directory_seal(&store->root, &state, &directory, page);
	return at;
}

/* Pages the oldest records that the state has no room for: the last page first, as it is lowest. */
static void write_directories(struct kvp_store *store, uint32_t index)
{
	struct kvp_region *region = &store->regions[index];
	uint32_t nr_records = 0, nr_pages, nr_paged;
	struct kvp_list *end = &region->pieces;

	if (region->nr_unpaged <= KVP_DISK_STATE_RECORDS)
		return;
	kvp_list_for_each(at, &region->pieces)
		nr_records += needs_record(at);
	nr_pages =
		kvp_div_up(kvp_excess(nr_records, KVP_DISK_STATE_RECORDS), KVP_DISK_PAGE_RECORDS);
	nr_paged = kvp_min(nr_records, nr_pages * KVP_DISK_PAGE_RECORDS);
	for (; nr_records > nr_paged; nr_records -= needs_record(end))
		end = end->prev;
	for (uint32_t i = nr_pages; i--;) {
		uint32_t before = i * KVP_DISK_PAGE_RECORDS;
		struct kvp_disk_directory directory = {
			.number = region->nr_pages + i,
			.first = region->nr_paged + before,
			.nr_records = kvp_min(nr_paged - before, KVP_DISK_PAGE_RECORDS),
		};

		end = write_directory(store, index, directory, end);
	}
	region->nr_pages += nr_pages;
	region->nr_paged += nr_paged;
}

static void write_state(struct kvp_store *store, uint32_t index, unsigned int copy)
{
	void *page = blank_page(store, kvp_disk_state_offset(&store->root, index, copy));
	struct kvp_disk_state state = describe(store, index);

	kvp_list_for_each(at, &store->regions[index].pieces) {
		struct kvp_piece *piece = container_of(at, struct kvp_piece, link);

		if (needs_record(at))
			encode(piece, page, state.nr_records++);
		else if (kvp_stored_is_visible(kvp_piece_entry(piece)))
			kvp_disk_state_set_live(page, piece->record);
	}
	kvp_disk_state_seal(&store->root, &state, page);
}

static int write_first_states(struct kvp_store *store)
{
	int err;

	for (uint32_t i = 0; i < store->nr_slots; i++) {
		struct kvp_region *region = &store->regions[i];

		/* A page that holds committed bytes is never written again. */
		region->end_bytes = kvp_round_up(region->end_bytes, DISK_PAGE);
		region->committing = region->changed;
		region->changed = false;
		if (region->committing) {
			write_directories(store, i);
			write_state(store, i, 0);
		}
	}
	err = kvp_store_drain(store);
	return err ? err : kvp_store_sync(store);
}

static int write_first_root(struct kvp_store *store)
{
	int err = kvp_store_write_root(store, 0);

	return err ? err : kvp_store_sync(store);
}

static int write_twins(struct kvp_store *store)
{
	int err;

	kvp_disk_root_encode(&store->root, blank_page(store, kvp_disk_root_offset(1)));
	for (uint32_t i = 0; i < store->nr_slots; i++)
		if (store->regions[i].committing)
			write_state(store, i, 1);
	err = kvp_store_drain(store);
	return err ? err : kvp_store_sync(store);
}

int kvp_store_commit(struct kvp_store *store)
{
	bool swept;
	int err = 0;

	kvp_store_drain(store);
	kvp_store_bury(store);
	swept = !store->nr_stale;
	if (store->dirty_ns && !store->failure) {
		store->dirty_ns = 0;
		store->root.commit++;
		err = write_first_states(store);
		if (!err)
			err = write_first_root(store);
		if (!err)
			err = write_twins(store);
	}
	/* No state calls their records live any more. */
	if (swept)
		store->root.nr_tombstones = 0;
	err = kvp_store_give_up(store, err);
	kvp_store_release_regions(store);
	return err;
}
