/* attention_task.c - feed one page to a kernel, in blocks of rows that see the same slots. */
#include "kernels/attention_task.h"

#include "base/util.h"
#include "base/watch.h"
#include "kernels/floats.h"

_Static_assert((int32_t)KVP_HOLE < 0, "kernels take a position's sign for the mark of a hole");

/* The positions of a page's slots. */
struct slots {
	const uint32_t *positions; /* NULL if they are consecutive */
	uint32_t count;
	uint32_t first; /* position */
	uint32_t end;
};

static void load_rows(struct kvp_task *task)
{
	const struct kvp_attn *attn = task->attn;
	const struct kvp_attn_unit *unit = task->unit;
	uint32_t key_dim = attn->layout.key_dim;
	float scale = attn->scale * KVP_LOG2_E;

	task->common_first = 0;
	task->common_end = UINT32_MAX;
	for (uint32_t r = 0; r < task->nr_rows; r++) {
		uint32_t query = (task->first_row + r) / attn->group;
		uint32_t head = (task->first_row + r) % attn->group;
		float *row = task->queries + r * KVP_BLOCK_PITCH;

		task->kernel->coding->convert(row, KVP_FORMAT_F32,
					      kvp_rows_at(unit->queries, query, head).data,
					      unit->queries.format, key_dim);
		kvp_floats_scale(row, row, scale, key_dim);
		memset(row + key_dim, 0, (KVP_BLOCK_PITCH - KVP_LAYOUT_MAX_DIM) * sizeof(*row));
		task->first_visible[r] = kvp_attn_first_visible(attn, unit, query);
		task->end_visible[r] = unit->position + query + 1;
		task->common_first = kvp_max(task->common_first, task->first_visible[r]);
		task->common_end = kvp_min(task->common_end, task->end_visible[r]);
	}
}

void kvp_task_init(struct kvp_task *task, const struct kvp_attn *attn,
		   const struct kvp_kernel *kernel, const struct kvp_attn_unit *unit, uint32_t lane,
		   size_t first_row)
{
	task->attn = attn;
	task->kernel = kernel;
	task->unit = unit;
	task->first_row = first_row;
	task->nr_rows = kvp_min(KVP_TASK_ROWS, kvp_unit_rows(attn, unit) - first_row);
	task->state = kvp_row_state(attn, unit, lane, first_row);
	task->records = kvp_record_floats(unit) ? kvp_row_records(attn, unit, first_row) : NULL;
	task->kept = kvp_weight_floats(attn, unit) ? kvp_row_weights(attn, unit, first_row) : NULL;
	task->sides.format = 0;
	task->block = (struct kvp_block){
		.page = { &attn->layout, &task->sides, &task->channels, kernel->coding },
		.softcap = attn->softcap * KVP_LOG2_E,
		.kept_pitch = kvp_unit_pages(unit) * attn->layout.page_tokens,
	};
	task->scales = NULL;
	load_rows(task);
}

static struct slots slots_of(const struct kvp_attn_piece *piece, size_t index, size_t page_tokens)
{
	const struct kvp_page_ref *ref = &piece->pages[index];
	struct slots slots = { NULL, ref->nr_tokens, ref->position,
			       ref->position + ref->nr_tokens };

	if (piece->positions && slots.count) {
		slots.positions = piece->positions + index * page_tokens;
		slots.first = slots.positions[0] & ~KVP_HOLE;
		slots.end = (slots.positions[slots.count - 1] & ~KVP_HOLE) + 1;
	}
	return slots;
}

static uint32_t slots_before(const struct slots *slots, uint32_t position)
{
	uint32_t count = 0;

	if (position <= slots->first)
		return 0;
	if (position >= slots->end)
		return slots->count;
	if (!slots->positions)
		return position - slots->first;
	for (size_t slot = 0; slot < slots->count; slot++)
		count += (slots->positions[slot] & ~KVP_HOLE) < position;
	return count;
}

/* Sets the block's slots to those that @row sees. Returns how many rows from it on see the same. */
static uint32_t rows_alike(const struct kvp_task *task, const struct slots *slots,
			   struct kvp_block *block, uint32_t row)
{
	uint32_t end = row + 1;

	if (slots->first >= task->common_first && slots->end <= task->common_end) {
		block->first_slot = 0;
		block->end_slot = slots->count;
		return task->nr_rows - row;
	}
	block->first_slot = slots_before(slots, task->first_visible[row]);
	block->end_slot = slots_before(slots, task->end_visible[row]);
	while (end < task->nr_rows &&
	       slots_before(slots, task->first_visible[end]) == block->first_slot &&
	       slots_before(slots, task->end_visible[end]) == block->end_slot)
		end++;
	return end - row;
}

/* Gives the block the first few of @nr_left rows from @row on. */
static void take_rows(const struct kvp_task *task, struct kvp_block *block, uint32_t row,
		      uint32_t nr_left)
{
	uint32_t most = kvp_format_is_quantized(block->page.sides->format) ? KVP_CODED_BLOCK_ROWS :
									     KVP_BLOCK_ROWS;

	/* Eight rows run faster as 4 + 4 than as 6 + 2. */
	block->nr_rows = nr_left <= most ? nr_left : kvp_min(most, (nr_left + 1) / 2);
	block->queries = task->queries + row * KVP_BLOCK_PITCH;
	block->coded_queries = task->coded_queries + row;
	block->state = task->state + row * kvp_state_pitch(task->attn);
	kvp_watch_write(block->state);
}

