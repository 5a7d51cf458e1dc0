/* ledger.c - keep a table's slots and entries in step as tokens come and go. */
#include "pager/ledger.h"

#include <string.h>

#include "pager/budget.h"
#include "pager/recall/twin.h"

/* Pages that share scales lie close together. */
#define RECENT_SCALES 8

struct kvp_scales *kvp_scales_create(struct kvp_pager *pager, uint32_t len_bytes)
{
	struct kvp_scales *scales = kvp_metadata_alloc(pager, len_bytes);

	if (scales)
		*scales = (struct kvp_scales){ .refs = 1, .len_bytes = len_bytes };
	return scales;
}

void kvp_scales_put(struct kvp_pager *pager, struct kvp_scales *scales)
{
	if (!scales || --scales->refs)
		return;
	if (scales->copy)
		pager->backend->ops->forget(pager->backend, scales->copy);
	kvp_metadata_free(pager, scales, scales->len_bytes);
}

void kvp_ledger_clear(struct kvp_table *table, uint32_t index)
{
	struct kvp_ledger *ledger = table->ledger;
	size_t column_bytes = kvp_page_tokens(table) * sizeof(uint32_t);
	uint32_t slot = index * kvp_page_tokens(table);

	ledger->extras[index] = (struct kvp_page_extra){ 0 };
	memset(ledger->positions + slot, 0xff, column_bytes);
	if (ledger->has_shifts)
		memset(ledger->shifts + slot, 0, column_bytes);
	memset(kvp_ledger_state(ledger, slot), 0, column_bytes * ledger->nr_words);
}

uint32_t kvp_ledger_find(const struct kvp_table *table, uint32_t position, uint32_t hint,
			 uint32_t stride)
{
	uint32_t nr_slots = kvp_ledger_slots(table);
	uint32_t slot = hint < nr_slots ? hint : nr_slots - stride + hint % stride;

	for (uint32_t nr_left = nr_slots / stride; nr_left; nr_left--) {
		if (table->ledger->positions[slot] == position)
			return slot;
		slot += (slot < stride ? nr_slots : 0) - stride;
	}
	return KVP_NO_TOKEN;
}

void kvp_ledger_append(struct kvp_table *table, uint32_t nr_tokens)
{
	struct kvp_ledger *ledger = table->ledger;

	for (uint32_t i = 0; i < nr_tokens; i++)
		ledger->positions[table->nr_slots + i] = table->nr_tokens + i;
	if (ledger->has_shifts)
		memset(ledger->shifts + table->nr_slots, 0, nr_tokens * sizeof(*ledger->shifts));
	memset(kvp_ledger_state(ledger, table->nr_slots), 0,
	       (size_t)nr_tokens * ledger->nr_words * sizeof(uint32_t));
	ledger->nr_tokens += nr_tokens;
}

static void *head_block(const struct kvp_ledger *ledger)
{
	return ledger->query_power ? ledger->query_power : ledger->head_state;
}

void kvp_ledger_share(struct kvp_table *table, const struct kvp_table *parent)
{
	struct kvp_ledger *ledger = table->ledger;
	size_t nr_slots = kvp_ledger_slots(parent);
	struct kvp_ledger own = *ledger;

	*ledger = *parent->ledger;
	ledger->extras = own.extras;
	ledger->positions = own.positions;
	ledger->shifts = own.shifts;
	ledger->state = own.state;
	ledger->query_power = own.query_power;
	ledger->head_state = own.head_state;
	kvp_scales_get(ledger->scales);
	memcpy(head_block(ledger), head_block(parent->ledger), own.head_bytes);
	if (!nr_slots)
		return;
	memcpy(own.positions, parent->ledger->positions, nr_slots * sizeof(uint32_t));
	if (own.has_shifts)
		memcpy(own.shifts, parent->ledger->shifts, nr_slots * sizeof(uint32_t));
	memcpy(own.state, parent->ledger->state, nr_slots * own.nr_words * sizeof(uint32_t));
	for (uint32_t i = 0; i < table->nr_pages; i++) {
		own.extras[i] = parent->ledger->extras[i];
		kvp_scales_get(own.extras[i].scales);
	}
}

