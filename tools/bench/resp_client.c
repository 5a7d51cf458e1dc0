/*
 * resp_client.c - a RESP client that costs next to nothing, so that the server is measured.
 *
 * It knows the length of every reply beforehand. So one readv() takes as many as have arrived,
 * and scatters their payloads straight into the caller's buffers.
 */
#include "tools/bench/resp_client.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include "base/error.h"
#include "base/util.h"
#include "tools/bench/bench.h"

#define TIMEOUT_SECONDS 30
#define FRAME_BYTES 64
/* A frame, a payload and its line end. */
#define MAX_PARTS (3 * KVP_BENCH_MAX_DEPTH)

struct frame {
	char text[FRAME_BYTES];
	uint32_t len;
};

struct request {
	uint32_t key;
	struct frame command, expected;
	char reply[FRAME_BYTES], line_end[2];
};

/* Request n has slot n % depth. */
struct kvp_resp_line {
	int fd;
	uint32_t first_buffer;
	uint64_t nr_sent, nr_answered;
	uint64_t partial_bytes; /* of the next reply */
	struct request slots[KVP_BENCH_MAX_DEPTH];
};

struct parts {
	struct iovec list[MAX_PARTS];
	uint32_t first, end;
};

static void set_widest(int fd)
{
	const int len_bytes = 16 * MIB;

	setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &len_bytes, sizeof(len_bytes));
}

int kvp_resp_client_open(struct kvp_resp_client *client, const struct kvp_bench_server *server)
{
	const struct timeval timeout = { .tv_sec = TIMEOUT_SECONDS };

	client->lines = calloc(client->nr_lines, sizeof(*client->lines));
	if (!client->lines)
		return kvp_fail(-ENOMEM, "out of memory for %u connections", client->nr_lines);
	for (uint32_t i = 0; i < client->nr_lines; i++)
		client->lines[i].fd = -1;
	for (uint32_t i = 0; i < client->nr_lines; i++) {
		int *fd = &client->lines[i].fd, err = kvp_socket_connect(server->resp, fd);

		if (err)
			return err;
		set_widest(*fd);
		setsockopt(*fd, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof(timeout));
		setsockopt(*fd, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof(timeout));
	}
	return 0;
}

void kvp_resp_client_close(struct kvp_resp_client *client)
{
	for (uint32_t i = 0; client->lines && i < client->nr_lines; i++)
		if (client->lines[i].fd >= 0)
			close(client->lines[i].fd);
	free(client->lines);
	client->lines = NULL;
}

/* The number that the server's end of @fd has in its own process, or -1. */
static int ask_descriptor(int fd)
{
	static const char question[] = "*2\r\n$6\r\nCLIENT\r\n$4\r\nINFO\r\n";
	char reply[2048];
	const char *field;
	ssize_t len = send(fd, question, sizeof(question) - 1, MSG_NOSIGNAL);

	if (len > 0)
		len = recv(fd, reply, sizeof(reply) - 1, 0);
	if (len <= 0)
		return -1;
	reply[len] = '\0';
	field = strstr(reply, " fd=");
	return field ? (int)strtol(field + strlen(" fd="), NULL, 10) : -1;
}

bool kvp_resp_client_widen(struct kvp_resp_client *client, const struct kvp_bench_server *server)
{
	int pidfd = (int)syscall(SYS_pidfd_open, server->pid, 0);
	bool widened = pidfd >= 0;

	for (uint32_t i = 0; widened && i < client->nr_lines; i++) {
		int fd = (int)syscall(SYS_pidfd_getfd, pidfd, ask_descriptor(client->lines[i].fd),
				      0);

		widened = fd >= 0;
		if (!widened)
			break;
		set_widest(fd);
		close(fd);
	}
	if (pidfd >= 0)
		close(pidfd);
	return widened;
}

static void add_part(struct parts *parts, const void *data, uint64_t len_bytes)
{
	parts->list[parts->end++] = (struct iovec){ (void *)data, len_bytes };
}

static void skip_bytes(struct parts *parts, uint64_t len_bytes)
{
	while (len_bytes && parts->first < parts->end) {
		struct iovec *part = &parts->list[parts->first];
		uint64_t taken = kvp_min(len_bytes, part->iov_len);

		part->iov_base = (char *)part->iov_base + taken;
		part->iov_len -= taken;
		len_bytes -= taken;
		parts->first += !part->iov_len;
	}
}

/* 0 if the call should be repeated. */
static int lost(ssize_t result)
{
	if (result < 0 && errno == EINTR)
		return kvp_bench_check_interrupt();
	if (result < 0 && errno == EAGAIN)
		return kvp_fail(-ETIMEDOUT, "a server was silent for %d s", TIMEOUT_SECONDS);
	return kvp_fail(-EIO, "a server closed its connection");
}

static int send_parts(int fd, struct parts *parts)
{
	int err = 0;

	while (!err && parts->first < parts->end) {
		struct msghdr message = { .msg_iov = parts->list + parts->first,
					  .msg_iovlen = parts->end - parts->first };
		ssize_t len = sendmsg(fd, &message, MSG_NOSIGNAL);

		if (len <= 0)
			err = lost(len);
		else
			skip_bytes(parts, len);
	}
	return err;
}

static void add_text(struct frame *frame, const char *text, size_t len)
{
	memcpy(frame->text + frame->len, text, len);
	frame->len += len;
}

#define ADD_LITERAL(frame, text) add_text(frame, text, sizeof(text) - 1)

