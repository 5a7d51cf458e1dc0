/* sockets.c - starting and stopping. */
#include <grp.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>

#include "tests/daemon/common.h"
#include "tests/support/sandbox.h"

#define NOBODY 65534
#define NR_RIVALS 4

static mode_t mode_of(const char *path)
{
	struct stat info;

	require_msg(!lstat(path, &info), "there is no %s", path);
	return info.st_mode & 0777;
}

static void become_ordinary_user(const struct test_daemon *daemon)
{
	static const char *const names[] = { "HOME", "XDG_RUNTIME_DIR", "XDG_CACHE_HOME",
					     "XDG_CONFIG_HOME", "TMPDIR" };

	for (size_t i = 0; i < ARRAY_SIZE(names); i++)
		setenv(names[i], daemon->dir, 1);
	if (!geteuid() && (chown(daemon->dir, NOBODY, NOBODY) || setgroups(0, NULL) ||
			   setgid(NOBODY) || setuid(NOBODY)))
		_exit(126);
}

START_TEST(test_it_starts_without_arguments_as_an_ordinary_user)
{
	*ops.socket = *ops.resp = '\0';
	ops.before_exec = become_ordinary_user;
	daemon_start(&ops, "");
	snprintf(ops.socket, sizeof(ops.socket), "%.64s/kvpager/kvpagerd.sock", ops.dir);
	require(daemon_has_logged(&ops, ops.socket) && daemon_has_logged(&ops, "and no disk"));
	require(mode_of(ops.socket) == 0600 && mode_of(ops_format("%s/kvpager", ops.dir)) == 0700);
	require(ops_figure("default", "ram_limit_bytes") >= 16 * MIB);
}
END_TEST

START_TEST(test_a_signal_flushes_and_removes_the_sockets)
{
	struct ops_client client;

	umask(0);
	daemon_start(&ops, "--ram 32M --disk DISK --disk-size 16M");
	require(mode_of(ops.socket) == 0600 && mode_of(ops.resp) == 0600 &&
		mode_of(ops.disk) == 0700);
	require(mode_of(ops_format("%s/tenant-default/kvpager.store", ops.disk)) == 0600);
	client = ops_open(NULL);
	ops_put(client, 0, 20, 1);
	daemon_stop(&ops, _i ? SIGINT : SIGTERM);
	ops_close(client);
	require(access(ops.socket, F_OK) && access(ops.resp, F_OK));
	daemon_start(&ops, "--ram 32M --disk DISK");
	ck_assert_uint_eq(ops_count(NULL, 20, 1), 20);
	ck_assert_uint_eq(ops_figure("default", "disk_limit_bytes"), 16 * MIB);
}
END_TEST

START_TEST(test_of_rivals_for_a_stale_socket_one_wins)
{
	struct test_daemon rivals[NR_RIVALS];
	int nr_ready = 0;

	*ops.resp = '\0';
	daemon_start(&ops, "--ram 16M");
	daemon_stop(&ops, SIGKILL);
	for (int i = 0; i < NR_RIVALS; i++) {
		rivals[i] = ops;
		snprintf(rivals[i].log, sizeof(rivals[i].log), "%s/log%d", ops.dir, i);
		daemon_spawn(&rivals[i], "--ram 16M");
	}
	for (int i = 0; i < NR_RIVALS; i++) {
		while (!daemon_has_ended(&rivals[i]) && !daemon_has_logged(&rivals[i], ": ready\n"))
			usleep(1000);
		if (daemon_has_logged(&rivals[i], ": ready\n") && !nr_ready++)
			ops.pid = rivals[i].pid;
		else
			require(nr_ready <= 1 && daemon_wait(&rivals[i]) == 1);
	}
	require(nr_ready == 1 && access(ops_format("%s.lock", ops.socket), F_OK));
	require_ok(ops_ask(NULL, "{\"command\": \"stat\"}"));
}
END_TEST

START_TEST(test_a_live_socket_and_a_store_in_use_are_left_alone)
{
	struct test_daemon first = ops;

	daemon_start(&first, "--ram 16M --disk DISK --disk-size 8M");
	ops_run("--ram 16M", 1, "a daemon is already listening there");
	ops_run(ops_format("--socket %s/s --resp %s/r --disk DISK", ops.dir, ops.dir), 1, "in use");
	require(access(ops_format("%s/s", ops.dir), F_OK));
	ops.pid = first.pid;
	ops_stock(NULL, 1, 1);
}
END_TEST

START_TEST(test_what_is_no_socket_is_never_removed)
{
	struct stat info;

	daemon_write_file(ops.resp, "precious", 8);
	ops_run("--ram 16M", 1, "is not a socket, and is left as it is");
	require(access(ops.socket, F_OK) && !rename(ops.resp, ops_format("%s/kept", ops.dir)));
	daemon_start(&ops, "--ram 16M");
	require(!rename(ops_format("%s/kept", ops.dir), ops.socket));
	daemon_stop(&ops, SIGTERM);
	require(!stat(ops.socket, &info) && info.st_size == 8);
}
END_TEST

