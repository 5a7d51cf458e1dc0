/*
 * floats.h - loops over arrays of floats, written so that they vectorize.
 *
 * They are inline so that each kernel compiles them for its own instruction set.
 */
#ifndef KVP_KERNELS_FLOATS_H
#define KVP_KERNELS_FLOATS_H

#include <stddef.h>

#include "base/half.h"

/*
 * For functions whose constant arguments choose the code, and their loops. With
 * a sanitizer's checks in every copy they take minutes to compile, so there is one.
 */
#ifdef __CUDACC__
#define KVP_TEMPLATE KVP_ANYWHERE
#elif defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define KVP_TEMPLATE static __attribute__((noinline, noclone, unused))
#define KVP_UNROLL _Pragma("GCC unroll 1")
#else
#define KVP_TEMPLATE static inline __attribute__((always_inline))
#define KVP_UNROLL _Pragma("GCC unroll 8")
#endif

/* Fused where that is one instruction, which ISO C does not let the compiler do unasked. */
KVP_ANYWHERE float kvp_multiply_add(float a, float b, float c)
{
#ifdef __FP_FAST_FMAF
	return __builtin_fmaf(a, b, c);
#else
	return a * b + c;
#endif
}

/* The compiler may not reorder one chain of additions, but it can put eight side by side. */
#define KVP_CHAINS 8

static inline float kvp_chains_sum(const float *sums)
{
	return ((sums[0] + sums[4]) + (sums[2] + sums[6])) +
	       ((sums[1] + sums[5]) + (sums[3] + sums[7]));
}

static inline float kvp_floats_sum(const float *values, size_t count)
{
	float sums[KVP_CHAINS] = { 0 };

	for (; count >= KVP_CHAINS; values += KVP_CHAINS, count -= KVP_CHAINS)
		for (size_t i = 0; i < KVP_CHAINS; i++)
			sums[i] += values[i];
	for (size_t i = 0; i < count; i++)
		sums[i] += values[i];
	return kvp_chains_sum(sums);
}

static inline float kvp_floats_dot(const float *a, const float *b, size_t count)
{
	float sums[KVP_CHAINS] = { 0 };

	for (; count >= KVP_CHAINS; a += KVP_CHAINS, b += KVP_CHAINS, count -= KVP_CHAINS)
		for (size_t i = 0; i < KVP_CHAINS; i++)
			sums[i] += a[i] * b[i];
	for (size_t i = 0; i < count; i++)
		sums[i] += a[i] * b[i];
	return kvp_chains_sum(sums);
}

/* The largest magnitude. Magnitudes order like their bits, and then NaN wins. */
static inline float kvp_floats_peak(const float *values, size_t count)
{
	int32_t peak = 0;

	for (size_t i = 0; i < count; i++) {
		int32_t size = kvp_float_bits(values[i]) & INT32_MAX;

		peak = size > peak ? size : peak;
	}
	return kvp_float_from_bits(peak);
}

/* @to may be @from. */
static inline void kvp_floats_scale(float *to, const float *from, float factor, size_t count)
{
	KVP_CPU_UNROLL(4)
	for (size_t i = 0; i < count; i++)
		to[i] = factor * from[i];
}

/* NaN gives @low. */
KVP_ANYWHERE float kvp_float_clamp(float value, float low, float high)
{
	value = value > low ? value : low;
	return value < high ? value : high;
}

#define KVP_F16_MAX 65504.0f

/* The least f16 that is no less than @value. */
KVP_ANYWHERE uint16_t kvp_f16_above(float value)
{
	uint16_t half = kvp_float_to_f16(value);

	if (kvp_f16_to_float(half) < value)
		return value > 0 ? half + 1 : half - 1;
	return half;
}

KVP_ANYWHERE uint16_t kvp_f16_below(float value)
{
	return kvp_f16_above(-value) ^ 0x8000;
}

#endif
