/* validate.c - recount a pager's state and check its numbered invariants. */
#include "tests/support/validate.h"

#include <unistd.h>

#include "pager/budget.h"
#include "pager/cache/lineage.h"
#include "pager/cache/writer.h"
#include "pager/host_tier.h"
#include "pager/ledger.h"
#include "pager/policy/policy.h"
#include "pager/ram.h"
#include "pager/recall/twin.h"
#include "pager/transfer.h"
#include "tests/support/test.h"

struct totals {
	/* A page with n references adds 1/n at each, so that it counts once. */
	double committed_bytes;
	double archived_bytes;
	double slot_bytes;
	double host_bytes;
	uint64_t window_bytes;
	uint64_t pinned_bytes;
	uint64_t idle_page_bytes;
	uint64_t nr_maps;
	uint64_t nr_keeps;
};

static void count_reference(const struct kvp_page *page, double frame_bytes, struct totals *totals)
{
	double share = frame_bytes / page->refs;

	totals->committed_bytes += share;
	totals->archived_bytes += page->is_archived ? share : 0;
	totals->slot_bytes += page->has_slot && !page->in_host ? share : 0;
	totals->host_bytes += page->in_host ? share : 0;
}

static void validate_entry(const struct kvp_table *table, uint32_t i, struct totals *totals)
{
	const struct kvp_page *page = table->pages[i];
	enum kvp_entry_state state = kvp_entry_state(table, i);
	bool used = i < kvp_table_used_pages(table);

	count_reference(page, kvp_entry_class(table, i)->frame_bytes, totals);
	require(!page->is_archived || table->seq->owner || table->seq->recall);
	require(!page->in_host || (page->has_slot && page->host_frame->page == page));
	require_msg(used == (page->frame || page->has_slot), "P2");
	require_msg(!used || i < table->mapped_from || state == KVP_ENTRY_MAPPED, "T2");
	require_msg(i >= table->lowest_kept || !kvp_entry_is_kept(state), "T3");
	require(!used || !table->seq->pinned || state == KVP_ENTRY_MAPPED);
	if (state == KVP_ENTRY_UNMAPPED)
		return;
	require(page->frame && page->frame->page == page && page->frame->maps);
	require(page->frame->arena->class == kvp_entry_class(table, i));
	require(table->generation != table->seq->pager->generation ||
		table->refs[i].data == kvp_frame_data(page->frame));
	require(state != KVP_ENTRY_MAPPED || (page->frame->state != KVP_FRAME_READING &&
					      page->frame->state != KVP_FRAME_FAILED));
}

static void validate_ledger(const struct kvp_table *table)
{
	const struct kvp_ledger *ledger = table->ledger;
	uint32_t page_tokens = kvp_page_tokens(table), nr_tokens = 0;
	bool *seen = test_alloc(table->nr_tokens, sizeof(*seen));

	for (uint32_t i = 0; i < table->nr_pages; i++) {
		const uint32_t *positions = ledger->positions + (size_t)i * page_tokens;
		uint32_t count = table->refs[i].nr_tokens, nr_holes = 0;

		for (uint32_t slot = 0; slot < count; slot++) {
			uint32_t position = positions[slot] & ~KVP_HOLE;

			require_msg(!slot || position > (positions[slot - 1] & ~KVP_HOLE), "L2");
			require(position < table->nr_tokens);
			nr_holes += position != positions[slot];
			require_msg(position != positions[slot] || !seen[position], "L1");
			seen[position] |= position == positions[slot];
		}
		for (uint32_t slot = count; slot < page_tokens; slot++)
			require_msg(positions[slot] == KVP_NO_TOKEN, "L2");
		require(nr_holes == ledger->extras[i].nr_holes);
		require(!ledger->extras[i].scales ==
			!kvp_format_is_quantized(table->refs[i].format));
		nr_tokens += count - nr_holes;
	}
	require(nr_tokens == ledger->nr_tokens);
	require_msg(table->nr_slots == kvp_ledger_slots(table) ||
			    kvp_ledger_is_fresh(table, kvp_table_used_pages(table) - 1),
		    "L3");
	free(seen);
}

