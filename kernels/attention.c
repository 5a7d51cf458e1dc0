/* attention.c - cut pieces into tasks and walk their pages. */
#include <float.h>
#include <stdatomic.h>
#include <string.h>

#include "base/util.h"
#include "kernels/attention_task.h"
#include "kernels/floats.h"

/* Consecutive pages that one lane takes. */
#define SPAN_PAGES 8

struct job {
	const struct kvp_attn *attn;
	const struct kvp_kernel *kernel;
	const struct kvp_attn_piece *pieces;
	size_t nr_tasks;
	atomic_size_t next_task;
};

uint32_t kvp_attn_lanes(const struct kvp_attn *attn, const struct kvp_attn_unit *unit,
			uint32_t nr_threads)
{
	uint32_t nr_spans = kvp_unit_pages(unit) / SPAN_PAGES;

	return kvp_clamp(KVP_ATTN_LANE_ROWS / kvp_unit_rows(attn, unit), 1,
			 kvp_min(nr_threads, nr_spans));
}

size_t kvp_attn_state_bytes(const struct kvp_attn *attn, const struct kvp_attn_unit *unit)
{
	size_t row_floats =
		unit->nr_lanes * kvp_state_pitch(attn) +
		kvp_unit_pages(unit) * (kvp_weight_floats(attn, unit) + kvp_record_floats(unit));

	return kvp_round_up(kvp_unit_rows(attn, unit) * row_floats * sizeof(float), 64);
}

static void reset_state(const struct kvp_task *task)
{
	const struct kvp_attn *attn = task->attn;
	size_t pitch = kvp_state_pitch(attn);

	memset(task->state, 0, task->nr_rows * pitch * sizeof(float));
	/* Finite, so that a logit of minus infinity gives a weight of zero and not NaN. */
	for (uint32_t r = 0; r < task->nr_rows; r++)
		task->state[r * pitch + attn->layout.state_values + KVP_STATE_MAX] = -FLT_MAX;
}

/* The first page from @page on that belongs to @lane. */
static uint32_t lane_page(const struct kvp_attn_unit *unit, uint32_t lane, uint32_t page)
{
	uint32_t span = (page - unit->first_page) / SPAN_PAGES;
	uint32_t nr_skipped = (lane + unit->nr_lanes - span % unit->nr_lanes) % unit->nr_lanes;

	return nr_skipped ? unit->first_page + (span + nr_skipped) * SPAN_PAGES : page;
}

/* The page after @page in the same lane. */
static uint32_t next_in_lane(const struct kvp_attn_unit *unit, uint32_t page)
{
	page++;
	return (page - unit->first_page) % SPAN_PAGES ? page :
							page + (unit->nr_lanes - 1) * SPAN_PAGES;
}

/* Part @part of the page at @ref. Most pages have the format of the one before. */
static struct kvp_ahead part_of(const struct kvp_task *task, const struct kvp_page_ref *ref,
				size_t part)
{
	size_t page_bytes = ref->format == task->sides.format ?
				    task->sides.starts[KVP_NR_PARTS] :
				    kvp_coded_page_bytes(&task->attn->layout, ref->format);
	size_t len_bytes = page_bytes / KVP_PREFETCH_STREAMS;

	return (struct kvp_ahead){ (char *)ref->data + part * len_bytes, len_bytes };
}

/* Forced inline: GCC takes a function that only prefetches for one without effect. */
KVP_TEMPLATE void prefetch_entry(const struct kvp_task *task, const struct kvp_attn_piece *piece,
				 uint32_t page)
{
	size_t index = page - piece->first_page, page_tokens = task->attn->layout.page_tokens;

	if (index >= piece->nr_pages)
		return;
	__builtin_prefetch(&piece->pages[index]);
	if (!piece->extras)
		return;
	__builtin_prefetch(&piece->extras[index]);
	__builtin_prefetch(&piece->positions[index * page_tokens]);
	__builtin_prefetch(&piece->positions[(index + 1) * page_tokens - 1]);
}

