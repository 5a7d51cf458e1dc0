/* table.c - one sequence's block table for one stream. */
#include "pager/table.h"

#include "pager/budget.h"
#include "pager/ledger.h"
#include "pager/recall/twin.h"

void kvp_table_init(struct kvp_table *table, struct kvp_seq *seq, struct kvp_class *class)
{
	*table = (struct kvp_table){
		.seq = seq, .class = class, .format = seq->model->format, .awaited = KVP_NO_PAGE
	};
	kvp_list_init(&table->claimed_link);
}

uint32_t kvp_table_used_pages(const struct kvp_table *table)
{
	return kvp_div_up(table->nr_slots, kvp_page_tokens(table));
}

uint32_t kvp_table_first_visible(const struct kvp_table *table, uint32_t window, uint32_t position)
{
	return table->ledger ? 0 : kvp_window_start(window, position) / kvp_page_tokens(table);
}

struct kvp_class *kvp_table_class(const struct kvp_table *table, uint8_t format)
{
	if (!table->ledger || format == table->format)
		return table->class;
	return kvp_layer_class(table->seq->pager, table->ledger->layer, format, true);
}

static void count_entry(struct kvp_table *table, struct kvp_frame *frame,
			enum kvp_entry_state state, int delta)
{
	struct kvp_pager *pager = table->seq->pager;
	int64_t bytes = (int64_t)delta * kvp_frame_bytes(frame);

	if (state == KVP_ENTRY_UNMAPPED)
		return;
	frame->maps += delta;
	table->seq->nr_mapped += delta;
	if (state == KVP_ENTRY_WINDOW) {
		table->nr_window += delta;
		table->window_bytes += bytes;
		pager->window_bytes += bytes;
		return;
	}
	table->nr_kept += delta;
	table->kept_bytes += bytes;
	kvp_frame_count_keep(pager, frame, delta);
}

static void lower_mapped_from(struct kvp_table *table)
{
	while (table->mapped_from > table->first_page &&
	       kvp_entry_state(table, table->mapped_from - 1) == KVP_ENTRY_MAPPED)
		table->mapped_from--;
}

void kvp_entry_set(struct kvp_table *table, uint32_t index, enum kvp_entry_state state)
{
	enum kvp_entry_state old = kvp_entry_state(table, index);
	struct kvp_frame *frame = table->pages[index]->frame;
	struct kvp_page_ref *ref = &table->refs[index];

	if (state == old)
		return;
	count_entry(table, frame, old, -1);
	count_entry(table, frame, state, 1);
	ref->owner_bits = state;
	if (old == KVP_ENTRY_UNMAPPED) {
		ref->data = kvp_frame_data(frame);
		kvp_entry_touch(table, index);
		table->fence = kvp_max(table->fence, frame->arena->fence);
	} else if (state == KVP_ENTRY_UNMAPPED) {
		ref->data = NULL;
		frame->arena->fence = kvp_max(frame->arena->fence, table->fence);
	}
	if (kvp_entry_is_kept(state)) {
		table->lowest_kept = kvp_min(table->lowest_kept, index);
		table->seq->may_have_bulk = table->seq->may_trail = true;
	}
	if (state == KVP_ENTRY_MAPPED)
		lower_mapped_from(table);
	else
		table->mapped_from = kvp_max(table->mapped_from, index + 1);
	kvp_seq_update_lru(table->seq);
	kvp_frame_settle(table->seq->pager, frame);
}

int kvp_table_place(struct kvp_table *table, uint32_t index, uint8_t format)
{
	struct kvp_class *class = kvp_table_class(table, format);

	table->pages[index] = kvp_page_create(table->seq->pager, class, table->seq->owner);
	if (!table->pages[index])
		return -ENOMEM;
	table->refs[index] = (struct kvp_page_ref){
		.position = index * kvp_page_tokens(table),
		.format = format,
	};
	if (table->ledger)
		kvp_ledger_clear(table, index);
	table->page_bytes += class->frame_bytes;
	table->nr_pages = kvp_max(table->nr_pages, index + 1);
	return 0;
}

int kvp_table_extend(struct kvp_table *table, uint32_t nr_pages)
{
	int err = kvp_table_resize(table, kvp_table_capacity(table, nr_pages));

	while (!err && table->nr_pages < nr_pages)
		err = kvp_table_place(table, table->nr_pages, table->format);
	return err;
}

int kvp_table_fit(struct kvp_table *table, const struct kvp_table *parent)
{
	if (table->ledger)
		table->ledger->nr_words = parent->ledger->nr_words;
	return kvp_table_resize(table, parent->nr_pages);
}

void kvp_table_share(struct kvp_table *table, const struct kvp_table *parent)
{
	table->first_page = table->mapped_from = table->lowest_kept = parent->first_page;
	table->nr_pages = parent->nr_pages;
	table->nr_tokens = parent->nr_tokens;
	table->nr_slots = parent->nr_slots;
	table->page_bytes = parent->page_bytes;
	table->generation = table->seq->pager->generation;
	table->fence = parent->fence;
	for (uint32_t i = table->first_page; i < table->nr_pages; i++) {
		enum kvp_entry_state state = kvp_entry_state(parent, i);

		table->pages[i] = parent->pages[i];
		table->pages[i]->refs++;
		table->refs[i] = parent->refs[i];
		table->refs[i].data = NULL;
		table->refs[i].owner_bits = KVP_ENTRY_UNMAPPED;
		if (kvp_entry_is_kept(state))
			kvp_entry_set(table, i, state);
		if (state != KVP_ENTRY_MAPPED)
			table->mapped_from = i + 1;
	}
	if (table->ledger)
		kvp_ledger_share(table, parent);
}

