/*
 * reader.c - settle a batch's misses from the servers.
 *
 * A lookup gives the lengths. Values then come into the courier's buffer, a window at a time, and
 * are checked there. The client and the pager each get a copy of that, since the client may
 * write to its segments at any moment.
 */
#include <errno.h>

#include "blockstore/checksum.h"
#include "daemon/log.h"
#include "daemon/remote/lookup.h"
#include "daemon/remote/tier.h"

struct parcel {
	const struct kvp_finding *finding;
	uint8_t *data;
	bool is_lost;
};

struct reading {
	struct kvp_courier *courier;
	struct kvp_shared_space *space;
	struct kvp_block_batch *batch;
	uint64_t epoch;
	bool waited;
	struct kvp_lookup lookup;
	struct parcel parcels[KVP_ROUND_BLOCKS]; /* of this window */
	uint32_t nr_parcels;
	uint64_t window_bytes;
	struct parcel *askers[KVP_COURIER_CALLS]; /* by call */
};

static void receive_pieces(struct reading *reading)
{
	struct kvp_courier *courier = reading->courier;
	uint32_t nr_calls = courier->nr_calls;

	kvp_courier_run(courier);
	for (uint32_t i = 0; i < nr_calls; i++)
		reading->askers[i]->is_lost |=
			courier->calls[i].outcome != KVP_CALL_DONE ||
			courier->calls[i].result != courier->calls[i].sink_bytes;
}

static void ask_for_pieces(struct reading *reading, struct parcel *parcel)
{
	struct kvp_courier *courier = reading->courier;
	struct kvp_server_key key =
		kvp_block_key(&courier->remote->stripes, &parcel->finding->block);
	uint64_t len_bytes = parcel->finding->header.value_bytes;

	for (uint64_t done = 0; done < len_bytes && !parcel->is_lost; done += KVP_PIECE_BYTES) {
		reading->askers[courier->nr_calls] = parcel;
		kvp_call_read(kvp_courier_add(courier), &key, KVP_HEADER_BYTES + done,
			      parcel->data + done, kvp_min(len_bytes - done, KVP_PIECE_BYTES));
		if (courier->nr_calls == KVP_COURIER_CALLS)
			receive_pieces(reading);
	}
}

/* Writers see only its header, so they would never replace a damaged value. */
static void check(struct reading *reading, struct parcel *parcel)
{
	const struct kvp_header *header = &parcel->finding->header;
	struct kvp_remote *remote = reading->courier->remote;
	struct kvp_server_key key;

	if (parcel->is_lost || kvp_checksum(parcel->data, header->value_bytes) == header->checksum)
		return;
	parcel->is_lost = true;
	key = kvp_block_key(&remote->stripes, &parcel->finding->block);
	kvp_call_on_key(kvp_courier_add(reading->courier), "DEL", &key);
	kvp_count(&remote->counters.checksum_errors, 1);
	kvp_log_sparingly("tenant \"%s\": deleting the damaged remote value %s",
			  remote->tenant->name, key.text);
}

static void deliver(struct reading *reading, const struct parcel *parcel)
{
	struct kvp_block_item *item = &reading->batch->items[parcel->finding->index];
	struct kvp_remote_counters *counters = &reading->courier->remote->counters;

	item->status = 0;
	item->value_bytes = parcel->finding->header.value_bytes;
	for (uint64_t i = 0, done = 0; done < item->value_bytes; i++) {
		uint64_t len_bytes = kvp_min(item->segments[i].len_bytes, item->value_bytes - done);

		if (len_bytes)
			memcpy(item->segments[i].data, parcel->data + done, len_bytes);
		done += len_bytes;
	}
	kvp_count(&counters->hits, 1);
	kvp_count(&counters->read_bytes, item->value_bytes);
}

/* Straight into the pager, so that it is not written back. */
static void keep(const struct kvp_block_batch *batch, const struct parcel *parcel)
{
	uint32_t index = parcel->finding->index;
	struct kvp_segment segment = { parcel->data, parcel->finding->header.value_bytes };
	struct kvp_block_item item = KVP_INIT(kvp_block_item, .key = batch->items[index].key,
					      .segments = &segment, .nr_segments = 1);
	struct kvp_block_batch put =
		KVP_INIT(kvp_block_batch, .op = KVP_BLOCK_PUT, .flags = KVP_BLOCKS_CHAIN,
			 .hint = batch->hint, .space = batch->space, .items = &item, .nr_items = 1,
			 .parent = index ? batch->items[index - 1].key : batch->parent);

	/* If the pager has no room, it stays on the servers alone. */
	(void)!kvp_blocks_run(&put);
}

