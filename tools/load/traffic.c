/* traffic.c - what happens to a sequence between its steps. */
#include "tools/load/traffic.h"

#include <errno.h>

#include "base/random.h"
#include "tools/load/distribution.h"

/* More than a page, so that some truncations free one and others cut into one. */
#define MAX_TAKEN_BACK 48
#define MAX_DRAFTED 8
/* The pager is warned of a returning user for the last 1/n of the pause: the typing. */
#define WARNING_FRACTION 10

static bool happens(struct kvp_load_seq *seq, double chance)
{
	return kvp_random_unit(&seq->rng) < chance;
}

/* Such a sequence can go back no further than its latest step. */
static bool loses_old_tokens(const struct kvp_load_config *config)
{
	return config->trim_windows && config->geometry.window;
}

static int checked(struct kvp_load_run *run, int err, const char *doing)
{
	if (err)
		kvp_load_fail(run, err, doing);
	return err;
}

/* Whether @err only says that the policy has evicted what a truncation would need. */
static bool is_refusal(struct kvp_load_run *run, int err)
{
	bool refused = err == -ERANGE && run->config->promise.evicts;

	run->counts.truncations_refused += refused;
	return refused;
}

static void start_turn(struct kvp_load_run *run, struct kvp_load_seq *seq, uint32_t prompt)
{
	const struct kvp_load_config *config = run->config;

	seq->turns_left--;
	seq->prompt_left = prompt;
	seq->output_left = kvp_draw_length(&seq->rng, config->output_dist, config->output);
	seq->floor = seq->history.nr_tokens + prompt;
	seq->stage = prompt ? KVP_STAGE_PREFILL : KVP_STAGE_DECODE;
	run->counts.turns++;
}

static int create(struct kvp_load_run *run, struct kvp_load_seq *seq, uint32_t prompt)
{
	const struct kvp_geometry *geometry = &run->config->geometry;
	int err = kvp_load_create_seq(run, &seq->seq);

	if (err)
		return err;
	seq->witness.layer = seq->id % geometry->nr_layers;
	seq->witness.head = seq->id / geometry->nr_layers % geometry->nr_kv_heads;
	kvp_load_seq_branch(seq, 0);
	start_turn(run, seq, prompt);
	return 0;
}

/*
 * How many of @parent's tokens a fork shares, or 0 if it cannot have one. Half of the
 * forks are parallel samples, which share all; the others share the start of a prompt.
 */
static uint32_t draw_shared(const struct kvp_load_config *config, struct kvp_load_seq *seq,
			    const struct kvp_load_seq *parent, uint32_t prompt)
{
	uint32_t length = parent->history.nr_tokens;
	/* Or samples of samples would grow without end. */
	bool may_sample = length <= 2 * (uint64_t)config->context + config->output;

	if (!kvp_history_can_branch(&parent->history))
		return 0;
	if (loses_old_tokens(config))
		return may_sample ? length : 0;
	if (may_sample && happens(seq, 0.5))
		return length;
	return kvp_min(length, prompt / 2 + kvp_random_below(&seq->rng, prompt - prompt / 2));
}

static int fork_from(struct kvp_load_run *run, struct kvp_load_seq *seq,
		     const struct kvp_load_seq *parent, uint32_t prompt)
{
	uint32_t shared = draw_shared(run->config, seq, parent, prompt);
	int err;

	if (!shared)
		return create(run, seq, prompt);
	err = kvp_seq_fork(parent->seq, &seq->seq);
	if (err)
		return checked(run, err, "cannot fork");
	seq->history = parent->history;
	seq->witness = parent->witness;
	if (shared < parent->history.nr_tokens)
		err = kvp_seq_truncate(seq->seq, shared);
	if (is_refusal(run, err)) {
		kvp_seq_free(seq->seq);
		seq->seq = NULL;
		return create(run, seq, prompt);
	}
	if (err)
		return checked(run, err, "cannot truncate a fork");
	kvp_load_seq_branch(seq, shared);
	start_turn(run, seq, kvp_excess(prompt, shared));
	run->counts.forks++;
	return 0;
}