/* "$12\r\n". */
static void add_header(struct frame *frame, char type, uint32_t number)
{
	char text[16], *start = text + sizeof(text);

	do
		*--start = (char)('0' + number % 10);
	while (number /= 10);
	*--start = type;
	add_text(frame, start, text + sizeof(text) - start);
	ADD_LITERAL(frame, "\r\n");
}

/* For number @index of the @count requests that are sent together. */
static void compose(const struct kvp_resp_client *client, struct request *request, const char *name,
		    uint32_t index, uint32_t count)
{
	struct frame *command = &request->command, *expected = &request->expected;

	command->len = expected->len = 0;
	if (client->puts) {
		ADD_LITERAL(command, "*3\r\n$3\r\nSET\r\n");
		ADD_LITERAL(expected, "+OK\r\n");
	} else if (client->pipelining != KVP_PIPELINE_MGET) {
		ADD_LITERAL(command, "*2\r\n$3\r\nGET\r\n");
	} else if (!index) {
		add_header(command, '*', count + 1);
		ADD_LITERAL(command, "$4\r\nMGET\r\n");
		add_header(expected, '*', count);
	}
	add_header(command, '$', KVP_BENCH_KEY_BYTES);
	add_text(command, name, KVP_BENCH_KEY_BYTES);
	ADD_LITERAL(command, "\r\n");
	add_header(client->puts ? command : expected, '$', client->values->len_bytes);
}

static int send_requests(struct kvp_resp_client *client, struct kvp_resp_line *line, uint32_t count)
{
	struct kvp_bench_values *values = client->values;
	struct parts parts;

	parts.first = parts.end = 0;
	for (uint32_t i = 0; i < count; i++) {
		uint32_t slot = line->nr_sent++ % client->depth, buffer = line->first_buffer + slot;
		struct request *request = &line->slots[slot];
		char name[KVP_BENCH_KEY_BYTES];

		request->key = kvp_bench_values_draw(values, buffer, client->puts, name);
		compose(client, request, name, i, count);
		add_part(&parts, request->command.text, request->command.len);
		if (!client->puts)
			continue;
		add_part(&parts, kvp_bench_values_buffer(values, buffer), values->len_bytes);
		add_part(&parts, "\r\n", 2);
	}
	return send_parts(line->fd, &parts);
}

/* Checks the replies that are whole, and the start of the next: a miss would never be whole. */
static int take_replies(struct kvp_resp_client *client, struct kvp_resp_line *line)
{
	uint64_t payload_bytes = client->puts ? 0 : client->values->len_bytes + 2;
	int err = 0;

	while (!err && line->partial_bytes) {
		uint32_t slot = line->nr_answered % client->depth;
		const struct request *request = &line->slots[slot];
		size_t len = kvp_min(line->partial_bytes, request->expected.len);

		if (memcmp(request->reply, request->expected.text, len) != 0)
			return kvp_fail(-EIO, "a server's reply to a %s began \"%.*s\"",
					client->puts ? "SET" : "GET", (int)len, request->reply);
		if (line->partial_bytes < request->expected.len + payload_bytes)
			break;
		line->partial_bytes -= request->expected.len + payload_bytes;
		line->nr_answered++;
		if (!client->puts)
			err = kvp_bench_values_check(client->values, line->first_buffer + slot,
						     request->key);
	}
	return err;
}

static int receive(struct kvp_resp_client *client, struct kvp_resp_line *line)
{
	const struct kvp_bench_values *values = client->values;
	struct parts parts;
	ssize_t len;

	parts.first = parts.end = 0;
	for (uint64_t number = line->nr_answered; number < line->nr_sent; number++) {
		uint32_t slot = number % client->depth;
		struct request *request = &line->slots[slot];

		add_part(&parts, request->reply, request->expected.len);
		if (client->puts)
			continue;
		add_part(&parts, kvp_bench_values_buffer(values, line->first_buffer + slot),
			 values->len_bytes);
		add_part(&parts, request->line_end, 2);
	}
	skip_bytes(&parts, line->partial_bytes);
	len = readv(line->fd, parts.list + parts.first, (int)(parts.end - parts.first));
	if (len <= 0)
		return lost(len);
	line->partial_bytes += len;
	return take_replies(client, line);
}

static uint32_t in_flight(const struct kvp_resp_line *line)
{
	return line->nr_sent - line->nr_answered;
}

/* Awaits room on the line, and fills it from the *@nr_left requests. */
static int take_turn(struct kvp_resp_client *client, struct kvp_resp_line *line, uint64_t *nr_left)
{
	bool slides = client->pipelining == KVP_PIPELINE_WINDOW && *nr_left;
	uint32_t count;
	int err = 0;

	while (!err && in_flight(line) > (slides ? client->depth - 1 : 0))
		err = receive(client, line);
	count = kvp_min(client->depth - in_flight(line), *nr_left);
	*nr_left -= count;
	return err ? err : send_requests(client, line, count);
}

int kvp_resp_client_run(struct kvp_resp_client *client, uint64_t nr_requests)
{
	int err = 0;

	for (uint32_t i = 0; i < client->nr_lines; i++)
		client->lines[i].first_buffer = i * client->depth;
	/* The last round only awaits replies. */
	for (bool last = false; !err && !last;) {
		last = !nr_requests;
		for (uint32_t i = 0; !err && i < client->nr_lines; i++)
			err = take_turn(client, &client->lines[i], &nr_requests);
	}
	return err;
}
