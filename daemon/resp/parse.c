/* parse.c - scan commands that come as arrays of strings. */
#include "daemon/resp/parse.h"

#include <inttypes.h>
#include <string.h>

#include "base/error.h"
#include "base/util.h"

#define MAX_LENGTH_DIGITS 12

struct kvp_resp_excerpt kvp_resp_excerpt(const struct kvp_bytes *arg)
{
	struct kvp_resp_excerpt excerpt = { 0 };
	uint64_t len_bytes = kvp_min(arg->len_bytes, sizeof(excerpt.text) - sizeof("..."));
	const char *text = arg->data;

	for (uint64_t i = 0; i < len_bytes; i++)
		excerpt.text[i] = text[i] >= ' ' && text[i] <= '~' ? text[i] : '?';
	if (len_bytes < arg->len_bytes)
		memcpy(excerpt.text + len_bytes, "...", sizeof("..."));
	return excerpt;
}

static bool is_digit(char c)
{
	return c >= '0' && c <= '9';
}

bool kvp_resp_integer(const struct kvp_bytes *arg, int64_t *out)
{
	const char *at = arg->data, *end = at + arg->len_bytes;
	int sign = at < end && *at == '-' ? -1 : 1;
	int64_t number = 0;

	at += sign < 0;
	if (at == end || (*at == '0' && arg->len_bytes > 1))
		return false;
	for (; at < end; at++)
		if (!is_digit(*at) || __builtin_mul_overflow(number, 10, &number) ||
		    __builtin_add_overflow(number, sign * (*at - '0'), &number))
			return false;
	*out = number;
	return true;
}

/* A line of @mark and a length, such as "$12\r\n". */
static enum kvp_resp_verdict scan_length(struct kvp_resp_scan *scan, const char *bytes,
					 const char *end, char mark, uint64_t *length)
{
	const char *at = bytes + scan->len_bytes, *digits;

	if (at == end)
		return KVP_RESP_PARTIAL;
	if (*at != mark)
		return kvp_fail(KVP_RESP_MALFORMED, "expected '%c', got '%s'", mark,
				kvp_resp_excerpt(&(struct kvp_bytes){ at, 1 }).text);
	digits = ++at;
	for (*length = 0; at < end && is_digit(*at) && at < digits + MAX_LENGTH_DIGITS; at++)
		*length = 10 * *length + (*at - '0');
	if (at == end || (at > digits && *at == '\r' && at + 1 == end))
		return KVP_RESP_PARTIAL;
	if (at == digits || at[0] != '\r' || at[1] != '\n' || (mark == '*' && *length > INT32_MAX))
		return kvp_fail(KVP_RESP_MALFORMED, "invalid %s length",
				mark == '*' ? "multibulk" : "bulk");
	scan->len_bytes = at + 2 - bytes;
	return KVP_RESP_WHOLE;
}

static enum kvp_resp_verdict scan_count(struct kvp_resp_scan *scan, const char *bytes,
					const char *end)
{
	uint64_t count;
	enum kvp_resp_verdict verdict = scan_length(scan, bytes, end, '*', &count);

	if (verdict != KVP_RESP_WHOLE)
		return verdict;
	scan->nr_args = count;
	if (count > KVP_RESP_MAX_ARGS)
		return kvp_fail(KVP_RESP_TOO_LARGE,
				"%" PRIu64 " arguments are more than the limit of %u", count,
				KVP_RESP_MAX_ARGS);
	return count ? KVP_RESP_WHOLE : KVP_RESP_NOTHING;
}

static enum kvp_resp_verdict judge_length(const struct kvp_resp_scan *scan, uint64_t len_bytes,
					  const struct kvp_resp_rules *rules)
{
	bool is_value = scan->nr_seen && kvp_resp_arg_is_value(scan->verb, scan->nr_seen);
	uint64_t limit_bytes = is_value ? rules->max_value_bytes : KVP_RESP_MAX_KEY_BYTES;

	if (len_bytes > limit_bytes)
		return kvp_fail(KVP_RESP_TOO_LARGE,
				"a %s of %" PRIu64 " bytes is longer than the limit of %" PRIu64,
				is_value ? "value" : "key or argument", len_bytes, limit_bytes);
	if (scan->len_bytes + scan->awaited_bytes > rules->max_command_bytes)
		return kvp_fail(
			KVP_RESP_TOO_LARGE,
			"the command is longer than the %" PRIu64 " bytes that it may have%s",
			rules->max_command_bytes, rules->is_logged_in ? "" : " before a login");
	return KVP_RESP_WHOLE;
}

