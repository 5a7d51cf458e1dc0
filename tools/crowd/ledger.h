/*
 * ledger.h - which versions of a thread's own mutable keys a get may still give.
 *
 * Each put or delete of a key takes its next version. An era is a time in which the daemon
 * cannot have crashed. Within one, a get gives nothing older than the latest write that was
 * answered. Across eras it gives nothing older than the latest that was flushed.
 *
 * A ledger outlives its process, which may be killed between any two stores. Their order
 * keeps it from ever promising more than the daemon has.
 */
#ifndef KVP_TOOLS_CROWD_LEDGER_H
#define KVP_TOOLS_CROWD_LEDGER_H

#include <stdbool.h>
#include <stdint.h>

#define KVP_LEDGER_KEYS 16
#define KVP_LEDGER_ORPHANS 4
/* The daemon may be crashing now. */
#define KVP_NO_ERA 0

/* Starts zeroed. Versions start at 1. */
struct kvp_ledger {
	struct kvp_ledger_entry {
		_Atomic uint64_t issued;
		_Atomic uint64_t answered, era;
		_Atomic uint64_t unflushed; /* answered to this pager, and not reported lost */
		_Atomic uint64_t durable;
		/* Unanswered when their pager ended, so they may come after its successor's. */
		struct kvp_orphans {
			_Atomic uint64_t first, last;
		} orphans[KVP_LEDGER_ORPHANS];
		_Atomic uint64_t nr_orphans;
	} entries[KVP_LEDGER_KEYS];
};

/* For a new pager, whose flushes do not vouch for what its predecessor was told. */
void kvp_ledger_inherit(struct kvp_ledger *ledger);

/* Before a write, and once it has been answered. @era is from before it. */
uint64_t kvp_ledger_issue(struct kvp_ledger *ledger, uint32_t key);
void kvp_ledger_answered(struct kvp_ledger *ledger, uint32_t key, uint64_t era);

void kvp_ledger_flushed(struct kvp_ledger *ledger, bool succeeded);

/* After an invalidation of all the keys has succeeded. */
void kvp_ledger_invalidated(struct kvp_ledger *ledger);

/* What is wrong with a get's having given @version, or NULL. @era is from after it. */
const char *kvp_ledger_judge(const struct kvp_ledger *ledger, uint32_t key, uint64_t version,
			     uint64_t era);

#endif
