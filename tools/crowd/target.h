/* target.h - the daemon under load: the load's own child, or one that it only watches. */
#ifndef KVP_TOOLS_CROWD_TARGET_H
#define KVP_TOOLS_CROWD_TARGET_H

#include "tools/crowd/board.h"
#include "tools/crowd/census.h"

/* What the daemon holds while no client of the load is connected. */
struct kvp_holdings {
	bool known; /* the census; /proc may hide another user's process */
	struct kvp_census census;
	/* By its own account, over the tenants that this user may see. */
	uint64_t connections; /* but for the one that asks */
	uint64_t buffer_bytes;
	uint64_t budget_bytes;
};

struct kvp_target {
	struct kvp_board *board;
	pid_t child; /* 0 while it is down, and always for another's daemon */
	uint64_t started_ns; /* 0 once it listens */
	int log_fd;
	struct kvp_holdings before, after;
	const char *unjudged; /* why leaks are not looked for, or NULL */
};

/* Starts it if the config says so, waits for it, and takes stock. Close it even after an error. */
int kvp_target_open(struct kvp_target *target, struct kvp_board *board);
void kvp_target_close(struct kvp_target *target);

/* For a daemon of the load's own. They fail if it has ended by itself, or does not come up. */
int kvp_target_start(struct kvp_target *target);
int kvp_target_watch(struct kvp_target *target);
int kvp_target_kill(struct kvp_target *target);

/* Once the clients have gone: looks for leaks, and has a daemon of the load's own exit cleanly. */
int kvp_target_finish(struct kvp_target *target);

/* Copies the end of its log to stderr, unless that has gone to the user's file. */
void kvp_target_show_log(const struct kvp_target *target);

/* -EIO, with the first thing that has leaked. */
int kvp_holdings_check(const struct kvp_holdings *before, const struct kvp_holdings *after);

#endif
