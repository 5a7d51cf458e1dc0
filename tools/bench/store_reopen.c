/* store_reopen.c - the row for a warm restart, against just reading the store's directories. */
#include <errno.h>
#include <inttypes.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "blockstore/inspect/image.h"
#include "blockstore/io.h"
#include "tools/bench/memory.h"
#include "tools/bench/store_client.h"

#define TARGET 0.25
#define BLOCK_BYTES (4 * KIB)
#define MAX_BLOCKS (UINT64_C(1) << 20)
/* The default working set gives the most blocks. */
#define WORKING_BYTES_PER_BLOCK 512
#define RAW_DEPTH 48
#define RAW_READ_BYTES (512 * KIB)

struct extent {
	uint64_t offset_bytes;
	uint32_t len_bytes;
};

/* It knows beforehand where the pages are, and does nothing with them. */
struct raw_reader {
	struct kvp_image image;
	bool has_image;
	struct kvp_io *io;
	char *buffers;
	struct extent *extents;
	size_t nr_extents, capacity;
	uint64_t total_bytes;
	atomic_size_t next;
	atomic_int err;
	sem_t drained;
	struct raw_request {
		struct kvp_io_req req;
		struct iovec iov;
		struct raw_reader *reader;
	} requests[RAW_DEPTH];
};

struct race {
	struct kvp_store_client client;
	struct raw_reader reader;
};

static void raw_next(struct kvp_io_req *req, int err)
{
	struct raw_request *request = container_of(req, struct raw_request, req);
	struct raw_reader *reader = request->reader;
	size_t index = reader->next++;

	if (err)
		reader->err = err;
	if (err || index >= reader->nr_extents) {
		sem_post(&reader->drained);
		return;
	}
	request->iov =
		(struct iovec){ reader->buffers + (request - reader->requests) * RAW_READ_BYTES,
				reader->extents[index].len_bytes };
	*req = (struct kvp_io_req){ .fd = reader->image.fd,
				    .offset_bytes = reader->extents[index].offset_bytes,
				    .iov = &request->iov,
				    .nr_iov = 1,
				    .done = raw_next };
	kvp_io_submit(reader->io, req);
}

static int raw_burst(void *context, uint64_t *bytes, uint64_t *elapsed_ns)
{
	struct raw_reader *reader = context;
	uint64_t start_ns = kvp_now_ns();

	reader->next = 0;
	for (int i = 0; i < RAW_DEPTH; i++) {
		reader->requests[i].reader = reader;
		raw_next(&reader->requests[i].req, 0);
	}
	for (int i = 0; i < RAW_DEPTH;)
		i += !sem_wait(&reader->drained);
	*elapsed_ns = kvp_now_ns() - start_ns;
	*bytes = reader->total_bytes;
	if (reader->err)
		return kvp_fail(reader->err, "the disk failed: %s", kvp_strerror(reader->err));
	return kvp_bench_check_interrupt();
}

/* A region's directory and second state adjoin the next one's first state, and make one read. */
static int add_page(struct raw_reader *reader, uint64_t offset_bytes)
{
	struct extent *last = reader->nr_extents ? &reader->extents[reader->nr_extents - 1] : NULL;

	reader->total_bytes += KVP_DISK_PAGE_BYTES;
	if (last && last->offset_bytes + last->len_bytes == offset_bytes &&
	    last->len_bytes < RAW_READ_BYTES) {
		last->len_bytes += KVP_DISK_PAGE_BYTES;
		return 0;
	}
	if (!reader->extents || reader->nr_extents == reader->capacity) {
		struct extent *extents;

		reader->capacity = 2 * reader->capacity + 64;
		extents = reallocarray(reader->extents, reader->capacity, sizeof(*extents));
		if (!extents)
			return kvp_fail(-ENOMEM, "out of memory for a list of directories");
		reader->extents = extents;
	}
	reader->extents[reader->nr_extents++] =
		(struct extent){ offset_bytes, KVP_DISK_PAGE_BYTES };
	return 0;
}

