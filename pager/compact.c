/*
 * compact.c - empty an arena by moving its pages.
 *
 * Nothing leads from a frame to the tables that map it. They learn of the move
 * from pager->generation when they are next claimed, so only the tables that
 * are claimed now need looking at: their frames must stay.
 */
#include "pager/compact.h"

#include "pager/budget.h"
#include "pager/table.h"

/* For each frame of an arena. A break costs a virtual disk about as much as moving two pages. */
#define TOLERATED_BREAKS 4

/* Whether the arena's pages fit into the others, or into smaller ones that could be added. */
static bool can_be_emptied(const struct kvp_pager *pager, const struct kvp_arena *arena)
{
	uint64_t nr_homeless = kvp_excess(arena->nr_frames, arena->class->nr_free);
	uint64_t nr_arenas;

	if (!nr_homeless)
		return true;
	/* Not before the pages fit the new budget: most of them might go to disk anyway. */
	if (!pager->former_budget_bytes || !kvp_arena_is_oversized(&pager->pool, arena) ||
	    (int64_t)pager->kept_bytes > kvp_budget_capacity(pager, 0))
		return false;
	nr_arenas = kvp_div_up(nr_homeless, kvp_arena_frames(&pager->pool, arena->class));
	return kvp_budget_spoken_for(pager) +
		       nr_arenas * kvp_arena_cost(&pager->pool, arena->class) <=
	       pager->former_budget_bytes;
}

static void mark_claimed_arenas(struct kvp_pager *pager, const struct kvp_class *class, bool mark)
{
	kvp_list_for_each(at, &pager->claimed) {
		struct kvp_table *table = container_of(at, struct kvp_table, claimed_link);

		if (table->class != class && !(table->ledger && class->fine))
			continue;
		for (uint32_t i = table->first_page; i < table->nr_pages; i++)
			if (kvp_entry_state(table, i) != KVP_ENTRY_UNMAPPED)
				table->pages[i]->frame->arena->immovable = mark;
	}
}

static bool is_in_transit(const struct kvp_arena *arena)
{
	for (uint32_t i = 0; i < arena->nr_frames; i++) {
		enum kvp_frame_state state = arena->frames[i].state;

		if (state == KVP_FRAME_TAKEN || state == KVP_FRAME_READING ||
		    state == KVP_FRAME_WRITING)
			return true;
	}
	return false;
}

/* The arena that takes the least copying. Without one, *@err says why. */
static struct kvp_arena *choose_victim(struct kvp_pager *pager, struct kvp_class *class, int *err)
{
	struct kvp_arena *victim = NULL;
	bool marked = false;

	kvp_for_each_arena(at, class) {
		struct kvp_arena *arena = container_of(at, struct kvp_arena, link);

		if (!can_be_emptied(pager, arena) ||
		    (victim &&
		     victim->nr_frames - victim->nr_free <= arena->nr_frames - arena->nr_free))
			continue;
		if (!marked)
			mark_claimed_arenas(pager, class, marked = true);
		if (arena->immovable || is_in_transit(arena))
			*err = -EBUSY;
		else
			victim = arena;
	}
	if (marked)
		mark_claimed_arenas(pager, class, false);
	return victim;
}

static int move_frame(struct kvp_pager *pager, struct kvp_frame *from)
{
	/* Tables that map the frame may have work queued on it, and we do not know which. */
	struct kvp_order order = { KVP_QUEUE_TRANSFER, .fence = KVP_FENCE_ALL };
	struct kvp_frame *to = kvp_frame_take(&pager->pool, from->arena->class, from->arena);
	struct kvp_copy copy = { kvp_frame_data(to), kvp_frame_data(from), kvp_frame_bytes(from) };
	int err = pager->backend->ops->copy(pager->backend, &order, &copy, 1);

	if (err) {
		kvp_frame_free(&pager->pool, to);
		return err;
	}
	to->page = from->page;
	to->maps = from->maps;
	to->keeps = from->keeps;
	to->state = from->state;
	to->error = from->error;
	to->page->frame = to;
	if (from->state == KVP_FRAME_LAUNDRY) {
		kvp_list_add(&from->link, &to->link);
		kvp_list_remove(&from->link);
	}
	from->arena->fence = to->arena->fence = pager->move_fence = order.fence;
	kvp_frame_free(&pager->pool, from);
	pager->generation++;
	pager->stats.pages_migrated++;
	return 0;
}

