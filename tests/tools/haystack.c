/* haystack.c - the needle mode's data has the measured statistics, and its judges can say no. */
#include <stdlib.h>

#include "tests/support/test.h"
#include "tests/tools/cases.h"
#include "tools/load/grading.h"
#include "tools/load/queries.h"
#include "tools/load/reference.h"

/* As measured. */
#define CONTEXT 4096
#define NR_HOT 300
#define NR_KEYED_HEADS 512
/* Attention is worked out for so many of those. */
#define NR_HEADS 48
#define QUERIES_PER_HEAD 32

static struct kvp_geometry geometry;
static struct kvp_needles needles;
static struct kvp_haystack *const haystack = &needles.haystack;
static struct kvp_row keys[CONTEXT];

static void make(uint32_t dim, enum kvp_margin margin)
{
	geometry = (struct kvp_geometry){ .dtype = KVP_BF16,
					  .nr_layers = NR_KEYED_HEADS,
					  .nr_q_heads = QUERIES_PER_HEAD,
					  .nr_kv_heads = 1,
					  .key_dim = dim,
					  .value_dim = dim };
	needles = (struct kvp_needles){ .haystack = { &geometry, 1, CONTEXT, .nr_needles = 8 },
					.margin = margin };
	require_ok(kvp_needles_init(&needles));
}

static void release(void)
{
	kvp_needles_destroy(&needles);
}

struct figure {
	size_t count;
	double values[CONTEXT];
};

static void note(struct figure *figure, double value)
{
	figure->values[figure->count++] = value;
}

static int by_value(const void *a, const void *b)
{
	double x = *(const double *)a, y = *(const double *)b;

	return (x > y) - (x < y);
}

static void require_range(const char *name, struct figure *figure, struct kvp_range range,
			  double slack)
{
	const double expected[] = { range.low, range.median, range.high };

	qsort(figure->values, figure->count, sizeof(double), by_value);
	for (size_t i = 0; i < 3; i++) {
		double got = figure->values[figure->count * (1 + 4 * i) / 10];

		ck_assert_msg(fabs(got - expected[i]) <= slack,
			      "percentile %zu of %s is %.3f, not %.3f", 10 + 40 * i, name, got,
			      expected[i]);
	}
}

