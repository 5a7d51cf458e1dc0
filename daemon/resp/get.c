/* get.c - GET and MGET: from RAM straight into the socket, or from the disk into the output. */
#include <errno.h>

#include "daemon/resp/session.h"

/* "$268435456\r\n" and "\r\n". */
#define FRAME_BYTES 14
/* The room that a pipeline of large values asks for at once. */
#define RAM_BATCH_BYTES (256 * KIB)
#define DISK_BATCH_BYTES (8 * MIB)
/* Less is copied into the output, where several replies share a system call. */
#define MIN_DIRECT_BYTES (48 * KIB)
#define MIN_WIDE_BYTES (128 * KIB)
#define MIN_BACKLOG_BYTES (32 * KIB)
#define MAX_PARTS 256

/* Pieces of replies, on their way to the socket or the output. */
struct gathering {
	struct kvp_resp_session *session;
	bool is_direct;
	uint32_t nr_parts;
	struct iovec parts[MAX_PARTS];
	char heads[KVP_MAX_LOANS][KVP_RESP_HEAD_BYTES];
};

static void gather(struct gathering *gathering, const void *bytes, uint64_t len_bytes)
{
	if (!gathering->is_direct) {
		kvp_resp_reply_raw(gathering->session, bytes, len_bytes);
		return;
	}
	if (gathering->nr_parts == MAX_PARTS) {
		kvp_resp_send(gathering->session, gathering->parts, gathering->nr_parts);
		gathering->nr_parts = 1;
	}
	gathering->parts[gathering->nr_parts++] = (struct iovec){ (void *)bytes, len_bytes };
}

static void gather_value(struct gathering *gathering, struct kvp_value *loan, uint64_t len_bytes,
			 char *head)
{
	struct iovec parts[MAX_PARTS];

	gather(gathering, head, kvp_resp_format_head(head, '$', len_bytes));
	for (uint64_t offset_bytes = 0; offset_bytes < len_bytes;) {
		uint32_t nr_parts = kvp_loan_parts(loan, offset_bytes, parts, MAX_PARTS);

		for (uint32_t i = 0; i < nr_parts && offset_bytes < len_bytes; i++) {
			gather(gathering, parts[i].iov_base,
			       kvp_min(parts[i].iov_len, len_bytes - offset_bytes));
			offset_bytes += parts[i].iov_len;
		}
	}
	gather(gathering, "\r\n", 2);
}

/* Makes the item say what the peer gets. */
static void judge(struct kvp_block_item *item, const uint8_t *footer)
{
	struct kvp_resp_facts facts =
		kvp_resp_record_facts(item->status ? 0 : item->value_bytes, footer);

	item->status = facts.exists ? 0 : -ENOENT;
	item->value_bytes = facts.len_bytes;
}

static void deliver(struct kvp_resp_session *session, struct kvp_block_item *items,
		    struct kvp_value **loans, uint32_t count)
{
	const char *nil = session->speaks_resp3 ? "_\r\n" : "$-1\r\n";
	uint8_t footer[KVP_RESP_FOOTER_BYTES];
	struct gathering gathering;
	uint64_t total_bytes = 0;

	for (uint32_t i = 0; i < count; i++) {
		if (kvp_resp_has_footer(items[i].value_bytes))
			kvp_loan_copy_tail(loans[i], footer, sizeof(footer));
		judge(&items[i], footer);
		total_bytes += items[i].value_bytes;
	}
	if (total_bytes >= MIN_WIDE_BYTES)
		kvp_resp_widen(session);
	gathering.session = session;
	gathering.is_direct = total_bytes >= MIN_DIRECT_BYTES && !session->is_blocked;
	gathering.nr_parts = 1;
	for (uint32_t i = 0; i < count; i++) {
		if (items[i].status)
			gather(&gathering, nil, strlen(nil));
		else
			gather_value(&gathering, loans[i], items[i].value_bytes,
				     gathering.heads[i]);
	}
	if (gathering.is_direct)
		kvp_resp_send(session, gathering.parts, gathering.nr_parts);
	session->work_bytes += total_bytes + count * KVP_RESP_KEY_WORK_BYTES;
}

