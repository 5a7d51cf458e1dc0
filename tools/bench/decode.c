/* decode.c - rows for decode attention in RAM: against memory bandwidth, and the cost of mass. */
#include <stdio.h>

#include "base/util.h"
#include "tools/bench/bench.h"
#include "tools/bench/decoder.h"
#include "tools/bench/memory.h"

#define MAX_THREADS 2

struct variant {
	uint32_t nr_threads;
	enum kvp_decoder_mass mass;
	const char *label;
};

static const struct variant variants[] = {
	{ 1, KVP_MASS_NONE, "1 thread" },
	{ 2, KVP_MASS_NONE, "2 threads" },
	{ 1, KVP_MASS_PAGES, "page mass" },
	{ 1, KVP_MASS_TOKENS, "token mass" },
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

	row.baseline = "the same without mass";
	if (run.variant->mass == KVP_MASS_NONE) {
		memory->nr_threads = run.variant->nr_threads;
		baseline = (struct kvp_contender){ kvp_memory_burst, memory };
		row.baseline = "memory read bandwidth";
		row.target = 2.0 / 3;
	}
	return kvp_bench_compare(bench, row, (struct kvp_contender){ decode_burst, &run },
				 baseline);
}

static int run_shape(struct kvp_bench *bench, struct kvp_memory_reader *memory,
		     enum kvp_dtype dtype, uint32_t nr_tokens)
{
	uint64_t total_bytes = bench->config.working_set_bytes;
	struct kvp_config config =
		KVP_INIT(kvp_config, .nr_threads = MAX_THREADS, .kernel = bench->config.kernel,
			 .ram_bytes = 2 * total_bytes + GIB);
	struct kvp_decoder decoder = { 0 };
	int err = 0;

	for (size_t i = 0; !err && i < ARRAY_SIZE(variants); i++) {
		struct kvp_bench_row row = { 0 };

		snprintf(row.name, sizeof(row.name), "decode %s %uk, %s",
			 dtype == KVP_F16 ? "f16" : "bf16", nr_tokens / 1024, variants[i].label);
		/* Mass costs the same in both types. */
		if (!kvp_bench_wants(bench, &row) || (variants[i].mass && dtype != KVP_F16))
			continue;
		if (!memory->buffer)
			err = kvp_memory_open(memory, total_bytes, MAX_THREADS);
		if (!err && !decoder.pager)
			err = kvp_decoder_open(&decoder, &config, dtype, nr_tokens, total_bytes);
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
