/* text.c - escape text that a user supplied. */
#include "cli/text.h"

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* Decodes one character and returns its length, or 0 if @text does not start with one. */
static size_t utf8_decode(const unsigned char *text, uint32_t *code)
{
	static const uint32_t shortest[] = { 0, 0, 0x80, 0x800, 0x10000 };
	size_t len;

	*code = text[0];
	if (text[0] < 0x80)
		return 1;
	if (text[0] < 0xc0 || text[0] >= 0xf8)
		return 0;
	len = 2 + (text[0] >= 0xe0) + (text[0] >= 0xf0);
	*code &= 0x7fu >> len;
	for (size_t i = 1; i < len; i++) {
		if ((text[i] & 0xc0) != 0x80)
			return 0;
		*code = *code << 6 | (text[i] & 0x3f);
	}
	if (*code < shortest[len] || *code > 0x10ffff || (*code >= 0xd800 && *code < 0xe000))
		return 0;
	return len;
}

bool kvp_text_is_utf8(const char *text)
{
	uint32_t code;
	size_t len;

	while (*text && (len = utf8_decode((const unsigned char *)text, &code)))
		text += len;
	return !*text;
}

static bool is_control(uint32_t code)
{
	return code < 0x20 || (code >= 0x7f && code < 0xa0);
}

static void escape(FILE *out, const char *text, bool controls_too)
{
	const unsigned char *at = (const unsigned char *)text;

	while (*at) {
		uint32_t code;
		size_t len = utf8_decode(at, &code);

		if (!len || (controls_too && is_control(code))) {
			fprintf(out, "\\x%02x", *at++);
		} else {
			fwrite(at, 1, len, out);
			at += len;
		}
	}
}

void kvp_text_print(FILE *out, const char *text)
{
	escape(out, text, true);
}

const char *kvp_command_prefix(const char *command)
{
	return strncmp(command, "kvpager", strlen("kvpager")) ? "kvpager " : "";
}

void kvp_complain(const char *command, const char *message)
{
	fprintf(stderr, "%s%s: ", kvp_command_prefix(command), command);
	kvp_text_print(stderr, message);
	fputc('\n', stderr);
}

json_t *kvp_text_json(const char *text)
{
	char *escaped = NULL;
	json_t *string = NULL;
	size_t len;
	FILE *out;

	if (!text)
		return json_null();
	out = open_memstream(&escaped, &len);
	if (!out)
		return NULL;
	/* JSON has its own spelling for control characters. */
	escape(out, text, false);
	if (!fclose(out))
		string = json_string(escaped);
	free(escaped);
	return string;
}
