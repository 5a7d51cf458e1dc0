/* vector.h - loads and elementary functions on eight floats. */
#ifndef KVP_KERNELS_AVX2_VECTOR_H
#define KVP_KERNELS_AVX2_VECTOR_H

#include <immintrin.h>

#include "kernels/floats.h"
#include "kernels/page.h"

static inline __m256 kvp_vec_halves(const uint16_t *from)
{
	return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)from));
}

/*
 * Half @half of the 16 elements at @from. Interleaving bf16 with zeros widens
 * it in one instruction, but swaps the two middle quarters of the 16.
 */
static inline __m256 kvp_vec_load(const char *from, size_t half, enum kvp_format format)
{
	const __m256i zero = _mm256_setzero_si256();
	__m256i all;

	if (format == KVP_FORMAT_F32)
		return _mm256_loadu_ps((const float *)from + half * 8);
	if (format == KVP_FORMAT_F16)
		return kvp_vec_halves((const uint16_t *)from + half * 8);
	all = _mm256_loadu_si256((const __m256i *)from);
	return _mm256_castsi256_ps(half ? _mm256_unpackhi_epi16(zero, all) :
					  _mm256_unpacklo_epi16(zero, all));
}

/* The same for bf16 in one register, for loops that cannot spare another for the zeros. */
static inline __m256 kvp_vec_load_tightly(const char *from, size_t half)
{
	__m256 v;

	if (half)
		__asm__ volatile("vpxor %x0, %x0, %x0\n\tvpunpckhwd %1, %0, %0"
				 : "=x"(v)
				 : "m"(*(const __m256i_u *)from));
	else
		__asm__ volatile("vpxor %x0, %x0, %x0\n\tvpunpcklwd %1, %0, %0"
				 : "=x"(v)
				 : "m"(*(const __m256i_u *)from));
	return v;
}

/* Changes 16 floats to or from the order in which @format loads. */
static inline void kvp_vec_reorder(__m256 *pair, enum kvp_format format)
{
	__m256 low = pair[0];

	if (format == KVP_FORMAT_BF16) {
		pair[0] = _mm256_permute2f128_ps(low, pair[1], 0x20);
		pair[1] = _mm256_permute2f128_ps(low, pair[1], 0x31);
	}
}

/*
 * *@sum += @a * @b, in place and in order. Given the intrinsic, GCC reorders an
 * unrolled loop and copies its sums between registers, which costs 6%.
 */
static inline void kvp_vec_accumulate(__m256 *sum, __m256 a, __m256 b)
{
	__m256 result = *sum;

	__asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(result) : "x"(a), "x"(b));
	*sum = result;
}

/* The same for 16-bit integers and two vectors: each sum gains two neighbouring products. */
static inline void kvp_vec_accumulate_pairs(__m256i *sums, __m256i a, const __m256i *b)
{
	__m256i first = sums[0], second = sums[1], products;

	__asm__ volatile("vpmaddwd %4, %3, %2\n\tvpaddd %2, %0, %0\n\t"
			 "vpmaddwd %5, %3, %2\n\tvpaddd %2, %1, %1"
			 : "+&x"(first), "+x"(second), "=&x"(products)
			 : "x"(a), "x"(b[0]), "x"(b[1]));
	sums[0] = first;
	sums[1] = second;
}

/* Two 16-bit integers, in every element. */
static inline __m256i kvp_vec_pair(const int16_t *from)
{
	return _mm256_broadcastd_epi32(_mm_loadu_si32(from));
}

/* Narrows 16 integers, saturating. */
static inline void kvp_vec_store_shorts(void *to, __m256i low, __m256i high)
{
	_mm256_storeu_si256(to, _mm256_permute4x64_epi64(_mm256_packs_epi32(low, high), 0xd8));
}

/* Of floats that are not negative, which order like their bits. NaN wins. */
static inline __m256 kvp_vec_larger(__m256 a, __m256 b)
{
	return _mm256_castsi256_ps(
		_mm256_max_epu32(_mm256_castps_si256(a), _mm256_castps_si256(b)));
}

/* Defines a function that puts all elements together with @combine, in every element. */
#define DEFINE_REDUCTION(name, combine) \
	static inline __m256 name(__m256 v) \
	{ \
		v = combine(v, _mm256_permute2f128_ps(v, v, 1)); \
		v = combine(v, _mm256_shuffle_ps(v, v, 0x4e)); \
		return combine(v, _mm256_shuffle_ps(v, v, 0xb1)); \
	}

