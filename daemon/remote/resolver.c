/* resolver.c - resolve each name on a thread that can be abandoned, as getaddrinfo() cannot. */
#include "daemon/remote/resolver.h"

#include <netdb.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/un.h>

#include "base/util.h"

struct kvp_query {
	struct kvp_node_name endpoint;
	struct kvp_addresses found;
	int err; /* getaddrinfo()'s */
	atomic_bool is_done;
	atomic_int refs;
};

static int resolve(const struct kvp_node_name *endpoint, int flags, struct kvp_addresses *out)
{
	const struct addrinfo hints = { .ai_flags = flags | AI_NUMERICSERV,
					.ai_socktype = SOCK_STREAM };
	struct addrinfo *found;
	char port[8];
	int err;

	out->count = 0;
	snprintf(port, sizeof(port), "%u", endpoint->port);
	err = getaddrinfo(endpoint->host, port, &hints, &found);
	if (err)
		return err;
	for (struct addrinfo *at = found; at && out->count < KVP_MAX_ADDRESSES; at = at->ai_next) {
		memcpy(&out->list[out->count].storage, at->ai_addr, at->ai_addrlen);
		out->list[out->count++].len_bytes = at->ai_addrlen;
	}
	freeaddrinfo(found);
	return 0;
}

void kvp_resolve_literal(const struct kvp_node_name *endpoint, struct kvp_addresses *out)
{
	struct sockaddr_un local = { .sun_family = AF_UNIX };

	if (endpoint->port) {
		resolve(endpoint, AI_NUMERICHOST, out);
		return;
	}
	memcpy(local.sun_path, endpoint->host, sizeof(local.sun_path) - 1);
	memcpy(&out->list->storage, &local, sizeof(local));
	out->list->len_bytes = sizeof(local);
	out->count = 1;
}

void kvp_query_free(struct kvp_query *query)
{
	if (query && atomic_fetch_sub(&query->refs, 1) == 1)
		free(query);
}

static void *run(void *arg)
{
	struct kvp_query *query = arg;

	query->err = resolve(&query->endpoint, 0, &query->found);
	query->is_done = true;
	kvp_query_free(query);
	return NULL;
}

struct kvp_query *kvp_query_start(const struct kvp_node_name *endpoint)
{
	struct kvp_query *query = calloc(1, sizeof(*query));
	pthread_t thread;

	if (!query)
		return NULL;
	query->endpoint = *endpoint;
	query->refs = 2;
	if (kvp_thread_start(&thread, "kvp-resolver", run, query)) {
		free(query);
		return NULL;
	}
	pthread_detach(thread);
	return query;
}

const struct kvp_addresses *kvp_query_result(const struct kvp_query *query, const char **cause)
{
	if (!query->is_done)
		return NULL;
	*cause = gai_strerror(query->err);
	return &query->found;
}
