/* settings.c - flags and INI files, as people type them. */
#include "tests/daemon/common.h"

static const char *const spellings[] = {
	"ram = 64M\nstall-timeout = 3\n",
	"\xef\xbb\xbfram=64M\r\nstall-timeout=3\r\n",
	"ram = 64M\rstall-timeout = 3",
	"; one\n# two\n\n[kvpagerd] ; three\nram = 64M ; four\nstall-timeout = 3 # five",
	"[ Daemon ]\n  RAM: 64 MiB  \n\t\tStall_Timeout = 3s\n",
	"ram = '64M'\f\n\f\n\vstall-timeout = 3\n",
	"ram = \"64mb\" # quoted\nstall timeout = '3000ms'\n",
	"\u00a0--ram\u00a0=\u00a064M\u00a0\nstall-timeout = 3\n",
};

START_TEST(test_every_spelling_means_the_same)
{
	ops_configure(spellings[_i]);
	ops_run("--check", 0, "ram = 64.0 MiB\n");
	require(daemon_has_logged(&ops, "stall-timeout = 3s\n"));
}
END_TEST

START_TEST(test_utf16_is_read_with_its_mark_and_refused_without)
{
	static const char text[] = "\xff\xfer\0a\0m\0=\0001\0G\0";

	daemon_write_file(ops.config, text, sizeof(text) - 1);
	ops_run("--check", 0, "ram = 1.0 GiB\n");
	daemon_write_file(ops.config, text + 2, sizeof(text) - 3);
	ops_run("--check", 2, "save it as UTF-8");
	daemon_write_file(ops.config, text, sizeof(text) - 2);
	ops_run("--check", 2, "the UTF-16LE text is damaged or cut short");
	ops_run("--check --config /dev/zero", 2, "is larger than 1 MiB");
}
END_TEST

static const struct {
	const char *text, *complaint;
} mistakes[] = {
	{ "\n\ndisksize = 1G",
	  "kvpagerd.ini, line 3: unknown key \"disksize\"; did you mean disk-size?" },
	{ "#\r\nram = lots", "line 2: ram = lots: expected a size" },
	{ "ram = 64", "line 1: ram = 64: the least is 16.0 MiB" },
	{ "ram = 1G\nRAM = 2G", "line 2: ram was already set on line 1" },
	{ "ram =", "line 1: ram has no value" },
	{ "\nram 1G\ndisk = x", "line 2: expected KEY = VALUE" },
	{ "ram = 1G\n\fstray", "line 2: expected KEY = VALUE" },
	{ "[tenant a\n", "line 1: a section's heading ends with ]" },
	{ "[tennant a]", "line 1: unknown section [tennant a]" },
	{ "\n[tenant a]\n", "line 2: nobody could use tenant \"a\"" },
	{ "[tenant a]\nusers = 5\n[tenant A]", "line 3: tenant \"a\" already has a section" },
	{ "[tenant a]\nusers = 5\n[tenant b]\nuser = 5", "line 4: 5 is already a user of tenant" },
	{ "[tenant a]\nusers = no-such-user", "line 2: there is no user \"no-such-user\"" },
	{ "[tenant a]\ndisk = /x", "line 2: disk is not a tenant's setting" },
	{ OPS_TWO_TENANTS "[tenant c]\npassword = pa",
	  "line 6: password: tenant \"a\" has the same" },
	{ "password = one ;two", "line 1: is what follows the ; or # a comment" },
	{ "password = \"one", "line 1: the value of password begins with \"" },
	{ "password = a\npassword-file = b", "line 2: the password was already set on line 1" },
	{ "password = x\n" OPS_TWO_TENANTS, "line 2: with tenant sections there is no password" },
	{ "metrics = localhost", "line 1: metrics = localhost: expected a path, HOST:PORT" },
	{ "resp = *:6379", "line 1: resp = *:6379: for every address write 0.0.0.0" },
	{ "socket-mode = 688", "line 1: socket-mode = 688: expected an octal mode" },
	{ "ram = 32M\n" OPS_TWO_TENANTS "ram = 33M", "the tenants' quotas add up to 33.0 MiB" },
	{ "ram = 32M\n" OPS_TWO_TENANTS "ram = 20M", "too little for 1 more tenant" },
	{ OPS_TWO_TENANTS "disk-size = 1G",
	  "line 3: tenant \"b\" has a disk-size, but there is no" },
	{ "\x1b[2J = 1", "unknown key \"?[2j\"" },
};

START_TEST(test_a_mistake_is_named_with_its_line)
{
	ops_configure(mistakes[_i].text);
	ops_run("--check", 2, mistakes[_i].complaint);
}
END_TEST

START_TEST(test_flags_win_and_the_rest_is_shared_evenly)
{
	ops_configure(
		"ram = 1G\nmax-connections = 10\n" OPS_TWO_TENANTS
		"[tenant c]\nusers =\xc2\xa0root\nram = 100M\ndisk = 2M\nmax-connections = 4");
	ops_run("--check --ram 200M --disk DISK --disk-size 10M", 0,
		"ram = 50.0 MiB\ndisk-size = 4.0 MiB\nmax-connections = 3\n\n[tenant c]\nusers = "
		"0\n"
		"ram = 100.0 MiB\ndisk-size = 2.0 MiB\nmax-connections = 4\n");
	require(access(ops.disk, F_OK) && access(ops.socket, F_OK));
}
END_TEST

