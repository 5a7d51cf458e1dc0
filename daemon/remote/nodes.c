/* nodes.c - the table of servers and slots. */
#include "daemon/remote/nodes.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/util.h"
#include "blockstore/checksum.h"
#include "daemon/log.h"

/* A node without slots is kept so long: it may be importing its first. */
#define LINGER_NS UINT64_C(30000000000)
#define REFUSAL_LOG_NS UINT64_C(60000000000)

struct node {
	struct kvp_node_name endpoint;
	char name[KVP_HOST_BYTES + 8];
	struct kvp_addresses addresses;
	uint32_t current; /* of those */
	struct kvp_query *query;
	uint64_t serial;
	uint64_t named_ns; /* when a server last spoke of it */
	uint32_t nr_slots;
	bool is_up;
	bool has_name;
	bool wants_query;
	bool was_logged;
	/* Hashes of the causes in the log: one for each address, and one for the name. */
	uint64_t causes[KVP_MAX_ADDRESSES + 1];
	uint64_t refusal, refusal_ns;
};

struct kvp_nodes {
	const char *tenant;
	uint32_t nr_seeds;
	_Atomic int16_t owners[KVP_NR_SLOTS]; /* written under the lock */

	pthread_mutex_t lock;
	struct node *table[KVP_MAX_NODES];
	uint64_t nr_serials;
	bool is_cluster;
};

static int add(struct kvp_nodes *nodes, const struct kvp_node_name *endpoint)
{
	const char *host = endpoint->host;
	struct node *node;
	int index = 0;

	while (index < KVP_MAX_NODES && nodes->table[index])
		index++;
	if (index == KVP_MAX_NODES || !(node = calloc(1, sizeof(*node))))
		return KVP_NO_NODE;
	node->endpoint = *endpoint;
	if (endpoint->port)
		snprintf(node->name, sizeof(node->name), strchr(host, ':') ? "[%s]:%u" : "%s:%u",
			 host, endpoint->port);
	else
		snprintf(node->name, sizeof(node->name), "%s", host);
	kvp_resolve_literal(endpoint, &node->addresses);
	node->has_name = node->wants_query = !node->addresses.count;
	node->serial = ++nodes->nr_serials;
	nodes->table[index] = node;
	return index;
}

static void drop(struct kvp_nodes *nodes, int index)
{
	if (nodes->table[index])
		kvp_query_free(nodes->table[index]->query);
	free(nodes->table[index]);
	nodes->table[index] = NULL;
}

struct kvp_nodes *kvp_nodes_create(const struct kvp_url *url, const char *tenant)
{
	struct kvp_nodes *nodes = calloc(1, sizeof(*nodes));

	if (!nodes)
		return NULL;
	nodes->tenant = tenant;
	pthread_mutex_init(&nodes->lock, NULL);
	for (uint32_t slot = 0; slot < KVP_NR_SLOTS; slot++)
		atomic_init(&nodes->owners[slot], KVP_NO_NODE);
	for (; nodes->nr_seeds < url->nr_seeds; nodes->nr_seeds++) {
		if (add(nodes, &url->seeds[nodes->nr_seeds]) == KVP_NO_NODE) {
			kvp_nodes_free(nodes);
			return NULL;
		}
	}
	return nodes;
}

void kvp_nodes_free(struct kvp_nodes *nodes)
{
	if (!nodes)
		return;
	for (int index = 0; index < KVP_MAX_NODES; index++)
		drop(nodes, index);
	pthread_mutex_destroy(&nodes->lock);
	free(nodes);
}

int kvp_nodes_owner(const struct kvp_nodes *nodes, uint16_t slot)
{
	return atomic_load_explicit(&nodes->owners[slot], memory_order_relaxed);
}

bool kvp_nodes_target(struct kvp_nodes *nodes, int index, struct kvp_target *out)
{
	const struct node *node;
	bool is_found;

	pthread_mutex_lock(&nodes->lock);
	node = nodes->table[index];
	is_found = node && node->addresses.count;
	if (is_found)
		*out = (struct kvp_target){ node->addresses.list[node->current], node->serial,
					    node->is_up };
	pthread_mutex_unlock(&nodes->lock);
	return is_found;
}

