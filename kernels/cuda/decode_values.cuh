/*
 * decode_values.cuh - add a staged tile's weighted values to the rows, on tensor cores.
 *
 * Each product starts from zero and is added in f32, which leaves room for scales.
 * A set of tokens has bit 4g + half for token g + 8 half.
 */
#ifndef KVP_KERNELS_CUDA_DECODE_VALUES_CUH
#define KVP_KERNELS_CUDA_DECODE_VALUES_CUH

#include "kernels/cuda/decode_halves.cuh"
#include "kernels/cuda/decode_stage.cuh"

#define ALL_TOKENS 0x33333333u
/* Weights are at most 1. This keeps the small ones out of f16's subnormals. */
#define F16_WEIGHT_FACTOR 0x1p15f

static __device__ __forceinline__ uint32_t first_token(uint32_t tokens)
{
	const uint32_t bit = __ffs(tokens) - 1;

	return bit / 4 + bit % 4 * 8;
}

/* Both parts are above zero, so that an infinite value gives infinity and not NaN. */
template <bool BF16> static __device__ __forceinline__ uint32_t split_weight(float weight)
{
	if constexpr (BF16)
		return split<true>(weight, weight * (1 - 0x1p-7f));

	const float scaled = fmaxf(weight * F16_WEIGHT_FACTOR, 0x1p-22f);

	return split<false>(scaled, scaled * (1 - 0x1p-9f) - 0x1p-24f);
}

/* Those of @tokens whose values hold a NaN or an infinity, which a weight of 0 does not hide. */
template <uint32_t DIM>
RARE_FUNCTION uint32_t find_wild(const decode_stage<DIM> &stage, uint32_t pitch, bool bf16,
				 uint32_t tokens)
{
	const uint32_t exponents = (bf16 ? 0x7f80 : 0x7c00) * BOTH_HALVES;
	const uint32_t ones = (bf16 ? 0x80 : 0x400) * BOTH_HALVES;
	const auto carries = [=](uint32_t pair) {
		return ((pair & exponents) + ones) & 0x8000 * BOTH_HALVES;
	};
	uint32_t wild = 0;

	for (; tokens; tokens &= tokens - 1) {
		const uint32_t token = first_token(tokens);
		uint4 chunk = {};

		if (kvp_warp_lane() < pitch / 8)
			chunk = stage.values[token * (DIM / 8) +
					     (kvp_warp_lane() ^ value_swizzle(token))];
		if (__any_sync(KVP_WHOLE_WARP, carries(chunk.x) || carries(chunk.y) ||
						       carries(chunk.z) || carries(chunk.w)))
			wild |= tokens & -tokens;
	}
	/* A vote does not order memory, and these may be cleared next. */
	__syncwarp();
	return wild;
}

template <uint32_t DIM> RARE_FUNCTION void clear_values(decode_stage<DIM> &stage, uint32_t tokens)
{
	for (; tokens; tokens &= tokens - 1)
		if (kvp_warp_lane() < DIM / 8)
			stage.values[first_token(tokens) * (DIM / 8) + kvp_warp_lane()] =
				make_uint4(0, 0, 0, 0);
	__syncwarp();
}

template <bool BF16, uint32_t DIM, uint32_t BANDS>
static __device__ __forceinline__ void
add_floats(decode_task<DIM, BANDS> &task, const decode_tile<DIM> &tile,
	   const tile_floats<BANDS> &weights, const bool (&seen)[BANDS][2])
{
	const uint32_t token = kvp_warp_lane() % 8 + kvp_warp_lane() / 16 * 8;
	const uint32_t first = (token * (DIM / 8) + kvp_warp_lane() / 8 % 2) ^ value_swizzle(token);
	const float unit = BF16 ? 1 : 1 / F16_WEIGHT_FACTOR;
	uint32_t b[BANDS][2];

	kvp_unrolled(band, BANDS)
		kvp_unrolled(half, 2)
			b[band][half] = kvp_transpose(
				seen[band][half] ? split_weight<BF16>(weights.at[band][half]) : 0);
	kvp_unrolled(step, DIM / 16) {
		uint32_t a[4];

		kvp_load_transposed(a, tile.stage.values + step / 4 * 8 + (first ^ step % 4 * 2));
		kvp_unrolled(band, BANDS) {
			float d[4] = {};

			multiply<BF16>(d, a, b[band]);
			task.rows[band].plain[2 * step] += unit * (d[0] + d[1]);
			task.rows[band].plain[2 * step + 1] += unit * (d[2] + d[3]);
		}
	}
}

