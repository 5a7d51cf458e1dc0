/*
 * decode.cu - split units into lanes, and walk each lane's pages with a warp of its own.
 *
 * A block is one warp, so a page's format is a uniform branch and no warp waits for another.
 * At width 128 it has up to 16 KiB of copies in flight, and a multiprocessor holds 5 to 8.
 */
#include "base/util.h"
#include "kernels/cuda/decode_tile.cuh"

/* 32,768 tokens in each of 8 streams then make one wave on 132 multiprocessors. */
#define LANE_TOKENS 256
#define MAX_LANES 512
/* A short unit waits on latency, so it takes shorter lanes while its state is this small. */
#define SHORT_LANE_TOKENS 64
#define SHORT_LANE_ROWS 32

using piece_batch = kvp_decode_batch<decode_piece>;

uint32_t kvp_decode_lanes(const struct kvp_attn *attn, const struct kvp_attn_unit *unit)
{
	const uint64_t nr_rows = kvp_max((uint64_t)unit->nr_queries * attn->group, 1);
	const uint64_t nr_pages = unit->end_page - unit->first_page;
	const uint64_t nr_tokens = nr_pages * attn->layout.page_tokens;
	/* More rows than a warp takes bring warps of their own. */
	const uint64_t long_lanes =
		kvp_div_up(nr_tokens, LANE_TOKENS * kvp_div_up(nr_rows, 2 * BAND_ROWS));
	const uint64_t short_lanes =
		kvp_min(nr_tokens / SHORT_LANE_TOKENS, SHORT_LANE_ROWS / nr_rows);

	return kvp_clamp(kvp_max(long_lanes, short_lanes), 1, kvp_min(nr_pages, MAX_LANES));
}

size_t kvp_decode_state_bytes(const struct kvp_attn *attn, const struct kvp_attn_unit *unit)
{
	const kvp_decode_state state = kvp_decode_state_of(attn, unit);
	const size_t nr_floats =
		kvp_logits_offset(state) + state.nr_rows * kvp_row_logit_count(state, attn->layout);

	return kvp_round_up(kvp_max(nr_floats, 1) * sizeof(float), 256);
}

/* Calls @visit(in_registers, in_state) for each of the thread's sums that the state has. */
template <uint32_t DIM, uint32_t BANDS, typename Visit>
static __device__ __forceinline__ void visit_sums(decode_task<DIM, BANDS> &task, uint32_t band,
						  Visit visit)
{
	const kvp_decode_state &state = task.piece.state;
	const uint32_t pitch = task.attn.layout.value_pitch;
	float *values = kvp_lane_values(state, row_index(task, band), task.lane);
	float *plain = values + thread_g();
	float4 *rotated = (float4 *)(values + pitch) + thread_g();

	kvp_unrolled(i, DIM / 8)
		if (8 * i < pitch)
			visit(task.rows[band].plain[i], plain[8 * i]);
	if (state.nr_values == pitch)
		return;
	kvp_unrolled(i, DIM / 32)
		if (32 * i + 4 * thread_g() < pitch)
			visit(task.rows[band].rotated[i], rotated[8 * i]);
}

TASK_FUNCTION void open_rows(decode_task<DIM, BANDS> &task, bool resumes)
{
	struct kvp_attn_unit unit = {};

	unit.position = task.piece.position;
	unit.first_visible = task.piece.first_visible;
	kvp_unrolled(band, BANDS) {
		const uint32_t index = row_index(task, band), query = index / task.attn.group;
		decode_row<DIM> &row = task.rows[band];

		row.first_visible = kvp_attn_first_visible(&task.attn, &unit, query);
		row.end_visible = unit.position + query + 1;
		row.total = { -FLT_MAX, 0 };
		if (!has_row(task, band))
			continue;
		if (task.piece.state.tile_logits)
			row.logits = kvp_row_logits(task.piece.state, task.attn.layout, index);
		if (!resumes)
			continue;
		row.total = kvp_row_totals(task.piece.state, index)[task.lane];
		visit_sums(task, band, [](auto &sum, auto &saved) { sum = saved; });
	}
}

