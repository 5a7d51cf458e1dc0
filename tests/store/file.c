/* file.c - the store on a real file: its lock, its neighbours, and processes that die. */
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/store/cases.h"
#include "tests/store/shelf.h"
#include "tests/support/sandbox.h"

#define NR_KILLS 6
#define NR_KEYS 24

static struct stat stat_of(const char *path)
{
	struct stat info;

	require(!lstat(path, &info));
	return info;
}

static void write_file(const char *path, const void *data, size_t len_bytes)
{
	int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC, 0600);

	require(fd >= 0 && write(fd, data, len_bytes) == (ssize_t)len_bytes && !close(fd));
}

/* A child of fork() has none of the engine's threads. */
static void renew_engine(struct shelf *shelf, enum backing backing)
{
	if (backing == ON_THREADS || kvp_io_open_uring(&shelf->config.io))
		require_ok(kvp_io_open_threads(&shelf->config.io));
}

/* Closes the engine too, so that this process has one thread and may fork. */
static void rest(struct shelf *shelf)
{
	require_ok(shelf_close(shelf));
	kvp_io_close(shelf->config.io);
}

START_TEST(test_any_number_of_values_take_one_private_file)
{
	struct shelf *shelf = shelf_start(ON_URING, 8 * MIB);

	shelf_put_many(shelf, (struct value){ 0, 1, 20 }, 5000);
	require(stat_of(shelf->path).st_mode == (S_IFREG | 0600));
	require((uint64_t)stat_of(shelf->path).st_size == shelf_stats(shelf).file_bytes);
	shelf_destroy(shelf); /* which removes that file, and then the folder */
}
END_TEST

START_TEST(test_a_second_opener_is_told_that_it_is_in_use)
{
	struct shelf *shelf = shelf_start(ON_URING, MIB);
	struct kvp_store *second;

	require_error(kvp_store_open(&shelf->config, &second), -EBUSY, "in use by another process");
	require_error(kvp_store_open(&shelf->config, &second), -EBUSY, shelf->dir);
	require_ok(shelf_put(shelf, (struct value){ 0, 1, 20 }));
	shelf_reopen(shelf);
	shelf_destroy(shelf);
}
END_TEST

START_TEST(test_a_forked_child_does_not_keep_the_lock)
{
	struct shelf *shelf = shelf_start(ON_THREADS, MIB);
	pid_t child = fork();

	require(child >= 0);
	if (!child) {
		alarm(60);
		pause();
		_exit(0);
	}
	shelf_reopen(shelf);
	require(!kill(child, SIGKILL) && waitpid(child, NULL, 0) == child);
	shelf_destroy(shelf);
}
END_TEST

enum stranger {
	SHORT_TEXT,
	ONE_PAGE,
	LONG_ZEROS,
	LINK,
	FOLDER,
	FIFO,
	NR_STRANGERS
};

START_TEST(test_what_is_not_its_own_is_never_overwritten)
{
	static const size_t lengths[] = { 11, 4096, 200000 };
	struct shelf *shelf = shelf_create(ON_URING, MIB);
	char *data = test_alloc(200000, 1);
	struct stat before, after;

	memset(data, _i == LONG_ZEROS ? 0 : 'x', 11);
	if (_i < LINK)
		write_file(shelf->path, data, lengths[_i]);
	else if (_i == LINK)
		require(!symlink("elsewhere", shelf->path));
	else
		require(!(_i == FOLDER ? mkdir : mkfifo)(shelf->path, 0700));
	before = stat_of(shelf->path);
	require_error(shelf_open(shelf), -EEXIST, "not a kvpager store");
	after = stat_of(shelf->path);
	require(before.st_size == after.st_size && before.st_blocks == after.st_blocks);
	require(!memcmp(&before.st_mtim, &after.st_mtim, sizeof(before.st_mtim)));
	free(data);
	shelf_destroy(shelf);
}
END_TEST

START_TEST(test_a_creation_that_was_cut_short_is_begun_again)
{
	struct shelf *shelf = shelf_create(ON_URING, MIB);
	char page[DISK_PAGE] = { 0 };

	if (_i == 2)
		strcpy(page, "KVPSTORE torn");
	write_file(shelf->path, page, _i ? sizeof(page) : 0);
	require_ok(shelf_open(shelf));
	require_ok(shelf_put(shelf, (struct value){ 0, 1, 20 }));
	shelf_destroy(shelf);
}
END_TEST

