/* swap.c - a private file of checksummed pages. */
#include "blockstore/swap.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "blockstore/checksum.h"
#include "blockstore/file.h"

#define MIN_UNIT_BYTES 512

int kvp_engine_parse(const char *name, enum kvp_engine_choice *out)
{
	if (!name || !strcmp(name, "auto"))
		*out = KVP_ENGINE_AUTO;
	else if (!strcmp(name, "io_uring"))
		*out = KVP_ENGINE_URING;
	else if (!strcmp(name, "threads"))
		*out = KVP_ENGINE_THREADS;
	else
		return kvp_fail(-EINVAL,
				"unknown I/O engine \"%.64s\"; choose auto, io_uring or threads",
				name);
	return 0;
}

static int start_engine(struct kvp_swap *swap, enum kvp_engine_choice engine)
{
	if (engine == KVP_ENGINE_URING)
		return kvp_io_open_uring(&swap->io);
	/* Buffered I/O blocks, so io_uring would only hand it to threads of its own. */
	if (engine == KVP_ENGINE_AUTO && swap->direct) {
		if (!kvp_io_open_uring(&swap->io))
			return 0;
		snprintf(swap->fallback, sizeof(swap->fallback),
			 "%.400s; swap uses threads instead", kvp_error_message());
	}
	return kvp_io_open_threads(&swap->io);
}

int kvp_swap_open(const char *dir, uint64_t limit_bytes, enum kvp_engine_choice engine,
		  struct kvp_swap **out)
{
	struct kvp_swap *swap = calloc(1, sizeof(*swap));
	uint32_t align_bytes = 0;
	struct statvfs space;
	int err;

	if (!swap)
		return kvp_fail(-ENOMEM, "out of memory for swap");
	err = kvp_file_open_private(dir, &swap->fd);
	if (err)
		goto free_swap;

	swap->direct = !kvp_file_go_direct(swap->fd, &align_bytes);
	if (!swap->direct)
		snprintf(swap->fallback, sizeof(swap->fallback),
			 "%.400s; swap goes through the page cache%s", kvp_error_message(),
			 engine == KVP_ENGINE_URING ? "" : ", on threads");
	swap->unit_bytes = kvp_max(align_bytes, MIN_UNIT_BYTES);
	swap->limit_bytes = limit_bytes ? limit_bytes : UINT64_MAX;
	/* File systems that cannot tell report no blocks at all. */
	if (!limit_bytes && !fstatvfs(swap->fd, &space) && space.f_blocks)
		swap->limit_bytes = (uint64_t)space.f_bavail * space.f_frsize / 10 * 9;

	err = start_engine(swap, engine);
	if (err)
		goto close_file;
	*out = swap;
	return 0;

close_file:
	close(swap->fd);
free_swap:
	free(swap);
	return err;
}

void kvp_swap_close(struct kvp_swap *swap)
{
	kvp_io_close(swap->io);
	close(swap->fd);
	free(swap);
}

int kvp_swap_extend(struct kvp_swap *swap, uint64_t from_bytes, uint64_t to_bytes)
{
	struct rlimit limit;
	int err;

	/* Passing this limit would raise SIGXFSZ in the host's thread. */
	if (!getrlimit(RLIMIT_FSIZE, &limit) && to_bytes > limit.rlim_cur)
		return kvp_fail(-ENOSPC, "swap cannot grow to %s: the file size limit is %s",
				kvp_size_format(to_bytes).text,
				kvp_size_format(limit.rlim_cur).text);
	do {
		err = fallocate(swap->fd, 0, (off_t)from_bytes, (off_t)(to_bytes - from_bytes)) ?
			      -errno :
			      0;
	} while (err == -EINTR);
	/* Without preallocation, a full disk shows when a write fails. */
	if (err == -EOPNOTSUPP)
		err = ftruncate(swap->fd, (off_t)to_bytes) ? -errno : 0;
	if (!err)
		return 0;
	kvp_error_set("swap cannot grow to %s: %s", kvp_size_format(to_bytes).text,
		      kvp_strerror(err));
	/* A failed fallocate() keeps what it got, which would leave the disk full for others. */
	while (ftruncate(swap->fd, (off_t)from_bytes) && errno == EINTR)
		;
	return -ENOSPC;
}

/* Pages stay as they are until done(), so those of a write are summed while the disk goes on. */
static void finish_cluster(struct kvp_io_req *req, int err)
{
	struct kvp_cluster *cluster = container_of(req, struct kvp_cluster, req);
	uint64_t damaged = 0;

	for (uint32_t i = 0; !err && i < cluster->nr_pages; i++) {
		uint64_t checksum = kvp_checksum(cluster->buffers[i], cluster->page_bytes);

		if (cluster->write)
			cluster->checksums[i] = checksum;
		else if (checksum != cluster->checksums[i])
			damaged |= UINT64_C(1) << i;
	}
	cluster->done(cluster, err, damaged);
}

void kvp_swap_submit(struct kvp_swap *swap, struct kvp_cluster *cluster)
{
	struct iovec *last = cluster->iov;

	*last = (struct iovec){ cluster->buffers[0], cluster->page_bytes };
	for (uint32_t i = 1; i < cluster->nr_pages; i++) {
		if (cluster->buffers[i] == (char *)last->iov_base + last->iov_len)
			last->iov_len += cluster->page_bytes;
		else
			*++last = (struct iovec){ cluster->buffers[i], cluster->page_bytes };
	}
	cluster->req = (struct kvp_io_req){
		.fd = swap->fd,
		.write = cluster->write,
		.offset_bytes = cluster->first_unit * swap->unit_bytes,
		.iov = cluster->iov,
		.nr_iov = (int)(last - cluster->iov) + 1,
		.done = finish_cluster,
	};
	kvp_io_submit(swap->io, &cluster->req);
}
