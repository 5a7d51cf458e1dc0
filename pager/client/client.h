/*
 * client.h - a pager's connections to its daemon.
 *
 * Any thread may call anything, without the pager's lock. No call waits for a daemon that
 * has been silent for the deadline, and after that none waits at all until it answers again.
 * Once a call has returned, nothing touches its caller's memory.
 */
#ifndef KVP_PAGER_CLIENT_CLIENT_H
#define KVP_PAGER_CLIENT_CLIENT_H

#include <limits.h>

#include "pager/kvpager.h"

struct kvp_client;

/* Where kvpagerd listens by default for this user. */
int kvp_default_socket(char path[PATH_MAX]);

/* Sets pager->client if @config names a daemon. One that is absent is logged, and no error. */
int kvp_client_open(struct kvp_pager *pager, const struct kvp_config *config);
void kvp_client_close(struct kvp_client *client); /* NULL is ignored */

/* Sets the daemon_* figures. May be called under the pager's lock. */
void kvp_client_add_stats(struct kvp_client *client, struct kvp_stats *stats);

/* Has the daemon make durable what it has answered for. Fails if it may have lost some of that. */
int kvp_client_flush(struct kvp_client *client);

/* If it fails, the daemon is told before it hears anything else about that namespace. */
int kvp_client_invalidate(struct kvp_client *client, struct kvp_namespace *space);

/*
 * Sends one request to daemon/control.h over a connection of its own, and needs no pager.
 * The caller frees *@reply. A refusal comes back as the daemon's error and message.
 */
int kvp_client_control(const char *socket, const char *password, uint64_t deadline_ns,
		       const char *request, char **reply);

#endif
