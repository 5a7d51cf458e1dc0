/*
 * transfer.c - move queued frames to and from their slots, in clusters.
 *
 * Both queues are in table order, which is the order in which pages are read.
 * Writing a stretch of the laundry to adjacent slots thus lets later faults
 * merge into large reads. A failed write loses nothing: its frames stay dirty.
 *
 * A device's frames are copied to or from host frames, which either are the
 * pages' slots or pass them on to and from the disk.
 */
#include "pager/transfer.h"

#include <stdlib.h>

#include "pager/demote.h"
#include "pager/host_tier.h"
#include "pager/ram.h"
#include "pager/request.h"
#include "pager/swap_space.h"

/* The leg between a device and RAM. */
struct hop {
	struct kvp_haul haul;
	struct kvp_frame *frames[KVP_CLUSTER_PAGES];
};

struct transfer {
	struct kvp_cluster cluster;
	struct kvp_pager *pager;
	struct kvp_frame *frames[KVP_CLUSTER_PAGES];
	bool with_disk;
	bool hop_failed;
	uint64_t damaged;
	struct hop hop[]; /* one, if there is a device */
};

uint64_t kvp_transfer_cost(const struct kvp_pager *pager)
{
	return sizeof(struct transfer) + (pager->host ? sizeof(struct hop) : 0);
}

int kvp_writeback_error(const struct kvp_pager *pager)
{
	const char *place = pager->host ? "the device" : "RAM";

	if (pager->host && pager->write_error == KVP_HOST_FAILED)
		return kvp_fail(pager->host->failure.err, "pages cannot leave the device: %s",
				pager->host->failure.message);
	if (pager->write_error == -ENOMEM)
		return kvp_fail(-ENOMEM,
				"pages cannot leave %s: the system refused memory for that", place);
	if (!pager->swap)
		return kvp_fail(-ENOMEM, "pages cannot leave the device: RAM is full; raise its "
					 "budget or add a disk tier");
	if (pager->write_error)
		return kvp_fail(-ENOSPC, "pages cannot leave %s: the disk tier takes no writes: %s",
				place, kvp_strerror(pager->write_error));
	return kvp_fail(-ENOSPC, "pages cannot leave %s: the disk tier is full at %s", place,
			kvp_size_format(kvp_swap_file_bytes(pager)).text);
}

static enum kvp_direction direction_of(bool write)
{
	return write ? KVP_TO_HOST : KVP_TO_DEVICE;
}

/* One bad sector fails a whole request, so its pages are then read one by one. */
static void read_alone(struct kvp_pager *pager, struct kvp_frame *frame, int err)
{
	frame->error = err;
	kvp_frame_set_state(pager, frame, KVP_FRAME_READING);
}

static void end_read(struct kvp_pager *pager, struct kvp_frame *frame, int err, bool damaged)
{
	frame->error = err;
	kvp_frame_set_state(pager, frame, err || damaged ? KVP_FRAME_FAILED : KVP_FRAME_CLEAN);
	kvp_frame_settle(pager, frame);
}

static void end_write(struct kvp_pager *pager, struct kvp_frame *frame, int err, uint64_t checksum)
{
	if (!frame->page->in_host)
		frame->page->checksum = checksum;
	if (err)
		kvp_frame_dirty(pager, frame);
	else
		kvp_frame_set_state(pager, frame, KVP_FRAME_CLEAN);
	kvp_frame_settle(pager, frame);
}

/* A page that only streams through the device stays in RAM, where there is room. */
static void promote(struct kvp_pager *pager, const struct kvp_frame *frame,
		    struct kvp_frame *host_frame)
{
	if (frame->keeps || !frame->page->refs ||
	    pager->host->stored_bytes + kvp_frame_bytes(frame) > kvp_host_promotion_mark(pager))
		return;
	kvp_page_release_slot(pager, frame->page, kvp_frame_bytes(frame));
	kvp_host_attach(pager, frame->page, host_frame);
}

