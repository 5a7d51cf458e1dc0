/* key.h - what cached values are named by. */
#ifndef KVP_BLOCKSTORE_KEY_H
#define KVP_BLOCKSTORE_KEY_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

/* A cryptographic digest that covers its namespace, so it is unique among all of them. */
struct kvp_key {
	uint8_t bytes[32];
};

/* A namespace. Those of one tenant begin alike. */
struct kvp_space_id {
	uint8_t tenant[8];
	uint8_t digest[16];
};

static inline bool kvp_key_equal(const struct kvp_key *a, const struct kvp_key *b)
{
	return !memcmp(a, b, sizeof(*a));
}

/* Enough of it to guess by, but never to decide what a read returns. */
static inline uint64_t kvp_key_hash(const struct kvp_key *key)
{
	uint64_t hash;

	memcpy(&hash, key->bytes, sizeof(hash));
	return hash;
}

#endif
