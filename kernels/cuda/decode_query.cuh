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
#include "kernels/cuda/decode_stage.cuh"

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

/* A row's query. It holds all that a rare function needs, so that its loads wait for no other. */
struct query_source {
	const void *data;
	enum kvp_format type;
	uint32_t dim;
};

TASK_FUNCTION query_source query_of(const decode_scope<DIM, BANDS> &task, uint32_t band)
{
	const uint32_t row = row_index(task, band);
	const struct kvp_rows query =
		kvp_rows_at(task.piece.queries, row / task.attn.group, row % task.attn.group);

	return { query.data, query.format, task.attn.layout.key_dim };
}

template <uint32_t DIM>
static __device__ __forceinline__ query_share<DIM> read_query(query_source query)
{
	if (query.type == KVP_FORMAT_F32)
		return read_share<DIM>((const float *)query.data, query.dim,
				       [](float x) { return x; });
	if (query.type == KVP_FORMAT_F16)
		return read_f16_share<DIM>((const uint16_t *)query.data, query.dim);
	return read_share<DIM>((const uint16_t *)query.data, query.dim,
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

template <uint32_t DIM>
RARE_FUNCTION float prepare_float_keys(band_operand<DIM> &operand, query_source source, bool bf16)
{
	const query_share<DIM> query = read_query<DIM>(source);

	return bf16 ? store_operand<true>(operand, query) : store_operand<false>(operand, query);
}

/* The ranged schemes' 1 / top is left to the tile, as pages of any codes may share the scales. */
template <uint32_t DIM>
RARE_FUNCTION coded_terms prepare_coded_keys(band_operand<DIM> &operand, query_source source,
					     struct kvp_scale_rows channels, bool rotated)
{
	const query_share<DIM> offsets = read_f16_share<DIM>(channels.offsets, source.dim);
	const query_share<DIM> scales = read_f16_share<DIM>(channels.scales, source.dim);
	query_share<DIM> query = read_query<DIM>(source);
	float base = 0;

	kvp_unrolled(i, DIM / 8) {
		base += query.at[i] * (offsets.at[i] + (rotated ? 0 : 0.5f) * scales.at[i]);
		query.at[i] *= scales.at[i];
	}
	/* At the full width, no butterfly has a condition. */
	if (rotated && source.dim == DIM)
		rotate_share(query, DIM);
	else if (rotated)
		rotate_share(query, source.dim);
	return { row_sum(base), store_operand<false>(operand, query) };
}

template <uint32_t DIM>
RARE_FUNCTION void prepare_coded_values(value_channels<DIM> &to, struct kvp_scale_rows from,
					uint32_t dim)
{
	const kvp_token scales = kvp_token_read(from.scales, KVP_FORMAT_F16, dim, 1);
	const kvp_token offsets = kvp_token_read(from.offsets, KVP_FORMAT_F16, dim, 1);

	kvp_unrolled(i, DIM / KVP_WARP_LANES) {
		to.scales[kvp_channel(i)] = scales.at[i];
		to.offsets[kvp_channel(i)] = offsets.at[i];
	}
}

TASK_FUNCTION void prepare_keys(decode_task<DIM, BANDS> &task, const page_entry &entry)
{
	const float scale = logit_scale(task.attn);

	if (entry.keys == PATH_CODES && entry.scales != task.key_scales) {
		task.key_scales = entry.scales;
		kvp_unrolled(band, BANDS) {
			const coded_terms terms = prepare_coded_keys(
				task.shared().coded_queries[band], query_of(task, band),
				kvp_key_scales(entry.scales, &task.attn.layout),
				has_key_steps(entry));

			task.rows[band].coded = { scale * terms.base, scale * terms.unit };
		}
	}
	if ((entry.keys == PATH_F16 || entry.keys == PATH_BF16) && entry.keys != task.float_path) {
		task.float_path = entry.keys;
		kvp_unrolled(band, BANDS)
			task.rows[band].float_unit =
				scale * prepare_float_keys(task.shared().float_queries[band],
							   query_of(task, band),
							   entry.keys == PATH_BF16);
	}
}

/* No thread may be reading the operands. The warp must meet before any does. */
TASK_FUNCTION void prepare_page(decode_task<DIM, BANDS> &task, const page_entry &entry)
{
	const struct kvp_layout &layout = task.attn.layout;

	if (!entry.nr_tokens)
		return;
	prepare_keys(task, entry);
	if (entry.values == PATH_CODES && entry.scales != task.value_scales) {
		task.value_scales = entry.scales;
		prepare_coded_values(task.shared().channels,
				     kvp_value_scales(entry.scales, &layout, KVP_SCHEME_ROTATED),
				     layout.value_dim);
	}
}

#endif