/* The kernel writes only the visible slots. */
static void keep_weights(const struct kvp_task *task, struct kvp_block *block, uint32_t row,
			 size_t unit_page)
{
	size_t page_tokens = task->attn->layout.page_tokens;

	block->kept = task->kept + row * block->kept_pitch + unit_page * page_tokens;
	if (block->first_slot || block->end_slot < page_tokens)
		for (size_t r = 0; r < block->nr_rows; r++)
			memset(block->kept + r * block->kept_pitch, 0, page_tokens * sizeof(float));
}

static void record_block(const struct kvp_task *task, const struct kvp_block *block, uint32_t row,
			 size_t unit_page)
{
	const size_t pitch = kvp_unit_pages(task->unit) * KVP_RECORD_FLOATS;
	const float *maxes = block->state + task->attn->layout.state_values + KVP_STATE_MAX;
	float *records = task->records + row * pitch + unit_page * KVP_RECORD_FLOATS;

	for (size_t r = 0; r < block->nr_rows; r++)
		records[r * pitch + KVP_RECORD_MAX] = maxes[r * kvp_state_pitch(task->attn)];
	if (!kvp_unit_wants_mass(task->unit))
		return;
	for (size_t r = 0; r < block->nr_rows; r++)
		records[r * pitch + KVP_RECORD_SUM] =
			kvp_floats_sum(block->weights + r * KVP_BLOCK_PITCH + block->first_slot,
				       kvp_excess(block->end_slot, block->first_slot));
}

static void read_scales(struct kvp_task *task, const struct kvp_scales *scales, uint8_t format)
{
	if (task->scales == scales)
		return;
	kvp_scales_widen(scales, &task->attn->layout, kvp_format_scheme(format),
			 task->kernel->coding->convert, &task->channels);
	task->scales = scales;
	task->has_coded_queries = false;
}

static void code_queries(struct kvp_task *task, const struct kvp_codec *page)
{
	if (task->has_coded_queries || !task->kernel->prepare)
		return;
	for (uint32_t r = 0; r < task->nr_rows; r++)
		task->kernel->prepare(page, task->queries + r * KVP_BLOCK_PITCH,
				      &task->coded_queries[r]);
	task->has_coded_queries = true;
}

/* Leaves every row's logits in the task's weights, so that a key is turned once for all. */
static void score_turned(struct kvp_task *task, const struct kvp_codec *page,
			 const uint32_t *shifts, uint32_t nr_slots)
{
	_Alignas(64) float tile[KVP_LAYOUT_MAX_DIM * KVP_TILE_TOKENS];
	struct kvp_sides turned = { .keys = { .data = tile, .type = KVP_FORMAT_F32 } };
	struct kvp_block block = { .page = *page, .end_slot = KVP_TILE_TOKENS };

	block.page.sides = &turned;
	for (uint32_t slot = 0; slot < nr_slots; slot += KVP_TILE_TOKENS) {
		task->kernel->turn(page, slot, task->attn->rope, shifts, tile);
		for (uint32_t row = 0; row < task->nr_rows; row += block.nr_rows) {
			take_rows(task, &block, row, task->nr_rows - row);
			block.weights = task->weights + row * KVP_BLOCK_PITCH + slot;
			task->kernel->score(&block);
		}
	}
}

/* Does what the page needs once for all rows. */
static void open_page(struct kvp_task *task, const struct kvp_attn_piece *piece, size_t index)
{
	const struct kvp_page_ref *ref = &piece->pages[index];
	size_t first_slot = index * task->attn->layout.page_tokens;
	struct kvp_block *block = &task->block;

	if (ref->format != task->sides.format)
		kvp_sides_init(&task->sides, &task->attn->layout, ref->format);
	kvp_sides_place(&task->sides, ref->data);
	kvp_watch_read(ref->data);
	if (!piece->extras)
		return;
	block->holes = piece->extras[index].nr_holes ?
			       (const int32_t *)piece->positions + first_slot :
			       NULL;
	if (kvp_format_is_quantized(ref->format))
		read_scales(task, piece->extras[index].scales, ref->format);
	block->scored = piece->shifts && piece->shifts[first_slot];
	if (block->scored)
		score_turned(task, &block->page, piece->shifts + first_slot, ref->nr_tokens);
	else if (task->sides.keys.code)
		code_queries(task, &block->page);
}

/*
 * A block's rows all see the same slots. The kernel then needs no mask on
 * values, and an infinity in a token that a row cannot see never reaches it.
 */
void kvp_task_attend(struct kvp_task *task, const struct kvp_attn_piece *piece, uint32_t page,
		     const struct kvp_ahead *ahead)
{
	const size_t index = page - piece->first_page, unit_page = page - task->unit->first_page;
	const struct slots slots = slots_of(piece, index, task->attn->layout.page_tokens);
	struct kvp_block *block = &task->block;

	if (slots.count)
		open_page(task, piece, index);
	block->ahead = ahead;
	for (uint32_t row = 0; row < task->nr_rows;) {
		uint32_t end = row + rows_alike(task, &slots, block, row);

		for (; row < end; row += block->nr_rows) {
			take_rows(task, block, row, end - row);
			block->weights =
				task->weights + (block->scored ? row * KVP_BLOCK_PITCH : 0);
			if (task->kept)
				keep_weights(task, block, row, unit_page);
			if (block->first_slot < block->end_slot)
				task->kernel->update(block);
			if (task->records)
				record_block(task, block, row, unit_page);
			block->ahead = NULL;
		}
	}
}
