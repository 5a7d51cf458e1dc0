/*
 * store.h - a persistent, bounded, crash-safe map from keys to values.
 *
 * A read gives the bytes that were stored under its key, or a miss. Requests take
 * effect in the order of their submission: a get or probe sees every earlier put,
 * delete and invalidation, finished or not, and never a value that one of them ended.
 *
 * Any thread may call anything. Only opening, closing and kvp_store_limit_memory()
 * wait. No callback runs inside a call or under the store's lock, so a caller may
 * hold a lock of its own that the callbacks take.
 */
#ifndef KVP_BLOCKSTORE_STORE_STORE_H
#define KVP_BLOCKSTORE_STORE_STORE_H

#include <sys/uio.h>

#include "base/list.h"
#include "blockstore/index.h"
#include "blockstore/io.h"
#include "blockstore/reuse/learner.h"

#define KVP_STORE_FILE "kvpager.store"
#define KVP_STORE_MAX_VALUE_BYTES (256 * MIB)
#define KVP_STORE_MIN_BYTES MIB
#define KVP_STORE_MIN_MEMORY_BYTES (128 * KIB)
/* Segments that start and end on such a boundary need no copy; only the last may end off one. */
#define KVP_STORE_ALIGN_BYTES 4096

struct kvp_store;
struct kvp_stored;

struct kvp_store_config {
	const char *dir; /* created if it is missing */
	/* The file never passes it. 0: an existing store keeps its size; a new one gets the next.
	 */
	uint64_t size_bytes;
	uint64_t default_bytes;
	uint64_t memory_bytes; /* as for kvp_store_limit_memory() */
	uint64_t deadline_ns; /* for a get that is bounced or has overdue(). 0: none */
	struct kvp_io *io; /* outlives the store */
	const struct kvp_forecast *forecast; /* likewise. NULL: the oldest go first */
	/* Optional. Hears of damage, faults and fallbacks; a callback, but also run by opening. */
	void (*log)(void *context, const char *message);
	void *log_context;
};

/*
 * -EBUSY if it is open elsewhere; -EEXIST if the file is not ours; -ENOTSUP if it is too new;
 * -EBADMSG if both its superblocks are damaged. What does not fit its limits is evicted for good.
 */
int kvp_store_open(const struct kvp_store_config *config, struct kvp_store **out);

/* Completes all requests and flushes first. Returns the flush's error. */
int kvp_store_close(struct kvp_store *store);

enum kvp_store_op {
	/* -ENOENT; -EIO and -ETIMEDOUT are misses too; -ERANGE if the segments are too short. */
	KVP_STORE_GET,
	/* Ends an earlier value even if it fails. -EFBIG if the store is too small for it. */
	KVP_STORE_PUT,
	KVP_STORE_DELETE, /* 0 whether or not it was there */
	KVP_STORE_INVALIDATE, /* deletes all of a namespace, in constant time */
	KVP_STORE_FLUSH, /* makes all earlier requests durable, or fails */
};

/* The key names this content and no other, so a put of one that is there writes nothing. */
#define KVP_STORE_IMMUTABLE (1u << 0)
/* The disk never gets the segments, so that a get can end at its deadline. */
#define KVP_STORE_BOUNCE (1u << 1)

/* A place in a request's segments. */
struct kvp_store_cursor {
	const struct iovec *segment;
	size_t offset_bytes;
};

/* What the store notes in a request, so that taking one needs no memory. */
struct kvp_store_work {
	struct kvp_list second_link; /* among the invalidations, or the overdue gets */
	struct kvp_stored *entry;
	const char *cause; /* of err */
	int err;
	uint32_t len_bytes; /* of the value. 0 for a change that leaves none */
	union {
		struct {
			struct kvp_index_node node;
			uint64_t order;
			uint64_t first_ticket, end_ticket; /* its transfers */
			uint32_t nr_readers;
			bool is_latest; /* of its key, and so indexed */
			bool follows; /* a change that may not have been applied */
		} change;
		struct {
			struct kvp_store_req *source; /* a put that has not been applied */
			struct kvp_store_cursor cursor;
			uint64_t deadline_ns;
			uint64_t checksum;
			uint32_t started_bytes;
			uint32_t nr_transfers;
		} get;
	};
};

struct kvp_store_req {
	enum kvp_store_op op;
	uint32_t flags;
	struct kvp_space_id space;
	struct kvp_key key;
	struct kvp_stamp stamp; /* of a put */
	const struct iovec *segments; /* of any number, length and alignment */
	uint32_t nr_segments;
	uint64_t value_bytes; /* set by a get that gives 0 or -ERANGE */

	/* Hands @req back, on a thread of the store's whose error message says why it failed. */
	void (*done)(struct kvp_store_req *req, int err);
	/* Optional. A get's deadline has passed while the disk has its segments. done() follows. */
	void (*overdue)(struct kvp_store_req *req);

	/* The store's. */
	struct kvp_list link;
	struct kvp_store_work work;
};

/* Never blocks or fails. The store owns @req and its segments until done(). */
void kvp_store_submit(struct kvp_store *store, struct kvp_store_req *req);

/* The length of the key's value, or 0 if it has none. Gives it @stamp, unless that is NULL. */
uint64_t kvp_store_probe(struct kvp_store *store, const struct kvp_key *key,
			 const struct kvp_stamp *stamp);

/*
 * Bounds all that it allocates: index and buffers. It evicts rather than pass that,
 * and returns once it is within. Raising the limit never waits.
 */
void kvp_store_limit_memory(struct kvp_store *store, uint64_t memory_bytes);

/* The limit under which it would go on for a good while without evicting for memory. Cheap. */
uint64_t kvp_store_ideal_memory(struct kvp_store *store);

struct kvp_store_stats {
	uint64_t size_bytes; /* the limit */
	uint64_t file_bytes;
	uint64_t capacity_bytes; /* the most that values may take */
	uint64_t value_bytes;
	uint64_t nr_values;
	uint64_t memory_bytes;

	/* Since it was opened. */
	uint64_t put_bytes; /* of the values that puts had written */
	uint64_t written_bytes; /* all that went to the disk */
	uint64_t read_bytes;
	uint64_t evictions;
	uint64_t checksum_errors;
	uint64_t io_errors;
	uint64_t timeouts;
};

void kvp_store_stats(struct kvp_store *store, struct kvp_store_stats *out);

#endif
