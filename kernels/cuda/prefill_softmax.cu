/*
 * prefill_softmax.cu - fold a tile's logits into the running softmaxes, a warp for each row.
 *
 * A row is read twice, the second time from the cache: for its maximum, and then for
 * its weights. Logits are in base 2. Those that a row does not see may be anything.
 */
#include "kernels/cuda/prefill_state.cuh"

#define QUAD_SLOTS 4
/* The quads that a lane has in flight. */
#define CHUNK_QUADS 4
#define QUAD_STRIDE (QUAD_SLOTS * KVP_WARP_LANES)
#define CHUNK_SLOTS (CHUNK_QUADS * QUAD_STRIDE)

namespace
{
struct row {
	float *scores;
	const uint32_t *marks;
	uint32_t nr_slots;
	/* It sees the marks [first_mark, first_mark + nr_marks). */
	uint32_t first_mark;
	uint32_t nr_marks;
	float softcap;
};

struct quad {
	float at[QUAD_SLOTS];
	uint32_t seen; /* the marks of the visible slots, ORed */
};
} // namespace

static __device__ __forceinline__ bool sees(const row &row, uint32_t mark)
{
	return mark - row.first_mark < row.nr_marks;
}

static __device__ __forceinline__ uint32_t slot_of(uint32_t chunk, uint32_t i)
{
	return chunk + i * QUAD_STRIDE + kvp_warp_lane() * QUAD_SLOTS;
}

/* Minus infinity stands for a slot that the row does not see. */
static __device__ __forceinline__ quad mask(const row &row, float4 scores, uint4 marks, bool caps)
{
	const uint32_t each[QUAD_SLOTS] = { marks.x, marks.y, marks.z, marks.w };
	quad quad = { { scores.x, scores.y, scores.z, scores.w }, 0 };

	if (caps)
		kvp_unrolled(j, QUAD_SLOTS)
			quad.at[j] = row.softcap * tanhf(quad.at[j] * (1 / row.softcap));
	kvp_unrolled(j, QUAD_SLOTS) {
		quad.at[j] = sees(row, each[j]) ? quad.at[j] : -INFINITY;
		quad.seen |= sees(row, each[j]) ? each[j] : 0;
	}
	return quad;
}

/* Loads all of the chunk before it looks at any. Returns how many quads any lane has. */
static __device__ __forceinline__ uint32_t read_chunk(const row &row, uint32_t chunk, bool caps,
						      quad (&out)[CHUNK_QUADS])
{
	const uint32_t nr_quads = (row.nr_slots - chunk + QUAD_STRIDE - 1) / QUAD_STRIDE;
	float4 scores[CHUNK_QUADS] = {};

	kvp_unrolled(i, CHUNK_QUADS)
		if (slot_of(chunk, i) < row.nr_slots)
			scores[i] = *(const float4 *)(row.scores + slot_of(chunk, i));
	kvp_unrolled(i, CHUNK_QUADS) {
		out[i] = { { -INFINITY, -INFINITY, -INFINITY, -INFINITY }, 0 };
		if (slot_of(chunk, i) < row.nr_slots)
			out[i] = mask(row, scores[i],
				      *(const uint4 *)(row.marks + slot_of(chunk, i)), caps);
	}
	return nr_quads;
}

/* Of the visible logits. Sets @sees_cleaned if one of their values was cleaned. */
static __device__ __forceinline__ float find_max(const row &row, bool *sees_cleaned)
{
	float max = -INFINITY;
	uint32_t seen = 0;

	for (uint32_t chunk = 0; chunk < row.nr_slots; chunk += CHUNK_SLOTS) {
		quad quads[CHUNK_QUADS];

		read_chunk(row, chunk, false, quads);
		kvp_unrolled(i, CHUNK_QUADS) {
			kvp_unrolled(j, QUAD_SLOTS)
				max = fmaxf(max, quads[i].at[j]);
			seen |= quads[i].seen;
		}
	}
	*sees_cleaned = __any_sync(KVP_WHOLE_WARP, seen & 1);
	max = kvp_lanes_max(max);
	/* The cap keeps the order, so one logit needs it here. */
	return row.softcap ? row.softcap * tanhf(max * (1 / row.softcap)) : max;
}

template <typename Pair> static __device__ __forceinline__ uint32_t bits_of(Pair pair)
{
	return *(const uint32_t *)&pair;
}

static __device__ __forceinline__ void write_weights(const row &row, enum kvp_format type,
						     uint32_t slot, const float (&at)[QUAD_SLOTS])
{
	const float gain = kvp_weight_gain(KVP_FORMAT_F16);
	uint2 *const halves = (uint2 *)((uint16_t *)row.scores + slot);

	if (type == KVP_FORMAT_F32)
		*(float4 *)(row.scores + slot) = { at[0], at[1], at[2], at[3] };
	else if (type == KVP_FORMAT_F16)
		*halves = { bits_of(__floats2half2_rn(gain * at[0], gain * at[1])),
			    bits_of(__floats2half2_rn(gain * at[2], gain * at[3])) };
	else
		*halves = { bits_of(__floats2bfloat162_rn(at[0], at[1])),
			    bits_of(__floats2bfloat162_rn(at[2], at[3])) };
}

