/* store_client.c - keep a number of direct gets or puts under way in a block queue. */
#include "tools/bench/store_client.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/error.h"
#include "base/random.h"
#include "base/util.h"
#include "blockstore/file.h"
#include "blockstore/store/store.h"
#include "tools/bench/memory.h"
#include "tools/load/interrupt.h"

#define NR_BATCHES 8
/* Half of it indexes a million blocks with room to spare. Little else is touched. */
#define RAM_BYTES (2 * GIB)

/* Batch b has the b-th run of items. Item i has key, segment and buffer i. */
struct kvp_store_client_requests {
	struct kvp_block_batch batches[NR_BATCHES];
	struct kvp_block_item items[KVP_STORE_CLIENT_MAX_DEPTH];
	struct kvp_segment segments[KVP_STORE_CLIENT_MAX_DEPTH];
	uint64_t keys[KVP_STORE_CLIENT_MAX_DEPTH];
};

struct transfer {
	struct kvp_store_client *client;
	const uint32_t *numbers; /* NULL for puts */
	uint64_t nr_blocks, nr_started;
	uint32_t batch_items;
	uint32_t nr_busy;
	struct kvp_first_error failure;
};

static int make_folder(struct kvp_store_client *client, const char *parent_dir)
{
	int err = kvp_file_make_folder(parent_dir);

	snprintf(client->dir, sizeof(client->dir), "%s/kvpager-bench-XXXXXX", parent_dir);
	if (!err && !mkdtemp(client->dir))
		err = -errno;
	if (!err)
		return 0;
	client->dir[0] = '\0';
	return kvp_fail(err, "cannot create a folder in \"%.300s\": %s", parent_dir,
			kvp_strerror(err));
}

/* Random bytes, which nothing under the file system can compress or skip. */
static int make_buffers(struct kvp_store_client *client)
{
	uint64_t len_bytes = kvp_round_up((uint64_t)client->depth * client->block_bytes, 2 * MIB);
	uint64_t *words = kvp_huge_alloc(len_bytes), seed = 1;

	client->buffers = (char *)words;
	client->requests = calloc(1, sizeof(*client->requests));
	if (!words || !client->requests)
		return kvp_fail(-ENOMEM, "out of memory for %u blocks", client->depth);
	for (uint64_t i = 0; i < len_bytes / sizeof(*words); i++)
		words[i] = kvp_random(&seed);
	return 0;
}

int kvp_store_client_open(struct kvp_store_client *client, const char *parent_dir,
			  uint64_t store_bytes, uint32_t block_bytes, uint32_t depth)
{
	struct kvp_config config = KVP_INIT(kvp_config, .ram_bytes = RAM_BYTES,
					    .disk_dir = client->dir, .store_bytes = store_bytes);
	struct kvp_namespace_desc desc = KVP_INIT(kvp_namespace_desc, .weights = { "bench", 5 });
	int err;

	*client = (struct kvp_store_client){ .block_bytes = block_bytes, .depth = depth };
	kvp_interrupts_catch();
	err = make_folder(client, parent_dir);
	if (!err)
		err = make_buffers(client);
	if (!err)
		err = kvp_pager_open(&config, &client->pager);
	if (!err)
		err = kvp_namespace_open(client->pager, &desc, &client->space);
	return err ? err : kvp_block_queue_create(client->pager, &client->queue);
}

void kvp_store_client_close(struct kvp_store_client *client)
{
	char path[PATH_MAX + sizeof(KVP_STORE_FILE)];

	kvp_block_queue_free(client->queue);
	kvp_namespace_close(client->space);
	kvp_pager_close(client->pager);
	free(client->requests);
	free(client->buffers);
	if (!client->dir[0])
		return;
	snprintf(path, sizeof(path), "%s/" KVP_STORE_FILE, client->dir);
	unlink(path);
	rmdir(client->dir);
}

