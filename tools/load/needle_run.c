/* needle_run.c - take a search for needles through its phases. */
#include "tools/load/needle_run.h"

#include <errno.h>
#include <stdlib.h>

#include "base/error.h"
#include "tools/load/interrupt.h"
#include "tools/load/report.h"

/* Each gives one KV head's query heads, and costs the oracle their share of a pass. */
#define SAMPLED_STEPS 32
/* A policy that keeps every token has a head read as floats only up to this size. */
#define MAX_HEAD_BYTES (32 * MIB)
#define MAX_COMPLAINTS 10

static void complain(void *context, const char *message)
{
	struct kvp_needle_run *run = context;
	uint64_t count = kvp_verdicts_failed(&run->verdicts);

	if (count <= MAX_COMPLAINTS + 1)
		kvp_progress_message(
			&run->progress, "",
			count <= MAX_COMPLAINTS ? message : "further mismatches are only counted");
}

/* Shows how far the phase has come. Returns whether it may go on. */
static bool goes_on(struct kvp_needle_run *run, const char *what, uint32_t done, uint32_t total)
{
	char line[96];

	snprintf(line, sizeof(line), "%s %u/%u", what, done, total);
	kvp_progress_show(&run->progress, line, !done);
	run->interrupted = kvp_interrupts_seen();
	/* What has been asked is still audited and graded after one signal. */
	return kvp_interrupts_seen() <= (run->phase > KVP_NEEDLES_DECODE);
}

static int set_up(struct kvp_needle_run *run)
{
	const struct kvp_needle_config *config = run->config;
	const struct kvp_geometry *geometry = &config->load.geometry;
	int err;

	run->needles = (struct kvp_needles){
		.haystack = { geometry, config->load.seed, config->load.context,
			      .nr_needles = config->nr_needles },
		.margin = config->margin,
		.gap = config->gap,
	};
	run->samples = calloc((size_t)config->nr_needles * geometry->nr_layers +
				      (size_t)SAMPLED_STEPS * kvp_geometry_group(geometry),
			      sizeof(*run->samples));
	err = run->samples ? kvp_needles_init(&run->needles) : kvp_fail(-ENOMEM, "out of memory");
	if (!err)
		err = kvp_seeker_open(&run->seeker, &config->load, &run->needles, &run->progress);
	if (!err && run->seeker.tensors.gpu)
		snprintf(run->device_name, sizeof(run->device_name), "%s",
			 kvp_accel_name(run->seeker.tensors.gpu));
	return err ? err : kvp_needle_checker_init(&run->checker, &run->seeker, &run->verdicts);
}

static int plant(struct kvp_needle_run *run)
{
	const struct kvp_geometry *geometry = &run->config->load.geometry;
	uint32_t nr_heads = geometry->nr_kv_heads, total = geometry->nr_layers * nr_heads;

	for (uint32_t i = 0; i < total && goes_on(run, "plant   head", i, total); i++)
		kvp_needles_plant(&run->needles, i / nr_heads, i % nr_heads);
	return 0;
}

static int fill(struct kvp_needle_run *run)
{
	uint32_t context = run->config->load.context;
	int err = 0;

	while (!err && run->tokens_filled < context &&
	       goes_on(run, "fill    token", run->tokens_filled, context)) {
		err = kvp_seeker_prefill(&run->seeker);
		run->tokens_filled = run->seeker.nr_tokens;
	}
	return err;
}

/* What the kernel has fetched from block devices for this process. */
static bool read_process_bytes(uint64_t *bytes)
{
	static const char key[] = "read_bytes:";
	FILE *file = fopen("/proc/self/io", "re");
	bool is_found = false;
	char line[128];

	while (file && !is_found && fgets(line, sizeof(line), file))
		is_found = !strncmp(line, key, strlen(key));
	if (file)
		fclose(file);
	*bytes = is_found ? strtoull(line + strlen(key), NULL, 10) : 0;
	return is_found;
}

/* Adds up each stretch of timed steps: less at its start, more at its end. */
static int count_reads(struct kvp_needle_run *run, bool ended)
{
	struct kvp_stats now = KVP_INIT(kvp_stats), *sum = &run->decoding;
	int err = kvp_pager_stats(run->seeker.pager, &now);
	uint64_t sign = ended ? 1 : UINT64_MAX, process_bytes;

	run->has_process_reads = read_process_bytes(&process_bytes);
	run->process_read_bytes += sign * process_bytes;
	sum->disk_reads += sign * now.disk_reads;
	sum->disk_read_bytes += sign * now.disk_read_bytes;
	sum->tokens_archived += sign * now.tokens_archived;
	sum->recall_tokens += sign * now.recall_tokens;
	sum->pages_recalled += sign * now.pages_recalled;
	sum->pages_refaulted += sign * now.pages_refaulted;
	sum->refault_bytes += sign * now.refault_bytes;
	sum->recall_rows += sign * now.recall_rows;
	sum->recall_skipped_ppm += sign * now.recall_skipped_ppm;
	return err;
}

