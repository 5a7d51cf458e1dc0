/*
 * line.c - one connection.
 *
 * hiredis parses the replies. The socket is ours, since its contexts resolve names while
 * they connect, copy each payload and move what is left of it after every write.
 */
#include "daemon/remote/line.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <unistd.h>

#include "base/error.h"
#include "base/util.h"

#define MAX_PARTS 256
#define PARTS_PER_CALL 4
#define MAX_REPLY_BYTES (2 * KVP_PIECE_BYTES)
/* A map of 16384 scattered slots, each with its replicas. */
#define MAX_MAP_BYTES (8 * MIB)
/* Four today: ranges, nodes and their metadata lie within it. Later servers may add to that. */
#define MAX_MAP_DEPTH 6

#if HIREDIS_MAJOR
typedef size_t element_count;
#else
typedef int element_count;
#endif

static const char asking[] = "*1\r\n$6\r\nASKING\r\n";

static int add_greeting(struct kvp_greeting *greeting, char *command, int len_bytes)
{
	if (len_bytes < 0)
		return kvp_fail(-ENOMEM, "the system refused memory for the remote tier");
	memcpy(greeting->text + greeting->text_bytes, command, len_bytes);
	greeting->text_bytes += len_bytes;
	redisFreeCommand(command);
	return 0;
}

int kvp_greeting_init(struct kvp_greeting *greeting, const struct kvp_url *url)
{
	const struct kvp_credential *user = &url->user, *password = &url->password;
	char *command = NULL;
	int len_bytes, err = 0;

	*greeting = (struct kvp_greeting){ .has_login = user->len_bytes || password->len_bytes,
					   .has_database = url->database };
	if (greeting->has_login) {
		len_bytes = user->len_bytes ?
				    redisFormatCommand(&command, "AUTH %b %b", user->data,
						       user->len_bytes, password->data,
						       password->len_bytes) :
				    redisFormatCommand(&command, "AUTH %b", password->data,
						       password->len_bytes);
		err = add_greeting(greeting, command, len_bytes);
	}
	if (!err && greeting->has_database) {
		len_bytes = redisFormatCommand(&command, "SELECT %u", url->database);
		err = add_greeting(greeting, command, len_bytes);
	}
	return err;
}

static int fail_with_errno(void)
{
	int err = -errno;

	return kvp_fail(err, "%s", kvp_strerror(err));
}