static void end_hop(struct transfer *transfer, int err)
{
	const struct kvp_cluster *cluster = &transfer->cluster;
	struct kvp_pager *pager = transfer->pager;

	for (uint32_t i = 0; i < cluster->nr_pages; i++) {
		if (transfer->with_disk && !cluster->write && !err && !(transfer->damaged >> i & 1))
			promote(pager, transfer->frames[i], transfer->hop->frames[i]);
		kvp_host_put(pager, transfer->hop->frames[i]);
	}
	if (transfer->with_disk)
		pager->host->passing_bytes[direction_of(cluster->write)] -=
			(uint64_t)cluster->nr_pages * cluster->page_bytes;
	if (!err)
		*(cluster->write ? &pager->stats.pages_offloaded : &pager->stats.pages_onloaded) +=
			cluster->nr_pages;
}

static void complete(struct transfer *transfer, int err)
{
	struct kvp_cluster *cluster = &transfer->cluster;
	struct kvp_pager *pager = transfer->pager;

	kvp_request_enter(pager, transfer->with_disk && !transfer->hop_failed ? cluster : NULL, err,
			  transfer->damaged);
	if (pager->host)
		end_hop(transfer, err);
	for (uint32_t i = 0; i < cluster->nr_pages; i++)
		if (cluster->write)
			end_write(pager, transfer->frames[i], err, cluster->checksums[i]);
		else if (err && cluster->nr_pages > 1)
			read_alone(pager, transfer->frames[i], err);
		else
			end_read(pager, transfer->frames[i], err, transfer->damaged >> i & 1);
	kvp_request_end(pager, cluster->write, err);
	free(transfer);
	kvp_pager_leave(pager);
}

static void disk_done(struct kvp_cluster *cluster, int err, uint64_t damaged)
{
	struct transfer *transfer = container_of(cluster, struct transfer, cluster);
	struct kvp_host_tier *host = transfer->pager->host;

	transfer->damaged = damaged;
	if (host && !cluster->write && !err)
		kvp_mover_submit(host->movers[KVP_TO_DEVICE], &transfer->hop->haul);
	else
		complete(transfer, err);
}

static void hop_done(struct kvp_haul *haul, int err)
{
	struct transfer *transfer = (void *)((char *)haul - offsetof(struct transfer, hop));

	transfer->hop_failed = err;
	if (err)
		complete(transfer, kvp_request_device_failed(transfer->pager, err));
	else if (transfer->with_disk && transfer->cluster.write)
		kvp_swap_submit(transfer->pager->swap, &transfer->cluster);
	else
		complete(transfer, 0);
}

static bool follows(const struct kvp_pager *pager, const struct kvp_frame *first,
		    const struct kvp_frame *frame, uint64_t nth)
{
	if (first->error || frame->error || frame->arena->class != first->arena->class ||
	    frame->page->in_host != first->page->in_host)
		return false;
	return !frame->page->has_slot || frame->page->in_host ||
	       frame->page->slot ==
		       first->page->slot + nth * kvp_frame_bytes(first) / pager->swap->unit_bytes;
}

/* A request for as many frames at the head of @queue as can go in one. */
static struct transfer *transfer_alloc(struct kvp_pager *pager, struct kvp_list *queue,
				       bool with_disk)
{
	const struct kvp_frame *first = kvp_list_first(queue, struct kvp_frame, link);
	uint32_t limit = kvp_cluster_pages(pager, kvp_frame_bytes(first)), nr_frames = 0;
	struct transfer *transfer = calloc(1, kvp_transfer_cost(pager));

	if (!transfer)
		return NULL;
	kvp_list_for_each_item(frame, queue, struct kvp_frame, link) {
		if (nr_frames == limit || (nr_frames && !follows(pager, first, frame, nr_frames)))
			break;
		transfer->frames[nr_frames++] = frame;
	}
	transfer->pager = pager;
	transfer->with_disk = with_disk;
	transfer->cluster.write = queue == &pager->laundry;
	transfer->cluster.first_unit = first->page->slot; /* of a read from disk */
	transfer->cluster.nr_pages = nr_frames;
	transfer->cluster.page_bytes = kvp_frame_bytes(first);
	transfer->cluster.done = disk_done;
	return transfer;
}

