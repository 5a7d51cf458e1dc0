/* outages.c - servers that hang, die, are full or are something else. */
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "tests/remote/fleet.h"

/* The server stays stopped, so a get that waited for it would never return. */
START_TEST(test_a_stopped_server_is_a_miss_until_it_goes_on)
{
	struct machine *reader;
	uint64_t nr_timeouts;

	server_start("");
	publish(machine_start(NULL, ""), 0, 1);
	reader = machine_start(NULL, BRIEF_TIMEOUT);
	await_condition(peek(reader, 0, 1) == NR_BLOCKS);
	redis_freeze(server);
	ck_assert_uint_eq(peek(reader, 0, 1), 0);
	ck_assert_uint_eq(figure(reader, "remote_nodes_up"), 0);
	nr_timeouts = figure(reader, "remote_timeouts");
	ck_assert_uint_gt(nr_timeouts, 0);
	ck_assert(daemon_has_logged(&reader->daemon, "is down: it did not answer within 200 ms"));

	/* Nothing waits for it again, and the local tiers go on. */
	publish(reader, 100, 1);
	ck_assert_uint_eq(fetch(reader, 100, 1), NR_BLOCKS);
	ck_assert_uint_eq(probe(reader, 0), 0);
	ck_assert_uint_eq(figure(reader, "remote_timeouts"), nr_timeouts);
	ck_assert_uint_eq(figure(reader, "remote_declined_blocks"), NR_BLOCKS);

	/* Its late answers are not taken for those of later requests. */
	redis_thaw(server);
	await_condition(peek(reader, 0, 1) == NR_BLOCKS);
	ck_assert_uint_eq(figure(reader, "remote_checksum_errors"), 0);
	daemon_await_log(&reader->daemon, "is up");
}
END_TEST

START_TEST(test_a_daemon_starts_and_stops_beside_a_stopped_server)
{
	struct machine *machine;

	server_start("");
	machine = machine_start(NULL, "");
	ck_assert_uint_eq(probe(machine, 0), 0);
	redis_freeze(server);
	publish(machine_start(NULL, BRIEF_TIMEOUT), 0, 1);
	/* Its own timeout is far longer than this takes. */
	machine_stop(machine, SIGTERM);
}
END_TEST

START_TEST(test_a_dead_server_is_a_miss_until_it_is_back)
{
	struct machine *writer, *reader;
	uint32_t nr_descriptors = 0;

	redis_prepare(server);
	writer = machine_start(NULL, "");
	reader = machine_start(ops_format("unix://%s", server->socket), "");
	ck_assert(daemon_has_logged(&writer->daemon, "is down: Connection refused"));
	for (uint64_t round = 0; round < 3; round++) {
		ck_assert_uint_eq(peek(reader, 0, 1), 0);
		publish(writer, 0, 1);
		redis_start(server, "");
		await_nodes_up(writer, 1);
		await_nodes_up(reader, 1);
		publish(writer, 0, 1);
		ck_assert_uint_eq(peek(reader, 0, 1), NR_BLOCKS);
		if (!round)
			nr_descriptors = daemon_nr_descriptors(&reader->daemon);
		await_condition(daemon_nr_descriptors(&reader->daemon) <= nr_descriptors);
		redis_kill(server);
	}
	ck_assert_uint_gt(figure(reader, "remote_errors"), 0);
}
END_TEST

START_TEST(test_connections_that_the_server_closed_cost_no_miss)
{
	struct machine *reader;

	server_start("");
	publish(machine_start(NULL, ""), 0, 1);
	reader = machine_start(NULL, "");
	ck_assert_uint_eq(peek(reader, 0, 1), NR_BLOCKS);
	ck_assert_int_gt(redis_do(server, "CLIENT KILL TYPE normal"), 0);
	ck_assert_uint_eq(peek(reader, 0, 1), NR_BLOCKS);
}
END_TEST

START_TEST(test_a_full_server_declines_writes_and_still_serves)
{
	struct machine *writer, *reader;

	server_start("");
	writer = machine_start(NULL, "");
	reader = machine_start(NULL, "");
	publish(writer, 0, 1);
	redis_do(server, "CONFIG SET maxmemory 1");
	publish(writer, 100, 1);
	ck_assert_uint_eq(figure(writer, "remote_declined_blocks"), NR_BLOCKS);
	ck_assert(daemon_has_logged(&writer->daemon, "refuses: OOM"));
	ck_assert_uint_eq(fetch(writer, 100, 1), NR_BLOCKS);
	ck_assert_uint_eq(peek(reader, 0, 1), NR_BLOCKS);
	ck_assert_uint_eq(peek(reader, 100, 1), 0);
	redis_do(server, "CONFIG SET maxmemory 0");
	publish(writer, 100, 1);
	ck_assert_uint_eq(peek(reader, 100, 1), NR_BLOCKS);
}
END_TEST

