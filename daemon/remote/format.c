/* format.c - the keys and values on the servers. */
#include "daemon/remote/format.h"

#include <endian.h>
#include <sodium.h>
#include <stdio.h>

#include "blockstore/checksum.h"
#include "daemon/remote/slots.h"
#include "pager/cache/keys.h"

#define VERSION 1
#define MAGIC "kvpb"

/* Numbers are little-endian. */
struct stored_header {
	char magic[4];
	uint32_t version;
	uint64_t value_bytes;
	struct kvp_key block;
	struct kvp_token token;
	uint64_t value_checksum;
	uint64_t checksum;
};

struct stored_marker {
	uint64_t epoch;
	struct kvp_token token;
	uint64_t checksum;
};

_Static_assert(sizeof(struct stored_header) == KVP_HEADER_BYTES, "a header has no padding");
_Static_assert(sizeof(struct stored_marker) == KVP_MARKER_BYTES, "a marker has no padding");

void kvp_stripes_init(struct kvp_stripes *stripes)
{
	memset(stripes, 0, sizeof(*stripes));
	for (uint32_t tag = 1, nr_found = 0; nr_found < KVP_NR_STRIPES; tag++) {
		uint32_t slot, stripe;
		char text[12];

		snprintf(text, sizeof(text), "%u", tag);
		slot = kvp_slot_of_tag(text);
		stripe = slot / (KVP_NR_SLOTS / KVP_NR_STRIPES);
		if (stripes->tags[stripe])
			continue;
		stripes->tags[stripe] = tag;
		stripes->slots[stripe] = slot;
		nr_found++;
	}
}

struct kvp_key kvp_scope_of(const struct kvp_key *space, const char *tenant)
{
	return kvp_key_with_extra(space, 0, &(struct kvp_bytes){ tenant, strlen(tenant) });
}

struct kvp_key kvp_scope_block(const struct kvp_key *scope, const struct kvp_bytes *name)
{
	return kvp_key_of_value(scope, name);
}

static struct kvp_server_key server_key(const struct kvp_stripes *stripes, uint32_t stripe,
					char kind, const struct kvp_key *digest)
{
	struct kvp_server_key key = { .slot = stripes->slots[stripe] };
	int used = snprintf(key.text, sizeof(key.text), "kvp%d:{%u}:%c:", VERSION,
			    stripes->tags[stripe], kind);

	sodium_bin2hex(key.text + used, sizeof(key.text) - used, digest->bytes, sizeof(*digest));
	return key;
}

struct kvp_server_key kvp_block_key(const struct kvp_stripes *stripes, const struct kvp_key *block)
{
	return server_key(stripes, kvp_stripe_of(block), 'b', block);
}

struct kvp_server_key kvp_marker_key(const struct kvp_stripes *stripes, const struct kvp_key *scope,
				     uint32_t stripe)
{
	return server_key(stripes, stripe, 'm', scope);
}

static uint64_t marker_checksum(const struct stored_marker *marker, const struct kvp_key *scope,
				uint32_t stripe)
{
	const struct {
		uint64_t epoch;
		struct kvp_token token;
		struct kvp_key scope;
		uint64_t stripe;
	} covered = { marker->epoch, marker->token, *scope, htole64(stripe) };

	return htole64(kvp_checksum(&covered, sizeof(covered)));
}

void kvp_marker_encode(uint8_t out[KVP_MARKER_BYTES], const struct kvp_key *scope, uint32_t stripe,
		       uint64_t epoch)
{
	struct stored_marker marker = { .epoch = htole64(epoch) };

	randombytes_buf(&marker.token, sizeof(marker.token));
	marker.checksum = marker_checksum(&marker, scope, stripe);
	memcpy(out, &marker, sizeof(marker));
}

bool kvp_marker_decode(const uint8_t *data, uint64_t len_bytes, const struct kvp_key *scope,
		       uint32_t stripe, struct kvp_marker *out)
{
	struct stored_marker marker;

	if (len_bytes != sizeof(marker))
		return false;
	memcpy(&marker, data, sizeof(marker));
	*out = (struct kvp_marker){ le64toh(marker.epoch), marker.token };
	/* There must be room for later epochs. */
	return marker.checksum == marker_checksum(&marker, scope, stripe) &&
	       out->epoch <= INT64_MAX;
}

void kvp_header_encode(uint8_t out[KVP_HEADER_BYTES], const struct kvp_key *block,
		       const struct kvp_header *header)
{
	struct stored_header stored = { .magic = MAGIC,
					.version = htole32(VERSION),
					.value_bytes = htole64(header->value_bytes),
					.block = *block,
					.token = header->token,
					.value_checksum = htole64(header->checksum) };

	stored.checksum = htole64(kvp_checksum(&stored, offsetof(struct stored_header, checksum)));
	memcpy(out, &stored, sizeof(stored));
}

bool kvp_header_decode(const uint8_t data[KVP_HEADER_BYTES], uint64_t stored_bytes,
		       const struct kvp_key *block, struct kvp_header *out)
{
	uint8_t expected[KVP_HEADER_BYTES];
	struct stored_header stored;

	if (stored_bytes <= KVP_HEADER_BYTES ||
	    stored_bytes - KVP_HEADER_BYTES > KVP_MAX_VALUE_BYTES)
		return false;
	memcpy(&stored, data, sizeof(stored));
	*out = (struct kvp_header){ .value_bytes = stored_bytes - KVP_HEADER_BYTES,
				    .checksum = le64toh(stored.value_checksum),
				    .token = stored.token };
	kvp_header_encode(expected, block, out);
	return !memcmp(data, expected, sizeof(expected));
}
