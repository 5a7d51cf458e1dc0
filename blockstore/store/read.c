/* read.c - gets: start their transfers, verify what arrives, and keep their deadlines. */
#include "blockstore/store/cursor.h"
#include "blockstore/store/internal.h"

#define MAX_UNITS 64
#define MIN_WINDOW_BYTES (2 * MIB)
#define REPORT_BYTES MIB

static uint32_t unit_bytes(const struct kvp_lane *lane)
{
	return kvp_max(lane->size.buffer_bytes / MAX_UNITS, DISK_PAGE);
}

/*
 * A disk may finish all that it has at once, and would then idle until that has been verified,
 * handed back and replaced. So half of what gets ask for is held back, to follow without a gap.
 */
static bool is_window_open(const struct kvp_store_reader *reader)
{
	return reader->nr_flying < MAX_FLYING_TRANSFERS &&
	       reader->flying_bytes < kvp_max(reader->asked_bytes / 2, MIN_WINDOW_BYTES);
}

static void leave_window(struct kvp_store_reader *reader, struct kvp_transfer *transfer)
{
	if (!transfer->get.is_flying)
		return;
	transfer->get.is_flying = false;
	reader->nr_flying--;
	reader->flying_bytes -= transfer->len_bytes;
}

static void start_transfers(struct kvp_store *store);

static void transfer_done(struct kvp_io_req *io, int err)
{
	struct kvp_transfer *transfer = container_of(io, struct kvp_transfer, io);
	struct kvp_store *store = transfer->store;

	pthread_mutex_lock(&store->lock);
	leave_window(&store->reader, transfer);
	/* This drops the lock. The store stays open only as long as @transfer has not arrived. */
	start_transfers(store);
	transfer->err = err;
	kvp_list_add_tail(&store->reader.arrived, &transfer->link);
	pthread_cond_signal(&store->reader.wake);
	pthread_mutex_unlock(&store->lock);
}

static bool aim_at_segments(struct kvp_transfer *transfer, uint32_t len_bytes)
{
	struct kvp_store_cursor cursor = transfer->get.cursor;

	while (transfer->len_bytes < len_bytes && transfer->io.nr_iov < TRANSFER_VECTORS) {
		struct iovec run = kvp_cursor_take_pages(&cursor, len_bytes - transfer->len_bytes);

		if (!run.iov_len)
			break;
		transfer->vectors[transfer->io.nr_iov++] = run;
		transfer->len_bytes += run.iov_len;
	}
	transfer->get.value_bytes = transfer->len_bytes;
	return transfer->len_bytes;
}

static bool aim_at_buffer(struct kvp_store *store, struct kvp_transfer *transfer,
			  uint32_t len_bytes)
{
	struct kvp_store_reader *reader = &store->reader;
	struct kvp_lane *lane = &reader->lane;
	uint32_t skipped_bytes = transfer->io.offset_bytes % DISK_PAGE, nr_units;
	uint64_t units;

	len_bytes = kvp_min(len_bytes, kvp_max(lane->size.buffer_bytes / 8, 4 * DISK_PAGE));
	transfer->len_bytes = kvp_round_up(skipped_bytes + len_bytes, DISK_PAGE);
	nr_units = kvp_div_up(transfer->len_bytes, unit_bytes(lane));
	units = (UINT64_C(1) << nr_units) - 1;
	for (uint32_t at = 0; at + nr_units * unit_bytes(lane) <= lane->size.buffer_bytes;
	     at += unit_bytes(lane), units <<= 1) {
		if (reader->busy_units & units)
			continue;
		reader->busy_units |= units;
		transfer->get.units = units;
		transfer->get.bounce = lane->buffer + at + skipped_bytes;
		transfer->get.value_bytes = len_bytes;
		transfer->vectors[0] = (struct iovec){ lane->buffer + at, transfer->len_bytes };
		transfer->io.nr_iov = 1;
		transfer->io.offset_bytes -= skipped_bytes;
		return true;
	}
	kvp_store_want_buffer(store, lane);
	return false;
}

/* Sets @transfer up for the next bytes of @req, unless it has to wait for the buffer. */
static bool aim(struct kvp_store *store, struct kvp_store_req *req, struct kvp_transfer *transfer)
{
	uint32_t start_bytes = req->work.get.started_bytes, into_bytes, len_bytes;
	const struct kvp_piece *piece = &req->work.entry->piece;

	while (start_bytes - piece->start_bytes >= piece->len_bytes)
		piece = piece->next;
	into_bytes = start_bytes - piece->start_bytes;
	len_bytes = kvp_min(piece->len_bytes - into_bytes, MAX_TRANSFER_BYTES);
	transfer->io = (struct kvp_io_req){
		.offset_bytes = kvp_disk_region_offset(&store->root, piece->region) +
				piece->offset_bytes + into_bytes,
		.iov = transfer->vectors,
		.done = transfer_done,
	};
	transfer->store = store;
	transfer->len_bytes = 0;
	transfer->get.req = req;
	transfer->get.cursor = req->work.get.cursor;
	transfer->get.region = piece->region;
	transfer->get.start_bytes = start_bytes;
	transfer->get.bounce = NULL;
	transfer->get.units = 0;
	if (!(req->flags & KVP_STORE_BOUNCE) && !kvp_disk_is_packed(piece->value_bytes) &&
	    aim_at_segments(transfer, len_bytes))
		return true;
	return aim_at_buffer(store, transfer, len_bytes);
}

