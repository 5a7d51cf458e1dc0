/* io.c - the request queue and the life of a request, for both engines. */
#include <errno.h>

#include "blockstore/io_engine.h"

#define MAX_RETRIES 64

void kvp_io_init(struct kvp_io *io, const struct kvp_io_ops *ops)
{
	io->ops = ops;
	pthread_mutex_init(&io->lock, NULL);
	pthread_cond_init(&io->submitted, NULL);
	kvp_list_init(&io->waiting[false]);
	kvp_list_init(&io->waiting[true]);
}

int kvp_io_add_thread(struct kvp_io *io, void *(*run)(void *io))
{
	int err = kvp_thread_start(&io->threads[io->nr_threads], "kvp-io", run, io);

	if (!err)
		io->nr_threads++;
	return err;
}

void kvp_io_close(struct kvp_io *io)
{
	pthread_mutex_lock(&io->lock);
	io->closing = true;
	pthread_cond_broadcast(&io->submitted);
	pthread_mutex_unlock(&io->lock);
	if (io->ops->wake)
		io->ops->wake(io);
	for (unsigned int i = 0; i < io->nr_threads; i++)
		pthread_join(io->threads[i], NULL);
	pthread_cond_destroy(&io->submitted);
	pthread_mutex_destroy(&io->lock);
	io->ops->destroy(io);
}

const char *kvp_io_name(struct kvp_io *io)
{
	return io->uses_ring ? "io_uring" : "threads";
}

uint64_t kvp_io_bytes_left(const struct kvp_io_req *req)
{
	uint64_t bytes = 0;

	for (int i = 0; i < req->nr_iov; i++)
		bytes += req->iov[i].iov_len;
	return bytes;
}

void kvp_io_submit(struct kvp_io *io, struct kvp_io_req *req)
{
	bool must_wake;

	req->nr_retries = 0;
	pthread_mutex_lock(&io->lock);
	must_wake = io->awaited_directions & KVP_IO_DIRECTION(req->write);
	if (must_wake)
		io->awaited_directions = 0;
	kvp_list_add_tail(&io->waiting[req->write], &req->link);
	io->waiting_bytes[req->write] += kvp_io_bytes_left(req);
	pthread_cond_signal(&io->submitted);
	pthread_mutex_unlock(&io->lock);
	if (must_wake && io->ops->wake)
		io->ops->wake(io);
}

static struct kvp_io_req *first_locked(struct kvp_io *io, unsigned int directions)
{
	for (unsigned int write = 0; write < 2; write++)
		if (directions & KVP_IO_DIRECTION(write) && !kvp_list_empty(&io->waiting[write]))
			return kvp_list_first(&io->waiting[write], struct kvp_io_req, link);
	return NULL;
}

struct kvp_io_req *kvp_io_next(struct kvp_io *io, unsigned int directions, bool wait, bool *closing)
{
	struct kvp_io_req *req;

	pthread_mutex_lock(&io->lock);
	while (wait && !first_locked(io, directions) && !io->closing)
		pthread_cond_wait(&io->submitted, &io->lock);
	req = first_locked(io, directions);
	if (req) {
		kvp_list_remove(&req->link);
		io->waiting_bytes[req->write] -= kvp_io_bytes_left(req);
	}
	io->awaited_directions = req ? 0 : directions;
	*closing = io->closing;
	pthread_mutex_unlock(&io->lock);
	return req;
}

bool kvp_io_advance(struct kvp_io_req *req, int64_t result)
{
	if ((result == -EINTR || result == -EAGAIN) && req->nr_retries++ < MAX_RETRIES)
		return false;
	if (result <= 0) {
		/* No progress: the file ends early, or the device takes no more. */
		req->done(req, result ? (int)result : -EIO);
		return true;
	}
	req->offset_bytes += result;
	for (; req->nr_iov && (size_t)result >= req->iov->iov_len; req->iov++, req->nr_iov--)
		result -= (int64_t)req->iov->iov_len;
	if (!req->nr_iov) {
		req->done(req, 0);
		return true;
	}
	req->iov->iov_base = (char *)req->iov->iov_base + result;
	req->iov->iov_len -= result;
	return false;
}
