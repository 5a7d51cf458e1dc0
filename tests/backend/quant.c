/* quant.c - what coding does to tokens: its bounds, and what it must leave alone. */
#include <math.h>

#include "kernels/floats.h"
#include "tests/backend/cases.h"
#include "tests/backend/tokens.h"

#define NR_CASES (NR_SCHEMES * (KVP_NR_CODES - 1))

/* Case @index of every scheme with every code. */
static uint8_t format_of(int index)
{
	enum kvp_code code = KVP_CODE_INT8 + index / NR_SCHEMES;

	return kvp_format_make(KVP_FORMAT_F16, code, code, index % NR_SCHEMES);
}

static uint8_t rotated(enum kvp_code code)
{
	return kvp_format_make(KVP_FORMAT_F16, code, code, KVP_SCHEME_ROTATED);
}

static struct tokens round_trip(const struct tokens *tokens, uint8_t format,
				const struct kvp_scales *scales, struct kvp_coding_error *errors)
{
	struct kvp_coded_page page;
	struct tokens decoded;

	describe_layout(&tokens->layout, "%s", format_name(format).text);
	page = tokens_encode(move_on_target, tokens, format, scales, errors);
	decoded = tokens_decode(move_on_target, tokens->layout, page);
	free(page.data);
	return decoded;
}

static struct tokens fit_and_round_trip(const struct tokens *tokens, uint8_t format,
					struct kvp_coding_error *errors)
{
	struct kvp_scales *scales = tokens_fit(tokens, kvp_format_scheme(format), NULL);
	struct tokens decoded = round_trip(tokens, format, scales, errors);

	scales_free(scales);
	return decoded;
}

static bool same_token(const struct tokens *a, uint32_t a_slot, const struct tokens *b,
		       uint32_t b_slot)
{
	size_t key_dim = a->layout.key_dim, value_dim = a->layout.value_dim;

	return !distance(a->keys + a_slot * key_dim, b->keys + b_slot * key_dim, key_dim) &&
	       !distance(a->values + a_slot * value_dim, b->values + b_slot * value_dim, value_dim);
}

static void fill_token(struct tokens *tokens, uint32_t slot, float value)
{
	for (uint32_t c = 0; c < tokens->layout.key_dim; c++)
		tokens->keys[slot * tokens->layout.key_dim + c] = value;
	for (uint32_t c = 0; c < tokens->layout.value_dim; c++)
		tokens->values[slot * tokens->layout.value_dim + c] = value;
}

/*
 * Min/max quantization of @count elements, @stride apart, each divided by its
 * entry of @scales, if any. The allowance is for rounding a low and a step to f16.
 */
static void check_half_step(const float *exact, const float *got, const float *scales, size_t count,
			    size_t stride, uint32_t bits)
{
	double min = INFINITY, max = -INFINITY, half_step;

	for (size_t i = 0; i < count; i++) {
		min = fmin(min, exact[i * stride] / (scales ? scales[i] : 1));
		max = fmax(max, exact[i * stride] / (scales ? scales[i] : 1));
	}
	half_step = (max - min + 0x1p-10 * fabs(min)) / kvp_code_top(bits) / 2 * 1.002 + 1e-6;
	for (size_t i = 0; i < count; i++)
		expect(fabsf(got[i * stride] - exact[i * stride]) <=
		       half_step * (scales ? scales[i] : 1));
}

static void check_papers_bounds(const struct tokens *exact, uint8_t format)
{
	const struct kvp_layout layout = exact->layout;
	bool zipcache = kvp_format_scheme(format) == KVP_SCHEME_RANGED;
	uint32_t bits = kvp_code_bits(kvp_format_keys(format), KVP_FORMAT_F16);
	uint32_t dim = layout.value_dim, span = zipcache ? dim : 32;
	struct tokens got = fit_and_round_trip(exact, format, NULL);
	float scales[KVP_LAYOUT_MAX_DIM] = { 0 };

	for (uint32_t c = 0; c < layout.key_dim; c++)
		check_half_step(exact->keys + c, got.keys + c, NULL, layout.page_tokens,
				layout.key_dim, bits);
	for (uint32_t t = 0; t < layout.page_tokens; t++)
		for (uint32_t c = 0; c < dim; c++)
			scales[c] = fmaxf(scales[c], kvp_f16_to_float(kvp_float_to_f16(sqrtf(
							     fabsf(exact->values[t * dim + c])))));
	for (uint32_t t = 0; t < layout.page_tokens; t++)
		for (uint32_t c = 0; c < dim; c += span)
			check_half_step(exact->values + t * dim + c, got.values + t * dim + c,
					zipcache ? scales : NULL, kvp_min(span, dim - c), 1, bits);
	tokens_free(&got);
}

START_TEST(test_kivi_and_zipcache_stay_within_half_a_step)
{
	uint64_t state = 1;

	for (int shape = 0; shape < effort(8); shape++) {
		struct tokens exact = tokens_random(random_layout(&state), &state);

		for (int i = 0; i < NR_CASES; i++)
			if (kvp_format_scheme(format_of(i)) != KVP_SCHEME_ROTATED)
				check_papers_bounds(&exact, format_of(i));
		tokens_free(&exact);
	}
}
END_TEST

