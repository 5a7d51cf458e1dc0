/* image.c - find, lock and read a store's file. */
#include "blockstore/inspect/image.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "blockstore/file.h"
#include "blockstore/store/store.h"

#define PAGE ((size_t)KVP_DISK_PAGE_BYTES)
#define SCRATCH_PAGES 256

static int fail(const struct kvp_image *image, int err, const char *action)
{
	return kvp_fail(err, "cannot %s \"%.300s\": %s", action, image->path, kvp_strerror(err));
}

static int refuse_foreign(const struct kvp_image *image, const char *detail)
{
	return kvp_fail(-EEXIST, "\"%.300s\" is not a kvpager store%s, and is left as it is",
			image->path, detail);
}

/* A link that the user names is followed. One in the folder is not, as by the store. */
static int open_file(struct kvp_image *image, const char *path, int flags)
{
	struct stat info;
	bool folder = !stat(path, &info) && S_ISDIR(info.st_mode);
	const char *slash = folder && path[strlen(path) - 1] != '/' ? "/" : "";

	if (snprintf(image->path, sizeof(image->path), "%s%s%s", path, slash,
		     folder ? KVP_STORE_FILE : "") >= (int)sizeof(image->path))
		return fail(image, -ENAMETOOLONG, "open");
	if (folder ? lstat(image->path, &info) : stat(image->path, &info)) {
		if (errno != ENOENT && errno != ENOTDIR)
			return fail(image, -errno, "open");
		return kvp_fail(-ENOENT, "there is no store at \"%.300s\": %s", path,
				folder ? "the folder has no " KVP_STORE_FILE :
					 "no such file or folder");
	}
	if (!S_ISREG(info.st_mode))
		return refuse_foreign(image, S_ISLNK(info.st_mode) ? " but a symbolic link" :
								     " or a regular file");
	image->fd = open(image->path,
			 flags | O_CLOEXEC | O_NONBLOCK | O_NOCTTY | (folder ? O_NOFOLLOW : 0));
	if (image->fd < 0 || fcntl(image->fd, F_SETFL, 0))
		return fail(image, -errno, flags == O_RDWR ? "write to" : "read");
	return 0;
}

static int lock(struct kvp_image *image)
{
	int err = 0;

	if (image->access == KVP_IMAGE_WRITE)
		err = kvp_file_lock(image->fd);
	else if (flock(image->fd, LOCK_SH | LOCK_NB))
		err = -errno;
	if (image->access == KVP_IMAGE_PEEK) {
		image->in_use = err == -EWOULDBLOCK;
		flock(image->fd, LOCK_UN);
		return 0;
	}
	if (err != -EWOULDBLOCK)
		return err ? fail(image, err, "lock") : 0;
	return kvp_fail(-EBUSY,
			"the store \"%.300s\" is in use by another process: stop that one first",
			image->path);
}

static int measure(struct kvp_image *image)
{
	struct stat info;

	if (fstat(image->fd, &info))
		return fail(image, -errno, "read");
	image->file_bytes = (uint64_t)info.st_size;
	image->allocated_bytes = (uint64_t)info.st_blocks * 512;
	return 0;
}

int kvp_image_read(const struct kvp_image *image, uint64_t offset, void *pages, size_t len_bytes)
{
	size_t done = 0;

	while (done < len_bytes && !(done % PAGE)) {
		ssize_t len = pread(image->fd, (char *)pages + done, len_bytes - done,
				    (off_t)(offset + done));

		if (len < 0 && errno != EINTR)
			return -errno;
		if (!len)
			break;
		done += len > 0 ? len : 0;
	}
	memset((char *)pages + done, 0, len_bytes - done);
	return 0;
}

static int read_page(const struct kvp_image *image, uint64_t offset, void *page)
{
	int err = kvp_image_read(image, offset, page, PAGE);

	if (err)
		memset(page, 0xff, PAGE);
	return err;
}

