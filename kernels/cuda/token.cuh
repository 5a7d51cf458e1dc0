/*
 * token.cuh - one key or value, as floats in the registers of a warp.
 *
 * The whole warp calls each function here, with the same arguments but for the token.
 * Blocks are one-dimensional.
 */
#ifndef KVP_KERNELS_CUDA_TOKEN_CUH
#define KVP_KERNELS_CUDA_TOKEN_CUH

#include "kernels/cuda/launch.h"
#include "kernels/cuda/ptx.cuh"
#include "kernels/rope_pair.h"

#define KVP_WARP_LANES 32
#define KVP_WHOLE_WARP 0xffffffffu
#define KVP_TOKEN_FLOATS (KVP_LAYOUT_MAX_DIM / KVP_WARP_LANES)

/* Unrolled, so that what @i indexes stays in registers. */
#ifdef __CUDACC__
#define kvp_unrolled(i, count) _Pragma("unroll") for (uint32_t i = 0; (i) < (count); (i)++)
#else
#define kvp_unrolled(i, count) for (uint32_t i = 0; (i) < (count); (i)++)
#endif

/* The floats that any lane has of @dim channels, so the body may shuffle. */
#define kvp_for_each_float(i, dim) \
	kvp_unrolled(i, KVP_TOKEN_FLOATS) \
		if ((i)*KVP_WARP_LANES < (dim))
/* Those that this lane has. */
#define kvp_for_each_channel(i, dim) \
	kvp_unrolled(i, KVP_TOKEN_FLOATS) \
		if (kvp_channel(i) < (dim))

/* at[i] is channel kvp_channel(i), and 0 beyond the token's width. */
struct kvp_token {
	float at[KVP_TOKEN_FLOATS];
};

static __device__ __forceinline__ uint32_t kvp_warp_lane()
{
	return threadIdx.x % KVP_WARP_LANES;
}

/* Among all the warps of the grid's first dimension. */
static __device__ __forceinline__ uint32_t kvp_warp_index()
{
	return blockIdx.x * (blockDim.x / KVP_WARP_LANES) + threadIdx.x / KVP_WARP_LANES;
}

static __device__ __forceinline__ uint32_t kvp_channel(uint32_t i)
{
	return i * KVP_WARP_LANES + kvp_warp_lane();
}

static __device__ __forceinline__ float kvp_lanes_sum(float value)
{
	kvp_unrolled(stage, 5)
		value += __shfl_xor_sync(KVP_WHOLE_WARP, value, 1 << stage);
	return value;
}

/* NaN loses. */
static __device__ __forceinline__ float kvp_lanes_max(float value)
{
	kvp_unrolled(stage, 5)
		value = fmaxf(value, __shfl_xor_sync(KVP_WHOLE_WARP, value, 1 << stage));
	return value;
}

static __device__ __forceinline__ bool kvp_is_finite(float value)
{
	return fabsf(value) < INFINITY;
}

static __device__ __forceinline__ float kvp_widen_f16(uint16_t half)
{
	return __half2float(__ushort_as_half(half));
}

/* Elements are @step apart. The branches are outside the loops, so that the loads overlap. */
static __device__ __forceinline__ kvp_token kvp_token_read(const void *from, enum kvp_format type,
							   uint32_t dim, uint32_t step)
{
	kvp_token token = {};

	if (type == KVP_FORMAT_F32) {
		kvp_for_each_channel(i, dim)
			token.at[i] = ((const float *)from)[kvp_channel(i) * step];
		return token;
	}

	uint16_t halves[KVP_TOKEN_FLOATS] = {};

	kvp_for_each_channel(i, dim)
		halves[i] = ((const uint16_t *)from)[kvp_channel(i) * step];
	kvp_for_each_float(i, dim)
		token.at[i] = type == KVP_FORMAT_F16 ? kvp_widen_f16(halves[i]) :
						       kvp_bf16_to_float(halves[i]);
	return token;
}

