/* memory.c - divide the store's memory among its table of regions, its lanes and its index. */
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/pages.h"
#include "blockstore/store/internal.h"

#define MIN_BUFFER_BYTES (32 * KIB)
#define MAX_BUFFER_BYTES (8 * MIB)
#define MIN_CHUNK_BYTES (16 * KIB)
#define MAX_CHUNK_BYTES (2 * MIB)
#define MIN_TRANSFERS 4
#define LIMIT_PER_TRANSFER_BYTES (24 * KIB)
/* Asked for beyond the need: room for a burst of entries, and for most of the transfers. */
#define SLACK_BYTES MIB
/* Recovery also sorts the regions' numbers. */
#define SLOT_BYTES (sizeof(struct kvp_region) + 2 * sizeof(uint32_t))
#define TABLE_SHARE 4
/* A caller cannot evict to index its request, so buckets are set aside while there is memory. */
#define CELLS_PER_LATEST_BUCKET 12
/* A put may need a namespace, which is no cell and cannot be evicted for on the spot. */
#define HEADROOM_BYTES KIB

static uint64_t lane_bytes(struct kvp_lane_size size)
{
	return size.buffer_bytes + size.nr_transfers * sizeof(struct kvp_transfer);
}

/* All but the lanes and the cells. */
static uint64_t tables_bytes(const struct kvp_store *store)
{
	return sizeof(*store) + kvp_ranking_bytes(store->ranking) + store->nr_slots * SLOT_BYTES +
	       store->space_bytes +
	       kvp_index_bytes(store->index.nr_buckets + store->spaces.nr_buckets +
			       store->latest.nr_buckets);
}

uint64_t kvp_store_memory(const struct kvp_store *store)
{
	return tables_bytes(store) + store->chunk_bytes + lane_bytes(store->reader.lane.size) +
	       lane_bytes(store->writer.lane.size);
}

static uint64_t planned_bytes(const struct kvp_store *store)
{
	return tables_bytes(store) + store->chunk_bytes + lane_bytes(store->reader.lane.planned) +
	       lane_bytes(store->writer.lane.planned) + HEADROOM_BYTES;
}

static uint64_t taken_bytes(const struct kvp_store *store)
{
	return kvp_max(planned_bytes(store), kvp_store_memory(store));
}

uint64_t kvp_store_spare(const struct kvp_store *store)
{
	return kvp_excess(store->limit_bytes, taken_bytes(store));
}

bool kvp_store_is_cramped(const struct kvp_store *store)
{
	return planned_bytes(store) > store->limit_bytes;
}

static uint64_t size_regions(const struct kvp_store *store)
{
	return kvp_min(kvp_disk_nr_regions(&store->root, store->root.size_bytes), NO_REGION - 1);
}

uint32_t kvp_store_max_regions(const struct kvp_store *store)
{
	return kvp_min(size_regions(store), store->limit_bytes / TABLE_SHARE / SLOT_BYTES);
}

void kvp_store_fit_buckets(struct kvp_store *store, struct kvp_index *index, uint64_t nr_entries)
{
	uint64_t nr_buckets = kvp_index_ideal_buckets(index, nr_entries);

	if (nr_buckets < index->nr_buckets ||
	    (nr_buckets > index->nr_buckets &&
	     kvp_index_bytes(nr_buckets) <= kvp_store_spare(store)))
		kvp_index_resize(index, nr_buckets);
}

/* The owner sizes the memory as it submits, and may not look again before these are applied. */
static uint64_t nr_coming(const struct kvp_store *store)
{
	const struct kvp_store_writer *writer = &store->writer;

	if (!writer->nr_queued)
		return 0;
	return kvp_min(writer->nr_queued,
		       kvp_store_capacity(store) / (writer->queued_bytes / writer->nr_queued));
}

/* With room to grow. */
static uint64_t index_need_bytes(const struct kvp_store *store)
{
	uint64_t nr_cells = store->nr_cells - store->nr_free_cells + nr_coming(store);

	return tables_bytes(store) +
	       nr_cells * 3 / 2 * (sizeof(struct kvp_stored) + sizeof(void *));
}

static uint64_t max_buffer_bytes(const struct kvp_store *store)
{
	uint64_t unneeded_bytes = kvp_excess(store->limit_bytes, index_need_bytes(store));

	return kvp_max(kvp_max(store->limit_bytes / 16, unneeded_bytes / 3), MIN_BUFFER_BYTES);
}

