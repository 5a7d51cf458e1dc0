/*
 * float_product.c - the two products of attention over sides that are not quantized.
 *
 * Both are the same register-tiled multiplication: a few rows of
 * floats times columns that are read in place from the page. It is compiled
 * once for each format and row count.
 */
#include "kernels/avx2/product.h"

#define MAX_VECTORS 4

/* out[row][column] (+)= sum over k of left[row][k] * right[k][column] */
struct product {
	const float *left; /* rows are KVP_BLOCK_PITCH apart */
	const char *right;
	size_t right_step_bytes; /* from one k to the next */
	size_t right_group_bytes; /* from one group of columns to the next */
	size_t depth;
	const uint8_t *picks; /* [depth]: which k to take, for a tile that picks */
	size_t nr_groups;
	float *out;
	size_t out_pitch;
	bool accumulate;
};

/* The template's constant arguments. */
struct tile {
	enum kvp_format format;
	size_t nr_rows;
	bool picks;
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
		const char *group = right + v / 2 * group_bytes;
		__m256 column = tile.format == KVP_FORMAT_BF16 && tile.nr_rows == 3 ?
					kvp_vec_load_tightly(group, v % 2) :
					kvp_vec_load(group, v % 2, tile.format);

		UNROLLED(r, tile.nr_rows)
			kvp_vec_accumulate(&sums[r][v], _mm256_set1_ps(left[r * KVP_BLOCK_PITCH]),
					   column);
	}
}

/* The step of the depth that @left has reached. */
KVP_TEMPLATE void multiply_step(__m256 (*sums)[MAX_VECTORS], const struct product *p,
				const float *left, const char **right, struct tile tile)
{
	if (tile.picks) {
		size_t k = p->picks[left - p->left];

		multiply_add(sums, p->left + k, *right + k * p->right_step_bytes,
			     p->right_group_bytes, tile);
	} else {
		multiply_add(sums, left, *right, p->right_group_bytes, tile);
		*right += p->right_step_bytes;
	}
}

KVP_TEMPLATE void reorder(__m256 (*sums)[MAX_VECTORS], struct tile tile)
{
	UNROLLED(r, tile.nr_rows)
		UNROLLED(pair, tile.nr_vectors / 2)
			kvp_vec_reorder(&sums[r][2 * pair], tile.format);
}

KVP_TEMPLATE void multiply_tile(const struct product *p, size_t group,
				struct kvp_prefetch *prefetch, struct tile tile)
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
			multiply_step(sums, p, left + k, &right, tile);
		}
		left += pass_steps;
		prefetch->done_bytes += prefetch->step_bytes;
	}
	for (; left < end; left++)
		multiply_step(sums, p, left, &right, tile);
	reorder(sums, tile);
	UNROLLED(r, tile.nr_rows)
		UNROLLED(v, tile.nr_vectors)
			_mm256_storeu_ps(out + r * p->out_pitch + v * 8, sums[r][v]);
}

KVP_TEMPLATE void multiply(const struct product *p, struct kvp_prefetch *prefetch,
			   enum kvp_format format, size_t nr_rows, bool picks)
{
	size_t group = 0;

	/* Two FMA units of latency four need eight independent sums, so few rows go wide. */
	for (; nr_rows <= 3 && group + 2 <= p->nr_groups; group += 2)
		multiply_tile(p, group, prefetch, (struct tile){ format, nr_rows, picks, 4 });
	for (; group < p->nr_groups; group++)
		multiply_tile(p, group, prefetch, (struct tile){ format, nr_rows, picks, 2 });
}

KVP_TEMPLATE void score(const struct kvp_block *block, struct kvp_prefetch *prefetch,
			enum kvp_format format, size_t nr_rows)
{
	const struct kvp_layout *layout = block->page.layout;
	const size_t first = kvp_tiles_first(block);
	const size_t step_bytes = KVP_TILE_TOKENS * kvp_format_bytes(format);
	const struct product logits = {
		.left = block->queries,
		.right = kvp_key_at(layout, block->page.sides->keys.data, format, first),
		.right_step_bytes = step_bytes,
		.right_group_bytes = step_bytes * layout->key_dim,
		.depth = layout->key_dim,
		.nr_groups = (kvp_tiles_end(block) - first) / GROUP_COLUMNS,
		.out = block->weights + first,
		.out_pitch = KVP_BLOCK_PITCH,
	};

	multiply(&logits, prefetch, format, nr_rows, false);
}

KVP_TEMPLATE struct product outputs_of(const struct kvp_block *block, enum kvp_format format)
{
	const struct kvp_layout *layout = block->page.layout;

	return (struct product){
		.left = block->weights + block->first_slot,
		.right = kvp_value_at(layout, block->page.sides->values.data, format,
				      block->first_slot),
		.right_step_bytes = layout->value_pitch * kvp_format_bytes(format),
		.right_group_bytes = GROUP_COLUMNS * kvp_format_bytes(format),
		.depth = block->end_slot - block->first_slot,
		.nr_groups = layout->value_pitch / GROUP_COLUMNS,
		.out = block->state,
		.out_pitch = layout->state_values + KVP_STATE_EXTRA,
		.accumulate = true,
	};
}

KVP_TEMPLATE void gather(const struct kvp_block *block, struct kvp_prefetch *prefetch,
			 enum kvp_format format, size_t nr_rows)
{
	const struct product outputs = outputs_of(block, format);

	multiply(&outputs, prefetch, format, nr_rows, false);
}

/* A weight of zero would not do: a hole may hold an infinity. */
KVP_TEMPLATE void gather_around_holes(const struct kvp_block *block, struct kvp_prefetch *prefetch,
				      enum kvp_format format, size_t nr_rows)
{
	const int32_t *holes = block->holes + block->first_slot;
	struct product outputs = outputs_of(block, format);
	uint8_t picks[KVP_LAYOUT_MAX_TOKENS];
	size_t nr_picks = 0;

	for (size_t k = 0; k < outputs.depth; k++) {
		picks[nr_picks] = k;
		nr_picks += holes[k] >= 0;
	}
	outputs.picks = picks;
	outputs.depth = nr_picks;
	multiply(&outputs, prefetch, format, nr_rows, true);
}

DEFINE_TABLE(kvp_avx2_score_floats, score, EACH_FLOAT);
DEFINE_TABLE(kvp_avx2_gather_floats, gather, EACH_FLOAT);
DEFINE_TABLE(kvp_avx2_gather_around_holes, gather_around_holes, EACH_FLOAT);
