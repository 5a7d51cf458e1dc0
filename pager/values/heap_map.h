/* heap_map.h - the address space of the value heap. Its owner does the locking. */
#ifndef KVP_PAGER_VALUES_HEAP_MAP_H
#define KVP_PAGER_VALUES_HEAP_MAP_H

#include "base/list.h"

/* One huge page. */
#define KVP_CHUNK_MAX_BYTES (2 * MIB)
#define KVP_MAP_MAX_CHUNKS 64

/* The system allows 65530 mappings, so chunks of the largest size share them. */
struct kvp_heap_map {
	struct kvp_list link; /* while it has a vacancy */
	char *base;
	uint64_t len_bytes;
	uint64_t taken; /* a bit for each chunk */
};

/*
 * Memory for a chunk: a vacancy of a map on @vacant, or the start of a new map that has
 * room for @nr_sharing chunks. NULL if the system refuses.
 */
char *kvp_heap_map_take(struct kvp_list *vacant, uint64_t len_bytes, uint32_t nr_sharing,
			struct kvp_heap_map **map);

/* Returns a chunk's memory to the system. */
void kvp_heap_map_release(struct kvp_list *vacant, struct kvp_heap_map *map, char *base);

#endif
