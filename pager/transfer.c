/*
 * transfer.c - move queued frames to and from swap, in clusters.
 *
 * Both queues are in table order, which is the order in which pages are read.
 * Writing a stretch of the laundry to adjacent slots thus lets later faults
 * merge into large reads. A failed write loses nothing: its frames stay dirty.
 */
#include "pager/transfer.h"

#include <stdlib.h>

#include "pager/budget.h"
#include "pager/page.h"

#define STAGING_ALIGN_BYTES 4096
/* More writes in flight would gain no bandwidth, and reads would queue behind them. */
#define MAX_WRITES 8

struct transfer {
	struct kvp_cluster cluster;
	struct kvp_pager *pager;
	struct kvp_frame *frames[KVP_CLUSTER_PAGES];
	char *staging; /* NULL if the disk reaches the frames themselves */
	uint64_t fence;
};

uint64_t kvp_transfer_cost(const struct kvp_pager *pager, uint64_t cluster_bytes)
{
	if (pager->backend->host_memory)
		return sizeof(struct transfer);
	return sizeof(struct transfer) + kvp_round_up(cluster_bytes, STAGING_ALIGN_BYTES);
}

int kvp_writeback_error(const struct kvp_pager *pager)
{
	if (pager->write_error)
		return kvp_fail(-ENOSPC,
				"pages cannot leave RAM: the disk tier takes no writes: %s",
				kvp_strerror(pager->write_error));
	return kvp_fail(-ENOSPC, "pages cannot leave RAM: the disk tier is full at %s",
			kvp_size_format(kvp_swap_file_bytes(pager)).text);
}

/* Copies between the frames and staging. Runs on an I/O thread, without the lock. */
static int stage(struct transfer *transfer)
{
	struct kvp_backend *backend = transfer->pager->backend;
	struct kvp_cluster *cluster = &transfer->cluster;
	struct kvp_order order = { KVP_QUEUE_TRANSFER, .fence = transfer->fence };
	int err = 0, wait_err;

	for (uint32_t i = 0; !err && i < cluster->nr_pages; i++) {
		void *frame = kvp_frame_data(transfer->frames[i]);
		struct kvp_copy copy = { cluster->write ? cluster->buffers[i] : frame,
					 cluster->write ? frame : cluster->buffers[i],
					 cluster->page_bytes };

		err = backend->ops->copy(backend, &order, &copy, 1);
	}
	wait_err = backend->ops->wait(backend, order.fence);
	return err ? err : wait_err;
}

static int prepare(struct kvp_cluster *cluster)
{
	struct transfer *transfer = container_of(cluster, struct transfer, cluster);
	struct kvp_backend *backend = transfer->pager->backend;

	if (!transfer->staging)
		return backend->ops->wait(backend, transfer->fence);
	return cluster->write ? stage(transfer) : 0;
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
	frame->page->checksum = checksum;
	if (err)
		kvp_frame_dirty(pager, frame);
	else
		kvp_frame_set_state(pager, frame, KVP_FRAME_CLEAN);
	kvp_frame_settle(pager, frame);
}

static void count(struct kvp_stats *stats, const struct kvp_cluster *cluster, int err,
		  uint64_t damaged)
{
	uint64_t bytes = (uint64_t)cluster->nr_pages * cluster->page_bytes;

	stats->checksum_errors += __builtin_popcountll(damaged);
	if (err) {
		stats->io_errors++;
	} else if (cluster->write) {
		stats->disk_writes++;
		stats->disk_written_bytes += bytes;
		stats->pages_spilled += cluster->nr_pages;
	} else {
		stats->disk_reads++;
		stats->disk_read_bytes += bytes;
		stats->pages_faulted += cluster->nr_pages;
	}
}

/* A dying disk fails without end, so only the 1st, 2nd, 4th, 8th... failure is logged. */
static void log_failure(struct kvp_pager *pager, bool write, int err)
{
	uint64_t nr_failures;

	pthread_mutex_lock(&pager->lock);
	nr_failures = ++pager->nr_failed_transfers;
	pthread_mutex_unlock(&pager->lock);
	if (nr_failures & (nr_failures - 1))
		return;
	kvp_pager_log(pager, KVP_LOG_ERROR, "a swap %s failed (%llu so far): %s",
		      write ? "write" : "read", (unsigned long long)nr_failures,
		      err ? kvp_strerror(err) : "wrong checksum");
}

static void complete(struct kvp_cluster *cluster, int err, uint64_t damaged)
{
	struct transfer *transfer = container_of(cluster, struct transfer, cluster);
	struct kvp_pager *pager = transfer->pager;

	if (!err && transfer->staging && !cluster->write)
		err = stage(transfer);
	if (err || damaged)
		log_failure(pager, cluster->write, err);

	pthread_mutex_lock(&pager->lock);
	count(&pager->stats, cluster, err, damaged);
	for (uint32_t i = 0; i < cluster->nr_pages; i++)
		if (cluster->write)
			end_write(pager, transfer->frames[i], err, cluster->checksums[i]);
		else if (err && cluster->nr_pages > 1)
			read_alone(pager, transfer->frames[i], err);
		else
			end_read(pager, transfer->frames[i], err, damaged >> i & 1);
	if (cluster->write && err)
		pager->write_error = err;
	pager->nr_writes -= cluster->write;
	pager->nr_reads -= !cluster->write;
	pager->transfer_bytes -=
		kvp_transfer_cost(pager, (uint64_t)cluster->nr_pages * cluster->page_bytes);
	free(transfer->staging);
	free(transfer);
	kvp_pager_leave(pager);
}

