/* talk.c - read from a client, write to it, and wait for it no longer than it deserves. */
#include <sys/socket.h>

#include "daemon/native/session.h"

/* While others wait for memory, a client that has a window may stall for no longer than this. */
#define PRESSED_STALL_NS 500000000
/* It must also empty or fill its window at about 20 MB/s. */
#define PRESSED_NS_PER_BYTE 50
#define PRESSURE_POLL_NS 100000000

/* One wait for a client: for a message, for notes, or for room. It starts as zeros. */
struct vigil {
	uint64_t moved_ns; /* 0 if it has just done so */
	uint64_t pressed_ns; /* when others were first seen to wait for memory */
};

static bool is_pressed(const struct kvp_session *session)
{
	return session->household && session->household->nr_claimants && session->window.size_bytes;
}

/* Fails however the client moves, or it could keep its window from others for ever. */
static int check_pace(struct kvp_session *session, struct vigil *vigil)
{
	uint64_t now_ns;

	if (session->is_dismissed)
		return kvp_fail(-EPIPE, "the connection was ended");
	if (!is_pressed(session))
		return 0;
	now_ns = kvp_now_ns();
	if (!vigil->pressed_ns)
		vigil->pressed_ns = now_ns;
	if (now_ns <
	    vigil->pressed_ns + PRESSED_STALL_NS + session->window.size_bytes * PRESSED_NS_PER_BYTE)
		return 0;
	return kvp_fail(-ETIMEDOUT, "the client dawdled for %.3g s while others waited for memory",
			(double)(now_ns - vigil->pressed_ns) / 1e9);
}

/* Fails if it has stalled. Either way it gives the time for the next look. */
static int check_stall(struct kvp_session *session, struct vigil *vigil, uint64_t *limit_ns)
{
	uint64_t now_ns = kvp_now_ns(), stall_ns = session->stall_ns;

	if (!vigil->moved_ns)
		vigil->moved_ns = now_ns;
	if (is_pressed(session))
		stall_ns = kvp_min(stall_ns, PRESSED_STALL_NS);
	*limit_ns = kvp_min(vigil->moved_ns + stall_ns, now_ns + PRESSURE_POLL_NS);
	if (now_ns < vigil->moved_ns + stall_ns)
		return 0;
	return kvp_fail(-ETIMEDOUT, "the client stalled for %.3g s in the middle of a request",
			(double)(now_ns - vigil->moved_ns) / 1e9);
}

static int watch(struct kvp_session *session, struct vigil *vigil, uint64_t *limit_ns)
{
	int err = check_stall(session, vigil, limit_ns);

	return err ? err : check_pace(session, vigil);
}

/* It looks once more before it calls that a stall, since it may be the daemon that was stopped. */
static int await_client(struct kvp_session *session, bool for_steps, struct vigil *vigil)
{
	struct kvp_link *link = &session->link;
	uint64_t steps = link->seen_steps, limit_ns;
	uint32_t unread_bytes = kvp_link_unread_bytes(link);
	int verdict, err = check_pace(session, vigil);

	if (err)
		return err;
	verdict = check_stall(session, vigil, &limit_ns);
	err = kvp_link_wait(link, for_steps, limit_ns);
	if (err && err != -ETIMEDOUT)
		return err;
	if (for_steps ? link->seen_steps == steps : kvp_link_unread_bytes(link) <= unread_bytes)
		return verdict;
	vigil->moved_ns = 0;
	return 0;
}

/* Returns 1 if the inbox then begins with the header of another kind of message. */
static int skip_nudges(struct kvp_link *link, struct kvp_wire_header *header)
{
	int found;

	while ((found = kvp_link_peek(link, header)) > 0 && header->type == KVP_WIRE_NUDGE)
		kvp_link_take(link, NULL, sizeof(*header));
	return found;
}

/* With the window's lock, which it drops while a client that holds nothing is quiet. */
static int await_request(struct kvp_session *session, struct vigil *vigil)
{
	struct kvp_shared_window *window = &session->window;
	uint64_t limit_ns = KVP_LINK_FOREVER;
	int err;

	if (!session->hello.role || kvp_link_unread_bytes(&session->link))
		return await_client(session, false, vigil);
	if (window->board && !kvp_window_catch_up(window)) {
		/* It is copying the last values. That is not worth a nudge, so we look later. */
		uint64_t steps = kvp_wire_load(&window->board->client.steps);

		if (steps != session->link.seen_steps)
			vigil->moved_ns = 0;
		session->link.seen_steps = steps;
		err = watch(session, vigil, &limit_ns);
		if (err)
			return err;
	} else if (window->board) {
		*vigil = (struct vigil){ 0 };
		limit_ns = kvp_window_trim(window, kvp_now_ns());
	}
	pthread_mutex_unlock(&window->lock);
	err = kvp_link_wait(&session->link, false, limit_ns);
	pthread_mutex_lock(&window->lock);
	return err == -ETIMEDOUT ? 0 : err;
}

