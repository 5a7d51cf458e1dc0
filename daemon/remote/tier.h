/*
 * tier.h - the inside of a remote tier.
 *
 * Reads, deletes and invalidations run on their callers' threads, each with a courier from a
 * small pool. The outbox and the keeper have a thread and a courier each.
 */
#ifndef KVP_DAEMON_REMOTE_TIER_H
#define KVP_DAEMON_REMOTE_TIER_H

#include "base/util.h"
#include "daemon/remote/courier.h"
#include "daemon/remote/keeper.h"
#include "daemon/remote/outbox.h"
#include "daemon/remote/spaces.h"
#include "daemon/tenant.h"

#define KVP_SECOND_NS UINT64_C(1000000000)
#define KVP_POOL_COURIERS 8

struct kvp_remote_counters {
	_Atomic uint64_t hits, misses, read_bytes;
	_Atomic uint64_t blocks_written, written_bytes, blocks_declined;
	_Atomic uint64_t checksum_errors, timeouts, errors;
};

struct kvp_remote {
	/* Constant. */
	struct kvp_tenant *tenant;
	uint64_t timeout_ns;
	int closing_fd; /* readable once nothing may wait for a server any more */
	struct kvp_greeting greeting;
	struct kvp_stripes stripes;
	struct kvp_nodes *nodes;
	struct kvp_spaces *spaces;
	struct kvp_keeper *keeper;
	struct kvp_outbox *outbox;

	pthread_mutex_t pool_lock; /* takes no other */
	pthread_cond_t courier_returned;
	struct kvp_courier *idle_couriers[KVP_POOL_COURIERS]; /* the latest to be used is last */
	uint32_t nr_idle_couriers;
	uint32_t nr_busy_couriers;

	struct kvp_remote_counters counters;
};

static inline void kvp_count(_Atomic uint64_t *counter, uint64_t amount)
{
	if (amount)
		atomic_fetch_add_explicit(counter, amount, memory_order_relaxed);
}

/* NULL if none comes free within the timeout. Giving back ignores NULL. */
struct kvp_courier *kvp_pool_take(struct kvp_remote *remote);
void kvp_pool_give(struct kvp_remote *remote, struct kvp_courier *courier);

/* Frees the idle couriers that are stale, or all. */
void kvp_pool_trim(struct kvp_remote *remote, bool all);

/* Settles the misses of a probe or a get. Returns whether it waited for a server. */
bool kvp_read_through(struct kvp_courier *courier, struct kvp_shared_space *space,
		      struct kvp_block_batch *batch);

#endif
