/*
 * attend_round.h - a batch runs in rounds whose scratch fits the budget.
 *
 * A unit is one KV head of one item. A round takes as many units as its
 * scratch holds, scans their pages once, and writes their outputs. A unit that
 * is too large by itself is cut by queries, and its pages are scanned again.
 */
#ifndef KVP_PAGER_ATTEND_ROUND_H
#define KVP_PAGER_ATTEND_ROUND_H

#include "pager/attend_report.h"
#include "pager/recall/pass.h"

struct kvp_round {
	struct kvp_scan scan;
	const struct kvp_batch *batch;
	struct kvp_attn_unit units[KVP_SCAN_MAX_RANGES];
	uint32_t item_of[KVP_SCAN_MAX_RANGES];
	struct kvp_refresh refreshes[KVP_SCAN_MAX_RANGES]; /* of the wave's runs */
	struct kvp_report report;
	struct kvp_recall_pass recall;
	uint64_t cost_bytes;
	bool writes_host; /* so the call waits for its work */

	/* What the next round starts with. */
	uint32_t item;
	uint32_t head;
	uint32_t query;
};

/* Chooses the next round's units and ranges. There are none after the last. */
void kvp_round_plan(struct kvp_round *round);

/* For its scan: the units that the call has left, and then, within a step, the next layers'. */
bool kvp_round_predict(struct kvp_scan *scan, uint32_t nth, struct kvp_range *range);

#endif
