/* oracle.c - a real Redis or Valkey gives the same replies. */
#include "tests/resp/client.h"
#include "tests/support/redis.h"

#define NR_ROUNDS 30
#define PIPELINE 100
#define MAX_WORDS 5

struct pair {
	struct test_redis redis;
	struct resp_client *ours, *theirs;
};

static void pair_start(struct pair *pair)
{
	redis_prepare(&pair->redis);
	redis_start(&pair->redis, "--databases 1");
	pair->theirs = resp_adopt(ops_connect(pair->redis.socket));
	pair->ours = resp_start("--ram 16M");
}

static void pair_finish(struct pair *pair)
{
	resp_close(pair->ours);
	resp_close(pair->theirs);
	redis_finish(&pair->redis);
}

/* Errors agree in their code, and times left in their number of digits. */
static char *gist(const char *reply)
{
	char *text = strdup(reply), *to = text;

	require(text);
	while (*reply) {
		size_t len = strcspn(reply, "\n") + 1;
		size_t kept = *reply == '-' ? strcspn(reply, " \n") : len;

		memcpy(to, reply, kept);
		if (*reply == ':' && len > 7)
			memset(to, ':', len);
		to += kept;
		reply += len;
	}
	*to = '\0';
	return text;
}

static void compare_replies(struct pair *pair, const char *command)
{
	char *ours = gist(resp_read(pair->ours)), *theirs = gist(resp_read(pair->theirs));

	require_msg(!strcmp(ours, theirs), "\"%s\" gave \"%.200s\", and on the server \"%.200s\"",
		    command, pair->ours->reply, pair->theirs->reply);
	free(ours);
	free(theirs);
}

#define PICK(random, list) (list)[kvp_random_below(random, ARRAY_SIZE(list))]

/* In a form, k is a key, v a value, n a number and o an option. One word in twelve is a slip. */
static void make_command(uint64_t *random, char *command)
{
	static const char *const forms[][2] = {
		{ "GET", "k" },	    { "SET", "kv" },	 { "set", "kvon" },  { "SET", "kvonon" },
		{ "SETEX", "knv" }, { "PSETEX", "knv" }, { "MSET", "kvkv" }, { "MGET", "kkk" },
		{ "EXISTS", "kk" }, { "DEL", "kk" },	 { "UNLINK", "k" },  { "STRLEN", "k" },
		{ "TTL", "k" },	    { "PTTL", "k" },	 { "TYPE", "k" },    { "PING", "" },
		{ "ECHO", "v" },    { "SELECT", "n" },	 { "MULTI", "" },    { "EXEC", "" },
		{ "EXEC", "" },	    { "DISCARD", "" },	 { "NOTHING", "k" }, { "FLUSHDB", "" },
	};
	static const char *const keys[] = { "a", "b", "A", "" };
	static const char *const values[] = { "", "x", "fifteen_letters", "sixteen__letters" };
	/* No expiry falls near the present. */
	static const char *const numbers[] = {
		"5000500000000",
		"5000500000000",
		"5000500000000",
		"0",
		"-1",
		"01",
		"+1",
		"1.5",
		"9223372036854775807",
		"9223372036854775808",
	};
	static const char *const options[] = { "EX", "px", "EXAT", "PXAT" };
	const char *const *form = PICK(random, forms);
	size_t nr_words = strlen(form[1]);

	if (!kvp_random_below(random, 12))
		nr_words = kvp_random_below(random, MAX_WORDS);
	command = stpcpy(command, form[0]);
	for (size_t i = 0; i < nr_words; i++) {
		char kind = i < strlen(form[1]) ? form[1][i] : 'k';

		command += sprintf(command, " %s",
				   kind == 'k' ? PICK(random, keys) :
				   kind == 'v' ? PICK(random, values) :
				   kind == 'n' ? PICK(random, numbers) :
						 PICK(random, options));
	}
}

START_TEST(test_random_commands_get_the_servers_replies)
{
	uint64_t random = test_seed(0);
	struct pair pair = { 0 };
	char commands[PIPELINE][256];

	pair_start(&pair);
	for (int round = 0; round < NR_ROUNDS; round++) {
		for (int side = 0; round == NR_ROUNDS / 2 && side < 2; side++) {
			resp_ask(side ? pair.ours : pair.theirs, "DISCARD", "");
			resp_ask(side ? pair.ours : pair.theirs, "HELLO 3", "%7");
		}
		for (int i = 0; i < PIPELINE; i++) {
			make_command(&random, commands[i]);
			resp_send(pair.ours, commands[i]);
			resp_send(pair.theirs, commands[i]);
		}
		for (int i = 0; i < PIPELINE; i++)
			compare_replies(&pair, commands[i]);
	}
	pair_finish(&pair);
}
END_TEST

START_TEST(test_typed_lines_and_odd_frames_get_the_servers_replies)
{
	static const char *const lines[] = {
		"\r\n\n*0\r\nPING\n",
		" \tECHO\t a \r\n",
		"ECHO \"a b\\x41\\x4g\\t\\q\\\\\\\"\"\n",
		"ECHO 'a\\'b\\n\"'\n",
		"ECHO a\"b c\"\n",
		"ECHO \"\"\n",
		"HELLO x\n",
		"HELLO 4\n",
		"CLIENT SETNAME \"a b\"\n",
		"CLIENT GETNAME\n",
		"CONFIG GET appendonly\n",
		"COMMAND INFO nothing\n",
		"FLUSHALL later\n",
		"ECHO \"a\"b\n",
	};
	struct pair pair = { 0 };

	pair_start(&pair);
	for (size_t i = 0; i < ARRAY_SIZE(lines); i++) {
		resp_write_text(pair.ours, lines[i]);
		resp_write_text(pair.theirs, lines[i]);
		compare_replies(&pair, lines[i]);
	}
	resp_expect_end(pair.ours);
	resp_expect_end(pair.theirs);
	pair_finish(&pair);
}
END_TEST

void resp_add_oracle_tests(Suite *suite)
{
	TCase *tcase = ops_case(suite, "oracle");

	if (!redis_is_installed()) {
		kvp_skip_tests(2, "the RESP oracle needs redis-server or valkey-server");
		return;
	}
	tcase_add_test(tcase, test_random_commands_get_the_servers_replies);
	tcase_add_test(tcase, test_typed_lines_and_odd_frames_get_the_servers_replies);
}
