/* host.c - the library, the load and the daemon as an ordinary user, and on awkward disks. */
#include <fcntl.h>
#include <grp.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/blocks/client.h"
#include "tests/faults/cases.h"
#include "tests/prefix/cases.h"
#include "tests/support/sandbox.h"
#include "tests/tools/child.h"

/* Only the test's own process and its children see what is mounted here. */
#define DISK "/mnt"
#define BALLAST DISK "/ballast"
#define NOBODY 65534
#define LOAD "load --model tiny --ram 1M --disk DIR --sequences 2 --context 2k --seconds 0.1"
#define DAEMON "--ram 16M --disk " DISK "/daemon --disk-size 8M"
#define VALUE_BYTES (64 * KIB)

static bool mount_own_disk(void)
{
	return !unshare(CLONE_NEWNS) && !mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) &&
	       !mount("tmpfs", DISK, "tmpfs", 0, "size=16M,mode=1777");
}

static bool can_mount(void)
{
	int status;
	pid_t child = fork();

	if (!child)
		_exit(!mount_own_disk());
	return child > 0 && waitpid(child, &status, 0) == child && !status;
}

static void use_own_disk(void)
{
	require(mount_own_disk() && !setenv("KVP_TEST_DIR", DISK, 1));
}

/* Takes all the room that is left. */
static void fill_disk(void)
{
	int fd = open(BALLAST, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
	off_t len_bytes = 0;

	require(fd >= 0);
	for (off_t piece_bytes = MIB; piece_bytes >= (off_t)(4 * KIB); piece_bytes /= 16)
		while (!fallocate(fd, 0, len_bytes, piece_bytes))
			len_bytes += piece_bytes;
	require(errno == ENOSPC);
	close(fd);
}

/* Index 1 is refused io_uring too. Neither may lock any memory. */
static void become_ordinary(int index)
{
	require(!setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){ 0, 0 }));
	require(!setgroups(0, NULL) && !setgid(NOBODY) && !setuid(NOBODY));
	/* A change of user hides /proc/self from the process, and so from a sanitizer. */
	require(!prctl(PR_SET_DUMPABLE, 1));
	if (index)
		sandbox_refuse(SYS_io_uring_setup, EPERM);
}

START_TEST(test_an_ordinary_user_can_spill_and_keep_a_store)
{
	int32_t *prompt = prefix_prompt(0, 1200);

	become_ordinary(_i);
	for (uint32_t run = 0; run < 2; run++) {
		struct rig *rig = rig_open(RIG_CPU, MIB, 12 * MIB);
		uint32_t nr_matched =
			prefix_request(rig, prefix_space(rig, "weights"), prompt, 1200);

		ck_assert_uint_eq(nr_matched, run * (1200 - 1200 % BLOCK_TOKENS));
		ck_assert_uint_gt(rig_stats(rig).pages_spilled, 0);
		require(strcmp(rig_stats(rig).io_engine, "io_uring") == 0 ||
			rig_stats(rig).io_fallbacks);
		require(!_i || !strcmp(rig_stats(rig).io_engine, "threads"));
		rig_close(rig);
	}
	free(prompt);
}
END_TEST

START_TEST(test_an_ordinary_user_can_run_a_load)
{
	struct kvp_child child = { 0 };
	json_t *report;

	become_ordinary(_i);
	kvp_child_run(&child, 0, LOAD " --json");
	report = kvp_child_json(&child);
	ck_assert(kvp_json_number(report, "pages_spilled") > 0);
	json_decref(report);
}
END_TEST

/* A client of a daemon that it starts. */
static struct kvp_namespace *attach(struct test_daemon *daemon, struct rig **rig)
{
	daemon_start(daemon, DAEMON);
	rig_use_daemon(daemon->socket, PATIENT_NS);
	*rig = rig_open(RIG_CPU, 16 * MIB, RIG_NO_DISK);
	return prefix_space(*rig, "weights");
}

START_TEST(test_an_ordinary_users_daemon_keeps_values_over_a_restart)
{
	struct test_daemon daemon = { 0 };
	struct rig *rig;

	become_ordinary(_i);
	daemon_prepare(&daemon, NULL);
	put_range(attach(&daemon, &rig), 0, 0, 8, 1, VALUE_BYTES);
	rig_close(rig);
	daemon_stop(&daemon, SIGTERM);
	ck_assert_uint_eq(get_range(attach(&daemon, &rig), 0, 0, 8, 1, VALUE_BYTES), 8);
	rig_close(rig);
	daemon_finish(&daemon);
}
END_TEST

START_TEST(test_a_disk_that_others_fill_loses_nothing_and_may_be_freed)
{
	struct rig *rig = rig_open(_i, MIB, 12 * MIB);
	struct kvp_namespace *space = prefix_space(rig, "weights");
	int32_t *prompt = prefix_prompt(0, 2000);
	struct shadow *shadow = prefix_shadow(&rig->model, space, NULL, prompt);

	fill_disk();
	require_ok(shadow_grow(shadow, 320));
	prefix_publish(shadow);
	require_error(kvp_pager_flush(rig->pager), -ENOSPC, "No space left");
	require_error(shadow_grow(shadow, 1000), -ENOSPC, "No space left");
	probe_all(shadow);
	require(!unlink(BALLAST));
	require_ok(shadow_grow(shadow, 1000));
	probe_all(shadow);
	shadow_free(shadow);
	require_ok(kvp_pager_close_store(rig->pager));
	require_ok(kvp_pager_open_store(rig->pager));
	prefix_request(rig, space, prompt, 321);
	require_ok(kvp_pager_flush(rig->pager));
	rig_close(rig);
	free(prompt);
}
END_TEST

