/*
 * twin.h - pages that a hot table shares with its own archive.
 *
 * A step that starts on a page boundary, or on a last page that is a twin, writes its tokens once.
 * The archive names the hot table's pages without mapping them, and takes each over when the
 * policy lets go of it. Any other step, as after a truncation, writes to both tables.
 *
 * These need the lock, unless they only look. All read the ledger, so no other thread may have
 * the turn.
 */
#ifndef KVP_PAGER_RECALL_TWIN_H
#define KVP_PAGER_RECALL_TWIN_H

#include "pager/recall/recall.h"

/* These two take any table. The entry of its archive that has the same page, or KVP_NO_PAGE. */
uint32_t kvp_twin_of(const struct kvp_table *table, uint32_t index);
/* Between steps: whether the next one would write its tokens once. */
bool kvp_next_step_twins(const struct kvp_table *table);

/* Whether the entry is the twin of its archive's last page, and that has room left. */
bool kvp_is_twin_tail(const struct kvp_table *table, uint32_t index);

/* The sequences that have the entry's page. One whose archive alone has it counts as half. */
static inline uint32_t kvp_entry_sharers(const struct kvp_table *table, uint32_t index)
{
	uint32_t refs = table->pages[index]->refs;

	return kvp_twin_of(table, index) == KVP_NO_PAGE ? refs : kvp_div_up(refs, 2);
}

/*
 * Tokens are being appended to the hot entry @index, whose page may be new, or a copy.
 * Unmaps the archive's entry, which leaves its queued reads in the arena's fence.
 */
void kvp_twin_follow(struct kvp_table *hot, uint32_t index);

/* The hot entry @index is about to be vacated. */
void kvp_twin_hand_over(struct kvp_table *hot, uint32_t index);

/* A compression leaves last pages that are twins as they are. */
void kvp_twin_freeze_tails(struct kvp_seq *seq, bool frozen);

#endif
