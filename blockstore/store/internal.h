/*
 * internal.h - the store in memory, and how its parts call each other.
 *
 * Three threads serve a store. The writer applies changes in order, cleans and commits.
 * The reader verifies and copies what gets have read. The notifier runs callbacks, so
 * that the other two never wait for a caller.
 *
 * Invariants:
 *  S1. A commit writes the state of every region whose live records have changed. So the
 *      disk then holds what the index holds, and a key that is not indexed needs no tombstone.
 *  S2. A region is reused only when it has no pieces, on the disk or here, and no readers.
 *  S3. A piece is recorded, or pointed at a new place, only after the write to there.
 *  S4. Only the writer allocates, frees or moves cells. Others may just end an entry.
 *  S5. A region always has room for the directory pages that its pieces may need.
 *
 * One lock guards everything. Every function here is called with it; those marked "waits"
 * drop it meanwhile, and are for the writer, or for the opener before there is one.
 */
#ifndef KVP_BLOCKSTORE_STORE_INTERNAL_H
#define KVP_BLOCKSTORE_STORE_INTERNAL_H

#include <errno.h>

#include "base/error.h"
#include "blockstore/reuse/ranking.h"
#include "blockstore/store/format.h"
#include "blockstore/store/medium.h"
#include "blockstore/store/store.h"

#define DISK_PAGE ((uint64_t)KVP_DISK_PAGE_BYTES)
#define NO_REGION UINT32_MAX
#define UNPAGED UINT16_MAX
#define MIN_REGIONS 8
#define MAX_TRANSFER_BYTES (2 * MIB)
/* In each direction, so that neither fills the I/O engine's ring. */
#define MAX_FLYING_TRANSFERS 60
#define TRANSFER_VECTORS 64
#define NR_LOG_LINES 4
#define LOG_LINE_BYTES 400

enum kvp_cell_kind {
	KVP_CELL_FREE,
	KVP_CELL_PIECE, /* a further piece of some entry */
	KVP_CELL_WRITING, /* an entry that its put still owns */
	KVP_CELL_LOADING, /* indexed by recovery, which has yet to find some of its pieces */
	KVP_CELL_LIVE, /* indexed and ranked */
	KVP_CELL_ENDED, /* waits for its readers, then for burial */
};

/* A part of a value that is contiguous on the disk. */
struct kvp_piece {
	struct kvp_list link; /* in its region, by offset; or among the free cells */
	struct kvp_piece *next; /* of its value, in no order */
	uint64_t checksum;
	uint32_t region;
	uint32_t offset_bytes; /* in the region */
	uint32_t start_bytes; /* in the value */
	uint32_t len_bytes;
	uint16_t record; /* its number in the region's directory pages, or UNPAGED */
	uint8_t kind; /* of the cell */
	uint32_t value_bytes;
};

/* A namespace, since its last invalidation. */
struct kvp_store_space {
	struct kvp_index_node node;
	struct kvp_space_id id;
	uint64_t nr_entries; /* in any state; the last frees it */
	uint64_t nr_values; /* live */
	uint64_t value_bytes;
	bool invalidated; /* its live entries are stale */
};

/* A cell: an entry with its first piece, or a further piece. */
struct kvp_stored {
	struct kvp_piece piece;
	union {
		struct kvp_store_space *space;
		struct kvp_stored *owner; /* of a further piece */
	};
	struct kvp_index_node node;
	struct kvp_rank rank; /* once it has ended, the link is for the graveyard */
	uint64_t sequence;
	uint32_t nr_readers;
	uint32_t missing_bytes; /* while it is loading */
};

struct kvp_region {
	struct kvp_list pieces;
	uint64_t generation;
	uint32_t end_bytes; /* of its payloads. 0: it is free */
	uint32_t live_bytes; /* what cleaning it would write */
	uint32_t nr_readers; /* transfers */
	uint16_t nr_pages;
	uint16_t nr_paged; /* records in those */
	uint16_t nr_unpaged; /* pieces without such a record */
	uint16_t nr_writing; /* pieces of unfinished puts */
	bool changed; /* since its state was written */
	bool committing;
};

