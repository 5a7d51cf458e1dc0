/* carving.h - cut arrays from one block of memory. Without a base, that only counts the bytes. */
#ifndef KVP_PAGER_CARVING_H
#define KVP_PAGER_CARVING_H

#include "base/util.h"

struct kvp_carving {
	char *base;
	uint64_t len_bytes;
};

/* The next array starts right behind it. */
static inline void *kvp_carve_packed(struct kvp_carving *carving, uint64_t len_bytes)
{
	char *start = carving->base ? carving->base + carving->len_bytes : NULL;

	carving->len_bytes += len_bytes;
	return start;
}

/* The next array is aligned for any backend. */
static inline void *kvp_carve(struct kvp_carving *carving, uint64_t len_bytes)
{
	return kvp_carve_packed(carving, kvp_round_up(len_bytes, 256));
}

#endif
