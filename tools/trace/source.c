/* source.c - read a file or a pipe, and undo what differs between the systems that save text. */
#include "tools/trace/source.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/util.h"
#include "cli/contents.h"

struct signature {
	const char *bytes;
	size_t len;
	const char *meaning;
};

#define SIGNATURE(bytes, meaning) \
	{ \
		bytes, sizeof(bytes) - 1, meaning \
	}

static const struct signature not_text[] = {
	SIGNATURE("\x1f\x8b", "compressed with gzip; pipe it through zcat, and name it \"-\""),
	SIGNATURE("\x28\xb5\x2f\xfd",
		  "compressed with zstd; pipe it through zstdcat, and name it \"-\""),
	SIGNATURE("\3757zXZ", "compressed with xz; pipe it through xzcat, and name it \"-\""),
	SIGNATURE("BZh91AY", "compressed with bzip2; pipe it through bzcat, and name it \"-\""),
	SIGNATURE("PK\3\4", "a zip archive or an xlsx workbook; unpack it, or save it as CSV"),
	SIGNATURE("\xd0\xcf\x11\xe0", "an xls workbook; save it as CSV"),
	SIGNATURE("PAR1", "a Parquet file; export it as CSV or JSON Lines"),
	SIGNATURE("version https://git-lfs", "only a Git LFS pointer; fetch it with git lfs pull"),
	SIGNATURE("<!DOCTYPE", "a web page; download the raw file"),
};

static const char *recognize(const struct kvp_contents *buffer)
{
	for (size_t i = 0; i < ARRAY_SIZE(not_text); i++)
		if (buffer->len >= not_text[i].len &&
		    !memcmp(buffer->data, not_text[i].bytes, not_text[i].len))
			return not_text[i].meaning;
	return NULL;
}

static int read_path(const struct kvp_reader *reader, const char *path, struct kvp_contents *buffer)
{
	bool is_stdin = !strcmp(path, "-");
	int fd = is_stdin ? STDIN_FILENO : open(path, O_RDONLY | O_CLOEXEC);
	int err = fd < 0 ? -errno : kvp_contents_read(fd, SIZE_MAX, buffer);

	if (fd >= 0 && !is_stdin)
		close(fd);
	if (err == -EISDIR)
		kvp_reader_blame(reader, "this is a folder; name a trace file in it");
	else if (err)
		kvp_reader_blame(reader, "cannot read it: %s", kvp_strerror(err));
	return err;
}

static uint64_t line_of(const char *start, const char *at)
{
	uint64_t line = 1;

	for (; start < at; start++)
		line += *start == '\n';
	return line;
}

static size_t no_break_space_len(const char *at)
{
	if (at[0] == '\xc2' && at[1] == '\xa0')
		return 2;
	return at[0] == '\xe2' && at[1] == '\x80' && at[2] == '\xaf' ? 3 : 0;
}

/* Drops byte order marks, which joined files have further on too; unifies spaces and line ends. */
static int tidy(struct kvp_reader *reader, struct kvp_contents *buffer)
{
	const char *in = buffer->data, *end = in + buffer->len;
	char *out = buffer->data;

	while (in < end) {
		if (*in == '\xef' && !strncmp(in, "\xef\xbb\xbf", 3)) {
			in += 3;
		} else if (no_break_space_len(in)) {
			in += no_break_space_len(in);
			*out++ = ' ';
		} else if (*in == '\r') {
			/* Text mode on Windows turns "\r\n" into "\r\r\n". */
			size_t len = in[1] == '\r' && in[2] == '\n' ? 3 : 1 + (in[1] == '\n');

			in += len;
			*out++ = '\n';
		} else if (*in) {
			*out++ = *in++;
		} else {
			reader->line = line_of(buffer->data, out);
			return kvp_reader_fail(reader,
					       "a NUL byte: this is not text, or it is UTF-16 "
					       "without a byte order mark; save it as UTF-8");
		}
	}
	/* DOS ends a file with ^Z. */
	if (out > buffer->data && out[-1] == '\x1a')
		out--;
	*out = '\0';
	return 0;
}

static int decode(struct kvp_reader *reader, struct kvp_contents *buffer)
{
	const char *what = recognize(buffer);
	int err;

	if (what)
		return kvp_reader_fail(reader, "this is %s", what);
	err = kvp_contents_to_utf8(buffer);
	if (!err)
		return tidy(reader, buffer);
	if (err == -EINVAL)
		reader->line = line_of(buffer->data, buffer->data + buffer->len);
	kvp_reader_blame(reader, "%s", kvp_error_message());
	return err;
}

int kvp_source_read(struct kvp_reader *reader, const char *path, char **text)
{
	struct kvp_contents buffer = { 0 };
	int err = read_path(reader, path, &buffer);

	if (!err && buffer.data)
		err = decode(reader, &buffer);
	if (err)
		free(buffer.data);
	else
		*text = buffer.data;
	return err;
}
