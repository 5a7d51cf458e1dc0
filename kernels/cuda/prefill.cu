/*
 * prefill.cu - plan a prefill's tiles, and queue their kernels and matrix products.
 *
 * The host cannot read a table, so all of this follows from the units and from which
 * pages their pieces cover. A tile takes four launches for a whole batch: gather,
 * S = Q K^T, weigh, O += P V.
 */
#include "kernels/cuda/prefill_state.cuh"

/*
 * Decode reads the pages once for every few rows, and a dense copy costs about three
 * such reads and many launches. So it takes many rows, or a short prompt, to be worth one.
 */
#define MANY_ROWS 128
#define MIN_ROWS 32
#define SHORT_SLOTS_PER_ROW 4

/*
 * A tile has about this many logits, so that its launches cost little beside its work.
 * Under the least slots, reading and writing the outputs would add over a third to the traffic.
 */
#define TILE_LOGITS (2u << 20)
#define MIN_TILE_SLOTS 512
#define MAX_TILE_SLOTS 4096

#define AREA_ALIGN 256
/* cuBLAS wants 16-byte rows for its fastest kernels. */
#define KEY_ALIGN 8

static uint64_t slots_of(const struct kvp_attn *attn, const struct kvp_attn_unit *unit)
{
	return kvp_unit_pages(unit) * attn->layout.page_tokens;
}

bool kvp_prefill_suits(const struct kvp_attn *attn, const struct kvp_attn_unit *unit)
{
	const uint64_t nr_rows = kvp_unit_rows(attn, unit), nr_slots = slots_of(attn, unit);

	if (unit->nr_queries == 1 || unit->nr_lanes > 1 || !nr_slots || nr_rows < MIN_ROWS)
		return false;
	return nr_rows >= MANY_ROWS || nr_slots <= SHORT_SLOTS_PER_ROW * nr_rows;
}

/* Small units get small tiles, so that they fit a small budget. */
static uint32_t tile_pages(const struct kvp_attn *attn, const struct kvp_attn_unit *unit)
{
	const uint64_t nr_rows = kvp_unit_rows(attn, unit), nr_pages = kvp_unit_pages(unit);
	const uint32_t page_tokens = attn->layout.page_tokens;
	const uint64_t most =
		kvp_min(kvp_max(slots_of(attn, unit) / 2, nr_rows),
			kvp_clamp(TILE_LOGITS / nr_rows, MIN_TILE_SLOTS, MAX_TILE_SLOTS));
	uint32_t count = 1;

	/* Powers of two let the heads of an edited table share a plan, though their sizes differ.
	 */
	while (count < nr_pages && 2 * count * page_tokens <= most)
		count *= 2;
	return unit->format ? kvp_min(count, nr_pages) : count;
}

static void place_areas(kvp_prefill_plan *plan, const struct kvp_layout *layout)
{
	const size_t nr_rows = plan->nr_rows, nr_slots = plan->tile_slots;
	const size_t operand_bytes = kvp_format_bytes(plan->type);
	size_t bytes[KVP_NR_AREAS];

	bytes[KVP_AREA_QUERIES] = nr_rows * plan->key_pitch * operand_bytes;
	bytes[KVP_AREA_KEYS] = nr_slots * plan->key_pitch * operand_bytes;
	bytes[KVP_AREA_VALUES] = nr_slots * layout->value_pitch * operand_bytes;
	bytes[KVP_AREA_MARKS] = nr_slots * sizeof(uint32_t);
	bytes[KVP_AREA_CLEANED] = nr_slots * KVP_WARP_LANES;
	bytes[KVP_AREA_SCORES] = nr_rows * nr_slots * sizeof(float);
	bytes[KVP_AREA_TOTALS] = nr_rows * sizeof(kvp_row_total);
	bytes[KVP_AREA_OUTPUTS] = nr_rows * layout->value_pitch * sizeof(float);
	bytes[KVP_AREA_KEPT] = nr_rows * plan->kept_pitch * sizeof(float);
	for (int area = 0; area < KVP_NR_AREAS; area++)
		plan->starts[area + 1] = plan->starts[area] + kvp_round_up(bytes[area], AREA_ALIGN);
}

