/* algebra.c - multiply, turn and merge, against references in double precision. */
#include <float.h>
#include <math.h>
#include <stdio.h>

#include "kernels/rope_pair.h"
#include "tests/backend/cases.h"
#include "tests/backend/rows.h"

#define describe(...) snprintf(target.case_text, sizeof(target.case_text), __VA_ARGS__)

static const struct kvp_executor serial = { .nr_threads = 1 };

/* Rows in the backend's memory. With @values, which are dense, they are filled. */
static struct tensor rows_make(uint32_t nr_tokens, uint32_t nr_heads, uint32_t dim,
			       const float *values, uint64_t *state)
{
	struct tensor shape = { .nr_tokens = nr_tokens, .nr_heads = nr_heads, .dim = dim };

	shape.rows = (struct kvp_rows){ .format = KVP_FORMAT_F32, .on_device = target.guest };
	shape = tensor_make(shape, state);
	if (values)
		tensor_fill(&shape, values);
	return shape;
}

static struct buffer floats_make(size_t count, uint64_t *state)
{
	return buffer_of(IN_FRAMES, random_floats(state, count, 1, KVP_FORMAT_F32),
			 count * sizeof(float));
}

struct product_shape {
	uint32_t nr_tokens, nr_heads, group, depth, width;
	bool reversed; /* the tokens' stride is negative, which cuBLAS cannot take */
};

/* Between them they leave every number of rows over, and cross a patch each way and a slab. */
static const struct product_shape product_shapes[] = {
	{ 1, 1, 1, 1, 1, false },     { 1, 9, 3, 96, 64, false }, { 32, 1, 1, 96, 48, false },
	{ 5, 1, 1, 261, 137, false }, { 2, 10, 5, 7, 25, false }, { 91, 6, 3, 5, 17, false },
	{ 7, 3, 1, 129, 8, false },   { 3, 4, 2, 9, 15, true },	  { 4, 2, 1, 3, 33, true },
};

struct factors {
	struct kvp_product product;
	struct tensor in, out;
	struct buffer matrix, bias;
};

static void reverse_tokens(struct tensor *tensor)
{
	tensor->rows = kvp_rows_at(tensor->rows, tensor->nr_tokens - 1, 0);
	tensor->rows.token_stride *= -1;
}

static struct factors factors_make(struct product_shape shape, uint64_t *state)
{
	size_t nr_columns = (size_t)(shape.nr_heads / shape.group) * shape.width;
	float *values = random_floats(state, (size_t)shape.nr_tokens * shape.nr_heads * shape.depth,
				      1, KVP_FORMAT_F32);
	struct factors own;

	describe("%u tokens, %u heads in groups of %u, depth %u, width %u", shape.nr_tokens,
		 shape.nr_heads, shape.group, shape.depth, shape.width);
	own.in = rows_make(shape.nr_tokens, shape.nr_heads, shape.depth, values, state);
	own.out = rows_make(shape.nr_tokens, shape.nr_heads, shape.width, NULL, state);
	own.matrix = floats_make(shape.depth * nr_columns, state);
	own.bias = floats_make(nr_columns, state);
	if (shape.reversed) {
		reverse_tokens(&own.in);
		reverse_tokens(&own.out);
	}
	own.product = (struct kvp_product){ own.in.rows, own.out.rows,	  own.matrix.at,
					    own.bias.at, shape.nr_tokens, shape.nr_heads,
					    shape.group, shape.depth,	  shape.width };
	free(values);
	return own;
}

static void factors_free(struct factors *own)
{
	buffer_free(&own->in.buffer);
	buffer_free(&own->out.buffer);
	buffer_free(&own->matrix);
	buffer_free(&own->bias);
}

static void multiply(const struct kvp_executor *executor, const struct kvp_product *product)
{
	struct kvp_order order = target_order(target.guest);

	require_ok(target.ops->multiply(target.backend, &order, executor, product));
	target_wait(&order);
}

static void check_product_row(const struct factors *own, uint32_t token, uint32_t head)
{
	const struct kvp_product *product = &own->product;
	const float *in = kvp_float_row(own->in.host, token, head);
	const float *out = kvp_float_row(own->out.host, token, head);
	const float *matrix = own->matrix.host, *bias = own->bias.host;
	size_t pitch = own->bias.len_bytes / sizeof(float);

	for (size_t c = 0; c < product->width; c++) {
		size_t column = (size_t)(head / product->group) * product->width + c;
		double sum = bias[column], size = fabs(sum);

		for (size_t k = 0; k < product->depth; k++) {
			double term = (double)in[k] * matrix[k * pitch + column];

			sum += term;
			size += fabs(term);
		}
		expect_msg(fabs(out[c] - sum) <= 8 * FLT_EPSILON * size,
			   "token %u, head %u, column %zu is %g, not %g", token, head, c, out[c],
			   sum);
	}
}

