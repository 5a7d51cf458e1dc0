/* quantized.c - rows for decode attention over quantized pages: against ggml, and against f16. */
#include <stdio.h>

#include "base/util.h"
#include "tools/bench/bench.h"
#include "tools/bench/decoder.h"
#include "tools/bench/ggml.h"

/* ggml's flash attention has no 2-bit cache, so int2 meets its smallest. */
static const struct format {
	const char *policy;
	uint32_t bits;
	enum kvp_ggml_type peer;
	const char *peer_name;
	double target;
} formats[] = {
	{ "keep:quant=int8", 8, KVP_GGML_Q8_0, "ggml flash q8_0", 11 },
	{ "keep:quant=int4", 4, KVP_GGML_Q4_0, "ggml flash q4_0", 25 },
	{ "keep:quant=int2", 2, KVP_GGML_Q4_0, "ggml flash q4_0", 0 },
};

static int decode_burst(void *decoder, uint64_t *bytes, uint64_t *elapsed_ns)
{
	return kvp_decoder_run(decoder, 1, KVP_MASS_NONE, KVP_BURST_BYTES, bytes, elapsed_ns);
}

/* Opens and checks @decoder unless it is open. */
static int need(struct kvp_decoder *decoder, const struct kvp_bench *bench, uint32_t nr_tokens,
		const char *policy, uint32_t bits)
{
	struct kvp_config config = kvp_bench_ample_config(bench, 1);
	struct kvp_decoder_spec spec = {
		.dtype = KVP_F16,
		.policy = policy,
		.nr_layers = 1,
		.nr_tokens = nr_tokens,
		.total_bytes = bench->config.working_set_bytes * 16 / bits,
		.clock_ns = kvp_bench_cpu_ns,
	};
	uint64_t bytes, elapsed_ns;
	int err;

	if (decoder->pager)
		return 0;
	err = kvp_decoder_open(decoder, &config, &spec);
	if (!err)
		err = decode_burst(decoder, &bytes, &elapsed_ns);
	return err ? err : kvp_decoder_check(decoder);
}

static int meet_ggml(struct kvp_bench *bench, const struct format *format, uint32_t nr_tokens,
		     struct kvp_decoder *ours)
{
	struct kvp_bench_row row = { .baseline = format->peer_name, .target = format->target };
	const struct kvp_ggml_spec spec = {
		format->peer, false, nr_tokens, 1, bench->config.working_set_bytes, kvp_bench_cpu_ns
	};
	struct kvp_ggml *ggml;
	int err;

	snprintf(row.name, sizeof(row.name), "quantized int%u %uk/ggml", format->bits,
		 nr_tokens / 1024);
	if (!kvp_bench_wants(bench, &row) ||
	    kvp_bench_skip(bench, row, bench->config.ggml_dir ? NULL : KVP_NEEDS_GGML))
		return 0;
	err = kvp_ggml_open(bench->config.ggml_dir, &spec, &ggml);
	if (err)
		return err;
	err = need(ours, bench, nr_tokens, format->policy, format->bits);
	if (!err)
		err = kvp_bench_compare(bench, row, (struct kvp_contender){ decode_burst, ours },
					(struct kvp_contender){ kvp_ggml_burst, ggml });
	kvp_ggml_close(ggml);
	return err;
}

static int meet_f16(struct kvp_bench *bench, const struct format *format, uint32_t nr_tokens,
		    struct kvp_decoder *ours, struct kvp_decoder *f16)
{
	struct kvp_bench_row row = { .baseline = "our f16" };
	int err;

	snprintf(row.name, sizeof(row.name), "quantized int%u %uk/f16", format->bits,
		 nr_tokens / 1024);
	if (!kvp_bench_wants(bench, &row))
		return 0;
	err = need(ours, bench, nr_tokens, format->policy, format->bits);
	if (!err)
		err = need(f16, bench, nr_tokens, NULL, 16);
	return err ? err :
		     kvp_bench_compare(bench, row, (struct kvp_contender){ decode_burst, ours },
				       (struct kvp_contender){ decode_burst, f16 });
}

int kvp_bench_quantized(struct kvp_bench *bench)
{
	int err = 0;

	for (uint32_t nr_tokens = 4096; !err && nr_tokens <= 32768; nr_tokens *= 8) {
		struct kvp_decoder f16 = { 0 };

		for (size_t i = 0; !err && i < ARRAY_SIZE(formats); i++) {
			struct kvp_decoder ours = { 0 };

			err = meet_ggml(bench, &formats[i], nr_tokens, &ours);
			if (!err)
				err = meet_f16(bench, &formats[i], nr_tokens, &ours, &f16);
			kvp_decoder_close(&ours);
		}
		kvp_decoder_close(&f16);
	}
	return err;
}
