/*
 * ageing.c - decide which archived pages stay in RAM.
 *
 * They get what the hot tokens leave of a ratio or, without one, of the budget. The hottest
 * pages that would fit there set a least heat. Such a page stays once it has been read, and
 * colder ones go only to make room for those.
 */
#include "pager/budget.h"
#include "pager/pace.h"
#include "pager/policy/parts.h"
#include "pager/ram.h"
#include "pager/recall/recall.h"
#include "pager/swap_space.h"
#include "pager/transfer.h"

/* Heat changes slowly, and a census looks at every page. */
#define CENSUS_INTERVAL 4
/* Looking at so many pages takes as long as dropping one. */
#define LOOKS_PER_PAGE 16

/* Of full pages, with their frames' bookkeeping. */
struct census {
	uint64_t kept_bytes[UINT8_MAX + 1]; /* by heat */
	uint64_t absent_bytes[UINT8_MAX + 1];
};

static uint64_t page_cost(const struct kvp_table *archived)
{
	return archived->class->frame_bytes + sizeof(struct kvp_frame);
}

static uint8_t heat_of(const struct kvp_table *archived, uint32_t index)
{
	const struct kvp_digest *digest =
		&archived->seq->owner->recall->digests[archived - archived->seq->tables];

	return index < digest->nr_pages ? digest->heat[index] : 0;
}

#define for_each_archived(table, seq) \
	for (struct kvp_table * (table) = (seq)->recall->archive->tables; \
	     (table) < (seq)->recall->archive->tables + (seq)->model->nr_streams; (table)++)

static uint64_t cached_bytes(const struct kvp_seq *seq)
{
	uint64_t bytes = 0;

	for_each_archived(table, seq) {
		bool has_tail = kvp_full_pages(table) < kvp_table_used_pages(table) &&
				kvp_entry_is_kept(kvp_entry_state(table, kvp_full_pages(table)));

		bytes += (table->nr_kept - has_tail) * page_cost(table);
	}
	return bytes;
}

static uint64_t allowed_bytes(const struct kvp_seq *seq, uint64_t held_bytes)
{
	const struct kvp_pager *pager = seq->pager;
	uint64_t bytes = held_bytes + kvp_excess(kvp_watermark_stop(pager), pager->kept_bytes);

	if (!kvp_ratio_limit(seq))
		return bytes;
	return kvp_min(bytes,
		       kvp_excess(kvp_ratio_limit(seq),
				  kvp_footprint_with_tails(seq) + kvp_recall_fixed_bytes(seq)));
}

/* May sleep. */
static void take_census(const struct kvp_seq *seq, struct census *census)
{
	uint64_t nr_done = 0;

	memset(census, 0, sizeof(*census));
	for_each_archived(table, seq) {
		uint64_t cost = page_cost(table);

		for (uint32_t i = table->first_page, end = kvp_full_pages(table); i < end; i++) {
			uint8_t heat = heat_of(table, i);
			bool is_kept = kvp_entry_is_kept(kvp_entry_state(table, i));

			/* Nobody is waiting for a page that has never been chosen. */
			if (is_kept || heat)
				(is_kept ? census->kept_bytes : census->absent_bytes)[heat] += cost;
		}
		kvp_pace(seq->pager, &nr_done, table->nr_pages / LOOKS_PER_PAGE);
	}
}

/* Unmaps all full pages that are colder than @heat, and @partial_bytes of those that have it. */
static uint64_t release(struct kvp_seq *seq, uint32_t heat, uint64_t partial_bytes)
{
	uint64_t bytes = 0, nr_done = 0;

	for_each_archived(table, seq) {
		for (uint32_t i = kvp_max(table->first_page, table->lowest_kept),
			      end = kvp_full_pages(table);
		     i < end; i++) {
			if (!kvp_entry_is_kept(kvp_entry_state(table, i)) ||
			    heat_of(table, i) >= heat + (partial_bytes > 0))
				continue;
			if (heat_of(table, i) == heat)
				partial_bytes = kvp_excess(partial_bytes, page_cost(table));
			bytes += page_cost(table);
			kvp_entry_set(table, i, KVP_ENTRY_UNMAPPED);
			nr_done++;
		}
		kvp_pace(seq->pager, &nr_done, table->nr_pages / LOOKS_PER_PAGE);
	}
	return bytes;
}

/* Returns the bytes that it let go of. May sleep, and reclaim may then have taken others. */
static uint64_t rebalance(struct kvp_seq *seq, uint64_t held_bytes, uint64_t limit_bytes)
{
	uint64_t hottest_bytes = 0, excess_bytes = held_bytes;
	uint32_t heat = UINT8_MAX + 1;
	struct census census;

	take_census(seq, &census);
	while (heat && hottest_bytes < limit_bytes) {
		uint64_t room_bytes = limit_bytes - hottest_bytes;

		heat--;
		hottest_bytes += census.kept_bytes[heat] + census.absent_bytes[heat];
		excess_bytes += kvp_min(census.absent_bytes[heat],
					kvp_excess(room_bytes, census.kept_bytes[heat]));
	}
	seq->recall->least_heat = kvp_min(heat, UINT8_MAX);
	excess_bytes = kvp_excess(excess_bytes, limit_bytes);
	if (!excess_bytes)
		return 0;
	for (heat = 0; heat < UINT8_MAX && census.kept_bytes[heat] < excess_bytes; heat++)
		excess_bytes -= census.kept_bytes[heat];
	return release(seq, heat, excess_bytes);
}

/* Otherwise the file grows only when RAM is short. */
static void make_swap_space(struct kvp_pager *pager)
{
	while (pager->swap && pager->archived_bytes > kvp_host_capacity(pager, 0) / 2 &&
	       kvp_swap_space_grow(pager, 0, pager->archived_bytes) > 0)
		;
}

/* Steps of several tokens may never end on a multiple. */
static bool is_census_due(const struct kvp_seq *seq)
{
	return seq->recall->is_active && seq->nr_tokens / CENSUS_INTERVAL !=
						 seq->policy->history.step_start / CENSUS_INTERVAL;
}

static void age(struct kvp_seq *seq)
{
	uint64_t held_bytes, limit_bytes;

	if (kvp_ratio_limit(seq))
		make_swap_space(seq->pager);
	held_bytes = cached_bytes(seq);
	limit_bytes = allowed_bytes(seq, held_bytes);
	if (held_bytes > limit_bytes || is_census_due(seq))
		held_bytes -= rebalance(seq, held_bytes, limit_bytes);
	seq->recall->room_bytes = kvp_excess(limit_bytes, held_bytes);
	kvp_transfers_start(seq->pager);
}

int kvp_recall_settle(struct kvp_seq *seq)
{
	int err = kvp_summarize(seq);

	if (seq->pager->spills)
		age(seq);
	return err;
}

bool kvp_recall_admits(const struct kvp_table *archived, uint32_t index)
{
	struct kvp_recall *recall = archived->seq->owner->recall;
	const struct kvp_pager *pager = archived->seq->pager;

	/* Whoever keeps it already, as a twin or a fork, pays for it. */
	if (archived->pages[index]->frame->keeps)
		return false;
	/* The next step appends to the last page. */
	if (index < kvp_full_pages(archived) && (heat_of(archived, index) < recall->least_heat ||
						 recall->room_bytes < page_cost(archived)))
		return false;
	if (pager->kept_bytes + archived->class->frame_bytes > kvp_watermark_stop(pager))
		return false;
	recall->room_bytes -= index < kvp_full_pages(archived) ? page_cost(archived) : 0;
	return true;
}
