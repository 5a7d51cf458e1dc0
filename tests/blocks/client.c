/* client.c - a pager with a folder of its own and a namespace, and values to use it with. */
#include "tests/blocks/client.h"

#include <limits.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "pager/values/values.h"
#include "tests/blocks/recount.h"
#include "tests/support/daemon.h"

#define DEVICE_BYTES (8 * MIB)
/* A range is put and got in batches of about this much. */
#define PARCEL_BYTES MIB

static char store_path[PATH_MAX];
static struct test_daemon own_daemon;

static void make_folder(void)
{
	char dir[PATH_MAX / 2];

	snprintf(dir, sizeof(dir), "%s/blocks-XXXXXX", test_dir());
	require(mkdtemp(dir) && !setenv("KVP_TEST_DIR", dir, 1));
	snprintf(store_path, sizeof(store_path), "%s/" KVP_STORE_FILE, dir);
}

static void remove_folder(void)
{
	if (own_daemon.pid)
		daemon_finish(&own_daemon);
	unlink(store_path);
	require(!rmdir(test_dir()));
}

TCase *client_case(Suite *suite, const char *name)
{
	TCase *tcase = test_case(suite, name);

	tcase_add_checked_fixture(tcase, make_folder, remove_folder);
	return tcase;
}

void add_everywhere(TCase *tcase, const TTest *test)
{
	tcase_add_loop_test(tcase, test, 0, NR_PLACES);
}

void add_with_store(TCase *tcase, const TTest *test)
{
	tcase_add_loop_test(tcase, test, 0, PLACE_RAM_ONLY);
}

void add_with_daemon(TCase *tcase, const TTest *test)
{
	tcase_add_loop_test(tcase, test, PLACE_DAEMON, PLACE_DAEMON + 1);
}

void add_heavy(TCase *tcase, const TTest *test, enum place end)
{
	tcase_add_loop_test(tcase, test, 0, IS_SANITIZED ? 1 : end);
}

static struct rig *attach_to_daemon(uint64_t ram_bytes)
{
	const struct kvp_config config =
		KVP_INIT(kvp_config, .ram_bytes = ram_bytes, .daemon = own_daemon.socket,
			 .daemon_deadline_ns = UINT64_MAX);
	struct rig *rig = test_alloc(0, sizeof(*rig));

	daemon_prepare(&own_daemon, NULL);
	daemon_start(&own_daemon, "--ram 128M");
	require_ok(kvp_pager_open(&config, &rig->pager));
	return rig;
}

struct client client_open_bare(enum place place, uint64_t ram_bytes, uint64_t store_bytes)
{
	struct client client = { .place = place,
				 .ram_bytes = ram_bytes,
				 .store_bytes = store_bytes };
	uint64_t disk_bytes = place == PLACE_RAM_ONLY ? RIG_NO_DISK : 2 * store_bytes;

	if (place == PLACE_DAEMON)
		client.rig = attach_to_daemon(ram_bytes);
	else if (place == PLACE_DEVICE)
		client.rig = rig_open_tiers(RIG_DEFERRED, DEVICE_BYTES, ram_bytes, disk_bytes);
	else
		client.rig = rig_open(place == PLACE_THREADS ? RIG_CPU_THREAD_IO : RIG_CPU,
				      ram_bytes, disk_bytes);
	client.pager = client.rig->pager;
	return client;
}

struct client client_open(enum place place, uint64_t ram_bytes, uint64_t store_bytes)
{
	struct client client = client_open_bare(place, ram_bytes, store_bytes);

	client.space = client_space(&client, "");
	return client;
}

struct kvp_namespace *client_space(const struct client *client, const char *tenant)
{
	struct kvp_namespace_desc desc = KVP_INIT(kvp_namespace_desc, .weights = { "weights", 7 },
						  .tenant = { tenant, strlen(tenant) });
	struct kvp_namespace *space;

	require_ok(kvp_namespace_open(client->pager, &desc, &space));
	return space;
}

void client_close(struct client *client)
{
	recount_values(client->pager);
	require(client_stats(client).resident_bytes <= client_stats(client).budget_bytes);
	rig_close(client->rig);
}

void client_restart(struct client *client)
{
	client_close(client);
	*client = client_open(client->place, client->ram_bytes, client->store_bytes);
}

