/*
 * pressure.c - compress sequences because RAM is running short.
 *
 * Prompts that were waiting for their last chunk go first: their policies would
 * take as much anyway. Then "auto" sequences fill what is left to one level, as
 * water would: each may have the same fraction of its dense size.
 *
 * Compressing a shared page makes a private copy, and frees nothing until every
 * sharer has done so. Forks therefore either all leave their shared pages
 * together, or all leave them alone, whichever gives the higher level.
 */
#include "pager/policy/pressure.h"

#include <time.h>

#include "pager/policy/compress.h"
#include "pager/policy/parts.h"

/* Relief starts when less than the first share of the capacity is free, and frees the second. */
#define START_SHARE INT64_C(16)
#define STOP_SHARE 8
#define REFUSAL_SHARE 6
/* An f32 sequence with its metadata takes a little over twice its dense 16-bit size. */
#define HIGHEST_LEVEL 4

#define for_each_seq(seq, pager) \
	for (struct kvp_seq *seq = container_of((pager)->sequences.next, struct kvp_seq, link); \
	     &seq->link != &(pager)->sequences; \
	     seq = container_of(seq->link.next, struct kvp_seq, link))

struct relief {
	struct kvp_pager *pager;
	struct kvp_seq *own;
	struct kvp_demand demand;
	bool spills; /* the disk has room, so nothing need be evicted or unshared */
	uint64_t disk_bytes; /* counted as capacity, once it is nearly full */
	bool urgent; /* the demand does not fit at all, so those at hand must free all of it */
	uint64_t margin_base_bytes; /* a small sequence is not squeezed for the margin of a large
				       pager */
	double fair_level; /* if all took part */
	struct kvp_list passes;
};

/* By how much the demand would leave less than 1/@share of the capacity free. 0: none of it. */
static uint64_t shortfall(const struct relief *relief, int64_t share)
{
	int64_t capacity = kvp_budget_capacity(relief->pager, relief->demand.metadata_bytes) +
			   (int64_t)relief->disk_bytes;
	int64_t excess =
		(int64_t)(relief->pager->committed_bytes + relief->demand.page_bytes) - capacity;

	excess += share && capacity > 0 ?
			  (int64_t)kvp_min(capacity, relief->margin_base_bytes) / share :
			  0;
	return excess > 0 ? excess : 0;
}

static bool is_available(const struct relief *relief, const struct kvp_seq *seq)
{
	return seq->policy && !seq->step_tokens &&
	       (seq == relief->own || (!seq->busy && !seq->policy->history.deferred));
}

static bool is_auto(const struct kvp_seq *seq)
{
	return seq->policy && seq->policy->spec.preset->is_auto && seq->nr_tokens;
}

/* With a disk the pressure may last, and only new tokens make another try worthwhile. */
static bool is_candidate(const struct relief *relief, const struct kvp_seq *seq)
{
	return is_auto(seq) && is_available(relief, seq) &&
	       (!relief->spills || seq->nr_tokens - seq->policy->history.squeezed_at >=
					   kvp_max(seq->model->page_tokens, seq->nr_tokens / 64));
}

static struct kvp_pass *enlist(struct relief *relief, struct kvp_seq *seq)
{
	seq->busy = true;
	return kvp_compress_enlist(seq, &relief->passes);
}

static void set_frozen(struct kvp_seq *seq, bool frozen)
{
	for (struct kvp_table *table = seq->tables; table < seq->tables + seq->model->nr_streams;
	     table++) {
		for (uint32_t i = 0; i < table->nr_pages; i++) {
			table->ledger->extras[i].owner_bits &= ~KVP_PAGE_FROZEN;
			if (frozen && table->pages[i]->refs > 1)
				table->ledger->extras[i].owner_bits |= KVP_PAGE_FROZEN;
		}
	}
}

