/* distribution.c - random lengths and delays. */
#include "tools/load/distribution.h"

#include <math.h>

#include "base/random.h"
#include "base/util.h"

const char *const kvp_distribution_names[] = {
	"fixed", "uniform", "exponential", "lognormal", NULL,
};

static double exponential(uint64_t *rng)
{
	return -log(1 - kvp_random_unit(rng));
}

static double normal(uint64_t *rng)
{
	double radius = sqrt(2 * exponential(rng));

	return radius * cos(2 * M_PI * kvp_random_unit(rng));
}

/* Each shape has mean 1. */
static double draw_factor(uint64_t *rng, enum kvp_distribution shape)
{
	switch (shape) {
	case KVP_DIST_UNIFORM:
		return 2 * kvp_random_unit(rng);
	case KVP_DIST_EXPONENTIAL:
		return exponential(rng);
	case KVP_DIST_LOGNORMAL:
		return exp(normal(rng) - 0.5);
	default:
		return 1;
	}
}

uint32_t kvp_draw_length(uint64_t *rng, enum kvp_distribution shape, uint32_t mean)
{
	double length = round(fmin(draw_factor(rng, shape), KVP_LENGTH_TAIL) * mean);

	return kvp_clamp((uint64_t)length, 1, UINT32_MAX);
}

uint64_t kvp_draw_delay_ns(uint64_t *rng, double mean_seconds)
{
	return (uint64_t)(exponential(rng) * mean_seconds * 1e9);
}
