/* append.c - write a step's keys and values into pages, copying shared ones first. */
#include "pager/append.h"

#include "pager/abi.h"
#include "pager/background.h"
#include "pager/fault.h"
#include "pager/ledger.h"
#include "pager/policy/arrivals.h"
#include "pager/policy/pruning.h"
#include "pager/recall/twin.h"
#include "pager/room.h"

#define BATCH_PAGES 64

/* Writes that were prepared without dropping the lock, so their frames are still there. */
struct batch {
	struct kvp_pager *pager;
	const struct kvp_layout *layout;
	struct kvp_order order; /* that each flush starts from */
	uint64_t fence; /* of them all */
	uint32_t nr_ios;
	struct kvp_table *tables[BATCH_PAGES];
	struct kvp_page_io ios[BATCH_PAGES];
};

static int flush(struct batch *batch)
{
	struct kvp_pager *pager = batch->pager;
	struct kvp_order order = batch->order;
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
	for (uint32_t i = 0; i < batch->nr_ios; i++) {
		struct kvp_table *table = batch->tables[i];

		kvp_table_unclaim(table, order.fence);
		if (table->twins)
			kvp_archive_table(table)->fence =
				kvp_max(kvp_archive_table(table)->fence, table->fence);
	}
	batch->fence = kvp_max(batch->fence, order.fence);
	batch->nr_ios = 0;
	pthread_cond_broadcast(&pager->progress);
	return err;
}

static bool is_blank(const struct kvp_page *page)
{
	return !page->frame && !page->has_slot;
}

static bool is_shared(const struct kvp_table *table, const struct kvp_page *page)
{
	return page->refs > 1u + table->twins;
}

/* All frames at once: holding one while waiting for another could deadlock. */
static struct kvp_need need_to_write(const struct kvp_table *table, const struct kvp_page *page)
{
	bool stays_dirty = !is_shared(table, page) && page->frame && !page->has_slot;

	return (struct kvp_need){
		.class = table->class,
		.nr_frames = !page->frame + is_shared(table, page),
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
		.fence = kvp_max(table->fence,
				 kvp_max(copy->arena->fence, shared->frame->arena->fence)),
	};
	struct kvp_copy bytes = { kvp_frame_data(copy), kvp_frame_data(shared->frame),
				  table->class->frame_bytes };
	int err = pager->backend->ops->copy(pager->backend, &order, &bytes, 1);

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
	if (is_shared(table, page))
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
	bool has_waited = false;

