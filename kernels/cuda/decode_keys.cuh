/* decode_keys.cuh - the logits of a staged tile, on tensor cores. */
#ifndef KVP_KERNELS_CUDA_DECODE_KEYS_CUH
#define KVP_KERNELS_CUDA_DECODE_KEYS_CUH

#include "kernels/cuda/decode_halves.cuh"
#include "kernels/cuda/decode_stage.cuh"

/* @load_keys(step, a) gives pairs 2 step and 2 step + 1 of the thread's quarter of the channels. */
template <bool BF16, uint32_t DIM, uint32_t BANDS, typename Load>
static __device__ __forceinline__ tile_floats<BANDS>
key_products(const band_operand<DIM> (&queries)[BANDS], Load load_keys)
{
	/* Two chains, as each operation must wait for the one before it. */
	float even[BANDS][4] = {}, odd[BANDS][4] = {};
	tile_floats<BANDS> products;

	kvp_unrolled(vector, DIM / 32) {
		uint32_t first[4], second[4];

		load_keys(2 * vector, first);
		load_keys(2 * vector + 1, second);
		kvp_unrolled(band, BANDS) {
			const uint4 query = queries[band].fragments[vector][kvp_warp_lane()];

			multiply<BF16>(even[band], first, { query.x, query.y });
			multiply<BF16>(odd[band], second, { query.z, query.w });
		}
	}
	kvp_unrolled(band, BANDS) {
		kvp_unrolled(half, 2) {
			const float high = even[band][2 * half] + odd[band][2 * half];
			const float low = even[band][2 * half + 1] + odd[band][2 * half + 1];

			/* The low part may have the other sign, and make NaN of an infinity. */
			products.at[band][half] = kvp_is_finite(high) ? high + low : high;
		}
	}
	return products;
}

template <bool BF16, uint32_t DIM, uint32_t BANDS>
static __device__ __forceinline__ tile_floats<BANDS>
score_floats(const decode_task<DIM, BANDS> &task, const decode_tile<DIM> &tile)
{
	/* A channel is two chunks of eight tokens, so a step's four channels are eight chunks. */
	const uint32_t matrix = kvp_warp_lane() / 8, quarter = kvp_warp_lane() % 8 / 2;
	const uint32_t chunk = matrix / 2 * 4 + kvp_warp_lane() % 2 * 2 + matrix % 2;
	const uint4 *keys =
		&tile.stage.keys[quarter * (DIM / 2) + (chunk ^ float_key_swizzle(quarter))];
	tile_floats<BANDS> logits = key_products<BF16>(
		task.shared().float_queries,
		[=](uint32_t step, uint32_t(&a)[4]) { kvp_load_transposed(a, keys + 8 * step); });

	kvp_unrolled(band, BANDS)
		kvp_unrolled(half, 2)
			logits.at[band][half] *= task.rows[band].float_unit;
	return logits;
}

/* Two shifts serve all the pairs of a word. */
template <uint32_t BITS>
static __device__ __forceinline__ uint32_t key_pair(uint32_t word, uint32_t pair)
{
	const uint32_t at = pair * BITS % 16;

	return centred_codes(at < 8 ? word << 1 : word >> 7, kvp_code_top(BITS), at % 8 + 1);
}

template <uint32_t BITS, uint32_t DIM, uint32_t BANDS>
static __device__ __forceinline__ tile_floats<BANDS>
code_products(const decode_task<DIM, BANDS> &task, const decode_tile<DIM> &tile)
{
	constexpr uint32_t nr_words = DIM / 4 * BITS / 32;
	const uint32_t *keys = (const uint32_t *)(tile.stage.keys + tile.nth * DIM);
	const uint32_t first = (thread_t() * nr_words * KVP_TILE_TOKENS + thread_g()) ^
			       4 * coded_key_swizzle(thread_t());
	uint32_t words[nr_words][2];

	kvp_unrolled(word, nr_words)
		kvp_unrolled(half, 2)
			words[word][half] =
				(keys + word / 2 * 32)[first ^ (word % 2 * 16 + half * 8)];
	return key_products<false>(task.shared().coded_queries, [&](uint32_t step,
								    uint32_t(&a)[4]) {
		kvp_unrolled(r, 4)
			a[r] = key_pair<BITS>(words[step * BITS / 8][r % 2], 2 * step + r / 2);
	});
}

TASK_FUNCTION tile_floats<BANDS> score_codes(const decode_task<DIM, BANDS> &task,
					     const decode_tile<DIM> &tile)
{
	const enum kvp_code code = kvp_format_keys(tile.entry.format);
	const uint16_t *steps = &tile.stage.key_steps[tile.nth * KVP_TILE_TOKENS + thread_g()];
	const float ranged_step = code == KVP_CODE_INT8 ? 1.0f / 255 :
				  code == KVP_CODE_INT4 ? 1.0f / 15 :
							  1.0f / 3;
	tile_floats<BANDS> logits = code == KVP_CODE_INT8 ? code_products<8>(task, tile) :
				    code == KVP_CODE_INT4 ? code_products<4>(task, tile) :
							    code_products<2>(task, tile);

	kvp_unrolled(half, 2) {
		const float step =
			has_key_steps(tile.entry) ? kvp_widen_f16(steps[8 * half]) : ranged_step;

		kvp_unrolled(band, BANDS)
			logits.at[band][half] =
				task.rows[band].coded.base +
				step * (task.rows[band].coded.unit * logits.at[band][half]);
	}
	return logits;
}

#endif
