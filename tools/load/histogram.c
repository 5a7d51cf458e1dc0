/* histogram.c - percentiles of durations in constant memory. */
#include "tools/load/histogram.h"

#include <math.h>
#include <stdatomic.h>

#include "base/util.h"

static size_t bucket_of(uint64_t value)
{
	unsigned int shift = kvp_excess(63 - __builtin_clzll(value | 1), KVP_HISTOGRAM_BITS);

	return ((size_t)shift << KVP_HISTOGRAM_BITS) + (value >> shift);
}

static uint64_t middle_of(size_t bucket)
{
	unsigned int shift = kvp_excess(bucket >> KVP_HISTOGRAM_BITS, 1);
	uint64_t leading = bucket - ((size_t)shift << KVP_HISTOGRAM_BITS);

	return (leading << shift) + (UINT64_C(1) << shift) / 2;
}

void kvp_histogram_add(struct kvp_histogram *histogram, uint64_t value)
{
	uint64_t max = histogram->max;

	while (value > max)
		if (atomic_compare_exchange_weak(&histogram->max, &max, value))
			break;
	histogram->buckets[bucket_of(value)]++;
	histogram->count++;
}

uint64_t kvp_histogram_percentile(const struct kvp_histogram *histogram, double percent)
{
	uint64_t rank = (uint64_t)ceil((double)histogram->count * percent / 100);
	uint64_t seen = 0;
	size_t bucket = 0;

	if (rank >= histogram->count)
		return histogram->max;
	while ((seen += histogram->buckets[bucket]) < kvp_max(rank, 1))
		bucket++;
	return kvp_min(middle_of(bucket), histogram->max);
}
