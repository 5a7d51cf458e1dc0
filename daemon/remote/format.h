/*
 * format.h - the keys and values on the servers. docs/remote.md fixes every byte.
 *
 * A namespace's blocks fall into stripes. Each stripe has a marker in the slot of its blocks,
 * and a block counts only while it bears that marker's token. Tokens are never used twice,
 * so a marker that is lost takes its stripe with it, and nothing else.
 */
#ifndef KVP_DAEMON_REMOTE_FORMAT_H
#define KVP_DAEMON_REMOTE_FORMAT_H

#include "blockstore/key.h"
#include "pager/kvpager.h"

#define KVP_NR_STRIPES 1024
#define KVP_HEADER_BYTES 80
#define KVP_MARKER_BYTES 32

/* Stripe i is in the i-th sixteen slots, so nodes hold stripes in proportion to their slots. */
struct kvp_stripes {
	uint32_t tags[KVP_NR_STRIPES];
	uint16_t slots[KVP_NR_STRIPES];
};

void kvp_stripes_init(struct kvp_stripes *stripes);

/* One tenant's namespace. */
struct kvp_key kvp_scope_of(const struct kvp_key *space, const char *tenant);
struct kvp_key kvp_scope_block(const struct kvp_key *scope, const struct kvp_bytes *name);

static inline uint32_t kvp_stripe_of(const struct kvp_key *block)
{
	return (block->bytes[0] | block->bytes[1] << 8) % KVP_NR_STRIPES;
}

struct kvp_server_key {
	char text[88];
	uint16_t slot;
};

struct kvp_server_key kvp_block_key(const struct kvp_stripes *stripes, const struct kvp_key *block);
struct kvp_server_key kvp_marker_key(const struct kvp_stripes *stripes, const struct kvp_key *scope,
				     uint32_t stripe);

struct kvp_token {
	uint8_t bytes[16];
};

struct kvp_marker {
	uint64_t epoch; /* of the latest invalidation that its writer knew of, or 0 */
	struct kvp_token token;
};

/* With a new token. */
void kvp_marker_encode(uint8_t out[KVP_MARKER_BYTES], const struct kvp_key *scope, uint32_t stripe,
		       uint64_t epoch);
bool kvp_marker_decode(const uint8_t *data, uint64_t len_bytes, const struct kvp_key *scope,
		       uint32_t stripe, struct kvp_marker *out);

struct kvp_header {
	uint64_t value_bytes;
	uint64_t checksum; /* of the value */
	struct kvp_token token;
};

void kvp_header_encode(uint8_t out[KVP_HEADER_BYTES], const struct kvp_key *block,
		       const struct kvp_header *header);

/* False unless it is intact, is that block's, and fits a string of @stored_bytes. */
bool kvp_header_decode(const uint8_t data[KVP_HEADER_BYTES], uint64_t stored_bytes,
		       const struct kvp_key *block, struct kvp_header *out);

#endif
