/* streaming.c - the row for exact attention from disk, against just reading that disk. */
#include <errno.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "blockstore/swap.h"
#include "tools/bench/bench.h"
#include "tools/bench/decoder.h"
#include "tools/bench/memory.h"

#define RAM_BYTES (64 * MIB)
#define NR_TOKENS 32768
#define RAW_DEPTH 32
#define RAW_BLOCK_BYTES (512 * KIB)

/* Sequential direct I/O into huge pages, with no checksums and nothing done to the data. */
struct raw_disk {
	struct kvp_swap *file;
	char *buffers;
	uint64_t nr_blocks;
	atomic_uint_fast64_t next_block;
	uint64_t end_block;
	atomic_int err;
	sem_t drained;
	struct raw_request {
		struct kvp_io_req req;
		struct iovec iov;
		struct raw_disk *disk;
	} requests[RAW_DEPTH];
};

/* Each request goes on to the next block until none is left. */
static void raw_next(struct kvp_io_req *req, int err)
{
	struct raw_request *request = container_of(req, struct raw_request, req);
	struct raw_disk *disk = request->disk;
	uint64_t block = disk->next_block++;

	if (err)
		disk->err = err;
	if (err || block >= disk->end_block) {
		sem_post(&disk->drained);
		return;
	}
	request->iov = (struct iovec){ disk->buffers + (request - disk->requests) * RAW_BLOCK_BYTES,
				       RAW_BLOCK_BYTES };
	req->offset_bytes = block % disk->nr_blocks * RAW_BLOCK_BYTES;
	req->iov = &request->iov;
	req->nr_iov = 1;
	kvp_io_submit(disk->file->io, req);
}

static int raw_transfer(struct raw_disk *disk, bool write, uint64_t nr_blocks)
{
	disk->next_block = disk->end_block;
	disk->end_block += nr_blocks;
	for (int i = 0; i < RAW_DEPTH; i++) {
		disk->requests[i].disk = disk;
		disk->requests[i].req = (struct kvp_io_req){ .fd = disk->file->fd,
							     .write = write,
							     .done = raw_next };
		raw_next(&disk->requests[i].req, 0);
	}
	for (int i = 0; i < RAW_DEPTH;)
		i += !sem_wait(&disk->drained);
	return disk->err ? kvp_fail(disk->err, "the disk failed: %s", kvp_strerror(disk->err)) : 0;
}

static int raw_burst(void *context, uint64_t *bytes, uint64_t *elapsed_ns)
{
	uint64_t start_ns = kvp_now_ns();
	int err = raw_transfer(context, false, KVP_BURST_BYTES / RAW_BLOCK_BYTES);

	*elapsed_ns = kvp_now_ns() - start_ns;
	*bytes = KVP_BURST_BYTES;
	return err;
}

/* Close it even after an error. */
static int raw_open(struct raw_disk *disk, const char *dir, uint64_t len_bytes)
{
	int err;

	sem_init(&disk->drained, 0, 0);
	disk->nr_blocks = kvp_div_up(len_bytes, RAW_BLOCK_BYTES);
	disk->buffers = kvp_huge_alloc(RAW_DEPTH * RAW_BLOCK_BYTES);
	err = disk->buffers ? kvp_swap_open(dir, 0, KVP_ENGINE_AUTO, &disk->file) : -ENOMEM;
	if (!err)
		err = kvp_swap_extend(disk->file, 0, disk->nr_blocks * RAW_BLOCK_BYTES);
	return err ? err : raw_transfer(disk, true, disk->nr_blocks);
}

static void raw_close(struct raw_disk *disk)
{
	if (disk->file)
		kvp_swap_close(disk->file);
	free(disk->buffers);
	sem_destroy(&disk->drained);
}

/* Only bytes that came from the disk count. */
static int stream_burst(void *context, uint64_t *bytes, uint64_t *elapsed_ns)
{
	struct kvp_decoder *decoder = context;
	struct kvp_stats before = KVP_INIT(kvp_stats), after = before;
	int err = kvp_pager_stats(decoder->pager, &before);

	if (!err)
		err = kvp_decoder_run(decoder, 0, KVP_MASS_NONE, KVP_BURST_BYTES, bytes,
				      elapsed_ns);
	if (!err)
		err = kvp_pager_stats(decoder->pager, &after);
	*bytes = after.disk_read_bytes - before.disk_read_bytes;
	return err;
}

int kvp_bench_streaming(struct kvp_bench *bench)
{
	const struct kvp_bench_config *given = &bench->config;
	struct kvp_bench_row row = { "exact streaming f16 32k", .baseline = "raw sequential read" };
	struct kvp_config config = KVP_INIT(kvp_config, .ram_bytes = RAM_BYTES,
					    .disk_dir = given->disk_dir, .kernel = given->kernel);
	struct kvp_decoder_spec spec = {
		KVP_F16, NULL, 1, NR_TOKENS, given->working_set_bytes, .clock_ns = kvp_now_ns
	};
	struct raw_disk disk = { 0 };
	struct kvp_decoder decoder = { 0 };
	int err;

	if (!given->disk_dir || !kvp_bench_wants(bench, &row))
		return 0;
	err = raw_open(&disk, given->disk_dir, given->working_set_bytes);
	if (!err)
		err = kvp_decoder_open(&decoder, &config, &spec);
	if (!err)
		err = kvp_bench_compare(bench, row,
					(struct kvp_contender){ stream_burst, &decoder },
					(struct kvp_contender){ raw_burst, &disk });
	kvp_decoder_close(&decoder);
	raw_close(&disk);
	return err;
}
