/* ledger.c - which versions of a thread's own mutable keys a get may still give. */
#include "tools/crowd/ledger.h"

#include <stddef.h>

void kvp_ledger_inherit(struct kvp_ledger *ledger)
{
	for (uint32_t key = 0; key < KVP_LEDGER_KEYS; key++) {
		struct kvp_ledger_entry *entry = &ledger->entries[key];
		struct kvp_orphans *orphans =
			&entry->orphans[entry->nr_orphans % KVP_LEDGER_ORPHANS];

		entry->unflushed = 0;
		if (entry->answered == entry->issued)
			continue;
		orphans->first = entry->answered + 1;
		orphans->last = entry->issued;
		entry->nr_orphans++;
	}
}

uint64_t kvp_ledger_issue(struct kvp_ledger *ledger, uint32_t key)
{
	return ++ledger->entries[key].issued;
}

void kvp_ledger_answered(struct kvp_ledger *ledger, uint32_t key, uint64_t era)
{
	struct kvp_ledger_entry *entry = &ledger->entries[key];

	entry->era = KVP_NO_ERA;
	entry->answered = entry->unflushed = entry->issued;
	entry->era = era;
}

void kvp_ledger_flushed(struct kvp_ledger *ledger, bool succeeded)
{
	for (uint32_t key = 0; key < KVP_LEDGER_KEYS; key++) {
		struct kvp_ledger_entry *entry = &ledger->entries[key];

		if (succeeded && entry->unflushed)
			entry->durable = entry->unflushed;
		entry->unflushed = 0;
	}
}

void kvp_ledger_invalidated(struct kvp_ledger *ledger)
{
	for (uint32_t key = 0; key < KVP_LEDGER_KEYS; key++) {
		struct kvp_ledger_entry *entry = &ledger->entries[key];

		entry->unflushed = 0;
		entry->durable = entry->issued + 1;
	}
}

const char *kvp_ledger_judge(const struct kvp_ledger *ledger, uint32_t key, uint64_t version,
			     uint64_t era)
{
	const struct kvp_ledger_entry *entry = &ledger->entries[key];

	if (!version || version > entry->issued)
		return "which was never put";
	for (uint32_t i = 0; i < KVP_LEDGER_ORPHANS; i++)
		if (version >= entry->orphans[i].first && version <= entry->orphans[i].last)
			return NULL;
	if (version < entry->durable)
		return "whose end had been made durable";
	if (version < entry->answered && era != KVP_NO_ERA && era == entry->era)
		return "which had been replaced or deleted";
	return NULL;
}
