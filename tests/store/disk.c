/* disk.c - a disk in memory, which loses power, fails and stalls on request. */
#include "tests/store/disk.h"

#include "tests/support/test.h"

#define PAGE 4096
#define SECTOR 512

static struct disk *disk_of(struct kvp_medium *medium)
{
	return container_of(medium, struct disk, medium);
}

static void set_length(struct disk_image *image, uint64_t len_bytes)
{
	if (len_bytes > image->len_bytes)
		memset(image->bytes + image->len_bytes, 0, len_bytes - image->len_bytes);
	image->len_bytes = len_bytes;
}

static void overwrite(struct disk_image *image, uint64_t offset_bytes, const char *data,
		      uint64_t len_bytes)
{
	if (offset_bytes + len_bytes <= image->len_bytes)
		memcpy(image->bytes + offset_bytes, data, len_bytes);
}

static void make_noise(uint64_t *random, char *data, uint64_t len_bytes)
{
	for (uint64_t at = 0; at < len_bytes; at += sizeof(uint64_t)) {
		uint64_t noise = kvp_random(random);

		memcpy(data + at, &noise, kvp_min(sizeof(noise), len_bytes - at));
	}
}

static void forget_unsynced(struct disk *disk)
{
	while (disk->nr_unsynced)
		free(disk->unsynced[--disk->nr_unsynced].data);
}

/* Each sector is old or new; over a file's earlier content, one may also be neither. */
static void tear(struct disk *disk, const struct disk_write *write)
{
	for (uint64_t at = 0; at < write->len_bytes; at += SECTOR) {
		uint32_t fate = kvp_random_below(&disk->random, 16);

		if (!fate && disk->durable.len_bytes > PAGE)
			make_noise(&disk->random, write->data + at, SECTOR);
		if (fate < 8)
			overwrite(&disk->durable, write->offset_bytes + at, write->data + at,
				  SECTOR);
	}
}

static void misdirect(struct disk *disk, const struct disk_write *write)
{
	disk->stray_len_bytes = kvp_min(write->len_bytes, 4 * PAGE);
	disk->stray_bytes =
		kvp_random_below(&disk->random, disk->durable.len_bytes / PAGE) * (uint64_t)PAGE;
	overwrite(&disk->durable, disk->stray_bytes, write->data, disk->stray_len_bytes);
}

/* The unsynced writes land in any order, each whole, torn or not at all. */
static void lose_power(struct disk *disk)
{
	uint32_t whole_percent = kvp_random_below(&disk->random, 5) * 25;

	disk->is_cut = true;
	disk->cut_in = 0;
	for (size_t i = 0; i < disk->nr_unsynced; i++)
		if (!disk->unsynced[i].data && kvp_random_below(&disk->random, 4))
			set_length(&disk->durable, disk->unsynced[i].len_bytes);
	while (disk->nr_unsynced) {
		size_t i = kvp_random_below(&disk->random, disk->nr_unsynced);
		struct disk_write write = disk->unsynced[i];

		disk->unsynced[i] = disk->unsynced[--disk->nr_unsynced];
		if (!write.data)
			continue;
		if (disk->misdirects && !disk->stray_len_bytes && disk->durable.len_bytes > PAGE)
			misdirect(disk, &write);
		else if (kvp_random_below(&disk->random, 100) < whole_percent)
			overwrite(&disk->durable, write.offset_bytes, write.data, write.len_bytes);
		else if (kvp_random_below(&disk->random, 2))
			tear(disk, &write);
		free(write.data);
	}
}

/* Returns the operation's fault. */
static int begin(struct disk *disk, enum disk_op op)
{
	if (disk->cut_in && (disk->cut_ops & op) && !--disk->cut_in)
		lose_power(disk);
	if (!(disk->fault_ops & op))
		return 0;
	disk->nr_ops++;
	if (disk->nr_ops <= disk->fault_from || disk->nr_ops > disk->fault_to)
		return 0;
	disk->nr_faults++;
	return disk->fault_err;
}