TASK_FUNCTION void save_rows(decode_task<DIM, BANDS> &task)
{
	kvp_unrolled(band, BANDS) {
		if (!has_row(task, band))
			continue;
		if (!thread_g())
			kvp_row_totals(task.piece.state, row_index(task, band))[task.lane] =
				task.rows[band].total;
		visit_sums(task, band, [](auto &sum, auto &saved) { saved = sum; });
	}
}

/* The start of a stage, among the pages that have entries. */
struct cursor {
	uint32_t entry;
	uint32_t slot;
	uint32_t stage;
};

static __device__ __forceinline__ void advance(cursor &at, uint32_t nr_slots, uint32_t page_tokens)
{
	at.stage = (at.stage + 1) % NR_STAGES;
	at.slot += nr_slots;
	if (at.slot == page_tokens) {
		at.entry++;
		at.slot = 0;
	}
}

TASK_FUNCTION void fetch_next(const decode_task<DIM, BANDS> &task, cursor &at, uint32_t first_page)
{
	const page_entry entry = task.shared().entries[at.entry];
	const uint32_t nr_slots = stage_slots(task.attn.layout, entry, at.slot);

	fetch_stage(task,
		    { entry, task.shared().stages[at.stage], 0, first_page + at.entry, at.slot },
		    nr_slots);
	advance(at, nr_slots, task.attn.layout.page_tokens);
}

TASK_FUNCTION void attend_next(decode_task<DIM, BANDS> &task, cursor &at, uint32_t first_page)
{
	const page_entry entry = task.shared().entries[at.entry];
	const uint32_t nr_slots = stage_slots(task.attn.layout, entry, at.slot);

	/* Before the wait, so that its loads overlap the copies. */
	if (!at.slot)
		prepare_page(task, entry);
	kvp_copy_wait<NR_STAGES - 1>();
	__syncwarp();
	for (uint32_t nth = 0; nth * KVP_TILE_TOKENS < nr_slots; nth++)
		attend_tile(task, { entry, task.shared().stages[at.stage], nth,
				    first_page + at.entry, at.slot + nth * KVP_TILE_TOKENS });
	/* The stage, the operands and the entries may now be overwritten. */
	__syncwarp();
	advance(at, nr_slots, task.attn.layout.page_tokens);
}

/* At most NR_ENTRIES pages. Their addresses are all loaded at once, so no copy waits for one. */
TASK_FUNCTION void attend_pages(decode_task<DIM, BANDS> &task, uint32_t first_page,
				uint32_t nr_pages)
{
	cursor fetched = {}, attended = {};

	if (kvp_warp_lane() < nr_pages)
		task.shared().entries[kvp_warp_lane()] =
			resolve_page(task.attn.layout, task.piece,
				     first_page - task.piece.first_page + kvp_warp_lane());
	__syncwarp();
	for (uint32_t round = 1; attended.entry < nr_pages; round++) {
		if (fetched.entry < nr_pages)
			fetch_next(task, fetched, first_page);
		kvp_copy_commit();
		if (round >= NR_STAGES)
			attend_next(task, attended, first_page);
	}
}

/*
 * Neighbouring blocks take the rows of one lane, and so share its pages in the cache. Shared
 * memory limits the blocks, so the bounds tell the compiler not to spill for the sake of more.
 */
