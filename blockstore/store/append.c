/*
 * append.c - the writer's transfers: gather neighbouring bytes into few writes.
 *
 * The front of the writer's buffer is a ring, for bytes that cannot go to the disk from
 * where they lie. The rest is scratch, for cleaning, commits and recovery.
 */
#include "blockstore/store/internal.h"

/* A packed value at its worst alignment must fit. */
#define MIN_RING_BYTES (KVP_DISK_PACK_BYTES + 2 * DISK_PAGE)
#define WINDOW_BYTES (32 * MIB)
/* A read waits behind whatever the disk has been given. */
#define WINDOW_BESIDE_READS_BYTES MIB
#define WORTHWHILE_BYTES (256 * KIB)
#define WORTHWHILE_IF_IDLE_BYTES (32 * KIB)

static uint32_t ring_bytes(const struct kvp_store_writer *writer)
{
	return kvp_max(writer->lane.size.buffer_bytes / 2, MIN_RING_BYTES);
}

struct iovec kvp_store_scratch(struct kvp_store *store)
{
	struct kvp_store_writer *writer = &store->writer;

	return (struct iovec){ writer->lane.buffer + ring_bytes(writer),
			       writer->lane.size.buffer_bytes - ring_bytes(writer) };
}

static struct kvp_transfer *transfer_of(struct kvp_store_writer *writer, uint64_t ticket)
{
	return &writer->lane.transfers[ticket % writer->lane.size.nr_transfers];
}

static void transfer_done(struct kvp_io_req *io, int err)
{
	struct kvp_transfer *transfer = container_of(io, struct kvp_transfer, io);
	struct kvp_store *store = transfer->store;

	pthread_mutex_lock(&store->lock);
	transfer->err = err;
	transfer->busy = false;
	if (err)
		store->stats.io_errors++;
	else if (io->write)
		store->stats.written_bytes += transfer->len_bytes;
	else
		store->stats.read_bytes += transfer->len_bytes;
	pthread_cond_signal(&store->writer.wake);
	pthread_mutex_unlock(&store->lock);
}

static void prepare(struct kvp_store *store, struct kvp_transfer *transfer, bool write,
		    uint64_t offset)
{
	transfer->io = (struct kvp_io_req){
		.write = write,
		.offset_bytes = offset,
		.iov = transfer->vectors,
		.done = transfer_done,
	};
	transfer->store = store;
	transfer->len_bytes = 0;
}

static void add(struct kvp_transfer *transfer, struct iovec pages)
{
	struct iovec *last =
		transfer->io.nr_iov ? &transfer->vectors[transfer->io.nr_iov - 1] : NULL;

	if (last && (char *)last->iov_base + last->iov_len == pages.iov_base)
		last->iov_len += pages.iov_len;
	else
		transfer->vectors[transfer->io.nr_iov++] = pages;
	transfer->len_bytes += pages.iov_len;
}

static void submit(struct kvp_store *store, struct kvp_transfer *transfer)
{
	transfer->busy = true;
	pthread_mutex_unlock(&store->lock);
	store->medium->ops->submit(store->medium, &transfer->io);
	pthread_mutex_lock(&store->lock);
}

void kvp_store_start_io(struct kvp_store *store, struct kvp_transfer *transfer, bool write,
			uint64_t offset, struct iovec pages)
{
	prepare(store, transfer, write, offset);
	add(transfer, pages);
	submit(store, transfer);
}

int kvp_store_await_io(struct kvp_store *store, struct kvp_transfer *transfer)
{
	while (transfer->busy)
		pthread_cond_wait(&store->writer.wake, &store->lock);
	return transfer->err;
}

int kvp_store_do_io(struct kvp_store *store, bool write, uint64_t offset, struct iovec pages)
{
	struct kvp_transfer transfer;

	kvp_store_start_io(store, &transfer, write, offset, pages);
	return kvp_store_await_io(store, &transfer);
}

static void blame(struct kvp_store *store, uint64_t ticket, int err)
{
	struct kvp_store_writer *writer = &store->writer;

	kvp_store_log(store, "a write to the store failed: %s", kvp_strerror(err));
	if (!writer->err)
		writer->err = err;
	kvp_list_for_each(at, &writer->started) {
		struct kvp_store_req *req = kvp_store_req_of(at);

		if (req->work.entry && ticket >= req->work.change.first_ticket &&
		    ticket < req->work.change.end_ticket)
			kvp_store_req_fail(req, err, "the store could not write the value");
	}
}

static bool reap_oldest(struct kvp_store *store, bool wait)
{
	struct kvp_store_writer *writer = &store->writer;
	struct kvp_transfer *transfer = transfer_of(writer, writer->nr_reaped);

	if (writer->nr_reaped == writer->nr_issued || (transfer->busy && !wait))
		return false;
	if (kvp_store_await_io(store, transfer))
		blame(store, writer->nr_reaped, transfer->err);
	writer->nr_reaped++;
	writer->flying_bytes -= transfer->len_bytes;
	writer->ring_tail = transfer->ring_end;
	kvp_store_apply(store);
	return true;
}

void kvp_store_issue(struct kvp_store *store, bool always)
{
	struct kvp_store_writer *writer = &store->writer;
	struct kvp_transfer *transfer = writer->open;
	bool idle = writer->nr_issued - writer->nr_reaped < 2;

	if (!transfer ||
	    (!always && transfer->len_bytes < (idle ? WORTHWHILE_IF_IDLE_BYTES : WORTHWHILE_BYTES)))
		return;
	while (writer->flying_bytes + transfer->len_bytes >
		       (store->reader.nr_busy ? WINDOW_BESIDE_READS_BYTES : WINDOW_BYTES) &&
	       reap_oldest(store, true))
		continue;
	transfer->ring_end = writer->ring_head;
	writer->open = NULL;
	writer->nr_issued++;
	writer->flying_bytes += transfer->len_bytes;
	submit(store, transfer);
}

