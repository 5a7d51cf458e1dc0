/* reference.h - attention from its definition, in double precision. */
#ifndef KVP_TESTS_SUPPORT_REFERENCE_H
#define KVP_TESTS_SUPPORT_REFERENCE_H

#include <stdint.h>

#include "kernels/page.h"

/* One head of one query against the positions [first, end). */
struct reference_row {
	const float *query; /* [key_dim] */
	const float *keys; /* [end][key_dim] */
	const float *values; /* [end][value_dim] */
	uint32_t key_dim;
	uint32_t value_dim;
	uint32_t first;
	uint32_t end;
	double scale;
	double softcap; /* 0: none */
	const float *sink_logit; /* optional */
	const float *stand_in; /* optional: a value that may add any weight to the softmax */
	double slack; /* further error to allow, for kernels that round queries to integers */
};

/* Sets @output, adds the row's weights to @mass, and returns its log-sum-exp. */
double reference_solve(const struct reference_row *row, double *output, double *mass);

/* The relative error of rounding a float to @format. */
double reference_half_step(enum kvp_format format);

/*
 * Fails the test unless @output and @log_sum_exp are right within float's rounding,
 * and @output's also within that of @format. Adds the row's weights to @mass.
 */
void reference_check_row(const struct reference_row *row, const void *output,
			 enum kvp_format format, float log_sum_exp, double *mass);

/* Checks one head's masses against the @mass of its @nr_tokens. Either may be NULL. */
void reference_check_mass(const double *mass, uint32_t nr_tokens, uint32_t page_tokens,
			  const float *page_mass, const float *token_mass);

/* @out [width] = @in [depth] times @matrix [depth][width]. */
void reference_multiply(float *out, const float *in, const float *matrix, uint32_t depth,
			uint32_t width);

/* Seeded values in (-@amplitude, @amplitude) that @format holds exactly. */
void reference_fill(float *values, size_t count, uint64_t seed, float amplitude,
		    enum kvp_format format);

#endif
