/* blocks.c - gets and puts of values in RAM, against plain copies of them. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/random.h"
#include "base/util.h"
#include "tools/bench/memory.h"

#define BURST_BYTES (32 * MIB)
#define MAX_ITEMS 64
#define MAX_BATCH_BYTES (2 * MIB)
#define MAX_THREADS 2

struct shape {
	const char *name;
	uint32_t len_bytes;
	uint32_t nr_items;
	uint32_t nr_threads;
};

static const struct shape shapes[] = {
	{ "4K singly", 4 * KIB, 1, 1 },	      { "4K", 4 * KIB, 64, 1 },
	{ "4K 2 threads", 4 * KIB, 64, 2 },   { "64K", 64 * KIB, 16, 1 },
	{ "64K 2 threads", 64 * KIB, 16, 2 }, { "2M", 2 * MIB, 1, 1 },
};

struct race {
	const struct shape *shape;
	struct kvp_pager *pager;
	struct kvp_namespace *space;
	struct kvp_workers *workers;
	char *plain; /* [nr_values][len_bytes], for the baseline */
	char *buffers; /* [MAX_THREADS][MAX_BATCH_BYTES] */
	uint64_t nr_values;
	bool puts;

	/* Of a burst. */
	void (*move)(struct race *race, const uint64_t *keys, char *buffer);
	atomic_uint nr_joined;
	atomic_int_fast64_t nr_batches_left;
	atomic_uint_fast64_t nr_moved; /* ever */
	atomic_bool failed;
};

static void move_by_pager(struct race *race, const uint64_t *keys, char *buffer)
{
	const struct shape *shape = race->shape;
	struct kvp_block_item items[MAX_ITEMS];
	struct kvp_segment segments[MAX_ITEMS];
	struct kvp_block_batch batch =
		KVP_INIT(kvp_block_batch, .op = race->puts ? KVP_BLOCK_PUT : KVP_BLOCK_GET,
			 .space = race->space, .items = items, .nr_items = shape->nr_items);

	for (uint32_t i = 0; i < shape->nr_items; i++) {
		segments[i] =
			(struct kvp_segment){ buffer + i * shape->len_bytes, shape->len_bytes };
		items[i] = (struct kvp_block_item)KVP_INIT(
			kvp_block_item, .key = { &keys[i], sizeof(*keys) },
			.segments = &segments[i], .nr_segments = 1);
	}
	if (kvp_blocks_run(&batch) || batch.nr_leading < batch.nr_items)
		race->failed = true;
}

static void move_by_copy(struct race *race, const uint64_t *keys, char *buffer)
{
	uint64_t len_bytes = race->shape->len_bytes;

	for (uint32_t i = 0; i < race->shape->nr_items; i++, buffer += len_bytes) {
		char *value = race->plain + keys[i] % race->nr_values * len_bytes;

		memcpy(race->puts ? value : buffer, race->puts ? buffer : value, len_bytes);
	}
}

/* A value begins and ends with its key. The copies' values are stamped alike. */
static void stamp(const struct shape *shape, const uint64_t *keys, char *buffer)
{
	for (uint32_t i = 0; i < shape->nr_items; i++, buffer += shape->len_bytes)
		*(uint64_t *)buffer = ((uint64_t *)(buffer + shape->len_bytes))[-1] = keys[i];
}

static bool is_stamped(const struct shape *shape, const uint64_t *keys, const char *buffer)
{
	for (uint32_t i = 0; i < shape->nr_items; i++, buffer += shape->len_bytes)
		if (*(const uint64_t *)buffer != keys[i] ||
		    ((const uint64_t *)(buffer + shape->len_bytes))[-1] != keys[i])
			return false;
	return true;
}

/* Gets are of values at random. Puts are of new keys, so each evicts once RAM is full. */
static void work(void *arg)
{
	struct race *race = arg;
	char *buffer = race->buffers + race->nr_joined++ * MAX_BATCH_BYTES;
	uint64_t keys[MAX_ITEMS];

	while (race->nr_batches_left-- > 0) {
		uint64_t first = atomic_fetch_add(&race->nr_moved, race->shape->nr_items);

		for (uint32_t i = 0; i < race->shape->nr_items; i++)
			keys[i] = race->puts ? first + i : kvp_mix64(first + i) % race->nr_values;
		if (race->puts)
			stamp(race->shape, keys, buffer);
		race->move(race, keys, buffer);
		if (!race->puts && !is_stamped(race->shape, keys, buffer))
			race->failed = true;
	}
}

