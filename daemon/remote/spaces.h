/*
 * spaces.h - the namespaces that the tier knows, each with its epoch.
 *
 * Invariants:
 *  E1. The pager's namespace is invalidated and the epoch's number raised in one exclusive
 *      hold of the gate, and in that order, also on disk.
 *  E2. A block goes from a server into the pager only with the gate held shared, and only
 *      if its marker has the epoch's number.
 *  E3. A block goes from the pager to a server only if its marker has the number that the
 *      epoch had both before and after it was read.
 *
 * Lock order: settling, gate, the pager's. The table's lock takes no other. The gate is
 * never held while waiting for a server.
 */
#ifndef KVP_DAEMON_REMOTE_SPACES_H
#define KVP_DAEMON_REMOTE_SPACES_H

#include "base/list.h"
#include "daemon/remote/record.h"

/* So many are remembered and watched, beyond those in use. */
#define KVP_MAX_SPACES 1024

struct kvp_spaces;
struct kvp_tenant;

struct kvp_shared_space {
	/* Constant. */
	struct kvp_spaces *table;
	struct kvp_namespace *local; /* held */
	struct kvp_key scope;

	/* Under the table's lock. */
	struct kvp_list link;
	uint64_t refs;

	pthread_mutex_t settling; /* held while its owed markers are being replaced */
	pthread_rwlock_t gate;
	struct kvp_epoch epoch;
	_Atomic bool is_loaded;
	_Atomic bool is_pinned; /* forgetting it would lose something */
	_Atomic bool is_met; /* the servers have been asked for its epoch */
};

/* Without @disk_dir, epochs last as long as the process. */
struct kvp_spaces *kvp_spaces_create(struct kvp_tenant *tenant, const char *disk_dir);
void kvp_spaces_free(struct kvp_spaces *spaces);

/* Waits for no disk and no gate. NULL if the system refuses memory. */
struct kvp_shared_space *kvp_spaces_get(struct kvp_spaces *spaces, struct kvp_namespace *local);
void kvp_space_hold(struct kvp_shared_space *space);
void kvp_space_put(struct kvp_shared_space *space);

/* Gets up to KVP_MAX_SPACES of them, the latest to be used first. */
uint32_t kvp_spaces_get_all(struct kvp_spaces *spaces, struct kvp_shared_space **out);

struct kvp_epoch kvp_space_epoch(struct kvp_shared_space *space);

/* E2: holds the gate until kvp_space_leave(), if the epoch still has that number. */
bool kvp_space_enter(struct kvp_shared_space *space, uint64_t number);
void kvp_space_leave(struct kvp_shared_space *space);

/* Follows another daemon's invalidation, if @number is news. */
void kvp_space_adopt(struct kvp_shared_space *space, uint64_t number);

/* Begins an epoch after @seen_number, in which every stripe is owed. Only a disk can fail it. */
int kvp_space_invalidate(struct kvp_shared_space *space, uint64_t seen_number);

/* Keeps only the debts that @left has too, if the epoch still has its number. */
void kvp_space_repay(struct kvp_shared_space *space, const struct kvp_epoch *left);

#endif
