/* urls.c - the remote tier's URL, as --check judges it without touching any server. */
#include "tests/remote/fleet.h"

#define SECRET "s3cr3t"

/* In a file, where a URL may have blanks. */
static void check(struct test_daemon *daemon, const char *url, int status, const char *text)
{
	const char *config = ops_format("ram = 64M\nremote = \"%s\"\n", url);

	daemon_write_file(daemon->config, config, strlen(config));
	daemon_spawn(daemon, "--check");
	if (daemon_wait(daemon) != status || !daemon_has_logged(daemon, text) ||
	    (status && !daemon_has_logged(daemon, "line 2")) || daemon_has_logged(daemon, SECRET))
		daemon_fail(daemon, "misjudged", url);
}

START_TEST(test_urls_are_taken_as_people_write_them)
{
	static const char *const urls[] = {
		"localhost",
		" REDIS://localhost:6379/ ",
		"valkey://user:" SECRET "@[::1]:7000/2",
		"redis://127.0.0.1:7000, redis://127.0.0.1:7001,",
		"/tmp/absent.sock",
		"unix:/tmp/absent.sock",
		"redis+unix://:" SECRET "@/tmp/absent.sock?db=1",
	};
	struct test_daemon *daemon = &machine_create(NULL)->daemon;

	for (size_t i = 0; i < ARRAY_SIZE(urls); i++)
		check(daemon, urls[i], 0, "with a remote tier");
}
END_TEST

START_TEST(test_a_bad_url_is_named_without_its_password)
{
	static const char *const cases[][2] = {
		{ "http://:" SECRET "@localhost", "a scheme other than" },
		{ "rediss://:" SECRET "@localhost", "asks for TLS" },
		{ "redis://:" SECRET "@", "no valid host name" },
		{ "redis://:" SECRET "@local host", "no valid host name" },
		{ "redis://user:" SECRET, "port for server 1" },
		{ "redis://localhost:1,localhost:65536", "port for server 2" },
		{ "redis://localhost:0", "not from 1 to 65535" },
		{ "redis://::1:6379", "in brackets" },
		{ "redis://[::1:6379", "lacks a ]" },
		{ "redis://[::1]6379", "no colon" },
		{ "redis://localhost/" SECRET, "database that is not a number" },
		{ "redis://localhost?pass=" SECRET, "an option other than" },
		{ "redis://localhost,redis://:" SECRET "@localhost", "give it once" },
		{ "redis://localhost,unix:///tmp/absent.sock", "mixes a unix socket" },
		{ "unix://", "names no socket" },
	};
	struct test_daemon *daemon = &machine_create(NULL)->daemon;
	char many[40 * 12] = "";

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++)
		check(daemon, cases[i][0], 2, cases[i][1]);
	check(daemon, ops_format("unix:///%0200d", 0), 2, "socket path of more than 107");
	check(daemon, ops_format("redis://:%01100d@localhost", 0), 2, "more than 1024 bytes");
	for (size_t i = 0; i < 33; i++)
		snprintf(many + 10 * i, 11, "localhost,");
	check(daemon, many, 2, "more than 32 servers");

	require(!unlink(daemon->config));
	daemon_spawn(daemon, "--check --remote redis://user:" SECRET);
	ck_assert_int_eq(daemon_wait(daemon), 2);
	ck_assert(daemon_has_logged(daemon, "port for server 1"));
	ck_assert(!daemon_has_logged(daemon, SECRET));
}
END_TEST

void add_remote_url_tests(TCase *tcase)
{
	tcase_add_test(tcase, test_urls_are_taken_as_people_write_them);
	tcase_add_test(tcase, test_a_bad_url_is_named_without_its_password);
}
