/* inject.c - fail the library's Nth allocation or I/O, on whichever thread makes it. */
#include "tests/support/inject.h"

#include <dirent.h>
#include <execinfo.h>
#include <fcntl.h>
#include <liburing.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tests/support/test.h"

#define SAFE_ALIGN_BYTES 4096
#define MAX_CUT_REQUESTS 1024

/* Any stronger order would hide races of the library from TSan. */
#define load(variable) atomic_load_explicit(&(variable), memory_order_relaxed)
#define add(variable, count) atomic_fetch_add_explicit(&(variable), count, memory_order_relaxed)

static _Atomic enum fault armed;
static _Atomic int64_t chances_left, nr_blocks, mapped_bytes, nr_threads;
static atomic_bool is_lasting, is_paused, has_struck;
static _Atomic int zeros_fd = -1;
static _Thread_local void (*nap_hook)(void *arg);
static _Thread_local void *nap_arg;

void inject_start(enum fault fault, uint32_t nth, bool lasts)
{
	if (zeros_fd < 0)
		zeros_fd = open("/dev/zero", O_RDONLY | O_CLOEXEC);
	require(zeros_fd >= 0);
	chances_left = nth;
	is_lasting = lasts;
	is_paused = has_struck = false;
	armed = fault;
}

void inject_stop(void)
{
	armed = FAULT_NONE;
}

void inject_pause(bool paused)
{
	atomic_store_explicit(&is_paused, paused, memory_order_relaxed);
}

bool inject_has_struck(void)
{
	return has_struck;
}

bool inject_strikes(enum fault fault)
{
	void *callers[32];
	int64_t left;

	if (load(armed) != fault || load(is_paused))
		return false;
	left = add(chances_left, -1) - 1;
	if (left > 0 || (left && !load(is_lasting)))
		return false;
	has_struck = true;
	if (!left && getenv("KVP_TEST_NTH"))
		backtrace_symbols_fd(callers, backtrace(callers, ARRAY_SIZE(callers)),
				     STDERR_FILENO);
	return true;
}

void inject_into_naps(void (*hook)(void *arg), void *arg)
{
	nap_hook = hook;
	nap_arg = arg;
}

struct holdings inject_holdings(void)
{
	struct holdings held = { nr_blocks, mapped_bytes, nr_threads, -(zeros_fd >= 0) };
	DIR *descriptors = opendir("/proc/self/fd");

	require(descriptors);
	while (readdir(descriptors))
		held.nr_descriptors++;
	closedir(descriptors);
	return held;
}

static bool fails(enum fault fault, int error)
{
	if (!inject_strikes(fault))
		return false;
	errno = error;
	return true;
}

/* Declares, and begins to define, what the library calls in place of @name. */
#define INJECTED(type, name, ...) \
	type injected_##name(__VA_ARGS__); \
	type injected_##name(__VA_ARGS__)

static void *counted(void *block)
{
	add(nr_blocks, block != NULL);
	return block;
}

#define allocated(call) (fails(FAULT_RESOURCE, ENOMEM) ? NULL : counted(call))

INJECTED(void *, malloc, size_t size)
{
	return allocated(malloc(size));
}

INJECTED(void *, calloc, size_t count, size_t size)
{
	return allocated(calloc(count, size));
}

INJECTED(void *, aligned_alloc, size_t alignment, size_t size)
{
	return allocated(aligned_alloc(alignment, size));
}

INJECTED(char *, strdup, const char *text)
{
	return allocated(strdup(text));
}

INJECTED(char *, strndup, const char *text, size_t len)
{
	return allocated(strndup(text, len));
}

INJECTED(char *, realpath, const char *path, char *room)
{
	return room ? realpath(path, room) : allocated(realpath(path, NULL));
}

INJECTED(void *, reallocarray, void *block, size_t count, size_t size)
{
	if (!block)
		return allocated(reallocarray(NULL, count, size));
	return fails(FAULT_RESOURCE, ENOMEM) ? NULL : reallocarray(block, count, size);
}

