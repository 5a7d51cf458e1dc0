/*
 * io_uring.c - the io_uring engine.
 *
 * One long-lived thread sets the ring up and owns it. A request can fail when
 * the thread that submitted it exits, and closing a ring interrupts a system call
 * in every thread that has used it. Others queue requests and ring an eventfd.
 * At most MAX_REQUESTS and one poll are outstanding, so neither side of the
 * ring can overflow.
 *
 * Callbacks take time, as they check what was read. So the device is given its
 * next requests as soon as others have ended, and before those are handed back.
 * There are next ones only if it was not given everything at once: a virtual
 * disk reports nothing until its whole queue is done.
 */
#include <errno.h>
#include <liburing.h>
#include <poll.h>
#include <semaphore.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/error.h"
#include "blockstore/io_engine.h"

#define MAX_REQUESTS 127
#define MAX_FLYING 64
/* In each direction. Beyond it, the device is given no more than is left waiting. */
#define AMPLE_FLYING_BYTES (4 * MIB)
/* The device starts on these while the next are staged. */
#define SUBMIT_BATCH 4
#define RETRY_DELAY_US 200

struct outcome {
	struct kvp_io_req *req;
	int result;
};

struct uring {
	struct kvp_io io;
	int doorbell_fd;
	sem_t set_up;
	int setup_err;

	/* The owner thread's. */
	struct io_uring ring;
	struct kvp_io_req doorbell; /* stands for the poll on doorbell_fd */
	struct kvp_list unsubmitted; /* in the order of their entries */
	unsigned int nr_flying; /* unsubmitted or in flight, without the poll */
	uint64_t flying_bytes[2]; /* of reads and of writes */
	struct outcome landed[MAX_REQUESTS]; /* a circular queue, of those to be handed back */
	unsigned int first_landed, nr_landed;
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
	uring->nr_flying += req != &uring->doorbell;
	uring->flying_bytes[req->write] += kvp_io_bytes_left(req);
}

static void land(struct uring *uring, struct kvp_io_req *req, int result)
{
	eventfd_t nr_rings;

	if (req == &uring->doorbell) {
		eventfd_read(uring->doorbell_fd, &nr_rings);
		if (uring->io.uses_ring)
			stage(uring, req);
		return;
	}
	uring->nr_flying--;
	uring->flying_bytes[req->write] -= kvp_io_bytes_left(req);
	uring->landed[(uring->first_landed + uring->nr_landed++) % MAX_REQUESTS] =
		(struct outcome){ req, result };
}

static void reap(struct uring *uring)
{
	struct io_uring_cqe *cqe;

	while (!io_uring_peek_cqe(&uring->ring, &cqe)) {
		struct kvp_io_req *req = io_uring_cqe_get_data(cqe);
		int result = cqe->res;

		io_uring_cqe_seen(&uring->ring, cqe);
		land(uring, req, result);
	}
}

/* Completes the request that landed first, or has it go on. */
static void hand_back(struct uring *uring)
{
	struct outcome outcome = uring->landed[uring->first_landed];

	uring->first_landed = (uring->first_landed + 1) % MAX_REQUESTS;
	uring->nr_landed--;
	/* The kernel cancels what needs a worker of its own when it cannot start a thread. */
	if (outcome.result != -ECANCELED && kvp_io_advance(outcome.req, outcome.result))
		return;
	if (outcome.result != -ECANCELED && uring->io.uses_ring)
		stage(uring, outcome.req);
	else
		kvp_io_perform(outcome.req);
}

static unsigned int open_directions(const struct uring *uring)
{
	unsigned int directions = 0;

	if (uring->nr_flying >= MAX_FLYING || uring->nr_flying + uring->nr_landed == MAX_REQUESTS)
		return 0;
	for (unsigned int write = 0; write < 2; write++)
		if (uring->flying_bytes[write] <
		    kvp_max(AMPLE_FLYING_BYTES, uring->io.waiting_bytes[write]))
			directions |= KVP_IO_DIRECTION(write);
	return directions;
}

/* Returns whether more may be waiting for which there is room. */
static bool stage_batch(struct uring *uring, bool *closing)
{
	for (int i = 0; i < SUBMIT_BATCH; i++) {
		struct kvp_io_req *req =
			kvp_io_next(&uring->io, open_directions(uring), false, closing);

		if (!req)
			return false;
		stage(uring, req);
	}
	return true;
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

/*
 * The kernel no longer lets us enter the ring, as under a seccomp filter that
 * came later. Requests in flight still complete, and own their buffers until then.
 */
static void abandon_ring(struct uring *uring)
{
	uring->io.uses_ring = false;
	kvp_list_for_each_safe(at, &uring->unsubmitted) {
		kvp_list_remove(at);
		land(uring, container_of(at, struct kvp_io_req, link), -ECANCELED);
	}
	while (uring->nr_flying || uring->nr_landed) {
		if (uring->nr_landed)
			hand_back(uring);
		else
			usleep(RETRY_DELAY_US);
		reap(uring);
	}
	kvp_io_serve(&uring->io);
}

/* Until the engine closes. Returns false if the ring stops working before that. */
static bool run_ring(struct uring *uring)
{
	stage(uring, &uring->doorbell);
	for (;;) {
		bool closing, has_more = stage_batch(uring, &closing);
		bool rests = !has_more && !uring->nr_landed;

		if (rests && closing && !uring->nr_flying)
			return true;
		if (!enter(uring, rests))
			return false;
		/* The next turn looks at the queue anyway. */
		uring->io.awaited_directions = 0;
		if (!has_more && uring->nr_landed)
			hand_back(uring);
		reap(uring);
	}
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

static void *own_ring(void *io)
{
	struct uring *uring = container_of(io, struct uring, io);
	int err = io_uring_queue_init(MAX_REQUESTS + 1, &uring->ring, 0);

	uring->setup_err = err ? err : try_ring(&uring->ring);
	uring->io.uses_ring = !uring->setup_err;
	sem_post(&uring->set_up);
	if (uring->io.uses_ring && !run_ring(uring))
		abandon_ring(uring);
	if (!err)
		io_uring_queue_exit(&uring->ring);
	return NULL;
}

static void wake(struct kvp_io *io)
{
	eventfd_write(container_of(io, struct uring, io)->doorbell_fd, 1);
}

static void destroy(struct kvp_io *io)
{
	struct uring *uring = container_of(io, struct uring, io);

	sem_destroy(&uring->set_up);
	close(uring->doorbell_fd);
	free(uring);
}

static int unavailable(int err)
{
	return kvp_fail(err, "io_uring is unavailable: %s", kvp_strerror(err));
}

int kvp_io_open_uring(struct kvp_io **out)
{
	static const struct kvp_io_ops ops = { .wake = wake, .destroy = destroy };
	struct uring *uring = calloc(1, sizeof(*uring));
	int err;

	if (!uring)
		return kvp_fail(-ENOMEM, "out of memory for the I/O engine");
	uring->doorbell_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
	if (uring->doorbell_fd < 0) {
		err = -errno;
		free(uring);
		return unavailable(err);
	}
	sem_init(&uring->set_up, 0, 0);
	kvp_list_init(&uring->unsubmitted);
	kvp_io_init(&uring->io, &ops);
	err = kvp_io_add_thread(&uring->io, own_ring);
	while (!err && sem_wait(&uring->set_up))
		;
	if (!err && uring->setup_err)
		err = unavailable(uring->setup_err);
	if (err)
		kvp_io_close(&uring->io);
	else
		*out = &uring->io;
	return err;
}