/* Values that will go at about the same time share regions, which then need little cleaning. */
enum kvp_stream {
	KVP_STREAM_FRESH,
	KVP_STREAM_MOVED, /* survivors of cleaning */
	KVP_STREAM_RETURNING, /* of prompts that have come before */
	KVP_STREAM_FLEETING, /* not expected to be wanted again */
	KVP_NR_STREAMS,
};

struct kvp_place {
	uint32_t region;
	uint32_t offset_bytes;
	uint32_t len_bytes;
};

struct kvp_transfer {
	struct kvp_io_req io;
	struct kvp_store *store;
	struct kvp_list link;
	int err;
	bool busy;
	uint32_t len_bytes;
	union {
		uint64_t ring_end; /* of a write: the buffer before here is free once it is done */
		struct {
			struct kvp_store_req *req; /* NULL once that has timed out */
			struct kvp_store_cursor cursor;
			uint32_t region;
			uint32_t start_bytes, value_bytes; /* the part of the value */
			const char *bounce; /* where that part lands; NULL: in the segments */
			uint64_t units; /* of the buffer, a bit each */
			bool is_flying;
		} get;
	};
	struct iovec vectors[TRANSFER_VECTORS];
};

struct kvp_lane_size {
	uint32_t buffer_bytes; /* a power of two */
	uint32_t nr_transfers;
};

/* The means of I/O in one direction. Its thread resizes it, when idle, as the writer plans. */
struct kvp_lane {
	struct kvp_transfer *transfers;
	char *buffer;
	struct kvp_lane_size size, planned;
	uint32_t wanted_bytes; /* of buffer; grows when work has to wait for some */
};

struct kvp_store_reader {
	struct kvp_lane lane;
	struct kvp_list gets; /* oldest first */
	struct kvp_list *next_get; /* the first that has more to start, or the list's head */
	struct kvp_list copies; /* gets that an unfinished put serves */
	struct kvp_list arrived; /* transfers to verify */
	uint64_t asked_bytes; /* by the gets */
	uint64_t flying_bytes; /* of the transfers under way that started since the last timeout */
	uint32_t nr_flying;
	uint64_t unreported_bytes; /* received since it last woke the notifier */
	uint64_t busy_units;
	uint32_t nr_busy;
	uint64_t alarm_ns; /* when its thread will wake by itself. 0: never */
	pthread_cond_t wake;
};

/* Transfers and the buffer's ring are used in turn, and given back in the same order. */
struct kvp_store_writer {
	struct kvp_lane lane;
	struct kvp_list queue; /* requests that it has not begun */
	struct kvp_list started; /* puts and deletes, to be applied in this order */
	struct kvp_list flushes;
	uint64_t nr_queued, queued_bytes; /* the puts in the queue, and their cost */
	uint64_t started_bytes;
	struct kvp_transfer *open; /* still being added to; its ticket is nr_issued */
	uint64_t nr_issued, nr_reaped;
	uint64_t flying_bytes;
	uint64_t ring_head, ring_tail;
	uint64_t end_offset; /* in the file, of what was last appended */
	bool is_idle; /* between jobs */
	int err; /* of any transfer, since kvp_store_drain() */
	pthread_cond_t wake;
};

struct kvp_store_notifier {
	struct kvp_list finished;
	struct kvp_list overdue;
	char lines[NR_LOG_LINES][LOG_LINE_BYTES];
	uint32_t nr_lines;
	pthread_cond_t wake;
};

/* For tests. Zero selects the default. */
struct kvp_store_tuning {
	uint32_t region_bytes; /* of a new store */
	/* Hears, under the lock, of each value that goes without having been ended by a request. */
	void (*dropped)(void *context, struct kvp_store *store, struct kvp_stored *entry,
			bool evicted);
	void *context;
};

struct kvp_store {
	struct kvp_store_config config;
	struct kvp_store_tuning tuning;
	struct kvp_medium *medium;
	pthread_t threads[3];
	uint32_t nr_threads;

	pthread_mutex_t lock;
	pthread_cond_t settled; /* nr_requests or memory_stale has reached zero */
	uint64_t nr_requests;
	bool stopping;
	int failure; /* of a commit. Nothing is written after one */
	struct kvp_store_stats stats;

	/* Requests that have not been applied. */
	struct kvp_index latest; /* by key */
	struct kvp_list invalidations;
	uint64_t nr_changes;

