/* scan.c - read ranges of tables in order, wherever their pages are. */
#include "pager/scan.h"

#include <string.h>

#include "pager/budget.h"
#include "pager/compact.h"
#include "pager/fault.h"
#include "pager/recall/recall.h"
#include "pager/reclaim.h"
#include "pager/seq.h"
#include "pager/swap_space.h"
#include "pager/transfer.h"

/* Ranges from scan->nr_ranges on are predicted ones. A page below the range means its start. */
struct cursor {
	uint32_t range;
	uint32_t page;
};

struct walk {
	struct kvp_scan *scan;
	struct kvp_pager *pager;
	struct cursor next; /* to be visited */
	struct cursor fetch; /* to be read ahead */
	struct kvp_first_error failure;
};

static uint32_t entry_of(const struct kvp_range *range, uint32_t page)
{
	return range->entries ? range->entries[page] : page;
}

/* Pages from this one on, up to @end, are known to be mapped. */
static uint32_t mapped_from(const struct kvp_range *range, uint32_t end)
{
	return range->entries ? end : kvp_min(end, range->table->mapped_from);
}

static uint64_t window_share(const struct walk *walk)
{
	uint64_t bytes = walk->pager->plan.window_bytes / walk->pager->nr_scans;

	return walk->scan->window_bytes ? kvp_min(bytes, walk->scan->window_bytes) : bytes;
}

static uint64_t own_window_bytes(const struct walk *walk)
{
	uint64_t bytes = 0;

	for (uint32_t i = walk->next.range; i < walk->scan->nr_ranges; i++) {
		const struct kvp_table *table = walk->scan->ranges[i].table;

		bytes += table->window_bytes;
	}
	return bytes;
}

/* The page at the cursor is a demand fault's to read. */
static bool is_due(const struct walk *walk, const struct kvp_range *range, uint32_t page)
{
	return walk->fetch.range == walk->next.range && walk->next.range < walk->scan->nr_ranges &&
	       page == kvp_max(walk->next.page, range->first_page);
}

/* Returns whether it reached the end of the range within *@room_bytes. */
static bool fetch_range(struct walk *walk, const struct kvp_range *range, uint64_t *room_bytes)
{
	struct kvp_table *table = range->table;
	uint32_t *page = &walk->fetch.page, frame_bytes;

	for (*page = kvp_max(*page, range->first_page); *page < mapped_from(range, range->end_page);
	     ++*page) {
		uint32_t index = entry_of(range, *page);

		if (kvp_entry_state(table, index) != KVP_ENTRY_UNMAPPED)
			continue;
		frame_bytes = kvp_entry_class(table, index)->frame_bytes;
		if (is_due(walk, range, *page) || *room_bytes < frame_bytes ||
		    !kvp_fault_ahead(table, index, KVP_ENTRY_WINDOW))
			return false;
		*room_bytes -= frame_bytes;
	}
	return true;
}

/*
 * Scans share the window evenly. Predictions, which may be wrong or far off,
 * get only what is free of its first half.
 */
static void read_ahead(struct walk *walk)
{
	struct kvp_pager *pager = walk->pager;
	struct kvp_scan *scan = walk->scan;
	uint64_t share = window_share(walk);
	uint64_t room = kvp_excess(share, own_window_bytes(walk));

	/* Topping up a little at a time would make small reads. */
	if (!kvp_any_slot_in_use(pager) || room < kvp_min(pager->plan.cluster_bytes, share / 2))
		return;
	if (room > pager->plan.cluster_bytes)
		room -= room % pager->plan.cluster_bytes;
	if (walk->fetch.range < walk->next.range ||
	    (walk->fetch.range == walk->next.range && walk->fetch.page < walk->next.page))
		walk->fetch = walk->next;
	for (;; walk->fetch = (struct cursor){ walk->fetch.range + 1, 0 }) {
		struct kvp_range range;

		if (walk->fetch.range < scan->nr_ranges) {
			range = scan->ranges[walk->fetch.range];
		} else {
			room = kvp_excess(pager->plan.window_bytes / 2, pager->window_bytes);
			if (!scan->predict ||
			    !scan->predict(scan, walk->fetch.range - scan->nr_ranges, &range))
				break;
		}
		if (!fetch_range(walk, &range, &room))
			break;
	}
	kvp_transfers_start(pager);
}

