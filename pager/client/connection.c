/* connection.c - one connection of a client, from its hello to its end. */
#include "pager/client/connection.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "base/error.h"

#define BACKLOG_RETRY_NS 2000000
/* The daemon may have to find memory, or to see an abandoned request end. */
#define HELLO_PATIENCE_NS UINT64_C(2000000000)

/* ---- Waiting ---- */

void kvp_connection_begin(struct kvp_connection *connection, uint64_t patience_ns)
{
	connection->patience_ns = patience_ns;
	connection->is_sent = false;
	kvp_connection_moved(connection);
}

/* The limit is passed once before that counts: this process may be the one that was stopped. */
static int find_limit(struct kvp_connection *connection, uint64_t *limit_ns)
{
	uint64_t now_ns = kvp_now_ns(), deadline_ns = connection->address->deadline_ns;
	bool was_overdue = connection->is_overdue;

	if (!connection->moved_ns)
		connection->moved_ns = connection->heard_ns = now_ns;
	*limit_ns = deadline_ns +
		    kvp_min(connection->heard_ns, connection->moved_ns + connection->patience_ns);
	connection->is_overdue = now_ns >= *limit_ns;
	if (!connection->is_overdue || !was_overdue)
		return 0;
	return kvp_fail(-ETIMEDOUT, "it has %s for %.3g s",
			now_ns >= connection->heard_ns + deadline_ns ? "been silent" :
								       "made no progress",
			(double)(*limit_ns - connection->moved_ns) / 1e9);
}

static int await_news(struct kvp_connection *connection, bool for_steps)
{
	uint64_t limit_ns;
	int err = find_limit(connection, &limit_ns);

	if (err)
		return err;
	err = kvp_link_wait(&connection->link, for_steps, limit_ns);
	return err == -ETIMEDOUT ? 0 : err;
}

/* Returns 1 if the inbox then begins with the header of another kind of message. */
static int skip_signals(struct kvp_connection *connection, struct kvp_wire_header *header)
{
	int found;

	while ((found = kvp_link_peek(&connection->link, header)) > 0 &&
	       (header->type == KVP_WIRE_NUDGE || header->type == KVP_WIRE_PULSE)) {
		if (header->type == KVP_WIRE_PULSE)
			connection->heard_ns = kvp_now_ns();
		kvp_link_take(&connection->link, NULL, sizeof(*header));
	}
	return found;
}

int kvp_connection_wait(struct kvp_connection *connection)
{
	struct kvp_wire_header header;
	int err = skip_signals(connection, &header);

	if (!err)
		err = await_news(connection, true);
	return err ? err : skip_signals(connection, &header);
}

/* ---- Messages ---- */

int kvp_connection_send(struct kvp_connection *connection, struct iovec *parts, int nr_parts)
{
	uint64_t left_bytes = 0, limit_ns;

	for (int i = 0; i < nr_parts; i++)
		left_bytes += parts[i].iov_len;
	for (;;) {
		ssize_t sent_bytes = kvp_link_send(&connection->link, parts, nr_parts, -1);

		if (sent_bytes < 0)
			return (int)sent_bytes;
		if (sent_bytes)
			kvp_connection_moved(connection);
		left_bytes -= sent_bytes;
		if (!left_bytes)
			return 0;
		if (find_limit(connection, &limit_ns))
			return -ETIMEDOUT;
		kvp_link_wait_to_send(&connection->link, limit_ns);
	}
}

static int read_bytes(struct kvp_connection *connection, void *data, size_t len_bytes)
{
	int err = 0;

	for (size_t done_bytes = 0; !err && done_bytes < len_bytes;) {
		done_bytes += kvp_link_take(&connection->link, (char *)data + done_bytes,
					    len_bytes - done_bytes);
		if (done_bytes < len_bytes)
			err = await_news(connection, false);
	}
	return err;
}

/* Leaves it in the inbox. */
static int await_header(struct kvp_connection *connection, struct kvp_wire_header *header)
{
	int found;

	while (!(found = skip_signals(connection, header))) {
		int err = await_news(connection, false);

		if (err)
			return err;
	}
	kvp_connection_moved(connection);
	return found < 0 ? found : 0;
}

