/* codec.c - the formulas of quant.h, in both directions. */
#include "kernels/codec.h"

#include <math.h>

#include "base/util.h"
#include "kernels/floats.h"

KVP_WIDE_LOOPS static void read_off(struct kvp_grid grid, const uint16_t *codes, float *values,
				    size_t count)
{
	for (size_t i = 0; i < count; i++)
		values[i] = grid.low + grid.step * (float)codes[i];
}

static uint16_t choose_step(const struct kvp_coding_ops *ops, const float *values, size_t count,
			    uint32_t bits)
{
	float whole = kvp_whole_step(ops->peak(values, count), bits), gaussian;
	struct kvp_match clipped;

	if (!kvp_step_is_searched(whole, bits))
		return kvp_f16_above(whole);
	gaussian = kvp_gaussian_step(kvp_floats_dot(values, values, count), count, bits);
	clipped = ops->match(kvp_grid_centred(gaussian, bits), values, count);
	return kvp_better_step(clipped, ops->match(kvp_grid_centred(whole, bits), values, count));
}

static void choose_range(const float *values, size_t count, uint32_t bits, uint16_t *low,
			 uint16_t *step)
{
	float min = values[0], max = values[0];

	for (size_t i = 1; i < count; i++) {
		min = values[i] < min ? values[i] : min;
		max = values[i] > max ? values[i] : max;
	}
	*low = kvp_f16_below(min);
	*step = kvp_range_step(*low, max, isfinite(kvp_floats_peak(values, count)), bits);
}

static void encode_span(const struct kvp_coding_ops *ops, const struct kvp_side *side,
			uint32_t index, const float *values, uint16_t *codes, size_t count)
{
	if (side->lows)
		choose_range(values, count, side->bits, &side->lows[index], &side->steps[index]);
	else if (side->steps)
		side->steps[index] = choose_step(ops, values, count, side->bits);
	ops->round(kvp_grid_at(side, index), values, codes, count);
}

/* Only a constant channel under RANGED has scale 0. Its NaN rounds to code 0. */
static void normalize(float *restrict to, const float *from, const float *offsets,
		      const float *scales, size_t count)
{
	for (size_t c = 0; c < count; c++)
		to[c] = (from[c] - offsets[c]) / scales[c];
}

KVP_WIDE_LOOPS static void restore(float *restrict values, const float *offsets,
				   const float *scales, size_t count)
{
	for (size_t c = 0; c < count; c++)
		values[c] = offsets[c] + scales[c] * values[c];
}

static void rotate(const struct kvp_codec *codec, float *token, uint32_t dim)
{
	if (codec->sides->keys.scheme == KVP_SCHEME_ROTATED)
		codec->ops->rotate(token, dim);
}

void kvp_key_decode(const struct kvp_codec *codec, uint32_t slot, float *key)
{
	const struct kvp_side *keys = &codec->sides->keys;
	uint32_t dim = codec->layout->key_dim;
	uint16_t codes[KVP_LAYOUT_MAX_DIM];
	float stored[KVP_LAYOUT_MAX_DIM];

	if (!keys->code) {
		kvp_copy_strided(stored, 1, kvp_key_at(codec->layout, keys->data, keys->type, slot),
				 KVP_TILE_TOKENS, dim, kvp_format_bytes(keys->type));
		codec->ops->convert(key, KVP_FORMAT_F32, stored, keys->type, dim);
		return;
	}
	kvp_key_unpack(codec->layout, keys, slot, codes);
	read_off(kvp_grid_at(keys, slot), codes, key, dim);
	rotate(codec, key, dim);
	restore(key, codec->channels->key_offset, codec->channels->key_scale, dim);
}

void kvp_key_encode(const struct kvp_codec *codec, uint32_t slot, const float *key)
{
	const struct kvp_side *keys = &codec->sides->keys;
	uint32_t dim = codec->layout->key_dim;
	uint16_t codes[KVP_LAYOUT_MAX_DIM];
	float stored[KVP_LAYOUT_MAX_DIM];

	if (!keys->code) {
		codec->ops->convert(stored, keys->type, key, KVP_FORMAT_F32, dim);
		kvp_copy_strided(kvp_key_at(codec->layout, keys->data, keys->type, slot),
				 KVP_TILE_TOKENS, stored, 1, dim, kvp_format_bytes(keys->type));
		return;
	}
	normalize(stored, key, codec->channels->key_offset, codec->channels->key_scale, dim);
	rotate(codec, stored, dim);
	encode_span(codec->ops, keys, slot, stored, codes, dim);
	if (keys->steps && keys->bits < 8)
		keys->steps[slot] =
			kvp_unshrunk_step(keys->steps[slot], kvp_floats_dot(stored, stored, dim),
					  codec->ops->match(kvp_grid_at(keys, slot), stored, dim));
	kvp_key_pack(codec->layout, keys, slot, codes);
}

void kvp_value_decode(const struct kvp_codec *codec, uint32_t slot, float *value)
{
	const struct kvp_layout *layout = codec->layout;
	const struct kvp_side *values = &codec->sides->values;
	uint32_t dim = layout->value_dim, span = kvp_span_channels(values->scheme);
	uint16_t codes[KVP_LAYOUT_MAX_DIM];

	if (!values->code) {
		codec->ops->convert(value, KVP_FORMAT_F32,
				    kvp_value_at(layout, values->data, values->type, slot),
				    values->type, dim);
		return;
	}
	kvp_value_unpack(layout, values, slot, codes);
	for (uint32_t c = 0, index = slot; c < dim; c += span, index += layout->page_tokens)
		read_off(kvp_grid_at(values, index), codes + c, value + c, kvp_min(span, dim - c));
	restore(value, codec->channels->value_offset, codec->channels->value_scale, dim);
	rotate(codec, value, dim);
}

void kvp_value_encode(const struct kvp_codec *codec, uint32_t slot, const float *value)
{
	const struct kvp_layout *layout = codec->layout;
	const struct kvp_side *values = &codec->sides->values;
	uint32_t dim = layout->value_dim, span = kvp_span_channels(values->scheme);
	uint16_t codes[KVP_LAYOUT_MAX_DIM];
	float turned[KVP_LAYOUT_MAX_DIM], stored[KVP_LAYOUT_MAX_DIM];

	if (!values->code) {
		codec->ops->convert(kvp_value_at(layout, values->data, values->type, slot),
				    values->type, value, KVP_FORMAT_F32, dim);
		return;
	}
	memcpy(turned, value, dim * sizeof(*value));
	rotate(codec, turned, dim);
	normalize(stored, turned, codec->channels->value_offset, codec->channels->value_scale, dim);
	for (uint32_t c = 0, index = slot; c < dim; c += span, index += layout->page_tokens)
		encode_span(codec->ops, values, index, stored + c, codes + c,
			    kvp_min(span, dim - c));
	kvp_value_pack(layout, values, slot, codes);
}
