/* rows.c - a caller's tensors, dense or awkwardly strided, with POISON between their rows. */
#include "tests/backend/rows.h"

struct tensor tensor_make(struct tensor shape, uint64_t *state)
{
	struct kvp_rows *rows = &shape.rows;
	size_t element_bytes = kvp_format_bytes(rows->format), nr_elements;
	uint32_t offset = PICK(state, 0, 0, 0, 1, 3, 8);
	int64_t pitch = shape.dim + PICK(state, 0, 0, 0, 1, 8);
	bool heads_first = !kvp_random_below(state, 3);

	rows->token_stride = heads_first ? pitch : pitch * shape.nr_heads;
	rows->head_stride = heads_first ? pitch * shape.nr_tokens : pitch;
	nr_elements = offset + pitch * (shape.nr_tokens * shape.nr_heads - 1) + shape.dim;
	shape.buffer = buffer_make(caller_place(rows->on_device), nr_elements * element_bytes);
	shape.host = *rows;
	shape.host.data = (char *)shape.buffer.host + offset * element_bytes;
	rows->data = (char *)shape.buffer.at + offset * element_bytes;
	return shape;
}

static void *row_at(struct kvp_rows rows, const struct tensor *tensor, size_t index)
{
	return kvp_rows_at(rows, (int64_t)(index / tensor->nr_heads),
			   (int64_t)(index % tensor->nr_heads))
		.data;
}

void tensor_fill(const struct tensor *tensor, const float *values)
{
	for (size_t i = 0; i < (size_t)tensor->nr_tokens * tensor->nr_heads; i++)
		kvp_convert(row_at(tensor->host, tensor, i), tensor->host.format,
			    values + i * tensor->dim, KVP_FORMAT_F32, tensor->dim);
	buffer_send(&tensor->buffer);
}

void tensor_poison(const struct tensor *tensor)
{
	memset(tensor->buffer.host, POISON, tensor->buffer.len_bytes);
	buffer_send(&tensor->buffer);
}

void tensor_read(const struct tensor *tensor, uint32_t token, uint32_t head, float *row)
{
	kvp_convert(row, KVP_FORMAT_F32, kvp_rows_at(tensor->host, token, head).data,
		    tensor->host.format, tensor->dim);
}

void tensor_fetch(const struct tensor *tensor)
{
	const struct buffer *buffer = &tensor->buffer;
	char *copy = test_alloc(buffer->len_bytes, 1);
	struct kvp_rows rows = tensor->host;

	buffer_fetch(buffer);
	memcpy(copy, buffer->host, buffer->len_bytes);
	rows.data = copy + ((char *)rows.data - (char *)buffer->host);
	for (size_t i = 0; i < (size_t)tensor->nr_tokens * tensor->nr_heads; i++)
		memset(row_at(rows, tensor, i), POISON,
		       tensor->dim * kvp_format_bytes(rows.format));
	expect_msg(is_poison(copy, buffer->len_bytes), "%s", "bytes between rows were written");
	free(copy);
}

bool is_poison(const void *bytes, size_t len_bytes)
{
	const uint8_t *first = bytes;

	return !len_bytes || (*first == POISON && !memcmp(first, first + 1, len_bytes - 1));
}
