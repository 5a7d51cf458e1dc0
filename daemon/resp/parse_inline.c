/* parse_inline.c - turn a line as a person types it into an array of strings. */
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/util.h"
#include "daemon/resp/parse.h"

/* Lengths are written with this many digits once they are known, as in "*00003\r\n". */
#define COUNT_BYTES 8

struct line {
	const char *at, *end;
};

static bool is_blank(char c)
{
	return c == ' ' || c == '\t' || c == '\r';
}

/* What follows a backslash between double quotes. */
static char take_escape(struct line *line)
{
	static const char letters[] = "nrtba", meanings[] = "\n\r\t\b\a";
	char c = *line->at++;
	const char *letter = c ? strchr(letters, c) : NULL;

	if (c == 'x' && line->end - line->at >= 2 && isxdigit((unsigned char)line->at[0]) &&
	    isxdigit((unsigned char)line->at[1])) {
		const char digits[] = { line->at[0], line->at[1], 0 };

		line->at += 2;
		return (char)strtoul(digits, NULL, 16);
	}
	return letter ? meanings[letter - letters] : c;
}

/* Returns its length, or -1 if a quote is left open or closed within it. */
static int take_word(struct line *line, char *word)
{
	char quote = 0;
	int len_bytes = 0;

	while (line->at < line->end && (quote || !is_blank(*line->at))) {
		char c = *line->at++;
		bool escapes = c == '\\' && line->at < line->end;

		if (quote && c == quote)
			return line->at == line->end || is_blank(*line->at) ? len_bytes : -1;
		if (!quote && (c == '"' || c == '\''))
			quote = c;
		else if (escapes && (quote == '"' || (quote && *line->at == quote)))
			word[len_bytes++] = take_escape(line);
		else
			word[len_bytes++] = c;
	}
	return quote ? -1 : len_bytes;
}

/* A web page can have a browser post any body to a local port, so its request must end there. */
static bool is_http(const struct kvp_bytes *word, uint32_t index, const struct line *line)
{
	if (!index)
		return kvp_resp_is_word(word, "post") || kvp_resp_is_word(word, "host:");
	return index == 2 && line->end - line->at <= 1 && word->len_bytes == 8 &&
	       !memcmp(word->data, "HTTP/", 5);
}

enum kvp_resp_verdict kvp_resp_translate(const char *bytes, uint64_t len_bytes,
					 uint64_t *line_bytes, char *translated,
					 uint64_t *translated_bytes)
{
	struct line line = { bytes,
			     memchr(bytes, '\n', kvp_min(len_bytes, KVP_RESP_MAX_INLINE_BYTES)) };
	char word[KVP_RESP_MAX_INLINE_BYTES], *to = translated + COUNT_BYTES;
	uint32_t nr_words = 0;

	if (!line.end)
		return len_bytes < KVP_RESP_MAX_INLINE_BYTES ?
			       KVP_RESP_PARTIAL :
			       kvp_fail(KVP_RESP_MALFORMED,
					"an inline command is longer than %d bytes",
					KVP_RESP_MAX_INLINE_BYTES);
	while (line.at < line.end) {
		int word_bytes;

		if (is_blank(*line.at)) {
			line.at++;
			continue;
		}
		word_bytes = take_word(&line, word);
		if (word_bytes < 0)
			return kvp_fail(KVP_RESP_MALFORMED, "unbalanced quotes in request");
		if (is_http(&(struct kvp_bytes){ word, word_bytes }, nr_words++, &line))
			return kvp_fail(KVP_RESP_MALFORMED, "this port speaks RESP, not HTTP");
		to += sprintf(to, "$%d\r\n", word_bytes);
		to = mempcpy(mempcpy(to, word, word_bytes), "\r\n", 2);
	}
	sprintf(word, "*%05u\r\n", nr_words);
	memcpy(translated, word, COUNT_BYTES);
	*line_bytes = line.end + 1 - bytes;
	*translated_bytes = to - translated;
	return KVP_RESP_WHOLE;
}
