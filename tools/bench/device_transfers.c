/*
 * device_transfers.c - rows for pages that cross between the device and RAM.
 *
 * The device has room for a quarter of the sequences. Attending to them all brings
 * pages in, and writing them anew pushes pages out. Only pages that crossed count.
 */
#include <errno.h>

#include "base/error.h"
#include "base/util.h"
#include "tools/bench/bench.h"
#include "tools/bench/decoder.h"

#define NR_SEQUENCES 8
#define DEVICE_SHARE 4
#define MIN_DEVICE_BYTES MIB
#define PAGE_TOKENS 32
#define PAGE_BYTES (PAGE_TOKENS * KVP_DECODER_TOKEN_BYTES / KVP_DECODER_KV_HEADS)

struct crossing {
	struct kvp_bench *bench;
	uint64_t len_bytes;
	bool to_host;
	struct kvp_decoder decoder;
	void *pinned;
	void *device;
};

static int count_pages(const struct crossing *crossing, uint64_t *nr_pages)
{
	struct kvp_stats stats = KVP_INIT(kvp_stats);
	int err = kvp_pager_stats(crossing->decoder.pager, &stats);

	*nr_pages = crossing->to_host ? stats.pages_offloaded : stats.pages_onloaded;
	return err;
}

static int paging_burst(void *context, uint64_t *bytes, uint64_t *elapsed_ns)
{
	struct crossing *crossing = context;
	struct kvp_decoder *decoder = &crossing->decoder;
	uint64_t before, after, start_ns = kvp_now_ns();
	int err = count_pages(crossing, &before);

	for (uint32_t i = 0; !err && i < decoder->nr_seqs; i++)
		err = crossing->to_host ? kvp_decoder_renew(decoder, i) :
					  kvp_decoder_look(decoder, &decoder->seqs[i], 1);
	if (!err)
		err = kvp_accel_wait(crossing->bench->gpu);
	if (!err)
		err = count_pages(crossing, &after);
	if (err)
		return err;
	*elapsed_ns = kvp_now_ns() - start_ns;
	*bytes = (after - before) * PAGE_BYTES;
	return *bytes ? 0 : kvp_fail(-EIO, "no page crossed between the device and RAM");
}

static int copy_burst(void *context, uint64_t *bytes, uint64_t *elapsed_ns)
{
	const struct crossing *crossing = context;
	void *to = crossing->to_host ? crossing->pinned : crossing->device;
	void *from = crossing->to_host ? crossing->device : crossing->pinned;
	uint64_t start_ns = kvp_now_ns();
	int err = kvp_accel_copy(crossing->bench->gpu, to, from, crossing->len_bytes);

	if (!err)
		err = kvp_accel_wait(crossing->bench->gpu);
	*elapsed_ns = kvp_now_ns() - start_ns;
	*bytes = crossing->len_bytes;
	return err;
}

/* Close it even after an error. */
static int crossing_open(struct crossing *crossing)
{
	struct kvp_accel *gpu = crossing->bench->gpu;
	struct kvp_config config = kvp_bench_ample_config(crossing->bench, 0);
	struct kvp_decoder_spec spec = {
		.dtype = KVP_F16,
		.nr_layers = 1,
		.nr_tokens = crossing->len_bytes / NR_SEQUENCES / KVP_DECODER_TOKEN_BYTES,
		.total_bytes = crossing->len_bytes,
		.gpu = gpu,
	};
	int err = kvp_accel_alloc(gpu, KVP_ACCEL_PINNED, crossing->len_bytes, &crossing->pinned);

	config.device = crossing->bench->config.device;
	config.device_bytes = kvp_max(crossing->len_bytes / DEVICE_SHARE, MIN_DEVICE_BYTES);
	if (!err)
		err = kvp_accel_alloc(gpu, KVP_ACCEL_DEVICE, crossing->len_bytes,
				      &crossing->device);
	return err ? err : kvp_decoder_open(&crossing->decoder, &config, &spec);
}

static void crossing_close(struct crossing *crossing)
{
	kvp_decoder_close(&crossing->decoder);
	kvp_accel_free(crossing->bench->gpu, KVP_ACCEL_DEVICE, crossing->device);
	kvp_accel_free(crossing->bench->gpu, KVP_ACCEL_PINNED, crossing->pinned);
}

int kvp_bench_device_transfers(struct kvp_bench *bench)
{
	const struct kvp_bench_row rows[] = {
		{ "transfer to the device", "one pinned copy", .target = 0.85 },
		{ "transfer to the host", "one pinned copy", .target = 0.85 },
	};
	uint64_t len_bytes = kvp_max(bench->config.working_set_bytes, 2 * MIN_DEVICE_BYTES);
	struct crossing crossing = { bench, .len_bytes = kvp_round_up(len_bytes, MIB) };
	int err = 0;

	for (size_t i = 0; !err && i < ARRAY_SIZE(rows); i++) {
		if (!kvp_bench_wants(bench, &rows[i]))
			continue;
		crossing.to_host = i;
		if (!crossing.decoder.pager)
			err = crossing_open(&crossing);
		if (!err)
			err = kvp_bench_compare(bench, rows[i],
						(struct kvp_contender){ paging_burst, &crossing },
						(struct kvp_contender){ copy_burst, &crossing });
	}
	crossing_close(&crossing);
	return err;
}