static bool grow_index(struct kvp_store *store)
{
	uint64_t len_bytes =
		kvp_round_up(kvp_clamp(store->chunk_bytes / 2, MIN_CHUNK_BYTES, MAX_CHUNK_BYTES),
			     sysconf(_SC_PAGESIZE));

	if (store->nr_cells > store->index.nr_buckets)
		kvp_store_fit_buckets(store, &store->index, store->nr_cells);
	if (store->nr_cells / CELLS_PER_LATEST_BUCKET > store->latest.nr_buckets)
		kvp_store_fit_buckets(store, &store->latest,
				      store->nr_cells / CELLS_PER_LATEST_BUCKET);
	if (kvp_max(store->reader.lane.planned.buffer_bytes,
		    store->writer.lane.planned.buffer_bytes) > max_buffer_bytes(store))
		store->memory_stale = true;
	return kvp_store_add_cells(store, kvp_min(len_bytes, kvp_store_spare(store))).iov_len;
}

static bool evict_for_memory(struct kvp_store *store)
{
	uint64_t nr_evictions = store->stats.evictions;
	bool evicted = kvp_store_evict(store);

	if (store->stats.evictions > nr_evictions && !store->has_lacked_memory) {
		store->has_lacked_memory = true;
		kvp_store_log(
			store,
			"the store's index does not fit %s of memory, so it evicts values that its "
			"file has room for",
			kvp_size_format(store->limit_bytes).text);
	}
	return evicted;
}

/* Frees a cell or waits for one, unless nothing holds any that it could give up. */
static bool free_some(struct kvp_store *store)
{
	if (kvp_list_empty(&store->graveyard) && !evict_for_memory(store)) {
		if (kvp_store_reap(store, true))
			return true;
		if (!store->nr_ended)
			return false;
		pthread_cond_wait(&store->writer.wake, &store->lock);
	}
	kvp_store_bury(store);
	return true;
}

int kvp_store_need_cells(struct kvp_store *store, uint32_t nr_cells)
{
	kvp_store_bury(store);
	while (store->nr_free_cells < nr_cells)
		if (!grow_index(store) && !free_some(store))
			return -ENOMEM;
	return 0;
}

void kvp_store_fit_index(struct kvp_store *store)
{
	while (kvp_store_is_cramped(store)) {
		kvp_store_fit_buckets(store, &store->index, store->index.nr_entries);
		kvp_store_fit_buckets(store, &store->spaces, store->spaces.nr_entries);
		if (store->latest.nr_buckets > store->limit_bytes / KIB)
			kvp_store_fit_buckets(store, &store->latest,
					      store->limit_bytes / (4 * KIB));
		if (kvp_store_is_cramped(store) &&
		    !kvp_store_shed_cells(store, planned_bytes(store) - store->limit_bytes) &&
		    !free_some(store))
			return;
	}
}

void kvp_store_plan_lanes(struct kvp_store *store)
{
	struct kvp_lane *lanes[] = { &store->reader.lane, &store->writer.lane };
	/* A read keeps its transfer until it has been verified. */
	const uint32_t max_transfers[] = { 2 * MAX_FLYING_TRANSFERS, MAX_FLYING_TRANSFERS };
	uint64_t limit_bytes = store->limit_bytes;

	for (size_t i = 0; i < ARRAY_SIZE(lanes); i++) {
		uint32_t buffer_bytes = kvp_max(lanes[i]->wanted_bytes, MIN_BUFFER_BYTES);

		while (buffer_bytes > max_buffer_bytes(store))
			buffer_bytes /= 2;
		lanes[i]->planned = (struct kvp_lane_size){
			buffer_bytes,
			kvp_clamp(limit_bytes / LIMIT_PER_TRANSFER_BYTES, MIN_TRANSFERS,
				  max_transfers[i]),
		};
	}
}

static void fit_table(struct kvp_store *store)
{
	uint32_t nr_regions = kvp_store_max_regions(store);

	if (nr_regions < store->nr_slots)
		kvp_store_shrink(store, nr_regions);
	if (nr_regions != store->nr_slots && !kvp_store_resize_table(store, nr_regions) &&
	    !store->full_ns)
		kvp_store_set_regions(store, nr_regions);
}

