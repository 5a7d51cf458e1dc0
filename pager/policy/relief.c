/*
 * relief.c - choose which sequences give up RAM, and how much.
 *
 * Prompts that were waiting for their last chunk go first: their policies would
 * take as much anyway. Then "auto" sequences fill what is left to one level, as
 * water would: each may have the same fraction of its dense size.
 *
 * Compressing a shared page makes a private copy, and frees nothing until every
 * sharer has done so. Forks therefore either all leave their shared pages
 * together, or all leave them alone, whichever gives the higher level.
 */
#include "pager/policy/relief.h"

#include "pager/cache/share.h"
#include "pager/policy/compress.h"
#include "pager/policy/parts.h"
#include "pager/recall/twin.h"

/* An f32 sequence with its metadata takes a little over twice its dense 16-bit size. */
#define HIGHEST_LEVEL 4

uint64_t kvp_relief_shortfall(const struct kvp_relief *relief, int64_t share)
{
	int64_t capacity = kvp_budget_capacity(relief->pager, relief->demand.metadata_bytes) +
			   (int64_t)(relief->disk_bytes + kvp_cache_yield_bytes(relief->pager));
	int64_t excess =
		(int64_t)(relief->pager->committed_bytes + relief->demand.page_bytes) - capacity;

	/* Archives are no reason to compress while the lower tier has room for them. */
	if (relief->spills)
		excess -= (int64_t)(relief->pager->archived_bytes + relief->demand.archived_bytes);
	excess += share && capacity > 0 ?
			  (int64_t)kvp_min(capacity, relief->margin_base_bytes) / share :
			  0;
	return excess > 0 ? excess : 0;
}

static bool is_available(const struct kvp_relief *relief, const struct kvp_seq *seq)
{
	return seq->policy && !seq->outer && !seq->step_tokens &&
	       (seq == relief->own || (!seq->busy && !seq->policy->history.deferred));
}

/* With a disk the pressure may last, and only new tokens make another try worthwhile. */
bool kvp_relief_reaches(const struct kvp_relief *relief, const struct kvp_seq *seq)
{
	return kvp_seq_is_auto(seq) && is_available(relief, seq) &&
	       (!relief->spills || seq->nr_tokens - seq->policy->history.squeezed_at >=
					   kvp_max(seq->model->page_tokens, seq->nr_tokens / 64));
}

static struct kvp_pass *enlist(struct kvp_relief *relief, struct kvp_seq *seq)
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
			if (frozen && kvp_entry_sharers(table, i) > 1)
				table->ledger->extras[i].owner_bits |= KVP_PAGE_FROZEN;
		}
	}
}

static bool run_passes(struct kvp_relief *relief)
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

bool kvp_relieve_by_prompts(struct kvp_relief *relief)
{
	kvp_for_each_seq(seq, relief->pager)
		if (is_available(relief, seq) && !kvp_seq_is_auto(seq) &&
		    seq->policy->history.compressed_at != seq->nr_tokens)
			enlist(relief, seq);
	return run_passes(relief);
}

/* The "auto" sequences that cannot be compressed now, chained by family. */
struct absentees {
	const struct kvp_policy *chains[1024];
};

static size_t chain_of(const struct absentees *absentees, const struct kvp_policy *policy)
{
	return policy->history.family % ARRAY_SIZE(absentees->chains);
}

static void find_absentees(const struct kvp_relief *relief, struct absentees *absentees)
{
	kvp_for_each_seq(seq, relief->pager) {
		if (!kvp_seq_is_auto(seq) || kvp_relief_reaches(relief, seq))
			continue;
		seq->policy->next_absent = absentees->chains[chain_of(absentees, seq->policy)];
		absentees->chains[chain_of(absentees, seq->policy)] = seq->policy;
	}
}

static bool family_is_at_hand(const struct absentees *absentees, const struct kvp_policy *policy)
{
	const struct kvp_policy *other = absentees->chains[chain_of(absentees, policy)];

	while (other && other->history.family != policy->history.family)
		other = other->next_absent;
	return !other;
}

/* Another thread's ledger cannot be read, so there each page that could be a twin counts as one. */
static uint32_t sharers_of(const struct kvp_relief *relief, const struct kvp_table *table,
			   uint32_t index)
{
	const struct kvp_seq *seq = table->seq;
	const struct kvp_page *page = table->pages[index];

	if (!page)
		return 0;
	if (seq == relief->own || !seq->busy)
		return kvp_entry_sharers(table, index);
	return kvp_div_up(page->refs,
			  seq->recall && table->refs[index].format == table->format ? 2 : 1);
}