	for (;;) {
		struct kvp_need need = need_to_write(table, table->pages[index]);
		int err;

		need.is_bulk = !has_waited && table->seq->step_tokens > kvp_page_tokens(table);
		if (kvp_room_ready(batch->pager, &need) && batch->nr_ios < BATCH_PAGES &&
		    !(batch->nr_ios && needs_io_wait(table, index)))
			return make_writable(table, index);
		has_waited = !batch->nr_ios;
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
		table->refs[index].nr_tokens = slot + nr_slots;
		kvp_entry_touch(table, index);
		if (table->ledger)
			kvp_ledger_append(table, nr_slots);
		table->nr_tokens += nr_slots;
		table->nr_slots += nr_slots;
		if (table->twins)
			kvp_twin_follow(table, index);
		/* A former sharer, or the archive, may still have reads of these slots queued. */
		table->fence = kvp_max(table->fence, frame->arena->fence);
		if (slot + nr_slots == page_tokens) {
			table->seq->may_have_bulk = true;
			kvp_seq_update_lru(table->seq);
		}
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

/* The items of one call. */
struct appending {
	const struct kvp_model *model;
	const struct kvp_layer *layer;
	uint32_t index; /* of the layer */
	const char *items;
	size_t item_bytes;
	uint32_t nr_items;
	struct kvp_order *order; /* optional */
};

static const struct kvp_append_item *item_at(const struct appending *call, uint32_t index)
{
	return (const void *)(call->items + index * call->item_bytes);
}

static int rows_of(const struct appending *call, const struct kvp_append_item *item,
		   struct kvp_rows *keys, struct kvp_rows *values)
{
	return kvp_abi_layer_rows(call->model, call->layer, &item->keys, &item->values, keys,
				  values);
}

static int check_item(const struct appending *call, const struct kvp_append_item *item)
{
	struct kvp_rows keys, values;
	int err = kvp_seq_check_in_batch(item->seq, item_at(call, 0)->seq);

	if (!err)
		err = check_append(item->seq, call->index, item->nr_tokens);
	if (!err)
		err = kvp_abi_check_latent(call->layer, &item->values);
	return err ? err : rows_of(call, item, &keys, &values);
}

static bool any_busy(const struct appending *call)
{
	for (uint32_t i = 0; i < call->nr_items; i++)
		if (item_at(call, i)->seq->busy)
			return true;
	return false;
}

/* All at once, as for attention. They are taken even on error. */
static int take_turns(const struct appending *call)
{
	int err = 0;

	while (any_busy(call))
		kvp_pager_sleep(call->model->pager);
	for (uint32_t i = 0; i < call->nr_items; i++) {
		if (!err && (err = check_item(call, item_at(call, i))) && call->nr_items > 1)
			kvp_error_set("item %u: %s", i, kvp_error_message());
		item_at(call, i)->seq->busy = true;
	}
	return err;
}

static int write_items(const struct appending *call)
{
	const struct kvp_layer *layer = call->layer;
	struct kvp_rows keys, values;
	bool on_device = false;
	struct batch batch;
	int err = 0;

	for (uint32_t i = 0; i < call->nr_items; i++)
		on_device |= item_at(call, i)->keys.memory || item_at(call, i)->values.memory;
	batch.pager = call->model->pager;
	batch.layout = &layer->layout;
	batch.order = call->order ? *call->order : kvp_seq_order(item_at(call, 0)->seq, on_device);
	batch.fence = batch.order.fence;
	batch.nr_ios = 0;
	for (uint32_t i = 0; !err && i < call->nr_items; i++) {
		const struct kvp_append_item *item = item_at(call, i);

		err = rows_of(call, item, &keys, &values);
		for (uint32_t head = 0; !err && head < layer->nr_kv_heads; head++) {
			struct kvp_table *table = &item->seq->tables[layer->first_stream + head];
			struct kvp_rows own_keys = kvp_rows_at(keys, 0, head);
			struct kvp_rows own_values = kvp_rows_at(values, 0, head);

			err = append_head(&batch, table, item->nr_tokens, own_keys, own_values);
			if (!err && item->seq->recall && !table->twins)
				err = append_head(&batch, kvp_archive_table(table), item->nr_tokens,
						  own_keys, own_values);
		}
		kvp_pruning_renumber(item->seq, layer, false);
	}
	if (!err)
		err = flush(&batch);
	if (call->order)
		call->order->fence = batch.fence;
	return err;
}

static int show_to_policies(const struct appending *call)
{
	struct kvp_pager *pager = call->model->pager;
	struct kvp_courier courier;
	int err = 0;

	kvp_courier_init(&courier, pager, kvp_seq_order(item_at(call, 0)->seq, true));
	for (uint32_t i = 0; !err && i < call->nr_items; i++) {
		const struct kvp_append_item *item = item_at(call, i);
		struct kvp_arrivals arrivals = {
			.seq = item->seq,
			.layer = call->index,
			.position = item->seq->tables[call->layer->first_stream].nr_tokens -
				    item->nr_tokens,
			.nr_tokens = item->nr_tokens,
		};

		if (item->seq->policy && !rows_of(call, item, &arrivals.keys, &arrivals.values))
			err = kvp_arrivals_report(arrivals, &courier);
	}
	if (kvp_list_empty(&courier.letters))
		return err;
	pthread_mutex_unlock(&pager->lock);
	kvp_courier_flush(&courier, false);
	pthread_mutex_lock(&pager->lock);
	kvp_courier_post(&courier);
	return err ? err : courier.err;
}

static int append_items(const struct appending *call)
{
	int err = write_items(call);

	return err ? err : show_to_policies(call);
}

int kvp_append_in_turn(uint32_t layer, const struct kvp_append_item *item, struct kvp_order *order)
{
	const struct kvp_model *model = item->seq->model;

	return append_items(&(struct appending){ model, &model->layers[layer], layer,
						 (const char *)item, sizeof(*item), 1, order });
}

static int import_items(struct appending *call)
{
	for (uint32_t i = 0; i < call->nr_items; i++) {
		struct kvp_append_item item;
		int err = kvp_abi_import(&item, sizeof(item), item_at(call, i), "kvp_append_item");

		if (!err)
			err = kvp_seq_check_item(item.seq, i, item.size == call->item_bytes,
						 &call->model);
		if (err)
			return err;
	}
	return 0;
}

int kvp_append(uint32_t layer, const struct kvp_append_item *items, uint32_t nr_items)
{
	struct appending call = { .index = layer,
				  .items = (const char *)items,
				  .nr_items = nr_items };
	int err;

	if (!nr_items)
		return 0;
	err = kvp_abi_check_items(items, sizeof(*items), "kvp_append_item");
	if (err)
		return err;
	call.item_bytes = items->size;
	err = import_items(&call);
	if (!err)
		err = kvp_model_layer(call.model, layer, &call.layer);
	if (!err)
		err = kvp_pager_enter(call.model->pager);
	if (err)
		return err;

	err = take_turns(&call);
	if (!err) {
		err = append_items(&call);
		for (uint32_t i = 0; i < nr_items; i++)
			item_at(&call, i)->seq->step_failed = err != 0;
	}
	for (uint32_t i = 0; i < nr_items; i++)
		item_at(&call, i)->seq->busy = false;
	kvp_pager_leave(call.model->pager);
	return err;
}

int kvp_seq_append(struct kvp_seq *seq, uint32_t layer, uint32_t nr_tokens,
		   const struct kvp_tensor *keys, const struct kvp_tensor *values)
{
	static const struct kvp_tensor absent;
	struct kvp_append_item item =
		KVP_INIT(kvp_append_item, .nr_tokens = nr_tokens, .seq = seq,
			 .keys = *(keys ? keys : &absent), .values = *(values ? values : &absent));

	return kvp_abi_require(seq, "the sequence") ? -EINVAL : kvp_append(layer, &item, 1);
}
