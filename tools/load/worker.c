/*
 * worker.c - what a thread of the load does in each phase.
 *
 * Whoever meets an error fails the run, which stops the scheduler and so these loops.
 */
#include "tools/load/worker.h"

#include <errno.h>

#include "base/error.h"
#include "base/random.h"
#include "tools/load/interrupt.h"
#include "tools/load/traffic.h"

int kvp_worker_init(struct kvp_worker *worker, struct kvp_load_run *run, uint32_t index)
{
	int err;

	*worker = (struct kvp_worker){ .run = run, .rng = kvp_mix64(run->config->seed ^ ~index) };
	err = kvp_stepper_init(&worker->stepper, run);
	if (err)
		return err;
	err = kvp_verifier_init(&worker->verifier, &run->config->geometry, &run->verdicts,
				kvp_random(&worker->rng));
	if (!err)
		return 0;
	kvp_stepper_destroy(&worker->stepper);
	return kvp_fail(err, "out of memory");
}

void kvp_worker_destroy(struct kvp_worker *worker)
{
	kvp_verifier_destroy(&worker->verifier);
	kvp_stepper_destroy(&worker->stepper);
}

static struct kvp_subject subject_of(const struct kvp_worker *worker, struct kvp_load_seq *seq)
{
	const struct kvp_load_config *config = worker->run->config;

	return (struct kvp_subject){ .id = seq->id,
				     .seq = seq->seq,
				     .history = &seq->history,
				     .trimmed = config->trim_windows,
				     .promise = config->promise,
				     .witness = &seq->witness };
}

static int count_footprint(struct kvp_load_run *run, struct kvp_seq *seq)
{
	struct kvp_seq_stats stats = { .size = sizeof(stats) };
	int err = kvp_seq_stats(seq, &stats);

	run->counts.dense_16bit_bytes += stats.dense_16bit_bytes;
	run->counts.footprint_bytes += kvp_promise_charged_bytes(&stats);
	return err;
}

/* One signal makes audits shallow, and a second skips them. */
static void audit(struct kvp_worker *worker, struct kvp_load_seq *seq)
{
	struct kvp_load_run *run = worker->run;
	struct kvp_subject subject = subject_of(worker, seq);
	int err = 0;

	for (uint32_t layer = 0; !err && layer < run->config->geometry.nr_layers; layer++) {
		int nr_signals = kvp_interrupts_seen();

		if (nr_signals > 1)
			return;
		err = kvp_verify_layer(&worker->verifier, &subject, layer,
				       nr_signals ? KVP_AUDIT_SAMPLE : run->config->audit_depth);
		run->counts.layers_audited += !err;
	}
	if (!err)
		err = kvp_verify_tokens(&worker->verifier, &subject);
	/* A policy waits for the end of a prompt. */
	if (!err && !seq->prompt_left)
		err = count_footprint(run, seq->seq);
	if (err)
		kvp_load_fail(run, err, "cannot audit a sequence");
	else
		run->counts.sequences_audited++;
}

static void prefill_chunk(struct kvp_worker *worker, struct kvp_load_seq *seq)
{
	uint32_t nr_tokens = kvp_min(seq->prompt_left, worker->run->config->chunk);

	if (!kvp_stepper_prefill(&worker->stepper, seq, &nr_tokens))
		kvp_traffic_after_prefill(worker->run, seq, nr_tokens);
}

/* A sequence's first step is always checked: it is the one that follows a fork. */
static uint32_t draw_checked_layer(struct kvp_worker *worker, const struct kvp_load_seq *seq)
{
	const struct kvp_load_config *config = worker->run->config;

	if (seq->nr_decoded && kvp_random_unit(&worker->rng) >= config->verify_rate)
		return KVP_NO_LAYER;
	return kvp_random_below(&worker->rng, config->geometry.nr_layers);
}

static void verify_open_steps(struct kvp_worker *worker, struct kvp_load_seq **batch,
			      uint32_t count, const struct kvp_answer *answers)
{
	kvp_gate_pause(&worker->run->gate);
	for (uint32_t i = 0; i < count; i++) {
		struct kvp_subject subject = subject_of(worker, batch[i]);
		int err = 0;

		if (answers[i].layer != KVP_NO_LAYER)
			err = kvp_verify_step(&worker->verifier, &subject, &answers[i]);
		if (err)
			kvp_load_fail(worker->run, err, "cannot verify a step");
	}
	kvp_gate_resume(&worker->run->gate);
}

