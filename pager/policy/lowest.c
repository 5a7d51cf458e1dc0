/* lowest.c - evict the tokens with the lowest scores, head by head or across a layer. */
#include <assert.h>
#include <math.h>
#include <wchar.h>

#include "pager/policy/parts.h"

static_assert(sizeof(wchar_t) == sizeof(int32_t), "wmemchr() is a fast search for a word");

/* One head's tokens that may go. */
struct sheet {
	uint64_t *picks;
	float *scores;
	uint32_t nr_picks;
	uint32_t nr_kept; /* of them, once that is decided */
};

struct rule {
	struct kvp_pass *pass;
	uint32_t budget; /* for each head of this layer */
	uint32_t first; /* the positions in [first, end) are not protected */
	uint32_t end;
};

/* Over neighbouring positions. Those that are gone or in the window count as 0. */
static void pool_scores(const struct kvp_spec *spec, struct sheet *sheet, float *raw)
{
	uint32_t reach = spec->width / 2, first = 0, end = 0;

	memcpy(raw, sheet->scores, sheet->nr_picks * sizeof(*raw));
	for (uint32_t i = 0; i < sheet->nr_picks; i++) {
		uint32_t position = kvp_pick_position(sheet->picks[i]);
		float sum = 0, max = raw[i];

		while (kvp_pick_position(sheet->picks[first]) + reach < position)
			first++;
		while (end < sheet->nr_picks &&
		       kvp_pick_position(sheet->picks[end]) <= position + reach)
			end++;
		for (uint32_t k = first; k < end; k++) {
			sum += raw[k];
			max = raw[k] > max ? raw[k] : max;
		}
		sheet->scores[i] = spec->pool == KVP_POOL_MAX ? max : sum / (float)spec->width;
	}
}

/* @sheet has its arrays. */
static void fill_sheet(const struct rule *rule, const struct kvp_table *table, struct sheet *sheet)
{
	const struct kvp_spec *spec = rule->pass->spec;
	bool in_order = spec->width > 1 || spec->preset->scores_by_layer;
	uint32_t nr_picks = in_order ? kvp_pass_list(rule->pass, table, sheet->picks) :
				       kvp_pick_all(table, sheet->picks);
	uint32_t nr_sinks = 0, nr_eligible = 0;

	/* Sinks are neighbours too, so in order they stay until the scores are pooled. */
	for (uint32_t i = 0; i < nr_picks; i++) {
		uint32_t position = kvp_pick_position(sheet->picks[i]);

		sheet->picks[nr_eligible] = sheet->picks[i];
		nr_eligible += position < rule->end && (in_order || position >= rule->first);
	}
	sheet->nr_picks = nr_eligible;
	for (uint32_t i = 0; i < nr_eligible; i++)
		sheet->scores[i] = kvp_policy_score(table, kvp_pick_slot(sheet->picks[i]));
	if (spec->width > 1)
		pool_scores(spec, sheet, (void *)rule->pass->workspace->keys);
	while (nr_sinks < nr_eligible && kvp_pick_position(sheet->picks[nr_sinks]) < rule->first)
		nr_sinks++;
	*sheet = (struct sheet){ sheet->picks + nr_sinks, sheet->scores + nr_sinks,
				 nr_eligible - nr_sinks, 0 };
}

static uint64_t key_at(const struct sheet *sheet, uint32_t i)
{
	return kvp_rank_key(sheet->scores[i], kvp_pick_position(sheet->picks[i]));
}

static void evict_from(struct kvp_pass *pass, struct kvp_table *table, const struct sheet *sheet)
{
	uint64_t *keys = pass->workspace->keys, highest;

	if (sheet->nr_kept >= sheet->nr_picks)
		return;
	for (uint32_t i = 0; i < sheet->nr_picks; i++)
		keys[i] = key_at(sheet, i);
	highest = kvp_select(keys, sheet->nr_picks, sheet->nr_picks - sheet->nr_kept - 1);
	for (uint32_t i = 0; i < sheet->nr_picks; i++)
		if (key_at(sheet, i) <= highest)
			kvp_pass_evict(pass, table, kvp_pick_slot(sheet->picks[i]));
}

