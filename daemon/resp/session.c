/* session.c - take a connection's turn: run what has arrived, read on, and send the replies. */
#include "daemon/resp/session.h"

#include <sys/socket.h>

#include "base/error.h"

#define MAX_LOGIN_BYTES 4096
/* For a command's key and options, beside the longest value. */
#define COMMAND_SLACK_BYTES (16 * KIB)
#define MAX_DRAINED_READS 8

void kvp_resp_session_init(struct kvp_resp_session *session, struct kvp_peer *peer, uint64_t id)
{
	/* The buffers' pages stay untouched. */
	memset(session, 0, offsetof(struct kvp_resp_session, in));
	session->peer = peer;
	session->id = id;
	kvp_resp_buffer_init(&session->in);
	kvp_resp_buffer_init(&session->out);
}

static void discard(struct kvp_resp_buffer *buffer)
{
	kvp_resp_buffer_consume(buffer, kvp_resp_buffer_used(buffer));
	kvp_resp_buffer_release(buffer);
}

void kvp_resp_session_end(struct kvp_resp_session *session)
{
	kvp_resp_withdraw_promise(session);
	discard(&session->in);
	discard(&session->out);
	if (session->widened_by)
		session->widened_by->nr_wide--;
	/* Closing a socket with unread input resets it, and the peer may lose our last words. */
	for (int i = 0; i < MAX_DRAINED_READS &&
			recv(session->peer->fd, session->in.own, sizeof(session->in.own), 0) > 0;
	     i++)
		;
	kvp_peer_end(session->peer);
}

void kvp_resp_session_slim(struct kvp_resp_session *session)
{
	kvp_resp_withdraw_promise(session);
	kvp_resp_buffer_trim(&session->in);
	kvp_resp_buffer_trim(&session->out);
}

static struct kvp_resp_rules rules_of(const struct kvp_tenant *tenant)
{
	uint64_t value_bytes;

	if (!tenant)
		return (struct kvp_resp_rules){ .max_command_bytes = MAX_LOGIN_BYTES };
	value_bytes = kvp_min(kvp_tenant_value_limit(tenant), KVP_RESP_MAX_VALUE_BYTES);
	return (struct kvp_resp_rules){ value_bytes, value_bytes + COMMAND_SLACK_BYTES, true };
}

static bool is_foreign(const struct kvp_resp_session *session, const struct kvp_resp_buffer *buffer)
{
	return buffer->pool && buffer->pool != &session->home->pool;
}

/* After a login in the middle of a long pipeline. */
static enum kvp_resp_stop settle_in(struct kvp_resp_session *session)
{
	if (!is_foreign(session, &session->in) && !is_foreign(session, &session->out))
		return KVP_RESP_GO_ON;
	if (!session->may_wait)
		return KVP_RESP_WANTS_WORKER;
	if (kvp_resp_buffer_transfer(&session->in, &session->home->pool) ||
	    kvp_resp_buffer_transfer(&session->out, &session->home->pool))
		return kvp_resp_give_up(session);
	return KVP_RESP_GO_ON;
}

static enum kvp_resp_stop converse(struct kvp_resp_session *session)
{
	enum kvp_resp_stop stop = settle_in(session);

	while (!stop) {
		stop = kvp_resp_run(session);
		if (stop == KVP_RESP_WANTS_INPUT && session->has_hung_up)
			return KVP_RESP_ENDS;
		if (stop == KVP_RESP_BACKED_UP && (session->has_hung_up || !session->home->tenant))
			return KVP_RESP_CLOGGED;
		if (session->is_readable &&
		    (stop == KVP_RESP_WANTS_INPUT || stop == KVP_RESP_BACKED_UP))
			stop = kvp_resp_receive(session, stop == KVP_RESP_BACKED_UP);
	}
	return stop;
}

static void give_back(struct kvp_resp_session *session)
{
	if (session->is_ending) {
		kvp_resp_withdraw_promise(session);
		discard(&session->in);
	}
	if (kvp_resp_buffer_used(&session->in) <= KVP_RESP_OWN_BYTES / 2)
		kvp_resp_buffer_release(&session->in);
	if (kvp_resp_buffer_used(&session->out) <= KVP_RESP_OWN_BYTES / 2)
		kvp_resp_buffer_release(&session->out);
}

enum kvp_resp_stop kvp_resp_turn(struct kvp_resp_session *session, bool may_wait, bool is_readable)
{
	enum kvp_resp_stop stop;

	session->rules = rules_of(session->home->tenant);
	session->work_bytes = 0;
	session->may_wait = may_wait;
	session->is_readable = is_readable;
	session->is_blocked = false;
	stop = session->is_ending ? KVP_RESP_ENDS : converse(session);
	session->is_ending = stop == KVP_RESP_ENDS;
	session->holds_replies = !may_wait && stop == KVP_RESP_WANTS_INPUT && !session->out.pool &&
				 kvp_resp_buffer_used(&session->out);
	if (!session->holds_replies)
		kvp_resp_flush(session);
	give_back(session);
	if (stop != KVP_RESP_WANTS_ROOM && stop != KVP_RESP_WANTS_WORKER)
		session->waited_ns = 0;
	if (session->is_broken)
		return KVP_RESP_ENDS;
	return session->is_ending && kvp_resp_buffer_used(&session->out) ? KVP_RESP_CLOGGED : stop;
}

enum kvp_resp_stop kvp_resp_send_held(struct kvp_resp_session *session)
{
	session->holds_replies = false;
	kvp_resp_flush(session);
	return session->is_broken ? KVP_RESP_ENDS : KVP_RESP_WANTS_INPUT;
}
