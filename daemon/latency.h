/* latency.h - a histogram of durations that any thread may add to. It starts as zeros. */
#ifndef KVP_DAEMON_LATENCY_H
#define KVP_DAEMON_LATENCY_H

#include <stdatomic.h>
#include <stdint.h>

/* From 4 microseconds to 4 seconds, and one for the rest. */
#define KVP_LATENCY_BUCKETS 12

struct kvp_latency {
	_Atomic uint64_t counts[KVP_LATENCY_BUCKETS]; /* each of its own range alone */
	_Atomic uint64_t sum_ns;
};

/* The inclusive upper bound of any bucket but the last. */
static inline uint64_t kvp_latency_bound_ns(uint32_t bucket)
{
	return UINT64_C(4000) << 2 * bucket;
}

static inline void kvp_latency_add(struct kvp_latency *latency, uint64_t duration_ns)
{
	uint32_t bucket = 0;

	while (bucket < KVP_LATENCY_BUCKETS - 1 && duration_ns > kvp_latency_bound_ns(bucket))
		bucket++;
	atomic_fetch_add_explicit(&latency->counts[bucket], 1, memory_order_relaxed);
	atomic_fetch_add_explicit(&latency->sum_ns, duration_ns, memory_order_relaxed);
}

#endif
