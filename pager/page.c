/* page.c - the life of a descriptor and the states of its frame. */
#include "pager/page.h"

#include <assert.h>

#include "pager/budget.h"
#include "pager/host_tier.h"

static_assert(2 * KVP_MAX_SEQUENCES < 1 << 24, "every sequence and archive can refer to one page");

struct kvp_page *kvp_page_create(struct kvp_pager *pager, const struct kvp_class *class,
				 bool is_archived)
{
	struct kvp_page *page = kvp_metadata_alloc(pager, sizeof(*page));

	if (page) {
		page->refs = 1;
		page->is_archived = is_archived;
		pager->committed_bytes += class->frame_bytes;
		pager->archived_bytes += is_archived ? class->frame_bytes : 0;
	}
	return page;
}

void kvp_page_release_slot(struct kvp_pager *pager, struct kvp_page *page, uint32_t frame_bytes)
{
	if (page->in_host)
		kvp_host_detach(pager, page);
	else if (page->has_slot)
		kvp_slots_free(&pager->slots, page->slot, frame_bytes / pager->swap->unit_bytes);
	page->has_slot = false;
}

static void destroy(struct kvp_pager *pager, struct kvp_page *page, uint32_t frame_bytes)
{
	kvp_page_release_slot(pager, page, frame_bytes);
	kvp_metadata_free(pager, page, sizeof(*page));
}

void kvp_page_put(struct kvp_pager *pager, const struct kvp_class *class, struct kvp_page *page)
{
	if (--page->refs)
		return;
	pager->committed_bytes -= class->frame_bytes;
	pager->archived_bytes -= page->is_archived ? class->frame_bytes : 0;
	if (page->frame)
		kvp_frame_settle(pager, page->frame);
	else
		destroy(pager, page, class->frame_bytes);
}

static void tally(struct kvp_pager *pager, enum kvp_frame_state state, int64_t bytes)
{
	bool outgoing = state == KVP_FRAME_LAUNDRY || state == KVP_FRAME_WRITING;

	if (outgoing)
		pager->outgoing_bytes += bytes;
	if (outgoing || state == KVP_FRAME_DIRTY)
		pager->dirty_bytes += bytes;
	if (state == KVP_FRAME_READING)
		pager->incoming_bytes += bytes;
}

void kvp_frame_set_state(struct kvp_pager *pager, struct kvp_frame *frame,
			 enum kvp_frame_state state)
{
	tally(pager, frame->state, -(int64_t)kvp_frame_bytes(frame));
	tally(pager, state, kvp_frame_bytes(frame));
	frame->state = state;
	kvp_list_remove(&frame->link);
	if (state == KVP_FRAME_LAUNDRY)
		kvp_list_add_tail(&pager->laundry, &frame->link);
	else if (state == KVP_FRAME_READING)
		kvp_list_add_tail(&pager->read_queue, &frame->link);
}

void kvp_page_attach(struct kvp_pager *pager, struct kvp_page *page, struct kvp_frame *frame,
		     enum kvp_frame_state state)
{
	assert(!page->frame && page->has_slot == (state == KVP_FRAME_READING));
	page->frame = frame;
	frame->page = page;
	kvp_frame_set_state(pager, frame, state);
}

void kvp_frame_dirty(struct kvp_pager *pager, struct kvp_frame *frame)
{
	kvp_page_release_slot(pager, frame->page, kvp_frame_bytes(frame));
	kvp_frame_set_state(pager, frame, KVP_FRAME_DIRTY);
}

bool kvp_frame_try_dirty(struct kvp_pager *pager, struct kvp_frame *frame)
{
	if (frame->state != KVP_FRAME_CLEAN ||
	    (int64_t)(pager->dirty_bytes + kvp_frame_bytes(frame)) > kvp_budget_capacity(pager, 0))
		return false;
	kvp_frame_dirty(pager, frame);
	return true;
}

void kvp_frame_settle(struct kvp_pager *pager, struct kvp_frame *frame)
{
	struct kvp_page *page = frame->page;

	if (frame->maps) {
		if (frame->state == KVP_FRAME_LAUNDRY)
			kvp_frame_set_state(pager, frame, KVP_FRAME_DIRTY);
		return;
	}
	if (frame->state == KVP_FRAME_READING || frame->state == KVP_FRAME_WRITING)
		return;
	if (page->refs && !page->has_slot) {
		if (frame->state == KVP_FRAME_DIRTY)
			kvp_frame_set_state(pager, frame, KVP_FRAME_LAUNDRY);
		return;
	}
	page->frame = NULL;
	if (!page->refs)
		destroy(pager, page, kvp_frame_bytes(frame));
	kvp_frame_set_state(pager, frame, KVP_FRAME_TAKEN);
	kvp_frame_free(&pager->pool, frame);
}