START_TEST(test_bad_settings_name_their_cause)
{
	struct shelf *shelf = shelf_create(ON_URING, MIB - 1);
	char below_a_file[PATH_MAX + 8];

	require_error(shelf_open(shelf), -EINVAL, "at least 1 MiB");
	shelf->config.size_bytes = 0;
	require_error(shelf_open(shelf), -EINVAL, "at least 1 MiB");
	shelf->config.size_bytes = MIB;
	shelf->config.dir = "";
	require_error(shelf_open(shelf), -EINVAL, "no name");
	snprintf(below_a_file, sizeof(below_a_file), "%s/inner", shelf->path);
	shelf->config.dir = below_a_file;
	require_error(shelf_open(shelf), -ENOTDIR, "inner");
	shelf_destroy(shelf);
}
END_TEST

START_TEST(test_a_truncated_file_keeps_its_whole_regions)
{
	struct shelf *shelf = shelf_start(ON_URING, 2 * MIB);
	struct value value = { 0, 1, 20000 };
	uint32_t count;

	shelf_put_many(shelf, value, 40);
	require_ok(shelf_close(shelf));
	require(!truncate(shelf->path, 500001));
	require_ok(shelf_open(shelf));
	count = shelf_count(shelf, value, 40);
	require(count > 10 && count == shelf_stats(shelf).nr_values);
	shelf_put_many(shelf, value, 40);
	shelf_reopen(shelf);
	require(shelf_count(shelf, value, 40) == 40);
	shelf_destroy(shelf);
}
END_TEST

/* The region that was cut keeps its first state, and the file grows over it again. */
START_TEST(test_what_a_truncation_took_does_not_come_back)
{
	struct shelf *shelf = shelf_start(ON_URING, MIB);
	struct value value = { 0, 1, 4096 };

	shelf_put_many(shelf, value, 20);
	require_ok(shelf_close(shelf));
	require(!truncate(shelf->path, KVP_DISK_HEAD_BYTES + 2 * 64 * KIB - DISK_PAGE));
	require_ok(shelf_open(shelf));
	for (uint32_t id = 0; id < 20; id++)
		require_ok(shelf_do(shelf, KVP_STORE_DELETE, id));
	shelf_reopen(shelf);
	require_ok(shelf_put(shelf, (struct value){ 20, 1, 4096 }));
	shelf_reopen(shelf);
	require(!shelf_count(shelf, value, 20));
	shelf_destroy(shelf);
}
END_TEST

START_TEST(test_without_direct_io_or_fallocate_it_works_and_says_so)
{
	struct shelf *shelf = shelf_create(_i, 4 * MIB);
	struct value value = { 0, 1, 70000 };

	sandbox_refuse_bits(SYS_fcntl, 2, O_DIRECT, EINVAL);
	sandbox_refuse(SYS_fallocate, EOPNOTSUPP);
	require_ok(shelf_open(shelf));
	require(shelf_has_logged(shelf, "buffered I/O"));
	shelf_put_many(shelf, value, 10);
	shelf_reopen(shelf);
	require(shelf_count(shelf, value, 10) == 10);
	shelf_destroy(shelf);
}
END_TEST

START_TEST(test_a_limit_on_the_file_size_is_lived_within)
{
	struct shelf *shelf = shelf_create(ON_URING, 8 * MIB);
	struct rlimit before, limit;

	require(!getrlimit(RLIMIT_FSIZE, &before));
	limit = (struct rlimit){ _i ? MIB : 100 * KIB, before.rlim_max };
	require(!setrlimit(RLIMIT_FSIZE, &limit));
	require_ok(shelf_open(shelf));
	if (_i)
		shelf_put_many(shelf, (struct value){ 0, 1, 20000 }, 80);
	else
		require(shelf_put(shelf, (struct value){ 79, 1, 20000 }) == -ENOSPC);
	require(shelf_has_logged(shelf, "cannot grow"));
	shelf_reopen(shelf);
	require(shelf_get(shelf, (struct value){ 79, 1, 20000 }) == (_i ? 0 : -ENOENT));
	require(!setrlimit(RLIMIT_FSIZE, &before));
	shelf_destroy(shelf);
}
END_TEST