/* Room for one such value, and better for @wanted_bytes. */
static enum kvp_resp_stop reserve(struct kvp_resp_session *session, uint64_t len_bytes,
				  uint64_t wanted_bytes)
{
	const uint64_t frames_bytes = KVP_MAX_LOANS * FRAME_BYTES;
	const struct kvp_resp_pool *pool = &session->home->pool;

	if (wanted_bytes > len_bytes && !session->is_blocked && !session->waited_ns &&
	    pool->lent_bytes + wanted_bytes <= kvp_tenant_buffer_limit(pool->tenant) / 4)
		len_bytes = wanted_bytes;
	return kvp_resp_reserve(session, len_bytes + frames_bytes);
}

/* ---- From the disk ---- */

/* Gives leading items a segment each in the output, where its reply would have the value. */
static uint32_t lay_out(struct kvp_resp_session *session, struct kvp_block_item *items,
			uint32_t nr_items, struct kvp_segment *segments)
{
	char *at = session->out.data + session->out.end, head[KVP_RESP_HEAD_BYTES];
	const char *end = at + kvp_resp_buffer_room(&session->out);
	uint32_t count = 0;

	for (; count < nr_items; count++) {
		uint64_t len_bytes = items[count].value_bytes;

		if (len_bytes + FRAME_BYTES > (uint64_t)(end - at))
			break;
		at += kvp_resp_format_head(head, '$', len_bytes);
		segments[count] = (struct kvp_segment){ at, len_bytes };
		items[count].segments = &segments[count];
		items[count].nr_segments = 1;
		at += len_bytes + 2;
	}
	return count;
}

static enum kvp_resp_stop read_stored(struct kvp_resp_session *session,
				      const struct kvp_block_item *wanted, uint32_t nr_items,
				      uint32_t *nr_done)
{
	struct kvp_block_item items[KVP_MAX_LOANS];
	struct kvp_block_batch batch = kvp_resp_batch(session, KVP_BLOCK_PROBE, items, nr_items);
	struct kvp_segment segments[KVP_MAX_LOANS];
	uint64_t total_bytes = 0;
	enum kvp_resp_stop stop;

	memcpy(items, wanted, nr_items * sizeof(*items));
	if (kvp_blocks_run(&batch))
		return kvp_resp_give_up(session);
	if (!kvp_resp_is_servable(session, items->value_bytes))
		return KVP_RESP_GO_ON;
	for (uint32_t i = 0; i < nr_items; i++)
		total_bytes += items[i].value_bytes;
	stop = reserve(session, items->value_bytes, kvp_min(total_bytes, DISK_BATCH_BYTES));
	if (stop)
		return stop;
	batch.op = KVP_BLOCK_GET;
	batch.nr_items = nr_items = lay_out(session, items, nr_items, segments);
	if (kvp_tenant_run(session->home->tenant, &batch))
		return kvp_resp_give_up(session);
	/* A value that has grown since the probe is asked for again. */
	for (uint32_t i = 0; i < nr_items && items[i].status != -ERANGE; i++, ++*nr_done) {
		const uint8_t *record = segments[i].data;

		judge(&items[i], record + kvp_excess(items[i].value_bytes, KVP_RESP_FOOTER_BYTES));
		if (items[i].status)
			kvp_resp_reply_nil(session);
		else
			kvp_resp_reply_bytes(session,
					     &(struct kvp_bytes){ record, items[i].value_bytes });
		session->work_bytes += items[i].value_bytes + KVP_RESP_KEY_WORK_BYTES;
	}
	return KVP_RESP_GO_ON;
}

/* ---- From RAM ---- */

/* While the peer does not read, the smaller of its backlogs is the one to grow. */
static bool is_backed_up(struct kvp_resp_session *session)
{
	uint64_t limit_bytes = kvp_max(kvp_resp_buffer_used(&session->in), MIN_BACKLOG_BYTES);

	if (kvp_resp_buffer_used(&session->out) > MIN_BACKLOG_BYTES)
		kvp_resp_flush(session);
	return kvp_resp_buffer_used(&session->out) > limit_bytes;
}

