/*
 * nodes.h - which servers there are, which of them answer, and which has each slot.
 *
 * Anyone may find a node down, and only the keeper finds it up again. Any thread may call
 * anything; the lock inside is held across no network I/O, and takes no other.
 */
#ifndef KVP_DAEMON_REMOTE_NODES_H
#define KVP_DAEMON_REMOTE_NODES_H

#include "daemon/remote/resolver.h"
#include "daemon/remote/slots.h"

#define KVP_MAX_NODES 256
#define KVP_NO_NODE (-1)

struct kvp_nodes;

/* The seeds have the first indexes, for good. @tenant is kept, for the log. */
struct kvp_nodes *kvp_nodes_create(const struct kvp_url *url, const char *tenant);
void kvp_nodes_free(struct kvp_nodes *nodes);

int kvp_nodes_owner(const struct kvp_nodes *nodes, uint16_t slot);

struct kvp_target {
	struct kvp_node_address address;
	uint64_t serial; /* changes when connections to that index must be made anew */
	bool is_up;
};

/* False if there is no such node, or it has no address. */
bool kvp_nodes_target(struct kvp_nodes *nodes, int index, struct kvp_target *out);

/* Both do nothing if @serial is out of date. The first returns whether the node was up. */
bool kvp_nodes_mark_down(struct kvp_nodes *nodes, int index, uint64_t serial, const char *cause);
void kvp_nodes_mark_up(struct kvp_nodes *nodes, int index, uint64_t serial);

/* Logs a node's error, unless one with the same code was logged lately. */
void kvp_nodes_note_refusal(struct kvp_nodes *nodes, int index, const char *error);

/* Returns the node that @from has sent a request on to, or KVP_NO_NODE. */
int kvp_nodes_redirect(struct kvp_nodes *nodes, int from, const struct kvp_redirect *redirect);

/* Takes @from's reply to CLUSTER SLOTS. If that is no array, @from is the best guess. */
void kvp_nodes_set_map(struct kvp_nodes *nodes, int from, const redisReply *reply);

/* Moves the resolution of names on. Returns whether some node still awaits its first address. */
bool kvp_nodes_resolve(struct kvp_nodes *nodes);

struct kvp_census {
	uint32_t nr_nodes; /* that have slots or, if none has, the seeds */
	uint32_t nr_up;
	bool is_cluster;
	bool is_complete; /* every slot has a node that is up */
	bool has_untried; /* a node is down, but has another address */
};

struct kvp_census kvp_nodes_census(struct kvp_nodes *nodes);

#endif