static kvp_prefill_plan plan_of(const struct kvp_attn *attn, const struct kvp_attn_unit *unit)
{
	kvp_prefill_plan plan = {};

	/* Neither 16-bit type holds the other, and the queries must not be rounded. */
	plan.type = unit->queries.format == unit->type ? unit->type : KVP_FORMAT_F32;
	plan.nr_rows = kvp_unit_rows(attn, unit);
	plan.tile_slots = tile_pages(attn, unit) * attn->layout.page_tokens;
	plan.key_pitch = kvp_round_up(attn->layout.key_dim, KEY_ALIGN);
	if (unit->keeps_weights || kvp_unit_wants_mass(unit)) {
		plan.kept_slots = unit->keeps_weights || unit->token_mass ? 1 : KVP_TILE_TOKENS;
		plan.kept_pitch =
			kvp_round_up(slots_of(attn, unit), plan.tile_slots) / plan.kept_slots;
	}
	place_areas(&plan, &attn->layout);
	return plan;
}

size_t kvp_prefill_state_bytes(const struct kvp_attn *attn, const struct kvp_attn_unit *unit)
{
	return plan_of(attn, unit).starts[KVP_NR_AREAS];
}

/* From one unit's state to the next one's. */
static ptrdiff_t stride_of(const struct kvp_attn_unit *unit, const struct kvp_attn_unit *next)
{
	return (intptr_t)next->state - (intptr_t)unit->state;
}

/* Adds @unit if it has the batch's plan, and its state is where a strided product looks. */
static bool join(kvp_prefill_batch *batch, const struct kvp_attn_unit *unit)
{
	const kvp_prefill_plan plan = plan_of(&batch->attn, unit);
	const uint32_t count = batch->nr_units;
	const ptrdiff_t stride = count ? stride_of(&batch->units[count - 1], unit) : 0;

	if (count == KVP_PREFILL_BATCH ||
	    (count && (stride <= 0 || memcmp(&plan, &batch->plan, sizeof(plan)) != 0)) ||
	    (count > 1 && stride != stride_of(&batch->units[0], &batch->units[1])))
		return false;
	batch->plan = plan;
	batch->units[batch->nr_units++] = *unit;
	return true;
}

/* A product of every unit in @work. cuBLAS is column-major, so it sees all matrices transposed. */
static struct kvp_gemm product_of(const kvp_prefill_batch &batch, const kvp_prefill_work &work)
{
	const enum kvp_format type = batch.plan.type;
	const ptrdiff_t stride =
		batch.nr_units > 1 ? stride_of(&batch.units[0], &batch.units[1]) : 0;
	struct kvp_gemm gemm = {};

	gemm.transpose_a = gemm.transpose_b = CUBLAS_OP_N;
	gemm.n = work.end_row - work.first_row;
	gemm.input_type = type == KVP_FORMAT_F16  ? CUDA_R_16F :
			  type == KVP_FORMAT_BF16 ? CUDA_R_16BF :
						    CUDA_R_32F;
	gemm.output_type = CUDA_R_32F;
	gemm.a_stride = gemm.b_stride = stride / kvp_format_bytes(type);
	gemm.c_stride = stride / sizeof(float);
	gemm.nr_batches = work.end_unit - work.first_unit;
	return gemm;
}

static cudaError_t score(struct kvp_cuda_queue *queue, const kvp_prefill_batch &batch,
			 const kvp_prefill_work &work)
{
	const kvp_prefill_plan &plan = batch.plan;
	const struct kvp_attn_unit &unit = batch.units[work.first_unit];
	const size_t row = work.first_row;
	struct kvp_gemm gemm = product_of(batch, work);

	gemm.transpose_a = CUBLAS_OP_T;
	gemm.m = work.end_slot;
	gemm.k = gemm.a_pitch = gemm.b_pitch = plan.key_pitch;
	gemm.alpha = batch.attn.scale * KVP_LOG2_E;
	gemm.a = kvp_operand(plan, unit, KVP_AREA_KEYS);
	gemm.b = kvp_operand(plan, unit, KVP_AREA_QUERIES, row * plan.key_pitch);
	gemm.c = kvp_area<float>(plan, unit, KVP_AREA_SCORES, row * plan.tile_slots);
	gemm.c_pitch = plan.tile_slots;
	return queue->gemm(queue, &gemm);
}

