/* tables.c - the device's copies of block tables and of scales. */
#include "pager/cuda/tables.h"

#include <stdlib.h>

#include "pager/cuda/memory.h"
#include "pager/cuda/upload.h"

/* The pool hands out no less. */
#define POOL_GRAIN_BYTES 512

enum column {
	REFS,
	EXTRAS,
	POSITIONS,
	SHIFTS,
	NR_COLUMNS,
};

/* A table's columns follow one another. A copy of scales has only a base. */
struct copy {
	void *base;
	uint32_t capacity;
	uint32_t entry_bytes[NR_COLUMNS]; /* 0 for a column that it lacks */
};

void kvp_gpu_forget(struct kvp_backend *backend, void *copy)
{
	kvp_gpu_enter_and_release(kvp_gpu_of(backend), ((struct copy *)copy)->base);
	free(copy);
}

static struct kvp_scales *device_scales(const struct kvp_scales *scales)
{
	return scales ? ((struct copy *)scales->copy)->base : NULL;
}

/* Forks share scales, so the copy is published only once its contents are queued. */
static cudaError_t copy_scales(struct kvp_op *op, struct kvp_scales *scales)
{
	size_t len_bytes = scales->len_bytes;
	struct copy *copy;
	void *staged;
	cudaError_t error = kvp_op_stage(op, len_bytes, &staged);

	/* Staging may have let another thread in. */
	if (error || scales->copy)
		return error;
	*(struct kvp_scales *)staged = (struct kvp_scales){ .len_bytes = len_bytes };
	memcpy(((struct kvp_scales *)staged)->halves, scales->halves, len_bytes - sizeof(*scales));
	copy = calloc(1, sizeof(*copy));
	error = copy ? kvp_op_alloc(op, len_bytes, &copy->base) : cudaErrorMemoryAllocation;
	if (!error)
		error = kvp_deliver(&op->queue, copy->base, staged, len_bytes);
	if (error) {
		if (copy && copy->base)
			cudaFreeAsync(copy->base, op->lane.stream);
		free(copy);
		return error;
	}
	scales->copy = copy;
	op->gpu->table_upload_bytes += len_bytes;
	return cudaSuccess;
}

cudaError_t kvp_scales_translate(struct kvp_op *op, const struct kvp_scales **scales)
{
	cudaError_t error = cudaSuccess;

	if (*scales && !(*scales)->copy)
		error = copy_scales(op, (struct kvp_scales *)*scales);
	if (!error)
		*scales = device_scales(*scales);
	return error;
}

/* With NR_COLUMNS, all of an entry. */
static size_t bytes_before(const struct copy *copy, enum column column)
{
	size_t len_bytes = 0;

	for (enum column earlier = REFS; earlier < column; earlier++)
		len_bytes += copy->entry_bytes[earlier];
	return len_bytes;
}

static void *cell(const struct copy *copy, enum column column, size_t index)
{
	if (!copy->entry_bytes[column])
		return NULL;
	return (char *)copy->base + copy->capacity * bytes_before(copy, column) +
	       index * copy->entry_bytes[column];
}

static struct copy shape_for(const struct kvp_layout *layout, const struct kvp_attn_piece *piece,
			     uint32_t nr_entries)
{
	uint32_t slots_bytes = layout->page_tokens * sizeof(uint32_t);
	struct copy shape = { .entry_bytes = {
				      [REFS] = sizeof(*piece->pages),
				      [EXTRAS] = piece->extras ? sizeof(*piece->extras) : 0,
				      [POSITIONS] = piece->positions ? slots_bytes : 0,
				      [SHIFTS] = piece->shifts ? slots_bytes : 0,
			      } };
	size_t entry_bytes = bytes_before(&shape, NR_COLUMNS);

	shape.capacity =
		kvp_round_up((nr_entries + nr_entries / 8) * entry_bytes, POOL_GRAIN_BYTES) /
		entry_bytes;
	return shape;
}

/* Leaves @copy as it was if this fails. */
static cudaError_t grow(struct kvp_op *op, struct copy *copy, struct copy grown)
{
	struct kvp_copy columns[NR_COLUMNS];
	uint32_t nr_columns = 0;
	cudaError_t error =
		kvp_op_alloc(op, grown.capacity * bytes_before(&grown, NR_COLUMNS), &grown.base);

	if (error)
		return error;
	for (enum column column = REFS; column < NR_COLUMNS; column++)
		if (copy->entry_bytes[column])
			columns[nr_columns++] =
				(struct kvp_copy){ cell(&grown, column, 0), cell(copy, column, 0),
						   (size_t)copy->capacity *
							   copy->entry_bytes[column] };
	if (nr_columns)
		error = kvp_cuda_copy(&op->queue, columns, nr_columns, 0);
	if (error) {
		cudaFreeAsync(grown.base, op->lane.stream);
		return error;
	}
	if (copy->base)
		cudaFreeAsync(copy->base, op->lane.stream);
	*copy = grown;
	return cudaSuccess;
}