/* ---- Health ---- */

static void log_cause(const struct kvp_nodes *nodes, struct node *node, uint32_t which,
		      const char *cause)
{
	uint64_t hash = kvp_checksum(cause, strlen(cause));

	if (node->causes[which] != hash)
		kvp_log_sparingly("tenant \"%s\": remote node %s is down: %s", nodes->tenant,
				  node->name, cause);
	node->causes[which] = hash;
	node->was_logged = true;
}

bool kvp_nodes_mark_down(struct kvp_nodes *nodes, int index, uint64_t serial, const char *cause)
{
	bool was_up = false;
	struct node *node;

	pthread_mutex_lock(&nodes->lock);
	node = nodes->table[index];
	if (node && node->serial == serial) {
		log_cause(nodes, node, node->current, cause);
		was_up = node->is_up;
		node->is_up = false;
		node->serial = ++nodes->nr_serials;
		node->current = was_up ? 0 : (node->current + 1) % node->addresses.count;
		node->wants_query = node->has_name && !node->current;
	}
	pthread_mutex_unlock(&nodes->lock);
	return was_up;
}

void kvp_nodes_mark_up(struct kvp_nodes *nodes, int index, uint64_t serial)
{
	struct node *node;

	pthread_mutex_lock(&nodes->lock);
	node = nodes->table[index];
	if (node && node->serial == serial) {
		if (node->was_logged)
			kvp_log_sparingly("tenant \"%s\": remote node %s is up", nodes->tenant,
					  node->name);
		memset(node->causes, 0, sizeof(node->causes));
		node->was_logged = false;
		node->is_up = true;
	}
	pthread_mutex_unlock(&nodes->lock);
}

void kvp_nodes_note_refusal(struct kvp_nodes *nodes, int index, const char *error)
{
	uint64_t code = kvp_checksum(error, strcspn(error, " ")), now_ns = kvp_now_ns();
	struct node *node;

	pthread_mutex_lock(&nodes->lock);
	node = nodes->table[index];
	if (node && (node->refusal != code || now_ns > node->refusal_ns + REFUSAL_LOG_NS)) {
		kvp_log_sparingly("tenant \"%s\": remote node %s refuses: %.200s", nodes->tenant,
				  node->name, error);
		node->refusal = code;
		node->refusal_ns = now_ns;
	}
	pthread_mutex_unlock(&nodes->lock);
}

/* A node that is up stays where it is, and one whose name fails keeps its old addresses. */
static void collect(struct kvp_nodes *nodes, struct node *node)
{
	const char *cause;
	const struct kvp_addresses *found = kvp_query_result(node->query, &cause);

	if (!found)
		return;
	if (!node->is_up && found->count) {
		node->addresses = *found;
		node->current %= found->count;
		node->serial = ++nodes->nr_serials;
	} else if (!node->is_up) {
		log_cause(nodes, node, KVP_MAX_ADDRESSES, cause);
	}
	node->wants_query = !node->addresses.count;
	kvp_query_free(node->query);
	node->query = NULL;
}

bool kvp_nodes_resolve(struct kvp_nodes *nodes)
{
	bool is_awaited = false;

	pthread_mutex_lock(&nodes->lock);
	for (int index = 0; index < KVP_MAX_NODES; index++) {
		struct node *node = nodes->table[index];

		if (node && node->query)
			collect(nodes, node);
		else if (node && node->wants_query)
			node->query = kvp_query_start(&node->endpoint);
		is_awaited |= node && node->query && !node->addresses.count && !node->was_logged;
	}
	pthread_mutex_unlock(&nodes->lock);
	return is_awaited;
}

/* ---- Slots ---- */

static int find(const struct kvp_nodes *nodes, const struct kvp_node_name *endpoint)
{
	for (int index = 0; index < KVP_MAX_NODES; index++) {
		const struct node *node = nodes->table[index];

		if (node && node->endpoint.port == endpoint->port &&
		    !strcmp(node->endpoint.host, endpoint->host))
			return index;
	}
	return KVP_NO_NODE;
}

