/*
 * hurry.h - puts, deletes and probes for a thread that serves many, and so must never wait for
 * the disk or for memory. Its gets are in loan.h. Call these without the lock.
 */
#ifndef KVP_PAGER_VALUES_HURRY_H
#define KVP_PAGER_VALUES_HURRY_H

#include <stdbool.h>

#include "pager/kvpager.h"

#define KVP_GLANCE_TAIL_BYTES 16

/*
 * Settles the leading items of a put or a delete, up to 64 and up to the first that would have to
 * wait, and returns how many. kvp_blocks_run() does the rest, or says what is wrong with them.
 */
uint32_t kvp_blocks_hurry(struct kvp_block_batch *batch);

struct kvp_glance {
	uint64_t value_bytes; /* 0 if there is none */
	bool is_in_ram;
	bool has_tail; /* RAM has the value, and it is long enough */
	uint8_t tail[KVP_GLANCE_TAIL_BYTES];
};

/*
 * A probe of one key, which also gives the last bytes of its value. Unless @spare_seconds is 0,
 * a get is about to follow: RAM spares the value so long, or else the store counts it as used.
 */
void kvp_value_glance(struct kvp_namespace *space, const struct kvp_bytes *key,
		      uint16_t spare_seconds, struct kvp_glance *out);

#endif
