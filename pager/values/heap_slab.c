/* heap_slab.c - pack records into pages. */
#include "pager/values/heap.h"

#include <string.h>

static uint32_t slots_for(uint32_t len_bytes)
{
	return kvp_min(KVP_HEAP_PAGE_BYTES / (uint32_t)kvp_round_up(len_bytes, sizeof(void *)),
		       KVP_SLAB_MAX_SLOTS);
}

static uint32_t slot_bytes(uint32_t nr_slots)
{
	return KVP_HEAP_PAGE_BYTES / nr_slots & -(uint32_t)sizeof(void *);
}

uint32_t kvp_record_cost(uint32_t len_bytes)
{
	return KVP_HEAP_PAGE_BYTES / slots_for(len_bytes);
}

static struct kvp_record *record_at(const struct kvp_extent *slab, uint32_t slot)
{
	return (void *)(kvp_extent_data(slab) + slot * slot_bytes(slab->nr_slots));
}

static bool is_full(const struct kvp_extent *slab)
{
	return slab->taken == (UINT64_C(1) << slab->nr_slots) - 1;
}

static void count_free(struct kvp_heap *heap, uint32_t nr_slots, int64_t change)
{
	uint64_t nr_free = heap->classes[nr_slots].nr_free += change;

	heap->loose_classes &= ~(UINT64_C(1) << nr_slots);
	heap->loose_classes |= (uint64_t)(nr_free >= 2 * nr_slots) << nr_slots;
}

static struct kvp_extent *slab_create(struct kvp_heap *heap, uint32_t nr_slots)
{
	struct kvp_extent *slab = kvp_extent_alloc(heap, 1, KVP_EXTENT_SLAB);

	slab->nr_slots = nr_slots;
	slab->taken = 0;
	return slab;
}

/* From the class's first open slab. */
static struct kvp_record *take_slot(struct kvp_heap *heap, uint32_t nr_slots)
{
	struct kvp_extent *slab =
		kvp_list_first(&heap->classes[nr_slots].open, struct kvp_extent, link);
	uint32_t slot = __builtin_ctz(~slab->taken);
	struct kvp_record *record = record_at(slab, slot);

	slab->taken |= 1u << slot;
	if (is_full(slab))
		kvp_list_remove(&slab->link);
	count_free(heap, nr_slots, -1);
	*record = (struct kvp_record){ .slab = slab };
	return record;
}

struct kvp_record *kvp_record_alloc(struct kvp_heap *heap, uint32_t len_bytes)
{
	uint32_t nr_slots = slots_for(len_bytes);
	struct kvp_slab_class *class = &heap->classes[nr_slots];

	if (!class->nr_free) {
		if (!heap->nr_free_pages)
			return NULL;
		kvp_list_add(&class->open, &slab_create(heap, nr_slots)->link);
		count_free(heap, nr_slots, nr_slots);
	}
	return take_slot(heap, nr_slots);
}

void kvp_record_free(struct kvp_heap *heap, struct kvp_record *record)
{
	struct kvp_extent *slab = record->slab;
	uint32_t offset_bytes = (uintptr_t)record % KVP_HEAP_PAGE_BYTES;

	if (is_full(slab))
		kvp_list_add(&heap->classes[slab->nr_slots].open, &slab->link);
	slab->taken &= ~(1u << offset_bytes / slot_bytes(slab->nr_slots));
	count_free(heap, slab->nr_slots, slab->taken ? 1 : 1 - slab->nr_slots);
	if (!slab->taken)
		kvp_extent_free(heap, slab);
}

static void move_record(struct kvp_heap *heap, struct kvp_record *from, struct kvp_record *to,
			struct kvp_extent *slab)
{
	memcpy(to, from, slot_bytes(slab->nr_slots));
	to->slab = slab;
	heap->moved(from, to);
}

void kvp_slab_move(struct kvp_heap *heap, struct kvp_extent *slab)
{
	struct kvp_extent *to = slab_create(heap, slab->nr_slots);

	to->taken = slab->taken;
	if (!is_full(slab))
		kvp_list_add(&slab->link, &to->link);
	kvp_list_remove(&slab->link);
	for (uint32_t left = slab->taken; left; left &= left - 1)
		move_record(heap, record_at(slab, __builtin_ctz(left)),
			    record_at(to, __builtin_ctz(left)), to);
}

static bool has_pinned(const struct kvp_extent *slab)
{
	for (uint32_t left = slab->taken; slab->chunk->nr_pins && left; left &= left - 1)
		if (record_at(slab, __builtin_ctz(left))->pinned)
			return true;
	return false;
}

/* The slab that has been open longest has lost most. One that is pinned goes to be filled. */
static bool squeeze_class(struct kvp_heap *heap, uint32_t nr_slots)
{
	struct kvp_list *open = &heap->classes[nr_slots].open;
	struct kvp_extent *slab = container_of(open->prev, struct kvp_extent, link);

	kvp_list_remove(&slab->link);
	if (has_pinned(slab)) {
		kvp_list_add(open, &slab->link);
		return false;
	}
	count_free(heap, nr_slots, __builtin_popcount(slab->taken) - (int64_t)nr_slots);
	for (uint32_t left = slab->taken; left; left &= left - 1) {
		struct kvp_record *to = take_slot(heap, nr_slots);

		move_record(heap, record_at(slab, __builtin_ctz(left)), to, to->slab);
	}
	kvp_extent_free(heap, slab);
	return true;
}

bool kvp_slabs_squeeze(struct kvp_heap *heap)
{
	for (uint64_t left = heap->loose_classes; left; left &= left - 1)
		if (squeeze_class(heap, __builtin_ctzll(left)))
			return true;
	return false;
}