static enum kvp_resp_verdict judge_name(struct kvp_resp_scan *scan, const struct kvp_bytes *name,
					const struct kvp_resp_rules *rules)
{
	scan->args_offset_bytes = scan->len_bytes;
	scan->verb = kvp_resp_verb_find(name);
	if (scan->verb == KVP_RESP_NR_VERBS)
		return kvp_fail(KVP_RESP_UNFIT, "unknown command '%s'",
				kvp_resp_excerpt(name).text);
	if (!kvp_resp_verb_takes(scan->verb, scan->nr_args))
		return kvp_fail(KVP_RESP_UNFIT, "wrong number of arguments for '%s' command",
				kvp_resp_syntax[scan->verb].name);
	if (!rules->is_logged_in && !kvp_resp_syntax[scan->verb].is_open)
		return kvp_fail(KVP_RESP_NEEDS_LOGIN, "Authentication required.");
	return KVP_RESP_WHOLE;
}

static enum kvp_resp_verdict scan_arg(struct kvp_resp_scan *scan, const char *bytes,
				      const char *end, const struct kvp_resp_rules *rules)
{
	struct kvp_bytes arg;

	if (!scan->awaited_bytes) {
		enum kvp_resp_verdict verdict = scan_length(scan, bytes, end, '$', &arg.len_bytes);

		if (verdict != KVP_RESP_WHOLE)
			return verdict;
		scan->awaited_bytes = arg.len_bytes + 2;
		if (!scan->is_refused &&
		    (verdict = judge_length(scan, arg.len_bytes, rules)) != KVP_RESP_WHOLE)
			return verdict;
	}
	if (scan->is_refused) {
		uint64_t skipped_bytes =
			kvp_min(scan->awaited_bytes - 2, end - bytes - scan->len_bytes);

		scan->len_bytes += skipped_bytes;
		scan->awaited_bytes -= skipped_bytes;
	}
	if (scan->len_bytes + scan->awaited_bytes > (uint64_t)(end - bytes))
		return KVP_RESP_PARTIAL;
	arg = (struct kvp_bytes){ bytes + scan->len_bytes, scan->awaited_bytes - 2 };
	scan->len_bytes += scan->awaited_bytes;
	scan->awaited_bytes = 0;
	if (memcmp(bytes + scan->len_bytes - 2, "\r\n", 2) != 0)
		return kvp_fail(KVP_RESP_MALFORMED, "an argument goes on past its length");
	return scan->nr_seen++ || scan->is_refused ? KVP_RESP_WHOLE : judge_name(scan, &arg, rules);
}

enum kvp_resp_verdict kvp_resp_scan(struct kvp_resp_scan *scan, const char *bytes,
				    uint64_t len_bytes, const struct kvp_resp_rules *rules)
{
	const char *end = bytes + len_bytes;
	enum kvp_resp_verdict verdict =
		scan->nr_args ? KVP_RESP_WHOLE : scan_count(scan, bytes, end);

	while (verdict == KVP_RESP_WHOLE && scan->nr_seen < scan->nr_args)
		verdict = scan_arg(scan, bytes, end, rules);
	scan->is_refused |= verdict >= KVP_RESP_UNFIT;
	return verdict == KVP_RESP_WHOLE && scan->is_refused ? KVP_RESP_NOTHING : verdict;
}

void kvp_resp_elide(struct kvp_resp_scan *scan, char *bytes)
{
	for (char *digit = bytes + scan->len_bytes - 3; *digit != '$'; digit--)
		*digit = '0';
	scan->awaited_bytes = 2;
}
