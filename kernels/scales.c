/* scales.c - what the channels of quantized pages share. */
#include <math.h>

#include "base/util.h"
#include "kernels/coding.h"
#include "kernels/floats.h"
#include "kernels/quant.h"

/* The least normal f16. A scale that divides is never below it. */
#define MIN_SCALE 0x1p-14f

/* A token with 2^this times the median energy is left out. It would set the scales alone. */
#define OUTLIER_OCTAVES 5

/*
 * No channel counts as smaller than this share of the mean. One that was quiet
 * during the fit would otherwise swamp a token's step when it wakes.
 */
#define FLOOR_SHARE 0.125f

/* One side of the tokens of a fit. */
struct sample {
	const float *tokens; /* [nr_tokens][dim] */
	uint32_t nr_tokens;
	uint32_t dim;
};

size_t kvp_scales_bytes(const struct kvp_layout *layout, enum kvp_scheme scheme)
{
	size_t nr_halves = 2 * layout->key_dim + kvp_value_rows(scheme) * layout->value_dim;

	return sizeof(struct kvp_scales) + nr_halves * sizeof(uint16_t);
}

static const float *token_at(const struct sample *sample, size_t token)
{
	return sample->tokens + token * sample->dim;
}

/* The exponent field of a token's energy: 0 for none, and 255 if it is not finite. */
static uint32_t octave_of(const struct sample *sample, size_t token)
{
	const float *values = token_at(sample, token);

	return kvp_float_bits(kvp_floats_dot(values, values, sample->dim)) >> 23 & 255;
}

/* Tokens from this octave on are left out. */
static uint32_t outlier_octave(const struct sample *sample)
{
	uint32_t counts[256] = { 0 }, median = 1, nr_usable;

	for (size_t t = 0; t < sample->nr_tokens; t++)
		counts[octave_of(sample, t)]++;
	nr_usable = sample->nr_tokens - counts[0] - counts[255];
	for (uint32_t nr_below = counts[1]; nr_below < nr_usable - nr_usable / 2;)
		nr_below += counts[++median];
	return median + OUTLIER_OCTAVES < 255 ? median + OUTLIER_OCTAVES : 255;
}

static float within_f16(float value)
{
	return kvp_float_clamp(value, -KVP_F16_MAX, KVP_F16_MAX);
}

static uint16_t scale_to_f16(float scale)
{
	return kvp_float_to_f16(kvp_float_clamp(scale, MIN_SCALE, KVP_F16_MAX));
}

/* Returns false, and sets all to 1, if the sizes say nothing. */
static bool raise_to_floor(float *sizes, uint32_t dim)
{
	float floor = FLOOR_SHARE * kvp_floats_sum(sizes, dim) / (float)dim;
	bool usable = isnormal(floor);

	for (uint32_t c = 0; c < dim; c++)
		sizes[c] = !usable ? 1 : sizes[c] > floor ? sizes[c] : floor;
	return usable;
}

/* Sets each channel's offset to its mean, and finds its deviation from that offset. */
static void fit_moments(const struct sample *sample, uint16_t *offsets, float *deviations)
{
	double sums[KVP_LAYOUT_MAX_DIM] = { 0 }, squares[KVP_LAYOUT_MAX_DIM] = { 0 };
	uint32_t limit = outlier_octave(sample), count = 0;

	for (size_t t = 0; t < sample->nr_tokens; t++) {
		const float *values = token_at(sample, t);

		if (octave_of(sample, t) >= limit)
			continue;
		count++;
		for (size_t c = 0; c < sample->dim; c++) {
			sums[c] += values[c];
			squares[c] += (double)values[c] * values[c];
		}
	}
	for (size_t c = 0; c < sample->dim; c++) {
		double mean = count ? sums[c] / count : 0, offset, variance;

		offsets[c] = kvp_float_to_f16(within_f16((float)mean));
		offset = kvp_f16_to_float(offsets[c]);
		variance = count > 1 ? squares[c] / count - (2 * mean - offset) * offset : 0;
		deviations[c] = variance > 0 ? (float)sqrt(variance) : 0;
	}
	raise_to_floor(deviations, sample->dim);
}

/*
 * Rotation spreads a key's noise evenly, in proportion to the sum of
 * (deviation / scale)^2, and a logit gathers it by the sum of (query * scale)^2.
 * By Cauchy-Schwarz the product is least where scale^2 is deviation / query.
 */
static void fit_rotated_keys(const struct sample *keys, const float *query_power, uint16_t *offsets,
			     uint16_t *scales)
{
	float deviations[KVP_LAYOUT_MAX_DIM], queries[KVP_LAYOUT_MAX_DIM];
	double variance = 0;

	fit_moments(keys, offsets, deviations);
	for (uint32_t c = 0; c < keys->dim; c++)
		queries[c] = query_power ? sqrtf(query_power[c]) : 1;
	raise_to_floor(queries, keys->dim);
	for (uint32_t c = 0; c < keys->dim; c++)
		variance += (double)deviations[c] * queries[c] / keys->dim;
	for (uint32_t c = 0; c < keys->dim; c++)
		scales[c] = scale_to_f16((float)sqrt(variance * deviations[c] / queries[c]));
}