DEFINE_REDUCTION(kvp_vec_max, _mm256_max_ps)
DEFINE_REDUCTION(kvp_vec_peak, kvp_vec_larger)
DEFINE_REDUCTION(kvp_vec_sum, _mm256_add_ps)

/* Defines a function whose element r, of four, puts @rows[r] together, in one order for any r. */
#define DEFINE_ROW_REDUCTION(name, combine) \
	static inline __m256 name(const __m256 *rows, size_t nr_rows) \
	{ \
		__m256 a = rows[0], b = rows[1 % nr_rows]; \
		__m256 c = rows[2 % nr_rows], d = rows[3 % nr_rows]; \
\
		a = combine(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b)); \
		c = combine(_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d)); \
		a = combine(_mm256_shuffle_ps(a, c, 0x44), _mm256_shuffle_ps(a, c, 0xee)); \
		return combine(a, _mm256_permute2f128_ps(a, a, 1)); \
	}

DEFINE_ROW_REDUCTION(kvp_vec_row_sums, _mm256_add_ps)
DEFINE_ROW_REDUCTION(kvp_vec_row_peaks, kvp_vec_larger)

/* Element @row of such a reduction, in every element. */
static inline __m256 kvp_vec_of_row(__m256 reduction, size_t row)
{
	return _mm256_permutevar_ps(reduction, _mm256_set1_epi32((int)row));
}

/* 2^x for x <= 0, within 3e-7. Below 2^-100 it gives 0: denormals are slow. NaN stays NaN. */
static inline __m256 kvp_vec_exp2(__m256 x)
{
	/* Adding this leaves round(x) + 127, a float's exponent field, in the low bits. */
	const __m256 magic = _mm256_set1_ps(0x1.8p23f + 127);
	__m256 shifted = _mm256_add_ps(x, magic);
	__m256 f = _mm256_sub_ps(x, _mm256_sub_ps(shifted, magic));
	__m256 whole = _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(shifted), 23));
	__m256 p = _mm256_set1_ps(1.5403530e-4f); /* Taylor terms: ln(2)^k / k! */

	p = _mm256_fmadd_ps(p, f, _mm256_set1_ps(1.3333558e-3f));
	p = _mm256_fmadd_ps(p, f, _mm256_set1_ps(9.6181291e-3f));
	p = _mm256_fmadd_ps(p, f, _mm256_set1_ps(5.5504109e-2f));
	p = _mm256_fmadd_ps(p, f, _mm256_set1_ps(2.4022651e-1f));
	p = _mm256_fmadd_ps(p, f, _mm256_set1_ps(6.9314718e-1f));
	p = _mm256_fmadd_ps(p, f, _mm256_set1_ps(1));
	return _mm256_andnot_ps(_mm256_cmp_ps(x, _mm256_set1_ps(-100), _CMP_LT_OQ),
				_mm256_mul_ps(p, whole));
}

/* Relative error within 1e-6, also near zero, where a large soft cap puts every logit. */
static inline __m256 kvp_vec_tanh(__m256 x)
{
	const __m256 one = _mm256_set1_ps(1);
	__m256 sign = _mm256_and_ps(x, _mm256_set1_ps(-0.0f));
	__m256 size = _mm256_xor_ps(x, sign);
	__m256 square = _mm256_mul_ps(x, x);
	__m256 e = kvp_vec_exp2(_mm256_mul_ps(size, _mm256_set1_ps(-2.8853901f))); /* e^(-2|x|) */
	__m256 large = _mm256_div_ps(_mm256_sub_ps(one, e), _mm256_add_ps(one, e));
	__m256 small = _mm256_set1_ps(-17.0f / 315);

	small = _mm256_fmadd_ps(small, square, _mm256_set1_ps(2.0f / 15));
	small = _mm256_fmadd_ps(small, square, _mm256_set1_ps(-1.0f / 3));
	small = _mm256_fmadd_ps(_mm256_mul_ps(small, square), size, size);
	return _mm256_or_ps(
		sign, _mm256_blendv_ps(large, small,
				       _mm256_cmp_ps(size, _mm256_set1_ps(0.25f), _CMP_LT_OQ)));
}

#endif
