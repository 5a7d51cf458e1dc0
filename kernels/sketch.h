/*
 * sketch.h - a bit for each channel of a key, from which a query's attention is estimated.
 *
 * A key is centred, scaled and rotated as under KVP_SCHEME_ROTATED. Its sketch is the sign of
 * each channel and the channels' mean magnitude, its size. A tile of 16 tokens is
 *
 *	[nr_columns][16]	bit i of column j is set if channel 8j + i is positive
 *	[16]			sizes, on a scale of 16 steps to an octave
 *
 * What the signs leave out is noise in the logit, and noise raises the mean of an exponential.
 * A token's high weight allows for that in full, or the large keys that matter most would be
 * missed. Most tokens are far below that mean, so its low weight allows for half.
 */
#ifndef KVP_KERNELS_SKETCH_H
#define KVP_KERNELS_SKETCH_H

#include "base/half.h"
#include "base/util.h"
#include "kernels/coding.h"
#include "kernels/quant.h"

#define KVP_SKETCH_ROWS 4
#define KVP_SIZE_SHIFT 19
#define KVP_SIZE_BIAS ((127u - 8) << 23)
/* A token's estimate is within 2 to the power of this, either way. Sums then stay finite. */
#define KVP_ESTIMATE_OCTAVES 50.0f

/* Even, so that two fill a vector. */
static inline uint32_t kvp_sketch_columns(const struct kvp_layout *layout)
{
	return 2 * kvp_div_up(layout->key_dim, 16);
}

/* Of one page. */
static inline size_t kvp_sketch_bytes(const struct kvp_layout *layout)
{
	return (size_t)layout->page_tokens * (kvp_sketch_columns(layout) + 1);
}

static inline float kvp_sketch_size(uint8_t code)
{
	return kvp_float_from_bits(((uint32_t)code << KVP_SIZE_SHIFT) + KVP_SIZE_BIAS);
}

/* Of a page's @keys, [page_tokens][key_dim]. One that is not finite gets the largest size. */
void kvp_sketch_page(const struct kvp_coding_ops *coding, const struct kvp_layout *layout,
		     const struct kvp_channels *channels, const float *keys, uint8_t *out);

/*
 * One row's query against one block of scales. With sum over the columns of the entries that
 * their two nibbles select, the logit is base + size * (unit * sum + bias). The low weight adds
 * size^2 * spread to that, and the high one twice as much.
 * The entries of the even columns add up to less than 256, and so do those of the odd ones.
 */
struct kvp_sketch_query {
	_Alignas(32) uint8_t entries[2][KVP_LAYOUT_MAX_DIM / 8][16];
	float unit;
	float bias;
	float spread;

	/* The caller's. */
	float base; /* the logit of the keys' centre */
	float reference; /* the logit whose weight is 1 */
};

/* @query is scaled, so that logits are in base 2. */
void kvp_sketch_prepare(const struct kvp_coding_ops *coding, const struct kvp_layout *layout,
			const struct kvp_channels *channels, const float *query,
			struct kvp_sketch_query *out);

/* Consecutive pages that have the same scales, and up to KVP_SKETCH_ROWS rows. */
struct kvp_estimate {
	const struct kvp_layout *layout;
	const uint8_t *sketches;
	const uint16_t *masks; /* for each tile, a bit for each token to leave out */
	uint32_t nr_pages;
	uint32_t nr_rows;
	const struct kvp_sketch_query *queries;
	float softcap; /* in base 2; 0: none */
	float *masses; /* output [nr_rows][pitch]: the sum of each page's low weights, */
	float *energies; /* and that of the squares of its high ones */
	size_t pitch;
};

void kvp_scalar_estimate(const struct kvp_estimate *estimate);
void kvp_avx2_estimate(const struct kvp_estimate *estimate);

#endif