INJECTED(void *, realloc, void *block, size_t size)
{
	return injected_reallocarray(block, 1, size);
}

INJECTED(void, free, void *block)
{
	add(nr_blocks, -(block != NULL));
	free(block);
}

static int64_t in_pages(size_t len_bytes)
{
	return (int64_t)kvp_round_up(len_bytes, getpagesize());
}

INJECTED(void *, mmap, void *at, size_t len_bytes, int protection, int flags, int fd, off_t offset)
{
	void *base = fails(FAULT_RESOURCE, ENOMEM) ?
			     MAP_FAILED :
			     mmap(at, len_bytes, protection, flags, fd, offset);

	add(mapped_bytes, base == MAP_FAILED || (flags & MAP_FIXED) ? 0 : in_pages(len_bytes));
	return base;
}

INJECTED(void *, mremap, void *old, size_t old_bytes, size_t new_bytes, int flags, ...)
{
	void *base = fails(FAULT_RESOURCE, ENOMEM) ? MAP_FAILED :
						     mremap(old, old_bytes, new_bytes, flags);

	add(mapped_bytes, base == MAP_FAILED ? 0 : in_pages(new_bytes) - in_pages(old_bytes));
	return base;
}

INJECTED(int, munmap, void *base, size_t len_bytes)
{
	int result = munmap(base, len_bytes);

	add(mapped_bytes, result ? 0 : -in_pages(len_bytes));
	return result;
}

INJECTED(int, pthread_create, pthread_t *thread, const pthread_attr_t *attributes,
	 void *(*run)(void *), void *arg)
{
	int error = inject_strikes(FAULT_RESOURCE) ? EAGAIN :
						     pthread_create(thread, attributes, run, arg);

	add(nr_threads, !error);
	return error;
}

INJECTED(int, pthread_join, pthread_t thread, void **result)
{
	add(nr_threads, -1);
	return pthread_join(thread, result);
}

INJECTED(int, nanosleep, const struct timespec *time, struct timespec *left)
{
	if (nap_hook)
		nap_hook(nap_arg);
	return nanosleep(time, left);
}