template <uint32_t DIM, uint32_t BANDS>
static __global__ void __launch_bounds__(KVP_WARP_LANES, 1)
	decode_kernel(KVP_CONSTANT(piece_batch) batch)
{
	const uint32_t item = kvp_batch_find(batch), block = blockIdx.x - batch.first_blocks[item];
	const decode_piece &piece = batch.items[item];
	const uint32_t lane_pages = piece.state.lane_pages;
	const uint32_t lane_blocks = kvp_parts(piece.state.nr_rows, BANDS * BAND_ROWS);
	const uint32_t lane = piece.first_page / lane_pages + block / lane_blocks;
	const uint32_t lane_start = lane * lane_pages, lane_end = lane_start + lane_pages;
	const uint32_t end = lane_end < piece.end_page ? lane_end : piece.end_page;
	const bool resumes = piece.first_page > lane_start;
	const uint32_t first_row = block % lane_blocks * BANDS * BAND_ROWS;
	decode_task<DIM, BANDS> task = {
		{ batch.attn, piece, lane, first_row }, PATH_PLAIN, nullptr, nullptr, {}
	};

	open_rows(task, resumes);
	for (uint32_t page = resumes ? piece.first_page : lane_start; page < end;
	     page += NR_ENTRIES)
		attend_pages(task, page, end - page < NR_ENTRIES ? end - page : NR_ENTRIES);
	save_rows(task);
}

static decode_piece describe(const struct kvp_attn *attn, const struct kvp_attn_piece &piece)
{
	const struct kvp_attn_unit *unit = piece.unit;
	const uint32_t first_page = piece.first_page - unit->first_page;

	return { kvp_decode_state_of(attn, unit),
		 unit->queries,
		 unit->first_visible,
		 piece.pages,
		 piece.extras,
		 piece.positions,
		 piece.shifts,
		 unit->position,
		 first_page,
		 first_page + piece.nr_pages };
}

/* At width 256, registers hold only one band. */
template <uint32_t DIM>
static uint32_t bands_for(const struct kvp_attn *attn, const struct kvp_attn_unit *unit)
{
	return DIM <= 128 && unit->nr_queries * attn->group > BAND_ROWS ? 2 : 1;
}

/* Launches those of the pieces that take BANDS. */
template <uint32_t DIM, uint32_t BANDS>
static cudaError_t launch(struct kvp_cuda_queue *queue, const struct kvp_attn *attn,
			  const struct kvp_attn_piece *pieces, uint32_t nr_pieces)
{
	static_assert(sizeof(decode_shared<DIM, BANDS>) <= 48 * KIB, "more must be asked for");
	piece_batch batch = {};

	batch.attn = *attn;
	for (uint32_t i = 0; i < nr_pieces; i++) {
		if (!pieces[i].nr_pages || bands_for<DIM>(attn, pieces[i].unit) != BANDS)
			continue;

		const decode_piece piece = describe(attn, pieces[i]);
		const uint32_t nr_lanes = kvp_parts(piece.end_page, piece.state.lane_pages) -
					  piece.first_page / piece.state.lane_pages;

		kvp_batch_add(batch, piece,
			      nr_lanes * kvp_parts(piece.state.nr_rows, BANDS * BAND_ROWS));
	}
	if (!batch.first_blocks[batch.nr_items])
		return cudaSuccess;
	return kvp_launch(decode_kernel<DIM, BANDS>, batch.first_blocks[batch.nr_items],
			  KVP_WARP_LANES, sizeof(decode_shared<DIM, BANDS>), queue->stream, batch);
}

template <uint32_t DIM>
static cudaError_t launch_both(struct kvp_cuda_queue *queue, const struct kvp_attn *attn,
			       const struct kvp_attn_piece *pieces, uint32_t nr_pieces)
{
	cudaError_t err = launch<DIM, 1>(queue, attn, pieces, nr_pieces);

	return err ? err : launch<DIM, 2>(queue, attn, pieces, nr_pieces);
}

cudaError_t kvp_decode_accumulate(struct kvp_cuda_queue *queue, const struct kvp_attn *attn,
				  const struct kvp_attn_piece *pieces, uint32_t nr_pieces)
{
	const uint32_t width = kvp_max(attn->layout.key_dim, attn->layout.value_dim);

	if (width <= 64)
		return launch_both<64>(queue, attn, pieces, nr_pieces);
	if (width <= 128)
		return launch_both<128>(queue, attn, pieces, nr_pieces);
	return launch<256, 1>(queue, attn, pieces, nr_pieces);
}