static int move_pages(struct kvp_pager *pager, struct kvp_arena *arena)
{
	int err = 0;

	for (uint32_t i = 0; !err && i < arena->nr_frames; i++)
		if (arena->frames[i].state != KVP_FRAME_FREE)
			err = move_frame(pager, &arena->frames[i]);
	return err;
}

static int empty_arena(struct kvp_pager *pager, struct kvp_arena *arena)
{
	int err = 0;

	while (!err && arena->class->nr_free < arena->nr_frames)
		err = kvp_arena_add(&pager->pool, arena->class);
	kvp_budget_note_peak(pager);
	if (!err)
		err = move_pages(pager, arena);
	if (!err)
		kvp_arena_release(&pager->pool, arena);
	return err;
}

/* The movable arena with the most free frames. */
static struct kvp_arena *emptiest_arena(struct kvp_pager *pager, struct kvp_class *class)
{
	struct kvp_arena *best = NULL;

	if (!kvp_list_empty(&class->arenas[KVP_ARENAS_EMPTY]))
		return kvp_list_first(&class->arenas[KVP_ARENAS_EMPTY], struct kvp_arena, link);
	mark_claimed_arenas(pager, class, true);
	kvp_list_for_each(at, &class->arenas[KVP_ARENAS_PARTIAL]) {
		struct kvp_arena *arena = container_of(at, struct kvp_arena, link);

		if ((!best || arena->nr_free > best->nr_free) && !arena->immovable &&
		    !is_in_transit(arena))
			best = arena;
	}
	mark_claimed_arenas(pager, class, false);
	return best;
}

/* Whether the budget has room for the arenas that @arena's pages would need. */
static bool can_rehouse(const struct kvp_pager *pager, const struct kvp_arena *arena)
{
	const struct kvp_class *class = arena->class;
	uint64_t nr_homeless = kvp_excess(arena->nr_frames, class->nr_free);

	if (!nr_homeless)
		return true;
	return arena->nr_free >= kvp_arena_next_frames(&pager->pool, class) &&
	       kvp_budget_spoken_for(pager) + kvp_arena_cost(&pager->pool, class) +
			       nr_homeless * (class->frame_bytes + KVP_FRAME_OVERHEAD_BYTES) <=
		       pager->budget_bytes;
}

void kvp_compact_fine(struct kvp_pager *pager)
{
	/* Whoever waits for a frame is about to take a free one. */
	if (pager->nr_starved)
		return;
	kvp_list_for_each(at, &pager->pool.classes) {
		struct kvp_class *class = container_of(at, struct kvp_class, link);

		while (class->fine &&
		       class->nr_free >= kvp_arena_next_frames(&pager->pool, class)) {
			struct kvp_arena *arena = emptiest_arena(pager, class);

			if (!arena || !can_rehouse(pager, arena) || empty_arena(pager, arena))
				break;
		}
	}
}

/* The movable arena with the most holes, if its pages fit into the other arenas' holes. */
static struct kvp_arena *arena_for_holes(struct kvp_class *class)
{
	struct kvp_arena *best = NULL;
	uint64_t nr_holes = 0;

	kvp_list_for_each(at, &class->arenas[KVP_ARENAS_PARTIAL]) {
		struct kvp_arena *arena = container_of(at, struct kvp_arena, link);

		nr_holes += arena->nr_free;
		if ((!best || arena->nr_free > best->nr_free) && !is_in_transit(arena))
			best = arena;
	}
	return best && nr_holes >= best->nr_frames ? best : NULL;
}

void kvp_compact_holes(struct kvp_pager *pager, struct kvp_class *class)
{
	struct kvp_arena *arena;

	/* Frames that are on their way are holes too, but cannot be told from pages that stay. */
	if (class->nr_breaks < (uint64_t)TOLERATED_BREAKS * kvp_arena_frames(&pager->pool, class) ||
	    !kvp_list_empty(&pager->claimed) || pager->window_bytes || pager->nr_starved)
		return;
	class->nr_breaks = 0;
	arena = arena_for_holes(class);
	if (arena)
		move_pages(pager, arena);
}

int kvp_compact(struct kvp_pager *pager, const struct kvp_class *spared)
{
	int err = -ENOENT;

	kvp_list_for_each(at, &pager->pool.classes) {
		struct kvp_class *class = container_of(at, struct kvp_class, link);
		struct kvp_arena *victim =
			class == spared ? NULL : choose_victim(pager, class, &err);

		if (victim)
			return empty_arena(pager, victim);
	}
	return err;
}