/* As kvp_disk_root_choose(), but where no root counts, a failed read comes first. */
static int read_roots(struct kvp_image *image, struct kvp_disk_root *root)
{
	int err0 = read_page(image, kvp_disk_root_offset(0), image->roots);
	int err1 = read_page(image, kvp_disk_root_offset(1), image->roots + PAGE);
	int copy = kvp_disk_root_choose(image->roots, image->roots + PAGE, image->file_bytes, root);

	if (copy < 0 && copy != -ENOTSUP && (err0 || err1))
		return fail(image, err0 ? err0 : err1, "read");
	return copy;
}

static int identify(struct kvp_image *image)
{
	struct kvp_disk_root root;
	int copy = read_roots(image, &root);

	if (copy == -ENOTSUP)
		return kvp_fail(copy, "the store \"%.300s\" is from a later release: %.150s",
				image->path, kvp_error_message());
	if (image->file_bytes && image->file_bytes < PAGE)
		return refuse_foreign(image, "");
	/* With both roots overwritten, its first region still tells whose it is. */
	if (copy == -EEXIST && (read_page(image, KVP_DISK_HEAD_BYTES, image->scratch) ||
				!kvp_disk_is_first_state(image->scratch)))
		return refuse_foreign(image, "");
	if (copy == -EEXIST || copy == -EBADMSG || copy == -ENODATA) {
		image->condition = copy == -ENODATA ? KVP_IMAGE_EMPTY : KVP_IMAGE_ROOTLESS;
		return 0;
	}
	if (copy < 0)
		return copy;
	image->root = root;
	image->root_copy = copy;
	image->nr_regions = kvp_min(kvp_disk_nr_regions(&root, image->file_bytes), UINT32_MAX - 1);
	return 0;
}

static int examine(struct kvp_image *image)
{
	uint32_t align_bytes;
	int err = measure(image);

	/* Where it is allowed, so that what is checked is the disk and not the page cache. */
	kvp_file_go_direct(image->fd, &align_bytes);
	if (!err)
		err = identify(image);
	if (err || image->access != KVP_IMAGE_WRITE || image->condition != KVP_IMAGE_ROOTED)
		return err;
	/* Changes nothing, but waits for the direct writes of an owner that was killed. */
	fallocate(image->fd, FALLOC_FL_KEEP_SIZE, 0, 1);
	return identify(image);
}

int kvp_image_open(const char *path, enum kvp_image_access access, struct kvp_image *image)
{
	int err;

	*image = (struct kvp_image){ .fd = -1, .access = access };
	image->roots = aligned_alloc(PAGE, (4 + SCRATCH_PAGES) * PAGE);
	if (!image->roots)
		return kvp_fail(-ENOMEM, "the system refused memory for reading a store");
	image->states = image->roots + 2 * PAGE;
	image->scratch = image->states + 2 * PAGE;
	err = open_file(image, path, access == KVP_IMAGE_WRITE ? O_RDWR : O_RDONLY);
	if (!err)
		err = lock(image);
	if (!err)
		err = examine(image);
	if (err)
		kvp_image_close(image);
	return err;
}

void kvp_image_close(struct kvp_image *image)
{
	if (image->fd >= 0)
		close(image->fd);
	free(image->roots);
}

int kvp_image_write_page(struct kvp_image *image, uint64_t offset, const void *page)
{
	ssize_t len;

	do {
		len = pwrite(image->fd, page, PAGE, (off_t)offset);
	} while (len < 0 && errno == EINTR);
	return len == (ssize_t)PAGE ? 0 : fail(image, len < 0 ? -errno : -EIO, "write to");
}

int kvp_image_truncate(struct kvp_image *image, uint64_t len_bytes)
{
	return ftruncate(image->fd, (off_t)len_bytes) ? fail(image, -errno, "truncate") : 0;
}

int kvp_image_sync(struct kvp_image *image)
{
	return fsync(image->fd) ? fail(image, -errno, "sync") : measure(image);
}

