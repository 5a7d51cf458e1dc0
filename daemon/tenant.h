/*
 * tenant.h - one tenant's cache, as both protocols reach it.
 *
 * A tenant has a pager and a store of its own, whose budgets are its quotas. So it shares no
 * index, lock, queue, history or byte of memory with another, and cannot evict for one.
 * Any thread may call anything between opening and closing.
 */
#ifndef KVP_DAEMON_TENANT_H
#define KVP_DAEMON_TENANT_H

#include "blockstore/key.h"
#include "daemon/latency.h"
#include "daemon/remote/remote.h"
#include "pager/values/loan.h"

#define KVP_TENANT_MIN_RAM_BYTES (16u << 20)

enum kvp_cache_tier {
	KVP_CACHE_RAM,
	KVP_CACHE_DISK,
	KVP_CACHE_REMOTE,
	KVP_NR_CACHE_TIERS
};

/* enum kvp_block_op, less one. */
#define KVP_NR_BLOCK_OPS 4

struct kvp_tenant_config {
	const char *name; /* any text */
	uint64_t ram_bytes;
	const char *disk_dir; /* its own; NULL for none */
	uint64_t disk_bytes; /* all for its store. 0: as for kvp_config.store_bytes */
	const char *replacement;
	const char *io_engine;
	const struct kvp_remote_config *remote; /* NULL for none */
};

struct kvp_tenant_counters {
	/* Of whole batches, by the slowest tier that each waited for. */
	struct kvp_latency latency[KVP_NR_BLOCK_OPS][KVP_NR_CACHE_TIERS];
	_Atomic uint64_t blocks[KVP_NR_BLOCK_OPS];
	_Atomic uint64_t failed_blocks[KVP_NR_BLOCK_OPS]; /* missed or declined */
	_Atomic uint64_t value_bytes[KVP_NR_BLOCK_OPS]; /* got or put */
	_Atomic uint64_t buffer_bytes; /* now */
	_Atomic uint64_t buffers_refused;
};

struct kvp_tenant {
	/* Constant. */
	char *name;
	struct kvp_pager *pager; /* for its figures; all else goes through the calls below */
	struct kvp_remote *remote; /* or NULL */

	_Atomic uint64_t ram_bytes;
	struct kvp_tenant_counters counters;
};

/* Opens its store too. Closing flushes, needs all connections gone, and returns the error. */
int kvp_tenant_open(const struct kvp_tenant_config *config, struct kvp_tenant **out);
int kvp_tenant_close(struct kvp_tenant *tenant);

/* As kvp_pager_set_budget(). */
int kvp_tenant_set_ram(struct kvp_tenant *tenant, uint64_t ram_bytes);

/* The namespace that a client's pager knows by @key and @id. kvp_namespace_close() ends it. */
int kvp_tenant_namespace(struct kvp_tenant *tenant, const struct kvp_key *key,
			 const struct kvp_space_id *id, struct kvp_namespace **out);

/* As kvp_blocks_run(), but it counts, and takes chains through the remote tier. */
int kvp_tenant_run(struct kvp_tenant *tenant, struct kvp_block_batch *batch);

/* As kvp_loans_take(), but it counts, and also stops at what the remote tier may have. */
uint32_t kvp_tenant_borrow(struct kvp_tenant *tenant, struct kvp_block_batch *batch,
			   uint64_t max_bytes, struct kvp_value **loans);

/* Counts the first @nr_items of a batch that ran some other way, from @began_ns until now. */
void kvp_tenant_count(struct kvp_tenant *tenant, const struct kvp_block_batch *batch,
		      uint32_t nr_items, enum kvp_cache_tier tier, uint64_t began_ns);

/* Both wait for the disk and the remote tier. Only the disk can make a flush fail. */
int kvp_tenant_flush(struct kvp_tenant *tenant);
int kvp_tenant_invalidate(struct kvp_tenant *tenant, struct kvp_namespace *space);

/*
 * A connection's buffers are part of the RAM quota. This evicts for them, and may wait for
 * values to be written. -ENOMEM if together they would pass kvp_tenant_buffer_limit().
 */
int kvp_tenant_charge(struct kvp_tenant *tenant, uint64_t len_bytes);
void kvp_tenant_uncharge(struct kvp_tenant *tenant, uint64_t len_bytes);
uint64_t kvp_tenant_buffer_limit(const struct kvp_tenant *tenant);

/* A value passes through a buffer whole, so a small quota lowers KVP_MAX_VALUE_BYTES. */
uint64_t kvp_tenant_value_limit(const struct kvp_tenant *tenant);

#endif
