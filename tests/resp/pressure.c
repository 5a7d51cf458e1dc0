/* pressure.c - clients that are slow, greedy or gone, and what the others notice of them. */
#include <poll.h>

#include "tests/resp/client.h"

/* A daemon that waited for a slow client would outlast the test. */
#define PATIENT "--stall-timeout 1000s"

static void await_clients(struct resp_client *client, uint64_t count)
{
	while (resp_info(client, "connected_clients") != count)
		usleep(2000);
}

/* Sends all of a SET of zeros but its last @missing_bytes. */
static struct resp_client *begin_set(uint32_t key, uint32_t len_bytes, uint32_t missing_bytes)
{
	struct resp_client *client = resp_open(NULL);
	char *zeros = test_alloc(len_bytes, 1);

	resp_write_text(client,
			ops_format("*3\r\n$3\r\nSET\r\n$4\r\nk%03u\r\n$%u\r\n", key, len_bytes));
	resp_write(client, zeros, len_bytes - missing_bytes);
	resp_await_read(client);
	free(zeros);
	return client;
}

static struct resp_client *ask_and_never_read(uint32_t key)
{
	struct resp_client *client = resp_open(NULL);

	for (int i = 0; i < 100; i++)
		resp_send_get(client, key);
	require(poll(&(struct pollfd){ client->fd, POLLIN, 0 }, 1, -1) == 1);
	return client;
}

START_TEST(test_slow_clients_delay_no_other_and_are_served_in_the_end)
{
	struct resp_client *client = resp_start("--ram 64M " PATIENT), *slow[43];
	const struct resp_value value = { 1, 300 * KIB, 1 };

	resp_set(client, value);
	/* Together they announce ten times the RAM. */
	for (uint32_t i = 0; i < 40; i++)
		slow[i] = begin_set(100 + i, 16 * MIB, 16 * MIB - 10);
	slow[40] = begin_set(200, MIB, 1);
	slow[41] = resp_open(NULL);
	resp_write_text(slow[41], "MULTI\r\nGET k1\r\n*2\r\n$3\r\nGE");
	slow[42] = ask_and_never_read(value.key);

	resp_set(client, (struct resp_value){ 2, 2 * MIB, 1 });
	require(resp_get(client, (struct resp_value){ 2, 2 * MIB, 1 }));
	resp_ask(client, "SAVE", RESP_OK);
	await_clients(client, 1 + ARRAY_SIZE(slow));

	resp_write_text(slow[40], "x\r\n");
	resp_expect(slow[40], RESP_OK);
	resp_ask(client, "STRLEN k200", ":1048576\r\n");
	for (int i = 0; i < 100; i++)
		require(resp_read_value(slow[42], value));
	for (size_t i = 0; i < ARRAY_SIZE(slow); i++)
		resp_close(slow[i]);
	resp_close(client);
}
END_TEST

START_TEST(test_who_holds_buffers_and_stalls_is_closed_but_not_who_idles)
{
	struct resp_client *idle = resp_start("--ram 64M --stall-timeout 500ms");
	struct resp_client *writer, *reader;

	resp_set(idle, (struct resp_value){ 100, MIB, 1 });
	writer = begin_set(100, MIB, 1);
	reader = ask_and_never_read(100);
	resp_expect_end(writer);
	daemon_await_log(&ops, "without moving a byte");
	await_clients(idle, 1);
	require(resp_get(idle, (struct resp_value){ 100, MIB, 1 }));
	resp_close(writer);
	resp_close(reader);
	resp_close(idle);
}
END_TEST

START_TEST(test_clients_that_vanish_leave_nothing_behind)
{
	struct resp_client *client = resp_start("--ram 32M " PATIENT);
	uint32_t nr_descriptors;

	resp_set(client, (struct resp_value){ 100, MIB, 1 });
	nr_descriptors = daemon_nr_descriptors(&ops);
	for (uint32_t i = 0; i < 20; i++) {
		resp_close(begin_set(100, MIB, 1 + i * 50000));
		resp_close(ask_and_never_read(100));
	}
	await_clients(client, 1);
	while (ops_figure("default", "buffer_bytes") ||
	       daemon_nr_descriptors(&ops) > nr_descriptors)
		usleep(20000);
	require(resp_get(client, (struct resp_value){ 100, MIB, 1 }));
	resp_close(client);
}
END_TEST

static void *set_and_get(void *arg)
{
	struct resp_client *client = resp_open(NULL);
	struct resp_value *value = arg;
	uint32_t nr_hits = 0;

	for (value->stamp = 0; value->stamp < 3; value->stamp++) {
		resp_set(client, *value);
		nr_hits += resp_get(client, *value);
	}
	value->stamp = nr_hits;
	resp_close(client);
	return NULL;
}

