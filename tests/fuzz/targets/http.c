/* http.c - whatever a request says, only the password opens the metrics. libevent reads the rest.
 */
#include <unistd.h>

#include "tests/fuzz/harness/daemon.h"

/* What basic authentication makes of the password's inner letters, at each of three alignments. */
static const char *const traces[] = { METRICS_PASSWORD, "c2NyYXBl", "NjcmFwZ", "zY3JhcG" };

static struct kvp_daemon *server;

static bool has_password(struct input input)
{
	char *packed = allocate(input.len_bytes + 1);
	size_t len_bytes = 0;
	bool has = false;

	/* A header may be folded, and base64 may have spaces. */
	for (size_t i = 0; i < input.len_bytes; i++)
		if (input.at[i] > ' ')
			packed[len_bytes++] = (char)input.at[i];
	for (size_t i = 0; i < ARRAY_SIZE(traces); i++)
		has |= strstr(packed, traces[i]) != NULL;
	free(packed);
	return has;
}

static void run(struct input input)
{
	const struct kvp_address *address = &server->metrics_endpoint.address;
	int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
	struct stream reply;
	char bytes[4096];
	ssize_t len_bytes;

	require(!connect(fd, &address->any, address->len_bytes));
	require(write(fd, input.at, input.len_bytes) == (ssize_t)input.len_bytes);
	shutdown(fd, SHUT_WR);
	stream_open(&reply);
	while ((len_bytes = read(fd, bytes, sizeof(bytes))) > 0)
		fwrite(bytes, 1, len_bytes, reply.out);
	close(fd);
	fflush(reply.out);
	require(!strstr(reply.bytes, "# TYPE") || has_password(input));
	require(!reply.len_bytes || !strncmp(reply.bytes, "HTTP/", 5));
	stream_close(&reply);
}

static void start(void)
{
	server = daemon_start();
}

const struct target http_target = {
	.name = "http",
	.quick_runs = 300,
	.max_bytes = 2048,
	.seeds =
		TEXTS("GET /metrics HTTP/1.1\r\nAuthorization: Bearer " METRICS_PASSWORD "\r\n\r\n",
		      "GET /metrics?x HTTP/1.0\r\nAuthorization: Basic dTpzY3JhcGU=\r\n\r\n",
		      "HEAD /healthz HTTP/1.1\r\nHost: a\r\nContent-Length: 0\r\n\r\n"),
	.words = TEXTS("/health", "Transfer-Encoding: chunked\r\n", "Expect: 100-continue\r\n",
		       "POST", "http://a", "\r\n "),
	.start = start,
	.run = run,
};
