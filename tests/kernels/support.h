/* support.h - what the kernels' suites share. */
#ifndef KVP_TESTS_KERNELS_SUPPORT_H
#define KVP_TESTS_KERNELS_SUPPORT_H

#include "kernels/attention.h"
#include "kernels/kernel.h"
#include "tests/support/test.h"

#define PICK(state, ...) \
	((const uint32_t[]){ __VA_ARGS__ })[kvp_random_below( \
		state, ARRAY_SIZE(((const uint32_t[]){ __VA_ARGS__ })))]

extern const struct kvp_kernel *kernel_under_test;

/* Gives @add_tests a case for each kernel that this CPU runs. It adds @nr_tests. */
Suite *suite_for_each_kernel(const char *name, void (*add_tests)(TCase *tcase), int nr_tests);

float *random_floats(uint64_t *state, size_t count, float amplitude, enum kvp_format format);
float random_gaussian(uint64_t *state);

/* Of any dimensions, though mostly those of real models. */
struct kvp_layout random_layout(uint64_t *state);

/* Runs @table's unit on dirty scratch, in pieces of 1 to @max_pages pages. */
void solve_in_pieces(const struct kvp_attn *attn, const struct kvp_attn_piece *table,
		     uint32_t nr_threads, uint32_t max_pages, uint64_t *state);

/* A page's worth of tokens, [page_tokens][dim]. */
struct tokens {
	struct kvp_layout layout;
	float *keys;
	float *values;
};

struct tokens tokens_make(struct kvp_layout layout);
/* Gaussian, with an offset and a spread for each channel. */
struct tokens tokens_random(struct kvp_layout layout, uint64_t *state);
void tokens_free(struct tokens *tokens);

struct kvp_scales *tokens_fit(const struct tokens *tokens, enum kvp_scheme scheme,
			      const float *query_power);

/* All zeros, and not a byte longer than it must be. */
struct kvp_coded_page page_make(const struct kvp_layout *layout, uint8_t format,
				const struct kvp_scales *scales);

/* Both take every slot. @errors is optional. */
struct kvp_coded_page tokens_encode(const struct tokens *tokens, uint8_t format,
				    const struct kvp_scales *scales,
				    struct kvp_coding_error *errors);
struct tokens tokens_decode(struct kvp_layout layout, struct kvp_coded_page page);

#endif
