/* trace_client.c - serve requests by the block interface, and check every byte that comes back. */
#include "tools/load/trace_client.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/pages.h"
#include "base/random.h"
#include "base/util.h"
#include "tools/load/payload.h"

#define BATCH_BYTES (32 * MIB)
#define MIN_ITEMS 256
#define PAGE_BYTES 4096
#define AUDIT_BYTES GIB
#define MAX_COMPLAINTS 5

int kvp_trace_client_init(struct kvp_trace_client *client, struct kvp_trace_run *run)
{
	uint64_t block_bytes = run->config->block_bytes;
	uint64_t pitch_bytes = kvp_round_up(block_bytes, PAGE_BYTES);

	*client = (struct kvp_trace_client){ .run = run };
	client->nr_items = kvp_max(run->trace->max_request_blocks, MIN_ITEMS);
	client->nr_segments = kvp_clamp(BATCH_BYTES / pitch_bytes, 1, client->nr_items);
	client->buffer_bytes = client->nr_segments * pitch_bytes;
	client->items = calloc(client->nr_items, sizeof(*client->items));
	client->segments = calloc(client->nr_segments, sizeof(*client->segments));
	client->buffer = kvp_pages_map(client->buffer_bytes);
	if (!client->items || !client->segments || !client->buffer)
		return kvp_fail(-ENOMEM, "no memory for the load's own buffers");
	for (uint32_t i = 0; i < client->nr_segments; i++)
		client->segments[i] =
			(struct kvp_segment){ (char *)client->buffer + i * pitch_bytes,
					      block_bytes };
	return 0;
}

void kvp_trace_client_destroy(struct kvp_trace_client *client)
{
	if (client->buffer)
		munmap(client->buffer, client->buffer_bytes);
	free(client->segments);
	free(client->items);
}

static uint64_t payload_state(const struct kvp_trace_run *run, uint32_t id)
{
	return kvp_mix64(run->payload_seed + id);
}

static void verify(struct kvp_trace_run *run, const struct kvp_block_item *item, uint32_t id)
{
	char message[80];

	run->verified++;
	if (!item->status && item->value_bytes == run->config->block_bytes &&
	    kvp_payload_matches(item->segments->data, item->value_bytes, payload_state(run, id)))
		return;
	if (run->mismatches++ >= MAX_COMPLAINTS)
		return;
	snprintf(message, sizeof(message), "block %" PRIu32 " came back with other bytes", id);
	kvp_progress_message(&run->progress, "mismatch: ", message);
}

/* A block's key is its id, which names its whole prefix within the trace's namespace. */
static struct kvp_bytes key_of(const uint32_t *id)
{
	return (struct kvp_bytes){ id, sizeof(*id) };
}

static struct kvp_block_batch make_batch(struct kvp_trace_client *client, enum kvp_block_op op,
					 uint32_t flags, const uint32_t *ids, uint32_t nr_ids)
{
	for (uint32_t i = 0; i < nr_ids; i++) {
		client->items[i] =
			(struct kvp_block_item)KVP_INIT(kvp_block_item, .key = key_of(&ids[i]));
		if (op != KVP_BLOCK_PROBE) {
			client->items[i].segments = &client->segments[i];
			client->items[i].nr_segments = 1;
		}
	}
	return (struct kvp_block_batch)KVP_INIT(kvp_block_batch, .op = op, .flags = flags,
						.space = client->run->space, .items = client->items,
						.nr_items = nr_ids);
}

static int run_timed(struct kvp_block_batch *batch, uint64_t *total_ns)
{
	uint64_t started_ns = kvp_now_ns();
	int err = kvp_blocks_run(batch);

	*total_ns += kvp_now_ns() - started_ns;
	return err;
}

static int get(struct kvp_trace_client *client, struct kvp_block_batch *batch, const uint32_t *ids,
	       uint64_t *total_ns)
{
	int err;

	/* Or a get that wrote nothing could pass, on what an earlier put left here. */
	for (uint32_t i = 0; i < batch->nr_items; i++)
		memset(client->segments[i].data, 0, client->segments[i].len_bytes);
	err = run_timed(batch, total_ns);
	for (uint32_t i = 0; !err && i < batch->nr_items; i++)
		if (batch->items[i].status != -ENOENT)
			verify(client->run, &batch->items[i], ids[i]);
	return err;
}

/* As much of the chain from @first to @end as the buffer holds. */
static struct kvp_block_batch make_link(struct kvp_trace_client *client, enum kvp_block_op op,
					const uint32_t *ids, uint32_t first, uint32_t end)
{
	struct kvp_block_batch batch = make_batch(client, op, KVP_BLOCKS_CHAIN, ids + first,
						  kvp_min(end - first, client->nr_segments));

	if (first)
		batch.parent = key_of(&ids[first - 1]);
	return batch;
}