static bool run_passes(struct relief *relief)
{
	struct kvp_pager *pager = relief->pager;

	if (kvp_list_empty(&relief->passes))
		return false;
	pager->relieving = true;
	/* Admission, which comes next, says what is still lacking. */
	(void)kvp_compress(pager, &relief->passes);
	pager->relieving = false;
	kvp_list_for_each(at, &relief->passes) {
		struct kvp_seq *seq = container_of(at, struct kvp_pass, link)->seq;

		set_frozen(seq, false);
		seq->busy = seq == relief->own;
	}
	kvp_list_init(&relief->passes);
	pthread_cond_broadcast(&pager->progress);
	return true;
}

static bool finish_waiting_prompts(struct relief *relief)
{
	for_each_seq(seq, relief->pager)
		if (is_available(relief, seq) && !is_auto(seq) &&
		    seq->policy->history.compressed_at != seq->nr_tokens)
			enlist(relief, seq);
	return run_passes(relief);
}

static bool family_is_at_hand(const struct relief *relief, const struct kvp_seq *seq)
{
	for_each_seq(other, relief->pager)
		if (is_auto(other) &&
		    other->policy->history.family == seq->policy->history.family &&
		    !is_candidate(relief, other))
			return false;
	return true;
}

/* Returns the RAM that stands behind the standing's footprint, with shared pages split evenly. */
static uint64_t take_standing(const struct relief *relief, struct kvp_seq *seq, bool may_unshare)
{
	struct kvp_standing *standing = &seq->policy->standing;
	uint64_t shared_bytes = 0, own_share_bytes = 0, nr_shared_slots = 0,
		 dense_bytes = kvp_seq_dense_16bit_bytes(seq);

	for (const struct kvp_table *table = seq->tables;
	     table < seq->tables + seq->model->nr_streams; table++) {
		for (uint32_t i = 0; i < table->nr_pages; i++) {
			uint32_t nr_sharers = table->pages[i] ? table->pages[i]->refs : 0;
			uint32_t frame_bytes =
				nr_sharers > 1 ? kvp_entry_class(table, i)->frame_bytes : 0;

			shared_bytes += frame_bytes;
			own_share_bytes += frame_bytes / kvp_max(nr_sharers, 1);
			nr_shared_slots += frame_bytes ? table->refs[i].nr_tokens : 0;
		}
	}
	*standing = (struct kvp_standing){ kvp_seq_full_footprint(seq), kvp_auto_floor(seq),
					   dense_bytes, 0 };
	if (!shared_bytes || (may_unshare && family_is_at_hand(relief, seq)))
		return standing->footprint_bytes - shared_bytes + own_share_bytes;
	standing->frozen_bytes = shared_bytes;
	standing->footprint_bytes -= shared_bytes;
	standing->floor_bytes +=
		nr_shared_slots * kvp_entry_bytes(seq->tables) / seq->model->page_tokens;
	standing->dense_bytes =
		kvp_excess(dense_bytes,
			   dense_bytes / seq->nr_tokens * nr_shared_slots / seq->model->nr_streams);
	return standing->footprint_bytes;
}

/* An "auto" sequence's size, less its frozen pages, if it had @level of its dense bytes. */
static uint64_t size_at(const struct kvp_seq *seq, double level)
{
	const struct kvp_standing *standing = &seq->policy->standing;

	return kvp_min(
		standing->footprint_bytes,
		kvp_max((uint64_t)(level * (double)standing->dense_bytes), standing->floor_bytes));
}

/* Unless it is urgent, those that are busy can be counted on to follow at their next step. */
static uint64_t total_at(const struct relief *relief, double level)
{
	uint64_t bytes = 0;

	for_each_seq(seq, relief->pager)
		if (is_auto(seq))
			bytes += size_at(seq, relief->urgent && !is_candidate(relief, seq) ?
						      HIGHEST_LEVEL :
						      level);
	return bytes;
}

/* Takes the standings. Negative if no level is low enough to let the demand in. */
static double find_level(const struct relief *relief, bool may_unshare)
{
	uint64_t held_bytes = 0, allowed_bytes;
	double low = 0, high = HIGHEST_LEVEL;

	for_each_seq(seq, relief->pager)
		if (is_auto(seq))
			held_bytes += take_standing(relief, seq, may_unshare);
	if (total_at(relief, 0) + shortfall(relief, 0) > held_bytes)
		return -1;
	allowed_bytes = kvp_excess(held_bytes, shortfall(relief, relief->urgent ? 0 : STOP_SHARE));
	for (int i = 0; i < 24; i++) {
		double level = (low + high) / 2;

		if (total_at(relief, level) > allowed_bytes)
			high = level;
		else
			low = level;
	}
	return low;
}

