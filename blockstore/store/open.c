/* open.c - open, create, resize and close a store. */
#include <stdlib.h>
#include <sys/random.h>

#include "base/random.h"
#include "blockstore/store/internal.h"

/* A store whose regions would be more than this starts afresh, if larger ones would help. */
#define MAX_REGIONS (UINT64_C(1) << 18)
#define MAX_SIZE_BYTES (UINT64_C(1) << 56)
#define RECOVERY_BUFFER_BYTES (4 * MIB)
#define FIRST_BUCKETS 16

static int refuse(struct kvp_store *store, int err, const char *cause)
{
	return kvp_fail(err, "cannot open the store \"%.300s\": %s", store->medium->name, cause);
}

static void destroy(struct kvp_store *store)
{
	for (uint32_t i = 0; store->space_bytes && i < store->nr_slots; i++) {
		kvp_list_for_each(at, &store->regions[i].pieces) {
			struct kvp_piece *piece = container_of(at, struct kvp_piece, link);

			if (piece->kind != KVP_CELL_PIECE &&
			    !--kvp_piece_cell(piece)->space->nr_entries)
				free(kvp_piece_cell(piece)->space);
		}
	}
	kvp_index_resize(&store->index, 0);
	kvp_index_resize(&store->spaces, 0);
	kvp_index_resize(&store->latest, 0);
	kvp_ranking_destroy(store->ranking);
	kvp_store_free_chunks(store);
	free(store->regions);
	kvp_lane_free(&store->reader.lane);
	kvp_lane_free(&store->writer.lane);
	store->medium->ops->close(store->medium);
	pthread_cond_destroy(&store->settled);
	pthread_cond_destroy(&store->reader.wake);
	pthread_cond_destroy(&store->writer.wake);
	pthread_cond_destroy(&store->notifier.wake);
	pthread_mutex_destroy(&store->lock);
	free(store);
}

static void init(struct kvp_store *store)
{
	struct kvp_list *lists[] = {
		&store->invalidations,	  &store->graveyard,	     &store->free_cells,
		&store->reader.gets,	  &store->reader.copies,     &store->reader.arrived,
		&store->writer.queue,	  &store->writer.started,    &store->writer.flushes,
		&store->notifier.overdue, &store->notifier.finished,
	};

	for (size_t i = 0; i < ARRAY_SIZE(lists); i++)
		kvp_list_init(lists[i]);
	store->reader.next_get = &store->reader.gets;
	for (int i = 0; i < KVP_NR_STREAMS; i++)
		store->streams[i] = NO_REGION;
	store->limit_bytes = kvp_max(store->config.memory_bytes, KVP_STORE_MIN_MEMORY_BYTES);
	store->asked_bytes = store->limit_bytes;
	store->stats.file_bytes = store->medium->len_bytes;
	pthread_mutex_init(&store->lock, NULL);
	pthread_cond_init(&store->settled, NULL);
	pthread_cond_init(&store->reader.wake, NULL);
	pthread_cond_init(&store->writer.wake, NULL);
	pthread_cond_init(&store->notifier.wake, NULL);
}

static int allocate(struct kvp_store *store)
{
	int err = kvp_ranking_create(store->config.forecast, &store->ranking);

	if (err)
		return err;
	/* For recovery, as long as that takes little from the index. */
	for (store->reader.lane.wanted_bytes = RECOVERY_BUFFER_BYTES;
	     store->reader.lane.wanted_bytes >
	     kvp_min(store->limit_bytes, store->stats.file_bytes) / 32;)
		store->reader.lane.wanted_bytes /= 2;
	kvp_store_plan_lanes(store);
	store->reader.lane.wanted_bytes = 0;
	kvp_lane_resize(&store->reader.lane);
	kvp_lane_resize(&store->writer.lane);
	if (!store->reader.lane.buffer || !store->writer.lane.buffer ||
	    kvp_index_resize(&store->index, FIRST_BUCKETS) ||
	    kvp_index_resize(&store->spaces, FIRST_BUCKETS) ||
	    kvp_index_resize(&store->latest, FIRST_BUCKETS))
		return kvp_fail(-ENOMEM, "the system refused memory for a store");
	return 0;
}