/* Cuts the transfer down to the host frames that it can have. -EAGAIN if that is none. */
static int take_host_frames(struct transfer *transfer, uint64_t room_bytes)
{
	struct kvp_cluster *cluster = &transfer->cluster;
	int nr_frames = (int)kvp_min(cluster->nr_pages, room_bytes / cluster->page_bytes);

	if (nr_frames)
		nr_frames = kvp_host_take(transfer->pager, transfer->frames[0]->arena->class,
					  transfer->hop->frames, nr_frames);
	if (nr_frames <= 0)
		return nr_frames ? nr_frames : -EAGAIN;
	cluster->nr_pages = nr_frames;
	return 0;
}

/* Frames for the way between a device and the disk. One page can always pass. */
static int take_passage(struct transfer *transfer)
{
	const struct kvp_host_tier *host = transfer->pager->host;
	uint64_t passing_bytes;

	if (!host)
		return 0;
	passing_bytes = host->passing_bytes[direction_of(transfer->cluster.write)];
	return take_host_frames(transfer,
				kvp_max(kvp_excess(host->window_bytes / 2, passing_bytes),
					passing_bytes ? 0 : transfer->cluster.page_bytes));
}

static void plan_hop(struct transfer *transfer)
{
	struct kvp_cluster *cluster = &transfer->cluster;
	struct kvp_haul *haul = &transfer->hop->haul;

	for (uint32_t i = 0; i < cluster->nr_pages; i++) {
		void *device = cluster->buffers[i],
		     *host = kvp_frame_data(transfer->hop->frames[i]);

		haul->copies[i] =
			(struct kvp_copy){ cluster->write ? host : device,
					   cluster->write ? device : host, cluster->page_bytes };
		haul->fence = kvp_max(haul->fence, transfer->frames[i]->arena->fence);
		cluster->buffers[i] = host;
	}
	haul->nr_copies = cluster->nr_pages;
	haul->done = hop_done;
	if (transfer->with_disk)
		transfer->pager->host->passing_bytes[direction_of(cluster->write)] +=
			(uint64_t)cluster->nr_pages * cluster->page_bytes;
}

/* Its pages have their slots, and it has its host frames. */
static void submit(struct transfer *transfer)
{
	struct kvp_cluster *cluster = &transfer->cluster;
	struct kvp_pager *pager = transfer->pager;

	for (uint32_t i = 0; i < cluster->nr_pages; i++) {
		struct kvp_frame *frame = transfer->frames[i];

		kvp_list_remove(&frame->link);
		if (cluster->write)
			kvp_frame_set_state(pager, frame, KVP_FRAME_WRITING);
		cluster->checksums[i] = frame->page->checksum;
		cluster->buffers[i] = kvp_frame_data(frame);
		if (i && !cluster->write && !pager->host)
			frame->arena->class->nr_breaks += frame != transfer->frames[i - 1] + 1;
	}

	kvp_request_begin(pager, cluster->write);
	if (pager->host)
		plan_hop(transfer);
	if (pager->host && (cluster->write || !transfer->with_disk))
		kvp_mover_submit(pager->host->movers[direction_of(cluster->write)],
				 &transfer->hop->haul);
	else
		kvp_swap_submit(pager->swap, cluster);
}

static int prepare_read(struct transfer *transfer)
{
	if (transfer->with_disk)
		return take_passage(transfer);
	for (uint32_t i = 0; i < transfer->cluster.nr_pages; i++)
		transfer->hop->frames[i] = kvp_host_use(transfer->pager, transfer->frames[i]->page);
	return 0;
}

static int prepare_offload(struct transfer *transfer)
{
	struct kvp_pager *pager = transfer->pager;
	int err = take_host_frames(transfer, kvp_host_room(pager));

	for (uint32_t i = 0; !err && i < transfer->cluster.nr_pages; i++)
		kvp_host_attach(pager, transfer->frames[i]->page, transfer->hop->frames[i]);
	return err;
}