static int fetch_prefix(struct kvp_trace_client *client, const uint32_t *ids, uint32_t nr_blocks,
			uint32_t *nr_hits)
{
	struct kvp_block_batch batch =
		make_batch(client, KVP_BLOCK_PROBE, KVP_BLOCKS_CHAIN, ids, nr_blocks);
	uint64_t total_ns = 0;
	int err = run_timed(&batch, &total_ns);
	uint32_t nr_present = batch.nr_leading;

	for (*nr_hits = 0; !err && *nr_hits < nr_present;) {
		batch = make_link(client, KVP_BLOCK_GET, ids, *nr_hits, nr_present);
		err = get(client, &batch, ids + *nr_hits, &total_ns);
		*nr_hits += batch.nr_leading;
		if (batch.nr_leading < batch.nr_items)
			break;
	}
	kvp_histogram_add(&client->run->fetch_ns, total_ns);
	return err;
}

static int put_rest(struct kvp_trace_client *client, const uint32_t *ids, uint32_t first,
		    uint32_t end)
{
	struct kvp_trace_run *run = client->run;
	uint64_t total_ns = 0;
	int err = 0;

	while (!err && first < end) {
		struct kvp_block_batch batch = make_link(client, KVP_BLOCK_PUT, ids, first, end);

		for (uint32_t i = 0; i < batch.nr_items; i++)
			kvp_payload_fill(client->segments[i].data, run->config->block_bytes,
					 payload_state(run, ids[first + i]));
		if (run->config->wrong_byte)
			((uint8_t *)client->buffer)[run->config->block_bytes - 1] ^= 1;
		err = run_timed(&batch, &total_ns);
		for (uint32_t i = 0; !err && i < batch.nr_items; i++)
			run->declined_blocks += batch.items[i].status != 0;
		run->put_blocks += batch.nr_items;
		first += batch.nr_items;
	}
	kvp_histogram_add(&run->put_ns, total_ns);
	return err;
}

int kvp_trace_client_serve(struct kvp_trace_client *client, const struct kvp_trace_request *request)
{
	struct kvp_trace_run *run = client->run;
	const uint32_t *ids = kvp_trace_blocks(run->trace, request);
	uint32_t nr_blocks = request->nr_blocks, nr_hits = 0;
	int err = nr_blocks ? fetch_prefix(client, ids, nr_blocks, &nr_hits) : 0;

	if (!err && nr_hits < nr_blocks)
		err = put_rest(client, ids, nr_hits, nr_blocks);
	run->blocks += request->nr_blocks;
	run->hit_blocks += nr_hits;
	run->requests++;
	return err;
}

/* Leaves every @stride-th cached one of @ids at their start, and sets *@nr_ids to their number. */
static int keep_cached(struct kvp_trace_client *client, uint64_t stride, uint32_t *ids,
		       uint32_t *nr_ids)
{
	struct kvp_block_batch batch =
		make_batch(client, KVP_BLOCK_PROBE, KVP_BLOCKS_PEEK, ids, *nr_ids);
	int err = kvp_blocks_run(&batch);

	*nr_ids = 0;
	for (uint32_t i = 0; !err && i < batch.nr_items; i++)
		if (!batch.items[i].status && client->run->cached_blocks++ % stride == 0)
			ids[(*nr_ids)++] = ids[i];
	return err;
}

int kvp_trace_client_audit(struct kvp_trace_client *client)
{
	struct kvp_trace_run *run = client->run;
	/* Of a daemon, only the most that it can have is known. */
	uint64_t nr_held = run->config->daemon ?
				   kvp_min(run->blocks, run->trace->nr_distinct) :
				   kvp_max(run->stats.cache_blocks, run->stats.store_blocks);
	uint64_t stride = nr_held * run->config->block_bytes / AUDIT_BYTES + 1, unused_ns = 0;
	/* What it reads must not evict what it has yet to count. */
	uint32_t flags = KVP_BLOCKS_PEEK | (run->config->disk_dir ? KVP_BLOCKS_DIRECT : 0);
	uint32_t ids[MIN_ITEMS] = { 0 }, next = 0;
	int err = 0;

	while (!err && next < run->trace->nr_distinct) {
		struct kvp_block_batch batch;
		uint32_t nr_ids = 0;

		while (nr_ids < kvp_min(client->nr_segments, MIN_ITEMS) &&
		       next < run->trace->nr_distinct)
			ids[nr_ids++] = next++;
		err = keep_cached(client, stride, ids, &nr_ids);
		batch = make_batch(client, KVP_BLOCK_GET, flags, ids, nr_ids);
		if (!err && nr_ids)
			err = get(client, &batch, ids, &unused_ns);
	}
	return err;
}
