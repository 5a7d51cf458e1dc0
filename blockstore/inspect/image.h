/*
 * image.h - a store's file as it lies on the disk, without a store running on it.
 *
 * Unlike kvp_store_open(), opening an image creates, heals, resizes and evicts nothing.
 */
#ifndef KVP_BLOCKSTORE_INSPECT_IMAGE_H
#define KVP_BLOCKSTORE_INSPECT_IMAGE_H

#include <limits.h>

#include "blockstore/store/format.h"

enum kvp_image_access {
	KVP_IMAGE_PEEK, /* keeps nobody out, and may be changing */
	KVP_IMAGE_READ, /* keeps writers out */
	KVP_IMAGE_WRITE,
};

enum kvp_image_condition {
	KVP_IMAGE_ROOTED,
	KVP_IMAGE_EMPTY, /* it has no root yet */
	KVP_IMAGE_ROOTLESS, /* it is ours, but neither root is sound */
};

struct kvp_image {
	char path[PATH_MAX];
	int fd;
	enum kvp_image_access access;
	bool in_use; /* only when peeking */
	uint64_t file_bytes;
	uint64_t allocated_bytes;
	enum kvp_image_condition condition;

	/* The rest is 0 unless it is rooted. */
	struct kvp_disk_root root;
	unsigned int root_copy;
	uint32_t nr_regions;

	/* Aligned for direct I/O. */
	char *roots, *states; /* two pages each */
	char *scratch;
};

/* The two states of a region. The pages are the image's, until it reads another's. */
struct kvp_image_region {
	char *pages[2];
	int copy; /* that counts. -1: neither, and @state is 0 but for the region's number */
	struct kvp_disk_state state;
};

struct kvp_image_walk {
	/*
	 * Hears of each live record that is not invalidated. Its @number is that of its
	 * live bit; the state's own records are numbered on from state.nr_paged.
	 */
	int (*visit)(void *context, const struct kvp_image_region *region, uint32_t number,
		     const struct kvp_disk_record *record);
	void *context;
	/* Set by the walk: live records that cannot be read, and the first bad page. */
	uint32_t nr_lost;
	uint64_t bad_offset;
};

/*
 * @path is the file or its folder. -ENOENT if there is none, -EEXIST if it is something
 * else, -ENOTSUP if it is too new, -EBUSY if it is in use and @access is more than a peek.
 */
int kvp_image_open(const char *path, enum kvp_image_access access, struct kvp_image *image);
void kvp_image_close(struct kvp_image *image);

/* Whole pages. Past the file's end they read as zeros. Sets no message. */
int kvp_image_read(const struct kvp_image *image, uint64_t offset, void *pages, size_t len_bytes);

int kvp_image_write_page(struct kvp_image *image, uint64_t offset, const void *page);
int kvp_image_truncate(struct kvp_image *image, uint64_t len_bytes);
/* Also brings the file's sizes up to date. */
int kvp_image_sync(struct kvp_image *image);

/* Here and in a walk, a page that the disk cannot read is a damaged page. */
void kvp_image_read_states(struct kvp_image *image, uint32_t index, struct kvp_image_region *out);

/* Stops at the first error of visit(), and returns it. */
int kvp_image_walk(struct kvp_image *image, const struct kvp_image_region *region,
		   struct kvp_image_walk *walk);

#endif
