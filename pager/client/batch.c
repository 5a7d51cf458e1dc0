/* batch.c - divide batches into requests, or join them into one. */
#include "pager/client/batch.h"

#include "pager/client/exchange.h"
#include "pager/client/state.h"

/* A put waits for the daemon's disk when its RAM is full of values that are yet to be written. */
#define WRITE_PATIENCE_NS UINT64_C(30000000000)

static bool is_write(const struct kvp_job *job)
{
	return job->batch.op == KVP_BLOCK_PUT || job->batch.op == KVP_BLOCK_DELETE;
}

void kvp_client_begin(struct kvp_job *job)
{
	job->generation = job->batch.space->standing.nr_own;
	job->batch.nr_leading = job->batch.nr_items;
}

static void settle_rest(struct kvp_job *job, int status)
{
	while (job->next < job->batch.nr_items)
		kvp_job_settle(job, job->next++, status, 0);
}

static void add(_Atomic uint64_t *counter, uint64_t amount)
{
	if (amount)
		atomic_fetch_add_explicit(counter, amount, memory_order_relaxed);
}

/* Of the items from @first up to the job's next. */
static void count(struct kvp_client *client, const struct kvp_job *job, uint32_t first,
		  uint64_t moved_bytes)
{
	struct kvp_client_counters *counters = &client->counters;
	uint64_t nr_done = 0, nr_failed = 0;

	for (uint32_t i = first; !job->is_uncounted && i < job->next; i++) {
		nr_done += !kvp_job_item(job, i)->status;
		nr_failed +=
			kvp_job_item(job, i)->status && kvp_job_item(job, i)->status != -ERANGE;
	}
	if (job->batch.op == KVP_BLOCK_GET) {
		add(&counters->hits, nr_done);
		add(&counters->misses, nr_failed);
		add(&counters->received_bytes, moved_bytes);
	} else if (job->batch.op == KVP_BLOCK_PUT) {
		add(&counters->published, nr_done);
		add(&counters->declined, nr_failed);
		add(&counters->sent_bytes, moved_bytes);
	}
}

/* The learner takes a prompt's first part as one request, and the others as its continuation. */
static uint32_t max_items(const struct kvp_job *job, bool is_memory_short)
{
	bool is_prompt =
		job->batch.op == KVP_BLOCK_PROBE &&
		(job->batch.flags & (KVP_BLOCKS_CHAIN | KVP_BLOCKS_PEEK)) == KVP_BLOCKS_CHAIN;

	return is_prompt && !is_memory_short ? KVP_WIRE_MAX_PROBE_ITEMS : KVP_WIRE_MAX_ITEMS;
}

static void run_exchange(struct kvp_client *client, struct kvp_exchange *exchange)
{
	struct kvp_job *job = exchange->job;
	struct kvp_namespace *space = job->batch.space;
	uint64_t patience_ns =
		kvp_max(client->read_patience_ns, is_write(job) ? WRITE_PATIENCE_NS : 0);
	bool is_put = job->batch.op == KVP_BLOCK_PUT;
	uint32_t first = job->next;
	int err = kvp_standing_settle(client, space, patience_ns);

	/* What was submitted before an invalidation may have been computed with the old weights. */
	if (!err && is_put && !kvp_standing_begin_put(client, space, job->generation)) {
		settle_rest(job, 0);
		return;
	}
	if (!err) {
		err = kvp_client_call(client, patience_ns, kvp_exchange_run, exchange);
		if (is_put)
			kvp_standing_end_put(client, space);
	}
	if (is_write(job) && job->next > first)
		kvp_client_note_write(client, exchange->instance);
	if (!err)
		kvp_standing_observe(client, space, exchange->birth, exchange->generation);
	else
		settle_rest(job, is_write(job) ? -ENOTCONN : -ENOENT);
	count(client, job, first, exchange->moved_bytes);
}

void kvp_client_run(struct kvp_job *job)
{
	bool is_memory_short = false;

	/* An empty probe asks whether the namespace has been invalidated. */
	if (!job->batch.nr_items && job->batch.op != KVP_BLOCK_PROBE)
		return;
	do {
		struct kvp_exchange exchange = { .job = job,
						 .max_items = max_items(job, is_memory_short) };

		run_exchange(job->pager->client, &exchange);
		is_memory_short |= exchange.lacked_memory;
	} while (job->next < job->batch.nr_items);
}

/* ---- Small batches of a queue ---- */

/* A chain's items are each other's parents. */
bool kvp_client_may_merge(const struct kvp_job *first, const struct kvp_job *job, uint32_t nr_items)
{
	const struct kvp_block_batch *a = &first->batch, *b = &job->batch;

	return nr_items + b->nr_items <= KVP_WIRE_MAX_ITEMS && a->op == b->op &&
	       a->flags == b->flags && !(a->flags & KVP_BLOCKS_CHAIN) && a->hint == b->hint &&
	       a->space == b->space && first->generation == job->generation;
}

void kvp_client_run_merged(struct kvp_job *const *jobs, uint32_t nr_jobs)
{
	struct kvp_block_item items[KVP_WIRE_MAX_ITEMS];
	struct kvp_job whole = { .batch = jobs[0]->batch,
				 .pager = jobs[0]->pager,
				 .item_bytes = sizeof(*items),
				 .generation = jobs[0]->generation };

	if (nr_jobs == 1) {
		kvp_client_run(jobs[0]);
		return;
	}
	whole.batch.items = items;
	whole.batch.nr_items = 0;
	for (uint32_t i = 0; i < nr_jobs; i++)
		for (uint32_t index = 0; index < jobs[i]->batch.nr_items; index++)
			items[whole.batch.nr_items++] = *kvp_job_item(jobs[i], index);
	kvp_client_run(&whole);
	for (uint32_t i = 0, done = 0; i < nr_jobs; i++)
		for (; jobs[i]->next < jobs[i]->batch.nr_items && done < whole.batch.nr_items;
		     done++)
			kvp_job_settle(jobs[i], jobs[i]->next++, items[done].status,
				       items[done].value_bytes);
}
