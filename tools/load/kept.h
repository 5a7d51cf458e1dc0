/* kept.h - what a lossy policy has left of one KV head, as the pager lists it. */
#ifndef KVP_TOOLS_LOAD_KEPT_H
#define KVP_TOOLS_LOAD_KEPT_H

#include <stdbool.h>

#include "tools/load/geometry.h"

/* Starts zeroed but for @geometry, and grows to the longest head that it has held. */
struct kvp_kept {
	const struct kvp_geometry *geometry;
	uint32_t layer, head;
	uint32_t nr_tokens, capacity;
	struct kvp_kept_token *tokens;
	float *keys, *values; /* [nr_tokens][dim] */
};

void kvp_kept_destroy(struct kvp_kept *kept);

/* Both pass the pager's errors on. The second leaves keys and values where they are. */
int kvp_kept_read(struct kvp_kept *kept, struct kvp_seq *seq, uint32_t layer, uint32_t head);
int kvp_kept_list(struct kvp_kept *kept, struct kvp_seq *seq, uint32_t layer, uint32_t head);

static inline float *kvp_kept_key(const struct kvp_kept *kept, uint32_t index)
{
	return kept->keys + (size_t)index * kept->geometry->key_dim;
}

static inline float *kvp_kept_value(const struct kvp_kept *kept, uint32_t index)
{
	return kept->values + (size_t)index * kept->geometry->value_dim;
}

static inline bool kvp_bits_are_quantized(uint8_t bits)
{
	return bits < 16;
}

#endif