	struct kvp_index index;
	struct kvp_index spaces;
	struct kvp_store_space *last_space; /* of the newest entry, or NULL */
	struct kvp_ranking *ranking;
	struct kvp_list graveyard; /* ended entries without readers */
	uint64_t nr_ended; /* with readers or without */
	uint64_t nr_stale; /* live entries of invalidated namespaces */
	uint32_t next_swept; /* region */
	uint64_t used_bytes; /* of the capacity */

	struct kvp_disk_root root; /* as the next commit will write it */
	uint64_t dirty_ns; /* since when there has been something to commit, or 0 */
	struct kvp_region *regions;
	uint32_t nr_slots; /* in that table */
	uint32_t nr_regions; /* that may be used now; the file need not have them yet */
	uint32_t nr_used; /* among those */
	uint32_t first_free; /* none before it is */
	uint32_t next_sampled;
	uint32_t streams[KVP_NR_STREAMS]; /* the regions being filled */
	uint64_t full_ns; /* when the file system last refused space, or 0 */

	uint64_t limit_bytes; /* in effect */
	uint64_t asked_bytes; /* lower, until the writer can act on it */
	bool memory_stale; /* the limit or a wish has changed since the writer planned */
	bool has_lacked_memory; /* and logged that */
	uint64_t space_bytes;
	struct kvp_chunk *chunks; /* of cells, the newest first */
	uint64_t chunk_bytes;
	struct kvp_list free_cells;
	uint64_t nr_cells, nr_free_cells; /* the second includes those never used */

	struct kvp_store_reader reader;
	struct kvp_store_writer writer;
	struct kvp_store_notifier notifier;
};

static inline struct kvp_stored *kvp_piece_cell(struct kvp_piece *piece)
{
	return container_of(piece, struct kvp_stored, piece);
}

static inline struct kvp_stored *kvp_piece_entry(struct kvp_piece *piece)
{
	struct kvp_stored *cell = kvp_piece_cell(piece);

	return piece->kind == KVP_CELL_PIECE ? cell->owner : cell;
}

/* A live piece's part in its region's live_bytes. */
static inline uint32_t kvp_piece_weight(const struct kvp_piece *piece)
{
	return KVP_DISK_RECORD_BYTES + (kvp_disk_is_packed(piece->value_bytes) ?
						piece->len_bytes :
						kvp_round_up(piece->len_bytes, DISK_PAGE));
}

/* Links a piece in at the place that was taken for it. Inline, for the sake of recovery. */
static inline void kvp_store_attach(struct kvp_store *store, struct kvp_piece *piece,
				    struct kvp_place place)
{
	struct kvp_region *region = &store->regions[place.region];

	piece->region = place.region;
	piece->offset_bytes = place.offset_bytes;
	piece->len_bytes = place.len_bytes;
	piece->record = UNPAGED;
	kvp_list_add_tail(&region->pieces, &piece->link);
	region->live_bytes += kvp_piece_weight(piece);
}

static inline bool kvp_stored_is_visible(const struct kvp_stored *entry)
{
	return entry->piece.kind == KVP_CELL_LIVE && !entry->space->invalidated;
}

static inline struct kvp_store_req *kvp_store_req_of(struct kvp_list *link)
{
	return container_of(link, struct kvp_store_req, link);
}

/* Keeps the first failure. */
static inline void kvp_store_req_fail(struct kvp_store_req *req, int err, const char *cause)
{
	if (!req->work.err) {
		req->work.err = err;
		req->work.cause = cause;
	}
}

/* open.c. Takes over @medium, even if it fails. Without the lock. */
int kvp_store_open_on(const struct kvp_store_config *config, const struct kvp_store_tuning *tuning,
		      struct kvp_medium *medium, struct kvp_store **out);

/* recover.c. Waits. Indexes what the regions hold. */
int kvp_store_recover(struct kvp_store *store);

/* store.c */
void kvp_store_wait_until(struct kvp_store *store, pthread_cond_t *cond, uint64_t time_ns);
/* Refuses a put that cannot succeed, which then only ends the earlier value. */
void kvp_store_check_put(struct kvp_store *store, struct kvp_store_req *req, uint64_t len_bytes);

