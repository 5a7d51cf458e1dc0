/* decoder.h - sequences of random KV with 32/8/128 heads, attended to in rotation. */
#ifndef KVP_TOOLS_BENCH_DECODER_H
#define KVP_TOOLS_BENCH_DECODER_H

#include "pager/kvpager.h"

#define KVP_DECODER_Q_HEADS 32
#define KVP_DECODER_KV_HEADS 8
#define KVP_DECODER_DIM 128
#define KVP_DECODER_TOKEN_BYTES (2 * KVP_DECODER_KV_HEADS * KVP_DECODER_DIM * sizeof(uint16_t))

struct kvp_decoder {
	struct kvp_pager *pager;
	struct kvp_seq **seqs;
	uint32_t nr_seqs;
	uint32_t nr_tokens;
	uint32_t next_seq;
	float *mass; /* room for either kind */
	uint16_t queries[KVP_DECODER_Q_HEADS * KVP_DECODER_DIM];
	uint16_t output[KVP_DECODER_Q_HEADS * KVP_DECODER_DIM];
};

/* As many sequences of @nr_tokens as make up @total_bytes. Close it even after an error. */
int kvp_decoder_open(struct kvp_decoder *decoder, const struct kvp_config *config,
		     enum kvp_dtype dtype, uint32_t nr_tokens, uint64_t total_bytes);
void kvp_decoder_close(struct kvp_decoder *decoder);

enum kvp_decoder_mass {
	KVP_MASS_NONE,
	KVP_MASS_PAGES,
	KVP_MASS_TOKENS,
};

/* Decodes one token on each of the next sequences, until @least_bytes of KV, or all, are read. */
int kvp_decoder_run(struct kvp_decoder *decoder, uint32_t nr_threads, enum kvp_decoder_mass mass,
		    uint64_t least_bytes, uint64_t *bytes, uint64_t *elapsed_ns);

#endif
