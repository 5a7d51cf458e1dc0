/*
 * update.c - attention over one page with AVX2.
 *
 * Both products are the same register-tiled multiplication: a few rows of
 * floats times columns that are read in place from the page. It is compiled
 * once for each format and row count.
 */
#include <math.h>

#include "kernels/avx2/vector.h"
#include "kernels/kernel.h"

#define MAX_VECTORS 4

/* out[row][column] (+)= sum over k of left[row][k] * right[k][column] */
struct product {
	const float *left;
	size_t left_pitch;
	const char *right;
	size_t right_step_bytes; /* from one k to the next */
	size_t right_group_bytes; /* from one 16 columns to the next */
	size_t depth;
	float *out;
	size_t out_pitch;
	size_t nr_groups; /* of 16 columns */
	const char *prefetch; /* as many bytes as @right has are fetched from here */
};

KVP_TEMPLATE void multiply_tile(const struct product *p, size_t group, int nr_rows, int nr_vectors,
				enum kvp_format format, bool accumulate)
{
	const size_t vector_bytes = 8 * kvp_format_bytes(format);
	const char *right = p->right + group * p->right_group_bytes;
	const char *prefetch = p->prefetch + group * p->depth * 2 * vector_bytes;
	float *out = p->out + group * 16;
	__m256 sum[KVP_BLOCK_ROWS][MAX_VECTORS];

#pragma GCC unroll 6
	for (int r = 0; r < nr_rows; r++)
#pragma GCC unroll 4
		for (int v = 0; v < nr_vectors; v++)
			sum[r][v] = accumulate ? _mm256_loadu_ps(out + r * p->out_pitch + v * 8) :
						 _mm256_setzero_ps();

#pragma GCC unroll 2
	for (size_t k = 0; k < p->depth; k++, right += p->right_step_bytes) {
		_mm_prefetch(prefetch, _MM_HINT_T0);
		if (nr_vectors * vector_bytes > 64)
			_mm_prefetch(prefetch + 64, _MM_HINT_T0);
		prefetch += nr_vectors * vector_bytes;
		if (nr_vectors == 2) {
			__m256 low = kvp_vec_load(right, format);
			__m256 high = kvp_vec_load(right + vector_bytes, format);

#pragma GCC unroll 6
			for (int r = 0; r < nr_rows; r++) {
				__m256 left = _mm256_broadcast_ss(p->left + r * p->left_pitch + k);

				sum[r][0] = _mm256_fmadd_ps(left, low, sum[r][0]);
				sum[r][1] = _mm256_fmadd_ps(left, high, sum[r][1]);
			}
			continue;
		}
		/* Wide tiles have few rows, so those stay in registers and the columns pass by. */
#pragma GCC unroll 4
		for (int v = 0; v < nr_vectors; v++) {
			__m256 column = kvp_vec_load(right + v / 2 * p->right_group_bytes +
							     v % 2 * vector_bytes,
						     format);

#pragma GCC unroll 6
			for (int r = 0; r < nr_rows; r++)
				sum[r][v] = _mm256_fmadd_ps(
					_mm256_set1_ps(p->left[r * p->left_pitch + k]), column,
					sum[r][v]);
		}
	}

#pragma GCC unroll 6
	for (int r = 0; r < nr_rows; r++)
#pragma GCC unroll 4
		for (int v = 0; v < nr_vectors; v++)
			_mm256_storeu_ps(out + r * p->out_pitch + v * 8, sum[r][v]);
}

KVP_TEMPLATE void multiply(const struct product *p, int nr_rows, enum kvp_format format,
			   bool accumulate)
{
	size_t group = 0;

	/* Two FMA units of latency four need eight independent sums. */
	for (; nr_rows <= 3 && group + 2 <= p->nr_groups; group += 2)
		multiply_tile(p, group, nr_rows, 4, format, accumulate);
	for (; group < p->nr_groups; group++)
		multiply_tile(p, group, nr_rows, 2, format, accumulate);
}

static void cap_logits(const struct kvp_block *block, uint32_t first, uint32_t end)
{
	__m256 cap = _mm256_set1_ps(block->softcap);
	__m256 inverse = _mm256_set1_ps(1 / block->softcap);

	for (uint32_t r = 0; r < block->nr_rows; r++) {
		float *logits = block->weights + r * block->layout->page_tokens;

		for (uint32_t slot = first; slot < end; slot += 8) {
			__m256 scaled = _mm256_mul_ps(_mm256_loadu_ps(logits + slot), inverse);

			_mm256_storeu_ps(logits + slot, _mm256_mul_ps(cap, kvp_vec_tanh(scaled)));
		}
	}
}

static void mask_logits(const struct kvp_block *block, uint32_t first, uint32_t end)
{
	for (uint32_t r = 0; r < block->nr_rows; r++) {
		float *logits = block->weights + r * block->layout->page_tokens;

		for (uint32_t slot = first; slot < block->first_slot; slot++)
			logits[slot] = -INFINITY;
		for (uint32_t slot = block->end_slot; slot < end; slot++)
			logits[slot] = -INFINITY;
	}
}

