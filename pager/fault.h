/* fault.h - bring one entry's page in. */
#ifndef KVP_PAGER_FAULT_H
#define KVP_PAGER_FAULT_H

#include "pager/table.h"

/*
 * These map an unmapped entry, and queue a read if its page has no frame.
 * kvp_transfers_start() submits it, so that neighbours can be queued first.
 */

/* Returns false, and does nothing, if no frame is to spare. */
bool kvp_fault_ahead(struct kvp_table *table, uint32_t index, enum kvp_entry_state state);

/* Maps into the window, unless it is mapped already. Sleeps only if no frame is free. */
int kvp_fault_start(struct kvp_table *table, uint32_t index);

/* Where the entry's page is, or is on its way to. */
enum kvp_tier kvp_entry_tier(const struct kvp_table *table, uint32_t index);

/* Whether a mapped entry's bytes are there. */
static inline bool kvp_fault_is_done(const struct kvp_table *table, uint32_t index)
{
	return kvp_frame_is_readable(table->pages[index]->frame);
}

/*
 * Sleeps until a mapped entry can be read or, with @to_write, written. If its
 * read failed, the entry is unmapped and the error says so.
 */
int kvp_fault_wait(struct kvp_table *table, uint32_t index, bool to_write);

#endif
