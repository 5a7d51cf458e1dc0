/* transpose.h - between a tile of f32 keys and the rows of its tokens. */
#ifndef KVP_KERNELS_TRANSPOSE_H
#define KVP_KERNELS_TRANSPOSE_H

#include "kernels/page.h"

#ifdef __SSE__
#include <xmmintrin.h>
#endif

/* Four rows of four. Pitches count elements. Any bits survive. */
static inline void kvp_transpose_square(float *to, int64_t to_pitch, const float *from,
					int64_t from_pitch)
{
#ifdef __SSE__
	__m128 rows[4];

	for (int64_t i = 0; i < 4; i++)
		rows[i] = _mm_loadu_ps(from + i * from_pitch);
	_MM_TRANSPOSE4_PS(rows[0], rows[1], rows[2], rows[3]);
	for (int64_t i = 0; i < 4; i++)
		_mm_storeu_ps(to + i * to_pitch, rows[i]);
#else
	for (int64_t i = 0; i < 4; i++)
		for (int64_t k = 0; k < 4; k++)
			memcpy(to + i * to_pitch + k, from + k * from_pitch + i, sizeof(float));
#endif
}

/* @tile is [@dim][16], and @rows are [16][@pitch]. */
static inline void kvp_tile_from_rows(float *tile, const float *rows, int64_t pitch, size_t dim)
{
	for (int64_t t = 0; t < KVP_TILE_TOKENS; t += 4)
		for (size_t c = 0; c + 4 <= dim; c += 4)
			kvp_transpose_square(tile + c * KVP_TILE_TOKENS + t, KVP_TILE_TOKENS,
					     rows + t * pitch + c, pitch);
	for (size_t c = dim & -4ul; c < dim; c++)
		for (int64_t t = 0; t < KVP_TILE_TOKENS; t++)
			memcpy(tile + c * KVP_TILE_TOKENS + t, rows + t * pitch + c, sizeof(float));
}

static inline void kvp_tile_to_rows(float *rows, int64_t pitch, const float *tile, size_t dim)
{
	for (int64_t t = 0; t < KVP_TILE_TOKENS; t += 4)
		for (size_t c = 0; c + 4 <= dim; c += 4)
			kvp_transpose_square(rows + t * pitch + c, pitch,
					     tile + c * KVP_TILE_TOKENS + t, KVP_TILE_TOKENS);
	for (size_t c = dim & -4ul; c < dim; c++)
		for (int64_t t = 0; t < KVP_TILE_TOKENS; t++)
			memcpy(rows + t * pitch + c, tile + c * KVP_TILE_TOKENS + t, sizeof(float));
}

#endif
