/* pass.c - what every rule does with a table. */
#include "pager/policy/parts.h"
#include "pager/recall/recall.h"

/* Up to so many evictions, a sweep for each is cheaper than sorting the table once. */
#define MAX_SWEEPS 4

uint32_t kvp_pass_list(const struct kvp_pass *pass, const struct kvp_table *table, uint64_t *picks)
{
	uint32_t nr_picks = kvp_pick_all(table, picks);

	kvp_sort(picks, pass->workspace->keys, nr_picks);
	return nr_picks;
}

/* A token moves up by as many positions as have been evicted after it. */
static void shift_to_ranks(const struct kvp_pass *pass, struct kvp_table *table)
{
	const struct kvp_ledger *ledger = table->ledger;
	const uint64_t *picks = pass->workspace->picks;
	uint32_t nr_picks = kvp_pass_list(pass, table, pass->workspace->picks);
	uint32_t page_tokens = kvp_page_tokens(table);

	for (uint32_t i = 0; i < nr_picks; i++)
		ledger->shifts[kvp_pick_slot(picks[i])] =
			table->nr_tokens - nr_picks + i - kvp_pick_position(picks[i]);
	/* A hole takes the next token's, so that shifts never rise within a page. */
	for (uint32_t first = 0; first < table->nr_slots; first += page_tokens)
		for (uint32_t slot = first + page_tokens, shift = 0; slot-- > first;
		     ledger->shifts[slot] = shift)
			shift = ledger->positions[slot] & KVP_HOLE ? shift : ledger->shifts[slot];
	kvp_ledger_touch(table, 0, table->nr_pages);
}

void kvp_pass_settle_shifts(const struct kvp_pass *pass, struct kvp_table *table)
{
	if (table->ledger->nr_sweeps > MAX_SWEEPS)
		shift_to_ranks(pass, table);
	table->ledger->nr_sweeps = 0;
}

KVP_WIDE_LOOPS static void shift_past(struct kvp_table *table, uint32_t evicted)
{
	const uint32_t *restrict positions = table->ledger->positions;
	uint32_t *restrict shifts = table->ledger->shifts;

	for (size_t slot = 0, nr_slots = table->nr_slots; slot < nr_slots; slot++)
		shifts[slot] += (int32_t)(positions[slot] & ~KVP_HOLE) < (int32_t)evicted;
	kvp_ledger_touch(table, 0, table->nr_pages);
}

void kvp_pass_evict(struct kvp_pass *pass, struct kvp_table *table, uint32_t slot)
{
	struct kvp_history *history = pass->history;

	history->lowest_evicted = kvp_min(history->lowest_evicted, table->ledger->positions[slot]);
	history->evicted_at = pass->seq->nr_tokens;
	pass->nr_evicted++;
	if (pass->seq->recall)
		pass->seq->recall->is_active = true;
	if (table->ledger->has_shifts && table->ledger->nr_sweeps <= MAX_SWEEPS &&
	    ++table->ledger->nr_sweeps <= MAX_SWEEPS)
		shift_past(table, table->ledger->positions[slot]);
	kvp_ledger_punch(table, slot);
}

uint8_t *kvp_pass_wishes(const struct kvp_pass *pass, const struct kvp_table *table)
{
	return memset(pass->workspace->wishes, 0, kvp_ledger_slots(table));
}
