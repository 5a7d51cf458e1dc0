/*
 * forecast.c - turn the life table into each class's worth at each age.
 *
 * A rate is of reuse per unit of logarithmic age. Where nothing is known it is the same
 * for all classes and ages, which makes worth fall with age alone: the order of LRU.
 */
#include "blockstore/reuse/forecast.h"

#include <math.h>

#include "blockstore/reuse/survival.h"

#define FIRST_RATE 0.05f
/* How many reuses each guess counts as: of the pooled rate, a class's ratio to it, and a band's. */
#define POOL_PRIOR 1.0f
#define RATIO_PRIOR 4.0f
#define BAND_PRIOR 8.0f
/* How much a band's evidence counts for the ratio an octave away. */
#define NEIGHBOUR_WEIGHT 0.5f
#define MAX_CHANCE 0.98f
#define LEAST_WORTH_LOG2 (-40)

struct bands {
	unsigned count; /* up to the last that any block has reached, and a few more */
	float widths[KVP_NR_BANDS]; /* in requests */
	float spans[KVP_NR_BANDS]; /* in logarithmic age */
	float progress[KVP_NR_BANDS]; /* how far through it the waiting blocks are */
};

/* In runs, which are independent as blocks are not. */
struct evidence {
	float reused[KVP_NR_BANDS];
	float exposure[KVP_NR_BANDS]; /* blocks at risk, times the span */
};

static void measure_bands(struct bands *bands, uint32_t now)
{
	float age = 0;

	bands->count = KVP_NR_BANDS;
	for (unsigned band = 0; band < KVP_NR_BANDS; band++) {
		uint32_t stretch = 1u << kvp_band_level(band);
		/* Half of the blocks join a level's first band halfway through its stretch. */
		bool joined = stretch > 1 && band % KVP_OCTAVE_BANDS == 0;

		bands->widths[band] = (float)stretch * (joined ? 0.75f : 1);
		age += bands->widths[band];
		bands->spans[band] = bands->widths[band] / age;
		bands->progress[band] = (float)(now % stretch + 1) / (float)stretch;
	}
}

static void gather(const struct kvp_survival *table, const struct bands *bands, unsigned class,
		   struct evidence *evidence)
{
	float runs_per_weight;

	*evidence = (struct evidence){ 0 };
	if (!table || table->run_squares[class] == 0)
		return;
	runs_per_weight = table->run_weights[class] / table->run_squares[class];
	for (unsigned band = 1; band < bands->count; band++) {
		float at_risk = table->reused[band][class] + table->passed[band][class] +
				(float)table->waiting[band][class] * bands->progress[band];

		evidence->reused[band] = table->reused[band][class] * runs_per_weight;
		evidence->exposure[band] = at_risk * runs_per_weight * bands->spans[band];
	}
}

static unsigned family_of(unsigned class)
{
	return class >= KVP_CLASS_SHARED && class < KVP_CLASS_TAIL;
}

/* Each band starts from the rate of the one before. */
static void pool(const struct kvp_survival *table, const struct bands *bands, unsigned family,
		 float *rates)
{
	struct evidence all = { 0 }, one;
	float rate = FIRST_RATE;

	for (unsigned class = 0; class < KVP_NR_CLASSES; class ++) {
		if (class == KVP_CLASS_TAIL || class == KVP_CLASS_NEVER ||
		    family_of(class) != family)
			continue;
		gather(table, bands, class, &one);
		for (unsigned band = 0; band < bands->count; band++) {
			all.reused[band] += one.reused[band];
			all.exposure[band] += one.exposure[band];
		}
	}
	for (unsigned band = 0; band < bands->count; band++) {
		rate = (all.reused[band] + POOL_PRIOR) / (all.exposure[band] + POOL_PRIOR / rate);
		rates[band] = rate;
	}
}

/* What a class is expected to be worth beside the pool, before it has been seen. */
static float first_ratio(unsigned class)
{
	switch (class) {
	case KVP_CLASS_LIKELY:
	case KVP_CLASS_LIKELY_AGAIN:
		return 16;
	case KVP_CLASS_TAIL:
	case KVP_CLASS_NEVER:
		return 0;
	default:
		return 1;
	}
}