/*
 * While a page is read, each of the next few gives a part, the nearest its
 * last. Every page is thus one long stream, however the pages are scattered.
 */
static void attend_lane(struct kvp_task *task, const struct kvp_attn_piece *piece, uint32_t page)
{
	const uint32_t end = piece->first_page + piece->nr_pages;
	uint32_t coming[KVP_PREFETCH_STREAMS + 1] = { page };
	struct kvp_ahead parts[KVP_PREFETCH_STREAMS];

	for (int i = 0; i < 2 * SPAN_PAGES; i++)
		prefetch_entry(task, piece, page + i);
	for (int i = 1; i < KVP_PREFETCH_STREAMS; i++)
		coming[i] = next_in_lane(task->unit, coming[i - 1]);
	while ((page = coming[0]) < end) {
		coming[KVP_PREFETCH_STREAMS] =
			next_in_lane(task->unit, coming[KVP_PREFETCH_STREAMS - 1]);
		for (int i = 0; i < KVP_PREFETCH_STREAMS; i++) {
			size_t index;

			coming[i] = coming[i + 1];
			index = (coming[i] < end ? coming[i] : page) - piece->first_page;
			parts[i] =
				part_of(task, &piece->pages[index], KVP_PREFETCH_STREAMS - 1 - i);
		}
		prefetch_entry(task, piece, page + 2 * SPAN_PAGES);
		kvp_task_attend(task, piece, page, parts);
	}
}

static size_t tasks_in(const struct kvp_attn *attn, const struct kvp_attn_piece *piece)
{
	return kvp_div_up(kvp_unit_rows(attn, piece->unit), KVP_TASK_ROWS) * piece->unit->nr_lanes;
}

static void run_task(const struct job *job, const struct kvp_attn_piece *piece, size_t index)
{
	const struct kvp_attn_unit *unit = piece->unit;
	uint32_t lane = index % unit->nr_lanes;
	uint32_t page = lane_page(unit, lane, piece->first_page);
	struct kvp_task task;

	if (page >= piece->first_page + piece->nr_pages)
		return;
	kvp_task_init(&task, job->attn, job->kernel, unit, lane,
		      index / unit->nr_lanes * KVP_TASK_ROWS);
	if (page == lane_page(unit, lane, unit->first_page))
		reset_state(&task);

	attend_lane(&task, piece, page);
}

static void run_tasks(void *arg)
{
	struct job *job = arg;
	const struct kvp_attn_piece *piece = job->pieces;
	size_t piece_end = tasks_in(job->attn, piece);
	size_t index;

	while ((index = atomic_fetch_add(&job->next_task, 1)) < job->nr_tasks) {
		while (index >= piece_end)
			piece_end += tasks_in(job->attn, ++piece);
		/* Backwards: late queries see the most, and should not be left for last. */
		run_task(job, piece, piece_end - 1 - index);
	}
}

void kvp_attn_accumulate(const struct kvp_attn *attn, const struct kvp_kernel *kernel,
			 const struct kvp_executor *executor, const struct kvp_attn_piece *pieces,
			 uint32_t nr_pieces)
{
	const struct kvp_layout *layout = &attn->layout;
	struct job job = { .attn = attn, .kernel = kernel, .pieces = pieces };
	uint64_t work = 0;

	for (uint32_t i = 0; i < nr_pieces; i++) {
		job.nr_tasks += tasks_in(attn, &pieces[i]);
		/* With fewer than four rows, the time goes into waiting for memory. */
		work += pieces[i].nr_pages * kvp_max(kvp_unit_rows(attn, pieces[i].unit), 4);
	}
	work *= layout->page_tokens * (layout->key_dim + layout->value_pitch);
	if (job.nr_tasks)
		kvp_execute(executor, run_tasks, &job,
			    kvp_min(job.nr_tasks, work / KVP_THREAD_WORK));
}
