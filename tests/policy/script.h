/*
 * script.h - the tokens that a sequence will be fed, all known beforehand.
 *
 * Attention is uneven: each key has a pull, which each KV head follows to another
 * degree. A test may rewrite any row before it is fed.
 */
#ifndef KVP_TESTS_POLICY_SCRIPT_H
#define KVP_TESTS_POLICY_SCRIPT_H

#include "tests/support/rig.h"

/* The shape of the rig's default model, with as many layers as a test likes. */
#define Q_HEADS 4
#define KV_HEADS 2
#define GROUP (Q_HEADS / KV_HEADS)
#define DIM 32
#define PAGE_TOKENS 32
#define MAX_TOKENS 2048

struct script_token {
	float queries[Q_HEADS][DIM];
	float keys[KV_HEADS][DIM];
	float values[KV_HEADS][DIM];
};

struct script {
	uint32_t nr_layers;
	uint32_t nr_tokens;
	int32_t *ids; /* each is its own enum kvp_token_class */
	struct script_token *layers[RIG_MAX_LAYERS]; /* [nr_tokens] */
};

/* Keys and values are exact in both 16-bit types. */
struct script *script_create(uint32_t nr_layers, uint32_t nr_tokens, uint64_t seed);
struct script *script_copy(const struct script *script);
void script_free(struct script *script);

/* Replaces the tokens from @first on. */
void script_rewrite(struct script *script, uint32_t first, uint64_t seed);

/* Applies the layer's RoPE for @position to a key or a query. Its negative takes that off. */
void script_rotate(const struct kvp_layer_desc *layer, float *row, int64_t position);

#endif
