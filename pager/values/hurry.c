/* hurry.c - do as much of a batch as takes no waiting. */
#include "pager/values/hurry.h"

#include "pager/cache/keys.h"
#include "pager/cache/share.h"
#include "pager/values/errand.h"
#include "pager/values/loan.h"

static void never_resume(struct kvp_job *job)
{
	(void)job;
}

/* The first batch of a pager, and one that meets a store being opened or closed, may sleep. */
static bool begins_at_once(const struct kvp_pager *pager)
{
	return kvp_values_of(pager) && kvp_errands_are_started(pager) &&
	       !pager->cache->store_changing;
}

/* Growth that would have to wait for writes is put off. */
static void maintain(struct kvp_pager *pager)
{
	kvp_values_of(pager)->is_hurried = true;
	kvp_cache_maintain(pager);
	kvp_values_of(pager)->is_hurried = false;
}

static void issue(struct kvp_job *job)
{
	bool (*step)(struct kvp_job *) =
		job->batch.op == KVP_BLOCK_PUT ? kvp_job_step_put : kvp_job_step_delete;

	kvp_values_prefetch(job->pager, job->window->keys, job->window->end);
	while (kvp_job_has_item(job) && step(job))
		;
	kvp_job_stop_waiting(job);
	kvp_list_remove(&job->issue_link);
	if (job->has_added)
		maintain(job->pager);
}

uint32_t kvp_blocks_hurry(struct kvp_block_batch *batch)
{
	struct kvp_desk desk;
	struct kvp_job job;

	if (kvp_job_check(&job, batch) ||
	    (job.batch.op != KVP_BLOCK_PUT && job.batch.op != KVP_BLOCK_DELETE))
		return 0;
	job.is_hurried = true;
	job.resume = never_resume;
	kvp_job_take_desk(&job, &desk);
	kvp_job_fill_window(&job);
	pthread_mutex_lock(&job.pager->lock);
	if (begins_at_once(job.pager) && !kvp_job_begin(&job)) {
		issue(&job);
		job.batch.nr_leading = kvp_min(job.batch.nr_leading, job.next);
		kvp_job_end(&job);
	}
	kvp_pager_leave(job.pager);
	return job.next;
}

void kvp_value_glance(struct kvp_namespace *space, const struct kvp_bytes *name,
		      uint16_t spare_seconds, struct kvp_glance *out)
{
	const struct kvp_key key = kvp_key_of_value(&space->node.key, name);
	struct kvp_pager *pager = space->pager;
	struct kvp_value *value;

	*out = (struct kvp_glance){ 0 };
	pthread_mutex_lock(&pager->lock);
	value = kvp_value_find(pager, &key);
	if (value) {
		out->value_bytes = value->len_bytes;
		out->is_in_ram = true;
		out->has_tail = value->len_bytes >= sizeof(out->tail);
		if (out->has_tail)
			kvp_loan_copy_tail(value, out->tail, sizeof(out->tail));
		if (spare_seconds)
			kvp_entry_spare(pager, &value->entry, spare_seconds);
	} else if (pager->cache->store) {
		out->value_bytes = kvp_store_probe(pager->cache->store, &key, NULL);
		if (out->value_bytes && spare_seconds)
			kvp_values_note_request(pager, &key, KVP_HINT_LIKELY);
	}
	pthread_mutex_unlock(&pager->lock);
}