START_TEST(test_a_store_on_a_full_disk_opens_and_gives_its_values)
{
	struct client client = client_open(_i, 4 * MIB, 6 * MIB);

	put_range(client.space, 0, 0, 8, 1, VALUE_BYTES);
	client_close(&client);
	fill_disk();
	client = client_open(_i, 4 * MIB, 6 * MIB);
	ck_assert_uint_eq(get_range(client.space, 0, 0, 8, 1, VALUE_BYTES), 8);
	delete_one(client.space, 0);
	require_ok(kvp_pager_flush(client.pager));
	client_restart(&client);
	ck_assert_uint_eq(get_range(client.space, 0, 0, 8, 1, VALUE_BYTES), 7);
	client_close(&client);
}
END_TEST

START_TEST(test_a_load_on_a_full_disk_names_the_cause)
{
	struct kvp_child child = { 0 };

	fill_disk();
	kvp_child_run(&child, 1, LOAD " --disk-size 64M");
	assert_contains(child.err, "No space left");
}
END_TEST

START_TEST(test_a_daemon_whose_disk_fills_serves_from_ram)
{
	struct test_daemon daemon = { 0 };
	struct kvp_namespace *space;
	struct rig *rig;

	daemon_prepare(&daemon, NULL);
	space = attach(&daemon, &rig);
	put_range(space, 0, 0, 1, 1, VALUE_BYTES);
	require_ok(kvp_pager_flush(rig->pager));
	fill_disk();
	put_range(space, 0, 0, 40, 2, VALUE_BYTES);
	ck_assert_uint_eq(get_range(space, 0, 0, 40, 2, VALUE_BYTES), 40);
	rig_close(rig);
	daemon_stop(&daemon, SIGTERM);
	require(!unlink(BALLAST));
	/* Whatever is left is of the later version. */
	get_range(attach(&daemon, &rig), 0, 0, 40, 2, VALUE_BYTES);
	rig_close(rig);
	daemon_finish(&daemon);
}
END_TEST

/* The file system is read-only, or the folder is another user's. */
START_TEST(test_a_folder_that_takes_no_writes_is_refused_by_name)
{
	const int err = _i ? -EACCES : -EROFS;
	struct kvp_config config =
		KVP_INIT(kvp_config, .ram_bytes = MIB, .disk_dir = DISK "/locked");
	struct test_daemon daemon = { 0 };
	struct kvp_child child = { 0 };
	struct kvp_pager *pager;

	require(!mkdir(config.disk_dir, 0755));
	if (_i)
		become_ordinary(0);
	else
		require(!mount("tmpfs", config.disk_dir, "tmpfs", MS_RDONLY, NULL));
	require_error(kvp_pager_open(&config, &pager), err, config.disk_dir);
	assert_contains(kvp_error_message(), kvp_strerror(err));
	kvp_child_run(&child, 2, LOAD " --disk " DISK "/locked");
	assert_contains(child.err, config.disk_dir);
	assert_contains(child.err, kvp_strerror(err));
	daemon_prepare(&daemon, NULL);
	daemon_spawn(&daemon, "--ram 16M --disk " DISK "/locked");
	ck_assert_int_eq(daemon_wait(&daemon), 1);
	require(daemon_has_logged(&daemon, config.disk_dir) &&
		daemon_has_logged(&daemon, kvp_strerror(err)));
	daemon_finish(&daemon);
}
END_TEST

void add_host_tests(TCase *tcase)
{
	const struct {
		const TTest *test;
		int nr_indexes;
	} tests[] = {
		{ test_an_ordinary_user_can_spill_and_keep_a_store, 2 },
		{ test_an_ordinary_user_can_run_a_load, 2 },
		{ test_an_ordinary_users_daemon_keeps_values_over_a_restart, 2 },
		{ test_a_disk_that_others_fill_loses_nothing_and_may_be_freed, 2 },
		{ test_a_store_on_a_full_disk_opens_and_gives_its_values, 2 },
		{ test_a_load_on_a_full_disk_names_the_cause, 1 },
		{ test_a_daemon_whose_disk_fills_serves_from_ram, 1 },
		{ test_a_folder_that_takes_no_writes_is_refused_by_name, 2 },
	};
	const bool may_run = !geteuid() && can_mount();
	int nr_skipped = 0;

	tcase_add_checked_fixture(tcase, use_own_disk, NULL);
	for (size_t i = 0; i < ARRAY_SIZE(tests); i++)
		if (may_run)
			tcase_add_loop_test(tcase, tests[i].test, 0, tests[i].nr_indexes);
		else
			nr_skipped += tests[i].nr_indexes;
	if (nr_skipped)
		kvp_skip_tests(nr_skipped,
			       "other users and full disks: only root may mount a file system");
}
