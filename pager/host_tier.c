/* host_tier.c - the frames in RAM that lie between a device and the disk. */
#include "pager/host_tier.h"

#include <stdlib.h>

#include "pager/budget.h"
#include "pager/ram.h"
#include "pager/transfer.h"

int kvp_host_tier_open(struct kvp_pager *pager, uint64_t ram_bytes, bool stores_pages)
{
	struct kvp_host_tier *host = calloc(1, sizeof(*host));
	int err = 0;

	if (!host)
		return kvp_system_refused(sizeof(*host));
	host->stores_pages = stores_pages;
	host->budget_bytes = ram_bytes;
	kvp_pool_init(&host->pool, pager->backend);
	host->pool.dma = true;
	kvp_list_init(&host->lru);
	pager->host = host;
	for (int direction = 0; !err && direction < KVP_NR_DIRECTIONS; direction++)
		err = kvp_mover_start(pager->backend, direction, &host->movers[direction]);
	return err;
}

void kvp_host_tier_close(struct kvp_pager *pager)
{
	for (int direction = 0; direction < KVP_NR_DIRECTIONS; direction++)
		kvp_mover_stop(pager->host->movers[direction]);
	kvp_pool_destroy(&pager->host->pool);
	free(pager->host);
}

int kvp_host_tier_fail(struct kvp_pager *pager, int err)
{
	pager->host->failure.err = 0;
	kvp_first_error_note(&pager->host->failure, err);
	return KVP_HOST_FAILED;
}

static bool is_in_use(const struct kvp_arena *arena)
{
	for (uint32_t i = 0; i < arena->nr_frames; i++)
		if (arena->frames[i].maps > !!arena->frames[i].page)
			return true;
	return false;
}

/* The other arenas of its class have room. */
static void empty_arena(struct kvp_pool *pool, struct kvp_arena *arena)
{
	for (struct kvp_frame *from = arena->frames; from < arena->frames + arena->nr_frames;
	     from++) {
		struct kvp_frame *to;

		if (!from->page)
			continue;
		to = kvp_frame_take(pool, arena->class, arena);
		memcpy(kvp_frame_data(to), kvp_frame_data(from), kvp_frame_bytes(from));
		to->page = from->page;
		to->maps = from->maps;
		to->used_at = from->used_at;
		to->state = from->state;
		to->page->host_frame = to;
		kvp_list_add(&from->link, &to->link);
		kvp_list_remove(&from->link);
		kvp_frame_free(pool, from);
	}
	kvp_arena_release(pool, arena);
}

static struct kvp_arena *emptiest_arena(struct kvp_class *class)
{
	struct kvp_arena *best = NULL;

	kvp_for_each_arena(at, class) {
		struct kvp_arena *arena = container_of(at, struct kvp_arena, link);

		if (arena->nr_frames <= class->nr_free &&
		    (!best || arena->nr_free > best->nr_free) && !is_in_use(arena))
			best = arena;
	}
	return best;
}

bool kvp_host_shrink(struct kvp_pager *pager)
{
	struct kvp_pool *pool = &pager->host->pool;

	if (kvp_pool_release_one(pool, NULL))
		return true;
	kvp_list_for_each_item(class, &pool->classes, struct kvp_class, link) {
		struct kvp_arena *arena =
			class->nr_free >= KVP_ARENA_MIN_FRAMES ? emptiest_arena(class) : NULL;

		if (arena) {
			empty_arena(pool, arena);
			return true;
		}
	}
	return false;
}

int kvp_host_resize_arenas(struct kvp_pager *pager)
{
	struct kvp_pool *pool = &pager->host->pool;
	struct kvp_arena *arena;

	while ((arena = kvp_pool_oversized(pool))) {
		if (is_in_use(arena))
			return -EBUSY;
		while (arena->class->nr_free < arena->nr_frames) {
			int err = kvp_arena_add(pool, arena->class);

			if (err)
				return err;
		}
		kvp_budget_note_peak(pager);
		empty_arena(pool, arena);
	}
	return 0;
}

/*
 * The plan leaves room for every transfer's frames. Only while a new plan is being
 * admitted can that be lacking with no transfer to wait for, and the old one had it.
 */
static int grow(struct kvp_pager *pager, struct kvp_class *class)
{
	struct kvp_pool *pool = &pager->host->pool;
	int err;

	while (!kvp_ram_fits(pager, kvp_arena_cost(pool, class))) {
		if (kvp_host_shrink(pager))
			continue;
		if (kvp_transfers_pending(pager))
			return 0;
		break;
	}
	err = kvp_arena_add(pool, class);
	kvp_budget_note_peak(pager);
	return err ? kvp_host_tier_fail(pager, err) : 0;
}

int kvp_host_take(struct kvp_pager *pager, const struct kvp_class *device_class,
		  struct kvp_frame **frames, uint32_t nr_frames)
{
	struct kvp_pool *pool = &pager->host->pool;
	struct kvp_class *class =
		kvp_pool_class(pool, device_class->frame_bytes, device_class->fine);
	int err;

	if (!class)
		return kvp_host_tier_fail(pager, kvp_system_refused(sizeof(*class)));
	err = class->nr_free ? 0 : grow(pager, class);
	nr_frames = kvp_min(nr_frames, class->nr_free);
	for (uint32_t i = 0; i < nr_frames; i++) {
		frames[i] = kvp_frame_take(pool, class, NULL);
		frames[i]->maps = 1;
	}
	return err ? err : (int)nr_frames;
}

void kvp_host_put(struct kvp_pager *pager, struct kvp_frame *frame)
{
	if (!--frame->maps)
		kvp_frame_free(&pager->host->pool, frame);
}

static void make_recent(struct kvp_pager *pager, struct kvp_frame *frame)
{
	frame->used_at = (uint32_t)pager->clock;
	kvp_list_remove(&frame->link);
	kvp_list_add_tail(&pager->host->lru, &frame->link);
}

void kvp_host_attach(struct kvp_pager *pager, struct kvp_page *page, struct kvp_frame *frame)
{
	page->has_slot = page->in_host = true;
	page->host_frame = frame;
	frame->page = page;
	frame->maps++;
	frame->state = KVP_FRAME_DIRTY;
	pager->host->stored_bytes += kvp_frame_bytes(frame);
	make_recent(pager, frame);
}

void kvp_host_detach(struct kvp_pager *pager, struct kvp_page *page)
{
	struct kvp_frame *frame = page->host_frame;

	page->has_slot = page->in_host = false;
	frame->page = NULL;
	pager->host->stored_bytes -= kvp_frame_bytes(frame);
	kvp_list_remove(&frame->link);
	kvp_host_put(pager, frame);
}

struct kvp_frame *kvp_host_use(struct kvp_pager *pager, struct kvp_page *page)
{
	struct kvp_frame *frame = page->host_frame;

	frame->maps++;
	if (frame->state != KVP_FRAME_WRITING)
		make_recent(pager, frame);
	return frame;
}
