/* algebra.c - the hooks that multiply, turn and merge rows. */
#include "kernels/rope_pair.h"
#include "pager/cuda/memory.h"
#include "pager/cuda/rows.h"
#include "pager/cuda/work.h"

int kvp_gpu_multiply(struct kvp_backend *backend, struct kvp_order *order,
		     const struct kvp_executor *executor, const struct kvp_product *product)
{
	struct kvp_op op;
	cudaError_t error;

	(void)executor;
	if (!product->nr_tokens)
		return 0;
	error = kvp_op_begin(&op, backend, order, KVP_OP_STAGING);
	return kvp_op_end(&op, error ? error : kvp_cuda_multiply(&op.queue, product), "multiply");
}

int kvp_gpu_turn(struct kvp_backend *backend, struct kvp_order *order,
		 const struct kvp_executor *executor, const struct kvp_turning *turning)
{
	struct kvp_turning sent = *turning;
	const void *rope = NULL;
	struct kvp_op op;
	cudaError_t error;

	(void)executor;
	if (!turning->nr_tokens)
		return 0;
	error = kvp_op_begin(&op, backend, order, KVP_OP_STAGING);
	if (!error)
		error = op.queue.upload(&op.queue, turning->rope,
					kvp_rope_bytes(turning->rope->nr_pairs), &rope);
	sent.rope = rope;
	return kvp_op_end(&op, error ? error : kvp_cuda_turn(&op.queue, &sent), "turn keys");
}

static cudaError_t merge_for_host(struct kvp_op *op, const struct kvp_merger *given)
{
	const struct kvp_shape shape = { given->nr_queries, given->nr_heads, given->dim };
	const struct kvp_shape sums_shape = { given->nr_queries, 1, given->nr_heads };
	const struct kvp_rows given_sums = { given->log_sum_exp, given->nr_heads,
					     .format = KVP_FORMAT_F32 };
	struct kvp_rows sums = given_sums;
	struct kvp_merger merger = *given;
	struct kvp_download download;
	cudaError_t error = kvp_op_reserve(op, kvp_rows_operand_bytes(&merger.output, shape) +
						       kvp_rows_operand_bytes(&sums, sums_shape));

	if (error)
		return error;
	kvp_rows_stand_in(op, &merger.output, shape);
	kvp_rows_stand_in(op, &sums, sums_shape);
	merger.log_sum_exp = sums.data;
	error = kvp_cuda_merge(&op->queue, &merger);
	if (error)
		return error;
	error = kvp_download_begin(&download, op);
	if (!error)
		error = kvp_download_rows(&download, &given->output, &merger.output, shape);
	if (!error)
		error = kvp_download_rows(&download, &given_sums, &sums, sums_shape);
	kvp_download_end(&download);
	return error;
}

int kvp_gpu_merge(struct kvp_backend *backend, struct kvp_order *order,
		  const struct kvp_merger *merger)
{
	struct kvp_op op;
	cudaError_t error;

	if (!merger->nr_queries)
		return 0;
	error = kvp_op_begin(&op, backend, order, KVP_OP_STAGING);
	if (!error)
		error = merger->output.on_device ? kvp_cuda_merge(&op.queue, merger) :
						   merge_for_host(&op, merger);
	return kvp_op_end(&op, error, "merge attention");
}
