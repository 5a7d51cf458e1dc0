/* job_probe.c - say which keys have values, and tell the learner of prompts. */
#include <stdlib.h>

#include "pager/cache/share.h"
#include "pager/values/job.h"
#include "pager/values/value.h"

/* The learner takes a request in one hold of the lock. Blocks beyond these only continue it. */
#define MAX_REQUEST_BLOCKS 8192
#define WINDOW_ITEM_BYTES (sizeof(struct kvp_key) + 2 * sizeof(uint64_t) + sizeof(struct kvp_stamp))

static bool is_request(const struct kvp_job *job)
{
	return (job->batch.flags & (KVP_BLOCKS_CHAIN | KVP_BLOCKS_PEEK)) == KVP_BLOCKS_CHAIN;
}

static void probe(struct kvp_job *job, uint32_t index)
{
	const struct kvp_key *key = kvp_job_key(job, index);
	const struct kvp_value *value = kvp_value_find(job->pager, key);
	uint64_t len_bytes = value ? value->len_bytes : kvp_job_stored_bytes(job, key);

	if (is_request(job)) {
		struct kvp_stamp stamp = kvp_job_stamp(job, index);

		if (len_bytes)
			kvp_cache_touch(job->pager, key, stamp);
	}
	kvp_job_settle(job, index, len_bytes ? 0 : -ENOENT, len_bytes);
}

static void probe_window(struct kvp_job *job)
{
	while (kvp_job_has_item(job)) {
		probe(job, job->next++);
		if (job->next % KVP_STEP_ITEMS == 0 && kvp_job_has_item(job)) {
			kvp_job_unlock(job);
			kvp_job_relock(job);
		}
	}
}

/* Leaves the job's own window as if those items had gone through it. */
static void probe_widely(struct kvp_job *job, struct kvp_key *storage, uint32_t capacity)
{
	struct kvp_window *own = job->window, wide = { .capacity = capacity, .keys = storage };

	wide.hashes = (void *)(wide.keys + capacity);
	wide.len_bytes = wide.hashes + capacity;
	wide.stamps = (void *)(wide.len_bytes + capacity);
	job->window = &wide;
	kvp_job_look_ahead(job);
	probe_window(job);
	job->window = own;
	own->first = capacity - 1;
	own->end = capacity;
	own->hashes[0] = wide.hashes[capacity - 1];
}

/* Returns false if there is no memory for so wide a window. */
static bool probe_long_request(struct kvp_job *job)
{
	uint32_t capacity = kvp_min(job->batch.nr_items, MAX_REQUEST_BLOCKS);
	uint64_t cost = kvp_metadata_cost(capacity * WINDOW_ITEM_BYTES);
	struct kvp_key *storage;

	if (kvp_cache_charge_spare(job->pager, cost))
		return false;
	storage = calloc(capacity, WINDOW_ITEM_BYTES);
	if (storage)
		probe_widely(job, storage, capacity);
	free(storage);
	kvp_cache_uncharge(job->pager, cost);
	return job->next;
}

bool kvp_job_step_probe(struct kvp_job *job)
{
	if (job->next || !is_request(job) || job->batch.nr_items <= KVP_STEP_ITEMS ||
	    !probe_long_request(job))
		probe_window(job);
	return true;
}
