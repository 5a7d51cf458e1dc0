/*
 * prefill_state.cuh - the layout of a prefill unit's scratch, and the kernels that work on it.
 *
 * A unit's pages are cut into tiles, from its first page on. Pages are decoded into
 * the dense tile as they arrive, and a tile is folded in when it is complete, so no
 * bit depends on the pieces.
 *
 * Invariants of a complete tile, up to the slots that the products take:
 *  P1. Every value is finite. Zero times NaN would reach rows that do not see the token.
 *  P2. A slot without a token has the mark KVP_NO_TOKEN. Its key may be anything.
 */
#ifndef KVP_KERNELS_CUDA_PREFILL_STATE_CUH
#define KVP_KERNELS_CUDA_PREFILL_STATE_CUH

#include "base/util.h"
#include "kernels/cuda/prefill.h"
#include "kernels/cuda/token.cuh"

/* A mark is twice a slot's position, and 1 more if its value had to be cleaned for P1. */
#define KVP_NO_TOKEN UINT32_MAX

#define KVP_PREFILL_BATCH 16
#define KVP_PREFILL_ROW_WARPS 8

enum kvp_prefill_area {
	KVP_AREA_QUERIES, /* [nr_rows][key_pitch] of the plan's type */
	KVP_AREA_KEYS, /* [tile_slots][key_pitch], likewise */
	KVP_AREA_VALUES, /* [tile_slots][value_pitch], likewise */
	KVP_AREA_MARKS, /* [tile_slots] */
	KVP_AREA_CLEANED, /* [tile_slots][lanes]: a bit for each float of a marked value */
	/* [nr_rows][tile_slots] logits. A row's weights, in the plan's type, then overwrite it. */
	KVP_AREA_SCORES,
	KVP_AREA_TOTALS, /* [nr_rows] */
	KVP_AREA_OUTPUTS, /* [nr_rows][value_pitch] floats, not yet normalized */
	KVP_AREA_KEPT, /* [nr_rows][kept_pitch]: log2 of the sum of 2^logit over kept_slots */
	KVP_NR_AREAS,
};

/* A row's softmax denominator: sum * 2^max. */
struct __align__(8) kvp_row_total
{
	float max;
	float sum;
};

/* It has no padding, so that equal plans have equal bytes. */
struct kvp_prefill_plan {
	enum kvp_format type; /* of the products' operands */
	uint32_t nr_rows;
	uint32_t tile_slots;
	uint32_t key_pitch;
	uint32_t kept_slots; /* 0 without weights or mass */
	uint32_t kept_pitch;
	size_t starts[KVP_NR_AREAS + 1]; /* the last is the state's size */
};

/* Units with one plan, such as the KV heads of an item. The grid's y chooses among them. */
struct kvp_prefill_batch {
	struct kvp_attn attn;
	struct kvp_prefill_plan plan;
	uint32_t nr_units;
	struct kvp_attn_unit units[KVP_PREFILL_BATCH];
};

/* One for each unit of a batch. */
struct kvp_prefill_pieces {
	struct kvp_attn_piece of[KVP_PREFILL_BATCH];
};

/* A part of one tile, for the units [first_unit, end_unit) of a batch. */
struct kvp_prefill_work {
	uint32_t tile;
	uint32_t first_unit;
	uint32_t end_unit;
	uint32_t first_slot; /* in the tile; only a gather starts after 0 */
	uint32_t end_slot;
	uint32_t first_row;
	uint32_t end_row;
};

template <typename Element>
KVP_ANYWHERE Element *kvp_area(const kvp_prefill_plan &plan, const struct kvp_attn_unit &unit,
			       enum kvp_prefill_area area, size_t index = 0)
{
	return (Element *)((char *)unit.state + plan.starts[area]) + index;
}

/* For the areas that have the plan's type. */
KVP_ANYWHERE void *kvp_operand(const kvp_prefill_plan &plan, const struct kvp_attn_unit &unit,
			       enum kvp_prefill_area area, size_t index = 0)
{
	return kvp_area<char>(plan, unit, area, index * kvp_format_bytes(plan.type));
}

/* Weights are stored times this, as f16 would drop the small ones that make up a long context. */
KVP_ANYWHERE float kvp_weight_gain(enum kvp_format type)
{
	return type == KVP_FORMAT_F16 ? 0x1p14f : 1;
}

/* A warp for each of @nr_rows rows of @nr_units units. */
template <typename... Params, typename... Args>
static cudaError_t kvp_launch_rows(struct kvp_cuda_queue *queue, void (*kernel)(Params...),
				   uint32_t nr_rows, uint32_t nr_units, const Args &...args)
{
	return kvp_launch(kernel, dim3(kvp_div_up(nr_rows, KVP_PREFILL_ROW_WARPS), nr_units),
			  KVP_PREFILL_ROW_WARPS * KVP_WARP_LANES, 0, queue->stream, args...);
}

/* Takes the queries of the units whose first piece this is, and starts their softmaxes. */
cudaError_t kvp_prefill_begin(struct kvp_cuda_queue *queue, const kvp_prefill_batch &batch,
			      const kvp_prefill_pieces &pieces);
/* Decodes the slots that the pieces have. A unit's last piece also empties those after it. */
cudaError_t kvp_prefill_gather(struct kvp_cuda_queue *queue, const kvp_prefill_batch &batch,
			       const kvp_prefill_pieces &pieces, const kvp_prefill_work &work);
/* Turns logits into weights, and moves the outputs to the rows' new maxima. */
cudaError_t kvp_prefill_weigh(struct kvp_cuda_queue *queue, const kvp_prefill_batch &batch,
			      const kvp_prefill_work &work);
/* Writes all that the units asked for. */
cudaError_t kvp_prefill_settle(struct kvp_cuda_queue *queue, const kvp_prefill_batch &batch);

#endif
