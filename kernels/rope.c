/* rope.c - move a key that has had RoPE applied to a later position. */
#include <math.h>

#include "kernels/rope_turn.h"

size_t kvp_rope_bytes(uint32_t nr_pairs)
{
	return sizeof(struct kvp_rope) + nr_pairs * sizeof(struct kvp_rope_rate);
}

void kvp_rope_init(struct kvp_rope *rope, const float *frequencies, uint32_t nr_pairs,
		   bool interleaved)
{
	rope->nr_pairs = nr_pairs;
	rope->interleaved = interleaved;
	for (uint32_t i = 0; i < nr_pairs; i++) {
		double turns = isfinite(frequencies[i]) ? frequencies[i] / (2 * M_PI) : 0;
		double rate = (turns - floor(turns)) * 0x1p32;

		rope->rates[i] = (struct kvp_rope_rate){ (uint32_t)(uint64_t)rate,
							 (float)(rate - floor(rate)) };
	}
}

void kvp_rope_shift(const struct kvp_rope *rope, float *key, uint32_t shift)
{
	if (shift)
		kvp_rope_turn(rope, key, &shift, 1);
}
