/*
 * encode.cuh - encode or copy one token, as codec.c and side.c do, with a warp.
 *
 * The whole warp calls each function, with the same arguments but for the token.
 * The page that is written is in shared memory, where other warps may be writing
 * other slots. Nothing of it may be read back before a barrier.
 */
#ifndef KVP_KERNELS_CUDA_ENCODE_CUH
#define KVP_KERNELS_CUDA_ENCODE_CUH

#include "kernels/cuda/codec.cuh"

/* For words that several lanes or warps share. */
static __device__ __forceinline__ void kvp_code_put(uint32_t *word, uint32_t bits, uint32_t index,
						    uint32_t code)
{
	const uint32_t shift = kvp_code_shift(bits, index);

	atomicAnd(word, ~(kvp_code_top(bits) << shift));
	atomicOr(word, code << shift);
}

static __device__ __forceinline__ uint32_t kvp_nearest_code(struct kvp_grid grid, float value)
{
	return kvp_grid_code(grid, kvp_grid_inverse(grid), value);
}

/* Only a constant channel under RANGED has scale 0. Its NaN rounds to code 0. */
static __device__ __forceinline__ void kvp_token_normalize(kvp_token &token,
							   struct kvp_scale_rows rows, uint32_t dim)
{
	kvp_for_each_channel(i, dim)
		token.at[i] =
			(token.at[i] - kvp_channel_offset(rows, i)) / kvp_channel_scale(rows, i);
}

static __device__ __forceinline__ struct kvp_match
kvp_token_match(const kvp_token &token, uint32_t dim, float step, uint32_t bits)
{
	const struct kvp_grid grid = kvp_grid_centred(step, bits);
	struct kvp_match match = {};

	kvp_for_each_channel(i, dim) {
		float level = (float)kvp_nearest_code(grid, token.at[i]) - grid.top / 2;

		match.product += token.at[i] * level;
		match.energy += level * level;
	}
	return { kvp_lanes_sum(match.product), kvp_lanes_sum(match.energy) };
}

/* Of a centred grid. */
static __device__ __forceinline__ uint16_t kvp_token_step(const kvp_token &token, uint32_t dim,
							  uint32_t bits)
{
	bool has_nan = false;
	float peak = 0;

	kvp_unrolled(i, KVP_TOKEN_FLOATS) {
		peak = fmaxf(peak, fabsf(token.at[i]));
		has_nan |= token.at[i] != token.at[i];
	}
	if (__any_sync(KVP_WHOLE_WARP, has_nan))
		return KVP_F16_NAN;

	const float whole = kvp_whole_step(kvp_lanes_max(peak), bits);

	if (!kvp_step_is_searched(whole, bits))
		return kvp_f16_above(whole);

	const float gaussian = kvp_gaussian_step(kvp_token_energy(token), dim, bits);
	const struct kvp_match clipped = kvp_token_match(token, dim, gaussian, bits);

	return kvp_better_step(clipped, kvp_token_match(token, dim, whole, bits));
}

/* Chooses and stores the grid of the span that has the floats [@first, @end) of each lane. */
static __device__ __forceinline__ struct kvp_grid kvp_span_fit(const struct kvp_side &side,
							       uint32_t index,
							       const kvp_token &token, uint32_t dim,
							       uint32_t first, uint32_t end)
{
	float min = INFINITY, max = -INFINITY;
	bool spoiled = false;

	kvp_for_each_channel(i, dim) {
		if (i < first || i >= end)
			continue;
		min = fminf(min, token.at[i]);
		max = fmaxf(max, token.at[i]);
		spoiled |= !kvp_is_finite(token.at[i]);
	}
	spoiled = __any_sync(KVP_WHOLE_WARP, spoiled);

	const uint16_t low = kvp_f16_below(-kvp_lanes_max(-min));
	const uint16_t step = kvp_range_step(low, kvp_lanes_max(max), !spoiled, side.bits);

	if (!kvp_warp_lane()) {
		side.lows[index] = low;
		side.steps[index] = step;
	}
	return { kvp_f16_to_float(low), kvp_f16_to_float(step), (float)kvp_code_top(side.bits) };
}

/* Chooses and stores the step of a rotated token. Returns the grid to round it to. */
static __device__ __forceinline__ struct kvp_grid kvp_centred_fit(const struct kvp_side &side,
								  uint32_t slot,
								  const kvp_token &token,
								  uint32_t dim, bool keeps_length)
{
	uint16_t step = kvp_token_step(token, dim, side.bits);
	const struct kvp_grid grid = kvp_grid_centred(kvp_f16_to_float(step), side.bits);

	if (keeps_length) {
		const struct kvp_match match = kvp_token_match(token, dim, grid.step, side.bits);

		step = kvp_unshrunk_step(step, kvp_token_energy(token), match);
	}
	if (!kvp_warp_lane())
		side.steps[slot] = step;
	return grid;
}