static bool level_autos(struct relief *relief)
{
	struct kvp_pager *pager = relief->pager;
	double unshared_level, level;
	bool any = false;

	for_each_seq(seq, pager)
		any |= is_candidate(relief, seq);
	if (!any)
		return false;
	/* Unsharing loses much at once, so it comes late.
	 */
	unshared_level = relief->spills || !shortfall(relief, 2 * START_SHARE) ?
				 -1 :
				 find_level(relief, true);
	level = find_level(relief, false);
	if (unshared_level > level)
		level = find_level(relief, true);
	/* A refusal can be retried and an eviction cannot, so a few do not pay for all. */
	if (relief->urgent && level < relief->fair_level / 2)
		return false;
	relief->fair_level = level;
	/* Nothing is thrown away for a demand that would be refused all the same. */
	if (level < 0 && !relief->spills) {
		pager->unmet_bytes = 0;
		return false;
	}
	for_each_seq(seq, pager) {
		const struct kvp_standing *standing =
			is_candidate(relief, seq) ? &seq->policy->standing : NULL;
		uint64_t target_bytes = standing ? size_at(seq, level > 0 ? level : 0) : 0;
		struct kvp_pass *pass;

		if (!standing || target_bytes == standing->footprint_bytes)
			continue;
		seq->policy->history.squeezed_at = seq->nr_tokens;
		set_frozen(seq, standing->frozen_bytes);
		pass = enlist(relief, seq);
		pass->target_bytes = target_bytes + standing->frozen_bytes;
		pass->may_evict = !relief->spills;
		pass->sharers_follow = true;
	}
	return run_passes(relief);
}

/* Another thread's relief holds the turns of all that were idle. */
static bool await_other_relief(struct kvp_pager *pager)
{
	bool waited = pager->relieving;

	while (pager->relieving)
		kvp_pager_sleep(pager);
	return waited;
}

/* What its next token will take. A batch begins row by row, and a row in a step cannot give way. */
static uint64_t imminent_bytes(const struct kvp_seq *seq)
{
	uint64_t bytes = 0;

	for (const struct kvp_table *table = seq->tables;
	     table < seq->tables + seq->model->nr_streams; table++)
		if (table->nr_slots % kvp_page_tokens(table) == 0 ||
		    table->pages[table->nr_pages - 1]->refs > 1)
			bytes += table->class->frame_bytes;
	return bytes;
}

static void size_up(struct relief *relief, const struct kvp_demand *demand)
{
	struct kvp_pager *pager = relief->pager;

	relief->demand.page_bytes = demand->page_bytes;
	relief->margin_base_bytes = 0;
	for_each_seq(seq, pager) {
		if (!is_auto(seq))
			continue;
		relief->margin_base_bytes += kvp_seq_page_bytes(seq) / 2 * 3;
		if (seq != relief->own && !seq->busy && !seq->step_tokens &&
		    seq->last_used > pager->idle_horizon)
			relief->demand.page_bytes += imminent_bytes(seq);
	}
	/* A sequence that asks again, perhaps for less, speaks for itself. */
	if (relief->own != pager->refused)
		relief->demand.page_bytes = kvp_max(relief->demand.page_bytes, pager->unmet_bytes);
}

/* Whether there is pressure. Sets *@slept if it waited for another thread's relief. */
static bool is_pressed(struct relief *relief, const struct kvp_demand *demand, bool *slept)
{
	struct kvp_pager *pager = relief->pager;
	uint64_t row_bytes = relief->own ? (uint64_t)relief->own->model->nr_streams *
						   pager->plan.largest_frame_bytes :
					   0;

	/* First by a bound that costs nothing to work out. */
	relief->demand = *demand;
	relief->demand.page_bytes += pager->unmet_bytes + pager->nr_lossy * row_bytes;
	relief->margin_base_bytes = UINT64_MAX;
	if (!shortfall(relief, START_SHARE))
		return false;
	*slept |= await_other_relief(pager);
	size_up(relief, demand);
	return shortfall(relief, START_SHARE);
}

