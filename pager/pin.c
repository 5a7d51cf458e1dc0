/*
 * pin.c - keep a sequence in RAM, or a layer at fixed addresses.
 *
 * A pin only takes the sequence off the LRU list, so compaction can still move
 * its pages. A mapping is a claim that lasts, and hands out the tables' own arrays.
 */
#include "pager/pin.h"

#include <assert.h>

#include "pager/abi.h"
#include "pager/budget.h"
#include "pager/reclaim.h"
#include "pager/room.h"
#include "pager/scan.h"

#define SAME_FIELD(field) \
	(offsetof(struct kvp_page_view, field) == offsetof(struct kvp_page_ref, field))
static_assert(sizeof(struct kvp_page_view) == sizeof(struct kvp_page_ref) && SAME_FIELD(data) &&
		      SAME_FIELD(position) && SAME_FIELD(nr_tokens) && SAME_FIELD(format),
	      "engines read the flat table in place");

struct mapping {
	struct kvp_mapping view;
	struct kvp_list link;
	struct kvp_table *tables;
	uint64_t pinned_bytes;
	struct kvp_table_view table_views[];
};

void kvp_pin_recount(struct kvp_seq *seq)
{
	uint64_t bytes = 0;

	if (seq->pinned)
		bytes = kvp_seq_page_bytes(seq);
	else
		kvp_list_for_each(at, &seq->mappings)
			bytes += container_of(at, struct mapping, link)->pinned_bytes;
	seq->pager->pinned_bytes += bytes - seq->pinned_bytes;
	seq->pinned_bytes = bytes;
}

static void set_pinned(struct kvp_seq *seq, bool pinned)
{
	seq->pinned = pinned;
	kvp_pin_recount(seq);
	kvp_reclaim_note_use(seq);
}

static int pin(struct kvp_seq *seq)
{
	struct kvp_scan scan = { .pager = seq->pager, .keep = true };
	struct kvp_demand demand = {
		.pinned_bytes = kvp_excess(kvp_seq_page_bytes(seq), seq->pinned_bytes),
	};
	int err = kvp_budget_admit(seq->pager, &demand);

	if (err)
		return err;
	set_pinned(seq, true);
	err = kvp_scan_tables(&scan, seq->tables, seq->model->nr_streams, 0, KVP_MAX_TOKENS);
	if (err)
		set_pinned(seq, false);
	return err;
}

int kvp_seq_pin(struct kvp_seq *seq)
{
	int err = kvp_seq_enter(seq);

	if (err)
		return err;
	err = seq->latent ? pin(seq->latent) : 0;
	if (!err)
		err = pin(seq);
	if (seq->latent)
		set_pinned(seq->latent, seq->pinned);
	return kvp_seq_leave(seq, err);
}

void kvp_seq_unpin(struct kvp_seq *seq)
{
	if (kvp_seq_enter(seq))
		return;
	if (seq->latent)
		set_pinned(seq->latent, false);
	set_pinned(seq, false);
	kvp_seq_leave(seq, 0);
}

static uint64_t mapping_bytes(uint32_t nr_tables)
{
	return sizeof(struct mapping) + nr_tables * sizeof(struct kvp_table_view);
}

static void mapping_free(struct kvp_seq *seq, struct mapping *mapping)
{
	kvp_list_remove(&mapping->link);
	kvp_metadata_free(seq->pager, mapping, mapping_bytes(mapping->view.nr_tables));
	kvp_pin_recount(seq);
}

static uint32_t first_mapped_page(const struct kvp_seq *seq, const struct kvp_layer *layer)
{
	uint32_t position = seq->step_tokens ? seq->nr_tokens : kvp_excess(seq->nr_tokens, 1);

	return kvp_max(kvp_window_start(layer->window, position) / seq->model->page_tokens,
		       seq->tables[layer->first_stream].first_page);
}

/* A claim also holds the resident pages before @first_page, so they count too. */
static uint64_t bytes_to_pin(const struct kvp_table *tables, uint32_t nr_tables,
			     uint32_t first_page)
{
	uint64_t nr_pages = 0;

	for (const struct kvp_table *table = tables; table < tables + nr_tables; table++) {
		nr_pages += kvp_table_used_pages(table) - first_page;
		for (uint32_t i = kvp_max(table->lowest_kept, table->first_page); i < first_page;
		     i++)
			nr_pages += kvp_entry_is_kept(kvp_entry_state(table, i));
	}
	return nr_pages * tables->class->frame_bytes;
}