START_TEST(test_paths_start_at_home_or_at_the_file)
{
	setenv("HOME", ops.dir, 1);
	ops_configure(ops_format("; %0900d\nmetrics = ~/m\ndisk = a/%0250d/b", 0, 0));
	ops_run("--check", 0, ops_format("disk = %s/a/%0250d/b\n", ops.dir, 0));
	require(daemon_has_logged(&ops, ops_format("metrics = %s/m\n", ops.dir)));
}
END_TEST

START_TEST(test_passwords_are_taken_as_typed)
{
	const char *const passwords[] = { "#a;b#c=d:e", " x ; \"y\" #z", "from a file" };
	const char *const stat = "{\"command\": \"stat\"}";

	daemon_write_file(ops_format("%s/secret", ops.dir), "from a file\r\n \r\n", 16);
	ops_configure(
		ops_format("[tenant a]\npassword = %s\n[tenant b]\npassword = '%s' ; note\n"
			   "[tenant c]\npassword_file = secret\n[tenant d]\npassword = %0400d",
			   passwords[0], passwords[1], 7));
	daemon_start(&ops, "--ram 64M");
	for (size_t i = 0; i < ARRAY_SIZE(passwords); i++) {
		require_ok(ops_ask(passwords[i], stat));
		require(!daemon_has_logged(&ops, passwords[i]));
	}
	require_ok(ops_ask(ops_format("%0400d", 7), stat));
	require_error(ops_ask(ops_format("%0400d", 8), stat), -EACCES, "password");
	require_error(ops_ask("#a", stat), -EACCES, "password");
}
END_TEST

START_TEST(test_a_password_file_in_doubt_is_refused)
{
	static const char *const files[][2] = {
		{ " \n", "is empty" },
		{ "a\nb\n", "has more than one line" },
		{ "\na\n", "has more than one line" },
		{ "a \n", "has a blank before or after the password" },
		{ "\ta", "has a blank before or after the password" },
	};

	ops_configure("password-file = secret");
	for (size_t i = 0; i < ARRAY_SIZE(files); i++) {
		daemon_write_file(ops_format("%s/secret", ops.dir), files[i][0],
				  strlen(files[i][0]));
		ops_run("--check", 2, files[i][1]);
	}
}
END_TEST

/* Only checked: no test listens beyond loopback. */
START_TEST(test_tcp_beyond_loopback_needs_a_password)
{
	ops_run("--check --resp 0.0.0.0:6379", 2, "resp: 0.0.0.0:6379 is not a loopback address");
	ops_run("--check --metrics [::]:9477", 2, "give --metrics-password-file");
	ops_run("--check --resp 6379 --metrics [::1]:9477", 0, "resp = 127.0.0.1:6379\n");
	ops_configure("password = a\nmetrics-password = b");
	ops_run("--check --resp 0.0.0.0:6379 --metrics [::]:9477", 0, "metrics = [::]:9477\n");
}
END_TEST

START_TEST(test_stat_finds_a_daemon_that_was_given_no_socket)
{
	struct kvp_child child = { 0 };

	*ops.socket = '\0';
	setenv("XDG_RUNTIME_DIR", ops.dir, 1);
	kvp_child_run(&child, 1, "stat");
	assert_contains(child.err, "name a store's folder or file");
	daemon_start(&ops, "--ram 16M");
	kvp_child_run(&child, 0, "stat");
	assert_contains(child.out, "tenant default");
}
END_TEST

START_TEST(test_usage_names_the_program)
{
	ops_run("--version", 0, "kvpagerd " KVP_VERSION "\n");
	ops_run("--help", 0, "Usage: kvpagerd [OPTION]");
	ops_run("--ram x", 2, "Try 'kvpagerd --help'.");
	ops_run("--config DISK", 2, "No such file");
	ops_run(ops_format("--socket %s/%0100d", ops.dir, 0), 2, "a socket's may have 107");
}
END_TEST

void ops_add_settings_tests(Suite *suite)
{
	TCase *tcase = ops_case(suite, "settings");

	tcase_add_loop_test(tcase, test_every_spelling_means_the_same, 0, ARRAY_SIZE(spellings));
	tcase_add_test(tcase, test_utf16_is_read_with_its_mark_and_refused_without);
	tcase_add_loop_test(tcase, test_a_mistake_is_named_with_its_line, 0, ARRAY_SIZE(mistakes));
	tcase_add_test(tcase, test_flags_win_and_the_rest_is_shared_evenly);
	tcase_add_test(tcase, test_paths_start_at_home_or_at_the_file);
	tcase_add_test(tcase, test_passwords_are_taken_as_typed);
	tcase_add_test(tcase, test_a_password_file_in_doubt_is_refused);
	tcase_add_test(tcase, test_tcp_beyond_loopback_needs_a_password);
	tcase_add_test(tcase, test_stat_finds_a_daemon_that_was_given_no_socket);
	tcase_add_test(tcase, test_usage_names_the_program);
}
