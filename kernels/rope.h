/* rope.h - move a key that has had RoPE applied to a later position. */
#ifndef KVP_KERNELS_ROPE_H
#define KVP_KERNELS_ROPE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* One block of kvp_rope_bytes(), without pointers. */
struct kvp_rope;

size_t kvp_rope_bytes(uint32_t nr_pairs);

/* The arguments are those of struct kvp_layer_desc. */
void kvp_rope_init(struct kvp_rope *rope, const float *frequencies, uint32_t nr_pairs,
		   bool interleaved);

/* Turns @key on by @shift positions, which are below 2^30. */
void kvp_rope_shift(const struct kvp_rope *rope, float *key, uint32_t shift);

#endif
