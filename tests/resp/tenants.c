/* tenants.c - logins, and the walls between tenants. */
#include "tests/resp/client.h"

#define LOOPBACK "--ram 16M --resp 127.0.0.1:0"

static void start_two(void)
{
	ops_configure(OPS_TWO_TENANTS);
	daemon_start(&ops, "--ram 32M --disk DISK --disk-size 32M --login-timeout 200s");
}

START_TEST(test_a_tenant_cannot_read_probe_change_or_evict_another)
{
	const struct resp_value secret = { 1, 100 * KIB, 1 }, other = { 1, 10, 2 };
	struct resp_client *a, *b;

	start_two();
	a = resp_open("pa");
	b = resp_open("b pb");
	resp_set(a, secret);
	require(resp_get(a, secret));
	resp_ask(a, "SAVE", RESP_OK);
	require(!resp_info(b, "keyspace_hits") && !resp_info(b, "store_block_bytes"));
	require(resp_info(b, "connected_clients") == 1);
	resp_ask(b, "MGET k1", "*1\r\n" RESP_NIL);
	resp_ask(b, "EXISTS k1", ":0\r\n");
	resp_ask(b, "STRLEN k1", ":0\r\n");
	resp_ask(b, "TTL k1", ":-2\r\n");
	resp_ask(b, "DEL k1", ":0\r\n");
	resp_set(b, other);
	require(resp_get(a, secret) && resp_get(b, other));
	resp_flood(b, 100, 24 * MIB);
	require(resp_info(b, "evicted_keys"));
	resp_ask(b, "FLUSHALL", RESP_OK);
	require(resp_get(a, secret));
	resp_close(a);
	resp_close(b);
}
END_TEST

START_TEST(test_a_login_within_a_pipeline_divides_it)
{
	struct resp_client *client;

	start_two();
	client = resp_open(NULL);
	for (uint32_t i = 0; i < 20; i++) {
		resp_send(client, i % 2 ? "AUTH pa" : "AUTH pb");
		resp_send_get(client, 1);
		resp_send_set(client, (struct resp_value){ 1, 40 * KIB, i }, 0);
	}
	for (uint32_t i = 0; i < 20; i++) {
		resp_expect(client, RESP_OK);
		require(resp_read_value(client, (struct resp_value){ 1, 40 * KIB, i - 2 }) ==
			(i >= 2));
		resp_expect(client, RESP_OK);
	}
	resp_ask(client, "AUTH wrong", "-WRONGPASS");
	require(resp_get(client, (struct resp_value){ 1, 40 * KIB, 19 }));
	while (ops_figure("b", "buffer_bytes"))
		usleep(20000);
	resp_close(client);
}
END_TEST

START_TEST(test_tcp_with_a_password_serves_nothing_before_it)
{
	static const char *const commands[] = { "GET a",   "PING",	   "INFO",
						"SAVE",	   "FLUSHALL",	   "MULTI",
						"HELLO 3", "CONFIG GET *", "EXISTS a" };
	struct resp_client *client;

	ops_configure("password = secret\nlogin-timeout = 200s\n");
	daemon_start(&ops, LOOPBACK);
	client = resp_adopt(ops_connect_tcp("RESP"));
	for (size_t i = 0; i < ARRAY_SIZE(commands); i++)
		resp_ask(client, commands[i], "-NOAUTH");
	/* A stranger gets no buffer for it. */
	resp_send_set(client, (struct resp_value){ 1, MIB, 1 }, 0);
	resp_expect(client, "-NOAUTH");
	resp_ask(client, "AUTH secre", "-WRONGPASS");
	resp_ask(client, "AUTH ", "-WRONGPASS");
	resp_ask(client, "HELLO 3 AUTH nobody secret", "-WRONGPASS");
	resp_ask(client, "HELLO 3 AUTH default secret", "%7");
	resp_ask(client, "GET k1", "_\r\n");
	resp_close(client);

	client = resp_adopt(ops_connect_tcp("RESP"));
	for (int i = 0; i < 8; i++)
		resp_ask(client, "AUTH guess", "-WRONGPASS");
	resp_expect_end(client);
	resp_close(client);
	require(!daemon_has_logged(&ops, "secre") && !daemon_has_logged(&ops, "guess"));
}
END_TEST

START_TEST(test_loopback_without_a_password_is_open)
{
	const struct resp_value value = { 1, 3 * MIB, 1 };
	struct resp_client *client;

	daemon_start(&ops, LOOPBACK);
	client = resp_adopt(ops_connect_tcp("RESP"));
	resp_set(client, value);
	require(resp_get(client, value));
	resp_close(client);
}
END_TEST

void resp_add_tenant_tests(Suite *suite)
{
	TCase *tcase = ops_case(suite, "logins");

	tcase_add_test(tcase, test_a_tenant_cannot_read_probe_change_or_evict_another);
	tcase_add_test(tcase, test_a_login_within_a_pipeline_divides_it);
	tcase_add_test(tcase, test_tcp_with_a_password_serves_nothing_before_it);
	tcase_add_test(tcase, test_loopback_without_a_password_is_open);
}