static void verify_policy(struct kvp_worker *worker, struct kvp_load_seq *seq)
{
	struct kvp_subject subject = subject_of(worker, seq);
	int err = 0;

	/* On a device, a ratio lags a few steps unless it is waited for. */
	if (worker->run->config->device && subject.promise.ratio != 0)
		err = kvp_seq_compress(seq->seq);
	/* A compression that found no room leaves its bound for later. */
	if (kvp_load_stats(worker->run).compressions_failed) {
		subject.promise.budget = 0;
		subject.promise.ratio = 0;
	}
	if (!err || err == -ENOMEM)
		err = kvp_verify_policy(&worker->verifier, &subject);
	if (err)
		kvp_load_fail(worker->run, err, "cannot verify the policy");
}

static void verify_committed(struct kvp_worker *worker, struct kvp_load_seq **batch, uint32_t count,
			     const struct kvp_answer *answers)
{
	bool lossy = worker->run->config->promise.lossy, paused = false;

	for (uint32_t i = 0; i < count; i++) {
		bool over = kvp_traffic_is_over(batch[i]);

		if (!over && !(lossy && answers[i].layer != KVP_NO_LAYER))
			continue;
		if (!paused)
			kvp_gate_pause(&worker->run->gate);
		paused = true;
		if (lossy)
			verify_policy(worker, batch[i]);
		if (over)
			audit(worker, batch[i]);
	}
	if (paused)
		kvp_gate_resume(&worker->run->gate);
}

static void decode_batch(struct kvp_worker *worker, struct kvp_load_seq **batch, uint32_t count)
{
	struct kvp_answer answers[KVP_LOAD_MAX_BATCH];
	struct kvp_load_run *run = worker->run;
	uint64_t start_ns = kvp_now_ns();
	bool any_checked = false;

	for (uint32_t i = 0; i < count; i++) {
		answers[i].layer = draw_checked_layer(worker, batch[i]);
		any_checked |= answers[i].layer != KVP_NO_LAYER;
		if (kvp_traffic_before_decode(run, batch[i]))
			return;
		if (batch[i]->nr_drafted && kvp_stepper_speculate(&worker->stepper, batch[i]))
			return;
	}
	if (kvp_stepper_decode(&worker->stepper, batch, count, answers))
		return;
	if (any_checked) {
		uint64_t paused_ns = kvp_now_ns();

		verify_open_steps(worker, batch, count, answers);
		start_ns += kvp_now_ns() - paused_ns;
	}
	if (kvp_stepper_commit(&worker->stepper, batch, count))
		return;
	kvp_histogram_add(&run->step_ns, kvp_now_ns() - start_ns);

	for (uint32_t i = 0; i < count; i++)
		kvp_traffic_after_decode(run, batch[i]);
	verify_committed(worker, batch, count, answers);
	for (uint32_t i = 0; i < count; i++)
		if (!batch[i]->output_left)
			kvp_traffic_end_turn(run, batch[i]);
}

static void fill(struct kvp_worker *worker)
{
	struct kvp_scheduler *scheduler = &worker->run->scheduler;
	struct kvp_load_seq *seq;

	while ((seq = kvp_scheduler_take_initial(scheduler))) {
		kvp_traffic_arrive(worker->run, seq);
		while (seq->stage == KVP_STAGE_PREFILL && !scheduler->stopped)
			prefill_chunk(worker, seq);
		kvp_scheduler_put(scheduler, &seq, 1);
	}
}

static void serve(struct kvp_worker *worker)
{
	struct kvp_load_seq *batch[KVP_LOAD_MAX_BATCH];
	struct kvp_load_run *run = worker->run;
	uint32_t count;

	while ((count = kvp_scheduler_take(&run->scheduler, batch))) {
		kvp_gate_enter(&run->gate);
		switch (batch[0]->stage) {
		case KVP_STAGE_VACANT:
			kvp_traffic_arrive(run, batch[0]);
			break;
		case KVP_STAGE_PREFILL:
			prefill_chunk(worker, batch[0]);
			break;
		case KVP_STAGE_DECODE:
			decode_batch(worker, batch, count);
			break;
		case KVP_STAGE_THINK:
			kvp_traffic_wake(run, batch[0]);
			break;
		}
		kvp_scheduler_put(&run->scheduler, batch, count);
		kvp_gate_leave(&run->gate);
	}
}

/* Also after a failure, which must have left every sequence intact. */
static void audit_survivors(struct kvp_worker *worker)
{
	struct kvp_load_run *run = worker->run;
	uint32_t index;

	while ((index = run->next_to_audit++) < run->config->nr_sequences) {
		struct kvp_load_seq *seq = &run->scheduler.sequences[index];

		if (seq->seq && seq->history.nr_tokens)
			audit(worker, seq);
	}
}

void *kvp_worker_main(void *arg)
{
	struct kvp_worker *worker = arg;

	if (worker->run->phase == KVP_PHASE_FILL)
		fill(worker);
	else if (worker->run->phase == KVP_PHASE_DECODE)
		serve(worker);
	else
		audit_survivors(worker);
	return NULL;
}
