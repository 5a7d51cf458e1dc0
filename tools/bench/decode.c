/* decode.c - rows for decode attention in RAM: against memory bandwidth, and the cost of mass. */
#include <stdio.h>

#include "base/util.h"
#include "tools/bench/bench.h"
#include "tools/bench/decoder.h"
#include "tools/bench/memory.h"

#define MAX_THREADS 2

/* A row without a target only adds context, and is run in f16 alone. */
static const struct variant {
	const char *label;
	uint32_t nr_threads;
	enum kvp_decoder_mass mass;
	const char *baseline;
	double target;
	bool one_stream;
} variants[] = {
	{ "1 thread", 1, KVP_MASS_NONE, "memory read bandwidth", 2.0 / 3, false },
	{ "2 threads", 2, KVP_MASS_NONE, "memory read bandwidth", 2.0 / 3, false },
	{ "page mass", 1, KVP_MASS_PAGES, "the same without mass", 0, false },
	{ "token mass", 1, KVP_MASS_TOKENS, "the same without mass", 0, false },
	{ "1 stream", 1, KVP_MASS_NONE, "one sequential read", 0, true },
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

static int run_variant(struct kvp_bench *bench, struct kvp_bench_row row, struct decode_run run,
		       struct kvp_memory_reader *memory)
{
	struct decode_run plain = { run.decoder, &variants[0] };
	struct kvp_contender baseline = { decode_burst, &plain };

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
		if (!kvp_bench_wants(bench, &row) || (!row.target && dtype != KVP_F16))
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
