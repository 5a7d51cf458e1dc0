/*
 * get.c - bring values into the window.
 *
 * Room is found before a value is looked up, so that no loan waits for the client. Each item's
 * segment has the most that its value is expected to take: the client's room, until a probe of
 * the local tiers says better. A value that turns out longer is looked up again.
 */
#include "daemon/native/session.h"

/* The client starts on the first piece of a value while the next is being copied. */
#define FIRST_PIECE_BYTES (8 * KIB)
#define PIECE_BYTES (32 * KIB)
/* A sleeping client is woken early for a value that takes longer than the waking. */
#define EARLY_WAKE_BYTES (128 * KIB)
/* Loans are returned and the client is woken at least this often. */
#define ROUND_BYTES (256 * KIB)
#define MAX_RETRIES 4

struct getting {
	struct kvp_session *session;
	struct kvp_request *request;
	bool is_sized;
	bool is_slow; /* an item was not in RAM, so the rest may not be either */
	bool is_starved; /* so the window stays as it is */
	uint32_t nr_retries; /* of the next item */
	uint32_t retried;
};

static uint64_t bound(const struct kvp_request *request, uint32_t index)
{
	return request->segments[index].len_bytes;
}

/* One that is too long for the client needs no room. */
static void expect(struct kvp_request *request, uint32_t index, uint64_t value_bytes)
{
	request->segments[index].len_bytes =
		value_bytes <= request->wire[index].len_bytes ? value_bytes : 0;
}

static void size_up(struct getting *getting)
{
	struct kvp_request *request = getting->request;
	struct kvp_tenant *tenant = getting->session->peer->tenant;
	struct kvp_block_batch batch =
		kvp_request_slice(request, request->nr_items - request->next);
	uint64_t unknown_bytes = tenant->remote && batch.flags & KVP_BLOCKS_CHAIN ?
					 kvp_tenant_value_limit(tenant) / 4 :
					 0;

	getting->is_sized = true;
	batch.op = KVP_BLOCK_PROBE;
	batch.flags |= KVP_BLOCKS_PEEK;
	if (kvp_blocks_run(&batch))
		return;
	for (uint32_t i = request->next; i < request->nr_items; i++)
		expect(request, i,
		       request->items[i].status ? kvp_min(bound(request, i), unknown_bytes) :
						  request->items[i].value_bytes);
}

static uint64_t wish(const struct getting *getting)
{
	const struct kvp_request *request = getting->request;
	uint64_t most_bytes =
		kvp_max(getting->is_slow ? KVP_WINDOW_DEEP_BYTES : KVP_WINDOW_HOT_BYTES,
			kvp_min(2 * bound(request, request->next), KVP_WINDOW_DEEP_BYTES));
	uint64_t len_bytes = 0;

	for (uint32_t i = request->next; i < request->nr_items && len_bytes < most_bytes; i++)
		len_bytes = kvp_window_align(len_bytes, bound(request, i)) + bound(request, i);
	return kvp_max(kvp_min(len_bytes, most_bytes), bound(request, request->next));
}

/* Gives the next items their places in @stretch, until they have @enough_bytes. Returns how many.
 */
static uint32_t place(struct kvp_session *session, struct kvp_stretch stretch,
		      uint64_t enough_bytes, uint32_t max_items)
{
	struct kvp_request *request = &session->request;
	uint64_t at = stretch.offset, end = at + stretch.len_bytes;
	uint32_t count = 0;

	max_items = kvp_min(max_items, request->nr_items - request->next);
	max_items = kvp_min(max_items, kvp_window_free_notes(&session->window));
	for (; count < max_items && (!count || at - stretch.offset < enough_bytes); count++) {
		uint32_t index = request->next + count;

		at = kvp_window_align(at, bound(request, index));
		if (bound(request, index) && at + bound(request, index) > end)
			break;
		request->segments[index].data = session->window.data + kvp_min(at, end);
		request->items[index].segments = &request->segments[index];
		request->items[index].nr_segments = 1;
		at += bound(request, index);
	}
	return count;
}

/* Waits for a stretch of @need_bytes within @span_bytes, which the window has, and for a note. */
static int await_stretch(struct kvp_session *session, uint64_t need_bytes, uint64_t span_bytes,
			 struct kvp_stretch *out)
{
	struct kvp_shared_window *window = &session->window;
	int err = kvp_session_await_slot(session);

	*out = (struct kvp_stretch){ 0 };
	if (window->nr_taken < window->nr_posted)
		kvp_window_catch_up(window);
	while (!err && !kvp_window_find(window, window->nr_taken, need_bytes, span_bytes, out) &&
	       need_bytes)
		err = kvp_session_await_notes(session, window->nr_taken + 1);
	return err;
}

static void copy_loan(struct kvp_session *session, struct kvp_value *loan, char *to,
		      uint64_t len_bytes)
{
	uint64_t piece_bytes = FIRST_PIECE_BYTES, done_bytes = 0;
	struct iovec parts[32];
	uint32_t nr_parts;

	if (len_bytes >= EARLY_WAKE_BYTES)
		kvp_link_offer(&session->link);
	while ((nr_parts = kvp_loan_parts(loan, done_bytes, parts, ARRAY_SIZE(parts)))) {
		for (const struct iovec *part = parts; part < parts + nr_parts; part++) {
			for (uint64_t at = 0, step_bytes; at < part->iov_len; at += step_bytes) {
				step_bytes = kvp_min(part->iov_len - at, piece_bytes);
				memcpy(to + done_bytes, (char *)part->iov_base + at, step_bytes);
				done_bytes += step_bytes;
				kvp_window_fill(&session->window, step_bytes);
				kvp_link_step(&session->link);
				piece_bytes = kvp_min(2 * piece_bytes, PIECE_BYTES);
			}
		}
	}
}

