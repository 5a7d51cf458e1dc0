/* advice.c - act on what the engine knows of a sequence's future. */
#include "pager/pace.h"
#include "pager/recall/recall.h"
#include "pager/reclaim.h"
#include "pager/swap_space.h"
#include "pager/transfer.h"

static bool is_outgoing(const struct kvp_page *page)
{
	return page->frame &&
	       (page->frame->state == KVP_FRAME_LAUNDRY || page->frame->state == KVP_FRAME_WRITING);
}

static void unmap_all(struct kvp_seq *seq)
{
	uint64_t batch_bytes = (uint64_t)KVP_STINT_PAGES * seq->pager->plan.smallest_frame_bytes;
	uint64_t nr_done = 0;

	seq->hand = 0;
	while (kvp_reclaim_seq(seq, batch_bytes) && seq->nr_mapped)
		kvp_pace(seq->pager, &nr_done, KVP_STINT_PAGES);
}

static int await_writes(const struct kvp_seq *seq)
{
	struct kvp_pager *pager = seq->pager;
	uint64_t nr_done = 0;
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
			}
			kvp_pace(pager, &nr_done, 1);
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
