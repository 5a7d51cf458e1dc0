/* clients.c - talk to the daemon under test. */
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "pager/client/client.h"
#include "tests/daemon/common.h"

#define DEADLINE_NS UINT64_C(60000000000)

struct ops_client ops_open(const char *password)
{
	const struct kvp_config config =
		KVP_INIT(kvp_config, .nr_threads = 1, .ram_bytes = 16 * MIB, .daemon = ops.socket,
			 .daemon_password = password, .daemon_deadline_ns = DEADLINE_NS);
	const struct kvp_namespace_desc desc = KVP_INIT(kvp_namespace_desc, .weights = { "w", 1 });
	struct ops_client client;

	require_ok(kvp_pager_open(&config, &client.pager));
	require_ok(kvp_namespace_open(client.pager, &desc, &client.space));
	return client;
}

void ops_close(struct ops_client client)
{
	kvp_namespace_close(client.space);
	kvp_pager_close(client.pager);
}

static void fill(char *block, uint32_t number, uint32_t stamp)
{
	memset(block, (int)(number + 101 * stamp), OPS_BLOCK_BYTES);
	memcpy(block, (uint32_t[]){ number, stamp }, 2 * sizeof(uint32_t));
}

static int run(struct ops_client client, uint32_t op, uint32_t number, char *block)
{
	const struct kvp_segment segment = { block, OPS_BLOCK_BYTES };
	struct kvp_block_item item = KVP_INIT(kvp_block_item, .key = { &number, sizeof(number) },
					      .segments = &segment, .nr_segments = 1);
	struct kvp_block_batch batch = KVP_INIT(kvp_block_batch, .op = op, .space = client.space,
						.items = &item, .nr_items = 1);

	require_ok(kvp_blocks_run(&batch));
	return item.status;
}

void ops_put(struct ops_client client, uint32_t first, uint32_t count, uint32_t stamp)
{
	static char block[OPS_BLOCK_BYTES];

	for (uint32_t number = first; number < first + count; number++) {
		int status;

		fill(block, number, stamp);
		status = run(client, KVP_BLOCK_PUT, number, block);
		require_msg(!status || status == -ENOMEM || status == -ENOSPC, "put: %d", status);
	}
}

uint32_t ops_get(struct ops_client client, uint32_t first, uint32_t count, uint32_t stamp)
{
	static char block[OPS_BLOCK_BYTES], expected[OPS_BLOCK_BYTES];
	uint32_t nr_hits = 0;

	for (uint32_t number = first; number < first + count; number++) {
		if (run(client, KVP_BLOCK_GET, number, block))
			continue;
		fill(expected, number, stamp);
		require_msg(!memcmp(block, expected, sizeof(block)), "block %u is wrong", number);
		nr_hits++;
	}
	return nr_hits;
}

void ops_stock(const char *password, uint32_t count, uint32_t stamp)
{
	struct ops_client client = ops_open(password);

	ops_put(client, 0, count, stamp);
	require_ok(kvp_pager_flush(client.pager));
	ops_close(client);
}

uint32_t ops_count(const char *password, uint32_t count, uint32_t stamp)
{
	struct ops_client client = ops_open(password);
	uint32_t nr_hits = ops_get(client, 0, count, stamp);

	ops_close(client);
	return nr_hits;
}

int ops_ask(const char *password, const char *request)
{
	char *reply = NULL;
	int err = kvp_client_control(ops.socket, password, DEADLINE_NS, request, &reply);

	if (!err)
		free(reply);
	return err;
}

uint64_t ops_figure(const char *tenant, const char *key)
{
	const char *request = ops_format("{\"command\": \"stat\", \"tenant\": \"%s\"}", tenant);
	json_t *report;
	char *reply;
	double value;

	require_ok(kvp_client_control(ops.socket, NULL, DEADLINE_NS, request, &reply));
	report = json_loads(reply, JSON_REJECT_DUPLICATES, NULL);
	value = kvp_json_number(json_array_get(json_object_get(report, "tenants"), 0), key);
	json_decref(report);
	free(reply);
	return (uint64_t)value;
}

static int connect_to(const struct sockaddr *address, socklen_t len_bytes)
{
	int fd = socket(address->sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);

	require_msg(fd >= 0 && !connect(fd, address, len_bytes), "connect: %s", strerror(errno));
	return fd;
}

int ops_connect(const char *path)
{
	struct sockaddr_un address = { .sun_family = AF_UNIX };

	snprintf(address.sun_path, sizeof(address.sun_path), "%s", path);
	return connect_to((struct sockaddr *)&address, sizeof(address));
}

int ops_connect_tcp(const char *service)
{
	const char *prefix = ops_format("serving %s on 127.0.0.1:", service);
	char *log = daemon_log(&ops), *line = strstr(log, prefix);
	struct sockaddr_in address = { AF_INET, .sin_addr = { htonl(INADDR_LOOPBACK) } };

	require_msg(line, "no \"%s\" in the log", prefix);
	for (char *later; (later = strstr(line + 1, prefix));)
		line = later;
	address.sin_port = htons(strtoul(line + strlen(prefix), NULL, 10));
	free(log);
	return connect_to((struct sockaddr *)&address, sizeof(address));
}

const char *ops_exchange(int fd, const char *request, const char *end)
{
	static char reply[1 << 18];
	size_t len = 0;
	ssize_t got;

	/* A daemon that refuses may have hung up already, and its reply is still there. */
	send(fd, request, strlen(request), MSG_NOSIGNAL);
	do {
		got = read(fd, reply + len, sizeof(reply) - 1 - len);
		len += got > 0 ? got : 0;
		reply[len] = '\0';
	} while (got > 0 && !(end && strstr(reply, end)));
	return reply;
}

const char *ops_http(const char *path, const char *headers)
{
	int fd = ops_connect_tcp("metrics");
	const char *reply = ops_exchange(
		fd, ops_format("GET %s HTTP/1.1\r\nHost: x\r\n%s\r\n", path, headers), NULL);

	close(fd);
	return reply;
}

double ops_metric(const char *sample)
{
	const char *line = strstr(ops_http("/metrics", ""), ops_format("\n%s ", sample));

	require_msg(line, "there is no %s", sample);
	return strtod(line + 1 + strlen(sample), NULL);
}