static int list_pages(struct raw_reader *reader)
{
	const struct kvp_disk_root *root = &reader->image.root;
	struct kvp_image_region region;
	int err = 0;

	for (unsigned int copy = 0; !err && copy < 2; copy++)
		err = add_page(reader, kvp_disk_root_offset(copy));
	for (uint32_t i = 0; !err && i < reader->image.nr_regions; i++) {
		kvp_image_read_states(&reader->image, i, &region);
		err = add_page(reader, kvp_disk_state_offset(root, i, 0));
		for (uint32_t page = region.state.nr_pages; !err && page--;)
			err = add_page(reader, kvp_disk_directory_offset(root, i, page));
		if (!err)
			err = add_page(reader, kvp_disk_state_offset(root, i, 1));
	}
	return err;
}

static int raw_open(struct raw_reader *reader, const char *dir)
{
	int err = kvp_image_open(dir, KVP_IMAGE_PEEK, &reader->image);

	reader->has_image = !err;
	if (!err && kvp_io_open_uring(&reader->io))
		err = kvp_io_open_threads(&reader->io);
	if (err)
		return err;
	reader->buffers = kvp_huge_alloc(RAW_DEPTH * RAW_READ_BYTES);
	return reader->buffers ? list_pages(reader) : -ENOMEM;
}

static void raw_close(struct raw_reader *reader)
{
	if (reader->io)
		kvp_io_close(reader->io);
	if (reader->has_image)
		kvp_image_close(&reader->image);
	free(reader->buffers);
	free(reader->extents);
}

/* Closing gives the index's memory back to the system, so each opening starts as cold. */
static int reopen_burst(void *context, uint64_t *bytes, uint64_t *elapsed_ns)
{
	struct race *race = context;
	struct kvp_stats stats = KVP_INIT(kvp_stats);
	uint64_t start_ns = kvp_now_ns();
	int err = kvp_pager_open_store(race->client.pager);

	*elapsed_ns = kvp_now_ns() - start_ns;
	*bytes = race->reader.total_bytes;
	if (!err)
		err = kvp_pager_stats(race->client.pager, &stats);
	if (!err && stats.store_blocks != race->client.nr_put)
		err = kvp_fail(-EIO, "the store came back with %" PRIu64 " of %" PRIu64 " blocks",
			       stats.store_blocks, race->client.nr_put);
	return err ? err : kvp_pager_close_store(race->client.pager);
}

int kvp_bench_store_reopen(struct kvp_bench *bench)
{
	uint64_t nr_blocks =
		kvp_min(bench->config.working_set_bytes / WORKING_BYTES_PER_BLOCK, MAX_BLOCKS);
	struct kvp_bench_row row = { "store reopen", .baseline = "raw directory reads",
				     .target = TARGET };
	struct race race = { 0 };
	int err;

	if (!kvp_bench_wants_disk(bench, &row))
		return 0;
	fprintf(stderr, "preparing %s\n", row.name);
	snprintf(row.note, sizeof(row.note), "%" PRIu64 " blocks of 4 KiB", nr_blocks);
	sem_init(&race.reader.drained, 0, 0);
	err = kvp_store_client_open(&race.client, bench->config.disk_dir,
				    nr_blocks * BLOCK_BYTES * 3 / 2, BLOCK_BYTES,
				    KVP_STORE_CLIENT_MAX_DEPTH);
	if (!err)
		err = kvp_store_client_put(&race.client, nr_blocks);
	if (!err)
		err = kvp_pager_close_store(race.client.pager);
	if (!err)
		err = raw_open(&race.reader, race.client.dir);
	row.call_bytes = race.reader.total_bytes;
	if (!err)
		err = kvp_bench_compare(bench, row, (struct kvp_contender){ reopen_burst, &race },
					(struct kvp_contender){ raw_burst, &race.reader });
	raw_close(&race.reader);
	sem_destroy(&race.reader.drained);
	kvp_store_client_close(&race.client);
	return err;
}
