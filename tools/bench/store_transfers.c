/* store_transfers.c - the rows for the store's reads and writes, against fio. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/error.h"
#include "base/random.h"
#include "base/util.h"
#include "blockstore/file.h"
#include "tools/bench/fio.h"
#include "tools/bench/store_client.h"

#define TARGET 0.85
/* fio gives its time in whole milliseconds, and a burst of writes pays for a sync. */
#define MAX_BURST_BYTES (256 * MIB)
#define MIN_SPAN_BYTES (8 * MIB)
#define MAX_FLIGHT_BYTES (64 * MIB)
#define MAX_TRIALS 3

static const uint32_t block_sizes[] = { 64 * KIB, 256 * KIB, MIB, 2 * MIB };
static const uint32_t depths[] = { 2, 8, 32, 128 };

/* Reads go over the span. Writes go round files of twice that, which have been written before. */
struct race {
	bool write;
	uint32_t block_bytes;
	uint64_t span_bytes, burst_bytes;
	struct kvp_store_client client;
	uint32_t *order; /* [span / block] */
	uint64_t seed;
	struct kvp_fio_job job;
};

static uint32_t max_depth(const struct race *race)
{
	uint32_t depth = depths[0];

	for (size_t i = 1; i < ARRAY_SIZE(depths); i++)
		if ((uint64_t)depths[i] * race->block_bytes <=
		    kvp_min(MAX_FLIGHT_BYTES, race->burst_bytes))
			depth = depths[i];
	return depth;
}

/* No block comes twice in a burst, as in fio's. */
static void shuffle(struct race *race)
{
	for (uint32_t left = race->span_bytes / race->block_bytes; left > 1; left--) {
		uint32_t chosen = kvp_random_below(&race->seed, left), number = race->order[chosen];

		race->order[chosen] = race->order[left - 1];
		race->order[left - 1] = number;
	}
}

static int our_burst(void *context, uint64_t *bytes, uint64_t *elapsed_ns)
{
	struct race *race = context;
	uint64_t nr_blocks = race->burst_bytes / race->block_bytes, start_ns;
	int err;

	shuffle(race);
	start_ns = kvp_now_ns();
	err = race->write ? kvp_store_client_put(&race->client, nr_blocks) :
			    kvp_store_client_get(&race->client, race->order, nr_blocks);
	*elapsed_ns = kvp_now_ns() - start_ns;
	*bytes = race->burst_bytes;
	return err;
}

static int fio_burst(void *context, uint64_t *bytes, uint64_t *elapsed_ns)
{
	struct race *race = context;
	struct kvp_fio_job *job = &race->job;

	if (race->write) {
		job->offset_bytes += race->burst_bytes;
		if (job->offset_bytes + race->burst_bytes > 2 * race->span_bytes)
			job->offset_bytes = 0;
	}
	return kvp_fio_run(job, bytes, elapsed_ns);
}

/* Sets *@depth, which @burst goes by, to the one with the most bytes a second over the trials. */
static int choose_depth(struct race *race, int (*burst)(void *, uint64_t *, uint64_t *),
			uint32_t *depth, uint32_t nr_trials)
{
	double speeds[ARRAY_SIZE(depths)] = { 0 };
	size_t best = 0;

	for (uint32_t trial = 0; trial < nr_trials; trial++) {
		for (size_t i = 0; i < ARRAY_SIZE(depths) && depths[i] <= max_depth(race); i++) {
			uint64_t bytes, elapsed_ns;
			int err;

			*depth = depths[i];
			err = burst(race, &bytes, &elapsed_ns);
			if (err)
				return err;
			speeds[i] += (double)bytes / (double)elapsed_ns;
		}
	}
	for (size_t i = 1; i < ARRAY_SIZE(depths); i++)
		best = speeds[i] > speeds[best] ? i : best;
	*depth = depths[best];
	return 0;
}