START_TEST(test_a_server_that_evicts_gives_what_it_has)
{
	const uint32_t count = 256;
	struct machine *writer;
	uint32_t nr_hits;

	server_start("--maxmemory 8mb --maxmemory-policy allkeys-lru");
	writer = machine_start(NULL, "");
	put_range(writer->space, KVP_BLOCKS_CHAIN, 0, count, 1, 64 * KIB);
	require_ok(kvp_pager_flush(writer->client.pager));
	nr_hits =
		get_range(machine_start(NULL, "")->space, KVP_BLOCKS_CHAIN, 0, count, 1, 64 * KIB);
	ck_assert_msg(nr_hits && nr_hits < count, "%u hits", nr_hits);
}
END_TEST

START_TEST(test_a_server_with_too_many_clients_is_down)
{
	struct machine *machine;

	server_start("--maxclients 1");
	machine = machine_start(NULL, "");
	ck_assert_uint_eq(fetch(machine, 0, 1), 0);
	ck_assert_uint_eq(figure(machine, "remote_nodes_up"), 0);
	ck_assert(!daemon_has_logged(&machine->daemon, "is up"));
	daemon_await_log(&machine->daemon, "is down: ERR max number of clients");
	redis_do(server, "CONFIG SET maxclients 100");
	await_nodes_up(machine, 1);
}
END_TEST

START_TEST(test_of_single_servers_the_first_that_answers_is_used)
{
	struct machine *machine;

	server_start("");
	redis_prepare(&servers[1]);
	redis_start(&servers[1], "");
	machine = machine_start(
		ops_format("127.0.0.1:%u,127.0.0.1:%u", server->port, servers[1].port), "");
	publish(machine, 0, 1);
	ck_assert_uint_eq(count_keys(server, BLOCK_KEYS), NR_BLOCKS);
	ck_assert_uint_eq(count_keys(&servers[1], BLOCK_KEYS), 0);
	redis_kill(server);
	while (count_keys(&servers[1], BLOCK_KEYS) < NR_BLOCKS)
		publish(machine, 0, 1);
}
END_TEST

START_TEST(test_a_server_may_have_a_name)
{
	server_start("--bind 127.0.0.1 -::1");
	publish(machine_start(ops_format("localhost:%u", server->port), ""), 0, 1);
	ck_assert_uint_eq(count_keys(server, BLOCK_KEYS), NR_BLOCKS);
}
END_TEST

START_TEST(test_a_server_of_another_protocol_is_down)
{
	struct test_daemon *web = &machine_create(NULL)->daemon;
	struct machine *machine;

	daemon_start(web, ops_format("--ram 16M --metrics %s/http", web->dir));
	machine = machine_start(ops_format("%s/http", web->dir), "");
	daemon_await_log(&machine->daemon, "is down: it does not speak RESP");
	ck_assert_uint_eq(fetch(machine, 0, 1), 0);
	daemon_stop(web, SIGTERM);
}
END_TEST

START_TEST(test_a_server_that_declares_a_huge_reply_is_down)
{
	static const char *const replies[] = { "*2000000000\r\n",
					       "*9\r\n*9\r\n*9\r\n*9\r\n*9\r\n*9\r\n*9\r\n" };
	struct sockaddr_un name = { .sun_family = AF_UNIX };
	int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), fd;
	struct machine *machine = machine_create(NULL);

	snprintf(name.sun_path, sizeof(name.sun_path), "%.90s/liar", machine->daemon.dir);
	require(!bind(listener, (struct sockaddr *)&name, sizeof(name)) && !listen(listener, 8));
	if (!fork()) {
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		while ((fd = accept(listener, NULL, NULL)) >= 0)
			send(fd, replies[_i], strlen(replies[_i]), MSG_NOSIGNAL);
		_exit(1);
	}
	machine_boot(machine, name.sun_path, "");
	daemon_await_log(&machine->daemon, "an array is larger than any map of slots");
	ck_assert_uint_eq(fetch(machine, 0, 1), 0);
	close(listener);
}
END_TEST

void add_remote_outage_tests(TCase *tcase)
{
	tcase_add_test(tcase, test_a_stopped_server_is_a_miss_until_it_goes_on);
	tcase_add_test(tcase, test_a_daemon_starts_and_stops_beside_a_stopped_server);
	tcase_add_test(tcase, test_a_dead_server_is_a_miss_until_it_is_back);
	tcase_add_test(tcase, test_connections_that_the_server_closed_cost_no_miss);
	tcase_add_test(tcase, test_a_full_server_declines_writes_and_still_serves);
	tcase_add_test(tcase, test_a_server_that_evicts_gives_what_it_has);
	tcase_add_test(tcase, test_a_server_with_too_many_clients_is_down);
	tcase_add_test(tcase, test_of_single_servers_the_first_that_answers_is_used);
	tcase_add_test(tcase, test_a_server_may_have_a_name);
	tcase_add_test(tcase, test_a_server_of_another_protocol_is_down);
	tcase_add_loop_test(tcase, test_a_server_that_declares_a_huge_reply_is_down, 0, 2);
}