START_TEST(test_product_matches_the_reference)
{
	uint64_t state = test_seed(0);

	for (size_t i = 0; i < ARRAY_SIZE(product_shapes); i++) {
		struct factors own = factors_make(product_shapes[i], &state);

		multiply(&serial, &own.product);
		tensor_fetch(&own.out);
		for (uint32_t token = 0; token < own.product.nr_tokens; token++)
			for (uint32_t head = 0; head < own.product.nr_heads; head++)
				check_product_row(&own, token, head);
		factors_free(&own);
	}
}
END_TEST

static struct kvp_executor threads_open(void)
{
	struct kvp_workers *workers;

	require_ok(kvp_workers_create(3, &workers));
	return (struct kvp_executor){ kvp_workers_run, workers, 3 };
}

static void *copy_of(const struct buffer *buffer)
{
	return memcpy(test_alloc(buffer->len_bytes, 1), buffer->host, buffer->len_bytes);
}

START_TEST(test_product_bits_depend_on_neither_threads_nor_other_rows)
{
	uint64_t state = test_seed(1);
	struct factors own =
		factors_make((struct product_shape){ 23, 2, 2, 131, 133, false }, &state);
	struct kvp_executor threads = threads_open();
	struct kvp_product part = own.product;
	void *expected;

	multiply(&serial, &own.product);
	expected = copy_of(&own.out.buffer);
	tensor_poison(&own.out);
	multiply(&threads, &own.product);
	expect(!memcmp(expected, own.out.buffer.host, own.out.buffer.len_bytes));
	tensor_poison(&own.out);
	for (uint32_t token = 0; token < own.product.nr_tokens; token += part.nr_tokens) {
		part.nr_tokens = kvp_min(1 + token / 2, own.product.nr_tokens - token);
		part.in = kvp_rows_at(own.product.in, token, 0);
		part.out = kvp_rows_at(own.product.out, token, 0);
		multiply(&serial, &part);
	}
	expect(!memcmp(expected, own.out.buffer.host, own.out.buffer.len_bytes));
	free(expected);
	kvp_workers_destroy(threads.context);
	factors_free(&own);
}
END_TEST

struct turning_shape {
	uint32_t nr_tokens, nr_heads, dim, nr_pairs, position;
	bool interleaved;
};

static const struct turning_shape turning_shapes[] = {
	{ 33, 3, 64, 32, 0, false },	   { 5, 2, 256, 128, 1000003, true },
	{ 17, 1, 80, 13, 131071, false },  { 2, 5, 7, 3, (1u << 30) - 2, true },
	{ 1, 2, 128, 64, 1 << 24, false },
};

struct keys {
	struct turning_shape shape;
	float frequencies[KVP_LAYOUT_MAX_DIM / 2];
	float *values;
	struct tensor tensor;
};

static struct keys keys_make(struct turning_shape shape, uint64_t *state)
{
	struct keys own = { .shape = shape };

	describe("%u tokens from %u, %u heads of %u, %u pairs%s", shape.nr_tokens, shape.position,
		 shape.nr_heads, shape.dim, shape.nr_pairs,
		 shape.interleaved ? ", interleaved" : "");
	for (uint32_t i = 0; i < shape.nr_pairs; i++)
		own.frequencies[i] = powf(1e4f, -(float)i / (float)shape.nr_pairs);
	own.values = random_floats(state, (size_t)shape.nr_tokens * shape.nr_heads * shape.dim, 1,
				   KVP_FORMAT_F32);
	own.tensor = rows_make(shape.nr_tokens, shape.nr_heads, shape.dim, own.values, state);
	return own;
}

static void keys_free(struct keys *own)
{
	free(own->values);
	buffer_free(&own->tensor.buffer);
}

