/* decoder.h - sequences of random KV with 32/8/128 heads, attended to in rotation. */
#ifndef KVP_TOOLS_BENCH_DECODER_H
#define KVP_TOOLS_BENCH_DECODER_H

#include <stddef.h>

#include "pager/kvpager.h"

#define KVP_DECODER_Q_HEADS 32
#define KVP_DECODER_KV_HEADS 8
#define KVP_DECODER_DIM 128
#define KVP_DECODER_TOKEN_BYTES (2 * KVP_DECODER_KV_HEADS * KVP_DECODER_DIM * sizeof(uint16_t))

struct kvp_decoder_spec {
	enum kvp_dtype dtype; /* of 16 bits */
	const char *policy; /* NULL: "exact" */
	uint32_t nr_layers;
	uint32_t nr_tokens;
	uint64_t total_bytes; /* before any compression; it sets the number of sequences */
	uint64_t (*clock_ns)(void); /* for kvp_decoder_run() */
};

struct kvp_decoder {
	struct kvp_decoder_spec spec;
	struct kvp_pager *pager;
	struct kvp_seq **seqs;
	uint32_t nr_seqs;
	uint32_t next_seq;
	uint16_t *noise; /* every key, value and query is a window of it */
	uint64_t state;
	float *mass; /* room for either kind */
	uint16_t *output;
};

/* Of one sequence's prompt, dense. */
static inline uint64_t kvp_decoder_seq_bytes(const struct kvp_decoder *decoder)
{
	return KVP_DECODER_TOKEN_BYTES * decoder->spec.nr_tokens * decoder->spec.nr_layers;
}

/* Unit variance, so that logits spread as they do for normalized queries and keys. */
void kvp_decoder_noise(void *to, enum kvp_dtype dtype, size_t count, uint64_t *state);

/* Close it even after an error. */
int kvp_decoder_open(struct kvp_decoder *decoder, const struct kvp_config *config,
		     const struct kvp_decoder_spec *spec);
void kvp_decoder_close(struct kvp_decoder *decoder);

/* A whole step. A longer one than a token attends only with a few queries that the policy wants. */
int kvp_decoder_step(struct kvp_decoder *decoder, struct kvp_seq *seq, uint32_t nr_tokens);

/* One query's attention in every layer, outside a step. */
int kvp_decoder_look(struct kvp_decoder *decoder, struct kvp_seq *seq);

enum kvp_decoder_mass {
	KVP_MASS_NONE,
	KVP_MASS_PAGES,
	KVP_MASS_TOKENS,
};

/* Attends in layer 0 of the next sequences, until @least_bytes of dense KV, or all, are read. */
int kvp_decoder_run(struct kvp_decoder *decoder, uint32_t nr_threads, enum kvp_decoder_mass mass,
		    uint64_t least_bytes, uint64_t *bytes, uint64_t *elapsed_ns);

#endif