void client_empty_ram(struct client *client)
{
	pthread_mutex_lock(&client->pager->lock);
	while (client->pager->cache->nr_writing)
		kvp_pager_sleep(client->pager);
	kvp_cache_clear(client->pager);
	pthread_mutex_unlock(&client->pager->lock);
}

struct kvp_stats client_stats(const struct client *client)
{
	return rig_tier_stats(client->rig);
}

int client_store_fd(void)
{
	struct stat file, opened;

	require(!stat(store_path, &file));
	for (int fd = 0;; fd++) {
		require(fd < 1024);
		if (!fstat(fd, &opened) && opened.st_dev == file.st_dev &&
		    opened.st_ino == file.st_ino)
			return fd;
	}
}

struct kvp_block_queue *client_launch(const struct client *client, struct kvp_block_batch *batch)
{
	struct kvp_block_queue *queue;

	require_ok(kvp_block_queue_create(client->pager, &queue));
	require_ok(kvp_block_queue_submit(queue, batch));
	pthread_mutex_lock(&client->pager->lock);
	kvp_values_drain(client->pager);
	pthread_mutex_unlock(&client->pager->lock);
	return queue;
}

void client_land(struct kvp_block_queue *queue)
{
	struct kvp_block_batch *batch;

	require(kvp_block_queue_reap(queue, &batch, 1, -1) == 1);
	kvp_block_queue_free(queue);
}

/* These touch only their own thread's memory, and would take most of a sanitizer's time. */
#define UNWATCHED __attribute__((no_sanitize("thread", "address", "undefined")))
#define WORD_STEP UINT64_C(0x9e3779b97f4a7c15)

static uint64_t first_word(uint64_t key, uint32_t version)
{
	return kvp_mix64(kvp_mix64(key) + version);
}

UNWATCHED void pattern_fill(void *data, uint64_t len_bytes, uint64_t key, uint32_t version)
{
	uint64_t word = first_word(key, version), at = 0;

	for (; at + sizeof(word) <= len_bytes; at += sizeof(word), word += WORD_STEP)
		__builtin_memcpy((char *)data + at, &word, sizeof(word));
	for (; at < len_bytes; at++, word >>= 8)
		((uint8_t *)data)[at] = (uint8_t)word;
}

UNWATCHED bool pattern_is(const void *data, uint64_t len_bytes, uint64_t key, uint32_t version)
{
	uint64_t word = first_word(key, version), at = 0, differences = 0, found;

	for (; at + sizeof(word) <= len_bytes; at += sizeof(word), word += WORD_STEP) {
		__builtin_memcpy(&found, (const char *)data + at, sizeof(word));
		differences |= found ^ word;
	}
	for (; at < len_bytes; at++, word >>= 8)
		differences |= ((const uint8_t *)data)[at] ^ (uint8_t)word;
	return !differences;
}

struct parcel *parcel_create(struct kvp_namespace *space, enum kvp_block_op op, uint64_t first_key,
			     uint32_t nr_items, uint64_t len_bytes)
{
	struct parcel *parcel = test_alloc(0, sizeof(*parcel));
	struct kvp_block_item *items = test_alloc(nr_items, sizeof(*items));

	parcel->keys = test_alloc(nr_items, sizeof(*parcel->keys));
	parcel->segments = test_alloc(nr_items, sizeof(*parcel->segments));
	parcel->data = aligned_alloc(4 * KIB, kvp_round_up(nr_items * len_bytes + 1, 4 * KIB));
	require(parcel->data);
	parcel->len_bytes = len_bytes;
	for (uint32_t i = 0; i < nr_items; i++) {
		parcel->keys[i] = first_key + i;
		parcel->segments[i] =
			(struct kvp_segment){ parcel->data + i * len_bytes, len_bytes };
		items[i] = (struct kvp_block_item)KVP_INIT(
			kvp_block_item, .status = 1, .key = { &parcel->keys[i], sizeof(uint64_t) },
			.segments = &parcel->segments[i], .nr_segments = 1);
	}
	parcel->batch = (struct kvp_block_batch)KVP_INIT(kvp_block_batch, .op = op, .space = space,
							 .items = items, .nr_items = nr_items,
							 .context = parcel);
	return parcel;
}

void parcel_free(struct parcel *parcel)
{
	free(parcel->batch.items);
	free(parcel->keys);
	free(parcel->segments);
	free(parcel->data);
	free(parcel);
}

