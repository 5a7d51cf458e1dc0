/*
 * io.h - asynchronous vectored file I/O, through io_uring or threads.
 *
 * Every request completes exactly once, whole or with an error, on one of the
 * engine's threads. Waiting reads start before waiting writes.
 */
#ifndef KVP_BLOCKSTORE_IO_H
#define KVP_BLOCKSTORE_IO_H

#include <sys/uio.h>

#include "base/list.h"

struct kvp_io;

struct kvp_io_req {
	int fd;
	bool write;
	uint64_t offset_bytes; /* this and the vector are used up as the transfer advances */
	struct iovec *iov;
	int nr_iov;
	/* Hands @req back. May submit more. */
	void (*done)(struct kvp_io_req *req, int err);

	/* The engine's. */
	struct kvp_list link;
	unsigned int nr_retries;
};

/* Returns why io_uring cannot be used here, if it cannot. */
int kvp_io_open_uring(struct kvp_io **out);
int kvp_io_open_threads(struct kvp_io **out);

/* Completes all requests first. */
void kvp_io_close(struct kvp_io *io);

/* "io_uring" or "threads": what serves requests now. */
const char *kvp_io_name(struct kvp_io *io);

/* Never blocks or fails. The engine owns @req and its buffers until done(). */
void kvp_io_submit(struct kvp_io *io, struct kvp_io_req *req);

#endif
