/* listener.c - accept connections. */
#include "daemon/listener.h"

#include <errno.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/error.h"
#include "base/util.h"
#include "daemon/log.h"

#define ACCEPTS_PER_TURN 32
#define TURN_MS 1000
#define CROWDED_PAUSE_MS 1
#define FAILED_PAUSE_MS 100
#define UNHEALTHY_NS UINT64_C(10000000000)
/* A machine that vanishes gives its seats back within two minutes. */
#define KEEPALIVE_IDLE_SECONDS 60
#define KEEPALIVE_INTERVAL_SECONDS 6

struct kvp_listener {
	struct kvp_roster *roster;
	const struct kvp_endpoint *endpoints;
	struct kvp_server *servers[KVP_NR_PROTOCOLS];
	int stop_fd;
	int spare_fd; /* given up to tell a client that there is no other */
	pthread_t thread;
	_Atomic uint64_t healthy_ns;
};

static const struct kvp_server_ops *const protocols[KVP_NR_PROTOCOLS] = {
	[KVP_PROTOCOL_NATIVE] = &kvp_native_server,
	[KVP_PROTOCOL_RESP] = &kvp_resp_server,
};

static void set_option(int fd, int level, int name, int value)
{
	setsockopt(fd, level, name, &value, sizeof(value));
}

static void tune_tcp(int fd)
{
	set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
	set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
	set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, KEEPALIVE_IDLE_SECONDS);
	set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, KEEPALIVE_INTERVAL_SECONDS);
}

static void refuse(struct kvp_listener *listener, enum kvp_protocol protocol, int fd,
		   const char *reason)
{
	kvp_roster_count_refusal(listener->roster, KVP_REFUSAL_RESOURCES);
	kvp_log_sparingly("refused a connection: %s", reason);
	protocols[protocol]->refuse(fd, reason);
	close(fd);
}

static int accept_from(const struct kvp_endpoint *endpoint, struct kvp_address *from)
{
	int fd;

	from->len_bytes = sizeof(from->local);
	fd = accept4(endpoint->fd, &from->any, &from->len_bytes, SOCK_NONBLOCK | SOCK_CLOEXEC);
	return fd < 0 ? -errno : fd;
}

static int accept_one(struct kvp_listener *listener, enum kvp_protocol protocol)
{
	const struct kvp_endpoint *endpoint = &listener->endpoints[protocol];
	struct kvp_address from = { 0 };
	struct kvp_peer *peer;
	int fd;

	if (listener->spare_fd < 0)
		listener->spare_fd = fcntl(listener->stop_fd, F_DUPFD_CLOEXEC, 0);
	fd = accept_from(endpoint, &from);
	if (fd == -EMFILE && listener->spare_fd >= 0) {
		close(listener->spare_fd);
		fd = accept_from(endpoint, &from);
		if (fd >= 0)
			refuse(listener, protocol, fd, "the daemon is out of file descriptors");
		listener->spare_fd = fcntl(listener->stop_fd, F_DUPFD_CLOEXEC, 0);
		return fd < 0 ? fd : 0;
	}
	if (fd < 0)
		return fd;
	from.any.sa_family = endpoint->address.any.sa_family;
	if (!kvp_address_is_unix(&from))
		tune_tcp(fd);
	if (kvp_roster_admit(listener->roster, fd, &from, protocol, &peer))
		refuse(listener, protocol, fd, kvp_error_message());
	else
		protocols[protocol]->adopt(listener->servers[protocol], peer);
	return 0;
}

/* Returns how long to leave the sockets alone: one that cannot be accepted from stays readable. */
static int accept_some(struct kvp_listener *listener, enum kvp_protocol protocol)
{
	for (int i = 0; i < ACCEPTS_PER_TURN; i++) {
		int err;

		if (!kvp_roster_has_room(listener->roster))
			return CROWDED_PAUSE_MS;
		err = accept_one(listener, protocol);
		if (err == -EAGAIN)
			break;
		if (err && err != -ECONNABORTED && err != -EINTR) {
			kvp_log_sparingly("cannot accept a connection: %s", kvp_strerror(err));
			return FAILED_PAUSE_MS;
		}
	}
	return 0;
}

static void *run(void *arg)
{
	struct kvp_listener *listener = arg;
	struct pollfd fds[1 + KVP_NR_PROTOCOLS] = { { listener->stop_fd, POLLIN, 0 } };
	uint64_t pause_ms = 0;

	for (int i = 0; i < KVP_NR_PROTOCOLS; i++)
		fds[1 + i] = (struct pollfd){ listener->servers[i] ? listener->endpoints[i].fd : -1,
					      POLLIN, 0 };
	for (uint32_t turn = 0; !fds[0].revents; turn++) {
		uint64_t wait_ms = kvp_div_up(kvp_roster_expire(listener->roster), 1000000);

		if (pause_ms)
			poll(fds, 1, (int)pause_ms);
		pause_ms = 0;
		if (poll(fds, ARRAY_SIZE(fds), (int)kvp_min(wait_ms, TURN_MS)) < 0)
			pause_ms = FAILED_PAUSE_MS;
		/* By turns, or a flood on the first would take all the room that comes free. */
		for (uint32_t i = 0; i < KVP_NR_PROTOCOLS; i++) {
			uint32_t protocol = (turn + i) % KVP_NR_PROTOCOLS;

			if (fds[1 + protocol].revents)
				pause_ms = kvp_max(pause_ms, accept_some(listener, protocol));
		}
		if (pause_ms < FAILED_PAUSE_MS)
			listener->healthy_ns = kvp_now_ns();
	}
	return NULL;
}

static void destroy(struct kvp_listener *listener)
{
	for (int i = 0; i < KVP_NR_PROTOCOLS; i++)
		if (listener->servers[i])
			protocols[i]->close(listener->servers[i]);
	if (listener->spare_fd >= 0)
		close(listener->spare_fd);
	if (listener->stop_fd >= 0)
		close(listener->stop_fd);
	free(listener);
}

int kvp_listener_start(struct kvp_roster *roster, const struct kvp_endpoint *endpoints,
		       const struct kvp_server_config *config, struct kvp_listener **out)
{
	struct kvp_listener *listener = calloc(1, sizeof(*listener));
	int err = 0;

	if (!listener)
		return kvp_fail(-ENOMEM, "the system refused memory for the listener");
	listener->roster = roster;
	listener->endpoints = endpoints;
	listener->healthy_ns = kvp_now_ns();
	listener->stop_fd = eventfd(0, EFD_CLOEXEC);
	listener->spare_fd = fcntl(listener->stop_fd, F_DUPFD_CLOEXEC, 0);
	if (listener->spare_fd < 0)
		err = kvp_fail(-EMFILE, "the system refused descriptors for the listener");
	for (int i = 0; !err && i < KVP_NR_PROTOCOLS; i++)
		if (endpoints[i].is_open)
			err = protocols[i]->open(config, &listener->servers[i]);
	if (!err)
		err = kvp_thread_start(&listener->thread, "kvp-listener", run, listener);
	if (err)
		destroy(listener);
	else
		*out = listener;
	return err;
}

void kvp_listener_stop(struct kvp_listener *listener)
{
	if (!listener)
		return;
	eventfd_write(listener->stop_fd, 1);
	pthread_join(listener->thread, NULL);
	destroy(listener);
}

bool kvp_listener_is_healthy(const struct kvp_listener *listener)
{
	return listener->healthy_ns + UNHEALTHY_NS > kvp_now_ns();
}
