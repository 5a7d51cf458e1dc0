/* decoder.c - sequences of random KV with 32/8/128 heads, attended to in rotation. */
#include "tools/bench/decoder.h"

#include <errno.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/half.h"
#include "base/random.h"
#include "base/util.h"

#define CHUNK_TOKENS 512
#define CHUNK_ELEMENTS ((size_t)CHUNK_TOKENS * KVP_DECODER_KV_HEADS * KVP_DECODER_DIM)
/* Of a chunk's queries. Enough to give every token a score; all would take minutes. */
#define MAX_QUERIES 4
#define NOISE_BYTES (2 * CHUNK_ELEMENTS * sizeof(uint16_t))
#define OUTPUT_BYTES (KVP_DECODER_MAX_BATCH * KVP_DECODER_QUERY_BYTES)

void kvp_decoder_noise(void *to, enum kvp_dtype dtype, size_t count, uint64_t *state)
{
	for (size_t i = 0; i < count; i++) {
		float value = 3.4641f * (float)(kvp_random_unit(state) - 0.5);

		if (dtype == KVP_F32)
			((float *)to)[i] = value;
		else
			((uint16_t *)to)[i] = dtype == KVP_F16 ? kvp_float_to_f16(value) :
								 kvp_float_to_bf16(value);
	}
}

/* On a device, rows are aligned as an engine's are. */
static struct kvp_tensor some_noise(struct kvp_decoder *decoder)
{
	size_t offset = kvp_random_below(&decoder->state, CHUNK_ELEMENTS);

	if (!decoder->spec.gpu)
		return (struct kvp_tensor){ .data = decoder->noise + offset };
	offset -= offset % KVP_DECODER_DIM;
	return (struct kvp_tensor){ .data = (uint16_t *)decoder->device_noise + offset,
				    .memory = KVP_MEMORY_DEVICE };
}

static struct kvp_attend_item item_for(struct kvp_decoder *decoder, struct kvp_seq *seq,
				       size_t index, uint32_t nr_queries)
{
	char *output = decoder->spec.gpu ? decoder->device_output : decoder->output;
	struct kvp_attend_item item =
		KVP_INIT(kvp_attend_item, .nr_queries = nr_queries, .seq = seq,
			 .queries = some_noise(decoder),
			 .output.data = output + index * KVP_DECODER_QUERY_BYTES);

	item.output.memory = item.queries.memory;
	return item;
}

static int attend(struct kvp_decoder *decoder, struct kvp_seq **batch, uint32_t count,
		  uint32_t layer, uint32_t nr_queries)
{
	struct kvp_attend_call call = KVP_INIT(kvp_attend_call, .layer = layer);
	struct kvp_attend_item items[KVP_DECODER_MAX_BATCH];

	for (uint32_t i = 0; i < count; i++)
		items[i] = item_for(decoder, batch[i], i, nr_queries);
	return kvp_attend(&call, items, count);
}

static int append(struct kvp_decoder *decoder, struct kvp_seq **batch, uint32_t count,
		  uint32_t layer, uint32_t nr_tokens)
{
	struct kvp_append_item items[KVP_DECODER_MAX_BATCH];

	for (uint32_t i = 0; i < count; i++) {
		items[i] = (struct kvp_append_item)KVP_INIT(kvp_append_item, .nr_tokens = nr_tokens,
							    .seq = batch[i],
							    .keys = some_noise(decoder));
		items[i].values = some_noise(decoder);
	}
	return kvp_append(layer, items, count);
}

int kvp_decoder_step(struct kvp_decoder *decoder, struct kvp_seq **batch, uint32_t count,
		     uint32_t nr_tokens)
{
	uint32_t nr_queries = 1;
	int err = 0;

	for (uint32_t i = 0; !err && i < count; i++)
		err = kvp_step_begin(batch[i], nr_tokens, NULL);
	if (!err && nr_tokens > 1)
		err = kvp_step_observed_queries(batch[0], &nr_queries);
	for (uint32_t layer = 0; !err && layer < decoder->spec.nr_layers; layer++) {
		err = append(decoder, batch, count, layer, nr_tokens);
		if (!err && nr_queries)
			err = attend(decoder, batch, count, layer,
				     kvp_min(nr_queries, MAX_QUERIES));
	}
	for (uint32_t i = 0; !err && i < count; i++)
		err = kvp_step_commit(batch[i]);
	return err;
}

int kvp_decoder_look(struct kvp_decoder *decoder, struct kvp_seq **batch, uint32_t count)
{
	int err = 0;

	for (uint32_t layer = 0; !err && layer < decoder->spec.nr_layers; layer++)
		err = attend(decoder, batch, count, layer, 1);
	return err;
}

