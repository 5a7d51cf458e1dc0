/* listener.h - the thread that accepts connections, and hands them to their protocols. */
#ifndef KVP_DAEMON_LISTENER_H
#define KVP_DAEMON_LISTENER_H

#include "daemon/roster.h"

struct kvp_listener;

/* Opens a server for each of @endpoints, [KVP_NR_PROTOCOLS], that is open, and keeps those. */
int kvp_listener_start(struct kvp_roster *roster, const struct kvp_endpoint *endpoints,
		       const struct kvp_server_config *config, struct kvp_listener **out);

/* Ends every peer. NULL is ignored. */
void kvp_listener_stop(struct kvp_listener *listener);

/* Whether it has been round its loop lately, and could accept. Any thread may ask. */
bool kvp_listener_is_healthy(const struct kvp_listener *listener);

#endif
