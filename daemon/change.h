/* change.h - change a running daemon's settings. Changes take turns, and may wait for the disk. */
#ifndef KVP_DAEMON_CHANGE_H
#define KVP_DAEMON_CHANGE_H

#include "daemon/daemon.h"

/* Sets @tenant's quota, or the total if that is NULL. After an error the budgets are as before. */
int kvp_change_ram(struct kvp_daemon *daemon, const char *tenant, uint64_t ram_bytes);

/* Loads the settings anew, applies RAM, users and passwords, and logs what needs a restart. */
void kvp_change_reload(struct kvp_daemon *daemon, int argc, char **argv);

#endif
