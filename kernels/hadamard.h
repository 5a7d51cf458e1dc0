/*
 * hadamard.h - the orthonormal Walsh-Hadamard transform, which is its own inverse.
 *
 * A length that is no power of two is cut along its binary digits: 80 is 64 + 16.
 */
#ifndef KVP_KERNELS_HADAMARD_H
#define KVP_KERNELS_HADAMARD_H

#include <math.h>

#include "kernels/floats.h"

KVP_TEMPLATE void kvp_butterflies(float *values, size_t count, size_t distance)
{
	for (float *at = values; at < values + count; at += 2 * distance) {
		float *restrict low = at, *restrict high = at + distance;

		for (size_t i = 0; i < distance; i++) {
			float a = low[i], b = high[i];

			low[i] = a + b;
			high[i] = a - b;
		}
	}
}

/* Transforms each column of @values, [@dim][@width]. @width is a constant power of two. */
KVP_TEMPLATE void kvp_hadamard(float *values, uint32_t dim, size_t width)
{
	while (dim) {
		uint32_t length = 1u << (31 - __builtin_clz(dim));
		size_t count = length * width;

		/* Unrolled, because short butterflies vectorize only at a constant distance. */
#pragma GCC unroll 8
		for (size_t stage = 0; stage < 8; stage++)
			if (1u << stage < length)
				kvp_butterflies(values, count, width << stage);
		kvp_floats_scale(values, values, 1 / sqrtf((float)length), count);
		values += count;
		dim -= length;
	}
}

#endif
