/* reclaim.c - choose which pages give up their frames. */
#include "pager/reclaim.h"

#include "pager/budget.h"
#include "pager/cache/share.h"
#include "pager/recall/recall.h"
#include "pager/transfer.h"

struct sweep {
	enum kvp_reclaim_level level;
	uint64_t wanted_bytes;
	bool unmapped_any;
	bool skipped_any; /* in this sequence */
	bool passed_victims; /* a table that is in use has pages to give */
};

void kvp_reclaim_note_use(struct kvp_seq *seq)
{
	if (seq->latent)
		kvp_reclaim_note_use(seq->latent);
	if (seq->recall)
		kvp_reclaim_note_use(seq->recall->archive);
	seq->last_used = kvp_seq_is_carrier(seq) ? 0 : seq->pager->clock;
	seq->may_trail = true;
	kvp_list_remove(&seq->lru_link);
	kvp_list_remove(&seq->bulky_link);
	kvp_list_remove(&seq->trailing_link);
	kvp_seq_update_lru(seq);
}

/*
 * Idleness is relative: a sequence is idle once it has rested twice as long as
 * some other did between two runs. Sequences that take turns, however slowly,
 * thus never count as idle, and one that waits for its user soon does.
 */
void kvp_reclaim_note_run(struct kvp_seq *seq)
{
	struct kvp_pager *pager = seq->pager;
	uint64_t rest = ++pager->clock - seq->last_used;

	if (seq->has_run)
		pager->idle_horizon =
			kvp_max(pager->idle_horizon, kvp_excess(pager->clock, 2 * rest));
	seq->has_run = true;
	kvp_reclaim_note_use(seq);
}

static void move_to_front(struct kvp_list *list, struct kvp_list *link)
{
	if (kvp_list_empty(link))
		return;
	kvp_list_remove(link);
	kvp_list_add(list, link);
}

void kvp_reclaim_note_idle(struct kvp_seq *seq)
{
	struct kvp_pager *pager = seq->pager;

	seq->last_used = 0;
	move_to_front(&pager->lru, &seq->lru_link);
	move_to_front(seq->hidden ? &pager->hidden : &pager->bulky, &seq->bulky_link);
	move_to_front(&pager->trailing, &seq->trailing_link);
	if (seq->recall)
		kvp_reclaim_note_idle(seq->recall->archive);
}

/* The entries below this are fair game at @level. */
static uint32_t level_end(const struct kvp_seq *seq, uint32_t stream, enum kvp_reclaim_level level)
{
	const struct kvp_table *table = &seq->tables[stream];

	if (level == KVP_RECLAIM_BEHIND)
		return kvp_table_first_visible(table, seq->model->streams[stream].window,
					       seq->nr_tokens);
	if (level == KVP_RECLAIM_BULK)
		return table->nr_slots / seq->model->page_tokens;
	return kvp_table_used_pages(table);
}

static void unmap(struct kvp_table *table, uint32_t index, struct sweep *sweep)
{
	const struct kvp_frame *frame = table->pages[index]->frame;

	if (frame->maps == 1) {
		sweep->wanted_bytes = kvp_excess(sweep->wanted_bytes, kvp_frame_bytes(frame));
		table->seq->pager->stats.pages_dropped += frame->state == KVP_FRAME_CLEAN;
	}
	kvp_entry_set(table, index, KVP_ENTRY_UNMAPPED);
	table->seq->stays_resident = false;
	sweep->unmapped_any = true;
}

static void sweep_table(struct kvp_table *table, uint32_t end, struct sweep *sweep)
{
	bool windows = table->nr_window &&
		       (sweep->level == KVP_RECLAIM_IDLE || sweep->level == KVP_RECLAIM_WINDOWS);
	uint32_t i = windows ? table->first_page : kvp_max(table->first_page, table->lowest_kept);

	if (table->nr_claims || table->nr_holds) {
		sweep->skipped_any = true;
		sweep->passed_victims |= table->nr_kept && i < end;
		return;
	}
	for (; i < end && sweep->wanted_bytes && (table->nr_kept || windows); i++) {
		enum kvp_entry_state state = kvp_entry_state(table, i);

		if (i == table->awaited)
			sweep->skipped_any = true;
		else if (kvp_entry_is_kept(state) || (windows && state == KVP_ENTRY_WINDOW))
			unmap(table, i, sweep);
	}
	table->lowest_kept = kvp_max(table->lowest_kept, kvp_min(i, table->awaited));
}

