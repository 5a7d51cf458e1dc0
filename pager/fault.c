/* fault.c - bring one entry's page in. */
#include "pager/fault.h"

#include "pager/cache/lineage.h"
#include "pager/host_tier.h"
#include "pager/ledger.h"
#include "pager/room.h"
#include "pager/transfer.h"

static void queue_read(struct kvp_table *table, uint32_t index)
{
	struct kvp_pager *pager = table->seq->pager;
	const struct kvp_frame *last =
		kvp_list_empty(&pager->read_queue) ?
			NULL :
			container_of(pager->read_queue.prev, struct kvp_frame, link);

	kvp_page_attach(pager, table->pages[index],
			kvp_frame_take_after(&pager->pool, kvp_entry_class(table, index), last),
			KVP_FRAME_READING);
}

bool kvp_fault_ahead(struct kvp_table *table, uint32_t index, enum kvp_entry_state state)
{
	struct kvp_pager *pager = table->seq->pager;
	struct kvp_page *page = table->pages[index];

	if (!page->frame) {
		if (!kvp_room_to_spare(pager, kvp_entry_class(table, index)))
			return false;
		queue_read(table, index);
		pager->stats.pages_read_ahead++;
	}
	kvp_entry_set(table, index, state);
	return true;
}

int kvp_fault_start(struct kvp_table *table, uint32_t index)
{
	struct kvp_page *page = table->pages[index];

	if (!page->frame) {
		struct kvp_need need = { .class = kvp_entry_class(table, index), .nr_frames = 1 };
		int err = kvp_room_wait(table->seq->pager, &need);

		if (err)
			return err;
	}
	/* A sharer may have faulted it meanwhile. */
	if (!page->frame)
		queue_read(table, index);
	if (kvp_entry_state(table, index) == KVP_ENTRY_UNMAPPED)
		kvp_entry_set(table, index, KVP_ENTRY_WINDOW);
	return 0;
}

enum kvp_tier kvp_entry_tier(const struct kvp_table *table, uint32_t index)
{
	const struct kvp_pager *pager = table->seq->pager;

	if (kvp_entry_is_kept(kvp_entry_state(table, index)))
		return pager->host ? KVP_TIER_DEVICE : KVP_TIER_RAM;
	return table->pages[index]->in_host || !pager->swap ? KVP_TIER_RAM : KVP_TIER_DISK;
}

static int report_failure(struct kvp_table *table, uint32_t index)
{
	uint32_t slot = index * kvp_page_tokens(table);
	const struct kvp_stream *stream = &table->seq->model->streams[table - table->seq->tables];
	int read_error = table->pages[index]->frame->error;

	const struct kvp_host_tier *host = table->seq->pager->host;

	kvp_entry_set(table, index, KVP_ENTRY_UNMAPPED);
	/* The page is sound, and a caller that heard -EIO would give it up. */
	if (read_error == -ENOMEM)
		return kvp_fail(-ENOMEM, "the system refused memory to read a page of layer %u",
				stream->layer);
	kvp_lineage_disown(table->seq, index);
	if (host && read_error == KVP_HOST_FAILED)
		return kvp_fail(-EIO, "a page of layer %u could not be brought to the device: %s",
				stream->layer, host->failure.message);
	return kvp_fail(
		-EIO, "the swap page with tokens %u to %u of layer %u, head %u %s: %s",
		kvp_slot_position(table, slot) & ~KVP_HOLE,
		kvp_slot_position(table, slot + table->refs[index].nr_tokens - 1) & ~KVP_HOLE,
		stream->layer, stream->head, read_error ? "could not be read" : "is damaged",
		read_error ? kvp_strerror(read_error) : "its checksum is wrong");
}

int kvp_fault_wait(struct kvp_table *table, uint32_t index, bool to_write)
{
	struct kvp_pager *pager = table->seq->pager;
	const struct kvp_page *page = table->pages[index];

	/* It failed for a readahead or a sharer, perhaps long ago. This use gets its own try. */
	if (page->frame->state == KVP_FRAME_FAILED)
		kvp_frame_set_state(pager, page->frame, KVP_FRAME_READING);
	kvp_transfers_start(pager);
	if (page->frame->state == KVP_FRAME_READING ||
	    (to_write && page->frame->state == KVP_FRAME_WRITING)) {
		table->awaited = index;
		pager->nr_holders++;
		do {
			kvp_pager_sleep(pager);
		} while (page->frame->state == KVP_FRAME_READING ||
			 (to_write && page->frame->state == KVP_FRAME_WRITING));
		pager->nr_holders--;
		table->awaited = KVP_NO_PAGE;
		if (!pager->nr_holders)
			pthread_cond_broadcast(&pager->progress);
	}
	return page->frame->state == KVP_FRAME_FAILED ? report_failure(table, index) : 0;
}
