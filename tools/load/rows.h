/*
 * rows.h - arithmetic on one head's row of floats.
 *
 * Rows are KVP_MAX_HEAD_DIM long and padded with zeros, so loops run in whole vectors.
 */
#ifndef KVP_TOOLS_LOAD_ROWS_H
#define KVP_TOOLS_LOAD_ROWS_H

#include <math.h>

#include "base/half.h"
#include "pager/kvpager.h"

#define KVP_ROW_LANES 16

struct kvp_row {
	float at[KVP_MAX_HEAD_DIM];
};

static inline float kvp_row_dot(const struct kvp_row *a, const struct kvp_row *b, size_t dim)
{
	float lanes[KVP_ROW_LANES] = { 0 };

	for (size_t i = 0; i < dim; i += KVP_ROW_LANES) {
#pragma GCC unroll 16
		for (size_t j = 0; j < KVP_ROW_LANES; j++)
			lanes[j] += a->at[i + j] * b->at[i + j];
	}
#pragma GCC unroll 4
	for (size_t half = KVP_ROW_LANES / 2; half; half /= 2) {
#pragma GCC unroll 8
		for (size_t j = 0; j < half; j++)
			lanes[j] += lanes[j + half];
	}
	return lanes[0];
}

static inline float kvp_row_norm(const struct kvp_row *row, size_t dim)
{
	return sqrtf(kvp_row_dot(row, row, dim));
}

/* @row = @scale * @row + @weight * @other. */
static inline void kvp_row_mix(struct kvp_row *restrict row, float scale,
			       const struct kvp_row *restrict other, float weight, size_t dim)
{
	for (size_t i = 0; i < dim; i += KVP_ROW_LANES)
		for (size_t j = 0; j < KVP_ROW_LANES; j++)
			row->at[i + j] = scale * row->at[i + j] + weight * other->at[i + j];
}

static inline void kvp_row_set_norm(struct kvp_row *row, float norm, size_t dim)
{
	float scale = norm / kvp_row_norm(row, dim);

	for (size_t i = 0; i < dim; i++)
		row->at[i] *= scale;
}

/* To numbers that f32, f16 and bf16 all hold exactly, so that no conversion changes them. */
static inline void kvp_row_round(struct kvp_row *row, size_t dim)
{
	for (size_t i = 0; i < dim; i += KVP_ROW_LANES) {
		for (size_t j = 0; j < KVP_ROW_LANES; j++) {
			uint32_t bits = (kvp_float_bits(row->at[i + j]) + 0x8000) & 0xffff0000;
			int is_normal = (int32_t)(bits & 0x7fffffff) >= (127 - 14) << 23;

			row->at[i + j] = kvp_float_from_bits(kvp_choose(is_normal, bits, 0));
		}
	}
}

#endif
