/* server.c - send each RESP connection to its tenant's loop, which starts with the first. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "base/error.h"
#include "daemon/resp/loop.h"

struct lane {
	struct lane *next;
	const struct kvp_tenant *tenant;
	struct kvp_resp_loop *loop;
};

struct kvp_server {
	uint64_t stall_ns;
	uint64_t nr_adopted; /* the listener's */
	pthread_mutex_t lock; /* the rest */
	struct lane *lanes;
	bool is_closing;
};

static void route(struct kvp_server *server, struct kvp_resp_conn *conn);

static int find_loop_locked(struct kvp_server *server, struct kvp_tenant *tenant,
			    struct kvp_resp_loop **out)
{
	struct lane *lane = server->lanes;

	if (server->is_closing)
		return kvp_fail(-ESHUTDOWN, "the daemon is stopping");
	while (lane && lane->tenant != tenant)
		lane = lane->next;
	if (!lane) {
		int err;

		lane = malloc(sizeof(*lane));
		if (!lane)
			return kvp_fail(-ENOMEM, "the system refused memory for a RESP loop");
		*lane = (struct lane){ server->lanes, .tenant = tenant };
		err = kvp_resp_loop_start(tenant, server->stall_ns, route, server, &lane->loop);
		if (err) {
			free(lane);
			return err;
		}
		server->lanes = lane;
	}
	*out = lane->loop;
	return 0;
}

static void route(struct kvp_server *server, struct kvp_resp_conn *conn)
{
	struct kvp_resp_loop *loop;
	int err;

	pthread_mutex_lock(&server->lock);
	err = find_loop_locked(server, conn->session.peer->tenant, &loop);
	pthread_mutex_unlock(&server->lock);
	if (err)
		kvp_resp_conn_dismiss(conn);
	else
		kvp_resp_loop_post(loop, conn);
}

static int open_server(const struct kvp_server_config *config, struct kvp_server **out)
{
	struct kvp_server *server = calloc(1, sizeof(*server));

	if (!server)
		return kvp_fail(-ENOMEM, "the system refused memory for the RESP server");
	server->stall_ns = config->stall_ns;
	pthread_mutex_init(&server->lock, NULL);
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
	if (!peer->tenant)
		(void)kvp_peer_login(peer, NULL, NULL);
	route(server, conn);
}

static void close_server(struct kvp_server *server)
{
	pthread_mutex_lock(&server->lock);
	server->is_closing = true;
	pthread_mutex_unlock(&server->lock);
	for (struct lane *lane = server->lanes; lane; lane = lane->next)
		kvp_resp_loop_stop(lane->loop);
	for (struct lane *lane = server->lanes; lane; lane = lane->next)
		kvp_resp_loop_empty(lane->loop);
	for (struct lane *lane = server->lanes, *next; lane; lane = next) {
		next = lane->next;
		kvp_resp_loop_destroy(lane->loop);
		free(lane);
	}
	pthread_mutex_destroy(&server->lock);
	free(server);
}

const struct kvp_server_ops kvp_resp_server = { open_server, adopt, refuse, close_server };
