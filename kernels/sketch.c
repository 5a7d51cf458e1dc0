/* sketch.c - make sketches of keys, and ready queries for them. */
#include "kernels/sketch.h"

#include <math.h>

#include "kernels/floats.h"

/* A Gaussian's variance about its sign times its mean magnitude, by that magnitude's square. */
#define RESIDUAL_VARIANCE ((float)M_PI_2 - 1)

static uint8_t size_code(float size)
{
	uint32_t bits = kvp_float_bits(size) & INT32_MAX;

	return kvp_min(kvp_excess(bits + (1u << (KVP_SIZE_SHIFT - 1)), KVP_SIZE_BIAS) >>
			       KVP_SIZE_SHIFT,
		       UINT8_MAX);
}

/* Gathers the lowest bits of eight bytes. */
static uint8_t pack_bits(const uint8_t *bits)
{
	uint64_t word = 0;

	for (int i = 0; i < 8; i++)
		word |= (uint64_t)bits[i] << 8 * i;
	return word * UINT64_C(0x0102040810204080) >> 56;
}

KVP_WIDE_LOOPS static void sketch_tokens(const struct kvp_coding_ops *coding,
					 const struct kvp_layout *layout,
					 const struct kvp_channels *channels, const float *keys,
					 uint8_t *out)
{
	const size_t dim = layout->key_dim, nr_columns = kvp_sketch_columns(layout);
	float key[KVP_LAYOUT_MAX_DIM];
	uint8_t signs[KVP_LAYOUT_MAX_DIM] = { 0 };

	for (size_t token = 0; token < layout->page_tokens; token++, keys += dim) {
		size_t slot = token % KVP_TILE_TOKENS;
		uint8_t *at = out + (token - slot) * (nr_columns + 1) + slot;

		for (size_t c = 0; c < dim; c++)
			key[c] = (keys[c] - channels->key_offset[c]) / channels->key_scale[c];
		coding->rotate(key, dim);
		for (size_t c = 0; c < dim; c++) {
			signs[c] = key[c] > 0;
			key[c] = fabsf(key[c]);
		}
		for (size_t column = 0; column < nr_columns; column++)
			at[column * KVP_TILE_TOKENS] = pack_bits(signs + 8 * column);
		at[nr_columns * KVP_TILE_TOKENS] = size_code(kvp_floats_sum(key, dim) / (float)dim);
	}
}

void kvp_sketch_page(const struct kvp_coding_ops *coding, const struct kvp_layout *layout,
		     const struct kvp_channels *channels, const float *keys, uint8_t *out)
{
	sketch_tokens(coding, layout, channels, keys, out);
}

static float reach_of(const float *four)
{
	return fabsf(four[0]) + fabsf(four[1]) + fabsf(four[2]) + fabsf(four[3]);
}

KVP_WIDE_LOOPS static void fill_tables(const struct kvp_coding_ops *coding,
				       const struct kvp_layout *layout,
				       const struct kvp_channels *channels, const float *query,
				       struct kvp_sketch_query *out)
{
	static const float signs[4][16] = {
		{ -1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1 },
		{ -1, -1, 1, 1, -1, -1, 1, 1, -1, -1, 1, 1, -1, -1, 1, 1 },
		{ -1, -1, -1, -1, 1, 1, 1, 1, -1, -1, -1, -1, 1, 1, 1, 1 },
		{ -1, -1, -1, -1, -1, -1, -1, -1, 1, 1, 1, 1, 1, 1, 1, 1 },
	};
	const size_t dim = layout->key_dim, nr_nibbles = 2 * (size_t)kvp_sketch_columns(layout);
	float turned[KVP_LAYOUT_MAX_DIM] = { 0 }, reaches[2] = { 0 }, per_unit;

	for (size_t c = 0; c < dim; c++)
		turned[c] = query[c] * channels->key_scale[c];
	coding->rotate(turned, dim);
	out->spread = (float)M_LN2 / 4 * RESIDUAL_VARIANCE * kvp_floats_dot(turned, turned, dim);
	for (size_t nibble = 0; nibble < nr_nibbles; nibble++)
		reaches[nibble / 2 % 2] += reach_of(turned + 4 * nibble);
	/* Rounding adds up to half a step to each entry. */
	out->unit = 2 * fmaxf(reaches[0], reaches[1]) / (UINT8_MAX - (float)nr_nibbles / 4);
	out->bias = -(reaches[0] + reaches[1]);
	per_unit = isnormal(out->unit) ? 1 / out->unit : 0;
	if (!isnormal(out->unit) || !isfinite(out->bias))
		memset(turned, 0, sizeof(turned));
	for (size_t nibble = 0; nibble < nr_nibbles; nibble++) {
		const float *four = turned + 4 * nibble;
		const float a = four[0], b = four[1], c = four[2], d = four[3],
			    reach = reach_of(four);
		uint8_t *entries = out->entries[nibble % 2][nibble / 2];

		for (size_t i = 0; i < 16; i++)
			// NOLINTNEXTLINE(bugprone-incorrect-roundings): it is never negative
			entries[i] = (int32_t)((reach + a * signs[0][i] + b * signs[1][i] +
						c * signs[2][i] + d * signs[3][i]) *
						       per_unit +
					       0.5f);
	}
}

void kvp_sketch_prepare(const struct kvp_coding_ops *coding, const struct kvp_layout *layout,
			const struct kvp_channels *channels, const float *query,
			struct kvp_sketch_query *out)
{
	fill_tables(coding, layout, channels, query, out);
}
