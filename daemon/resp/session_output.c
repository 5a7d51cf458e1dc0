/* session_output.c - write replies, and send what the socket takes of them. */
#include <assert.h>
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/socket.h>

#include "base/error.h"
#include "daemon/log.h"
#include "daemon/resp/session.h"

/* Of one that waits for a reply's buffer, and may be in others' way with its input. */
#define HOLDER_PATIENCE_NS UINT64_C(4000000000)
#define WIDE_BYTES (4 * MIB)
/* Of the RAM quota, for all that wide sockets could hold. */
#define WIDE_SHARE 16

static uint64_t transmit(struct kvp_resp_session *session, struct iovec *parts, uint32_t nr_parts)
{
	const struct msghdr message = { .msg_iov = parts, .msg_iovlen = nr_parts };
	int fd = session->peer->fd;
	ssize_t len_bytes;

	if (session->is_blocked)
		return 0;
	len_bytes = nr_parts == 1 ? send(fd, parts->iov_base, parts->iov_len, MSG_NOSIGNAL) :
				    sendmsg(fd, &message, MSG_NOSIGNAL);
	if (len_bytes < 0) {
		session->is_broken |= errno != EAGAIN && errno != EINTR;
		return 0;
	}
	session->moved_bytes += len_bytes;
	return len_bytes;
}

void kvp_resp_send(struct kvp_resp_session *session, struct iovec *parts, uint32_t nr_parts)
{
	struct kvp_resp_buffer *out = &session->out;
	uint64_t sent_bytes;

	parts[0] = (struct iovec){ out->data + out->start, kvp_resp_buffer_used(out) };
	sent_bytes = transmit(session, parts, nr_parts);
	kvp_resp_buffer_consume(out, kvp_min(sent_bytes, parts[0].iov_len));
	for (uint32_t i = 1; i < nr_parts; i++) {
		sent_bytes = kvp_excess(sent_bytes, parts[i - 1].iov_len);
		if (sent_bytes < parts[i].iov_len)
			kvp_resp_reply_raw(session, (char *)parts[i].iov_base + sent_bytes,
					   parts[i].iov_len - sent_bytes);
	}
	session->is_blocked = kvp_resp_buffer_used(out);
}

void kvp_resp_flush(struct kvp_resp_session *session)
{
	struct iovec own;

	if (kvp_resp_buffer_used(&session->out))
		kvp_resp_send(session, &own, 1);
}

void kvp_resp_widen(struct kvp_resp_session *session)
{
	struct kvp_resp_home *home = session->home;
	uint64_t max_wide = home->tenant->ram_bytes / WIDE_SHARE / WIDE_BYTES;
	/* The kernel doubles it. */
	const int half_bytes = WIDE_BYTES / 2;
	int domain = AF_UNIX;

	if (session->widened_by || session->is_tcp || home->nr_wide >= max_wide)
		return;
	/* TCP sizes its own buffer, unless it is told a size. */
	getsockopt(session->peer->fd, SOL_SOCKET, SO_DOMAIN, &domain,
		   &(socklen_t){ sizeof(domain) });
	session->is_tcp = domain != AF_UNIX;
	if (session->is_tcp)
		return;
	if (home->nr_wide++ >= max_wide) {
		home->nr_wide--;
		return;
	}
	session->widened_by = home;
	setsockopt(session->peer->fd, SOL_SOCKET, SO_SNDBUF, &half_bytes, sizeof(half_bytes));
}

enum kvp_resp_stop kvp_resp_reserve(struct kvp_resp_session *session, uint64_t len_bytes)
{
	struct kvp_resp_buffer *out = &session->out;
	struct kvp_resp_growth growth = { .may_wait = session->may_wait };
	uint64_t used_bytes;
	int err;