/* Gives each value the sum of all, with weights that fall with distance. */
static void blur(float *values, unsigned count)
{
	float step = powf(NEIGHBOUR_WEIGHT, 1.0f / KVP_OCTAVE_BANDS), above[KVP_NR_BANDS], sum = 0;

	for (unsigned band = count; band--;) {
		above[band] = sum;
		sum = (sum + values[band]) * step + 0x1p-60f;
	}
	sum = 0;
	for (unsigned band = 0; band < count; band++) {
		sum = sum * step + values[band] + 0x1p-60f;
		values[band] = sum + above[band];
	}
}

/* A band's own evidence is shrunk toward the pool's rate, times the class's ratio near that age. */
static void estimate_chances(const struct evidence *evidence, const struct bands *bands,
			     const float *pooled, float prior, float *chances)
{
	float seen[KVP_NR_BANDS], expected[KVP_NR_BANDS];

	for (unsigned band = 0; band < bands->count; band++) {
		seen[band] = evidence->reused[band];
		expected[band] = evidence->exposure[band] * pooled[band];
	}
	blur(seen, bands->count);
	blur(expected, bands->count);
	for (unsigned band = 0; band < bands->count; band++) {
		float ratio = (seen[band] + RATIO_PRIOR * fminf(prior, 1)) /
			      (expected[band] + RATIO_PRIOR / fmaxf(prior, 1));
		float guess = pooled[band] * ratio;
		float rate = guess * (evidence->reused[band] + BAND_PRIOR) /
			     (evidence->exposure[band] * guess + BAND_PRIOR);

		chances[band] = fminf(rate * bands->spans[band], MAX_CHANCE);
	}
}

static uint8_t quantize(float hits_per_request)
{
	float steps = (log2f(hits_per_request + 0x1p-60f) - LEAST_WORTH_LOG2) * KVP_WORTH_OCTAVE;

	return steps > 0 ? (uint8_t)steps : 0;
}

/* What one block that enters a stretch of bands can expect in it. */
struct stay {
	float hits, requests, survivors;
};

/*
 * A block is worth its hits per request of waiting, if it is kept to the best horizon.
 * Going from old to young, a band takes in the stays after it for as long as they
 * raise that ratio, so that each is taken in only once.
 */
static void publish(_Atomic uint8_t *worth, const struct bands *bands, const float *chances)
{
	struct stay stays[KVP_NR_BANDS];
	unsigned nr_stays = 0;
	uint8_t next = 0;

	for (unsigned band = bands->count; band--;) {
		float chance = chances[band];
		struct stay stay = { chance, bands->widths[band] * (1 - chance / 2), 1 - chance };
		uint8_t own;

		for (; nr_stays; nr_stays--) {
			const struct stay *later = &stays[nr_stays - 1];

			if (later->hits * stay.requests <= stay.hits * later->requests)
				break;
			stay.hits += stay.survivors * later->hits;
			stay.requests += stay.survivors * later->requests;
			stay.survivors *= later->survivors;
		}
		stays[nr_stays++] = stay;
		own = quantize(stay.hits / stay.requests);
		/* In a band one request wide, a block has already had its chance. */
		atomic_store_explicit(&worth[band], kvp_band_level(band) ? own : next,
				      memory_order_relaxed);
		next = own;
	}
}

void kvp_forecast_fit(struct kvp_forecast *forecast, const struct kvp_survival *table)
{
	float pooled[2][KVP_NR_BANDS], chances[KVP_NR_BANDS];
	struct evidence evidence;
	struct bands bands;

	measure_bands(&bands, kvp_forecast_now(forecast));
	pool(table, &bands, 0, pooled[0]);
	pool(table, &bands, 1, pooled[1]);
	for (unsigned class = 0; class < KVP_NR_CLASSES; class ++) {
		gather(table, &bands, class, &evidence);
		estimate_chances(&evidence, &bands, pooled[family_of(class)], first_ratio(class),
				 chances);
		publish(forecast->worth[class], &bands, chances);
	}
}