static void hand_over(struct reading *reading)
{
	const struct kvp_block_batch *batch = reading->batch;
	bool keeps = !(batch->flags & (KVP_BLOCKS_PEEK | KVP_BLOCKS_DIRECT)) &&
		     batch->hint != KVP_REUSE_NEVER;

	if (!kvp_space_enter(reading->space, reading->epoch))
		return;
	for (uint32_t i = 0; i < reading->nr_parcels; i++) {
		if (reading->parcels[i].is_lost)
			continue;
		deliver(reading, &reading->parcels[i]);
		if (keeps)
			keep(batch, &reading->parcels[i]);
	}
	kvp_space_leave(reading->space);
}

static void fetch_window(struct reading *reading)
{
	struct kvp_courier *courier = reading->courier;

	if (reading->nr_parcels && kvp_courier_reserve(courier, reading->window_bytes)) {
		uint8_t *data = courier->buffer;

		for (uint32_t i = 0; i < reading->nr_parcels; i++) {
			reading->parcels[i].data = data;
			data += reading->parcels[i].finding->header.value_bytes;
			ask_for_pieces(reading, &reading->parcels[i]);
		}
		receive_pieces(reading);
		for (uint32_t i = 0; i < reading->nr_parcels; i++)
			check(reading, &reading->parcels[i]);
		kvp_courier_run(courier);
		hand_over(reading);
	}
	reading->nr_parcels = 0;
	reading->window_bytes = 0;
}

static uint64_t room_bytes(const struct kvp_block_item *item)
{
	uint64_t len_bytes = 0;

	for (uint32_t i = 0; i < item->nr_segments; i++)
		len_bytes += item->segments[i].len_bytes;
	return len_bytes;
}

static void take_finding(struct reading *reading, const struct kvp_finding *finding)
{
	struct kvp_block_item *item = &reading->batch->items[finding->index];
	bool is_probe = reading->batch->op == KVP_BLOCK_PROBE;
	uint64_t len_bytes = finding->header.value_bytes;

	if (finding->presence != KVP_PRESENT ||
	    len_bytes > kvp_tenant_value_limit(reading->courier->remote->tenant))
		return;
	if (is_probe || len_bytes > room_bytes(item)) {
		item->status = is_probe ? 0 : -ERANGE;
		item->value_bytes = len_bytes;
		return;
	}
	if (reading->window_bytes + len_bytes > kvp_courier_window_bytes(reading->courier))
		fetch_window(reading);
	reading->parcels[reading->nr_parcels++] = (struct parcel){ .finding = finding };
	reading->window_bytes += len_bytes;
}

/* Returns false if the namespace was invalidated meanwhile. */
static bool read_misses(struct reading *reading)
{
	const struct kvp_block_batch *batch = reading->batch;
	struct kvp_lookup *lookup = &reading->lookup;

	reading->epoch = kvp_space_epoch(reading->space).number;
	for (uint32_t next = 0; next < batch->nr_items;) {
		for (lookup->count = 0; next < batch->nr_items && lookup->count < KVP_ROUND_BLOCKS;
		     next++)
			if (batch->items[next].status == -ENOENT)
				kvp_lookup_add(lookup, reading->space, &batch->items[next].key,
					       next);
		reading->waited |= kvp_lookup_run(lookup, reading->courier, reading->space);
		if (lookup->epoch != reading->epoch)
			return false;
		for (uint32_t i = 0; i < lookup->count; i++)
			take_finding(reading, &lookup->findings[i]);
		fetch_window(reading);
	}
	return kvp_space_epoch(reading->space).number == reading->epoch;
}

bool kvp_read_through(struct kvp_courier *courier, struct kvp_shared_space *space,
		      struct kvp_block_batch *batch)
{
	struct reading reading = { .courier = courier, .space = space, .batch = batch };

	/* What it had so far, from the pager too, is of the old epoch. */
	for (int attempt = 0; attempt < 2 && !read_misses(&reading); attempt++) {
		for (uint32_t i = 0; i < batch->nr_items; i++) {
			batch->items[i].status = -ENOENT;
			batch->items[i].value_bytes = 0;
		}
	}
	return reading.waited;
}
