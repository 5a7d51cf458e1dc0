/* histogram.h - percentiles of durations in constant memory. Any thread may add. */
#ifndef KVP_TOOLS_LOAD_HISTOGRAM_H
#define KVP_TOOLS_LOAD_HISTOGRAM_H

#include <stdint.h>

/* 64 buckets per power of two, so a percentile is within 1% of a real sample. */
#define KVP_HISTOGRAM_BITS 6

/* Starts zeroed. */
struct kvp_histogram {
	_Atomic uint64_t count;
	_Atomic uint64_t max;
	_Atomic uint64_t buckets[(65 - KVP_HISTOGRAM_BITS) << KVP_HISTOGRAM_BITS];
};

void kvp_histogram_add(struct kvp_histogram *histogram, uint64_t value);

/* The value that @percent of the samples do not exceed. 0 without samples. */
uint64_t kvp_histogram_percentile(const struct kvp_histogram *histogram, double percent);

#endif
