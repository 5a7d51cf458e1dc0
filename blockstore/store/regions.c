/* regions.c - the store's geometry, and room in its regions. */
#include <stdlib.h>

#include "blockstore/reuse/forecast.h"
#include "blockstore/store/internal.h"

/* The part of the regions that values may fill. The rest is for directories and cheap cleaning. */
#define FILL_PERMILLE 915
#define PACKED_OVERHEAD_BYTES 128
/* Nothing is cut for less than this share of a region, which keeps pieces large. */
#define SLIVER_SHARE 64
/* Beside the reserve: those that streams are filling, and one that a put has begun. */
#define NR_UNFILLED_REGIONS 3
/* With fewer, two more half-empty regions would cost more than sorting values saves. */
#define MIN_SORTED_REGIONS 100
#define RETRY_GROWTH_NS UINT64_C(10000000000)

/* Enough regions that the idle few do not count, and large enough that their states do not. */
uint32_t kvp_store_region_bytes(uint64_t size_bytes)
{
	uint64_t ideal_bytes = kvp_max(kvp_min(size_bytes / 128, MIB), size_bytes / 512);

	return UINT32_C(1) << (63 - __builtin_clzll(kvp_clamp(ideal_bytes, 64 * KIB,
							      KVP_DISK_MAX_REGION_BYTES)));
}

uint32_t kvp_store_file_regions(const struct kvp_store *store)
{
	return kvp_min(kvp_disk_nr_regions(&store->root, store->stats.file_bytes), NO_REGION - 1);
}

/* Free regions that only cleaning may take. With more, it commits less often. */
uint32_t kvp_store_reserve(const struct kvp_store *store)
{
	return kvp_clamp((store->nr_regions + 32) / 128, 1, 8);
}

uint64_t kvp_store_capacity(const struct kvp_store *store)
{
	uint64_t nr_idle = kvp_store_reserve(store) + NR_UNFILLED_REGIONS;
	uint64_t room_bytes = store->root.region_bytes - 2 * DISK_PAGE;

	return kvp_excess(store->nr_regions, nr_idle) * (room_bytes * FILL_PERMILLE / 1000) /
	       DISK_PAGE * DISK_PAGE;
}

uint64_t kvp_store_cost(const struct kvp_store *store, uint64_t value_bytes)
{
	if (!kvp_disk_is_packed(value_bytes))
		return kvp_round_up(value_bytes, DISK_PAGE);
	return kvp_max(value_bytes + PACKED_OVERHEAD_BYTES,
		       store->root.region_bytes / KVP_DISK_REGION_RECORDS);
}

uint32_t kvp_store_room(const struct kvp_store *store, uint32_t index)
{
	const struct kvp_region *region = index == NO_REGION ? NULL : &store->regions[index];
	uint64_t nr_pages;

	if (!region || region->nr_paged + region->nr_unpaged >= KVP_DISK_REGION_RECORDS)
		return 0;
	nr_pages = region->nr_pages +
		   kvp_div_up(kvp_excess(region->nr_unpaged + 1, KVP_DISK_STATE_RECORDS),
			      KVP_DISK_PAGE_RECORDS);
	return kvp_excess(store->root.region_bytes, (nr_pages + 1) * DISK_PAGE + region->end_bytes);
}

enum kvp_stream kvp_store_stream_for(const struct kvp_store *store, struct kvp_stamp stamp)
{
	if (store->nr_regions < MIN_SORTED_REGIONS || kvp_class_is_first(stamp.class))
		return KVP_STREAM_FRESH;
	if (stamp.class == KVP_CLASS_TAIL || stamp.class == KVP_CLASS_NEVER)
		return KVP_STREAM_FLEETING;
	return KVP_STREAM_RETURNING;
}

bool kvp_store_is_stream(const struct kvp_store *store, uint32_t region)
{
	for (int i = 0; i < KVP_NR_STREAMS; i++)
		if (store->streams[i] == region)
			return true;
	return false;
}

int kvp_store_resize_table(struct kvp_store *store, uint32_t nr_slots)
{
	struct kvp_region *regions = calloc(nr_slots, sizeof(*regions));

	if (!regions)
		return kvp_fail(-ENOMEM, "the system refused memory for a store");
	for (uint32_t i = 0; i < nr_slots; i++) {
		if (i < store->nr_slots) {
			regions[i] = store->regions[i];
			kvp_list_add(&store->regions[i].pieces, &regions[i].pieces);
			kvp_list_remove(&store->regions[i].pieces);
		} else {
			kvp_list_init(&regions[i].pieces);
		}
	}
	free(store->regions);
	store->regions = regions;
	store->nr_slots = nr_slots;
	return 0;
}

