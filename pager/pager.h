/*
 * pager.h - the state of one pager.
 *
 * Locks, outermost first:
 *  1. A sequence's turn (seq->busy), held for a whole call.
 *  2. pager->lock: descriptors, frames, queues, counters and table entries. It
 *     never spans I/O, a kernel, a wait for a fence or a caller's callback.
 *  3. The queues of the I/O engine and the movers, and the backend's and the store's own locks.
 *
 * Internal functions are called with pager->lock held unless they say
 * otherwise. Those that "may sleep" drop it meanwhile.
 */
#ifndef KVP_PAGER_PAGER_H
#define KVP_PAGER_PAGER_H

#include <errno.h>
#include <sys/types.h>

#include "base/error.h"
#include "blockstore/slots.h"
#include "blockstore/swap.h"
#include "pager/cache/config.h"
#include "pager/dma.h"
#include "pager/kvpager.h"
#include "pager/pool.h"

/* How the budget is divided.  */
struct kvp_plan {
	uint64_t window_bytes; /* frames that only streaming may use; 0 without a lower tier */
	uint64_t scratch_bytes; /* for attention in progress */
	uint64_t transfer_bytes; /* for swap requests in progress */
	uint64_t slack_bytes; /* an arena for each class, which may be nearly empty */
	uint64_t headroom_bytes; /* no arena takes it: metadata grows here while mappings hold them
				    all */
	uint64_t reserve_bytes; /* lets lossy pages be rewritten before the old ones are freed */
	uint64_t host_scratch_bytes; /* of RAM beside a device, if anything may ask for it */
	uint64_t dma_bytes; /* of RAM, for what policies exchange with a device */
	uint32_t smallest_frame_bytes;
	uint32_t largest_frame_bytes;
	uint32_t cluster_bytes; /* the most that one request moves */
	uint32_t max_transfers; /* in each direction */
};

struct kvp_pager {
	/* Constant. */
	struct kvp_backend *backend;
	const struct kvp_kernel *host_kernel; /* the backend's, or the CPU's best beside a device */
	struct kvp_workers *workers;
	struct kvp_swap *swap; /* NULL without a disk tier */
	struct kvp_host_tier *host; /* NULL without a device */
	uint32_t nr_threads;
	pid_t pid;
	void (*log)(void *context, enum kvp_log_level level, const char *message);
	void *log_context;
	pthread_t reclaimer;
	struct kvp_cache_config cache_config;
	struct kvp_client *client; /* NULL without a daemon */
	bool spills; /* pages that leave their frames have a tier to go to */

	_Atomic uint32_t nr_entering; /* callers that wait for the lock */

	pthread_mutex_t lock; /* all that follows */
	pthread_cond_t progress; /* I/O ended, or a claim, a turn or scratch was released */
	pthread_cond_t reclaimer_wanted;
	struct kvp_list models;
	struct kvp_list sequences;
	struct kvp_list scorers;
	struct kvp_cache *cache; /* NULL until it is used */
	uint32_t nr_lossy; /* sequences */
	bool closing;
	struct kvp_stats stats; /* the counters and peaks; gauges are filled in on request */

	/* The budget of the top tier, which is RAM or the device: see budget.h. */
	uint64_t budget_bytes;
	uint64_t former_budget_bytes; /* while it is being changed; else 0 */
	struct kvp_plan plan;
	struct kvp_pool pool;
	uint64_t metadata_bytes;
	uint64_t scratch_bytes;
	uint64_t transfer_bytes;
	uint64_t cache_bytes; /* see cache/share.h */

	uint64_t dma_bytes; /* in use of plan.dma_bytes */
	struct kvp_dma_heap dma;

	/* Sums of frame sizes. */
	uint64_t committed_bytes; /* all pages, in any tier or only reserved */
	uint64_t archived_bytes; /* those of them that are in archives */
	uint64_t kept_bytes; /* frames that some table keeps */
	uint64_t dirty_bytes; /* frames that are their page's only copy */
	uint64_t outgoing_bytes; /* frames in the laundry or being written */
	uint64_t incoming_bytes; /* frames being read */
	uint64_t window_bytes; /* entries in windows */
	uint64_t pinned_bytes;

	/* Reclaim and compaction. */
	struct kvp_list lru; /* unpinned sequences that map something, least recently run first */
	struct kvp_list bulky; /* those of them that may map a full page, in that order */
	struct kvp_list trailing; /* those of these that may map one behind a window */
	struct kvp_list hidden; /* carriers and bulky archives, which are on neither of the two */
	struct kvp_list prefetching; /* sequences that were advised WILLNEED */
	struct kvp_list claimed; /* tables */

	uint64_t clock; /* ticks when a sequence runs */
	uint64_t idle_horizon; /* a sequence that has not run since then is idle */
	uint64_t generation; /* changes when frames move */
	uint64_t move_fence;
	uint32_t nr_holders; /* threads that hold frames briefly, and wait for none */
	uint32_t nr_starved; /* threads that wait for memory; readahead yields to them */
	uint32_t nr_compacting; /* threads that wait for claims to end; new ones yield to them */
	uint32_t nr_scans;
	bool reclaiming; /* the background thread is between its watermarks */
	bool relieving; /* a thread is compressing sequences for want of RAM */
	uint64_t unmet_bytes; /* of a refused step, for which they are to make room */
	struct kvp_seq *refused; /* whose step that was */
	uint32_t nr_freeing; /* sequences that are being emptied in stints */
	uint64_t nr_families; /* ever started */
	uint64_t nr_unweighed; /* demands since pressure was last weighed */
	uint64_t unweighed_bytes; /* what they asked for */
	uint64_t nr_stints; /* ever ended: see pace.h */

	/* Swap. */
	struct kvp_slots slots;
	struct kvp_list laundry;
	struct kvp_list read_queue;
	uint32_t nr_reads;
	uint32_t nr_writes;
	uint64_t nr_failed_transfers;
	int write_error; /* stops writeback until someone needs it again */
	bool writes_delayed; /* until another transfer ends */
	bool swap_growing;
	uint64_t ample_retry_ns; /* until then, the file grows only by what is needed */
};

static inline uint64_t kvp_swap_file_bytes(const struct kvp_pager *pager)
{
	return pager->swap ? pager->slots.nr_units * pager->swap->unit_bytes : 0;
}

static inline uint64_t kvp_swap_used_bytes(const struct kvp_pager *pager)
{
	return pager->swap ? pager->slots.nr_used * pager->swap->unit_bytes : 0;
}

/* Fails in a child of the pager's process. Needs no lock. */
int kvp_pager_check_process(const struct kvp_pager *pager);

/* Called without the lock. Takes it, unless this is a child of the pager's process. */
int kvp_pager_enter(struct kvp_pager *pager);

/* Starts whatever the caller's changes call for, wakes waiters and drops the lock. */
void kvp_pager_leave(struct kvp_pager *pager);

static inline void kvp_pager_sleep(struct kvp_pager *pager)
{
	pthread_cond_wait(&pager->progress, &pager->lock);
}

/* Called without the lock. */
__attribute__((format(printf, 3, 4))) void
kvp_pager_log(struct kvp_pager *pager, enum kvp_log_level level, const char *format, ...);

#endif
