/*
 * pressure.c - compress sequences because RAM is running short.
 *
 * Prompts that were waiting for their last chunk go first: their policies would
 * take as much anyway. Then "auto" sequences fill what is left to one level, as
 * water would: each may have the same fraction of its dense size. Shared pages
 * count for every sharer, since compressing makes them private.
 */
#include "pager/policy/pressure.h"

#include "pager/policy/compress.h"
#include "pager/policy/parts.h"

/* Relief starts when less than the first share of the capacity is free, and frees the second. */
#define START_SHARE 32
#define STOP_SHARE 12

#define for_each_seq(seq, pager) \
	for (struct kvp_seq *seq = container_of((pager)->sequences.next, struct kvp_seq, link); \
	     &seq->link != &(pager)->sequences; \
	     seq = container_of(seq->link.next, struct kvp_seq, link))

struct relief {
	struct kvp_pager *pager;
	struct kvp_seq *own;
	const struct kvp_demand *demand;
	struct kvp_list passes;
};

/* By how much the demand would leave less than 1/@share of the capacity free. 0: any. */
static uint64_t shortfall(const struct relief *relief, int64_t share)
{
	int64_t capacity = kvp_budget_capacity(relief->pager, relief->demand->metadata_bytes);
	int64_t excess =
		(int64_t)(relief->pager->committed_bytes + relief->demand->page_bytes) - capacity;

	excess += share && capacity > 0 ? capacity / share : 0;
	return excess > 0 ? excess : 0;
}

static bool is_available(const struct relief *relief, const struct kvp_seq *seq)
{
	return seq->policy && !seq->step_tokens && seq->nr_tokens &&
	       (seq == relief->own || (!seq->busy && !seq->policy->history.deferred));
}

static bool is_auto(const struct kvp_seq *seq)
{
	return seq->policy && seq->policy->spec.preset->has_ladder;
}

static struct kvp_pass *enlist(struct relief *relief, struct kvp_seq *seq)
{
	seq->busy = true;
	return kvp_compress_enlist(seq, &relief->passes);
}

static bool run_passes(struct relief *relief)
{
	if (kvp_list_empty(&relief->passes))
		return false;
	/* Admission, which comes next, says what is still lacking. */
	(void)kvp_compress(relief->pager, &relief->passes);
	kvp_list_for_each(at, &relief->passes) {
		struct kvp_seq *seq = container_of(at, struct kvp_pass, link)->seq;

		seq->busy = seq == relief->own;
	}
	kvp_list_init(&relief->passes);
	pthread_cond_broadcast(&relief->pager->progress);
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

/* An "auto" sequence's size if each had @level of its dense bytes. */
static uint64_t size_at(const struct kvp_seq *seq, double level)
{
	const struct kvp_standing *standing = &seq->policy->standing;

	return kvp_min(standing->footprint_bytes,
		       kvp_max((uint64_t)(level * (double)kvp_seq_dense_16bit_bytes(seq)),
			       standing->floor_bytes));
}

static uint64_t total_at(const struct relief *relief, double level, bool available_only)
{
	uint64_t bytes = 0;

	for_each_seq(seq, relief->pager)
		if (is_auto(seq))
			bytes += available_only && !is_available(relief, seq) ?
					 seq->policy->standing.footprint_bytes :
					 size_at(seq, level);
	return bytes;
}

/* Also returns the RAM that "auto" sequences really take, counting shared pages once. */
static uint64_t take_standings(const struct relief *relief)
{
	uint64_t others_bytes = 0, full_bytes = 0, beside_bytes = 0;

	for_each_seq(seq, relief->pager) {
		uint64_t page_bytes = kvp_seq_page_bytes(seq), footprint_bytes;

		if (!is_auto(seq)) {
			others_bytes += page_bytes;
			continue;
		}
		footprint_bytes = kvp_seq_full_footprint(seq);
		seq->policy->standing =
			(struct kvp_standing){ footprint_bytes, kvp_auto_floor(seq) };
		full_bytes += page_bytes;
		beside_bytes += footprint_bytes - page_bytes;
	}
	return kvp_min(full_bytes, kvp_max(kvp_excess(relief->pager->committed_bytes, others_bytes),
					   full_bytes / 1024)) +
	       beside_bytes;
}

/* @urgent: the demand does not fit at all, so those that are at hand must free all of it. */
static bool level_autos(struct relief *relief, bool urgent)
{
	struct kvp_pager *pager = relief->pager;
	uint64_t held_bytes = take_standings(relief);
	uint64_t allowed_bytes =
		kvp_excess(held_bytes, shortfall(relief, urgent ? START_SHARE : STOP_SHARE));
	double low = 0, high = 4;

	/* Nothing is thrown away for a demand that would be refused all the same. */
	if (!pager->swap &&
	    total_at(relief, 0, urgent) > kvp_excess(held_bytes, shortfall(relief, 0)))
		return false;
	for (int i = 0; i < 24; i++) {
		double level = (low + high) / 2;

		*(total_at(relief, level, urgent) > allowed_bytes ? &high : &low) = level;
	}
	for_each_seq(seq, pager) {
		struct kvp_history *history;
		struct kvp_pass *pass;

		if (!is_auto(seq) || !is_available(relief, seq) ||
		    size_at(seq, low) == seq->policy->standing.footprint_bytes)
			continue;
		history = &seq->policy->history;
		/* With a disk the pressure may last, and only new tokens make another try
		 * worthwhile. */
		if (pager->swap && seq->nr_tokens - history->squeezed_at <
					   kvp_max(seq->model->page_tokens, seq->nr_tokens / 64))
			continue;
		history->squeezed_at = seq->nr_tokens;
		pass = enlist(relief, seq);
		pass->target_bytes = size_at(seq, low);
		pass->may_evict = !pager->swap;
	}
	return run_passes(relief);
}

bool kvp_pressure_relieve(struct kvp_pager *pager, struct kvp_seq *own,
			  const struct kvp_demand *demand)
{
	struct relief relief = { .pager = pager, .own = own, .demand = demand };
	bool did = false;

	if (!pager->nr_lossy || !shortfall(&relief, START_SHARE))
		return false;
	kvp_list_init(&relief.passes);
	/* With a disk, a prompt can wait there, and be judged as a whole. */
	if (!pager->swap && shortfall(&relief, 0))
		did |= finish_waiting_prompts(&relief);
	if (shortfall(&relief, START_SHARE))
		did |= level_autos(&relief, false);
	if (!pager->swap && shortfall(&relief, 0))
		did |= level_autos(&relief, true);
	return did;
}