/* Under a root that has fallen behind, a region that has changed since would seem free. */
static void follow_owner(struct kvp_image *image)
{
	struct kvp_disk_root root;

	if (read_roots(image, &root) >= 0 && root.store_id == image->root.store_id &&
	    root.region_bytes == image->root.region_bytes)
		image->root = root;
}

void kvp_image_read_states(struct kvp_image *image, uint32_t index, struct kvp_image_region *out)
{
	for (unsigned int i = 0; i < 2; i++) {
		out->pages[i] = image->states + i * PAGE;
		read_page(image, kvp_disk_state_offset(&image->root, index, i), out->pages[i]);
	}
	if (image->in_use)
		follow_owner(image);
	out->state = (struct kvp_disk_state){ .region = index };
	out->copy = kvp_disk_state_choose(&image->root, index, out->pages[0], out->pages[1],
					  &out->state);
}

static void note_bad_page(struct kvp_image_walk *walk, uint64_t offset)
{
	if (!walk->bad_offset)
		walk->bad_offset = offset;
}

static int walk_page(struct kvp_image *image, const struct kvp_image_region *region,
		     struct kvp_image_walk *walk, const void *page, uint64_t offset,
		     struct kvp_disk_directory records)
{
	int err = 0;

	for (uint32_t i = 0; !err && i < records.nr_records; i++) {
		uint32_t number = records.first + i;
		struct kvp_disk_record record;

		if (number < region->state.nr_paged &&
		    !kvp_disk_state_is_live(region->pages[region->copy], number))
			continue;
		if (!kvp_disk_record_decode(&image->root, &region->state, page, i, &record)) {
			note_bad_page(walk, offset);
			continue;
		}
		walk->nr_lost -= walk->nr_lost > 0;
		if (!kvp_disk_is_invalidated(&image->root, &record))
			err = walk->visit(walk->context, region, number, &record);
	}
	return err;
}

/* Directory pages run downward in the file. */
static int walk_pages(struct kvp_image *image, const struct kvp_image_region *region,
		      struct kvp_image_walk *walk, uint32_t first, uint32_t nr_pages)
{
	const struct kvp_disk_state *state = &region->state;
	uint64_t base =
		kvp_disk_directory_offset(&image->root, state->region, first + nr_pages - 1);
	bool failed = kvp_image_read(image, base, image->scratch, nr_pages * PAGE);
	int err = 0;

	for (uint32_t i = 0; !err && i < nr_pages; i++) {
		size_t at = (nr_pages - 1 - i) * PAGE;
		struct kvp_disk_directory directory;

		if (failed)
			read_page(image, base + at, image->scratch + at);
		if (kvp_disk_directory_decode(&image->root, state, first + i, image->scratch + at,
					      &directory))
			err = walk_page(image, region, walk, image->scratch + at, base + at,
					directory);
		else
			note_bad_page(walk, base + at);
	}
	return err;
}

int kvp_image_walk(struct kvp_image *image, const struct kvp_image_region *region,
		   struct kvp_image_walk *walk)
{
	const struct kvp_disk_state *state = &region->state;
	struct kvp_disk_directory own = { .first = state->nr_paged,
					  .nr_records = state->nr_records };
	uint64_t state_offset;
	int err = 0;

	walk->nr_lost = state->nr_live;
	walk->bad_offset = 0;
	if (!state->nr_live)
		return 0;
	for (uint32_t first = 0; !err && first < state->nr_pages; first += SCRATCH_PAGES)
		err = walk_pages(image, region, walk, first,
				 kvp_min(state->nr_pages - first, SCRATCH_PAGES));
	state_offset = kvp_disk_state_offset(&image->root, state->region, region->copy);
	if (!err)
		err = walk_page(image, region, walk, region->pages[region->copy], state_offset,
				own);
	if (walk->nr_lost)
		note_bad_page(walk, state_offset);
	return err;
}
