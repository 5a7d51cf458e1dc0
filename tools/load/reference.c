/*
 * reference.c - one token's attention in double precision.
 *
 * The tolerance follows the weights. Values are independent and of size 1, so an
 * output is of size sqrt(sum of squared weights), and rounding moves it by a small
 * fraction of that. Under flat attention over n tokens that size is 1 / sqrt(n),
 * while one wrong token moves the output by 1 / n: it stands out as long as the
 * fraction is below 1 / sqrt(n). A fixed tolerance would go blind far sooner.
 */
#include "tools/load/reference.h"

#include <errno.h>
#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/half.h"

/* For rounded logits and a polynomial exp(). */
#define BASE_TOLERANCE 5e-5
/* For a running sum, whose error grows with the root of its length. */
#define SUM_TOLERANCE (4 * FLT_EPSILON)
/* For tanh(), whose error the cap multiplies. */
#define CAP_TOLERANCE (2 * FLT_EPSILON)

/* Beyond this, the tokens that were read would no longer show in the output. */
#define MAX_STAND_IN_NATS 8

/*
 * On quantized pages the kernels work in integers, and so round queries and weights. Latents
 * get the same: their values are as large as the projections make them, and round accordingly.
 */
#define QUANTIZED_TOLERANCE 2e-3
/* Tensor cores take a float as two 16-bit parts, which in bf16 hold 16 bits of it. */
#define DEVICE_TOLERANCE 1e-4

/* Rows are padded with zeros to this, which lets the compiler vectorize the loops. */
#define LANES 8

/* Synthetic logits stay far below 700, so the sums need no running maximum. */
struct kvp_reference_head {
	double query[KVP_MAX_HEAD_DIM];
	double weighted_values[KVP_MAX_HEAD_DIM];
	double weight_sum;
	double squared_weight_sum;
	uint32_t nr_tokens;
	float stand_in[KVP_MAX_HEAD_DIM]; /* for the tokens that were skipped */
	bool has_stand_in;
	bool quantized;
};

int kvp_reference_init(struct kvp_reference *reference, const struct kvp_geometry *geometry)
{
	reference->geometry = geometry;
	reference->heads = calloc(geometry->nr_q_heads, sizeof(*reference->heads));
	return reference->heads ? 0 : -ENOMEM;
}

void kvp_reference_destroy(struct kvp_reference *reference)
{
	free(reference->heads);
	reference->heads = NULL;
}

void kvp_reference_begin(struct kvp_reference *reference, const float *queries)
{
	const struct kvp_geometry *geometry = reference->geometry;
	double scale = 1 / sqrt(geometry->key_dim);

	memset(reference->heads, 0, geometry->nr_q_heads * sizeof(*reference->heads));
	for (uint32_t head = 0; head < geometry->nr_q_heads; head++)
		for (uint32_t i = 0; i < geometry->key_dim; i++)
			reference->heads[head].query[i] = *queries++ * scale;
}

static void widen(enum kvp_dtype dtype, const void *rows, size_t row, size_t dim, double *out)
{
	if (dtype == KVP_F32)
		for (size_t i = 0; i < dim; i++)
			out[i] = ((const float *)rows)[row * dim + i];
	else if (dtype == KVP_F16)
		for (size_t i = 0; i < dim; i++)
			out[i] = kvp_f16_to_float(((const uint16_t *)rows)[row * dim + i]);
	else
		for (size_t i = 0; i < dim; i++)
			out[i] = kvp_bf16_to_float(((const uint16_t *)rows)[row * dim + i]);
}

static double dot(const double *a, const double *b, size_t dim)
{
	double lanes[LANES] = { 0 }, sum = 0;

	for (size_t i = 0; i < dim; i += LANES)
#pragma GCC unroll 8
		for (size_t j = 0; j < LANES; j++)
			lanes[j] += a[i + j] * b[i + j];
	for (size_t j = 0; j < LANES; j++)
		sum += lanes[j];
	return sum;
}

static void add_scaled(double *restrict sum, const double *restrict row, double weight, size_t dim)
{
	for (size_t i = 0; i < dim; i += LANES)
#pragma GCC unroll 8
		for (size_t j = 0; j < LANES; j++)
			sum[i + j] += weight * row[i + j];
}

static void attend_to_token(const struct kvp_geometry *geometry, struct kvp_reference_head *head,
			    const double *key, const double *value)
{
	double logit = dot(head->query, key, geometry->key_dim);
	double weight;

	if (geometry->softcap != 0)
		logit = geometry->softcap * tanh(logit / geometry->softcap);
	weight = exp(logit);
	add_scaled(head->weighted_values, value, weight, geometry->value_dim);
	head->weight_sum += weight;
	head->squared_weight_sum += weight * weight;
	head->nr_tokens++;
}

