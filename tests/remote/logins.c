/* logins.c - passwords, users and databases. */
#include "tests/remote/fleet.h"

/* Every password here has this in it. */
#define SECRET "s3cr3t"

static void assert_discreet(struct machine *machine)
{
	int fd = ops_connect(ops_format("%s/metrics", machine->daemon.dir));
	const char *metrics = ops_exchange(fd, "GET /metrics HTTP/1.0\r\n\r\n", NULL);
	char *report;

	close(fd);
	assert_contains(metrics, "kvpager_remote_nodes_up{");
	ck_assert_ptr_null(strstr(metrics, SECRET));
	require_ok(kvp_client_control(machine->daemon.socket, NULL, GENEROUS_NS,
				      "{\"command\": \"stat\"}", &report));
	ck_assert_ptr_null(strstr(report, SECRET));
	free(report);
	machine_stop(machine, SIGTERM);
	ck_assert(!daemon_has_logged(&machine->daemon, SECRET));
}

static struct machine *log_in(const char *login, const char *suffix)
{
	struct machine *machine = machine_create(NULL);

	machine_boot(machine, ops_format("redis://%s127.0.0.1:%u%s", login, server->port, suffix),
		     ops_format("--metrics %s/metrics", machine->daemon.dir));
	return machine;
}

START_TEST(test_a_password_may_be_written_in_each_usual_way)
{
	static const char *const ways[][2] = {
		{ ":" SECRET "@/?:@", "" },
		{ "default:" SECRET "%40%2f%3F%3A@", "/0" },
		{ SECRET "%40%2f%3F%3A@", "/" },
		{ "", "?password=" SECRET "@/?:" },
	};

	server_start("--requirepass " SECRET "@/?:");
	publish(log_in(ways[0][0], ""), 0, 1);
	for (size_t i = 0; i < ARRAY_SIZE(ways); i++) {
		struct machine *reader = log_in(ways[i][0], ways[i][1]);

		ck_assert_uint_eq(fetch(reader, 0, 1), NR_BLOCKS);
		assert_discreet(reader);
	}
}
END_TEST

static const struct {
	const char *server_flags, *login, *suffix, *cause;
} refusals[] = {
	{ "--requirepass other", ":" SECRET "@", "", "refused the URL's user or password" },
	{ "--requirepass " SECRET, "", "", "NOAUTH" },
	{ "", ":" SECRET "@", "", "it may have no password" },
	/* This server's error quotes the password. */
	{ "--rename-command AUTH HIDDEN", ":" SECRET "@", "", "refused to log in" },
	{ "--requirepass " SECRET, ":" SECRET "@", "/99", "refused the URL's database" },
};

START_TEST(test_a_refused_login_is_named_without_the_password)
{
	struct machine *machine;

	server_start(refusals[_i].server_flags);
	machine = log_in(refusals[_i].login, refusals[_i].suffix);
	daemon_await_log(&machine->daemon, refusals[_i].cause);
	ck_assert_uint_eq(fetch(machine, 0, 1), 0);
	publish(machine, 0, 1);
	ck_assert_uint_eq(fetch(machine, 0, 1), NR_BLOCKS);
	ck_assert_uint_eq(figure(machine, "remote_nodes_up"), 0);
	assert_discreet(machine);
}
END_TEST

/* With the rights that docs/remote.md lists. */
START_TEST(test_a_user_needs_few_rights_and_keeps_to_its_database)
{
	struct machine *writer;

	server_start("");
	redis_do(server, "ACL SETUSER kv on >" SECRET " ~kvp1:* +ping +select +asking "
			 "+cluster|slots +getrange +strlen +set +setnx +del");
	writer = log_in("kv:" SECRET "@", "/3");
	require_ok(kvp_namespace_invalidate(writer->space));
	publish(writer, 0, 1);
	ck_assert_int_eq(redis_do(server, "DBSIZE"), 0);
	ck_assert_uint_eq(fetch(log_in("", ""), 0, 1), 0);
	ck_assert_uint_eq(fetch(log_in("", "?db=3&username=kv&password=" SECRET), 0, 1), NR_BLOCKS);
	ck_assert_uint_eq(figure(writer, "remote_errors"), 0);
}
END_TEST

void add_remote_login_tests(TCase *tcase)
{
	tcase_add_test(tcase, test_a_password_may_be_written_in_each_usual_way);
	tcase_add_loop_test(tcase, test_a_refused_login_is_named_without_the_password, 0,
			    ARRAY_SIZE(refusals));
	tcase_add_test(tcase, test_a_user_needs_few_rights_and_keeps_to_its_database);
}