static void take_sample(struct kvp_needle_run *run, struct kvp_place place, uint32_t needle)
{
	struct kvp_sample *sample = &run->samples[run->nr_samples++];

	sample->place = place;
	sample->needle = needle;
	sample->log_sum_exp =
		kvp_seeker_answer(&run->seeker, place.layer, place.head, &sample->output);
}

/* Every question for a needle, and the ordinary queries of KV heads and steps spread evenly. */
static void take_samples(struct kvp_needle_run *run, uint32_t step, uint32_t needle)
{
	const struct kvp_geometry *geometry = &run->config->load.geometry;
	uint32_t stride = kvp_div_up(kvp_needles_steps(&run->needles), SAMPLED_STEPS);
	uint32_t group = kvp_geometry_group(geometry), index = step / stride;
	uint32_t layer = index % geometry->nr_layers, asker = UINT32_MAX;
	uint32_t first = (index + index / geometry->nr_kv_heads) % geometry->nr_kv_heads * group;

	for (uint32_t i = 0; needle != KVP_NO_NEEDLE && i < geometry->nr_layers; i++)
		take_sample(run, kvp_needles_asker(&run->needles, needle, i), needle);
	if (needle != KVP_NO_NEEDLE)
		asker = kvp_needles_asker(&run->needles, needle, layer).head;
	for (uint32_t head = first; step % stride == 0 && head < first + group; head++)
		if (head != asker)
			take_sample(run, (struct kvp_place){ layer, head, run->seeker.nr_tokens },
				    KVP_NO_NEEDLE);
}

static bool keeps_every_token(const struct kvp_promise *promise)
{
	return !promise->lossy || promise->recalls;
}

/* An archive is only listed here, or the check would change what later steps have to read. */
static int check_timed_step(struct kvp_needle_run *run, struct kvp_place place)
{
	const struct kvp_promise *promise = &run->config->load.promise;
	int err;

	/* Those are held against the oracle instead. */
	if (!promise->lossy || promise->is_exact)
		return 0;
	err = count_reads(run, true);
	if (!err)
		err = kvp_needle_check_step(&run->checker, place.layer, place.head,
					    !promise->recalls);
	return count_reads(run, false) ? -EINVAL : err;
}

static int decode_step(struct kvp_needle_run *run, uint32_t step)
{
	const struct kvp_haystack *haystack = &run->needles.haystack;
	uint32_t needle = kvp_needles_asked_at(&run->needles, run->seeker.nr_tokens);
	int err = kvp_seeker_decode(&run->seeker);

	if (!err)
		take_samples(run, step, needle);
	/* At once, before a policy has had much chance to evict it. */
	if (!err && !step)
		err = check_timed_step(run, kvp_seeker_wrong_place(haystack));
	if (!err && needle != KVP_NO_NEEDLE) {
		uint32_t layer = run->needles.turns[needle] % haystack->geometry->nr_layers;

		err = check_timed_step(run, kvp_needle_place(haystack, needle, layer));
	}
	if (!err)
		err = kvp_seeker_commit(&run->seeker);
	if (err)
		return err;
	kvp_histogram_add(&run->step_ns, run->seeker.step_ns);
	kvp_histogram_add(&run->attend_ns, run->seeker.attend_ns);
	return 0;
}

static int decode(struct kvp_needle_run *run)
{
	uint32_t total = kvp_needles_steps(&run->needles);
	bool is_filled = run->tokens_filled == run->config->load.context;
	int err = count_reads(run, false);

	/* A whole prompt gets one step even after a signal, so that there is something to audit. */
	for (uint32_t step = 0; !err && is_filled && step < total; step++) {
		if (!goes_on(run, "decode  step", step, total) && step)
			break;
		err = decode_step(run, step);
	}
	if (count_reads(run, true) || err)
		return err ? err : -EINVAL;
	run->serving_peak_rss_bytes = kvp_report_peak_rss_bytes();
	err = kvp_pager_stats(run->seeker.pager, &run->loaded);
	return err ? err : kvp_seq_stats(run->seeker.seq, &run->sequence);
}