void kvp_reference_add(struct kvp_reference *reference, const struct kvp_span *span,
		       const struct kvp_piece *piece)
{
	const struct kvp_geometry *geometry = reference->geometry;
	double key[KVP_MAX_HEAD_DIM] = { 0 }, value[KVP_MAX_HEAD_DIM] = { 0 };
	uint32_t group = kvp_geometry_group(geometry);

	for (size_t row = 0; row < (size_t)span->nr_tokens * span->nr_heads; row++) {
		size_t kv_head = span->first_head + row % span->nr_heads;

		widen(geometry->dtype, piece->keys.data, row, geometry->key_dim, key);
		widen(geometry->dtype, piece->values.data, row, geometry->value_dim, value);
		for (size_t head = kv_head * group; head < (kv_head + 1) * group; head++)
			attend_to_token(geometry, &reference->heads[head], key, value);
	}
}

void kvp_reference_add_kept(struct kvp_reference *reference, const struct kvp_kept *kept,
			    uint32_t first)
{
	const struct kvp_geometry *geometry = reference->geometry;
	double key[KVP_MAX_HEAD_DIM] = { 0 }, value[KVP_MAX_HEAD_DIM] = { 0 };
	uint32_t group = kvp_geometry_group(geometry);
	struct kvp_reference_head *heads = &reference->heads[kept->head * group];

	for (uint32_t i = 0; i < kept->nr_tokens; i++) {
		const struct kvp_kept_token *token = &kept->tokens[i];

		for (uint32_t row = 0;
		     row < group && (token->flags & KVP_KEPT_MEAN) && !heads[row].has_stand_in;
		     row++) {
			heads[row].has_stand_in = true;
			memcpy(heads[row].stand_in, kvp_kept_value(kept, i),
			       geometry->value_dim * sizeof(float));
		}
		if (token->position < first || (token->flags & KVP_KEPT_SKIPPED))
			continue;
		widen(KVP_F32, kept->keys, i, geometry->key_dim, key);
		widen(KVP_F32, kept->values, i, geometry->value_dim, value);
		for (struct kvp_reference_head *head = heads; head < heads + group; head++) {
			attend_to_token(geometry, head, key, value);
			head->quantized |= kvp_bits_are_quantized(token->key_bits) ||
					   kvp_bits_are_quantized(token->value_bits) ||
					   (token->flags & KVP_KEPT_LATENT);
		}
	}
}

static double distance(double got, double expected)
{
	double difference = fabs(got - expected);

	return isnan(difference) ? INFINITY : difference;
}

static double tolerance_of(const struct kvp_reference *reference, uint32_t nr_tokens,
			   bool quantized)
{
	return BASE_TOLERANCE + SUM_TOLERANCE * sqrt(nr_tokens) +
	       CAP_TOLERANCE * reference->geometry->softcap + QUANTIZED_TOLERANCE * quantized +
	       DEVICE_TOLERANCE * reference->geometry->on_device;
}

double kvp_reference_error(const struct kvp_reference *reference, uint32_t q_head,
			   const float *output, float log_sum_exp)
{
	const struct kvp_reference_head *head = &reference->heads[q_head];
	double tolerance = tolerance_of(reference, head->nr_tokens, head->quantized);
	double size = sqrt(head->squared_weight_sum) / head->weight_sum;
	double surplus = log_sum_exp - log(head->weight_sum);
	/* A stand-in's weight is the pager's estimate, so the output is held to the one reported.
	 */
	double share = head->has_stand_in && surplus > 0 && surplus < MAX_STAND_IN_NATS ?
			       -expm1(-surplus) :
			       0;
	double worst = share ? 0 : distance(surplus, 0);

	/* A policy may have evicted all that a window shows. */
	if (!head->nr_tokens)
		return log_sum_exp == -INFINITY ? 0 : INFINITY;
	for (uint32_t i = 0; i < reference->geometry->value_dim; i++) {
		double expected = head->weighted_values[i] / head->weight_sum;

		expected += share * (head->stand_in[i] - expected);
		worst = fmax(worst, distance(output[i], expected) / size);
	}
	return worst / tolerance;
}

double kvp_reference_excess(const struct kvp_reference *reference, uint32_t q_head,
			    const float *output, float log_sum_exp, double value_bound)
{
	const struct kvp_reference_head *head = &reference->heads[q_head];
	double per_total = exp(-(double)log_sum_exp), seen_share = head->weight_sum * per_total;
	double allowed = value_bound * fmax(1 - seen_share, 0), worst = fmax(seen_share - 1, 0);

	if (!isfinite(log_sum_exp))
		return INFINITY;
	for (uint32_t i = 0; i < reference->geometry->value_dim; i++)
		worst = fmax(worst,
			     distance(output[i], head->weighted_values[i] * per_total) - allowed);
	return worst / tolerance_of(reference, head->nr_tokens, true);
}

double kvp_reference_relative_error(const struct kvp_reference *reference, uint32_t q_head,
				    const float *output)
{
	const struct kvp_reference_head *head = &reference->heads[q_head];
	double squared_error = 0, squared_norm = 0;

	for (uint32_t i = 0; i < reference->geometry->value_dim; i++) {
		double expected = head->weighted_values[i] / head->weight_sum;

		squared_error += (output[i] - expected) * (output[i] - expected);
		squared_norm += expected * expected;
	}
	return distance(sqrt(squared_error / squared_norm), 0);
}