static __device__ __forceinline__ void kvp_warp_encode_key(const kvp_warp_codec &codec,
							   uint32_t slot, kvp_token key)
{
	const struct kvp_side &keys = codec.sides.keys;
	const uint32_t dim = codec.layout.key_dim;

	if (!keys.code) {
		kvp_token_write(kvp_key_at(&codec.layout, keys.data, keys.type, slot), keys.type,
				dim, KVP_TILE_TOKENS, key);
		return;
	}
	kvp_token_normalize(key, kvp_key_scales(codec.scales, &codec.layout), dim);
	if (keys.scheme == KVP_SCHEME_ROTATED)
		kvp_token_rotate(key, dim);

	const struct kvp_grid grid = keys.steps ?
					     kvp_centred_fit(keys, slot, key, dim, keys.bits < 8) :
					     kvp_grid_at(&keys, slot);
	uint32_t *words = kvp_key_codes(&codec.layout, &keys, slot);

	kvp_for_each_channel(i, dim)
		kvp_code_put(words + kvp_channel(i) * keys.bits / 32 * KVP_TILE_TOKENS, keys.bits,
			     kvp_channel(i), kvp_nearest_code(grid, key.at[i]));
}

static __device__ __forceinline__ void kvp_warp_encode_value(const kvp_warp_codec &codec,
							     uint32_t slot, kvp_token value)
{
	const struct kvp_side &values = codec.sides.values;
	const uint32_t dim = codec.layout.value_dim;

	if (!values.steps) {
		kvp_token_write(kvp_value_at(&codec.layout, values.data, values.type, slot),
				values.type, dim, 1, value);
		return;
	}
	if (values.scheme == KVP_SCHEME_ROTATED)
		kvp_token_rotate(value, dim);
	if (kvp_value_rows(values.scheme))
		kvp_token_normalize(
			value, kvp_value_scales(codec.scales, &codec.layout, values.scheme), dim);

	const uint32_t span_floats = kvp_span_channels(values.scheme) / KVP_WARP_LANES;
	uint32_t *words = kvp_value_codes(&codec.layout, &values, slot);

	for (uint32_t span = 0; span < kvp_value_spans(&codec.layout, values.scheme); span++) {
		const uint32_t first = span * span_floats, end = first + span_floats;
		const struct kvp_grid grid =
			values.lows ? kvp_span_fit(values, span * codec.layout.page_tokens + slot,
						   value, dim, first, end) :
				      kvp_centred_fit(values, slot, value, dim, false);

		kvp_for_each_channel(i, dim)
			if (i >= first && i < end)
				kvp_code_put(words + kvp_channel(i), values.bits, slot,
					     kvp_nearest_code(grid, value.at[i]));
	}
}

/* Elements are @step apart on both sides. */
template <typename Element>
static __device__ __forceinline__ void kvp_warp_copy(void *to, const void *from, uint32_t count,
						     uint32_t step)
{
	Element elements[KVP_TOKEN_FLOATS] = {};

	kvp_for_each_channel(i, count)
		elements[i] = ((const Element *)from)[kvp_channel(i) * step];
	kvp_for_each_channel(i, count)
		((Element *)to)[kvp_channel(i) * step] = elements[i];
}

static __device__ __forceinline__ void kvp_warp_copy_floats(void *to, const void *from,
							    enum kvp_format type, uint32_t count,
							    uint32_t step)
{
	if (type == KVP_FORMAT_F32)
		kvp_warp_copy<uint32_t>(to, from, count, step);
	else
		kvp_warp_copy<uint16_t>(to, from, count, step);
}

/* Bit for bit, between sides that are coded alike. The layouts may differ in their tokens. */
static __device__ __forceinline__ void kvp_warp_copy_key(const kvp_warp_codec &to, uint32_t to_slot,
							 const kvp_warp_codec &from,
							 uint32_t from_slot)
{
	const struct kvp_side &source = from.sides.keys, &keys = to.sides.keys;

	if (keys.code)
		kvp_warp_copy<uint32_t>(kvp_key_codes(&to.layout, &keys, to_slot),
					kvp_key_codes(&from.layout, &source, from_slot),
					kvp_key_words(&to.layout, keys.bits), KVP_TILE_TOKENS);
	else
		kvp_warp_copy_floats(kvp_key_at(&to.layout, keys.data, keys.type, to_slot),
				     kvp_key_at(&from.layout, source.data, keys.type, from_slot),
				     keys.type, to.layout.key_dim, KVP_TILE_TOKENS);
	if (keys.steps && !kvp_warp_lane())
		keys.steps[to_slot] = source.steps[from_slot];
}

static __device__ __forceinline__ void kvp_warp_copy_value(const kvp_warp_codec &to,
							   uint32_t to_slot,
							   const kvp_warp_codec &from,
							   uint32_t from_slot)
{
	const struct kvp_side &source = from.sides.values, &values = to.sides.values;
	const uint32_t dim = to.layout.value_dim, span = kvp_warp_lane();

	if (!values.code) {
		kvp_warp_copy_floats(
			kvp_value_at(&to.layout, values.data, values.type, to_slot),
			kvp_value_at(&from.layout, source.data, values.type, from_slot),
			values.type, dim, 1);
		return;
	}

	uint32_t words[KVP_TOKEN_FLOATS] = {};

	kvp_for_each_channel(i, dim)
		words[i] = kvp_value_codes(&from.layout, &source, from_slot)[kvp_channel(i)];
	kvp_for_each_channel(i, dim)
		kvp_code_put(kvp_value_codes(&to.layout, &values, to_slot) + kvp_channel(i),
			     values.bits, to_slot, kvp_code_in(words[i], values.bits, from_slot));
	if (span >= kvp_value_spans(&to.layout, values.scheme))
		return;

	const uint32_t to_index = span * to.layout.page_tokens + to_slot;
	const uint32_t from_index = span * from.layout.page_tokens + from_slot;

	values.steps[to_index] = source.steps[from_index];
	if (values.lows)
		values.lows[to_index] = source.lows[from_index];
}

#endif
