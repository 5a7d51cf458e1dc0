/* input.c - turn an input's bytes into what a parser takes. */
#include <sys/mman.h>
#include <unistd.h>

#include "tests/fuzz/harness/fuzz.h"

struct input take_bytes(struct input *input, size_t len_bytes)
{
	struct input taken = { input->at, kvp_min(len_bytes, input->len_bytes) };

	input->at += taken.len_bytes;
	input->len_bytes -= taken.len_bytes;
	return taken;
}

uint64_t take_number(struct input *input, size_t len_bytes)
{
	struct input bytes = take_bytes(input, len_bytes);
	uint64_t number = 0;

	while (bytes.len_bytes--)
		number = number << 8 | bytes.at[bytes.len_bytes];
	return number;
}

char *take_text(struct input *input)
{
	struct input bytes = take_bytes(input, strnlen((const char *)input->at, input->len_bytes));

	take_bytes(input, 1);
	return memcpy(allocate(bytes.len_bytes + 1), bytes.at, bytes.len_bytes);
}

void *allocate(size_t len_bytes)
{
	void *block = calloc(1, len_bytes);

	require(block);
	return block;
}

const char *as_file(const void *bytes, size_t len_bytes)
{
	static char path[32];
	static int fd;

	if (!*path) {
		fd = memfd_create("input", MFD_CLOEXEC);
		snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
	}
	require(!ftruncate(fd, (off_t)len_bytes) &&
		pwrite(fd, bytes, len_bytes, 0) == (ssize_t)len_bytes);
	return path;
}

void stream_open(struct stream *stream)
{
	stream->out = open_memstream(&stream->bytes, &stream->len_bytes);
	require(stream->out && !fflush(stream->out));
}

void stream_close(struct stream *stream)
{
	require(!fclose(stream->out));
	free(stream->bytes);
}

void stream_add_as_seed(struct stream *stream)
{
	fflush(stream->out);
	add_seed(stream->bytes, stream->len_bytes);
	stream_close(stream);
}
