/* http.h - serve /metrics and /health, on a thread that no client waits for. */
#ifndef KVP_DAEMON_HTTP_H
#define KVP_DAEMON_HTTP_H

#include "daemon/daemon.h"

/* At the daemon's metrics_endpoint. Its listener runs for as long. */
int kvp_http_start(struct kvp_daemon *daemon, const struct kvp_secret *password,
		   struct kvp_http **out);
void kvp_http_stop(struct kvp_http *http); /* NULL is ignored */

void kvp_http_set_password(struct kvp_http *http, const struct kvp_secret *password);

#endif
