/* decoder.h - sequences of random KV with 32/8/128 heads, attended to in rotation. */
#ifndef KVP_TOOLS_BENCH_DECODER_H
#define KVP_TOOLS_BENCH_DECODER_H

#include <stddef.h>

#include "pager/kvpager.h"
#include "tools/accel.h"

#define KVP_DECODER_Q_HEADS 32
#define KVP_DECODER_KV_HEADS 8
#define KVP_DECODER_DIM 128
#define KVP_DECODER_MAX_BATCH 32
#define KVP_DECODER_QUERY_BYTES (KVP_DECODER_Q_HEADS * KVP_DECODER_DIM * sizeof(uint16_t))
#define KVP_DECODER_TOKEN_BYTES (2 * KVP_DECODER_KV_HEADS * KVP_DECODER_DIM * sizeof(uint16_t))

struct kvp_decoder_spec {
	enum kvp_dtype dtype; /* of 16 bits */
	const char *policy; /* NULL: "exact" */
	uint32_t nr_layers;
	uint32_t nr_tokens;
	uint64_t total_bytes; /* before any compression; it sets the number of sequences */
	uint64_t (*clock_ns)(void); /* for kvp_decoder_run() */
	struct kvp_accel *gpu; /* NULL: the tensors are in host memory */
};

struct kvp_decoder {
	struct kvp_decoder_spec spec;
	struct kvp_pager *pager;
	struct kvp_model *model;
	struct kvp_seq **seqs;
	uint32_t nr_seqs;
	uint32_t next_seq;
	uint16_t *noise; /* every key, value and query is a window of it */
	uint64_t state;
	float *mass; /* room for either kind */
	uint16_t *output;
	struct kvp_attend_item latest; /* of kvp_decoder_run() */
	void *device_noise;
	void *device_output;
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

/* Frees sequence @index and fills another in its place. */
int kvp_decoder_renew(struct kvp_decoder *decoder, uint32_t index);

/*
 * A whole step of a batch. A longer one than a token must be alone, and attends only with
 * a few queries that the policy wants.
 */
int kvp_decoder_step(struct kvp_decoder *decoder, struct kvp_seq **batch, uint32_t count,
		     uint32_t nr_tokens);

/* One query's attention for each of a batch in every layer, outside a step. */
int kvp_decoder_look(struct kvp_decoder *decoder, struct kvp_seq **batch, uint32_t count);

enum kvp_decoder_mass {
	KVP_MASS_NONE,
	KVP_MASS_PAGES,
	KVP_MASS_TOKENS,
};

/* Attends in layer 0 of the next sequences, until @least_bytes of dense KV, or all, are read. */
int kvp_decoder_run(struct kvp_decoder *decoder, uint32_t nr_threads, enum kvp_decoder_mass mass,
		    uint64_t least_bytes, uint64_t *bytes, uint64_t *elapsed_ns);

/* -EIO unless the latest output of that, on the CPU, is right for what its sequence holds. */
int kvp_decoder_check(const struct kvp_decoder *decoder);

#endif
