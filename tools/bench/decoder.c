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

/* Unit variance, so that logits spread as they do for normalized queries and keys. */
static void fill_random(uint16_t *values, size_t count, enum kvp_dtype dtype, uint64_t *state)
{
	for (size_t i = 0; i < count; i++) {
		float value = 3.4641f * (float)(kvp_random_unit(state) - 0.5);

		values[i] = dtype == KVP_F16 ? kvp_float_to_f16(value) : kvp_float_to_bf16(value);
	}
}

/* Each chunk is a window of @noise, at a random offset. */
static int fill_seq(struct kvp_seq *seq, uint32_t nr_tokens, uint16_t *noise, uint64_t *state)
{
	int err = 0;

	for (uint32_t done = 0; !err && done < nr_tokens; done += CHUNK_TOKENS) {
		struct kvp_tensor keys = { .data = noise +
						   kvp_random_below(state, CHUNK_ELEMENTS) };
		struct kvp_tensor values = { .data = noise +
						     kvp_random_below(state, CHUNK_ELEMENTS) };

		err = kvp_step_begin(seq, CHUNK_TOKENS, NULL);
		if (!err)
			err = kvp_seq_append(seq, 0, CHUNK_TOKENS, &keys, &values);
		if (!err)
			err = kvp_step_commit(seq);
	}
	return err;
}

static int fill_all(struct kvp_decoder *decoder, enum kvp_dtype dtype, uint16_t *noise)
{
	struct kvp_layer_desc layer =
		KVP_INIT(kvp_layer_desc, .nr_q_heads = KVP_DECODER_Q_HEADS,
			 .nr_kv_heads = KVP_DECODER_KV_HEADS, .key_dim = KVP_DECODER_DIM);
	struct kvp_model_desc desc =
		KVP_INIT(kvp_model_desc, .dtype = dtype, .nr_layers = 1, .layers = &layer);
	struct kvp_model *model;
	uint64_t state = 0;
	int err = kvp_model_create(decoder->pager, &desc, &model);

	fill_random(noise, 2 * CHUNK_ELEMENTS, dtype, &state);
	fill_random(decoder->queries, ARRAY_SIZE(decoder->queries), dtype, &state);
	for (uint32_t i = 0; !err && i < decoder->nr_seqs; i++) {
		err = kvp_seq_create(model, NULL, &decoder->seqs[i]);
		if (!err)
			err = fill_seq(decoder->seqs[i], decoder->nr_tokens, noise, &state);
	}
	return err;
}

int kvp_decoder_open(struct kvp_decoder *decoder, const struct kvp_config *config,
		     enum kvp_dtype dtype, uint32_t nr_tokens, uint64_t total_bytes)
{
	uint16_t *noise = malloc(2 * CHUNK_ELEMENTS * sizeof(*noise));
	int err;

	*decoder = (struct kvp_decoder){
		.nr_seqs = kvp_div_up(total_bytes, nr_tokens * KVP_DECODER_TOKEN_BYTES),
		.nr_tokens = nr_tokens,
		.mass = calloc(nr_tokens, KVP_DECODER_KV_HEADS * sizeof(float)),
	};
	decoder->seqs = calloc(decoder->nr_seqs, sizeof(*decoder->seqs));
	if (!noise || !decoder->mass || !decoder->seqs)
		err = kvp_fail(-ENOMEM, "out of memory for the benchmark");
	else
		err = kvp_pager_open(config, &decoder->pager);
	if (!err)
		err = fill_all(decoder, dtype, noise);
	free(noise);
	return err;
}

void kvp_decoder_close(struct kvp_decoder *decoder)
{
	kvp_pager_close(decoder->pager);
	free(decoder->seqs);
	free(decoder->mass);
}

int kvp_decoder_run(struct kvp_decoder *decoder, uint32_t nr_threads, enum kvp_decoder_mass mass,
		    uint64_t least_bytes, uint64_t *bytes, uint64_t *elapsed_ns)
{
	struct kvp_attend_call call = KVP_INIT(kvp_attend_call, .nr_threads = nr_threads);
	struct kvp_attend_item item =
		KVP_INIT(kvp_attend_item, .nr_queries = 1, .queries.data = decoder->queries,
			 .output.data = decoder->output,
			 .page_mass = mass == KVP_MASS_PAGES ? decoder->mass : NULL,
			 .token_mass = mass == KVP_MASS_TOKENS ? decoder->mass : NULL);
	uint64_t start_ns = kvp_now_ns();
	int err = 0;

	least_bytes = kvp_min(least_bytes,
			      decoder->nr_seqs * (decoder->nr_tokens * KVP_DECODER_TOKEN_BYTES));
	for (*bytes = 0; !err && *bytes < least_bytes;
	     *bytes += decoder->nr_tokens * KVP_DECODER_TOKEN_BYTES) {
		item.seq = decoder->seqs[decoder->next_seq++ % decoder->nr_seqs];
		err = kvp_attend(&call, &item, 1);
	}
	*elapsed_ns = kvp_now_ns() - start_ns;
	return err;
}
