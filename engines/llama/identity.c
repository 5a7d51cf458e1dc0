/*
 * identity.c - name everything that shapes a context's states.
 *
 * llama.cpp restores a state that other weights or other RoPE settings made without a word. So
 * the namespace has the weights, the settings and the build. It also has the very bytes that the
 * context computes for a sample, which cover what cannot be asked for: adapters and their scales,
 * overridden metadata, how "auto" flash attention was resolved, and the state's format.
 */
#include <stdio.h>

#include "internal.h"

/* llama.cpp 1.0 has a successor to llama_decode(), which earlier builds lack. */
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

#define SAMPLE_TOKENS 5
#define READ_BYTES (1 << 20)
#define PATH_BYTES 4096

/* Replaces @digest by one of itself and @data. */
static int absorb(uint8_t *digest, const void *data, size_t len_bytes)
{
	const struct kvp_bytes extra = { data, len_bytes };
	const int32_t token = 0;
	kvp_llama_key parent;

	memcpy(parent, digest, sizeof(parent));
	return kvp_llama_check(kvp_chain_keys(parent, &extra, &token, 1, 1, digest));
}

static int absorb_file(uint8_t *digest, const char *path, void *buffer)
{
	FILE *file = fopen(path, "rbe");
	size_t len_bytes;
	int err = 0;

	if (!file)
		return kvp_llama_fail(-errno, "cannot open %s: %s", path, strerror(errno));
	while (!err && (len_bytes = fread(buffer, 1, READ_BYTES, file)))
		err = absorb(digest, buffer, len_bytes);
	if (!err && ferror(file))
		err = kvp_llama_fail(-errno, "cannot read %s: %s", path, strerror(errno));
	fclose(file);
	return err;
}

/* The parts of a split model are PREFIX-00001-of-0000N.gguf and so on. 1 for any other name. */
static int count_parts(const char *path, char *prefix)
{
	const char *last = strrchr(path, '-');
	long count = last ? strtol(last + 1, NULL, 10) : 0;

	if (count < 2 || count > UINT16_MAX ||
	    llama_split_prefix(prefix, PATH_BYTES, path, 0, (int)count) <= 0)
		return 1;
	return (int)count;
}

int kvp_llama_digest(const char *path, uint8_t digest[KVP_LLAMA_DIGEST_BYTES])
{
	char prefix[PATH_BYTES], part[PATH_BYTES];
	int nr_parts = count_parts(path, prefix);
	void *buffer = malloc(READ_BYTES);
	int err;

	if (!buffer)
		return kvp_llama_fail(-ENOMEM, "no memory to read %s", path);
	memset(digest, 0, KVP_LLAMA_DIGEST_BYTES);
	err = absorb_file(digest, path, buffer);
	for (int i = 1; !err && i < nr_parts; i++) {
		llama_split_path(part, sizeof(part), prefix, i, nr_parts);
		err = absorb_file(digest, part, buffer);
	}
	free(buffer);
	return err;
}

/* Leaves the sample in sequence 0. One token at a time, which any n_batch allows. */
static int decode_sample(struct kvp_llama *cache)
{
	const struct llama_model *model = llama_get_model(cache->context);
	int32_t nr_ids = llama_vocab_n_tokens(llama_model_get_vocab(model));
	size_t previous_bytes = 0, len_bytes = 0;

	for (int32_t i = 1; i <= SAMPLE_TOKENS; i++) {
		llama_token token = nr_ids / (SAMPLE_TOKENS + 1) * i;
		int32_t result = llama_decode(cache->context, llama_batch_get_one(&token, 1));

		if (result)
			return kvp_llama_fail(-EIO, "llama_decode() of a sample gave %d", result);
		previous_bytes = len_bytes;
		len_bytes = llama_state_seq_get_size(cache->context, 0);
	}
	cache->token_bytes = len_bytes - previous_bytes;
	cache->fixed_bytes = len_bytes - SAMPLE_TOKENS * cache->token_bytes;
	return 0;
}

static int absorb_sample(struct kvp_llama *cache, uint8_t *digest)
{
	size_t len_bytes = kvp_llama_state_bytes(cache, SAMPLE_TOKENS);
	uint8_t *state = malloc(len_bytes);
	int err;

	if (!state)
		return kvp_llama_fail(-ENOMEM, "no memory for a state of %zu bytes", len_bytes);
	if (llama_state_seq_get_data(cache->context, state, len_bytes, 0) == len_bytes)
		err = absorb(digest, state, len_bytes);
	else
		err = kvp_llama_fail(-EIO, "llama.cpp could not save a sample's state");
	free(state);
	return err;
}

static int absorb_settings(struct kvp_llama *cache, const struct llama_context_params *params,
			   uint8_t *digest)
{
	const float rope[] = { params->rope_freq_base,	params->rope_freq_scale,
			       params->yarn_ext_factor, params->yarn_attn_factor,
			       params->yarn_beta_fast,	params->yarn_beta_slow };
	const int64_t choices[] = { params->rope_scaling_type,
				    params->yarn_orig_ctx,
				    params->flash_attn_type,
				    params->kv_unified,
				    params->type_k,
				    params->type_v,
				    llama_model_n_swa(llama_get_model(cache->context)),
				    llama_memory_can_shift(cache->memory) };
	int err = absorb(digest, rope, sizeof(rope));

	return err ? err : absorb(digest, choices, sizeof(choices));
}

int kvp_llama_identify(struct kvp_llama *cache, struct kvp_pager *pager,
		       const struct kvp_llama_options *options)
{
	struct kvp_namespace_desc desc = KVP_INIT(kvp_namespace_desc, .adapter = options->adapter,
						  .tenant = options->tenant, .salt = options->salt);
	kvp_llama_key digest = { 0 };
	char layout[256];
	int err = decode_sample(cache);

	if (!err)
		err = absorb_sample(cache, digest);
	llama_memory_clear(cache->memory, false);
	if (!err)
		err = absorb_settings(cache, options->params, digest);
	if (!err)
		err = absorb(digest, options->weights.data, options->weights.len_bytes);
	if (err)
		return err;
	while (cache->block_tokens > 1 &&
	       kvp_llama_state_bytes(cache, cache->block_tokens) > KVP_MAX_VALUE_BYTES)
		cache->block_tokens /= 2;
	snprintf(layout, sizeof(layout),
		 "llama.cpp sequence state %d, ggml %.64s %.64s, blocks of %u",
		 LLAMA_STATE_SEQ_VERSION, ggml_version(), ggml_commit(), cache->block_tokens);
	desc.weights = (struct kvp_bytes){ digest, sizeof(digest) };
	desc.layout = (struct kvp_bytes){ layout, strlen(layout) };
	return kvp_llama_check(kvp_namespace_open(pager, &desc, &cache->space));
}