#define REQUIRE_RANGE(figure, low, median, high, slack) \
	require_range(#figure, &(figure), (struct kvp_range){ low, median, high }, slack)

static void load_keys(uint32_t layer)
{
	for (uint32_t position = 0; position < CONTEXT; position++)
		kvp_haystack_key(haystack, (struct kvp_place){ layer, 0, position },
				 &keys[position]);
}

/* Gives the prompt's softmax, and returns the standard deviation of the far tokens' logits. */
static double attend(const struct kvp_row *query, float *weights)
{
	const uint32_t end = CONTEXT - KVP_HAYSTACK_RECENT, count = end - KVP_HAYSTACK_SINKS;
	double sum = 0, squares = 0, total = 0;

	for (uint32_t i = 0; i < CONTEXT; i++) {
		float logit = kvp_oracle_logit(query, &keys[i], geometry.key_dim);

		weights[i] = expf(logit);
		total += weights[i];
		if (i >= KVP_HAYSTACK_SINKS && i < end) {
			sum += logit;
			squares += logit * logit;
		}
	}
	for (uint32_t i = 0; i < CONTEXT; i++)
		weights[i] /= (float)total;
	return sqrt(squares / count - pow(sum / count, 2));
}

static double sum_of(const float *weights, uint32_t first, uint32_t end)
{
	double sum = 0;

	for (uint32_t i = first; i < end; i++)
		sum += weights[i];
	return sum;
}

START_TEST(test_keys_have_the_measured_norms_at_any_head_size)
{
	static struct figure norms, centred_norms;
	const uint32_t dim = 64 << _i;

	make(dim, KVP_MARGIN_WEIGHT);
	for (uint32_t layer = 0; layer < geometry.nr_layers; layer++) {
		double norm = 0, centred_norm = 0;
		struct kvp_row key;

		for (uint32_t position = 100; position < 164; position++) {
			kvp_haystack_key(haystack, (struct kvp_place){ layer, 0, position }, &key);
			norm += kvp_row_norm(&key, dim);
			kvp_row_mix(&key, 1, &kvp_haystack_traits(haystack, layer, 0)->mean, -1,
				    dim);
			centred_norm += kvp_row_norm(&key, dim);
		}
		note(&norms, norm / 64 / sqrt(1 << _i));
		note(&centred_norms, centred_norm / 64 / sqrt(1 << _i));
	}
	REQUIRE_RANGE(norms, 14.1, 16.8, 19.6, 0.6);
	REQUIRE_RANGE(centred_norms, 10.1, 12.2, 14.1, 0.5);
}
END_TEST

/* The hot tokens are chosen by half of a head's queries, and tried on the other half. */
static double cold_mass(float (*weights)[CONTEXT])
{
	const uint32_t end = CONTEXT - KVP_HAYSTACK_RECENT, half = QUERIES_PER_HEAD / 2;
	static struct figure heat, sorted;
	double mass = 0;

	for (uint32_t i = 0; i < CONTEXT; i++) {
		heat.values[i] = 0;
		for (uint32_t query = 0; i >= KVP_HAYSTACK_SINKS && i < end && query < half;
		     query++)
			heat.values[i] += weights[query][i];
	}
	sorted = heat;
	qsort(sorted.values, CONTEXT, sizeof(double), by_value);
	for (uint32_t i = KVP_HAYSTACK_SINKS; i < end; i++)
		for (uint32_t query = half; query < QUERIES_PER_HEAD; query++)
			mass += heat.values[i] < sorted.values[CONTEXT - NR_HOT] ?
					weights[query][i] :
					0;
	return mass / half;
}

START_TEST(test_ordinary_queries_share_attention_as_measured)
{
	static struct figure norms, deviations, sink_masses, recent_masses;
	static float weights[QUERIES_PER_HEAD][CONTEXT];
	double cold = 0;

	make(64, KVP_MARGIN_WEIGHT);
	for (uint32_t layer = 0; layer < NR_HEADS; layer++) {
		load_keys(layer);
		for (uint32_t head = 0; head < QUERIES_PER_HEAD; head++) {
			struct kvp_row query;

			kvp_query_ordinary(haystack, (struct kvp_place){ layer, head, CONTEXT - 1 },
					   &query);
			note(&norms, kvp_row_norm(&query, 64));
			note(&deviations, attend(&query, weights[head]));
			note(&sink_masses, sum_of(weights[head], 0, KVP_HAYSTACK_SINKS));
			note(&recent_masses,
			     sum_of(weights[head], CONTEXT - KVP_HAYSTACK_RECENT, CONTEXT));
		}
		cold += cold_mass(weights) / NR_HEADS;
	}
	REQUIRE_RANGE(norms, 10.2, 13.7, 18.1, 0.8);
	REQUIRE_RANGE(deviations, 1.8, 2.8, 4.5, 0.25);
	REQUIRE_RANGE(sink_masses, 0.00, 0.13, 0.86, 0.05);
	REQUIRE_RANGE(recent_masses, 0.02, 0.25, 0.81, 0.06);
	ck_assert_double_eq_tol(cold, 0.12, 0.03);
}
END_TEST

START_TEST(test_needles_have_the_measured_margins)
{
	static struct figure norms, deviations, weights, margins, cosines;
	float softmax[CONTEXT];

	make(64, _i);
	for (uint32_t layer = 0; layer < NR_HEADS; layer++) {
		kvp_needles_plant(&needles, layer, 0);
		load_keys(layer);
		for (uint32_t needle = 0; needle < haystack->nr_needles; needle++) {
			uint32_t position = kvp_needle_place(haystack, needle, layer).position;
			struct kvp_row query, key = keys[position];

			kvp_needles_query(&needles, kvp_needles_asker(&needles, needle, layer),
					  &query);
			kvp_row_mix(&key, 1, &kvp_haystack_traits(haystack, layer, 0)->mean, -1,
				    64);
			note(&norms, kvp_row_norm(&query, 64));
			note(&deviations, attend(&query, softmax));
			note(&weights, softmax[position]);
			note(&margins, kvp_oracle_logit(&query, &key, 64));
			note(&cosines, kvp_row_dot(&query, &key, 64) /
					       (kvp_row_norm(&query, 64) * kvp_row_norm(&key, 64)));
		}
	}
	REQUIRE_RANGE(norms, 15.4, 19.5, 23.2, 0.8);
	REQUIRE_RANGE(deviations, 4.2, 5.4, 7.6, 0.8);
	if (_i == KVP_MARGIN_ANGLE) {
		REQUIRE_RANGE(cosines, 0.40, 0.52, 0.63, 0.03);
	} else {
		REQUIRE_RANGE(weights, 0.34, 0.68, 0.98, 0.06);
		REQUIRE_RANGE(margins, 15.8, 21.0, 28.6, 2);
	}
}
END_TEST

static struct kvp_row value_at(uint32_t position)
{
	struct kvp_row value = { 0 };

	kvp_haystack_value(haystack, (struct kvp_place){ .position = position }, &value);
	return value;
}

START_TEST(test_only_an_output_with_half_the_needles_weight_carries_it)
{
	const uint32_t dim = KVP_HAYSTACK_MIN_DIM;
	uint32_t nr_by_chance = 0;

	make(dim, KVP_MARGIN_WEIGHT);
	for (uint32_t i = 0; i < 3000; i += 3) {
		struct kvp_row needle = value_at(i), background = value_at(i + 1);
		struct kvp_row other = value_at(i + 2), output = background;

		kvp_row_mix(&output, 0.69f, &needle, 0.31f, dim);
		if (!kvp_output_carries(&output, &needle, &background, 0.6, dim) ||
		    kvp_output_carries(&output, &needle, &background, 0.64, dim) ||
		    kvp_output_carries(&background, &needle, &background, 0.01, dim))
			ck_abort_msg("the weight of token %u is misjudged", i);
		nr_by_chance += kvp_output_carries(&other, &needle, &background, 0.2, dim);
	}
	ck_assert_uint_le(nr_by_chance, 3);
}
END_TEST

/* The reference has seen one token, whose logit is 0. */
START_TEST(test_unseen_tokens_excuse_no_more_than_their_weight)
{
	static const float queries[QUERIES_PER_HEAD * 64];
	struct kvp_kept_token token = { .key_bits = 16, .value_bits = 16 };
	struct kvp_row key = { 0 }, value = { 0 }, output = { 0 };
	struct kvp_kept kept = { &geometry, .nr_tokens = 1, .tokens = &token, key.at, value.at };
	struct kvp_reference reference;

	make(64, KVP_MARGIN_WEIGHT);
	require_ok(kvp_reference_init(&reference, &geometry));
	kvp_reference_begin(&reference, queries);
	kvp_reference_add_kept(&reference, &kept, 0);
	output.at[5] = 0.39f;
	ck_assert_double_le(kvp_reference_excess(&reference, 0, output.at, -logf(0.9f), 4), 1);
	ck_assert_double_gt(kvp_reference_excess(&reference, 0, output.at, -logf(0.91f), 4), 1);
	output.at[5] = 0;
	ck_assert_double_gt(kvp_reference_excess(&reference, 0, output.at, -0.01f, 4), 1);
	ck_assert_double_gt(kvp_reference_excess(&reference, 0, output.at, NAN, 4), 1);
	kvp_reference_destroy(&reference);
}
END_TEST

TCase *kvp_haystack_case(void)
{
	TCase *tcase = tcase_create("haystack");

	tcase_add_checked_fixture(tcase, NULL, release);
	tcase_add_loop_test(tcase, test_keys_have_the_measured_norms_at_any_head_size, 0, 2);
	tcase_add_test(tcase, test_ordinary_queries_share_attention_as_measured);
	tcase_add_loop_test(tcase, test_needles_have_the_measured_margins, KVP_MARGIN_WEIGHT,
			    KVP_MARGIN_ANGLE + 1);
	tcase_add_test(tcase, test_only_an_output_with_half_the_needles_weight_carries_it);
	tcase_add_test(tcase, test_unseen_tokens_excuse_no_more_than_their_weight);
	return tcase;
}
