/*
 * update.c - attention over one page with AVX2.
 *
 * Both products are the same register-tiled multiplication: a few rows of
 * floats times columns that are read in place from the page. It is compiled
 * once for each format and row count.
 */
#include <math.h>

#include "kernels/avx2/vector.h"
#include "kernels/turn_tile.h"

#define GROUP_COLUMNS 16
#define MAX_VECTORS 4
#define LINE_BYTES 64

/* Every use has a constant @count, and must be unrolled to keep its arrays in registers. */
#define UNROLLED(i, count) _Pragma("GCC unroll 8") for (size_t i = 0; (i) < (count); (i)++)

/* out[row][column] (+)= sum over k of left[row][k] * right[k][column] */
struct product {
	const float *left; /* rows are KVP_BLOCK_PITCH apart */
	const char *right;
	size_t right_step_bytes; /* from one k to the next */
	size_t right_group_bytes; /* from one group of columns to the next */
	size_t depth;
	size_t nr_groups;
	float *out;
	size_t out_pitch;
	bool accumulate;
};

/* Later pages are fetched exactly as fast as this one is read. */
struct prefetch {
	const char *streams[KVP_PREFETCH_STREAMS];
	size_t done_bytes; /* of each */
	bool wanted;
};

/* The template's constant arguments. */
struct tile {
	enum kvp_format format;
	size_t nr_rows;
	size_t nr_vectors;
};

KVP_TEMPLATE void multiply_add(__m256 (*sums)[MAX_VECTORS], const float *left, const char *right,
			       size_t group_bytes, struct tile tile)
{
	/* Twelve sums leave four registers: the shorter side stays in them, the other passes by. */
	if (tile.nr_vectors == 2) {
		__m256 low = kvp_vec_load(right, 0, tile.format);
		__m256 high = kvp_vec_load(right, 1, tile.format);

		UNROLLED(r, tile.nr_rows) {
			__m256 factor = _mm256_broadcast_ss(left + r * KVP_BLOCK_PITCH);

			kvp_vec_accumulate(&sums[r][0], factor, low);
			kvp_vec_accumulate(&sums[r][1], factor, high);
		}
		return;
	}
	UNROLLED(v, tile.nr_vectors) {
		__m256 column = kvp_vec_load(right + v / 2 * group_bytes, v % 2, tile.format);

		UNROLLED(r, tile.nr_rows)
			kvp_vec_accumulate(&sums[r][v], _mm256_set1_ps(left[r * KVP_BLOCK_PITCH]),
					   column);
	}
}

KVP_TEMPLATE void reorder(__m256 (*sums)[MAX_VECTORS], struct tile tile)
{
	UNROLLED(r, tile.nr_rows)
		UNROLLED(pair, tile.nr_vectors / 2)
			kvp_vec_reorder(&sums[r][2 * pair], tile.format);
}

KVP_TEMPLATE void multiply_tile(const struct product *p, size_t group, struct prefetch *prefetch,
				struct tile tile)
{
	/* A pass reads one cache line for each stream. */
	const size_t pass_steps = KVP_PREFETCH_STREAMS * LINE_BYTES /
				  (tile.nr_vectors * 8 * kvp_format_bytes(tile.format));
	const float *left = p->left, *end = left + p->depth;
	const char *right = p->right + group * p->right_group_bytes;
	float *out = p->out + group * GROUP_COLUMNS;
	__m256 sums[KVP_BLOCK_ROWS][MAX_VECTORS];

	UNROLLED(r, tile.nr_rows)
		UNROLLED(v, tile.nr_vectors)
			sums[r][v] = p->accumulate ?
					     _mm256_loadu_ps(out + r * p->out_pitch + v * 8) :
					     _mm256_setzero_ps();
	if (p->accumulate)
		reorder(sums, tile);
	while (left + pass_steps <= end) {
		UNROLLED(k, pass_steps) {
			UNROLLED(stream, KVP_PREFETCH_STREAMS)
				if (stream * pass_steps / KVP_PREFETCH_STREAMS == k)
					_mm_prefetch(prefetch->streams[stream] +
							     prefetch->done_bytes,
						     _MM_HINT_T0);
			multiply_add(sums, left + k, right, p->right_group_bytes, tile);
			right += p->right_step_bytes;
		}
		left += pass_steps;
		prefetch->done_bytes += prefetch->wanted ? LINE_BYTES : 0;
	}
	for (; left < end; right += p->right_step_bytes)
		multiply_add(sums, left++, right, p->right_group_bytes, tile);
	reorder(sums, tile);
	UNROLLED(r, tile.nr_rows)
		UNROLLED(v, tile.nr_vectors)
			_mm256_storeu_ps(out + r * p->out_pitch + v * 8, sums[r][v]);
}

