/* shelf.h - a store under test, and values whose every byte follows from a few numbers. */
#ifndef KVP_TESTS_STORE_SHELF_H
#define KVP_TESTS_STORE_SHELF_H

#include <limits.h>
#include <semaphore.h>

#include "blockstore/store/internal.h"
#include "tests/store/disk.h"
#include "tests/support/test.h"

/* Key n is in namespace n % NR_SPACES. */
#define NR_SPACES 4

enum backing {
	ON_URING,
	ON_THREADS,
	IN_MEMORY,
	NR_BACKINGS,
};

struct value {
	uint32_t id; /* of its key */
	uint32_t version;
	uint32_t len_bytes;
};

/* A request with its memory. */
struct call {
	struct kvp_store_req req;
	struct iovec whole;
	sem_t done, overdue;
	int err;
	char message[KVP_MESSAGE_BYTES];
};

struct shelf {
	struct kvp_store_config config; /* may be changed between openings */
	struct kvp_store_tuning tuning;
	struct disk *disk; /* NULL for a file */
	struct kvp_store *store;
	uint32_t clock; /* stamps puts */
	char dir[PATH_MAX / 2], path[PATH_MAX];
	pthread_mutex_t log_lock;
	char log[4096];
};

struct kvp_key key_of(uint32_t id);
struct kvp_space_id space_of(uint32_t id);
void value_write(struct value value, void *data);
bool value_matches(struct value value, const void *data);

/* Not yet open. Where io_uring is refused, ON_URING gets threads. */
struct shelf *shelf_create(enum backing backing, uint64_t size_bytes);
struct shelf *shelf_start(enum backing backing, uint64_t size_bytes); /* and opens it */
int shelf_open(struct shelf *shelf);
int shelf_close(struct shelf *shelf);
void shelf_reopen(struct shelf *shelf);
/* In memory: cuts the power, and opens what is left. */
void shelf_crash(struct shelf *shelf);
void shelf_destroy(struct shelf *shelf);
struct kvp_store_stats shelf_stats(struct shelf *shelf);
/* Waits a while for a line with @text. */
bool shelf_has_logged(struct shelf *shelf, const char *text);
/* Recounts the store's state against its invariants. No request may be under way. */
void shelf_validate(struct shelf *shelf);

/* With aligned memory for @value, which it holds if this is a put. */
struct call *call_create(enum kvp_store_op op, struct value value);
struct call *call_submit(struct shelf *shelf, struct call *call);
/* Leaves the call's message as this thread's. */
int call_wait(struct call *call);
int call_finish(struct call *call); /* waits, and frees it */
void call_free(struct call *call);

int shelf_do(struct shelf *shelf, enum kvp_store_op op, uint32_t id);
int shelf_put(struct shelf *shelf, struct value value);
/* Fails the test if it reads anything but @value. */
int shelf_get(struct shelf *shelf, struct value value);
uint64_t shelf_probe(struct shelf *shelf, uint32_t id);

/* For @count keys from first.id on, many at a time. The second returns how many are there. */
void shelf_put_many(struct shelf *shelf, struct value first, uint32_t count);
uint32_t shelf_count(struct shelf *shelf, struct value first, uint32_t count);

#endif