/*
 * A clock hand empties one table after another. That makes long runs on disk,
 * and spreads the swapped pages over the layers, where reading them overlaps
 * with computation.
 */
static void sweep_seq(struct kvp_seq *seq, struct sweep *sweep)
{
	uint32_t nr_streams = seq->model->nr_streams;

	sweep->skipped_any = false;
	for (uint32_t n = 0; n < nr_streams; n++) {
		sweep_table(&seq->tables[seq->hand], level_end(seq, seq->hand, sweep->level),
			    sweep);
		if (!sweep->wanted_bytes)
			return;
		seq->hand = (seq->hand + 1) % nr_streams;
	}
	if (sweep->skipped_any)
		return;
	seq->may_trail = false;
	seq->may_have_bulk &= sweep->level == KVP_RECLAIM_BEHIND;
	kvp_seq_update_lru(seq);
}

static bool is_idle(const struct kvp_seq *seq)
{
	return seq->last_used <= seq->pager->idle_horizon && !seq->step_tokens && !seq->busy;
}

/* @link_offset is that of the sequences' member that links @list. */
static void sweep_list(struct kvp_list *list, size_t link_offset, struct sweep *sweep)
{
	kvp_list_for_each_safe(at, list) {
		struct kvp_seq *seq = (void *)((char *)at - link_offset);
		bool only_idle = sweep->level == KVP_RECLAIM_IDLE;

		if (!sweep->wanted_bytes ||
		    (only_idle && seq->last_used > seq->pager->idle_horizon))
			return;
		if (!only_idle || is_idle(seq->owner ? seq->owner : seq->outer ? seq->outer : seq))
			sweep_seq(seq, sweep);
	}
}

static void sweep_level(struct kvp_pager *pager, struct sweep *sweep)
{
	if (sweep->level == KVP_RECLAIM_BEHIND)
		sweep_list(&pager->trailing, offsetof(struct kvp_seq, trailing_link), sweep);
	else if (sweep->level == KVP_RECLAIM_BULK)
		sweep_list(&pager->bulky, offsetof(struct kvp_seq, bulky_link), sweep);
	else
		sweep_list(&pager->lru, offsetof(struct kvp_seq, lru_link), sweep);
}

/* Carriers and archives go first, and give up pages even while they are in use. */
static void sweep_hidden(struct kvp_pager *pager, struct sweep *sweep)
{
	sweep->level = KVP_RECLAIM_BULK;
	sweep_list(&pager->hidden, offsetof(struct kvp_seq, bulky_link), sweep);
}

static bool reclaim(struct kvp_pager *pager, uint64_t target_bytes, enum kvp_reclaim_level deepest,
		    bool patient)
{
	uint64_t cached_bytes = kvp_cache_reclaim(pager, target_bytes);
	struct sweep sweep = { .wanted_bytes = kvp_excess(target_bytes, cached_bytes),
			       .unmapped_any = cached_bytes };

	sweep_hidden(pager, &sweep);
	for (sweep.level = KVP_RECLAIM_IDLE;
	     sweep.level <= deepest && !(patient && sweep.passed_victims); sweep.level++)
		sweep_level(pager, &sweep);
	kvp_transfers_start(pager);
	return sweep.unmapped_any;
}

bool kvp_reclaim(struct kvp_pager *pager, uint64_t target_bytes, enum kvp_reclaim_level deepest)
{
	return reclaim(pager, target_bytes, deepest, false);
}

bool kvp_reclaim_patiently(struct kvp_pager *pager, uint64_t target_bytes)
{
	return reclaim(pager, target_bytes, KVP_RECLAIM_TAILS, true);
}

bool kvp_reclaim_seq(struct kvp_seq *seq, uint64_t target_bytes)
{
	struct sweep sweep = { .level = KVP_RECLAIM_WINDOWS, .wanted_bytes = target_bytes };

	sweep_seq(seq, &sweep);
	kvp_transfers_start(seq->pager);
	return sweep.unmapped_any;
}

bool kvp_reclaim_make_way(struct kvp_pager *pager, uint32_t frame_bytes)
{
	uint64_t limit = kvp_watermark_stop(pager);

	if (kvp_writeback_stuck(pager))
		return pager->kept_bytes + pager->outgoing_bytes + frame_bytes <= limit;
	if (pager->kept_bytes + frame_bytes > limit)
		kvp_reclaim(pager, pager->plan.cluster_bytes, KVP_RECLAIM_IDLE);
	return pager->kept_bytes + frame_bytes <= limit;
}
