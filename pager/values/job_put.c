/* job_put.c - give keys new values. */
#include "pager/values/errand.h"
#include "pager/values/write_behind.h"

/* Copying so little takes less time than letting go of the lock. */
#define LOCKED_COPY_BYTES (4 * KIB)

/* A value that has its room, and is yet to be filled and to take effect. */
struct draft {
	struct kvp_value *value;
	struct kvp_write_behind *write; /* NULL without a store */
	uint32_t index;
};

static bool is_chain(const struct kvp_job *job)
{
	return job->batch.flags & KVP_BLOCKS_CHAIN;
}

/* A chain's key has no earlier value to end. */
static bool needs_write(const struct kvp_job *job)
{
	return job->store && !(is_chain(job) && job->batch.hint == KVP_REUSE_NEVER);
}

/* ---- Puts that have nothing to add ---- */

/* For a value that the store has evicted or lost. May sleep. */
static void write_again(struct kvp_job *job, struct kvp_value *value)
{
	struct kvp_write_behind *write;

	kvp_entry_get(job->pager, &value->entry);
	write = kvp_write_behind_create(job->pager);
	if (write && value->entry.indexed && !value->writing &&
	    value->entry.generation == job->batch.space->generation)
		kvp_write_behind_start(write, job, value);
	else
		kvp_write_behind_free(job->pager, write);
	kvp_value_put(job->pager, value);
}

/* What was submitted before an invalidation may have been computed with the old weights. */
static bool is_outdated(const struct kvp_job *job)
{
	return job->generation != job->batch.space->generation;
}

/* Sleeps only if it returns true. */
static bool keep_cached(struct kvp_job *job, uint32_t index)
{
	const struct kvp_key *key = kvp_job_key(job, index);
	struct kvp_value *value = kvp_value_find(job->pager, key);
	bool is_stored = kvp_job_stored_bytes(job, key);

	if (!value && !is_stored)
		return false;
	if (!(job->batch.flags & KVP_BLOCKS_PEEK))
		kvp_cache_touch(job->pager, key, kvp_job_stamp(job, index));
	if (!is_stored && needs_write(job) && !value->writing)
		write_again(job, value);
	return true;
}

/* Settles the item if it is to leave things as they are. Sleeps only if it returns true. */
static bool skip(struct kvp_job *job, uint32_t index)
{
	if (!is_outdated(job) && !(is_chain(job) && keep_cached(job, index)))
		return false;
	kvp_job_settle(job, index, 0, 0);
	return true;
}

/* ---- Past RAM ---- */

static void put_through_done(struct kvp_store_req *req, int err)
{
	struct kvp_errand *errand = kvp_errand_enter(req);
	struct kvp_pager *pager = errand->pager;

	pager->stats.blocks_declined += err != 0;
	pager->stats.blocks_published += !err;
	kvp_job_settle(errand->job, errand->index, err ? -ENOSPC : 0, 0);
	kvp_errand_dismiss(errand);
	kvp_errand_release(errand);
	kvp_pager_leave(pager);
}

/* Returns false if the next item has to wait. */
static bool put_through(struct kvp_job *job)
{
	const struct kvp_key *key = kvp_job_key(job, job->next);
	struct kvp_errand *errand;

	if (!job->store) {
		kvp_values_forget(job->pager, key);
		job->pager->stats.blocks_declined++;
		kvp_job_settle(job, job->next,
			       job->batch.flags & KVP_BLOCKS_DIRECT ? -ENOSPC : -ENOMEM, 0);
		return true;
	}
	errand = job->is_hurried ? NULL : kvp_errand_take(job, KVP_STORE_PUT, false);
	if (!errand)
		return false;
	kvp_values_forget(job->pager, key);
	errand->req.flags = is_chain(job) ? KVP_STORE_IMMUTABLE : 0;
	errand->req.stamp = kvp_job_stamp(job, job->next);
	errand->req.done = put_through_done;
	kvp_errand_lend_segments(errand, job);
	kvp_errand_send(errand, job, kvp_job_len_bytes(job, job->next));
	job->has_added = true;
	return true;
}

/* ---- Into RAM ---- */

