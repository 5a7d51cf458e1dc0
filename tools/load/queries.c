/*
 * queries.c - queries with a real model's norms and habits, for a haystack.
 *
 * The far tokens' sum of weights grows with the context. Ordinary queries raise the logits of
 * sinks and recent tokens in step, so that the three keep their measured shares.
 */
#include "tools/load/queries.h"

#include "base/util.h"

/* The cosine with the head's favourite direction. It makes the same far tokens heavy hitters. */
#define LOYALTY 0.7f

static const struct kvp_range ordinary_norms = { 10.2, 13.7, 18.1 };
static const struct kvp_range retrieving_norms = { 15.4, 19.5, 23.2 };

/* These are fitted to the measured spread of far logits, and to the measured shares. */
static const struct kvp_range far_norms = { 6.7, 10.0, 15.4 };
/* As the log of the odds against the far tokens. */
static const struct kvp_range sink_odds = { -4.8, -0.7, 2.7 };
static const struct kvp_range recent_odds = { -2.5, -0.55, 0.95 };

/* The typical log of a sum of @count exponentials of normal logits, of which none is rare. */
static double typical_log_sum(double count, double deviation)
{
	double twice_log = 2 * log(2 * count);
	double top_z = sqrt(fmax(twice_log - log(2 * M_PI * twice_log), 0));

	return log(count) + deviation * deviation / 2 +
	       log(erfc((deviation - top_z) / M_SQRT2) / 2);
}

/* Of the logits that @query gives ordinary keys. */
static double deviation_of(const struct kvp_row *query, const struct kvp_key_traits *traits,
			   uint32_t dim)
{
	double sum = 0;

	for (uint32_t i = 0; i < dim; i++)
		sum += pow((double)query->at[i] * traits->shape.at[i], 2);
	return traits->spread * sqrt(sum / dim);
}

static const struct kvp_key_traits *traits_for(const struct kvp_haystack *haystack,
					       struct kvp_place place)
{
	return kvp_haystack_traits(haystack, place.layer,
				   place.head / kvp_geometry_group(haystack->geometry));
}

static void follow_marks(const struct kvp_haystack *haystack, struct kvp_place place, uint64_t *rng,
			 struct kvp_row *query)
{
	const struct kvp_key_traits *traits = traits_for(haystack, place);
	const uint32_t dim = haystack->geometry->key_dim;
	uint32_t nr_recent =
		kvp_excess(place.position + 1, haystack->context - KVP_HAYSTACK_RECENT);
	double deviation = deviation_of(query, traits, dim);
	double far = typical_log_sum(place.position + 1 - nr_recent, deviation);
	double nats[] = {
		[KVP_CHANNEL_SINK] = far - log(KVP_HAYSTACK_SINKS) +
				     kvp_range_at(sink_odds, kvp_haystack_normal(haystack, rng)),
		[KVP_CHANNEL_RECENT] = 0,
	};

	if (nr_recent)
		nats[KVP_CHANNEL_RECENT] =
			far - typical_log_sum(nr_recent, deviation) +
			kvp_range_at(recent_odds, kvp_haystack_normal(haystack, rng));
	for (size_t i = 0; i < ARRAY_SIZE(nats); i++)
		query->at[i] = (float)(nats[i] * sqrt(dim) / traits->marks[i]);
}

void kvp_query_ordinary(const struct kvp_haystack *haystack, struct kvp_place place,
			struct kvp_row *out)
{
	const struct kvp_key_traits *traits = traits_for(haystack, place);
	const uint32_t dim = haystack->geometry->key_dim;
	uint64_t rng = kvp_haystack_rng(haystack, KVP_DRAW_QUERY, place);
	double z = kvp_haystack_normal(haystack, &rng);
	float norm = haystack->norm_scale * (float)kvp_range_at(ordinary_norms, z);

	kvp_haystack_direction(haystack, traits, &rng, out);
	kvp_row_mix(out, sqrtf(1 - LOYALTY * LOYALTY), &traits->favourite, LOYALTY, dim);
	kvp_row_set_norm(out, haystack->norm_scale * (float)kvp_range_at(far_norms, z), dim);
	follow_marks(haystack, place, &rng, out);
	out->at[KVP_CHANNEL_IDLE] = sqrtf(fmaxf(norm * norm - kvp_row_dot(out, out, dim), 0));
	kvp_row_round(out, dim);
}

void kvp_query_retrieving(const struct kvp_haystack *haystack, struct kvp_place place,
			  struct kvp_row *out)
{
	const uint32_t dim = haystack->geometry->key_dim;
	uint64_t rng = kvp_haystack_rng(haystack, KVP_DRAW_QUESTION, place);
	double norm = kvp_range_at(retrieving_norms, kvp_haystack_normal(haystack, &rng));

	kvp_haystack_direction(haystack, traits_for(haystack, place), &rng, out);
	kvp_row_set_norm(out, haystack->norm_scale * (float)norm, dim);
	kvp_row_round(out, dim);
}
