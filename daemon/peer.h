/*
 * peer.h - a connection's standing: who it is, and its place under the limits.
 *
 * The listener makes one for each connection that it admits, and a protocol takes it over.
 * A peer that has no tenant after a few seconds finds its socket shut down.
 */
#ifndef KVP_DAEMON_PEER_H
#define KVP_DAEMON_PEER_H

#include <stdbool.h>

#include "daemon/tenant.h"

enum kvp_protocol {
	KVP_PROTOCOL_NATIVE,
	KVP_PROTOCOL_RESP,
	KVP_NR_PROTOCOLS
};

/* One thread uses it at a time. */
struct kvp_peer {
	int fd; /* non-blocking */
	struct kvp_tenant *tenant; /* NULL until it has logged in */
	bool is_admin; /* on a unix socket, as the daemon's user or root */
	char label[64]; /* for the log: "pid 12, uid 1000", or its address */
};

/*
 * Gives it a tenant, or another one: by @password, with @user if that is not NULL, or by its
 * credentials if both are NULL. -EACCES, or -EUSERS if the tenant has all the connections that
 * it may. The message is fit for the peer, which stays as it was. Never waits.
 */
int kvp_peer_login(struct kvp_peer *peer, const struct kvp_bytes *user,
		   const struct kvp_bytes *password);

enum kvp_offence {
	KVP_OFFENCE_MALFORMED,
	KVP_OFFENCE_LIMIT, /* a key, value or batch that is too large */
	KVP_OFFENCE_STALLED, /* in the middle of a message, while it held buffers */
	KVP_NR_OFFENCES,
};

/* Counts it, and logs this thread's error message sparingly. */
void kvp_peer_blame(struct kvp_peer *peer, enum kvp_offence offence);

/* Closes its socket and frees it. Its protocol no longer uses the tenant for it. */
void kvp_peer_end(struct kvp_peer *peer);

/* A protocol's side. The listener's thread calls these. */
struct kvp_server;

struct kvp_server_config {
	struct kvp_tenant *const *tenants;
	uint32_t nr_tenants;
	uint64_t stall_ns; /* a peer may hold buffers without moving a byte */
};

struct kvp_server_ops {
	int (*open)(const struct kvp_server_config *config, struct kvp_server **out);
	/* Takes @peer over, even if it fails. Never waits. */
	void (*adopt)(struct kvp_server *server, struct kvp_peer *peer);
	/* Tells a connection that is not admitted why, without waiting. The caller closes @fd. */
	void (*refuse)(int fd, const char *reason);
	/* Ends every peer, promptly, whatever they do. What has been acknowledged has taken effect.
	 */
	void (*close)(struct kvp_server *server);
};

extern const struct kvp_server_ops kvp_native_server;
extern const struct kvp_server_ops kvp_resp_server;

#endif
