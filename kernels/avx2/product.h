/* product.h - the two products of attention, for each kind of side. */
#ifndef KVP_KERNELS_AVX2_PRODUCT_H
#define KVP_KERNELS_AVX2_PRODUCT_H

#include "kernels/avx2/vector.h"
#include "kernels/kernel.h"

#define GROUP_COLUMNS 16
#define LINE_BYTES 64

/* Every use has a constant @count, and must be unrolled to keep its arrays in registers. */
#define UNROLLED(i, count) KVP_UNROLL for (size_t i = 0; (i) < (count); (i)++)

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

static inline struct kvp_prefetch kvp_prefetch_resume(const struct kvp_block *block,
						      size_t done_bytes)
{
	struct kvp_prefetch prefetch = { .done_bytes = done_bytes,
					 .step_bytes = block->ahead ? LINE_BYTES : 0 };

	UNROLLED(stream, KVP_PREFETCH_STREAMS)
		prefetch.streams[stream] =
			block->ahead ? block->ahead[stream].start : block->page.sides->keys.data;
	return prefetch;
}

/* A step of an update, compiled for each row count. Returns how far prefetching has got. */
typedef size_t kvp_step_fn(const struct kvp_block *block, size_t done_bytes);
typedef kvp_step_fn *const kvp_steps[KVP_BLOCK_ROWS];

/* clang-format off */
#define DEFINE_STEP(step, variant, rows) \
	static size_t step##_##variant##_##rows(const struct kvp_block *block, size_t done_bytes) \
	{ \
		struct kvp_prefetch prefetch = kvp_prefetch_resume(block, done_bytes); \
		step(block, &prefetch, variant, rows); \
		return prefetch.done_bytes; \
	}
#define LIST_STEP(step, variant, rows) [variant][(rows) - 1] = step##_##variant##_##rows,

#define CODED_ROWS(X, step, variant) \
	X(step, variant, 1) X(step, variant, 2) X(step, variant, 3) X(step, variant, 4)
#define FLOAT_ROWS(X, step, variant) \
	CODED_ROWS(X, step, variant) X(step, variant, 5) X(step, variant, 6)
#define EACH_CODE(X, step) CODED_ROWS(X, step, KVP_CODE_INT8) \
	CODED_ROWS(X, step, KVP_CODE_INT4) CODED_ROWS(X, step, KVP_CODE_INT2)
#define EACH_FLOAT(X, step) FLOAT_ROWS(X, step, KVP_FORMAT_F32) \
	FLOAT_ROWS(X, step, KVP_FORMAT_F16) FLOAT_ROWS(X, step, KVP_FORMAT_BF16)

/* Defines @table[variant][rows - 1] from the template @step. @EACH is one of the two above. */
#define DEFINE_TABLE(table, step, EACH) \
	EACH(DEFINE_STEP, step) const kvp_steps table[] = { EACH(LIST_STEP, step) }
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

#endif
