/* fixture.c - pagers that are attached to a daemon, and clients that speak for themselves. */
#include "tests/native/fixture.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "pager/cache/cache.h"
#include "pager/cache/keys.h"

struct kvp_config attach_config(const char *socket, const char *password, uint64_t deadline_ns)
{
	return (struct kvp_config)KVP_INIT(kvp_config, .nr_threads = 1, .ram_bytes = 8 * MIB,
					   .daemon = socket, .daemon_password = password,
					   .daemon_deadline_ns = deadline_ns);
}

struct kvp_namespace *attached_space(const struct attached *attached, uint32_t number)
{
	struct kvp_namespace_desc desc =
		KVP_INIT(kvp_namespace_desc, .weights = { &number, sizeof(number) });
	struct kvp_namespace *space;

	require_ok(kvp_namespace_open(attached->pager, &desc, &space));
	return space;
}

struct attached attach_with(const struct kvp_config *config)
{
	struct attached attached;

	require_ok(kvp_pager_open(config, &attached.pager));
	attached.space = attached_space(&attached, 0);
	return attached;
}

struct attached attach(const struct test_daemon *daemon, const char *password, uint64_t deadline_ns)
{
	const struct kvp_config config = attach_config(daemon->socket, password, deadline_ns);

	return attach_with(&config);
}

struct kvp_stats attached_stats(const struct attached *attached)
{
	struct kvp_stats stats = KVP_INIT(kvp_stats);

	require_ok(kvp_pager_stats(attached->pager, &stats));
	return stats;
}

void launch(struct test_daemon *daemon, const char *config, const char *flags)
{
	daemon_prepare(daemon, config);
	daemon->resp[0] = '\0';
	daemon_start(daemon, flags);
}

static uint32_t survey_windows(const struct test_daemon *daemon, uint64_t *len_bytes)
{
	char path[64], target[64];
	uint32_t count = 0;
	struct stat status;
	DIR *dir;

	snprintf(path, sizeof(path), "/proc/%d/fd", daemon->pid);
	dir = opendir(path);
	require(dir);
	*len_bytes = 0;
	for (const struct dirent *entry; (entry = readdir(dir));) {
		memset(target, 0, sizeof(target));
		if (readlinkat(dirfd(dir), entry->d_name, target, sizeof(target) - 1) < 0 ||
		    !strstr(target, "kvpager-window") ||
		    fstatat(dirfd(dir), entry->d_name, &status, 0))
			continue;
		count++;
		*len_bytes += (uint64_t)status.st_blocks * 512;
	}
	closedir(dir);
	return count;
}

uint32_t nr_windows(const struct test_daemon *daemon)
{
	uint64_t len_bytes;

	return survey_windows(daemon, &len_bytes);
}

uint64_t window_bytes(const struct test_daemon *daemon)
{
	uint64_t len_bytes;

	survey_windows(daemon, &len_bytes);
	return len_bytes;
}

void raw_open(struct raw *raw, const struct test_daemon *daemon, const char *password,
	      const struct raw *twin, uint64_t epoch)
{
	*raw = (struct raw){ 0 };
	require_ok(kvp_address_init(&raw->address, daemon->socket, password, GENEROUS_NS));
	if (twin)
		memcpy(raw->address.client_id, twin->address.client_id,
		       sizeof(raw->address.client_id));
	require_ok(kvp_connection_dial(&raw->address, KVP_WIRE_ROLE_CACHE, epoch, true,
				       &raw->connection));
	require_ok(kvp_connection_greet(raw->connection, true));
}

void raw_close(struct raw *raw)
{
	kvp_connection_close(raw->connection);
	kvp_address_destroy(&raw->address);
}

size_t raw_compose(struct raw_request *request, const struct kvp_namespace *space,
		   enum kvp_block_op op, uint64_t first_key, uint32_t nr_items, uint64_t len_bytes)
{
	size_t body_bytes = sizeof(request->blocks) + nr_items * sizeof(*request->items);

	*request = (struct raw_request){
		.header = kvp_wire_header(KVP_WIRE_BLOCKS, body_bytes),
		.blocks = { .op = op,
			    .nr_items = nr_items,
			    .space = { space->node.key, space->id } },
	};
	kvp_wire_swap_blocks(&request->blocks);
	for (uint64_t key = first_key; key < first_key + nr_items; key++)
		request->items[key - first_key] = (struct kvp_wire_item){
			kvp_key_of_value(&space->node.key,
					 &(struct kvp_bytes){ &key, sizeof(key) }),
			htole64(len_bytes)
		};
	return sizeof(request->header) + body_bytes;
}

void raw_ask(struct raw *raw, const struct kvp_namespace *space, enum kvp_block_op op,
	     uint64_t first_key, uint32_t nr_items, uint64_t len_bytes)
{
	struct raw_request request;

	send_bytes(raw->connection->link.fd, &request,
		   raw_compose(&request, space, op, first_key, nr_items, len_bytes));
}

struct kvp_wire_note raw_note(struct raw *raw)
{
	const struct kvp_wire_board *board = raw->connection->board;
	struct kvp_wire_note note;

	await_condition(kvp_wire_load(&board->daemon.notes) > raw->nr_seen);
	note = board->notes[raw->nr_seen++ % KVP_WIRE_NOTES];
	kvp_wire_swap_note(&note);
	return note;
}

int dial(const char *socket)
{
	struct kvp_address address;
	int fd;

	require_ok(kvp_address_init(&address, socket, NULL, 0));
	require_ok(kvp_address_dial(&address, &fd));
	kvp_address_destroy(&address);
	require(!fcntl(fd, F_SETFL, 0));
	return fd;
}

/* The other end may have heard enough already. */
void send_bytes(int fd, const void *data, size_t len_bytes)
{
	ssize_t sent_bytes = send(fd, data, len_bytes, MSG_NOSIGNAL);

	require(sent_bytes == (ssize_t)len_bytes || errno == EPIPE || errno == ECONNRESET);
}

static bool receive_bytes(int fd, void *data, size_t len_bytes)
{
	return !len_bytes || recv(fd, data, len_bytes, MSG_WAITALL) == (ssize_t)len_bytes;
}

int await_farewell(int fd)
{
	struct {
		struct kvp_wire_reply reply;
		char text[KVP_MESSAGE_BYTES + 1];
	} body;
	struct kvp_wire_header header;
	int status = 0;

	require(!fcntl(fd, F_SETFL, 0));
	kvp_error_set("no reply");
	while (receive_bytes(fd, &header, sizeof(header))) {
		memset(&body, 0, sizeof(body));
		require(!kvp_wire_decode_header(&header) && header.body_bytes < sizeof(body));
		require(receive_bytes(fd, &body, header.body_bytes));
		if (header.type != KVP_WIRE_REPLY)
			continue;
		require_ok(kvp_wire_decode_reply(&body.reply));
		status = kvp_fail(body.reply.status, "%s", body.text);
	}
	return status;
}