/* Whatever a query can see below digest->nr_pages has a summary. */
static void validate_digest(const struct kvp_table *hot)
{
	const struct kvp_digest *digest = kvp_digest_of(hot);
	uint32_t covered = kvp_archive_table(hot)->first_page;
	uint64_t bytes = 0;

	require_msg(digest->nr_pages <= hot->seq->nr_tokens / kvp_page_tokens(hot), "R2");
	for (uint32_t i = 0; i < digest->nr_folios; i++) {
		const struct kvp_folio *folio = digest->folios[i];

		require(folio->refs &&
			folio->len_bytes == kvp_folio_bytes(hot->seq->recall->summary,
							    &hot->ledger->layer->layout,
							    folio->nr_pages));
		require(!folio->scales == (hot->seq->recall->summary != KVP_SUMMARY_SKETCH));
		require(folio->first_page <= covered &&
			folio->first_page < kvp_folio_end(digest, i));
		covered = kvp_max(covered, kvp_folio_end(digest, i));
		bytes += kvp_metadata_cost(folio->len_bytes);
		if (folio->scales && (!i || folio->scales != digest->folios[i - 1]->scales))
			bytes += kvp_metadata_cost(folio->scales->len_bytes);
	}
	require(covered >= digest->nr_pages && digest->folio_bytes == bytes);
}

static void validate_recall(const struct kvp_seq *seq)
{
	const struct kvp_seq *archive = seq->recall->archive;

	require(archive->owner == seq && archive->hidden && !archive->policy && !archive->pinned);
	require_msg(archive->nr_tokens == seq->nr_tokens &&
			    archive->step_tokens == seq->step_tokens && !archive->busy,
		    "R1");
	for (uint32_t i = 0; i < seq->model->nr_streams; i++) {
		const struct kvp_table *hot = &seq->tables[i];

		require_msg(seq->step_failed || archive->tables[i].nr_tokens == hot->nr_tokens,
			    "R1");
		/* Only what a window has left behind may be missing without a second pass. */
		require(seq->recall->is_active || seq->model->streams[i].window ||
			hot->ledger->nr_tokens == hot->nr_tokens);
		for (uint32_t index = 0; index < kvp_table_used_pages(hot); index++) {
			uint32_t twin = kvp_twin_of(hot, index);

			require(twin == KVP_NO_PAGE ||
				hot->refs[index].nr_tokens ==
					archive->tables[i].refs[twin].nr_tokens);
		}
		validate_digest(hot);
	}
}

static void validate_latent(const struct kvp_seq *seq)
{
	const struct kvp_seq *inner = seq->latent;
	const uint32_t nr_sinks = kvp_min(seq->policy->spec.sinks, inner->nr_tokens);

	require(inner->outer == seq && inner->model->is_inner && !inner->busy);
	require_msg(inner->nr_tokens <= seq->nr_tokens && !inner->step_tokens, "Z1");
	for (uint32_t i = 0; !seq->step_failed && i < seq->model->nr_streams; i++) {
		const struct kvp_table *table = &seq->tables[i];
		uint32_t nr_older = 0;

		for (uint32_t slot = 0; slot < table->nr_slots; slot++) {
			uint32_t position = table->ledger->positions[slot];

			require_msg(position < nr_sinks || position >= inner->nr_tokens, "Z2");
			nr_older += position < nr_sinks;
		}
		require_msg(table->ledger->nr_tokens - nr_older ==
				    table->nr_tokens - inner->nr_tokens,
			    "Z2");
		require_msg(nr_older == nr_sinks || seq->model->streams[i].window, "Z2");
	}
}

static void count_block(const struct kvp_block *block, double weight, struct totals *totals)
{
	for (uint32_t i = 0; i < block->model->nr_streams; i++)
		count_reference(block->pages[i],
				block->model->streams[i].class->frame_bytes * weight, totals);
}

/* Only its users lead to a block that is not indexed, so each counts its part of any block. */
static void validate_lineage(const struct kvp_seq *seq, struct totals *totals)
{
	const struct kvp_lineage *lineage = seq->lineage;

	require(lineage->nr_links <= seq->nr_tokens / seq->model->page_tokens);
	require(lineage->nr_published <= lineage->nr_links);
	for (uint32_t i = 0; i < lineage->nr_links; i++) {
		const struct kvp_block *block = lineage->links[i].block;

		if (!block)
			continue;
		require(block->entry.users && !block->idle);
		require(kvp_key_equal(&block->entry.node.key, &lineage->links[i].key));
		for (uint32_t stream = 0; stream < seq->model->nr_streams; stream++)
			require(seq->tables[stream].first_page <= i &&
				seq->tables[stream].pages[i] == block->pages[stream]);
		count_block(block, 1.0 / block->entry.users, totals);
	}
}

static uint64_t validate_idle_entries(struct kvp_list *entries, struct totals *totals)
{
	uint64_t idle_bytes = 0;

	kvp_list_for_each_item(entry, entries, struct kvp_entry, link) {
		const struct kvp_block *block = kvp_block_of(entry);

		require(entry->indexed);
		idle_bytes += entry->users ? 0 : entry->len_bytes;
		if (entry->users || !block)
			continue;
		require_msg(block->idle && !block->writing, "C3");
		count_block(block, 1, totals);
		totals->idle_page_bytes += kvp_block_page_bytes(block->model);
		if (!kvp_list_empty(&block->resident_link)) {
			totals->nr_maps += block->model->nr_streams;
			totals->nr_keeps += block->model->nr_streams;
		}
	}
	return idle_bytes;
}

