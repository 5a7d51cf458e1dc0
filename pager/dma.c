/* dma.c - a heap of host memory that a device's work can reach. */
#include "pager/dma.h"

#include <assert.h>
#include <stdalign.h>

#include "pager/budget.h"

#define CHUNK_ALIGN (4 * KIB)
/* Unless the plan allows less. Each later chunk doubles the heap. */
#define FIRST_CHUNK_BYTES (128 * MIB)

/* Its data follows it. */
struct block {
	alignas(64) struct kvp_list neighbours;
	struct kvp_list link; /* while it is free or an orphan */
	uint64_t len_bytes; /* with this header */
	uint64_t chunk_bytes; /* 0 unless it is the first of its chunk */
	uint64_t fence;
	bool is_free;
	bool is_excess; /* a chunk by itself, outside the heap */
};

static uint64_t block_bytes(uint64_t len_bytes)
{
	return sizeof(struct block) + kvp_round_up(len_bytes, alignof(struct block));
}

void kvp_dma_init(struct kvp_dma_heap *heap)
{
	kvp_list_init(&heap->blocks);
	kvp_list_init(&heap->free_blocks);
	kvp_list_init(&heap->orphans);
}

/* The block at @at if it is free; else NULL. */
static struct block *if_free(struct kvp_dma_heap *heap, struct kvp_list *at)
{
	struct block *block =
		at == &heap->blocks ? NULL : container_of(at, struct block, neighbours);

	return block && block->is_free ? block : NULL;
}

static void join(struct block *first, struct block *second)
{
	if (!first || !second || second->chunk_bytes)
		return;
	first->len_bytes += second->len_bytes;
	kvp_list_remove(&second->neighbours);
	kvp_list_remove(&second->link);
}

static void make_free(struct kvp_dma_heap *heap, struct block *block)
{
	block->is_free = true;
	kvp_list_add_tail(&heap->free_blocks, &block->link);
	join(block, if_free(heap, block->neighbours.next));
	join(if_free(heap, block->neighbours.prev), block);
}

static void release(struct kvp_dma_heap *heap, struct block *block)
{
	heap->used_bytes -= block->len_bytes;
	kvp_list_remove(&block->link);
	make_free(heap, block);
}

static void reap_orphans(struct kvp_pager *pager)
{
	while (!kvp_list_empty(&pager->dma.orphans)) {
		struct block *block = kvp_list_first(&pager->dma.orphans, struct block, link);

		if (!pager->backend->ops->is_reached(pager->backend, block->fence))
			break;
		release(&pager->dma, block);
	}
}

/* First fit. */
static struct block *carve(struct kvp_dma_heap *heap, uint64_t len_bytes)
{
	kvp_list_for_each(at, &heap->free_blocks) {
		struct block *block = container_of(at, struct block, link);

		if (block->len_bytes < len_bytes)
			continue;
		if (block->len_bytes > len_bytes) {
			struct block *rest = block + len_bytes / sizeof(*block);

			*rest = (struct block){ .len_bytes = block->len_bytes - len_bytes,
						.is_free = true };
			kvp_list_init(&rest->neighbours);
			kvp_list_init(&rest->link);
			kvp_list_add(&block->neighbours, &rest->neighbours);
			kvp_list_add(&block->link, &rest->link);
		}
		kvp_list_remove(&block->link);
		block->len_bytes = len_bytes;
		block->is_free = false;
		heap->used_bytes += len_bytes;
		return block;
	}
	return NULL;
}

/* *@charge counts it from before the lock is dropped. */
static int alloc_chunk(struct kvp_pager *pager, uint64_t len_bytes, uint64_t *charge,
		       struct block **out)
{
	void *base;
	int err;

	*charge += len_bytes;
	pthread_mutex_unlock(&pager->lock);
	err = pager->backend->ops->dma_alloc(pager->backend, len_bytes, &base);
	pthread_mutex_lock(&pager->lock);
	if (err) {
		*charge -= len_bytes;
		return err;
	}
	kvp_budget_note_peak(pager);
	*out = base;
	**out = (struct block){ .len_bytes = len_bytes, .chunk_bytes = len_bytes };
	kvp_list_init(&(*out)->neighbours);
	kvp_list_init(&(*out)->link);
	return 0;
}

static void free_chunk(struct kvp_pager *pager, struct block *chunk, uint64_t *charge)
{
	uint64_t len_bytes = chunk->chunk_bytes;

	pthread_mutex_unlock(&pager->lock);
	pager->backend->ops->dma_free(pager->backend, chunk, len_bytes);
	pthread_mutex_lock(&pager->lock);
	*charge -= len_bytes;
	pthread_cond_broadcast(&pager->progress);
}

bool kvp_dma_is_oversized(const struct kvp_pager *pager)
{
	return pager->dma_bytes > (pager->nr_lossy ? pager->plan.dma_bytes : 0);
}

static uint64_t unclaimed_bytes(const struct kvp_pager *pager)
{
	return kvp_excess(pager->plan.dma_bytes, pager->dma_bytes) / CHUNK_ALIGN * CHUNK_ALIGN;
}

