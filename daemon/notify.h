/* notify.h - tell systemd how the daemon stands. */
#ifndef KVP_DAEMON_NOTIFY_H
#define KVP_DAEMON_NOTIFY_H

/* Sends @state, such as "READY=1", to $NOTIFY_SOCKET if that is set. A failure is logged. */
void kvp_notify(const char *state);

#endif
