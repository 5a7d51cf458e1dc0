/*
 * decode_state.cuh - how a unit is split into lanes, and the layout of its scratch:
 *
 *	[nr_rows][nr_lanes][nr_values]	sums of 2^(logit - max) * value: plain, then any rotated
 *	[nr_rows][nr_lanes]		totals
 *	[nr_rows][nr_tiles][tile_logits] logits, or one log-sum for each tile if only pages matter
 *
 * A lane is a run of consecutive pages, which mostly share their scales. Its state is all
 * that its warp carries from one tile to the next, so a cut between pages changes no bit.
 * Logits are in base 2, and minus infinity where a row sees nothing.
 */
#ifndef KVP_KERNELS_CUDA_DECODE_STATE_CUH
#define KVP_KERNELS_CUDA_DECODE_STATE_CUH

#include <float.h>

#include "kernels/cuda/decode.h"
#include "kernels/cuda/token.cuh"

/* A softmax's denominator: sum * 2^max. The max is at least -FLT_MAX, so that 0 is not NaN. */
struct alignas(8) kvp_total {
	float max;
	float sum;
};

struct kvp_decode_state {
	float *base;
	uint32_t nr_rows;
	uint32_t nr_pages;
	uint32_t lane_pages;
	uint32_t nr_lanes; /* that have pages */
	uint32_t nr_values; /* value_pitch, or twice that */
	uint32_t tile_logits; /* 0, 1 or KVP_TILE_TOKENS */
};

KVP_ANYWHERE uint32_t kvp_parts(uint32_t count, uint32_t part)
{
	return count / part + (count % part != 0);
}

static inline kvp_decode_state kvp_decode_state_of(const struct kvp_attn *attn,
						   const struct kvp_attn_unit *unit)
{
	const bool may_be_rotated = !unit->format || kvp_format_is_quantized(unit->format);
	kvp_decode_state state;

	state.base = unit->state;
	state.nr_rows = unit->nr_queries * attn->group;
	state.nr_pages = unit->end_page - unit->first_page;
	state.lane_pages = state.nr_pages ? kvp_parts(state.nr_pages, unit->nr_lanes) : 1;
	state.nr_lanes = kvp_parts(state.nr_pages, state.lane_pages);
	state.nr_values = may_be_rotated ? attn->layout.state_values : attn->layout.value_pitch;
	state.tile_logits =
		unit->keeps_weights || unit->token_mass ? KVP_TILE_TOKENS : !!unit->page_mass;
	return state;
}

KVP_ANYWHERE size_t kvp_totals_offset(const kvp_decode_state &state)
{
	return (size_t)state.nr_rows * state.nr_lanes * state.nr_values;
}

/* In floats, as the others are. Rounded, so that a tile's logits fill whole sectors. */
KVP_ANYWHERE size_t kvp_logits_offset(const kvp_decode_state &state)
{
	return kvp_totals_offset(state) + ((size_t)state.nr_rows * state.nr_lanes + 3) / 4 * 8;
}

KVP_ANYWHERE size_t kvp_row_logit_count(const kvp_decode_state &state,
					const struct kvp_layout &layout)
{
	return (size_t)state.nr_pages * (layout.page_tokens / KVP_TILE_TOKENS) * state.tile_logits;
}

KVP_ANYWHERE float *kvp_lane_values(const kvp_decode_state &state, size_t row, uint32_t lane)
{
	return state.base + (row * state.nr_lanes + lane) * state.nr_values;
}

KVP_ANYWHERE kvp_total *kvp_row_totals(const kvp_decode_state &state, size_t row)
{
	return (kvp_total *)(state.base + kvp_totals_offset(state)) + row * state.nr_lanes;
}

KVP_ANYWHERE float *kvp_row_logits(const kvp_decode_state &state, const struct kvp_layout &layout,
				   size_t row)
{
	return state.base + kvp_logits_offset(state) + row * kvp_row_logit_count(state, layout);
}

/* A ragged grid: each item of a launch has a run of its blocks. */
template <typename Item> struct kvp_decode_batch {
	struct kvp_attn attn;
	uint32_t nr_items;
	uint32_t first_blocks[KVP_DECODE_BATCH + 1]; /* the last in use is the grid's size */
	Item items[KVP_DECODE_BATCH];
};

template <typename Item>
static inline void kvp_batch_add(kvp_decode_batch<Item> &batch, const Item &item,
				 uint32_t nr_blocks)
{
	batch.items[batch.nr_items] = item;
	batch.first_blocks[batch.nr_items + 1] = batch.first_blocks[batch.nr_items] + nr_blocks;
	batch.nr_items++;
}

/* The index of the item that this block works on. */
template <typename Item>
static __device__ __forceinline__ uint32_t kvp_batch_find(const kvp_decode_batch<Item> &batch)
{
	uint32_t index = 0;

	for (uint32_t step = KVP_DECODE_BATCH / 2; step; step /= 2)
		if (index + step < batch.nr_items && batch.first_blocks[index + step] <= blockIdx.x)
			index += step;
	return index;
}

#endif
