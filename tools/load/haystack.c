/*
 * haystack.c - keys and values with a real model's norms, as functions of their coordinates.
 *
 * A key is its head's mean plus noise, and neighbours have no more in common than any two
 * tokens, so no page is easier to summarize than another.
 * docs/load-needles.md has the measurements.
 */
#include "tools/load/haystack.h"

#include <errno.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/random.h"
#include "base/util.h"

/* Noise is the sum of three windows on the pool, which stays in the CPU's cache. */
#define POOL_BITS 13
#define POOL_SIZE (1u << POOL_BITS)

#define MEASURED_DIM 64
#define Z_OF_90TH 1.2816
#define MAX_Z 2.0

/*
 * Channels differ in scale by up to e to this power, either way, and queries follow suit.
 * Were they alike, the measured norms would give logits only 0.7 of their measured spread.
 */
#define UNEVENNESS 1.05
#define QUIET_SCALE 0.25
#define GOLDEN_RATIO 0.6180339887498949
#define SINK_MARK 16
#define RECENT_MARK 8

static const struct kvp_range mean_norms = { 9.1, 11.8, 14.2 };
static const struct kvp_range spreads = { 10.1, 12.2, 14.1 };
static const struct kvp_range jitters = { 0.09, 0.12, 0.16 };

double kvp_range_at(struct kvp_range range, double z)
{
	double reach = fmin(fabs(z), MAX_Z) / Z_OF_90TH;

	return range.median + reach * ((z < 0 ? range.low : range.high) - range.median);
}

uint64_t kvp_haystack_rng(const struct kvp_haystack *haystack, enum kvp_draw draw,
			  struct kvp_place place)
{
	return kvp_mix64(kvp_mix64(haystack->seed) ^
			 ((uint64_t)draw << 56 | (uint64_t)place.layer << 44 |
			  (uint64_t)place.head << 32 | place.position));
}

double kvp_haystack_normal(const struct kvp_haystack *haystack, uint64_t *rng)
{
	return haystack->normals[kvp_random_below(rng, POOL_SIZE)];
}

static inline void shaped_noise(const struct kvp_haystack *haystack,
				const struct kvp_row *restrict shape, uint64_t *rng,
				struct kvp_row *restrict out)
{
	const size_t dim = haystack->geometry->key_dim;
	uint64_t bits = kvp_random(rng);
	const float *restrict a = haystack->normals + bits % POOL_SIZE;
	const float *restrict b = haystack->normals + (bits >> POOL_BITS) % POOL_SIZE;
	const float *restrict c = haystack->normals + (bits >> 2 * POOL_BITS) % POOL_SIZE;

	for (size_t i = 0; i < dim; i += KVP_ROW_LANES)
		for (size_t j = 0; j < KVP_ROW_LANES; j++)
			out->at[i + j] = shape->at[i + j] * (a[i + j] + b[i + j] + c[i + j]);
}

void kvp_haystack_direction(const struct kvp_haystack *haystack,
			    const struct kvp_key_traits *traits, uint64_t *rng, struct kvp_row *out)
{
	shaped_noise(haystack, &traits->shape, rng, out);
	memset(out->at, 0, KVP_NR_QUIET_CHANNELS * sizeof(float));
	kvp_row_set_norm(out, 1, haystack->geometry->key_dim);
}

static uint32_t far_tokens(const struct kvp_haystack *haystack)
{
	return haystack->context - KVP_HAYSTACK_SINKS - KVP_HAYSTACK_RECENT;
}

struct kvp_place kvp_needle_place(const struct kvp_haystack *haystack, uint32_t needle,
				  uint32_t layer)
{
	uint64_t depth = (2 * (uint64_t)needle + 1) * far_tokens(haystack) /
			 (2 * (uint64_t)haystack->nr_needles);

	return (struct kvp_place){ layer, (needle + layer) % haystack->geometry->nr_kv_heads,
				   KVP_HAYSTACK_SINKS + depth };
}

static uint32_t needle_at(const struct kvp_haystack *haystack, struct kvp_place place)
{
	uint64_t depth = kvp_excess(place.position, KVP_HAYSTACK_SINKS);
	uint64_t needle = depth * haystack->nr_needles / far_tokens(haystack);
	struct kvp_place nearest;

	if (needle >= haystack->nr_needles)
		return KVP_NO_NEEDLE;
	nearest = kvp_needle_place(haystack, needle, place.layer);
	return nearest.position == place.position && nearest.head == place.head ? needle :
										  KVP_NO_NEEDLE;
}

KVP_WIDE_LOOPS static void ordinary_key(const struct kvp_haystack *haystack, struct kvp_place place,
					struct kvp_row *out)
{
	const struct kvp_key_traits *traits =
		kvp_haystack_traits(haystack, place.layer, place.head);
	const size_t dim = haystack->geometry->key_dim;
	uint64_t rng = kvp_haystack_rng(haystack, KVP_DRAW_KEY, place);
	float norm =
		traits->spread * expf(traits->jitter * (float)kvp_haystack_normal(haystack, &rng));
	bool is_sink = place.position < KVP_HAYSTACK_SINKS;

