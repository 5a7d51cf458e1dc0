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

#define KVP_DEFAULT_DAEMON_DEADLINE_NS UINT64_C(2000000000)

struct kvp_client;

/*
 * Where kvpagerd listens by default for this user: kvpager/kvpagerd.sock in $XDG_RUNTIME_DIR,
 * or else /tmp/kvpager-UID/kvpagerd.sock.
 */
int kvp_default_socket(char path[PATH_MAX]);

/* Sets pager->client if @config names a daemon. One that is absent is logged, and no error. */
int kvp_client_open(struct kvp_pager *pager, const struct kvp_config *config);

/* Follows kvp_cache_stop(), which may still use it. Does not flush. NULL is ignored. */
void kvp_client_close(struct kvp_client *client);

/*
 * Sets the daemon_* figures, and adds the items of all batches to blocks_hit_store, _missed,
 * _published and _declined. May be called under the pager's lock.
 */
void kvp_client_add_stats(struct kvp_client *client, struct kvp_stats *stats);

/* Has the daemon make durable what it has answered for. Fails if it may have lost some of that. */
int kvp_client_flush(struct kvp_client *client);

/*
 * Also ends this pager's puts that were submitted before. If it fails, the daemon is told
 * before it hears anything else about that namespace.
 */
int kvp_client_invalidate(struct kvp_client *client, struct kvp_namespace *space);

/*
 * Rises whenever a reply shows that another client has invalidated @space since the reply
 * before, or may have: the daemon was restarted, or had forgotten the namespace. It rises before
 * that batch returns, so what a batch brought may be outdated if the count moved meanwhile.
 * The first reply sets the baseline. An empty probe is a reply too. Needs and takes no lock.
 */
uint64_t kvp_client_invalidations(const struct kvp_namespace *space);

/* The same, but not for a restart after which nobody has invalidated it. */
uint64_t kvp_client_evident_invalidations(const struct kvp_namespace *space);

/*
 * Sends one request to daemon/control.h over a connection of its own, and needs no pager.
 * A @socket of NULL or "" and a deadline of 0 are the defaults. The caller frees *@reply.
 * A refusal comes back as the daemon's error and message.
 */
int kvp_client_control(const char *socket, const char *password, uint64_t deadline_ns,
		       const char *request, char **reply);

#endif
