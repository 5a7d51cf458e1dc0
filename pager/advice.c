/* advice.c - act on what the engine knows of a sequence's future. */
#include <sched.h>

#include "pager/recall/recall.h"
#include "pager/reclaim.h"
#include "pager/swap_space.h"
#include "pager/transfer.h"

/* Bounds how long the lock is held, so that paging out a long sequence stalls no other. */
#define BATCH_PAGES 4096

static void let_others_in(struct kvp_pager *pager)
{
	kvp_pager_leave(pager);
	sched_yield();
	pthread_mutex_lock(&pager->lock);
}

static bool is_outgoing(const struct kvp_page *page)
{
	return page->frame &&
	       (page->frame->state == KVP_FRAME_LAUNDRY || page->frame->state == KVP_FRAME_WRITING);
}

static void unmap_all(struct kvp_seq *seq)
{
	uint64_t batch_bytes = (uint64_t)BATCH_PAGES * seq->pager->plan.smallest_frame_bytes;

	seq->hand = 0;
	while (kvp_reclaim_seq(seq, batch_bytes) && seq->nr_mapped)
		let_others_in(seq->pager);
}

static int await_writes(const struct kvp_seq *seq)
{
	struct kvp_pager *pager = seq->pager;
	uint64_t nr_seen = 0;
	int err = 0;

	for (uint32_t stream = 0; !err && stream < seq->model->nr_streams; stream++) {
		const struct kvp_table *table = &seq->tables[stream];

		for (uint32_t i = table->first_page;
		     !err && pager->outgoing_bytes && i < table->nr_pages; i++) {
			while (!err && is_outgoing(table->pages[i])) {
				kvp_transfers_start(pager);
				if (kvp_writeback_stuck(pager))
					err = kvp_swap_space_unstick(pager);
				else
					kvp_pager_sleep(pager);
				nr_seen = 0;
			}
			if (++nr_seen % BATCH_PAGES == 0)
				let_others_in(pager);
		}
	}
	return err;
}

static int page_out(struct kvp_seq *seq)
{
	struct kvp_pager *pager = seq->pager;
	uint64_t own_bytes = kvp_seq_page_bytes(seq);
	int err;

	do {
		uint64_t in_use = kvp_swap_used_bytes(pager) + pager->outgoing_bytes;

		err = pager->swap ? kvp_swap_space_grow(
					    pager, 0,
					    kvp_min(in_use + own_bytes, pager->committed_bytes)) :
				    0;
	} while (err > 0);
	kvp_writeback_retry(pager);
	unmap_all(seq);
	return err ? err : await_writes(seq);
}

static int advise(struct kvp_seq *seq, enum kvp_advice advice)
{
	int err;

	if (advice < KVP_ADVICE_WILLNEED || advice > KVP_ADVICE_PAGEOUT)
		return kvp_fail(-EINVAL, "there is no advice number %d", (int)advice);
	if (!seq->pager->spills || seq->pinned)
		return 0;
	kvp_list_remove(&seq->prefetch_link);
	if (advice == KVP_ADVICE_WILLNEED) {
		kvp_reclaim_note_use(seq);
		seq->prefetch_stream = seq->prefetch_page = 0;
		kvp_list_add_tail(&seq->pager->prefetching, &seq->prefetch_link);
		return 0;
	}
	kvp_reclaim_note_idle(seq);
	if (advice != KVP_ADVICE_PAGEOUT)
		return 0;
	err = page_out(seq);
	return err || !seq->recall ? err : page_out(seq->recall->archive);
}

int kvp_seq_advise(struct kvp_seq *seq, enum kvp_advice advice)
{
	int err = kvp_seq_enter(seq);

	if (err)
		return err;
	err = seq->latent ? advise(seq->latent, advice) : 0;
	return kvp_seq_leave(seq, err ? err : advise(seq, advice));
}
