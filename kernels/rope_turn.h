/*
 * rope_turn.h - the arithmetic of rope.h, inline so that kernels can vectorize it.
 *
 * Angles are fractions of a turn in fixed point, so a product that overflows has
 * dropped its whole turns exactly. A short polynomial does the rest. That needs
 * no table, and every token of a tile can have a shift of its own.
 */
#ifndef KVP_KERNELS_ROPE_TURN_H
#define KVP_KERNELS_ROPE_TURN_H

#include "kernels/floats.h"
#include "kernels/page.h"
#include "kernels/rope.h"

struct kvp_rope {
	uint32_t nr_pairs;
	bool interleaved;
	/* Per position, in 2^-32 turns. */
	struct kvp_rope_rate {
		uint32_t whole;
		float fraction;
	} rates[];
};

/* c[0] + c[1] x + ... + c[4] x^4, in an order that keeps the chain short. */
static inline float kvp_quartic(const float *c, float x)
{
	float high = kvp_multiply_add(c[4], x * x, kvp_multiply_add(c[3], x, c[2]));

	return kvp_multiply_add(high, x * x, kvp_multiply_add(c[1], x, c[0]));
}

/* Within 1e-6. */
KVP_TEMPLATE void kvp_rope_turn_pair(uint32_t angle, float *x, float *y)
{
	static const float sines[] = { 0.99999998f, -0.16666648f, 8.3328998e-3f, -1.9800898e-4f,
				       2.5904885e-6f };
	static const float cosines[] = { 0.99999995f, -0.49999905f, 4.1663585e-2f, -1.3853704e-3f,
					 2.3153932e-5f };
	/* Half a turn only changes both signs, which leaves an angle within a quarter. */
	uint32_t sign = (angle + (1u << 30)) & 1u << 31;
	float a = (float)(int32_t)(angle ^ sign) * (6.28318530717958648f * 0x1p-32f);
	float sin = a * kvp_quartic(sines, a * a), cos = kvp_quartic(cosines, a * a);
	float old_x = kvp_float_from_bits(kvp_float_bits(*x) ^ sign);
	float old_y = kvp_float_from_bits(kvp_float_bits(*y) ^ sign);

	*x = kvp_multiply_add(old_x, cos, -(old_y * sin));
	*y = kvp_multiply_add(old_x, sin, old_y * cos);
}

/* Turns each column of @keys, [dim][@width], by its own shift. Any shift is safe. */
KVP_TEMPLATE void kvp_rope_turn(const struct kvp_rope *rope, float *keys,
				const uint32_t *restrict shifts, size_t width)
{
	const size_t nr_pairs = rope->nr_pairs;
	const size_t pair_pitch = (rope->interleaved ? 2 : 1) * width;
	const size_t y_offset = (rope->interleaved ? 1 : nr_pairs) * width;
	uint32_t angles[KVP_LAYOUT_MAX_DIM / 2 * KVP_TILE_TOKENS];

	/* In one loop, the chain would be too long for the CPU to overlap its rounds. */
	for (size_t pair = 0; pair < nr_pairs; pair++) {
		struct kvp_rope_rate rate = rope->rates[pair];

#pragma GCC unroll 1
		for (size_t i = 0; i < width; i++) {
			int32_t shift = shifts[i] % (1u << 30);

			angles[pair * width + i] =
				rate.whole * shift + (int32_t)(rate.fraction * (float)shift);
		}
	}
	for (size_t pair = 0; pair < nr_pairs; pair++) {
		float *restrict x = keys + pair * pair_pitch, *restrict y = x + y_offset;

#pragma GCC unroll 1
		for (size_t i = 0; i < width; i++)
			kvp_rope_turn_pair(angles[pair * width + i], &x[i], &y[i]);
	}
}

#endif
