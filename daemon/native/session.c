/* session.c - serve one client's requests, in turn. */
#include "daemon/native/session.h"

#include <stdlib.h>
#include <sys/socket.h>

#include "daemon/control.h"

void kvp_session_dismiss(struct kvp_session *session)
{
	if (!atomic_exchange(&session->is_dismissed, true))
		shutdown(session->peer->fd, SHUT_RDWR);
}

/* Whoever dismisses it looks at is_writing afterwards, so one of the two sees the other. */
int kvp_session_begin_write(struct kvp_session *session)
{
	session->is_writing = true;
	if (!session->is_dismissed)
		return 0;
	kvp_session_end_write(session);
	return kvp_fail(-EPIPE, "the connection was ended");
}

static int serve_flush(struct kvp_session *session)
{
	struct kvp_wire_reply reply = { 0 };

	reply.status = kvp_household_flush(session->household, &reply.count);
	return kvp_session_reply(session, reply, NULL);
}

static int serve_invalidate(struct kvp_session *session, const struct kvp_wire_space *name)
{
	struct kvp_wire_reply reply = { .status = kvp_household_lodge(session, name) };

	if (!reply.status) {
		if (kvp_session_begin_write(session))
			return -EPIPE;
		reply.status =
			kvp_tenant_invalidate(session->peer->tenant, session->lodging->space);
		kvp_session_end_write(session);
		reply.birth = session->lodging->birth;
		reply.count = kvp_lodging_generation(session->lodging);
	}
	return kvp_session_reply(session, reply, NULL);
}

static int serve_control(struct kvp_session *session, const char *request, uint32_t len_bytes)
{
	struct kvp_wire_reply reply = { 0 };
	char *text = NULL;
	int err;

	if (strlen(request) != len_bytes)
		return kvp_fail(-EPROTO, "a control request has a zero byte");
	reply.status = kvp_control(session->peer, request, &text);
	if (!reply.status && strlen(text) > KVP_WIRE_MAX_TEXT_BYTES)
		reply.status = kvp_fail(-E2BIG, "the answer is too long for a reply");
	err = kvp_session_reply(session, reply, reply.status ? NULL : text);
	free(text);
	return err;
}

/* These may take long and need no window, which others may have meanwhile. */
static int serve_errand(struct kvp_session *session, const struct kvp_wire_header *header)
{
	union {
		struct kvp_wire_space name;
		char text[KVP_CONTROL_MAX_REQUEST_BYTES + 1];
	} body;
	int err;

	if (header->type == KVP_WIRE_INVALIDATE && header->body_bytes != sizeof(body.name))
		return kvp_fail(-EPROTO, "an invalidation has %u bytes", header->body_bytes);
	if (header->body_bytes >= sizeof(body.text))
		return kvp_fail(-E2BIG, "a control request of %u bytes is above the limit of %d",
				header->body_bytes, KVP_CONTROL_MAX_REQUEST_BYTES);
	err = kvp_session_read(session, &body, header->body_bytes);
	if (err)
		return err;
	body.text[header->body_bytes] = '\0';
	kvp_session_begin_turn(session);
	pthread_mutex_unlock(&session->window.lock);
	if (header->type == KVP_WIRE_FLUSH)
		err = serve_flush(session);
	else if (header->type == KVP_WIRE_INVALIDATE)
		err = serve_invalidate(session, &body.name);
	else
		err = serve_control(session, body.text, header->body_bytes);
	pthread_mutex_lock(&session->window.lock);
	return err;
}

static int serve(struct kvp_session *session)
{
	struct kvp_wire_header header;
	int err = kvp_session_await_header(session, &header);

	if (err)
		return err;
	if (header.type < KVP_WIRE_BLOCKS || header.type > KVP_WIRE_CONTROL)
		return kvp_fail(-EPROTO, "a message of type %u is no request", header.type);
	if (header.type != KVP_WIRE_CONTROL && !session->window.board)
		return kvp_fail(-EPROTO, "this connection is only for control requests");
	if (session->window.board && !kvp_window_catch_up(&session->window))
		return kvp_fail(-EPROTO, "a request came before the last one had ended");
	return header.type == KVP_WIRE_BLOCKS ? kvp_serve_blocks(session, header.body_bytes) :
						serve_errand(session, &header);
}

static void blame(struct kvp_session *session, int err)
{
	if (err != -EPROTO && err != -E2BIG && err != -ETIMEDOUT)
		return;
	kvp_native_say_farewell(session->peer->fd, err, kvp_error_message());
	kvp_peer_blame(session->peer, err == -EPROTO ? KVP_OFFENCE_MALFORMED :
				      err == -E2BIG  ? KVP_OFFENCE_LIMIT :
						       KVP_OFFENCE_STALLED);
}

void kvp_session_run(struct kvp_session *session)
{
	struct kvp_shared_window *window = &session->window;
	int err;

	pthread_mutex_lock(&window->lock);
	err = kvp_session_greet(session);
	while (!err)
		err = serve(session);
	kvp_session_end_turn(session, true);
	blame(session, err);
	if (window->board) {
		kvp_window_close(window);
		kvp_tenant_uncharge(window->tenant, KVP_SESSION_BYTES);
	}
	if (session->household)
		kvp_household_leave(session);
	pthread_mutex_unlock(&window->lock);
}
