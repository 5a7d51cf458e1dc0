/* programs.c - Redis's own programs, unchanged. */
#include "tests/resp/client.h"

/* Runs a shell's line in the daemon's folder. Returns all that it printed, which is static. */
static const char *run(const char *line)
{
	static char text[1 << 16];
	FILE *shell = popen(ops_format("cd %s && { %s; } 2>&1", ops.dir, line), "re");

	require(shell);
	text[fread(text, 1, sizeof(text) - 1, shell)] = '\0';
	require_msg(!pclose(shell), "%s failed: %.1000s", line, text);
	return text;
}

#define CLI "REDISCLI_AUTH=pa redis-cli -s resp.sock "

START_TEST(test_redis_cli_works)
{
	ops_configure(OPS_TWO_TENANTS);
	daemon_start(&ops, "--ram 32M");
	ck_assert_str_eq(run(CLI "SET 'a b' c EX 1000"), "OK\n");
	ck_assert_str_eq(run(CLI "-3 --user a --no-raw MGET 'a b' x"), "1) \"c\"\n2) (nil)\n");
	ck_assert_str_eq(run("printf 'PING\\nDEL \"a b\"\\nSAVE\\n' | " CLI), "PONG\n1\nOK\n");
	ck_assert_str_eq(run("head -c 1000000 /dev/urandom >value && " CLI "-x SET v <value && " CLI
			     "GET v | head -c -1 | cmp - value"),
			 "OK\n");
	assert_contains(run("seq -f 'SET k%g v' 5000 | " CLI "--pipe"), "errors: 0, replies: 5000");
	ck_assert_str_eq(run(CLI "EXISTS k1 k5000 k5001"), "2\n");
	assert_contains(run(CLI "INFO"), "kvpager_version:");
	assert_contains(run("redis-cli -s resp.sock GET v"), "NOAUTH");
}
END_TEST

START_TEST(test_redis_benchmark_works)
{
	struct resp_client *client = resp_start("--ram 64M");
	const char *text = run("redis-benchmark -s resp.sock --csv -n 1000 -t ping,set,get,mset && "
			       "redis-benchmark -s resp.sock --csv -n 320 -c 4 -P 16 -d 65536 "
			       "-t set,get");

	assert_contains(text, "\"PING_INLINE\",");
	assert_contains(text, "\"MSET (10 keys)\",");
	require_msg(!strcasestr(text, "warning") && !strcasestr(text, "error"), "%.1000s", text);
	ck_assert_uint_ge(resp_info(client, "keyspace_hits"), 1320);
	resp_ask(client, "STRLEN key:__rand_int__", ":65536\r\n");
	resp_close(client);
}
END_TEST

void resp_add_program_tests(Suite *suite)
{
	TCase *tcase = ops_case(suite, "programs");

	if (ops_has_program("redis-cli", 1))
		tcase_add_test(tcase, test_redis_cli_works);
	if (ops_has_program("redis-benchmark", 1))
		tcase_add_test(tcase, test_redis_benchmark_works);
}
