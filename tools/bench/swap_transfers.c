/* swap_transfers.c - the rows for pages on their way to swap and back, against fio. */
#include <errno.h>
#include <stdio.h>

#include "base/error.h"
#include "base/util.h"
#include "tools/bench/decoder.h"
#include "tools/bench/fio_peer.h"

#define TARGET 0.90
#define MOVED_LAYERS 8
#define STREAMED_TOKENS 32768
#define STREAMING_RAM_BYTES (64 * MIB)

static const uint32_t block_sizes[] = { 64 * KIB, 256 * KIB, MIB, 4 * MIB };

struct race {
	struct kvp_decoder decoder;
	uint64_t burst_bytes;
};

struct traffic {
	uint64_t read_bytes, written_bytes;
};

static int count_traffic(const struct race *race, struct traffic *out)
{
	struct kvp_stats stats = KVP_INIT(kvp_stats);
	int err = kvp_pager_stats(race->decoder.pager, &stats);

	*out = (struct traffic){ stats.disk_read_bytes, stats.disk_written_bytes };
	return err;
}

static int page_out(struct kvp_seq *seq)
{
	return kvp_seq_advise(seq, KVP_ADVICE_PAGEOUT);
}

/* Times @move, and fails unless the whole sequence went to or came from the disk meanwhile. */
static int time_move(const struct race *race, int (*move)(struct kvp_seq *seq), struct kvp_seq *seq,
		     uint64_t *bytes, uint64_t *elapsed_ns)
{
	struct traffic before, after;
	int err = count_traffic(race, &before);
	uint64_t start_ns = kvp_now_ns();

	if (!err)
		err = move(seq);
	*elapsed_ns = kvp_now_ns() - start_ns;
	if (!err)
		err = count_traffic(race, &after);
	if (err)
		return err;
	*bytes = after.read_bytes - before.read_bytes + after.written_bytes - before.written_bytes;
	if (*bytes != kvp_decoder_seq_bytes(&race->decoder))
		return kvp_fail(-EIO, "the disk moved %s for a sequence of %s",
				kvp_size_format(*bytes).text,
				kvp_size_format(kvp_decoder_seq_bytes(&race->decoder)).text);
	return 0;
}

/* The sequence that goes out is the one that was filled longest ago, so no cache holds it. */
static int spill_burst(void *context, uint64_t *bytes, uint64_t *elapsed_ns)
{
	struct race *race = context;
	struct kvp_decoder *decoder = &race->decoder;
	uint32_t index = decoder->next_seq++ % decoder->nr_seqs;
	int err = time_move(race, page_out, decoder->seqs[index], bytes, elapsed_ns);

	return err ? err : kvp_decoder_renew(decoder, index);
}

static int restore_burst(void *context, uint64_t *bytes, uint64_t *elapsed_ns)
{
	struct race *race = context;
	struct kvp_decoder *decoder = &race->decoder;
	struct kvp_seq *seq = decoder->seqs[decoder->next_seq++ % decoder->nr_seqs];
	int err = page_out(seq);

	if (!err)
		err = time_move(race, kvp_seq_pin, seq, bytes, elapsed_ns);
	kvp_seq_unpin(seq);
	return err;
}

/* Only bytes that came from the disk count, though the time is that of attending to all. */
static int stream_burst(void *context, uint64_t *bytes, uint64_t *elapsed_ns)
{
	struct race *race = context;
	struct traffic before, after;
	int err = count_traffic(race, &before);

	if (!err)
		err = kvp_decoder_run(&race->decoder, 0, KVP_MASS_NONE, race->burst_bytes, bytes,
				      elapsed_ns);
	if (!err)
		err = count_traffic(race, &after);
	if (!err)
		*bytes = after.read_bytes - before.read_bytes;
	return err;
}

