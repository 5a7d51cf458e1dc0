/* decode.c - rows for decode attention in RAM: against memory bandwidth and ggml; the cost of mass.
 */
#include <stdio.h>

#include "base/util.h"
#include "tools/bench/bench.h"
#include "tools/bench/decoder.h"
#include "tools/bench/ggml.h"
#include "tools/bench/memory.h"

#define MAX_THREADS 2
#define TRIAL_BURSTS 5

/* A row without a target only adds context, and is run in f16 alone. */
static const struct variant {
	const char *label;
	uint32_t nr_threads;
	enum kvp_decoder_mass mass;
	const char *baseline;
	double target;
	bool one_stream;
	bool meets_ggml;
} variants[] = {
	{ "1 thread", 1, .baseline = "memory read bandwidth", .target = 0.8 },
	{ "2 threads", 2, .baseline = "memory read bandwidth", .target = 0.8 },
	{ "page mass", 1, KVP_MASS_PAGES, .baseline = "the same without mass" },
	{ "token mass", 1, KVP_MASS_TOKENS, .baseline = "the same without mass" },
	{ "1 stream", 1, .baseline = "one sequential read", .one_stream = true },
	{ "ggml on 1", 1, .baseline = "ggml", .target = 3, .meets_ggml = true },
	{ "ggml on 2", 2, .baseline = "ggml", .target = 3, .meets_ggml = true },
};

static const struct setup {
	const char *name;
	enum kvp_ggml_type type;
	bool by_matmul;
} ggml_setups[] = {
	{ "ggml flash f16", KVP_GGML_F16, false },   { "ggml flash bf16", KVP_GGML_BF16, false },
	{ "ggml flash f32", KVP_GGML_F32, false },   { "ggml matmul f16", KVP_GGML_F16, true },
	{ "ggml matmul bf16", KVP_GGML_BF16, true }, { "ggml matmul f32", KVP_GGML_F32, true },
};

struct decode_run {
	struct kvp_decoder *decoder;
	const struct variant *variant;
};

static int decode_burst(void *context, uint64_t *bytes, uint64_t *elapsed_ns)
{
	const struct decode_run *run = context;

	return kvp_decoder_run(run->decoder, run->variant->nr_threads, run->variant->mass,
			       KVP_BURST_BYTES, bytes, elapsed_ns);
}

static int fastest_burst(struct kvp_ggml *ggml, uint64_t *best_ns)
{
	uint64_t bytes, elapsed_ns;
	int err = 0;

	*best_ns = UINT64_MAX;
	for (int i = 0; !err && i < TRIAL_BURSTS; i++) {
		err = kvp_ggml_burst(ggml, &bytes, &elapsed_ns);
		*best_ns = kvp_min(*best_ns, elapsed_ns);
	}
	return err;
}

/* The peer is ggml's fastest set-up in any type, by trial. */
static int meet_ggml(struct kvp_bench *bench, struct kvp_bench_row row, struct decode_run run)
{
	struct kvp_ggml_spec spec = { .nr_tokens = run.decoder->spec.nr_tokens,
				      .nr_threads = run.variant->nr_threads,
				      .total_bytes = bench->config.working_set_bytes,
				      .clock_ns = kvp_now_ns };
	struct kvp_ggml *best = NULL, *tried;
	uint64_t best_ns = UINT64_MAX, tried_ns;
	int err = 0;

	for (size_t i = 0; !err && i < ARRAY_SIZE(ggml_setups); i++) {
		spec.type = ggml_setups[i].type;
		spec.by_matmul = ggml_setups[i].by_matmul;
		err = kvp_ggml_open(bench->config.ggml_dir, &spec, &tried);
		if (err)
			break;
		err = fastest_burst(tried, &tried_ns);
		if (err || tried_ns >= best_ns) {
			kvp_ggml_close(tried);
			continue;
		}
		kvp_ggml_close(best);
		best = tried;
		best_ns = tried_ns;
		row.baseline = ggml_setups[i].name;
	}
	if (!err)
		err = kvp_bench_compare(bench, row, (struct kvp_contender){ decode_burst, &run },
					(struct kvp_contender){ kvp_ggml_burst, best });
	kvp_ggml_close(best);
	return err;
}

static int run_variant(struct kvp_bench *bench, struct kvp_bench_row row, struct decode_run run,
		       struct kvp_memory_reader *memory)
{
	struct decode_run plain = { run.decoder, &variants[0] };
	struct kvp_contender baseline = { decode_burst, &plain };
	uint64_t bytes, elapsed_ns;
	int err = decode_burst(&run, &bytes, &elapsed_ns);

	if (!err)
		err = kvp_decoder_check(run.decoder);
	if (err)
		return err;
	if (run.variant->meets_ggml)
		return meet_ggml(bench, row, run);
	if (run.variant->mass == KVP_MASS_NONE) {
		memory->nr_threads = run.variant->nr_threads;
		memory->one_stream = run.variant->one_stream;
		baseline = (struct kvp_contender){ kvp_memory_burst, memory };
	}
	return kvp_bench_compare(bench, row, (struct kvp_contender){ decode_burst, &run },
				 baseline);
}

static int run_shape(struct kvp_bench *bench, struct kvp_memory_reader *memory,
		     enum kvp_dtype dtype, uint32_t nr_tokens)
{
	uint64_t total_bytes = bench->config.working_set_bytes;
	struct kvp_config config = kvp_bench_ample_config(bench, MAX_THREADS);
	struct kvp_decoder_spec spec = { dtype,	    NULL,	 1,
					 nr_tokens, total_bytes, .clock_ns = kvp_now_ns };
	struct kvp_decoder decoder = { 0 };
	int err = 0;

	for (size_t i = 0; !err && i < ARRAY_SIZE(variants); i++) {
		struct kvp_bench_row row = { .baseline = variants[i].baseline,
					     .target = variants[i].target };

		snprintf(row.name, sizeof(row.name), "decode %s %uk, %s",
			 dtype == KVP_F16 ? "f16" : "bf16", nr_tokens / 1024, variants[i].label);
		if (!kvp_bench_wants(bench, &row) || (!row.target && dtype != KVP_F16) ||
		    (variants[i].meets_ggml &&
		     kvp_bench_skip(bench, row, bench->config.ggml_dir ? NULL : KVP_NEEDS_GGML)))
			continue;
		if (!memory->buffer)
			err = kvp_memory_open(memory, total_bytes, MAX_THREADS);
		if (!err && !decoder.pager)
			err = kvp_decoder_open(&decoder, &config, &spec);
		if (!err)
			err = run_variant(bench, row, (struct decode_run){ &decoder, &variants[i] },
					  memory);
	}
	kvp_decoder_close(&decoder);
	return err;
}

int kvp_bench_decode(struct kvp_bench *bench)
{
	struct kvp_memory_reader memory = { 0 };
	int err = 0;

	for (enum kvp_dtype dtype = KVP_F16; dtype <= KVP_BF16; dtype++)
		for (uint32_t nr_tokens = 4096; !err && nr_tokens <= 32768; nr_tokens *= 8)
			err = run_shape(bench, &memory, dtype, nr_tokens);
	kvp_memory_close(&memory);
	return err;
}
