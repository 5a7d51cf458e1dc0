/*
 * decode_plain.cuh - both products for any page, a decoded token at a time and in f32.
 *
 * This is for f32 pages, keys with shifts, values of the ranged schemes, and float values
 * that only some of the rows see. Sets of tokens are as in decode_values.cuh.
 */
#ifndef KVP_KERNELS_CUDA_DECODE_PLAIN_CUH
#define KVP_KERNELS_CUDA_DECODE_PLAIN_CUH

#include "kernels/cuda/decode_query.cuh"
#include "kernels/cuda/decode_values.cuh"

TASK_FUNCTION kvp_warp_codec codec_of(const decode_task<DIM, BANDS> &task, const page_entry &entry)
{
	return kvp_warp_codec_make(task.attn.layout, entry.data, entry.format, entry.scales);
}

/* Lets every thread read all of @token, in place of the last. */
TASK_FUNCTION void share_token(const decode_task<DIM, BANDS> &task, const kvp_token &token)
{
	__syncwarp();
	kvp_unrolled(i, DIM / KVP_WARP_LANES)
		task.shared.token[kvp_channel(i)] = token.at[i];
	__syncwarp();
}

TASK_FUNCTION tile_floats<BANDS> score_plainly(const decode_task<DIM, BANDS> &task,
					       const decode_tile<DIM> &tile, uint32_t tokens)
{
	const kvp_warp_codec codec = codec_of(task, tile.entry);
	query_share<DIM> queries[BANDS];
	tile_floats<BANDS> logits = {};

	kvp_unrolled(band, BANDS)
		queries[band] = read_query(task, band);
	for (; tokens; tokens &= tokens - 1) {
		const uint32_t token = token_of_bit(__ffs(tokens) - 1);
		kvp_token key = kvp_warp_decode_key(codec, tile.first_slot + token);

		if (tile.entry.shifted)
			kvp_token_shift(key, task.attn.rope,
					task.piece.shifts[piece_slot(task, tile) + token]);
		share_token(task, key);
		kvp_unrolled(band, BANDS) {
			float dot = 0;

			kvp_unrolled(i, DIM / 8)
				dot += queries[band].at[i] *
				       task.shared.token[thread_g() * (DIM / 8) + i];
			dot = logit_scale(task.attn) * row_sum(dot);
			kvp_unrolled(half, 2)
				if (token == thread_g() + 8 * half)
					logits.at[band][half] = dot;
		}
	}
	return logits;
}

TASK_FUNCTION void add_plainly(decode_task<DIM, BANDS> &task, const decode_tile<DIM> &tile,
			       const tile_floats<BANDS> &weights, const bool (&seen)[BANDS][2],
			       uint32_t tokens)
{
	const kvp_warp_codec codec = codec_of(task, tile.entry);

	for (; tokens; tokens &= tokens - 1) {
		const uint32_t token = token_of_bit(__ffs(tokens) - 1);

		share_token(task, kvp_warp_decode_value(codec, tile.first_slot + token));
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
					weight * task.shared.token[8 * i + thread_g()];
		}
	}
}

#endif