int kvp_decoder_renew(struct kvp_decoder *decoder, uint32_t index)
{
	const struct kvp_decoder_spec *spec = &decoder->spec;
	struct kvp_seq_options options = KVP_INIT(kvp_seq_options, .policy = spec->policy);
	struct kvp_seq **seq = &decoder->seqs[index];
	int err;

	kvp_seq_free(*seq);
	*seq = NULL;
	err = kvp_seq_create(decoder->model, &options, seq);
	if (!err && spec->gpu)
		err = kvp_seq_set_stream(*seq, kvp_accel_stream(spec->gpu));
	if (!err)
		err = kvp_seq_expect_prompt(*seq, spec->nr_tokens);
	for (uint32_t done = 0; !err && done < spec->nr_tokens; done += CHUNK_TOKENS)
		err = kvp_decoder_step(decoder, seq, 1,
				       kvp_min(CHUNK_TOKENS, spec->nr_tokens - done));
	return err;
}

static int make_device_tensors(struct kvp_decoder *decoder, struct kvp_accel *gpu)
{
	int err = kvp_accel_alloc(gpu, KVP_ACCEL_DEVICE, OUTPUT_BYTES, &decoder->device_output);

	if (!err)
		err = kvp_accel_alloc(gpu, KVP_ACCEL_DEVICE, NOISE_BYTES, &decoder->device_noise);
	return err ? err : kvp_accel_send(gpu, decoder->device_noise, decoder->noise, NOISE_BYTES);
}

static int fill_all(struct kvp_decoder *decoder)
{
	const struct kvp_decoder_spec *spec = &decoder->spec;
	struct kvp_layer_desc layer =
		KVP_INIT(kvp_layer_desc, .nr_q_heads = KVP_DECODER_Q_HEADS,
			 .nr_kv_heads = KVP_DECODER_KV_HEADS, .key_dim = KVP_DECODER_DIM);
	struct kvp_model_desc desc =
		KVP_INIT(kvp_model_desc, .dtype = spec->dtype, .nr_layers = spec->nr_layers,
			 .layers = &layer, .nr_layer_descs = 1);
	int err = kvp_model_create(decoder->pager, &desc, &decoder->model);

	kvp_decoder_noise(decoder->noise, spec->dtype, 2 * CHUNK_ELEMENTS, &decoder->state);
	if (!err && spec->gpu)
		err = make_device_tensors(decoder, spec->gpu);
	for (uint32_t i = 0; !err && i < decoder->nr_seqs; i++)
		err = kvp_decoder_renew(decoder, i);
	return err ? err : kvp_accel_wait(spec->gpu);
}

int kvp_decoder_open(struct kvp_decoder *decoder, const struct kvp_config *config,
		     const struct kvp_decoder_spec *spec)
{
	int err;

	*decoder = (struct kvp_decoder){
		.spec = *spec,
		.noise = malloc(NOISE_BYTES),
		.mass = calloc(spec->nr_tokens, KVP_DECODER_KV_HEADS * sizeof(float)),
		.output = malloc(OUTPUT_BYTES),
	};
	decoder->nr_seqs = kvp_div_up(spec->total_bytes, kvp_decoder_seq_bytes(decoder));
	decoder->seqs = calloc(decoder->nr_seqs, sizeof(*decoder->seqs));
	if (!decoder->noise || !decoder->mass || !decoder->output || !decoder->seqs)
		return kvp_fail(-ENOMEM, "out of memory for the benchmark");
	err = kvp_pager_open(config, &decoder->pager);
	return err ? err : fill_all(decoder);
}

void kvp_decoder_close(struct kvp_decoder *decoder)
{
	kvp_pager_close(decoder->pager);
	kvp_accel_free(decoder->spec.gpu, KVP_ACCEL_DEVICE, decoder->device_noise);
	kvp_accel_free(decoder->spec.gpu, KVP_ACCEL_DEVICE, decoder->device_output);
	free(decoder->seqs);
	free(decoder->noise);
	free(decoder->mass);
	free(decoder->output);
}

int kvp_decoder_run(struct kvp_decoder *decoder, uint32_t nr_threads, enum kvp_decoder_mass mass,
		    uint64_t least_bytes, uint64_t *bytes, uint64_t *elapsed_ns)
{
	struct kvp_attend_call call = KVP_INIT(kvp_attend_call, .nr_threads = nr_threads);
	struct kvp_attend_item item = item_for(decoder, NULL, 0, 1);
	const uint64_t seq_bytes = decoder->spec.nr_tokens * KVP_DECODER_TOKEN_BYTES;
	uint64_t start_ns = decoder->spec.clock_ns();
	int err = 0;

	item.page_mass = mass == KVP_MASS_PAGES ? decoder->mass : NULL;
	item.token_mass = mass == KVP_MASS_TOKENS ? decoder->mass : NULL;
	least_bytes = kvp_min(least_bytes, decoder->nr_seqs * seq_bytes);
	for (*bytes = 0; !err && *bytes < least_bytes; *bytes += seq_bytes) {
		item.seq = decoder->seqs[decoder->next_seq++ % decoder->nr_seqs];
		err = kvp_attend(&call, &item, 1);
	}
	*elapsed_ns = decoder->spec.clock_ns() - start_ns;
	decoder->latest = item;
	return err;
}