/* Posts the result of the next item, for which there is a note. Without @loan, it is in place. */
static void deliver(struct kvp_session *session, struct kvp_value *loan)
{
	struct kvp_request *request = &session->request;
	const struct kvp_block_item *item = &request->items[request->next];
	char *to = request->segments[request->next].data;
	struct kvp_wire_note note = { .kind = KVP_NOTE_RESULT,
				      .status = item->status,
				      .len_bytes = item->value_bytes };

	if (item->value_bytes > request->wire[request->next].len_bytes)
		note.status = -ERANGE;
	if (!note.status)
		note.offset = to - session->window.data;
	kvp_window_post(&session->window, note, !note.status);
	if (!note.status && !loan)
		kvp_window_fill(&session->window, note.len_bytes);
	kvp_link_step(&session->link);
	if (!note.status && loan)
		copy_loan(session, loan, to, note.len_bytes);
	request->next++;
}

static bool has_outgrown(const struct kvp_request *request, uint32_t index)
{
	uint64_t value_bytes = request->items[index].value_bytes;

	return value_bytes > bound(request, index) && value_bytes <= request->wire[index].len_bytes;
}

/* Of the next @count items, up to the first that has to be looked up again. */
static void deliver_all(struct kvp_session *session, uint32_t count, struct kvp_value **loans)
{
	struct kvp_request *request = &session->request;
	uint32_t end = request->next + count;

	for (uint32_t i = 0; i < count && !has_outgrown(request, request->next); i++)
		deliver(session, loans ? loans[i] : NULL);
	for (uint32_t index = request->next; index < end; index++)
		if (has_outgrown(request, index))
			expect(request, index, request->items[index].value_bytes);
}

static int get_from_ram(struct getting *getting, uint64_t span_bytes)
{
	struct kvp_session *session = getting->session;
	struct kvp_request *request = getting->request;
	struct kvp_value *loans[KVP_MAX_LOANS];
	struct kvp_block_batch batch;
	struct kvp_stretch stretch;
	uint32_t nr_loans;
	int err = await_stretch(session, bound(request, request->next), span_bytes, &stretch);

	if (err)
		return err;
	batch = kvp_request_slice(
		request, place(session, stretch, kvp_min(ROUND_BYTES, span_bytes), KVP_MAX_LOANS));
	nr_loans = kvp_tenant_borrow(session->peer->tenant, &batch, UINT64_MAX, loans);
	getting->is_slow = nr_loans < batch.nr_items;
	deliver_all(session, nr_loans, loans);
	if (nr_loans)
		kvp_loans_return(session->peer->tenant->pager, loans, nr_loans);
	if (request->next < request->nr_items)
		kvp_link_offer(&session->link);
	return 0;
}

/* Half of the window is filled while the client empties the other. */
static int get_from_below(struct getting *getting, uint64_t wish_bytes)
{
	struct kvp_session *session = getting->session;
	struct kvp_request *request = getting->request;
	uint64_t size_bytes = session->window.size_bytes;
	uint64_t part_bytes = wish_bytes < kvp_min(size_bytes + 1, KVP_WINDOW_DEEP_BYTES) ?
				      wish_bytes :
				      size_bytes / 2;
	struct kvp_block_batch batch;
	struct kvp_stretch stretch;
	int err = await_stretch(session, kvp_max(bound(request, request->next), part_bytes),
				size_bytes, &stretch);

	if (err)
		return err;
	batch = kvp_request_slice(request, place(session, stretch, part_bytes, KVP_WIRE_MAX_ITEMS));
	err = kvp_session_run_batch(session, &batch);
	if (!err)
		deliver_all(session, batch.nr_items, NULL);
	return err;
}

static int advance(struct getting *getting)
{
	struct kvp_session *session = getting->session;
	struct kvp_request *request = getting->request;
	uint64_t need_bytes, wish_bytes;
	int has_room;

	if (!getting->is_sized &&
	    (getting->is_slow || bound(request, request->next) > session->window.size_bytes))
		size_up(getting);
	need_bytes = bound(request, request->next);
	wish_bytes = wish(getting);
	has_room = getting->is_starved ? need_bytes <= session->window.size_bytes :
					 kvp_session_provide(session, need_bytes, wish_bytes);
	if (has_room < 0)
		return has_room;
	getting->nr_retries = getting->retried == request->next ? getting->nr_retries + 1 : 0;
	getting->retried = request->next;
	if (!has_room || getting->nr_retries > 2 * MAX_RETRIES) {
		getting->is_starved |=
			!has_room && need_bytes <= kvp_tenant_value_limit(session->peer->tenant);
		return kvp_session_settle(session, -ENOENT, 0);
	}
	if (getting->is_slow)
		return get_from_below(getting, wish_bytes);
	return get_from_ram(getting,
			    kvp_max(wish_bytes, kvp_max(KVP_WINDOW_HOT_BYTES, 2 * need_bytes)));
}

int kvp_serve_get(struct kvp_session *session)
{
	struct kvp_request *request = &session->request;
	struct getting getting = { .session = session, .request = request };
	int err = 0;

	for (uint32_t i = 0; i < request->nr_items; i++)
		request->segments[i].len_bytes =
			kvp_min(request->wire[i].len_bytes, KVP_MAX_VALUE_BYTES);
	while (!err && request->next < request->nr_items)
		err = advance(&getting);
	return err;
}