/* -ENOSPC if no hole in the file fits. */
static int prepare_spill(struct transfer *transfer)
{
	struct kvp_cluster *cluster = &transfer->cluster;
	struct kvp_pager *pager = transfer->pager;
	uint32_t nr_slots;
	int err = take_passage(transfer);

	if (err)
		return err;
	nr_slots = kvp_swap_space_take(pager, cluster->page_bytes, cluster->nr_pages,
				       &cluster->first_unit);
	for (uint64_t i = 0; i < nr_slots; i++) {
		transfer->frames[i]->page->slot =
			cluster->first_unit + i * cluster->page_bytes / pager->swap->unit_bytes;
		transfer->frames[i]->page->has_slot = true;
	}
	for (uint32_t i = nr_slots; pager->host && i < cluster->nr_pages; i++)
		kvp_host_put(pager, transfer->hop->frames[i]);
	cluster->nr_pages = nr_slots;
	return nr_slots ? 0 : -ENOSPC;
}

/* Sends the head of @queue on its way. -EAGAIN if another transfer has to end first. */
static int start(struct kvp_pager *pager, struct kvp_list *queue, bool with_disk,
		 int (*prepare)(struct transfer *transfer))
{
	struct transfer *transfer = transfer_alloc(pager, queue, with_disk);
	int err = transfer ? prepare(transfer) : -ENOMEM;

	if (err)
		free(transfer);
	else
		submit(transfer);
	return err;
}

static void start_reads(struct kvp_pager *pager)
{
	while (!kvp_list_empty(&pager->read_queue) && pager->nr_reads < pager->plan.max_transfers) {
		struct kvp_frame *first =
			kvp_list_first(&pager->read_queue, struct kvp_frame, link);
		int err = start(pager, &pager->read_queue, !first->page->in_host, prepare_read);

		if (err == -EAGAIN)
			return;
		if (err) {
			end_read(pager, first, err, false);
			pthread_cond_broadcast(&pager->progress);
		}
	}
}

/* There is no room for @first, but a smaller page behind it may find some. */
static bool promote_smaller(struct kvp_pager *pager, const struct kvp_frame *first)
{
	if (kvp_frame_bytes(first) == pager->plan.smallest_frame_bytes)
		return false;
	kvp_list_for_each(at, &pager->laundry) {
		if (kvp_frame_bytes(container_of(at, struct kvp_frame, link)) <
		    kvp_frame_bytes(first)) {
			/* Rotates the list, which keeps runs together. */
			kvp_list_remove(&pager->laundry);
			kvp_list_add_tail(at, &pager->laundry);
			return true;
		}
	}
	return false;
}

static int start_write(struct kvp_pager *pager, const struct kvp_frame *first)
{
	const struct kvp_host_tier *host = pager->host;

	if (kvp_frame_bytes(first) <= kvp_host_room(pager))
		return start(pager, &pager->laundry, false, prepare_offload);
	/* Colder pages are making way. */
	if (host && host->leaving_bytes)
		return -EAGAIN;
	if (!pager->swap)
		return -ENOSPC;
	return kvp_disk_takes_writes(pager) ? start(pager, &pager->laundry, true, prepare_spill) :
					      -EBUSY;
}

static void start_writes(struct kvp_pager *pager)
{
	int err = 0;

	while (!err && !kvp_list_empty(&pager->laundry) && pager->write_error != KVP_HOST_FAILED &&
	       pager->nr_writes < pager->plan.max_transfers) {
		struct kvp_frame *first = kvp_list_first(&pager->laundry, struct kvp_frame, link);

		err = start_write(pager, first);
		if (err == -ENOSPC && promote_smaller(pager, first))
			err = 0;
		if (err == -ENOMEM || err == KVP_HOST_FAILED)
			pager->write_error = err;
	}
	pager->writes_delayed = err == -EAGAIN;
}

void kvp_transfers_start(struct kvp_pager *pager)
{
	start_reads(pager);
	if (pager->host)
		kvp_demotions_start(pager);
	start_writes(pager);
}