START_TEST(test_systemd_hears_of_start_and_stop)
{
	struct sockaddr_un address = { .sun_family = AF_UNIX };
	int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
	char text[64];

	snprintf(address.sun_path, sizeof(address.sun_path), "%.64s/notify", ops.dir);
	require(!bind(fd, (struct sockaddr *)&address, sizeof(address)));
	setenv("NOTIFY_SOCKET", address.sun_path, 1);
	daemon_spawn(&ops, ops_format("--ram 16M --socket-group %u", getegid()));
	require(recv(fd, text, sizeof(text), 0) == 7 && !memcmp(text, "READY=1", 7));
	require(mode_of(ops.socket) == 0660);
	daemon_stop(&ops, SIGTERM);
	require(recv(fd, text, sizeof(text), 0) == 10 && !memcmp(text, "STOPPING=1", 10));
	close(fd);
}
END_TEST

START_TEST(test_without_io_uring_it_falls_back_and_shows_that)
{
	sandbox_refuse(SYS_io_uring_setup, EPERM);
	ops_run("--ram 16M --disk DISK --disk-size 8M --io-engine io_uring", 1, "io_uring");
	daemon_start(&ops, "--ram 16M --disk DISK --disk-size 8M --metrics :0");
	ops_stock(NULL, 4, 1);
	require(daemon_has_logged(&ops, "(threads, ") && ops_figure("default", "disk_blocks") == 4);
	require(ops_metric("kvpager_io_fallbacks_total{tenant=\"default\"}") >= 1);
	assert_contains(ops_http("/metrics", ""), "io_info{tenant=\"default\",engine=\"threads\"");
}
END_TEST

START_TEST(test_blocks_outlive_a_kill_and_can_be_purged)
{
	struct kvp_child child = { 0 };

	ops_configure(OPS_TWO_TENANTS);
	daemon_start(&ops, "--ram 32M --disk DISK --disk-size 16M");
	ops_stock("pa", 10, 1);
	ops_stock("pb", 5, 2);
	kvp_child_run(&child, 1, ops_format("purge %s", ops.disk));
	daemon_stop(&ops, SIGKILL);
	kvp_child_run(&child, 0, ops_format("fsck %s --json", ops.disk));
	json_decref(kvp_child_json(&child));
	assert_contains(child.out, "\n  \"blocks\": 15,");
	kvp_child_run(&child, 2, ops_format("purge %s --namespace 0", ops.disk));
	assert_contains(child.err, "give --tenant");
	kvp_child_run(&child, 0, ops_format("purge %s --tenant b", ops.disk));
	daemon_start(&ops, "--ram 32M --disk DISK --disk-size 16M");
	require(daemon_has_logged(&ops, "removed the stale socket"));
	require(ops_count("pa", 10, 1) == 10 && !ops_count("pb", 5, 2));
	kvp_child_run(&child, 0, ops_format("stat %s", ops.disk));
	require(strstr(child.out, "tenant-a/") && strstr(child.out, "tenant-b/"));
	daemon_stop(&ops, SIGTERM);
	kvp_child_run(&child, 0, ops_format("purge %s", ops.disk));
	assert_contains(child.out, "purged 10 blocks");
}
END_TEST

START_TEST(test_a_default_folder_of_another_user_is_refused)
{
	const char *folder = ops_format("%s/kvpager", ops.dir);

	*ops.socket = '\0';
	setenv("XDG_RUNTIME_DIR", ops.dir, 1);
	require(!mkdir(folder, 0777) && !chown(folder, NOBODY, NOBODY));
	ops_run("--ram 16M", 1, "the default socket's folder, is uid 65534's");
	require(!rmdir(folder));
}
END_TEST

void ops_add_socket_tests(Suite *suite)
{
	TCase *tcase = ops_case(suite, "sockets");

	tcase_add_test(tcase, test_it_starts_without_arguments_as_an_ordinary_user);
	tcase_add_loop_test(tcase, test_a_signal_flushes_and_removes_the_sockets, 0, 2);
	tcase_add_test(tcase, test_of_rivals_for_a_stale_socket_one_wins);
	tcase_add_test(tcase, test_a_live_socket_and_a_store_in_use_are_left_alone);
	tcase_add_test(tcase, test_what_is_no_socket_is_never_removed);
	if (ops_is_root(1))
		tcase_add_test(tcase, test_a_default_folder_of_another_user_is_refused);
	tcase_add_test(tcase, test_systemd_hears_of_start_and_stop);
	tcase_add_test(tcase, test_without_io_uring_it_falls_back_and_shows_that);
	tcase_add_test(tcase, test_blocks_outlive_a_kill_and_can_be_purged);
}