void kvp_ledger_truncate(struct kvp_table *table, uint32_t nr_tokens)
{
	struct kvp_ledger *ledger = table->ledger;

	for (uint32_t i = 0; i < table->nr_pages; i++) {
		uint32_t *positions = ledger->positions + (size_t)i * kvp_page_tokens(table);
		uint16_t *count = &table->refs[i].nr_tokens;

		for (; *count && (positions[*count - 1] & ~KVP_HOLE) >= nr_tokens; --*count) {
			if (positions[*count - 1] & KVP_HOLE)
				ledger->extras[i].nr_holes--;
			else
				ledger->nr_tokens--;
			positions[*count - 1] = KVP_NO_TOKEN;
			kvp_entry_touch(table, i);
		}
	}
	ledger->observed_end = kvp_min(ledger->observed_end, nr_tokens);
	ledger->fitted_at = kvp_min(ledger->fitted_at, nr_tokens);
	if (!nr_tokens) {
		kvp_scales_put(table->seq->pager, ledger->scales);
		ledger->scales = NULL;
		memset(head_block(ledger), 0, ledger->head_bytes);
		ledger->spread = (struct kvp_spread){ 0 };
		ledger->settled = ledger->awaits_sample = false;
		ledger->nr_power_samples = ledger->nr_observed = ledger->rule = 0;
	}
	kvp_ledger_tidy(table);
}

void kvp_ledger_count_scales(struct kvp_table *table)
{
	struct kvp_ledger *ledger = table->ledger;
	const struct kvp_scales *recent[RECENT_SCALES] = { 0 };
	uint32_t nr_seen = 0;

	ledger->scales_bytes = ledger->scales ? kvp_metadata_cost(ledger->scales->len_bytes) : 0;
	for (uint32_t i = 0; i < table->nr_pages; i++) {
		const struct kvp_scales *scales = ledger->extras[i].scales;
		bool seen = !scales || scales == ledger->scales;

		for (size_t k = 0; !seen && k < RECENT_SCALES; k++)
			seen = recent[k] == scales;
		if (seen)
			continue;
		recent[nr_seen++ % RECENT_SCALES] = scales;
		ledger->scales_bytes += kvp_metadata_cost(scales->len_bytes);
	}
}

/* The fresh page with the most room at its end goes last, unless the archive shares one. */
static void choose_tail(struct kvp_table *table)
{
	uint32_t page_tokens = kvp_page_tokens(table), last = table->nr_pages - 1;
	uint32_t tail = last, fill = page_tokens;

	for (uint32_t i = table->nr_pages; i--;) {
		bool is_twin = kvp_is_twin_tail(table, i);

		if (is_twin || (kvp_ledger_is_fresh(table, i) && table->refs[i].nr_tokens < fill)) {
			tail = i;
			fill = table->refs[i].nr_tokens;
		}
		if (is_twin)
			break;
	}
	kvp_table_swap(table, tail, last);
	table->nr_slots = last * page_tokens + fill;
}

static bool is_wanted(const struct kvp_table *table, uint32_t index)
{
	if (table->ledger->extras[index].owner_bits & KVP_PAGE_SHADOW)
		return table->refs[index].nr_tokens;
	return kvp_ledger_live(table, index);
}

void kvp_ledger_tidy(struct kvp_table *table)
{
	uint32_t nr_pages = 0;

	for (uint32_t i = 0; i < table->nr_pages; i++) {
		if (table->pages[i] && !is_wanted(table, i))
			kvp_table_vacate(table, i);
		if (table->pages[i])
			kvp_table_move(table, nr_pages++, i);
	}
	table->nr_pages = nr_pages;
	table->nr_slots = 0;
	if (nr_pages)
		choose_tail(table);
	kvp_ledger_count_scales(table);
	kvp_table_reindex(table);
}
