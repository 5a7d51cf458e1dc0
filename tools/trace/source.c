/* source.c - read a file or a pipe, and undo what differs between the systems that save text. */
#include "tools/trace/source.h"

#include <fcntl.h>
#include <iconv.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/util.h"

/* There is always room for a NUL after the end. */
struct buffer {
	char *data;
	size_t len;
};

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

static const struct signature encodings[] = {
	SIGNATURE("\xff\xfe\0\0", "UTF-32LE"),
	SIGNATURE("\0\0\xfe\xff", "UTF-32BE"),
	SIGNATURE("\xff\xfe", "UTF-16LE"),
	SIGNATURE("\xfe\xff", "UTF-16BE"),
};

static const char *recognize(const struct buffer *buffer, const struct signature *signatures,
			     size_t nr_signatures)
{
	for (size_t i = 0; i < nr_signatures; i++)
		if (buffer->len >= signatures[i].len &&
		    !memcmp(buffer->data, signatures[i].bytes, signatures[i].len))
			return signatures[i].meaning;
	return NULL;
}

static int read_all(int fd, struct buffer *buffer)
{
	size_t room = 0;

	for (;;) {
		ssize_t got;

		if (buffer->len == room) {
			char *data;

			room = kvp_max(room + room / 2, 64 * KIB);
			data = realloc(buffer->data, room + 1);
			if (!data)
				return -ENOMEM;
			buffer->data = data;
		}
		got = read(fd, buffer->data + buffer->len, room - buffer->len);
		if (got < 0 && errno != EINTR)
			return -errno;
		if (!got)
			return 0;
		if (got > 0)
			buffer->len += (size_t)got;
	}
}

static int read_path(const struct kvp_reader *reader, const char *path, struct buffer *buffer)
{
	bool is_stdin = !strcmp(path, "-");
	int fd = is_stdin ? STDIN_FILENO : open(path, O_RDONLY | O_CLOEXEC);
	int err = fd < 0 ? -errno : read_all(fd, buffer);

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

static int recode(struct kvp_reader *reader, const char *encoding, struct buffer *buffer)
{
	size_t in_left = buffer->len, out_left = buffer->len / 2 * 3 + 4;
	iconv_t converter = iconv_open("UTF-8", encoding);
	char *in = buffer->data, *data, *out;
	size_t result;

	if ((intptr_t)converter == -1)
		return kvp_reader_fail(reader, "this system cannot read %s; save it as UTF-8",
				       encoding);
	data = out = malloc(out_left + 1);
	if (!data) {
		iconv_close(converter);
		return kvp_fail(-ENOMEM, "out of memory for the trace");
	}
	result = iconv(converter, &in, &in_left, &out, &out_left);
	iconv_close(converter);
	free(buffer->data);
	*buffer = (struct buffer){ data, (size_t)(out - data) };
	if (result != (size_t)-1)
		return 0;
	reader->line = line_of(data, out);
	return kvp_reader_fail(reader, "the %s text is damaged or cut short", encoding);
}

static size_t no_break_space_len(const char *at)
{
	if (at[0] == '\xc2' && at[1] == '\xa0')
		return 2;
	return at[0] == '\xe2' && at[1] == '\x80' && at[2] == '\xaf' ? 3 : 0;
}

/* Drops byte order marks, which joined files have further on too; unifies spaces and line ends. */
static int tidy(struct kvp_reader *reader, struct buffer *buffer)
{
	const char *in = buffer->data, *end = in + buffer->len;
	char *out = buffer->data;

	buffer->data[buffer->len] = '\0';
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

static int decode(struct kvp_reader *reader, struct buffer *buffer)
{
	const char *what = recognize(buffer, not_text, ARRAY_SIZE(not_text));
	const char *encoding = recognize(buffer, encodings, ARRAY_SIZE(encodings));
	int err;

	if (what)
		return kvp_reader_fail(reader, "this is %s", what);
	err = encoding ? recode(reader, encoding, buffer) : 0;
	return err ? err : tidy(reader, buffer);
}

int kvp_source_read(struct kvp_reader *reader, const char *path, char **text)
{
	struct buffer buffer = { 0 };
	int err = read_path(reader, path, &buffer);

	if (!err && buffer.data)
		err = decode(reader, &buffer);
	if (err)
		free(buffer.data);
	else
		*text = buffer.data;
	return err;
}
