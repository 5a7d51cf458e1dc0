/* needles.c - the needles of a haystack: who asks for each, when, and how well its key answers. */
#include "tools/load/needles.h"

#include <errno.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/random.h"
#include "base/util.h"
#include "tools/load/queries.h"

/* A weight that would need more, as in a narrow head, gets a longer key instead. */
#define MAX_COSINE 0.9
/* Needles compete with one another, so each is aimed again once the others are in. */
#define AIMING_ROUNDS 4

/* Of a key less the mean, as a multiple of the usual. */
static const struct kvp_range sizes = { 1.0, 1.2, 1.65 };
static const struct kvp_range cosines = { 0.40, 0.52, 0.63 };
/* The logs of the odds of weights 0.34, 0.68 and 0.98. */
static const struct kvp_range weight_odds = { -0.66, 0.75, 3.9 };

int kvp_needles_init(struct kvp_needles *needles)
{
	const struct kvp_haystack *haystack = &needles->haystack;
	uint64_t rng = kvp_haystack_rng(haystack, KVP_DRAW_ORDER, (struct kvp_place){ 0 });
	uint32_t count = haystack->nr_needles;

	needles->order = calloc(count, sizeof(*needles->order));
	needles->turns = calloc(count, sizeof(*needles->turns));
	needles->inquiries = calloc(kvp_div_up(count, haystack->geometry->nr_kv_heads),
				    sizeof(*needles->inquiries));
	if (!needles->order || !needles->turns || !needles->inquiries)
		return kvp_fail(-ENOMEM, "out of memory");
	for (uint32_t i = 0; i < count; i++) {
		uint32_t other = kvp_random_below(&rng, i + 1);

		needles->order[i] = needles->order[other];
		needles->order[other] = i;
	}
	for (uint32_t i = 0; i < count; i++)
		needles->turns[needles->order[i]] = i;
	return kvp_haystack_init(&needles->haystack);
}

void kvp_needles_destroy(struct kvp_needles *needles)
{
	kvp_haystack_destroy(&needles->haystack);
	free(needles->inquiries);
	free(needles->turns);
	free(needles->order);
}

struct kvp_place kvp_needles_asker(const struct kvp_needles *needles, uint32_t needle,
				   uint32_t layer)
{
	const struct kvp_haystack *haystack = &needles->haystack;
	uint32_t group = kvp_geometry_group(haystack->geometry), turn = needles->turns[needle];
	uint32_t kv_head = kvp_needle_place(haystack, needle, layer).head;

	return (struct kvp_place){ layer, kv_head * group + turn % group,
				   haystack->context + turn * (needles->gap + 1) + needles->gap };
}

uint32_t kvp_needles_asked_at(const struct kvp_needles *needles, uint32_t position)
{
	uint32_t step = position - needles->haystack.context;

	if (position < needles->haystack.context || step >= kvp_needles_steps(needles) ||
	    step % (needles->gap + 1) != needles->gap)
		return KVP_NO_NEEDLE;
	return needles->order[step / (needles->gap + 1)];
}

void kvp_needles_query(const struct kvp_needles *needles, struct kvp_place place,
		       struct kvp_row *out)
{
	uint32_t needle = kvp_needles_asked_at(needles, place.position);

	if (needle != KVP_NO_NEEDLE &&
	    kvp_needles_asker(needles, needle, place.layer).head == place.head)
		kvp_query_retrieving(&needles->haystack, place, out);
	else
		kvp_query_ordinary(&needles->haystack, place, out);
}

/* @rivals is the log of the sum of all other tokens' weights, for a margin by weight. */
static void aim(const struct kvp_needles *needles, uint32_t needle, uint32_t layer,
		const struct kvp_row *query, double rivals)
{
	const struct kvp_haystack *haystack = &needles->haystack;
	const uint32_t dim = haystack->geometry->key_dim;
	struct kvp_place place = kvp_needle_place(haystack, needle, layer);
	const struct kvp_key_traits *traits = kvp_haystack_traits(haystack, layer, place.head);
	uint64_t rng = kvp_haystack_rng(haystack, KVP_DRAW_NEEDLE, place);
	double norm = traits->spread * kvp_range_at(sizes, kvp_haystack_normal(haystack, &rng));
	double z = kvp_haystack_normal(haystack, &rng), cosine = kvp_range_at(cosines, z);
	struct kvp_row *key = kvp_needle_key(haystack, needle, layer), towards = *query;

	if (needles->margin == KVP_MARGIN_WEIGHT) {
		double lead = rivals + kvp_range_at(weight_odds, z) -
			      kvp_oracle_logit(query, &traits->mean, dim);
		double reach = lead * sqrt(dim) / kvp_row_norm(query, dim);

		norm = fmax(norm, reach / MAX_COSINE);
		cosine = reach / norm;
	}
	kvp_row_set_norm(&towards, 1, dim);
	kvp_haystack_direction(haystack, traits, &rng, key);
	kvp_row_mix(key, 1, &towards, -kvp_row_dot(key, &towards, dim), dim);
	kvp_row_set_norm(key, (float)(norm * sqrt(1 - cosine * cosine)), dim);
	kvp_row_mix(key, 1, &towards, (float)(norm * cosine), dim);
	kvp_row_mix(key, 1, &traits->mean, 1, dim);
	kvp_row_round(key, dim);
}

/* The needles of one KV head are @first and every nr_kv_heads-th after it. */
static double add_other_needles(const struct kvp_haystack *haystack, uint32_t layer, uint32_t first,
				uint32_t needle, const struct kvp_inquiry *inquiry)
{
	const struct kvp_geometry *geometry = haystack->geometry;
	double sum = 1;

	for (uint32_t other = first; other < haystack->nr_needles; other += geometry->nr_kv_heads)
		if (other != needle)
			sum += exp(kvp_oracle_logit(&inquiry->query,
						    kvp_needle_key(haystack, other, layer),
						    geometry->key_dim) -
				   inquiry->log_sum_exp);
	return inquiry->log_sum_exp + log(sum);
}

void kvp_needles_plant(struct kvp_needles *needles, uint32_t layer, uint32_t kv_head)
{
	const struct kvp_haystack *haystack = &needles->haystack;
	const uint32_t stride = haystack->geometry->nr_kv_heads;
	const uint32_t first = (kv_head + stride - layer % stride) % stride;
	struct kvp_inquiry *inquiries = needles->inquiries;
	uint32_t count = 0;

	for (uint32_t needle = first; needle < haystack->nr_needles; needle += stride, count++) {
		struct kvp_place asker = kvp_needles_asker(needles, needle, layer);

		inquiries[count] = (struct kvp_inquiry){ .position = asker.position,
							 .left_out = KVP_NO_POSITION };
		kvp_query_retrieving(haystack, asker, &inquiries[count].query);
		/* An average key, which weighs next to nothing, holds its place meanwhile. */
		*kvp_needle_key(haystack, needle, layer) =
			kvp_haystack_traits(haystack, layer, kv_head)->mean;
	}
	if (needles->margin == KVP_MARGIN_WEIGHT)
		kvp_oracle_attend(haystack, layer, kv_head, inquiries, count);
	for (uint32_t i = 0; i < AIMING_ROUNDS * count; i++) {
		const struct kvp_inquiry *inquiry = &inquiries[i % count];
		uint32_t needle = first + i % count * stride;

		aim(needles, needle, layer, &inquiry->query,
		    add_other_needles(haystack, layer, first, needle, inquiry));
	}
}
