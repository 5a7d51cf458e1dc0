/*
 * put.c - take values from the window.
 *
 * Each value is granted a place, and is put once the client has filled all of it. So a client
 * that dies or stalls leaves no part of one. It fills later places while earlier values are put.
 */
#include "daemon/native/session.h"

/* With as many results in between, the oldest grant's note is still there. */
#define MAX_GRANTS (KVP_WIRE_NOTES / 4)

struct putting {
	struct kvp_session *session;
	struct kvp_request *request;
	uint32_t nr_granted; /* the first item with neither a place nor a result */
	bool is_starved; /* so the window stays as it is */
	uint64_t grant_notes[MAX_GRANTS]; /* each one's number, by its item */
};

static uint64_t span_bytes(const struct putting *putting, uint64_t len_bytes)
{
	bool is_direct = putting->request->blocks.flags & KVP_BLOCKS_DIRECT;

	return kvp_max(kvp_clamp(2 * len_bytes,
				 is_direct ? KVP_WINDOW_DEEP_BYTES : KVP_WINDOW_HOT_BYTES,
				 KVP_WINDOW_DEEP_BYTES),
		       len_bytes);
}

/* For the items without a result, if the next to be granted has @len_bytes. */
static uint64_t wish(const struct putting *putting, uint64_t len_bytes)
{
	const struct kvp_request *request = putting->request;
	uint64_t most_bytes = span_bytes(putting, len_bytes), total_bytes = 0;

	for (uint32_t i = request->next; i < request->nr_items && total_bytes < most_bytes; i++) {
		len_bytes = kvp_min(request->wire[i].len_bytes, most_bytes);
		total_bytes = kvp_window_align(total_bytes, len_bytes) + len_bytes;
	}
	return kvp_min(total_bytes, most_bytes);
}

/* Returns 1 if there is room. It waits for that only if no other value is under way. */
static int find_room(struct putting *putting, uint64_t len_bytes, struct kvp_stretch *out)
{
	struct kvp_session *session = putting->session;
	uint32_t next = putting->request->next;
	uint64_t oldest = session->window.nr_posted;
	int has_room = len_bytes <= kvp_tenant_value_limit(session->peer->tenant);

	if (has_room && putting->nr_granted > next) {
		oldest = putting->grant_notes[next % MAX_GRANTS];
		has_room = kvp_session_widen(session, len_bytes, 0);
	} else if (has_room && !putting->is_starved) {
		has_room = kvp_session_provide(session, len_bytes, wish(putting, len_bytes));
		putting->is_starved = !has_room;
		oldest = session->window.nr_posted;
	}
	if (has_room <= 0)
		return has_room;
	return kvp_window_find(&session->window, oldest, len_bytes, span_bytes(putting, len_bytes),
			       out);
}

static int grant(struct putting *putting)
{
	struct kvp_session *session = putting->session;
	struct kvp_request *request = putting->request;

	while (putting->nr_granted < kvp_min(request->nr_items, request->next + MAX_GRANTS)) {
		uint32_t index = putting->nr_granted;
		struct kvp_wire_note note = { .kind = KVP_NOTE_GRANT,
					      .len_bytes = request->wire[index].len_bytes };
		struct kvp_stretch stretch = { 0 };
		int err = kvp_session_await_slot(session);
		int has_room = err ? err : find_room(putting, note.len_bytes, &stretch);

		if (has_room <= 0)
			return has_room;
		note.offset = stretch.offset;
		request->segments[index] =
			(struct kvp_segment){ session->window.data + note.offset, note.len_bytes };
		request->items[index].segments = &request->segments[index];
		request->items[index].nr_segments = 1;
		putting->grant_notes[putting->nr_granted++ % MAX_GRANTS] =
			session->window.nr_posted;
		kvp_window_post(&session->window, note, true);
		kvp_link_step(&session->link);
	}
	return 0;
}

/* A declined put ends the key's earlier value. A chain's key has none. */
static int decline(struct putting *putting)
{
	struct kvp_session *session = putting->session;
	struct kvp_block_batch batch = kvp_request_slice(putting->request, 1);
	uint64_t began_ns = kvp_now_ns();
	int err = kvp_session_begin_write(session);

	if (err)
		return err;
	batch.op = KVP_BLOCK_DELETE;
	err = batch.flags & KVP_BLOCKS_CHAIN ? 0 : kvp_blocks_run(&batch);
	kvp_session_end_write(session);
	batch.op = KVP_BLOCK_PUT;
	batch.items->status = err ? -ENOTCONN : -ENOMEM;
	kvp_tenant_count(session->peer->tenant, &batch, 1, KVP_CACHE_RAM, began_ns);
	putting->nr_granted++;
	return kvp_session_settle(session, batch.items->status, 0);
}

/* Those in about half of the window, so that the client has the other half to fill meanwhile. */
static int put_granted(struct putting *putting)
{
	struct kvp_session *session = putting->session;
	struct kvp_request *request = putting->request;
	uint32_t end = request->next + 1;
	uint64_t len_bytes = request->segments[request->next].len_bytes;
	uint64_t part_bytes =
		kvp_min(span_bytes(putting, len_bytes), session->window.size_bytes) / 2;
	struct kvp_block_batch batch;
	int err;

	while (end < putting->nr_granted &&
	       len_bytes + request->segments[end].len_bytes <= part_bytes)
		len_bytes += request->segments[end++].len_bytes;
	err = kvp_session_await_notes(session, putting->grant_notes[(end - 1) % MAX_GRANTS] + 1);
	batch = kvp_request_slice(request, end - request->next);
	if (!err)
		err = kvp_session_run_batch(session, &batch);
	while (!err && request->next < end)
		err = kvp_session_settle(session, request->items[request->next].status, 0);
	return err;
}

int kvp_serve_put(struct kvp_session *session)
{
	struct kvp_request *request = &session->request;
	struct putting putting = { .session = session, .request = request };
	int err = 0;

	while (!err && request->next < request->nr_items) {
		err = grant(&putting);
		if (!err)
			err = putting.nr_granted > request->next ? put_granted(&putting) :
								   decline(&putting);
	}
	return err;
}
