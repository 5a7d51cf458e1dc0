/* decode_halves.cuh - make the 16-bit operands of matrix products from floats and from codes. */
#ifndef KVP_KERNELS_CUDA_DECODE_HALVES_CUH
#define KVP_KERNELS_CUDA_DECODE_HALVES_CUH

#include "kernels/cuda/token.cuh"

#define BOTH_HALVES 0x10001u

template <typename To, typename From> static __device__ __forceinline__ To same_bits(From from)
{
	To to;

	static_assert(sizeof(to) == sizeof(from));
	memcpy((void *)&to, (const void *)&from, sizeof(to));
	return to;
}

template <bool BF16>
static __device__ __forceinline__ void multiply(float (&d)[4], const uint32_t (&a)[4],
						const uint32_t (&b)[2])
{
	if constexpr (BF16)
		kvp_mma_bf16(d, a, b);
	else
		kvp_mma_f16(d, a, b);
}

template <bool BF16> static __device__ __forceinline__ uint32_t narrow(float value)
{
	if constexpr (BF16)
		return __bfloat16_as_ushort(__float2bfloat16_rn(value));
	else
		return __half_as_ushort(__float2half_rn(value));
}

/* The low half of the result is near @rough, and the high half is the rest of @value. */
template <bool BF16> static __device__ __forceinline__ uint32_t split(float value, float rough)
{
	const uint32_t first = narrow<BF16>(rough);
	const float rest = value - (BF16 ? kvp_bf16_to_float(first) : kvp_widen_f16(first));

	return first | narrow<BF16>(rest) << 16;
}

/* A power of two that takes some floats to the top of f16's range, and its inverse. */
struct f16_fit {
	float factor;
	float inverse;
};

/* Takes @peak, which is not negative, to [2^14, 2^15), unless it is below 2^-112. */
static __device__ __forceinline__ f16_fit fit_f16(float peak)
{
	const uint32_t field = kvp_float_bits(fmaxf(peak, 0x1p-112f)) >> 23;

	return { kvp_float_from_bits((2 * 127 + 14 - field) << 23),
		 kvp_float_from_bits((field - 14) << 23) };
}

/*
 * The pair of codes at bit @at of both halves of @word, less top / 2, as exact f16. A code
 * is put into the mantissa of the power of two that makes its lowest bit count 1. With @at
 * in [1, 10 - bits] there is a bit below it for the half in top / 2.
 */
static __device__ __forceinline__ uint32_t centred_codes(uint32_t word, uint32_t top, uint32_t at)
{
	const uint32_t power = ((25 - at) << 10) * BOTH_HALVES;
	const uint32_t codes = kvp_and_or(word, (top << at) * BOTH_HALVES, power);
	const uint32_t middle = (top << (at - 1)) * BOTH_HALVES | power;

	return same_bits<uint32_t>(__hsub2(same_bits<__half2>(codes), same_bits<__half2>(middle)));
}

#endif
