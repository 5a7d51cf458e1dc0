/* budget.c - divide the budget and keep its books. */
#include "pager/budget.h"

#include <stdlib.h>
#include <string.h>

#include "pager/host_tier.h"
#include "pager/model.h"
#include "pager/ram.h"
#include "pager/transfer.h"

#define MIN_BUDGET_BYTES (64 * KIB)
#define MAX_BUDGET_BYTES (UINT64_C(1) << 50)
/* One huge page, unless that would take more mappings than this; the system allows 65530. */
#define ARENA_BYTES (2 * MIB)
#define MAX_ARENAS 8192
#define MAX_WINDOW_BYTES (32 * MIB)
/* Copy-on-write of a swapped page needs two; more keeps a read in flight. */
#define MIN_WINDOW_FRAMES 4
#define MAX_SCRATCH_BYTES (32 * MIB)
/* A device moves and multiplies faster, so it needs this many times the last two limits. */
#define DEVICE_SCALE 8
#define MAX_HEADROOM_BYTES (64 * MIB)
#define MAX_RESERVE_BYTES (256 * MIB)
/* A page in the making for each format, and their sources. */
#define MIN_RESERVE_FRAMES 8
#define MAX_CLUSTER_BYTES MIB
#define MAX_WATERMARK_GAP_BYTES (32 * MIB)

int kvp_budget_check(const char *name, uint64_t budget_bytes)
{
	if (budget_bytes < MIN_BUDGET_BYTES || budget_bytes > MAX_BUDGET_BYTES)
		return kvp_fail(-EINVAL, "a %s budget of %s is outside the limits of %s to %s",
				name, kvp_size_format(budget_bytes).text,
				kvp_size_format(MIN_BUDGET_BYTES).text,
				kvp_size_format(MAX_BUDGET_BYTES).text);
	return 0;
}

static uint64_t power_of_two_within(uint64_t bytes)
{
	return UINT64_C(1) << (63 - __builtin_clzll(bytes));
}

/* Powers of two, so that most changes of the budget leave the arenas as they are. */
uint64_t kvp_budget_arena_bytes(uint64_t budget_bytes)
{
	return power_of_two_within(
		kvp_min(budget_bytes / 16, kvp_max(ARENA_BYTES, budget_bytes / MAX_ARENAS)));
}

uint64_t kvp_budget_fine_arena_bytes(uint64_t budget_bytes)
{
	return kvp_min(kvp_budget_arena_bytes(budget_bytes),
		       power_of_two_within(budget_bytes / 256));
}

static void plan_frames(struct kvp_pager *pager, struct kvp_plan *plan)
{
	plan->smallest_frame_bytes = MAX_CLUSTER_BYTES;
	kvp_list_for_each(at, &pager->pool.classes) {
		struct kvp_class *class = container_of(at, struct kvp_class, link);

		if (!class->nr_users)
			continue;
		plan->slack_bytes += kvp_arena_cost(&pager->pool, class);
		plan->smallest_frame_bytes =
			kvp_min(plan->smallest_frame_bytes, class->frame_bytes);
		plan->largest_frame_bytes = kvp_max(plan->largest_frame_bytes, class->frame_bytes);
	}
	/* Before the first model, the capacity must not be rounded to frames that nobody uses. */
	if (!plan->largest_frame_bytes)
		plan->smallest_frame_bytes = 4 * KIB;
}

uint64_t kvp_budget_ram_bytes(const struct kvp_pager *pager)
{
	return pager->host ? pager->host->budget_bytes : pager->budget_bytes;
}

static void plan_swap(const struct kvp_pager *pager, struct kvp_plan *plan)
{
	plan->window_bytes = kvp_clamp(pager->budget_bytes / 8,
				       (uint64_t)MIN_WINDOW_FRAMES * plan->largest_frame_bytes,
				       MAX_WINDOW_BYTES * (pager->host ? DEVICE_SCALE : 1));
	plan->cluster_bytes =
		kvp_clamp(plan->window_bytes / 8, plan->largest_frame_bytes, MAX_CLUSTER_BYTES);
	plan->max_transfers = kvp_clamp(
		kvp_min(plan->window_bytes, kvp_budget_ram_bytes(pager) / 8) / (64 * KIB), 1, 64);
	plan->transfer_bytes = 2 * plan->max_transfers * kvp_transfer_cost(pager);
}

void kvp_budget_plan(struct kvp_pager *pager)
{
	struct kvp_plan plan = {
		.scratch_bytes =
			kvp_min(kvp_min(pager->budget_bytes / 32, kvp_budget_ram_bytes(pager) / 8),
				MAX_SCRATCH_BYTES * (pager->host ? DEVICE_SCALE : 1)),
		.headroom_bytes = kvp_min(pager->budget_bytes / 64, MAX_HEADROOM_BYTES),
	};

	kvp_list_for_each(at, &pager->models) {
		const struct kvp_model *model = container_of(at, struct kvp_model, link);

		plan.scratch_bytes = kvp_max(plan.scratch_bytes, model->min_scratch_bytes);
		if (model->nr_lossy)
			plan.scratch_bytes =
				kvp_max(plan.scratch_bytes, model->lossy_scratch_bytes);
	}
	pager->pool.fine_arena_bytes =
		kvp_min(pager->pool.arena_bytes, kvp_budget_fine_arena_bytes(pager->budget_bytes));
	plan_frames(pager, &plan);
	if (pager->nr_lossy)
		plan.reserve_bytes = kvp_min(pager->budget_bytes / 32, MAX_RESERVE_BYTES) +
				     (uint64_t)MIN_RESERVE_FRAMES * plan.largest_frame_bytes;
	if (pager->spills)
		plan_swap(pager, &plan);
	/* Nothing attends without a model, so cached values can have that room. */
	if (kvp_list_empty(&pager->models))
		plan.window_bytes = plan.scratch_bytes = 0;
	pager->plan = plan;
	if (pager->host)
		kvp_ram_plan(pager);
}