static void note(struct disk *disk, uint64_t offset_bytes, uint64_t len_bytes, bool has_data)
{
	struct disk_write write = { offset_bytes, len_bytes, NULL };
	struct disk_write *unsynced;

	if (disk->is_cut)
		return;
	if (has_data && len_bytes) {
		write.data = malloc(len_bytes);
		require(write.data);
		memcpy(write.data, disk->seen.bytes + offset_bytes, len_bytes);
	}
	unsynced =
		realloc(disk->unsynced, kvp_round_up(disk->nr_unsynced + 1, 256) * sizeof(write));
	require(unsynced);
	disk->unsynced = unsynced;
	disk->unsynced[disk->nr_unsynced++] = write;
}

static int transfer(struct disk *disk, struct kvp_io_req *req)
{
	int err = begin(disk, req->write ? DISK_WRITE : DISK_READ);
	uint64_t at = req->offset_bytes;

	require(!(at % PAGE) && req->nr_iov > 0);
	for (struct iovec *iov = req->iov; !err && iov < req->iov + req->nr_iov; iov++) {
		require(!((uintptr_t)iov->iov_base % PAGE) && iov->iov_len &&
			!(iov->iov_len % PAGE));
		require(at + iov->iov_len <= disk->seen.len_bytes);
		if (req->write)
			memcpy(disk->seen.bytes + at, iov->iov_base, iov->iov_len);
		else
			memcpy(iov->iov_base, disk->seen.bytes + at, iov->iov_len);
		at += iov->iov_len;
	}
	if (req->write && !err)
		note(disk, req->offset_bytes, at - req->offset_bytes, true);
	return err;
}

static void disk_submit(struct kvp_medium *medium, struct kvp_io_req *req)
{
	struct disk *disk = disk_of(medium);
	int err;

	pthread_mutex_lock(&disk->lock);
	if (disk->stalled_ops & (req->write ? DISK_WRITE : DISK_READ)) {
		kvp_list_add(&disk->stalled, &req->link);
		for (int i = 0; i < req->nr_iov; i++)
			disk->stalled_bytes += req->iov[i].iov_len;
		pthread_mutex_unlock(&disk->lock);
		return;
	}
	err = transfer(disk, req);
	pthread_mutex_unlock(&disk->lock);
	req->done(req, err);
}

static int disk_sync(struct kvp_medium *medium)
{
	struct disk *disk = disk_of(medium);
	int err;

	pthread_mutex_lock(&disk->lock);
	err = begin(disk, DISK_SYNC);
	for (const struct disk_write *write = disk->unsynced;
	     !err && write < disk->unsynced + disk->nr_unsynced; write++) {
		if (write->data)
			overwrite(&disk->durable, write->offset_bytes, write->data,
				  write->len_bytes);
		else
			set_length(&disk->durable, write->len_bytes);
	}
	/* As in Linux, what failed to be written is not tried again. */
	if (err != DISK_KILLED)
		forget_unsynced(disk);
	disk->nr_syncs++;
	pthread_mutex_unlock(&disk->lock);
	return err;
}

static int disk_resize(struct kvp_medium *medium, uint64_t len_bytes)
{
	struct disk *disk = disk_of(medium);
	int err;

	pthread_mutex_lock(&disk->lock);
	err = begin(disk, DISK_RESIZE);
	if (!err && len_bytes > disk->max_bytes)
		err = -ENOSPC;
	if (!err) {
		set_length(&disk->seen, len_bytes);
		medium->len_bytes = len_bytes;
		note(disk, 0, len_bytes, false);
	}
	pthread_mutex_unlock(&disk->lock);
	return err;
}

static void disk_close(struct kvp_medium *medium)
{
	require(kvp_list_empty(&disk_of(medium)->stalled));
}

struct disk *disk_create(uint64_t max_bytes, uint64_t seed)
{
	static const struct kvp_medium_ops ops = { disk_submit, disk_sync, disk_resize,
						   disk_close };
	struct disk *disk = test_alloc(1, sizeof(*disk));