/* The end of the readable entries from @page on. Stops once *@window_room is used up. */
static uint32_t readable_end(const struct kvp_range *range, uint32_t page, uint64_t *window_room)
{
	const struct kvp_table *table = range->table;

	for (; page < mapped_from(range, range->end_page); page++) {
		uint32_t index = entry_of(range, page);
		enum kvp_entry_state state = kvp_entry_state(table, index);

		if (state == KVP_ENTRY_MAPPED)
			continue;
		if (state == KVP_ENTRY_UNMAPPED || !kvp_fault_is_done(table, index) ||
		    !*window_room)
			return page;
		if (state == KVP_ENTRY_WINDOW)
			*window_room = kvp_excess(*window_room,
						  kvp_frame_bytes(table->pages[index]->frame));
	}
	return range->end_page;
}

/* Moves the cursor over what is readable. A wave leaves most of the window to the reads. */
static uint32_t gather_wave(struct walk *walk, struct kvp_run *runs)
{
	uint64_t window_room = window_share(walk) / 4 + 1;
	struct cursor *next = &walk->next;
	uint32_t nr_runs = 0;

	for (; next->range < walk->scan->nr_ranges; *next = (struct cursor){ next->range + 1, 0 }) {
		const struct kvp_range *range = &walk->scan->ranges[next->range];
		uint32_t first = kvp_max(next->page, range->first_page);

		next->page = readable_end(range, first, &window_room);
		if (next->page > first)
			runs[nr_runs++] =
				(struct kvp_run){ next->range, first, next->page - first };
		if (next->page < range->end_page)
			break;
	}
	return nr_runs;
}

/* Makes as much of @run readable for @range as they share. Returns how many pages. */
static uint32_t follow(const struct kvp_table *leader, const struct kvp_run *run,
		       const struct kvp_range *range)
{
	uint32_t end = kvp_min(run->first_page + run->nr_pages, range->end_page);
	uint32_t page = run->first_page;

	if (range->first_page != page || range->entries)
		return 0;
	for (; page < end && range->table->pages[page] == leader->pages[page]; page++)
		if (kvp_entry_state(range->table, page) == KVP_ENTRY_UNMAPPED)
			kvp_entry_set(range->table, page, KVP_ENTRY_WINDOW);
	return page - run->first_page;
}

/*
 * Later ranges that share the wave's pages, as beams do, visit them now, while
 * they are in the window. Otherwise each would read them from disk again.
 */
static uint32_t add_followers(const struct walk *walk, struct kvp_run *runs, uint32_t nr_leaders)
{
	struct kvp_scan *scan = walk->scan;
	uint32_t nr_runs = nr_leaders;

	for (uint32_t later = walk->next.range + 1; later < scan->nr_ranges; later++) {
		struct kvp_range *range = &scan->ranges[later];
		uint32_t nr_pages = 0;

		for (const struct kvp_run *run = runs; !nr_pages && run < runs + nr_leaders; run++)
			nr_pages = follow(scan->ranges[run->range].table, run, range);
		if (nr_pages)
			runs[nr_runs++] = (struct kvp_run){ later, range->first_page, nr_pages };
		range->first_page += nr_pages;
	}
	return nr_runs;
}

static bool may_keep(const struct kvp_table *table, uint32_t index)
{
	const struct kvp_frame *frame = table->pages[index]->frame;

	if (table->seq->owner)
		return kvp_recall_admits(table, index);
	/* A carrier reads a page only once. */
	return frame->keeps || (!table->seq->hidden &&
				kvp_reclaim_make_way(table->seq->pager, kvp_frame_bytes(frame)));
}

/* An entry has been used: keep it, or let its frame go to the next read. */
static void retire(const struct walk *walk, struct kvp_table *table, uint32_t index)
{
	struct kvp_pager *pager = walk->pager;
	struct kvp_frame *frame = table->pages[index]->frame;

	if (!walk->scan->keep && !may_keep(table, index)) {
		kvp_entry_set(table, index, KVP_ENTRY_UNMAPPED);
		return;
	}
	kvp_entry_set(table, index, KVP_ENTRY_MAPPED);
	/* An idle sequence has more use for the slot than a page that stays. */
	if (kvp_slot_is_scarce(pager, frame->page))
		kvp_frame_try_dirty(pager, frame);
}

static void fail_range(struct walk *walk, uint32_t range, int err)
{
	walk->scan->errors[range] = err;
	kvp_first_error_note(&walk->failure, err);
	if (walk->next.range == range)
		walk->next = (struct cursor){ range + 1, 0 };
	kvp_table_close_window(walk->scan->ranges[range].table);
}

