/* metrics.h - the daemon's figures in Prometheus's text format. */
#ifndef KVP_DAEMON_METRICS_H
#define KVP_DAEMON_METRICS_H

#include "daemon/daemon.h"

int kvp_metrics_write(struct kvp_daemon *daemon, FILE *out);

#endif
