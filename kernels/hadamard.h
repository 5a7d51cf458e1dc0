/*
 * hadamard.h - the orthonormal Walsh-Hadamard transform, which is its own inverse.
 *
 * A length that is no power of two is cut along its binary digits: 80 is 64 + 16.
 */
#ifndef KVP_KERNELS_HADAMARD_H
#define KVP_KERNELS_HADAMARD_H

#include <math.h>

#include "kernels/floats.h"

/* Two stages in one pass: those that pair elements @distance and 2 * @distance apart. */
KVP_TEMPLATE void kvp_butterflies(float *values, size_t count, size_t distance)
{
	for (float *at = values; at < values + count; at += 4 * distance) {
		for (size_t i = 0; i < distance; i++) {
			float a = at[i], b = at[i + distance];
			float c = at[i + 2 * distance], d = at[i + 3 * distance];

			at[i] = 0.5f * ((a + b) + (c + d));
			at[i + distance] = 0.5f * ((a - b) + (c - d));
			at[i + 2 * distance] = 0.5f * ((a + b) - (c + d));
			at[i + 3 * distance] = 0.5f * ((a - b) - (c - d));
		}
	}
}

static inline void kvp_last_butterflies(float *restrict low, float *restrict high, size_t count)
{
	for (size_t i = 0; i < count; i++) {
		float a = low[i], b = high[i];

		low[i] = (float)M_SQRT1_2 * (a + b);
		high[i] = (float)M_SQRT1_2 * (a - b);
	}
}

/* Transforms each column of @values, [@dim][@width]. @width is a constant power of two. */
KVP_TEMPLATE void kvp_hadamard(float *values, uint32_t dim, size_t width)
{
	while (dim) {
		uint32_t nr_stages = 31 - __builtin_clz(dim);
		size_t count = width << nr_stages;

		/* Unrolled, because short butterflies vectorize only at a constant distance. */
#pragma GCC unroll 4
		for (size_t stage = 0; stage < 8; stage += 2)
			if (stage + 2 <= nr_stages)
				kvp_butterflies(values, count, width << stage);
		if (nr_stages % 2)
			kvp_last_butterflies(values, values + count / 2, count / 2);
		values += count;
		dim -= 1u << nr_stages;
	}
}

#endif
