/*
 * scheduler.h - decide what each worker does next.
 *
 * A sequence is in one place: vacant, queued for decode, among the timers, or taken
 * by one worker. Times are on the gate's clock, so verification makes nobody late.
 *
 * Lock order: scheduler, then gate.
 */
#ifndef KVP_TOOLS_LOAD_SCHEDULER_H
#define KVP_TOOLS_LOAD_SCHEDULER_H

#include "tools/load/config.h"
#include "tools/load/gate.h"
#include "tools/load/sequence.h"

struct kvp_scheduler {
	const struct kvp_load_config *config;
	struct kvp_load_seq *sequences; /* [nr_sequences] */
	_Atomic bool stopped;

	pthread_mutex_t lock; /* guards all below */
	pthread_cond_t changed;
	struct kvp_gate *gate; /* NULL until the decode phase */
	struct kvp_list vacant;
	struct kvp_list decoding; /* longest waiting first */
	struct kvp_load_seq **timers; /* prefilling and thinking: a heap by due_ns */
	uint32_t nr_timers;
	uint32_t nr_owed; /* first steps that are due whatever the deadline */
	uint64_t nr_arrivals;
	uint64_t next_arrival_ns;
	uint64_t deadline_wall_ns;
	uint64_t rng;
};

/* Returns -ENOMEM or 0. */
int kvp_scheduler_init(struct kvp_scheduler *scheduler, const struct kvp_load_config *config);
void kvp_scheduler_destroy(struct kvp_scheduler *scheduler);

/* How many sequences are filled before the decode phase. */
uint32_t kvp_scheduler_nr_initial(const struct kvp_load_config *config);

/* Takes a vacant place for the next of those, or returns NULL. */
struct kvp_load_seq *kvp_scheduler_take_initial(struct kvp_scheduler *scheduler);

/* Starts the decode phase, once all initial sequences have been put back. */
void kvp_scheduler_start(struct kvp_scheduler *scheduler, struct kvp_gate *gate);

/*
 * Waits for work: a batch of decoding sequences, or one in another stage. A vacant
 * one stands for an arrival. Returns how many, or 0 when the phase is over.
 */
uint32_t kvp_scheduler_take(struct kvp_scheduler *scheduler, struct kvp_load_seq **batch);

/* Takes any decoding sequence to fork, or returns NULL. */
struct kvp_load_seq *kvp_scheduler_take_parent(struct kvp_scheduler *scheduler);

/* Files each sequence by its stage. None is due before now. */
void kvp_scheduler_put(struct kvp_scheduler *scheduler, struct kvp_load_seq **batch,
		       uint32_t count);

/* Hands out no more work. */
void kvp_scheduler_stop(struct kvp_scheduler *scheduler);

#endif