struct parcel *parcel_fill(struct parcel *parcel, uint32_t version)
{
	for (uint32_t i = 0; i < parcel->batch.nr_items; i++)
		pattern_fill(parcel->segments[i].data, parcel->len_bytes, parcel->keys[i], version);
	return parcel;
}

uint32_t parcel_check(const struct parcel *parcel, uint32_t version)
{
	uint32_t nr_hits = 0, nr_leading = 0;

	for (uint32_t i = 0; i < parcel->batch.nr_items; i++) {
		const struct kvp_block_item *item = &parcel->batch.items[i];

		if (item->status == -ENOENT)
			continue;
		require_msg(!item->status && item->value_bytes == parcel->len_bytes &&
				    pattern_is(parcel->segments[i].data, parcel->len_bytes,
					       parcel->keys[i], version),
			    "key %llu: status %d, %llu bytes, not version %u",
			    (unsigned long long)parcel->keys[i], item->status,
			    (unsigned long long)item->value_bytes, version);
		nr_leading += nr_hits++ == i;
	}
	require(parcel->batch.nr_leading == nr_leading);
	return nr_hits;
}

static int run_one(struct parcel *parcel, uint32_t flags)
{
	parcel->batch.flags = flags;
	require_ok(kvp_blocks_run(&parcel->batch));
	return parcel->batch.items->status;
}

int put_one(struct kvp_namespace *space, uint32_t flags, uint64_t key, uint32_t version,
	    uint64_t len_bytes)
{
	struct parcel *parcel = parcel_create(space, KVP_BLOCK_PUT, key, 1, len_bytes);
	int status = run_one(parcel_fill(parcel, version), flags);

	parcel_free(parcel);
	return status;
}

int get_one(struct kvp_namespace *space, uint32_t flags, uint64_t key, uint32_t version,
	    uint64_t len_bytes)
{
	return get_range(space, flags, key, 1, version, len_bytes) ? 0 : -ENOENT;
}

void delete_one(struct kvp_namespace *space, uint64_t key)
{
	struct parcel *parcel = parcel_create(space, KVP_BLOCK_DELETE, key, 1, 0);

	require(!run_one(parcel, 0));
	parcel_free(parcel);
}

uint64_t probe_one(struct kvp_namespace *space, uint64_t key)
{
	struct parcel *parcel = parcel_create(space, KVP_BLOCK_PROBE, key, 1, 0);
	int status = run_one(parcel, 0);
	uint64_t len_bytes = parcel->batch.items->value_bytes;

	require(status == (len_bytes ? 0 : -ENOENT));
	parcel_free(parcel);
	return len_bytes;
}

static uint32_t parcel_items(uint32_t nr_left, uint64_t len_bytes)
{
	return kvp_clamp(PARCEL_BYTES / (len_bytes + 128), 1, nr_left);
}

void put_range(struct kvp_namespace *space, uint32_t flags, uint64_t first_key, uint32_t nr_items,
	       uint32_t version, uint64_t len_bytes)
{
	for (uint32_t done = 0, count; done < nr_items; done += count) {
		struct parcel *parcel;

		count = parcel_items(nr_items - done, len_bytes);
		parcel = parcel_create(space, KVP_BLOCK_PUT, first_key + done, count, len_bytes);
		run_one(parcel_fill(parcel, version), flags);
		require_msg(parcel->batch.nr_leading == count, "a put gave %d",
			    parcel->batch.items[parcel->batch.nr_leading].status);
		parcel_free(parcel);
	}
}

uint32_t get_range(struct kvp_namespace *space, uint32_t flags, uint64_t first_key,
		   uint32_t nr_items, uint32_t version, uint64_t len_bytes)
{
	uint32_t nr_hits = 0;

	for (uint32_t done = 0, count; done < nr_items; done += count) {
		struct parcel *parcel;

		count = parcel_items(nr_items - done, len_bytes);
		parcel = parcel_create(space, KVP_BLOCK_GET, first_key + done, count, len_bytes);
		/* The allocator may hand back a buffer that has the very value. */
		parcel_fill(parcel, ~version);
		run_one(parcel, flags);
		nr_hits += parcel_check(parcel, version);
		parcel_free(parcel);
	}
	return nr_hits;
}
