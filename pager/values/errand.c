/* errand.c - the pool of requests to the store. */
#include "pager/values/errand.h"

#include <assert.h>
#include <stdlib.h>

#include "pager/cache/share.h"
#include "pager/cache/storage.h"

#define MIN_ERRANDS 8
#define MAX_ERRANDS 256
#define BUDGET_PER_ERRAND_BYTES (64 * KIB)
/* Enough to keep a disk busy, and little enough that reads do not spend their deadline queued. */
#define MAX_JOB_BYTES (64 * MIB)
#define NR_BUCKETS 128
#define ERRAND_BYTES kvp_metadata_cost(sizeof(struct kvp_errand))
#define BUCKET_BYTES kvp_metadata_cost(kvp_index_bytes(NR_BUCKETS))

static_assert(sizeof(struct kvp_segment) == sizeof(struct iovec) &&
		      offsetof(struct kvp_segment, len_bytes) == offsetof(struct iovec, iov_len) &&
		      sizeof(size_t) == sizeof(uint64_t),
	      "a caller's segments go to the store as they are");

static uint32_t ideal_errands(const struct kvp_pager *pager)
{
	if (!pager->swap)
		return 0;
	return kvp_clamp(kvp_budget_ram_bytes(pager) / BUDGET_PER_ERRAND_BYTES, MIN_ERRANDS,
			 MAX_ERRANDS);
}

static int start_promotions(struct kvp_pager *pager)
{
	struct kvp_index *promotions = &kvp_values_of(pager)->promotions;
	int err = kvp_cache_charge(pager, BUCKET_BYTES);

	if (err)
		return err;
	/* Another thread may have done it while that slept. */
	if (!promotions->nr_buckets) {
		err = kvp_index_resize(promotions, NR_BUCKETS);
		if (!err)
			return 0;
	}
	kvp_cache_uncharge(pager, BUCKET_BYTES);
	return err;
}

static int add_errand(struct kvp_pager *pager)
{
	struct kvp_values *values = kvp_values_of(pager);
	struct kvp_errand *errand;
	int err = kvp_cache_charge(pager, ERRAND_BYTES);

	if (err)
		return err;
	errand = malloc(sizeof(*errand));
	if (!errand) {
		kvp_cache_uncharge(pager, ERRAND_BYTES);
		return kvp_system_refused(ERRAND_BYTES);
	}
	kvp_list_add(&values->spare_errands, &errand->link);
	values->nr_errands++;
	values->nr_spare_errands++;
	return 0;
}

int kvp_errands_start(struct kvp_pager *pager)
{
	struct kvp_values *values = kvp_values_of(pager);
	int err = 0;

	if (values->nr_errands >= ideal_errands(pager))
		return 0;
	if (!values->promotions.nr_buckets)
		err = start_promotions(pager);
	while (!err && values->nr_errands < MIN_ERRANDS)
		err = add_errand(pager);
	while (!err && values->nr_errands < ideal_errands(pager) &&
	       kvp_cache_has_spare(pager, ERRAND_BYTES) && !add_errand(pager))
		;
	return err;
}

bool kvp_errands_are_started(const struct kvp_pager *pager)
{
	return kvp_values_of(pager)->nr_errands >= kvp_min(ideal_errands(pager), MIN_ERRANDS);
}

static struct kvp_errand *take_spare(struct kvp_values *values, struct kvp_list *link)
{
	kvp_list_remove(link);
	values->nr_spare_errands--;
	return container_of(link, struct kvp_errand, link);
}

static bool shrink_pool(struct kvp_pager *pager, uint32_t nr_errands)
{
	struct kvp_values *values = kvp_values_of(pager);
	uint32_t nr_former = values->nr_errands;

	kvp_list_for_each_safe(at, &values->spare_errands) {
		if (values->nr_errands <= nr_errands)
			break;
		free(take_spare(values, at));
		values->nr_errands--;
		kvp_cache_uncharge(pager, ERRAND_BYTES);
	}
	return values->nr_errands < nr_former;
}

