/* worker.h - a thread of the load. */
#ifndef KVP_TOOLS_LOAD_WORKER_H
#define KVP_TOOLS_LOAD_WORKER_H

#include "tools/load/step.h"

struct kvp_worker {
	struct kvp_load_run *run;
	pthread_t thread;
	struct kvp_stepper stepper;
	struct kvp_verifier verifier;
	uint64_t rng; /* picks what to verify */
};

/* An error is in kvp_last_error(). */
int kvp_worker_init(struct kvp_worker *worker, struct kvp_load_run *run, uint32_t index);

/* Also accepts a worker that is all zeros. */
void kvp_worker_destroy(struct kvp_worker *worker);

/* A thread's function: does the share of @worker in the run's current phase. */
void *kvp_worker_main(void *worker);

#endif
