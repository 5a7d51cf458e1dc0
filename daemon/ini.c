/*
 * ini.c - feed inih a line at a time.
 *
 * As it is built, inih cuts lines at 200 bytes and headings at 50, joins indented lines, tells of
 * no empty section, and knows no quotes. So it gets each line trimmed, and tells comments and keys
 * from the rest. Headings and values are taken from the whole line.
 */
#include "daemon/ini.h"

#include <ctype.h>
#include <errno.h>
#include <ini.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"

#define NO_BREAK_SPACE "\xc2\xa0"

struct reader {
	char *rest; /* NULL at the end */
	char *line;
	int line_number;
	bool awaits_pair; /* inih has a line that is no comment, and has not called back */
	kvp_ini_visit_fn *visit;
	void *context;
	int err;
};

/* All that inih takes for an indent: it would join such a line to the one before. */
static bool is_blank(char c)
{
	return isspace((unsigned char)c);
}

char *kvp_ini_trim(char *text)
{
	char *end;

	while (is_blank(*text) || !strncmp(text, NO_BREAK_SPACE, 2))
		text += is_blank(*text) ? 1 : 2;
	end = text + strlen(text);
	while ((end > text && is_blank(end[-1])) ||
	       (end - text >= 2 && !strncmp(end - 2, NO_BREAK_SPACE, 2)))
		end -= is_blank(end[-1]) ? 1 : 2;
	*end = '\0';
	return text;
}

static bool is_comment_mark(char c)
{
	return c == ';' || c == '#';
}

/* The first @closer that only a comment follows, or NULL. */
static char *find_end(char *text, char closer)
{
	for (char *at = strchr(text, closer); at; at = strchr(at + 1, closer)) {
		char next = at[1 + strspn(at + 1, " \t\f\v")];

		if (!next || is_comment_mark(next))
			return at;
	}
	return NULL;
}

static int take_heading(struct reader *reader)
{
	char *end = find_end(reader->line, ']');

	if (!end)
		return kvp_fail(-EINVAL,
				"a section's heading ends with ], and has its line to itself");
	*end = '\0';
	return reader->visit(reader->context,
			     &(struct kvp_ini_entry){ reader->line_number,
						      .value = kvp_ini_trim(reader->line + 1) });
}

static int unquote(char *text, struct kvp_ini_entry *entry)
{
	char *end = find_end(text + 1, *text);

	if (!end)
		return kvp_fail(-EINVAL,
				"the value of %.60s begins with %c but does not end with it",
				entry->key, *text);
	*end = '\0';
	entry->value = text + 1;
	return 0;
}

/* A comment begins after a blank. At the value's start, a blank must follow its mark too. */
static void cut_comment(char *text, struct kvp_ini_entry *entry)
{
	char *at = text;

	while (*at && !(is_comment_mark(*at) && (at > text ? is_blank(at[-1]) : is_blank(at[1]))))
		at++;
	entry->may_be_cut = *at;
	*at = '\0';
	entry->value = kvp_ini_trim(text);
}

static bool begins_with_curly_quote(const char *text)
{
	return !strncmp(text, "\xe2\x80", 2) && text[2] && strchr("\x98\x99\x9c\x9d\x9e", text[2]);
}

static int take_pair(struct reader *reader, char *key)
{
	char *text = kvp_ini_trim(strpbrk(reader->line, "=:") + 1);
	struct kvp_ini_entry entry = { reader->line_number, .key = key };

	for (char *at = key; *at; at++)
		*at = (char)(*at == '_' || is_blank(*at) ? '-' : tolower((unsigned char)*at));
	if (begins_with_curly_quote(text))
		return kvp_fail(-EINVAL, "the value of %.60s is in curly quotes; use \" or '", key);
	if (*text != '"' && *text != '\'')
		cut_comment(text, &entry);
	else if (unquote(text, &entry))
		return -EINVAL;
	return reader->visit(reader->context, &entry);
}

static int handle_pair(void *arg, const char *section, const char *name, const char *value)
{
	struct reader *reader = arg;
	char key[128];

	(void)section, (void)value;
	snprintf(key, sizeof(key), "%s", name);
	reader->awaits_pair = false;
	reader->err = take_pair(reader, kvp_ini_trim(key));
	return !reader->err;
}

static void advance(struct reader *reader)
{
	char *line = reader->rest, *end = line + strcspn(line, "\r\n");

	reader->rest = *end ? end + 1 + (end[0] == '\r' && end[1] == '\n') : NULL;
	*end = '\0';
	reader->line = kvp_ini_trim(line);
	reader->line_number++;
}

static char *give_line(char *buffer, int size, void *arg)
{
	struct reader *reader = arg;

	/* Its text is not repeated: it may be a password. */
	if (reader->awaits_pair)
		reader->err = kvp_fail(-EINVAL, "expected KEY = VALUE, a [section] or a comment");
	if (reader->err || !reader->rest)
		return NULL;
	advance(reader);
	*buffer = '\0';
	if (*reader->line == '[') {
		reader->err = take_heading(reader);
		return buffer;
	}
	reader->awaits_pair = *reader->line && !is_comment_mark(*reader->line);
	snprintf(buffer, size - 1, "%s", reader->line);
	return buffer;
}

int kvp_ini_parse(const char *text, kvp_ini_visit_fn *visit, void *context, int *line)
{
	char *copy = strdup(text);
	struct reader reader = { copy, .visit = visit, .context = context };

	*line = 0;
	if (!copy || ini_parse_stream(give_line, &reader, handle_pair, &reader) < 0)
		reader.err = kvp_fail(-ENOMEM, "the system refused memory for the settings");
	*line = reader.line_number;
	if (copy)
		explicit_bzero(copy, strlen(text));
	free(copy);
	return reader.err;
}
