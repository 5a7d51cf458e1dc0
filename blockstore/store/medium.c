/* medium.c - the store's file. */
#include "blockstore/store/medium.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/error.h"
#include "blockstore/file.h"
#include "blockstore/store/store.h"

/* O_NONBLOCK, so that a FIFO or a device of that name cannot hang us. */
#define OPEN_FLAGS (O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY)

struct file {
	struct kvp_medium medium;
	struct kvp_io *io;
	int fd;
	int lock_fd; /* -1 if lock_map holds the lock */
	void *lock_map;
	bool has_synced;
	char path[];
};

static struct file *file_of(struct kvp_medium *medium)
{
	return container_of(medium, struct file, medium);
}

static void file_submit(struct kvp_medium *medium, struct kvp_io_req *req)
{
	req->fd = file_of(medium)->fd;
	kvp_io_submit(file_of(medium)->io, req);
}

static int file_sync(struct kvp_medium *medium)
{
	struct file *file = file_of(medium);

	/* This allocates nothing, but waits for the direct writes of an owner that was killed. */
	if (!file->has_synced)
		fallocate(file->fd, FALLOC_FL_KEEP_SIZE, 0, 1);
	file->has_synced = true;
	return fdatasync(file->fd) ? -errno : 0;
}

static int grow(int fd, uint64_t from_bytes, uint64_t to_bytes)
{
	struct rlimit limit;
	struct statvfs info;
	int err;

	/* The kernel would answer with SIGXFSZ. */
	if (!getrlimit(RLIMIT_FSIZE, &limit) && to_bytes > limit.rlim_cur)
		return -EFBIG;
	do {
		err = fallocate(fd, 0, (off_t)from_bytes, (off_t)(to_bytes - from_bytes)) ? -errno :
											    0;
	} while (err == -EINTR);
	if (err != -EOPNOTSUPP && err != -ENOSYS)
		return err;
	if (!fstatvfs(fd, &info) && info.f_blocks &&
	    (uint64_t)info.f_bavail * info.f_frsize < to_bytes - from_bytes)
		return -ENOSPC;
	return ftruncate(fd, (off_t)to_bytes) ? -errno : 0;
}

static int file_resize(struct kvp_medium *medium, uint64_t len_bytes)
{
	int fd = file_of(medium)->fd;
	int err;

	if (len_bytes <= medium->len_bytes) {
		err = ftruncate(fd, (off_t)len_bytes) ? -errno : 0;
	} else {
		err = grow(fd, medium->len_bytes, len_bytes);
		/* A failure may have taken part of the space. Less than a region is ignored. */
		if (err && ftruncate(fd, (off_t)medium->len_bytes))
			return err;
	}
	if (!err)
		medium->len_bytes = len_bytes;
	return err;
}

static void file_close(struct kvp_medium *medium)
{
	struct file *file = file_of(medium);

	if (file->fd >= 0)
		close(file->fd);
	if (file->lock_fd >= 0)
		close(file->lock_fd);
	if (file->lock_map)
		munmap(file->lock_map, 1);
	free(file);
}

static int refuse(const struct file *file, int err)
{
	return kvp_fail(err, "cannot open the store \"%.300s\": %s", file->path, kvp_strerror(err));
}

static int open_regular(struct file *file)
{
	struct stat info;

	if (!lstat(file->path, &info) && !S_ISREG(info.st_mode))
		return kvp_fail(-EEXIST, "\"%.300s\" is not a kvpager store: it is %s", file->path,
				S_ISLNK(info.st_mode) ? "a symbolic link" :
				S_ISDIR(info.st_mode) ? "a folder" :
							"not a regular file");
	file->fd = open(file->path, O_RDWR | O_CREAT | OPEN_FLAGS, 0600);
	if (file->fd < 0 || fcntl(file->fd, F_SETFL, 0))
		return refuse(file, -errno);
	return 0;
}

/*
 * A flock() lasts while anything refers to the open file. A child of fork() would inherit
 * a descriptor, so the only reference that we keep is a mapping that it does not inherit.
 */
static int lock(struct file *file)
{
	struct stat data, locked;
	void *map;
	int err;

	file->lock_fd = open(file->path, O_RDWR | OPEN_FLAGS);
	if (file->lock_fd < 0)
		return refuse(file, -errno);
	err = kvp_file_lock(file->lock_fd);
	if (err) {
		if (err != -EWOULDBLOCK)
			return refuse(file, err);
		return kvp_fail(-EBUSY,
				"the store \"%.300s\" is in use by another process or pager: "
				"close that one, or choose another folder",
				file->path);
	}
	if (fstat(file->fd, &data) || fstat(file->lock_fd, &locked))
		return refuse(file, -errno);
	if (!S_ISREG(data.st_mode) || !data.st_nlink || data.st_ino != locked.st_ino)
		return kvp_fail(-EBUSY,
				"the store \"%.300s\" was replaced while it was being opened",
				file->path);
	file->medium.len_bytes = (uint64_t)data.st_size;
	map = mmap(NULL, 1, PROT_NONE, MAP_PRIVATE, file->lock_fd, 0);
	if (map != MAP_FAILED) {
		madvise(map, 1, MADV_DONTFORK);
		file->lock_map = map;
		close(file->lock_fd);
		file->lock_fd = -1;
	}
	return 0;
}

/* Makes the file's name durable, where the file system can. */
static void sync_folder(const char *dir)
{
	int fd = open(dir, O_RDONLY | O_DIRECTORY | O_CLOEXEC);

	if (fd >= 0) {
		fsync(fd);
		close(fd);
	}
}

int kvp_medium_open(const char *dir, struct kvp_io *io, struct kvp_medium **out)
{
	static const struct kvp_medium_ops ops = { file_submit, file_sync, file_resize,
						   file_close };
	size_t path_bytes = strlen(dir) + sizeof("/" KVP_STORE_FILE);
	int err = kvp_file_make_folder(dir);
	uint32_t align_bytes;
	struct file *file;

	if (err)
		return kvp_fail(err, "cannot create the store's folder \"%.300s\": %s", dir,
				kvp_strerror(err));
	file = malloc(sizeof(*file) + path_bytes);
	if (!file)
		return kvp_fail(-ENOMEM, "the system refused memory for a store");
	*file = (struct file){ { &ops, file->path, 0, 0 }, io, .fd = -1, .lock_fd = -1 };
	snprintf(file->path, path_bytes, "%s/" KVP_STORE_FILE, dir);
	err = open_regular(file);
	if (!err)
		err = lock(file);
	if (err) {
		file_close(&file->medium);
		return err;
	}
	if (!file->medium.len_bytes)
		sync_folder(dir);

	file->medium.direct_err = kvp_file_go_direct(file->fd, &align_bytes);
	*out = &file->medium;
	return 0;
}
