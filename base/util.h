/* util.h - small helpers that every layer uses. */
#ifndef KVP_BASE_UTIL_H
#define KVP_BASE_UTIL_H

#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <time.h>

#include "base/anywhere.h"

#define KIB (UINT64_C(1) << 10)
#define MIB (UINT64_C(1) << 20)
#define GIB (UINT64_C(1) << 30)

#define ARRAY_SIZE(array) (sizeof(array) / sizeof((array)[0]))
#define container_of(ptr, type, member) ((type *)(void *)((char *)(ptr)-offsetof(type, member)))

/*
 * Also builds a plain loop for AVX2, chosen when the library is loaded. Without FMA the results
 * are the same. The choice would run before a sanitizer's runtime is ready.
 * Only for static functions: GCC exports any other, whatever its visibility.
 */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && \
	!defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
#define KVP_WIDE_LOOPS __attribute__((target_clones("avx2", "default")))
#else
#define KVP_WIDE_LOOPS
#endif

KVP_ANYWHERE uint64_t kvp_min(uint64_t a, uint64_t b)
{
	return a < b ? a : b;
}

KVP_ANYWHERE uint64_t kvp_max(uint64_t a, uint64_t b)
{
	return a > b ? a : b;
}

KVP_ANYWHERE uint64_t kvp_clamp(uint64_t value, uint64_t low, uint64_t high)
{
	return kvp_max(low, kvp_min(value, high));
}

/* @a - @b, stopping at zero. */
KVP_ANYWHERE uint64_t kvp_excess(uint64_t a, uint64_t b)
{
	return a > b ? a - b : 0;
}

KVP_ANYWHERE uint64_t kvp_div_up(uint64_t value, uint64_t unit)
{
	return (value + unit - 1) / unit;
}

KVP_ANYWHERE uint64_t kvp_round_up(uint64_t value, uint64_t unit)
{
	return kvp_div_up(value, unit) * unit;
}

/* The monotonic clock. */
uint64_t kvp_now_ns(void);

static inline struct timespec kvp_timespec(uint64_t ns)
{
	const struct timespec time = { (time_t)(ns / 1000000000), (long)(ns % 1000000000) };

	return time;
}

/* One wait on @cond. Returns false if that clock has reached @limit_ns. */
bool kvp_wait_until(pthread_cond_t *cond, pthread_mutex_t *lock, uint64_t limit_ns);

/* Returned by value, so that kvp_size_format(n).text can be an argument of printf. */
struct kvp_size_text {
	char text[16];
};

/* "512 B", "1.5 MiB". */
struct kvp_size_text kvp_size_format(uint64_t bytes);

/* Starts a thread with all signals blocked: they belong to the host process. */
int kvp_thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *arg);

#endif
