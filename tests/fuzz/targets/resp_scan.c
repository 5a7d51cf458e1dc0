/*
 * resp_scan.c - a command scans alike however it is split, and has the arguments that hiredis
 * finds in it. An inline one is translated into such a command.
 */
#include <hiredis/hiredis.h>

#include "daemon/resp/parse.h"
#include "tests/fuzz/harness/fuzz.h"

struct outcome {
	enum kvp_resp_verdict verdict;
	struct kvp_resp_scan scan;
	char cause[KVP_MESSAGE_BYTES];
};

/* Each call sees a copy of just the bytes that have arrived. */
static struct outcome scan_in_steps(struct input input, const struct kvp_resp_rules *rules,
				    size_t step_bytes)
{
	struct outcome outcome = { .verdict = KVP_RESP_PARTIAL };

	for (size_t len_bytes = 0; !outcome.verdict && len_bytes < input.len_bytes;) {
		char *copy;

		len_bytes = kvp_min(len_bytes + step_bytes, input.len_bytes);
		copy = memcpy(allocate(len_bytes), input.at, len_bytes);
		outcome.verdict = kvp_resp_scan(&outcome.scan, copy, len_bytes, rules);
		free(copy);
	}
	if (outcome.verdict >= KVP_RESP_UNFIT) {
		require_cause(true);
		snprintf(outcome.cause, sizeof(outcome.cause), "%s", kvp_error_message());
	}
	return outcome;
}

static void check_integer(const struct kvp_bytes *arg, const char *text)
{
	long long expected = strtoll(text, NULL, 10);
	int64_t number;
	char shortest[24];
	bool is_shortest =
		snprintf(shortest, sizeof(shortest), "%lld", expected) == (int)arg->len_bytes &&
		!strcmp(shortest, text);

	require(kvp_resp_integer(arg, &number) == is_shortest &&
		(!is_shortest || number == expected));
}

static void compare_with_hiredis(const char *bytes, const struct kvp_resp_scan *scan)
{
	const char *at = bytes + scan->args_offset_bytes;
	redisReader *reader = redisReaderCreate();
	redisReply *reply;

	require(reader && redisReaderFeed(reader, bytes, scan->len_bytes) == REDIS_OK);
	/* It takes no zeros before a length. */
	if (redisReaderGetReply(reader, (void **)&reply) != REDIS_OK) {
		require(memmem(bytes, scan->len_bytes, "$0", 2) || bytes[1] == '0');
		redisReaderFree(reader);
		return;
	}
	require(reply && reply->elements == scan->nr_args);
	require(!strcasecmp(reply->element[0]->str, kvp_resp_syntax[scan->verb].name));
	for (size_t i = 1; i < reply->elements; i++) {
		struct kvp_bytes arg = kvp_resp_next_arg(&at);

		require(arg.len_bytes == reply->element[i]->len &&
			!memcmp(arg.data, reply->element[i]->str, arg.len_bytes));
		check_integer(&arg, reply->element[i]->str);
	}
	require(at == bytes + scan->len_bytes);
	freeReplyObject(reply);
	redisReaderFree(reader);
}

static void check_array(struct input input, const struct kvp_resp_rules *rules, size_t step_bytes)
{
	struct outcome whole = scan_in_steps(input, rules, input.len_bytes);
	struct outcome split = scan_in_steps(input, rules, step_bytes);

	require(split.verdict == whole.verdict && !strcmp(split.cause, whole.cause));
	require(split.scan.len_bytes == whole.scan.len_bytes && split.scan.verb == whole.scan.verb);
	if (whole.verdict == KVP_RESP_WHOLE)
		compare_with_hiredis((const char *)input.at, &whole.scan);
}

static void check_inline(struct input input, const struct kvp_resp_rules *rules)
{
	static char translated[KVP_RESP_TRANSLATED_BYTES];
	const uint8_t *end = memchr(input.at, '\n', input.len_bytes);
	uint64_t line_bytes, len_bytes;
	enum kvp_resp_verdict verdict = kvp_resp_translate((const char *)input.at, input.len_bytes,
							   &line_bytes, translated, &len_bytes);

	require((verdict == KVP_RESP_PARTIAL) == !end);
	require_cause(verdict == KVP_RESP_MALFORMED);
	if (verdict != KVP_RESP_WHOLE)
		return;
	require(input.at + line_bytes == end + 1 && len_bytes <= 4 * line_bytes + 8);
	verdict =
		scan_in_steps((struct input){ (uint8_t *)translated, len_bytes }, rules, len_bytes)
			.verdict;
	require(verdict != KVP_RESP_PARTIAL && verdict != KVP_RESP_MALFORMED);
}

static void run(struct input input)
{
	uint8_t mode = take_number(&input, 1);
	const struct kvp_resp_rules rules = { 64, 256, .is_logged_in = mode & 1 };

	if (input.len_bytes && *input.at == '*')
		check_array(input, &rules, 1 + mode / 2 % 8);
	else
		check_inline(input, &rules);
}

const struct target resp_scan_target = {
	.name = "resp-scan",
	.quick_runs = 5000,
	.max_bytes = 400,
	.seeds = TEXTS("1*3\r\n$3\r\nSET\r\n$0\r\n\r\n$20\r\n-9223372036854775808\r\n",
		       "2*2\r\n$4\r\nauth\r\n$2\r\npa\r\n",
		       "3*3\r\n$4\r\nmset\r\n$1\r\n0\r\n$2\r\n10\r\n",
		       "1set \"a\\x41\\n\" 'b\\'c' \t\r\n", "1GET / HTTP/1.1\r\n"),
	.words = TEXTS("\r\n", "\r\n$", "4096", "1048577", "2147483648", "999999999999"),
	.run = run,
};
