/* text_file.c - read a small file that a person wrote. */
#include "cli/text_file.h"

#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "cli/contents.h"

#define UTF8_MARK "\xef\xbb\xbf"

static int read_path(const char *path, struct kvp_contents *contents)
{
	int fd = open(path, O_RDONLY | O_CLOEXEC);
	int err = fd < 0 ? -errno : kvp_contents_read(fd, KVP_MAX_TEXT_FILE_BYTES, contents);

	if (fd >= 0)
		close(fd);
	if (err == -EFBIG)
		return kvp_fail(err, "\"%.300s\" is larger than 1 MiB", path);
	return err ? kvp_fail(err, "cannot read \"%.300s\": %s", path, kvp_strerror(err)) : 0;
}

static int decode(const char *path, struct kvp_contents *contents)
{
	int err = kvp_contents_to_utf8(contents);

	if (err)
		return kvp_fail(err, "\"%.300s\": %s", path, kvp_error_message());
	if (strlen(contents->data) < contents->len)
		return kvp_fail(-EINVAL, "\"%.300s\" has NUL bytes; save it as UTF-8 text", path);
	if (!strncmp(contents->data, UTF8_MARK, 3))
		memmove(contents->data, contents->data + 3, contents->len - 3 + 1);
	return 0;
}

int kvp_text_file_read(const char *path, char **out)
{
	struct kvp_contents contents = { 0 };
	int err = read_path(path, &contents);

	assert(err || contents.data);
	if (!err)
		err = decode(path, &contents);
	if (err)
		free(contents.data);
	else
		*out = contents.data;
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