static void validate_cache(struct kvp_cache *cache, struct totals *totals)
{
	uint64_t idle_bytes = validate_idle_entries(&cache->stale, totals);

	kvp_list_for_each_item(space, &cache->spaces, struct kvp_namespace, link)
		idle_bytes += validate_idle_entries(&space->entries, totals);
	require_msg(idle_bytes == cache->idle_bytes, "C1");
	require(totals->idle_page_bytes == cache->idle_page_bytes && !cache->carried_bytes);
}

static void validate_seq(const struct kvp_seq *seq, struct totals *totals)
{
	uint64_t nr_mapped = 0;

	for (const struct kvp_table *table = seq->tables;
	     table < seq->tables + seq->model->nr_streams; table++) {
		uint32_t nr_kept = 0, nr_window = 0;
		uint64_t bytes_in[KVP_ENTRY_MAPPED + 1] = { 0 };

		for (uint32_t i = table->first_page; i < table->nr_pages; i++) {
			validate_entry(table, i, totals);
			nr_kept += kvp_entry_is_kept(kvp_entry_state(table, i));
			nr_window += kvp_entry_state(table, i) == KVP_ENTRY_WINDOW;
			bytes_in[kvp_entry_state(table, i)] +=
				kvp_entry_class(table, i)->frame_bytes;
		}
		if (table->ledger)
			validate_ledger(table);
		require(table->kept_bytes ==
			bytes_in[KVP_ENTRY_AHEAD] + bytes_in[KVP_ENTRY_MAPPED]);
		require(table->window_bytes == bytes_in[KVP_ENTRY_WINDOW]);
		require(table->page_bytes ==
			table->kept_bytes + table->window_bytes + bytes_in[KVP_ENTRY_UNMAPPED]);
		require(nr_kept == table->nr_kept && nr_window == table->nr_window);
		require_msg(seq->step_tokens || !nr_window, "a window outlived its step");
		require(table->mapped_from <= kvp_table_used_pages(table));
		nr_mapped += nr_kept + nr_window;
		totals->nr_keeps += nr_kept;
		totals->window_bytes += table->window_bytes;
		if (table->spare)
			count_reference(table->spare, table->class->frame_bytes, totals);
	}
	require(!seq->owner || seq->owner->recall->archive == seq);
	if (seq->recall)
		validate_recall(seq);
	require(!seq->outer || seq->outer->latent == seq);
	if (seq->latent)
		validate_latent(seq);
	if (seq->lineage)
		validate_lineage(seq, totals);
	require(nr_mapped == seq->nr_mapped);
	require(kvp_list_empty(&seq->lru_link) == (!nr_mapped || seq->pinned));
	require(kvp_list_empty(&seq->bulky_link) || !kvp_list_empty(&seq->lru_link));
	require(kvp_list_empty(&seq->trailing_link) || !kvp_list_empty(&seq->bulky_link));
	if (nr_mapped && !seq->pinned && seq->may_have_bulk && !seq->step_tokens)
		require_msg(!kvp_list_empty(&seq->bulky_link), "reclaim would miss its full pages");
	totals->nr_maps += nr_mapped;
	totals->pinned_bytes += seq->pinned_bytes;
}

struct frame_totals {
	uint64_t bytes_in[KVP_FRAME_FAILED + 1];
	uint64_t kept_bytes;
};

static void validate_arena(const struct kvp_arena *arena, struct totals *totals,
			   struct frame_totals *frames)
{
	for (const struct kvp_frame *frame = arena->frames;
	     frame < arena->frames + arena->nr_frames; frame++) {
		bool with_swap = frame->state == KVP_FRAME_LAUNDRY ||
				 frame->state == KVP_FRAME_WRITING ||
				 frame->state == KVP_FRAME_READING;

		frames->bytes_in[frame->state] += kvp_frame_bytes(frame);
		frames->kept_bytes += frame->keeps ? kvp_frame_bytes(frame) : 0;
		totals->nr_maps -= frame->maps;
		totals->nr_keeps -= frame->keeps;
		if (frame->state == KVP_FRAME_FREE)
			continue;
		require_msg(frame->page && (frame->maps || with_swap), "P1");
		require(frame->page->has_slot ==
			(frame->state != KVP_FRAME_DIRTY && frame->state != KVP_FRAME_LAUNDRY));
		if (!frame->page->refs)
			*(frame->page->in_host ? &totals->host_bytes : &totals->slot_bytes) +=
				kvp_frame_bytes(frame);
	}
}

