/* rope_turn.h - turn whole keys, inline so that kernels can vectorize it. */
#ifndef KVP_KERNELS_ROPE_TURN_H
#define KVP_KERNELS_ROPE_TURN_H

#include "kernels/page.h"
#include "kernels/rope_pair.h"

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
		for (size_t i = 0; i < width; i++)
			angles[pair * width + i] = kvp_rope_angle(rate, shifts[i]);
	}
	for (size_t pair = 0; pair < nr_pairs; pair++) {
		float *restrict x = keys + pair * pair_pitch, *restrict y = x + y_offset;

#pragma GCC unroll 1
		for (size_t i = 0; i < width; i++)
			kvp_rope_turn_pair(angles[pair * width + i], &x[i], &y[i]);
	}
}

#endif