	if (kvp_resp_buffer_room(out) >= len_bytes)
		return KVP_RESP_GO_ON;
	kvp_resp_flush(session);
	used_bytes = kvp_resp_buffer_used(out);
	if (used_bytes / 4 <= out->start)
		kvp_resp_buffer_compact(out);
	if (kvp_resp_buffer_room(out) >= len_bytes)
		return KVP_RESP_GO_ON;
	if (!session->home->tenant)
		return KVP_RESP_BACKED_UP;
	growth.capacity =
		kvp_max(out->capacity + 1, used_bytes + kvp_max(len_bytes, used_bytes / 2));
	growth.is_backlog = used_bytes;
	err = kvp_resp_buffer_grow(out, &session->home->pool, &growth);
	if (err != -ENOMEM)
		return err ? KVP_RESP_WANTS_WORKER : KVP_RESP_GO_ON;
	if (used_bytes)
		return KVP_RESP_BACKED_UP;
	/* By now, the peers that had stalled are gone. */
	if (session->waited_ns <=
	    (session->in.pool ? HOLDER_PATIENCE_NS : 2 * session->home->stall_ns))
		return KVP_RESP_WANTS_ROOM;
	session->home->tenant->counters.buffers_refused++;
	kvp_error_set("no buffer of %s has come free for a reply", kvp_size_format(len_bytes).text);
	return kvp_resp_give_up(session);
}

enum kvp_resp_stop kvp_resp_give_up(struct kvp_resp_session *session)
{
	kvp_log_sparingly("%s: closing: %s", session->peer->label, kvp_error_message());
	if (kvp_resp_buffer_room(&session->out) >= KVP_RESP_REPLY_BYTES)
		kvp_resp_reply_error(session, "OOM %s", kvp_error_message());
	return KVP_RESP_ENDS;
}

uint32_t kvp_resp_format_head(char *head, char mark, int64_t number)
{
	uint64_t left = number < 0 ? -(uint64_t)number : (uint64_t)number;
	char digits[20], *at = head;
	int nr_digits = 0;

	do
		digits[nr_digits++] = '0' + left % 10;
	while (left /= 10);
	*at++ = mark;
	if (number < 0)
		*at++ = '-';
	while (nr_digits)
		*at++ = digits[--nr_digits];
	*at++ = '\r';
	*at++ = '\n';
	return at - head;
}

/* @bytes may lie further on in the output itself. */
void kvp_resp_reply_raw(struct kvp_resp_session *session, const void *bytes, uint64_t len_bytes)
{
	struct kvp_resp_buffer *out = &session->out;

	assert(len_bytes <= kvp_resp_buffer_room(out));
	if (bytes != out->data + out->end)
		memmove(out->data + out->end, bytes, len_bytes);
	out->end += len_bytes;
}

void kvp_resp_reply_head(struct kvp_resp_session *session, char mark, int64_t number)
{
	char head[KVP_RESP_HEAD_BYTES];

	kvp_resp_reply_raw(session, head, kvp_resp_format_head(head, mark, number));
}

void kvp_resp_reply_bytes(struct kvp_resp_session *session, const struct kvp_bytes *bytes)
{
	kvp_resp_reply_head(session, '$', bytes->len_bytes);
	kvp_resp_reply_raw(session, bytes->data, bytes->len_bytes);
	kvp_resp_reply_raw(session, "\r\n", 2);
}

void kvp_resp_reply_text(struct kvp_resp_session *session, const char *text)
{
	kvp_resp_reply_bytes(session, &(struct kvp_bytes){ text, strlen(text) });
}

void kvp_resp_reply_map(struct kvp_resp_session *session, uint32_t nr_pairs)
{
	kvp_resp_reply_head(session, session->speaks_resp3 ? '%' : '*',
			    session->speaks_resp3 ? nr_pairs : 2 * nr_pairs);
}

void kvp_resp_reply_nil(struct kvp_resp_session *session)
{
	const char *nil = session->speaks_resp3 ? "_\r\n" : "$-1\r\n";

	kvp_resp_reply_raw(session, nil, strlen(nil));
}

void kvp_resp_reply_ok(struct kvp_resp_session *session)
{
	kvp_resp_reply_raw(session, "+OK\r\n", 5);
}

void kvp_resp_reply_error(struct kvp_resp_session *session, const char *format, ...)
{
	char line[KVP_MESSAGE_BYTES] = "-";
	va_list args;

	va_start(args, format);
	vsnprintf(line + 1, sizeof(line) - 1, format, args);
	va_end(args);
	/* A line break in a name would pass for another reply. */
	for (char *at = line; (at = strpbrk(at, "\r\n")); at++)
		*at = ' ';
	kvp_resp_reply_raw(session, line, strlen(line));
	kvp_resp_reply_raw(session, "\r\n", 2);
}