/* Returns the copy that counts, and tells whether the other is the same. */
static int read_root(struct kvp_store *store, bool *twins)
{
	uint64_t file_bytes = store->stats.file_bytes;
	char *pages = memset(store->reader.lane.buffer, 0, 2 * DISK_PAGE);
	int errs[2] = { 0 }, copy;

	if (file_bytes && file_bytes < DISK_PAGE)
		return refuse(store, -EEXIST, "it is not a kvpager store, and is left as it is");
	for (unsigned int i = 0; i < 2 && kvp_disk_root_offset(i) + DISK_PAGE <= file_bytes; i++) {
		errs[i] = kvp_store_do_io(store, false, kvp_disk_root_offset(i),
					  (struct iovec){ pages + i * DISK_PAGE, DISK_PAGE });
		if (errs[i])
			memset(pages + i * DISK_PAGE, 0, DISK_PAGE);
	}
	copy = kvp_disk_root_choose(pages, pages + DISK_PAGE, file_bytes, &store->root);
	*twins = !memcmp(pages, pages + DISK_PAGE, DISK_PAGE);
	if (copy < 0 && (errs[0] || errs[1]))
		return refuse(store, -EIO, kvp_strerror(errs[0] ? errs[0] : errs[1]));
	if (copy == -EBADMSG)
		return refuse(store, copy,
			      "both its superblocks are damaged; purge it or remove it");
	return copy < 0 ? refuse(store, copy, kvp_error_message()) : copy;
}

static int write_root_and_sync(struct kvp_store *store, unsigned int copy)
{
	int err = 0;

	/* This also keeps a write from passing RLIMIT_FSIZE. */
	if (store->stats.file_bytes < kvp_disk_root_offset(copy) + DISK_PAGE)
		err = kvp_store_resize_file(store, kvp_disk_root_offset(copy) + DISK_PAGE);
	if (!err)
		err = kvp_store_write_root(store, copy);
	return err ? err : kvp_store_sync(store);
}

static uint64_t random_id(const struct kvp_store *store)
{
	uint64_t id;

	if (getrandom(&id, sizeof(id), GRND_NONBLOCK) != sizeof(id))
		id = kvp_mix64(kvp_now_ns() ^ (uintptr_t)store);
	return id;
}

/* Under a new id nothing that the file holds counts. */
static int create(struct kvp_store *store, uint64_t size_bytes)
{
	uint64_t commit = store->root.commit + 1;
	int err;

	store->root = (struct kvp_disk_root){
		.store_id = random_id(store),
		.commit = commit,
		.size_bytes = size_bytes,
		.next_sequence = 1,
		.region_bytes = store->tuning.region_bytes ? store->tuning.region_bytes :
							     kvp_store_region_bytes(size_bytes),
	};
	err = write_root_and_sync(store, 0);
	if (!err)
		err = kvp_store_resize_file(store, KVP_DISK_HEAD_BYTES);
	if (!err)
		err = write_root_and_sync(store, 1);
	return err ? refuse(store, err, kvp_strerror(err)) : 0;
}

static bool suits(const struct kvp_disk_root *root, uint64_t size_bytes)
{
	uint64_t nr_regions = kvp_disk_nr_regions(root, size_bytes);

	return root->region_bytes == kvp_store_region_bytes(size_bytes) ||
	       (nr_regions >= MIN_REGIONS && nr_regions <= MAX_REGIONS);
}

static uint64_t choose_size(const struct kvp_store *store, bool exists)
{
	const struct kvp_store_config *config = &store->config;
	uint64_t size_bytes = config->size_bytes ? config->size_bytes : config->default_bytes;

	if (exists && !config->size_bytes)
		size_bytes = store->root.size_bytes;
	return kvp_min(size_bytes, MAX_SIZE_BYTES);
}

static int open_root(struct kvp_store *store)
{
	bool twins = true;
	int copy = read_root(store, &twins), err = 0;
	uint64_t size_bytes;

	/* It is ours. What a killed process wrote must have landed before anything is built on it.
	 */
	if (copy >= 0) {
		err = kvp_store_sync(store);
		copy = read_root(store, &twins);
	}
	if (copy < 0 && copy != -ENODATA)
		return copy;
	size_bytes = choose_size(store, copy >= 0);
	if (size_bytes < KVP_STORE_MIN_BYTES && !store->tuning.region_bytes)
		return kvp_fail(-EINVAL, "a store needs at least 1 MiB, not %s",
				kvp_size_format(size_bytes).text);
	if (copy < 0)
		return create(store, size_bytes);
	if (!err && !twins) {
		kvp_store_log(store, "the store's superblocks differed, after a crash or damage");
		err = write_root_and_sync(store, !copy);
	}
	kvp_store_give_up(store, err);
	if (!suits(&store->root, size_bytes)) {
		if (err)
			return refuse(store, err, kvp_strerror(err));
		kvp_store_log(store, "the store starts empty: its layout for %s does not suit %s",
			      kvp_size_format(store->root.size_bytes).text,
			      kvp_size_format(size_bytes).text);
		return create(store, size_bytes);
	}
	return 0;
}

/* Part of a region goes too: its state would count again once the file had grown over it. */
static void cut_file(struct kvp_store *store, uint32_t nr_slots)
{
	uint32_t nr_regions = kvp_store_file_regions(store);
	uint64_t len_bytes = kvp_disk_region_offset(&store->root, kvp_min(nr_regions, nr_slots));
	int err;

	if (store->stats.file_bytes <= len_bytes || store->failure)
		return;
	if (nr_regions > nr_slots)
		kvp_store_log(store, "the store has too little memory for all its regions");
	err = kvp_store_resize_file(store, len_bytes);
	kvp_store_give_up(store, err ? err : kvp_store_sync(store));
}