static int run(struct race *race, uint64_t *bytes, uint64_t *elapsed_ns)
{
	const struct shape *shape = race->shape;
	struct kvp_executor executor = { kvp_workers_run, race->workers, shape->nr_threads };
	uint64_t (*clock_ns)(void) = shape->nr_threads > 1 ? kvp_now_ns : kvp_bench_cpu_ns;
	uint64_t batch_bytes = shape->nr_items * shape->len_bytes, start_ns = clock_ns();

	race->nr_joined = 0;
	race->nr_batches_left = kvp_div_up(*bytes, batch_bytes);
	*bytes = kvp_round_up(*bytes, batch_bytes);
	kvp_execute(&executor, work, race, shape->nr_threads);
	*elapsed_ns = clock_ns() - start_ns;
	return race->failed ? kvp_fail(-EIO, "a value in RAM was missed, declined or wrong") : 0;
}

static int pager_burst(void *context, uint64_t *bytes, uint64_t *elapsed_ns)
{
	((struct race *)context)->move = move_by_pager;
	*bytes = BURST_BYTES;
	return run(context, bytes, elapsed_ns);
}

static int copy_burst(void *context, uint64_t *bytes, uint64_t *elapsed_ns)
{
	((struct race *)context)->move = move_by_copy;
	*bytes = BURST_BYTES;
	return run(context, bytes, elapsed_ns);
}

/* For gets RAM has room for all the values, and for puts it is full from the start. */
static int race_open(struct race *race, uint64_t set_bytes)
{
	struct kvp_config config =
		KVP_INIT(kvp_config, .ram_bytes = (race->puts ? 1 : 2) * set_bytes);
	struct kvp_namespace_desc desc = KVP_INIT(kvp_namespace_desc, .weights = { "bench", 5 });
	uint64_t bytes = (race->puts ? 2 : 1) * set_bytes, elapsed_ns;
	bool puts = race->puts;
	int err;

	race->nr_values = set_bytes / race->shape->len_bytes;
	race->plain = kvp_huge_alloc(set_bytes);
	race->buffers = kvp_huge_alloc(MAX_THREADS * MAX_BATCH_BYTES);
	err = race->plain && race->buffers ? kvp_workers_create(MAX_THREADS, &race->workers) :
					     -ENOMEM;
	if (!err)
		err = kvp_pager_open(&config, &race->pager);
	if (!err)
		err = kvp_namespace_open(race->pager, &desc, &race->space);
	if (err)
		return err;
	race->puts = true;
	race->move = move_by_copy;
	err = run(race, &bytes, &elapsed_ns);
	race->nr_moved = 0;
	race->move = move_by_pager;
	if (!err)
		err = run(race, &bytes, &elapsed_ns);
	race->puts = puts;
	return err;
}

static void race_close(struct race *race)
{
	kvp_pager_close(race->pager);
	if (race->workers)
		kvp_workers_destroy(race->workers);
	free(race->buffers);
	free(race->plain);
}

static int measure(struct kvp_bench *bench, const struct shape *shape, bool puts)
{
	struct kvp_bench_row row = { .baseline = "memcpy",
				     .call_bytes = shape->nr_items == 1 ? shape->len_bytes : 0 };
	struct race race = { .shape = shape, .puts = puts };
	int err;

	snprintf(row.name, sizeof(row.name), "RAM %s %s", puts ? "put" : "get", shape->name);
	if (!kvp_bench_wants(bench, &row))
		return 0;
	err = race_open(&race, kvp_max(bench->config.working_set_bytes, BURST_BYTES));
	if (!err)
		err = kvp_bench_compare(bench, row, (struct kvp_contender){ pager_burst, &race },
					(struct kvp_contender){ copy_burst, &race });
	race_close(&race);
	return err;
}

int kvp_bench_blocks(struct kvp_bench *bench)
{
	int err = 0;

	for (size_t i = 0; !err && i < 2 * ARRAY_SIZE(shapes); i++)
		err = measure(bench, &shapes[i % ARRAY_SIZE(shapes)], i >= ARRAY_SIZE(shapes));
	return err;
}
