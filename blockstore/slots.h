/*
 * slots.h - allocate space in the swap file, in units of the disk's alignment.
 *
 * Next fit: consecutive allocations are neighbours on disk wherever there is
 * room, so what was written together can be read together. The caller locks.
 */
#ifndef KVP_BLOCKSTORE_SLOTS_H
#define KVP_BLOCKSTORE_SLOTS_H

#include <stdint.h>

/* All zeros is an empty map. */
struct kvp_slots {
	uint64_t *used; /* a bit for each unit */
	uint64_t nr_units;
	uint64_t nr_used;
	uint64_t rover; /* where the next search starts */
};

void kvp_slots_destroy(struct kvp_slots *slots);

/* The memory that a map of @nr_units takes. */
uint64_t kvp_slots_map_bytes(uint64_t nr_units);

int kvp_slots_grow(struct kvp_slots *slots, uint64_t nr_units);

/* Takes up to @nr_slots adjacent slots of @slot_units each. Returns how many; 0 if none fits. */
uint32_t kvp_slots_alloc(struct kvp_slots *slots, uint32_t slot_units, uint32_t nr_slots,
			 uint64_t *first_unit);

void kvp_slots_free(struct kvp_slots *slots, uint64_t first_unit, uint64_t nr_units);

#endif
