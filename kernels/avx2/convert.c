/* convert.c - kvp_convert() with the CPU's own conversions of f16. */
#include "kernels/avx2/product.h"

void kvp_avx2_convert(void *to, enum kvp_format to_format, const void *from,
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
