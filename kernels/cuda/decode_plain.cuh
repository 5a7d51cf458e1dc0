/*
 * decode_plain.cuh - both products for any page, a decoded token at a time and in f32.
 *
 * This is for f32 pages, keys with shifts, values of the ranged schemes, and values that
 * are not finite and that only some of the rows see. Sets of tokens are as in decode_values.cuh.
 */
#ifndef KVP_KERNELS_CUDA_DECODE_PLAIN_CUH
#define KVP_KERNELS_CUDA_DECODE_PLAIN_CUH

#include "kernels/cuda/decode_query.cuh"
#include "kernels/cuda/decode_values.cuh"

/* Lets every thread read all of @token, in place of the last. */
TASK_FUNCTION void share_token(const decode_scope<DIM, BANDS> &task, const kvp_token &token)
{
	__syncwarp();
	kvp_unrolled(i, DIM / KVP_WARP_LANES)
		task.shared().token[kvp_channel(i)] = token.at[i];
	__syncwarp();
}

/* @shifts are the tile's, or NULL. */
template <uint32_t DIM, uint32_t BANDS>
RARE_FUNCTION tile_floats<BANDS> score_plainly(decode_scope<DIM, BANDS> task,
					       struct kvp_coded_page page, uint32_t first_slot,
					       const uint32_t *shifts, uint32_t tokens)
{
	const kvp_warp_codec codec =
		kvp_warp_codec_make(task.attn.layout, page.data, page.format, page.scales);
	query_share<DIM> queries[BANDS];
	tile_floats<BANDS> logits = {};

	kvp_unrolled(band, BANDS)
		queries[band] = read_query<DIM>(query_of(task, band));
	for (; tokens; tokens &= tokens - 1) {
		const uint32_t token = first_token(tokens);
		kvp_token key = kvp_warp_decode_key(codec, first_slot + token);

		if (shifts)
			kvp_token_shift(key, task.attn.rope, shifts[token]);
		share_token(task, key);
		kvp_unrolled(band, BANDS) {
			float dot = 0;

			kvp_unrolled(i, DIM / 8)
				dot += queries[band].at[i] *
				       task.shared().token[thread_g() * (DIM / 8) + i];
			dot = logit_scale(task.attn) * row_sum(dot);
			kvp_unrolled(half, 2)
				if (token == thread_g() + 8 * half)
					logits.at[band][half] = dot;
		}
	}
	return logits;
}

TASK_FUNCTION tile_floats<BANDS> score_plainly(const decode_task<DIM, BANDS> &task,
					       const decode_tile<DIM> &tile, uint32_t tokens)
{
	const page_entry &entry = tile.entry;
	const uint32_t *shifts =
		entry.shifted ? task.piece.shifts + piece_slot(task, tile.page, tile.first_slot) :
				nullptr;

	return score_plainly(task, { entry.data, entry.scales, entry.format }, tile.first_slot,
			     shifts, tokens);
}

template <uint32_t DIM, uint32_t BANDS>
RARE_FUNCTION void share_value(decode_scope<DIM, BANDS> task, struct kvp_coded_page page,
			       uint32_t slot)
{
	const kvp_warp_codec codec =
		kvp_warp_codec_make(task.attn.layout, page.data, page.format, page.scales);

	share_token(task, kvp_warp_decode_value(codec, slot));
}

TASK_FUNCTION void add_plainly(decode_task<DIM, BANDS> &task, const decode_tile<DIM> &tile,
			       const tile_floats<BANDS> &weights, const bool (&seen)[BANDS][2],
			       uint32_t tokens)
{
	const page_entry &entry = tile.entry;

	for (; tokens; tokens &= tokens - 1) {
		const uint32_t token = first_token(tokens);

		share_value(task, { entry.data, entry.scales, entry.format },
			    tile.first_slot + token);
		kvp_unrolled(band, BANDS) {
			/* No weight is negative, so that can say that the row skips the token. */
			const float early = seen[band][0] ? weights.at[band][0] : -1;
			const float late = seen[band][1] ? weights.at[band][1] : -1;
			const float weight = __shfl_sync(KVP_WHOLE_WARP, token < 8 ? early : late,
							 token % 8 * 4 + thread_t());

			if (weight < 0)
				continue;
			kvp_unrolled(i, DIM / 8)
				task.rows[band].plain[i] +=
					weight * task.shared().token[8 * i + thread_g()];
		}
	}
}

#endif