/* Starts what it can, oldest first. Drops the lock meanwhile. */
static void start_transfers(struct kvp_store *store)
{
	struct kvp_store_reader *reader = &store->reader;

	while (reader->next_get != &reader->gets && is_window_open(reader) &&
	       reader->nr_busy < reader->lane.size.nr_transfers &&
	       kvp_lane_is_planned(&reader->lane)) {
		struct kvp_store_req *req = kvp_store_req_of(reader->next_get);
		struct kvp_transfer *transfer = reader->lane.transfers;

		while (transfer->busy)
			transfer++;
		if (!aim(store, req, transfer))
			return;
		transfer->busy = transfer->get.is_flying = true;
		reader->nr_busy++;
		reader->nr_flying++;
		reader->flying_bytes += transfer->len_bytes;
		store->regions[transfer->get.region].nr_readers++;
		req->work.get.nr_transfers++;
		req->work.get.started_bytes += transfer->get.value_bytes;
		kvp_cursor_skip(&req->work.get.cursor, transfer->get.value_bytes);
		if (req->work.get.started_bytes == req->work.len_bytes)
			reader->next_get = req->link.next;
		pthread_mutex_unlock(&store->lock);
		store->medium->ops->submit(store->medium, &transfer->io);
		pthread_mutex_lock(&store->lock);
	}
}

void kvp_store_begin_get(struct kvp_store *store, struct kvp_store_req *req)
{
	struct kvp_store_reader *reader = &store->reader;

	req->work.get.cursor = (struct kvp_store_cursor){ req->segments, 0 };
	if (req->work.get.source) {
		kvp_list_add_tail(&reader->copies, &req->link);
		pthread_cond_signal(&reader->wake);
		return;
	}
	if (store->config.deadline_ns && ((req->flags & KVP_STORE_BOUNCE) || req->overdue)) {
		req->work.get.deadline_ns = kvp_now_ns() + store->config.deadline_ns;
		if (!reader->alarm_ns)
			pthread_cond_signal(&reader->wake);
	}
	kvp_list_add_tail(&reader->gets, &req->link);
	reader->asked_bytes += req->work.len_bytes;
	if (reader->next_get == &reader->gets)
		reader->next_get = &req->link;
	start_transfers(store);
}

static void fail(struct kvp_store *store, struct kvp_store_req *req, int err, const char *cause)
{
	kvp_store_req_fail(req, err, cause);
	if (store->reader.next_get == &req->link)
		store->reader.next_get = req->link.next;
}

static void finish_if_done(struct kvp_store *store, struct kvp_store_req *req)
{
	struct kvp_store_work *work = &req->work;
	uint64_t expected = 0;

	if (work->get.nr_transfers || (!work->err && work->get.started_bytes < work->len_bytes))
		return;
	for (const struct kvp_piece *piece = &work->entry->piece; piece; piece = piece->next)
		expected += piece->checksum;
	if (!work->err && work->get.checksum != expected) {
		store->stats.checksum_errors++;
		kvp_store_log(store, "the store dropped a value of %s with a wrong checksum",
			      kvp_size_format(work->len_bytes).text);
		kvp_store_req_fail(req, -EIO, "the value in the store has a wrong checksum");
	}
	if (work->err == -EIO)
		kvp_store_drop(store, work->entry, false);
	kvp_store_unpin(store, work->entry);
	kvp_list_remove(&req->link);
	store->reader.asked_bytes -= work->len_bytes;
	/* report() wakes the notifier. */
	kvp_list_add_tail(&store->notifier.finished, &req->link);
}

/* Without the lock. */
static uint64_t take_delivery(struct kvp_transfer *transfer, uint64_t salt)
{
	uint32_t start_bytes = transfer->get.start_bytes, len_bytes = transfer->get.value_bytes;
	uint64_t checksum = 0;

	if (transfer->get.bounce) {
		checksum = kvp_disk_checksum(salt, start_bytes, transfer->get.bounce, len_bytes);
		kvp_cursor_write(&transfer->get.cursor, transfer->get.bounce, len_bytes);
		return checksum;
	}
	for (uint32_t at = 0; at < len_bytes;) {
		struct iovec run = kvp_cursor_take(&transfer->get.cursor, len_bytes - at);

		checksum += kvp_disk_checksum(salt, start_bytes + at, run.iov_base, run.iov_len);
		at += run.iov_len;
	}
	return checksum;
}

/* Parts a transfer from its request and its region. */
static void disown(struct kvp_store *store, struct kvp_transfer *transfer)
{
	struct kvp_region *region = &store->regions[transfer->get.region];

	transfer->get.req->work.get.nr_transfers--;
	transfer->get.req = NULL;
	if (!--region->nr_readers && !region->live_bytes)
		pthread_cond_signal(&store->writer.wake);
}