/* The sums follow the values, so one pass shrinks both. */
static void raise_max(float *state, size_t value_pitch, __m256 max)
{
	float *old_max = state + value_pitch + KVP_STATE_MAX;
	__m256 shrink = kvp_vec_exp2(_mm256_sub_ps(_mm256_broadcast_ss(old_max), max));

	for (float *at = state; at < old_max; at += 8)
		_mm256_store_ps(at, _mm256_mul_ps(_mm256_load_ps(at), shrink));
	*old_max = _mm256_cvtss_f32(max);
}

/* Turns one row's logits, whole tiles of them, into weights. */
static inline void weigh(float *weights, size_t nr_slots, float *state, size_t value_pitch)
{
	float *sums = state + value_pitch + KVP_STATE_SUMS;
	__m256 max = _mm256_broadcast_ss(state + value_pitch + KVP_STATE_MAX);
	__m256 top = max;
	__m256 sum = _mm256_setzero_ps();

	for (size_t slot = 0; slot < nr_slots; slot += 16)
		top = _mm256_max_ps(_mm256_max_ps(_mm256_loadu_ps(weights + slot),
						  _mm256_loadu_ps(weights + slot + 8)),
				    top);
	/* Rare after the first pages, so the horizontal maximum is off the usual path. */
	if (__builtin_expect(_mm256_movemask_ps(_mm256_cmp_ps(top, max, _CMP_GT_OQ)), 0)) {
		max = kvp_vec_max(top);
		raise_max(state, value_pitch, max);
	}
	for (size_t slot = 0; slot < nr_slots; slot += 16) {
		__m256 low = kvp_vec_exp2(_mm256_sub_ps(_mm256_loadu_ps(weights + slot), max));
		__m256 high = kvp_vec_exp2(_mm256_sub_ps(_mm256_loadu_ps(weights + slot + 8), max));

		_mm256_storeu_ps(weights + slot, low);
		_mm256_storeu_ps(weights + slot + 8, high);
		sum = _mm256_add_ps(sum, _mm256_add_ps(low, high));
	}
	_mm256_store_ps(sums, _mm256_add_ps(_mm256_load_ps(sums), sum));
}

KVP_TEMPLATE void update_rows(const struct kvp_block *block, int nr_rows, enum kvp_format format)
{
	const struct kvp_layout layout = *block->layout;
	const size_t element_bytes = kvp_format_bytes(format);
	const size_t value_offset = kvp_value_offset(&layout, format);
	const size_t state_pitch = layout.value_pitch + KVP_STATE_EXTRA;
	const char *page = block->page->data;
	const char *next = block->next_page ? block->next_page : page;
	const uint32_t first = block->first_slot & -KVP_TILE_TOKENS;
	const uint32_t end = (block->end_slot + KVP_TILE_TOKENS - 1) & -KVP_TILE_TOKENS;
	const struct product logits = {
		.left = block->queries,
		.left_pitch = layout.key_dim,
		.right = page + first * layout.key_dim * element_bytes,
		.right_step_bytes = KVP_TILE_TOKENS * element_bytes,
		.right_group_bytes = KVP_TILE_TOKENS * element_bytes * layout.key_dim,
		.depth = layout.key_dim,
		.out = block->weights + first,
		.out_pitch = layout.page_tokens,
		.nr_groups = (end - first) / KVP_TILE_TOKENS,
		.prefetch = next,
	};
	const struct product values = {
		.left = block->weights + block->first_slot,
		.left_pitch = layout.page_tokens,
		.right = page + value_offset +
			 block->first_slot * layout.value_pitch * element_bytes,
		.right_step_bytes = layout.value_pitch * element_bytes,
		.right_group_bytes = KVP_VALUE_ALIGN * element_bytes,
		.depth = block->end_slot - block->first_slot,
		.out = block->state,
		.out_pitch = state_pitch,
		.nr_groups = layout.value_pitch / KVP_VALUE_ALIGN,
		.prefetch = next + value_offset,
	};

	multiply(&logits, nr_rows, format, false);
	if (block->softcap)
		cap_logits(block, first, end);
	if (end - first != values.depth)
		mask_logits(block, first, end);
	for (int r = 0; r < nr_rows; r++)
		weigh(logits.out + r * logits.out_pitch, end - first, values.out + r * state_pitch,
		      layout.value_pitch);
	multiply(&values, nr_rows, format, true);
}

#define DEFINE_UPDATE(format, rows) \
	static void update_##format##_##rows(const struct kvp_block *block) \
	{ \
		update_rows(block, rows, KVP_FORMAT_##format); \
	}
#define LIST_UPDATE(format, rows) [KVP_FORMAT_##format][rows] = update_##format##_##rows,
#define EACH_ROW_COUNT(X, format) \
	X(format, 1) X(format, 2) X(format, 3) X(format, 4) X(format, 5) X(format, 6)
#define EACH_UPDATE(X) EACH_ROW_COUNT(X, F32) EACH_ROW_COUNT(X, F16) EACH_ROW_COUNT(X, BF16)

EACH_UPDATE(DEFINE_UPDATE)

static void update(const struct kvp_block *block)
{
	static void (*const updates[][KVP_BLOCK_ROWS + 1])(
		const struct kvp_block *) = { EACH_UPDATE(LIST_UPDATE) };

	updates[block->page->format][block->nr_rows](block);
}

const struct kvp_kernel kvp_kernel_avx2 = { .name = "avx2", .update = update };
