/*
 * recover.c - rebuild the index from the regions' states and directories.
 *
 * The first pass chooses each region's state, and makes its twin equal to it: one that a
 * crash left ahead would otherwise count once commits reach its number. The second reads
 * the directories, oldest region first. Both keep reads in flight while they decode.
 */
#include <stdlib.h>
#include <sys/mman.h>

#include "base/random.h"
#include "blockstore/store/internal.h"

#define MAX_JOB_BYTES (512 * KIB)
#define MIN_PREFAULT_BYTES (8 * MIB)
#define MAX_PREFAULT_BYTES (2 * GIB)
#define PREFAULT_STEP_BYTES (2 * MIB)
#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif
#define KEYS_PER_FILTER_WORD 8

/* A read of some of a region's pages, counted down from its second state, which is page 0. */
struct job {
	uint32_t turn; /* of the region, in the order */
	uint32_t first;
};

struct recovery {
	struct kvp_store *store;
	uint32_t *order; /* the regions in use */
	uint32_t nr_used;
	uint64_t nr_records; /* that their states call live */
	uint32_t nr_damaged; /* pages */
	bool repaired;
	uint64_t space_bytes; /* when memory was last checked */
	struct iovec prefaulted; /* by that thread, if it is not empty */
	pthread_t prefaulter;
	/*
	 * Optional: a Bloom filter of the keys so far. Nearly all are new, and finding that
	 * out from the index would take a cache miss for each entry in the key's bucket.
	 */
	uint64_t *filter;
	uint32_t nr_filter_words;

	/* The region that is being loaded. */
	struct kvp_disk_state state;
	char *state_page; /* NULL if that could not be read */
	uint32_t nr_loaded;
	uint64_t nr_loading; /* entries, in all regions */
};

static void repair(struct recovery *recovery, uint32_t index, unsigned int copy, void *page)
{
	struct kvp_store *store = recovery->store;

	if (store->failure)
		return;
	recovery->repaired = true;
	kvp_store_give_up(store, kvp_store_do_io(store, true,
						 kvp_disk_state_offset(&store->root, index, copy),
						 (struct iovec){ page, DISK_PAGE }));
}

/* @errs are those of reading the two @pages. */
static void choose_state(struct recovery *recovery, uint32_t index, char *pages, const int *errs)
{
	struct kvp_store *store = recovery->store;
	char *copies[] = { pages, pages + DISK_PAGE };
	struct kvp_disk_state state, other;
	int chosen;

	for (int i = 0; i < 2; i++)
		if (errs[i])
			memset(copies[i], 0xff, DISK_PAGE);
	chosen = kvp_disk_state_choose(&store->root, index, copies[0], copies[1], &state);
	for (int i = 0; i < 2; i++) {
		bool sound = i == chosen ||
			     kvp_disk_state_decode(&store->root, index, copies[i], &other);

		if (i == chosen || (chosen < 0 ? kvp_disk_is_blank(copies[i]) :
						 !memcmp(copies[0], copies[1], DISK_PAGE)))
			continue;
		recovery->nr_damaged += !sound && !kvp_disk_is_blank(copies[i]);
		repair(recovery, index, i,
		       chosen < 0 ? memset(copies[i], 0, DISK_PAGE) : copies[chosen]);
	}
	if (chosen < 0 || !state.nr_live)
		return;
	store->regions[index].generation = state.generation;
	store->regions[index].end_bytes = state.end_bytes;
	store->regions[index].nr_pages = state.nr_pages;
	store->regions[index].nr_paged = state.nr_paged;
	recovery->order[recovery->nr_used++] = index;
	recovery->nr_records += state.nr_live;
}

static void read_states(struct recovery *recovery, uint32_t nr_regions)
{
	struct kvp_store *store = recovery->store;
	struct kvp_lane *lane = &store->reader.lane;
	uint32_t depth = kvp_min(lane->size.nr_transfers, lane->size.buffer_bytes / DISK_PAGE) / 2;

	for (uint64_t next = 0; next < (uint64_t)nr_regions + depth; next++) {
		struct kvp_transfer *pair = &lane->transfers[next % depth * 2];
		char *pages = lane->buffer + next % depth * 2 * DISK_PAGE;

		if (next >= depth) {
			int errs[2];

			errs[0] = kvp_store_await_io(store, &pair[0]);
			errs[1] = kvp_store_await_io(store, &pair[1]);
			choose_state(recovery, next - depth, pages, errs);
		}
		for (unsigned int i = 0; i < 2 && next < nr_regions; i++)
			kvp_store_start_io(store, &pair[i], false,
					   kvp_disk_state_offset(&store->root, next, i),
					   (struct iovec){ pages + i * DISK_PAGE, DISK_PAGE });
	}
}

