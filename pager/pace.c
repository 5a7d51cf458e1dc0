/* pace.c - let other callers in during long work under the pager's lock. */
#include "pager/pace.h"

#include <time.h>

#include "pager/transfer.h"

/* A mutex is not fair: without a pause we would have it back before a waiter has woken. */
#define PAUSE_NS 50000

static bool has_company(const struct kvp_pager *pager)
{
	return pager->nr_entering || pager->nr_scans || pager->nr_holders || pager->nr_starved;
}

void kvp_pace(struct kvp_pager *pager, uint64_t *nr_done, uint64_t nr_pages)
{
	*nr_done += nr_pages;
	if (*nr_done < KVP_STINT_PAGES)
		return;
	*nr_done = 0;
	pager->nr_stints++;
	if (!has_company(pager))
		return;
	/* Or the laundry, with no write under way, would look stuck. */
	kvp_transfers_start(pager);
	pthread_cond_broadcast(&pager->progress);
	pthread_mutex_unlock(&pager->lock);
	nanosleep(&(struct timespec){ .tv_nsec = PAUSE_NS }, NULL);
	pthread_mutex_lock(&pager->lock);
}