static int prepare_store(struct race *race, const char *dir)
{
	uint32_t nr_blocks = race->span_bytes / race->block_bytes;
	int err = kvp_store_client_open(&race->client, dir, 2 * race->span_bytes, race->block_bytes,
					max_depth(race));

	if (err)
		return err;
	race->order = calloc(nr_blocks, sizeof(*race->order));
	if (!race->order)
		return kvp_fail(-ENOMEM, "out of memory for %u blocks", nr_blocks);
	for (uint32_t i = 0; i < nr_blocks; i++)
		race->order[i] = i;
	return kvp_store_client_put(&race->client,
				    race->write ? 2 * (uint64_t)nr_blocks : nr_blocks);
}

static int prepare_fio(struct race *race)
{
	uint64_t file_bytes = race->write ? 2 * race->span_bytes : race->span_bytes, bytes, ns;
	struct kvp_fio_job *job = &race->job, fill;
	int err = kvp_file_open_private(race->client.dir, &job->fd);

	if (err)
		return err;
	err = -posix_fallocate(job->fd, 0, (off_t)file_bytes);
	if (err)
		return kvp_fail(err, "cannot set %s aside for fio: %s",
				kvp_size_format(file_bytes).text, kvp_strerror(err));
	job->write = race->write;
	job->span_bytes = race->write ? race->burst_bytes : race->span_bytes;
	job->total_bytes = race->burst_bytes;
	job->block_bytes = race->block_bytes;
	job->depth = max_depth(race);
	fill = *job;
	fill.write = true;
	fill.span_bytes = fill.total_bytes = file_bytes;
	return kvp_fio_run(&fill, &bytes, &ns);
}

static int tune(struct race *race, uint32_t nr_trials, struct kvp_bench_row *row)
{
	bool huge = false;
	int err = choose_depth(race, fio_burst, &race->job.depth, nr_trials);

	if (!err)
		err = choose_depth(race, our_burst, &race->client.depth, nr_trials);
	if (!err)
		err = kvp_fio_gets_huge_pages(&race->job, &huge);
	snprintf(row->note, sizeof(row->note), "depth %u, fio's %u", race->client.depth,
		 race->job.depth);
	row->baseline = huge ? "fio, huge pages" : "fio, small pages";
	/* Beating a hampered peer meets no target. */
	row->target = huge ? TARGET : 0;
	return err;
}

static int run_row(struct kvp_bench *bench, struct kvp_bench_row row, bool write,
		   uint32_t block_bytes)
{
	uint64_t span_bytes =
		kvp_round_up(kvp_max(bench->config.working_set_bytes, MIN_SPAN_BYTES), 4 * MIB);
	struct race race = { write, block_bytes, span_bytes,
			     kvp_min(span_bytes / 2, MAX_BURST_BYTES), .job.fd = -1 };
	int err;

	fprintf(stderr, "preparing %s\n", row.name);
	err = prepare_store(&race, bench->config.disk_dir);
	if (!err)
		err = prepare_fio(&race);
	if (!err)
		err = tune(&race, kvp_min(bench->config.nr_rounds, MAX_TRIALS), &row);
	if (!err)
		err = kvp_bench_compare(bench, row, (struct kvp_contender){ our_burst, &race },
					(struct kvp_contender){ fio_burst, &race });
	if (race.job.fd >= 0)
		close(race.job.fd);
	free(race.order);
	kvp_store_client_close(&race.client);
	return err;
}

int kvp_bench_store_transfers(struct kvp_bench *bench)
{
	int err = 0;

	for (size_t i = 0; !err && bench->config.disk_dir && i < 2 * ARRAY_SIZE(block_sizes); i++) {
		struct kvp_bench_row row = { .baseline = "fio", .target = TARGET };
		uint32_t block_bytes = block_sizes[i % ARRAY_SIZE(block_sizes)];
		bool write = i >= ARRAY_SIZE(block_sizes);

		snprintf(row.name, sizeof(row.name), "store %s %u%c", write ? "write" : "read",
			 block_bytes >> (block_bytes < MIB ? 10 : 20),
			 block_bytes < MIB ? 'K' : 'M');
		if (!kvp_bench_wants(bench, &row))
			continue;
		row.skipped = kvp_fio_obstacle();
		if (row.skipped)
			bench->rows[bench->nr_rows++] = row;
		else
			err = run_row(bench, row, write, block_bytes);
	}
	return err;
}
