/* attend_plan.c - cut a batch into rounds. */
#include "pager/attend_round.h"

/* Far enough to keep the disk busy while the engine runs the rest of a layer. */
#define LAYERS_AHEAD 4

static struct kvp_table *next_table(const struct kvp_round *round)
{
	const struct kvp_batch *batch = round->batch;

	return &kvp_item_source(kvp_batch_item(batch, round->item))
			->tables[batch->layer->first_stream + round->head];
}

/* Lanes are laid over the whole unit's pages, so its parts keep them all. */
static void fit_pages(const struct kvp_round *round, struct kvp_attn_unit *unit)
{
	if (unit->nr_lanes == 1)
		kvp_unit_set_pages(&round->batch->attn, next_table(round), unit);
}

/* Weights are costly to keep, so the queries before those that need them are a unit apart. */
static void keep_wanted_weights(const struct kvp_round *round, struct kvp_attn_unit *unit)
{
	const struct kvp_batch *batch = round->batch;
	const struct kvp_attend_item *item = kvp_batch_item(batch, round->item);
	uint32_t first = kvp_observe_first(next_table(round), batch->layer - batch->model->layers);

	unit->keeps_weights = item->page_mass || item->token_mass || first <= unit->position;
	if (!unit->keeps_weights && first < unit->position + unit->nr_queries) {
		unit->nr_queries = first - unit->position;
		fit_pages(round, unit);
	}
}

/* Narrows an item's unit to the head and first query that come next. */
static void narrow(const struct kvp_round *round, struct kvp_attn_unit *unit)
{
	const struct kvp_attn *attn = &round->batch->attn;
	size_t nr_tokens = unit->position + unit->nr_queries;
	const struct kvp_table *table = next_table(round);

	if (table->ledger) {
		kvp_unit_set_pages(attn, table, unit);
		unit->nr_lanes = kvp_batch_lanes(round->batch, unit);
	}

	kvp_unit_skip(unit, round->query, (size_t)round->head * attn->group);
	if (unit->page_mass)
		unit->page_mass += (size_t)round->head * unit->end_page;
	if (unit->token_mass)
		unit->token_mass += round->head * nr_tokens;
	if (round->query)
		fit_pages(round, unit);
	if (table->ledger)
		keep_wanted_weights(round, unit);
}

/* Its state, or the weights that a device sends to the host if those are more. */
static uint64_t cost_of(const struct kvp_round *round, const struct kvp_attn_unit *unit)
{
	const struct kvp_attn *attn = &round->batch->attn;
	const struct kvp_table *table = next_table(round);
	uint64_t state_bytes = kvp_batch_state_bytes(round->batch, unit);

	if (kvp_table_recalls(table))
		state_bytes += kvp_recalling_bytes(attn, table, unit);
	if (!unit->keeps_weights || round->batch->pager->backend->host_memory)
		return state_bytes;
	return kvp_max(state_bytes, kvp_unit_rows(attn, unit) * kvp_unit_pages(unit) *
					    attn->layout.page_tokens * sizeof(float));
}

/* Cuts the unit's queries down to a cost of @limit_bytes, or to one. */
static void cut(const struct kvp_round *round, struct kvp_attn_unit *unit, uint64_t limit_bytes)
{
	uint64_t nr_parts = kvp_div_up(cost_of(round, unit), limit_bytes);

	if (nr_parts <= 1)
		return;
	/* Even parts: every part costs a scan, however few queries it has. */
	unit->nr_queries = kvp_div_up(unit->nr_queries, nr_parts);
	fit_pages(round, unit);
	/* Some state does not shrink with the queries. */
	for (uint32_t step = 1; unit->nr_queries > 1 && cost_of(round, unit) > limit_bytes;
	     step *= 2) {
		unit->nr_queries -= kvp_min(step, unit->nr_queries / 2);
		fit_pages(round, unit);
	}
}

/* Adds units of the next item. Returns whether it added all that were left of it. */
static bool add_units(struct kvp_round *round, uint64_t limit_bytes)
{
	const struct kvp_batch *batch = round->batch;
	struct kvp_attend_item *item = kvp_batch_item(batch, round->item);
	struct kvp_scan *scan = &round->scan;
	struct kvp_attn_unit whole;

	if (item->status || kvp_batch_unit(batch, item, &whole))
		return true;
	for (; round->head < batch->layer->nr_kv_heads; round->head++, round->query = 0) {
		struct kvp_attn_unit unit = whole;

		narrow(round, &unit);
		if (!scan->nr_ranges)
			cut(round, &unit, limit_bytes);
		else if (scan->nr_ranges == KVP_SCAN_MAX_RANGES ||
			 round->cost_bytes + cost_of(round, &unit) > limit_bytes)
			return false;
		round->units[scan->nr_ranges] = unit;
		round->item_of[scan->nr_ranges] = round->item;
		scan->ranges[scan->nr_ranges++] = (struct kvp_range){
			next_table(round),
			unit.first_page,
			unit.end_page,
			NULL,
		};
		round->cost_bytes += cost_of(round, &unit);
		round->query += unit.nr_queries;
		if (round->query < item->nr_queries)
			return false;
	}
	return true;
}

void kvp_round_plan(struct kvp_round *round)
{
	const struct kvp_pager *pager = round->batch->pager;
	/* Half at most, so that one long prefill does not hold up another thread's decode. */
	uint64_t limit_bytes = pager->plan.scratch_bytes / kvp_max(2, pager->nr_scans + 1) + 1;

	round->scan.nr_ranges = 0;
	round->cost_bytes = 0;
	while (round->item < round->batch->nr_items && add_units(round, limit_bytes)) {
		round->item++;
		round->head = round->query = 0;
	}
}

bool kvp_round_predict(struct kvp_scan *scan, uint32_t nth, struct kvp_range *range)
{
	const struct kvp_round *round = container_of(scan, struct kvp_round, scan);
	const struct kvp_batch *batch = round->batch;
	const struct kvp_layer *layer = batch->layer;
	const struct kvp_layer *end = batch->model->layers + batch->model->nr_layers;
	uint64_t unit = (uint64_t)round->item * layer->nr_kv_heads + round->head + nth;
	const struct kvp_attend_item *item;
	struct kvp_table *table;
	uint32_t position;

	for (; unit >= (uint64_t)batch->nr_items * layer->nr_kv_heads; layer++) {
		if (layer + 1 == end || layer - batch->layer == LAYERS_AHEAD)
			return false;
		unit -= (uint64_t)batch->nr_items * layer->nr_kv_heads;
	}
	item = kvp_batch_item(batch, unit / layer->nr_kv_heads);
	table = &kvp_item_source(item)->tables[layer->first_stream + unit % layer->nr_kv_heads];
	position = kvp_batch_item_tokens(batch, item) - item->nr_queries;
	*range = (struct kvp_range){
		table,
		kvp_max(kvp_table_first_visible(table, layer->window, position), table->first_page),
		kvp_table_used_pages(table),
		NULL,
	};
	/* Only the end of a step takes back what was read ahead in vain. */
	if (item->status || (layer != batch->layer && !item->seq->step_tokens))
		range->end_page = 0;
	return true;
}