/* notify.c */
void *kvp_store_notify(void *store);
void kvp_store_finish(struct kvp_store *store, struct kvp_store_req *req);
__attribute__((format(printf, 2, 3))) void kvp_store_log(struct kvp_store *store,
							 const char *format, ...);
void kvp_store_deliver_log(struct kvp_store *store);

/* read.c */
void *kvp_store_read(void *store);
/* Takes a get whose entry or source is set and pinned. Drops the lock meanwhile. */
void kvp_store_begin_get(struct kvp_store *store, struct kvp_store_req *req);

/* write.c */
void *kvp_store_write(void *store);
/* Waits. Applies the started requests whose transfers have been reaped. */
void kvp_store_apply(struct kvp_store *store);

/* append.c. All wait, but for the first two. */
struct iovec kvp_store_scratch(struct kvp_store *store);
/* Whether a packed value may go at @offset, in a page that another has begun. */
bool kvp_store_can_pack(struct kvp_store *store, uint64_t offset, uint32_t len_bytes);
/* Makes that true of the page that was begun last. */
void kvp_store_keep_packing(struct kvp_store *store, uint32_t len_bytes);
/* Memory to fill at once, for the bytes at @offset: all of a packed value, or some pages. */
struct iovec kvp_store_append_copy(struct kvp_store *store, uint64_t offset, uint32_t len_bytes,
				   bool packed);
/* Up to MAX_TRANSFER_BYTES of whole pages, which must stay until their transfer is reaped. */
void kvp_store_append_pages(struct kvp_store *store, uint64_t offset, struct iovec pages);
/* Starts the open transfer: always, or if it is large enough to be worth it. */
void kvp_store_issue(struct kvp_store *store, bool always);
/* Takes back finished transfers, after waiting for one if asked. False if there were none. */
bool kvp_store_reap(struct kvp_store *store, bool wait);
/* Completes all transfers. Returns the first error since the last call. */
int kvp_store_drain(struct kvp_store *store);
/* One transfer by itself. @transfer is idle; the second call returns its result. */
void kvp_store_start_io(struct kvp_store *store, struct kvp_transfer *transfer, bool write,
			uint64_t offset, struct iovec pages);
int kvp_store_await_io(struct kvp_store *store, struct kvp_transfer *transfer);
int kvp_store_do_io(struct kvp_store *store, bool write, uint64_t offset, struct iovec pages);

/* commit.c. All but the first wait. */
void kvp_store_touch(struct kvp_store *store, struct kvp_region *region);
int kvp_store_sync(struct kvp_store *store);
/* Stops all writing, if @err is not 0, and returns the store's failure. */
int kvp_store_give_up(struct kvp_store *store, int err);
int kvp_store_write_root(struct kvp_store *store, unsigned int copy);
int kvp_store_commit(struct kvp_store *store);

/* regions.c */
uint32_t kvp_store_region_bytes(uint64_t size_bytes);
uint32_t kvp_store_file_regions(const struct kvp_store *store);
uint32_t kvp_store_reserve(const struct kvp_store *store);
uint64_t kvp_store_capacity(const struct kvp_store *store);
/* What a value takes of the capacity. */
uint64_t kvp_store_cost(const struct kvp_store *store, uint64_t value_bytes);
/* For payloads, if the region were to take one more piece. */
uint32_t kvp_store_room(const struct kvp_store *store, uint32_t region);
enum kvp_stream kvp_store_stream_for(const struct kvp_store *store, struct kvp_stamp stamp);
bool kvp_store_is_stream(const struct kvp_store *store, uint32_t region);
/* Resizes the table. The regions beyond @nr_slots must be free. */
int kvp_store_resize_table(struct kvp_store *store, uint32_t nr_slots);
void kvp_store_set_regions(struct kvp_store *store, uint32_t nr_regions);
/* Frees the regions that S2 allows. */
void kvp_store_release_regions(struct kvp_store *store);
/* Waits. Sets the file's length. */
int kvp_store_resize_file(struct kvp_store *store, uint64_t len_bytes);
/* Waits. By one region. If that is refused, the store lives within what it has. */
int kvp_store_grow(struct kvp_store *store);
/* Whether it is time to ask again for the space that the file system refused. */
bool kvp_store_may_grow(const struct kvp_store *store);
/* Waits. Takes room for @len_bytes, or for some pages of them. -EAGAIN: clean first. */
int kvp_store_place(struct kvp_store *store, enum kvp_stream stream, uint32_t len_bytes,
		    bool packed, struct kvp_place *out);
