/* heap_map.c - the address space of the value heap. */
#include "pager/values/heap_map.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "base/pages.h"

static struct kvp_heap_map *map_create(uint64_t len_bytes)
{
	struct kvp_heap_map *map = calloc(1, sizeof(*map));

	if (!map)
		return NULL;
	map->base = kvp_pages_map(len_bytes);
	if (!map->base) {
		free(map);
		return NULL;
	}
	map->len_bytes = len_bytes;
	kvp_list_init(&map->link);
	return map;
}

char *kvp_heap_map_take(struct kvp_list *vacant, uint64_t len_bytes, uint32_t nr_sharing,
			struct kvp_heap_map **out)
{
	bool shares = len_bytes == KVP_CHUNK_MAX_BYTES;
	struct kvp_heap_map *map;
	int index;

	if (shares && !kvp_list_empty(vacant))
		map = kvp_list_first(vacant, struct kvp_heap_map, link);
	else
		map = map_create(shares ? nr_sharing * len_bytes : len_bytes);
	if (!map)
		return NULL;
	index = __builtin_ctzll(~map->taken);
	map->taken |= UINT64_C(1) << index;
	kvp_list_remove(&map->link);
	if (__builtin_popcountll(map->taken) * len_bytes < map->len_bytes)
		kvp_list_add(vacant, &map->link);
	*out = map;
	return map->base + index * len_bytes;
}

void kvp_heap_map_release(struct kvp_list *vacant, struct kvp_heap_map *map, char *base)
{
	map->taken &= ~(UINT64_C(1) << (base - map->base) / KVP_CHUNK_MAX_BYTES);
	kvp_list_remove(&map->link);
	if (map->taken) {
		/* A whole huge page, so the kernel neither splits it nor fills it in again. */
		madvise(base, KVP_CHUNK_MAX_BYTES, MADV_DONTNEED);
		kvp_list_add_tail(vacant, &map->link);
		return;
	}
	munmap(map->base, map->len_bytes);
	free(map);
}