	shaped_noise(haystack, &traits->shape, &rng, out);
	kvp_row_mix(out, is_sink ? 0 : norm / kvp_row_norm(out, dim), &traits->mean, 1, dim);
	if (is_sink)
		out->at[KVP_CHANNEL_SINK] += traits->marks[KVP_CHANNEL_SINK];
	if (place.position >= haystack->context - KVP_HAYSTACK_RECENT)
		out->at[KVP_CHANNEL_RECENT] += traits->marks[KVP_CHANNEL_RECENT];
	kvp_row_round(out, dim);
}

void kvp_haystack_key(const struct kvp_haystack *haystack, struct kvp_place place,
		      struct kvp_row *out)
{
	uint32_t needle = needle_at(haystack, place);

	if (needle == KVP_NO_NEEDLE)
		ordinary_key(haystack, place, out);
	else
		*out = *kvp_needle_key(haystack, needle, place.layer);
}

/* As in the ordinary load: either sign, and magnitudes from 1/8 to 2. */
static inline void fill_lanes(uint64_t *rng, float *out)
{
	uint16_t noise[KVP_ROW_LANES];

	for (size_t i = 0; i < KVP_ROW_LANES; i += sizeof(uint64_t) / sizeof(*noise)) {
		uint64_t word = (kvp_random(rng) & 0x81ff81ff81ff81ff) | 0x3e003e003e003e00;

		memcpy(noise + i, &word, sizeof(word));
	}
	for (size_t i = 0; i < KVP_ROW_LANES; i++)
		out[i] = kvp_bf16_to_float(noise[i]);
}

void kvp_haystack_value(const struct kvp_haystack *haystack, struct kvp_place place,
			struct kvp_row *out)
{
	const size_t dim = haystack->geometry->value_dim, end = kvp_round_up(dim, KVP_ROW_LANES);
	uint64_t rng = kvp_haystack_rng(haystack, KVP_DRAW_VALUE, place);

	for (size_t i = 0; i < end; i += KVP_ROW_LANES)
		fill_lanes(&rng, out->at + i);
	for (size_t i = dim; i < end; i++)
		out->at[i] = 0;
}

static void fill_pool(const struct kvp_haystack *haystack)
{
	uint64_t rng = haystack->seed;

	for (size_t i = 0; i < POOL_SIZE + KVP_MAX_HEAD_DIM; i++) {
		double radius = sqrt(-2 * log(1 - kvp_random_unit(&rng)));

		haystack->normals[i] = (float)(radius * cos(2 * M_PI * kvp_random_unit(&rng)));
	}
}

static void draw_traits(const struct kvp_haystack *haystack, uint32_t layer, uint32_t head)
{
	struct kvp_key_traits *traits = kvp_haystack_traits(haystack, layer, head);
	uint64_t rng =
		kvp_haystack_rng(haystack, KVP_DRAW_TRAITS, (struct kvp_place){ layer, head, 0 });
	const uint32_t dim = haystack->geometry->key_dim;
	const float scale = haystack->norm_scale;
	double phase = kvp_random_unit(&rng);

	for (uint32_t i = 0; i < dim; i++) {
		double level = 2 * fmod(phase + i * GOLDEN_RATIO, 1) - 1;

		traits->shape.at[i] =
			(float)(i < KVP_NR_QUIET_CHANNELS ? QUIET_SCALE : exp(UNEVENNESS * level));
		traits->mean.at[i] = (float)kvp_haystack_normal(haystack, &rng);
	}
	kvp_row_set_norm(&traits->shape, 1, dim);
	kvp_row_set_norm(
		&traits->mean,
		scale * (float)kvp_range_at(mean_norms, kvp_haystack_normal(haystack, &rng)), dim);
	kvp_haystack_direction(haystack, traits, &rng, &traits->favourite);
	traits->spread = scale * (float)kvp_range_at(spreads, kvp_haystack_normal(haystack, &rng));
	traits->jitter = (float)kvp_range_at(jitters, kvp_haystack_normal(haystack, &rng));
	traits->marks[KVP_CHANNEL_SINK] = scale * SINK_MARK;
	traits->marks[KVP_CHANNEL_RECENT] = scale * RECENT_MARK;
}

int kvp_haystack_init(struct kvp_haystack *haystack)
{
	const struct kvp_geometry *geometry = haystack->geometry;
	const size_t nr_layers = geometry->nr_layers;

	haystack->norm_scale = sqrtf((float)geometry->key_dim / MEASURED_DIM);
	haystack->normals = calloc(POOL_SIZE + KVP_MAX_HEAD_DIM, sizeof(float));
	haystack->traits = calloc(nr_layers * geometry->nr_kv_heads, sizeof(*haystack->traits));
	haystack->needle_keys = calloc(nr_layers * haystack->nr_needles, sizeof(struct kvp_row));
	if (!haystack->normals || !haystack->traits || !haystack->needle_keys)
		return kvp_fail(-ENOMEM, "out of memory");
	fill_pool(haystack);
	for (uint32_t layer = 0; layer < nr_layers; layer++) {
		for (uint32_t head = 0; head < geometry->nr_kv_heads; head++)
			draw_traits(haystack, layer, head);
		for (uint32_t needle = 0; needle < haystack->nr_needles; needle++)
			ordinary_key(haystack, kvp_needle_place(haystack, needle, layer),
				     kvp_needle_key(haystack, needle, layer));
	}
	return 0;
}

void kvp_haystack_destroy(struct kvp_haystack *haystack)
{
	free(haystack->needle_keys);
	free(haystack->traits);
	free(haystack->normals);
}