static cudaError_t add_values(struct kvp_cuda_queue *queue, const kvp_prefill_batch &batch,
			      const kvp_prefill_work &work)
{
	const kvp_prefill_plan &plan = batch.plan;
	const struct kvp_attn_unit &unit = batch.units[work.first_unit];
	const size_t row = work.first_row;
	struct kvp_gemm gemm = product_of(batch, work);

	gemm.m = gemm.a_pitch = gemm.c_pitch = batch.attn.layout.value_pitch;
	gemm.k = work.end_slot;
	gemm.alpha = 1 / kvp_weight_gain(plan.type);
	gemm.beta = 1;
	gemm.a = kvp_operand(plan, unit, KVP_AREA_VALUES);
	gemm.b = kvp_area<float>(plan, unit, KVP_AREA_SCORES, row * plan.tile_slots);
	gemm.b_pitch = plan.tile_slots * sizeof(float) / kvp_format_bytes(plan.type);
	gemm.c = kvp_area<float>(plan, unit, KVP_AREA_OUTPUTS, row * gemm.c_pitch);
	return queue->gemm(queue, &gemm);
}

/* Widens @work to the rows of @unit that may see some of the table's slots [@first, @end). */
static void add_rows(kvp_prefill_work *work, const struct kvp_attn &attn,
		     const struct kvp_attn_unit &unit, uint64_t first, uint64_t end)
{
	const uint64_t end_slot = unit.format ? unit.position + unit.nr_queries : unit.end_slot;
	const uint64_t first_query = end_slot ? kvp_excess(first + unit.nr_queries, end_slot) : 0;
	uint64_t end_query = unit.nr_queries;

	if (unit.format && attn.window)
		end_query = kvp_min(end_query, kvp_excess(end - 1 + attn.window, unit.position));
	if (first_query >= end_query)
		return;
	work->first_row = kvp_min(work->first_row, first_query * attn.group);
	work->end_row = kvp_max(work->end_row, end_query * attn.group);
}

static cudaError_t fold(struct kvp_cuda_queue *queue, const kvp_prefill_batch &batch,
			kvp_prefill_work work)
{
	const kvp_prefill_plan &plan = batch.plan;
	kvp_prefill_work weighed;
	cudaError_t err = cudaSuccess;

	work.first_row = plan.nr_rows;
	for (uint32_t i = work.first_unit; i < work.end_unit; i++) {
		const uint64_t first =
			(uint64_t)batch.units[i].first_page * batch.attn.layout.page_tokens +
			(uint64_t)work.tile * plan.tile_slots;

		add_rows(&work, batch.attn, batch.units[i], first, first + work.end_slot);
	}
	weighed = work;
	/* A row that sees nothing ignores its logits, but it must keep that it saw nothing. */
	if (plan.kept_slots) {
		weighed.first_row = 0;
		weighed.end_row = plan.nr_rows;
	}
	if (work.end_row)
		err = score(queue, batch, work);
	if (!err && weighed.end_row)
		err = kvp_prefill_weigh(queue, batch, weighed);
	if (!err && work.end_row)
		err = add_values(queue, batch, work);
	return err;
}

namespace
{
/* The slots that a piece has of a tile. */
struct overlap {
	uint32_t first;
	uint32_t end;
	bool completes;
};
} // namespace

