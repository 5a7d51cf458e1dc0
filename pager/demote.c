/* demote.c - move pages from the host tier to disk. */
#include "pager/demote.h"

#include <stdlib.h>

#include "pager/budget.h"
#include "pager/host_tier.h"
#include "pager/ram.h"
#include "pager/request.h"
#include "pager/swap_space.h"

/* Its pages can be read, changed or freed meanwhile; the last two leave a frame without one. */
struct demotion {
	struct kvp_cluster cluster;
	struct kvp_pager *pager;
	struct kvp_frame *frames[KVP_CLUSTER_PAGES];
};

static void end_demotion(struct demotion *demotion, uint32_t index, int err)
{
	const struct kvp_cluster *cluster = &demotion->cluster;
	struct kvp_frame *frame = demotion->frames[index];
	struct kvp_pager *pager = demotion->pager;
	struct kvp_page *page = frame->page;
	uint64_t nr_units = cluster->page_bytes / pager->swap->unit_bytes;
	uint64_t slot = cluster->first_unit + index * nr_units;

	/* Even if it loses its page: a copy to the device may keep it for a while. */
	frame->state = KVP_FRAME_DIRTY;
	pager->host->leaving_bytes -= cluster->page_bytes;
	if (page && !err) {
		kvp_host_detach(pager, page);
		page->has_slot = true;
		page->slot = slot;
		page->checksum = cluster->checksums[index];
	} else {
		kvp_slots_free(&pager->slots, slot, nr_units);
	}
	if (page && err)
		kvp_list_add(&pager->host->lru, &frame->link);
	kvp_host_put(pager, frame);
}

static void complete(struct kvp_cluster *cluster, int err, uint64_t damaged)
{
	struct demotion *demotion = container_of(cluster, struct demotion, cluster);
	struct kvp_pager *pager = demotion->pager;

	kvp_request_enter(pager, cluster, err, damaged);
	for (uint32_t i = cluster->nr_pages; i--;)
		end_demotion(demotion, i, err);
	kvp_request_end(pager, true, err);
	free(demotion);
	kvp_pager_leave(pager);
}

static bool is_idle(const struct kvp_pager *pager, const struct kvp_frame *frame)
{
	return (uint32_t)(pager->clock - frame->used_at) >= pager->clock - pager->idle_horizon;
}

/* A page that the device keeps needs no copy below it, if it may be dirty. */
static bool drop_duplicate(struct kvp_pager *pager, const struct kvp_frame *frame)
{
	struct kvp_frame *above = frame->page->frame;

	return above && above->keeps && kvp_frame_try_dirty(pager, above);
}

/* Lists up to a cluster of frames from @at on. */
static uint32_t choose(struct kvp_pager *pager, struct kvp_list *at, uint64_t len_bytes,
		       bool only_idle, struct kvp_frame **frames)
{
	const struct kvp_frame *first = container_of(at, struct kvp_frame, link);
	uint32_t limit = kvp_min(kvp_div_up(len_bytes, kvp_frame_bytes(first)),
				 kvp_cluster_pages(pager, kvp_frame_bytes(first)));
	uint32_t nr_frames = 0;

	for (; at != &pager->host->lru && nr_frames < limit; at = at->next) {
		struct kvp_frame *frame = container_of(at, struct kvp_frame, link);

		if (frame->arena->class != first->arena->class || frame->maps > 1 ||
		    (only_idle && !is_idle(pager, frame)) || (nr_frames && frame->page->frame))
			break;
		frames[nr_frames++] = frame;
	}
	return nr_frames;
}

/* Returns whether some frames from @at on are on their way. */
static bool submit(struct kvp_pager *pager, struct kvp_list *at, uint64_t len_bytes, bool only_idle)
{
	uint32_t frame_bytes = kvp_frame_bytes(container_of(at, struct kvp_frame, link));
	struct demotion *demotion = calloc(1, sizeof(*demotion));
	struct kvp_cluster *cluster;

	if (!demotion)
		return false;
	cluster = &demotion->cluster;
	cluster->nr_pages = kvp_swap_space_take(
		pager, frame_bytes, choose(pager, at, len_bytes, only_idle, demotion->frames),
		&cluster->first_unit);
	if (!cluster->nr_pages) {
		free(demotion);
		return false;
	}
	demotion->pager = pager;
	cluster->write = true;
	cluster->page_bytes = frame_bytes;
	cluster->done = complete;
	for (uint32_t i = 0; i < cluster->nr_pages; i++) {
		struct kvp_frame *frame = demotion->frames[i];

		frame->maps++;
		frame->state = KVP_FRAME_WRITING;
		kvp_list_remove(&frame->link);
		cluster->buffers[i] = kvp_frame_data(frame);
		pager->host->leaving_bytes += frame_bytes;
	}
	kvp_request_begin(pager, true);
	kvp_swap_submit(pager->swap, cluster);
	return true;
}

static uint64_t excess_over(const struct kvp_host_tier *host, uint64_t stored_bytes)
{
	return kvp_excess(host->stored_bytes, host->leaving_bytes + stored_bytes);
}

/* Frames that cannot go now end the search, unless it is @thorough and no write is to end. */
static void demote(struct kvp_pager *pager, uint64_t stored_bytes, bool only_idle, bool thorough)
{
	struct kvp_host_tier *host = pager->host;
	struct kvp_list *passed = &host->lru;

	while (passed->next != &host->lru && excess_over(host, stored_bytes)) {
		struct kvp_frame *frame = container_of(passed->next, struct kvp_frame, link);
		/* A whole cluster at a time, or one page after another would be written alone. */
		uint64_t len_bytes = excess_over(host, stored_bytes) +
				     (only_idle ? pager->plan.cluster_bytes : 0);

		if (only_idle && !is_idle(pager, frame))
			return;
		if (frame->maps == 1 && (drop_duplicate(pager, frame) ||
					 (kvp_disk_takes_writes(pager) &&
					  submit(pager, passed->next, len_bytes, only_idle))))
			continue;
		if (!thorough || (pager->swap && pager->nr_writes))
			return;
		passed = passed->next;
	}
}

void kvp_demotions_start(struct kvp_pager *pager)
{
	demote(pager, kvp_host_demotion_mark(pager), true, false);
	demote(pager, kvp_host_capacity(pager, 0), false, false);
}

void kvp_demote_down_to(struct kvp_pager *pager, uint64_t stored_bytes)
{
	demote(pager, stored_bytes, false, true);
}