/* Each round replaces all keys but one, which it deletes. */
static struct value value_in(uint32_t round, uint32_t id)
{
	uint32_t len_bytes = 8 + kvp_mix64(round * NR_KEYS + id) % (id ? 9000 : 150000);

	return (struct value){ id, round, (round + id) % NR_KEYS ? len_bytes : 0 };
}

/* Tells @fd of each round that it has flushed. */
static void churn(struct shelf *shelf, uint32_t round, int fd)
{
	struct call *calls[NR_KEYS];

	alarm(60);
	require_ok(shelf_open(shelf));
	for (;; round++) {
		for (uint32_t id = 0; id < NR_KEYS; id++) {
			struct value value = value_in(round, id);

			calls[id] = call_create(value.len_bytes ? KVP_STORE_PUT : KVP_STORE_DELETE,
						value);
			call_submit(shelf, calls[id]);
		}
		require_ok(shelf_do(shelf, KVP_STORE_FLUSH, 0));
		for (uint32_t id = 0; id < NR_KEYS; id++)
			require_ok(call_finish(calls[id]));
		require(write(fd, &round, sizeof(round)) == sizeof(round));
	}
}

/* Returns the last round that was flushed. */
static uint32_t kill_midway(struct shelf *shelf, enum backing backing, uint32_t round,
			    uint64_t *random)
{
	struct kvp_store *second;
	int fds[2], status;
	pid_t child;

	rest(shelf);
	require(!pipe(fds) && (child = fork()) >= 0);
	renew_engine(shelf, backing);
	if (!child)
		churn(shelf, round, fds[1]);
	close(fds[1]);
	for (int i = 0; i < 3; i++)
		require(read(fds[0], &round, sizeof(round)) == sizeof(round));
	require_error(kvp_store_open(&shelf->config, &second), -EBUSY, "another process");
	usleep(kvp_random_below(random, 5000));
	require(!kill(child, SIGKILL) && waitpid(child, &status, 0) == child);
	require(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
	while (read(fds[0], &round, sizeof(round)) == sizeof(round))
		continue;
	close(fds[0]);
	return round;
}

static bool holds(struct shelf *shelf, struct value value)
{
	return shelf_probe(shelf, value.id) == value.len_bytes &&
	       (!value.len_bytes || !shelf_get(shelf, value));
}

START_TEST(test_what_was_flushed_survives_kill_9)
{
	struct shelf *shelf = shelf_create(_i, MIB);
	uint64_t random = test_seed(_i);
	uint32_t round = 0;

	for (int i = 0; i < (getenv("KVP_TEST_CUTS") ? 100 : NR_KILLS); i++) {
		round = kill_midway(shelf, _i, round + 2, &random);
		require_ok(shelf_open(shelf));
		for (uint32_t id = 0; id < NR_KEYS; id++)
			require(holds(shelf, value_in(round, id)) ||
				holds(shelf, value_in(round + 1, id)));
		shelf_validate(shelf);
	}
	shelf_destroy(shelf);
}
END_TEST

void store_add_file(TCase *tcase)
{
	tcase_add_test(tcase, test_any_number_of_values_take_one_private_file);
	tcase_add_test(tcase, test_a_second_opener_is_told_that_it_is_in_use);
	tcase_add_test(tcase, test_a_forked_child_does_not_keep_the_lock);
	tcase_add_loop_test(tcase, test_what_is_not_its_own_is_never_overwritten, 0, NR_STRANGERS);
	tcase_add_loop_test(tcase, test_a_creation_that_was_cut_short_is_begun_again, 0, 3);
	tcase_add_test(tcase, test_bad_settings_name_their_cause);
	tcase_add_test(tcase, test_a_truncated_file_keeps_its_whole_regions);
	tcase_add_test(tcase, test_what_a_truncation_took_does_not_come_back);
	tcase_add_loop_test(tcase, test_without_direct_io_or_fallocate_it_works_and_says_so, 0,
			    IN_MEMORY);
	tcase_add_loop_test(tcase, test_a_limit_on_the_file_size_is_lived_within, 0, 2);
	tcase_add_loop_test(tcase, test_what_was_flushed_survives_kill_9, 0, IN_MEMORY);
}
