/* checksum.c - XXH3 once more, for processors with AVX2. The result is the same. */
#include "blockstore/checksum.h"

#include "base/watch.h"

/* What a disk has just delivered is in no cache. The default of 384 is a fifth slower there. */
#define XXH_PREFETCH_DIST 2048
#ifndef __clang_analyzer__
#define XXH_INLINE_ALL
#endif
#include <xxhash.h>

uint64_t kvp_checksum_avx2(const void *data, size_t len_bytes)
{
	if (len_bytes)
		kvp_watch_read(data);
	return XXH3_64bits(data, len_bytes);
}
