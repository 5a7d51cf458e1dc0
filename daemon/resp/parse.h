/*
 * parse.h - find commands in a peer's bytes. These are pure functions, and allocate nothing.
 *
 * A command stays where it arrived. A scan goes on where it stopped, and judges each length as
 * soon as it is declared, so its verdict does not depend on how the bytes were split.
 * hiredis's reader would copy each argument, and buffer one of any length before we saw that.
 */
#ifndef KVP_DAEMON_RESP_PARSE_H
#define KVP_DAEMON_RESP_PARSE_H

#include "daemon/resp/verbs.h"

/* Of any argument but a value. A key's name in the pager is one byte longer. */
#define KVP_RESP_MAX_KEY_BYTES (KVP_MAX_KEY_BYTES - 1)
#define KVP_RESP_MAX_ARGS (1u << 20)
#define KVP_RESP_MAX_INLINE_BYTES 16384
/* "a " becomes "$1\r\na\r\n". */
#define KVP_RESP_TRANSLATED_BYTES (4 * KVP_RESP_MAX_INLINE_BYTES)

struct kvp_resp_rules {
	uint64_t max_value_bytes;
	uint64_t max_command_bytes;
	bool is_logged_in;
};

/* Zeros at the start of each command. */
struct kvp_resp_scan {
	uint64_t len_bytes; /* scanned, from its start */
	uint64_t awaited_bytes; /* of the argument that begins there, with its CRLF; or 0 */
	uint32_t args_offset_bytes; /* where the argument after the name begins */
	uint32_t nr_args;
	uint32_t nr_seen;
	enum kvp_resp_verb verb;
	bool is_refused; /* the rest is only skipped: the caller may drop len_bytes, and zero it */
};

/* From KVP_RESP_UNFIT on, this thread's error message says why. */
enum kvp_resp_verdict {
	KVP_RESP_PARTIAL,
	KVP_RESP_WHOLE,
	KVP_RESP_NOTHING, /* its len_bytes are a blank line, or the end of a refused command */
	KVP_RESP_UNFIT, /* refused, as are the next two: unknown, or with too few or many arguments
			 */
	KVP_RESP_TOO_LARGE,
	KVP_RESP_NEEDS_LOGIN,
	KVP_RESP_MALFORMED, /* nothing after it can be understood */
};

/* For a command that begins with '*'. */
enum kvp_resp_verdict kvp_resp_scan(struct kvp_resp_scan *scan, const char *bytes,
				    uint64_t len_bytes, const struct kvp_resp_rules *rules);

/*
 * For any other. Rewrites a whole line, of *@line_bytes, into @translated as an array of
 * *@translated_bytes. Gives only PARTIAL, WHOLE and MALFORMED.
 */
enum kvp_resp_verdict kvp_resp_translate(const char *bytes, uint64_t len_bytes,
					 uint64_t *line_bytes, char *translated,
					 uint64_t *translated_bytes);

/* Makes the awaited argument an empty one, whose CRLF is still to come. */
void kvp_resp_elide(struct kvp_resp_scan *scan, char *bytes);

/* Takes the next argument of a whole command. */
static inline struct kvp_bytes kvp_resp_next_arg(const char **at)
{
	const char *text = *at + 1;
	uint64_t len_bytes = 0;

	while (*text != '\r')
		len_bytes = 10 * len_bytes + (*text++ - '0');
	*at = text + 2 + len_bytes + 2;
	return (struct kvp_bytes){ text + 2, len_bytes };
}

/* Whether it is an integer in its shortest form. */
bool kvp_resp_integer(const struct kvp_bytes *arg, int64_t *out);

/* The start of an argument, as printable text. */
struct kvp_resp_excerpt {
	char text[68];
};

struct kvp_resp_excerpt kvp_resp_excerpt(const struct kvp_bytes *arg);

#endif