bool kvp_pressure_relieve(struct kvp_pager *pager, struct kvp_seq *own,
			  const struct kvp_demand *demand)
{
	struct relief relief = { .pager = pager, .own = own, .spills = pager->swap };
	bool slept = false;

	if (!pager->nr_lossy)
		return false;
	kvp_list_init(&relief.passes);
	if (pager->swap) {
		if ((!own || is_candidate(&relief, own)) && is_pressed(&relief, demand, &slept))
			slept |= level_autos(&relief);
		relief.spills = false;
		relief.disk_bytes =
			pager->swap->limit_bytes - pager->swap->limit_bytes / START_SHARE;
	}
	if (!is_pressed(&relief, demand, &slept)) {
		pager->unmet_bytes = 0;
		return slept;
	}
	if (shortfall(&relief, 0))
		slept |= finish_waiting_prompts(&relief);
	if (shortfall(&relief, START_SHARE))
		slept |= level_autos(&relief);
	relief.demand = *demand;
	relief.urgent = true;
	if (shortfall(&relief, 0)) {
		slept |= await_other_relief(pager);
		slept |= level_autos(&relief);
	}
	return slept;
}

/* A thread with a step of its own open must not wait: others may be waiting for that one. */
static bool other_threads_may_yield(struct kvp_pager *pager, const struct kvp_seq *own)
{
	bool any = false;

	for_each_seq(seq, pager) {
		if (seq->step_tokens && pthread_equal(seq->stepper, pthread_self()))
			return false;
		any |= seq != own && seq->policy && seq->policy->spec.preset->is_auto &&
		       (seq->step_tokens || seq->busy);
	}
	return any;
}

bool kvp_pressure_await(struct kvp_seq *own, const struct kvp_demand *demand, uint64_t *patience_ns)
{
	struct kvp_pager *pager = own->pager;
	struct relief relief = { .pager = pager, .own = own, .demand = *demand };
	uint64_t start_ns, end_ns;
	struct timespec now;

	if (!pager->nr_lossy || pager->swap || !*patience_ns || !shortfall(&relief, 0) ||
	    !other_threads_may_yield(pager, own) || find_level(&relief, true) < 0)
		return false;
	pager->unmet_bytes = demand->page_bytes + demand->metadata_bytes;
	pager->refused = own;
	start_ns = kvp_now_ns();
	clock_gettime(CLOCK_REALTIME, &now);
	end_ns = now.tv_nsec + *patience_ns;
	pthread_cond_timedwait(&pager->progress, &pager->lock,
			       &(struct timespec){ now.tv_sec + (time_t)(end_ns / 1000000000),
						   (long)(end_ns % 1000000000) });
	*patience_ns = kvp_excess(*patience_ns, kvp_now_ns() - start_ns);
	return true;
}

void kvp_pressure_note_refusal(struct kvp_seq *seq, const struct kvp_demand *demand)
{
	struct kvp_pager *pager = seq->pager;
	uint64_t bytes = demand->page_bytes + demand->metadata_bytes;

	if (!pager->nr_lossy || pager->swap)
		return;
	/* The rest of its batch will be aborted, and ask again with it. */
	for_each_seq(other, pager)
		if (other->step_tokens && pthread_equal(other->stepper, pthread_self()))
			bytes += other->step_bytes;
	/* The engine may give up instead, so only refusals in a row add up to much. */
	pager->unmet_bytes =
		kvp_min(bytes, pager->budget_bytes / REFUSAL_SHARE * ++seq->nr_refusals);
	pager->refused = seq;
}

void kvp_pressure_forget(struct kvp_seq *seq)
{
	seq->nr_refusals = 0;
	if (seq->pager->refused == seq) {
		seq->pager->unmet_bytes = 0;
		seq->pager->refused = NULL;
	}
}