bool kvp_store_reap(struct kvp_store *store, bool wait)
{
	uint64_t nr_reaped = store->writer.nr_reaped;

	if (wait)
		kvp_store_issue(store, true);
	while (reap_oldest(store, wait))
		wait = false;
	return store->writer.nr_reaped != nr_reaped;
}

int kvp_store_drain(struct kvp_store *store)
{
	int err;

	while (kvp_store_reap(store, true))
		continue;
	kvp_store_apply(store);
	err = store->writer.err;
	store->writer.err = 0;
	return err;
}

/* Leaves a transfer open that ends at @offset, and can take @len_bytes more. */
static void open_at(struct kvp_store *store, uint64_t offset, uint64_t len_bytes)
{
	struct kvp_store_writer *writer = &store->writer;
	struct kvp_transfer *open = writer->open;

	if (open && (open->io.offset_bytes + open->len_bytes != offset ||
		     open->len_bytes + len_bytes > MAX_TRANSFER_BYTES ||
		     open->io.nr_iov == TRANSFER_VECTORS))
		kvp_store_issue(store, true);
	if (writer->open)
		return;
	while (writer->nr_issued - writer->nr_reaped == writer->lane.size.nr_transfers)
		reap_oldest(store, true);
	writer->open = transfer_of(writer, writer->nr_issued);
	prepare(store, writer->open, true, offset);
}

void kvp_store_append_pages(struct kvp_store *store, uint64_t offset, struct iovec pages)
{
	open_at(store, offset, pages.iov_len);
	add(store->writer.open, pages);
	store->writer.end_offset = offset + pages.iov_len;
}

/* Adds the ring's next pages, which do not wrap, to the open transfer. */
static char *extend(struct kvp_store *store, uint64_t len_bytes)
{
	struct kvp_store_writer *writer = &store->writer;
	char *pages = writer->lane.buffer + writer->ring_head % ring_bytes(writer);

	while (writer->ring_head + len_bytes - writer->ring_tail > ring_bytes(writer) &&
	       reap_oldest(store, true))
		kvp_store_want_buffer(store, &writer->lane);
	writer->ring_head += len_bytes;
	add(writer->open, (struct iovec){ pages, len_bytes });
	return pages;
}

/* Before the ring wraps. 0 if it just has. */
static uint64_t ring_left(const struct kvp_store_writer *writer)
{
	return kvp_round_up(writer->ring_head, ring_bytes(writer)) - writer->ring_head;
}

/* Two writes of one page must not be in flight together. A commit moves on to the next page. */
bool kvp_store_can_pack(struct kvp_store *store, uint64_t offset, uint32_t len_bytes)
{
	struct kvp_store_writer *writer = &store->writer;

	return offset == writer->end_offset &&
	       (writer->open ? writer->open->len_bytes < MAX_TRANSFER_BYTES :
			       writer->nr_issued == writer->nr_reaped) &&
	       offset + len_bytes <= kvp_round_up(offset, DISK_PAGE) + ring_left(writer);
}

void kvp_store_keep_packing(struct kvp_store *store, uint32_t len_bytes)
{
	struct kvp_store_writer *writer = &store->writer;
	char *ring = writer->lane.buffer;

	if (!(writer->end_offset % DISK_PAGE) ||
	    kvp_store_can_pack(store, writer->end_offset, len_bytes))
		return;
	while (kvp_store_reap(store, true))
		continue;
	memmove(ring, ring + (writer->ring_head - DISK_PAGE) % ring_bytes(writer), DISK_PAGE);
	writer->ring_head = writer->ring_tail = DISK_PAGE;
}

/* The page that @offset is in is still the ring's last, and may have to be written again. */
static char *pack(struct kvp_store *store, uint64_t offset, uint32_t len_bytes)
{
	struct kvp_store_writer *writer = &store->writer;
	uint64_t begun_bytes = offset % DISK_PAGE;
	char *page = writer->lane.buffer + (writer->ring_head - DISK_PAGE) % ring_bytes(writer);

	if (!writer->open) {
		writer->ring_tail = writer->ring_head -= DISK_PAGE;
		open_at(store, offset - begun_bytes, DISK_PAGE);
		extend(store, DISK_PAGE);
	}
	if (begun_bytes + len_bytes > DISK_PAGE)
		extend(store, kvp_round_up(begun_bytes + len_bytes, DISK_PAGE) - DISK_PAGE);
	return page + begun_bytes;
}

struct iovec kvp_store_append_copy(struct kvp_store *store, uint64_t offset, uint32_t len_bytes,
				   bool packed)
{
	struct kvp_store_writer *writer = &store->writer;
	char *data;

	if (offset % DISK_PAGE) {
		data = pack(store, offset, len_bytes);
	} else {
		/* No transfer spans the wrap, so none waits for room that it holds itself. */
		if (ring_left(writer) < (packed ? len_bytes : 1)) {
			kvp_store_issue(store, true);
			writer->ring_head += ring_left(writer);
		}
		if (!packed)
			len_bytes =
				kvp_min(len_bytes,
					kvp_min(ring_left(writer) ? ring_left(writer) : UINT32_MAX,
						ring_bytes(writer) / 4 / DISK_PAGE * DISK_PAGE));
		open_at(store, offset, len_bytes);
		data = extend(store, kvp_round_up(len_bytes, DISK_PAGE));
	}
	writer->end_offset = offset + len_bytes;
	/* Or the padding would hold another tenant's bytes. */
	memset(data + len_bytes, 0, -writer->end_offset % DISK_PAGE);
	return (struct iovec){ data, len_bytes };
}
