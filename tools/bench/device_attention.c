/*
 * device_attention.c - rows for attention over pages that are on the device.
 *
 * A burst queues many calls and waits once, as an engine does. If the host cannot
 * queue them as fast as the device runs them, that shows in the figure.
 */
#include <stdio.h>

#include "base/util.h"
#include "tools/bench/bench.h"
#include "tools/bench/decoder.h"

/* Over the working set, in one burst. */
#define GPU_PASSES 8
#define MIN_TOKENS 128
#define PREFILL_QUERIES 512
#define STEP_LAYERS 8
/* Two products of a multiply and an add for each query head, over 16-bit keys and values. */
#define FLOPS_PER_BYTE (KVP_DECODER_Q_HEADS / (double)KVP_DECODER_KV_HEADS)

struct shape {
	uint32_t batch;
	uint32_t nr_tokens;
};

/* Sequences in whole batches, which it opens when a row first needs them. */
struct cache {
	struct kvp_bench *bench;
	struct shape shape;
	enum kvp_dtype dtype;
	const char *policy;
	uint32_t bits;
	uint32_t nr_layers;
	struct kvp_decoder decoder;
};

struct device_run {
	struct cache *cache;
	int (*call)(struct device_run *run, struct kvp_seq **batch);
	bool host_only; /* the clock stops before the wait */
	uint64_t call_bytes;
	void *queries; /* of a prefill, followed by its outputs */
	uint32_t nr_queries;
};

static uint32_t nr_passes(const struct kvp_bench *bench)
{
	return kvp_accel_is_emulated(bench->gpu) ? 1 : GPU_PASSES;
}

/* A small working set shrinks the batch, and then the context. */
static struct shape fit(const struct kvp_bench *bench, struct shape shape)
{
	uint64_t room = bench->config.working_set_bytes / KVP_DECODER_TOKEN_BYTES;

	shape.batch = kvp_min(shape.batch, room / MIN_TOKENS);
	while (shape.batch * (uint64_t)shape.nr_tokens > room)
		shape.nr_tokens /= 2;
	return shape;
}

static uint64_t batch_bytes(const struct cache *cache)
{
	return KVP_DECODER_TOKEN_BYTES * cache->shape.batch * cache->shape.nr_tokens *
	       cache->nr_layers;
}

static int need(struct cache *cache)
{
	const struct kvp_bench_config *given = &cache->bench->config;
	/* Quantized pages must fill the working set too, except where no cache could matter. */
	uint32_t growth = kvp_accel_is_emulated(cache->bench->gpu) ? 1 : 16 / cache->bits;
	uint64_t total_bytes = kvp_round_up(given->working_set_bytes * growth, batch_bytes(cache));
	struct kvp_config config = kvp_bench_ample_config(cache->bench, 0);
	struct kvp_decoder_spec spec = { cache->dtype,	   cache->policy,
					 cache->nr_layers, cache->shape.nr_tokens,
					 total_bytes,	   .gpu = cache->bench->gpu };

	config.device = given->device;
	config.device_bytes = 2 * kvp_max(given->working_set_bytes, batch_bytes(cache)) + 256 * MIB;
	return cache->decoder.pager ? 0 : kvp_decoder_open(&cache->decoder, &config, &spec);
}

static int look(struct device_run *run, struct kvp_seq **batch)
{
	return kvp_decoder_look(&run->cache->decoder, batch, run->cache->shape.batch);
}

static int step(struct device_run *run, struct kvp_seq **batch)
{
	return kvp_decoder_step(&run->cache->decoder, batch, run->cache->shape.batch, 1);
}

static int prefill(struct device_run *run, struct kvp_seq **batch)
{
	struct kvp_attend_call call = KVP_INIT(kvp_attend_call);
	char *output = (char *)run->queries + run->nr_queries * KVP_DECODER_QUERY_BYTES;
	struct kvp_attend_item item =
		KVP_INIT(kvp_attend_item, .nr_queries = run->nr_queries, .seq = batch[0],
			 .queries = { run->queries, .memory = KVP_MEMORY_DEVICE },
			 .output = { output, .memory = KVP_MEMORY_DEVICE });

	return kvp_attend(&call, &item, 1);
}

