/*
 * gate.h - keep verification out of the measurements.
 *
 * Workers serve inside the gate. One that has something to verify pauses it, and
 * verifies once all others have left or paused too, so that no timed step competes
 * with verification for a core or the disk.
 *
 * The gate's clock stands still during a pause. While it drains, the clock runs at
 * the share of busy workers that are still serving.
 */
#ifndef KVP_TOOLS_LOAD_GATE_H
#define KVP_TOOLS_LOAD_GATE_H

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

struct kvp_gate_hooks {
	uint64_t (*wall_ns)(void *context);
	/* Called as a pause starts and ends, when nobody is serving or verifying. */
	void (*on_pause)(void *context, bool paused);
	void *context;
};

struct kvp_gate {
	struct kvp_gate_hooks hooks;

	pthread_mutex_t lock; /* guards all below */
	pthread_cond_t changed;
	uint32_t nr_serving;
	uint32_t nr_verifying; /* or waiting to */
	uint32_t nr_blocked; /* waiting to serve */
	bool paused;
	uint64_t clock_ns;
	uint64_t updated_wall_ns;
};

/* The clock starts at zero. */
void kvp_gate_init(struct kvp_gate *gate, const struct kvp_gate_hooks *hooks);
void kvp_gate_destroy(struct kvp_gate *gate);

void kvp_gate_enter(struct kvp_gate *gate);
void kvp_gate_leave(struct kvp_gate *gate);

/* Between enter and leave. Both wait for the other workers. */
void kvp_gate_pause(struct kvp_gate *gate);
void kvp_gate_resume(struct kvp_gate *gate);

uint64_t kvp_gate_clock_ns(struct kvp_gate *gate);

#endif