/* The rope is spoiled before the work is waited for. */
static void turn(const struct keys *own, const struct kvp_executor *executor, bool backward)
{
	const struct turning_shape *shape = &own->shape;
	struct kvp_rope *rope = test_alloc(0, kvp_rope_bytes(shape->nr_pairs));
	struct kvp_order order = target_order(target.guest);
	struct kvp_turning turning = { own->tensor.rows, rope,	  shape->position, shape->nr_tokens,
				       shape->nr_heads,	 backward };

	kvp_rope_init(rope, own->frequencies, shape->nr_pairs, shape->interleaved);
	require_ok(target.ops->turn(target.backend, &order, executor, &turning));
	memset(rope, 0, kvp_rope_bytes(shape->nr_pairs));
	target_wait(&order);
	free(rope);
	tensor_fetch(&own->tensor);
}

/* Row @row is its first values, with @times their position's turn. */
static void check_key(const struct keys *own, uint32_t row, int times)
{
	const struct turning_shape *shape = &own->shape;
	const uint32_t token = row / shape->nr_heads, nr_turned = 2 * shape->nr_pairs;
	const float *got = kvp_float_row(own->tensor.host, token, row % shape->nr_heads);
	const float *first = own->values + (size_t)row * shape->dim;

	for (uint32_t pair = 0; pair < shape->nr_pairs; pair++) {
		uint32_t x = shape->interleaved ? 2 * pair : pair;
		uint32_t y = x + (shape->interleaved ? 1 : shape->nr_pairs);
		double angle = (double)own->frequencies[pair] * (shape->position + token) * times;
		double error = hypot(got[x] - (first[x] * cos(angle) - first[y] * sin(angle)),
				     got[y] - (first[x] * sin(angle) + first[y] * cos(angle)));

		expect_msg(error <= 1e-6 * hypotf(first[x], first[y]),
			   "row %u, pair %u is off by %g after %d turns", row, pair, error, times);
	}
	expect(!memcmp(got + nr_turned, first + nr_turned,
		       (shape->dim - nr_turned) * sizeof(*got)));
}

START_TEST(test_turn_gives_rope_and_takes_it_off)
{
	uint64_t state = test_seed(2);

	for (size_t i = 0; i < ARRAY_SIZE(turning_shapes); i++) {
		struct keys own = keys_make(turning_shapes[i], &state);

		for (int times = 1; times >= 0; times--) {
			turn(&own, &serial, !times);
			for (uint32_t row = 0; row < own.shape.nr_tokens * own.shape.nr_heads;
			     row++)
				check_key(&own, row, times);
		}
		keys_free(&own);
	}
}
END_TEST

START_TEST(test_turned_bits_do_not_depend_on_threads)
{
	uint64_t state = test_seed(3);
	struct keys own = keys_make((struct turning_shape){ 67, 16, 128, 64, 9, false }, &state);
	struct kvp_executor threads = threads_open();
	void *expected;

	turn(&own, &serial, false);
	expected = copy_of(&own.tensor.buffer);
	tensor_fill(&own.tensor, own.values);
	turn(&own, &threads, false);
	expect(!memcmp(expected, own.tensor.buffer.host, own.tensor.buffer.len_bytes));
	free(expected);
	kvp_workers_destroy(threads.context);
	keys_free(&own);
}
END_TEST

/* The log-sum-exps of a row's two parts. */
static const float merged_sums[][2] = {
	{ 0.5f, -1.25f },	  { -3, 2 },	 { 7, 7 },	    { 900, 901 },
	{ -900, -903 },		  { 200, -200 }, { -INFINITY, -4 }, { 11, -INFINITY },
	{ -INFINITY, -INFINITY }, { NAN, 1 },	 { 1, NAN },	    { -INFINITY, NAN },
};

#define MERGED_HEADS 3
#define MERGED_ROWS (ARRAY_SIZE(merged_sums) + MERGED_HEADS)

struct halves {
	struct buffer outputs[2], sums[2];
	struct tensor merged;
	struct buffer merged_sums;
};

static void fill_part(struct halves *own, size_t part, uint32_t dim, uint64_t *state)
{
	float *output = random_floats(state, MERGED_ROWS * dim, 1, KVP_FORMAT_F32);
	float *sums = random_floats(state, MERGED_ROWS, 5, KVP_FORMAT_F32);

	for (size_t row = 0; row < ARRAY_SIZE(merged_sums); row++) {
		sums[row] = merged_sums[row][part];
		for (size_t c = 0; sums[row] == -INFINITY && c < dim; c++)
			output[row * dim + c] = c % 2 ? INFINITY : NAN;
	}
	own->outputs[part] = buffer_of(IN_FRAMES, output, MERGED_ROWS * dim * sizeof(float));
	own->sums[part] = buffer_of(IN_FRAMES, sums, MERGED_ROWS * sizeof(float));
}

