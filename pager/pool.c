/* pool.c - frames, carved from arenas that can be given back. */
#include "pager/pool.h"

#include <assert.h>
#include <errno.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/util.h"

#define SYSTEM_PAGE_BYTES 4096
/* A fine class grows by this share of what it has in use. */
#define FINE_GROWTH 32
#define NR_RECENT_ARENAS 4
#define MIN_FINE_ARENA_BYTES (32 * KIB)

void kvp_pool_init(struct kvp_pool *pool, struct kvp_backend *backend)
{
	*pool = (struct kvp_pool){ .backend = backend };
	kvp_list_init(&pool->classes);
}

void kvp_pool_destroy(struct kvp_pool *pool)
{
	kvp_list_for_each_safe(class_at, &pool->classes) {
		struct kvp_class *class = container_of(class_at, struct kvp_class, link);

		kvp_list_for_each_safe(at, &class->arenas[KVP_ARENAS_EMPTY])
			kvp_arena_release(pool, container_of(at, struct kvp_arena, link));
		free(class);
	}
	assert(!pool->bytes);
}

struct kvp_class *kvp_pool_class(struct kvp_pool *pool, uint32_t frame_bytes, bool fine)
{
	struct kvp_class *class;

	kvp_list_for_each(at, &pool->classes) {
		class = container_of(at, struct kvp_class, link);
		if (class->frame_bytes == frame_bytes && class->fine == fine)
			return class;
	}
	class = calloc(1, sizeof(*class));
	if (!class)
		return NULL;
	class->frame_bytes = frame_bytes;
	class->fine = fine;
	for (int list = 0; list < KVP_NR_ARENA_LISTS; list++)
		kvp_list_init(&class->arenas[list]);
	kvp_list_add_tail(&pool->classes, &class->link);
	return class;
}

static uint32_t frames_in(const struct kvp_class *class, uint64_t arena_bytes)
{
	uint64_t nr_frames =
		kvp_max(kvp_div_up(arena_bytes, class->frame_bytes), KVP_ARENA_MIN_FRAMES);

	/* An arena without a remainder lets the budget be planned in frames. */
	while (nr_frames * class->frame_bytes % SYSTEM_PAGE_BYTES)
		nr_frames++;
	return nr_frames;
}

uint32_t kvp_arena_frames(const struct kvp_pool *pool, const struct kvp_class *class)
{
	return frames_in(class, class->fine ? pool->fine_arena_bytes : pool->arena_bytes);
}

uint32_t kvp_arena_next_frames(const struct kvp_pool *pool, const struct kvp_class *class)
{
	uint64_t used_bytes = (class->nr_frames - class->nr_free) * class->frame_bytes;

	if (!class->fine)
		return kvp_arena_frames(pool, class);
	return frames_in(class, kvp_min(kvp_max(used_bytes / FINE_GROWTH, MIN_FINE_ARENA_BYTES),
					pool->fine_arena_bytes));
}

static uint64_t cost_of(const struct kvp_class *class, uint64_t nr_frames)
{
	return sizeof(struct kvp_arena) +
	       nr_frames * (class->frame_bytes + sizeof(struct kvp_frame));
}

uint64_t kvp_arena_cost(const struct kvp_pool *pool, const struct kvp_class *class)
{
	return cost_of(class, kvp_arena_frames(pool, class));
}

uint64_t kvp_pool_unplaced_bytes(const struct kvp_pool *pool, const struct kvp_class *except)
{
	uint64_t bytes = 0;

	kvp_list_for_each(at, &pool->classes) {
		const struct kvp_class *class = container_of(at, struct kvp_class, link);

		if (class != except && class->nr_users && !class->nr_free &&
		    kvp_list_empty(&class->arenas[KVP_ARENAS_FULL]))
			bytes += kvp_arena_cost(pool, class);
	}
	return bytes;
}

bool kvp_arena_is_oversized(const struct kvp_pool *pool, const struct kvp_arena *arena)
{
	return arena->nr_frames > kvp_arena_frames(pool, arena->class);
}

struct kvp_arena *kvp_pool_oversized(const struct kvp_pool *pool)
{
	kvp_list_for_each(class_at, &pool->classes)
		kvp_for_each_arena(at, container_of(class_at, struct kvp_class, link))
			if (kvp_arena_is_oversized(pool, container_of(at, struct kvp_arena, link)))
				return container_of(at, struct kvp_arena, link);
	return NULL;
}

/* Changes the count of free frames, and moves the arena to the list that fits it. */
static void add_free(struct kvp_pool *pool, struct kvp_arena *arena, int64_t nr_frames)
{
	bool was_partial = arena->nr_free && arena->nr_free < arena->nr_frames;
	enum kvp_arena_list list = KVP_ARENAS_PARTIAL;

	arena->nr_free += nr_frames;
	arena->class->nr_free += nr_frames;
	pool->free_bytes += nr_frames * arena->class->frame_bytes;
	if (!arena->nr_free)
		list = KVP_ARENAS_FULL;
	else if (arena->nr_free == arena->nr_frames)
		list = KVP_ARENAS_EMPTY;
	else if (was_partial)
		return;
	kvp_list_remove(&arena->link);
	kvp_list_add_tail(&arena->class->arenas[list], &arena->link);
}

