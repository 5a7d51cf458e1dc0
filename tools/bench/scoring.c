/*
 * scoring.c - rows for what a policy costs in decode.
 *
 * Whole steps, with their appends, scoring, quantizing and compaction, race
 * attention over the same pages outside a step, where nothing is scored.
 */
#include <stdio.h>

#include "base/util.h"
#include "tools/bench/bench.h"
#include "tools/bench/decoder.h"

#define PROMPT_TOKENS 4096
#define BURST_STEPS 16
#define TARGET (1 / 1.15)

/* "exact" shows what is no policy's doing: the appends, at the length that the budgets keep. */
static const struct run {
	const char *policy;
	uint32_t nr_tokens;
	double target;
} runs[] = {
	{ "auto:ratio=5", PROMPT_TOKENS, TARGET },
	{ "h2o:budget=1024", PROMPT_TOKENS, TARGET },
	{ "snapkv:budget=1024", PROMPT_TOKENS, TARGET },
	{ "exact", 1024, 0 },
};

static int repeat(struct kvp_decoder *decoder, bool in_step, uint64_t *bytes, uint64_t *elapsed_ns)
{
	uint64_t start_ns = kvp_bench_cpu_ns();
	int err = 0;

	for (int i = 0; !err && i < BURST_STEPS; i++)
		err = in_step ? kvp_decoder_step(decoder, decoder->seqs, 1, 1) :
				kvp_decoder_look(decoder, decoder->seqs, 1);
	*elapsed_ns = kvp_bench_cpu_ns() - start_ns;
	*bytes = BURST_STEPS * kvp_decoder_seq_bytes(decoder);
	return err;
}

static int step_burst(void *decoder, uint64_t *bytes, uint64_t *elapsed_ns)
{
	return repeat(decoder, true, bytes, elapsed_ns);
}

static int attention_burst(void *decoder, uint64_t *bytes, uint64_t *elapsed_ns)
{
	return repeat(decoder, false, bytes, elapsed_ns);
}

static int measure(struct kvp_bench *bench, const struct run *run)
{
	struct kvp_bench_row row = { .baseline = "attention alone",
				     .target = run->target,
				     .by_totals = true };
	struct kvp_config config = kvp_bench_ample_config(bench, 1);
	/* One sequence, with as many layers as make the prompt fill the working set. */
	struct kvp_decoder_spec spec = {
		.dtype = KVP_F16,
		.policy = run->policy,
		.nr_layers = kvp_clamp(bench->config.working_set_bytes /
					       (PROMPT_TOKENS * KVP_DECODER_TOKEN_BYTES),
				       1, 128),
		.nr_tokens = run->nr_tokens,
		.total_bytes = 1,
	};
	struct kvp_decoder decoder;
	int err;

	snprintf(row.name, sizeof(row.name), "steps %s", run->policy);
	if (!kvp_bench_wants(bench, &row))
		return 0;
	err = kvp_decoder_open(&decoder, &config, &spec);
	if (!err)
		err = kvp_bench_compare(bench, row, (struct kvp_contender){ step_burst, &decoder },
					(struct kvp_contender){ attention_burst, &decoder });
	kvp_decoder_close(&decoder);
	return err;
}

int kvp_bench_scoring(struct kvp_bench *bench)
{
	int err = 0;

	for (size_t i = 0; !err && i < ARRAY_SIZE(runs); i++)
		err = measure(bench, &runs[i]);
	return err;
}