int kvp_connection_read_reply(struct kvp_connection *connection, struct kvp_wire_reply *reply,
			      char **out)
{
	struct kvp_wire_header header;
	int err = await_header(connection, &header);
	char *text;

	if (err)
		return err;
	if (header.type != KVP_WIRE_REPLY || header.body_bytes < sizeof(*reply) ||
	    header.body_bytes - sizeof(*reply) > KVP_WIRE_MAX_TEXT_BYTES)
		return kvp_fail(-EPROTO, "it sent a message of type %u and %u bytes for a reply",
				header.type, header.body_bytes);
	kvp_link_take(&connection->link, NULL, sizeof(header));
	text = calloc(1, header.body_bytes - sizeof(*reply) + 1);
	if (!text)
		return kvp_fail(-ENOMEM, "the system refused memory for its reply");
	err = read_bytes(connection, reply, sizeof(*reply));
	if (!err)
		err = read_bytes(connection, text, header.body_bytes - sizeof(*reply));
	if (!err)
		err = kvp_wire_decode_reply(reply);
	if (!err && reply->status)
		kvp_error_set("%s", *text ? text : kvp_strerror(reply->status));
	if (!err && !reply->status && out)
		*out = text;
	else
		free(text);
	return err;
}

int kvp_connection_ask(struct kvp_connection *connection, enum kvp_wire_type type,
		       const struct kvp_bytes *body, struct kvp_wire_reply *reply, char **text)
{
	struct kvp_wire_header header = kvp_wire_header(type, body->len_bytes);
	struct iovec parts[] = { { &header, sizeof(header) },
				 { (void *)body->data, body->len_bytes } };
	int err = kvp_connection_send(connection, parts, ARRAY_SIZE(parts));

	connection->is_sent = !err;
	return err ? err : kvp_connection_read_reply(connection, reply, text);
}

/* ---- The beginning and the end ---- */

static int connect_patiently(const struct kvp_address *address, bool may_wait, int *fd)
{
	uint64_t limit_ns = kvp_now_ns() + address->deadline_ns;
	int err;

	while ((err = kvp_address_dial(address, fd)) == -EAGAIN) {
		if (!may_wait || kvp_now_ns() >= limit_ns)
			return kvp_fail(-ETIMEDOUT, "it accepts no connections");
		nanosleep(&(struct timespec){ .tv_nsec = BACKLOG_RETRY_NS }, NULL);
	}
	return err;
}

/* A new socket has room for it. A daemon that has closed its end may have said why. */
static void say_hello(struct kvp_connection *connection)
{
	const struct kvp_address *address = connection->address;
	uint32_t password_bytes = address->password ? strlen(address->password) : 0;
	struct kvp_wire_hello hello = { .min_version = KVP_WIRE_MIN_VERSION,
					.max_version = KVP_WIRE_MAX_VERSION,
					.role = connection->role,
					.password_bytes = password_bytes,
					.epoch = connection->epoch };
	struct kvp_wire_header header =
		kvp_wire_header(KVP_WIRE_HELLO, sizeof(hello) + password_bytes);
	struct iovec parts[] = { { &header, sizeof(header) },
				 { &hello, sizeof(hello) },
				 { address->password, password_bytes } };

	memcpy(hello.client_id, address->client_id, sizeof(hello.client_id));
	kvp_wire_swap_hello(&hello);
	kvp_link_send(&connection->link, parts, ARRAY_SIZE(parts), -1);
}

int kvp_connection_dial(const struct kvp_address *address, enum kvp_wire_role role, uint64_t epoch,
			bool may_wait, struct kvp_connection **out)
{
	struct kvp_connection *connection;
	int fd, err = connect_patiently(address, may_wait, &fd);

	if (err)
		return err;
	connection = calloc(1, sizeof(*connection));
	if (!connection) {
		close(fd);
		return kvp_fail(-ENOMEM, "the system refused memory for a connection");
	}
	connection->address = address;
	connection->epoch = epoch;
	connection->role = role;
	kvp_list_init(&connection->pool_link);
	kvp_link_init(&connection->link, fd);
	connection->link.expects_fd = role == KVP_WIRE_ROLE_CACHE;
	say_hello(connection);
	*out = connection;
	return 0;
}