static void visit_wave(struct walk *walk, const struct kvp_run *runs, uint32_t nr_runs)
{
	struct kvp_pager *pager = walk->pager;
	struct kvp_scan *scan = walk->scan;
	int err = 0;

	for (uint32_t i = 0; i < nr_runs; i++) {
		struct kvp_table *table = scan->ranges[runs[i].range].table;

		kvp_table_claim(table);
		scan->order.fence = kvp_max(scan->order.fence, table->fence);
		if (scan->prepare)
			scan->prepare(scan, &runs[i], i);
	}
	if (scan->visit) {
		pager->nr_holders++;
		pthread_mutex_unlock(&pager->lock);
		err = scan->visit(scan, runs, nr_runs);
		pthread_mutex_lock(&pager->lock);
		pager->nr_holders--;
	}
	for (uint32_t i = 0; i < nr_runs; i++) {
		const struct kvp_range *range = &scan->ranges[runs[i].range];
		struct kvp_table *table = range->table;
		uint32_t end = runs[i].first_page + runs[i].nr_pages;

		kvp_table_unclaim(table, scan->order.fence);
		for (uint32_t page = runs[i].first_page; page < mapped_from(range, end); page++)
			if (kvp_entry_state(table, entry_of(range, page)) != KVP_ENTRY_MAPPED)
				retire(walk, table, entry_of(range, page));
		if (err && table->mirror)
			kvp_mirror_forget(table->mirror, pager->backend);
		if (err)
			fail_range(walk, runs[i].range, err);
	}
	pthread_cond_broadcast(&pager->progress);
}

/* The entry at the cursor is not readable: fault it, with those behind it, and wait. */
static void fault_at_cursor(struct walk *walk)
{
	const struct kvp_range *range = &walk->scan->ranges[walk->next.range];
	uint32_t index = entry_of(range, walk->next.page);
	struct kvp_table *table = range->table;
	int err = 0;

	if (kvp_entry_state(table, index) == KVP_ENTRY_UNMAPPED) {
		err = kvp_fault_start(table, index);
		walk->fetch = walk->next;
		read_ahead(walk);
	}
	if (!err)
		err = kvp_fault_wait(table, index, false);
	if (err)
		fail_range(walk, walk->next.range, err);
}

int kvp_scan_run(struct kvp_scan *scan)
{
	struct kvp_pager *pager = scan->pager;
	struct kvp_run runs[KVP_SCAN_MAX_RANGES];
	struct walk walk = { .scan = scan, .pager = pager };
	bool faulted = false;

	memset(scan->errors, 0, sizeof(scan->errors));
	if (scan->nr_ranges)
		kvp_compact_holes(pager, scan->ranges[0].table->class);
	pager->nr_scans++;
	while (walk.next.range < scan->nr_ranges) {
		uint32_t nr_runs;

		/* Not just after a fault: sleeping could lose the page that we waited for. */
		while (pager->nr_compacting && !faulted)
			kvp_pager_sleep(pager);
		read_ahead(&walk);
		nr_runs = gather_wave(&walk, runs);
		faulted = !nr_runs && walk.next.range < scan->nr_ranges;
		if (nr_runs)
			visit_wave(&walk, runs, add_followers(&walk, runs, nr_runs));
		else if (faulted)
			fault_at_cursor(&walk);
	}
	/* The window is free now, and the engine is about to do something else. */
	read_ahead(&walk);
	pager->nr_scans--;
	return kvp_first_error_raise(&walk.failure);
}

int kvp_scan_tables(struct kvp_scan *scan, struct kvp_table *tables, uint32_t nr_tables,
		    uint32_t first_token, uint32_t end_token)
{
	uint32_t page_tokens = tables->seq->model->page_tokens;
	int err = 0;

	for (uint32_t done = 0; !err && done < nr_tables; done += scan->nr_ranges) {
		scan->nr_ranges = kvp_min(nr_tables - done, KVP_SCAN_MAX_RANGES);
		for (uint32_t i = 0; i < scan->nr_ranges; i++) {
			struct kvp_table *table = &tables[done + i];

			scan->ranges[i] = (struct kvp_range){
				table,
				kvp_max(first_token / page_tokens, table->first_page),
				kvp_div_up(kvp_min(end_token, table->nr_slots), page_tokens),
				NULL,
			};
		}
		err = kvp_scan_run(scan);
	}
	return err;
}

int kvp_order_complete(struct kvp_pager *pager, const struct kvp_order *order, int err)
{
	if (!order->fence)
		return err;
	pthread_mutex_unlock(&pager->lock);
	err = kvp_order_wait(pager->backend, order, err);
	pthread_mutex_lock(&pager->lock);
	return err;
}
