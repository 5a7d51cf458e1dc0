/*
 * scan.h - read ranges of tables in order, wherever their pages are.
 *
 * A scan goes in waves: whatever is in memory at the cursor is claimed and
 * visited, while reads run ahead into the window. A resident range is one wave
 * and costs nothing per page. One free frame is enough to get through any range.
 */
#ifndef KVP_PAGER_SCAN_H
#define KVP_PAGER_SCAN_H

#include "pager/table.h"

#define KVP_SCAN_MAX_RANGES 64

struct kvp_range {
	struct kvp_table *table;
	uint32_t first_page;
	uint32_t end_page;
	const uint32_t *entries; /* optional: page n of the range, and of its runs, is this entry */
};

/* A claimed, readable part of scan->ranges[range]. */
struct kvp_run {
	uint32_t range;
	uint32_t first_page;
	uint32_t nr_pages;
};

struct kvp_scan {
	struct kvp_pager *pager;
	struct kvp_range
		ranges[KVP_SCAN_MAX_RANGES]; /* of distinct tables; the scan uses them up */
	int errors[KVP_SCAN_MAX_RANGES]; /* output: why a range was not visited to its end */
	uint32_t nr_ranges;
	bool keep; /* the pages are pinned: all stay mapped */
	uint64_t window_bytes; /* the most that it reads ahead; 0: its share of the window */
	struct kvp_order order;

	/* Optional. Sees each of a wave's runs, and its place among them, under the lock. */
	void (*prepare)(struct kvp_scan *scan, const struct kvp_run *run, uint32_t nth);
	/* Optional. Queues work on @runs after scan->order. Called without the lock. */
	int (*visit)(struct kvp_scan *scan, const struct kvp_run *runs, uint32_t nr_runs);
	/* Optional. The @nth range that is likely to be scanned after these, if there is one. */
	bool (*predict)(struct kvp_scan *scan, uint32_t nth, struct kvp_range *range);
};

/* May sleep. A range that fails does not stop the others. Returns the first error. */
int kvp_scan_run(struct kvp_scan *scan);

/*
 * Scans what each of @nr_tables tables holds of the given slots. They may be
 * more than one scan takes. Stops at an error.
 */
int kvp_scan_tables(struct kvp_scan *scan, struct kvp_table *tables, uint32_t nr_tables,
		    uint32_t first_token, uint32_t end_token);

/* Sleeps until the queued work has run. Returns @err, or else the backend's error. */
int kvp_order_complete(struct kvp_pager *pager, const struct kvp_order *order, int err);

static inline int kvp_scan_complete(const struct kvp_scan *scan, int err)
{
	return kvp_order_complete(scan->pager, &scan->order, err);
}

#endif