/* Undoes kvp_store_attach(). */
void kvp_store_detach(struct kvp_store *store, struct kvp_piece *piece);

/* clean.c. Both wait. */
/* Frees a region beyond the reserve. */
int kvp_store_reclaim(struct kvp_store *store);
/* Empties the regions from @nr_regions on, and cuts them off the file. */
void kvp_store_shrink(struct kvp_store *store, uint32_t nr_regions);

/* entries.c */
/* The key's indexed entry, visible or not. */
struct kvp_stored *kvp_store_find(struct kvp_store *store, const struct kvp_key *key);
struct kvp_store_space *kvp_store_find_space(struct kvp_store *store,
					     const struct kvp_space_id *id);
/* These two need a free cell. The first returns NULL if the system refuses memory. */
struct kvp_stored *kvp_store_new_entry(struct kvp_store *store, const struct kvp_space_id *id,
				       const struct kvp_key *key, uint32_t value_bytes);
struct kvp_piece *kvp_store_new_piece(struct kvp_store *store, struct kvp_stored *entry);
/* Counts an entry, which has been indexed and ranked, as live. */
void kvp_store_enliven(struct kvp_store *store, struct kvp_stored *entry);
void kvp_store_end(struct kvp_store *store, struct kvp_stored *entry);
/* Ends it for a reason of our own: for room if @evicted, or else for damage. */
void kvp_store_drop(struct kvp_store *store, struct kvp_stored *entry, bool evicted);
void kvp_store_unpin(struct kvp_store *store, struct kvp_stored *entry);
void kvp_store_bury(struct kvp_store *store);
/* Ends the stale entries of the next region. */
void kvp_store_sweep(struct kvp_store *store);
/* Waits. That, and buries them. */
void kvp_store_sweep_and_pause(struct kvp_store *store);
/* Ends some stale entries, or else the one that is worth least. False if there is none. */
bool kvp_store_evict(struct kvp_store *store);
/* Evicts until @cost_bytes more would be within the capacity. */
void kvp_store_trim(struct kvp_store *store, uint64_t cost_bytes);

/* cells.c */
/* Adds a chunk of at most @len_bytes. It is empty if that is too little, or the system refuses. */
struct iovec kvp_store_add_cells(struct kvp_store *store, uint32_t len_bytes);
struct kvp_stored *kvp_store_take_cell(struct kvp_store *store);
void kvp_store_free_cell(struct kvp_store *store, struct kvp_stored *cell);
/* Gives back at most @len_bytes, rounded up, if cells are free. No put may be under way. */
bool kvp_store_shed_cells(struct kvp_store *store, uint64_t len_bytes);
void kvp_store_free_chunks(struct kvp_store *store);

/* memory.c */
uint64_t kvp_store_memory(const struct kvp_store *store);
/* What it may still allocate. */
uint64_t kvp_store_spare(const struct kvp_store *store);
/* The regions that its size and its memory allow. */
uint32_t kvp_store_max_regions(const struct kvp_store *store);
/* Resizes @index for @nr_entries, if there is memory to spare. */
void kvp_store_fit_buckets(struct kvp_store *store, struct kvp_index *index, uint64_t nr_entries);
/* Waits. Grows or evicts until so many cells are free. */
int kvp_store_need_cells(struct kvp_store *store, uint32_t nr_cells);
bool kvp_store_is_cramped(const struct kvp_store *store);
/* Waits. Evicts until it is not cramped. No put may be under way, here or in the next. */
void kvp_store_fit_index(struct kvp_store *store);
/* Waits. Divides the limit anew, and gets within it. */
void kvp_store_fit_memory(struct kvp_store *store);
void kvp_store_plan_lanes(struct kvp_store *store);
void kvp_store_want_buffer(struct kvp_store *store, struct kvp_lane *lane);
bool kvp_lane_is_planned(const struct kvp_lane *lane);
/* The lane is idle. If the system refuses, it stays as it is, and that becomes the plan. */
void kvp_lane_resize(struct kvp_lane *lane);
void kvp_lane_free(struct kvp_lane *lane);

#endif
