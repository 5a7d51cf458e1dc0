/* run.c - take a load through its phases: fill, decode, audit. */
#include "tools/load/run.h"

#include <errno.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "base/error.h"
#include "tools/load/interrupt.h"
#include "tools/load/worker.h"

#define POLL_NS 50000000
/* A broken pager would otherwise bury the report. */
#define MAX_COMPLAINTS 10

/* Returns whether this is the run's first error. */
static bool record_failure(struct kvp_load_run *run, int err, const char *doing, const char *cause)
{
	struct kvp_load_failure *failure = &run->failure;
	int none = 0;

	if (!atomic_compare_exchange_strong(&failure->err, &none, err))
		return false;
	failure->phase = run->phase;
	snprintf(failure->message, sizeof(failure->message), "%s: %s", doing, cause);
	return true;
}

void kvp_load_fail(struct kvp_load_run *run, int err, const char *doing)
{
	if (record_failure(run, err, doing, kvp_last_error()) && run->phase != KVP_PHASE_SETUP)
		kvp_scheduler_stop(&run->scheduler);
}

int kvp_load_create_seq(struct kvp_load_run *run, struct kvp_seq **out)
{
	const struct kvp_load_config *config = run->config;
	struct kvp_seq_options options =
		KVP_INIT(kvp_seq_options, .flags = config->trim_windows ? KVP_SEQ_TRIM_WINDOWS : 0,
			 .policy = config->policy);
	int err = kvp_seq_create(run->model, &options, out);

	if (err)
		kvp_load_fail(run, err, "cannot create a sequence");
	return err;
}

static void complain(void *context, const char *message)
{
	struct kvp_load_run *run = context;
	uint32_t earlier = run->nr_complaints++;

	if (earlier <= MAX_COMPLAINTS)
		kvp_progress_message(
			&run->progress, "",
			earlier < MAX_COMPLAINTS ? message : "further mismatches are only counted");
}

struct kvp_stats kvp_load_stats(struct kvp_load_run *run)
{
	struct kvp_stats stats = { .size = sizeof(stats) };
	int err = kvp_pager_stats(run->pager, &stats);

	if (err)
		kvp_load_fail(run, err, "cannot read the counters");
	return stats;
}

/* Adds up the disk reads of each stretch of serving: less at its start, more at its end. */
static void count_serving_reads(void *context, bool ended)
{
	struct kvp_load_run *run = context;
	struct kvp_stats stats = { .size = sizeof(stats) };

	/* Failing the run from under the gate would invert the lock order; the end notices. */
	if (kvp_pager_stats(run->pager, &stats))
		return;
	run->serving_pages_faulted += ended ? stats.pages_faulted : -stats.pages_faulted;
	run->serving_read_bytes += ended ? stats.disk_read_bytes : -stats.disk_read_bytes;
}

static uint64_t wall_ns(void *context)
{
	(void)context;
	return kvp_now_ns();
}

static void describe_phase(struct kvp_load_run *run, uint64_t elapsed_ns, char *text, size_t size)
{
	const struct kvp_load_counts *counts = &run->counts;

	if (run->phase == KVP_PHASE_FILL)
		snprintf(text, size, "fill    sequence %" PRIu64 "/%u", counts->sequences_started,
			 kvp_scheduler_nr_initial(run->config));
	else if (run->phase == KVP_PHASE_DECODE)
		snprintf(text, size, "decode  %.0f/%g s, %" PRIu64 " tokens",
			 (double)elapsed_ns / 1e9, run->config->seconds, counts->tokens_decoded);
	else
		snprintf(text, size, "audit   layer %" PRIu64 "/%" PRIu64, counts->layers_audited,
			 counts->sequences_started * run->config->geometry.nr_layers);
}

static void show_progress(struct kvp_load_run *run, uint64_t elapsed_ns, bool news)
{
	struct kvp_stats stats = kvp_load_stats(run);
	char phase[80], device[32] = "", line[192];

	describe_phase(run, elapsed_ns, phase, sizeof(phase));
	if (run->config->device)
		snprintf(device, sizeof(device), "device %s, ",
			 kvp_size_format(stats.device_bytes).text);
	snprintf(line, sizeof(line), "%-34s %sRAM %s, disk %s", phase, device,
		 kvp_size_format(stats.resident_bytes).text,
		 kvp_size_format(stats.swap_bytes).text);
	kvp_progress_show(&run->progress, line, news);
}

static bool join_soon(pthread_t thread)
{
	struct timespec until;

	clock_gettime(CLOCK_REALTIME, &until);
	until = kvp_timespec(until.tv_sec * UINT64_C(1000000000) + until.tv_nsec + POLL_NS);
	return pthread_timedjoin_np(thread, NULL, &until) != ETIMEDOUT;
}

