/* fio_peer.c - fio as a contender, on a file of its own that has been written before. */
#include "tools/bench/fio_peer.h"

#include <fcntl.h>
#include <unistd.h>

#include "base/error.h"
#include "base/util.h"
#include "blockstore/file.h"

#define MIN_BURST_BYTES (4 * MIB)
#define MAX_BURST_BYTES (256 * MIB)
#define MAX_FLIGHT_BYTES (64 * MIB)
#define FILL_DEPTH 8

uint64_t kvp_fio_burst_bytes(uint64_t working_set_bytes)
{
	return kvp_min(kvp_round_up(working_set_bytes / 2, MIN_BURST_BYTES), MAX_BURST_BYTES);
}

uint32_t kvp_fio_depths(uint32_t block_bytes, uint64_t burst_bytes,
			uint32_t depths[KVP_FIO_MAX_DEPTHS])
{
	uint64_t most = kvp_min(MAX_FLIGHT_BYTES, burst_bytes) / block_bytes;
	uint32_t count = 0;

	for (uint32_t depth = 2; count < KVP_FIO_MAX_DEPTHS && depth <= most; depth *= 4)
		depths[count++] = depth;
	return count;
}

int kvp_fio_peer_open(struct kvp_fio_peer *peer, const char *dir, uint64_t file_bytes,
		      uint64_t burst_bytes)
{
	struct kvp_fio_job fill = { .write = true,
				    .sync = true,
				    .span_bytes = file_bytes,
				    .total_bytes = file_bytes,
				    .block_bytes = MIB,
				    .depth = FILL_DEPTH };
	uint64_t bytes, elapsed_ns;
	int err = kvp_file_open_private(dir, &fill.fd);

	if (err)
		return err;
	*peer = (struct kvp_fio_peer){ { fill.fd, .total_bytes = burst_bytes }, file_bytes };
	err = -posix_fallocate(fill.fd, 0, (off_t)file_bytes);
	if (err)
		return kvp_fail(err, "cannot set %s aside for fio: %s",
				kvp_size_format(file_bytes).text, kvp_strerror(err));
	return kvp_fio_run(&fill, &bytes, &elapsed_ns);
}

void kvp_fio_peer_close(struct kvp_fio_peer *peer)
{
	if (peer->file_bytes)
		close(peer->job.fd);
}

int kvp_fio_peer_burst(void *context, uint64_t *bytes, uint64_t *elapsed_ns)
{
	struct kvp_fio_peer *peer = context;
	struct kvp_fio_job *job = &peer->job;

	job->span_bytes = job->shuffled ? peer->file_bytes : job->total_bytes;
	job->offset_bytes += job->span_bytes;
	if (job->offset_bytes + job->span_bytes > peer->file_bytes)
		job->offset_bytes = 0;
	return kvp_fio_run(job, bytes, elapsed_ns);
}

struct tuning {
	struct kvp_fio_peer *peer;
	struct {
		uint32_t block_bytes, depth;
	} settings[KVP_BENCH_MAX_SETTINGS];
};

static void apply(void *context, uint32_t index)
{
	struct tuning *tuning = context;

	tuning->peer->job.block_bytes = tuning->settings[index].block_bytes;
	tuning->peer->job.depth = tuning->settings[index].depth;
}

int kvp_fio_peer_tune(struct kvp_fio_peer *peer, const struct kvp_bench *bench,
		      const uint32_t *block_sizes, uint32_t nr_sizes)
{
	struct tuning tuning = { .peer = peer };
	struct kvp_settings settings = { apply, &tuning, 0 };

	for (uint32_t size = 0; size < nr_sizes; size++) {
		uint32_t depths[KVP_FIO_MAX_DEPTHS];
		uint32_t nr_depths =
			kvp_fio_depths(block_sizes[size], peer->job.total_bytes, depths);

		for (uint32_t i = 0; i < nr_depths; i++, settings.count++) {
			tuning.settings[settings.count].block_bytes = block_sizes[size];
			tuning.settings[settings.count].depth = depths[i];
		}
	}
	return kvp_bench_choose(bench, (struct kvp_contender){ kvp_fio_peer_burst, peer },
				settings);
}

int kvp_fio_peer_vet(const struct kvp_fio_peer *peer, struct kvp_bench_row *row)
{
	bool huge = false;
	int err = kvp_fio_gets_huge_pages(&peer->job, &huge);

	row->baseline = huge ? "fio, huge pages" : "fio, small pages";
	if (!huge)
		row->target = 0;
	return err;
}
