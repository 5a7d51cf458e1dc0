/* swap.c - the swap file on both I/O engines, and where the system refuses the better one. */
#include "blockstore/swap.h"

#include <fcntl.h>
#include <limits.h>
#include <semaphore.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "blockstore/io_engine.h"
#include "tests/support/sandbox.h"
#include "tests/support/test.h"

#define PAGE_BYTES 4096
#define NR_PAGES 6
#define NOBODY 65534
#define RELAY_READS 16

struct job {
	struct kvp_cluster cluster;
	sem_t finished;
	char *pages;
	int err;
	uint64_t damaged;
};

static enum kvp_engine_choice engine = KVP_ENGINE_AUTO;

static void use_uring(void)
{
	engine = KVP_ENGINE_URING;
}

static void use_threads(void)
{
	engine = KVP_ENGINE_THREADS;
}

static struct kvp_swap *open_swap(uint32_t nr_jobs)
{
	struct kvp_swap *swap;

	require_ok(kvp_swap_open(test_dir(), 0, engine, &swap));
	require_ok(kvp_swap_extend(swap, 0, (uint64_t)nr_jobs * NR_PAGES * PAGE_BYTES));
	return swap;
}

static void job_done(struct kvp_cluster *cluster, int err, uint64_t damaged)
{
	struct job *job = container_of(cluster, struct job, cluster);

	job->err = err;
	job->damaged = damaged;
	sem_post(&job->finished);
}

static char byte_of(const struct job *job, uint32_t page, uint32_t offset)
{
	return (char)kvp_mix64(job->cluster.first_unit << 32 | page << 16 | offset);
}

/* Some of its buffers are adjacent and some are not. */
static void job_init(struct job *job, const struct kvp_swap *swap, uint32_t index)
{
	static const uint32_t frame_of[NR_PAGES] = { 3, 4, 5, 2, 0, 1 };

	job->pages = aligned_alloc(PAGE_BYTES, NR_PAGES * PAGE_BYTES);
	job->cluster = (struct kvp_cluster){
		.first_unit = (uint64_t)index * NR_PAGES * PAGE_BYTES / swap->unit_bytes,
		.nr_pages = NR_PAGES,
		.page_bytes = PAGE_BYTES,
		.done = job_done,
	};
	sem_init(&job->finished, 0, 0);
	for (uint32_t page = 0; page < NR_PAGES; page++) {
		char *buffer = job->pages + frame_of[page] * PAGE_BYTES;

		job->cluster.buffers[page] = buffer;
		for (uint32_t i = 0; i < PAGE_BYTES; i++)
			buffer[i] = byte_of(job, page, i);
	}
}

static void job_start(struct kvp_swap *swap, struct job *job, bool write)
{
	job->cluster.write = write;
	if (!write)
		memset(job->pages, 0, NR_PAGES * PAGE_BYTES);
	kvp_swap_submit(swap, &job->cluster);
}

static int job_wait(struct job *job)
{
	while (sem_wait(&job->finished))
		;
	return job->err;
}

static int job_run(struct kvp_swap *swap, struct job *job, bool write)
{
	job_start(swap, job, write);
	return job_wait(job);
}

/* More requests at once than a ring holds. @meanwhile runs with the writes in flight. */
static void round_trip(struct kvp_swap *swap, uint32_t nr_jobs, void (*meanwhile)(void))
{
	struct job *jobs = test_alloc(nr_jobs, sizeof(*jobs));

	for (uint32_t i = 0; i < nr_jobs; i++)
		job_init(&jobs[i], swap, i);
	for (uint32_t i = 0; i < nr_jobs; i++)
		job_start(swap, &jobs[i], true);
	if (meanwhile)
		meanwhile();
	for (uint32_t i = 0; i < nr_jobs; i++) {
		require_ok(job_wait(&jobs[i]));
		job_start(swap, &jobs[i], false);
	}
	for (struct job *job = jobs; job < jobs + nr_jobs; job++) {
		require(!job_wait(job) && !job->damaged);
		for (uint32_t i = 0; i < NR_PAGES * PAGE_BYTES; i++)
			require(((char *)job->cluster.buffers[i / PAGE_BYTES])[i % PAGE_BYTES] ==
				byte_of(job, i / PAGE_BYTES, i % PAGE_BYTES));
		free(job->pages);
	}
	free(jobs);
}

START_TEST(test_what_was_written_is_read_back)
{
	struct kvp_swap *swap = open_swap(200);

	ck_assert_str_eq(kvp_io_name(swap->io),
			 engine == KVP_ENGINE_URING ? "io_uring" : "threads");
	require(swap->direct == !!(fcntl(swap->fd, F_GETFL) & O_DIRECT));
	round_trip(swap, 200, NULL);
	kvp_swap_close(swap);
}
END_TEST

