/* checksum.c - XXH3 once more, for processors with AVX2. The result is the same. */
#include "blockstore/checksum.h"

#ifndef __clang_analyzer__
#define XXH_INLINE_ALL
#endif
#include <xxhash.h>

uint64_t kvp_checksum_avx2(const void *data, size_t len_bytes)
{
	return XXH3_64bits(data, len_bytes);
}