START_TEST(test_an_outlier_key_channel_leaves_other_channels_unchanged)
{
	for (int i = 0; i < NR_CASES; i++) {
		uint64_t state = i;
		struct tokens exact, calm, wild;

		if (kvp_format_scheme(format_of(i)) == KVP_SCHEME_ROTATED)
			continue;
		exact = tokens_random(kvp_layout_make(32, 64, 64), &state);
		calm = fit_and_round_trip(&exact, format_of(i), NULL);
		for (int t = 0; t < 32; t++)
			exact.keys[t * 64 + 5] *= 1000;
		wild = fit_and_round_trip(&exact, format_of(i), NULL);
		for (int at = 0; at < 32 * 64; at++)
			expect(at % 64 == 5 || calm.keys[at] == wild.keys[at]);
		tokens_free(&exact);
		tokens_free(&calm);
		tokens_free(&wild);
	}
}
END_TEST

START_TEST(test_rotated_steps_reach_the_gaussian_optimum_and_report_their_error)
{
	/* Of uniform quantizers on a unit Gaussian. int8 does not clip. */
	static const double optimum[] = { 0, 5e-5, 0.01154, 0.1188 };
	struct tokens exact = tokens_make(kvp_layout_make(256, 80, 80));
	struct kvp_coding_error errors[256];
	const size_t count = 256 * 80;
	uint64_t state = 1;

	for (size_t i = 0; i < count; i++) {
		exact.keys[i] = 3 + random_gaussian(&state);
		exact.values[i] = random_gaussian(&state) - 1;
	}
	for (int code = KVP_CODE_INT8; code < KVP_NR_CODES; code++) {
		struct tokens got = fit_and_round_trip(&exact, rotated(code), errors);

		/* A key keeps its length along itself, which turns an error e into e / (1 - e). */
		expect(distance(exact.keys, got.keys, count) <
		       optimum[code] / (1 - optimum[code]) * count);
		expect(distance(exact.values, got.values, count) < optimum[code] * count);
		expect(fabs(errors[0].key_error / distance(exact.keys, got.keys, 80) - 1) < 0.01);
		expect(fabs(errors[0].value_error / distance(exact.values, got.values, 80) - 1) <
		       0.01);
		expect(fabsf(errors[0].key_energy / kvp_floats_dot(exact.keys, exact.keys, 80) -
			     1) <= target.tolerance->energy);
		tokens_free(&got);
	}
	tokens_free(&exact);
}
END_TEST

static double logit_error(const struct tokens *exact, const float *power, const float *known_power)
{
	struct kvp_scales *scales = tokens_fit(exact, KVP_SCHEME_ROTATED, known_power);
	struct tokens got = round_trip(exact, rotated(KVP_CODE_INT4), scales, NULL);
	uint32_t dim = exact->layout.key_dim;
	double error = 0;

	for (uint32_t at = 0; at < exact->layout.page_tokens * dim; at++)
		error += power[at % dim] * distance(exact->keys + at, got.keys + at, 1);
	tokens_free(&got);
	scales_free(scales);
	return error;
}

START_TEST(test_knowing_the_queries_lowers_the_error_of_logits)
{
	uint64_t state = 1;
	struct tokens exact = tokens_random(kvp_layout_make(128, 64, 64), &state);
	float power[64], useless[64] = { NAN };

	for (int c = 0; c < 64; c++)
		power[c] = c % 16 ? 1 : 400;
	expect(logit_error(&exact, power, power) < 0.4 * logit_error(&exact, power, NULL));
	expect(logit_error(&exact, power, useless) == logit_error(&exact, power, NULL));
	tokens_free(&exact);
}
END_TEST

START_TEST(test_a_sink_neither_sets_the_scales_nor_is_clipped)
{
	uint64_t state = 1;
	struct tokens exact = tokens_random(kvp_layout_make(128, 64, 64), &state), got;
	struct kvp_coding_error errors[128];

	exact.keys[3] = exact.values[3] = 500;
	got = fit_and_round_trip(&exact, rotated(KVP_CODE_INT4), errors);
	expect(errors[0].key_error < 0.02f * errors[0].key_energy);
	expect(fabsf(got.values[3] - 500) < 125);
	for (int t = 1; t < 128; t++)
		expect(errors[t].key_error < 0.03f * errors[t].key_energy &&
		       errors[t].value_error < 0.04f * errors[t].value_energy);
	tokens_free(&exact);
	tokens_free(&got);
}
END_TEST