KVP_TEMPLATE void multiply(const struct product *p, struct prefetch *prefetch,
			   enum kvp_format format, size_t nr_rows)
{
	size_t group = 0;

	/* Two FMA units of latency four need eight independent sums, so few rows go wide. */
	for (; nr_rows <= 3 && group + 2 <= p->nr_groups; group += 2)
		multiply_tile(p, group, prefetch, (struct tile){ format, nr_rows, 4 });
	for (; group < p->nr_groups; group++)
		multiply_tile(p, group, prefetch, (struct tile){ format, nr_rows, 2 });
}

static void cap_logits(const struct kvp_block *block, uint32_t first, uint32_t end)
{
	__m256 cap = _mm256_set1_ps(block->softcap);
	__m256 inverse = _mm256_set1_ps(1 / block->softcap);

	for (uint32_t r = 0; r < block->nr_rows; r++) {
		float *logits = block->weights + r * KVP_BLOCK_PITCH;

		for (uint32_t slot = first; slot < end; slot += 8) {
			__m256 scaled = _mm256_mul_ps(_mm256_loadu_ps(logits + slot), inverse);

			_mm256_storeu_ps(logits + slot, _mm256_mul_ps(cap, kvp_vec_tanh(scaled)));
		}
	}
}

static void mask_logits(const struct kvp_block *block, uint32_t first, uint32_t end)
{
	for (uint32_t r = 0; r < block->nr_rows; r++) {
		float *logits = block->weights + r * KVP_BLOCK_PITCH;

		for (uint32_t slot = first; slot < block->first_slot; slot++)
			logits[slot] = -INFINITY;
		for (uint32_t slot = block->end_slot; slot < end; slot++)
			logits[slot] = -INFINITY;
	}
}

/* The sums follow the values, so one pass shrinks both. */
static void raise_max(float *state, size_t value_pitch, __m256 top)
{
	float *old_max = state + value_pitch + KVP_STATE_MAX;
	__m256 max = kvp_vec_max(top);
	__m256 shrink = kvp_vec_exp2(_mm256_sub_ps(_mm256_broadcast_ss(old_max), max));

	for (float *at = state; at < old_max; at += 8)
		_mm256_store_ps(at, _mm256_mul_ps(_mm256_load_ps(at), shrink));
	*old_max = _mm256_cvtss_f32(max);
}

/* Turns logits, whole tiles of them, into weights. Rows go side by side, to hide latency. */
KVP_TEMPLATE void weigh(const struct kvp_block *block, size_t first, size_t end, size_t nr_rows)
{
	const size_t value_pitch = block->page.layout->value_pitch;
	const size_t state_pitch = value_pitch + KVP_STATE_EXTRA;
	float *const weights = block->weights, *const extra = block->state + value_pitch;
	__m256 tops[KVP_BLOCK_ROWS], sums[KVP_BLOCK_ROWS];
	int risen[KVP_BLOCK_ROWS], any_risen = 0;

	UNROLLED(r, nr_rows)
		tops[r] = _mm256_broadcast_ss(extra + r * state_pitch + KVP_STATE_MAX);
	for (size_t slot = first; slot < end; slot += 8)
		UNROLLED(r, nr_rows)
			tops[r] = _mm256_max_ps(
				_mm256_loadu_ps(weights + r * KVP_BLOCK_PITCH + slot), tops[r]);
	UNROLLED(r, nr_rows) {
		__m256 max = _mm256_broadcast_ss(extra + r * state_pitch + KVP_STATE_MAX);

		any_risen |= risen[r] = _mm256_movemask_ps(_mm256_cmp_ps(tops[r], max, _CMP_GT_OQ));
		sums[r] = _mm256_setzero_ps();
	}
	/* Rare after the first pages, so the horizontal maximum is off the usual path. */
	if (__builtin_expect(any_risen, 0))
		UNROLLED(r, nr_rows)
			if (risen[r])
				raise_max(block->state + r * state_pitch, value_pitch, tops[r]);

	for (size_t slot = first; slot < end; slot += 8) {
		UNROLLED(r, nr_rows) {
			float *at = weights + r * KVP_BLOCK_PITCH + slot;
			__m256 max = _mm256_broadcast_ss(extra + r * state_pitch + KVP_STATE_MAX);
			__m256 weight = kvp_vec_exp2(_mm256_sub_ps(_mm256_loadu_ps(at), max));

			_mm256_storeu_ps(at, weight);
			sums[r] = _mm256_add_ps(sums[r], weight);
		}
	}
	UNROLLED(r, nr_rows) {
		float *total = extra + r * state_pitch + KVP_STATE_SUMS;

		_mm256_store_ps(total, _mm256_add_ps(_mm256_load_ps(total), sums[r]));
	}
}

