/* turn_tile.h - a kernel's turn(), in plain C that each compiles for its own instruction set. */
#ifndef KVP_KERNELS_TURN_TILE_H
#define KVP_KERNELS_TURN_TILE_H

#include "kernels/hadamard.h"
#include "kernels/kernel.h"
#include "kernels/rope_turn.h"

/* kvp_key_decode() for a tile, with its tokens side by side. */
static inline void kvp_decode_tile(const struct kvp_codec *page, uint32_t first_slot,
				   float *restrict tile)
{
	const struct kvp_side *keys = &page->sides->keys;
	const uint32_t *words = kvp_key_codes(page->layout, keys, first_slot);
	const uint32_t dim = page->layout->key_dim, bits = keys->bits, top = kvp_code_top(bits);
	const float mid = keys->steps ? 0.5f * (float)top : 0;
	float steps[KVP_TILE_TOKENS];

	for (size_t t = 0; t < KVP_TILE_TOKENS; t++)
		steps[t] = 1 / (float)top;
	if (keys->steps)
		page->ops->convert(steps, KVP_FORMAT_F32, keys->steps + first_slot, KVP_FORMAT_F16,
				   KVP_TILE_TOKENS);
	for (size_t c = 0; c < dim; c++) {
		const uint32_t *row = words + c * bits / 32 * KVP_TILE_TOKENS;
		uint32_t shift = kvp_code_shift(bits, c);

#pragma GCC unroll 1
		for (size_t t = 0; t < KVP_TILE_TOKENS; t++)
			tile[c * KVP_TILE_TOKENS + t] =
				steps[t] * ((float)(int32_t)(row[t] >> shift & top) - mid);
	}
	if (keys->scheme == KVP_SCHEME_ROTATED)
		kvp_hadamard(tile, dim, KVP_TILE_TOKENS);
	for (size_t c = 0; c < dim; c++, tile += KVP_TILE_TOKENS) {
		float offset = page->channels->key_offset[c], scale = page->channels->key_scale[c];

#pragma GCC unroll 1
		for (size_t t = 0; t < KVP_TILE_TOKENS; t++)
			tile[t] = kvp_multiply_add(scale, tile[t], offset);
	}
}

static inline void kvp_turn_tile(const struct kvp_codec *page, uint32_t first_slot,
				 const struct kvp_rope *rope, const uint32_t *shifts, float *tile)
{
	const struct kvp_side *keys = &page->sides->keys;

	if (keys->code)
		kvp_decode_tile(page, first_slot, tile);
	else
		page->ops->convert(tile, KVP_FORMAT_F32,
				   kvp_key_at(page->layout, keys->data, keys->type, first_slot),
				   keys->type, page->layout->key_dim * KVP_TILE_TOKENS);
	kvp_rope_turn(rope, tile, shifts + first_slot, KVP_TILE_TOKENS);
}

#endif
