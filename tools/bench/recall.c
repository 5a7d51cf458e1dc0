/*
 * recall.c - rows for decode that recalls from a disk, against exact streaming in the same RAM.
 *
 * Both decode the haystack of kvpager load --needles: what recall has to read depends on the
 * data, and noise would give it nothing to choose.
 */
#include <stdio.h>

#include "base/util.h"
#include "tools/bench/bench.h"
#include "tools/load/seeker.h"

#define POLICY "auto:ratio=10"
#define RAM_SHARE 10
#define MIN_RAM_BYTES (6 * MIB)
#define MAX_TOKENS 32768
#define MAX_LAYERS 32
/* A burst is these ordinary steps and one that asks for a needle. */
#define GAP 3
#define TARGET 3

struct runner {
	struct kvp_load_config config;
	struct kvp_seeker seeker;
	uint32_t nr_bursts;
	/* Sums over all but the first, which warms up. */
	struct tally {
		uint64_t dense_bytes, attend_ns, read_bytes, spilled_bytes;
	} tally;
};

static int step(struct runner *runner, uint64_t *bytes, uint64_t *elapsed_ns)
{
	struct kvp_seeker *seeker = &runner->seeker;
	struct kvp_seq_stats stats = KVP_INIT(kvp_seq_stats);
	int err = kvp_seeker_decode(seeker);

	if (!err)
		err = kvp_seeker_commit(seeker);
	if (!err)
		err = kvp_seq_stats(seeker->seq, &stats);
	runner->tally.dense_bytes += stats.logical_bytes;
	runner->tally.attend_ns += seeker->attend_ns;
	runner->tally.spilled_bytes += stats.page_bytes - stats.resident_bytes;
	*bytes += stats.logical_bytes;
	*elapsed_ns += seeker->step_ns;
	return err;
}

/* Its bytes are those of the dense cache, whatever is read. */
static int burst(void *context, uint64_t *bytes, uint64_t *elapsed_ns)
{
	struct runner *runner = context;
	struct kvp_stats before = KVP_INIT(kvp_stats), after = before;
	int err = kvp_pager_stats(runner->seeker.pager, &before);

	*bytes = *elapsed_ns = 0;
	for (int i = 0; !err && i <= GAP; i++)
		err = step(runner, bytes, elapsed_ns);
	if (!err)
		err = kvp_pager_stats(runner->seeker.pager, &after);
	runner->tally.read_bytes += after.disk_read_bytes - before.disk_read_bytes;
	if (!runner->nr_bursts++)
		runner->tally = (struct tally){ 0 };
	return err;
}

/* Close its seeker even after an error. */
static int start(struct runner *runner, const struct kvp_load_config *config, const char *policy,
		 const struct kvp_needles *needles)
{
	int err;

	runner->config = *config;
	runner->config.policy = policy;
	err = kvp_promise_read(&runner->config.promise, policy, true);
	if (!err)
		err = kvp_seeker_open(&runner->seeker, &runner->config, needles, NULL);
	while (!err && runner->seeker.nr_tokens < config->context)
		err = kvp_seeker_prefill(&runner->seeker);
	return err;
}

static double attention_gb_s(const struct runner *runner)
{
	return (double)runner->tally.dense_bytes / (double)runner->tally.attend_ns;
}

/* Both rows come from the same steps. */
static int race(struct kvp_bench *bench, struct kvp_bench_row attention, struct kvp_bench_row steps,
		struct runner *ours, struct runner *exact)
{
	int err = kvp_bench_compare(bench, steps, (struct kvp_contender){ burst, ours },
				    (struct kvp_contender){ burst, exact });

	if (err)
		return err;
	steps = bench->rows[--bench->nr_rows];
	attention.ours_gb_s = attention_gb_s(ours);
	attention.baseline_gb_s = attention_gb_s(exact);
	attention.ratio = attention.ours_gb_s / attention.baseline_gb_s;
	if (ours->tally.spilled_bytes)
		snprintf(attention.note, sizeof(attention.note), "reads %.2f%% of what is spilled",
			 100.0 * (double)ours->tally.read_bytes /
				 (double)ours->tally.spilled_bytes);
	if (kvp_bench_wants(bench, &attention))
		bench->rows[bench->nr_rows++] = attention;
	if (kvp_bench_wants(bench, &steps))
		bench->rows[bench->nr_rows++] = steps;
	return 0;
}

/* The working set gives the layers; one that is too small for a layer shortens the context. */
static struct kvp_load_config fit(const struct kvp_bench_config *given)
{
	struct kvp_load_config config = { .geometry = *kvp_geometry_find("llama-3-8b"),
					  .disk_dir = given->disk_dir,
					  .kernel = given->kernel,
					  .nr_workers = 1 };
	uint64_t token_bytes, nr_tokens;

	config.geometry.value_dim = config.geometry.key_dim;
	token_bytes = kvp_geometry_token_bytes(&config.geometry);
	nr_tokens = given->working_set_bytes / token_bytes;
	config.context = kvp_clamp(nr_tokens / KIB * KIB, KIB, MAX_TOKENS);
	config.geometry.nr_layers = kvp_clamp(nr_tokens / config.context, 1, MAX_LAYERS);
	config.ram_bytes =
		kvp_max(token_bytes * config.context * config.geometry.nr_layers / RAM_SHARE,
			MIN_RAM_BYTES);
	return config;
}

static int measure(struct kvp_bench *bench, const struct kvp_load_config *config,
		   const struct kvp_bench_row rows[2])
{
	const struct kvp_geometry *geometry = &config->geometry;
	uint32_t nr_needles =
		kvp_min(bench->config.nr_rounds + 1, config->context / KVP_TOKENS_PER_NEEDLE);
	struct kvp_needles needles = {
		.haystack = { geometry, 1, config->context, .nr_needles = nr_needles }, .gap = GAP
	};
	struct runner ours = { 0 }, exact = { 0 };
	int err = kvp_needles_init(&needles);

	for (uint32_t layer = 0; !err && layer < geometry->nr_layers; layer++)
		for (uint32_t head = 0; head < geometry->nr_kv_heads; head++)
			kvp_needles_plant(&needles, layer, head);
	if (!err)
		err = start(&ours, config, POLICY, &needles);
	if (!err)
		err = start(&exact, config, "exact", &needles);
	if (!err)
		err = race(bench, rows[0], rows[1], &ours, &exact);
	kvp_seeker_close(&exact.seeker);
	kvp_seeker_close(&ours.seeker);
	kvp_needles_destroy(&needles);
	return err;
}

int kvp_bench_recall(struct kvp_bench *bench)
{
	const struct kvp_load_config config = fit(&bench->config);
	struct kvp_bench_row rows[] = {
		{ .baseline = "exact streaming", .target = TARGET },
		{ .baseline = "exact streaming", .by_totals = true },
	};
	bool is_wanted = false;

	for (size_t i = 0; i < ARRAY_SIZE(rows); i++) {
		snprintf(rows[i].name, sizeof(rows[i].name), "recall %s 10x %uk",
			 rows[i].by_totals ? "steps" : "attention", config.context / 1024);
		is_wanted |= kvp_bench_wants_disk(bench, &rows[i]);
	}
	return is_wanted ? measure(bench, &config, rows) : 0;
}
