/* text_file.c - read a small file that a person wrote. */
#include "cli/text_file.h"

#include <errno.h>
#include <iconv.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"

#define UTF8_MARK "\xef\xbb\xbf"
/* For the file, and behind it for the same as UTF-8. */
#define ROOM_BYTES (3 * (size_t)KVP_MAX_TEXT_FILE_BYTES)

static int read_bytes(const char *path, char *bytes, size_t *len)
{
	FILE *file = fopen(path, "re");
	int err = file ? 0 : -errno;

	if (file) {
		*len = fread(bytes, 1, KVP_MAX_TEXT_FILE_BYTES + 1, file);
		err = ferror(file) ? -errno : 0;
		fclose(file);
	}
	if (err)
		return kvp_fail(err, "cannot read \"%.300s\": %s", path, kvp_strerror(err));
	if (*len > KVP_MAX_TEXT_FILE_BYTES)
		return kvp_fail(-EFBIG, "\"%.300s\" is larger than 1 MiB", path);
	return 0;
}

/* Leaves bytes that do not convert as they are. */
static char *from_utf16(char *bytes, size_t *len)
{
	iconv_t converter = iconv_open("UTF-8", "UTF-16");
	char *in = bytes, *text = bytes + *len, *out = text;
	size_t in_left = *len, out_left = ROOM_BYTES - *len;

	if (converter == (iconv_t)-1) // NOLINT(performance-no-int-to-ptr)
		return bytes;
	iconv(converter, &in, &in_left, &out, &out_left);
	iconv_close(converter);
	if (in_left)
		return bytes;
	*len = out - text;
	return text;
}

static int decode(const char *path, char *bytes, size_t len, char **out)
{
	if (!memcmp(bytes, "\xff\xfe", 2) || !memcmp(bytes, "\xfe\xff", 2))
		bytes = from_utf16(bytes, &len);
	if (memchr(bytes, '\0', len))
		return kvp_fail(-EINVAL, "\"%.300s\" has NUL bytes; save it as UTF-8 text", path);
	*out = strdup(strncmp(bytes, UTF8_MARK, 3) ? bytes : bytes + 3);
	return *out ? 0 : kvp_fail(-ENOMEM, "the system refused memory for \"%.300s\"", path);
}

int kvp_text_file_read(const char *path, char **out)
{
	char *bytes = calloc(1, ROOM_BYTES);
	size_t len = 0;
	int err;

	if (!bytes)
		return kvp_fail(-ENOMEM, "the system refused memory for \"%.300s\"", path);
	err = read_bytes(path, bytes, &len);
	if (!err)
		err = decode(path, bytes, len, out);
	free(bytes);
	return err;
}

/* Returns what is wrong with a password file whose first line has @len bytes, or NULL. */
static const char *judge_password(const char *text, size_t len)
{
	if (!text[strspn(text, " \t\r\n")])
		return "is empty";
	if (text[len + strspn(text + len, " \t\r\n")])
		return "has more than one line";
	/* Nobody sees them, and whether they were meant is not ours to guess. */
	if (strchr(" \t", *text) || strchr(" \t", text[len - 1]))
		return "has a blank before or after the password; remove it";
	return NULL;
}

int kvp_password_file_read(const char *path, char **out)
{
	const char *fault;
	char *text;
	size_t len;
	int err = kvp_text_file_read(path, &text);

	if (err)
		return err;
	len = strcspn(text, "\r\n");
	fault = judge_password(text, len);
	if (fault) {
		explicit_bzero(text, strlen(text));
		free(text);
		return kvp_fail(-EINVAL, "the password file \"%.300s\" %s", path, fault);
	}
	text[len] = '\0';
	*out = text;
	return 0;
}
