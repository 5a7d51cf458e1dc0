/*
 * heap.h - the memory of values. Its owner does the locking and pays for the chunks.
 *
 * A chunk is cut into extents of whole pages. Any free pages will do for a value, so
 * nothing is lost between them. Small things are records, of which a page, called a slab,
 * holds several of one size. Nothing comes from malloc() by the value, since what is freed
 * there may never go back to the system. Invariants:
 *
 *  V1. A free extent has no free neighbour.
 *  V2. The descriptors of an extent's first and last page give its kind and length.
 *  V3. What is pinned stays where it is, and may be read without the lock. All else may
 *      move, so that a chunk or a slab can be emptied.
 */
#ifndef KVP_PAGER_VALUES_HEAP_H
#define KVP_PAGER_VALUES_HEAP_H

#include "pager/values/heap_map.h"

#define KVP_HEAP_PAGE_BYTES 4096u
#define KVP_RECORD_MAX_BYTES (KVP_HEAP_PAGE_BYTES / 2)
#define KVP_SLAB_MAX_SLOTS 32
/* By the logarithm of their pages. */
#define KVP_HEAP_FREE_LISTS 10
/* By the eighths of their pages that are in use, rounded up. */
#define KVP_HEAP_CHUNK_LISTS 9

enum kvp_extent_kind {
	KVP_EXTENT_FREE,
	KVP_EXTENT_DATA,
	KVP_EXTENT_SLAB,
};

/* Each page has one. */
struct kvp_extent {
	struct kvp_list link; /* a free list, its value's extents, or its class's open slabs */
	struct kvp_chunk *chunk;
	uint16_t nr_pages;
	uint8_t kind;
	uint8_t nr_slots; /* of a slab, as is the next */
	uint32_t taken; /* a bit for each slot */
};

struct kvp_chunk {
	struct kvp_list link;
	struct kvp_heap_map *map;
	char *base;
	uint32_t nr_pins;
	uint16_t nr_pages;
	uint16_t nr_used;
	bool is_filler; /* it was made smaller than its owner's usual, to fit a gap */
	struct kvp_extent pages[];
};

/* What every record begins with. */
struct kvp_record {
	struct kvp_extent *slab;
	bool pinned;
};

/* The slabs with one number of slots. */
struct kvp_slab_class {
	struct kvp_list open; /* those with a free slot, the longest open last */
	uint64_t nr_free;
};

struct kvp_heap {
	/* @to is a copy of @from, and takes its place in whatever pointed to that. */
	void (*moved)(struct kvp_record *from, struct kvp_record *to);

	struct kvp_list vacant_maps;
	struct kvp_list chunks[KVP_HEAP_CHUNK_LISTS];
	struct kvp_list free[KVP_HEAP_FREE_LISTS];
	struct kvp_slab_class classes[KVP_SLAB_MAX_SLOTS + 1];
	uint64_t loose_classes; /* a bit for each that has two slabs' worth of free slots */
	uint64_t nr_pages;
	uint64_t nr_free_pages;
	uint64_t nr_unpinned_chunks;
	uint32_t nr_fillers;
};

void kvp_heap_init(struct kvp_heap *heap, void (*moved)(struct kvp_record *, struct kvp_record *));

/* ---- Chunks ---- */

/* With its descriptors. */
uint64_t kvp_chunk_cost(uint64_t len_bytes);

/* Adds a chunk. See kvp_heap_map_take() for @nr_sharing. Returns whether the system had one. */
bool kvp_heap_grow(struct kvp_heap *heap, uint64_t len_bytes, uint32_t nr_sharing, bool is_filler);

/* Gives up the emptiest unpinned chunk, if the others can take its contents. Returns its cost. */
uint64_t kvp_heap_shrink(struct kvp_heap *heap);

static inline void kvp_chunk_pin(struct kvp_heap *heap, struct kvp_chunk *chunk)
{
	heap->nr_unpinned_chunks -= !chunk->nr_pins++;
}

static inline void kvp_chunk_unpin(struct kvp_heap *heap, struct kvp_chunk *chunk)
{
	heap->nr_unpinned_chunks += !--chunk->nr_pins;
}

/* ---- Extents ---- */

/* As many of @nr_pages as lie together. There must be a free page. */
struct kvp_extent *kvp_extent_alloc(struct kvp_heap *heap, uint64_t nr_pages,
				    enum kvp_extent_kind kind);

/* Also takes it off its list. */
void kvp_extent_free(struct kvp_heap *heap, struct kvp_extent *extent);

static inline char *kvp_extent_data(const struct kvp_extent *extent)
{
	return extent->chunk->base + (extent - extent->chunk->pages) * KVP_HEAP_PAGE_BYTES;
}

static inline uint64_t kvp_extent_bytes(const struct kvp_extent *extent)
{
	return (uint64_t)extent->nr_pages * KVP_HEAP_PAGE_BYTES;
}

/* ---- Records ---- */

/* What one of @len_bytes takes. */
uint32_t kvp_record_cost(uint32_t len_bytes);

/* Unpinned, and not zeroed. NULL if that takes a page and none is free. */
struct kvp_record *kvp_record_alloc(struct kvp_heap *heap, uint32_t len_bytes);
void kvp_record_free(struct kvp_heap *heap, struct kvp_record *record);

static inline void kvp_record_pin(struct kvp_heap *heap, struct kvp_record *record)
{
	record->pinned = true;
	kvp_chunk_pin(heap, record->slab->chunk);
}

static inline void kvp_record_unpin(struct kvp_heap *heap, struct kvp_record *record)
{
	record->pinned = false;
	kvp_chunk_unpin(heap, record->slab->chunk);
}

/* Frees a slab by moving its records to others. Returns whether it did. */
bool kvp_slabs_squeeze(struct kvp_heap *heap);

/* For shrinking: puts the records of @slab, which is then on no list, in another page. */
void kvp_slab_move(struct kvp_heap *heap, struct kvp_extent *slab);

#endif
