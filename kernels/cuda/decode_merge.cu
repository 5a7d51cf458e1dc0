/*
 * decode_merge.cu - merge the lanes of finished units into outputs, weights and masses.
 *
 * A unit has a block for each row's output, and then blocks for its weights or masses. Those
 * add the lanes' totals up again, which costs less than another launch. No order of additions
 * depends on the size of a block, which depends on the batch.
 */
#include "base/util.h"
#include "kernels/cuda/decode_state.cuh"

/* Warp w adds up lanes w, w + MAX_WARPS and so on. */
#define MAX_WARPS 8
#define BLOCK_WEIGHTS 2048
#define BLOCK_MASS_PAGES 8

struct merge_unit {
	kvp_decode_state state;
	struct kvp_rows output;
	const float *sink_logits;
	float *log_sum_exp;
	float *weights;
	float *page_mass;
	float *token_mass;
	uint32_t log_sum_exp_pitch;
	uint32_t first_page;
	uint32_t end_slot; /* of the table, for token mass */
};

using unit_batch = kvp_decode_batch<merge_unit>;

/* The whole warp calls this. */
static __device__ __forceinline__ kvp_total row_total(const struct kvp_attn &attn,
						      const merge_unit &unit, uint32_t row)
{
	const kvp_total *lanes = kvp_row_totals(unit.state, row);
	const float sink =
		unit.sink_logits ? unit.sink_logits[row % attn.group] * KVP_LOG2_E : -INFINITY;
	float max = fmaxf(sink, -FLT_MAX), sum = 0;

	for (uint32_t lane = kvp_warp_lane(); lane < unit.state.nr_lanes; lane += KVP_WARP_LANES)
		max = fmaxf(max, lanes[lane].max);
	max = kvp_lanes_max(max);
	for (uint32_t lane = kvp_warp_lane(); lane < unit.state.nr_lanes; lane += KVP_WARP_LANES)
		sum += kvp_exp2(lanes[lane].max - max) * lanes[lane].sum;
	return { max, kvp_lanes_sum(sum) + kvp_exp2(sink - max) };
}

/* Of four channels, over one warp's lanes. Several loads are in flight, or latency would rule. */
static __device__ __forceinline__ float4 add_lanes(const kvp_decode_state &state, uint32_t row,
						   uint32_t column, float max)
{
	constexpr uint32_t depth = 8;
	const kvp_total *totals = kvp_row_totals(state, row);
	float4 sum = {};

	for (uint32_t first = threadIdx.x / KVP_WARP_LANES; first < state.nr_lanes;
	     first += depth * MAX_WARPS) {
		float4 values[depth] = {};
		float maxes[depth];

		kvp_unrolled(i, depth) {
			const uint32_t lane = first + i * MAX_WARPS;

			maxes[i] = lane < state.nr_lanes ? totals[lane].max : -INFINITY;
			if (lane < state.nr_lanes)
				values[i] =
					((const float4 *)kvp_lane_values(state, row, lane))[column];
		}
		kvp_unrolled(i, depth) {
			const float share = kvp_exp2(maxes[i] - max);

			sum = make_float4(sum.x + share * values[i].x, sum.y + share * values[i].y,
					  sum.z + share * values[i].z, sum.w + share * values[i].w);
		}
	}
	return sum;
}

/* @parts is [nr_parts][pitch]. */
static __device__ __forceinline__ kvp_token add_parts(const float *parts, uint32_t nr_parts,
						      uint32_t pitch, uint32_t dim)
{
	kvp_token sum = {};

	for (uint32_t part = 0; part < nr_parts; part++)
		kvp_for_each_channel(i, dim)
			sum.at[i] += parts[part * pitch + kvp_channel(i)];
	return sum;
}

static __device__ __forceinline__ void write_row(const struct kvp_attn &attn,
						 const merge_unit &unit, uint32_t row,
						 kvp_total total, const float *parts)
{
	const uint32_t nr_parts = unit.state.nr_lanes < MAX_WARPS ? unit.state.nr_lanes : MAX_WARPS;
	const uint32_t query = row / attn.group, head = row % attn.group;
	const uint32_t dim = attn.layout.value_dim, pitch = unit.state.nr_values;
	kvp_token output = add_parts(parts, nr_parts, pitch, dim), rotated = {};

	if (pitch > attn.layout.value_pitch) {
		rotated = add_parts(parts + attn.layout.value_pitch, nr_parts, pitch, dim);
		kvp_token_rotate(rotated, dim);
	}
	kvp_for_each_channel(i, dim)
		output.at[i] =
			total.sum != 0 ? (output.at[i] + rotated.at[i]) * (1 / total.sum) : 0;
	kvp_token_write(kvp_rows_at(unit.output, query, head).data, unit.output.format, dim, 1,
			output);
	if (unit.log_sum_exp && !threadIdx.x)
		unit.log_sum_exp[(size_t)query * unit.log_sum_exp_pitch + head] =
			(total.max + log2f(total.sum)) / KVP_LOG2_E;
}

static __device__ __forceinline__ void merge_row(const struct kvp_attn &attn,
						 const merge_unit &unit, uint32_t row)
{
	const uint32_t warp = threadIdx.x / KVP_WARP_LANES, nr_columns = unit.state.nr_values / 4;
	float4 *parts = (float4 *)kvp_shared_memory();
	const kvp_total total = row_total(attn, unit, row);

	for (uint32_t column = kvp_warp_lane(); column < nr_columns; column += KVP_WARP_LANES)
		parts[warp * nr_columns + column] = add_lanes(unit.state, row, column, total.max);
	__syncthreads();
	if (!warp)
		write_row(attn, unit, row, total, (const float *)parts);
}

