/* io_threads.c - the I/O engine for places that refuse io_uring: blocking calls on threads. */
#include <errno.h>
#include <stdlib.h>

#include "base/error.h"
#include "blockstore/io_engine.h"

void kvp_io_perform(struct kvp_io_req *req)
{
	ssize_t result;

	do {
		result = (req->write ? pwritev : preadv)(req->fd, req->iov, req->nr_iov,
							 (off_t)req->offset_bytes);
	} while (!kvp_io_advance(req, result < 0 ? -errno : result));
}

void *kvp_io_serve(void *io)
{
	struct kvp_io_req *req;
	bool closing;

	while ((req = kvp_io_next(io, KVP_IO_BOTH_DIRECTIONS, true, &closing)))
		kvp_io_perform(req);
	return NULL;
}

static void destroy(struct kvp_io *io)
{
	free(io);
}

int kvp_io_open_threads(struct kvp_io **out)
{
	static const struct kvp_io_ops ops = { .destroy = destroy };
	struct kvp_io *io = calloc(1, sizeof(*io));
	int err = 0;

	if (!io)
		return kvp_fail(-ENOMEM, "out of memory for the I/O engine");
	kvp_io_init(io, &ops);
	while (!err && io->nr_threads < KVP_IO_MAX_THREADS)
		err = kvp_io_add_thread(io, kvp_io_serve);
	if (!io->nr_threads) {
		kvp_io_close(io);
		return err;
	}
	*out = io;
	return 0;
}