int kvp_session_await_header(struct kvp_session *session, struct kvp_wire_header *header)
{
	struct vigil vigil = { 0 };
	int found;

	while (!(found = skip_nudges(&session->link, header))) {
		int err = await_request(session, &vigil);

		if (err)
			return err;
	}
	if (found < 0)
		return found;
	kvp_link_take(&session->link, NULL, sizeof(*header));
	return session->is_dismissed ? kvp_fail(-EPIPE, "the connection was ended") : 0;
}

int kvp_session_read(struct kvp_session *session, void *data, size_t len_bytes)
{
	struct vigil vigil = { 0 };

	for (size_t done_bytes = 0;;) {
		int err;

		done_bytes += kvp_link_take(&session->link, data ? (char *)data + done_bytes : NULL,
					    len_bytes - done_bytes);
		if (done_bytes == len_bytes)
			return 0;
		err = kvp_link_receive(&session->link);
		if (!err)
			err = await_client(session, false, &vigil);
		else if (err > 0)
			vigil.moved_ns = 0;
		if (err < 0)
			return err;
	}
}

int kvp_session_send(struct kvp_session *session, struct iovec *parts, int nr_parts, int fd)
{
	uint64_t left_bytes = 0, limit_ns;
	struct vigil vigil = { 0 };

	kvp_session_end_turn(session, true);
	for (int i = 0; i < nr_parts; i++)
		left_bytes += parts[i].iov_len;
	while (left_bytes) {
		ssize_t sent_bytes = kvp_link_send(&session->link, parts, nr_parts, fd);
		int err = sent_bytes ? 0 : watch(session, &vigil, &limit_ns);

		if (sent_bytes < 0 || err)
			return err ? err : (int)sent_bytes;
		if (!sent_bytes) {
			kvp_link_wait_to_send(&session->link, limit_ns);
			continue;
		}
		left_bytes -= sent_bytes;
		vigil.moved_ns = 0;
		fd = -1;
	}
	return 0;
}

int kvp_session_reply(struct kvp_session *session, struct kvp_wire_reply reply, const char *text)
{
	const char *shown = text ? text : reply.status ? kvp_error_message() : "";
	struct kvp_wire_header header =
		kvp_wire_header(KVP_WIRE_REPLY, sizeof(reply) + strlen(shown));
	struct iovec parts[] = { { &header, sizeof(header) },
				 { &reply, sizeof(reply) },
				 { (void *)shown, strlen(shown) } };

	kvp_wire_swap_reply(&reply);
	return kvp_session_send(session, parts, ARRAY_SIZE(parts), -1);
}

void kvp_native_say_farewell(int fd, int err, const char *text)
{
	size_t len_bytes = strnlen(text, KVP_MESSAGE_BYTES);
	struct kvp_wire_reply reply = { .status = err };
	struct kvp_wire_header header = kvp_wire_header(KVP_WIRE_REPLY, sizeof(reply) + len_bytes);
	struct iovec parts[] = { { &header, sizeof(header) },
				 { &reply, sizeof(reply) },
				 { (void *)text, len_bytes } };

	kvp_wire_swap_reply(&reply);
	(void)sendmsg(fd, &(struct msghdr){ .msg_iov = parts, .msg_iovlen = ARRAY_SIZE(parts) },
		      MSG_NOSIGNAL | MSG_DONTWAIT);
}

int kvp_session_await_notes(struct kvp_session *session, uint64_t nr_notes)
{
	struct kvp_shared_window *window = &session->window;
	struct kvp_wire_header header;
	struct vigil vigil = { 0 };

	for (;;) {
		int err;

		if (window->nr_taken >= nr_notes || kvp_window_catch_up(window) ||
		    window->nr_taken >= nr_notes)
			return 0;
		err = skip_nudges(&session->link, &header);
		if (err > 0)
			return kvp_fail(-EPROTO, "a request came before the last one had ended");
		if (!err)
			err = await_client(session, true, &vigil);
		if (err)
			return err;
	}
}

/* Once they have run out it waits for half, or the two ends would take turns at each. */
int kvp_session_await_slot(struct kvp_session *session)
{
	if (kvp_window_free_notes(&session->window))
		return 0;
	return kvp_session_await_notes(session, session->window.nr_posted - KVP_WIRE_NOTES / 2);
}

int kvp_session_settle(struct kvp_session *session, int status, uint64_t value_bytes)
{
	const struct kvp_wire_note note = { .kind = KVP_NOTE_RESULT,
					    .status = status,
					    .len_bytes = value_bytes };
	int err = kvp_session_await_slot(session);

	if (err)
		return err;
	kvp_window_post(&session->window, note, false);
	kvp_link_step(&session->link);
	session->request.next++;
	return 0;
}
