/* courier.h - what one thread talks to all nodes with: a line to each, calls and a buffer. */
#ifndef KVP_DAEMON_REMOTE_COURIER_H
#define KVP_DAEMON_REMOTE_COURIER_H

#include "daemon/remote/line.h"

/* A round of blocks takes three calls for each. */
#define KVP_ROUND_BLOCKS 128
#define KVP_COURIER_CALLS (3 * KVP_ROUND_BLOCKS)

struct kvp_remote;

struct kvp_courier {
	struct kvp_remote *remote;
	struct kvp_call calls[KVP_COURIER_CALLS];
	uint32_t nr_calls;
	uint8_t *buffer; /* charged to the tenant */
	uint64_t buffer_bytes;
	uint64_t used_ns;
	struct kvp_line lines[KVP_MAX_NODES]; /* by node */
	char scratch[KVP_PIECE_BYTES];
};

struct kvp_courier *kvp_courier_create(struct kvp_remote *remote);
void kvp_courier_free(struct kvp_courier *courier); /* NULL is ignored */

static inline struct kvp_call *kvp_courier_add(struct kvp_courier *courier)
{
	return &courier->calls[courier->nr_calls++];
}

/*
 * Gives each call that was added an outcome, on all nodes at once, and follows redirections.
 * They stay in courier->calls until the next is added. A node that is down costs nothing.
 * Returns whether it waited for any.
 */
bool kvp_courier_run(struct kvp_courier *courier);

/* How much of several values goes through a buffer at a time. One value may be more. */
uint64_t kvp_courier_window_bytes(const struct kvp_courier *courier);

/* Makes the buffer at least so long, without its contents. False if the quota has no room. */
bool kvp_courier_reserve(struct kvp_courier *courier, uint64_t len_bytes);

/* After a use. It keeps a buffer of no more than a window. */
void kvp_courier_rest(struct kvp_courier *courier);

/* Whether it has rested for so long that it should be freed. */
bool kvp_courier_is_stale(const struct kvp_courier *courier);

#endif
