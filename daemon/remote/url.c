/*
 * url.c - parse the remote tier's URL.
 *
 * evhttp_uri_parse() takes neither a list of servers nor a password that is not escaped.
 */
#include "daemon/remote/url.h"

#include <ctype.h>
#include <errno.h>
#include <string.h>
#include <strings.h>
#include <sys/un.h>

#include "base/error.h"
#include "base/util.h"

#define DEFAULT_PORT 6379

#define refuse(...) kvp_fail(-EINVAL, "the remote URL " __VA_ARGS__)

struct span {
	const char *start, *end;
};

static size_t length(struct span span)
{
	return span.end - span.start;
}

static bool is(struct span span, const char *word)
{
	return length(span) == strlen(word) && !strncasecmp(span.start, word, length(span));
}

/* Returns what is before the first @mark, or all, and leaves in @rest what is after it. */
static struct span cut(struct span *rest, char mark)
{
	const char *at = memchr(rest->start, mark, length(*rest));
	struct span before = { rest->start, at ? at : rest->end };

	rest->start = at ? at + 1 : rest->end;
	return before;
}

bool kvp_parse_decimal(const char *text, size_t len_bytes, uint32_t max, uint32_t *out)
{
	uint64_t value = 0;

	for (size_t i = 0; i < len_bytes; i++) {
		if (!isdigit((unsigned char)text[i]))
			return false;
		value = 10 * value + (text[i] - '0');
		if (value > max)
			return false;
	}
	*out = value;
	return len_bytes;
}

bool kvp_is_host(const char *text, size_t len_bytes)
{
	for (size_t i = 0; i < len_bytes; i++)
		if (!isalnum((unsigned char)text[i]) && !(text[i] && strchr(".-_:%", text[i])))
			return false;
	return len_bytes && len_bytes < KVP_HOST_BYTES;
}

static int hex_digit(char digit)
{
	return isdigit((unsigned char)digit) ? digit - '0' : (digit | 0x20) - 'a' + 10;
}

/* A percent sign that begins no escape stands for itself. False if @capacity is too small. */
static bool unescape(struct span span, char *out, size_t capacity, size_t *len_bytes)
{
	for (*len_bytes = 0; span.start < span.end; span.start++) {
		const char *at = span.start;
		bool is_escape = *at == '%' && length(span) >= 3 &&
				 isxdigit((unsigned char)at[1]) && isxdigit((unsigned char)at[2]);

		if (*len_bytes == capacity)
			return false;
		out[(*len_bytes)++] = is_escape ? 16 * hex_digit(at[1]) + hex_digit(at[2]) : *at;
		span.start += is_escape ? 2 : 0;
	}
	return true;
}

static int parse_credential(struct span span, struct kvp_credential *out)
{
	if (unescape(span, out->data, sizeof(out->data), &out->len_bytes))
		return 0;
	return refuse("has a user or password of more than %zu bytes", sizeof(out->data));
}

/* Without a colon it is the password, as for redis-cli. */
static int parse_login(struct span login, struct kvp_url *url)
{
	int err = 0;

	if (memchr(login.start, ':', length(login)))
		err = parse_credential(cut(&login, ':'), &url->user);
	return err ? err : parse_credential(login, &url->password);
}

static int parse_database(struct span span, struct kvp_url *url)
{
	if (kvp_parse_decimal(span.start, length(span), INT32_MAX, &url->database))
		return 0;
	return refuse("has a database that is not a number");
}

static int parse_options(struct span options, struct kvp_url *url)
{
	int err = 0;

	while (!err && length(options)) {
		struct span value = cut(&options, '&'), name = cut(&value, '=');

		if (is(name, "db"))
			err = parse_database(value, url);
		else if (is(name, "password"))
			err = parse_credential(value, &url->password);
		else if (is(name, "username") || is(name, "user"))
			err = parse_credential(value, &url->user);
		else
			err = refuse("has an option other than db, username and password");
	}
	return err;
}

static int parse_path(struct span path, struct kvp_url *url)
{
	size_t max_bytes = sizeof(((struct sockaddr_un *)NULL)->sun_path) - 1, len_bytes;
	char *out = url->seeds[url->nr_seeds++].host;

	if (!unescape(path, out, max_bytes, &len_bytes))
		return refuse("has a socket path of more than %zu bytes", max_bytes);
	if (!len_bytes || strlen(out) != len_bytes)
		return refuse("names no socket; write unix:///PATH");
	return 0;
}

