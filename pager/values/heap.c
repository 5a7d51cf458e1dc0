/* heap.c - cut chunks into extents, and empty a chunk to give it back. */
#include "pager/values/heap.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "pager/budget.h"

static_assert(KVP_CHUNK_MAX_BYTES / KVP_HEAP_PAGE_BYTES == 1 << (KVP_HEAP_FREE_LISTS - 1),
	      "the last free list is for whole chunks");

void kvp_heap_init(struct kvp_heap *heap, void (*moved)(struct kvp_record *, struct kvp_record *))
{
	*heap = (struct kvp_heap){ .moved = moved };
	kvp_list_init(&heap->vacant_maps);
	for (size_t i = 0; i < ARRAY_SIZE(heap->chunks); i++)
		kvp_list_init(&heap->chunks[i]);
	for (size_t i = 0; i < ARRAY_SIZE(heap->free); i++)
		kvp_list_init(&heap->free[i]);
	for (size_t i = 0; i < ARRAY_SIZE(heap->classes); i++)
		kvp_list_init(&heap->classes[i].open);
}

static uint32_t free_list_of(uint64_t nr_pages)
{
	return kvp_min(63 - __builtin_clzll(nr_pages), KVP_HEAP_FREE_LISTS - 1);
}

static uint32_t chunk_list_of(const struct kvp_chunk *chunk)
{
	return (chunk->nr_used * (KVP_HEAP_CHUNK_LISTS - 1) + chunk->nr_pages - 1u) /
	       chunk->nr_pages;
}

static void count_used(struct kvp_heap *heap, struct kvp_chunk *chunk, int32_t nr_pages)
{
	uint32_t former = chunk_list_of(chunk);

	chunk->nr_used += nr_pages;
	heap->nr_free_pages -= nr_pages;
	if (chunk_list_of(chunk) == former)
		return;
	kvp_list_remove(&chunk->link);
	kvp_list_add(&heap->chunks[chunk_list_of(chunk)], &chunk->link);
}

/* V2 */
static void mark(struct kvp_extent *extent, uint32_t nr_pages, enum kvp_extent_kind kind)
{
	struct kvp_extent *last = extent + nr_pages - 1;

	extent->nr_pages = last->nr_pages = nr_pages;
	extent->kind = last->kind = kind;
}

static void add_free(struct kvp_heap *heap, struct kvp_extent *extent, uint32_t nr_pages)
{
	mark(extent, nr_pages, KVP_EXTENT_FREE);
	kvp_list_add(&heap->free[free_list_of(nr_pages)], &extent->link);
}

/* A short one that is long enough, or else one of the longest. */
static struct kvp_extent *find_free(struct kvp_heap *heap, uint64_t nr_pages)
{
	uint32_t list = free_list_of(nr_pages);

	for (uint32_t i = list; i < KVP_HEAP_FREE_LISTS; i++) {
		struct kvp_extent *first = kvp_list_first(&heap->free[i], struct kvp_extent, link);

		if (!kvp_list_empty(&heap->free[i]) && first->nr_pages >= nr_pages)
			return first;
	}
	while (kvp_list_empty(&heap->free[list])) {
		assert(list);
		list--;
	}
	return kvp_list_first(&heap->free[list], struct kvp_extent, link);
}

struct kvp_extent *kvp_extent_alloc(struct kvp_heap *heap, uint64_t nr_pages,
				    enum kvp_extent_kind kind)
{
	struct kvp_extent *extent = find_free(heap, nr_pages);

	kvp_list_remove(&extent->link);
	nr_pages = kvp_min(nr_pages, extent->nr_pages);
	if (extent->nr_pages > nr_pages)
		add_free(heap, extent + nr_pages, extent->nr_pages - nr_pages);
	mark(extent, nr_pages, kind);
	count_used(heap, extent->chunk, (int32_t)nr_pages);
	return extent;
}

void kvp_extent_free(struct kvp_heap *heap, struct kvp_extent *extent)
{
	struct kvp_chunk *chunk = extent->chunk;
	struct kvp_extent *end = extent + extent->nr_pages;

	kvp_list_remove(&extent->link);
	count_used(heap, chunk, -extent->nr_pages);
	if (end < chunk->pages + chunk->nr_pages && end->kind == KVP_EXTENT_FREE) {
		kvp_list_remove(&end->link);
		end += end->nr_pages;
	}
	if (extent > chunk->pages && extent[-1].kind == KVP_EXTENT_FREE) {
		extent -= extent[-1].nr_pages;
		kvp_list_remove(&extent->link);
	}
	add_free(heap, extent, end - extent);
}

