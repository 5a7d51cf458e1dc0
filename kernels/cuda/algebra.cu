/* algebra.cu - the arithmetic on rows of kernels/algebra.h. */
#include <limits.h>

#include "base/util.h"
#include "kernels/cuda/token.cuh"
#include "kernels/merge.h"

#define ROW_BLOCK_THREADS 128
#define ROW_BLOCK_WARPS (ROW_BLOCK_THREADS / KVP_WARP_LANES)

/* A warp takes a row. */
static __global__ void __launch_bounds__(ROW_BLOCK_THREADS)
	spread_bias(const struct kvp_product product)
{
	const uint32_t token = kvp_warp_index() / product.nr_heads;
	const uint32_t head = kvp_warp_index() % product.nr_heads;

	if (token >= product.nr_tokens)
		return;

	const float *bias = product.bias + (size_t)(head / product.group) * product.width;
	float *out = kvp_float_row(product.out, token, head);

	for (uint32_t c = kvp_warp_lane(); c < product.width; c += KVP_WARP_LANES)
		out[c] = bias[c];
}

namespace
{
/* Rows that share their columns of the matrix lie along two of these: tokens, and heads. */
struct axis {
	uint32_t count;
	int64_t in_stride;
	int64_t out_stride;
};
} // namespace

/* How many of its rows cuBLAS can take as one matrix. */
static uint32_t reach_of(const axis &along, const struct kvp_product &product)
{
	const bool fits = along.in_stride >= product.depth && along.in_stride <= INT_MAX &&
			  along.out_stride >= product.width && along.out_stride <= INT_MAX;

	return fits ? along.count : 1;
}

/* One batch for each group of heads. cuBLAS is column-major, so it sees all matrices transposed. */
static struct kvp_gemm gemm_along(const axis &along, const struct kvp_product &product)
{
	struct kvp_gemm gemm = {};

	gemm.transpose_a = gemm.transpose_b = CUBLAS_OP_N;
	gemm.input_type = gemm.output_type = CUDA_R_32F;
	gemm.alpha = gemm.beta = 1;
	gemm.m = (int)product.width;
	gemm.n = (int)reach_of(along, product);
	gemm.k = (int)product.depth;
	gemm.nr_batches = (int)(product.nr_heads / product.group);
	gemm.a = product.matrix;
	gemm.a_pitch = gemm.nr_batches * gemm.m;
	gemm.b_pitch = gemm.n > 1 ? (int)along.in_stride : gemm.k;
	gemm.c_pitch = gemm.n > 1 ? (int)along.out_stride : gemm.m;
	gemm.a_stride = product.width;
	gemm.b_stride = product.group * product.in.head_stride;
	gemm.c_stride = product.group * product.out.head_stride;
	return gemm;
}

cudaError_t kvp_cuda_multiply(struct kvp_cuda_queue *queue, const struct kvp_product *product)
{
	const axis tokens = { product->nr_tokens, product->in.token_stride,
			      product->out.token_stride };
	const axis heads = { product->group, product->in.head_stride, product->out.head_stride };
	const bool by_heads = reach_of(heads, *product) > reach_of(tokens, *product);
	struct kvp_gemm gemm = gemm_along(by_heads ? heads : tokens, *product);
	cudaError_t err =
		kvp_launch(spread_bias,
			   kvp_div_up((uint64_t)tokens.count * product->nr_heads, ROW_BLOCK_WARPS),
			   ROW_BLOCK_THREADS, 0, queue->stream, *product);

	for (uint32_t token = 0; !err && token < tokens.count; token += by_heads ? 1 : gemm.n) {
		for (uint32_t head = 0; !err && head < heads.count; head += by_heads ? gemm.n : 1) {
			gemm.b = kvp_float_row(product->in, token, head);
			gemm.c = kvp_float_row(product->out, token, head);
			err = queue->gemm(queue, &gemm);
		}
	}
	return err;
}

/* A warp takes a token, and a thread the same pairs of all its heads. */
static __global__ void __launch_bounds__(ROW_BLOCK_THREADS)
	turn_tokens(const struct kvp_turning turning)
{
	const struct kvp_rope *rope = turning.rope;
	const uint32_t token = kvp_warp_index(), nr_pairs = rope->nr_pairs;
	const uint32_t step = rope->interleaved ? 2 : 1,
		       distance = rope->interleaved ? 1 : nr_pairs;

	if (token >= turning.nr_tokens)
		return;
	for (uint32_t pair = kvp_warp_lane(); pair < nr_pairs; pair += KVP_WARP_LANES) {
		float cos, sin;

		kvp_rope_phase(kvp_rope_angle(rope->rates[pair], turning.position + token),
			       turning.backward, &cos, &sin);
		for (uint32_t head = 0; head < turning.nr_heads; head++) {
			float *x = kvp_float_row(turning.keys, token, head) + pair * step;

			kvp_rope_rotate(cos, sin, x, x + distance);
		}
	}
}

cudaError_t kvp_cuda_turn(struct kvp_cuda_queue *queue, const struct kvp_turning *turning)
{
	return kvp_launch(turn_tokens, kvp_div_up(turning->nr_tokens, ROW_BLOCK_WARPS),
			  ROW_BLOCK_THREADS, 0, queue->stream, *turning);
}

/* A warp takes a row. */
static __global__ void __launch_bounds__(ROW_BLOCK_THREADS)
	merge_rows(KVP_CONSTANT(struct kvp_merger) merger)
{
	const uint32_t row = kvp_warp_index(), query = row / merger.nr_heads;

	if (query >= merger.nr_queries)
		return;

	const struct kvp_shares shares = kvp_merger_shares(&merger, row);
	kvp_token merged = {};

	kvp_for_each_channel(i, merger.dim)
		merged.at[i] = kvp_merger_element(&merger, shares,
						  (size_t)row * merger.dim + kvp_channel(i));
	kvp_token_write(kvp_rows_at(merger.output, query, row % merger.nr_heads).data,
			merger.output.format, merger.dim, 1, merged);
	if (merger.log_sum_exp && !kvp_warp_lane())
		merger.log_sum_exp[row] = shares.log_sum_exp;
}

cudaError_t kvp_cuda_merge(struct kvp_cuda_queue *queue, const struct kvp_merger *merger)
{
	return kvp_launch(
		merge_rows,
		kvp_div_up((uint64_t)merger->nr_queries * merger->nr_heads, ROW_BLOCK_WARPS),
		ROW_BLOCK_THREADS, 0, queue->stream, *merger);
}
