/* estimate.c - attention from sketches, by byte shuffles: one looks up 32 nibbles. */
#include "kernels/avx2/vector.h"
#include "kernels/sketch.h"

/* The hardware alone does not fetch far enough ahead of so little work. */
#define AHEAD_BYTES 2048

/* 2^(@x - @reference) by a straight line within each octave, set so that it errs by 3% at most. */
static inline __m256 rough_exp2(__m256 x, float reference)
{
	const float one = 126.956f, octave = 0x1p23f;

	x = _mm256_fmadd_ps(x, _mm256_set1_ps(octave), _mm256_set1_ps((one - reference) * octave));
	x = _mm256_max_ps(x, _mm256_set1_ps((one - KVP_ESTIMATE_OCTAVES) * octave));
	x = _mm256_min_ps(x, _mm256_set1_ps((one + KVP_ESTIMATE_OCTAVES) * octave));
	return _mm256_castsi256_ps(_mm256_cvttps_epi32(x));
}

static inline __m256 eight_sizes(const uint8_t *codes)
{
	__m256i wide = _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)codes));

	return _mm256_castsi256_ps(_mm256_add_epi32(_mm256_slli_epi32(wide, KVP_SIZE_SHIFT),
						    _mm256_set1_epi32(KVP_SIZE_BIAS)));
}

/* All ones for each of the eight lowest bits that is clear. */
static inline __m256 eight_wanted(uint32_t mask)
{
	__m256i bits = _mm256_and_si256(_mm256_set1_epi32((int)mask),
					_mm256_setr_epi32(1, 2, 4, 8, 16, 32, 64, 128));

	return _mm256_castsi256_ps(_mm256_cmpeq_epi32(bits, _mm256_setzero_si256()));
}

KVP_TEMPLATE __m256 eight_weights(__m256 logits, float reference, float softcap)
{
	if (softcap)
		logits =
			_mm256_mul_ps(_mm256_set1_ps(softcap),
				      kvp_vec_tanh(_mm256_div_ps(logits, _mm256_set1_ps(softcap))));
	return rough_exp2(logits, reference);
}

/* One row's sums over a page, in any split over the eight. */
struct tally {
	__m256 mass;
	__m256 energy;
};

KVP_TEMPLATE void add_eight(struct tally *tally, const struct kvp_sketch_query *query, __m128i sums,
			    __m256 sizes, __m256 wanted, float softcap)
{
	__m256 dots = _mm256_fmadd_ps(_mm256_cvtepi32_ps(_mm256_cvtepu16_epi32(sums)),
				      _mm256_set1_ps(query->unit), _mm256_set1_ps(query->bias));
	__m256 squares = _mm256_mul_ps(sizes, sizes), spread = _mm256_set1_ps(query->spread);
	__m256 low = _mm256_fmadd_ps(squares, spread,
				     _mm256_fmadd_ps(sizes, dots, _mm256_set1_ps(query->base)));
	__m256 high = _mm256_fmadd_ps(squares, spread, low);

	low = _mm256_and_ps(eight_weights(low, query->reference, softcap), wanted);
	high = _mm256_and_ps(eight_weights(high, query->reference, softcap), wanted);
	tally->mass = _mm256_add_ps(tally->mass, low);
	tally->energy = _mm256_fmadd_ps(high, high, tally->energy);
}

static inline void store_tally(const struct kvp_estimate *estimate, size_t place,
			       struct tally tally)
{
	__m256 pairs = _mm256_hadd_ps(tally.mass, tally.energy);
	__m128 sums = _mm_add_ps(_mm256_castps256_ps128(pairs), _mm256_extractf128_ps(pairs, 1));

	sums = _mm_add_ps(sums, _mm_movehdup_ps(sums));
	estimate->masses[place] = _mm_cvtss_f32(sums);
	estimate->energies[place] = _mm_cvtss_f32(_mm_movehl_ps(sums, sums));
}

static inline __m256i look_up(const uint8_t *two_tables, __m256i nibbles)
{
	return _mm256_shuffle_epi8(_mm256_load_si256((const __m256i *)two_tables), nibbles);
}

KVP_TEMPLATE void add_tile(const struct kvp_estimate *estimate, const uint8_t *tile, uint32_t mask,
			   struct tally *tallies, size_t nr_rows, float softcap)
{
	const size_t nr_columns = kvp_sketch_columns(estimate->layout);
	const struct kvp_sketch_query *queries = estimate->queries;
	const __m256i nibble = _mm256_set1_epi8(15);
	__m256i sums[KVP_SKETCH_ROWS] = { 0 };

	for (size_t column = 0; column < nr_columns; column += 2, tile += 2 * KVP_TILE_TOKENS) {
		__m256i codes = _mm256_loadu_si256((const __m256i *)tile);
		__m256i low = _mm256_and_si256(codes, nibble);
		__m256i high = _mm256_and_si256(_mm256_srli_epi16(codes, 4), nibble);

		__builtin_prefetch(tile + AHEAD_BYTES);
		KVP_UNROLL
		for (size_t row = 0; row < nr_rows; row++)
			sums[row] = _mm256_add_epi8(
				sums[row],
				_mm256_add_epi8(look_up(queries[row].entries[0][column], low),
						look_up(queries[row].entries[1][column], high)));
	}
	KVP_UNROLL
	for (size_t row = 0; row < nr_rows; row++) {
		__m256i both = _mm256_add_epi16(
			_mm256_cvtepu8_epi16(_mm256_castsi256_si128(sums[row])),
			_mm256_cvtepu8_epi16(_mm256_extracti128_si256(sums[row], 1)));

		add_eight(&tallies[row], &queries[row], _mm256_castsi256_si128(both),
			  eight_sizes(tile), eight_wanted(mask), softcap);
		add_eight(&tallies[row], &queries[row], _mm256_extracti128_si256(both, 1),
			  eight_sizes(tile + 8), eight_wanted(mask >> 8), softcap);
	}
}

KVP_TEMPLATE void estimate_rows(const struct kvp_estimate *estimate, size_t nr_rows, float softcap)
{
	const size_t nr_tiles = estimate->layout->page_tokens / KVP_TILE_TOKENS;
	const size_t tile_bytes = kvp_sketch_bytes(estimate->layout) / nr_tiles;
	const uint8_t *tile = estimate->sketches;
	const uint16_t *mask = estimate->masks;

	for (size_t page = 0; page < estimate->nr_pages; page++) {
		struct tally tallies[KVP_SKETCH_ROWS] = { 0 };

		for (size_t i = 0; i < nr_tiles; i++, tile += tile_bytes)
			add_tile(estimate, tile, *mask++, tallies, nr_rows, softcap);
		KVP_UNROLL
		for (size_t row = 0; row < nr_rows; row++)
			store_tally(estimate, row * estimate->pitch + page, tallies[row]);
	}
}

void kvp_avx2_estimate(const struct kvp_estimate *estimate)
{
	if (estimate->softcap)
		estimate_rows(estimate, kvp_min(estimate->nr_rows, KVP_SKETCH_ROWS),
			      estimate->softcap);
	else if (estimate->nr_rows == 1)
		estimate_rows(estimate, 1, 0);
	else if (estimate->nr_rows == 2)
		estimate_rows(estimate, 2, 0);
	else if (estimate->nr_rows == 3)
		estimate_rows(estimate, 3, 0);
	else
		estimate_rows(estimate, KVP_SKETCH_ROWS, 0);
}
