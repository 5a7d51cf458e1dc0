/* stall.c - keep a pager's I/O engine busy, so that its disk seems to hang. */
#include "tests/blocks/stall.h"

#include <fcntl.h>
#include <semaphore.h>
#include <unistd.h>

#include "pager/pager.h"
#include "tests/support/test.h"

/* More than any engine has threads. They are reads, which start first. */
#define NR_PLUGS 16

struct plug {
	struct kvp_io_req req;
	struct iovec iov;
	char byte;
	struct stall *stall;
};

struct stall {
	struct plug plugs[NR_PLUGS];
	sem_t held;
	sem_t pulled;
	sem_t ended;
	int fd;
};

static void hold(struct kvp_io_req *req, int err)
{
	struct stall *stall = container_of(req, struct plug, req)->stall;

	require(!err && !sem_post(&stall->held) && !sem_wait(&stall->pulled));
	sem_post(&stall->ended);
}

struct stall *stall_begin(struct kvp_pager *pager)
{
	struct stall *stall = test_alloc(0, sizeof(*stall));

	stall->fd = open("/proc/self/exe", O_RDONLY);
	require(stall->fd >= 0 && !sem_init(&stall->held, 0, 0) &&
		!sem_init(&stall->pulled, 0, 0) && !sem_init(&stall->ended, 0, 0));
	for (struct plug *plug = stall->plugs; plug < stall->plugs + NR_PLUGS; plug++) {
		plug->stall = stall;
		plug->iov = (struct iovec){ &plug->byte, 1 };
		plug->req = (struct kvp_io_req){
			.fd = stall->fd, .iov = &plug->iov, .nr_iov = 1, .done = hold
		};
		kvp_io_submit(pager->swap->io, &plug->req);
	}
	require(!sem_wait(&stall->held));
	return stall;
}

void stall_end(struct stall *stall)
{
	for (int i = 0; i < NR_PLUGS; i++)
		sem_post(&stall->pulled);
	for (int i = 0; i < NR_PLUGS; i++)
		require(!sem_wait(&stall->ended));
	close(stall->fd);
	free(stall);
}