	*disk = (struct disk){
		.medium = { .ops = &ops, .name = "in memory" },
		.max_bytes = max_bytes,
		.random = seed,
		.seen.bytes = malloc(max_bytes),
		.durable.bytes = malloc(max_bytes),
	};
	require(disk->seen.bytes && disk->durable.bytes);
	pthread_mutex_init(&disk->lock, NULL);
	kvp_list_init(&disk->stalled);
	return disk;
}

void disk_destroy(struct disk *disk)
{
	forget_unsynced(disk);
	pthread_mutex_destroy(&disk->lock);
	free(disk->unsynced);
	free(disk->seen.bytes);
	free(disk->durable.bytes);
	free(disk);
}

void disk_fail(struct disk *disk, unsigned int ops, uint64_t from, uint64_t to, int err)
{
	pthread_mutex_lock(&disk->lock);
	disk->nr_ops = disk->nr_faults = 0;
	disk->fault_ops = ops;
	disk->fault_from = from;
	disk->fault_to = to;
	disk->fault_err = err;
	pthread_mutex_unlock(&disk->lock);
}

void disk_cut_at(struct disk *disk, unsigned int ops, uint64_t nth)
{
	pthread_mutex_lock(&disk->lock);
	disk->cut_ops = ops;
	disk->cut_in = nth;
	pthread_mutex_unlock(&disk->lock);
}

void disk_cut(struct disk *disk)
{
	pthread_mutex_lock(&disk->lock);
	if (!disk->is_cut)
		lose_power(disk);
	pthread_mutex_unlock(&disk->lock);
}

bool disk_is_cut(struct disk *disk)
{
	bool is_cut;

	pthread_mutex_lock(&disk->lock);
	is_cut = disk->is_cut;
	pthread_mutex_unlock(&disk->lock);
	return is_cut;
}

uint64_t disk_faults(struct disk *disk)
{
	uint64_t nr_faults;

	pthread_mutex_lock(&disk->lock);
	nr_faults = disk->nr_faults;
	pthread_mutex_unlock(&disk->lock);
	return nr_faults;
}

void disk_restart(struct disk *disk)
{
	disk_cut(disk);
	memcpy(disk->seen.bytes, disk->durable.bytes, disk->durable.len_bytes);
	disk->medium.len_bytes = disk->seen.len_bytes = disk->durable.len_bytes;
	disk->is_cut = false;
}

/* The latest first, so that they complete out of order. */
uint64_t disk_stall(struct disk *disk, unsigned int ops)
{
	uint64_t stalled_bytes = 0;
	struct kvp_list stalled;

	kvp_list_init(&stalled);
	pthread_mutex_lock(&disk->lock);
	disk->stalled_ops = ops;
	if (!ops) {
		kvp_list_add(&disk->stalled, &stalled);
		kvp_list_remove(&disk->stalled);
		stalled_bytes = disk->stalled_bytes;
		disk->stalled_bytes = 0;
	}
	pthread_mutex_unlock(&disk->lock);
	kvp_list_for_each_safe(at, &stalled)
		disk_submit(&disk->medium, container_of(at, struct kvp_io_req, link));
	return stalled_bytes;
}

uint64_t disk_stalled_bytes(struct disk *disk)
{
	uint64_t stalled_bytes;

	pthread_mutex_lock(&disk->lock);
	stalled_bytes = disk->stalled_bytes;
	pthread_mutex_unlock(&disk->lock);
	return stalled_bytes;
}

void disk_damage(struct disk *disk, uint64_t offset_bytes, const void *data, uint64_t len_bytes)
{
	pthread_mutex_lock(&disk->lock);
	require(offset_bytes + len_bytes <= disk->seen.len_bytes);
	if (data)
		memmove(disk->seen.bytes + offset_bytes, data, len_bytes);
	else
		make_noise(&disk->random, disk->seen.bytes + offset_bytes, len_bytes);
	overwrite(&disk->durable, offset_bytes, disk->seen.bytes + offset_bytes, len_bytes);
	pthread_mutex_unlock(&disk->lock);
}
