/* contents.c - all the bytes of a file or a pipe, and the same as UTF-8. */
#include "cli/contents.h"

#include <errno.h>
#include <iconv.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/util.h"

/* The first begins like the third. */
static const struct {
	const char *name, *mark;
	size_t mark_bytes;
} encodings[] = {
	{ "UTF-32LE", "\xff\xfe\0\0", 4 },
	{ "UTF-32BE", "\0\0\xfe\xff", 4 },
	{ "UTF-16LE", "\xff\xfe", 2 },
	{ "UTF-16BE", "\xfe\xff", 2 },
};

int kvp_contents_read(int fd, size_t max_bytes, struct kvp_contents *contents)
{
	for (size_t room = 0; contents->len <= max_bytes;) {
		ssize_t got;

		if (contents->len == room) {
			char *data;

			room = kvp_max(room + room / 2, 16 * KIB);
			data = realloc(contents->data, room + 1);
			if (!data)
				return -ENOMEM;
			contents->data = data;
		}
		got = read(fd, contents->data + contents->len, room - contents->len);
		if (got < 0 && errno != EINTR)
			return -errno;
		contents->len += got > 0 ? got : 0;
		contents->data[contents->len] = '\0';
		if (!got)
			return 0;
	}
	return -EFBIG;
}

static int recode(const char *encoding, struct kvp_contents *contents)
{
	size_t in_left = contents->len, out_left = contents->len / 2 * 3 + 4;
	iconv_t converter = iconv_open("UTF-8", encoding);
	char *in = contents->data, *data, *out;

	if ((intptr_t)converter == -1)
		return kvp_fail(-ENOTSUP, "this system cannot read %s; save it as UTF-8", encoding);
	data = out = malloc(out_left + 1);
	if (data)
		iconv(converter, &in, &in_left, &out, &out_left);
	iconv_close(converter);
	if (!data)
		return kvp_fail(-ENOMEM, "the system refused memory for its text");
	*out = '\0';
	free(contents->data);
	*contents = (struct kvp_contents){ data, out - data };
	return in_left ? kvp_fail(-EINVAL, "the %s text is damaged or cut short", encoding) : 0;
}

int kvp_contents_to_utf8(struct kvp_contents *contents)
{
	for (size_t i = 0; i < ARRAY_SIZE(encodings); i++)
		if (contents->len >= encodings[i].mark_bytes &&
		    !memcmp(contents->data, encodings[i].mark, encodings[i].mark_bytes))
			return recode(encodings[i].name, contents);
	return 0;
}
