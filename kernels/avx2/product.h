/* product.h - the two products of attention, for each kind of side. */
#ifndef KVP_KERNELS_AVX2_PRODUCT_H
#define KVP_KERNELS_AVX2_PRODUCT_H

#include "kernels/avx2/vector.h"
#include "kernels/kernel.h"

#define GROUP_COLUMNS 16
#define LINE_BYTES 64

/* Every use has a constant @count, and must be unrolled to keep its arrays in registers. */
#define UNROLLED(i, count) _Pragma("GCC unroll 8") for (size_t i = 0; (i) < (count); (i)++)

/* Later pages are fetched exactly as fast as this one is read. */
struct kvp_prefetch {
	const char *streams[KVP_PREFETCH_STREAMS];
	size_t done_bytes; /* of each */
	size_t step_bytes; /* a line, or 0 if there is nothing to fetch */
};

/* The block's visible slots, widened to whole tiles. */
static inline size_t kvp_tiles_first(const struct kvp_block *block)
{
	return block->first_slot & -KVP_TILE_TOKENS;
}

static inline size_t kvp_tiles_end(const struct kvp_block *block)
{
	return (block->end_slot + KVP_TILE_TOKENS - 1) & -KVP_TILE_TOKENS;
}

/* A step of an update, compiled for each row count. */
typedef void kvp_step_fn(const struct kvp_block *block, struct kvp_prefetch *prefetch);
typedef kvp_step_fn *const kvp_steps[KVP_BLOCK_ROWS];

/* clang-format off */
#define DEFINE_STEP(step, variant, rows) \
	static void step##_##variant##_##rows(const struct kvp_block *block, \
					      struct kvp_prefetch *prefetch) \
	{ \
		/* A copy, which stays in registers. */ \
		struct kvp_prefetch local = *prefetch; \
		step(block, &local, variant, rows); \
		prefetch->done_bytes = local.done_bytes; \
	}
#define DEFINE_STEPS(step, variant) \
	DEFINE_STEP(step, variant, 1) DEFINE_STEP(step, variant, 2) DEFINE_STEP(step, variant, 3) \
	DEFINE_STEP(step, variant, 4) DEFINE_STEP(step, variant, 5) DEFINE_STEP(step, variant, 6)
#define LIST_STEPS(step, variant) \
	[variant] = { step##_##variant##_1, step##_##variant##_2, step##_##variant##_3, \
		      step##_##variant##_4, step##_##variant##_5, step##_##variant##_6 },
/* Defines @table[variant][rows - 1] from the template @step. */
#define DEFINE_TABLE(table, step, a, b, c) \
	DEFINE_STEPS(step, a) DEFINE_STEPS(step, b) DEFINE_STEPS(step, c) \
	const kvp_steps table[] = { LIST_STEPS(step, a) LIST_STEPS(step, b) LIST_STEPS(step, c) }
/* clang-format on */

/*
 * Scoring puts the logits of whole tiles in the block's weights. Gathering adds
 * the weighted values to its state. Floats go by type, and codes by code.
 */
extern const kvp_steps kvp_avx2_score_floats[], kvp_avx2_score_codes[];
extern const kvp_steps kvp_avx2_gather_floats[], kvp_avx2_gather_codes[];
extern const kvp_steps kvp_avx2_gather_around_holes[];

void kvp_avx2_prepare(const struct kvp_codec *page, const float *query,
		      struct kvp_coded_query *out);

kvp_convert_fn kvp_avx2_convert;

#endif
