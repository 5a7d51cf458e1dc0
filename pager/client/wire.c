/* wire.c - check what the other end of a native connection has sent. */
#include "pager/client/wire.h"

#include <assert.h>
#include <errno.h>

#include "base/error.h"
#include "base/util.h"

#define ALL_FLAGS (KVP_BLOCKS_CHAIN | KVP_BLOCKS_PEEK | KVP_BLOCKS_DIRECT)
#define MAX_ERRNO 4095
/* Of a daemon's file: a client maps no more than this. */
#define MAX_FILE_BYTES (4 * GIB)

static_assert(sizeof(struct kvp_wire_header) == 16 && sizeof(struct kvp_wire_hello) == 40 &&
		      sizeof(struct kvp_wire_welcome) == 48 &&
		      sizeof(struct kvp_wire_reply) == 24 && sizeof(struct kvp_wire_space) == 56 &&
		      sizeof(struct kvp_wire_blocks) == 112 && sizeof(struct kvp_wire_item) == 40 &&
		      sizeof(struct kvp_wire_side) == 128 && sizeof(struct kvp_wire_note) == 32,
	      "docs/protocol.md states these");
static_assert(ATOMIC_LLONG_LOCK_FREE == 2, "two processes share the board");

#define SWAP32(field) ((field) = (__typeof__(field))htole32(field))
#define SWAP64(field) ((field) = htole64(field))

struct kvp_wire_header kvp_wire_header(enum kvp_wire_type type, uint32_t body_bytes)
{
	return (struct kvp_wire_header){ htole32(KVP_WIRE_MAGIC), htole32(type),
					 htole32(body_bytes), 0 };
}

void kvp_wire_swap_hello(struct kvp_wire_hello *hello)
{
	SWAP32(hello->min_version);
	SWAP32(hello->max_version);
	SWAP32(hello->role);
	SWAP32(hello->password_bytes);
	SWAP64(hello->epoch);
}

void kvp_wire_swap_welcome(struct kvp_wire_welcome *welcome)
{
	SWAP32(welcome->version);
	SWAP32(welcome->max_items);
	SWAP32(welcome->max_probe_items);
	SWAP64(welcome->max_value_bytes);
	SWAP64(welcome->file_bytes);
	SWAP64(welcome->instance);
	SWAP64(welcome->nr_failed_flushes);
}

void kvp_wire_swap_reply(struct kvp_wire_reply *reply)
{
	SWAP32(reply->status);
	SWAP64(reply->birth);
	SWAP64(reply->count);
}

void kvp_wire_swap_blocks(struct kvp_wire_blocks *blocks)
{
	SWAP32(blocks->op);
	SWAP32(blocks->flags);
	SWAP32(blocks->hint);
	SWAP32(blocks->nr_items);
	SWAP32(blocks->has_parent);
}

void kvp_wire_swap_note(struct kvp_wire_note *note)
{
	SWAP32(note->kind);
	SWAP32(note->status);
	SWAP64(note->offset);
	SWAP64(note->len_bytes);
}

int kvp_wire_decode_header(struct kvp_wire_header *header)
{
	SWAP32(header->magic);
	SWAP32(header->type);
	SWAP32(header->body_bytes);
	if (header->magic != KVP_WIRE_MAGIC || header->reserved)
		return kvp_fail(-EPROTO, "these bytes are not kvpager's native protocol");
	if ((header->type == KVP_WIRE_NUDGE || header->type == KVP_WIRE_PULSE ||
	     header->type == KVP_WIRE_FLUSH) &&
	    header->body_bytes)
		return kvp_fail(-EPROTO, "a message of type %u has no body, but this has %u bytes",
				header->type, header->body_bytes);
	return 0;
}

static int check_versions(const struct kvp_wire_hello *hello)
{
	bool is_old = hello->max_version < KVP_WIRE_MIN_VERSION;

	if (!is_old && hello->min_version <= KVP_WIRE_MAX_VERSION)
		return 0;
	return kvp_fail(-EPROTONOSUPPORT,
			"the client speaks protocol versions %u to %u and kvpagerd " KVP_VERSION
			" speaks %d to %d; upgrade the %s",
			hello->min_version, hello->max_version, KVP_WIRE_MIN_VERSION,
			KVP_WIRE_MAX_VERSION, is_old ? "client" : "daemon");
}

int kvp_wire_decode_hello(const void *body, uint32_t body_bytes, struct kvp_wire_hello *hello,
			  struct kvp_bytes *password)
{
	*hello = (struct kvp_wire_hello){ 0 };
	memcpy(hello, body, kvp_min(body_bytes, sizeof(*hello)));
	kvp_wire_swap_hello(hello);
	if (body_bytes >= offsetof(struct kvp_wire_hello, role) && check_versions(hello))
		return -EPROTONOSUPPORT;
	if (body_bytes < sizeof(*hello) || hello->password_bytes > body_bytes - sizeof(*hello))
		return kvp_fail(-EPROTO, "a hello of %u bytes is too short for its fields",
				body_bytes);
	if (hello->role != KVP_WIRE_ROLE_CACHE && hello->role != KVP_WIRE_ROLE_CONTROL)
		return kvp_fail(-EPROTO, "the hello has the unknown role %u", hello->role);
	*password =
		(struct kvp_bytes){ (const char *)body + sizeof(*hello), hello->password_bytes };
	return 0;
}