int kvp_arena_add(struct kvp_pool *pool, struct kvp_class *class)
{
	uint32_t nr_frames = kvp_arena_next_frames(pool, class);
	struct kvp_arena *arena = calloc(1, sizeof(*arena) + nr_frames * sizeof(struct kvp_frame));
	void *base;
	int err;

	if (!arena)
		return kvp_fail(-ENOMEM, "the system refused memory for an arena");
	err = (pool->dma ? pool->backend->ops->dma_alloc : pool->backend->ops->alloc)(
		pool->backend, (size_t)nr_frames * class->frame_bytes, &base);
	if (err) {
		free(arena);
		return err;
	}
	arena->class = class;
	arena->base = base;
	arena->nr_frames = nr_frames;
	kvp_list_init(&arena->link);
	kvp_list_init(&arena->free_frames);
	for (uint32_t i = 0; i < nr_frames; i++) {
		arena->frames[i].arena = arena;
		kvp_list_add_tail(&arena->free_frames, &arena->frames[i].link);
	}
	add_free(pool, arena, nr_frames);
	class->nr_frames += nr_frames;
	pool->bytes += cost_of(class, nr_frames);
	return 0;
}

void kvp_arena_release(struct kvp_pool *pool, struct kvp_arena *arena)
{
	size_t len_bytes = (size_t)arena->nr_frames * arena->class->frame_bytes;

	assert(arena->nr_free == arena->nr_frames);
	add_free(pool, arena, -(int64_t)arena->nr_frames);
	kvp_list_remove(&arena->link);
	arena->class->nr_frames -= arena->nr_frames;
	pool->bytes -= cost_of(arena->class, arena->nr_frames);
	if (pool->dma)
		pool->backend->ops->dma_free(pool->backend, arena->base, len_bytes);
	else
		pool->backend->ops->free(pool->backend, arena->base, len_bytes, arena->fence);
	free(arena);
}

bool kvp_pool_release_one(struct kvp_pool *pool, const struct kvp_class *spared)
{
	kvp_list_for_each(at, &pool->classes) {
		struct kvp_class *class = container_of(at, struct kvp_class, link);
		struct kvp_list *empty = &class->arenas[KVP_ARENAS_EMPTY];

		if (class != spared && !kvp_list_empty(empty)) {
			kvp_arena_release(pool, kvp_list_first(empty, struct kvp_arena, link));
			return true;
		}
	}
	return false;
}

/* Partial arenas come first, so that empty ones stay releasable. */
static struct kvp_arena *arena_with_room(struct kvp_class *class, const struct kvp_arena *avoided)
{
	for (int list = KVP_ARENAS_PARTIAL; list <= KVP_ARENAS_EMPTY; list++)
		kvp_list_for_each(at, &class->arenas[list])
			if (!avoided || at != &avoided->link)
				return container_of(at, struct kvp_arena, link);
	return NULL;
}

/* The frame @step places from @frame, if there is one and it is free. */
static struct kvp_frame *free_neighbour(const struct kvp_frame *frame, int step)
{
	struct kvp_arena *arena = frame->arena;
	size_t index = frame - arena->frames + step;

	return index < arena->nr_frames && arena->frames[index].state == KVP_FRAME_FREE ?
		       &arena->frames[index] :
		       NULL;
}

/* Its successor is next in line, so that frames which are taken together lie side by side. */
static struct kvp_frame *take(struct kvp_pool *pool, struct kvp_frame *frame)
{
	struct kvp_frame *next = free_neighbour(frame, 1);

	kvp_list_remove(&frame->link);
	frame->state = KVP_FRAME_TAKEN;
	if (next) {
		kvp_list_remove(&next->link);
		kvp_list_add(&frame->arena->free_frames, &next->link);
	}
	add_free(pool, frame->arena, -1);
	return frame;
}

struct kvp_frame *kvp_frame_take(struct kvp_pool *pool, struct kvp_class *class,
				 const struct kvp_arena *avoided)
{
	struct kvp_arena *arena = arena_with_room(class, avoided);

	assert(arena);
	return take(pool, kvp_list_first(&arena->free_frames, struct kvp_frame, link));
}

/* Those that reads pass through were full a moment ago, and so are last on their list. */
static struct kvp_arena *roomy_arena(struct kvp_class *class)
{
	struct kvp_list *partial = &class->arenas[KVP_ARENAS_PARTIAL], *at = partial->prev;
	struct kvp_arena *best = NULL;

	if (!kvp_list_empty(&class->arenas[KVP_ARENAS_EMPTY]))
		return kvp_list_first(&class->arenas[KVP_ARENAS_EMPTY], struct kvp_arena, link);
	for (int i = 0; i < NR_RECENT_ARENAS && at != partial; i++, at = at->prev) {
		struct kvp_arena *arena = container_of(at, struct kvp_arena, link);

		if (!best || arena->nr_free > best->nr_free)
			best = arena;
	}
	return best;
}

struct kvp_frame *kvp_frame_take_after(struct kvp_pool *pool, struct kvp_class *class,
				       const struct kvp_frame *last)
{
	struct kvp_frame *next =
		last && last->arena->class == class ? free_neighbour(last, 1) : NULL;
	struct kvp_arena *arena;

	if (next)
		return take(pool, next);
	/* Fine classes are packed after every compression, and would only have more to move. */
	arena = class->fine ? arena_with_room(class, NULL) : roomy_arena(class);
	assert(arena);
	return take(pool, kvp_list_first(&arena->free_frames, struct kvp_frame, link));
}

void kvp_frame_free(struct kvp_pool *pool, struct kvp_frame *frame)
{
	struct kvp_frame *before = free_neighbour(frame, -1), *after = free_neighbour(frame, 1);
	struct kvp_arena *arena = frame->arena;

	*frame = (struct kvp_frame){ .arena = arena };
	/* The list keeps runs of free frames together, from their first on. */
	if (before)
		kvp_list_add(&before->link, &frame->link);
	else
		kvp_list_add_tail(after ? &after->link : &arena->free_frames, &frame->link);
	add_free(pool, arena, 1);
}
