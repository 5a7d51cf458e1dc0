/* arithmetic.h - the device's arithmetic that NVIDIA's headers do not give the host. */
#ifndef KVP_TESTS_EMULATOR_ARITHMETIC_H
#define KVP_TESTS_EMULATOR_ARITHMETIC_H

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <limits.h>
#include <math.h>

#include <type_traits>

#include "base/half.h"

namespace emu
{

/* Keeps a result from being fused with the next operation. */
template <typename T> static inline T rounded(T value)
{
#ifdef __x86_64__
	asm("" : "+x"(value));
#else
	asm("" : "+m"(value));
#endif
	return value;
}

/* The device's conversions saturate, and turn NaN into 0. */
template <typename T> static inline T saturate(float whole, T lowest, T highest)
{
	if (whole != whole)
		return 0;
	return whole <= (float)lowest ? lowest : whole >= (float)highest ? highest : (T)whole;
}

} // namespace emu

template <typename A, typename B> static inline std::common_type_t<A, B> min(A a, B b)
{
	using T = std::common_type_t<A, B>;

	return (T)b < (T)a || a != a ? b : a;
}

template <typename A, typename B> static inline std::common_type_t<A, B> max(A a, B b)
{
	using T = std::common_type_t<A, B>;

	return (T)b > (T)a || a != a ? b : a;
}

static inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector)
{
	uint64_t bytes = (uint64_t)high << 32 | low;
	auto pick = [=](int i) {
		return (uint32_t)(uint8_t)(bytes >> 8 * (selector >> 4 * i & 7));
	};

	return pick(0) | pick(1) << 8 | pick(2) << 16 | pick(3) << 24;
}

#define __float_as_uint(x) kvp_float_bits(x)
#define __float_as_int(x) ((int)kvp_float_bits(x))
#define __uint_as_float(x) kvp_float_from_bits(x)
#define __int_as_float(x) kvp_float_from_bits(x)
#define __popc(x) __builtin_popcount(x)
#define __popcll(x) __builtin_popcountll(x)
#define __ffs(x) __builtin_ffs(x)
#define __ffsll(x) __builtin_ffsll(x)
#define __umulhi(a, b) ((uint32_t)((uint64_t)(uint32_t)(a) * (uint32_t)(b) >> 32))

static inline int __clz(uint32_t bits)
{
	return bits ? __builtin_clz(bits) : 32;
}

static inline uint32_t __funnelshift_r(uint32_t low, uint32_t high, uint32_t shift)
{
	return ((uint64_t)high << 32 | low) >> (shift & 31);
}

#define __fadd_rn(a, b) emu::rounded((float)(a) + (float)(b))
#define __fsub_rn(a, b) emu::rounded((float)(a) - (float)(b))
#define __fmul_rn(a, b) emu::rounded((float)(a) * (float)(b))
#define __fdiv_rn(a, b) ((float)(a) / (float)(b))
#define __dadd_rn(a, b) emu::rounded((double)(a) + (double)(b))
#define __dmul_rn(a, b) emu::rounded((double)(a) * (double)(b))
#define __fdividef __fdiv_rn
#define __frcp_rn(x) __fdiv_rn(1, x)
#define __fmaf_rn fmaf
#define __fsqrt_rn sqrtf
#define __expf expf
#define __logf logf
#define __log2f log2f
#define __sinf sinf
#define __cosf cosf
#define __sincosf sincosf
#define rsqrtf(x) (1 / sqrtf(x))
#define sincospif(x, sine, cosine) sincosf((float)(remainder(x, 2) * M_PI), sine, cosine)
#define __float2int_rn(x) emu::saturate(rintf(x), INT_MIN, INT_MAX)
#define __float2int_rz(x) emu::saturate(truncf(x), INT_MIN, INT_MAX)
#define __float2int_rd(x) emu::saturate(floorf(x), INT_MIN, INT_MAX)
#define __float2uint_rn(x) emu::saturate(rintf(x), 0u, UINT_MAX)
#define __float2uint_rz(x) emu::saturate(truncf(x), 0u, UINT_MAX)

/* In double, so that there is one rounding that matters. */
static inline __half __hfma(__half a, __half b, __half c)
{
	return __double2half((double)__half2float(a) * __half2float(b) + __half2float(c));
}

static inline __nv_bfloat16 __hfma(__nv_bfloat16 a, __nv_bfloat16 b, __nv_bfloat16 c)
{
	return __double2bfloat16((double)__bfloat162float(a) * __bfloat162float(b) +
				 __bfloat162float(c));
}

template <typename Pair> static inline Pair __hfma2(Pair a, Pair b, Pair c)
{
	return Pair(__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y));
}

#endif
