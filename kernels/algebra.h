/*
 * algebra.h - the arithmetic on rows that latent pages need beside attention.
 *
 * Rows are f32 and in the backend's memory, unless a field says otherwise. On the
 * CPU a row's result depends on neither the other rows nor the threads.
 */
#ifndef KVP_KERNELS_ALGEBRA_H
#define KVP_KERNELS_ALGEBRA_H

#include "kernels/page.h"
#include "kernels/rope.h"
#include "kernels/workers.h"

/*
 * out[t][h] = in[t][h] * matrix + bias, where head h takes the @width columns
 * from h / group * width on. The two sets of rows do not overlap.
 */
struct kvp_product {
	struct kvp_rows in; /* [nr_tokens][nr_heads][depth] */
	struct kvp_rows out; /* [nr_tokens][nr_heads][width] */
	const float *matrix; /* [depth][nr_heads / group * width] */
	const float *bias; /* [nr_heads / group * width] */
	uint32_t nr_tokens;
	uint32_t nr_heads;
	uint32_t group;
	uint32_t depth; /* these two may be far above KVP_LAYOUT_MAX_DIM */
	uint32_t width;
};

/* Gives keys the RoPE of consecutive positions, in place, or takes it off them. */
struct kvp_turning {
	struct kvp_rows keys; /* [nr_tokens][nr_heads][at least the turned channels] */
	const struct kvp_rope *rope; /* in the host's memory */
	uint32_t position; /* of the first token */
	uint32_t nr_tokens;
	uint32_t nr_heads;
	bool backward;
};

/* Attention over some of the tokens. A row that saw none has a log-sum-exp of minus infinity. */
struct kvp_partial {
	const float *output; /* [nr_queries][nr_heads][dim]; anything, in a row that saw none */
	const float *log_sum_exp; /* [nr_queries][nr_heads] */
};

/* Attention over the tokens of both parts. A row that saw none in either is zeros. */
struct kvp_merger {
	struct kvp_partial parts[2];
	/* [nr_queries][nr_heads][dim], of any type. It may be in the host's memory. */
	struct kvp_rows output;
	float *log_sum_exp; /* optional [nr_queries][nr_heads], in the same memory as @output */
	uint32_t nr_queries;
	uint32_t nr_heads;
	uint32_t dim; /* at most KVP_LAYOUT_MAX_DIM */
};

KVP_ANYWHERE float *kvp_float_row(struct kvp_rows rows, int64_t token, int64_t head)
{
	return (float *)rows.data + (token * rows.token_stride + head * rows.head_stride);
}

struct kvp_kernel;

void kvp_rows_multiply(const struct kvp_kernel *kernel, const struct kvp_executor *executor,
		       const struct kvp_product *product);
void kvp_rows_turn(const struct kvp_kernel *kernel, const struct kvp_executor *executor,
		   const struct kvp_turning *turning);
void kvp_rows_merge(const struct kvp_merger *merger);

#endif
