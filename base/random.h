/* random.h - a seeded generator (SplitMix64) for loads and tests. */
#ifndef KVP_BASE_RANDOM_H
#define KVP_BASE_RANDOM_H

#include <stdint.h>

/* Scrambles a key, for data that is a function of its coordinates. */
static inline uint64_t kvp_mix64(uint64_t key)
{
	key = (key ^ key >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
	key = (key ^ key >> 27) * UINT64_C(0x94d049bb133111eb);
	return key ^ key >> 31;
}

/* Any value is a good initial @state. */
static inline uint64_t kvp_random(uint64_t *state)
{
	*state += UINT64_C(0x9e3779b97f4a7c15);
	return kvp_mix64(*state);
}

/* Uniform in [0, @bound). */
static inline uint32_t kvp_random_below(uint64_t *state, uint32_t bound)
{
	return (uint32_t)((kvp_random(state) >> 32) * bound >> 32);
}

/* Uniform in [0, 1). */
static inline double kvp_random_unit(uint64_t *state)
{
	return (double)(kvp_random(state) >> 11) * 0x1p-53;
}

#endif