/* One more step, which is not timed, so its checks may read what they like. */
static int audit_step(struct kvp_needle_run *run)
{
	const struct kvp_load_config *config = &run->config->load;
	const struct kvp_geometry *geometry = &config->geometry;
	uint64_t head_bytes = (uint64_t)config->context *
			      (geometry->key_dim + geometry->value_dim) * sizeof(float);
	bool reads_rows = !keeps_every_token(&config->promise) || head_bytes <= MAX_HEAD_BYTES;
	int err = kvp_seeker_decode(&run->seeker);

	for (uint32_t layer = 0; !err && layer < geometry->nr_layers; layer++)
		err = kvp_needle_check_step(&run->checker, layer, layer % geometry->nr_kv_heads,
					    reads_rows);
	return err ? err : kvp_seeker_commit(&run->seeker);
}

/* The piece before each needle, and the prompt's last. */
static int audit_bytes(struct kvp_needle_run *run, uint32_t layer)
{
	const struct kvp_haystack *haystack = &run->needles.haystack;
	int err = kvp_needle_check_bytes(&run->checker, layer, haystack->context - 1);

	for (uint32_t needle = 0; !err && needle < haystack->nr_needles; needle++)
		err = kvp_needle_check_bytes(&run->checker, layer,
					     kvp_needle_place(haystack, needle, layer).position);
	return err;
}

static int audit(struct kvp_needle_run *run)
{
	const struct kvp_load_config *config = &run->config->load;
	uint32_t total = config->geometry.nr_layers;
	int err;

	if (!run->step_ns.count || !goes_on(run, "audit   step", 0, 1))
		return 0;
	err = audit_step(run);
	if (!err)
		err = kvp_needle_check_bounds(&run->checker);
	if (!keeps_every_token(&config->promise))
		return err;
	for (uint32_t i = 0; !err && i < total && goes_on(run, "audit   layer", i, total); i++)
		err = audit_bytes(run, i);
	return err;
}

static int grade(struct kvp_needle_run *run)
{
	const struct kvp_geometry *geometry = &run->config->load.geometry;
	uint32_t nr_heads = geometry->nr_kv_heads, total = geometry->nr_layers * nr_heads;
	int err = 0;

	for (uint32_t i = 0; !err && i < total && goes_on(run, "grade   head", i, total); i++)
		err = kvp_grade_head(&run->needles, i / nr_heads, i % nr_heads, run->samples,
				     run->nr_samples);
	for (size_t i = 0; i < run->nr_samples; i++)
		if (run->samples[i].is_graded)
			kvp_needle_check_sample(&run->checker, &run->samples[i]);
	return err;
}

static const struct {
	int (*run)(struct kvp_needle_run *run);
	const char *failure;
} phases[KVP_NR_NEEDLE_PHASES] = {
	[KVP_NEEDLES_SETUP] = { set_up, "cannot set up" },
	[KVP_NEEDLES_PLANT] = { plant, "cannot plant the needles" },
	[KVP_NEEDLES_FILL] = { fill, "cannot store the prompt" },
	[KVP_NEEDLES_DECODE] = { decode, "cannot decode" },
	[KVP_NEEDLES_AUDIT] = { audit, "cannot audit the sequence" },
	[KVP_NEEDLES_GRADE] = { grade, "cannot grade the answers" },
};

static void note_error(struct kvp_needle_run *run, int err, const char *doing)
{
	if (!err || run->err)
		return;
	run->err = err;
	snprintf(run->error, sizeof(run->error), "%s: %s", doing, kvp_last_error());
}

void kvp_needle_run(struct kvp_needle_run *run)
{
	run->verdicts.complain = complain;
	run->verdicts.context = run;
	run->sequence.size = sizeof(run->sequence);
	run->loaded.size = run->final.size = sizeof(run->final);
	kvp_progress_init(&run->progress, run->config->load.quiet);
	for (int phase = 0; !run->err && phase < KVP_NR_NEEDLE_PHASES; phase++) {
		uint64_t start_ns = kvp_now_ns();

		run->phase = phase;
		note_error(run, phases[phase].run(run), phases[phase].failure);
		run->phase_ns[phase] = kvp_now_ns() - start_ns;
	}
	if (run->seeker.pager)
		note_error(run, kvp_pager_stats(run->seeker.pager, &run->final),
			   "cannot read the counters");
	kvp_needle_checker_destroy(&run->checker);
	kvp_seeker_close(&run->seeker);
	kvp_needles_destroy(&run->needles);
	kvp_progress_destroy(&run->progress);
}

const char *kvp_needle_run_failure(const struct kvp_needle_run *run)
{
	return kvp_report_judge(&run->verdicts, run->err ? run->error : NULL, &run->final);
}
