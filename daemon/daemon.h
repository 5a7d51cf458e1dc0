/* daemon.h - a running daemon's parts, from start to stop. */
#ifndef KVP_DAEMON_DAEMON_H
#define KVP_DAEMON_DAEMON_H

#include "daemon/listener.h"

struct kvp_http;

struct kvp_daemon {
	/* Constant while it serves. */
	uint32_t nr_tenants;
	struct kvp_tenant *tenants[KVP_MAX_TENANTS]; /* in the order of the settings */
	struct kvp_endpoint endpoints[KVP_NR_PROTOCOLS], metrics_endpoint;
	struct kvp_roster *roster;
	struct kvp_listener *listener;
	struct kvp_http *http;
	uint64_t started_unix_ms, started_ns;

	/* Held for as long as a change takes, so only another change waits for it. */
	pthread_mutex_t change_lock;
	struct kvp_settings *settings; /* those in force */

	_Atomic uint64_t nr_reloads, nr_failed_reloads;
};

/* Takes @settings over, even if it fails. */
int kvp_daemon_start(struct kvp_settings *settings, struct kvp_daemon **out);

/* Ends every connection, removes the sockets and flushes the stores. It logs what fails. */
int kvp_daemon_stop(struct kvp_daemon *daemon);

#endif