START_TEST(test_damage_is_pinned_on_its_page_and_a_lost_write_on_all)
{
	struct kvp_swap *swap = open_swap(2);
	struct job job;

	job_init(&job, swap, 0);
	require_ok(job_run(swap, &job, true));
	sandbox_flip_byte(swap->fd, 4 * PAGE_BYTES + 77);
	require(!job_run(swap, &job, false) && job.damaged == 1 << 4);
	job.cluster.first_unit = NR_PAGES * PAGE_BYTES / swap->unit_bytes;
	require(!job_run(swap, &job, false) && job.damaged == (1 << NR_PAGES) - 1);
	kvp_swap_close(swap);
	free(job.pages);
}
END_TEST

START_TEST(test_a_failed_or_short_transfer_is_an_error)
{
	struct kvp_swap *swap = open_swap(1);
	struct job job;

	job_init(&job, swap, 0);
	require_ok(job_run(swap, &job, true));
	require(!ftruncate(swap->fd, 2 * PAGE_BYTES));
	ck_assert_int_eq(job_run(swap, &job, false), -EIO);
	sandbox_reopen(swap->fd, O_RDONLY);
	ck_assert_int_eq(job_run(swap, &job, true), -EBADF);
	kvp_swap_close(swap);
	free(job.pages);
}
END_TEST

START_TEST(test_closing_completes_what_was_submitted)
{
	struct kvp_swap *swap = open_swap(100);
	struct job *jobs = test_alloc(100, sizeof(*jobs));

	for (uint32_t i = 0; i < 100; i++)
		job_init(&jobs[i], swap, i);
	for (uint32_t i = 0; i < 100; i++)
		job_start(swap, &jobs[i], true);
	kvp_swap_close(swap);
	for (uint32_t i = 0; i < 100; i++) {
		require(!sem_trywait(&jobs[i].finished) && !jobs[i].err);
		free(jobs[i].pages);
	}
	free(jobs);
}
END_TEST

static void note_result(struct kvp_io_req *req, int err)
{
	req->fd = err;
}

START_TEST(test_a_partial_transfer_resumes_where_it_stopped)
{
	char buffer[30];
	struct iovec iov[] = { { buffer + 20, 10 }, { buffer, 20 } };
	struct kvp_io_req req = { .fd = 1, .iov = iov, .nr_iov = 2, .done = note_result };

	require(!kvp_io_advance(&req, -EINTR) && req.offset_bytes == 0);
	require(!kvp_io_advance(&req, 14) && req.offset_bytes == 14 && req.nr_iov == 1);
	require(req.iov->iov_base == buffer + 4 && req.iov->iov_len == 16);
	require(kvp_io_advance(&req, 16) && req.fd == 0);
	while (!kvp_io_advance(&req, -EAGAIN))
		;
	require(req.fd == -EAGAIN);
}
END_TEST

static void require_fallback(const char *cause)
{
	struct kvp_swap *swap = open_swap(20);

	ck_assert_str_eq(kvp_io_name(swap->io), "threads");
	require_msg(strstr(swap->fallback, cause) && strstr(swap->fallback, "threads"), "%s",
		    swap->fallback);
	round_trip(swap, 20, NULL);
	kvp_swap_close(swap);
}

START_TEST(test_without_io_uring_threads_take_over_and_say_so)
{
	struct kvp_swap *swap;

	sandbox_refuse(_i ? __NR_io_uring_enter : __NR_io_uring_setup, EPERM);
	require_fallback("io_uring is unavailable: Operation not permitted");
	require_error(kvp_swap_open(test_dir(), 0, KVP_ENGINE_URING, &swap), -EPERM, "io_uring");
}
END_TEST

START_TEST(test_without_direct_io_threads_take_over_and_say_so)
{
	sandbox_refuse_bits(SYS_fcntl, 2, O_DIRECT, EINVAL);
	require_fallback("refuses O_DIRECT");
}
END_TEST

static void refuse_ring(void)
{
	sandbox_refuse(__NR_io_uring_enter, EPERM);
}

START_TEST(test_a_ring_that_stops_working_loses_no_request)
{
	struct kvp_swap *swap = open_swap(200);

	round_trip(swap, 200, refuse_ring);
	ck_assert_str_eq(kvp_io_name(swap->io), "threads");
	kvp_swap_close(swap);
}
END_TEST

/* A ring is torn down in the background, some tens of milliseconds after it is closed. */
START_TEST(test_closing_a_ring_interrupts_no_call_of_the_hosts)
{
	int fd = epoll_create1(0);
	struct epoll_event event;

	kvp_swap_close(open_swap(1));
	ck_assert_int_eq(epoll_wait(fd, &event, 1, 200), 0);
	close(fd);
}
END_TEST

/* Writes that extend a file go to the kernel's workers, which count as threads of the process. */
START_TEST(test_writes_go_on_when_no_more_threads_may_start)
{
	struct kvp_swap *swap;
	struct rlimit limit;
	uid_t user = getuid();

	require_ok(kvp_swap_open(test_dir(), 0, engine, &swap));
	require(!getrlimit(RLIMIT_NPROC, &limit));
	require(!setrlimit(RLIMIT_NPROC, &(struct rlimit){ 1, limit.rlim_max }));
	/* Root is exempt. */
	require(user || !setresuid(NOBODY, NOBODY, 0));
	round_trip(swap, 5, NULL);
	require(!setresuid(user, user, user) && !setrlimit(RLIMIT_NPROC, &limit));
	kvp_swap_close(swap);
}
END_TEST