/* Replies for leading items. Nothing is lent but what the output could hold. */
static enum kvp_resp_stop fetch(struct kvp_resp_session *session, struct kvp_block_item *items,
				uint32_t nr_items, uint32_t *nr_done)
{
	struct kvp_block_batch batch = kvp_resp_batch(session, KVP_BLOCK_GET, items, nr_items);
	uint64_t max_bytes = session->may_wait ?
				     session->rules.max_value_bytes + KVP_RESP_MAX_TRAILER_BYTES :
				     KVP_RESP_LOOP_COPY_BYTES;
	uint64_t began_ns = kvp_now_ns(), len_bytes;
	struct kvp_value *loans[KVP_MAX_LOANS];

	*nr_done = 0;
	if (is_backed_up(session))
		return KVP_RESP_BACKED_UP;
	*nr_done = kvp_loans_take_within(
		&batch,
		kvp_min(kvp_resp_buffer_room(&session->out) - nr_items * FRAME_BYTES, max_bytes),
		loans);
	if (*nr_done) {
		deliver(session, items, loans, *nr_done);
		kvp_loans_return(session->home->tenant->pager, loans, *nr_done);
		kvp_tenant_count(session->home->tenant, &batch, *nr_done, KVP_CACHE_RAM, began_ns);
		if (*nr_done == nr_items || items[*nr_done].status != -ERANGE ||
		    items[*nr_done].value_bytes > RAM_BATCH_BYTES / 2 || session->is_blocked)
			return KVP_RESP_GO_ON;
	}
	len_bytes = items[*nr_done].value_bytes;
	if (!kvp_resp_is_servable(session, len_bytes)) {
		kvp_resp_reply_nil(session);
		*nr_done = 1;
		return KVP_RESP_GO_ON;
	}
	if (items[*nr_done].status == -ERANGE && len_bytes <= max_bytes)
		return reserve(session, len_bytes,
			       kvp_min(len_bytes * (nr_items - *nr_done), RAM_BATCH_BYTES));
	return session->may_wait ? read_stored(session, items, nr_items, nr_done) :
				   KVP_RESP_WANTS_WORKER;
}

enum kvp_resp_stop kvp_resp_get(struct kvp_resp_session *session,
				const struct kvp_resp_request *request)
{
	struct kvp_block_item items[KVP_MAX_LOANS];
	struct kvp_resp_request next = *request;
	uint64_t ends[KVP_MAX_LOANS];
	uint32_t count = 0, nr_done;
	enum kvp_resp_stop stop;

	do {
		items[count] = kvp_resp_item(kvp_resp_next_arg(&next.args));
		ends[count++] = next.len_bytes;
	} while (count < KVP_MAX_LOANS && kvp_resp_look_ahead(session, &next));
	stop = fetch(session, items, count, &nr_done);
	if (nr_done)
		kvp_resp_finish(session, ends[nr_done - 1]);
	return stop;
}

enum kvp_resp_stop kvp_resp_mget(struct kvp_resp_session *session,
				 const struct kvp_resp_request *request)
{
	const char *at = request->args + session->resume_bytes;
	struct kvp_block_item items[KVP_MAX_LOANS];
	uint64_t ends[KVP_MAX_LOANS];
	uint32_t count = 0, nr_done;
	enum kvp_resp_stop stop;

	if (!session->has_begun)
		kvp_resp_reply_head(session, '*', request->nr_args);
	session->has_begun = true;
	do {
		items[count] = kvp_resp_item(kvp_resp_next_arg(&at));
		ends[count++] = at - request->args;
	} while (count < KVP_MAX_LOANS && at < request->end);
	stop = fetch(session, items, count, &nr_done);
	if (nr_done)
		session->resume_bytes = ends[nr_done - 1];
	if (request->args + session->resume_bytes == request->end)
		kvp_resp_finish(session, request->len_bytes);
	return stop;
}