static void draft_discard(struct kvp_pager *pager, const struct draft *draft)
{
	kvp_write_behind_free(pager, draft->write);
	kvp_value_put(pager, draft->value);
}

static bool fits_ram(const struct kvp_job *job)
{
	return !(job->batch.flags & KVP_BLOCKS_DIRECT) &&
	       kvp_value_could_fit(job->pager, kvp_job_len_bytes(job, job->next));
}

static bool must_yield(const struct kvp_job *job)
{
	const struct kvp_values *values = kvp_values_of(job->pager);

	return values->nr_claimants ||
	       (!kvp_list_empty(&values->starved) && values->starved.next != &job->wait_link);
}

/* For the next item. May sleep. */
static bool draft_create(struct kvp_job *job, struct draft *draft)
{
	if (!fits_ram(job) || must_yield(job))
		return false;
	*draft = (struct draft){
		.value = kvp_value_create(job->pager, kvp_job_len_bytes(job, job->next)),
		.index = job->next,
	};
	if (!draft->value)
		return false;
	if (needs_write(job)) {
		draft->write = kvp_write_behind_create(job->pager);
		if (!draft->write) {
			kvp_value_put(job->pager, draft->value);
			return false;
		}
	}
	return true;
}

/* J1 */
static void commit(struct kvp_job *job, const struct draft *draft)
{
	struct kvp_pager *pager = job->pager;
	const struct kvp_key *key = kvp_job_key(job, draft->index);

	if (skip(job, draft->index)) {
		draft_discard(pager, draft);
		return;
	}
	kvp_errands_supersede(kvp_values_of(pager), key);
	kvp_value_publish(draft->value, job->batch.space, key, kvp_job_stamp(job, draft->index));
	if (draft->write)
		kvp_write_behind_start(draft->write, job, draft->value);
	kvp_value_put(pager, draft->value);
	pager->stats.blocks_published++;
	job->has_added = true;
	kvp_job_settle(job, draft->index, 0, 0);
}

static void fill_and_commit(struct kvp_job *job, const struct draft *drafts, uint32_t nr_drafts,
			    bool unlocks)
{
	bool store_is_new;

	kvp_job_stop_waiting(job);
	if (unlocks)
		kvp_job_unlock(job);
	for (uint32_t i = 0; i < nr_drafts; i++)
		kvp_value_copy_in(drafts[i].value, kvp_job_item(job, drafts[i].index)->segments);
	if (unlocks)
		kvp_job_relock(job);
	store_is_new = needs_write(job) && !drafts->write;
	if (store_is_new)
		job->next = drafts->index;
	for (uint32_t i = 0; i < nr_drafts; i++) {
		if (store_is_new)
			draft_discard(job->pager, &drafts[i]);
		else
			commit(job, &drafts[i]);
	}
}

/* What is pinned is being written, read or copied, and the end of that wakes the first waiter. */
static bool wait_for_room(struct kvp_job *job)
{
	struct kvp_values *values = kvp_values_of(job->pager);

	if (!fits_ram(job) || !(values->pinned_bytes || must_yield(job)))
		return false;
	if (!job->is_starved) {
		kvp_job_stop_waiting(job);
		kvp_list_add_tail(&values->starved, &job->wait_link);
		job->is_starved = true;
	}
	/* Giving back a part of what it tried for is no reason to try again. */
	job->is_woken = false;
	return true;
}

bool kvp_job_step_put(struct kvp_job *job)
{
	struct draft drafts[KVP_STEP_ITEMS];
	uint32_t nr_drafts = 0, first = job->next;
	uint64_t len_bytes = 0;

	for (; kvp_job_has_item(job) && len_bytes < KVP_STEP_BYTES; job->next++) {
		if (skip(job, job->next))
			continue;
		if (draft_create(job, &drafts[nr_drafts])) {
			len_bytes += drafts[nr_drafts++].value->len_bytes;
			continue;
		}
		/* The drafts come first, both in order and for their memory (J3). */
		if (nr_drafts || wait_for_room(job) || !(skip(job, job->next) || put_through(job)))
			break;
	}
	if (nr_drafts)
		fill_and_commit(job, drafts, nr_drafts, len_bytes > LOCKED_COPY_BYTES);
	return nr_drafts || job->next > first;
}
