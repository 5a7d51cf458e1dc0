/* grading.c - hold the pager's answers against exact attention: did it find the needles? */
#include "tools/load/grading.h"

#include <errno.h>
#include <stdlib.h>

#include "base/error.h"

/* With less, not even exact attention has found a needle. */
#define LEAST_WEIGHT 0.1
/* An unrelated output has some part along any value. This is in standard errors of that. */
#define SIGNIFICANCE 3.5

/* Fits the output, by least squares, as a mix of the value and the background. */
bool kvp_output_carries(const struct kvp_row *output, const struct kvp_row *value,
			const struct kvp_row *background, double weight, uint32_t dim)
{
	float per_power = 1 / kvp_row_dot(background, background, dim);
	struct kvp_row novel = *value, rest = *output;
	float recovered, noise;

	kvp_row_mix(&novel, 1, background, -per_power * kvp_row_dot(value, background, dim), dim);
	kvp_row_mix(&rest, 1, background, -per_power * kvp_row_dot(output, background, dim), dim);
	recovered = kvp_row_dot(&rest, &novel, dim) / kvp_row_dot(&novel, &novel, dim);
	kvp_row_mix(&rest, 1, &novel, -recovered, dim);
	noise = kvp_row_norm(&rest, dim) / kvp_row_norm(&novel, dim) / sqrtf((float)dim - 2);
	return recovered >= weight / 2 && recovered >= LEAST_WEIGHT &&
	       recovered >= SIGNIFICANCE * noise;
}

/* Also adds the needle to @exact, which has left it out. */
static void grade_needle(const struct kvp_haystack *haystack, struct kvp_sample *sample,
			 struct kvp_inquiry *exact)
{
	const uint32_t key_dim = haystack->geometry->key_dim, dim = haystack->geometry->value_dim;
	struct kvp_place place = kvp_needle_place(haystack, sample->needle, sample->place.layer);
	struct kvp_row key, value, background = exact->output;
	double odds;

	kvp_haystack_key(haystack, place, &key);
	kvp_haystack_value(haystack, place, &value);
	odds = exp(kvp_oracle_logit(&exact->query, &key, key_dim) - exact->log_sum_exp);
	sample->weight = odds / (1 + odds);
	exact->log_sum_exp += log1p(odds);
	kvp_row_mix(&exact->output, (float)(1 - sample->weight), &value, (float)sample->weight,
		    dim);
	sample->is_found_by_exact =
		kvp_output_carries(&exact->output, &value, &background, sample->weight, dim);
	sample->is_found =
		sample->is_found_by_exact &&
		kvp_output_carries(&sample->output, &value, &background, sample->weight, dim);

	kvp_row_mix(&key, 1, &kvp_haystack_traits(haystack, place.layer, place.head)->mean, -1,
		    key_dim);
	sample->margin_nats = kvp_oracle_logit(&exact->query, &key, key_dim);
	sample->cosine = kvp_row_dot(&exact->query, &key, key_dim) /
			 (kvp_row_norm(&exact->query, key_dim) * kvp_row_norm(&key, key_dim));
}

static void grade(const struct kvp_haystack *haystack, struct kvp_sample *sample,
		  struct kvp_inquiry *exact)
{
	const uint32_t dim = haystack->geometry->value_dim;
	struct kvp_row difference = sample->output;

	if (sample->needle != KVP_NO_NEEDLE)
		grade_needle(haystack, sample, exact);
	kvp_row_mix(&difference, 1, &exact->output, -1, dim);
	sample->error = kvp_row_norm(&difference, dim) / kvp_row_norm(&exact->output, dim);
	sample->missed_nats = exact->log_sum_exp - sample->log_sum_exp;
	sample->is_graded = true;
}

static void inquire(const struct kvp_needles *needles, const struct kvp_sample *sample,
		    struct kvp_inquiry *inquiry)
{
	kvp_needles_query(needles, sample->place, &inquiry->query);
	inquiry->position = sample->place.position;
	inquiry->left_out =
		sample->needle == KVP_NO_NEEDLE ?
			KVP_NO_POSITION :
			kvp_needle_place(&needles->haystack, sample->needle, 0).position;
}

static bool has_asked(const struct kvp_sample *sample, uint32_t layer, uint32_t kv_head,
		      uint32_t group)
{
	return sample->place.layer == layer && sample->place.head / group == kv_head;
}

int kvp_grade_head(const struct kvp_needles *needles, uint32_t layer, uint32_t kv_head,
		   struct kvp_sample *samples, size_t count)
{
	const uint32_t group = kvp_geometry_group(needles->haystack.geometry);
	struct kvp_inquiry *inquiries, *next;
	uint32_t nr_inquiries = 0;

	for (size_t i = 0; i < count; i++)
		nr_inquiries += has_asked(&samples[i], layer, kv_head, group);
	if (!nr_inquiries)
		return 0;
	next = inquiries = calloc(nr_inquiries, sizeof(*inquiries));
	if (!inquiries)
		return kvp_fail(-ENOMEM, "out of memory");
	for (size_t i = 0; i < count; i++)
		if (has_asked(&samples[i], layer, kv_head, group))
			inquire(needles, &samples[i], next++);
	kvp_oracle_attend(&needles->haystack, layer, kv_head, inquiries, nr_inquiries);
	next = inquiries;
	for (size_t i = 0; i < count; i++)
		if (has_asked(&samples[i], layer, kv_head, group))
			grade(&needles->haystack, &samples[i], next++);
	free(inquiries);
	return 0;
}