void kvp_table_adopt(struct kvp_table *table, struct kvp_page *page, uint32_t nr_tokens,
		     uint64_t fence)
{
	uint32_t index = table->nr_pages++;

	page->refs++;
	table->pages[index] = page;
	table->refs[index] = (struct kvp_page_ref){ .position = table->nr_slots,
						    .nr_tokens = nr_tokens,
						    .format = table->format };
	table->nr_tokens = table->nr_slots += nr_tokens;
	table->page_bytes += table->class->frame_bytes;
	table->fence = kvp_max(table->fence, fence);
	if (page->frame && page->frame->keeps && kvp_frame_is_readable(page->frame))
		kvp_entry_set(table, index, KVP_ENTRY_MAPPED);
	else
		table->mapped_from = index + 1;
}

void kvp_table_vacate(struct kvp_table *table, uint32_t index)
{
	struct kvp_class *class = kvp_entry_class(table, index);

	if (table->seq->recall)
		kvp_twin_hand_over(table, index);
	kvp_entry_set(table, index, KVP_ENTRY_UNMAPPED);
	kvp_page_put(table->seq->pager, class, table->pages[index]);
	table->pages[index] = NULL;
	table->page_bytes -= class->frame_bytes;
	if (table->ledger) {
		kvp_scales_put(table->seq->pager, table->ledger->extras[index].scales);
		table->ledger->extras[index] = (struct kvp_page_extra){ 0 };
		table->refs[index].nr_tokens = 0;
	}
}

void kvp_table_reindex(struct kvp_table *table)
{
	table->lowest_kept = 0;
	table->mapped_from = table->nr_pages;
	lower_mapped_from(table);
	kvp_table_resize(table, table->nr_pages);
}

static void truncate_in_order(struct kvp_table *table, uint32_t nr_tokens)
{
	uint32_t mapped_from = table->mapped_from;
	uint32_t nr_pages;

	table->nr_slots = nr_tokens;
	nr_pages = kvp_table_used_pages(table);
	for (uint32_t i = kvp_max(nr_pages, table->first_page); i < table->nr_pages; i++)
		kvp_table_vacate(table, i);
	table->nr_pages = nr_pages;
	table->first_page = kvp_min(table->first_page, nr_pages);
	/* The count is the entry's own, so a shared page needs no copy. */
	if (nr_pages > table->first_page && nr_tokens < table->nr_tokens) {
		table->refs[nr_pages - 1].nr_tokens =
			nr_tokens - table->refs[nr_pages - 1].position;
		kvp_entry_touch(table, nr_pages - 1);
	}
	table->mapped_from = kvp_min(mapped_from, nr_pages);
	lower_mapped_from(table);
	kvp_table_resize(table, nr_pages ? kvp_table_capacity(table, nr_pages) : 0);
}

void kvp_table_truncate(struct kvp_table *table, uint32_t nr_tokens)
{
	if (table->spare)
		kvp_page_put(table->seq->pager, table->class, table->spare);
	table->spare = NULL;
	if (!table->ledger)
		truncate_in_order(table, nr_tokens);
	else if (!nr_tokens || nr_tokens < table->nr_tokens ||
		 table->capacity > kvp_table_used_pages(table))
		kvp_ledger_truncate(table, nr_tokens);
	table->nr_tokens = nr_tokens;
}

void kvp_table_trim(struct kvp_table *table, uint32_t first_page)
{
	for (; table->first_page < first_page; table->first_page++)
		kvp_table_vacate(table, table->first_page);
}

void kvp_table_close_window(struct kvp_table *table)
{
	for (uint32_t i = table->first_page; table->nr_window; i++)
		if (kvp_entry_state(table, i) == KVP_ENTRY_WINDOW)
			kvp_entry_set(table, i, KVP_ENTRY_UNMAPPED);
}

static void follow_frame(struct kvp_table *table, uint32_t index)
{
	if (kvp_entry_state(table, index) == KVP_ENTRY_UNMAPPED ||
	    table->refs[index].data == kvp_frame_data(table->pages[index]->frame))
		return;
	table->refs[index].data = kvp_frame_data(table->pages[index]->frame);
	kvp_entry_touch(table, index);
}

void kvp_table_claim(struct kvp_table *table)
{
	struct kvp_pager *pager = table->seq->pager;

	if (table->nr_claims++)
		return;
	kvp_list_add(&pager->claimed, &table->claimed_link);
	if (table->generation == pager->generation)
		return;
	for (uint32_t i = table->first_page; i < table->nr_pages; i++)
		follow_frame(table, i);
	table->generation = pager->generation;
	table->fence = kvp_max(table->fence, pager->move_fence);
}

void kvp_table_unclaim(struct kvp_table *table, uint64_t fence)
{
	table->fence = kvp_max(table->fence, fence);
	if (!--table->nr_claims)
		kvp_list_remove(&table->claimed_link);
}
