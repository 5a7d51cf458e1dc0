/*
 * optimum.c - replay a trace by Belady's rule: evict the block that is next wanted last.
 *
 * A cached block is known by the place in the trace of its next use. A block's next
 * use comes after its parent's, so the rule never breaks a prefix.
 */
#include <errno.h>
#include <stdlib.h>

#include "base/util.h"
#include "tools/replay/simulate.h"

#define NO_USE 0 /* the first place is nobody's next */

/* Places that have passed stay in the heap, below all that are to come. */
struct heap {
	uint64_t *places;
	uint64_t len;
};

static void heap_push(struct heap *heap, uint64_t place)
{
	uint64_t at = heap->len++;

	for (; at && heap->places[(at - 1) / 2] < place; at = (at - 1) / 2)
		heap->places[at] = heap->places[(at - 1) / 2];
	heap->places[at] = place;
}

static uint64_t heap_pop_last(struct heap *heap)
{
	uint64_t last = heap->places[0], moved = heap->places[--heap->len], at = 0;

	for (uint64_t child = 1; child < heap->len; at = child, child = 2 * at + 1) {
		child += child + 1 < heap->len && heap->places[child + 1] > heap->places[child];
		if (heap->places[child] <= moved)
			break;
		heap->places[at] = heap->places[child];
	}
	heap->places[at] = moved;
	return last;
}

/* Returns [nr_blocks], or NULL. */
static uint64_t *find_next_uses(const struct kvp_trace *trace)
{
	uint64_t *next = calloc(trace->nr_blocks + 1, sizeof(*next));
	uint64_t *earliest = calloc(trace->nr_distinct + UINT64_C(1), sizeof(*earliest));

	if (!next || !earliest) {
		free(next);
		free(earliest);
		return NULL;
	}
	for (uint64_t place = trace->nr_blocks; place--;) {
		next[place] = earliest[trace->blocks[place]];
		earliest[trace->blocks[place]] = place;
	}
	free(earliest);
	return next;
}

static struct kvp_replay_counts run(const struct kvp_trace *trace, uint64_t capacity_blocks,
				    const uint64_t *next, bool *cached, struct heap *heap)
{
	struct kvp_replay_counts counts = { .requests = trace->nr_requests };
	uint64_t nr_cached = 0;

	for (uint64_t i = 0; i < trace->nr_requests; i++) {
		const struct kvp_trace_request *request = &trace->requests[i];
		uint64_t end = request->first_block + request->nr_blocks;

		for (uint64_t place = request->first_block; place < end; place++) {
			counts.hit_blocks += cached[place];
			nr_cached -= cached[place];
			if (next[place] == NO_USE)
				continue;
			cached[next[place]] = true;
			nr_cached++;
			heap_push(heap, next[place]);
		}
		for (; nr_cached > capacity_blocks; nr_cached--, counts.evictions++)
			cached[heap_pop_last(heap)] = false;
		counts.blocks += request->nr_blocks;
	}
	return counts;
}

int kvp_replay_optimum(const struct kvp_trace *trace, uint64_t capacity_blocks,
		       struct kvp_replay_counts *out)
{
	uint64_t *next = find_next_uses(trace);
	bool *cached = calloc(trace->nr_blocks + 1, sizeof(*cached));
	struct heap heap = { .places = calloc(trace->nr_blocks + 1, sizeof(*heap.places)) };
	int err = 0;

	if (next && cached && heap.places)
		*out = run(trace, capacity_blocks, next, cached, &heap);
	else
		err = kvp_fail(-ENOMEM, "no memory to look ahead in the trace");
	free(heap.places);
	free(cached);
	free(next);
	return err;
}
