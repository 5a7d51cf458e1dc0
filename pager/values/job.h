/* job.h - a batch under way. */
#ifndef KVP_PAGER_VALUES_JOB_H
#define KVP_PAGER_VALUES_JOB_H

#include "pager/values/blocks.h"

/* A step takes no more items than this, and no further one once it has so many bytes to copy. */
#define KVP_STEP_ITEMS 64
#define KVP_STEP_BYTES (2 * MIB)

/* What has been worked out, without the lock, for the items [first, end). */
struct kvp_window {
	uint32_t first;
	uint32_t end;
	uint32_t capacity;
	bool stamped;
	bool has_parent;
	uint64_t parent; /* the hash before the first */
	struct kvp_key *keys;
	uint64_t *hashes;
	uint64_t *len_bytes; /* of the segments */
	struct kvp_stamp *stamps;
};

/* A window of the usual capacity, which one job at a time issues its items through. */
struct kvp_desk {
	struct kvp_window window;
	struct kvp_key keys[KVP_STEP_ITEMS];
	uint64_t hashes[KVP_STEP_ITEMS];
	uint64_t len_bytes[KVP_STEP_ITEMS];
	struct kvp_stamp stamps[KVP_STEP_ITEMS];
};

struct kvp_job {
	/* Set by kvp_job_check(). */
	struct kvp_block_batch batch; /* in our layout; nr_leading falls as items fail */
	struct kvp_block_batch *theirs;
	struct kvp_pager *pager;
	uint32_t item_bytes;

	/* Set by its driver, which calls kvp_job_step() again after this. */
	void (*resume)(struct kvp_job *job);
	struct kvp_window *window; /* NULL until its turn, and once it has issued its items */

	struct kvp_store *store; /* held, or NULL */
	struct kvp_list issue_link;
	struct kvp_list wait_link; /* among the starved, or the waiters for an errand */
	struct kvp_list landed; /* errands that have read a value, which is yet to be copied out */
	uint64_t ticket;
	uint64_t generation; /* of the namespace, when it was submitted */
	uint64_t errand_bytes;
	uint32_t nr_errands; /* that it must see the end of */
	uint32_t next; /* the first item that has not been issued */
	bool is_woken; /* since its latest step began */
	bool is_uncounted; /* see kvp_block_queue_hush() and kvp_blocks_run_hushed() */
	bool is_starved;
	bool is_hurried; /* it must not wait for the disk: see hurry.h */
	bool has_added;
	bool timed_out;
	bool used_store;
};

/* Validates a caller's batch. Needs no lock. */
int kvp_job_check(struct kvp_job *job, struct kvp_block_batch *batch);

/* Gives a checked job its place in the order of things. May sleep. */
int kvp_job_begin(struct kvp_job *job);
void kvp_job_take_desk(struct kvp_job *job, struct kvp_desk *desk);

/* Works out the window from the next item on. Needs no lock. */
void kvp_job_fill_window(struct kvp_job *job);

/* Returns false if there is nothing more to do until it is woken. May sleep, but not for long. */
bool kvp_job_step(struct kvp_job *job);

static inline bool kvp_job_is_done(const struct kvp_job *job)
{
	return kvp_list_empty(&job->issue_link) && !job->nr_errands;
}

void kvp_job_end(struct kvp_job *job);

/* ---- For the steps of each operation ---- */

bool kvp_job_step_probe(struct kvp_job *job);
bool kvp_job_step_get(struct kvp_job *job);
bool kvp_job_step_put(struct kvp_job *job);
bool kvp_job_step_delete(struct kvp_job *job);

static inline struct kvp_block_item *kvp_job_item(const struct kvp_job *job, uint32_t index)
{
	return (void *)((char *)job->batch.items + (size_t)index * job->item_bytes);
}

/* Whether the next item is in the window. */
static inline bool kvp_job_has_item(const struct kvp_job *job)
{
	return job->window && job->next < job->window->end;
}

static inline const struct kvp_key *kvp_job_key(const struct kvp_job *job, uint32_t index)
{
	return &job->window->keys[index - job->window->first];
}

static inline uint64_t kvp_job_len_bytes(const struct kvp_job *job, uint32_t index)
{
	return job->window->len_bytes[index - job->window->first];
}

/* Moves the window on to the next item. Drops the lock. */
void kvp_job_look_ahead(struct kvp_job *job);

/* The stamp of an item in the window. Outside a chain, each call tells the learner of a request. */
struct kvp_stamp kvp_job_stamp(struct kvp_job *job, uint32_t index);

/* The length of the key's value in the store, or 0. */
uint64_t kvp_job_stored_bytes(const struct kvp_job *job, const struct kvp_key *key);

void kvp_job_settle(struct kvp_job *job, uint32_t index, int status, uint64_t value_bytes);

/* Around work that needs no lock. */
void kvp_job_unlock(struct kvp_job *job);
void kvp_job_relock(struct kvp_job *job);

void kvp_job_stop_waiting(struct kvp_job *job);

static inline void kvp_job_wake(struct kvp_job *job)
{
	job->is_woken = true;
	job->resume(job);
}

static inline void kvp_job_wake_first(struct kvp_list *waiters)
{
	if (!kvp_list_empty(waiters))
		kvp_job_wake(kvp_list_first(waiters, struct kvp_job, wait_link));
}

#endif
