/*
 * wire.h - the native protocol's messages and shared memory, for both of its ends.
 *
 * docs/protocol.md fixes every byte. The structs are the wire's layout, so each number in
 * them is little-endian. The decoders are pure: they check a private copy, and put it into
 * the host's order in place.
 */
#ifndef KVP_PAGER_CLIENT_WIRE_H
#define KVP_PAGER_CLIENT_WIRE_H

#include <endian.h>
#include <stdatomic.h>

#include "blockstore/key.h"
#include "pager/kvpager.h"

#define KVP_WIRE_MAGIC 0x4e50564bu /* "KVPN" */
#define KVP_WIRE_MIN_VERSION 1
#define KVP_WIRE_MAX_VERSION 1

#define KVP_WIRE_MAX_ITEMS 256
#define KVP_WIRE_MAX_PROBE_ITEMS 8192
#define KVP_WIRE_MAX_HELLO_BYTES 2048
#define KVP_WIRE_MAX_PASSWORD_BYTES 512
#define KVP_WIRE_MAX_TEXT_BYTES (1u << 20)

/* ---- On the socket ---- */

enum kvp_wire_type {
	KVP_WIRE_HELLO = 1,
	KVP_WIRE_WELCOME = 2,
	KVP_WIRE_REPLY = 3,
	KVP_WIRE_NUDGE = 4,
	KVP_WIRE_PULSE = 5,
	KVP_WIRE_BLOCKS = 6,
	KVP_WIRE_FLUSH = 7,
	KVP_WIRE_INVALIDATE = 8,
	KVP_WIRE_CONTROL = 9,
};

struct kvp_wire_header {
	uint32_t magic;
	uint32_t type;
	uint32_t body_bytes;
	uint32_t reserved;
};

enum kvp_wire_role {
	KVP_WIRE_ROLE_CACHE = 1,
	KVP_WIRE_ROLE_CONTROL = 2, /* gets no window */
};

/* The password follows. Every version begins with the first two fields. */
struct kvp_wire_hello {
	uint32_t min_version;
	uint32_t max_version;
	uint32_t role;
	uint32_t password_bytes;
	uint8_t client_id[16];
	uint64_t epoch; /* it ends that client's connections of lower ones */
};

struct kvp_wire_welcome {
	uint32_t version;
	uint32_t max_items;
	uint32_t max_probe_items;
	uint32_t reserved;
	uint64_t max_value_bytes;
	uint64_t file_bytes; /* of the descriptor that comes with it */
	uint64_t instance; /* differs after each start of the daemon */
	uint64_t nr_failed_flushes; /* of this tenant */
};

/* Text follows: the cause of a failure, or the answer to a control request. */
struct kvp_wire_reply {
	int32_t status;
	uint32_t reserved;
	uint64_t birth; /* of an invalidated namespace; 0 if it was not */
	uint64_t count; /* its generation, or after a flush nr_failed_flushes */
};

struct kvp_wire_space {
	struct kvp_key key;
	struct kvp_space_id id;
};

/* The items follow. */
struct kvp_wire_blocks {
	uint32_t op;
	uint32_t flags;
	uint32_t hint;
	uint32_t nr_items;
	struct kvp_wire_space space;
	uint32_t has_parent;
	uint32_t reserved;
	struct kvp_key parent;
};

struct kvp_wire_item {
	struct kvp_key key;
	uint64_t len_bytes; /* of a put's value, or of the room for a get's */
};

/* ---- In shared memory ---- */

#define KVP_WIRE_NOTES 256
#define KVP_WIRE_LETTER_BYTES 3840
#define KVP_WIRE_WINDOW_OFFSET (64u << 10)

enum kvp_wire_sleep {
	KVP_SLEEP_FOR_STEPS = 1, /* a step is to end it, and not only a message */
	KVP_SLEEP_ON_FUTEX = 2, /* of its first four bytes */
	KVP_SLEEP_ON_SOCKET = 4,
};

/* What one end writes. The second cache line seldom changes. */
struct kvp_wire_side {
	_Atomic uint64_t steps; /* changes after the next two do, and during a long copy */
	_Atomic uint64_t notes; /* that the daemon has posted, or the client is done with */
	_Atomic uint64_t filled_bytes; /* the daemon's: of all values that it has given */
	_Atomic uint64_t mail; /* changes after it has written a message to the socket */
	_Atomic uint64_t letters; /* that the client has left, or the daemon has taken */
	_Atomic uint64_t letter_bytes; /* the client's: of the latest */
	uint64_t reserved[2];
	_Atomic uint64_t is_asleep; /* enum kvp_wire_sleep; the other end clears it, and wakes it */
	_Atomic uint64_t cpu; /* where it last ran, plus one; 0 if it does not say */
	_Atomic uint64_t is_revoked; /* the daemon's: the window's bytes may be gone */
	_Atomic uint64_t deadline_ns; /* the client's: the silence that it takes for a hang */
	uint64_t reserved_too[4];
};

enum kvp_wire_note_kind {
	KVP_NOTE_RESULT = 1, /* settles the next item; a get's value is at the offset */
	KVP_NOTE_GRANT = 2, /* the place for the next value of a put */
	KVP_NOTE_END = 3, /* the offset is the namespace's birth, and the length its generation */
};

struct kvp_wire_note {
	uint32_t kind;
	int32_t status;
	uint64_t offset; /* from the window's start */
	uint64_t len_bytes;
	uint64_t reserved;
};

/* The start of the shared file. */
struct kvp_wire_board {
	struct kvp_wire_side daemon;
	struct kvp_wire_side client;
	struct kvp_wire_note notes[KVP_WIRE_NOTES];
	uint8_t letter[KVP_WIRE_LETTER_BYTES]; /* a request that spares both ends a system call */
};

static inline uint64_t kvp_wire_load(const _Atomic uint64_t *word)
{
	return le64toh(atomic_load(word));
}

static inline void kvp_wire_store(_Atomic uint64_t *word, uint64_t value)
{
	atomic_store_explicit(word, htole64(value), memory_order_release);
}

/* ---- Bytes to values ---- */

struct kvp_wire_header kvp_wire_header(enum kvp_wire_type type, uint32_t body_bytes);

/* Each changes between the host's order and the wire's, either way. */
void kvp_wire_swap_hello(struct kvp_wire_hello *hello);
void kvp_wire_swap_welcome(struct kvp_wire_welcome *welcome);
void kvp_wire_swap_reply(struct kvp_wire_reply *reply);
void kvp_wire_swap_blocks(struct kvp_wire_blocks *blocks);
void kvp_wire_swap_note(struct kvp_wire_note *note);

/* They fail with -EPROTO, -EPROTONOSUPPORT for a version, or -E2BIG for a limit. */
int kvp_wire_decode_header(struct kvp_wire_header *header);
/* *@password points into @body. */
int kvp_wire_decode_hello(const void *body, uint32_t body_bytes, struct kvp_wire_hello *hello,
			  struct kvp_bytes *password);
int kvp_wire_decode_welcome(const void *body, uint32_t body_bytes,
			    struct kvp_wire_welcome *welcome);
int kvp_wire_decode_reply(struct kvp_wire_reply *reply);
int kvp_wire_decode_blocks(struct kvp_wire_blocks *blocks, uint32_t body_bytes);
int kvp_wire_decode_items(struct kvp_wire_item *items, uint32_t nr_items, uint32_t op);

/* A result or a grant, for an item of @op whose segments have @room_bytes. */
int kvp_wire_check_note(const struct kvp_wire_note *note, uint32_t op, uint64_t room_bytes,
			uint64_t window_bytes);

#endif