/* Field by field: the owner's bits may be changing under the pager's lock. */
static cudaError_t send_refs(struct kvp_op *op, void *to, const struct kvp_page_ref *refs,
			     uint32_t nr_entries)
{
	void *staged;
	cudaError_t error = kvp_op_post(op, to, nr_entries * sizeof(*refs), &staged);

	for (uint32_t i = 0; !error && i < nr_entries; i++)
		((struct kvp_page_ref *)staged)[i] = (struct kvp_page_ref){
			.data = refs[i].data,
			.position = refs[i].position,
			.nr_tokens = refs[i].nr_tokens,
			.format = refs[i].format,
		};
	return error;
}

static cudaError_t send_extras(struct kvp_op *op, void *to, const struct kvp_page_extra *extras,
			       uint32_t nr_entries)
{
	cudaError_t error = cudaSuccess;
	void *staged;

	for (uint32_t i = 0; !error && i < nr_entries; i++)
		if (extras[i].scales && !extras[i].scales->copy)
			error = copy_scales(op, extras[i].scales);
	if (!error)
		error = kvp_op_post(op, to, nr_entries * sizeof(*extras), &staged);
	for (uint32_t i = 0; !error && i < nr_entries; i++)
		((struct kvp_page_extra *)staged)[i] = (struct kvp_page_extra){
			.scales = device_scales(extras[i].scales),
			.nr_holes = extras[i].nr_holes,
		};
	return error;
}

static cudaError_t send_entries(struct kvp_op *op, const struct copy *copy,
				const struct kvp_attn_piece *piece, uint32_t first,
				uint32_t nr_entries)
{
	size_t index = first - piece->first_page, slots_bytes = copy->entry_bytes[POSITIONS];
	cudaError_t error =
		send_refs(op, cell(copy, REFS, first), piece->pages + index, nr_entries);

	if (!error && piece->extras)
		error = send_extras(op, cell(copy, EXTRAS, first), piece->extras + index,
				    nr_entries);
	if (!error && piece->positions)
		error = kvp_op_send(op, cell(copy, POSITIONS, first),
				    (const char *)piece->positions + index * slots_bytes,
				    nr_entries * slots_bytes);
	if (!error && piece->shifts)
		error = kvp_op_send(op, cell(copy, SHIFTS, first),
				    (const char *)piece->shifts + index * slots_bytes,
				    nr_entries * slots_bytes);
	op->gpu->table_upload_bytes += nr_entries * bytes_before(copy, NR_COLUMNS);
	return error;
}

static cudaError_t send_span(struct kvp_op *op, const struct copy *copy,
			     const struct kvp_attn_piece *piece, struct kvp_span span)
{
	const uint32_t most =
		KVP_STAGE_BYTES / kvp_max(sizeof(*piece->pages), sizeof(*piece->extras));
	cudaError_t error = cudaSuccess;

	for (uint32_t first = span.first; !error && first < span.end; first += most)
		error = send_entries(op, copy, piece, first, kvp_min(span.end - first, most));
	return error;
}

cudaError_t kvp_table_refresh(struct kvp_op *op, const struct kvp_layout *layout,
			      const struct kvp_refresh *refresh, struct kvp_attn_piece *piece)
{
	struct copy *copy = *refresh->copy;
	cudaError_t error = cudaSuccess;

	if (!copy)
		copy = *refresh->copy = calloc(1, sizeof(*copy));
	if (!copy)
		return cudaErrorMemoryAllocation;
	if (refresh->nr_entries > copy->capacity)
		error = grow(op, copy, shape_for(layout, piece, refresh->nr_entries));
	for (uint32_t i = 0; !error && i < refresh->nr_stale; i++)
		error = send_span(op, copy, piece, refresh->stale[i]);
	piece->pages = cell(copy, REFS, piece->first_page);
	piece->extras = cell(copy, EXTRAS, piece->first_page);
	piece->positions = cell(copy, POSITIONS, piece->first_page);
	piece->shifts = cell(copy, SHIFTS, piece->first_page);
	return error;
}
