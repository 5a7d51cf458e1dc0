/* algebra.c - share the arithmetic on rows among threads. */
#include <stdatomic.h>

#include "base/util.h"
#include "kernels/kernel.h"
#include "kernels/merge.h"
#include "kernels/rope_pair.h"

/* A pair of channels is turned in the time of so many multiply-adds. */
#define PAIR_WORK 8

struct product_job {
	const struct kvp_kernel *kernel;
	const struct kvp_product *product;
	size_t nr_rows; /* that share their columns: a group of heads of every token */
	size_t patch_rows;
	size_t nr_across;
	size_t nr_down;
	size_t nr_patches;
	atomic_size_t next;
};

static void patch_init(struct kvp_patch *patch, const struct product_job *job, size_t index)
{
	const struct kvp_product *product = job->product;
	size_t column = index % job->nr_across * KVP_PATCH_COLUMNS;
	size_t row = index / job->nr_across % job->nr_down * job->patch_rows;
	size_t group = index / job->nr_across / job->nr_down;
	uint32_t token = row / product->group, member = row % product->group;

	patch->matrix = product->matrix + group * product->width + column;
	patch->bias = product->bias + group * product->width + column;
	patch->pitch = (size_t)(product->nr_heads / product->group) * product->width;
	patch->depth = product->depth;
	patch->nr_rows = kvp_min(job->nr_rows - row, job->patch_rows);
	patch->nr_columns = kvp_min(product->width - column, KVP_PATCH_COLUMNS);
	for (uint32_t i = 0; i < patch->nr_rows; i++) {
		uint32_t head = group * product->group + member;

		patch->in[i] = kvp_float_row(product->in, token, head);
		patch->out[i] = kvp_float_row(product->out, token, head) + column;
		if (++member == product->group) {
			member = 0;
			token++;
		}
	}
}

static void multiply_patches(void *arg)
{
	struct product_job *job = arg;
	struct kvp_patch patch;

	for (size_t i; (i = atomic_fetch_add(&job->next, 1)) < job->nr_patches;) {
		patch_init(&patch, job, i);
		job->kernel->multiply(&patch);
	}
}

void kvp_rows_multiply(const struct kvp_kernel *kernel, const struct kvp_executor *executor,
		       const struct kvp_product *product)
{
	uint64_t work =
		(uint64_t)product->nr_tokens * product->nr_heads * product->depth * product->width;
	uint64_t nr_threads = kvp_clamp(work / KVP_THREAD_WORK, 1, executor->nr_threads);
	struct product_job job = {
		.kernel = kernel,
		.product = product,
		.nr_rows = (size_t)product->nr_tokens * product->group,
		.nr_across = kvp_div_up(product->width, KVP_PATCH_COLUMNS),
	};
	size_t nr_side_by_side = job.nr_across * (product->nr_heads / product->group);

	if (!work)
		return;
	/* Every cut between rows has the matrix read again, so only idle threads justify one. */
	job.nr_down = nr_threads > 1 ? kvp_div_up(2 * nr_threads, nr_side_by_side) : 1;
	job.nr_down = kvp_max(job.nr_down, kvp_div_up(job.nr_rows, KVP_PATCH_ROWS));
	job.patch_rows = kvp_round_up(kvp_div_up(job.nr_rows, job.nr_down), KVP_PATCH_ROW_UNIT);
	job.nr_down = kvp_div_up(job.nr_rows, job.patch_rows);
	job.nr_patches = job.nr_down * nr_side_by_side;
	kvp_execute(executor, multiply_patches, &job, kvp_min(nr_threads, job.nr_patches));
}

struct turning_job {
	const struct kvp_kernel *kernel;
	const struct kvp_turning *turning;
	atomic_size_t next;
};

static void turn_tokens(void *arg)
{
	struct turning_job *job = arg;
	const size_t nr_tokens = job->turning->nr_tokens;

	for (size_t first; (first = atomic_fetch_add(&job->next, KVP_TILE_TOKENS)) < nr_tokens;)
		for (size_t t = first; t < kvp_min(first + KVP_TILE_TOKENS, nr_tokens); t++)
			job->kernel->turn_token(job->turning, t);
}

void kvp_rows_turn(const struct kvp_kernel *kernel, const struct kvp_executor *executor,
		   const struct kvp_turning *turning)
{
	struct turning_job job = { .kernel = kernel, .turning = turning };
	uint64_t work = (uint64_t)turning->nr_tokens * turning->nr_heads * turning->rope->nr_pairs *
			PAIR_WORK;

	kvp_execute(
		executor, turn_tokens, &job,
		kvp_min(kvp_div_up(turning->nr_tokens, KVP_TILE_TOKENS), work / KVP_THREAD_WORK));
}

static void merge_row(const struct kvp_merger *merger, uint32_t query, uint32_t head)
{
	const struct kvp_rows to = kvp_rows_at(merger->output, query, head);
	const size_t row = (size_t)query * merger->nr_heads + head;
	const struct kvp_shares shares = kvp_merger_shares(merger, row);
	float merged[KVP_LAYOUT_MAX_DIM];

	for (size_t c = 0; c < merger->dim; c++)
		merged[c] = kvp_merger_element(merger, shares, row * merger->dim + c);
	kvp_convert(to.data, to.format, merged, KVP_FORMAT_F32, merger->dim);
	if (merger->log_sum_exp)
		merger->log_sum_exp[row] = shares.log_sum_exp;
}

void kvp_rows_merge(const struct kvp_merger *merger)
{
	for (uint32_t query = 0; query < merger->nr_queries; query++)
		for (uint32_t head = 0; head < merger->nr_heads; head++)
			merge_row(merger, query, head);
}
