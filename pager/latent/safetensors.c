/* safetensors.c - a file is its header's length, that header in JSON, and the tensors' bytes. */
#include "pager/latent/safetensors.h"

#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <jansson.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/util.h"

/* The most layers take two thirds of it. Parsed, a header can be eighty times as large. */
#define MAX_HEADER_BYTES MIB
#define METADATA "__metadata__"

static int read_at(int fd, void *to, uint64_t len_bytes, uint64_t offset_bytes)
{
	for (uint64_t done = 0; done < len_bytes;) {
		ssize_t count = pread(fd, (char *)to + done, len_bytes - done,
				      (off_t)(offset_bytes + done));
		int err = count < 0 ? -errno : 0;

		if (err && err != -EINTR)
			return kvp_fail(err, "%s", kvp_strerror(err));
		if (!count)
			return kvp_fail(-EBADMSG, "the file is cut short");
		done += err ? 0 : count;
	}
	return 0;
}

static int parse_header(struct kvp_safetensors *file, uint64_t len_bytes)
{
	char *text = malloc(len_bytes);
	json_error_t error;
	int err = text ? read_at(file->fd, text, len_bytes, sizeof(len_bytes)) :
			 kvp_fail(-ENOMEM, "the system refused memory for its header");

	if (!err)
		file->header = json_loadb(text, len_bytes, JSON_REJECT_DUPLICATES, &error);
	free(text);
	if (!err && !json_is_object(file->header))
		return kvp_fail(-EBADMSG, "its header is damaged: it is no JSON object");
	return err;
}

static int read_header(struct kvp_safetensors *file)
{
	struct stat status;
	uint64_t len_bytes;
	int err = fstat(file->fd, &status) ? -errno : S_ISDIR(status.st_mode) ? -EISDIR : 0;

	if (err)
		return kvp_fail(err, "%s", kvp_strerror(err));
	if (!S_ISREG(status.st_mode))
		return kvp_fail(-EBADMSG, "it is not a regular file");
	err = read_at(file->fd, &len_bytes, sizeof(len_bytes), 0);
	if (err)
		return err;
	len_bytes = le64toh(len_bytes);
	if (!len_bytes || len_bytes > MAX_HEADER_BYTES)
		return kvp_fail(-EBADMSG,
				"it is not a safetensors file with a header of up to 1 MiB");
	file->data_offset_bytes = sizeof(len_bytes) + len_bytes;
	file->data_bytes = kvp_excess(status.st_size, file->data_offset_bytes);
	return parse_header(file, len_bytes);
}

int kvp_safetensors_open(const char *path, struct kvp_safetensors *out)
{
	/* Opening a pipe must not wait for a writer. */
	struct kvp_safetensors file = { .fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK) };
	int err = file.fd < 0 ? -errno : 0;

	if (err)
		return kvp_fail(err, "%s", kvp_strerror(err));
	err = read_header(&file);
	if (err)
		kvp_safetensors_close(&file);
	else
		*out = file;
	return err;
}

void kvp_safetensors_close(const struct kvp_safetensors *file)
{
	json_decref(file->header);
	close(file->fd);
}

static const char *text_of(const json_t *object, const char *key)
{
	const char *text = json_string_value(json_object_get(object, key));

	return text ? text : "";
}

const char *kvp_safetensors_metadata(const struct kvp_safetensors *file, const char *key)
{
	return text_of(json_object_get(file->header, METADATA), key);
}

uint64_t kvp_safetensors_count(const struct kvp_safetensors *file)
{
	return json_object_size(file->header) - (json_object_get(file->header, METADATA) != NULL);
}

/* Whatever is no count comes out as 0, or as more than any file holds. */
static uint64_t count_at(const json_t *array, size_t index)
{
	return json_integer_value(json_array_get(array, index));
}

int kvp_safetensors_find(const struct kvp_safetensors *file, const char *name,
			 struct kvp_stored_matrix *out)
{
	const json_t *tensor = json_object_get(file->header, name);
	const json_t *shape = json_object_get(tensor, "shape");
	const json_t *offsets = json_object_get(tensor, "data_offsets");
	const size_t nr_axes = json_array_size(shape);
	const uint64_t nr_rows = nr_axes == 2 ? count_at(shape, 0) : 1;
	const uint64_t nr_columns = count_at(shape, nr_axes - 1);
	const uint64_t first = count_at(offsets, 0), end = count_at(offsets, 1);

	if (!tensor)
		return kvp_fail(-ENOENT, "it has no tensor %s", name);
	if (strcmp(text_of(tensor, "dtype"), "F32") != 0)
		return kvp_fail(-EBADMSG, "the tensor %s is not of type F32", name);
	if (nr_axes > 2 || !nr_rows || !nr_columns || kvp_max(nr_rows, nr_columns) > INT32_MAX ||
	    first > end || end - first != nr_rows * nr_columns * sizeof(float))
		return kvp_fail(-EBADMSG, "its header is damaged at the tensor %s", name);
	if (end > file->data_bytes)
		return kvp_fail(-EBADMSG, "the file is cut short: the tensor %s is not all there",
				name);
	*out = (struct kvp_stored_matrix){ nr_rows, nr_columns, file->data_offset_bytes + first };
	return 0;
}

int kvp_safetensors_read(const struct kvp_safetensors *file, const struct kvp_stored_matrix *matrix,
			 float *to)
{
	return read_at(file->fd, to, sizeof(*to) * matrix->nr_rows * matrix->nr_columns,
		       matrix->offset_bytes);
}
