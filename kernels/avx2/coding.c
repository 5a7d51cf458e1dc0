/* coding.c - the inner loops of coding with AVX2. Odd ends are left to plain C. */
#include "kernels/coding.h"

#include "kernels/avx2/vector.h"
#include "kernels/hadamard.h"

static void convert(void *to, enum kvp_format to_format, const void *from,
		    enum kvp_format from_format, size_t nr_elements)
{
	size_t i = 0;

	if (to_format == KVP_FORMAT_F32 && from_format == KVP_FORMAT_F16)
		for (; i + 8 <= nr_elements; i += 8)
			_mm256_storeu_ps((float *)to + i,
					 kvp_vec_halves((const uint16_t *)from + i));
	else if (to_format == KVP_FORMAT_F16 && from_format == KVP_FORMAT_F32)
		for (; i + 8 <= nr_elements; i += 8)
			_mm_storeu_si128((__m128i *)((uint16_t *)to + i),
					 _mm256_cvtps_ph(_mm256_loadu_ps((const float *)from + i),
							 _MM_FROUND_TO_NEAREST_INT));
	if (i < nr_elements)
		kvp_convert((char *)to + i * kvp_format_bytes(to_format), to_format,
			    (const char *)from + i * kvp_format_bytes(from_format), from_format,
			    nr_elements - i);
}

/* The first three stages stay within a vector. The rest treat vectors as elements. */
static void rotate(float *values, uint32_t dim)
{
	const uint32_t whole = dim & -8u;

	for (float *at = values; at < values + whole; at += 8) {
		__m256 v = _mm256_mul_ps(_mm256_loadu_ps(at), _mm256_set1_ps((float)M_SQRT1_2 / 2));

		v = _mm256_fmadd_ps(v, _mm256_setr_ps(1, -1, 1, -1, 1, -1, 1, -1),
				    _mm256_shuffle_ps(v, v, 0xb1));
		v = _mm256_fmadd_ps(v, _mm256_setr_ps(1, 1, -1, -1, 1, 1, -1, -1),
				    _mm256_shuffle_ps(v, v, 0x4e));
		v = _mm256_fmadd_ps(v, _mm256_setr_ps(1, 1, 1, 1, -1, -1, -1, -1),
				    _mm256_permute2f128_ps(v, v, 1));
		_mm256_storeu_ps(at, v);
	}
	kvp_hadamard(values, dim / 8, 8);
	if (whole < dim)
		kvp_coding_scalar.rotate(values + whole, dim - whole);
}

/* Clamped, but not yet rounded. */
static inline __m256 place_on(struct kvp_grid grid, float inverse, const float *values)
{
	__m256 above = _mm256_sub_ps(_mm256_loadu_ps(values), _mm256_set1_ps(grid.low));
	__m256 steps = _mm256_mul_ps(above, _mm256_set1_ps(inverse));

	return _mm256_min_ps(_mm256_max_ps(steps, _mm256_setzero_ps()), _mm256_set1_ps(grid.top));
}

static void round_to(struct kvp_grid grid, const float *values, uint16_t *codes, size_t count)
{
	const float inverse = kvp_grid_inverse(grid);
	size_t i = 0;

	for (; i + 16 <= count; i += 16)
		kvp_vec_store_shorts(codes + i,
				     _mm256_cvtps_epi32(place_on(grid, inverse, values + i)),
				     _mm256_cvtps_epi32(place_on(grid, inverse, values + i + 8)));
	if (i < count)
		kvp_coding_scalar.round(grid, values + i, codes + i, count - i);
}

static struct kvp_match match(struct kvp_grid grid, const float *values, size_t count)
{
	const float inverse = kvp_grid_inverse(grid);
	const size_t whole = count & -8ul;
	struct kvp_match sums = kvp_coding_scalar.match(grid, values + whole, count - whole);
	__m256 product = _mm256_setzero_ps(), energy = product;

	for (size_t i = 0; i < whole; i += 8) {
		__m256 code = _mm256_round_ps(place_on(grid, inverse, values + i),
					      _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
		__m256 level = _mm256_sub_ps(code, _mm256_set1_ps(grid.top / 2));

		product = _mm256_fmadd_ps(level, _mm256_loadu_ps(values + i), product);
		energy = _mm256_fmadd_ps(level, level, energy);
	}
	sums.product += _mm256_cvtss_f32(kvp_vec_sum(product));
	sums.energy += _mm256_cvtss_f32(kvp_vec_sum(energy));
	return sums;
}

const struct kvp_coding_ops kvp_coding_avx2 = {
	.convert = convert,
	.rotate = rotate,
	.peak = kvp_floats_peak,
	.round = round_to,
	.match = match,
};
