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

/* Within 1e-6. */
KVP_TEMPLATE void kvp_rope_turn_pair(struct kvp_rope_rate rate, int32_t shift, float *x, float *y)
{
	uint32_t angle = rate.whole * shift + (int32_t)(rate.fraction * (float)shift);
	/* Half a turn only changes both signs, which leaves an angle within a quarter. */
	uint32_t sign = (angle + (1u << 30)) & 1u << 31;
	float a = (float)(int32_t)(angle ^ sign) * (6.28318530717958648f * 0x1p-32f), a2 = a * a;
	float sin = a * (0.99999998f +
			 a2 * (-0.16666648f +
			       a2 * (8.3328998e-3f + a2 * (-1.9800898e-4f + a2 * 2.5904885e-6f))));
	float cos = 0.99999995f +
		    a2 * (-0.49999905f +
			  a2 * (4.1663585e-2f + a2 * (-1.3853704e-3f + a2 * 2.3153932e-5f)));
	float new_x = *x * cos - *y * sin, new_y = *x * sin + *y * cos;

	*x = kvp_float_from_bits(kvp_float_bits(new_x) ^ sign);
	*y = kvp_float_from_bits(kvp_float_bits(new_y) ^ sign);
}

/* Turns each column of @keys, [dim][@width], by its own shift. Any shift is safe. */
KVP_TEMPLATE void kvp_rope_turn(const struct kvp_rope *rope, float *keys,
				const uint32_t *restrict shifts, size_t width)
{
	for (size_t pair = 0; pair < rope->nr_pairs; pair++) {
		struct kvp_rope_rate rate = rope->rates[pair];
		float *restrict x = keys + (rope->interleaved ? 2 * pair : pair) * width;
		float *restrict y = x + (rope->interleaved ? 1 : rope->nr_pairs) * width;

		for (size_t i = 0; i < width; i++)
			kvp_rope_turn_pair(rate, shifts[i] % (1u << 30), &x[i], &y[i]);
	}
}

#endif
