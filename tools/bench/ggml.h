/*
 * ggml.h - ggml's attention as a contender, in the decoder's shape.
 *
 * The library is loaded at run time, so nothing else depends on it.
 */
#ifndef KVP_TOOLS_BENCH_GGML_H
#define KVP_TOOLS_BENCH_GGML_H

#include <stdbool.h>
#include <stdint.h>

/* ggml's own numbers, which its file format fixes. */
enum kvp_ggml_type {
	KVP_GGML_F32 = 0,
	KVP_GGML_F16 = 1,
	KVP_GGML_Q4_0 = 2,
	KVP_GGML_Q8_0 = 8,
	KVP_GGML_BF16 = 30,
};

struct kvp_ggml_spec {
	enum kvp_ggml_type type;
	bool by_matmul; /* two products around a softmax, and not flash attention */
	uint32_t nr_tokens;
	uint32_t nr_threads;
	uint64_t total_bytes; /* it sets the number of sequences */
	uint64_t (*clock_ns)(void);
};

#define KVP_NEEDS_GGML "it needs --ggml"

struct kvp_ggml;

/* Loads libggml-cpu.so from @dir. Refuses a build that does not use this CPU's AVX2. */
int kvp_ggml_open(const char *dir, const struct kvp_ggml_spec *spec, struct kvp_ggml **out);
void kvp_ggml_close(struct kvp_ggml *ggml);

/* A contender's burst(): decodes one token of the next sequence. */
int kvp_ggml_burst(void *ggml, uint64_t *bytes, uint64_t *elapsed_ns);

#endif