static overlap overlap_of(const kvp_prefill_batch &batch, const struct kvp_attn_piece &piece,
			  uint32_t tile)
{
	const uint64_t page_tokens = batch.attn.layout.page_tokens, size = batch.plan.tile_slots;
	const uint64_t first = (piece.first_page - piece.unit->first_page) * page_tokens;
	const uint64_t end = first + piece.nr_pages * page_tokens, start = tile * size;
	overlap overlap = { (uint32_t)kvp_min(kvp_excess(first, start), size),
			    (uint32_t)kvp_min(kvp_excess(end, start), size), false };

	overlap.completes =
		overlap.first < overlap.end &&
		(overlap.end == size || piece.first_page + piece.nr_pages == piece.unit->end_page);
	return overlap;
}

static cudaError_t run_tile(struct kvp_cuda_queue *queue, const kvp_prefill_batch &batch,
			    const kvp_prefill_pieces &pieces, uint32_t tile)
{
	kvp_prefill_work gathered = { tile, 0, batch.nr_units, UINT32_MAX, 0, 0, 0 };
	overlap overlaps[KVP_PREFILL_BATCH];
	cudaError_t err;

	for (uint32_t i = 0; i < batch.nr_units; i++) {
		overlaps[i] = overlap_of(batch, pieces.of[i], tile);
		if (overlaps[i].first == overlaps[i].end)
			continue;
		gathered.first_slot = kvp_min(gathered.first_slot, overlaps[i].first);
		gathered.end_slot = kvp_max(gathered.end_slot, overlaps[i].end);
	}
	if (!gathered.end_slot)
		return cudaSuccess;
	err = kvp_prefill_gather(queue, batch, pieces, gathered);
	for (uint32_t i = 0; !err && i < batch.nr_units; i++) {
		kvp_prefill_work work = { tile, i, i, 0, 0, 0, 0 };

		for (; i < batch.nr_units && overlaps[i].completes; work.end_unit = ++i)
			work.end_slot = kvp_max(work.end_slot, overlaps[i].end);
		if (work.end_slot)
			err = fold(queue, batch, work);
	}
	return err;
}

static cudaError_t run_batch(struct kvp_cuda_queue *queue, const kvp_prefill_batch &batch,
			     const kvp_prefill_pieces &pieces)
{
	const uint32_t nr_pages = batch.plan.tile_slots / batch.attn.layout.page_tokens;
	uint32_t first = UINT32_MAX, end = 0;
	cudaError_t err = cudaSuccess;

	for (uint32_t i = 0; i < batch.nr_units; i++) {
		const uint32_t nr_before = pieces.of[i].first_page - batch.units[i].first_page;

		first = kvp_min(first, nr_before);
		end = kvp_max(end, nr_before + pieces.of[i].nr_pages);
	}
	if (!first)
		err = kvp_prefill_begin(queue, batch, pieces);
	for (uint32_t tile = first / nr_pages; !err && tile < kvp_div_up(end, nr_pages); tile++)
		err = run_tile(queue, batch, pieces, tile);
	return err;
}

cudaError_t kvp_prefill_accumulate(struct kvp_cuda_queue *queue, const struct kvp_attn *attn,
				   const struct kvp_attn_piece *pieces, uint32_t nr_pieces)
{
	cudaError_t err = cudaSuccess;

	for (uint32_t i = 0; !err && i < nr_pieces;) {
		kvp_prefill_batch batch = { *attn, {}, 0, {} };
		kvp_prefill_pieces taken = {};

		for (; i < nr_pieces && join(&batch, pieces[i].unit); i++)
			taken.of[batch.nr_units - 1] = pieces[i];
		err = run_batch(queue, batch, taken);
	}
	return err;
}

cudaError_t kvp_prefill_finish(struct kvp_cuda_queue *queue, const struct kvp_attn *attn,
			       const struct kvp_attn_unit *units, uint32_t nr_units)
{
	cudaError_t err = cudaSuccess;

	for (uint32_t i = 0; !err && i < nr_units;) {
		kvp_prefill_batch batch = { *attn, {}, 0, {} };

		while (i < nr_units && join(&batch, &units[i]))
			i++;
		err = kvp_prefill_settle(queue, batch);
	}
	return err;
}