static uint64_t header_bytes(uint64_t len_bytes)
{
	return sizeof(struct kvp_chunk) +
	       len_bytes / KVP_HEAP_PAGE_BYTES * sizeof(struct kvp_extent);
}

/* Each extent may be in one request to the store, whose vector is paid for here. */
uint64_t kvp_chunk_cost(uint64_t len_bytes)
{
	return len_bytes + kvp_metadata_cost(header_bytes(len_bytes)) +
	       kvp_metadata_cost(sizeof(struct kvp_heap_map)) +
	       len_bytes / KVP_HEAP_PAGE_BYTES * sizeof(struct kvp_segment);
}

bool kvp_heap_grow(struct kvp_heap *heap, uint64_t len_bytes, uint32_t nr_sharing, bool is_filler)
{
	struct kvp_chunk *chunk = calloc(1, header_bytes(len_bytes));

	if (!chunk)
		return false;
	chunk->base = kvp_heap_map_take(&heap->vacant_maps, len_bytes, nr_sharing, &chunk->map);
	if (!chunk->base) {
		free(chunk);
		return false;
	}
	chunk->nr_pages = len_bytes / KVP_HEAP_PAGE_BYTES;
	chunk->is_filler = is_filler;
	for (uint32_t i = 0; i < chunk->nr_pages; i++)
		chunk->pages[i].chunk = chunk;
	add_free(heap, chunk->pages, chunk->nr_pages);
	kvp_list_add(&heap->chunks[0], &chunk->link);
	heap->nr_pages += chunk->nr_pages;
	heap->nr_free_pages += chunk->nr_pages;
	heap->nr_unpinned_chunks++;
	heap->nr_fillers += is_filler;
	return true;
}

/* It goes to the front, where the next search finds it at once. */
static struct kvp_chunk *emptiest_unpinned(struct kvp_heap *heap)
{
	for (size_t i = 0; heap->nr_unpinned_chunks && i < ARRAY_SIZE(heap->chunks); i++) {
		kvp_list_for_each_item(chunk, &heap->chunks[i], struct kvp_chunk, link) {
			if (chunk->nr_pins)
				continue;
			kvp_list_remove(&chunk->link);
			kvp_list_add(&heap->chunks[i], &chunk->link);
			return chunk;
		}
	}
	return NULL;
}

/* Its pieces take its place among its value's extents. */
static void move_data(struct kvp_heap *heap, struct kvp_extent *extent)
{
	for (uint32_t nr_moved = 0; nr_moved < extent->nr_pages;) {
		struct kvp_extent *piece =
			kvp_extent_alloc(heap, extent->nr_pages - nr_moved, KVP_EXTENT_DATA);

		memcpy(kvp_extent_data(piece), kvp_extent_data(extent + nr_moved),
		       kvp_extent_bytes(piece));
		kvp_list_add_tail(&extent->link, &piece->link);
		nr_moved += piece->nr_pages;
	}
	kvp_list_remove(&extent->link);
}

static void evacuate(struct kvp_heap *heap, struct kvp_chunk *chunk)
{
	struct kvp_extent *end = chunk->pages + chunk->nr_pages;

	for (struct kvp_extent *extent = chunk->pages; extent < end; extent += extent->nr_pages)
		if (extent->kind == KVP_EXTENT_FREE)
			kvp_list_remove(&extent->link);
	heap->nr_free_pages -= chunk->nr_pages - chunk->nr_used;
	for (struct kvp_extent *extent = chunk->pages; extent < end; extent += extent->nr_pages) {
		if (extent->kind == KVP_EXTENT_DATA)
			move_data(heap, extent);
		else if (extent->kind == KVP_EXTENT_SLAB)
			kvp_slab_move(heap, extent);
	}
}

uint64_t kvp_heap_shrink(struct kvp_heap *heap)
{
	struct kvp_chunk *chunk = emptiest_unpinned(heap);
	uint64_t cost;

	if (!chunk)
		return 0;
	while (heap->nr_free_pages < chunk->nr_pages)
		if (!kvp_slabs_squeeze(heap))
			return 0;
	evacuate(heap, chunk);
	kvp_list_remove(&chunk->link);
	heap->nr_pages -= chunk->nr_pages;
	heap->nr_unpinned_chunks--;
	heap->nr_fillers -= chunk->is_filler;
	cost = kvp_chunk_cost((uint64_t)chunk->nr_pages * KVP_HEAP_PAGE_BYTES);
	kvp_heap_map_release(&heap->vacant_maps, chunk->map, chunk->base);
	free(chunk);
	return cost;
}
