/* resolver.h - turn an endpoint into addresses without ever waiting for a name server. */
#ifndef KVP_DAEMON_REMOTE_RESOLVER_H
#define KVP_DAEMON_REMOTE_RESOLVER_H

#include <sys/socket.h>

#include "daemon/remote/url.h"

#define KVP_MAX_ADDRESSES 4

struct kvp_node_address {
	struct sockaddr_storage storage;
	socklen_t len_bytes;
};

struct kvp_addresses {
	struct kvp_node_address list[KVP_MAX_ADDRESSES];
	uint32_t count;
};

/* Finds none if the endpoint has a name. */
void kvp_resolve_literal(const struct kvp_node_name *endpoint, struct kvp_addresses *out);

struct kvp_query;

/* NULL if the system has no thread for it. */
struct kvp_query *kvp_query_start(const struct kvp_node_name *endpoint);

/* NULL while it is under way. If there are no addresses, *@cause says why. */
const struct kvp_addresses *kvp_query_result(const struct kvp_query *query, const char **cause);

/* At any time, without waiting. NULL is ignored. */
void kvp_query_free(struct kvp_query *query);

#endif
