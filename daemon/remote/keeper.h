/* keeper.h - the thread that checks the nodes, reads the slot map and watches the epochs. */
#ifndef KVP_DAEMON_REMOTE_KEEPER_H
#define KVP_DAEMON_REMOTE_KEEPER_H

struct kvp_keeper;
struct kvp_remote;

/* Sets remote->keeper, and waits up to two timeouts for the first look at the servers. */
int kvp_keeper_start(struct kvp_remote *remote);

/* Once remote->closing_fd is readable, and nobody else can alert it. NULL is ignored. */
void kvp_keeper_stop(struct kvp_keeper *keeper);

/* A node has failed, or a slot has moved. */
void kvp_keeper_alert(struct kvp_keeper *keeper);

#endif
