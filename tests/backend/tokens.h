/* tokens.h - seeded tokens, and pages of any format that hold them. */
#ifndef KVP_TESTS_BACKEND_TOKENS_H
#define KVP_TESTS_BACKEND_TOKENS_H

#include "tests/backend/target.h"

#define NR_TYPES 3
#define NR_SCHEMES 3
/* The types, and every pair of codes under every scheme. */
#define NR_FORMATS (NR_TYPES + (KVP_NR_CODES * KVP_NR_CODES - 1) * NR_SCHEMES)

#define PICK(state, ...) \
	((const uint32_t[]){ __VA_ARGS__ })[kvp_random_below( \
		state, ARRAY_SIZE(((const uint32_t[]){ __VA_ARGS__ })))]

float *random_floats(uint64_t *state, size_t count, float amplitude, enum kvp_format format);
float random_gaussian(uint64_t *state);

/* Of any dimensions, though mostly those of real models. */
struct kvp_layout random_layout(uint64_t *state);

static inline enum kvp_format random_type(uint64_t *state)
{
	return KVP_FORMAT_F32 + kvp_random_below(state, NR_TYPES);
}

uint8_t random_format(uint64_t *state);
uint8_t nth_format(uint32_t index);

struct format_name {
	char text[40];
};

const char *type_name(enum kvp_format type);
struct format_name format_name(uint8_t format);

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
void scales_free(struct kvp_scales *scales);

/* All zeros, and not a byte longer than it must be. */
struct kvp_coded_page page_make(const struct kvp_layout *layout, uint8_t format,
				const struct kvp_scales *scales);

/* Moves between pages in the test's own memory. */
typedef void move_fn(const struct kvp_layout *layout, const struct kvp_move *moves,
		     uint32_t nr_moves);
move_fn move_on_cpu, move_on_target;

/* Both take every slot. @errors is optional. */
struct kvp_coded_page tokens_encode(move_fn *mover, const struct tokens *tokens, uint8_t format,
				    const struct kvp_scales *scales,
				    struct kvp_coding_error *errors);
struct tokens tokens_decode(move_fn *mover, struct kvp_layout layout, struct kvp_coded_page page);

/* The sum of squared differences. */
double distance(const float *a, const float *b, size_t count);

#endif
