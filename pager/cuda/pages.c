/* pages.c - the hooks that copy, write, read and recode pages. */
#include <stdlib.h>

#include "pager/cuda/memory.h"
#include "pager/cuda/rows.h"
#include "pager/cuda/tables.h"
#include "pager/cuda/upload.h"
#include "pager/cuda/work.h"

/* An op takes so many that their list fits the room that it has in the ring. */
#define MAX_COPIES 8192
#define MAX_MOVES 512
#define MAX_IOS 256

/* An op takes no more pages once it stands in for this much of their rows. */
#define ENOUGH_OPERAND_BYTES MIB

int kvp_gpu_copy(struct kvp_backend *backend, struct kvp_order *order,
		 const struct kvp_copy *copies, uint32_t nr_copies)
{
	int err = 0;

	for (uint32_t done = 0; !err && done < nr_copies; done += MAX_COPIES) {
		struct kvp_op op;
		cudaError_t error = kvp_op_begin(&op, backend, order, KVP_OP_SMALL);

		if (!error)
			error = kvp_cuda_copy(&op.queue, copies + done,
					      kvp_min(nr_copies - done, MAX_COPIES), 0);
		err = kvp_op_end(&op, error, "copy pages");
	}
	return err;
}

/* The pages that one op stores or loads. */
struct batch {
	const struct kvp_layout *layout;
	const struct kvp_page_io *given;
	uint32_t nr_ios;
	size_t operand_bytes;
	struct kvp_page_io ios[MAX_IOS]; /* as the kernel gets them */
};

static struct kvp_shape keys_of(const struct batch *batch, uint32_t index)
{
	return (struct kvp_shape){ batch->ios[index].nr_slots, 1, batch->layout->key_dim };
}

static struct kvp_shape values_of(const struct batch *batch, uint32_t index)
{
	return (struct kvp_shape){ batch->ios[index].nr_slots, 1, batch->layout->value_dim };
}

static void fill(struct batch *batch, const struct kvp_page_io *ios, uint32_t nr_ios)
{
	uint32_t i = 0;

	batch->given = ios;
	batch->operand_bytes = 0;
	for (; i < kvp_min(nr_ios, MAX_IOS) && batch->operand_bytes < ENOUGH_OPERAND_BYTES; i++) {
		batch->ios[i] = ios[i];
		batch->operand_bytes += kvp_rows_operand_bytes(&ios[i].keys, keys_of(batch, i)) +
					kvp_rows_operand_bytes(&ios[i].values, values_of(batch, i));
	}
	batch->nr_ios = i;
}

static cudaError_t store_batch(struct kvp_op *op, struct batch *batch)
{
	cudaError_t error = cudaSuccess;

	for (uint32_t i = 0; !error && i < batch->nr_ios; i++) {
		error = kvp_rows_send(op, &batch->ios[i].keys, keys_of(batch, i));
		if (!error)
			error = kvp_rows_send(op, &batch->ios[i].values, values_of(batch, i));
	}
	if (!error)
		error = kvp_op_flush(op);
	return error ? error : kvp_cuda_store(&op->queue, batch->layout, batch->ios, batch->nr_ios);
}

static cudaError_t load_batch(struct kvp_op *op, struct batch *batch)
{
	struct kvp_download download;
	cudaError_t error;

	for (uint32_t i = 0; i < batch->nr_ios; i++) {
		kvp_rows_stand_in(op, &batch->ios[i].keys, keys_of(batch, i));
		kvp_rows_stand_in(op, &batch->ios[i].values, values_of(batch, i));
	}
	error = kvp_cuda_load(&op->queue, batch->layout, batch->ios, batch->nr_ios);
	if (error || !batch->operand_bytes)
		return error;
	error = kvp_download_begin(&download, op);
	for (uint32_t i = 0; !error && i < batch->nr_ios; i++) {
		error = kvp_download_rows(&download, &batch->given[i].keys, &batch->ios[i].keys,
					  keys_of(batch, i));
		if (!error)
			error = kvp_download_rows(&download, &batch->given[i].values,
						  &batch->ios[i].values, values_of(batch, i));
	}
	kvp_download_end(&download);
	return error;
}

static int run_batches(struct kvp_backend *backend, struct kvp_order *order,
		       const struct kvp_layout *layout, const struct kvp_page_io *ios,
		       uint32_t nr_ios, bool stores)
{
	struct batch batch;
	int err = 0;

	batch.layout = layout;
	for (uint32_t done = 0; !err && done < nr_ios; done += batch.nr_ios) {
		struct kvp_op op;
		cudaError_t error = kvp_op_begin(&op, backend, order, KVP_OP_STAGING);

		fill(&batch, ios + done, nr_ios - done);
		if (!error)
			error = kvp_op_reserve(&op, batch.operand_bytes);
		if (!error)
			error = stores ? store_batch(&op, &batch) : load_batch(&op, &batch);
		err = kvp_op_end(&op, error, stores ? "store tokens" : "load tokens");
	}
	return err;
}

int kvp_gpu_store(struct kvp_backend *backend, struct kvp_order *order,
		  const struct kvp_layout *layout, const struct kvp_page_io *ios, uint32_t nr_ios)
{
	return run_batches(backend, order, layout, ios, nr_ios, true);
}

int kvp_gpu_load(struct kvp_backend *backend, struct kvp_order *order,
		 const struct kvp_layout *layout, const struct kvp_page_io *ios, uint32_t nr_ios)
{
	return run_batches(backend, order, layout, ios, nr_ios, false);
}

static cudaError_t move_some(struct kvp_op *op, const struct kvp_layout *layout,
			     const struct kvp_move *given, uint32_t nr_moves)
{
	struct kvp_move *moves = malloc(nr_moves * sizeof(*moves));
	cudaError_t error = moves ? cudaSuccess : cudaErrorMemoryAllocation;

	for (uint32_t i = 0; !error && i < nr_moves; i++) {
		moves[i] = given[i];
		error = kvp_scales_translate(op, &moves[i].from.scales);
		if (!error)
			error = kvp_scales_translate(op, &moves[i].to.scales);
	}
	if (!error)
		error = kvp_cuda_move(&op->queue, layout, moves, nr_moves);
	free(moves);
	return error;
}

int kvp_gpu_move(struct kvp_backend *backend, struct kvp_order *order,
		 const struct kvp_layout *layout, const struct kvp_move *moves, uint32_t nr_moves)
{
	int err = 0;

	for (uint32_t done = 0; !err && done < nr_moves; done += MAX_MOVES) {
		struct kvp_op op;
		cudaError_t error = kvp_op_begin(&op, backend, order, KVP_OP_STAGING);

		if (!error)
			error = move_some(&op, layout, moves + done,
					  kvp_min(nr_moves - done, MAX_MOVES));
		err = kvp_op_end(&op, error, "move tokens");
	}
	return err;
}