/* Returns the RAM that stands behind the standing's footprint, with shared pages split evenly. */
static uint64_t take_standing(const struct kvp_relief *relief, struct kvp_seq *seq,
			      bool may_unshare)
{
	struct kvp_standing *standing = &seq->policy->standing;
	uint64_t shared_bytes = 0, own_share_bytes = 0, nr_shared_slots = 0,
		 dense_bytes = kvp_seq_dense_16bit_bytes(seq);

	for (const struct kvp_table *table = seq->tables;
	     table < seq->tables + seq->model->nr_streams; table++) {
		for (uint32_t i = 0; i < table->nr_pages; i++) {
			uint32_t nr_sharers = sharers_of(relief, table, i);
			uint32_t frame_bytes =
				nr_sharers > 1 ? kvp_entry_class(table, i)->frame_bytes : 0;

			shared_bytes += frame_bytes;
			own_share_bytes += frame_bytes / kvp_max(nr_sharers, 1);
			nr_shared_slots += frame_bytes ? table->refs[i].nr_tokens : 0;
		}
	}
	*standing = (struct kvp_standing){ kvp_seq_full_footprint(seq), kvp_auto_floor(seq),
					   dense_bytes, 0 };
	if (!shared_bytes || may_unshare)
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
static uint64_t total_at(const struct kvp_relief *relief, double level)
{
	uint64_t bytes = 0;

	kvp_for_each_seq(seq, relief->pager)
		if (kvp_seq_is_auto(seq))
			bytes += size_at(seq, relief->urgent && !kvp_relief_reaches(relief, seq) ?
						      HIGHEST_LEVEL :
						      level);
	return bytes;
}

/* Takes the standings. Negative if no level is low enough to let the demand in. */
static double find_level(const struct kvp_relief *relief, bool may_unshare)
{
	uint64_t held_bytes = 0, allowed_bytes;
	double low = 0, high = HIGHEST_LEVEL;
	struct absentees absentees = { 0 };

	find_absentees(relief, &absentees);
	kvp_for_each_seq(seq, relief->pager)
		if (kvp_seq_is_auto(seq))
			held_bytes += take_standing(
				relief, seq,
				may_unshare && family_is_at_hand(&absentees, seq->policy));
	if (total_at(relief, 0) + kvp_relief_shortfall(relief, 0) > held_bytes)
		return -1;
	allowed_bytes = kvp_excess(
		held_bytes, kvp_relief_shortfall(relief, relief->urgent ? 0 : KVP_STOP_SHARE));
	for (int i = 0; i < 24; i++) {
		double level = (low + high) / 2;

		if (total_at(relief, level) > allowed_bytes)
			high = level;
		else
			low = level;
	}
	return low;
}

bool kvp_relief_is_possible(const struct kvp_relief *relief)
{
	return find_level(relief, true) >= 0;
}

bool kvp_relieve_by_level(struct kvp_relief *relief)
{
	struct kvp_pager *pager = relief->pager;
	double unshared_level, level;
	bool any = false;

	kvp_for_each_seq(seq, pager)
		any |= kvp_relief_reaches(relief, seq);
	if (!any)
		return false;
	/* Unsharing loses much at once, so it comes late. */
	unshared_level = relief->spills || !kvp_relief_shortfall(relief, 2 * KVP_START_SHARE) ?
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
	kvp_for_each_seq(seq, pager) {
		const struct kvp_standing *standing =
			kvp_relief_reaches(relief, seq) ? &seq->policy->standing : NULL;
		uint64_t target_bytes = standing ? size_at(seq, level > 0 ? level : 0) : 0;
		struct kvp_pass *pass;

		if (!standing || target_bytes == standing->footprint_bytes)
			continue;
		seq->policy->history.squeezed_at = seq->nr_tokens;
		set_frozen(seq, standing->frozen_bytes);
		pass = enlist(relief, seq);
		target_bytes += standing->frozen_bytes;
		/* In a prompt it goes straight to its ratio, since nothing is lost for good. */
		if (!seq->recall || !pass->target_bytes || target_bytes < pass->target_bytes)
			pass->target_bytes = target_bytes;
		pass->may_evict = !relief->spills || seq->recall;
		pass->sharers_follow = true;
	}
	return run_passes(relief);
}