static void validate_pool(struct kvp_pager *pager, struct totals *totals)
{
	struct frame_totals frames = { 0 };
	const uint64_t *bytes_in = frames.bytes_in;

	kvp_list_for_each(class_at, &pager->pool.classes)
		kvp_for_each_arena(at, container_of(class_at, struct kvp_class, link))
			validate_arena(container_of(at, struct kvp_arena, link), totals, &frames);
	require(!totals->nr_maps && !totals->nr_keeps);
	require(frames.kept_bytes == pager->kept_bytes);
	require(bytes_in[KVP_FRAME_FREE] == pager->pool.free_bytes);
	require(bytes_in[KVP_FRAME_READING] == pager->incoming_bytes);
	require(bytes_in[KVP_FRAME_LAUNDRY] + bytes_in[KVP_FRAME_WRITING] == pager->outgoing_bytes);
	require(bytes_in[KVP_FRAME_DIRTY] + pager->outgoing_bytes == pager->dirty_bytes);
}

static void validate_host_tier(struct kvp_pager *pager, struct totals *totals)
{
	const struct kvp_host_tier *host = pager->host;
	uint64_t stored_bytes = 0, leaving_bytes = 0;

	kvp_list_for_each(class_at, &host->pool.classes) {
		kvp_for_each_arena(at, container_of(class_at, struct kvp_class, link)) {
			const struct kvp_arena *arena = container_of(at, struct kvp_arena, link);

			for (const struct kvp_frame *frame = arena->frames;
			     frame < arena->frames + arena->nr_frames; frame++) {
				bool leaving = frame->state == KVP_FRAME_WRITING;

				require_msg((frame->state == KVP_FRAME_FREE) == !frame->maps &&
						    (kvp_transfers_pending(pager) ||
						     frame->maps == !!frame->page),
					    "H1");
				require_msg(!frame->page || kvp_list_empty(&frame->link) == leaving,
					    "H2");
				stored_bytes += frame->page ? kvp_frame_bytes(frame) : 0;
				leaving_bytes += leaving ? kvp_frame_bytes(frame) : 0;
			}
		}
	}
	require(stored_bytes == host->stored_bytes && leaving_bytes == host->leaving_bytes);
	require((uint64_t)(totals->host_bytes + 0.25) == stored_bytes);
	require(kvp_ram_resident(pager) <= host->budget_bytes);
	totals->slot_bytes += (double)leaving_bytes;
}

void validate_pager(struct kvp_pager *pager)
{
	struct totals totals = { 0 };
	uint64_t unit_bytes = pager->swap ? pager->swap->unit_bytes : 0;
	int64_t capacity;

	pthread_mutex_lock(&pager->lock);
	if (pager->cache) {
		kvp_writer_drain(pager);
		validate_cache(pager->cache, &totals);
	}
	kvp_list_for_each(at, &pager->sequences)
		validate_seq(container_of(at, struct kvp_seq, link), &totals);
	validate_pool(pager, &totals);
	if (pager->host)
		validate_host_tier(pager, &totals);
	require((uint64_t)(totals.committed_bytes + 0.25) == pager->committed_bytes);
	require((uint64_t)(totals.archived_bytes + 0.25) == pager->archived_bytes);
	require((uint64_t)(totals.slot_bytes + 0.25) == pager->slots.nr_used * unit_bytes);
	require(totals.window_bytes == pager->window_bytes);
	require(totals.pinned_bytes == pager->pinned_bytes);
	require(!pager->nr_holders && !pager->nr_scans && !pager->scratch_bytes);

	capacity = kvp_budget_capacity(pager, 0) + (int64_t)pager->plan.reserve_bytes;
	require_msg(kvp_budget_resident(pager) <= pager->budget_bytes, "B1");
	require_msg((int64_t)(pager->committed_bytes - pager->slots.nr_units * unit_bytes -
			      kvp_host_capacity(pager, 0)) <= capacity,
		    "B2");
	require_msg((int64_t)pager->pinned_bytes <= capacity, "B3");
	pthread_mutex_unlock(&pager->lock);
}

void settle_pager(struct kvp_pager *pager)
{
	for (bool busy = pager->spills; busy;) {
		usleep(200);
		pthread_mutex_lock(&pager->lock);
		busy = kvp_transfers_pending(pager) || !kvp_list_empty(&pager->prefetching) ||
		       (!kvp_writeback_stuck(pager) && !kvp_list_empty(&pager->lru) &&
			(pager->reclaiming || pager->kept_bytes > kvp_watermark_start(pager)));
		pthread_mutex_unlock(&pager->lock);
	}
}
