/* parser.c - replies depend on the bytes that were sent, and not on how they were split. */
#include "tests/resp/client.h"

/* What a connection reads at once, at first. */
#define BUFFER_BYTES 16384

static const char script[] = "*3\r\n$3\r\nSET\r\n$1\r\na\r\n$12\r\n*1\r\n$4\r\nQUIT\r\n"
			     "*2\r\n$3\r\nGET\r\n$1\r\na\r\n"
			     "*2\r\n$3\r\nGET\r\n$0\r\n\r\n"
			     "\r\n*0\r\n"
			     "*3\r\n$4\r\nWHAT\r\n$2\r\n\r\n\r\n$0\r\n\r\n"
			     "set b \"x\\r\\x41 \\\"\"\n"
			     "  MGET\t'a'  b \r\n"
			     "*1\r\n$5\r\nMULTI\r\n"
			     "*3\r\n$3\r\nDEL\r\n$1\r\na\r\n$1\r\nb\r\n"
			     "PING\r\n"
			     "*1\r\n$4\r\nEXEC\r\n";
static const char replies[] = "+OK\r\n"
			      "$12\r\n*1\r\n$4\r\nQUIT\r\n"
			      "$-1\r\n"
			      "-ERR unknown command 'WHAT'\r\n"
			      "+OK\r\n"
			      "*2\r\n$12\r\n*1\r\n$4\r\nQUIT\r\n$5\r\nx\rA \"\r\n"
			      "+OK\r\n+QUEUED\r\n+QUEUED\r\n"
			      "*2\r\n:2\r\n+PONG\r\n";

/* Sends @first_bytes of @text, and the rest in @step_bytes. The caller frees all that came back. */
static char *converse(const char *text, size_t first_bytes, size_t step_bytes)
{
	struct resp_client *client = resp_open(NULL);
	char *heard = test_alloc(4096, 1);

	for (size_t len = first_bytes; *text; len = strnlen(text, step_bytes)) {
		resp_write(client, text, len);
		resp_await_read(client);
		text += len;
	}
	shutdown(client->fd, SHUT_WR);
	require(fread(heard, 1, 4096, client->in) < 4096);
	resp_close(client);
	return heard;
}

static void check_script(const char *text, size_t first_bytes, size_t step_bytes)
{
	char *heard = converse(text, first_bytes, step_bytes);

	require_msg(!strcmp(heard, replies), "split at %zu: %s", first_bytes, heard);
	free(heard);
}

START_TEST(test_every_split_gets_the_same_replies)
{
	char padded[BUFFER_BYTES + sizeof(script)];

	daemon_start(&ops, "--ram 16M");
	check_script(script, 1, 1);
	for (size_t cut = 1; cut < sizeof(script); cut++) {
		check_script(script, cut, sizeof(script));
		/* The same cut, made by the end of the daemon's buffer. */
		memset(padded, ' ', BUFFER_BYTES);
		padded[BUFFER_BYTES - cut - 1] = '\n';
		memcpy(padded + BUFFER_BYTES - cut, script, sizeof(script));
		check_script(padded, strlen(padded), 0);
	}
}
END_TEST

START_TEST(test_a_damaged_script_gets_the_same_replies_however_it_is_split)
{
	static const char marks[] = "*$\r\n0123456789-\"' \\x";
	struct resp_client *client = resp_start("--ram 16M");
	uint64_t seed = test_seed(0);

	for (int round = 0; round < 150; round++) {
		char text[sizeof(script)], *heard[2];

		memcpy(text, script, sizeof(script));
		for (int i = 0; i <= round % 3; i++) {
			seed = kvp_mix64(seed + 1);
			text[seed % strlen(script)] = marks[(seed >> 32) % strlen(marks)];
		}
		for (int i = 0; i < 2; i++) {
			resp_ask(client, "FLUSHALL", RESP_OK);
			heard[i] = converse(text, i ? 1 + seed % 60 : strlen(text), 37);
		}
		require_msg(!strcmp(heard[0], heard[1]), "%s\ngave\n%s\nand\n%s", text, heard[0],
			    heard[1]);
		free(heard[0]);
		free(heard[1]);
	}
	resp_close(client);
}
END_TEST

