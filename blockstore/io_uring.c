/*
 * io_uring.c - the io_uring engine.
 *
 * One long-lived thread owns the ring, because a request can fail when the
 * thread that submitted it exits. Others queue requests and ring an eventfd.
 * At most DEPTH requests and one poll are outstanding, so neither side of the
 * ring can overflow.
 */
#include <errno.h>
#include <liburing.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/error.h"
#include "blockstore/io_engine.h"

#define DEPTH 63
/* Preparing takes time, so the device is handed work before the whole queue is drained. */
#define SUBMIT_BATCH 4
#define RETRY_DELAY_US 200

struct uring {
	struct kvp_io io;
	int doorbell_fd;

	/* The owner thread's. */
	struct io_uring ring;
	struct kvp_io_req doorbell; /* stands for the poll on doorbell_fd */
	struct kvp_list unsubmitted; /* in the order of their entries */
	unsigned int nr_requests; /* unsubmitted or in flight, without the poll */
};

static void stage(struct uring *uring, struct kvp_io_req *req)
{
	struct io_uring_sqe *sqe = io_uring_get_sqe(&uring->ring);

	if (req == &uring->doorbell)
		io_uring_prep_poll_add(sqe, uring->doorbell_fd, POLLIN);
	else if (req->write)
		io_uring_prep_writev(sqe, req->fd, req->iov, req->nr_iov, req->offset_bytes);
	else
		io_uring_prep_readv(sqe, req->fd, req->iov, req->nr_iov, req->offset_bytes);
	io_uring_sqe_set_data(sqe, req);
	kvp_list_add_tail(&uring->unsubmitted, &req->link);
}

/* Returns false if the ring has stopped working. */
static bool enter(struct uring *uring, bool wait)
{
	int result = io_uring_submit_and_wait(&uring->ring, wait);

	for (int i = 0; i < result; i++)
		kvp_list_remove(uring->unsubmitted.next);
	if (result == -EAGAIN || result == -EBUSY)
		usleep(RETRY_DELAY_US);
	else if (result < 0 && result != -EINTR)
		return false;
	return true;
}

static void reap(struct uring *uring)
{
	struct io_uring_cqe *cqe;

	/* Only a few, if more are waiting: their callbacks queue work for the device. */
	for (int i = 0; i < SUBMIT_BATCH && !io_uring_peek_cqe(&uring->ring, &cqe); i++) {
		struct kvp_io_req *req = io_uring_cqe_get_data(cqe);
		int result = cqe->res;
		eventfd_t nr_rings;

		io_uring_cqe_seen(&uring->ring, cqe);
		if (req == &uring->doorbell) {
			eventfd_read(uring->doorbell_fd, &nr_rings);
			if (uring->io.uses_ring)
				stage(uring, req);
		} else if (kvp_io_advance(req, result)) {
			uring->nr_requests--;
		} else if (uring->io.uses_ring) {
			stage(uring, req);
		} else {
			kvp_io_perform(req);
			uring->nr_requests--;
		}
	}
}

/*
 * The kernel no longer lets us enter the ring, as under a seccomp filter that
 * came later. Requests in flight still complete, and own their buffers until then.
 */
static void *abandon_ring(struct uring *uring)
{
	uring->io.uses_ring = false;
	kvp_list_for_each_safe(at, &uring->unsubmitted) {
		struct kvp_io_req *req = container_of(at, struct kvp_io_req, link);

		kvp_list_remove(at);
		if (req != &uring->doorbell) {
			kvp_io_perform(req);
			uring->nr_requests--;
		}
	}
	while (uring->nr_requests) {
		usleep(RETRY_DELAY_US);
		reap(uring);
	}
	return kvp_io_serve(&uring->io);
}

static void *own_ring(void *io)
{
	struct uring *uring = container_of(io, struct uring, io);

	stage(uring, &uring->doorbell);
	for (;;) {
		unsigned int nr_staged = 0;
		bool closing = false;

		for (; nr_staged < SUBMIT_BATCH && uring->nr_requests < DEPTH; nr_staged++) {
			struct kvp_io_req *req = kvp_io_next(io, false, &closing);

			if (!req)
				break;
			stage(uring, req);
			uring->nr_requests++;
		}
		if (closing && !uring->nr_requests)
			return NULL;
		if (!enter(uring, nr_staged < SUBMIT_BATCH))
			return abandon_ring(uring);
		uring->io.wants_wake = false;
		reap(uring);
	}
}

static void wake(struct kvp_io *io)
{
	eventfd_write(container_of(io, struct uring, io)->doorbell_fd, 1);
}

static void destroy(struct kvp_io *io)
{
	struct uring *uring = container_of(io, struct uring, io);

	io_uring_queue_exit(&uring->ring);
	close(uring->doorbell_fd);
	free(uring);
}

/* A sandbox may allow a ring to be set up and still refuse its use. */
static int try_ring(struct io_uring *ring)
{
	struct io_uring_cqe *cqe;
	int err;

	/* Kernels that have this feature have every opcode that we use. */
	if (!(ring->features & IORING_FEAT_NODROP))
		return -ENOTSUP;
	io_uring_prep_nop(io_uring_get_sqe(ring));
	err = io_uring_submit(ring);
	if (err < 0)
		return err;
	do {
		err = io_uring_wait_cqe(ring, &cqe);
	} while (err == -EINTR);
	if (err)
		return err;
	err = cqe->res;
	io_uring_cqe_seen(ring, cqe);
	return err ? err : io_uring_ring_dontfork(ring);
}

int kvp_io_open_uring(struct kvp_io **out)
{
	static const struct kvp_io_ops ops = { .wake = wake, .destroy = destroy };
	struct uring *uring = calloc(1, sizeof(*uring));
	int err;

	if (!uring)
		return kvp_fail(-ENOMEM, "out of memory for the I/O engine");
	err = io_uring_queue_init(DEPTH + 1, &uring->ring, 0);
	if (err)
		goto free_uring;
	err = try_ring(&uring->ring);
	if (err)
		goto exit_ring;
	uring->doorbell_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
	if (uring->doorbell_fd < 0) {
		err = -errno;
		goto exit_ring;
	}
	kvp_list_init(&uring->unsubmitted);
	kvp_io_init(&uring->io, &ops);
	uring->io.uses_ring = true;
	err = kvp_io_add_thread(&uring->io, own_ring);
	if (err)
		kvp_io_close(&uring->io);
	else
		*out = &uring->io;
	return err;

exit_ring:
	io_uring_queue_exit(&uring->ring);
free_uring:
	free(uring);
	return kvp_fail(err, "io_uring is unavailable: %s", kvp_strerror(err));
}
