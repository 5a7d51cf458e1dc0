/* turn_token.h - a kernel's turn_token(), in plain C that each compiles for its instruction set. */
#ifndef KVP_KERNELS_TURN_TOKEN_H
#define KVP_KERNELS_TURN_TOKEN_H

#include "kernels/algebra.h"
#include "kernels/rope_pair.h"

KVP_TEMPLATE void kvp_turn_pairs(float *restrict x, float *restrict y, size_t step,
				 const float *cosines, const float *sines, size_t nr_pairs)
{
	for (size_t i = 0; i < nr_pairs; i++)
		kvp_rope_rotate(cosines[i], sines[i], &x[i * step], &y[i * step]);
}

static inline void kvp_turn_token(const struct kvp_turning *turning, uint32_t token)
{
	const struct kvp_rope *rope = turning->rope;
	const size_t nr_pairs = rope->nr_pairs;
	const bool backward = turning->backward;
	float cosines[KVP_LAYOUT_MAX_DIM / 2], sines[KVP_LAYOUT_MAX_DIM / 2];
	uint32_t angles[KVP_LAYOUT_MAX_DIM / 2];

	/* GCC cannot vectorize the reading of rates, which would hold back a single loop. */
	for (size_t i = 0; i < nr_pairs; i++)
		angles[i] = kvp_rope_angle(rope->rates[i], turning->position + token);
	for (size_t i = 0; i < nr_pairs; i++)
		kvp_rope_phase(angles[i], backward, &cosines[i], &sines[i]);
	for (uint32_t head = 0; head < turning->nr_heads; head++) {
		float *key = kvp_float_row(turning->keys, token, head);

		if (rope->interleaved)
			kvp_turn_pairs(key, key + 1, 2, cosines, sines, nr_pairs);
		else
			kvp_turn_pairs(key, key + nr_pairs, 1, cosines, sines, nr_pairs);
	}
}

#endif
