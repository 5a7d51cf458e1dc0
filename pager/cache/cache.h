/*
 * cache.h - the blocks in memory: prefix blocks and values, under one index.
 *
 * An entry is in use or idle. Idle ones live in the memory that sequences leave
 * free, and are evicted, the least likely to be reused first, before any page of
 * a sequence has to move. Invariants:
 *
 *  C1. An entry is ranked, or else among the spared, exactly while it is idle and indexed.
 *  C2. An entry that is not indexed is freed by its last user.
 *  C3. One that has yet to be written to the store is in use by its writer.
 *  C4. The index and the store are changed under the same hold of the pager's lock,
 *      so both see the puts, deletes and invalidations in the same order.
 */
#ifndef KVP_PAGER_CACHE_CACHE_H
#define KVP_PAGER_CACHE_CACHE_H

#include "blockstore/index.h"
#include "blockstore/reuse/ranking.h"
#include "blockstore/store/store.h"
#include "pager/budget.h"
#include "pager/client/standing.h"

struct kvp_namespace {
	/* Constant. */
	struct kvp_index_node node; /* its key is the digest of its description */
	struct kvp_pager *pager;
	struct kvp_space_id id;
	char id_text[2 * sizeof(struct kvp_space_id) + 1];

	struct kvp_list link;
	uint64_t refs; /* handles, sequences, batches and entries */
	_Atomic uint64_t generation; /* its invalidations so far; may be read without the lock */
	struct kvp_list entries; /* of this generation */
	uint64_t nr_foreign; /* those of other clients of the daemon that it has followed */
	uint32_t nr_invalidating; /* threads whose invalidation the daemon may not have yet */
	bool owes_tombstone; /* it was invalidated while the store was closed, and holds a ref */

	struct kvp_client_standing standing; /* the client's alone */
};

struct kvp_entry;

struct kvp_entry_ops {
	/* Optional. Its last user is leaving. Returns false if it cannot be kept. */
	bool (*rest)(struct kvp_pager *pager, struct kvp_entry *entry);
	/* Optional. It was idle, and has a user again. */
	void (*wake)(struct kvp_pager *pager, struct kvp_entry *entry);
	/* Frees it, and gives back what it was charged. */
	void (*destroy)(struct kvp_pager *pager, struct kvp_entry *entry);
};

struct kvp_entry {
	struct kvp_index_node node;
	struct kvp_rank rank;
	struct kvp_list link; /* its namespace's entries, or the stale ones */
	const struct kvp_entry_ops *ops;
	struct kvp_namespace *space;
	uint64_t generation;
	uint64_t len_bytes; /* what evicting it gives back */
	uint32_t users;
	bool indexed;
	bool is_spared;
	uint16_t spared_until_s; /* by the monotonic clock; it wraps */
};

struct kvp_backing;
struct kvp_values;
struct kvp_writer;

/* Made when it is first needed, so that a pager without namespaces pays nothing. */
struct kvp_cache {
	struct kvp_index index;
	struct kvp_index namespaces;
	struct kvp_list spaces;
	struct kvp_list stale; /* entries of former generations, which go first */
	struct kvp_list spared; /* idle entries that go last, oldest first, by rank.link */
	uint64_t spared_bytes; /* a part of idle_bytes */
	struct kvp_list resident; /* idle prefix blocks that hold frames, oldest first */
	struct kvp_learner *learner;
	struct kvp_ranking *ranking;
	uint64_t idle_bytes;
	uint64_t idle_page_bytes; /* the part of them that is committed pages */
	uint64_t carried_bytes; /* pages of blocks that only carriers use */
	uint64_t nr_writing; /* writes behind, whose end gives memory back and wakes sleepers */

	struct kvp_values *values; /* NULL until the block interface is used */
	struct kvp_writer *writer; /* NULL until a prefix goes to the backing */
	const struct kvp_backing *backing; /* constant */
	bool is_cut_off; /* the backing failed its latest request, and only another can tell more */
	uint64_t era; /* changes when the backing may lack what it had, or was sent */

	/* The store: see storage.h. */
	struct kvp_store *store;
	uint64_t store_memory_bytes;
	uint32_t nr_store_users;
	bool store_changing;
	bool resizing; /* a thread is in upkeep.c */
};

/* Makes pager->cache if there is none. May sleep. */
int kvp_cache_start(struct kvp_pager *pager);

/* For closing the pager: before its sequences are freed, which may sleep, and after. */
void kvp_cache_stop(struct kvp_pager *pager);
void kvp_cache_destroy(struct kvp_pager *pager);

/* ---- Entries ---- */

/* NULL if there is none, or it is stale. */
struct kvp_entry *kvp_cache_find(struct kvp_pager *pager, const struct kvp_key *key);

/*
 * Indexes an entry whose key, stamp, ops and length are set, in place of any with
 * that key. The caller is its first user. Never sleeps or fails.
 */
void kvp_cache_add(struct kvp_namespace *space, struct kvp_entry *entry);

/* Unindexes it, if it is indexed. If it is idle, it is freed. */
void kvp_cache_remove(struct kvp_pager *pager, struct kvp_entry *entry);

void kvp_entry_get(struct kvp_pager *pager, struct kvp_entry *entry);
void kvp_entry_put(struct kvp_pager *pager, struct kvp_entry *entry);
void kvp_entry_stamp(struct kvp_pager *pager, struct kvp_entry *entry, struct kvp_stamp stamp);

/*
 * Has other idle entries evicted before it, for at least @seconds. It holds nobody up: the
 * spared keep at most three quarters of the idle bytes, and beyond that the oldest are ranked.
 */
void kvp_entry_spare(struct kvp_pager *pager, struct kvp_entry *entry, uint16_t seconds);

/* Gives the key @stamp in every tier. Returns whether any has it. */
bool kvp_cache_touch(struct kvp_pager *pager, const struct kvp_key *key, struct kvp_stamp stamp);

/* Evicts the idle entry that is worth least. Returns whether there was one. */
bool kvp_cache_evict(struct kvp_pager *pager);

/* Unindexes every entry. */
void kvp_cache_clear(struct kvp_pager *pager);

/* ---- Namespaces ---- */

static inline struct kvp_namespace *kvp_namespace_get(struct kvp_namespace *space)
{
	space->refs++;
	return space;
}

void kvp_namespace_put(struct kvp_namespace *space);
void kvp_namespace_destroy(struct kvp_namespace *space);

/* Ends its generation in memory: its entries are stale, and its sequences cannot publish. */
void kvp_namespace_expire(struct kvp_namespace *space);

#endif