static int call_burst(void *context, uint64_t *bytes, uint64_t *elapsed_ns)
{
	struct device_run *run = context;
	const struct cache *cache = run->cache;
	uint32_t batch = cache->shape.batch, nr_batches = cache->decoder.nr_seqs / batch;
	uint32_t nr_calls = nr_batches * nr_passes(cache->bench);
	uint64_t start_ns = kvp_now_ns(), queued_ns;
	int err = 0;

	for (size_t i = 0; !err && i < nr_calls; i++)
		err = run->call(run, cache->decoder.seqs + i % nr_batches * batch);
	queued_ns = kvp_now_ns();
	if (!err)
		err = kvp_accel_wait(cache->bench->gpu);
	*elapsed_ns = (run->host_only ? queued_ns : kvp_now_ns()) - start_ns;
	*bytes = nr_calls * run->call_bytes;
	return err;
}

static struct device_run decode_of(struct cache *cache)
{
	return (struct device_run){ cache, look, .call_bytes = batch_bytes(cache) };
}

/* Names @row, and returns whether it is wanted. */
static bool name_row(struct kvp_bench_row *row, const char *work, const struct cache *cache)
{
	uint32_t nr_tokens = cache->shape.nr_tokens;

	snprintf(row->name, sizeof(row->name), "%s %u x %u%s", work, cache->shape.batch,
		 nr_tokens % 1024 ? nr_tokens : nr_tokens / 1024, nr_tokens % 1024 ? "" : "k");
	return kvp_bench_wants(cache->bench, row);
}

static int race(struct kvp_bench_row row, struct device_run ours, struct kvp_contender baseline)
{
	int err = need(ours.cache);

	row.call_bytes = ours.call_bytes;
	return err ? err :
		     kvp_bench_compare(ours.cache->bench, row,
				       (struct kvp_contender){ call_burst, &ours }, baseline);
}

static int race_decode(struct kvp_bench_row row, struct device_run ours, struct cache *peer)
{
	struct device_run decode = decode_of(peer);
	int err = need(peer);

	return err ? err : race(row, ours, (struct kvp_contender){ call_burst, &decode });
}

struct reader {
	struct kvp_bench *bench;
	void *memory;
	uint64_t len_bytes;
};

static int read_burst(void *context, uint64_t *bytes, uint64_t *elapsed_ns)
{
	const struct reader *reader = context;
	uint64_t start_ns = kvp_now_ns();
	int err = 0;

	*bytes = reader->len_bytes * nr_passes(reader->bench);
	for (uint32_t i = 0; !err && i < nr_passes(reader->bench); i++)
		err = kvp_accel_read(reader->bench->gpu, reader->memory, reader->len_bytes);
	if (!err)
		err = kvp_accel_wait(reader->bench->gpu);
	*elapsed_ns = kvp_now_ns() - start_ns;
	return err;
}

static int decode_row(struct cache *cache, const char *work)
{
	struct kvp_bench_row row = { .baseline = "memory read bandwidth", .target = 0.8 };
	struct kvp_bench *bench = cache->bench;
	struct reader reader = { bench, NULL, kvp_round_up(bench->config.working_set_bytes, KIB) };
	int err;

	if (!name_row(&row, work, cache))
		return 0;
	err = kvp_accel_alloc(bench->gpu, KVP_ACCEL_DEVICE, reader.len_bytes, &reader.memory);
	if (!err)
		err = race(row, decode_of(cache), (struct kvp_contender){ read_burst, &reader });
	kvp_accel_free(bench->gpu, KVP_ACCEL_DEVICE, reader.memory);
	return err;
}

static int bf16_row(struct cache *f16)
{
	struct cache bf16 = { f16->bench, f16->shape, KVP_BF16, NULL, 16, .nr_layers = 1 };
	int err = decode_row(&bf16, "decode bf16");

	kvp_decoder_close(&bf16.decoder);
	return err;
}

static int quantized_row(struct cache *f16, uint32_t bits)
{
	struct kvp_bench_row row = { .baseline = "our f16", .target = bits == 4 ? 2 : 0 };
	char policy[32], work[32];
	struct cache ours = { f16->bench, f16->shape, KVP_F16, policy, bits, .nr_layers = 1 };
	int err;

	snprintf(policy, sizeof(policy), "keep:quant=int%u", bits);
	snprintf(work, sizeof(work), "quantized int%u", bits);
	err = name_row(&row, work, &ours) ? race_decode(row, decode_of(&ours), f16) : 0;
	kvp_decoder_close(&ours.decoder);
	return err;
}