static void heed_signals(struct kvp_load_run *run)
{
	if (run->interrupted || !kvp_interrupts_seen())
		return;
	run->interrupted = true;
	kvp_scheduler_stop(&run->scheduler);
	kvp_progress_message(&run->progress, "",
			     "interrupted; auditing a sample, which another signal skips");
}

static void run_phase(struct kvp_load_run *run, struct kvp_worker *workers, enum kvp_phase phase)
{
	uint64_t start_ns = kvp_now_ns();
	uint32_t nr_started = 0;

	run->phase = phase;
	show_progress(run, 0, true);
	for (; nr_started < run->config->nr_workers; nr_started++) {
		struct kvp_worker *worker = &workers[nr_started];
		int err = kvp_thread_start(&worker->thread, "kvp-load", kvp_worker_main, worker);

		if (err) {
			kvp_load_fail(run, err, "cannot start the workers");
			break;
		}
	}
	for (uint32_t i = 0; i < nr_started; i++) {
		while (!join_soon(workers[i].thread)) {
			heed_signals(run);
			show_progress(run, kvp_now_ns() - start_ns, false);
		}
	}
	run->phase_ns[phase] = kvp_now_ns() - start_ns;
	heed_signals(run);
}

static void run_decode_phase(struct kvp_load_run *run, struct kvp_worker *workers)
{
	const struct kvp_gate_hooks hooks = { wall_ns, count_serving_reads, run };

	count_serving_reads(run, false);
	kvp_gate_init(&run->gate, &hooks);
	kvp_scheduler_start(&run->scheduler, &run->gate);
	run_phase(run, workers, KVP_PHASE_DECODE);
	run->serving_ns = kvp_gate_clock_ns(&run->gate);
	kvp_gate_destroy(&run->gate);
	count_serving_reads(run, true);
}

static void run_phases(struct kvp_load_run *run, struct kvp_worker *workers)
{
	run_phase(run, workers, KVP_PHASE_FILL);
	run->tokens_filled = run->counts.tokens_prefilled;
	if (!run->scheduler.stopped)
		run_decode_phase(run, workers);
	run->loaded = kvp_load_stats(run);
	run_phase(run, workers, KVP_PHASE_AUDIT);
}

static void note_device(struct kvp_load_run *run, const struct kvp_accel *gpu)
{
	if (gpu)
		snprintf(run->device_name, sizeof(run->device_name), "%s", kvp_accel_name(gpu));
}

static int run_with_workers(struct kvp_load_run *run)
{
	uint32_t nr_workers = run->config->nr_workers;
	struct kvp_worker *workers = calloc(nr_workers, sizeof(*workers));
	int err = 0;

	if (!workers || kvp_scheduler_init(&run->scheduler, run->config)) {
		free(workers);
		return kvp_fail(-ENOMEM, "out of memory");
	}
	for (uint32_t i = 0; !err && i < nr_workers; i++)
		err = kvp_worker_init(&workers[i], run, i);
	if (!err) {
		note_device(run, workers[0].stepper.tensors.gpu);
		run_phases(run, workers);
	}
	run->final = kvp_load_stats(run);
	for (uint32_t i = 0; i < nr_workers; i++)
		kvp_worker_destroy(&workers[i]);
	kvp_scheduler_destroy(&run->scheduler);
	free(workers);
	return err;
}

static int open_pager(struct kvp_load_run *run)
{
	struct kvp_config config = kvp_load_pager_config(run->config);

	config.log = kvp_progress_log;
	config.log_context = &run->progress;
	return kvp_pager_open(&config, &run->pager);
}

/* Also tries the policy, so that one which does not suit the model counts as bad input. */
static int prepare_model(struct kvp_load_run *run)
{
	const struct kvp_scorer scorer =
		KVP_INIT(kvp_scorer, .name = "marks", .first_score = kvp_synth_score_marks);
	struct kvp_seq *trial = NULL;
	int err = kvp_geometry_create_model(&run->config->geometry, run->pager, &run->model);

	if (!err)
		err = kvp_pager_add_scorer(run->pager, &scorer);
	if (err) {
		kvp_load_fail(run, err, "cannot describe the model");
		return err;
	}
	err = kvp_load_create_seq(run, &trial);
	kvp_seq_free(trial);
	return err;
}

void kvp_load_run(struct kvp_load_run *run)
{
	int err;

	run->verdicts.complain = complain;
	run->verdicts.context = run;
	kvp_progress_init(&run->progress, run->config->quiet);
	err = open_pager(run);
	if (err) {
		kvp_load_fail(run, err, "cannot open the pager");
		goto destroy_progress;
	}
	if (prepare_model(run))
		goto close_pager;
	err = run_with_workers(run);
	if (err)
		record_failure(run, err, "cannot allocate the load's buffers", kvp_last_error());
close_pager:
	kvp_pager_close(run->pager);
destroy_progress:
	kvp_progress_destroy(&run->progress);
}