static int open_socket(struct kvp_line *line, const struct kvp_node_address *address)
{
	int family = address->storage.ss_family, on = 1;

	line->fd = socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
	if (line->fd < 0)
		return fail_with_errno();
	if (family != AF_UNIX)
		setsockopt(line->fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
	if (connect(line->fd, (const void *)&address->storage, address->len_bytes) &&
	    errno != EINPROGRESS)
		return fail_with_errno();
	return 0;
}

/* Spares a string the copy into a reply of its own. */
static void *build_string(const redisReadTask *task, char *data, size_t len_bytes)
{
	const struct kvp_line *line = task->privdata;
	struct kvp_call *call = line->nr_greetings ? NULL : line->first;

	if (call && call->sink && !task->parent && task->type == REDIS_REPLY_STRING &&
	    len_bytes <= call->sink_bytes) {
		memcpy(call->sink, data, len_bytes);
		call->result = len_bytes;
		len_bytes = 0;
	}
	return line->own_builders->createString(task, data, len_bytes);
}

/* hiredis would allocate for any count that is declared, and go through it all to free it. */
static void *build_array(const redisReadTask *task, element_count count)
{
	struct kvp_line *line = task->privdata;
	int depth = 0;

	for (const redisReadTask *at = task; at; at = at->parent)
		depth++;
	line->is_oversized = count > KVP_NR_SLOTS || depth > MAX_MAP_DEPTH;
	return line->is_oversized ? NULL : line->own_builders->createArray(task, count);
}

int kvp_line_begin(struct kvp_line *line, const struct kvp_target *target,
		   const struct kvp_greeting *greeting)
{
	int err = 0;

	if (line->serial != target->serial)
		kvp_line_close(line);
	*line = (struct kvp_line){ .fd = line->fd,
				   .serial = target->serial,
				   .is_reused = line->fd >= 0,
				   .greeting = greeting };
	if (!line->is_reused) {
		line->nr_greetings = greeting->has_login + greeting->has_database;
		err = open_socket(line, &target->address);
	}
	if (!err && !(line->parser = redisReaderCreate()))
		err = kvp_fail(-ENOMEM, "the system refused memory for a parser");
	if (err) {
		kvp_line_close(line);
		return err;
	}
	line->own_builders = line->parser->fn;
	line->builders = *line->own_builders;
	line->builders.createString = build_string;
	line->builders.createArray = build_array;
	line->parser->fn = &line->builders;
	line->parser->privdata = line;
	line->parser->maxbuf = 0;
	return 0;
}

void kvp_line_add(struct kvp_line *line, struct kvp_call *call)
{
	call->next = NULL;
	call->result = 0;
	if (line->first)
		line->last->next = call;
	else
		line->first = call;
	line->last = call;
	if (!line->unsent)
		line->unsent = call;
}

void kvp_line_close(struct kvp_line *line)
{
	if (line->fd >= 0)
		close(line->fd);
	line->fd = -1;
}

void kvp_line_end(struct kvp_line *line)
{
	if (line->first || line->parser->pos < line->parser->len)
		kvp_line_close(line);
	redisReaderFree(line->parser);
	line->parser = NULL;
	line->first = NULL;
}

/* ---- Sending ---- */

struct parts {
	struct iovec list[MAX_PARTS];
	size_t count;
	uint64_t skip_bytes;
};

static void add_part(struct parts *parts, const void *data, uint64_t len_bytes)
{
	if (len_bytes > parts->skip_bytes)
		parts->list[parts->count++] = (struct iovec){ (char *)data + parts->skip_bytes,
							      len_bytes - parts->skip_bytes };
	parts->skip_bytes = kvp_excess(parts->skip_bytes, len_bytes);
}

static uint64_t call_bytes(const struct kvp_call *call)
{
	return (call->is_asking ? sizeof(asking) - 1 : 0) + call->text_bytes +
	       (call->payload ? call->payload_bytes + 2 : 0);
}

static void list_calls(const struct kvp_line *line, struct parts *parts)
{
	parts->skip_bytes = line->sent_bytes;
	for (const struct kvp_call *call = line->unsent;
	     call && parts->count + PARTS_PER_CALL <= MAX_PARTS; call = call->next) {
		if (call->is_asking)
			add_part(parts, asking, sizeof(asking) - 1);
		add_part(parts, call->text, call->text_bytes);
		if (call->payload) {
			add_part(parts, call->payload, call->payload_bytes);
			add_part(parts, "\r\n", 2);
		}
	}
}

static void advance(struct kvp_line *line, uint64_t len_bytes)
{
	line->moved_bytes += len_bytes;
	if (line->nr_greetings) {
		line->greeting_sent_bytes += len_bytes;
		return;
	}
	line->sent_bytes += len_bytes;
	while (line->unsent && line->sent_bytes >= call_bytes(line->unsent)) {
		line->sent_bytes -= call_bytes(line->unsent);
		line->unsent = line->unsent->next;
	}
}

/* Calls wait for the greeting, or they would go to the wrong database if it fails. */
bool kvp_line_wants_to_send(const struct kvp_line *line)
{
	if (line->nr_greetings)
		return line->greeting_sent_bytes < line->greeting->text_bytes;
	return line->unsent;
}

int kvp_line_send(struct kvp_line *line)
{
	while (kvp_line_wants_to_send(line)) {
		struct parts parts;
		ssize_t len_bytes;

		parts.count = 0;
		if (line->nr_greetings) {
			parts.skip_bytes = line->greeting_sent_bytes;
			add_part(&parts, line->greeting->text, line->greeting->text_bytes);
		} else {
			list_calls(line, &parts);
		}
		len_bytes = sendmsg(
			line->fd,
			&(struct msghdr){ .msg_iov = parts.list, .msg_iovlen = parts.count },
			MSG_NOSIGNAL);
		if (len_bytes < 0)
			return errno == EAGAIN || errno == EINTR ? 0 : fail_with_errno();
		advance(line, len_bytes);
	}
	return 0;
}

/* ---- Receiving ---- */

int kvp_line_receive(struct kvp_line *line, char *scratch)
{
	ssize_t len_bytes = recv(line->fd, scratch, KVP_PIECE_BYTES, 0);

	if (len_bytes < 0)
		return errno == EAGAIN || errno == EINTR ? 0 : fail_with_errno();
	if (!len_bytes)
		return kvp_fail(-ECONNRESET, "it closed the connection");
	if (line->unparsed_bytes > (line->first->is_check ? MAX_MAP_BYTES : MAX_REPLY_BYTES))
		return kvp_fail(-EPROTO, "it sent far more than it was asked for");
	line->unparsed_bytes += len_bytes;
	line->moved_bytes += len_bytes;
	if (redisReaderFeed(line->parser, scratch, len_bytes) != REDIS_OK)
		return kvp_fail(-ENOMEM, "the system refused memory for a reply");
	return 0;
}

/* A server's words on AUTH are never repeated: some quote the arguments. */
static int check_greeting(struct kvp_line *line, const redisReply *reply)
{
	bool is_login = line->nr_greetings-- > line->greeting->has_database;

	if (reply->type != REDIS_REPLY_ERROR)
		return 0;
	if (!is_login)
		return kvp_fail(-EACCES, "it refused the URL's database: %.200s", reply->str);
	if (kvp_error_is(reply->str, "WRONGPASS"))
		return kvp_fail(-EACCES, "it refused the URL's user or password (WRONGPASS)");
	return kvp_fail(-EACCES, "it refused to log in; it may have no password, be in protected "
				 "mode, or have too many clients");
}

/* Returns 1 if @reply is the first call's, and 0 if it was for something on the way to that. */
static int place(struct kvp_line *line, const redisReply *reply)
{
	if (line->nr_greetings)
		return check_greeting(line, reply);
	if (line->first->is_asking && !line->has_asked) {
		line->has_asked = true;
		return 0;
	}
	if (line->first == line->unsent)
		return kvp_fail(-EPROTO, "it answered out of turn: %.200s",
				reply->type == REDIS_REPLY_ERROR ? reply->str : "no error");
	return 1;
}

int kvp_line_next(struct kvp_line *line, struct kvp_call **call, redisReply **reply)
{
	int found = 0;

	*call = NULL;
	while (!found && line->first) {
		void *parsed;

		if (redisReaderGetReply(line->parser, &parsed) != REDIS_OK)
			return kvp_fail(-EPROTO, "it does not speak RESP: %s",
					line->is_oversized ?
						"an array is larger than any map of slots" :
						line->parser->errstr);
		if (!parsed)
			return 0;
		line->unparsed_bytes = 0;
		found = place(line, parsed);
		if (found == 1)
			*reply = parsed;
		else
			freeReplyObject(parsed);
	}
	if (found != 1)
		return found;
	*call = line->first;
	line->first = line->first->next;
	line->has_asked = false;
	return 0;
}