static void receive(struct kvp_store *store, struct kvp_transfer *transfer)
{
	struct kvp_store_req *req = transfer->get.req;

	kvp_list_remove(&transfer->link);
	store->stats.read_bytes += transfer->err ? 0 : transfer->len_bytes;
	if (transfer->err) {
		store->stats.io_errors++;
		kvp_store_log(store, "a read from the store failed: %s",
			      kvp_strerror(transfer->err));
		if (req)
			fail(store, req, -EIO, "the store could not read the value");
	} else if (req && !req->work.err) {
		uint64_t salt = kvp_disk_salt(&req->key, req->work.entry->sequence), checksum;

		pthread_mutex_unlock(&store->lock);
		checksum = take_delivery(transfer, salt);
		pthread_mutex_lock(&store->lock);
		req->work.get.checksum += checksum;
	}
	if (req) {
		disown(store, transfer);
		finish_if_done(store, req);
	}
	store->reader.busy_units &= ~transfer->get.units;
	store->reader.nr_busy--;
	store->reader.unreported_bytes += transfer->len_bytes;
	transfer->busy = false;
}

/* Waking the notifier costs as much as verifying a small value, so one wake serves several. */
static void report(struct kvp_store *store)
{
	struct kvp_store_reader *reader = &store->reader;

	if (kvp_list_empty(&store->notifier.finished) ||
	    (!kvp_list_empty(&reader->arrived) && reader->unreported_bytes < REPORT_BYTES))
		return;
	reader->unreported_bytes = 0;
	pthread_cond_signal(&store->notifier.wake);
}

static void copy_from_put(struct kvp_store *store, struct kvp_store_req *req)
{
	struct kvp_store_req *put = req->work.get.source;
	struct kvp_store_cursor from = { put->segments, 0 };

	kvp_list_remove(&req->link);
	pthread_mutex_unlock(&store->lock);
	for (uint32_t at = 0; at < req->work.len_bytes;) {
		struct iovec run = kvp_cursor_take(&from, req->work.len_bytes - at);

		kvp_cursor_write(&req->work.get.cursor, run.iov_base, run.iov_len);
		at += run.iov_len;
	}
	pthread_mutex_lock(&store->lock);
	if (!--put->work.change.nr_readers)
		pthread_cond_signal(&store->writer.wake);
	kvp_store_finish(store, req);
}

/* A read cannot be cancelled, but one into our own buffer can be left to itself. */
static void time_out(struct kvp_store *store, struct kvp_store_req *req)
{
	struct kvp_lane *lane = &store->reader.lane;

	store->stats.timeouts++;
	req->work.get.deadline_ns = 0;
	fail(store, req, -ETIMEDOUT, "the store's disk did not answer within the deadline");
	for (struct kvp_transfer *transfer = lane->transfers;
	     transfer < lane->transfers + lane->size.nr_transfers; transfer++) {
		/* Whichever of them is stuck must not hold up later gets. */
		leave_window(&store->reader, transfer);
		if (transfer->busy && transfer->get.req == req && transfer->get.bounce)
			disown(store, transfer);
	}
	if (req->work.get.nr_transfers && req->overdue) {
		kvp_list_add_tail(&store->notifier.overdue, &req->work.second_link);
		pthread_cond_signal(&store->notifier.wake);
	}
	finish_if_done(store, req);
}

/* Returns the next deadline, or 0. */
static uint64_t keep_deadlines(struct kvp_store *store)
{
	uint64_t now_ns = store->config.deadline_ns ? kvp_now_ns() : 0;

	kvp_list_for_each_safe(at, &store->reader.gets) {
		uint64_t deadline_ns = kvp_store_req_of(at)->work.get.deadline_ns;

		if (deadline_ns > now_ns || !now_ns)
			return deadline_ns;
		if (deadline_ns)
			time_out(store, kvp_store_req_of(at));
	}
	return 0;
}

void *kvp_store_read(void *arg)
{
	struct kvp_store *store = arg;
	struct kvp_store_reader *reader = &store->reader;

	pthread_mutex_lock(&store->lock);
	for (;;) {
		uint64_t nr_timeouts;

		start_transfers(store);
		nr_timeouts = store->stats.timeouts;
		reader->alarm_ns = keep_deadlines(store);
		report(store);
		if (!kvp_list_empty(&reader->arrived)) {
			receive(store, kvp_list_first(&reader->arrived, struct kvp_transfer, link));
		} else if (!kvp_list_empty(&reader->copies)) {
			copy_from_put(store, kvp_store_req_of(reader->copies.next));
		} else if (!reader->nr_busy && !kvp_lane_is_planned(&reader->lane)) {
			kvp_lane_resize(&reader->lane);
			pthread_cond_signal(&store->writer.wake);
		} else if (store->stopping && !reader->nr_busy) {
			break;
		} else if (nr_timeouts == store->stats.timeouts) {
			kvp_store_wait_until(store, &reader->wake, reader->alarm_ns);
		}
	}
	pthread_mutex_unlock(&store->lock);
	return NULL;
}
