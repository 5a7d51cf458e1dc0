/* checksum.h - the checksum of everything that goes to disk: 64-bit XXH3. */
#ifndef KVP_BLOCKSTORE_CHECKSUM_H
#define KVP_BLOCKSTORE_CHECKSUM_H

#include <stddef.h>
#include <stdint.h>

uint64_t kvp_checksum(const void *data, size_t len_bytes);

/* Only on x86-64. The call above picks it where it can run. */
uint64_t kvp_checksum_avx2(const void *data, size_t len_bytes);

#endif