int kvp_traffic_arrive(struct kvp_load_run *run, struct kvp_load_seq *seq)
{
	const struct kvp_load_config *config = run->config;
	struct kvp_load_seq *parent = NULL;
	uint32_t prompt;
	int err;

	seq->rng = kvp_mix64(kvp_mix64(config->seed) + seq->id);
	seq->turns_left = config->nr_turns;
	seq->nr_decoded = 0;
	prompt = kvp_draw_length(&seq->rng, config->context_dist, config->context);
	if (happens(seq, config->fork_rate))
		parent = kvp_scheduler_take_parent(&run->scheduler);
	if (parent) {
		err = fork_from(run, seq, parent, prompt);
		kvp_scheduler_put(&run->scheduler, &parent, 1);
	} else {
		err = create(run, seq, prompt);
	}
	if (!err)
		run->counts.sequences_started++;
	return err;
}

void kvp_traffic_after_prefill(struct kvp_load_run *run, struct kvp_load_seq *seq,
			       uint32_t nr_tokens)
{
	run->counts.tokens_prefilled += nr_tokens;
	seq->prompt_left -= nr_tokens;
	if (!seq->prompt_left)
		seq->stage = KVP_STAGE_DECODE;
}

int kvp_traffic_before_decode(struct kvp_load_run *run, struct kvp_load_seq *seq)
{
	uint32_t kept = seq->history.nr_tokens;
	uint32_t most = kvp_min(kept - seq->floor, MAX_TAKEN_BACK);
	int err;

	if (!most || !kvp_history_can_branch(&seq->history) ||
	    !happens(seq, run->config->truncate_rate))
		return 0;
	kept -= 1 + kvp_random_below(&seq->rng, most);
	err = kvp_seq_truncate(seq->seq, kept);
	if (is_refusal(run, err)) {
		seq->nr_drafted =
			1 + kvp_random_below(&seq->rng, kvp_min(run->config->chunk, MAX_DRAFTED));
		return 0;
	}
	if (err)
		return checked(run, err, "cannot truncate");
	kvp_load_seq_branch(seq, kept);
	run->counts.truncations++;
	return 0;
}

void kvp_traffic_after_decode(struct kvp_load_run *run, struct kvp_load_seq *seq)
{
	run->counts.tokens_decoded++;
	seq->nr_decoded++;
	seq->output_left--;
	if (loses_old_tokens(run->config))
		seq->floor = seq->history.nr_tokens - 1;
	if (seq->asked_ns != KVP_UNTIMED)
		kvp_histogram_add(&run->first_token_ns,
				  kvp_gate_clock_ns(&run->gate) - seq->asked_ns);
	seq->asked_ns = KVP_UNTIMED;
}

static int advise(struct kvp_load_run *run, struct kvp_load_seq *seq, enum kvp_advice advice)
{
	if (run->config->idle_advice == KVP_IDLE_NONE)
		return 0;
	return checked(run, kvp_seq_advise(seq->seq, advice), "cannot advise the pager");
}

int kvp_traffic_end_turn(struct kvp_load_run *run, struct kvp_load_seq *seq)
{
	const struct kvp_load_config *config = run->config;
	uint64_t think_ns;

	if (kvp_traffic_is_over(seq)) {
		kvp_seq_free(seq->seq);
		seq->seq = NULL;
		seq->stage = KVP_STAGE_VACANT;
		run->counts.sequences_finished++;
		return 0;
	}
	think_ns = kvp_draw_delay_ns(&seq->rng, config->think_seconds);
	seq->stage = KVP_STAGE_THINK;
	seq->asked_ns = kvp_gate_clock_ns(&run->gate) + think_ns;
	seq->due_ns = seq->asked_ns - think_ns / WARNING_FRACTION;
	return advise(run, seq,
		      config->idle_advice == KVP_IDLE_PAGEOUT ? KVP_ADVICE_PAGEOUT :
								KVP_ADVICE_COLD);
}

int kvp_traffic_wake(struct kvp_load_run *run, struct kvp_load_seq *seq)
{
	const struct kvp_load_config *config = run->config;

	start_turn(run, seq, kvp_draw_length(&seq->rng, config->context_dist, config->follow_up));
	seq->due_ns = seq->asked_ns;
	return advise(run, seq, KVP_ADVICE_WILLNEED);
}
