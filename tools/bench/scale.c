/*
 * scale.c - each operation's speed at ten times the size, beside its own at one.
 *
 * A ratio of 1 means that CPU time grows as the work does. Quadratic work would show as 0.1.
 */
#include <stdio.h>

#include "base/util.h"
#include "tools/bench/bench.h"
#include "tools/bench/chores.h"

/* At the default working set, the smaller contender has eight times a chore's least size. */
#define WORKING_SET_PER_SIZE (64 * MIB)
/* Each burst has to build its site anew, and what is looked for is a factor of ten. */
#define MAX_ROUNDS 3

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
	return err;
}

static int measure(struct kvp_bench *bench, const struct kvp_chore *chore)
{
	uint32_t size = chore->size *
			kvp_clamp(bench->config.working_set_bytes / WORKING_SET_PER_SIZE, 1, 1024);
	const struct kvp_config config = { .disk_dir = bench->config.disk_dir,
					   .kernel = bench->config.kernel };
	struct contender small = { chore, config, size, 0 };
	struct contender large = { chore, config, 10 * size, 0 };
	struct kvp_bench_row row = { .baseline = "a tenth of the size" };
	int err;

	snprintf(row.name, sizeof(row.name), "scale %s", chore->name);
	if (!(chore->has_disk ? kvp_bench_wants_disk(bench, &row) : kvp_bench_wants(bench, &row)))
		return 0;
	err = kvp_bench_compare(bench, row, (struct kvp_contender){ burst, &large },
				(struct kvp_contender){ burst, &small });
	if (!err)
		snprintf(bench->rows[bench->nr_rows - 1].note, sizeof(row.note),
			 "%u; %.1f times the RAM", large.size,
			 (double)large.peak_bytes / (double)small.peak_bytes);
	return err;
}

int kvp_bench_scale(struct kvp_bench *bench)
{
	uint32_t nr_rounds = bench->config.nr_rounds;
	int err = 0;

	bench->config.nr_rounds = kvp_min(nr_rounds, MAX_ROUNDS);
	for (uint32_t i = 0; !err && i < kvp_nr_chores; i++)
		err = measure(bench, &kvp_chores[i]);
	bench->config.nr_rounds = nr_rounds;
	return err;
}