/* A value begins with its key. A get's buffer begins with something else. */
static void prepare_item(struct transfer *transfer, uint32_t index)
{
	struct kvp_store_client *client = transfer->client;
	struct kvp_store_client_requests *requests = client->requests;
	uint64_t *buffer = (void *)(client->buffers + (uint64_t)index * client->block_bytes);
	uint64_t *key = &requests->keys[index];

	*key = transfer->numbers ? transfer->numbers[transfer->nr_started] : client->nr_put++;
	*buffer = transfer->numbers ? ~*key : *key;
	requests->segments[index] = (struct kvp_segment){ buffer, client->block_bytes };
	requests->items[index] = (struct kvp_block_item)KVP_INIT(
		kvp_block_item, .key = { key, sizeof(*key) },
		.segments = &requests->segments[index], .nr_segments = 1);
	transfer->nr_started++;
}

static void start_batch(struct transfer *transfer, struct kvp_block_batch *batch)
{
	struct kvp_store_client *client = transfer->client;
	uint32_t first = (batch - client->requests->batches) * transfer->batch_items;
	uint32_t nr_items =
		kvp_min(transfer->batch_items, transfer->nr_blocks - transfer->nr_started);
	int err;

	if (!nr_items || transfer->failure.err)
		return;
	for (uint32_t i = 0; i < nr_items; i++)
		prepare_item(transfer, first + i);
	*batch = (struct kvp_block_batch)KVP_INIT(
		kvp_block_batch, .op = transfer->numbers ? KVP_BLOCK_GET : KVP_BLOCK_PUT,
		.flags = KVP_BLOCKS_DIRECT, .space = client->space,
		.items = &client->requests->items[first], .nr_items = nr_items);
	err = kvp_block_queue_submit(client->queue, batch);
	kvp_first_error_note(&transfer->failure, err);
	transfer->nr_busy += !err;
}

static int check_batch(const struct kvp_block_batch *batch)
{
	for (const struct kvp_block_item *item = batch->items;
	     item < batch->items + batch->nr_items; item++) {
		uint64_t key = *(const uint64_t *)item->key.data;

		if (item->status)
			return kvp_fail(item->status, "the %s of block %" PRIu64 " failed: %s",
					batch->op == KVP_BLOCK_GET ? "get" : "put", key,
					item->status == -ENOENT ? "it is not in the store" :
								  kvp_strerror(item->status));
		if (*(const uint64_t *)item->segments->data != key)
			return kvp_fail(-EIO, "block %" PRIu64 " has another's bytes", key);
	}
	return kvp_bench_check_interrupt();
}

static int run(struct kvp_store_client *client, const uint32_t *numbers, uint64_t nr_blocks)
{
	uint32_t nr_batches = kvp_clamp(client->depth, 1, NR_BATCHES);
	struct transfer transfer = { client, numbers, nr_blocks,
				     .batch_items = client->depth / nr_batches };
	struct kvp_block_batch *done[NR_BATCHES];

	for (uint32_t i = 0; i < nr_batches; i++)
		start_batch(&transfer, &client->requests->batches[i]);
	while (transfer.nr_busy) {
		int nr_done = kvp_block_queue_reap(client->queue, done, NR_BATCHES, -1);

		if (nr_done < 0)
			return nr_done;
		transfer.nr_busy -= nr_done;
		for (int i = 0; i < nr_done; i++) {
			kvp_first_error_note(&transfer.failure, check_batch(done[i]));
			start_batch(&transfer, done[i]);
		}
	}
	return kvp_first_error_raise(&transfer.failure);
}

int kvp_store_client_put(struct kvp_store_client *client, uint64_t nr_blocks)
{
	int err = run(client, NULL, nr_blocks);

	return err ? err : kvp_pager_flush(client->pager);
}

int kvp_store_client_get(struct kvp_store_client *client, const uint32_t *numbers,
			 uint64_t nr_blocks)
{
	return run(client, numbers, nr_blocks);
}