/* The table first covers the file as it is, so that a smaller store keeps what is worth most. */
static int load(struct kvp_store *store)
{
	uint64_t size_bytes = choose_size(store, true), old_bytes = store->root.size_bytes;
	uint32_t nr_slots;
	int err;

	store->root.size_bytes = kvp_max(size_bytes, store->stats.file_bytes);
	nr_slots = kvp_store_max_regions(store);
	store->root.size_bytes = size_bytes;
	cut_file(store, nr_slots);
	err = kvp_store_resize_table(store, nr_slots);
	if (!err)
		err = kvp_store_recover(store);
	if (err)
		return err;
	if (size_bytes != old_bytes)
		kvp_store_touch(store, NULL);
	kvp_store_set_regions(store, nr_slots);
	kvp_store_fit_memory(store);
	kvp_store_trim(store, 0);
	if (store->stats.evictions)
		kvp_store_log(store, "the store evicted %llu values as it opened, and keeps %llu",
			      (unsigned long long)store->stats.evictions,
			      (unsigned long long)store->stats.nr_values);
	return 0;
}

static int start_threads(struct kvp_store *store)
{
	static const struct {
		const char *name;
		void *(*run)(void *store);
	} jobs[] = {
		{ "kvp-store-call", kvp_store_notify },
		{ "kvp-store-read", kvp_store_read },
		{ "kvp-store-write", kvp_store_write },
	};

	for (; store->nr_threads < ARRAY_SIZE(jobs); store->nr_threads++) {
		int err = kvp_thread_start(&store->threads[store->nr_threads],
					   jobs[store->nr_threads].name,
					   jobs[store->nr_threads].run, store);

		if (err)
			return err;
	}
	return 0;
}

/* Called with the lock. */
static int stop_and_destroy(struct kvp_store *store, struct kvp_first_error *first)
{
	store->stopping = true;
	pthread_cond_signal(&store->notifier.wake);
	pthread_cond_signal(&store->reader.wake);
	pthread_cond_signal(&store->writer.wake);
	pthread_mutex_unlock(&store->lock);
	for (uint32_t i = 0; i < store->nr_threads; i++)
		pthread_join(store->threads[i], NULL);
	pthread_mutex_lock(&store->lock);
	kvp_store_bury(store);
	kvp_store_deliver_log(store);
	pthread_mutex_unlock(&store->lock);
	if (store->failure)
		kvp_first_error_note(first, kvp_fail(store->failure, "the store could not sync: %s",
						     kvp_strerror(store->failure)));
	destroy(store);
	return kvp_first_error_raise(first);
}

int kvp_store_open_on(const struct kvp_store_config *config, const struct kvp_store_tuning *tuning,
		      struct kvp_medium *medium, struct kvp_store **out)
{
	struct kvp_store *store = malloc(sizeof(*store));
	struct kvp_first_error first = { 0 };
	int err;

	if (!store) {
		medium->ops->close(medium);
		return kvp_fail(-ENOMEM, "the system refused memory for a store");
	}
	*store = (struct kvp_store){ .config = *config, .tuning = *tuning, .medium = medium };
	init(store);
	pthread_mutex_lock(&store->lock);
	if (medium->direct_err)
		kvp_store_log(store,
			      "the store uses buffered I/O: the file system refuses O_DIRECT: %s",
			      kvp_strerror(medium->direct_err));
	err = allocate(store);
	if (!err)
		err = open_root(store);
	if (!err)
		err = load(store);
	if (!err) {
		kvp_store_deliver_log(store);
		err = start_threads(store);
	}
	kvp_first_error_note(&first, err);
	if (err)
		return stop_and_destroy(store, &first);
	pthread_mutex_unlock(&store->lock);
	*out = store;
	return 0;
}

int kvp_store_open(const struct kvp_store_config *config, struct kvp_store **out)
{
	static const struct kvp_store_tuning defaults;
	struct kvp_medium *medium;
	int err;

	if (!config->dir || !*config->dir)
		return kvp_fail(-EINVAL, "the store's folder has no name");
	if (config->size_bytes && config->size_bytes < KVP_STORE_MIN_BYTES)
		return kvp_fail(-EINVAL, "a store needs at least 1 MiB, not %s",
				kvp_size_format(config->size_bytes).text);
	err = kvp_medium_open(config->dir, config->io, &medium);
	return err ? err : kvp_store_open_on(config, &defaults, medium, out);
}

int kvp_store_close(struct kvp_store *store)
{
	struct kvp_first_error first = { 0 };

	pthread_mutex_lock(&store->lock);
	while (store->nr_requests || store->memory_stale)
		pthread_cond_wait(&store->settled, &store->lock);
	return stop_and_destroy(store, &first);
}