/* Where a thread finds a pair of tokens in each channel's codes. */
struct pair_source {
	const uint4 *words;
	uint32_t turn; /* to the right, which leaves the pair at bit 1 */
};

template <uint32_t DIM>
static __device__ __forceinline__ pair_source find_pair(const decode_tile<DIM> &tile, uint32_t bits,
							uint32_t pair)
{
	const uint32_t line = pair * bits / 16;

	return { &tile.stage.values[tile.nth * DIM + line * (DIM / 4) +
				    (thread_g() ^ value_swizzle(line))],
		 pair * bits % 16 + 31 };
}

static __device__ __forceinline__ uint32_t value_pair(uint32_t word, pair_source source,
						      uint32_t top)
{
	return centred_codes(__funnelshift_r(word, word, source.turn), top, 1);
}

/* Weights times steps, which may be of any size, as an operand. Returns a product's unit. */
template <uint32_t DIM>
static __device__ __forceinline__ float
stepped_weights(uint32_t (&b)[2], const decode_tile<DIM> &tile, const float (&weights)[2],
		const bool (&seen)[2])
{
	const uint16_t *steps = &tile.stage.value_steps[tile.nth * KVP_TILE_TOKENS + thread_g()];
	float stepped[2];

	kvp_unrolled(half, 2)
		stepped[half] = seen[half] ? weights[half] * kvp_widen_f16(steps[8 * half]) : 0;

	const f16_fit fit = fit_f16(row_max(fmaxf(fabsf(stepped[0]), fabsf(stepped[1]))));

	kvp_unrolled(half, 2)
		b[half] = kvp_transpose(
			split<false>(fit.factor * stepped[half], fit.factor * stepped[half]));
	return fit.inverse;
}

/* Rotated values stay so. @sums are those of each row's weights. */
TASK_FUNCTION void add_codes(decode_task<DIM, BANDS> &task, const decode_tile<DIM> &tile,
			     const tile_floats<BANDS> &weights, const bool (&seen)[BANDS][2],
			     const float (&sums)[BANDS])
{
	const uint32_t bits = bits_of(kvp_format_values(tile.entry.format));
	const uint32_t top = kvp_code_top(bits);
	const pair_source early = find_pair(tile, bits, thread_t());
	const pair_source late = find_pair(tile, bits, thread_t() + 4);
	uint32_t b[BANDS][2];
	float units[BANDS];

	kvp_unrolled(band, BANDS)
		units[band] = stepped_weights(b[band], tile, weights.at[band], seen[band]);
	kvp_unrolled(i, DIM / 32) {
		const uint4 e = early.words[8 * i], l = late.words[8 * i];
		const float4 scale =
			((const float4 *)task.shared().channels.scales)[8 * i + thread_g()];
		const float4 offset =
			((const float4 *)task.shared().channels.offsets)[8 * i + thread_g()];
		const uint32_t xy[4] = { value_pair(e.x, early, top), value_pair(e.y, early, top),
					 value_pair(l.x, late, top), value_pair(l.y, late, top) };
		const uint32_t zw[4] = { value_pair(e.z, early, top), value_pair(e.w, early, top),
					 value_pair(l.z, late, top), value_pair(l.w, late, top) };

		kvp_unrolled(band, BANDS) {
			const auto add = [&](float &sum, float scale, float offset, float product) {
				sum = fmaf(scale, units[band] * product,
					   fmaf(offset, sums[band], sum));
			};
			float4 &rotated = task.rows[band].rotated[i];
			float first[4] = {}, second[4] = {};

			multiply<false>(first, xy, b[band]);
			multiply<false>(second, zw, b[band]);
			add(rotated.x, scale.x, offset.x, first[0] + first[1]);
			add(rotated.y, scale.y, offset.y, first[2] + first[3]);
			add(rotated.z, scale.z, offset.z, second[0] + second[1]);
			add(rotated.w, scale.w, offset.w, second[2] + second[3]);
		}
	}
}

#endif