static bool is_near(double got, double expected, double bound)
{
	return isnan(expected) ? isnan(got) : got == expected || fabs(got - expected) <= bound;
}

static void check_merged_row(const struct halves *own, uint32_t row)
{
	const double units[] = { [KVP_FORMAT_F16] = 0x1p-11, [KVP_FORMAT_BF16] = 0x1p-8 };
	const double sums[] = { ((float *)own->sums[0].host)[row],
				((float *)own->sums[1].host)[row] };
	const double top = fmax(fmax(sums[0], sums[1]), -FLT_MAX);
	const double total = top + log(exp(sums[0] - top) + exp(sums[1] - top));
	const float *got_sums = own->merged_sums.host;
	const size_t dim = own->merged.dim;
	float got[KVP_LAYOUT_MAX_DIM];

	tensor_read(&own->merged, row / MERGED_HEADS, row % MERGED_HEADS, got);
	for (size_t c = 0; c < dim; c++) {
		double expected = 0;

		for (size_t i = 0; i < 2; i++)
			if (sums[i] != -INFINITY)
				expected += exp(sums[i] - total) *
					    ((float *)own->outputs[i].host)[row * dim + c];
		expect_msg(is_near(got[c], expected,
				   1e-6 + units[own->merged.rows.format] * fabs(expected)),
			   "row %u, channel %zu is %g, not %g", row, c, got[c], expected);
	}
	if (got_sums)
		expect_msg(
			is_near(got_sums[row], total, isinf(total) ? 0 : 1e-6 * (1 + fabs(total))),
			"row %u has the log-sum-exp %g, not %g", row, got_sums[row], total);
}

static void check_merge(struct tensor shape, bool wants_sums, uint64_t *state)
{
	struct kvp_order order = target_order(shape.rows.on_device);
	struct halves own = { .merged = tensor_make(shape, state) };
	struct kvp_merger merger = { .output = own.merged.rows,
				     .nr_queries = shape.nr_tokens,
				     .nr_heads = shape.nr_heads,
				     .dim = shape.dim };

	describe("%u channels of %s%s", shape.dim, type_name(shape.rows.format),
		 shape.rows.on_device ? " on the device" : "");
	for (size_t i = 0; i < 2; i++) {
		fill_part(&own, i, shape.dim, state);
		merger.parts[i] = (struct kvp_partial){ own.outputs[i].at, own.sums[i].at };
	}
	if (wants_sums)
		own.merged_sums = buffer_make(caller_place(shape.rows.on_device),
					      MERGED_ROWS * sizeof(float));
	merger.log_sum_exp = own.merged_sums.at;
	require_ok(target.ops->merge(target.backend, &order, &merger));
	target_wait(&order);
	tensor_fetch(&own.merged);
	buffer_fetch(&own.merged_sums);
	for (uint32_t row = 0; row < MERGED_ROWS; row++)
		check_merged_row(&own, row);
	for (size_t i = 0; i < 2; i++) {
		buffer_free(&own.outputs[i]);
		buffer_free(&own.sums[i]);
	}
	buffer_free(&own.merged.buffer);
	buffer_free(&own.merged_sums);
}

START_TEST(test_merge_weighs_only_the_parts_that_saw_tokens)
{
	static const uint32_t dims[2 * NR_TYPES] = { 64, 256, 33, 1, 80, 7 };
	struct tensor shape = { .nr_tokens = MERGED_ROWS / MERGED_HEADS, .nr_heads = MERGED_HEADS };
	uint64_t state = test_seed(4);

	for (size_t i = 0; i < ARRAY_SIZE(dims); i++) {
		shape.dim = dims[i];
		shape.rows.format = KVP_FORMAT_F32 + i / 2;
		shape.rows.on_device = i % 2 && target.guest;
		check_merge(shape, i < 4, &state);
	}
}
END_TEST

void add_algebra_tests(struct group *group)
{
	add_test(group, test_product_matches_the_reference);
	add_test(group, test_turn_gives_rope_and_takes_it_off);
	add_test(group, test_merge_weighs_only_the_parts_that_saw_tokens);
}

void add_sharing_tests(struct group *group)
{
	add_test(group, test_product_bits_depend_on_neither_threads_nor_other_rows);
	add_test(group, test_turned_bits_do_not_depend_on_threads);
}