struct relay {
	struct kvp_io *io;
	struct kvp_io_req starter, reads[RELAY_READS];
	struct iovec iov[RELAY_READS + 1];
	volatile char *buffers;
	sem_t finished;
};

static struct relay relay;

static void start_relay(struct kvp_io_req *req, int err)
{
	require(req == &relay.starter && !err);
	for (int i = 0; i < RELAY_READS; i++)
		kvp_io_submit(relay.io, &relay.reads[i]);
}

/* The device was given half of the reads at first. This hangs unless it has been given more. */
static void await_later_read(struct kvp_io_req *req, int err)
{
	require(req != &relay.starter && !err);
	while (relay.buffers[RELAY_READS / 2 * MIB])
		usleep(100);
	sem_post(&relay.finished);
}

START_TEST(test_the_device_has_more_work_before_a_request_is_handed_back)
{
	struct kvp_swap *swap = open_swap(MIB / (NR_PAGES * PAGE_BYTES) + 1);
	char *buffers = aligned_alloc(PAGE_BYTES, (RELAY_READS + 1) * MIB);

	relay = (struct relay){ .io = swap->io, .buffers = buffers };
	sem_init(&relay.finished, 0, 0);
	buffers[RELAY_READS / 2 * MIB] = 1;
	for (int i = 0; i <= RELAY_READS; i++) {
		bool starts = i == RELAY_READS;

		relay.iov[i] = (struct iovec){ buffers + i * MIB, MIB };
		*(starts ? &relay.starter : &relay.reads[i]) = (struct kvp_io_req){
			.fd = swap->fd,
			.iov = &relay.iov[i],
			.nr_iov = 1,
			.done = starts ? start_relay : await_later_read,
		};
	}
	kvp_io_submit(swap->io, &relay.starter);
	for (int i = 0; i < RELAY_READS;)
		i += !sem_wait(&relay.finished);
	kvp_swap_close(swap);
	free(buffers);
}
END_TEST

START_TEST(test_the_folder_is_made_and_stays_empty)
{
	char outer[PATH_MAX / 2], inner[PATH_MAX];
	struct kvp_swap *swap;

	/* The second run stands for a file system with neither O_TMPFILE nor fallocate(). */
	if (_i) {
		sandbox_refuse_bits(SYS_openat, 2, O_TMPFILE & ~O_DIRECTORY, EOPNOTSUPP);
		sandbox_refuse(SYS_fallocate, EOPNOTSUPP);
	}
	snprintf(outer, sizeof(outer), "%s/new %d", test_dir(), getpid());
	snprintf(inner, sizeof(inner), "%s/swap/", outer);
	require_ok(kvp_swap_open(inner, 0, engine, &swap));
	require_ok(kvp_swap_extend(swap, 0, MIB));
	round_trip(swap, 5, NULL);
	require(!rmdir(inner) && !rmdir(outer));
	kvp_swap_close(swap);
}
END_TEST

static TCase *add_engine(Suite *suite, const char *name, void (*setup)(void))
{
	TCase *tcase = test_case(suite, name);

	tcase_add_checked_fixture(tcase, setup, NULL);
	tcase_add_test(tcase, test_what_was_written_is_read_back);
	tcase_add_test(tcase, test_damage_is_pinned_on_its_page_and_a_lost_write_on_all);
	tcase_add_test(tcase, test_a_failed_or_short_transfer_is_an_error);
	tcase_add_test(tcase, test_closing_completes_what_was_submitted);
	return tcase;
}

Suite *kvp_swap_suite(void)
{
	Suite *suite = suite_create("swap");
	TCase *tcase = test_case(suite, "any engine");

	tcase_add_test(tcase, test_a_partial_transfer_resumes_where_it_stopped);
	tcase_add_loop_test(tcase, test_without_io_uring_threads_take_over_and_say_so, 0, 2);
	tcase_add_test(tcase, test_without_direct_io_threads_take_over_and_say_so);
	tcase_add_loop_test(tcase, test_the_folder_is_made_and_stays_empty, 0, 2);
	add_engine(suite, "threads", use_threads);
	if (!sandbox_allows_uring()) {
		kvp_skip_tests(8, "this system refuses io_uring");
		return suite;
	}
	tcase = add_engine(suite, "io_uring", use_uring);
	tcase_add_test(tcase, test_a_ring_that_stops_working_loses_no_request);
	tcase_add_test(tcase, test_closing_a_ring_interrupts_no_call_of_the_hosts);
	tcase_add_test(tcase, test_writes_go_on_when_no_more_threads_may_start);
	tcase_add_test(tcase, test_the_device_has_more_work_before_a_request_is_handed_back);
	return suite;
}
