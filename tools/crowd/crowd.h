/*
 * crowd.h - kvpager load --daemon: client processes around one daemon, and what befalls them.
 *
 * The load's own process has one thread and no pager, so it can fork at any time. It signals
 * only children that it has not yet waited for.
 */
#ifndef KVP_TOOLS_CROWD_CROWD_H
#define KVP_TOOLS_CROWD_CROWD_H

#include <stdio.h>

#include "tools/crowd/target.h"
#include "tools/load/progress.h"

struct kvp_member {
	pid_t pid; /* 0 while it is not running */
	uint64_t resumes_ns; /* 0 unless the load has it stopped */
};

struct kvp_crowd {
	const struct kvp_crowd_config *config;
	struct kvp_board *board;
	struct kvp_target target;
	struct kvp_member *members; /* the clients, and then the rogues */
	uint32_t nr_members;
	struct kvp_progress progress;
	uint64_t rng;

	uint64_t started_ns, ends_ns;
	uint64_t due_ns[KVP_NR_FAULTS];
	uint64_t daemon_returns_ns; /* 0 unless the load has it down or stopped */

	/* The outcome. */
	struct kvp_first_error failure;
	bool started;
	bool interrupted;
	uint64_t serving_ns;
	uint64_t nr_faults[KVP_NR_FAULTS];
};

int kvp_crowd_main(int argc, char **argv);

/* @crowd has its config and board, and is otherwise zero. */
void kvp_crowd_run(struct kvp_crowd *crowd);

/* Starts member @index, which is not running. */
int kvp_crowd_spawn(struct kvp_crowd *crowd, uint32_t index);

/* Fails with why member @index has ended, when it should not have. */
int kvp_crowd_blame(const struct kvp_crowd *crowd, uint32_t index, int status);

/* Plans the first faults. */
void kvp_faults_plan(struct kvp_crowd *crowd);

/* Inflicts those that are due, and ends those that have lasted long enough. */
int kvp_faults_inflict(struct kvp_crowd *crowd);

/* Ends all that still last. */
int kvp_faults_lift(struct kvp_crowd *crowd);

/* Why it failed, or NULL. */
const char *kvp_crowd_failure(const struct kvp_crowd *crowd);
void kvp_crowd_print(const struct kvp_crowd *crowd, FILE *out);
int kvp_crowd_print_json(const struct kvp_crowd *crowd, FILE *out);

#endif
