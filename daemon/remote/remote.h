/*
 * remote.h - Valkey or Redis, single or Cluster, as a tier below one tenant's pager.
 *
 * It takes only chains, whose keys name their content. Any thread may call anything between
 * opening and closing. Whatever goes wrong with a server is a miss, within the timeout.
 */
#ifndef KVP_DAEMON_REMOTE_REMOTE_H
#define KVP_DAEMON_REMOTE_REMOTE_H

#include <stdbool.h>

#include "pager/kvpager.h"

struct kvp_remote;
struct kvp_tenant;

struct kvp_remote_config {
	const char *url;
	uint64_t timeout_ns; /* 0: the default */
	const char *disk_dir; /* the tenant's, which sets this; NULL for none */
};

/* The message names the fault, and never repeats a password. */
int kvp_remote_check_url(const char *url);

/* @tenant has its name and pager. Servers that are absent are logged, and no error. */
int kvp_remote_open(const struct kvp_remote_config *config, struct kvp_tenant *tenant,
		    struct kvp_remote **out);
void kvp_remote_close(struct kvp_remote *remote); /* flushes; NULL is ignored */

/*
 * Follows up a chain that the pager has run: settles the misses of a probe or a get, keeping
 * what it reads in the pager too, writes puts behind, and passes deletes on. It corrects
 * nr_leading. Returns whether it waited for a server.
 */
bool kvp_remote_follow(struct kvp_remote *remote, struct kvp_block_batch *batch);

/* Waits for the writes behind, for as long as the servers take them. */
void kvp_remote_flush(struct kvp_remote *remote);

/*
 * A client has opened @space. From now on, another daemon's invalidation ends its blocks in the
 * pager too. The first call waits for the servers, so that puts after it are of their epoch.
 */
void kvp_remote_meet(struct kvp_remote *remote, struct kvp_namespace *space);

/*
 * Invalidates @space in the pager and on the servers, and so for every daemon. With
 * -EHOSTUNREACH some node has yet to be told, but this daemon reads no older block even so.
 */
int kvp_remote_invalidate(struct kvp_remote *remote, struct kvp_namespace *space);

struct kvp_remote_stats {
	uint64_t nr_nodes;
	uint64_t nr_nodes_up;
	uint64_t pending_blocks; /* yet to be written */

	/* Since it was opened. */
	uint64_t hits; /* of gets, as is the next */
	uint64_t misses;
	uint64_t read_bytes;
	uint64_t blocks_written;
	uint64_t written_bytes;
	uint64_t blocks_declined; /* not written, for whatever cause */
	uint64_t checksum_errors;
	uint64_t timeouts;
	uint64_t errors;
};

void kvp_remote_stats(struct kvp_remote *remote, struct kvp_remote_stats *out);

#endif
