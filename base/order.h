/* order.h - sort and select among 64-bit keys. */
#ifndef KVP_BASE_ORDER_H
#define KVP_BASE_ORDER_H

#include <stddef.h>

#include "base/half.h"

/* Bits that compare as the floats do, with NaN lowest. */
static inline uint32_t kvp_float_order(float value)
{
	uint32_t bits = kvp_float_bits(value + 0.0f);
	uint32_t order = bits ^ (-(bits >> 31) | 1u << 31);

	return kvp_choose((int32_t)(bits & INT32_MAX) > 0x7f800000, 0, order);
}

/* Merges rising runs, so it is fast on keys that are nearly sorted. @spare is as long as @keys. */
void kvp_sort(uint64_t *keys, uint64_t *spare, size_t nr_keys);

/* The key that would be at index @nth if they were sorted. Reorders them. */
uint64_t kvp_select(uint64_t *keys, size_t nr_keys, size_t nth);

#endif
