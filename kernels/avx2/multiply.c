/*
 * multiply.c - rows times a matrix with AVX2.
 *
 * A slab of the matrix is packed into strips of 16 columns, which stay in the L2 cache
 * while six rows at a time pass over them. The sums of six rows and one strip fill
 * twelve registers. Between slabs they rest in the output, which changes no bit.
 */
#include "base/util.h"
#include "kernels/avx2/vector.h"
#include "kernels/patch.h"

#define TILE_ROWS KVP_PATCH_ROW_UNIT
#define STRIP 16
#define SLAB_DEPTH 128

struct slab {
	/* Zeros fill the last strip. The spare line spreads the strips over the cache. */
	_Alignas(64) float strips[KVP_PATCH_COLUMNS / STRIP][SLAB_DEPTH + 1][STRIP];
	size_t first;
	size_t depth;
};

/* Half @half of a strip that has only @count columns. */
static inline __m256i edge(size_t count, size_t half)
{
	return _mm256_cmpgt_epi32(_mm256_set1_epi32((int)count - 8 * (int)half),
				  _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

static inline __m256 load(const float *from, size_t half, size_t count)
{
	return count >= STRIP ? _mm256_loadu_ps(from + 8 * half) :
				_mm256_maskload_ps(from + 8 * half, edge(count, half));
}

static inline void store(float *to, size_t half, size_t count, __m256 v)
{
	if (count >= STRIP)
		_mm256_storeu_ps(to + 8 * half, v);
	else
		_mm256_maskstore_ps(to + 8 * half, edge(count, half), v);
}

static void pack(const struct kvp_patch *patch, struct slab *slab)
{
	const size_t nr_columns = patch->nr_columns, depth = slab->depth, pitch = patch->pitch;

	for (size_t k = 0; k < depth; k++) {
		const float *from = patch->matrix + (slab->first + k) * pitch;
		size_t c = 0;

		for (; c + STRIP <= nr_columns; c += STRIP)
			for (size_t half = 0; half < 2; half++)
				_mm256_store_ps(slab->strips[c / STRIP][k] + 8 * half,
						load(from + c, half, STRIP));
		for (size_t half = 0; c < nr_columns && half < 2; half++)
			_mm256_store_ps(slab->strips[c / STRIP][k] + 8 * half,
					load(from + c, half, nr_columns - c));
	}
}

KVP_TEMPLATE void multiply_tile(const struct kvp_patch *patch, const struct slab *slab, size_t row,
				size_t column, size_t nr_rows)
{
	const size_t count = patch->nr_columns - column, first = slab->first;
	const float *strip = slab->strips[column / STRIP][0], *in[TILE_ROWS];
	__m256 sums[TILE_ROWS][2];

	KVP_UNROLL
	for (size_t r = 0; r < nr_rows; r++) {
		const float *start = (first ? patch->out[row + r] : patch->bias) + column;

		in[r] = patch->in[row + r] + first;
		sums[r][0] = load(start, 0, count);
		sums[r][1] = load(start, 1, count);
	}
	KVP_CPU_UNROLL(4)
	for (size_t k = 0, depth = slab->depth; k < depth; k++, strip += STRIP) {
		__m256 low = _mm256_load_ps(strip), high = _mm256_load_ps(strip + 8);

		KVP_UNROLL
		for (size_t r = 0; r < nr_rows; r++) {
			__m256 factor = _mm256_set1_ps(in[r][k]);

			kvp_vec_accumulate(&sums[r][0], factor, low);
			kvp_vec_accumulate(&sums[r][1], factor, high);
		}
	}
	KVP_UNROLL
	for (size_t r = 0; r < nr_rows; r++) {
		store(patch->out[row + r] + column, 0, count, sums[r][0]);
		store(patch->out[row + r] + column, 1, count, sums[r][1]);
	}
}

static void multiply_rows(const struct kvp_patch *patch, const struct slab *slab, size_t row,
			  size_t column, size_t nr_rows)
{
	switch (nr_rows) {
	case 1:
		multiply_tile(patch, slab, row, column, 1);
		break;
	case 2:
		multiply_tile(patch, slab, row, column, 2);
		break;
	case 3:
		multiply_tile(patch, slab, row, column, 3);
		break;
	case 4:
		multiply_tile(patch, slab, row, column, 4);
		break;
	case 5:
		multiply_tile(patch, slab, row, column, 5);
		break;
	default:
		multiply_tile(patch, slab, row, column, TILE_ROWS);
	}
}

/*
 * The matrix's rows are too far apart for the CPU to foresee, so each tile fetches its
 * share of the next slab. With 32 rows and a matrix of 32 MiB that gains a tenth or more.
 */
static void multiply_slab(const struct kvp_patch *patch, const struct slab *slab)
{
	const size_t nr_rounds = kvp_div_up(patch->nr_rows, TILE_ROWS);
	const size_t share = nr_rounds > 1 ? kvp_div_up(SLAB_DEPTH, nr_rounds) : 0;
	size_t next = slab->first + slab->depth;

	for (size_t row = 0; row < patch->nr_rows; row += TILE_ROWS, next += share) {
		for (size_t column = 0; column < patch->nr_columns; column += STRIP) {
			for (size_t k = next; k < kvp_min(next + share, patch->depth); k++)
				__builtin_prefetch(patch->matrix + k * patch->pitch + column, 0, 2);
			multiply_rows(patch, slab, row, column, patch->nr_rows - row);
		}
	}
}

void kvp_multiply_avx2(const struct kvp_patch *patch)
{
	struct slab slab;

	for (slab.first = 0; slab.first < patch->depth; slab.first += SLAB_DEPTH) {
		slab.depth = kvp_min(patch->depth - slab.first, SLAB_DEPTH);
		pack(patch, &slab);
		multiply_slab(patch, &slab);
	}
}