void kvp_store_set_regions(struct kvp_store *store, uint32_t nr_regions)
{
	store->nr_regions = nr_regions;
	store->nr_used = 0;
	for (uint32_t i = 0; i < nr_regions; i++)
		store->nr_used += store->regions[i].end_bytes != 0;
}

void kvp_store_release_regions(struct kvp_store *store)
{
	kvp_store_bury(store);
	for (uint32_t i = 0; i < store->nr_slots; i++) {
		struct kvp_region *region = &store->regions[i];

		if (region->end_bytes && kvp_list_empty(&region->pieces) && !region->nr_readers &&
		    (!region->changed || store->failure) && !kvp_store_is_stream(store, i)) {
			region->end_bytes = 0;
			store->nr_used -= i < store->nr_regions;
			store->first_free = kvp_min(store->first_free, i);
		}
	}
}

int kvp_store_resize_file(struct kvp_store *store, uint64_t len_bytes)
{
	int err;

	pthread_mutex_unlock(&store->lock);
	err = store->medium->ops->resize(store->medium, len_bytes);
	pthread_mutex_lock(&store->lock);
	store->stats.file_bytes = store->medium->len_bytes;
	return err;
}

int kvp_store_grow(struct kvp_store *store)
{
	uint32_t nr_regions = kvp_store_file_regions(store);
	int err =
		kvp_store_resize_file(store, kvp_disk_region_offset(&store->root, nr_regions + 1));

	if (err && !store->full_ns)
		kvp_store_log(store, "the store cannot grow beyond %s: %s",
			      kvp_size_format(store->stats.file_bytes).text, kvp_strerror(err));
	if (err || store->full_ns)
		kvp_store_set_regions(store, err ? nr_regions : store->nr_slots);
	store->full_ns = err ? kvp_now_ns() : 0;
	return err;
}

bool kvp_store_may_grow(const struct kvp_store *store)
{
	return store->full_ns && kvp_now_ns() - store->full_ns > RETRY_GROWTH_NS &&
	       kvp_store_file_regions(store) < store->nr_slots;
}

static int start_region(struct kvp_store *store, enum kvp_stream stream)
{
	uint32_t nr_kept = stream == KVP_STREAM_MOVED ? 0 : kvp_store_reserve(store);
	struct kvp_region *region;

	store->streams[stream] = NO_REGION;
	if (store->nr_used + nr_kept >= store->nr_regions)
		return -EAGAIN;
	while (store->regions[store->first_free].end_bytes)
		store->first_free++;
	/* The file has the reserve too, or a full file system would leave no room to clean. */
	while (kvp_store_file_regions(store) <=
	       kvp_max(store->first_free, store->nr_used + nr_kept))
		if (kvp_store_grow(store))
			return -EAGAIN;
	region = &store->regions[store->first_free];
	*region = (struct kvp_region){
		.generation = store->root.next_sequence++,
		.end_bytes = DISK_PAGE,
	};
	kvp_list_init(&region->pieces);
	store->nr_used++;
	store->streams[stream] = store->first_free;
	return 0;
}

static bool place_in(struct kvp_store *store, uint32_t index, uint32_t len_bytes, bool packed,
		     struct kvp_place *out)
{
	struct kvp_region *region = &store->regions[index];
	uint64_t offset = kvp_disk_region_offset(&store->root, index) + region->end_bytes;
	uint32_t room_bytes;

	if (!packed || !kvp_store_can_pack(store, offset, len_bytes))
		region->end_bytes = kvp_round_up(region->end_bytes, DISK_PAGE);
	room_bytes = kvp_store_room(store, index);
	if (room_bytes < len_bytes) {
		if (packed || room_bytes < store->root.region_bytes / SLIVER_SHARE)
			return false;
		len_bytes = room_bytes;
	}
	*out = (struct kvp_place){ index, region->end_bytes, len_bytes };
	region->end_bytes += packed ? len_bytes : kvp_round_up(len_bytes, DISK_PAGE);
	region->nr_unpaged++;
	return true;
}

int kvp_store_place(struct kvp_store *store, enum kvp_stream stream, uint32_t len_bytes,
		    bool packed, struct kvp_place *out)
{
	while (store->streams[stream] == NO_REGION ||
	       !place_in(store, store->streams[stream], len_bytes, packed, out)) {
		int err = start_region(store, stream);

		if (err)
			return err;
	}
	return 0;
}

void kvp_store_detach(struct kvp_store *store, struct kvp_piece *piece)
{
	store->regions[piece->region].nr_unpaged -= piece->record == UNPAGED;
	kvp_list_remove(&piece->link);
}