/* Even in a row of NaN, the slots that it does not see are 0. */
static __device__ __forceinline__ float weight_of(float logit, kvp_total total)
{
	return logit == -INFINITY ? 0 : kvp_exp2(logit - total.max) * (1 / total.sum);
}

KVP_ANYWHERE uint32_t weight_blocks(const struct kvp_attn &attn, const merge_unit &unit)
{
	return kvp_parts(unit.state.nr_pages * attn.layout.page_tokens, BLOCK_WEIGHTS);
}

static __device__ __forceinline__ void write_weights(const struct kvp_attn &attn,
						     const merge_unit &unit, uint32_t block)
{
	const uint32_t row = block / weight_blocks(attn, unit);
	const size_t first = (size_t)(block % weight_blocks(attn, unit)) * BLOCK_WEIGHTS;
	const size_t count = kvp_row_logit_count(unit.state, attn.layout);
	const size_t end = first + BLOCK_WEIGHTS < count ? first + BLOCK_WEIGHTS : count;
	const float *__restrict__ logits = kvp_row_logits(unit.state, attn.layout, row);
	float *__restrict__ weights = unit.weights + row * count;
	const kvp_total total = row_total(attn, unit, row);

	for (size_t slot = first + threadIdx.x; slot < end; slot += blockDim.x)
		weights[slot] = weight_of(logits[slot], total);
}

/* One warp adds a row's weights for one page. */
static __device__ __forceinline__ void add_mass(const struct kvp_attn &attn, const merge_unit &unit,
						uint32_t row, uint32_t page, kvp_total total)
{
	const uint32_t count = attn.layout.page_tokens / KVP_TILE_TOKENS * unit.state.tile_logits;
	const float *logits = kvp_row_logits(unit.state, attn.layout, row) + (size_t)page * count;
	const size_t first_slot = (size_t)(unit.first_page + page) * attn.layout.page_tokens;
	float sum = 0;

	for (uint32_t i = kvp_warp_lane(); i < count; i += KVP_WARP_LANES) {
		const float weight = weight_of(logits[i], total);

		if (unit.token_mass && first_slot + i < unit.end_slot)
			unit.token_mass[first_slot + i] += weight;
		sum += weight;
	}
	sum = kvp_lanes_sum(sum);
	if (unit.page_mass && !kvp_warp_lane())
		unit.page_mass[unit.first_page + page] += sum;
}

/* Each mass belongs to one thread, which takes the rows in order. */
static __device__ __forceinline__ void add_masses(const struct kvp_attn &attn,
						  const merge_unit &unit, uint32_t block)
{
	const uint32_t first = block * BLOCK_MASS_PAGES + threadIdx.x / KVP_WARP_LANES;
	const uint32_t block_end = (block + 1) * BLOCK_MASS_PAGES;
	const uint32_t end = block_end < unit.state.nr_pages ? block_end : unit.state.nr_pages;

	for (uint32_t row = 0; first < end && row < unit.state.nr_rows; row++) {
		const kvp_total total = row_total(attn, unit, row);

		for (uint32_t page = first; page < end; page += blockDim.x / KVP_WARP_LANES)
			add_mass(attn, unit, row, page, total);
	}
}

static __global__ void __launch_bounds__(MAX_WARPS *KVP_WARP_LANES)
	merge_kernel(KVP_CONSTANT(unit_batch) batch)
{
	const uint32_t item = kvp_batch_find(batch), block = blockIdx.x - batch.first_blocks[item];
	const merge_unit &unit = batch.items[item];

	if (block < unit.state.nr_rows)
		merge_row(batch.attn, unit, block);
	else if (unit.weights)
		write_weights(batch.attn, unit, block - unit.state.nr_rows);
	else
		add_masses(batch.attn, unit, block - unit.state.nr_rows);
}

static merge_unit describe(const struct kvp_attn *attn, const struct kvp_attn_unit &unit)
{
	return { kvp_decode_state_of(attn, &unit),
		 unit.output,
		 unit.sink_logits,
		 unit.log_sum_exp,
		 unit.keeps_weights ? unit.weights : nullptr,
		 unit.page_mass,
		 unit.token_mass,
		 unit.log_sum_exp_pitch,
		 unit.first_page,
		 unit.position + unit.nr_queries };
}

static uint32_t blocks_for(const struct kvp_attn &attn, const merge_unit &unit)
{
	if (unit.weights)
		return unit.state.nr_rows * (1 + weight_blocks(attn, unit));
	if (unit.page_mass || unit.token_mass)
		return unit.state.nr_rows + kvp_parts(unit.state.nr_pages, BLOCK_MASS_PAGES);
	return unit.state.nr_rows;
}

cudaError_t kvp_decode_finish(struct kvp_cuda_queue *queue, const struct kvp_attn *attn,
			      const struct kvp_attn_unit *units, uint32_t nr_units)
{
	unit_batch batch = {};
	uint32_t nr_warps = 1;

	batch.attn = *attn;
	for (uint32_t i = 0; i < nr_units; i++) {
		const merge_unit unit = describe(attn, units[i]);

		kvp_batch_add(batch, unit, blocks_for(*attn, unit));
		nr_warps = kvp_clamp(unit.state.nr_lanes, nr_warps, MAX_WARPS);
	}
	if (!batch.first_blocks[nr_units])
		return cudaSuccess;
	return kvp_launch(merge_kernel, batch.first_blocks[nr_units], nr_warps * KVP_WARP_LANES,
			  (size_t)nr_warps * attn->layout.state_values * sizeof(float),
			  queue->stream, batch);
}
