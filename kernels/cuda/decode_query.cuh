/*
 * decode_query.cuh - make the operands that depend on a page's type or scales.
 *
 * With z a key's codes less top / 2, quant.h gives a logit as
 *
 *	ROTATED	query . offset + step * hadamard(query * scale) . z
 *	RANGED	query . (offset + scale / 2) + (query * scale / top) . z
 *
 * so the query takes the channels' part once, and keys are never decoded.
 */
#ifndef KVP_KERNELS_CUDA_DECODE_QUERY_CUH
#define KVP_KERNELS_CUDA_DECODE_QUERY_CUH

#include "kernels/cuda/decode_halves.cuh"
#include "kernels/cuda/decode_task.cuh"

/* Eighth g of a row's channels, with 0 past its width. A warp thus works on a band at once. */
template <uint32_t DIM> struct query_share {
	float at[DIM / 8];
};

template <uint32_t DIM, typename Element, typename Widen>
static __device__ __forceinline__ query_share<DIM> read_share(const Element *row, uint32_t dim,
							      Widen widen)
{
	const uint32_t first = thread_g() * (DIM / 8);
	query_share<DIM> share;

	kvp_unrolled(i, DIM / 8)
		share.at[i] = widen(first + i < dim ? row[first + i] : Element(0));
	return share;
}

template <uint32_t DIM>
static __device__ __forceinline__ query_share<DIM> read_f16_share(const uint16_t *row, uint32_t dim)
{
	return read_share<DIM>(row, dim, [](uint16_t half) { return kvp_widen_f16(half); });
}

TASK_FUNCTION query_share<DIM> read_query(const decode_task<DIM, BANDS> &task, uint32_t band)
{
	const uint32_t row = row_index(task, band), dim = task.attn.layout.key_dim;
	const struct kvp_rows query =
		kvp_rows_at(task.piece.queries, row / task.attn.group, row % task.attn.group);

	if (query.format == KVP_FORMAT_F32)
		return read_share<DIM>((const float *)query.data, dim, [](float x) { return x; });
	if (query.format == KVP_FORMAT_F16)
		return read_f16_share<DIM>((const uint16_t *)query.data, dim);
	return read_share<DIM>((const uint16_t *)query.data, dim,
			       [](uint16_t half) { return kvp_bf16_to_float(half); });
}

static __device__ __forceinline__ float logit_scale(const struct kvp_attn &attn)
{
	return attn.scale * KVP_LOG2_E;
}

/* kvp_hadamard(): the near stages within a thread, and the three far ones between threads. */
template <uint32_t DIM>
static __device__ __forceinline__ void rotate_share(query_share<DIM> &share, uint32_t dim)
{
	constexpr uint32_t nr_near_stages = DIM == 64 ? 3 : DIM == 128 ? 4 : 5;
	const uint32_t first = thread_g() * (DIM / 8);

	kvp_unrolled(stage, nr_near_stages) {
		kvp_unrolled(low, DIM / 8) {
			const uint32_t high = low | 1 << stage;
			const float a = share.at[low], b = share.at[high];

			if (low == high || !kvp_has_butterfly(first + low, 1 << stage, dim))
				continue;
			share.at[low] = (float)M_SQRT1_2 * (a + b);
			share.at[high] = (float)M_SQRT1_2 * (a - b);
		}
	}
	kvp_unrolled(stage, 3) {
		const bool paired = kvp_has_butterfly(first, DIM / 8 << stage, dim);
		const float sign = thread_g() >> stage & 1 ? -1 : 1;

		kvp_unrolled(i, DIM / 8) {
			float other = __shfl_xor_sync(KVP_WHOLE_WARP, share.at[i], 4 << stage);

			if (paired)
				share.at[i] = (float)M_SQRT1_2 * (other + sign * share.at[i]);
		}
	}
}

