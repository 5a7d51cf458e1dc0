/* commands.c - what each command answers. */
#include "tests/resp/client.h"

struct step {
	const char *command, *reply;
};

static void play(const struct step *steps, size_t nr_steps)
{
	struct resp_client *client = resp_start("--ram 16M");

	for (size_t i = 0; i < nr_steps; i++)
		resp_ask(client, steps[i].command, steps[i].reply);
	resp_close(client);
}

START_TEST(test_keys_are_set_read_and_deleted)
{
	static const struct step steps[] = {
		{ "GET a", RESP_NIL },
		{ "SET a 1", RESP_OK },
		{ "sEt a 22", RESP_OK },
		{ "get a", "$2\r\n22\r\n" },
		{ "GET A", RESP_NIL },
		{ "MSET b 3 c  b 4", RESP_OK },
		{ "MGET a x b c a", "*5\r\n$2\r\n22\r\n$-1\r\n$1\r\n4\r\n$0\r\n\r\n$2\r\n22\r\n" },
		{ "SET  nameless", RESP_OK },
		{ "GET ", "$8\r\nnameless\r\n" },
		{ "SET a\r\nb \r\n", RESP_OK },
		{ "GET a\r\nb", "$2\r\n\r\n\r\n" },
		{ "EXISTS a x c a", ":3\r\n" },
		{ "STRLEN a", ":2\r\n" },
		{ "STRLEN x", ":0\r\n" },
		{ "TYPE c", "+string\r\n" },
		{ "DEL a x a c", ":2\r\n" },
		{ "TYPE c", "+none\r\n" },
		{ "UNLINK b", ":1\r\n" },
		{ "EXISTS a b c", ":0\r\n" },
		{ "SAVE", RESP_OK },
		{ "FLUSHALL later", "-ERR syntax error" },
		{ "EXISTS ", ":1\r\n" },
		{ "FLUSHDB ASYNC", RESP_OK },
		{ "EXISTS ", ":0\r\n" },
	};

	play(steps, ARRAY_SIZE(steps));
}
END_TEST

START_TEST(test_a_refused_command_changes_nothing)
{
	static const struct step steps[] = {
		{ "SET a old", RESP_OK },
		{ "SET a", "-ERR wrong number of arguments for 'set'" },
		{ "MSET a new b", "-ERR wrong number of arguments for 'mset'" },
		{ "SET a new NX", "-ERR SET's option NX is not supported" },
		{ "SET a new EX", "-ERR syntax error" },
		{ "SET a new EX 1 PX 1", "-ERR syntax error" },
		{ "SET a new EX 0", "-ERR invalid expire time" },
		{ "SET a new EX 9223372036854775807", "-ERR invalid expire time" },
		{ "SET a new PX 9223372036854775808", "-ERR value is not an integer" },
		{ "SETEX a -5 new", "-ERR invalid expire time in 'setex'" },
		{ "PSETEX a 1.5 new", "-ERR value is not an integer" },
		{ "APPEND a new", "-ERR unknown command 'APPEND'\r\n" },
		{ "x\r\n+OK", "-ERR unknown command 'x??+OK'\r\n" },
		{ "GET a", "$3\r\nold\r\n" },
	};

	play(steps, ARRAY_SIZE(steps));
}
END_TEST

START_TEST(test_handshakes_are_answered)
{
	static const struct step steps[] = {
		{ "PING", "+PONG\r\n" },
		{ "PING hi", "$2\r\nhi\r\n" },
		{ "ECHO hi", "$2\r\nhi\r\n" },
		{ "SELECT 0", RESP_OK },
		{ "SELECT 1", "-ERR DB index is out of range" },
		{ "CLIENT SETINFO LIB-NAME x", RESP_OK },
		{ "CLIENT GETNAME", RESP_NIL },
		{ "CLIENT SETNAME a\nb", "-ERR a client's name" },
		{ "CLIENT KILL x", "-ERR unknown subcommand 'KILL'" },
		{ "CONFIG GET save", "*2\r\n$4\r\nsave\r\n$0\r\n\r\n" },
		{ "CONFIG GET MAXMEM*", "*2\r\n$9\r\nmaxmemory\r\n$8\r\n16777216\r\n" },
		{ "CONFIG GET dir", "*0\r\n" },
		{ "CONFIG SET save x", "-ERR unknown subcommand 'SET'" },
		{ "COMMAND", "*29\r\n*10\r\n$3\r\nget\r\n:2\r\n" },
		{ "COMMAND INFO nothing", "*1\r\n$-1\r\n" },
		{ "INFO cluster", "$30\r\n# Cluster\r\ncluster_enabled:0\r\n\r\n" },
		{ "HELLO 4", "-NOPROTO" },
		{ "HELLO 3 AUTH x", "-ERR syntax error" },
		{ "HELLO", "*14\r\n$6\r\nserver\r\n$7\r\nkvpager\r\n" },
		{ "HELLO 3 SETNAME me", "%7\r\n$6\r\nserver\r\n" },
		{ "CLIENT GETNAME", "$2\r\nme\r\n" },
		{ "MGET a", "*1\r\n_\r\n" },
		{ "CONFIG GET appendonly", "%1\r\n" },
		{ "HELLO 2", "*14\r\n" },
		{ "GET a", RESP_NIL },
	};

	play(steps, ARRAY_SIZE(steps));
}
END_TEST