START_TEST(test_a_wild_token_is_reported_and_harms_no_other)
{
	static const float wild[] = { NAN, INFINITY, -INFINITY, 3e38f, -1e12f };
	const uint8_t format = format_of(_i);
	uint64_t state = _i;
	struct tokens exact = tokens_random(kvp_layout_make(32, 72, 40), &state);
	struct kvp_scales *scales = tokens_fit(&exact, kvp_format_scheme(format), NULL);
	struct tokens calm = round_trip(&exact, format, scales, NULL);
	struct kvp_coding_error errors[32];

	for (size_t i = 0; i < 2 * ARRAY_SIZE(wild); i++) {
		struct tokens got;

		fill_token(&exact, 9, i % 2 ? wild[i / 2] : 1);
		exact.keys[9 * 72 + 7] = exact.values[9 * 40 + 7] = wild[i / 2];
		got = round_trip(&exact, format, scales, errors);
		expect(!(errors[9].key_error < 1e20f) && !(errors[9].value_error < 1e20f));
		for (uint32_t t = 0; t < 32; t++)
			expect(t == 9 || same_token(&got, t, &calm, t));
		tokens_free(&got);

		got = fit_and_round_trip(&exact, format, errors);
		expect(isfinite(errors[8].key_error) && isfinite(errors[8].value_error));
		expect(isfinite(wild[i / 2]) || errors[8].key_error < errors[8].key_energy);
		tokens_free(&got);
	}
	tokens_free(&exact);
	tokens_free(&calm);
	scales_free(scales);
}
END_TEST

START_TEST(test_constant_tokens_survive)
{
	static const float constants[] = { 0, 1, -0.3f, 1234.5f, 1e-30f };
	struct tokens exact = tokens_make(kvp_layout_make(16, 24, 40));
	struct kvp_coding_error errors[16];

	for (size_t i = 0; i < ARRAY_SIZE(constants); i++) {
		struct tokens got;

		for (uint32_t t = 0; t < 16; t++)
			fill_token(&exact, t, constants[i]);
		got = fit_and_round_trip(&exact, format_of(_i), errors);
		expect(errors[3].key_error <= 1e-6f * errors[3].key_energy + 1e-12f);
		expect(errors[3].value_error <= 1e-6f * errors[3].value_energy + 1e-12f);
		tokens_free(&got);
	}
	tokens_free(&exact);
}
END_TEST

/* Reverses a page into one of @format and @scales, which must change no token. */
static void check_lossless(const struct kvp_layout *layout, struct kvp_coded_page from,
			   uint8_t format, const struct kvp_scales *scales)
{
	struct kvp_coding_error errors[KVP_LAYOUT_MAX_TOKENS];
	struct kvp_move move = { from, page_make(layout, format, scales), layout->page_tokens,
				 .errors = errors };
	struct tokens before = tokens_decode(move_on_target, *layout, from), after;

	for (uint32_t t = 0; t < move.nr_tokens; t++) {
		move.from_slots[t] = t;
		move.to_slots[t] = move.nr_tokens - 1 - t;
	}
	move_on_target(layout, &move, 1);
	after = tokens_decode(move_on_target, *layout, move.to);
	for (uint32_t t = 0; t < move.nr_tokens; t++) {
		expect(same_token(&before, t, &after, move.to_slots[t]));
		expect(errors[t].key_error == 0 && errors[t].value_error == 0);
		expect(format != from.format || errors[t].value_energy == 0);
	}
	tokens_free(&before);
	tokens_free(&after);
	free(move.to.data);
}

START_TEST(test_a_move_between_like_codes_keeps_the_bits)
{
	uint64_t state = 1;

	for (int i = 0; i < KVP_NR_CODES * KVP_NR_CODES * NR_SCHEMES; i++) {
		enum kvp_code keys = i % KVP_NR_CODES, values = i / KVP_NR_CODES % KVP_NR_CODES;
		enum kvp_scheme scheme = i / KVP_NR_CODES / KVP_NR_CODES;
		uint8_t format = kvp_format_make(1 + i % 3, keys, values, scheme);
		struct tokens exact = tokens_random(random_layout(&state), &state);
		struct kvp_scales *scales = tokens_fit(&exact, scheme, NULL);
		struct kvp_scales *other = tokens_fit(&exact, scheme, NULL);
		struct kvp_coded_page page =
			tokens_encode(move_on_target, &exact, format, scales, NULL);

		describe_layout(&exact.layout, "%s", format_name(format).text);
		check_lossless(&exact.layout, page, format,
			       !keys && scheme == KVP_SCHEME_RANGED_32 ? other : scales);
		check_lossless(&exact.layout, page,
			       kvp_format_make(KVP_FORMAT_F32, keys, KVP_CODE_FLOAT, scheme),
			       scales);
		free(page.data);
		scales_free(scales);
		scales_free(other);
		tokens_free(&exact);
	}
}
END_TEST

void add_quant_tests(struct group *group)
{
	add_test(group, test_kivi_and_zipcache_stay_within_half_a_step);
	add_test(group, test_an_outlier_key_channel_leaves_other_channels_unchanged);
	add_test(group, test_rotated_steps_reach_the_gaussian_optimum_and_report_their_error);
	add_test(group, test_knowing_the_queries_lowers_the_error_of_logits);
	add_test(group, test_a_sink_neither_sets_the_scales_nor_is_clipped);
	add_test(group, test_a_move_between_like_codes_keeps_the_bits);
	add_loop_test(group, test_a_wild_token_is_reported_and_harms_no_other, NR_CASES);
	add_loop_test(group, test_constant_tokens_survive, NR_CASES);
}
