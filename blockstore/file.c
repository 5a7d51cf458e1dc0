/* file.c - open files for direct I/O. */
#include "blockstore/file.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/util.h"

/* Enough for every common disk, and the most that frames are aligned to. */
#define SAFE_ALIGN_BYTES 4096
#define LOCK_PATIENCE_NS UINT64_C(2000000000)
#define LOCK_RETRY_US 2000
#define NAME_TEMPLATE "/.kvpager-swap-XXXXXX"

static int make_folders(char *path)
{
	for (char *end = path + 1;; end++) {
		char saved = *end;
		int err;

		if (saved && saved != '/')
			continue;
		*end = '\0';
		err = access(path, F_OK) && mkdir(path, 0777) && errno != EEXIST ? -errno : 0;
		*end = saved;
		if (err || !saved)
			return err;
	}
}

int kvp_file_make_folder(const char *dir)
{
	char path[PATH_MAX];

	if (!*dir || strlen(dir) >= PATH_MAX)
		return *dir ? -ENAMETOOLONG : -ENOENT;
	memcpy(path, dir, strlen(dir) + 1);
	return make_folders(path);
}

/* @path has room for NAME_TEMPLATE after the folder. Returns a descriptor or -errno. */
static int open_unnamed(char *path)
{
	int fd = open(path, O_TMPFILE | O_RDWR | O_EXCL | O_CLOEXEC, 0600);

	if (fd < 0 && (errno == EOPNOTSUPP || errno == EISDIR)) {
		memcpy(path + strlen(path), NAME_TEMPLATE, sizeof(NAME_TEMPLATE));
		fd = mkostemp(path, O_CLOEXEC);
		if (fd >= 0)
			unlink(path);
	}
	return fd < 0 ? -errno : fd;
}

int kvp_file_open_private(const char *dir, int *fd)
{
	char path[PATH_MAX + sizeof(NAME_TEMPLATE)];
	int result = -ENAMETOOLONG;

	if (!*dir)
		return kvp_fail(-EINVAL, "the swap folder's name is empty");
	if (strlen(dir) < PATH_MAX) {
		memcpy(path, dir, strlen(dir) + 1);
		result = make_folders(path);
	}
	if (!result)
		result = open_unnamed(path);
	if (result < 0)
		return kvp_fail(result, "cannot create a swap file in \"%.300s\": %s", dir,
				kvp_strerror(result));
	*fd = result;
	return 0;
}

int kvp_file_lock(int fd)
{
	uint64_t start_ns = kvp_now_ns();

	while (flock(fd, LOCK_EX | LOCK_NB)) {
		if (errno != EWOULDBLOCK || flock(fd, LOCK_SH | LOCK_NB))
			return -errno;
		flock(fd, LOCK_UN);
		if (kvp_now_ns() - start_ns > LOCK_PATIENCE_NS)
			return -EWOULDBLOCK;
		usleep(LOCK_RETRY_US);
	}
	return 0;
}

/* 0 if the file does not support direct I/O. */
static uint32_t direct_alignment(int fd)
{
#ifdef STATX_DIOALIGN
	struct statx info;

	if (!statx(fd, "", AT_EMPTY_PATH, STATX_DIOALIGN, &info) &&
	    (info.stx_mask & STATX_DIOALIGN))
		return kvp_max(info.stx_dio_mem_align, info.stx_dio_offset_align);
#endif
	(void)fd;
	return SAFE_ALIGN_BYTES;
}

int kvp_file_go_direct(int fd, uint32_t *align_bytes)
{
	uint32_t alignment = direct_alignment(fd);
	int err = 0;

	if (!alignment || alignment > SAFE_ALIGN_BYTES)
		err = -ENOTSUP;
	else if (fcntl(fd, F_SETFL, O_DIRECT))
		err = -errno;
	if (err)
		return kvp_fail(err, "the file system refuses O_DIRECT: %s", kvp_strerror(err));
	*align_bytes = alignment;
	return 0;
}