KVP_TEMPLATE void update_rows(const struct kvp_block *block, enum kvp_format format, size_t nr_rows)
{
	const struct kvp_layout layout = *block->page.layout;
	const size_t element_bytes = kvp_format_bytes(format);
	const char *keys = block->page.sides->keys.data,
		   *values = keys + kvp_value_offset(&layout, format);
	const uint32_t first = block->first_slot & -KVP_TILE_TOKENS;
	const uint32_t end = (block->end_slot + KVP_TILE_TOKENS - 1) & -KVP_TILE_TOKENS;
	struct prefetch prefetch = { .wanted = block->prefetch };
	const struct product logits = {
		.left = block->queries,
		.right = keys + first * layout.key_dim * element_bytes,
		.right_step_bytes = KVP_TILE_TOKENS * element_bytes,
		.right_group_bytes = KVP_TILE_TOKENS * element_bytes * layout.key_dim,
		.depth = layout.key_dim,
		.nr_groups = (end - first) / GROUP_COLUMNS,
		.out = block->weights + first,
		.out_pitch = KVP_BLOCK_PITCH,
	};
	const struct product outputs = {
		.left = block->weights + block->first_slot,
		.right = values + block->first_slot * layout.value_pitch * element_bytes,
		.right_step_bytes = layout.value_pitch * element_bytes,
		.right_group_bytes = GROUP_COLUMNS * element_bytes,
		.depth = block->end_slot - block->first_slot,
		.nr_groups = layout.value_pitch / GROUP_COLUMNS,
		.out = block->state,
		.out_pitch = layout.value_pitch + KVP_STATE_EXTRA,
		.accumulate = true,
	};

	UNROLLED(stream, KVP_PREFETCH_STREAMS)
		prefetch.streams[stream] = block->prefetch ? block->prefetch[stream] : keys;
	multiply(&logits, &prefetch, format, nr_rows);
	if (block->softcap)
		cap_logits(block, first, end);
	if (end - first != outputs.depth)
		mask_logits(block, first, end);
	weigh(block, first, end, nr_rows);
	multiply(&outputs, &prefetch, format, nr_rows);
}

/* clang-format off */
#define EACH_ROW_COUNT(X, format) \
	X(format, 1) X(format, 2) X(format, 3) X(format, 4) X(format, 5) X(format, 6)
#define EACH_UPDATE(X) EACH_ROW_COUNT(X, F32) EACH_ROW_COUNT(X, F16) EACH_ROW_COUNT(X, BF16)
/* clang-format on */
#define LIST_UPDATE(format, rows) [KVP_FORMAT_##format][rows] = update_##format##_##rows,
#define DEFINE_UPDATE(format, rows) \
	static void update_##format##_##rows(const struct kvp_block *block) \
	{ \
		update_rows(block, KVP_FORMAT_##format, rows); \
	}

EACH_UPDATE(DEFINE_UPDATE)

static void update(const struct kvp_block *block)
{
	static void (*const updates[][KVP_BLOCK_ROWS + 1])(
		const struct kvp_block *) = { EACH_UPDATE(LIST_UPDATE) };

	const struct kvp_sides *sides = block->page.sides;

	if (sides->keys.code || sides->values.code || block->holes || block->scored)
		kvp_kernel_scalar.update(block);
	else
		updates[sides->keys.type][block->nr_rows](block);
}

static void score(const struct kvp_block *block)
{
	kvp_kernel_scalar.score(block);
}

const struct kvp_kernel kvp_kernel_avx2 = {
	.name = "avx2",
	.convert = kvp_convert,
	.turn = kvp_turn_tile,
	.score = score,
	.update = update,
};