START_TEST(test_what_is_malformed_is_named_and_ends_its_connection)
{
	static const char *const cases[][2] = {
		{ "*-1\r\n", "invalid multibulk length" },
		{ "*99999999999\r\n", "invalid multibulk length" },
		{ "*1\n", "invalid multibulk length" },
		{ "*1\r\n:1\r\n", "expected '$', got ':'" },
		{ "*1\r\n$-1\r\n", "invalid bulk length" },
		{ "*1\r\n$18446744073709551620\r\n", "invalid bulk length" },
		{ "*3\r\n$3\r\nSET\r\n$1\r\na\r\n$1\r\nxy\r\n", "an argument goes on past" },
		{ "SET a \"x\r\n", "unbalanced quotes" },
		{ "POST / HTTP/1.1\r\n", "this port speaks RESP, not HTTP" },
		{ "GET / HTTP/1.1\r\n", "this port speaks RESP, not HTTP" },
	};
	struct resp_client *other = resp_start("--ram 16M"), *client;
	char endless[BUFFER_BYTES];

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		client = resp_open(NULL);
		resp_write_text(client, ops_format("PING\r\n%sSET a x\r\n", cases[i][0]));
		resp_expect(client, "+PONG");
		resp_expect(client, ops_format("-ERR Protocol error: %s", cases[i][1]));
		resp_expect_end(client);
		resp_close(client);
	}
	client = resp_open(NULL);
	resp_write(client, memset(endless, 'x', sizeof(endless)), sizeof(endless));
	resp_expect(client, "-ERR Protocol error: an inline command is longer");
	resp_close(client);
	resp_ask(other, "GET a", RESP_NIL);
	resp_close(other);
}
END_TEST

/* Each refusal arrives before the first of the bytes that it refuses is sent. */
START_TEST(test_limits_are_refused_at_once_and_the_connection_goes_on)
{
	struct resp_client *client = resp_start("--ram 16M");
	const struct resp_value longest = { 1, 4 * MIB, 1 };
	char *filler = memset(test_alloc(4 * MIB + 1, 1), 'x', 4 * MIB + 1), command[4200];

	resp_set(client, longest);
	resp_write_text(client, "*3\r\n$3\r\nSET\r\n$2\r\nk1\r\n$4194305\r\n");
	resp_expect(client, "-ERR a value of 4194305 bytes is longer than the limit of 4194304");
	resp_write_text(client, filler);
	resp_write_text(client, "\r\n");
	require(resp_get(client, longest));

	sprintf(command, "SET %.4095s v", filler);
	resp_ask(client, command, RESP_OK);
	sprintf(command, "GET %.4095s", filler);
	resp_ask(client, command, "$1\r\nv\r\n");
	resp_write_text(client, "*2\r\n$3\r\nGET\r\n$4096\r\n");
	resp_expect(client,
		    "-ERR a key or argument of 4096 bytes is longer than the limit of 4095");
	resp_write(client, filler, 4096);

	resp_write_text(client, "\r\n*5\r\n$4\r\nMSET\r\n$2\r\nk2\r\n$1048576\r\n");
	resp_write(client, filler, MIB);
	resp_write_text(client, "\r\n$2\r\nk3\r\n$4194304\r\n");
	resp_expect(client, "-ERR the command is longer than");
	resp_write(client, filler, 4 * MIB);
	resp_write_text(client, "\r\n");
	resp_ask(client, "EXISTS k2 k3", ":0\r\n");

	resp_write_text(client, "*1048577\r\n");
	resp_expect(client, "-ERR 1048577 arguments are more than the limit");
	resp_close(client);
	free(filler);
}
END_TEST

void resp_add_parser_tests(Suite *suite)
{
	TCase *tcase = ops_case(suite, "parser");

	tcase_add_test(tcase, test_every_split_gets_the_same_replies);
	tcase_add_test(tcase, test_a_damaged_script_gets_the_same_replies_however_it_is_split);
	tcase_add_test(tcase, test_what_is_malformed_is_named_and_ends_its_connection);
	tcase_add_test(tcase, test_limits_are_refused_at_once_and_the_connection_goes_on);
}
