/* values.c - start and stop the block interface. */
#include "pager/values/values.h"

#include <assert.h>
#include <stdlib.h>

#include "pager/cache/share.h"
#include "pager/values/errand.h"

#define STATE_BYTES kvp_metadata_cost(sizeof(struct kvp_values))

static struct kvp_values *values_create(void)
{
	struct kvp_values *values = calloc(1, sizeof(*values));

	if (!values)
		return NULL;
	kvp_heap_init(&values->heap, kvp_value_moved);
	kvp_list_init(&values->starved);
	kvp_list_init(&values->spare_errands);
	kvp_list_init(&values->errand_waiters);
	kvp_list_init(&values->issuing);
	kvp_list_init(&values->queues);
	kvp_list_init(&values->runnable);
	pthread_cond_init(&values->work, NULL);
	return values;
}

int kvp_values_start(struct kvp_pager *pager)
{
	int err = kvp_cache_start(pager);

	if (err || kvp_values_of(pager))
		return err;
	err = kvp_cache_charge(pager, STATE_BYTES);
	if (err)
		return err;
	/* Another thread may have made it while that slept. */
	if (!kvp_values_of(pager)) {
		pager->cache->values = values_create();
		if (kvp_values_of(pager))
			return 0;
		err = kvp_system_refused(STATE_BYTES);
	}
	kvp_cache_uncharge(pager, STATE_BYTES);
	return err;
}

static bool is_used(const struct kvp_pager *pager)
{
	return pager->cache && kvp_values_of(pager);
}

bool kvp_values_trim(struct kvp_pager *pager)
{
	uint64_t len_bytes;

	if (!is_used(pager))
		return false;
	len_bytes = kvp_heap_shrink(&kvp_values_of(pager)->heap);
	kvp_cache_uncharge(pager, len_bytes);
	return len_bytes || kvp_errands_trim(pager);
}

uint64_t kvp_values_free_bytes(const struct kvp_pager *pager)
{
	return is_used(pager) ? kvp_values_of(pager)->heap.nr_free_pages * KVP_HEAP_PAGE_BYTES : 0;
}

static bool is_all_pinned(const struct kvp_pager *pager)
{
	return is_used(pager) && kvp_values_of(pager)->heap.nr_pages &&
	       !kvp_values_of(pager)->heap.nr_unpinned_chunks;
}

bool kvp_values_are_held(const struct kvp_pager *pager)
{
	return is_all_pinned(pager) && pager->cache->idle_bytes == kvp_values_of(pager)->idle_bytes;
}

bool kvp_values_await(struct kvp_pager *pager, bool may_wait)
{
	struct kvp_values *values;

	if (!is_all_pinned(pager))
		return false;
	values = kvp_values_of(pager);
	if (values->nr_overdue || values->is_hurried || !(values->nr_writes || may_wait))
		return false;
	values->nr_claimants++;
	kvp_pager_sleep(pager);
	if (!--values->nr_claimants)
		kvp_job_wake_first(&values->starved);
	/* Gets that overlap could keep the last chunks pinned for ever. */
	if (!values->nr_writes && is_all_pinned(pager))
		kvp_cache_evict(pager);
	return true;
}

bool kvp_values_can_yield(const struct kvp_pager *pager)
{
	return !pager->host && is_used(pager) && kvp_values_of(pager)->heap.nr_pages;
}

void kvp_values_drain(struct kvp_pager *pager)
{
	struct kvp_values *values;
	uint64_t ticket;

	if (!is_used(pager))
		return;
	values = kvp_values_of(pager);
	ticket = values->nr_tickets;
	while (!kvp_list_empty(&values->issuing) &&
	       kvp_list_first(&values->issuing, struct kvp_job, issue_link)->ticket < ticket)
		kvp_pager_sleep(pager);
}

int kvp_values_take_failure(struct kvp_pager *pager)
{
	int err = is_used(pager) ? kvp_first_error_raise(&kvp_values_of(pager)->failure) : 0;

	if (err)
		kvp_values_of(pager)->failure.err = 0;
	return err;
}

void kvp_values_stop(struct kvp_pager *pager)
{
	struct kvp_values *values;

	if (!is_used(pager))
		return;
	values = kvp_values_of(pager);
	while (values->nr_jobs || values->pinned_bytes ||
	       values->nr_spare_errands < values->nr_errands)
		kvp_pager_sleep(pager);
	kvp_queues_stop(pager);
}

void kvp_values_destroy(struct kvp_pager *pager)
{
	struct kvp_values *values;

	if (!is_used(pager))
		return;
	values = kvp_values_of(pager);
	while (kvp_values_trim(pager))
		;
	assert(!values->heap.nr_pages);
	kvp_errands_destroy(pager);
	pthread_cond_destroy(&values->work);
	free(values);
	pager->cache->values = NULL;
	kvp_cache_uncharge(pager, STATE_BYTES);
}