/* A node that the cluster names is taken to be up until it fails. */
static int learn(struct kvp_nodes *nodes, int from, struct kvp_node_name endpoint)
{
	const struct node *source = nodes->table[from];
	int index;

	if (!source)
		return KVP_NO_NODE;
	if (!*endpoint.host)
		snprintf(endpoint.host, sizeof(endpoint.host), "%s",
			 source->endpoint.port ? source->endpoint.host : "127.0.0.1");
	index = find(nodes, &endpoint);
	if (index == KVP_NO_NODE && (index = add(nodes, &endpoint)) != KVP_NO_NODE)
		nodes->table[index]->is_up = !nodes->table[index]->has_name;
	if (index != KVP_NO_NODE)
		nodes->table[index]->named_ns = kvp_now_ns();
	return index;
}

static void assign(struct kvp_nodes *nodes, uint32_t slot, int index)
{
	int former = kvp_nodes_owner(nodes, slot);

	if (former == index)
		return;
	if (former != KVP_NO_NODE)
		nodes->table[former]->nr_slots--;
	nodes->table[index]->nr_slots++;
	atomic_store_explicit(&nodes->owners[slot], index, memory_order_relaxed);
}

int kvp_nodes_redirect(struct kvp_nodes *nodes, int from, const struct kvp_redirect *redirect)
{
	int index;

	pthread_mutex_lock(&nodes->lock);
	nodes->is_cluster = true;
	index = learn(nodes, from, redirect->to);
	if (index != KVP_NO_NODE && redirect->is_final)
		assign(nodes, redirect->slot, index);
	pthread_mutex_unlock(&nodes->lock);
	return index;
}

/* A slot that the map leaves out keeps its node, which will redirect or refuse. */
static void read_map(struct kvp_nodes *nodes, int from, const redisReply *reply)
{
	for (size_t i = 0; i < reply->elements; i++) {
		struct kvp_slot_range range;
		int index;

		if (!kvp_slot_range_parse(reply->element[i], &range))
			continue;
		index = learn(nodes, from, range.primary);
		for (uint32_t slot = range.first; index != KVP_NO_NODE && slot <= range.last;
		     slot++)
			assign(nodes, slot, index);
	}
}

/* A cluster that withholds its map is learned from redirections, which must not be undone. */
static void guess_map(struct kvp_nodes *nodes, int from)
{
	for (uint32_t slot = 0; slot < KVP_NR_SLOTS; slot++) {
		int owner = kvp_nodes_owner(nodes, slot);

		if (!nodes->is_cluster || owner == KVP_NO_NODE || !nodes->table[owner]->is_up)
			assign(nodes, slot, from);
	}
}

void kvp_nodes_set_map(struct kvp_nodes *nodes, int from, const redisReply *reply)
{
	pthread_mutex_lock(&nodes->lock);
	nodes->is_cluster |= reply->type == REDIS_REPLY_ARRAY;
	if (reply->type == REDIS_REPLY_ARRAY)
		read_map(nodes, from, reply);
	else
		guess_map(nodes, from);
	for (uint32_t index = nodes->nr_seeds; index < KVP_MAX_NODES; index++) {
		const struct node *node = nodes->table[index];

		if (node && !node->nr_slots && kvp_now_ns() > node->named_ns + LINGER_NS)
			drop(nodes, index);
	}
	pthread_mutex_unlock(&nodes->lock);
}

struct kvp_census kvp_nodes_census(struct kvp_nodes *nodes)
{
	struct kvp_census census = { 0 };
	uint32_t nr_served = 0;

	pthread_mutex_lock(&nodes->lock);
	for (int index = 0; index < KVP_MAX_NODES; index++) {
		const struct node *node = nodes->table[index];

		if (!node)
			continue;
		census.nr_nodes += node->nr_slots != 0;
		census.nr_up += node->nr_slots && node->is_up;
		census.has_untried |= !node->is_up && node->current;
		nr_served += node->is_up ? node->nr_slots : 0;
	}
	census.is_cluster = nodes->is_cluster;
	pthread_mutex_unlock(&nodes->lock);
	census.is_complete = nr_served == KVP_NR_SLOTS;
	census.nr_nodes = census.nr_nodes ? census.nr_nodes : nodes->nr_seeds;
	return census;
}
