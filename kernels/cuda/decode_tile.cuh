/* decode_tile.cuh - fold one tile into the rows' running softmax. */
#ifndef KVP_KERNELS_CUDA_DECODE_TILE_CUH
#define KVP_KERNELS_CUDA_DECODE_TILE_CUH

#include "kernels/cuda/decode_keys.cuh"
#include "kernels/cuda/decode_plain.cuh"

template <uint32_t BANDS> struct tile_sight {
	bool seen[BANDS][2];
	/* Sets of tokens, the same in every thread. */
	uint32_t by_any_row;
	uint32_t by_all_rows;
};

/* A hole's is beyond any query's, and an unused slot counts as one. */
TASK_FUNCTION uint32_t position_of(const decode_task<DIM, BANDS> &task,
				   const decode_tile<DIM> &tile, uint32_t token)
{
	const uint32_t slot = tile.first_slot + token;
	const uint32_t listed = tile.stage.positions[tile.nth * KVP_TILE_TOKENS + token];

	return (task.piece.positions ? listed : tile.entry.position + slot) |
	       (slot < tile.entry.nr_tokens ? 0 : KVP_HOLE);
}

template <uint32_t BANDS>
static __device__ __forceinline__ void count_votes(tile_sight<BANDS> &sight)
{
	sight.by_any_row = sight.by_all_rows = 0;
	kvp_unrolled(half, 2) {
		uint32_t any = 0, all = ~0u;

		kvp_unrolled(band, BANDS) {
			const uint32_t votes =
				__ballot_sync(KVP_WHOLE_WARP, sight.seen[band][half]);

			any |= votes;
			all &= votes;
		}
		any |= any >> 1;
		all &= all >> 1;
		sight.by_any_row |= ((any | any >> 2) & 0x11111111) << half;
		sight.by_all_rows |= (all & all >> 2 & 0x11111111) << half;
	}
}

TASK_FUNCTION tile_sight<BANDS> look_at(const decode_task<DIM, BANDS> &task,
					const decode_tile<DIM> &tile)
{
	tile_sight<BANDS> sight = { {}, ALL_TOKENS, ALL_TOKENS };
	bool sees_all = true;

	kvp_unrolled(half, 2) {
		const uint32_t position = position_of(task, tile, thread_g() + 8 * half);

		kvp_unrolled(band, BANDS) {
			sight.seen[band][half] = position >= task.rows[band].first_visible &&
						 position < task.rows[band].end_visible;
			sees_all &= sight.seen[band][half];
		}
	}
	if (!__all_sync(KVP_WHOLE_WARP, sees_all))
		count_votes(sight);
	return sight;
}

TASK_FUNCTION tile_floats<BANDS> score(const decode_task<DIM, BANDS> &task,
				       const decode_tile<DIM> &tile, const tile_sight<BANDS> &sight)
{
	const float cap = task.attn.softcap * KVP_LOG2_E;
	const side_path path = tile.entry.keys;
	tile_floats<BANDS> logits = {};

	if (sight.by_any_row)
		logits = path == PATH_CODES ? score_codes(task, tile) :
			 path == PATH_F16   ? score_floats<false>(task, tile) :
			 path == PATH_BF16  ? score_floats<true>(task, tile) :
					      score_plainly(task, tile, sight.by_any_row);
	if (cap != 0)
		kvp_unrolled(band, BANDS)
			kvp_unrolled(half, 2)
				logits.at[band][half] =
					cap * tanhf(logits.at[band][half] * (1 / cap));
	kvp_unrolled(band, BANDS)
		kvp_unrolled(half, 2)
			if (!sight.seen[band][half])
				logits.at[band][half] = -INFINITY;
	return logits;
}

/* Moves the row to its new maximum, and returns the sum of the @weights that it makes. */
template <uint32_t DIM>
static __device__ __forceinline__ float weigh(decode_row<DIM> &row, const float (&logits)[2],
					      float (&weights)[2])
{
	const float peak = fmaxf(logits[0], logits[1]);

	/* After a lane's first tiles, the maximum seldom moves. */
	if (__any_sync(KVP_WHOLE_WARP, peak > row.total.max)) {
		const float max = fmaxf(row.total.max, row_max(peak));
		const float shrink = max > row.total.max ? kvp_exp2(row.total.max - max) : 1;

		kvp_unrolled(i, DIM / 8)
			row.plain[i] *= shrink;
		kvp_unrolled(i, DIM / 32) {
			const float4 old = row.rotated[i];

			row.rotated[i] = { shrink * old.x, shrink * old.y, shrink * old.z,
					   shrink * old.w };
		}
		row.total = { max, row.total.sum * shrink };
	}
	kvp_unrolled(half, 2)
		weights[half] = kvp_exp2(logits[half] - row.total.max);

	const float sum = row_sum(weights[0] + weights[1]);

	row.total.sum += sum;
	return sum;
}

TASK_FUNCTION void keep_logits(const decode_task<DIM, BANDS> &task, const decode_tile<DIM> &tile,
			       const tile_floats<BANDS> &logits, const float (&sums)[BANDS])
{
	const size_t slot = (size_t)tile.page * task.attn.layout.page_tokens + tile.first_slot;

	kvp_unrolled(band, BANDS) {
		const decode_row<DIM> &row = task.rows[band];

		if (!row.logits)
			continue;
		if (task.piece.state.tile_logits == KVP_TILE_TOKENS)
			kvp_unrolled(half, 2)
				row.logits[slot + thread_g() + 8 * half] = logits.at[band][half];
		else if (!thread_g())
			row.logits[slot / KVP_TILE_TOKENS] = row.total.max + log2f(sums[band]);
	}
}

/*
 * Returns the tokens that it leaves to the plain path. With finite values there are none,
 * so a row's bits do not depend on the other rows.
 */
TASK_FUNCTION uint32_t add_float_tile(decode_task<DIM, BANDS> &task, const decode_tile<DIM> &tile,
				      const tile_floats<BANDS> &weights,
				      const tile_sight<BANDS> &sight)
{
	const bool bf16 = tile.entry.values == PATH_BF16;
	uint32_t wild = 0;

	if (sight.by_all_rows != ALL_TOKENS) {
		wild = find_wild(tile.stage, task.attn.layout.value_pitch, bf16,
				 sight.by_any_row & ~sight.by_all_rows);
		clear_values(tile.stage, (ALL_TOKENS & ~sight.by_any_row) | wild);
	}
	if (bf16)
		add_floats<true>(task, tile, weights, sight.seen);
	else
		add_floats<false>(task, tile, weights, sight.seen);
	return wild;
}

TASK_FUNCTION void attend_tile(decode_task<DIM, BANDS> &task, const decode_tile<DIM> &tile)
{
	const tile_sight<BANDS> sight = look_at(task, tile);
	const tile_floats<BANDS> logits = score(task, tile, sight);
	tile_floats<BANDS> weights;
	uint32_t left = sight.by_any_row;
	float sums[BANDS];

	kvp_unrolled(band, BANDS)
		sums[band] = weigh(task.rows[band], logits.at[band], weights.at[band]);
	keep_logits(task, tile, logits, sums);
	if (!left)
		return;
	if (tile.entry.values == PATH_CODES) {
		add_codes(task, tile, weights, sight.seen, sums);
		return;
	}
	if (tile.entry.values != PATH_PLAIN)
		left = add_float_tile(task, tile, weights, sight);
	add_plainly(task, tile, weights, sight.seen, left);
}

#endif