/* A file that could shrink would turn a read into SIGBUS. */
static int map_window(struct kvp_connection *connection, int fd)
{
	uint64_t file_bytes = connection->welcome.file_bytes;
	int seals = fcntl(fd, F_GET_SEALS);
	struct stat status;
	void *base;

	if (seals < 0 || !(seals & F_SEAL_SHRINK) || fstat(fd, &status) || !file_bytes ||
	    (uint64_t)status.st_size < file_bytes)
		return kvp_fail(-EPROTO, "its shared memory is missing, unsealed or too short");
	base = mmap(NULL, file_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	if (base == MAP_FAILED)
		return kvp_fail(-ENOMEM, "cannot map its shared memory: %s", kvp_strerror(-errno));
	madvise(base, file_bytes, MADV_DONTFORK);
	madvise(base, file_bytes, MADV_DONTDUMP);
	connection->board = base;
	connection->window = (char *)base + KVP_WIRE_WINDOW_OFFSET;
	connection->window_bytes = file_bytes - KVP_WIRE_WINDOW_OFFSET;
	connection->link.own = &connection->board->client;
	connection->link.peer = &connection->board->daemon;
	kvp_wire_store(&connection->link.own->deadline_ns, connection->address->deadline_ns);
	return 0;
}

static int read_welcome(struct kvp_connection *connection, const struct kvp_wire_header *header)
{
	struct kvp_link *link = &connection->link;
	char body[KVP_WIRE_MAX_HELLO_BYTES];
	int err;

	kvp_link_take(link, NULL, sizeof(*header));
	err = read_bytes(connection, body, header->body_bytes);
	if (!err)
		err = kvp_wire_decode_welcome(body, header->body_bytes, &connection->welcome);
	if (err || !link->expects_fd)
		return err;
	err = map_window(connection, link->passed_fd);
	if (link->passed_fd >= 0)
		close(link->passed_fd);
	link->passed_fd = -1;
	link->expects_fd = false;
	return err;
}

static int read_refusal(struct kvp_connection *connection)
{
	struct kvp_wire_reply reply;
	int err = kvp_connection_read_reply(connection, &reply, NULL);

	if (err)
		return err;
	connection->was_refused = reply.status;
	return reply.status ? reply.status : kvp_fail(-EPROTO, "it sent no welcome");
}

/* So that reading the answer will not wait. */
static int check_arrival(struct kvp_connection *connection)
{
	struct kvp_link *link = &connection->link;
	struct kvp_wire_header header;

	for (uint32_t nr_reads = 0; nr_reads < 64; nr_reads++) {
		int got = skip_signals(connection, &header);

		if (got > 0 && (header.body_bytes > KVP_WIRE_MAX_HELLO_BYTES ||
				kvp_link_unread_bytes(link) - sizeof(header) >= header.body_bytes))
			return 0;
		if (got >= 0)
			got = kvp_link_receive(link);
		if (got <= 0)
			return got ? got : -EAGAIN;
	}
	return -EAGAIN;
}

int kvp_connection_greet(struct kvp_connection *connection, bool may_wait)
{
	struct kvp_wire_header header;
	int err = may_wait ? 0 : check_arrival(connection);

	kvp_connection_begin(connection, HELLO_PATIENCE_NS);
	if (!err)
		err = await_header(connection, &header);
	if (err)
		return err;
	if (header.body_bytes > KVP_WIRE_MAX_HELLO_BYTES)
		return kvp_fail(-EPROTO, "it answered the hello with %u bytes", header.body_bytes);
	return header.type == KVP_WIRE_WELCOME ? read_welcome(connection, &header) :
						 read_refusal(connection);
}

void kvp_connection_close(struct kvp_connection *connection)
{
	/* A child of this process may have the socket too. */
	shutdown(connection->link.fd, SHUT_RDWR);
	close(connection->link.fd);
	if (connection->link.passed_fd >= 0)
		close(connection->link.passed_fd);
	if (connection->board)
		munmap(connection->board, connection->welcome.file_bytes);
	free(connection);
}