/* Near 1, the host holds the device back. */
static int host_row(struct cache *f16)
{
	struct kvp_bench_row row = { .baseline = "the same, finished" };
	struct device_run run = decode_of(f16);

	run.host_only = true;
	return name_row(&row, "host time f16", f16) ? race_decode(row, run, f16) : 0;
}

static int make_queries(struct device_run *run, struct kvp_accel *gpu)
{
	size_t row_bytes = KVP_DECODER_QUERY_BYTES;
	uint16_t query[KVP_DECODER_QUERY_BYTES / sizeof(uint16_t)];
	int err = kvp_accel_alloc(gpu, KVP_ACCEL_DEVICE, 2 * row_bytes * run->nr_queries,
				  &run->queries);
	uint64_t state = 0;

	for (uint32_t i = 0; !err && i < run->nr_queries; i++) {
		kvp_decoder_noise(query, KVP_F16, ARRAY_SIZE(query), &state);
		err = kvp_accel_send(gpu, (char *)run->queries + i * row_bytes, query, row_bytes);
	}
	return err;
}

/* A chunk at the end of one context. Its bytes are those that each query sees, added up. */
static int prefill_row(struct cache *f16)
{
	struct kvp_bench_row row = { .baseline = "our decode", .flops_per_byte = FLOPS_PER_BYTE };
	uint64_t nr_tokens = f16->shape.nr_tokens, count = kvp_min(PREFILL_QUERIES, nr_tokens / 8);
	struct device_run run = { f16, prefill, .nr_queries = count };
	char work[32];
	int err;

	snprintf(work, sizeof(work), "prefill f16 %u of", run.nr_queries);
	if (!name_row(&row, work, f16))
		return 0;
	run.call_bytes = (count * nr_tokens - count * (count - 1) / 2) * KVP_DECODER_TOKEN_BYTES;
	err = make_queries(&run, f16->bench->gpu);
	if (!err)
		err = race_decode(row, run, f16);
	kvp_accel_free(f16->bench->gpu, KVP_ACCEL_DEVICE, run.queries);
	return err;
}

static int run_shape(struct kvp_bench *bench, struct shape shape)
{
	struct cache f16 = { bench, fit(bench, shape), KVP_F16, NULL, 16, .nr_layers = 1 };
	int err = decode_row(&f16, "decode f16");

	if (!err)
		err = bf16_row(&f16);
	for (uint32_t bits = 4; !err && bits <= 8; bits *= 2)
		err = quantized_row(&f16, bits);
	if (!err)
		err = host_row(&f16);
	if (!err && shape.batch == 1)
		err = prefill_row(&f16);
	kvp_decoder_close(&f16.decoder);
	return err;
}

/* Whole steps, with their appends, scoring and compression, against attention outside a step. */
static int step_row(struct kvp_bench *bench, const char *policy)
{
	struct kvp_bench_row row = { .baseline = "attention alone", .by_totals = true };
	struct cache cache = { bench,	fit(bench, (struct shape){ 8, 4096 }),
			       KVP_F16, policy,
			       16,	.nr_layers = kvp_min(STEP_LAYERS, nr_passes(bench)) };
	struct device_run run = { &cache, step, .call_bytes = batch_bytes(&cache) };
	char work[32];
	int err;

	snprintf(work, sizeof(work), "steps %s", policy);
	err = name_row(&row, work, &cache) ? race_decode(row, run, &cache) : 0;
	kvp_decoder_close(&cache.decoder);
	return err;
}

int kvp_bench_device_attention(struct kvp_bench *bench)
{
	int err = run_shape(bench, (struct shape){ 1, 32768 });

	if (!err)
		err = run_shape(bench, (struct shape){ KVP_DECODER_MAX_BATCH, 4096 });
	if (!err)
		err = step_row(bench, "exact");
	/* Or it would recall from the host tier, and noise gives it nothing to choose. */
	return err ? err : step_row(bench, "auto:ratio=5,recall=off");
}
