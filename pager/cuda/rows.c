/* rows.c - stand-ins on the device for a caller's arrays in host memory. */
#include "pager/cuda/rows.h"

#include "pager/cuda/memory.h"
#include "pager/cuda/upload.h"

static bool needs_stand_in(const struct kvp_rows *rows)
{
	return rows->data && !rows->on_device;
}

static size_t nr_rows_of(struct kvp_shape shape)
{
	return (size_t)shape.nr_tokens * shape.nr_heads;
}

static size_t row_bytes_of(const struct kvp_rows *rows, struct kvp_shape shape)
{
	return shape.dim * kvp_format_bytes(rows->format);
}

static void *row_at(const struct kvp_rows *rows, struct kvp_shape shape, size_t row)
{
	return kvp_rows_at(*rows, (int64_t)(row / shape.nr_heads), (int64_t)(row % shape.nr_heads))
		.data;
}

size_t kvp_rows_operand_bytes(const struct kvp_rows *rows, struct kvp_shape shape)
{
	if (!needs_stand_in(rows))
		return 0;
	return kvp_operand_bytes(nr_rows_of(shape) * row_bytes_of(rows, shape));
}

void kvp_rows_stand_in(struct kvp_op *op, struct kvp_rows *rows, struct kvp_shape shape)
{
	if (needs_stand_in(rows))
		*rows = (struct kvp_rows){
			.data = kvp_op_operand(op, kvp_rows_operand_bytes(rows, shape)),
			.token_stride = (int64_t)shape.nr_heads * shape.dim,
			.head_stride = shape.dim,
			.format = rows->format,
			.on_device = true,
		};
}

cudaError_t kvp_rows_send(struct kvp_op *op, struct kvp_rows *rows, struct kvp_shape shape)
{
	const struct kvp_rows host = *rows;
	size_t row_bytes = row_bytes_of(rows, shape);
	/* A multiple of 8 rows ends on 16 bytes, which keeps the next piece aligned. */
	size_t piece_rows = KVP_STAGE_BYTES / row_bytes / 8 * 8;

	if (!needs_stand_in(rows))
		return cudaSuccess;
	kvp_rows_stand_in(op, rows, shape);
	for (size_t first = 0; first < nr_rows_of(shape); first += piece_rows) {
		size_t nr_rows = kvp_min(nr_rows_of(shape) - first, piece_rows);
		void *staged;
		cudaError_t error =
			kvp_op_post(op, row_at(rows, shape, first), nr_rows * row_bytes, &staged);

		if (error)
			return error;
		for (size_t i = 0; i < nr_rows; i++)
			memcpy((char *)staged + i * row_bytes, row_at(&host, shape, first + i),
			       row_bytes);
	}
	return cudaSuccess;
}

cudaError_t kvp_download_begin(struct kvp_download *download, struct kvp_op *op)
{
	cudaError_t error = kvp_op_pause(op);

	*download = (struct kvp_download){ op, op->operands, op->operands };
	pthread_mutex_lock(&op->gpu->outbox.lock);
	return error;
}

void kvp_download_end(struct kvp_download *download)
{
	pthread_mutex_unlock(&download->op->gpu->outbox.lock);
}

static cudaError_t refill(struct kvp_download *download, const char *from)
{
	struct kvp_op *op = download->op;
	size_t len_bytes = kvp_min(op->operands + op->operands_used_bytes - from, KVP_OUTBOX_BYTES);
	cudaError_t error = kvp_op_resume(op);

	if (error)
		return error;
	error = cudaMemcpyAsync(op->gpu->outbox.base, from, len_bytes, cudaMemcpyDeviceToHost,
				op->lane.stream);
	error = kvp_first_failure(error, kvp_op_pause(op));
	download->first = from;
	download->end = from + len_bytes;
	return error ? error : kvp_gpu_wait(op->gpu, op->order->fence);
}

static cudaError_t fetch(struct kvp_download *download, const void *operand, size_t len_bytes,
			 const void **out)
{
	const char *from = operand;
	cudaError_t error = cudaSuccess;

	if (from < download->first || from + len_bytes > download->end)
		error = refill(download, from);
	if (!error)
		*out = download->op->gpu->outbox.base + (from - download->first);
	return error;
}

cudaError_t kvp_download_rows(struct kvp_download *download, const struct kvp_rows *to,
			      const struct kvp_rows *from, struct kvp_shape shape)
{
	size_t row_bytes = row_bytes_of(to, shape);

	for (size_t row = 0; needs_stand_in(to) && row < nr_rows_of(shape); row++) {
		const void *bytes;
		cudaError_t error = fetch(download, row_at(from, shape, row), row_bytes, &bytes);

		if (error)
			return error;
		memcpy(row_at(to, shape, row), bytes, row_bytes);
	}
	return cudaSuccess;
}

cudaError_t kvp_download_add(struct kvp_download *download, float *to, const float *from,
			     size_t count)
{
	const size_t most = KVP_OUTBOX_BYTES / sizeof(float);

	for (size_t first = 0; first < count; first += most) {
		size_t nr_floats = kvp_min(count - first, most);
		const void *floats;
		cudaError_t error =
			fetch(download, from + first, nr_floats * sizeof(float), &floats);

		if (error)
			return error;
		for (size_t i = 0; i < nr_floats; i++)
			to[first + i] += ((const float *)floats)[i];
	}
	return cudaSuccess;
}
