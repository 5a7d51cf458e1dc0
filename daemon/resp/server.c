/*
 * server.c - send each RESP connection to its tenant's loop.
 *
 * All loops start with the server: libevent ends the process if it is refused descriptors for one.
 */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "base/error.h"
#include "daemon/resp/loop.h"

struct lane {
	const struct kvp_tenant *tenant; /* NULL for those that have yet to log in */
	struct kvp_resp_loop *loop;
};

struct kvp_server {
	uint64_t nr_adopted; /* the listener's */
	uint32_t nr_lanes;
	struct lane lanes[];
};

static void route(struct kvp_server *server, struct kvp_resp_conn *conn)
{
	const struct lane *lane = server->lanes;

	while (lane->tenant != conn->session.peer->tenant)
		lane++;
	kvp_resp_loop_post(lane->loop, conn);
}

static void close_server(struct kvp_server *server)
{
	for (uint32_t i = 0; i < server->nr_lanes; i++)
		kvp_resp_loop_stop(server->lanes[i].loop);
	for (uint32_t i = 0; i < server->nr_lanes; i++)
		kvp_resp_loop_empty(server->lanes[i].loop);
	for (uint32_t i = 0; i < server->nr_lanes; i++)
		kvp_resp_loop_destroy(server->lanes[i].loop);
	free(server);
}

static int open_server(const struct kvp_server_config *config, struct kvp_server **out)
{
	struct kvp_server *server =
		calloc(1, sizeof(*server) + (config->nr_tenants + 1) * sizeof(struct lane));

	if (!server)
		return kvp_fail(-ENOMEM, "the system refused memory for the RESP server");
	for (uint32_t i = 0; i <= config->nr_tenants; i++) {
		struct kvp_tenant *tenant = i ? config->tenants[i - 1] : NULL;
		int err = kvp_resp_loop_start(tenant, config->stall_ns, route, server,
					      &server->lanes[i].loop);

		if (err) {
			close_server(server);
			return err;
		}
		server->lanes[server->nr_lanes++].tenant = tenant;
	}
	*out = server;
	return 0;
}

static void refuse(int fd, const char *reason)
{
	char line[KVP_MESSAGE_BYTES];

	send(fd, line,
	     snprintf(line, sizeof(line), "-ERR %.*s\r\n",
		      (int)kvp_min(strcspn(reason, "\r\n"), sizeof(line) - 8), reason),
	     MSG_NOSIGNAL | MSG_DONTWAIT);
}

static void adopt(struct kvp_server *server, struct kvp_peer *peer)
{
	struct kvp_resp_conn *conn = malloc(sizeof(*conn));

	if (!conn) {
		refuse(peer->fd, "the system refused memory for a connection");
		kvp_peer_end(peer);
		return;
	}
	memset(conn, 0, offsetof(struct kvp_resp_conn, session));
	kvp_list_init(&conn->queue_link);
	kvp_resp_session_init(&conn->session, peer, ++server->nr_adopted);
	/* If its credentials do not do, it waits among those that have yet to send AUTH. */
	(void)kvp_peer_login(peer, NULL, NULL);
	route(server, conn);
}

const struct kvp_server_ops kvp_resp_server = { open_server, adopt, refuse, close_server };
