/* job.c - take a batch from its beginning to its end. */
#include "pager/values/job.h"

#include "pager/cache/keys.h"
#include "pager/cache/share.h"
#include "pager/cache/storage.h"
#include "pager/client/batch.h"
#include "pager/hosting.h"
#include "pager/values/errand.h"
#include "pager/values/segments.h"

int kvp_job_begin(struct kvp_job *job)
{
	struct kvp_pager *pager = job->pager;
	struct kvp_namespace *space = kvp_namespace_get(job->batch.space);
	struct kvp_values *values;
	int err = kvp_values_start(pager);

	if (!err && !pager->client)
		err = kvp_errands_start(pager);
	if (err) {
		kvp_namespace_put(space);
		return err;
	}
	values = kvp_values_of(pager);
	job->store = kvp_storage_get(pager);
	job->generation = space->generation;
	job->ticket = values->nr_tickets++;
	job->batch.nr_leading = job->batch.nr_items;
	if (pager->client)
		kvp_client_begin(job);
	kvp_list_add_tail(&values->issuing, &job->issue_link);
	kvp_list_init(&job->wait_link);
	kvp_list_init(&job->landed);
	values->nr_jobs++;
	return 0;
}

static void export_leading(const struct kvp_job *job)
{
	if (job->batch.size >= offsetof(struct kvp_block_batch, parent))
		job->theirs->nr_leading = job->batch.nr_leading;
}

void kvp_job_end(struct kvp_job *job)
{
	export_leading(job);
	if (job->store)
		kvp_storage_put(job->pager);
	kvp_values_of(job->pager)->nr_jobs--;
	kvp_namespace_put(job->batch.space);
}

void kvp_job_take_desk(struct kvp_job *job, struct kvp_desk *desk)
{
	desk->window = (struct kvp_window){ .capacity = KVP_STEP_ITEMS,
					    .keys = desk->keys,
					    .hashes = desk->hashes,
					    .len_bytes = desk->len_bytes,
					    .stamps = desk->stamps };
	job->window = &desk->window;
}

/* A store may have opened since the job began. A worker must not sleep for one that is closing. */
static void notice_store(struct kvp_job *job)
{
	const struct kvp_cache *cache = job->pager->cache;

	if (!job->store && cache->store && !cache->store_changing)
		job->store = kvp_storage_get(job->pager);
}

void kvp_job_unlock(struct kvp_job *job)
{
	kvp_pager_leave(job->pager);
}

void kvp_job_relock(struct kvp_job *job)
{
	pthread_mutex_lock(&job->pager->lock);
	notice_store(job);
}

void kvp_job_fill_window(struct kvp_job *job)
{
	const struct kvp_key *space = &job->batch.space->node.key;
	struct kvp_window *window = job->window;

	window->has_parent = job->next || job->batch.parent.data;
	if (job->next) {
		window->parent = window->hashes[window->end - window->first - 1];
	} else if (window->has_parent) {
		struct kvp_key parent = kvp_key_of_value(space, &job->batch.parent);

		window->parent = kvp_key_hash(&parent);
	}
	window->first = job->next;
	window->end = kvp_min(job->next + window->capacity, job->batch.nr_items);
	window->stamped = false;
	for (uint32_t i = 0; i < window->end - window->first; i++) {
		const struct kvp_block_item *item = kvp_job_item(job, window->first + i);

		window->keys[i] = kvp_key_of_value(space, &item->key);
		window->hashes[i] = kvp_key_hash(&window->keys[i]);
		window->len_bytes[i] = kvp_segments_bytes(item, job->batch.op);
	}
}

void kvp_job_look_ahead(struct kvp_job *job)
{
	kvp_job_unlock(job);
	kvp_job_fill_window(job);
	kvp_job_relock(job);
}

static void stamp_chain(struct kvp_job *job)
{
	struct kvp_learner *learner = job->pager->cache->learner;
	struct kvp_window *window = job->window;
	enum kvp_hint hint = (enum kvp_hint)job->batch.hint;

	if (job->batch.op == KVP_BLOCK_PROBE && !window->has_parent)
		kvp_learner_request(learner, window->hashes, window->end, hint, window->stamps);
	else
		kvp_learner_admit(learner, window->has_parent ? &window->parent : NULL,
				  window->hashes, window->end - window->first, hint,
				  window->stamps);
	window->stamped = true;
}

struct kvp_stamp kvp_job_stamp(struct kvp_job *job, uint32_t index)
{
	struct kvp_learner *learner = job->pager->cache->learner;
	struct kvp_window *window = job->window;
	enum kvp_hint hint = (enum kvp_hint)job->batch.hint;
	uint32_t i = index - window->first;