/* An error counts the same in every channel of a value, so one scale serves them all. */
static void fit_rotated_values(const struct sample *values, uint16_t *offsets, uint16_t *scales)
{
	float deviations[KVP_LAYOUT_MAX_DIM], means[KVP_LAYOUT_MAX_DIM];
	double variance = 0;

	fit_moments(values, offsets, deviations);
	for (uint32_t c = 0; c < values->dim; c++) {
		means[c] = kvp_f16_to_float(offsets[c]);
		variance += (double)deviations[c] * deviations[c] / values->dim;
	}
	kvp_coding_scalar.rotate(means, values->dim);
	for (uint32_t c = 0; c < values->dim; c++) {
		offsets[c] = kvp_float_to_f16(within_f16(means[c]));
		scales[c] = scale_to_f16((float)sqrt(variance));
	}
}

/* Each channel's extremes over the finite tokens; 0 if there are none. */
static void find_extremes(const struct sample *sample, float *restrict mins, float *restrict maxes)
{
	size_t bytes = sample->dim * sizeof(float);
	bool first = true;

	memset(mins, 0, bytes);
	memset(maxes, 0, bytes);
	for (size_t t = 0; t < sample->nr_tokens; t++) {
		const float *values = token_at(sample, t);

		if (!isfinite(kvp_floats_peak(values, sample->dim)))
			continue;
		if (first) {
			memcpy(mins, values, bytes);
			memcpy(maxes, values, bytes);
			first = false;
		}
		for (size_t c = 0; c < sample->dim; c++) {
			mins[c] = values[c] < mins[c] ? values[c] : mins[c];
			maxes[c] = values[c] > maxes[c] ? values[c] : maxes[c];
		}
	}
}

/* Rounds outwards, so that no key is clipped. */
static void fit_ranged_keys(const struct sample *keys, uint16_t *offsets, uint16_t *scales)
{
	float mins[KVP_LAYOUT_MAX_DIM], maxes[KVP_LAYOUT_MAX_DIM];

	find_extremes(keys, mins, maxes);
	for (uint32_t c = 0; c < keys->dim; c++) {
		offsets[c] = kvp_f16_below(within_f16(mins[c]));
		scales[c] = kvp_f16_above(
			kvp_float_clamp(maxes[c] - kvp_f16_to_float(offsets[c]), 0, KVP_F16_MAX));
	}
}

static void fit_ranged_values(const struct sample *values, uint16_t *scales)
{
	float mins[KVP_LAYOUT_MAX_DIM], maxes[KVP_LAYOUT_MAX_DIM];

	find_extremes(values, mins, maxes);
	for (uint32_t c = 0; c < values->dim; c++) {
		float peak = fmaxf(-mins[c], maxes[c]);

		scales[c] = scale_to_f16(peak > 0 ? sqrtf(peak) : 1);
	}
}

void kvp_scales_fit(struct kvp_scales *scales, const struct kvp_layout *layout,
		    enum kvp_scheme scheme, const float *keys, const float *values,
		    uint32_t nr_tokens, const float *query_power)
{
	struct sample key_sample = { keys, nr_tokens, layout->key_dim };
	struct sample value_sample = { values, nr_tokens, layout->value_dim };
	uint16_t *key_scales = scales->halves + layout->key_dim;
	uint16_t *value_scales = key_scales + layout->key_dim;

	if (scheme == KVP_SCHEME_ROTATED) {
		fit_rotated_keys(&key_sample, query_power, scales->halves, key_scales);
		fit_rotated_values(&value_sample, value_scales + layout->value_dim, value_scales);
		return;
	}
	fit_ranged_keys(&key_sample, scales->halves, key_scales);
	if (scheme == KVP_SCHEME_RANGED)
		fit_ranged_values(&value_sample, value_scales);
}

/* A row that the scheme lacks has no @from. It is all @neutral, as the padding of any is. */
static void widen_row(float *to, const uint16_t *from, size_t dim, float neutral,
		      kvp_convert_fn *convert)
{
	if (from)
		convert(to, KVP_FORMAT_F32, from, KVP_FORMAT_F16, dim);
	for (size_t c = from ? dim : 0; c < kvp_round_up(dim, KVP_VALUE_ALIGN); c++)
		to[c] = neutral;
}

void kvp_scales_widen(const struct kvp_scales *scales, const struct kvp_layout *layout,
		      enum kvp_scheme scheme, kvp_convert_fn *convert, struct kvp_channels *out)
{
	const size_t key_dim = layout->key_dim, value_dim = layout->value_dim;
	const struct kvp_scale_rows keys = kvp_key_scales(scales, layout);
	const struct kvp_scale_rows values = kvp_value_scales(scales, layout, scheme);

	widen_row(out->key_offset, keys.offsets, key_dim, 0, convert);
	widen_row(out->key_scale, keys.scales, key_dim, 1, convert);
	widen_row(out->value_scale, values.scales, value_dim, 1, convert);
	widen_row(out->value_offset, values.offsets, value_dim, 0, convert);
}

void kvp_scales_read(const struct kvp_scales *scales, const struct kvp_layout *layout,
		     enum kvp_scheme scheme, struct kvp_channels *out)
{
	kvp_scales_widen(scales, layout, scheme, kvp_convert, out);
}
