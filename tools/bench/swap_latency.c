/*
 * swap_latency.c - the rows for a resident sequence's slowest steps, while others are spilled.
 *
 * The resident sequence is not pinned, and its steps run back to back. Every step that starts
 * while the other thread is at work counts as disturbed. Each p99 is over the steps of all rounds.
 */
#include <errno.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/order.h"
#include "base/util.h"
#include "tools/bench/bench.h"
#include "tools/bench/decoder.h"

#define TARGET 0.5
#define NR_LAYERS 4
#define MIN_TOKENS 128
#define MAX_TOKENS 2048
#define NR_SEQS 16
/* Under pressure, RAM is this many times a sequence. */
#define RAM_SEQS 8
#define MIN_PROMPTS 2
#define BURST_STEPS 100

struct samples {
	uint64_t *step_ns;
	size_t count;
};

struct scene {
	struct kvp_decoder decoder; /* its first sequence is the resident one */
	struct kvp_decoder others; /* the same objects, for the other thread */
	bool by_pressure;
	pthread_barrier_t start;
	atomic_bool stop;
	atomic_uint nr_steps;
	struct kvp_first_error failure; /* the other thread's */
	struct samples calm, disturbed;
	uint64_t spilled_bytes, spilling_ns;
};

static uint32_t next_other(struct scene *scene)
{
	return 1 + scene->others.next_seq++ % (NR_SEQS - 1);
}

/*
 * New prompts take the places of the oldest, so reclaim never rests. A step must come between two
 * prompts: a sequence whose thread is held up for long is idle, and rightly spilled.
 */
static int press(struct scene *scene)
{
	int err = 0;

	for (uint32_t i = 0; !err && (i < MIN_PROMPTS || !scene->stop); i++) {
		unsigned int nr_steps = scene->nr_steps;

		err = kvp_decoder_renew(&scene->others, next_other(scene));
		while (nr_steps == scene->nr_steps && !scene->stop)
			sched_yield();
	}
	return err;
}

static int page_others_out(struct scene *scene)
{
	int err = 0;

	for (uint32_t i = 1; !err && i < NR_SEQS && (i == 1 || !scene->stop); i++)
		err = kvp_seq_advise(scene->others.seqs[next_other(scene)], KVP_ADVICE_PAGEOUT);
	return err;
}

static void *disturb(void *context)
{
	struct scene *scene = context;

	pthread_barrier_wait(&scene->start);
	kvp_first_error_note(&scene->failure,
			     scene->by_pressure ? press(scene) : page_others_out(scene));
	scene->stop = true;
	return NULL;
}

/* Steps until @samples has @goal, or the other thread is done. */
static int take_steps(struct scene *scene, struct samples *samples, size_t goal)
{
	int err;

	do {
		uint64_t start_ns = kvp_now_ns();

		err = kvp_decoder_step(&scene->decoder, scene->decoder.seqs, 1, 1);
		samples->step_ns[samples->count++] = kvp_now_ns() - start_ns;
		scene->nr_steps++;
	} while (!err && samples->count < goal && !scene->stop);
	return err ? err : kvp_seq_truncate(scene->decoder.seqs[0], scene->decoder.spec.nr_tokens);
}

/* Advice spills only what has no copy on disk, so those that it took are replaced. */
static int refill(struct scene *scene, uint32_t nr_spilled)
{
	int err = 0;

	scene->others.next_seq -= nr_spilled;
	for (uint32_t i = 0; !err && i < nr_spilled; i++)
		err = kvp_decoder_renew(&scene->others, next_other(scene));
	return err;
}

static int step_beside_spills(struct scene *scene, size_t goal)
{
	struct kvp_stats before = KVP_INIT(kvp_stats), after = before;
	uint32_t first_seq = scene->others.next_seq;
	uint64_t start_ns = kvp_now_ns();
	int err = kvp_pager_stats(scene->decoder.pager, &before);
	pthread_t thread;

	if (!err)
		err = kvp_thread_start(&thread, "kvp-others", disturb, scene);
	if (err)
		return err;
	pthread_barrier_wait(&scene->start);
	err = take_steps(scene, &scene->disturbed, goal);
	scene->stop = true;
	pthread_join(thread, NULL);
	scene->stop = false;
	if (!err)
		err = kvp_first_error_raise(&scene->failure);
	if (!err)
		err = kvp_pager_stats(scene->decoder.pager, &after);
	scene->spilled_bytes += after.disk_written_bytes - before.disk_written_bytes;
	scene->spilling_ns += kvp_now_ns() - start_ns;
	return err || scene->by_pressure ? err : refill(scene, scene->others.next_seq - first_seq);
}

/* Untimed steps first, while reclaim finishes and the caches fill, as they do in a calm. */
static int calm_burst(struct scene *scene)
{
	size_t count = scene->calm.count;
	int err = take_steps(scene, &scene->calm, count + BURST_STEPS / 10);

	scene->calm.count = count;
	return err ? err : take_steps(scene, &scene->calm, count + BURST_STEPS);
}

