/* reference.c - attention from its definition, in double precision. */
#include "tests/support/reference.h"

#include <math.h>

#include "base/half.h"
#include "tests/support/test.h"

#define TOLERANCE 2e-5
#define MAX_WIDTH 1024

static double logit_of(const struct reference_row *row, uint32_t position)
{
	double logit = 0;

	for (uint32_t d = 0; d < row->key_dim; d++)
		logit += (double)row->query[d] * row->keys[(size_t)position * row->key_dim + d];
	logit *= row->scale;
	return row->softcap ? row->softcap * tanh(logit / row->softcap) : logit;
}

double reference_half_step(enum kvp_format format)
{
	if (format == KVP_FORMAT_F32)
		return 0;
	return format == KVP_FORMAT_F16 ? 0x1p-11 : 0x1p-8;
}

double reference_solve(const struct reference_row *row, double *output, double *mass)
{
	double *weights = test_alloc(row->end, sizeof(*weights));
	double max = row->sink_logit ? *row->sink_logit : -INFINITY, sum;

	for (uint32_t t = row->first; t < row->end; t++) {
		weights[t] = logit_of(row, t);
		max = fmax(max, weights[t]);
	}
	sum = row->sink_logit ? exp(*row->sink_logit - max) : 0;
	for (uint32_t t = row->first; t < row->end; t++) {
		weights[t] = exp(weights[t] - max);
		sum += weights[t];
	}
	memset(output, 0, row->value_dim * sizeof(*output));
	for (uint32_t t = row->first; t < row->end; t++) {
		double weight = weights[t] / sum;

		mass[t] += weight;
		for (uint32_t d = 0; d < row->value_dim; d++)
			output[d] += weight * row->values[(size_t)t * row->value_dim + d];
	}
	free(weights);
	return max + log(sum);
}

void reference_check_row(const struct reference_row *row, const void *output,
			 enum kvp_format format, float log_sum_exp, double *mass)
{
	double expected[KVP_LAYOUT_MAX_DIM], tolerance = TOLERANCE + row->slack;
	double log_sum = reference_solve(row, expected, mass);
	float got[KVP_LAYOUT_MAX_DIM];

	if (row->stand_in && log_sum_exp > log_sum) {
		double share = -expm1(log_sum - log_sum_exp);

		for (uint32_t d = 0; d < row->value_dim; d++)
			expected[d] += share * (row->stand_in[d] - expected[d]);
		log_sum = log_sum_exp;
	}
	kvp_convert(got, KVP_FORMAT_F32, output, format, row->value_dim);
	for (uint32_t d = 0; d < row->value_dim; d++)
		require_msg(fabs(got[d] - expected[d]) <=
				    tolerance + reference_half_step(format) * fabs(expected[d]),
			    "position %u, dimension %u: got %.8f, expected %.8f", row->end - 1, d,
			    got[d], expected[d]);
	require_msg(log_sum_exp == log_sum || fabs(log_sum_exp - log_sum) <= tolerance,
		    "position %u: log-sum-exp is %.8f, expected %.8f", row->end - 1, log_sum_exp,
		    log_sum);
}

static void check_one_mass(float got, double expected, const char *of, uint32_t index)
{
	require_msg(fabs(got - expected) <= 1e-12 + 5 * TOLERANCE * expected,
		    "%s %u has mass %g, expected %g", of, index, got, expected);
}

void reference_check_mass(const double *mass, uint32_t nr_tokens, uint32_t page_tokens,
			  const float *page_mass, const float *token_mass)
{
	double in_page = 0;

	for (uint32_t t = 0; t < nr_tokens; t++) {
		in_page = t % page_tokens ? in_page + mass[t] : mass[t];
		if (token_mass)
			check_one_mass(token_mass[t], mass[t], "token", t);
		if (page_mass && (t + 1 == nr_tokens || (t + 1) % page_tokens == 0))
			check_one_mass(page_mass[t / page_tokens], in_page, "page",
				       t / page_tokens);
	}
}

void reference_multiply(float *out, const float *in, const float *matrix, uint32_t depth,
			uint32_t width)
{
	double sums[MAX_WIDTH];

	require(width <= MAX_WIDTH);
	for (uint32_t column = 0; column < width; column++)
		sums[column] = 0;
	for (uint32_t row = 0; row < depth; row++, matrix += width)
		for (uint32_t column = 0; column < width; column++)
			sums[column] += (double)in[row] * matrix[column];
	for (uint32_t column = 0; column < width; column++)
		out[column] = (float)sums[column];
}

void reference_fill(float *values, size_t count, uint64_t seed, float amplitude,
		    enum kvp_format format)
{
	uint64_t state = kvp_mix64(seed);

	for (size_t i = 0; i < count; i++)
		values[i] = amplitude * (float)(2 * kvp_random_unit(&state) - 1);
	if (format == KVP_FORMAT_F16)
		for (size_t i = 0; i < count; i++)
			values[i] = kvp_f16_to_float(kvp_float_to_f16(values[i]));
	if (format == KVP_FORMAT_BF16)
		for (size_t i = 0; i < count; i++)
			values[i] = kvp_bf16_to_float(kvp_float_to_bf16(values[i]));
}
