/* append.c - write a step's keys and values into pages, copying shared ones first. */
#include "pager/abi.h"
#include "pager/background.h"
#include "pager/fault.h"
#include "pager/policy/observe.h"
#include "pager/room.h"

#define BATCH_PAGES 64

/* Writes that were prepared without dropping the lock, so their frames are still there. */
struct batch {
	struct kvp_pager *pager;
	const struct kvp_layout *layout;
	uint32_t nr_ios;
	struct kvp_table *tables[BATCH_PAGES];
	struct kvp_page_io ios[BATCH_PAGES];
};

static int flush(struct batch *batch)
{
	struct kvp_pager *pager = batch->pager;
	struct kvp_order order = { KVP_QUEUE_COMPUTE, 0 };
	int err;

	if (!batch->nr_ios)
		return 0;
	for (uint32_t i = 0; i < batch->nr_ios; i++) {
		kvp_table_claim(batch->tables[i]);
		order.fence = kvp_max(order.fence, batch->tables[i]->fence);
	}
	kvp_background_poke(pager);
	pager->nr_holders++;
	pthread_mutex_unlock(&pager->lock);
	err = pager->backend->ops->store(pager->backend, &order, batch->layout, batch->ios,
					 batch->nr_ios);
	pthread_mutex_lock(&pager->lock);
	pager->nr_holders--;
	for (uint32_t i = 0; i < batch->nr_ios; i++)
		kvp_table_unclaim(batch->tables[i], order.fence);
	batch->nr_ios = 0;
	pthread_cond_broadcast(&pager->progress);
	return err;
}

static bool is_blank(const struct kvp_page *page)
{
	return !page->frame && !page->has_slot;
}

/* All frames at once: holding one while waiting for another could deadlock. */
static struct kvp_need need_to_write(const struct kvp_table *table, const struct kvp_page *page)
{
	bool stays_dirty = page->refs == 1 && page->frame && !page->has_slot;

	return (struct kvp_need){
		.class = table->class,
		.nr_frames = !page->frame + (page->refs > 1),
		.dirty_bytes = stays_dirty ? 0 : table->class->frame_bytes,
	};
}

static bool needs_io_wait(const struct kvp_table *table, uint32_t index)
{
	const struct kvp_page *page = table->pages[index];

	if (!page->frame)
		return page->has_slot;
	return !kvp_fault_is_done(table, index) || page->frame->state == KVP_FRAME_WRITING;
}

/* Replaces the mapped, shared page at @index with the table's spare, in @copy. */
static int copy_on_write(struct kvp_table *table, uint32_t index, struct kvp_frame *copy)
{
	struct kvp_pager *pager = table->seq->pager;
	struct kvp_page *shared = table->pages[index];
	struct kvp_order order = {
		KVP_QUEUE_COMPUTE,
		kvp_max(table->fence, kvp_max(copy->arena->fence, shared->frame->arena->fence)),
	};
	int err = pager->backend->ops->copy(pager->backend, &order, KVP_COPY_FRAME_TO_FRAME,
					    kvp_frame_data(copy), kvp_frame_data(shared->frame),
					    table->class->frame_bytes);

	if (err)
		return err;
	table->fence = order.fence;
	kvp_entry_set(table, index, KVP_ENTRY_UNMAPPED);
	kvp_page_put(pager, table->class, shared);
	table->pages[index] = table->spare;
	table->spare = NULL;
	kvp_page_attach(pager, table->pages[index], copy, KVP_FRAME_DIRTY);
	pager->stats.pages_copied++;
	return 0;
}

/* Gives the entry a private, dirty frame. The room is there; it sleeps only for I/O. */
static int make_writable(struct kvp_table *table, uint32_t index)
{
	struct kvp_pager *pager = table->seq->pager;
	struct kvp_page *page = table->pages[index];
	struct kvp_frame *copy = NULL;
	int err;

	if (is_blank(page)) {
		kvp_page_attach(pager, page, kvp_frame_take(&pager->pool, table->class, NULL),
				KVP_FRAME_DIRTY);
		return 0;
	}
	if (page->refs > 1)
		copy = kvp_frame_take(&pager->pool, table->class, NULL);
	err = kvp_fault_start(table, index);
	if (!err)
		err = kvp_fault_wait(table, index, !copy);
	if (!err && copy)
		err = copy_on_write(table, index, copy);
	else if (!err)
		kvp_frame_dirty(pager, page->frame);
	if (err && copy)
		kvp_frame_free(&pager->pool, copy);
	return err;
}

