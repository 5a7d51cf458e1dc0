/*
 * scale.c - each operation's speed at ten times the size, beside its own at one.
 *
 * A ratio of 1 means that CPU time grows as the work does. Quadratic work would show as 0.1.
 */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/util.h"
#include "tools/bench/bench.h"
#include "tools/bench/chores.h"
#include "tools/bench/store_client.h"

/* At the default working set, the smaller contender has eight times a chore's least size. */
#define WORKING_SET_PER_SIZE (64 * MIB)
/* Each burst has to build its site anew, and what is looked for is a factor of ten. */
#define MAX_ROUNDS 3
#define BASELINE "a tenth of the size"

#define STORED_BLOCK_BYTES (4 * KIB)
/* At the default working set, the larger store has 163,840 blocks. */
#define WORKING_SET_PER_STORED_BLOCK (32 * KIB)
#define MIN_STORED_BLOCKS 256
#define MAX_STORED_BLOCKS 100000
#define STORE_DEPTH 256
/* A prime above any number of blocks, so that steps of it visit each once. */
#define GET_STRIDE UINT64_C(2654435761)

/* For the row that has just been added. */
static void annotate(struct kvp_bench *bench, uint32_t size, uint64_t large_bytes,
		     uint64_t small_bytes)
{
	struct kvp_bench_row *row = &bench->rows[bench->nr_rows - 1];

	snprintf(row->note, sizeof(row->note), "%u; %.1f times the RAM", size,
		 (double)large_bytes / (double)small_bytes);
}

/* ---- Chores ---- */

struct contender {
	const struct kvp_chore *chore;
	struct kvp_config config;
	uint32_t size;
	uint64_t peak_bytes;
};

static int burst(void *context, uint64_t *bytes, uint64_t *elapsed_ns)
{
	struct kvp_stats stats = KVP_INIT(kvp_stats);
	struct contender *contender = context;
	struct kvp_chore_site site;
	int err = kvp_chore_open(&site, contender->chore, contender->size, contender->config);
	uint64_t start_ns = kvp_bench_cpu_ns();

	if (!err)
		err = contender->chore->work(&site);
	*elapsed_ns = kvp_bench_cpu_ns() - start_ns;
	*bytes = site.work_bytes;
	if (!err)
		err = kvp_pager_stats(site.pager, &stats);
	contender->peak_bytes = stats.resident_peak_bytes;
	kvp_chore_close(&site);
	return err ? err : kvp_bench_check_interrupt();
}

static int measure(struct kvp_bench *bench, const struct kvp_chore *chore)
{
	uint32_t size = chore->size *
			kvp_clamp(bench->config.working_set_bytes / WORKING_SET_PER_SIZE, 1, 1024);
	const struct kvp_config config = { .disk_dir = bench->config.disk_dir,
					   .kernel = bench->config.kernel };
	struct contender small = { chore, config, size, 0 };
	struct contender large = { chore, config, 10 * size, 0 };
	struct kvp_bench_row row = { .baseline = BASELINE };
	int err;

	snprintf(row.name, sizeof(row.name), "scale %s", chore->name);
	if (!(chore->has_disk ? kvp_bench_wants_disk(bench, &row) : kvp_bench_wants(bench, &row)))
		return 0;
	err = kvp_bench_compare(bench, row, (struct kvp_contender){ burst, &large },
				(struct kvp_contender){ burst, &small });
	if (!err)
		annotate(bench, large.size, large.peak_bytes, small.peak_bytes);
	return err;
}

/* ---- The store ---- */

/* Its puts and gets are direct, so its RAM is the index and the store's buffers. */
struct store {
	const char *parent_dir;
	uint32_t nr_blocks;
	uint32_t *order; /* [nr_blocks], of the gets */
	struct kvp_store_client client;
	const struct store_work *work;
	uint64_t resident_bytes; /* after the latest burst */
};

struct store_work {
	const char *name;
	int (*prepare)(struct store *store);
	int (*run)(struct store *store);
};

static int make_empty(struct store *store)
{
	kvp_store_client_close(&store->client);
	return kvp_store_client_open(&store->client, store->parent_dir,
				     2 * STORED_BLOCK_BYTES * store->nr_blocks, STORED_BLOCK_BYTES,
				     STORE_DEPTH);
}