/* How many go from a head that is @excess over its budget. */
static uint32_t batch_of(const struct rule *rule, uint32_t excess)
{
	const struct kvp_spec *spec = rule->pass->spec;
	uint32_t nr_free =
		kvp_excess(rule->budget, spec->sinks + kvp_spec_recent(spec, rule->budget));

	if (spec->drop)
		return kvp_round_up(excess, kvp_max((uint64_t)(spec->drop * rule->budget), 1));
	if (rule->pass->history->span_tokens < spec->window)
		return kvp_max(excess, kvp_min(spec->stride, nr_free / 4));
	return excess;
}

/* The same as going by a sheet, for the usual step: one token goes, by a plain score or by age. */
KVP_WIDE_LOOPS static void evict_one(const struct rule *rule, struct kvp_table *table)
{
	const int32_t *positions = (const int32_t *)table->ledger->positions;
	const float *scores = table->ledger->state;
	int32_t *restrict orders = (void *)rule->pass->workspace->keys;
	int32_t first = (int32_t)rule->first, end = (int32_t)rule->end, lowest = INT32_MAX;
	size_t nr_slots = table->nr_slots, victim = nr_slots;

	if (rule->pass->spec->scorer)
		for (size_t slot = 0; slot < nr_slots; slot++)
			orders[slot] = (int32_t)(kvp_float_order(scores[slot]) ^ 1u << 31);
	else
		memcpy(orders, positions, nr_slots * sizeof(*orders));
	for (size_t slot = 0; slot < nr_slots; slot++) {
		int eligible = (positions[slot] >= first) & (positions[slot] < end);
		int32_t order = (int32_t)kvp_choose(eligible, orders[slot], INT32_MAX);

		orders[slot] = order;
		lowest = order < lowest ? order : lowest;
	}
	if (lowest == INT32_MAX)
		return;
	for (const wchar_t *at = (wchar_t *)orders;
	     (at = wmemchr(at, lowest, (wchar_t *)orders + nr_slots - at)); at++)
		if (victim == nr_slots || positions[at - (wchar_t *)orders] < positions[victim])
			victim = at - (wchar_t *)orders;
	kvp_pass_evict(rule->pass, table, victim);
}

static void evict_head(const struct rule *rule, struct kvp_table *table)
{
	struct sheet sheet = { rule->pass->workspace->picks, rule->pass->workspace->scores, 0, 0 };
	uint32_t excess = kvp_excess(table->ledger->nr_tokens, rule->budget);
	const struct kvp_spec *spec = rule->pass->spec;

	if (!excess)
		return;
	if (batch_of(rule, excess) == 1 && spec->width == 1 &&
	    !(spec->scorer && spec->scorer->score)) {
		evict_one(rule, table);
		return;
	}
	fill_sheet(rule, table, &sheet);
	sheet.nr_kept = kvp_excess(sheet.nr_picks, batch_of(rule, excess));
	evict_from(rule->pass, table, &sheet);
}

/* The heads have always evicted together, so they hold the same positions. */
static void add_up_heads(struct sheet *sheets, uint32_t nr_sheets)
{
	for (uint32_t head = 1; head < nr_sheets; head++)
		for (uint32_t i = 0; i < kvp_min(sheets->nr_picks, sheets[head].nr_picks); i++)
			sheets->scores[i] += sheets[head].scores[i];
	for (uint32_t head = 1; head < nr_sheets; head++)
		if (sheets[head].nr_picks == sheets->nr_picks)
			sheets[head].scores = sheets->scores;
}