int kvp_wire_decode_welcome(const void *body, uint32_t body_bytes, struct kvp_wire_welcome *welcome)
{
	if (body_bytes < sizeof(*welcome))
		return kvp_fail(-EPROTO, "a welcome of %u bytes is too short", body_bytes);
	memcpy(welcome, body, sizeof(*welcome));
	kvp_wire_swap_welcome(welcome);
	if (welcome->version < KVP_WIRE_MIN_VERSION || welcome->version > KVP_WIRE_MAX_VERSION)
		return kvp_fail(-EPROTONOSUPPORT,
				"it chose protocol version %u, but libkvpager " KVP_VERSION
				" speaks %d to %d",
				welcome->version, KVP_WIRE_MIN_VERSION, KVP_WIRE_MAX_VERSION);
	if (welcome->max_items < KVP_WIRE_MAX_ITEMS ||
	    welcome->max_probe_items < welcome->max_items || !welcome->instance ||
	    welcome->file_bytes > MAX_FILE_BYTES ||
	    (welcome->file_bytes && welcome->file_bytes <= KVP_WIRE_WINDOW_OFFSET))
		return kvp_fail(-EPROTO, "its welcome states impossible limits");
	return 0;
}

int kvp_wire_decode_reply(struct kvp_wire_reply *reply)
{
	kvp_wire_swap_reply(reply);
	if (reply->status > 0 || reply->status < -MAX_ERRNO)
		return kvp_fail(-EPROTO, "a reply has the status %d", reply->status);
	return 0;
}

int kvp_wire_decode_blocks(struct kvp_wire_blocks *blocks, uint32_t body_bytes)
{
	uint32_t max_items;

	kvp_wire_swap_blocks(blocks);
	max_items = blocks->op == KVP_BLOCK_PROBE ? KVP_WIRE_MAX_PROBE_ITEMS : KVP_WIRE_MAX_ITEMS;
	if (blocks->op < KVP_BLOCK_PROBE || blocks->op > KVP_BLOCK_DELETE)
		return kvp_fail(-EPROTO, "a request has the unknown operation %u", blocks->op);
	if (blocks->flags & ~ALL_FLAGS || blocks->hint > KVP_REUSE_NEVER || blocks->reserved ||
	    blocks->has_parent > 1)
		return kvp_fail(-EPROTO, "a request has unknown flags, hints or fields");
	if (blocks->has_parent && !(blocks->flags & KVP_BLOCKS_CHAIN))
		return kvp_fail(-EPROTO, "a request has a parent, but is no chain");
	if (blocks->nr_items > max_items)
		return kvp_fail(-E2BIG, "%u items are more than a request's limit of %u",
				blocks->nr_items, max_items);
	if (body_bytes != sizeof(*blocks) + blocks->nr_items * sizeof(struct kvp_wire_item))
		return kvp_fail(-EPROTO, "a request of %u bytes does not hold %u items", body_bytes,
				blocks->nr_items);
	return 0;
}

int kvp_wire_decode_items(struct kvp_wire_item *items, uint32_t nr_items, uint32_t op)
{
	for (uint32_t i = 0; i < nr_items; i++) {
		SWAP64(items[i].len_bytes);
		if (op == KVP_BLOCK_PUT && !items[i].len_bytes)
			return kvp_fail(-EPROTO, "item %u puts an empty value", i);
	}
	return 0;
}

static bool is_inside(const struct kvp_wire_note *note, uint64_t window_bytes)
{
	return note->len_bytes <= window_bytes && note->offset <= window_bytes - note->len_bytes;
}

static bool is_result(const struct kvp_wire_note *note, uint32_t op, uint64_t room_bytes,
		      uint64_t window_bytes)
{
	bool has_length = note->len_bytes && note->len_bytes <= KVP_MAX_VALUE_BYTES;

	if (op == KVP_BLOCK_PUT || op == KVP_BLOCK_DELETE)
		return !note->len_bytes && (!note->status || note->status == -ENOTCONN ||
					    (op == KVP_BLOCK_PUT &&
					     (note->status == -ENOMEM || note->status == -ENOSPC)));
	if (note->status == -ENOENT)
		return !note->len_bytes;
	if (op == KVP_BLOCK_PROBE)
		return !note->status && has_length;
	if (note->status == -ERANGE)
		return has_length && note->len_bytes > room_bytes;
	return !note->status && has_length && note->len_bytes <= room_bytes &&
	       is_inside(note, window_bytes);
}

int kvp_wire_check_note(const struct kvp_wire_note *note, uint32_t op, uint64_t room_bytes,
			uint64_t window_bytes)
{
	if (note->kind == KVP_NOTE_RESULT && is_result(note, op, room_bytes, window_bytes))
		return 0;
	if (note->kind == KVP_NOTE_GRANT && op == KVP_BLOCK_PUT && !note->status &&
	    note->len_bytes == room_bytes && is_inside(note, window_bytes))
		return 0;
	return kvp_fail(-EPROTO,
			"a note of kind %u, with the status %d and %llu bytes at %llu, does not "
			"fit its item",
			note->kind, note->status, (unsigned long long)note->len_bytes,
			(unsigned long long)note->offset);
}