bool kvp_errands_trim(struct kvp_pager *pager)
{
	return shrink_pool(pager, ideal_errands(pager));
}

void kvp_errands_destroy(struct kvp_pager *pager)
{
	struct kvp_index *promotions = &kvp_values_of(pager)->promotions;

	shrink_pool(pager, 0);
	if (promotions->nr_buckets)
		kvp_cache_uncharge(pager, BUCKET_BYTES);
	kvp_index_resize(promotions, 0);
}

void kvp_errands_wake_waiters(struct kvp_values *values)
{
	while (!kvp_list_empty(&values->errand_waiters)) {
		kvp_job_wake_first(&values->errand_waiters);
		kvp_list_remove(values->errand_waiters.next);
	}
}

struct kvp_errand *kvp_errand_take(struct kvp_job *job, enum kvp_store_op op, bool has_deadline)
{
	struct kvp_values *values = kvp_values_of(job->pager);
	struct kvp_errand *errand;

	kvp_job_stop_waiting(job);
	if (job->nr_errands >= values->nr_errands / 2 ||
	    (job->nr_errands > 1 && job->errand_bytes >= MAX_JOB_BYTES))
		return NULL;
	if (values->nr_spare_errands <= (has_deadline ? 0 : values->nr_errands / 4)) {
		kvp_list_add_tail(&values->errand_waiters, &job->wait_link);
		return NULL;
	}
	errand = take_spare(values, values->spare_errands.next);
	*errand = (struct kvp_errand){
		.req = { .op = op,
			 .space = job->batch.space->id,
			 .key = *kvp_job_key(job, job->next) },
		.pager = job->pager,
		.index = job->next,
	};
	kvp_storage_hold(job->pager);
	return errand;
}

void kvp_errand_lend_segments(struct kvp_errand *errand, const struct kvp_job *job)
{
	const struct kvp_block_item *item = kvp_job_item(job, errand->index);

	errand->req.segments = (const void *)item->segments;
	errand->req.nr_segments = item->nr_segments;
}

void kvp_errand_send(struct kvp_errand *errand, struct kvp_job *job, uint64_t len_bytes)
{
	errand->job = job;
	errand->len_bytes = len_bytes;
	job->nr_errands++;
	job->used_store = true;
	job->errand_bytes += len_bytes;
	kvp_store_submit(job->store, &errand->req);
}

void kvp_errand_dismiss(struct kvp_errand *errand)
{
	struct kvp_job *job = errand->job;

	errand->job = NULL;
	job->nr_errands--;
	job->errand_bytes -= errand->len_bytes;
	/* With all its items issued, only the last errand gives it something to do. */
	if (job->window || !job->nr_errands)
		kvp_job_wake(job);
}

void kvp_errand_release(struct kvp_errand *errand)
{
	struct kvp_values *values = kvp_values_of(errand->pager);

	kvp_list_add(&values->spare_errands, &errand->link);
	values->nr_spare_errands++;
	kvp_storage_put(errand->pager);
	kvp_errands_wake_waiters(values);
}

struct kvp_errand *kvp_errand_enter(struct kvp_store_req *req)
{
	struct kvp_errand *errand = container_of(req, struct kvp_errand, req);

	pthread_mutex_lock(&errand->pager->lock);
	return errand;
}

void kvp_errands_supersede(struct kvp_values *values, const struct kvp_key *key)
{
	struct kvp_index_node *node = kvp_index_find(&values->promotions, key);

	if (!node)
		return;
	kvp_index_remove(&values->promotions, node);
	container_of(node, struct kvp_errand, node)->promotes = false;
}

void kvp_values_forget(struct kvp_pager *pager, const struct kvp_key *key)
{
	struct kvp_value *value = kvp_value_find(pager, key);

	if (value)
		kvp_cache_remove(pager, &value->entry);
	kvp_errands_supersede(kvp_values_of(pager), key);
}