START_TEST(test_more_large_values_than_the_buffers_hold_take_turns)
{
	struct resp_value values[12];
	pthread_t threads[ARRAY_SIZE(values)];
	uint32_t nr_hits = 0;

	daemon_start(&ops, RESP_DISK);
	for (uint32_t i = 0; i < ARRAY_SIZE(values); i++) {
		values[i] = (struct resp_value){ i, (1 + i % 3) * MIB, 0 };
		require(!pthread_create(&threads[i], NULL, set_and_get, &values[i]));
	}
	for (uint32_t i = 0; i < ARRAY_SIZE(values); i++) {
		require(!pthread_join(threads[i], NULL));
		nr_hits += values[i].stamp;
	}
	/* Only a machine that stalls for seconds has a value dropped. */
	ck_assert_uint_eq(nr_hits == 3 * ARRAY_SIZE(values),
			  !daemon_has_logged(&ops, "a value is dropped"));
	ck_assert_uint_gt(nr_hits, ARRAY_SIZE(values));
}
END_TEST

/* The rival never stalls, and has most of the buffers. */
static void *trickle(void *arg)
{
	const struct resp_client *rival = arg;

	while (send(rival->fd, "x", 1, MSG_NOSIGNAL) == 1)
		usleep(10000);
	return NULL;
}

START_TEST(test_a_value_that_is_dropped_is_acknowledged_and_ends_the_earlier_one)
{
	struct resp_client *client = resp_start("--ram 16M " PATIENT), *rival;
	pthread_t thread;

	resp_set(client, (struct resp_value){ 1, 10, 1 });
	rival = begin_set(100, 4 * MIB, 64 * KIB);
	require(!pthread_create(&thread, NULL, trickle, rival));
	resp_set(client, (struct resp_value){ 1, 3 * MIB, 2 });
	require(daemon_has_logged(&ops, "a value is dropped"));
	resp_ask(client, "GET k1", RESP_NIL);
	require(!shutdown(rival->fd, SHUT_RDWR) && !pthread_join(thread, NULL));
	await_clients(client, 1);
	resp_set(client, (struct resp_value){ 1, 3 * MIB, 3 });
	require(resp_get(client, (struct resp_value){ 1, 3 * MIB, 3 }));
	resp_close(rival);
	resp_close(client);
}
END_TEST

/* There is no buffer for the reply beside the one that has the transaction. */
START_TEST(test_who_waits_for_buffers_that_it_holds_itself_is_told)
{
	struct resp_client *client = resp_start("--ram 16M " PATIENT), *other = resp_open(NULL);
	const struct resp_value value = { 1, 3 * MIB, 1 };

	resp_set(client, value);
	resp_ask(client, "MULTI", RESP_OK);
	resp_ask(client, "GET k1", "+QUEUED");
	resp_send_set(client, (struct resp_value){ 1, 3 * MIB, 2 }, 0);
	resp_expect(client, "+QUEUED");
	resp_ask(client, "EXEC", "*2\r\n-OOM no buffer of 3.0 MiB has come free");
	resp_expect_end(client);
	require(resp_get(other, value));
	resp_close(other);
	resp_close(client);
}
END_TEST

START_TEST(test_it_stops_whatever_its_clients_are_doing)
{
	struct resp_client *client = resp_start(RESP_DISK " " PATIENT), *writer, *reader;

	resp_set(client, (struct resp_value){ 1, 300 * KIB, 1 });
	writer = begin_set(100, MIB, 1);
	reader = ask_and_never_read(1);
	for (int i = 0; i < 50; i++)
		resp_write_text(client, "SET a b\r\nSAVE\r\n");
	daemon_stop(&ops, SIGTERM);
	resp_close(writer);
	resp_close(reader);
	resp_close(client);
	client = resp_start(RESP_DISK);
	require(resp_get(client, (struct resp_value){ 1, 300 * KIB, 1 }));
	resp_ask(client, "EXISTS k100", ":0\r\n");
	resp_close(client);
}
END_TEST

void resp_add_pressure_tests(Suite *suite)
{
	TCase *tcase = ops_case(suite, "pressure");

	tcase_add_test(tcase, test_slow_clients_delay_no_other_and_are_served_in_the_end);
	tcase_add_test(tcase, test_who_holds_buffers_and_stalls_is_closed_but_not_who_idles);
	tcase_add_test(tcase, test_clients_that_vanish_leave_nothing_behind);
	tcase_add_test(tcase, test_more_large_values_than_the_buffers_hold_take_turns);
	tcase_add_test(tcase,
		       test_a_value_that_is_dropped_is_acknowledged_and_ends_the_earlier_one);
	tcase_add_test(tcase, test_who_waits_for_buffers_that_it_holds_itself_is_told);
	tcase_add_test(tcase, test_it_stops_whatever_its_clients_are_doing);
}