static int run_rounds(struct scene *scene, uint32_t nr_rounds)
{
	int err = 0;

	scene->calm.count = scene->disturbed.count = 0;
	scene->spilled_bytes = scene->spilling_ns = 0;
	for (uint32_t round = 0; !err && round < nr_rounds; round++) {
		err = calm_burst(scene);
		while (!err && scene->disturbed.count < scene->calm.count)
			err = step_beside_spills(scene, scene->calm.count);
	}
	return err;
}

/* Nothing else is attended to, so any read at all would be the resident sequence's. */
static int measure(struct scene *scene, uint32_t nr_rounds)
{
	struct kvp_stats before = KVP_INIT(kvp_stats), after = before;
	struct kvp_seq_stats resident = KVP_INIT(kvp_seq_stats);
	int err = run_rounds(scene, 1);

	if (!err)
		err = kvp_pager_stats(scene->decoder.pager, &before);
	if (!err)
		err = run_rounds(scene, nr_rounds);
	if (!err)
		err = kvp_pager_stats(scene->decoder.pager, &after);
	if (!err)
		err = kvp_seq_stats(scene->decoder.seqs[0], &resident);
	if (err)
		return err;
	if (after.pages_faulted != before.pages_faulted ||
	    resident.resident_bytes != resident.page_bytes)
		return kvp_fail(-EIO, "the running sequence did not stay in RAM beside idle ones");
	return scene->spilled_bytes ? 0 : kvp_fail(-EIO, "nothing was spilled beside the steps");
}

static double p99_ns(struct samples *samples)
{
	return (double)kvp_select(samples->step_ns, samples->count,
				  kvp_div_up(samples->count * 99, 100) - 1);
}

static void report(struct kvp_bench *bench, struct kvp_bench_row row, struct scene *scene)
{
	double calm_ns = p99_ns(&scene->calm), disturbed_ns = p99_ns(&scene->disturbed);

	row.call_bytes = kvp_decoder_seq_bytes(&scene->decoder);
	row.ours_gb_s = (double)row.call_bytes / disturbed_ns;
	row.baseline_gb_s = (double)row.call_bytes / calm_ns;
	row.ratio = calm_ns / disturbed_ns;
	snprintf(row.note, sizeof(row.note), "%zu steps, spills at %.2f GB/s",
		 scene->disturbed.count, (double)scene->spilled_bytes / (double)scene->spilling_ns);
	bench->rows[bench->nr_rows++] = row;
}

static int open_scene(struct scene *scene, const struct kvp_bench *bench, uint32_t nr_threads)
{
	const uint64_t token_bytes = NR_LAYERS * KVP_DECODER_TOKEN_BYTES;
	struct kvp_config config = kvp_bench_ample_config(bench, nr_threads);
	struct kvp_decoder_spec spec = {
		.dtype = KVP_F16,
		.nr_layers = NR_LAYERS,
		.nr_tokens = kvp_clamp(bench->config.working_set_bytes / NR_SEQS / token_bytes,
				       MIN_TOKENS, MAX_TOKENS),
	};
	int err;

	spec.total_bytes = NR_SEQS * token_bytes * spec.nr_tokens;
	config.disk_dir = bench->config.disk_dir;
	if (scene->by_pressure)
		config.ram_bytes = RAM_SEQS * token_bytes * spec.nr_tokens;
	err = kvp_decoder_open(&scene->decoder, &config, &spec);
	scene->others = scene->decoder;
	/* Under pressure, filling the others has pushed it out. */
	return err ? err : kvp_decoder_renew(&scene->decoder, 0);
}

static int run_row(struct kvp_bench *bench, struct kvp_bench_row row, bool by_pressure,
		   uint32_t nr_threads)
{
	size_t nr_steps = (size_t)bench->config.nr_rounds * BURST_STEPS;
	uint64_t *step_ns = calloc(2 * nr_steps, sizeof(*step_ns));
	struct scene scene = { .by_pressure = by_pressure, .calm.step_ns = step_ns };
	int err;

	if (!step_ns)
		return kvp_fail(-ENOMEM, "out of memory for %zu steps", nr_steps);
	scene.disturbed.step_ns = step_ns + nr_steps;
	fprintf(stderr, "measuring %s\n", row.name);
	pthread_barrier_init(&scene.start, NULL, 2);
	err = open_scene(&scene, bench, nr_threads);
	if (!err)
		err = measure(&scene, bench->config.nr_rounds);
	if (!err)
		report(bench, row, &scene);
	kvp_decoder_close(&scene.decoder);
	pthread_barrier_destroy(&scene.start);
	free(step_ns);
	return err;
}

int kvp_bench_swap_latency(struct kvp_bench *bench)
{
	int err = 0;

	for (uint32_t i = 0; !err && i < 4; i++) {
		struct kvp_bench_row row = { .baseline = "undisturbed p99", .target = TARGET };
		uint32_t nr_threads = 1 + i % 2;
		bool by_pressure = i / 2;

		snprintf(row.name, sizeof(row.name), "swap p99 %s, %u thread%s",
			 by_pressure ? "pressure" : "advice", nr_threads,
			 nr_threads > 1 ? "s" : "");
		if (kvp_bench_wants_disk(bench, &row))
			err = run_row(bench, row, by_pressure, nr_threads);
	}
	return err;
}
