/* script.c - the tokens that a sequence will be fed, all known beforehand. */
#include "tests/policy/script.h"

#include <math.h>

#define PULL_CHANNEL 0

static struct script *allocate(uint32_t nr_layers, uint32_t nr_tokens)
{
	struct script *script = test_alloc(0, sizeof(*script));

	require(nr_tokens <= MAX_TOKENS);
	script->nr_layers = nr_layers;
	script->nr_tokens = nr_tokens;
	script->ids = test_alloc(nr_tokens, sizeof(*script->ids));
	for (uint32_t layer = 0; layer < nr_layers; layer++)
		script->layers[layer] = test_alloc(nr_tokens, sizeof(struct script_token));
	return script;
}

struct script *script_create(uint32_t nr_layers, uint32_t nr_tokens, uint64_t seed)
{
	struct script *script = allocate(nr_layers, nr_tokens);

	script_rewrite(script, 0, seed);
	return script;
}

struct script *script_copy(const struct script *script)
{
	struct script *copy = allocate(script->nr_layers, script->nr_tokens);

	memcpy(copy->ids, script->ids, script->nr_tokens * sizeof(*script->ids));
	for (uint32_t layer = 0; layer < script->nr_layers; layer++)
		memcpy(copy->layers[layer], script->layers[layer],
		       script->nr_tokens * sizeof(struct script_token));
	return copy;
}

void script_free(struct script *script)
{
	for (uint32_t layer = 0; layer < script->nr_layers; layer++)
		free(script->layers[layer]);
	free(script->ids);
	free(script);
}

/* Multiples of 1/128 within 1 of zero, which have the eight bits that bf16 holds. */
static void fill(float *row, uint64_t *rng)
{
	for (uint32_t i = 0; i < DIM; i += 8) {
		uint64_t bytes = kvp_random(rng);

		for (uint32_t j = 0; j < 8; j++, bytes >>= 8)
			row[i + j] = (float)(int8_t)bytes / 128;
	}
}

static void write_token(struct script_token *token, uint64_t *rng)
{
	for (uint32_t head = 0; head < KV_HEADS; head++) {
		fill(token->keys[head], rng);
		fill(token->values[head], rng);
	}
	for (uint32_t head = 0; head < Q_HEADS; head++) {
		fill(token->queries[head], rng);
		for (uint32_t i = 0; i < DIM; i++)
			token->queries[head][i] *= 2;
		token->queries[head][PULL_CHANNEL] = head < GROUP ? 3 : 12;
	}
}

void script_rewrite(struct script *script, uint32_t first, uint64_t seed)
{
	uint64_t rng = kvp_mix64(seed);

	for (uint32_t at = first; at < script->nr_tokens; at++) {
		if (!at)
			script->ids[at] = KVP_TOKEN_SPECIAL;
		else
			script->ids[at] = kvp_random_below(&rng, 10) ? KVP_TOKEN_ORDINARY :
								       KVP_TOKEN_PUNCTUATION;
		for (uint32_t layer = 0; layer < script->nr_layers; layer++)
			write_token(&script->layers[layer][at], &rng);
	}
}

void script_rotate(const struct kvp_layer_desc *layer, float *row, int64_t position)
{
	for (uint32_t i = 0; i < layer->nr_rope_pairs; i++) {
		float *x = row + (layer->rope_interleaved ? 2 * i : i);
		float *y = x + (layer->rope_interleaved ? 1 : layer->nr_rope_pairs);
		double angle = (double)layer->rope_frequencies[i] * (double)position;
		double turned = *x * cos(angle) - *y * sin(angle);

		*y = (float)(*x * sin(angle) + *y * cos(angle));
		*x = (float)turned;
	}
}
