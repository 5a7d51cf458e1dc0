/* upload.c - copy blocks from the pager to the servers that lack them. */
#include "daemon/remote/upload.h"

#include "blockstore/checksum.h"
#include "daemon/remote/lookup.h"
#include "daemon/remote/tier.h"
#include "pager/hosting.h"

struct upload {
	struct kvp_courier *courier;
	struct kvp_shared_space *space;
	struct kvp_lookup lookup;
	/* The blocks that the servers lack. */
	const struct kvp_finding *findings[KVP_ROUND_BLOCKS];
	struct kvp_block_item items[KVP_ROUND_BLOCKS];
	struct kvp_segment segments[KVP_ROUND_BLOCKS];
	uint32_t count;
	uint32_t nr_settled; /* there already, or written */
};

/* Gives a marker to each stripe that needs one, and returns whether any did. */
static bool mark_stripes(struct upload *upload)
{
	uint8_t bytes[KVP_ROUND_BLOCKS][KVP_MARKER_BYTES];
	const struct kvp_key *scope = &upload->space->scope;
	struct kvp_courier *courier = upload->courier;

	for (uint32_t i = 0; i < upload->lookup.count; i++) {
		const struct kvp_finding *finding = &upload->lookup.findings[i];
		uint32_t stripe = kvp_stripe_of(&finding->block);
		struct kvp_server_key key;

		if (finding->presence != KVP_UNMARKED && finding->presence != KVP_MISMARKED)
			continue;
		key = kvp_marker_key(&courier->remote->stripes, scope, stripe);
		kvp_marker_encode(bytes[i], scope, stripe, upload->lookup.epoch);
		kvp_call_write(kvp_courier_add(courier),
			       finding->presence == KVP_UNMARKED ? "SETNX" : "SET", &key, bytes[i],
			       sizeof(*bytes));
	}
	return kvp_courier_run(courier);
}

static bool peek(struct upload *upload, enum kvp_block_op op, uint32_t first, uint32_t end)
{
	struct kvp_block_batch batch =
		KVP_INIT(kvp_block_batch, .op = op, .flags = KVP_BLOCKS_CHAIN | KVP_BLOCKS_PEEK,
			 .space = upload->space->local, .items = &upload->items[first],
			 .nr_items = end - first);

	return !kvp_blocks_run_hushed(&batch);
}

/* Each value has its header before it. */
static bool stage(struct upload *upload, uint32_t first, uint32_t end, uint64_t len_bytes)
{
	uint8_t *data;

	if (!kvp_courier_reserve(upload->courier, len_bytes))
		return false;
	data = upload->courier->buffer;
	for (uint32_t i = first; i < end; i++) {
		struct kvp_block_item *item = &upload->items[i];

		upload->segments[i] =
			(struct kvp_segment){ data + KVP_HEADER_BYTES, item->value_bytes };
		item->segments = &upload->segments[i];
		item->nr_segments = 1;
		data += KVP_HEADER_BYTES + item->value_bytes;
	}
	/* E3 */
	return peek(upload, KVP_BLOCK_GET, first, end) &&
	       kvp_space_epoch(upload->space).number == upload->lookup.epoch;
}

static void send_staged(struct upload *upload, uint32_t first, uint32_t end)
{
	struct kvp_courier *courier = upload->courier;
	struct kvp_remote *remote = courier->remote;
	uint32_t nr_calls;

	for (uint32_t i = first; i < end; i++) {
		const struct kvp_finding *finding = upload->findings[i];
		struct kvp_server_key key = kvp_block_key(&remote->stripes, &finding->block);
		uint8_t *value = upload->segments[i].data;
		struct kvp_header header = { .value_bytes = upload->items[i].value_bytes,
					     .token = finding->header.token };

		if (upload->items[i].status)
			continue;
		header.checksum = kvp_checksum(value, header.value_bytes);
		kvp_header_encode(value - KVP_HEADER_BYTES, &finding->block, &header);
		kvp_call_write(kvp_courier_add(courier), "SET", &key, value - KVP_HEADER_BYTES,
			       KVP_HEADER_BYTES + header.value_bytes);
	}
	nr_calls = courier->nr_calls;
	kvp_courier_run(courier);
	for (const struct kvp_call *call = courier->calls; call < courier->calls + nr_calls;
	     call++) {
		if (call->outcome != KVP_CALL_DONE)
			continue;
		upload->nr_settled++;
		kvp_count(&remote->counters.blocks_written, 1);
		kvp_count(&remote->counters.written_bytes, call->payload_bytes - KVP_HEADER_BYTES);
	}
}

static void send_in_windows(struct upload *upload)
{
	uint64_t window_bytes = kvp_courier_window_bytes(upload->courier);

	for (uint32_t first = 0, end = 0; first < upload->count; first = end) {
		uint64_t len_bytes = 0;

		do
			len_bytes += KVP_HEADER_BYTES + upload->items[end++].value_bytes;
		while (end < upload->count &&
		       len_bytes + KVP_HEADER_BYTES + upload->items[end].value_bytes <=
			       window_bytes);
		if (stage(upload, first, end, len_bytes))
			send_staged(upload, first, end);
	}
}

void kvp_upload(struct kvp_courier *courier, struct kvp_shared_space *space,
		const struct kvp_bytes *names, uint32_t count)
{
	struct upload upload = { .courier = courier, .space = space };

	for (uint32_t i = 0; i < count; i++)
		kvp_lookup_add(&upload.lookup, space, &names[i], i);
	kvp_lookup_run(&upload.lookup, courier, space);
	/* Another daemon's marker may have come first. */
	if (mark_stripes(&upload))
		kvp_lookup_run(&upload.lookup, courier, space);
	for (uint32_t i = 0; i < count; i++) {
		const struct kvp_finding *finding = &upload.lookup.findings[i];

		upload.nr_settled += finding->presence == KVP_PRESENT;
		if (finding->presence != KVP_ABSENT)
			continue;
		upload.findings[upload.count] = finding;
		upload.items[upload.count++] =
			(struct kvp_block_item)KVP_INIT(kvp_block_item, .key = names[i]);
	}
	if (upload.count && peek(&upload, KVP_BLOCK_PROBE, 0, upload.count))
		send_in_windows(&upload);
	kvp_count(&courier->remote->counters.blocks_declined, count - upload.nr_settled);
}