void kvp_store_fit_memory(struct kvp_store *store)
{
	struct kvp_store_writer *writer = &store->writer;
	struct kvp_lane *read_lane = &store->reader.lane;
	uint64_t limit_bytes, wanted_bytes;

	do {
		kvp_store_drain(store);
		limit_bytes = store->limit_bytes = store->asked_bytes;
		fit_table(store);
		wanted_bytes = read_lane->wanted_bytes;
		kvp_store_plan_lanes(store);
		/* Gets pause until the reader has followed the plan, and the next step may wait for
		 * them. */
		pthread_cond_signal(&store->reader.wake);
		kvp_store_fit_index(store);
		if (!kvp_lane_is_planned(&writer->lane)) {
			kvp_lane_resize(&writer->lane);
			writer->ring_head = writer->ring_tail = writer->end_offset = 0;
		}
		if (!store->nr_threads)
			kvp_lane_resize(read_lane);
		while (kvp_store_memory(store) > store->limit_bytes &&
		       !kvp_lane_is_planned(read_lane))
			pthread_cond_wait(&writer->wake, &store->lock);
	} while (limit_bytes != store->asked_bytes || wanted_bytes != read_lane->wanted_bytes);
	store->memory_stale = false;
	pthread_cond_broadcast(&store->settled);
}

void kvp_store_want_buffer(struct kvp_store *store, struct kvp_lane *lane)
{
	uint32_t wanted_bytes = kvp_min(4 * (uint64_t)lane->size.buffer_bytes, MAX_BUFFER_BYTES);

	if (wanted_bytes > lane->wanted_bytes) {
		lane->wanted_bytes = wanted_bytes;
		store->memory_stale = true;
		pthread_cond_signal(&store->writer.wake);
	}
}

bool kvp_lane_is_planned(const struct kvp_lane *lane)
{
	return lane->size.buffer_bytes == lane->planned.buffer_bytes &&
	       lane->size.nr_transfers == lane->planned.nr_transfers;
}

void kvp_lane_resize(struct kvp_lane *lane)
{
	struct kvp_lane resized = *lane;

	if (kvp_lane_is_planned(lane))
		return;
	resized.size = lane->planned;
	resized.transfers = calloc(resized.size.nr_transfers, sizeof(struct kvp_transfer));
	resized.buffer = kvp_pages_map(resized.size.buffer_bytes);
	if (!resized.transfers || !resized.buffer) {
		kvp_lane_free(&resized);
		lane->planned = lane->size;
		return;
	}
	kvp_lane_free(lane);
	*lane = resized;
}

void kvp_lane_free(struct kvp_lane *lane)
{
	free(lane->transfers);
	if (lane->buffer)
		munmap(lane->buffer, lane->size.buffer_bytes);
}

void kvp_store_limit_memory(struct kvp_store *store, uint64_t memory_bytes)
{
	bool must_wait;

	memory_bytes = kvp_max(memory_bytes, KVP_STORE_MIN_MEMORY_BYTES);
	pthread_mutex_lock(&store->lock);
	must_wait = memory_bytes <= store->asked_bytes;
	if (memory_bytes != store->asked_bytes) {
		store->asked_bytes = memory_bytes;
		store->memory_stale = true;
		pthread_cond_signal(&store->writer.wake);
	}
	if (memory_bytes >= kvp_min(store->limit_bytes, taken_bytes(store)))
		store->limit_bytes = memory_bytes;
	while (must_wait && store->memory_stale &&
	       kvp_max(store->limit_bytes, taken_bytes(store)) > store->asked_bytes)
		pthread_cond_wait(&store->settled, &store->lock);
	pthread_mutex_unlock(&store->lock);
}

uint64_t kvp_store_ideal_memory(struct kvp_store *store)
{
	uint64_t buffer_bytes, ideal_bytes;

	pthread_mutex_lock(&store->lock);
	buffer_bytes = kvp_max(store->reader.lane.wanted_bytes, store->writer.lane.wanted_bytes);
	ideal_bytes = kvp_max(index_need_bytes(store) + 3 * buffer_bytes,
			      size_regions(store) * SLOT_BYTES * TABLE_SHARE);
	pthread_mutex_unlock(&store->lock);
	/* In steps, so that the owner seldom has to act on it. */
	return kvp_round_up(ideal_bytes + SLACK_BYTES, MIB / 4);
}
