/*
 * rope_pair.h - the arithmetic of rope.h, for one pair of channels.
 *
 * Angles are fractions of a turn in fixed point, so a product that overflows has
 * dropped its whole turns exactly. A short polynomial does the rest. That needs
 * no table, and every token of a tile can have a shift of its own.
 */
#ifndef KVP_KERNELS_ROPE_PAIR_H
#define KVP_KERNELS_ROPE_PAIR_H

#include "kernels/floats.h"
#include "kernels/rope.h"

/* Per position, in 2^-32 turns. */
struct kvp_rope_rate {
	uint32_t whole;
	float fraction;
};

struct kvp_rope {
	uint32_t nr_pairs;
	bool interleaved;
	struct kvp_rope_rate rates[];
};

/* Any shift is safe. */
KVP_ANYWHERE uint32_t kvp_rope_angle(struct kvp_rope_rate rate, uint32_t shift)
{
	int32_t steps = shift % (1u << 30);

	return rate.whole * steps + (int32_t)(rate.fraction * (float)steps);
}

/* c[0] + c[1] x + ... + c[4] x^4, in an order that keeps the chain short. */
KVP_ANYWHERE float kvp_quartic(const float *c, float x)
{
	float high = kvp_multiply_add(c[4], x * x, kvp_multiply_add(c[3], x, c[2]));

	return kvp_multiply_add(high, x * x, kvp_multiply_add(c[1], x, c[0]));
}

KVP_ANYWHERE void kvp_rope_rotate(float cos, float sin, float *x, float *y)
{
	float old_x = *x, old_y = *y;

	*x = kvp_multiply_add(old_x, cos, -(old_y * sin));
	*y = kvp_multiply_add(old_x, sin, old_y * cos);
}

/* Within 1e-6. */
KVP_TEMPLATE void kvp_rope_turn_pair(uint32_t angle, float *x, float *y)
{
	const float sines[] = { 0.99999998f, -0.16666648f, 8.3328998e-3f, -1.9800898e-4f,
				2.5904885e-6f };
	const float cosines[] = { 0.99999995f, -0.49999905f, 4.1663585e-2f, -1.3853704e-3f,
				  2.3153932e-5f };
	/* Half a turn only changes both signs, which leaves an angle within a quarter. */
	uint32_t sign = (angle + (1u << 30)) & 1u << 31;
	float a = (float)(int32_t)(angle ^ sign) * (6.28318530717958648f * 0x1p-32f);
	float sin = a * kvp_quartic(sines, a * a), cos = kvp_quartic(cosines, a * a);

	*x = kvp_float_from_bits(kvp_float_bits(*x) ^ sign);
	*y = kvp_float_from_bits(kvp_float_bits(*y) ^ sign);
	kvp_rope_rotate(cos, sin, x, y);
}

/* For kvp_rope_rotate(). Backward has the same cosine, so the angle's own error cancels. */
KVP_TEMPLATE void kvp_rope_phase(uint32_t angle, bool backward, float *cos, float *sin)
{
	float x = 1, y = 0;

	kvp_rope_turn_pair(angle, &x, &y);
	*cos = x;
	/* On the bits, or loops would not vectorize. */
	*sin = kvp_float_from_bits(kvp_float_bits(y) ^ (uint32_t)backward << 31);
}

#endif