START_TEST(test_a_transaction_runs_at_exec_or_not_at_all)
{
	static const struct step steps[] = {
		{ "EXEC", "-ERR EXEC without MULTI" },
		{ "MULTI", RESP_OK },
		{ "SET a 1", "+QUEUED" },
		{ "MULTI", "-ERR MULTI calls can not be nested" },
		{ "GET a", "+QUEUED" },
		{ "GET b", "+QUEUED" },
		{ "EXEC", "*3\r\n+OK\r\n$1\r\n1\r\n$-1\r\n" },
		{ "MULTI", RESP_OK },
		{ "DEL a", "+QUEUED" },
		{ "DISCARD", RESP_OK },
		{ "MULTI", RESP_OK },
		{ "DEL a", "+QUEUED" },
		{ "AUTH x", "-ERR Command not allowed inside a transaction" },
		{ "DEL a", "+QUEUED" },
		{ "EXEC", "-EXECABORT" },
		{ "MULTI", RESP_OK },
		{ "EXEC", "*0\r\n" },
		{ "GET a", "$1\r\n1\r\n" },
	};

	play(steps, ARRAY_SIZE(steps));
}
END_TEST

START_TEST(test_values_expire)
{
	static const char *const lasting[] = { "SET a v EX 1000", "SET a v px 1000000",
					       "SETEX a 1000 v", "PSETEX a 1000000 v" };
	struct resp_client *client = resp_start("--ram 16M");

	for (size_t i = 0; i <= ARRAY_SIZE(lasting); i++) {
		resp_ask(client,
			 i < ARRAY_SIZE(lasting) ?
				 lasting[i] :
				 ops_format("SET a v EXAT %ld", (long)time(NULL) + 1000),
			 RESP_OK);
		ck_assert_int_gt(resp_number(client, "PTTL a"), 700000);
		ck_assert_int_le(resp_number(client, "TTL a"), 1000);
		resp_ask(client, "GET a", "$1\r\nv\r\n");
		resp_ask(client, "SET a w", RESP_OK);
		resp_ask(client, "TTL a", ":-1\r\n");
	}
	resp_ask(client, "SET a v PXAT 1", RESP_OK);
	resp_ask(client, "GET a", RESP_NIL);
	resp_ask(client, "SET a v PX 1", RESP_OK);
	usleep(5000);
	resp_ask(client, "GET a", RESP_NIL);
	resp_ask(client, "EXISTS a", ":0\r\n");
	resp_ask(client, "TTL a", ":-2\r\n");
	resp_ask(client, "DEL a", ":0\r\n");
	resp_close(client);
}
END_TEST

START_TEST(test_info_counts_hits_and_clients)
{
	struct resp_client *client = resp_start("--ram 16M"), *other = resp_open(NULL);

	resp_ask(other, "SET a 1", RESP_OK);
	resp_ask(other, "MGET a a b", "*3");
	ck_assert_uint_eq(resp_info(client, "keyspace_hits"), 2);
	ck_assert_uint_eq(resp_info(client, "keyspace_misses"), 1);
	ck_assert_uint_eq(resp_info(client, "connected_clients"), 2);
	resp_write_text(other, "QUIT\r\nDEL a\r\n");
	resp_expect(other, RESP_OK);
	resp_expect_end(other);
	ck_assert_uint_eq(resp_info(client, "connected_clients"), 1);
	resp_ask(client, "EXISTS a", ":1\r\n");
	resp_close(other);
	resp_close(client);
}
END_TEST

/* Its replies are far more than a socket holds. */
START_TEST(test_a_pipeline_keeps_its_order_though_nothing_is_read_meanwhile)
{
	struct resp_client *client = resp_start("--ram 64M");
	const uint32_t nr_rounds = 3000;

	for (uint32_t i = 0; i < nr_rounds; i++) {
		resp_send_set(client, (struct resp_value){ i % 7, i, i }, 0);
		resp_send_get(client, i % 7);
	}
	require(!shutdown(client->fd, SHUT_WR));
	for (uint32_t i = 0; i < nr_rounds; i++) {
		resp_expect(client, RESP_OK);
		require(resp_read_value(client, (struct resp_value){ i % 7, i, i }));
	}
	resp_expect_end(client);
	resp_close(client);
}
END_TEST

void resp_add_command_tests(Suite *suite)
{
	TCase *tcase = ops_case(suite, "commands");

	tcase_add_test(tcase, test_keys_are_set_read_and_deleted);
	tcase_add_test(tcase, test_a_refused_command_changes_nothing);
	tcase_add_test(tcase, test_handshakes_are_answered);
	tcase_add_test(tcase, test_a_transaction_runs_at_exec_or_not_at_all);
	tcase_add_test(tcase, test_values_expire);
	tcase_add_test(tcase, test_info_counts_hits_and_clients);
	tcase_add_test(tcase, test_a_pipeline_keeps_its_order_though_nothing_is_read_meanwhile);
}
