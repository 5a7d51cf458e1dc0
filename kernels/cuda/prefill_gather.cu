/* prefill_gather.cu - make the dense operands of a prefill's products. */
#include <float.h>

#include "kernels/cuda/codec.cuh"
#include "kernels/cuda/prefill_state.cuh"

/* The warps of a block share a tile of keys, so each of its sectors is fetched once. */
#define GATHER_THREADS (KVP_TILE_TOKENS * KVP_WARP_LANES)

#define BF16_MAX 0x1.fep127f

static __global__ void __launch_bounds__(KVP_PREFILL_ROW_WARPS *KVP_WARP_LANES)
	begin_rows(KVP_CONSTANT(kvp_prefill_batch) batch, uint32_t which)
{
	const kvp_prefill_plan &plan = batch.plan;
	const struct kvp_layout &layout = batch.attn.layout;
	const struct kvp_attn_unit &unit = batch.units[blockIdx.y];
	const uint32_t row = kvp_warp_index();

	if (row >= plan.nr_rows || !(which >> blockIdx.y & 1))
		return;

	const struct kvp_rows query =
		kvp_rows_at(unit.queries, row / batch.attn.group, row % batch.attn.group);

	kvp_token_write(kvp_operand(plan, unit, KVP_AREA_QUERIES, (size_t)row * plan.key_pitch),
			plan.type, plan.key_pitch, 1,
			kvp_token_read(query.data, query.format, layout.key_dim, 1));
	kvp_token_write(
		kvp_area<float>(plan, unit, KVP_AREA_OUTPUTS, (size_t)row * layout.value_pitch),
		KVP_FORMAT_F32, layout.value_pitch, 1, {});
	/* Finite, so that a logit of minus infinity gives a weight of zero and not NaN. */
	if (!kvp_warp_lane())
		*kvp_area<kvp_row_total>(plan, unit, KVP_AREA_TOTALS, row) = { -FLT_MAX, 0 };
}

cudaError_t kvp_prefill_begin(struct kvp_cuda_queue *queue, const kvp_prefill_batch &batch,
			      const kvp_prefill_pieces &pieces)
{
	uint32_t which = 0;

	for (uint32_t i = 0; i < batch.nr_units; i++)
		which |= (pieces.of[i].first_page == batch.units[i].first_page) << i;
	return kvp_launch_rows(queue, begin_rows, batch.plan.nr_rows, batch.nr_units, batch, which);
}

/* Coding or turning can take a token a little beyond its type, and it must stay finite. */
static __device__ __forceinline__ void saturate(kvp_token &token, enum kvp_format type,
						uint32_t dim)
{
	const float most = type == KVP_FORMAT_F16  ? KVP_F16_MAX :
			   type == KVP_FORMAT_BF16 ? BF16_MAX :
						     FLT_MAX;

	kvp_for_each_float(i, dim)
		if (kvp_is_finite(token.at[i]))
			token.at[i] = fminf(fmaxf(token.at[i], -most), most);
}

/* Zeroes the floats that are not finite, and returns a bit for each. */
static __device__ __forceinline__ uint32_t clean(kvp_token &token, uint32_t dim)
{
	uint32_t cleaned = 0;

	kvp_for_each_float(i, dim) {
		if (kvp_is_finite(token.at[i]))
			continue;
		token.at[i] = 0;
		cleaned |= 1u << i;
	}
	return cleaned;
}

/* KVP_HOLE is set if the slot has no token. */
static __device__ __forceinline__ uint32_t position_of(const struct kvp_attn_piece &piece,
						       const struct kvp_page_ref &ref, size_t index,
						       uint32_t slot)
{
	if (slot >= ref.nr_tokens)
		return KVP_HOLE;
	return piece.positions ? piece.positions[index] : ref.position + slot;
}

/* Decodes @slot of the piece's @page into slot @to of the tile. Returns its mark. */
static __device__ __forceinline__ uint32_t take_token(const kvp_prefill_batch &batch,
						      const struct kvp_attn_piece &piece,
						      uint32_t page, uint32_t slot, uint32_t to,
						      kvp_token &value)
{
	const kvp_prefill_plan &plan = batch.plan;
	const struct kvp_layout &layout = batch.attn.layout;
	const struct kvp_attn_unit &unit = batch.units[blockIdx.y];
	const size_t index = (size_t)page * layout.page_tokens + slot;
	const struct kvp_page_ref ref = piece.pages[page];
	const struct kvp_scales *scales = piece.extras ? piece.extras[page].scales : nullptr;
	const uint32_t position = position_of(piece, ref, index, slot);

	if (position & KVP_HOLE)
		return KVP_NO_TOKEN;

	const kvp_warp_codec codec = kvp_warp_codec_make(layout, ref.data, ref.format, scales);
	kvp_token key = kvp_warp_decode_key(codec, slot);

	value = kvp_warp_decode_value(codec, slot);
	if (piece.shifts)
		kvp_token_shift(key, batch.attn.rope, piece.shifts[index]);
	if (ref.format != plan.type || piece.shifts) {
		saturate(key, plan.type, layout.key_dim);
		saturate(value, plan.type, layout.value_dim);
	}
	kvp_token_write(kvp_operand(plan, unit, KVP_AREA_KEYS, to * plan.key_pitch), plan.type,
			plan.key_pitch, 1, key);

	const uint32_t cleaned = clean(value, layout.value_dim);

	if (!__any_sync(KVP_WHOLE_WARP, cleaned))
		return 2 * position;
	*kvp_area<uint8_t>(plan, unit, KVP_AREA_CLEANED, to * KVP_WARP_LANES + kvp_warp_lane()) =
		cleaned;
	return 2 * position + 1;
}

/* A warp for each slot. */
static __global__ void __launch_bounds__(GATHER_THREADS, 2)
	gather_slots(KVP_CONSTANT(kvp_prefill_batch) batch, KVP_CONSTANT(kvp_prefill_pieces) pieces,
		     const kvp_prefill_work work)
{
	const kvp_prefill_plan &plan = batch.plan;
	const struct kvp_layout &layout = batch.attn.layout;
	const struct kvp_attn_unit &unit = batch.units[blockIdx.y];
	const struct kvp_attn_piece &piece = pieces.of[blockIdx.y];
	const uint32_t to = work.first_slot + kvp_warp_index();
	const uint32_t slot = work.tile * plan.tile_slots + to;
	const uint32_t page = unit.first_page + slot / layout.page_tokens;
	const uint32_t end_page = piece.first_page + piece.nr_pages;
	uint32_t mark = KVP_NO_TOKEN;
	kvp_token value = {};

	if (page < piece.first_page || (page >= end_page && end_page < unit.end_page))
		return;
	if (page < end_page)
		mark = take_token(batch, piece, page - piece.first_page, slot % layout.page_tokens,
				  to, value);
	kvp_token_write(kvp_operand(plan, unit, KVP_AREA_VALUES, to * layout.value_pitch),
			plan.type, layout.value_pitch, 1, value);
	if (!kvp_warp_lane())
		*kvp_area<uint32_t>(plan, unit, KVP_AREA_MARKS, to) = mark;
}

cudaError_t kvp_prefill_gather(struct kvp_cuda_queue *queue, const kvp_prefill_batch &batch,
			       const kvp_prefill_pieces &pieces, const kvp_prefill_work &work)
{
	const dim3 grid((work.end_slot - work.first_slot) / KVP_TILE_TOKENS, batch.nr_units);

	return kvp_launch(gather_slots, grid, GATHER_THREADS, 0, queue->stream, batch, pieces,
			  work);
}
