/*
 * actor.h - seeded random operations on the scene's pager, each checked against shadows.
 *
 * An actor plays a few roles, each a sequence under one of the troupe's policies. One that is
 * alone validates the pager after every operation. Several each have a thread.
 */
#ifndef KVP_TESTS_FAULTS_ACTOR_H
#define KVP_TESTS_FAULTS_ACTOR_H

#include "tests/faults/verify.h"
#include "tests/support/inject.h"

struct troupe {
	/* One that starts with a comma, or is empty, has parameters for the scene's projections. */
	const char *const *policies;
	uint32_t nr_policies;
	struct shadow *prompt; /* each actor starts with a fork of it */
	struct kvp_namespace *space; /* optional: they match, publish and keep values in it */
	uint32_t max_length;
	uint32_t nr_actors;
	uint32_t nr_operations; /* of each */
	int first_seed; /* each takes the next */
	uint32_t budget_kib[2]; /* optional: the top tier's changes between these */
	bool may_fill_disk;
	enum fault fault; /* optional, for one actor: every other operation may suffer it */

	/* Outputs. */
	struct tally tally;
	uint32_t nr_steps;
	uint32_t nr_value_hits;
	uint32_t nr_refusals;
};

/* Afterwards the prompt and all their sequences are checked and freed, and the pager is at rest. */
void troupe_play(struct troupe *troupe);

#endif