/* Returns what a product with the operand must be multiplied by. bf16 has the range as it is. */
template <bool BF16, uint32_t DIM>
static __device__ __forceinline__ float store_operand(band_operand<DIM> &operand,
						      const query_share<DIM> &share)
{
	const uint32_t reader = 8 * thread_t() + thread_g() / 2;
	float peak = 0;

	kvp_unrolled(i, DIM / 8)
		peak = fmaxf(peak, fabsf(share.at[i]));

	const f16_fit fit = BF16 ? f16_fit{ 1, 1 } : fit_f16(row_max(peak));

	kvp_unrolled(vector, DIM / 64) {
		uint4 *to = operand.fragments[thread_g() % 2 * (DIM / 64) + vector];
		uint32_t high[4], low[4];

		kvp_unrolled(pair, 4) {
			const float x = fit.factor * share.at[8 * vector + 2 * pair];
			const float y = fit.factor * share.at[8 * vector + 2 * pair + 1];
			const uint32_t even = split<BF16>(x, x), odd = split<BF16>(y, y);

			high[pair] = (even & 0xffff) | odd << 16;
			low[pair] = even >> 16 | (odd & 0xffff0000);
		}
		to[reader] = make_uint4(high[0], high[1], high[2], high[3]);
		to[reader + 4] = make_uint4(low[0], low[1], low[2], low[3]);
	}
	return fit.inverse;
}

TASK_FUNCTION void prepare_float_keys(decode_task<DIM, BANDS> &task, side_path path)
{
	kvp_unrolled(band, BANDS) {
		const query_share<DIM> query = read_query(task, band);
		band_operand<DIM> &operand = task.shared.float_queries[band];

		task.rows[band].float_unit =
			logit_scale(task.attn) * (path == PATH_BF16 ?
							  store_operand<true>(operand, query) :
							  store_operand<false>(operand, query));
	}
	task.float_path = path;
}

/* The ranged schemes' 1 / top is left to the tile, as pages of any codes may share the scales. */
TASK_FUNCTION void prepare_coded_keys(decode_task<DIM, BANDS> &task, const page_entry &entry)
{
	const struct kvp_scale_rows channels = kvp_key_scales(entry.scales, &task.attn.layout);
	const bool rotated = kvp_format_scheme(entry.format) == KVP_SCHEME_ROTATED;
	const uint32_t dim = task.attn.layout.key_dim;

	kvp_unrolled(band, BANDS) {
		const query_share<DIM> offsets = read_f16_share<DIM>(channels.offsets, dim);
		const query_share<DIM> scales = read_f16_share<DIM>(channels.scales, dim);
		query_share<DIM> query = read_query(task, band);
		float base = 0;

		kvp_unrolled(i, DIM / 8) {
			base += query.at[i] * (offsets.at[i] + (rotated ? 0 : 0.5f) * scales.at[i]);
			query.at[i] *= scales.at[i];
		}
		if (rotated)
			rotate_share(query, dim);
		task.rows[band].coded_base = logit_scale(task.attn) * row_sum(base);
		task.rows[band].coded_unit =
			logit_scale(task.attn) *
			store_operand<false>(task.shared.coded_queries[band], query);
	}
	task.key_scales = entry.scales;
}

TASK_FUNCTION void prepare_coded_values(decode_task<DIM, BANDS> &task, const page_entry &entry)
{
	const struct kvp_scale_rows channels =
		kvp_value_scales(entry.scales, &task.attn.layout, KVP_SCHEME_ROTATED);

	kvp_unrolled(i, DIM / KVP_WARP_LANES) {
		const uint32_t c = kvp_channel(i);
		const bool exists = c < task.attn.layout.value_dim;

		task.shared.value_scales[c] = kvp_widen_f16(exists ? channels.scales[c] : 0);
		task.shared.value_offsets[c] = kvp_widen_f16(exists ? channels.offsets[c] : 0);
	}
	task.value_scales = entry.scales;
}

/* No thread may be reading the operands. The warp must meet before any does. */
TASK_FUNCTION void prepare_page(decode_task<DIM, BANDS> &task, const page_entry &entry)
{
	if (!entry.nr_tokens)
		return;
	if (entry.keys == PATH_CODES) {
		if (entry.scales != task.key_scales)
			prepare_coded_keys(task, entry);
	} else if (entry.keys != PATH_PLAIN && entry.keys != task.float_path) {
		prepare_float_keys(task, entry.keys);
	}
	if (entry.values == PATH_CODES && entry.scales != task.value_scales)
		prepare_coded_values(task, entry);
}

#endif