static int parse_seed(struct span seed, uint32_t ordinal, struct kvp_node_name *out)
{
	uint32_t port = DEFAULT_PORT;
	struct span host;
	size_t len_bytes;

	if (length(seed) && *seed.start == '[') {
		if (!memchr(seed.start, ']', length(seed)))
			return refuse("lacks a ] in server %u", ordinal);
		seed.start++;
		host = cut(&seed, ']');
		if (length(seed) && *seed.start++ != ':')
			return refuse("has no colon between ] and the port of server %u", ordinal);
	} else {
		host = cut(&seed, ':');
		if (memchr(seed.start, ':', length(seed)))
			return refuse("has several colons in server %u; write an IPv6 address in "
				      "brackets, as in [::1]:6379",
				      ordinal);
	}
	if (!unescape(host, out->host, sizeof(out->host) - 1, &len_bytes) ||
	    !kvp_is_host(out->host, len_bytes))
		return refuse("has no valid host name or address for server %u", ordinal);
	if (length(seed) &&
	    (!kvp_parse_decimal(seed.start, length(seed), UINT16_MAX, &port) || !port))
		return refuse("has a port for server %u that is not from 1 to 65535", ordinal);
	out->port = port;
	return 0;
}

/* Takes "SCHEME://" off the front, if it is there. */
static int parse_scheme(struct span *rest, bool *is_unix)
{
	struct span scheme = { rest->start, rest->start };

	while (scheme.end < rest->end &&
	       (isalpha((unsigned char)*scheme.end) || *scheme.end == '+'))
		scheme.end++;
	*is_unix = is(scheme, "unix") || is(scheme, "redis+unix") || is(scheme, "valkey+unix");
	if (rest->end - scheme.end < 3 || memcmp(scheme.end, "://", 3) != 0) {
		*is_unix &= rest->end - scheme.end >= 2 && !memcmp(scheme.end, ":/", 2);
		rest->start = *is_unix ? scheme.end + 1 : rest->start;
		return 0;
	}
	rest->start = scheme.end + 3;
	if (is(scheme, "rediss") || is(scheme, "valkeys"))
		return kvp_fail(-ENOTSUP,
				"the remote URL asks for TLS, which kvpagerd does not speak; use "
				"redis:// through a local TLS proxy such as stunnel, or over an "
				"encrypted network");
	if (!*is_unix && !is(scheme, "redis") && !is(scheme, "valkey"))
		return refuse("has a scheme other than redis://, valkey:// and unix://");
	return 0;
}

static struct span trim(struct span span)
{
	while (length(span) && isspace((unsigned char)*span.start))
		span.start++;
	while (length(span) && isspace((unsigned char)span.end[-1]))
		span.end--;
	return span;
}

/* Each seed may repeat the scheme, and the last may end in /DATABASE. */
static int parse_seeds(struct span seeds, struct kvp_url *url)
{
	int err;

	do {
		struct span rest = trim(cut(&seeds, ','));
		bool is_unix;

		if (url->nr_seeds == KVP_MAX_SEEDS)
			return refuse("lists more than %d servers; a cluster needs only a few",
				      KVP_MAX_SEEDS);
		err = parse_scheme(&rest, &is_unix);
		if (!err && is_unix)
			err = refuse("mixes a unix socket with other servers");
		if (!err)
			err = parse_seed(cut(&rest, '/'), url->nr_seeds + 1,
					 &url->seeds[url->nr_seeds]);
		if (!err && length(rest))
			err = parse_database(rest, url);
		url->nr_seeds++;
	} while (!err && length(seeds));
	return err;
}

static bool is_path(struct span span)
{
	return length(span) && (*span.start == '/' || (length(span) > 1 && *span.start == '.' &&
						       strchr("./", span.start[1])));
}

/* The login ends at the last @, so that a password may have any character unescaped. */
static int take_login(struct span *rest, struct kvp_url *url)
{
	const char *option = memmem(rest->start, length(*rest), "password=", 9);
	bool has_option = option && option > rest->start && strchr("?&", option[-1]);
	const char *at = memrchr(rest->start, '@', (has_option ? option : rest->end) - rest->start);
	struct span login = { rest->start, at };

	if (!at)
		return 0;
	if (memmem(login.start, length(login), "://", 3))
		return refuse("has a login after its first server; give it once, at the front");
	rest->start = at + 1;
	return parse_login(login, url);
}

int kvp_url_parse(const char *text, struct kvp_url *url)
{
	struct span rest = trim((struct span){ text, text + strlen(text) }), place;
	bool is_unix = is_path(rest);
	int err;

	memset(url, 0, sizeof(*url));
	if (!length(rest))
		return refuse("is empty; write redis://HOST:PORT");
	err = is_unix ? 0 : parse_scheme(&rest, &is_unix);
	if (!err && !(is_unix && is_path(rest)))
		err = take_login(&rest, url);
	if (err)
		return err;
	place = cut(&rest, '?');
	err = is_unix ? parse_path(place, url) : parse_seeds(place, url);
	return err ? err : parse_options(rest, url);
}
