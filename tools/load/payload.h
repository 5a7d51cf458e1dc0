/* payload.h - an opaque value's bytes as a function of one number. */
#ifndef KVP_TOOLS_LOAD_PAYLOAD_H
#define KVP_TOOLS_LOAD_PAYLOAD_H

#include <stdbool.h>
#include <string.h>

#include "base/random.h"
#include "base/util.h"

/* @words must have room up to the next whole one. */
static inline void kvp_payload_fill(uint64_t *words, uint64_t len_bytes, uint64_t state)
{
	uint64_t nr_words = kvp_div_up(len_bytes, sizeof(*words));

	for (uint64_t i = 0; i < nr_words; i++)
		words[i] = kvp_random(&state);
}

static inline bool kvp_payload_matches(const uint64_t *words, uint64_t len_bytes, uint64_t state)
{
	uint64_t nr_whole = len_bytes / sizeof(*words), differences = 0, last;

	for (uint64_t i = 0; i < nr_whole; i++)
		differences |= words[i] ^ kvp_random(&state);
	last = kvp_random(&state);
	return !differences && !memcmp(words + nr_whole, &last, len_bytes % sizeof(last));
}

#endif