/* Each sequence is a burst, and RAM has room for all. */
static int open_movable(struct race *race, const struct kvp_bench *bench)
{
	struct kvp_config config = kvp_bench_ample_config(bench, 0);
	struct kvp_decoder_spec spec = {
		.dtype = KVP_F16,
		.nr_layers = MOVED_LAYERS,
		.nr_tokens = race->burst_bytes / MOVED_LAYERS / KVP_DECODER_TOKEN_BYTES,
		.total_bytes = bench->config.working_set_bytes,
	};

	config.disk_dir = bench->config.disk_dir;
	return kvp_decoder_open(&race->decoder, &config, &spec);
}

static int open_streamed(struct race *race, const struct kvp_bench *bench)
{
	const struct kvp_bench_config *given = &bench->config;
	struct kvp_config config = KVP_INIT(kvp_config, .ram_bytes = STREAMING_RAM_BYTES,
					    .disk_dir = given->disk_dir, .kernel = given->kernel);
	struct kvp_decoder_spec spec = {
		.dtype = KVP_F16,
		.nr_layers = 1,
		.nr_tokens = STREAMED_TOKENS,
		.total_bytes = given->working_set_bytes,
		.clock_ns = kvp_now_ns,
	};

	return kvp_decoder_open(&race->decoder, &config, &spec);
}

static const struct work {
	const char *name;
	bool write;
	int (*open)(struct race *race, const struct kvp_bench *bench);
	int (*burst)(void *race, uint64_t *bytes, uint64_t *elapsed_ns);
} works[] = {
	{ "swap spill", true, open_movable, spill_burst },
	{ "swap restore", false, open_movable, restore_burst },
	{ "swap streaming exact 32k", false, open_streamed, stream_burst },
};

/* Swap is never synced, so neither is fio's file. Rows of one direction share their trials. */
static int prepare_fio(struct kvp_fio_peer *fio, const struct kvp_bench *bench, bool write,
		       uint64_t burst_bytes)
{
	uint64_t file_bytes = kvp_round_up(bench->config.working_set_bytes, burst_bytes);
	int err = fio->file_bytes ?
			  0 :
			  kvp_fio_peer_open(fio, bench->config.disk_dir, file_bytes, burst_bytes);

	if (err || (fio->job.depth && fio->job.write == write))
		return err;
	fio->job.write = write;
	/* Spills reuse the slots of one sequence, and a disk may favour what was just written. */
	fio->file_bytes = write ? burst_bytes : file_bytes;
	return kvp_fio_peer_tune(fio, bench, block_sizes, ARRAY_SIZE(block_sizes));
}

static int run_row(struct kvp_bench *bench, struct kvp_bench_row row, const struct work *work,
		   struct kvp_fio_peer *fio)
{
	struct race race = { .burst_bytes = kvp_fio_burst_bytes(bench->config.working_set_bytes) };
	int err;

	fprintf(stderr, "preparing %s\n", row.name);
	err = prepare_fio(fio, bench, work->write, race.burst_bytes);
	if (!err)
		err = kvp_fio_peer_vet(fio, &row);
	if (!err)
		err = work->open(&race, bench);
	snprintf(row.note, sizeof(row.note), "fio's %s at depth %u",
		 kvp_size_format(fio->job.block_bytes).text, fio->job.depth);
	if (!err)
		err = kvp_bench_compare(bench, row, (struct kvp_contender){ work->burst, &race },
					(struct kvp_contender){ kvp_fio_peer_burst, fio });
	kvp_decoder_close(&race.decoder);
	return err;
}

int kvp_bench_swap_transfers(struct kvp_bench *bench)
{
	struct kvp_fio_peer fio = { .file_bytes = 0 };
	int err = 0;

	for (const struct work *work = works; !err && work < works + ARRAY_SIZE(works); work++) {
		struct kvp_bench_row row = { .baseline = "fio", .target = TARGET };

		snprintf(row.name, sizeof(row.name), "%s", work->name);
		if (kvp_bench_wants_disk(bench, &row) &&
		    !kvp_bench_skip(bench, row, kvp_fio_obstacle()))
			err = run_row(bench, row, work, &fio);
	}
	kvp_fio_peer_close(&fio);
	return err;
}