/* Requests are in RAM, and so is the cache's own memory. */
static uint64_t own_share(const struct kvp_pager *pager, uint64_t transfer_bytes)
{
	return pager->host ? 0 : transfer_bytes + pager->cache_bytes;
}

uint64_t kvp_budget_spoken_for(const struct kvp_pager *pager)
{
	/* Work that began under an earlier plan may hold more than this one allows. */
	return pager->pool.bytes + pager->metadata_bytes +
	       kvp_max(pager->plan.scratch_bytes, pager->scratch_bytes) +
	       own_share(pager, kvp_max(pager->plan.transfer_bytes, pager->transfer_bytes));
}

int64_t kvp_budget_in_frames(const struct kvp_pager *pager, int64_t len_bytes)
{
	int64_t frame_bytes = pager->plan.smallest_frame_bytes;

	return len_bytes > 0 ?
		       len_bytes / (frame_bytes + (int64_t)KVP_FRAME_OVERHEAD_BYTES) * frame_bytes :
		       len_bytes;
}

int64_t kvp_budget_capacity(const struct kvp_pager *pager, uint64_t metadata_bytes)
{
	const struct kvp_plan *plan = &pager->plan;
	int64_t for_arenas =
		(int64_t)(pager->budget_bytes - pager->metadata_bytes - metadata_bytes -
			  plan->scratch_bytes - own_share(pager, plan->transfer_bytes) -
			  plan->slack_bytes - plan->headroom_bytes);

	return kvp_budget_in_frames(pager, for_arenas) -
	       (int64_t)(plan->window_bytes + plan->reserve_bytes);
}

uint64_t kvp_budget_resident(const struct kvp_pager *pager)
{
	return pager->pool.bytes + pager->metadata_bytes + pager->scratch_bytes +
	       own_share(pager, pager->transfer_bytes);
}

void kvp_budget_note_peak(struct kvp_pager *pager)
{
	struct kvp_stats *stats = &pager->stats;
	uint64_t bytes = kvp_budget_resident(pager);

	if (pager->host) {
		stats->device_peak_bytes = kvp_max(stats->device_peak_bytes, bytes);
		bytes = kvp_ram_resident(pager);
	}
	stats->resident_peak_bytes = kvp_max(stats->resident_peak_bytes, bytes);
}

static uint64_t gap_below(int64_t capacity)
{
	return capacity < 0 ? 0 : kvp_min(capacity / 24, MAX_WATERMARK_GAP_BYTES);
}

static uint64_t watermark(const struct kvp_pager *pager, uint64_t nr_gaps)
{
	int64_t capacity = kvp_budget_capacity(pager, 0);

	return capacity < 0 ? 0 : capacity - nr_gaps * gap_below(capacity);
}

uint64_t kvp_watermark_gap(const struct kvp_pager *pager)
{
	return gap_below(kvp_budget_capacity(pager, 0));
}

uint64_t kvp_watermark_start(const struct kvp_pager *pager)
{
	return watermark(pager, 1);
}

uint64_t kvp_watermark_stop(const struct kvp_pager *pager)
{
	return watermark(pager, 2);
}

int kvp_system_refused(uint64_t len_bytes)
{
	return kvp_fail(-ENOMEM, "the system refused %s, though the RAM budget allows it",
			kvp_size_format(len_bytes).text);
}

int kvp_metadata_resize(struct kvp_pager *pager, void *block, uint64_t old_bytes,
			uint64_t new_bytes)
{
	void *old, *resized = NULL;

	if (new_bytes == old_bytes)
		return 0;
	memcpy(&old, block, sizeof(old));
	if (new_bytes) {
		resized = realloc(old, new_bytes);
		if (!resized && new_bytes > old_bytes)
			return kvp_system_refused(new_bytes);
		if (!resized)
			resized = old;
	} else {
		free(old);
	}
	memcpy(block, &resized, sizeof(resized));
	pager->metadata_bytes += kvp_metadata_cost(new_bytes) - kvp_metadata_cost(old_bytes);
	kvp_budget_note_peak(pager);
	return 0;
}

void *kvp_metadata_alloc(struct kvp_pager *pager, uint64_t len_bytes)
{
	void *block = calloc(1, len_bytes);

	if (!block) {
		kvp_system_refused(len_bytes);
		return NULL;
	}
	pager->metadata_bytes += kvp_metadata_cost(len_bytes);
	kvp_budget_note_peak(pager);
	return block;
}

void kvp_metadata_free(struct kvp_pager *pager, void *block, uint64_t len_bytes)
{
	free(block);
	pager->metadata_bytes -= kvp_metadata_cost(len_bytes);
}