	if (job->batch.flags & KVP_BLOCKS_CHAIN) {
		if (!window->stamped)
			stamp_chain(job);
	} else if (job->batch.flags & KVP_BLOCKS_PEEK) {
		kvp_learner_admit(learner, NULL, &window->hashes[i], 1, hint, &window->stamps[i]);
	} else {
		kvp_learner_request(learner, &window->hashes[i], 1, hint, &window->stamps[i]);
	}
	return window->stamps[i];
}

uint64_t kvp_job_stored_bytes(const struct kvp_job *job, const struct kvp_key *key)
{
	return job->store ? kvp_store_probe(job->store, key, NULL) : 0;
}

void kvp_job_settle(struct kvp_job *job, uint32_t index, int status, uint64_t value_bytes)
{
	struct kvp_block_item *item = kvp_job_item(job, index);

	item->status = status;
	item->value_bytes = value_bytes;
	if (status && index < job->batch.nr_leading)
		job->batch.nr_leading = index;
}

void kvp_job_stop_waiting(struct kvp_job *job)
{
	kvp_list_remove(&job->wait_link);
	if (job->is_starved)
		kvp_job_wake_first(&kvp_values_of(job->pager)->starved);
	job->is_starved = false;
}

static bool step_operation(struct kvp_job *job)
{
	switch (job->batch.op) {
	case KVP_BLOCK_PROBE:
		return kvp_job_step_probe(job);
	case KVP_BLOCK_GET:
		return kvp_job_step_get(job);
	case KVP_BLOCK_PUT:
		return kvp_job_step_put(job);
	default:
		return kvp_job_step_delete(job);
	}
}

bool kvp_job_step(struct kvp_job *job)
{
	bool progressed;

	job->is_woken = false;
	notice_store(job);
	if (job->window && job->next == job->window->end && job->next < job->batch.nr_items)
		kvp_job_look_ahead(job);
	if (kvp_job_has_item(job) && job->next == job->window->first)
		kvp_values_prefetch(job->pager, job->window->keys, job->window->end - job->next);
	progressed = step_operation(job);
	if (job->window && job->next == job->batch.nr_items) {
		job->window = NULL;
		kvp_list_remove(&job->issue_link);
		kvp_job_stop_waiting(job);
		progressed = true;
	}
	if (job->has_added) {
		job->has_added = false;
		kvp_cache_maintain(job->pager);
	}
	return progressed || job->is_woken;
}

/* ---- On the caller's thread ---- */

struct awaited {
	struct kvp_job job;
	struct kvp_desk desk;
	pthread_cond_t woken;
};

static void resume_caller(struct kvp_job *job)
{
	pthread_cond_signal(&container_of(job, struct awaited, job)->woken);
}

static void await(struct awaited *awaited)
{
	struct kvp_job *job = &awaited->job;

	job->resume = resume_caller;
	pthread_cond_init(&awaited->woken, NULL);
	while (!kvp_job_is_done(job)) {
		if (kvp_job_step(job) || kvp_job_is_done(job))
			continue;
		pthread_cond_broadcast(&job->pager->progress);
		pthread_cond_wait(&awaited->woken, &job->pager->lock);
	}
	pthread_cond_destroy(&awaited->woken);
}

/* It needs nothing of the pager, and so never waits for its lock. */
static int run_in_daemon(struct kvp_job *job)
{
	int err = kvp_pager_check_process(job->pager);

	if (err)
		return err;
	kvp_client_begin(job);
	kvp_client_run(job);
	export_leading(job);
	return 0;
}

static int run_here(struct kvp_block_batch *batch, bool is_uncounted, bool *used_store)
{
	struct awaited awaited;
	struct kvp_job *job = &awaited.job;
	int err = kvp_job_check(job, batch);

	if (err)
		return err;
	*used_store = false;
	job->is_uncounted = is_uncounted;
	if (job->pager->client)
		return run_in_daemon(job);
	kvp_job_take_desk(job, &awaited.desk);
	kvp_job_fill_window(job);
	err = kvp_pager_enter(job->pager);
	if (err)
		return err;
	err = kvp_job_begin(job);
	if (!err) {
		await(&awaited);
		*used_store = job->used_store;
		kvp_job_end(job);
	}
	kvp_pager_leave(job->pager);
	return err;
}

int kvp_blocks_run_traced(struct kvp_block_batch *batch, bool *used_store)
{
	return run_here(batch, false, used_store);
}

int kvp_blocks_run_hushed(struct kvp_block_batch *batch)
{
	bool used_store;

	return run_here(batch, true, &used_store);
}

int kvp_blocks_run(struct kvp_block_batch *batch)
{
	bool used_store;

	return kvp_blocks_run_traced(batch, &used_store);
}