/* A layer may have a page in every arena, so the headroom is cleared while they can still move. */
static void clear_headroom(struct kvp_pager *pager)
{
	struct kvp_need need = { .with_headroom = true, .may_borrow = true };

	/* Other mappings may prevent it, which is no reason to refuse this one. */
	(void)kvp_room_wait(pager, &need);
}

/* Reads the pages in under a hold: a claim would stop compaction while we wait for frames. */
static int fill_mapping(struct kvp_seq *seq, struct mapping *mapping, uint32_t first_page)
{
	struct kvp_scan scan = { .pager = seq->pager, .keep = true };
	uint32_t nr_tables = mapping->view.nr_tables;
	int err;

	clear_headroom(seq->pager);
	for (uint32_t i = 0; i < nr_tables; i++)
		mapping->tables[i].nr_holds++;
	err = kvp_scan_tables(&scan, mapping->tables, nr_tables,
			      first_page * seq->model->page_tokens, KVP_MAX_TOKENS);
	for (uint32_t i = 0; i < nr_tables; i++) {
		struct kvp_table *table = &mapping->tables[i];

		table->nr_holds--;
		kvp_table_claim(table);
		scan.order.fence = kvp_max(scan.order.fence, table->fence);
		mapping->table_views[i] = (struct kvp_table_view){
			.pages = table->refs ? (const void *)(table->refs + first_page) : NULL,
			.nr_pages = kvp_table_used_pages(table) - first_page,
		};
	}
	return kvp_scan_complete(&scan, err);
}

static void unmap(struct kvp_seq *seq, struct mapping *mapping)
{
	for (uint32_t i = 0; i < mapping->view.nr_tables; i++)
		kvp_table_unclaim(&mapping->tables[i], 0);
	mapping_free(seq, mapping);
}

static int map(struct kvp_seq *seq, const struct kvp_layer *layer, const struct kvp_mapping **out)
{
	struct kvp_table *tables = &seq->tables[layer->first_stream];
	uint32_t first_page = first_mapped_page(seq, layer);
	uint64_t pinned_bytes = bytes_to_pin(tables, layer->nr_kv_heads, first_page);
	struct kvp_demand demand = {
		.metadata_bytes = kvp_metadata_cost(mapping_bytes(layer->nr_kv_heads)),
		.pinned_bytes = seq->pinned ? 0 : pinned_bytes,
	};
	struct mapping *mapping;
	int err = kvp_budget_admit(seq->pager, &demand);

	if (err)
		return err;
	mapping = kvp_metadata_alloc(seq->pager, mapping_bytes(layer->nr_kv_heads));
	if (!mapping)
		return -ENOMEM;
	mapping->view = (struct kvp_mapping){
		.size = sizeof(mapping->view),
		.nr_tables = layer->nr_kv_heads,
		.tables = mapping->table_views,
		.page_tokens = layer->layout.page_tokens,
		.value_pitch = layer->layout.value_pitch,
		.value_offset_bytes = kvp_value_offset(&layer->layout, seq->model->format),
	};
	mapping->tables = tables;
	mapping->pinned_bytes = pinned_bytes;
	kvp_list_add(&seq->mappings, &mapping->link);
	kvp_pin_recount(seq);
	err = fill_mapping(seq, mapping, first_page);
	if (err)
		unmap(seq, mapping);
	else
		*out = &mapping->view;
	return err;
}

int kvp_seq_map(struct kvp_seq *seq, uint32_t index, const struct kvp_mapping **out)
{
	const struct kvp_layer *layer;
	int err = kvp_abi_require(out, "out");

	if (!err)
		err = kvp_seq_enter(seq);
	if (err)
		return err;
	err = kvp_model_layer(seq->model, index, &layer);
	if (!err && seq->policy)
		err = kvp_fail(-ENOTSUP, "cannot map a sequence whose policy is lossy: a page view "
					 "has no room for positions or scales");
	if (!err && layer->latent_dim)
		err = kvp_fail(-ENOTSUP, "cannot map layer %u, which holds latents", index);
	if (!err)
		err = kvp_seq_check_intact(seq);
	return kvp_seq_leave(seq, err ? err : map(seq, layer, out));
}

void kvp_seq_unmap(struct kvp_seq *seq, const struct kvp_mapping *view)
{
	if (kvp_seq_enter(seq))
		return;
	kvp_list_for_each_safe(at, &seq->mappings)
		if (&container_of(at, struct mapping, link)->view == view)
			unmap(seq, container_of(at, struct mapping, link));
	kvp_seq_leave(seq, 0);
}

void kvp_pin_unmap_all(struct kvp_seq *seq)
{
	kvp_list_for_each_safe(at, &seq->mappings)
		unmap(seq, container_of(at, struct mapping, link));
}