static int grow(struct kvp_pager *pager, uint64_t least_bytes)
{
	uint64_t wanted_bytes = kvp_max(kvp_max(FIRST_CHUNK_BYTES, pager->dma_bytes),
					kvp_round_up(least_bytes, CHUNK_ALIGN));
	struct kvp_dma_heap *heap = &pager->dma;
	struct block *chunk;
	int err;

	heap->growing = true;
	err = alloc_chunk(pager, kvp_min(wanted_bytes, unclaimed_bytes(pager)), &pager->dma_bytes,
			  &chunk);
	heap->growing = false;
	pthread_cond_broadcast(&pager->progress);
	if (err)
		return err;
	kvp_list_add_tail(&heap->blocks, &chunk->neighbours);
	make_free(heap, chunk);
	return 0;
}

/* Leaves *@out NULL if the heap is full, or has to drain because the plan has shrunk. */
static int take(struct kvp_pager *pager, uint64_t len_bytes, struct block **out)
{
	int err = 0;

	kvp_dma_trim(pager);
	while (pager->dma.growing)
		kvp_pager_sleep(pager);
	*out = kvp_dma_is_oversized(pager) ? NULL : carve(&pager->dma, len_bytes);
	if (!*out && unclaimed_bytes(pager) >= len_bytes) {
		err = grow(pager, len_bytes);
		*out = err ? NULL : carve(&pager->dma, len_bytes);
	}
	return err;
}

void *kvp_dma_try(struct kvp_pager *pager, uint64_t len_bytes, uint64_t limit_bytes)
{
	struct block *block;

	reap_orphans(pager);
	if (pager->dma.used_bytes + block_bytes(len_bytes) > limit_bytes ||
	    take(pager, block_bytes(len_bytes), &block))
		return NULL;
	return block ? block + 1 : NULL;
}

void kvp_dma_put(struct kvp_pager *pager, void *data, uint64_t fence)
{
	struct block *block = (struct block *)data - 1;

	block->fence = fence;
	if (fence)
		kvp_list_add_tail(&pager->dma.orphans, &block->link);
	else
		release(&pager->dma, block);
}

static int take_excess(struct kvp_pager *pager, uint64_t len_bytes, struct block **out)
{
	struct kvp_demand demand = { .metadata_bytes = kvp_round_up(len_bytes, CHUNK_ALIGN),
				     .from_reserve = true,
				     .holds_scratch = true };
	int err = kvp_budget_admit(pager, &demand);

	if (!err)
		err = alloc_chunk(pager, demand.metadata_bytes, &pager->metadata_bytes, out);
	if (!err)
		(*out)->is_excess = true;
	return err;
}

int kvp_dma_borrow(struct kvp_pager *pager, uint64_t len_bytes, void **out)
{
	struct block *block;
	int err;

	while (!(err = take(pager, block_bytes(len_bytes), &block)) && !block &&
	       pager->dma.nr_loans)
		kvp_pager_sleep(pager);
	if (err)
		return err;
	pager->dma.nr_loans++;
	err = block ? 0 : take_excess(pager, block_bytes(len_bytes), &block);
	if (err) {
		pager->dma.nr_loans--;
		pthread_cond_broadcast(&pager->progress);
		return err;
	}
	*out = block + 1;
	return 0;
}

void kvp_dma_return(struct kvp_pager *pager, void *data)
{
	struct block *block = (struct block *)data - 1;

	if (block->is_excess)
		free_chunk(pager, block, &pager->metadata_bytes);
	else
		release(&pager->dma, block);
	pager->dma.nr_loans--;
	pthread_cond_broadcast(&pager->progress);
	kvp_dma_trim(pager);
}

/* Takes one out of the heap, if there is one. */
static struct block *empty_chunk(struct kvp_dma_heap *heap)
{
	kvp_list_for_each(at, &heap->free_blocks) {
		struct block *block = container_of(at, struct block, link);

		if (block->len_bytes == block->chunk_bytes) {
			kvp_list_remove(&block->neighbours);
			kvp_list_remove(&block->link);
			return block;
		}
	}
	return NULL;
}

bool kvp_dma_trim(struct kvp_pager *pager)
{
	struct block *chunk;
	bool any = false;

	reap_orphans(pager);
	for (; kvp_dma_is_oversized(pager) && (chunk = empty_chunk(&pager->dma)); any = true)
		free_chunk(pager, chunk, &pager->dma_bytes);
	return any;
}

void kvp_dma_destroy(struct kvp_pager *pager)
{
	struct kvp_dma_heap *heap = &pager->dma;
	struct block *chunk;

	/* A device that fails to finish its work writes nothing more either. */
	if (!kvp_list_empty(&heap->orphans))
		(void)pager->backend->ops->wait(pager->backend, KVP_FENCE_ALL);
	while (!kvp_list_empty(&heap->orphans))
		release(heap, kvp_list_first(&heap->orphans, struct block, link));
	while ((chunk = empty_chunk(heap)))
		pager->backend->ops->dma_free(pager->backend, chunk, chunk->chunk_bytes);
	assert(kvp_list_empty(&heap->blocks));
}
