/*
 * client.h - a pager with a folder of its own and a namespace, and values to use it with.
 *
 * A value's bytes are a function of its key and its version, so that no other can pass for it.
 */
#ifndef KVP_TESTS_BLOCKS_CLIENT_H
#define KVP_TESTS_BLOCKS_CLIENT_H

#include "tests/support/rig.h"

/* The loop index of a test that was added with add_everywhere(). */
enum place {
	PLACE_URING,
	PLACE_THREADS,
	PLACE_DEVICE,
	PLACE_RAM_ONLY,
	NR_PLACES,
	PLACE_DAEMON, /* one without a disk; see add_with_daemon() */
};

struct client {
	struct rig *rig;
	struct kvp_pager *pager;
	struct kvp_namespace *space;
	enum place place;
	uint64_t ram_bytes;
	uint64_t store_bytes;
};

static inline bool has_store(const struct client *client)
{
	return client->place < PLACE_RAM_ONLY;
}

/* A case whose tests each get a new folder, which is removed after them. */
TCase *client_case(Suite *suite, const char *name);
void add_everywhere(TCase *tcase, const TTest *test);
void add_with_store(TCase *tcase, const TTest *test);
void add_with_daemon(TCase *tcase, const TTest *test);
/* For the places before @end or, under a sanitizer, for the first alone. */
void add_heavy(TCase *tcase, const TTest *test, enum place end);

/* Without a namespace, and so with no store open. @store_bytes is ignored in PLACE_RAM_ONLY. */
struct client client_open_bare(enum place place, uint64_t ram_bytes, uint64_t store_bytes);
struct client client_open(enum place place, uint64_t ram_bytes, uint64_t store_bytes);
struct kvp_namespace *client_space(const struct client *client, const char *tenant);
/* Validates first. */
void client_close(struct client *client);
void client_restart(struct client *client);

/* Waits for the writes behind, and evicts all from RAM. */
void client_empty_ram(struct client *client);
struct kvp_stats client_stats(const struct client *client);
/* The store's own descriptor of its file. */
int client_store_fd(void);

/* Submits a batch to a queue of its own, and waits until its items have taken effect. */
struct kvp_block_queue *client_launch(const struct client *client, struct kvp_block_batch *batch);
/* Reaps it, and frees the queue. */
void client_land(struct kvp_block_queue *queue);

void pattern_fill(void *data, uint64_t len_bytes, uint64_t key, uint32_t version);
bool pattern_is(const void *data, uint64_t len_bytes, uint64_t key, uint32_t version);

/* These give the item's status. */
int put_one(struct kvp_namespace *space, uint32_t flags, uint64_t key, uint32_t version,
	    uint64_t len_bytes);
/* Fails the test if there is a value, and it is not that one. */
int get_one(struct kvp_namespace *space, uint32_t flags, uint64_t key, uint32_t version,
	    uint64_t len_bytes);
void delete_one(struct kvp_namespace *space, uint64_t key);
/* The value's length, or 0. */
uint64_t probe_one(struct kvp_namespace *space, uint64_t key);

/* A batch of the consecutive keys from @first_key, each with a buffer of its own. */
struct parcel {
	struct kvp_block_batch batch;
	uint64_t *keys;
	struct kvp_segment *segments;
	char *data; /* aligned to 4 KiB */
	uint64_t len_bytes;
};

struct parcel *parcel_create(struct kvp_namespace *space, enum kvp_block_op op, uint64_t first_key,
			     uint32_t nr_items, uint64_t len_bytes);
void parcel_free(struct parcel *parcel);
struct parcel *parcel_fill(struct parcel *parcel, uint32_t version);
/* Each item has that version or is a miss. Returns how many have it. */
uint32_t parcel_check(const struct parcel *parcel, uint32_t version);

/* Every put must be accepted. */
void put_range(struct kvp_namespace *space, uint32_t flags, uint64_t first_key, uint32_t nr_items,
	       uint32_t version, uint64_t len_bytes);
/* Returns the hits. */
uint32_t get_range(struct kvp_namespace *space, uint32_t flags, uint64_t first_key,
		   uint32_t nr_items, uint32_t version, uint64_t len_bytes);

#endif