static __device__ __forceinline__ void kvp_token_write(void *to, enum kvp_format type, uint32_t dim,
						       uint32_t step, const kvp_token &token)
{
	kvp_for_each_channel(i, dim) {
		uint32_t index = kvp_channel(i) * step;

		if (type == KVP_FORMAT_F32)
			((float *)to)[index] = token.at[i];
		else if (type == KVP_FORMAT_F16)
			((__half *)to)[index] = __float2half_rn(token.at[i]);
		else
			((__nv_bfloat16 *)to)[index] = __float2bfloat16_rn(token.at[i]);
	}
}

static __device__ __forceinline__ float kvp_token_energy(const kvp_token &token)
{
	float sum = 0;

	kvp_unrolled(i, KVP_TOKEN_FLOATS)
		sum += token.at[i] * token.at[i];
	return kvp_lanes_sum(sum);
}

/* Whether @channel's block of the transform is wider than @distance, a power of two. */
static __device__ __forceinline__ bool kvp_has_butterfly(uint32_t channel, uint32_t distance,
							 uint32_t dim)
{
	return (channel | (2 * distance - 1)) < dim;
}

/* kvp_hadamard(). A channel's block is as wide as the top bit in which it differs from @dim. */
static __device__ __forceinline__ void kvp_token_rotate(kvp_token &token, uint32_t dim)
{
	kvp_for_each_float(i, dim) {
		kvp_unrolled(stage, 5) {
			float own = token.at[i];
			float other = __shfl_xor_sync(KVP_WHOLE_WARP, own, 1 << stage);

			if (kvp_has_butterfly(kvp_channel(i), 1 << stage, dim))
				token.at[i] = other + (kvp_warp_lane() >> stage & 1 ? -own : own);
		}
	}
	kvp_unrolled(stage, 3) {
		kvp_unrolled(low, KVP_TOKEN_FLOATS) {
			const uint32_t high = low | 1 << stage;
			const float a = token.at[low], b = token.at[high];

			if (low == high ||
			    !kvp_has_butterfly(low * KVP_WARP_LANES, KVP_WARP_LANES << stage, dim))
				continue;
			token.at[low] = a + b;
			token.at[high] = a - b;
		}
	}
	kvp_for_each_channel(i, dim) {
		uint32_t nr_stages = 31 - __clz(kvp_channel(i) ^ dim);
		float factor = nr_stages % 2 ? (float)M_SQRT1_2 : 1;

		factor = kvp_float_from_bits(kvp_float_bits(factor) - (nr_stages / 2 << 23));
		token.at[i] = __fmul_rn(token.at[i], factor);
	}
}

/* kvp_rope_shift(). */
static __device__ __forceinline__ void kvp_token_shift(kvp_token &key, const struct kvp_rope *rope,
						       uint32_t shift)
{
	if (!shift)
		return;

	const bool interleaved = rope->interleaved;
	const uint32_t dim = 2 * rope->nr_pairs, distance = interleaved ? 1 : rope->nr_pairs;
	const auto is_first = [=](uint32_t c) { return interleaved ? c % 2 == 0 : c < distance; };
	kvp_token partners = {};

	/* Registers cannot be indexed, so each in turn is offered to all that may want it. */
	kvp_for_each_float(j, dim) {
		float above = __shfl_sync(KVP_WHOLE_WARP, key.at[j],
					  (kvp_warp_lane() + distance) % KVP_WARP_LANES);
		float below = __shfl_sync(KVP_WHOLE_WARP, key.at[j],
					  (kvp_warp_lane() - distance) % KVP_WARP_LANES);

		kvp_unrolled(i, KVP_TOKEN_FLOATS) {
			const uint32_t c = kvp_channel(i);

			if ((is_first(c) ? c + distance : c - distance) / KVP_WARP_LANES == j)
				partners.at[i] = is_first(c) ? above : below;
		}
	}
	kvp_for_each_channel(i, dim) {
		const uint32_t c = kvp_channel(i);
		const uint32_t pair = interleaved ? c / 2 : is_first(c) ? c : c - distance;
		float x = is_first(c) ? key.at[i] : partners.at[i];
		float y = is_first(c) ? partners.at[i] : key.at[i];

		kvp_rope_turn_pair(kvp_rope_angle(rope->rates[pair], shift), &x, &y);
		key.at[i] = is_first(c) ? x : y;
	}
}

#endif
