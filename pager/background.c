/* background.c - the thread that reclaims between the watermarks and prefetches on advice. */
#include "pager/background.h"

#include <sched.h>

#include "pager/budget.h"
#include "pager/fault.h"
#include "pager/reclaim.h"
#include "pager/room.h"
#include "pager/transfer.h"
#include "pager/values/values.h"

/* Bounds how long the lock is held. */
#define BATCH_BYTES (2 * MIB)

static bool should_reclaim(const struct kvp_pager *pager)
{
	return pager->kept_bytes > (pager->reclaiming ? kvp_watermark_stop(pager) :
							kvp_watermark_start(pager)) &&
	       pager->outgoing_bytes < pager->plan.window_bytes && !kvp_writeback_stuck(pager) &&
	       !kvp_values_can_yield(pager);
}

static bool should_prefetch(const struct kvp_pager *pager)
{
	return !kvp_list_empty(&pager->prefetching) &&
	       pager->incoming_bytes < pager->plan.window_bytes / 2;
}

void kvp_background_poke(struct kvp_pager *pager)
{
	/* Others may have freed what it was after. */
	if (pager->reclaiming && pager->kept_bytes <= kvp_watermark_stop(pager))
		pager->reclaiming = false;
	if (pager->spills && (should_reclaim(pager) || should_prefetch(pager)))
		pthread_cond_signal(&pager->reclaimer_wanted);
}

bool kvp_background_reclaim(struct kvp_pager *pager)
{
	uint64_t stop = kvp_watermark_stop(pager);
	bool progressed;

	if (!should_reclaim(pager))
		return false;
	progressed = kvp_reclaim_patiently(pager, kvp_min(pager->kept_bytes - stop, BATCH_BYTES));
	pager->stats.background_reclaims += progressed && !pager->reclaiming;
	pager->reclaiming = progressed && pager->kept_bytes > stop;
	return progressed;
}

enum prefetch_result {
	PREFETCH_GO_ON,
	PREFETCH_WAIT, /* for a completion, which pokes us */
	PREFETCH_GIVE_UP,
};

static enum prefetch_result prefetch_entry(struct kvp_table *table, uint32_t index)
{
	struct kvp_pager *pager = table->seq->pager;
	const struct kvp_page *page = table->pages[index];

	if (!page || kvp_entry_state(table, index) != KVP_ENTRY_UNMAPPED)
		return PREFETCH_GO_ON;
	if (!(page->frame && page->frame->keeps) &&
	    !kvp_reclaim_make_way(pager, kvp_entry_class(table, index)->frame_bytes))
		return PREFETCH_GIVE_UP;
	if (kvp_fault_ahead(table, index, KVP_ENTRY_AHEAD))
		return PREFETCH_GO_ON;
	kvp_transfers_start(pager);
	return kvp_transfers_pending(pager) ? PREFETCH_WAIT : PREFETCH_GIVE_UP;
}

static enum prefetch_result prefetch_seq(struct kvp_seq *seq)
{
	for (; seq->prefetch_stream < seq->model->nr_streams;
	     seq->prefetch_stream++, seq->prefetch_page = 0) {
		struct kvp_table *table = &seq->tables[seq->prefetch_stream];
		uint32_t first = kvp_table_first_visible(
			table, seq->model->streams[seq->prefetch_stream].window, seq->nr_tokens);

		seq->prefetch_page = kvp_max(seq->prefetch_page, kvp_max(first, table->first_page));
		for (; seq->prefetch_page < table->mapped_from; seq->prefetch_page++) {
			enum prefetch_result result =
				should_prefetch(seq->pager) ?
					prefetch_entry(table, seq->prefetch_page) :
					PREFETCH_WAIT;

			if (result != PREFETCH_GO_ON)
				return result;
		}
	}
	return PREFETCH_GO_ON;
}

static bool prefetch_batch(struct kvp_pager *pager)
{
	struct kvp_seq *seq;
	enum prefetch_result result;

	if (!should_prefetch(pager))
		return false;
	seq = kvp_list_first(&pager->prefetching, struct kvp_seq, prefetch_link);
	/* It is about to run, so it must not be the idle sequence that makes way. */
	kvp_reclaim_note_use(seq);
	result = prefetch_seq(seq);
	kvp_transfers_start(pager);
	if (result != PREFETCH_WAIT)
		kvp_list_remove(&seq->prefetch_link);
	return result != PREFETCH_WAIT;
}

static void *run(void *arg)
{
	struct kvp_pager *pager = arg;

	pthread_mutex_lock(&pager->lock);
	while (!pager->closing) {
		if (!kvp_background_reclaim(pager) && !prefetch_batch(pager)) {
			pthread_cond_wait(&pager->reclaimer_wanted, &pager->lock);
			continue;
		}
		pthread_cond_broadcast(&pager->progress);
		pthread_mutex_unlock(&pager->lock);
		sched_yield();
		pthread_mutex_lock(&pager->lock);
	}
	pthread_mutex_unlock(&pager->lock);
	return NULL;
}

int kvp_background_start(struct kvp_pager *pager)
{
	return kvp_thread_start(&pager->reclaimer, "kvp-reclaim", run, pager);
}
