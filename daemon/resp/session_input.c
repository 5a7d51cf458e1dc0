/*
 * session_input.c - read from a peer into a buffer that grows with what arrives.
 *
 * Many large values that arrive at once could fill the tenant's buffers with halves, none of
 * which can be finished. So a large command is first promised its length, or waits, in the
 * socket. A promise is only a number: nothing is charged for it, and a slow peer loses it.
 */
#include <errno.h>
#include <sys/socket.h>

#include "base/error.h"
#include "daemon/log.h"
#include "daemon/resp/session.h"

/* How long the first in line waits for a promise, and then for memory. */
#define PATIENCE_NS UINT64_C(1000000000)
#define FIRST_GROWTH_BYTES (128 * KIB)
/* For the options after a value. */
#define SLACK_BYTES 256

void kvp_resp_withdraw_promise(struct kvp_resp_session *session)
{
	if (!session->promised_bytes)
		return;
	session->home->pool.promised_bytes -= session->promised_bytes;
	session->home->pool.has_eased = true;
	session->promised_bytes = 0;
}

static bool admit(struct kvp_resp_session *session, uint64_t goal_bytes)
{
	struct kvp_resp_pool *pool = &session->home->pool;
	uint64_t promised_bytes = pool->promised_bytes;

	if (!session->is_admitted && promised_bytes && session->waited_ns < PATIENCE_NS &&
	    promised_bytes + goal_bytes > kvp_tenant_buffer_limit(pool->tenant) / 4 * 3)
		return false;
	if (goal_bytes > session->promised_bytes &&
	    (session->promised_bytes || !session->is_admitted)) {
		pool->promised_bytes += goal_bytes - session->promised_bytes;
		session->promised_bytes = goal_bytes;
	}
	session->is_admitted = true;
	return true;
}

/* A cache may drop a value, and some clients cannot cope with an error. Anything else gets one. */
static enum kvp_resp_stop go_without(struct kvp_resp_session *session)
{
	struct kvp_resp_scan *scan = &session->scan;
	struct kvp_resp_buffer *in = &session->in;
	uint64_t arrived_bytes = kvp_resp_buffer_used(in) - session->queued_bytes - scan->len_bytes;

	session->home->tenant->counters.buffers_refused++;
	kvp_resp_withdraw_promise(session);
	if (session->phase == KVP_RESP_DIRECT && scan->awaited_bytes > arrived_bytes + 2 &&
	    scan->awaited_bytes > KVP_RESP_MAX_KEY_BYTES + 2 && arrived_bytes > SLACK_BYTES) {
		kvp_log_sparingly("%s: a value is dropped for want of buffers",
				  session->peer->label);
		session->is_dropped = true;
		session->unwanted_bytes = scan->awaited_bytes - 2 - arrived_bytes;
		kvp_resp_elide(scan, in->data + in->start);
		in->end -= arrived_bytes;
		return KVP_RESP_GO_ON;
	}
	kvp_error_set("the tenant's connections have used up their %s of buffers",
		      kvp_size_format(kvp_tenant_buffer_limit(session->home->tenant)).text);
	if (!scan->nr_args || kvp_resp_buffer_room(&session->out) < KVP_RESP_REPLY_BYTES)
		return kvp_resp_give_up(session);
	kvp_resp_refuse(session, "OOM");
	return KVP_RESP_GO_ON;
}

static enum kvp_resp_stop grow_for_command(struct kvp_resp_session *session, uint64_t goal_bytes)
{
	uint64_t used_bytes = kvp_resp_buffer_used(&session->in);
	const struct kvp_resp_growth growth = {
		.capacity = kvp_clamp(goal_bytes, used_bytes + used_bytes / 4,
				      kvp_max(2 * used_bytes, FIRST_GROWTH_BYTES)),
		.goal_bytes = goal_bytes,
		.may_wait = session->may_wait,
	};
	int err;

	if (!admit(session, goal_bytes))
		return KVP_RESP_WANTS_ROOM;
	err = kvp_resp_buffer_grow(&session->in, &session->home->pool, &growth);
	if (err == -EAGAIN)
		return KVP_RESP_WANTS_WORKER;
	if (err && (session->is_dropped || session->waited_ns >= 2 * PATIENCE_NS))
		return go_without(session);
	return err ? KVP_RESP_WANTS_ROOM : KVP_RESP_GO_ON;
}

static enum kvp_resp_stop make_room_for_command(struct kvp_resp_session *session)
{
	struct kvp_resp_buffer *in = &session->in;
	uint64_t goal_bytes = session->queued_bytes + session->scan.len_bytes +
			      session->scan.awaited_bytes + SLACK_BYTES;

	if (!in->pool || in->start + goal_bytes > in->capacity || !kvp_resp_buffer_room(in))
		kvp_resp_buffer_compact(in);
	return kvp_resp_buffer_room(in) ? KVP_RESP_GO_ON : grow_for_command(session, goal_bytes);
}

/* For a peer that writes all its commands before it reads a reply. */
static enum kvp_resp_stop make_room_for_backlog(struct kvp_resp_session *session)
{
	struct kvp_resp_buffer *in = &session->in;
	const struct kvp_resp_growth growth = { in->capacity + in->capacity / 2, .is_backlog = true,
						.may_wait = session->may_wait };
	int err;

	if (!kvp_resp_buffer_room(in) && in->start >= in->capacity / 4)
		kvp_resp_buffer_compact(in);
	if (kvp_resp_buffer_room(in))
		return KVP_RESP_GO_ON;
	err = kvp_resp_buffer_grow(in, &session->home->pool, &growth);
	if (err)
		return err == -EAGAIN ? KVP_RESP_WANTS_WORKER : KVP_RESP_CLOGGED;
	return KVP_RESP_GO_ON;
}

enum kvp_resp_stop kvp_resp_receive(struct kvp_resp_session *session, bool is_backlog)
{
	enum kvp_resp_stop stop =
		is_backlog ? make_room_for_backlog(session) : make_room_for_command(session);
	struct kvp_resp_buffer *in = &session->in;
	uint64_t room_bytes = kvp_resp_buffer_room(in);
	ssize_t len_bytes;

	if (stop || !room_bytes)
		return stop;
	if (session->unwanted_bytes)
		room_bytes = kvp_min(room_bytes, session->unwanted_bytes);
	len_bytes = recv(session->peer->fd, in->data + in->end, room_bytes, 0);
	/* A short read has emptied the socket, or nearly, and the loop will say if not. */
	session->is_readable = len_bytes == (ssize_t)room_bytes;
	if (len_bytes <= 0) {
		session->has_hung_up = !len_bytes || (errno != EAGAIN && errno != EINTR);
		return KVP_RESP_GO_ON;
	}
	session->moved_bytes += len_bytes;
	session->work_bytes += len_bytes / 4;
	if (session->unwanted_bytes)
		session->unwanted_bytes -= len_bytes;
	else
		in->end += len_bytes;
	return KVP_RESP_GO_ON;
}