/* How many frames at the head of @queue can go in one request. */
static uint32_t cluster_length(const struct kvp_pager *pager, const struct kvp_list *queue)
{
	const struct kvp_frame *first = kvp_list_first(queue, struct kvp_frame, link);
	uint32_t slot_units = kvp_frame_bytes(first) / pager->swap->unit_bytes;
	uint32_t limit =
		kvp_clamp(pager->plan.cluster_bytes / kvp_frame_bytes(first), 1, KVP_CLUSTER_PAGES);
	uint32_t nr_frames = 0;

	kvp_list_for_each(at, queue) {
		const struct kvp_frame *frame = container_of(at, struct kvp_frame, link);

		if (nr_frames == limit || (nr_frames && (first->error || frame->error)) ||
		    frame->arena->class != first->arena->class ||
		    (frame->page->has_slot &&
		     frame->page->slot != (uint64_t)first->page->slot + nr_frames * slot_units))
			break;
		nr_frames++;
	}
	return nr_frames;
}

static struct transfer *transfer_alloc(struct kvp_pager *pager, uint64_t len_bytes)
{
	struct transfer *transfer = calloc(1, sizeof(*transfer));

	if (transfer && !pager->backend->host_memory) {
		transfer->staging = aligned_alloc(STAGING_ALIGN_BYTES,
						  kvp_round_up(len_bytes, STAGING_ALIGN_BYTES));
		if (!transfer->staging) {
			free(transfer);
			return NULL;
		}
	}
	return transfer;
}

/* Sends the first @nr_frames of the laundry or the read queue on their way. */
static int submit(struct kvp_pager *pager, bool write, uint32_t nr_frames, uint64_t first_unit)
{
	struct kvp_list *queue = write ? &pager->laundry : &pager->read_queue;
	uint32_t frame_bytes = kvp_frame_bytes(kvp_list_first(queue, struct kvp_frame, link));
	struct transfer *transfer = transfer_alloc(pager, (uint64_t)nr_frames * frame_bytes);
	struct kvp_cluster *cluster;

	if (!transfer)
		return -ENOMEM;
	transfer->pager = pager;
	cluster = &transfer->cluster;
	cluster->write = write;
	cluster->first_unit = first_unit;
	cluster->nr_pages = nr_frames;
	cluster->page_bytes = frame_bytes;
	cluster->prepare = prepare;
	cluster->done = complete;
	for (uint64_t i = 0; i < nr_frames; i++) {
		struct kvp_frame *frame = kvp_list_first(queue, struct kvp_frame, link);

		kvp_list_remove(&frame->link);
		if (write) {
			frame->page->slot = first_unit + i * frame_bytes / pager->swap->unit_bytes;
			frame->page->has_slot = true;
			kvp_frame_set_state(pager, frame, KVP_FRAME_WRITING);
		}
		transfer->frames[i] = frame;
		transfer->fence = kvp_max(transfer->fence, frame->arena->fence);
		cluster->checksums[i] = frame->page->checksum;
		cluster->buffers[i] = transfer->staging ? transfer->staging + i * frame_bytes :
							  kvp_frame_data(frame);
	}
	pager->nr_writes += write;
	pager->nr_reads += !write;
	pager->transfer_bytes += kvp_transfer_cost(pager, (uint64_t)nr_frames * frame_bytes);
	kvp_budget_note_peak(pager);
	kvp_swap_submit(pager->swap, cluster);
	return 0;
}

static void start_reads(struct kvp_pager *pager)
{
	while (!kvp_list_empty(&pager->read_queue) && pager->nr_reads < pager->plan.max_transfers) {
		struct kvp_frame *first =
			kvp_list_first(&pager->read_queue, struct kvp_frame, link);
		int err = submit(pager, false, cluster_length(pager, &pager->read_queue),
				 first->page->slot);

		if (err) {
			end_read(pager, first, err, false);
			pthread_cond_broadcast(&pager->progress);
		}
	}
}

/* No hole fits @first, but a smaller page behind it may find one. */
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

static void start_writes(struct kvp_pager *pager)
{
	while (!kvp_list_empty(&pager->laundry) && !pager->write_error &&
	       pager->nr_writes < kvp_min(pager->plan.max_transfers, MAX_WRITES)) {
		struct kvp_frame *first = kvp_list_first(&pager->laundry, struct kvp_frame, link);
		uint32_t slot_units = kvp_frame_bytes(first) / pager->swap->unit_bytes;
		uint64_t first_unit;
		uint32_t nr_frames =
			kvp_slots_alloc(&pager->slots, slot_units,
					cluster_length(pager, &pager->laundry), &first_unit);

		if (!nr_frames && promote_smaller(pager, first))
			continue;
		if (!nr_frames)
			return;
		pager->write_error = submit(pager, true, nr_frames, first_unit);
		if (pager->write_error)
			kvp_slots_free(&pager->slots, first_unit, (uint64_t)nr_frames * slot_units);
		pager->stats.swap_peak_bytes =
			kvp_max(pager->stats.swap_peak_bytes, kvp_swap_used_bytes(pager));
	}
}

void kvp_transfers_start(struct kvp_pager *pager)
{
	start_reads(pager);
	start_writes(pager);
}
