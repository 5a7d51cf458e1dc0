/* control.h - what operators ask of a running daemon, through its native socket. */
#ifndef KVP_DAEMON_CONTROL_H
#define KVP_DAEMON_CONTROL_H

#include "daemon/peer.h"

#define KVP_CONTROL_MAX_REQUEST_BYTES 4096

/*
 * Answers @request, as far as @peer may see or do. An admin needs no tenant. Both texts are
 * JSON, as docs/daemon.md gives it. It may wait. The caller frees *@reply; an error's message is
 * fit for the peer.
 */
int kvp_control(struct kvp_peer *peer, const char *request, char **reply);

#endif