static int put_all(struct store *store)
{
	return kvp_store_client_put(&store->client, store->nr_blocks);
}

static int make_full(struct store *store)
{
	int err;

	if (store->client.nr_put)
		return 0;
	err = make_empty(store);
	return err ? err : put_all(store);
}

static int get_all(struct store *store)
{
	return kvp_store_client_get(&store->client, store->order, store->nr_blocks);
}

static int make_closed(struct store *store)
{
	int err = make_full(store);

	return err ? err : kvp_pager_close_store(store->client.pager);
}

static int reopen(struct store *store)
{
	return kvp_pager_open_store(store->client.pager);
}

static const struct store_work store_works[] = {
	{ "put", make_empty, put_all },
	{ "get", make_full, get_all },
	{ "restart", make_closed, reopen },
};

static int store_burst(void *context, uint64_t *bytes, uint64_t *elapsed_ns)
{
	struct kvp_stats stats = KVP_INIT(kvp_stats);
	struct store *store = context;
	int err = store->work->prepare(store);
	uint64_t start_ns = kvp_bench_cpu_ns();

	if (!err)
		err = store->work->run(store);
	*elapsed_ns = kvp_bench_cpu_ns() - start_ns;
	*bytes = STORED_BLOCK_BYTES * store->nr_blocks;
	if (!err)
		err = kvp_pager_stats(store->client.pager, &stats);
	if (!err && stats.store_blocks != store->nr_blocks)
		err = kvp_fail(-EIO, "the store has %" PRIu64 " of %u blocks", stats.store_blocks,
			       store->nr_blocks);
	store->resident_bytes = stats.resident_bytes;
	return err ? err : kvp_bench_check_interrupt();
}

/* Destroy it even after an error. Its file is made by the first burst. */
static int store_init(struct store *store, const char *parent_dir, uint32_t nr_blocks)
{
	*store = (struct store){ parent_dir, nr_blocks,
				 .order = calloc(nr_blocks, sizeof(*store->order)) };
	if (!store->order)
		return kvp_fail(-ENOMEM, "out of memory for %u blocks", nr_blocks);
	for (uint32_t i = 0; i < nr_blocks; i++)
		store->order[i] = i * GET_STRIDE % nr_blocks;
	return 0;
}

static void store_destroy(struct store *store)
{
	kvp_store_client_close(&store->client);
	free(store->order);
}

static int measure_store(struct kvp_bench *bench, const struct store_work *work,
			 struct store *small, struct store *large)
{
	struct kvp_bench_row row = { .baseline = BASELINE };
	int err;

	snprintf(row.name, sizeof(row.name), "scale disk: %s", work->name);
	if (!kvp_bench_wants_disk(bench, &row))
		return 0;
	small->work = large->work = work;
	err = kvp_bench_compare(bench, row, (struct kvp_contender){ store_burst, large },
				(struct kvp_contender){ store_burst, small });
	if (!err)
		annotate(bench, large->nr_blocks, large->resident_bytes, small->resident_bytes);
	return err;
}

static int measure_stores(struct kvp_bench *bench)
{
	uint32_t nr_blocks =
		kvp_clamp(bench->config.working_set_bytes / WORKING_SET_PER_STORED_BLOCK,
			  MIN_STORED_BLOCKS, MAX_STORED_BLOCKS);
	struct store small, large = { 0 };
	int err = store_init(&small, bench->config.disk_dir, nr_blocks);

	if (!err)
		err = store_init(&large, bench->config.disk_dir, 10 * nr_blocks);
	for (size_t i = 0; !err && i < ARRAY_SIZE(store_works); i++)
		err = measure_store(bench, &store_works[i], &small, &large);
	store_destroy(&large);
	store_destroy(&small);
	return err;
}

int kvp_bench_scale(struct kvp_bench *bench)
{
	uint32_t nr_rounds = bench->config.nr_rounds;
	int err = 0;

	bench->config.nr_rounds = kvp_min(nr_rounds, MAX_ROUNDS);
	for (uint32_t i = 0; !err && i < kvp_nr_chores; i++)
		err = measure(bench, &kvp_chores[i]);
	if (!err)
		err = measure_stores(bench);
	bench->config.nr_rounds = nr_rounds;
	return err;
}