static bool fits_beside(const struct kvp_stored *entry, const struct kvp_disk_record *record)
{
	if (entry->piece.kind != KVP_CELL_LOADING || entry->sequence != record->sequence ||
	    entry->piece.value_bytes != record->value_bytes)
		return false;
	for (const struct kvp_piece *piece = &entry->piece; piece; piece = piece->next)
		if (record->start_bytes < piece->start_bytes + piece->len_bytes &&
		    piece->start_bytes < record->start_bytes + record->len_bytes)
			return false;
	return true;
}

/* Only where it takes nothing that the entries need. */
static void create_filter(struct recovery *recovery)
{
	struct kvp_store *store = recovery->store;
	uint64_t nr_words = recovery->nr_records / KEYS_PER_FILTER_WORD + 1;

	if (nr_words > UINT32_MAX ||
	    kvp_store_spare(store) / 7 * 6 < (recovery->nr_records + 1) * sizeof(struct kvp_stored))
		return;
	recovery->filter = calloc(nr_words, sizeof(uint64_t));
	recovery->nr_filter_words = recovery->filter ? nr_words : 0;
	store->space_bytes += recovery->nr_filter_words * sizeof(uint64_t);
}

static void destroy_filter(struct recovery *recovery)
{
	recovery->store->space_bytes -= recovery->nr_filter_words * sizeof(uint64_t);
	free(recovery->filter);
}

static uint64_t *filter_word(const struct recovery *recovery, const struct kvp_key *key)
{
	return &recovery->filter[(kvp_mix64(kvp_key_hash(key)) >> 32) * recovery->nr_filter_words >>
				 32];
}

static void prefetch_key(const struct recovery *recovery, const struct kvp_key *key)
{
	kvp_index_prefetch_bucket(&recovery->store->index, key);
	if (recovery->filter)
		__builtin_prefetch(filter_word(recovery, key));
}

/* Notes the key, and tells whether it surely had not come before. */
static bool is_new_key(struct recovery *recovery, const struct kvp_key *key)
{
	uint64_t hash = kvp_mix64(kvp_key_hash(key)), *word, bits = 0;
	bool is_new;

	if (!recovery->filter)
		return false;
	word = filter_word(recovery, key);
	for (int i = 0; i < 4; i++)
		bits |= UINT64_C(1) << (hash >> 6 * i & 63);
	is_new = (*word & bits) != bits;
	*word |= bits;
	return is_new;
}

/* The entry that @record is a further piece of, or a new one, or NULL. */
static struct kvp_stored *entry_for(struct recovery *recovery, const struct kvp_disk_record *record,
				    bool is_new)
{
	struct kvp_store *store = recovery->store;
	struct kvp_stored *entry = is_new ? NULL : kvp_store_find(store, &record->key);

	if (entry && entry->sequence >= record->sequence)
		return fits_beside(entry, record) ? entry : NULL;
	if (entry)
		kvp_store_end(store, entry);
	entry = kvp_store_new_entry(store, &record->space, &record->key, record->value_bytes);
	if (!entry)
		return NULL;
	entry->piece.kind = KVP_CELL_LOADING;
	entry->sequence = record->sequence;
	entry->missing_bytes = record->value_bytes;
	entry->rank.stamp = (struct kvp_stamp){ record->time, record->depth, record->class };
	kvp_index_add(&store->index, &entry->node);
	recovery->nr_loading++;
	return entry;
}

/* The kernel takes a third of a recovery's time to clear new memory, unless another core does. */
static void *prefault(void *arg)
{
	const struct iovec *memory = arg;

	for (size_t at = 0; at < memory->iov_len; at += PREFAULT_STEP_BYTES)
		if (madvise((char *)memory->iov_base + at,
			    kvp_min(PREFAULT_STEP_BYTES, memory->iov_len - at),
			    MADV_POPULATE_WRITE))
			break;
	return NULL;
}

static void size_index(struct recovery *recovery)
{
	struct kvp_store *store = recovery->store;
	uint64_t nr_fitting = kvp_store_spare(store) / sizeof(struct kvp_stored);
	uint64_t len_bytes = recovery->nr_records * sizeof(struct kvp_stored);

	kvp_store_fit_buckets(store, &store->index, kvp_min(recovery->nr_records, nr_fitting));
	if (len_bytes < MIN_PREFAULT_BYTES || len_bytes > kvp_store_spare(store))
		return;
	recovery->prefaulted = kvp_store_add_cells(store, kvp_min(len_bytes, MAX_PREFAULT_BYTES));
	if (recovery->prefaulted.iov_len &&
	    kvp_thread_start(&recovery->prefaulter, "kvp-store-open", prefault,
			     &recovery->prefaulted))
		recovery->prefaulted.iov_len = 0;
}

