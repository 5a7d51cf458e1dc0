/* checksum.c - XXH3, compiled in so that the library has one dependency less at run time. */
#include "blockstore/checksum.h"

#ifndef __clang_analyzer__
#define XXH_INLINE_ALL
#endif
#include <xxhash.h>

uint64_t kvp_checksum(const void *data, size_t len_bytes)
{
#ifdef __x86_64__
	if (__builtin_cpu_supports("avx2"))
		return kvp_checksum_avx2(data, len_bytes);
#endif
	return XXH3_64bits(data, len_bytes);
}