/* Flushes the batch before anything that may sleep. */
static int prepare_page(struct batch *batch, struct kvp_table *table, uint32_t index)
{
	for (;;) {
		struct kvp_need need = need_to_write(table, table->pages[index]);
		bool has_room = kvp_room_ready(batch->pager, &need);
		int err;

		if (has_room && batch->nr_ios < BATCH_PAGES &&
		    !(batch->nr_ios && needs_io_wait(table, index)))
			return make_writable(table, index);
		err = batch->nr_ios ? flush(batch) : kvp_room_wait(batch->pager, &need);
		if (err)
			return err;
	}
}

static int append_head(struct batch *batch, struct kvp_table *table, uint32_t nr_tokens,
		       struct kvp_rows keys, struct kvp_rows values)
{
	uint32_t page_tokens = batch->layout->page_tokens;

	for (uint32_t done = 0; done < nr_tokens;) {
		uint32_t index = table->nr_slots / page_tokens;
		uint32_t slot = table->nr_slots % page_tokens;
		uint32_t nr_slots = kvp_min(nr_tokens - done, page_tokens - slot);
		int err = prepare_page(batch, table, index);
		struct kvp_frame *frame;

		if (err)
			return err;
		frame = table->pages[index]->frame;
		kvp_entry_set(table, index, KVP_ENTRY_MAPPED);
		/* A former sharer may still have reads of these slots queued. */
		table->fence = kvp_max(table->fence, frame->arena->fence);
		table->refs[index].nr_tokens = slot + nr_slots;
		if (table->ledger)
			kvp_ledger_append(table, nr_slots);
		table->nr_tokens += nr_slots;
		table->nr_slots += nr_slots;
		table->seq->may_have_bulk |= slot + nr_slots == page_tokens;
		batch->tables[batch->nr_ios] = table;
		batch->ios[batch->nr_ios++] = (struct kvp_page_io){
			.page = kvp_frame_data(frame),
			.format = table->refs[index].format,
			.first_slot = slot,
			.nr_slots = nr_slots,
			.keys = kvp_rows_at(keys, done, 0),
			.values = kvp_rows_at(values, done, 0),
		};
		done += nr_slots;
	}
	return 0;
}

static int check_append(const struct kvp_seq *seq, uint32_t index, uint32_t nr_tokens)
{
	const struct kvp_layer *layer = &seq->model->layers[index];
	const struct kvp_table *table = &seq->tables[layer->first_stream];
	uint32_t nr_missing = seq->nr_tokens + seq->step_tokens - table->nr_tokens;

	if (!seq->step_tokens)
		return kvp_fail(-EINVAL, "cannot append outside a step; begin one first");
	if (!layer->appends)
		return kvp_fail(-EINVAL, "layer %u reads the streams of layer %u; append there",
				index, seq->model->streams[layer->first_stream].layer);
	if (table->nr_claims)
		return kvp_fail(-EBUSY, "cannot append to layer %u while it is mapped", index);
	if (!seq->step_failed && nr_tokens > nr_missing)
		return kvp_fail(-EINVAL,
				"cannot append %u tokens to layer %u: the step has %u left",
				nr_tokens, index, nr_missing);
	return kvp_seq_check_intact(seq);
}

static int append(struct kvp_seq *seq, uint32_t index, uint32_t nr_tokens,
		  const struct kvp_tensor *key_tensor, const struct kvp_tensor *value_tensor)
{
	const struct kvp_layer *layer;
	struct kvp_rows keys, values;
	struct batch batch;
	int err = kvp_model_layer(seq->model, index, &layer);

	if (!err)
		err = check_append(seq, index, nr_tokens);
	if (!err)
		err = kvp_abi_rows(key_tensor, seq->model->format, layer->nr_kv_heads,
				   layer->layout.key_dim, "key", &keys);
	if (!err)
		err = kvp_abi_rows(value_tensor, seq->model->format, layer->nr_kv_heads,
				   layer->layout.value_dim, "value", &values);
	if (err)
		return err;

	batch.pager = seq->pager;
	batch.layout = &layer->layout;
	batch.nr_ios = 0;
	for (uint32_t head = 0; !err && head < layer->nr_kv_heads; head++)
		err = append_head(&batch, &seq->tables[layer->first_stream + head], nr_tokens,
				  kvp_rows_at(keys, 0, head), kvp_rows_at(values, 0, head));
	if (!err)
		err = flush(&batch);
	if (!err && seq->policy)
		kvp_observe_arrivals(seq, index, nr_tokens, keys, values);
	seq->step_failed = err != 0;
	return err;
}

int kvp_seq_append(struct kvp_seq *seq, uint32_t layer, uint32_t nr_tokens,
		   const struct kvp_tensor *keys, const struct kvp_tensor *values)
{
	int err = kvp_seq_enter(seq);

	return err ? err : kvp_seq_leave(seq, append(seq, layer, nr_tokens, keys, values));
}
