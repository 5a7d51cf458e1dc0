/* store_transfers.c - the rows for the store's reads and writes, against fio. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/random.h"
#include "base/util.h"
#include "tools/bench/fio_peer.h"
#include "tools/bench/store_client.h"

#define TARGET 0.85

static const uint32_t block_sizes[] = { 64 * KIB, 256 * KIB, MIB, 2 * MIB };

/* Reads go over the span. Writes go round files of twice that, which have been written before. */
struct race {
	bool write;
	uint32_t block_bytes;
	uint64_t span_bytes, burst_bytes;
	uint32_t depths[KVP_FIO_MAX_DEPTHS], nr_depths;
	struct kvp_store_client client;
	uint32_t *order; /* [span / block] */
	uint64_t seed;
	struct kvp_fio_peer fio;
};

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

static void apply_depth(void *context, uint32_t index)
{
	struct race *race = context;

	race->client.depth = race->depths[index];
}

static int prepare_store(struct race *race, const char *dir)
{
	uint32_t nr_blocks = race->span_bytes / race->block_bytes;
	int err = kvp_store_client_open(&race->client, dir, 2 * race->span_bytes, race->block_bytes,
					race->depths[race->nr_depths - 1]);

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
	int err = kvp_fio_peer_open(&race->fio, race->client.dir,
				    race->write ? 2 * race->span_bytes : race->span_bytes,
				    race->burst_bytes);

	race->fio.job.write = race->fio.job.sync = race->write;
	race->fio.job.shuffled = !race->write;
	return err;
}

static int tune(struct race *race, const struct kvp_bench *bench, struct kvp_bench_row *row)
{
	int err = kvp_fio_peer_tune(&race->fio, bench, &race->block_bytes, 1);

	if (!err)
		err = kvp_bench_choose(bench, (struct kvp_contender){ our_burst, race },
				       (struct kvp_settings){ apply_depth, race, race->nr_depths });
	snprintf(row->note, sizeof(row->note), "depth %u, fio's %u", race->client.depth,
		 race->fio.job.depth);
	return err ? err : kvp_fio_peer_vet(&race->fio, row);
}

static int run_row(struct kvp_bench *bench, struct kvp_bench_row row, bool write,
		   uint32_t block_bytes)
{
	struct race race = { .write = write, .block_bytes = block_bytes };
	int err;

	race.burst_bytes = kvp_fio_burst_bytes(bench->config.working_set_bytes);
	race.span_bytes = kvp_round_up(bench->config.working_set_bytes, 2 * race.burst_bytes);
	race.nr_depths = kvp_fio_depths(block_bytes, race.burst_bytes, race.depths);
	fprintf(stderr, "preparing %s\n", row.name);
	err = prepare_store(&race, bench->config.disk_dir);
	if (!err)
		err = prepare_fio(&race);
	if (!err)
		err = tune(&race, bench, &row);
	if (!err)
		err = kvp_bench_compare(bench, row, (struct kvp_contender){ our_burst, &race },
					(struct kvp_contender){ kvp_fio_peer_burst, &race.fio });
	kvp_fio_peer_close(&race.fio);
	free(race.order);
	kvp_store_client_close(&race.client);
	return err;
}

int kvp_bench_store_transfers(struct kvp_bench *bench)
{
	int err = 0;

	for (size_t i = 0; !err && i < 2 * ARRAY_SIZE(block_sizes); i++) {
		struct kvp_bench_row row = { .baseline = "fio", .target = TARGET };
		uint32_t block_bytes = block_sizes[i % ARRAY_SIZE(block_sizes)];
		bool write = i >= ARRAY_SIZE(block_sizes);

		snprintf(row.name, sizeof(row.name), "store %s %u%c", write ? "write" : "read",
			 block_bytes >> (block_bytes < MIB ? 10 : 20),
			 block_bytes < MIB ? 'K' : 'M');
		if (kvp_bench_wants_disk(bench, &row) &&
		    !kvp_bench_skip(bench, row, kvp_fio_obstacle()))
			err = run_row(bench, row, write, block_bytes);
	}
	return err;
}