static void await_prefaulter(struct recovery *recovery)
{
	if (recovery->prefaulted.iov_len)
		pthread_join(recovery->prefaulter, NULL);
	recovery->prefaulted.iov_len = 0;
}

/* For one more cell, and one more namespace. */
static bool make_room(struct recovery *recovery)
{
	struct kvp_store *store = recovery->store;

	if (store->space_bytes != recovery->space_bytes && kvp_store_is_cramped(store)) {
		await_prefaulter(recovery);
		kvp_store_fit_index(store);
		if (kvp_store_is_cramped(store))
			return false;
	}
	recovery->space_bytes = store->space_bytes;
	return store->nr_free_cells || !kvp_store_need_cells(store, 1);
}

static void load_record(struct recovery *recovery, const struct kvp_disk_record *record,
			uint16_t number, bool is_new)
{
	struct kvp_store *store = recovery->store;
	struct kvp_stored *entry = entry_for(recovery, record, is_new);
	struct kvp_place place = { recovery->state.region, record->offset_bytes,
				   record->len_bytes };
	struct kvp_piece *piece;

	if (!entry)
		return;
	piece = kvp_store_new_piece(store, entry);
	piece->checksum = record->checksum;
	piece->start_bytes = record->start_bytes;
	kvp_store_attach(store, piece, place);
	piece->record = number;
	store->regions[place.region].nr_unpaged += number == UNPAGED;
	recovery->nr_loaded++;
	entry->missing_bytes -= record->len_bytes;
	if (!entry->missing_bytes) {
		kvp_ranking_recover(store->ranking, &entry->rank);
		kvp_store_enliven(store, entry);
		recovery->nr_loading--;
	}
}

/* @first is UNPAGED for the state's own records. Goes in passes, to overlap the cache misses. */
static void load_records(struct recovery *recovery, const void *page, uint32_t first,
			 uint32_t nr_records)
{
	struct kvp_store *store = recovery->store;
	struct kvp_disk_record records[KVP_DISK_PAGE_RECORDS];
	uint16_t numbers[KVP_DISK_PAGE_RECORDS];
	bool is_new[KVP_DISK_PAGE_RECORDS];
	uint32_t count = 0;

	for (uint32_t i = 0; i < nr_records; i++) {
		numbers[count] = first == UNPAGED ? UNPAGED : first + i;
		if ((first == UNPAGED || kvp_disk_state_is_live(recovery->state_page, first + i)) &&
		    kvp_disk_record_decode(&store->root, &recovery->state, page, i,
					   &records[count]) &&
		    !kvp_disk_is_invalidated(&store->root, &records[count]))
			prefetch_key(recovery, &records[count++].key);
	}
	for (uint32_t i = 0; i < count; i++) {
		is_new[i] = is_new_key(recovery, &records[i].key);
		if (!is_new[i])
			kvp_index_prefetch_node(&store->index, &records[i].key);
	}
	for (uint32_t i = 0; i < count; i++)
		if (make_room(recovery))
			load_record(recovery, &records[i], numbers[i], is_new[i]);
}

/* @page is NULL if it could not be read. */
static void load_page(struct recovery *recovery, uint32_t index, uint32_t number, const void *page)
{
	struct kvp_store *store = recovery->store;
	struct kvp_region *region = &store->regions[index];
	struct kvp_disk_directory directory;

	if (!number) {
		bool sound = page &&
			     kvp_disk_state_decode(&store->root, index, page, &recovery->state) &&
			     recovery->state.commit <= store->root.commit &&
			     recovery->state.generation == region->generation &&
			     recovery->state.end_bytes == region->end_bytes &&
			     recovery->state.nr_paged == region->nr_paged;

		recovery->state_page =
			sound ? memcpy(kvp_store_scratch(store).iov_base, page, DISK_PAGE) : NULL;
		recovery->nr_loaded = 0;
		recovery->nr_damaged += !sound;
	} else if (recovery->state_page && page &&
		   kvp_disk_directory_decode(&store->root, &recovery->state, number - 1, page,
					     &directory)) {
		load_records(recovery, page, directory.first, directory.nr_records);
	} else {
		recovery->nr_damaged++;
	}
	if (number < region->nr_pages)
		return;
	if (recovery->state_page)
		load_records(recovery, recovery->state_page, UNPAGED, recovery->state.nr_records);
	/* S1: whatever was left out must be ended on the disk too. */
	if (!recovery->state_page || recovery->nr_loaded != recovery->state.nr_live)
		kvp_store_touch(store, region);
}

static uint32_t job_pages(const struct recovery *recovery, struct job job, uint32_t max_pages)
{
	return kvp_min(recovery->store->regions[recovery->order[job.turn]].nr_pages + 1 - job.first,
		       max_pages);
}

