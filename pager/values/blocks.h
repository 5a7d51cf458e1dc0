/*
 * blocks.h - the state of the block interface.
 *
 * A batch is a job, which advances in short steps on its caller's thread or on a queue's
 * worker. A step drops the pager's lock to hash keys and to copy values, and returns
 * rather than wait. Invariants:
 *
 *  J1. A put takes effect in RAM and in the store in one hold of the lock, after its copy.
 *  J2. A read becomes a value in RAM only if nothing has ended its key since it was submitted.
 *  J3. A job that waits for memory holds none, and whatever is pinned is let go without it.
 */
#ifndef KVP_PAGER_VALUES_BLOCKS_H
#define KVP_PAGER_VALUES_BLOCKS_H

#include "pager/cache/cache.h"
#include "pager/values/heap.h"

#define KVP_MAX_BLOCK_WORKERS 4

struct kvp_values {
	/* See value.h and value_room.h. */
	struct kvp_heap heap;
	uint64_t idle_bytes;
	uint64_t pinned_bytes;
	struct kvp_list starved; /* jobs that wait for memory; only the first may take any */
	uint64_t nr_writes; /* behind */
	struct kvp_first_error failure; /* of one of those, for the next flush */
	uint32_t nr_claimants; /* threads that wait for a chunk to be unpinned; all jobs yield */
	bool is_hurried; /* the lock's holder must not become one */

	/* See errand.h. */
	struct kvp_list spare_errands;
	struct kvp_list errand_waiters; /* jobs */
	struct kvp_index promotions; /* the errands that may add a value to RAM */
	uint32_t nr_errands;
	uint32_t nr_spare_errands;
	uint32_t nr_overdue;

	/* See job.h. */
	struct kvp_list issuing; /* jobs with items yet to take effect, oldest first */
	uint64_t nr_tickets;
	uint64_t nr_jobs;

	/* See queue.c. */
	struct kvp_list queues;
	struct kvp_list runnable;
	pthread_cond_t work;
	pthread_t workers[KVP_MAX_BLOCK_WORKERS];
	uint32_t nr_workers;
	uint32_t nr_idle_workers;
	bool stopping;
};

static inline struct kvp_values *kvp_values_of(const struct kvp_pager *pager)
{
	return pager->cache->values;
}

/* Makes the state, and a cache, if there is none. May sleep. */
int kvp_values_start(struct kvp_pager *pager);

/* For a new queue of a client, whose owner counts the hits and puts of its batches itself. */
void kvp_block_queue_hush(struct kvp_block_queue *queue);

/* Frees the queues, which have no job under way, and ends the workers. May sleep. */
void kvp_queues_stop(struct kvp_pager *pager);

#endif