/* The whole warp calls it. @sum is that of the quad's weights, which are relative to @max. */
static __device__ __forceinline__ void keep(const row &row, uint32_t kept_slots, float *kept,
					    uint32_t slot, const quad &logits, float sum, float max)
{
	if (kept_slots == 1) {
		if (slot < row.nr_slots)
			*(float4 *)(kept + slot) = { logits.at[0], logits.at[1], logits.at[2],
						     logits.at[3] };
		return;
	}
	sum += __shfl_xor_sync(KVP_WHOLE_WARP, sum, 1);
	sum += __shfl_xor_sync(KVP_WHOLE_WARP, sum, 2);
	if (slot < row.nr_slots && slot % KVP_TILE_TOKENS == 0)
		kept[slot / KVP_TILE_TOKENS] = sum == 0 ? -INFINITY : max + log2f(sum);
}

/* Replaces the row's logits with 2^(logit - @max), and returns the sum of those. */
static __device__ __forceinline__ float weigh(const row &row, const kvp_prefill_plan &plan,
					      float *kept, float max)
{
	float total = 0;

	for (uint32_t chunk = 0; chunk < row.nr_slots; chunk += CHUNK_SLOTS) {
		quad quads[CHUNK_QUADS];
		const uint32_t nr_quads = read_chunk(row, chunk, row.softcap, quads);

		/* Narrow weights land on logits that other lanes have read by now. */
		__syncwarp();
		kvp_unrolled(i, CHUNK_QUADS) {
			const uint32_t slot = slot_of(chunk, i);
			float weights[QUAD_SLOTS], sum = 0;

			if (i >= nr_quads)
				break;
			kvp_unrolled(j, QUAD_SLOTS) {
				weights[j] = kvp_exp2(quads[i].at[j] - max);
				sum += weights[j];
			}
			if (slot < row.nr_slots)
				write_weights(row, plan.type, slot, weights);
			if (plan.kept_slots)
				keep(row, plan.kept_slots, kept, slot, quads[i], sum, max);
			total += sum;
		}
	}
	return kvp_lanes_sum(total);
}

/* Sets to NaN the channels that were cleaned in a value that the row sees. */
static __device__ __forceinline__ void spoil(const row &row, const uint8_t *cleaned,
					     kvp_token &output)
{
	uint32_t spoiled = 0;

	for (uint32_t slot = 0; slot < row.nr_slots; slot++)
		if (row.marks[slot] & 1 && sees(row, row.marks[slot]))
			spoiled |= cleaned[slot * KVP_WARP_LANES + kvp_warp_lane()];
	kvp_unrolled(i, KVP_TOKEN_FLOATS)
		if (spoiled >> i & 1)
			output.at[i] = NAN;
}

static __device__ __forceinline__ row row_of(const kvp_prefill_batch &batch,
					     const struct kvp_attn_unit &unit, uint32_t index,
					     uint32_t nr_slots)
{
	const uint32_t query = index / batch.attn.group;
	const uint32_t first = kvp_attn_first_visible(&batch.attn, &unit, query);

	return { kvp_area<float>(batch.plan, unit, KVP_AREA_SCORES,
				 (size_t)index * batch.plan.tile_slots),
		 kvp_area<uint32_t>(batch.plan, unit, KVP_AREA_MARKS),
		 nr_slots,
		 2 * first,
		 2 * (uint32_t)kvp_excess(unit.position + query + 1, first),
		 batch.attn.softcap * KVP_LOG2_E };
}

static __global__ void __launch_bounds__(KVP_PREFILL_ROW_WARPS *KVP_WARP_LANES, 4)
	weigh_rows(KVP_CONSTANT(kvp_prefill_batch) batch, const kvp_prefill_work work)
{
	const kvp_prefill_plan &plan = batch.plan;
	const struct kvp_attn_unit &unit = batch.units[work.first_unit + blockIdx.y];
	const uint32_t index = work.first_row + kvp_warp_index();
	const uint32_t pitch = batch.attn.layout.value_pitch;

	if (index >= work.end_row)
		return;

	const row row = row_of(batch, unit, index, work.end_slot);
	const uint32_t kept_per_tile = plan.kept_slots == KVP_TILE_TOKENS ?
					       plan.tile_slots / KVP_TILE_TOKENS :
				       plan.kept_slots ? plan.tile_slots :
							 0;
	float *const kept =
		kvp_area<float>(plan, unit, KVP_AREA_KEPT,
				(size_t)index * plan.kept_pitch + work.tile * kept_per_tile);
	float *const outputs = kvp_area<float>(plan, unit, KVP_AREA_OUTPUTS, (size_t)index * pitch);
	kvp_row_total *const total = kvp_area<kvp_row_total>(plan, unit, KVP_AREA_TOTALS, index);
	const kvp_row_total before = *total;
	bool sees_cleaned;
	const float max = fmaxf(before.max, find_max(row, &sees_cleaned));
	const float sum = weigh(row, plan, kept, max);
	const float shrink = kvp_exp2(before.max - max);

	if (!kvp_warp_lane())
		*total = { max, before.sum * shrink + sum };
	/* The maximum seldom moves after the first few tiles, and before them all is zero. */
	if ((max == before.max || before.sum == 0) && !sees_cleaned)
		return;

	kvp_token output = kvp_token_read(outputs, KVP_FORMAT_F32, pitch, 1);

	kvp_unrolled(i, KVP_TOKEN_FLOATS)
		output.at[i] *= shrink;
	if (sees_cleaned)
		spoil(row, kvp_area<uint8_t>(plan, unit, KVP_AREA_CLEANED), output);
	kvp_token_write(outputs, KVP_FORMAT_F32, pitch, 1, output);
}

cudaError_t kvp_prefill_weigh(struct kvp_cuda_queue *queue, const kvp_prefill_batch &batch,
			      const kvp_prefill_work &work)
{
	return kvp_launch_rows(queue, weigh_rows, work.end_row - work.first_row,
			       work.end_unit - work.first_unit, batch, work);
}
