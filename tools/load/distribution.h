/* distribution.h - random lengths and delays. */
#ifndef KVP_TOOLS_LOAD_DISTRIBUTION_H
#define KVP_TOOLS_LOAD_DISTRIBUTION_H

#include <stdint.h>

/* No length exceeds this many times the mean. */
#define KVP_LENGTH_TAIL 16

enum kvp_distribution {
	KVP_DIST_FIXED,
	KVP_DIST_UNIFORM,
	KVP_DIST_EXPONENTIAL,
	KVP_DIST_LOGNORMAL,
};

/* Indexed by the enum; ends with NULL. */
extern const char *const kvp_distribution_names[];

/* At least 1. */
uint32_t kvp_draw_length(uint64_t *rng, enum kvp_distribution shape, uint32_t mean);

/* An exponential delay, as between the events of a Poisson process. */
uint64_t kvp_draw_delay_ns(uint64_t *rng, double mean_seconds);

#endif
