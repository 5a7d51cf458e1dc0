/* twin.c - let a hot table and its archive share the pages that are as they were appended. */
#include "pager/recall/twin.h"

uint32_t kvp_twin_of(const struct kvp_table *table, uint32_t index)
{
	const struct kvp_table *archived;
	uint32_t page_tokens = kvp_page_tokens(table), twin;

	if (!table->seq->recall)
		return KVP_NO_PAGE;
	archived = kvp_archive_table(table);
	twin = (table->ledger->positions[(size_t)index * page_tokens] & ~KVP_HOLE) / page_tokens;
	if (twin < archived->first_page || twin >= archived->nr_pages)
		return KVP_NO_PAGE;
	return archived->pages[twin] == table->pages[index] ? twin : KVP_NO_PAGE;
}

bool kvp_is_twin_tail(const struct kvp_table *table, uint32_t index)
{
	return table->refs[index].nr_tokens < kvp_page_tokens(table) &&
	       kvp_ledger_is_fresh(table, index) && kvp_twin_of(table, index) != KVP_NO_PAGE;
}

bool kvp_next_step_twins(const struct kvp_table *table)
{
	uint32_t page_tokens = kvp_page_tokens(table);

	if (!table->seq->recall)
		return false;
	return table->nr_tokens % page_tokens == 0 ||
	       (table->nr_slots % page_tokens && kvp_is_twin_tail(table, table->nr_pages - 1));
}

void kvp_twin_follow(struct kvp_table *hot, uint32_t index)
{
	struct kvp_table *archived = kvp_archive_table(hot);
	uint32_t twin = archived->nr_tokens / kvp_page_tokens(hot);
	struct kvp_page *page = hot->pages[index];

	if (twin < archived->nr_pages && archived->pages[twin] != page)
		kvp_table_vacate(archived, --archived->nr_pages);
	if (twin == archived->nr_pages) {
		page->refs++;
		archived->pages[archived->nr_pages++] = page;
		archived->refs[twin] = (struct kvp_page_ref){
			.position = twin * kvp_page_tokens(hot),
			.format = archived->format,
		};
		archived->page_bytes += archived->class->frame_bytes;
		archived->mapped_from = twin + 1;
	}
	kvp_entry_set(archived, twin, KVP_ENTRY_UNMAPPED);
	archived->refs[twin].nr_tokens = hot->refs[index].nr_tokens;
	archived->nr_tokens = archived->nr_slots = hot->nr_tokens;
	kvp_entry_touch(archived, twin);
}

void kvp_twin_hand_over(struct kvp_table *hot, uint32_t index)
{
	struct kvp_table *archived = kvp_archive_table(hot);
	struct kvp_page *page = hot->pages[index];
	uint32_t twin = kvp_twin_of(hot, index);

	if (twin == KVP_NO_PAGE)
		return;
	hot->seq->pager->archived_bytes += page->is_archived ? 0 : archived->class->frame_bytes;
	page->is_archived = true;
	/* It is about to be summarized, and there may be no tier for it to go to. */
	if (kvp_entry_state(hot, index) == KVP_ENTRY_MAPPED)
		kvp_entry_set(archived, twin, KVP_ENTRY_MAPPED);
}

void kvp_twin_freeze_tails(struct kvp_seq *seq, bool frozen)
{
	for (struct kvp_table *hot = seq->tables; hot < seq->tables + seq->model->nr_streams;
	     hot++) {
		uint16_t *bits;

		if (!hot->nr_pages || !kvp_is_twin_tail(hot, hot->nr_pages - 1))
			continue;
		bits = &hot->ledger->extras[hot->nr_pages - 1].owner_bits;
		*bits = frozen ? *bits | KVP_PAGE_FROZEN : *bits & ~KVP_PAGE_FROZEN;
	}
}
