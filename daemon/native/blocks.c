/* blocks.c - read a request about blocks, and serve those that move no values. */
#include <stdlib.h>

#include "daemon/native/session.h"

static bool is_write(uint32_t op)
{
	return op == KVP_BLOCK_PUT || op == KVP_BLOCK_DELETE;
}

/* The status of an item that the daemon could do nothing about. */
static int undone(uint32_t op)
{
	return is_write(op) ? -ENOTCONN : -ENOENT;
}

struct kvp_block_batch kvp_request_slice(struct kvp_request *request, uint32_t nr_items)
{
	const struct kvp_wire_blocks *blocks = &request->blocks;
	struct kvp_block_batch batch =
		KVP_INIT(kvp_block_batch, .op = blocks->op, .flags = blocks->flags,
			 .hint = blocks->hint, .space = request->space,
			 .items = request->items + request->next, .nr_items = nr_items);

	if (request->next && blocks->flags & KVP_BLOCKS_CHAIN)
		batch.parent = request->items[request->next - 1].key;
	else if (blocks->has_parent)
		batch.parent = (struct kvp_bytes){ &blocks->parent, sizeof(blocks->parent) };
	return batch;
}

int kvp_session_run_batch(struct kvp_session *session, struct kvp_block_batch *batch)
{
	int err = is_write(batch->op) ? kvp_session_begin_write(session) : 0;

	if (err)
		return err;
	kvp_link_wake(&session->link);
	err = kvp_tenant_run(session->peer->tenant, batch);
	kvp_session_end_write(session);
	for (uint32_t i = 0; err && i < batch->nr_items; i++) {
		batch->items[i].status = undone(batch->op);
		batch->items[i].value_bytes = 0;
	}
	return 0;
}

static int serve_keys(struct kvp_session *session)
{
	struct kvp_request *request = &session->request;
	struct kvp_block_batch batch = kvp_request_slice(request, request->nr_items);
	int err = request->nr_items ? kvp_session_run_batch(session, &batch) : 0;

	while (!err && request->next < request->nr_items)
		err = kvp_session_settle(session, request->items[request->next].status,
					 request->items[request->next].value_bytes);
	return err;
}

static int serve_items(struct kvp_session *session)
{
	struct kvp_request *request = &session->request;
	int err = kvp_household_lodge(session, &request->blocks.space);

	if (err == -EINVAL)
		return -EPROTO;
	request->space = err ? NULL : session->lodging->space;
	if (!request->space) {
		for (err = 0; !err && request->next < request->nr_items;)
			err = kvp_session_settle(session, undone(request->blocks.op), 0);
		return err;
	}
	if (request->blocks.op == KVP_BLOCK_GET)
		return kvp_serve_get(session);
	return request->blocks.op == KVP_BLOCK_PUT ? kvp_serve_put(session) : serve_keys(session);
}

/* The generation is read last, so that it is no older than any of the values. */
static int post_end(struct kvp_session *session)
{
	struct kvp_wire_note note = { .kind = KVP_NOTE_END };
	int err = kvp_session_await_slot(session);

	if (err)
		return err;
	if (session->request.space) {
		note.offset = session->lodging->birth;
		note.len_bytes = kvp_lodging_generation(session->lodging);
	}
	kvp_window_post(&session->window, note, false);
	kvp_link_step(&session->link);
	kvp_link_wake(&session->link);
	kvp_session_end_turn(session, false);
	return 0;
}

/* Into these arrays, which have room for all. */
static int read_and_serve(struct kvp_session *session, struct kvp_wire_item *wire,
			  struct kvp_block_item *items)
{
	struct kvp_request *request = &session->request;
	int err = kvp_session_read(session, wire, request->nr_items * sizeof(*wire));

	if (!err)
		err = kvp_wire_decode_items(wire, request->nr_items, request->blocks.op);
	if (err)
		return err;
	for (uint32_t i = 0; i < request->nr_items; i++)
		items[i] = (struct kvp_block_item)KVP_INIT(
			kvp_block_item, .key = { &wire[i].key, sizeof(wire[i].key) });
	request->wire = wire;
	request->items = items;
	request->next = 0;
	err = serve_items(session);
	return err ? err : post_end(session);
}

static int serve_long_probe(struct kvp_session *session)
{
	struct kvp_tenant *tenant = session->peer->tenant;
	uint32_t nr_items = session->request.nr_items;
	uint64_t len_bytes =
		nr_items * (sizeof(struct kvp_block_item) + sizeof(struct kvp_wire_item));
	bool is_charged = !kvp_tenant_charge(tenant, len_bytes);
	struct kvp_block_item *items = is_charged ? malloc(len_bytes) : NULL;
	int err;

	if (items)
		err = read_and_serve(session, (void *)(items + nr_items), items);
	else if (!(err = kvp_session_read(session, NULL, nr_items * sizeof(struct kvp_wire_item))))
		err = kvp_session_reply(session, (struct kvp_wire_reply){ .status = -ENOMEM },
					"there is no memory for so long a probe");
	free(items);
	if (is_charged)
		kvp_tenant_uncharge(tenant, len_bytes);
	return err;
}

int kvp_serve_blocks(struct kvp_session *session, uint32_t body_bytes)
{
	struct kvp_request *request = &session->request;
	int err;

	if (body_bytes < sizeof(request->blocks))
		return kvp_fail(-EPROTO, "a request of %u bytes is too short", body_bytes);
	err = kvp_session_read(session, &request->blocks, sizeof(request->blocks));
	if (!err)
		err = kvp_wire_decode_blocks(&request->blocks, body_bytes);
	if (err)
		return err;
	request->nr_items = request->blocks.nr_items;
	kvp_session_begin_turn(session);
	kvp_window_trim(&session->window, kvp_now_ns());
	if (request->nr_items > KVP_WIRE_MAX_ITEMS)
		return serve_long_probe(session);
	return read_and_serve(session, request->own_wire, request->own_items);
}