/* Ada-KV: a head's share of the layer's best scores, drawn towards an even one by alpha. */
static void share_among_heads(const struct kvp_pass *pass, struct sheet *sheets, uint32_t nr_sheets,
			      uint64_t nr_kept)
{
	double alpha = pass->spec->alpha, even = floor(alpha * (double)nr_kept / nr_sheets);
	uint64_t *keys = pass->workspace->keys, nr_keys = 0, lowest, total = 0;

	for (uint32_t head = 0; head < nr_sheets; head++)
		for (uint32_t i = 0; i < sheets[head].nr_picks; i++)
			keys[nr_keys++] = key_at(&sheets[head], i);
	lowest = nr_kept ? kvp_select(keys, nr_keys, nr_keys - nr_kept) : UINT64_MAX;
	for (struct sheet *sheet = sheets; sheet < sheets + nr_sheets; sheet++) {
		uint32_t nr_best = 0;

		for (uint32_t i = 0; i < sheet->nr_picks; i++)
			nr_best += key_at(sheet, i) >= lowest;
		sheet->nr_kept =
			kvp_min((uint64_t)nearbyint((1 - alpha) * nr_best + even), sheet->nr_picks);
		total += sheet->nr_kept;
	}
	/* Rounding and ties can overshoot, and a budget must hold. */
	for (; total > nr_kept; total--) {
		struct sheet *largest = sheets;

		for (struct sheet *sheet = sheets; sheet < sheets + nr_sheets; sheet++)
			largest = sheet->nr_kept > largest->nr_kept ? sheet : largest;
		largest->nr_kept--;
	}
}

static void evict_layer(const struct rule *rule, struct kvp_table *tables, uint32_t nr_tables)
{
	struct kvp_pass *pass = rule->pass;
	struct sheet sheets[KVP_MAX_HEADS];
	uint64_t nr_held = 0, nr_eligible = 0, nr_going, at = 0;

	for (uint32_t head = 0; head < nr_tables; head++)
		nr_held += tables[head].ledger->nr_tokens;
	nr_going = kvp_excess(nr_held, (uint64_t)rule->budget * nr_tables);
	if (!nr_going || !nr_tables)
		return;
	nr_going = kvp_max(nr_going, (uint64_t)batch_of(rule, 1) * nr_tables);
	for (uint32_t head = 0; head < nr_tables; head++) {
		sheets[head] = (struct sheet){ pass->workspace->picks + at,
					       pass->workspace->scores + at, 0, 0 };
		fill_sheet(rule, &tables[head], &sheets[head]);
		sheets[head].nr_kept =
			kvp_excess(sheets[head].nr_picks, kvp_div_up(nr_going, nr_tables));
		nr_eligible += sheets[head].nr_picks;
		at += tables[head].nr_slots;
	}
	if (pass->spec->preset->scores_by_layer)
		add_up_heads(sheets, nr_tables);
	else
		share_among_heads(pass, sheets, nr_tables, kvp_excess(nr_eligible, nr_going));
	for (uint32_t head = 0; head < nr_tables; head++)
		evict_from(pass, &tables[head], &sheets[head]);
}

void kvp_evict_lowest(struct kvp_pass *pass, struct kvp_table *tables, uint32_t nr_tables)
{
	struct rule rule = { pass, kvp_layer_budget(pass, tables->ledger->layer), pass->spec->sinks,
			     0 };

	rule.end = kvp_excess(pass->seq->nr_tokens, kvp_spec_recent(pass->spec, rule.budget));
	if (kvp_spec_spans_layer(pass->spec))
		evict_layer(&rule, tables, nr_tables);
	else
		for (uint32_t head = 0; head < nr_tables; head++)
			evict_head(&rule, &tables[head]);
}

/* Quest attends to all but the newest page through the archive. */
void kvp_evict_full_pages(struct kvp_pass *pass, struct kvp_table *tables, uint32_t nr_tables)
{
	uint32_t end = tables->nr_tokens - tables->nr_tokens % kvp_page_tokens(tables);

	for (struct kvp_table *table = tables; table < tables + nr_tables; table++)
		for (uint32_t slot = 0; slot < table->nr_slots; slot++)
			if (table->ledger->positions[slot] < end)
				kvp_pass_evict(pass, table, slot);
}