static struct job next_job(const struct recovery *recovery, struct job job, uint32_t max_pages)
{
	job.first += max_pages;
	if (job.first > recovery->store->regions[recovery->order[job.turn]].nr_pages)
		return (struct job){ job.turn + 1, 0 };
	return job;
}

static uint64_t page_offset(const struct kvp_store *store, uint32_t index, uint32_t number)
{
	return kvp_disk_state_offset(&store->root, index, 1) - number * DISK_PAGE;
}

static void load_job(struct recovery *recovery, struct job job, uint32_t nr_pages, char *pages,
		     int err)
{
	struct kvp_store *store = recovery->store;
	uint32_t index = recovery->order[job.turn];

	for (uint32_t i = 0; i < nr_pages; i++) {
		struct iovec page = { pages + (nr_pages - 1 - i) * DISK_PAGE, DISK_PAGE };
		/* One bad sector should cost one page. */
		bool lost = err && kvp_store_do_io(store, false,
						   page_offset(store, index, job.first + i), page);

		load_page(recovery, index, job.first + i, lost ? NULL : page.iov_base);
	}
}

static void read_directories(struct recovery *recovery)
{
	struct kvp_store *store = recovery->store;
	struct kvp_lane *lane = &store->reader.lane;
	uint32_t slot_bytes = kvp_min(lane->size.buffer_bytes / 4, MAX_JOB_BYTES);
	uint32_t depth = kvp_min(lane->size.nr_transfers, lane->size.buffer_bytes / slot_bytes);
	uint32_t max_pages = slot_bytes / DISK_PAGE;
	struct job started = { 0 }, loaded = { 0 };

	for (uint64_t next = 0; loaded.turn < recovery->nr_used; next++) {
		struct kvp_transfer *transfer = &lane->transfers[next % depth];
		char *pages = lane->buffer + next % depth * slot_bytes;

		if (next >= depth) {
			load_job(recovery, loaded, job_pages(recovery, loaded, max_pages), pages,
				 kvp_store_await_io(store, transfer));
			loaded = next_job(recovery, loaded, max_pages);
		}
		if (started.turn < recovery->nr_used) {
			uint32_t nr_pages = job_pages(recovery, started, max_pages);

			kvp_store_start_io(store, transfer, false,
					   page_offset(store, recovery->order[started.turn],
						       started.first + nr_pages - 1),
					   (struct iovec){ pages, nr_pages * DISK_PAGE });
			started = next_job(recovery, started, max_pages);
		}
	}
}

static void end_incomplete(struct recovery *recovery)
{
	struct kvp_store *store = recovery->store;

	for (uint32_t i = 0; recovery->nr_loading && i < recovery->nr_used; i++) {
		kvp_list_for_each(at, &store->regions[recovery->order[i]].pieces) {
			struct kvp_piece *piece = container_of(at, struct kvp_piece, link);

			if (piece->kind == KVP_CELL_LOADING)
				kvp_store_end(store, kvp_piece_cell(piece));
		}
	}
	kvp_store_bury(store);
}

/* Goes on filling the newest regions, so that short runs do not each leave one half empty. */
static void resume_streams(struct recovery *recovery)
{
	struct kvp_store *store = recovery->store;
	int stream = 0;

	for (uint32_t i = recovery->nr_used; i-- && stream <= KVP_STREAM_MOVED;)
		if (kvp_store_room(store, recovery->order[i]) >= store->root.region_bytes / 8)
			store->streams[stream++] = recovery->order[i];
}

static int by_generation(const void *a, const void *b, void *regions)
{
	uint64_t first = ((struct kvp_region *)regions)[*(const uint32_t *)a].generation;
	uint64_t second = ((struct kvp_region *)regions)[*(const uint32_t *)b].generation;

	return (first > second) - (first < second);
}

int kvp_store_recover(struct kvp_store *store)
{
	uint32_t nr_regions = kvp_min(kvp_store_file_regions(store), store->nr_slots);
	struct recovery recovery = { store, .order = calloc(nr_regions + 1, sizeof(uint32_t)) };

	if (!recovery.order)
		return kvp_fail(-ENOMEM, "the system refused memory for a store");
	read_states(&recovery, nr_regions);
	if (recovery.repaired && !store->failure)
		kvp_store_give_up(store, kvp_store_sync(store));
	qsort_r(recovery.order, recovery.nr_used, sizeof(uint32_t), by_generation, store->regions);
	create_filter(&recovery);
	size_index(&recovery);
	read_directories(&recovery);
	await_prefaulter(&recovery);
	destroy_filter(&recovery);
	end_incomplete(&recovery);
	resume_streams(&recovery);
	if (recovery.nr_damaged) {
		store->stats.checksum_errors += recovery.nr_damaged;
		kvp_store_log(store, "the store had %u torn or damaged pages of metadata",
			      recovery.nr_damaged);
	}
	free(recovery.order);
	return 0;
}
