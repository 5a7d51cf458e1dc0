/*
 * runner.h - decode with device tensors, as an engine that waits only to sample.
 *
 * Unlike a player's own steps, these check nothing: that would mean waiting.
 */
#ifndef KVP_TESTS_POLICY_RUNNER_H
#define KVP_TESTS_POLICY_RUNNER_H

#include "tests/policy/player.h"

#define RUNNER_MAX_PLAYERS 4
/* The lag of an engine that never waits. */
#define RUNNER_NEVER MAX_TOKENS

struct runner {
	const struct rig *rig;
	struct kvp_guest *guest;
	uint32_t lag; /* it samples the step so many before the latest */
	uint32_t nr_steps;
	uint64_t fences[MAX_TOKENS];
	uint64_t own_syncs;
	char *device;
	char *pinned;
	size_t used_bytes;
};

struct runner *runner_open(const struct rig *rig, uint32_t lag);
void runner_close(struct runner *runner);

/* Runs every layer of one batched step, and leaves it open. After an error, abort it. */
int runner_forward(struct runner *runner, struct player *players, uint32_t nr_players,
		   uint32_t nr_tokens);
/* After the step's commit. */
void runner_sample(struct runner *runner);

/* Both, with a commit in between, for one token. */
void runner_decode(struct runner *runner, struct player *players, uint32_t nr_players);

/* The pager's host_syncs, less those of sampling. */
uint64_t runner_syncs(const struct runner *runner);

#endif
