/* pass.c - what every rule does with a table. */
#include "pager/policy/parts.h"

uint32_t kvp_pass_list(const struct kvp_pass *pass, const struct kvp_table *table, uint64_t *picks)
{
	uint32_t nr_picks = kvp_pick_all(table, picks);

	kvp_sort(picks, pass->workspace->keys, nr_picks);
	return nr_picks;
}

void kvp_pass_evict(struct kvp_pass *pass, struct kvp_table *table, uint32_t slot)
{
	struct kvp_history *history = pass->history;

	history->lowest_evicted = kvp_min(history->lowest_evicted, table->ledger->positions[slot]);
	history->evicted_at = pass->seq->nr_tokens;
	pass->nr_evicted++;
	kvp_ledger_punch(table, slot);
}

uint8_t *kvp_pass_wishes(const struct kvp_pass *pass, const struct kvp_table *table)
{
	return memset(pass->workspace->wishes, 0, kvp_ledger_slots(table));
}
