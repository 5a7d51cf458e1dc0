/*
 * codec.cuh - decode one token of a page of any format, as codec.h does, with a warp.
 *
 * The whole warp calls each function, with the same arguments. No product is fused with
 * a sum, so a token has the scalar kernel's bits. A step that is rounded outwards can hang
 * on the last of them.
 */
#ifndef KVP_KERNELS_CUDA_CODEC_CUH
#define KVP_KERNELS_CUDA_CODEC_CUH

#include "kernels/cuda/token.cuh"
#include "kernels/grid.h"

static_assert(KVP_SPAN_CHANNELS == KVP_WARP_LANES, "each float of a lane is in a span of its own");

struct kvp_warp_codec {
	struct kvp_layout layout;
	struct kvp_sides sides;
	const struct kvp_scales *scales; /* unused unless the page is quantized */
};

static __device__ __forceinline__ kvp_warp_codec
kvp_warp_codec_make(const struct kvp_layout &layout, void *page, uint8_t format,
		    const struct kvp_scales *scales)
{
	kvp_warp_codec codec;

	codec.layout = layout;
	codec.scales = scales;
	kvp_sides_init(&codec.sides, &layout, format);
	kvp_sides_place(&codec.sides, page);
	return codec;
}

static __device__ __forceinline__ float kvp_channel_offset(struct kvp_scale_rows rows, uint32_t i)
{
	return rows.offsets ? kvp_widen_f16(rows.offsets[kvp_channel(i)]) : 0;
}

static __device__ __forceinline__ float kvp_channel_scale(struct kvp_scale_rows rows, uint32_t i)
{
	return rows.scales ? kvp_widen_f16(rows.scales[kvp_channel(i)]) : 1;
}

static __device__ __forceinline__ void kvp_token_restore(kvp_token &token,
							 struct kvp_scale_rows rows, uint32_t dim)
{
	kvp_for_each_channel(i, dim)
		token.at[i] = kvp_channel_offset(rows, i) +
			      __fmul_rn(kvp_channel_scale(rows, i), token.at[i]);
}

static __device__ __forceinline__ uint32_t kvp_code_in(uint32_t word, uint32_t bits, uint32_t index)
{
	return word >> kvp_code_shift(bits, index) & kvp_code_top(bits);
}

static __device__ __forceinline__ float kvp_grid_level(struct kvp_grid grid, uint32_t word,
						       uint32_t bits, uint32_t index)
{
	return grid.low + grid.step * (float)kvp_code_in(word, bits, index);
}

static __device__ __forceinline__ kvp_token kvp_warp_decode_key(const kvp_warp_codec &codec,
								uint32_t slot)
{
	const struct kvp_side &keys = codec.sides.keys;
	const uint32_t dim = codec.layout.key_dim;

	if (!keys.code)
		return kvp_token_read(kvp_key_at(&codec.layout, keys.data, keys.type, slot),
				      keys.type, dim, KVP_TILE_TOKENS);

	const uint32_t *from = kvp_key_codes(&codec.layout, &keys, slot);
	uint32_t words[KVP_TOKEN_FLOATS] = {};
	kvp_token key = {};

	kvp_for_each_channel(i, dim)
		words[i] = from[kvp_channel(i) * keys.bits / 32 * KVP_TILE_TOKENS];

	const struct kvp_grid grid = kvp_grid_at(&keys, slot);

	kvp_for_each_channel(i, dim)
		key.at[i] = kvp_grid_level(grid, words[i], keys.bits, kvp_channel(i));
	if (keys.scheme == KVP_SCHEME_ROTATED)
		kvp_token_rotate(key, dim);
	kvp_token_restore(key, kvp_key_scales(codec.scales, &codec.layout), dim);
	return key;
}

static __device__ __forceinline__ kvp_token kvp_warp_decode_value(const kvp_warp_codec &codec,
								  uint32_t slot)
{
	const struct kvp_side &values = codec.sides.values;
	const uint32_t dim = codec.layout.value_dim;

	if (!values.code)
		return kvp_token_read(kvp_value_at(&codec.layout, values.data, values.type, slot),
				      values.type, dim, 1);

	const uint32_t *from = kvp_value_codes(&codec.layout, &values, slot);
	uint32_t words[KVP_TOKEN_FLOATS] = {};
	kvp_token value = {};

	kvp_for_each_channel(i, dim)
		words[i] = from[kvp_channel(i)];

	struct kvp_grid grid = kvp_grid_at(&values, slot);

	kvp_for_each_channel(i, dim) {
		if (i && values.scheme == KVP_SCHEME_RANGED_32)
			grid = kvp_grid_at(&values, i * codec.layout.page_tokens + slot);
		value.at[i] = kvp_grid_level(grid, words[i], values.bits, slot);
	}
	if (kvp_value_rows(values.scheme))
		kvp_token_restore(
			value, kvp_value_scales(codec.scales, &codec.layout, values.scheme), dim);
	if (values.scheme == KVP_SCHEME_ROTATED)
		kvp_token_rotate(value, dim);
	return value;
}

#endif