INJECTED(int, open, const char *path, int flags, ...)
{
	bool creates = (flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE;
	mode_t mode;
	va_list args;

	va_start(args, flags);
	mode = creates ? va_arg(args, mode_t) : 0;
	va_end(args);
	return fails(FAULT_RESOURCE, EMFILE) ? -1 : open(path, flags, mode);
}

INJECTED(int, eventfd, unsigned int count, int flags)
{
	return fails(FAULT_RESOURCE, EMFILE) ? -1 : eventfd(count, flags);
}

INJECTED(int, io_uring_queue_init, unsigned int depth, struct io_uring *ring, unsigned int flags)
{
	return inject_strikes(FAULT_RESOURCE) ? -ENOMEM : io_uring_queue_init(depth, ring, flags);
}

INJECTED(int, fallocate, int fd, int mode, off_t offset, off_t len_bytes)
{
	return fails(FAULT_IO, ENOSPC) ? -1 : fallocate(fd, mode, offset, len_bytes);
}

INJECTED(int, ftruncate, int fd, off_t len_bytes)
{
	return fails(FAULT_IO, EIO) ? -1 : ftruncate(fd, len_bytes);
}

INJECTED(int, fsync, int fd)
{
	return fails(FAULT_IO, EIO) ? -1 : fsync(fd);
}

INJECTED(int, fdatasync, int fd)
{
	return fails(FAULT_IO, EIO) ? -1 : fdatasync(fd);
}

struct transfer {
	int fd; /* -1 if it is to fail */
	const struct iovec *iov;
	int nr_iov;
};

/* About half of the first buffer, as direct I/O allows. */
static size_t cut_length(const struct transfer *transfer)
{
	size_t align_bytes = SAFE_ALIGN_BYTES;
#ifdef STATX_DIOALIGN
	struct statx info;

	if (!statx(transfer->fd, "", AT_EMPTY_PATH, STATX_DIOALIGN, &info) &&
	    (info.stx_mask & STATX_DIOALIGN) && info.stx_dio_offset_align)
		align_bytes = kvp_max(info.stx_dio_mem_align, info.stx_dio_offset_align);
#endif
	return kvp_min(kvp_round_up((transfer->iov->iov_len + 1) / 2, align_bytes),
		       transfer->iov->iov_len);
}

/* A transfer that is cut gets @cut as its vector. One that is too short for that stays whole. */
static struct transfer meddle(struct transfer transfer, bool writes, struct iovec *cut)
{
	if (inject_strikes(FAULT_IO)) {
		transfer.fd = -1;
	} else if (!writes && inject_strikes(FAULT_ZEROS)) {
		transfer.fd = zeros_fd;
	} else if (inject_strikes(FAULT_SHORT)) {
		*cut = (struct iovec){ transfer.iov->iov_base, cut_length(&transfer) };
		transfer = (struct transfer){ transfer.fd, cut, 1 };
	}
	return transfer;
}

static ssize_t perform(struct transfer transfer, bool writes, off_t offset)
{
	struct iovec cut;

	transfer = meddle(transfer, writes, &cut);
	if (transfer.fd >= 0)
		return (writes ? pwritev : preadv)(transfer.fd, transfer.iov, transfer.nr_iov,
						   offset);
	errno = EIO;
	return -1;
}

INJECTED(ssize_t, preadv, int fd, const struct iovec *iov, int nr_iov, off_t offset)
{
	return perform((struct transfer){ fd, iov, nr_iov }, false, offset);
}

INJECTED(ssize_t, pwritev, int fd, const struct iovec *iov, int nr_iov, off_t offset)
{
	return perform((struct transfer){ fd, iov, nr_iov }, true, offset);
}

INJECTED(ssize_t, pread, int fd, void *data, size_t len_bytes, off_t offset)
{
	return injected_preadv(fd, &(struct iovec){ data, len_bytes }, 1, offset);
}

INJECTED(ssize_t, pwrite, int fd, const void *data, size_t len_bytes, off_t offset)
{
	return injected_pwritev(fd, &(struct iovec){ (void *)data, len_bytes }, 1, offset);
}

/* The kernel then fails, cuts or zeroes the request itself. Its error is EBADF. */
static void meddle_with_ring(struct io_uring *ring)
{
	static struct iovec cuts[MAX_CUT_REQUESTS];
	static _Atomic uint32_t nr_cuts;

	for (unsigned int at = ring->sq.sqe_head; load(armed) && at != ring->sq.sqe_tail; at++) {
		struct io_uring_sqe *sqe = &ring->sq.sqes[at & ring->sq.ring_mask];
		// NOLINTNEXTLINE(performance-no-int-to-ptr)
		struct transfer transfer = { sqe->fd, (struct iovec *)sqe->addr, (int)sqe->len };

		if (sqe->opcode != IORING_OP_READV && sqe->opcode != IORING_OP_WRITEV)
			continue;
		transfer = meddle(transfer, sqe->opcode == IORING_OP_WRITEV,
				  &cuts[add(nr_cuts, 1) % MAX_CUT_REQUESTS]);
		sqe->fd = transfer.fd;
		sqe->addr = (uintptr_t)transfer.iov;
		sqe->len = transfer.nr_iov;
	}
}

INJECTED(int, io_uring_submit, struct io_uring *ring)
{
	meddle_with_ring(ring);
	return io_uring_submit(ring);
}

INJECTED(int, io_uring_submit_and_wait, struct io_uring *ring, unsigned int nr_awaited)
{
	meddle_with_ring(ring);
	return io_uring_submit_and_wait(ring, nr_awaited);
}
