/*
 * session.h - the daemon's end of one native connection, and the calls between its files.
 *
 * Each session has a thread, so it may wait for its client, the disk or memory without holding
 * up another. It never does so with a loan. Functions that return an error end the session:
 * -EPROTO, -E2BIG and -ETIMEDOUT are the client's fault, and -EPIPE means that it has gone.
 *
 * Locks, outermost first: a window's, and then its household's, the server's or the pager's.
 */
#ifndef KVP_DAEMON_NATIVE_SESSION_H
#define KVP_DAEMON_NATIVE_SESSION_H

#include <errno.h>

#include "base/error.h"
#include "daemon/native/household.h"
#include "daemon/native/window.h"
#include "daemon/peer.h"
#include "pager/client/link.h"

/* This struct, the board, and what the thread touches of its stack. */
#define KVP_SESSION_BYTES (80 * KIB)

struct kvp_native;

struct kvp_request {
	struct kvp_wire_blocks blocks;
	struct kvp_namespace *space;
	struct kvp_wire_item *wire; /* [nr_items], as is the next */
	struct kvp_block_item *items;
	uint32_t nr_items;
	uint32_t next; /* the first item without a result */

	struct kvp_segment segments[KVP_WIRE_MAX_ITEMS];
	struct kvp_wire_item own_wire[KVP_WIRE_MAX_ITEMS];
	struct kvp_block_item own_items[KVP_WIRE_MAX_ITEMS];
};

struct kvp_session {
	/* Constant. */
	struct kvp_native *server;
	struct kvp_peer *peer;
	uint64_t stall_ns;
	uint64_t instance;
	pthread_t thread;

	/* Constant once it has joined a household. */
	struct kvp_household *household;
	struct kvp_wire_hello hello;

	/* Under the server's lock. */
	struct kvp_list server_link;
	uint64_t seen_turn;
	uint64_t silent_ticks; /* of the keeper, in that turn and since its last pulse */

	struct kvp_list household_link; /* under that one's lock */

	_Atomic uint64_t turn; /* odd while the client waits for a request */
	_Atomic uint64_t deadline_ns; /* the client's, or 0 */
	_Atomic bool is_dismissed; /* by the server's end, or by a later epoch of its client */
	_Atomic bool is_writing;

	/* Its thread's. */
	struct kvp_lodging *lodging; /* the namespace that it used last */
	struct kvp_shared_window window;
	struct kvp_link link;
	struct kvp_request request;
};

/* ---- server.c ---- */

/* Pulses go to the client in between. None is sent once the second has returned. */
void kvp_session_begin_turn(struct kvp_session *session);
void kvp_session_end_turn(struct kvp_session *session, bool will_send);

/* The household of the peer's tenant, or NULL for want of memory. */
struct kvp_household *kvp_session_find_household(struct kvp_session *session);

/* ---- session.c ---- */

/* Serves it to its end, and lets go of all but the peer. */
void kvp_session_run(struct kvp_session *session);

/* From any thread that keeps it from being freed. */
void kvp_session_dismiss(struct kvp_session *session);

/* Around what changes the cache. The first fails if it has been dismissed. */
int kvp_session_begin_write(struct kvp_session *session);

static inline void kvp_session_end_write(struct kvp_session *session)
{
	session->is_writing = false;
}

/* ---- talk.c ---- */

/* The next message that is not a nudge. It trims the window while it waits. */
int kvp_session_await_header(struct kvp_session *session, struct kvp_wire_header *header);

/* @data may be NULL, to skip them. */
int kvp_session_read(struct kvp_session *session, void *data, size_t len_bytes);

/* These end the turn. @fd may be -1. A reply's @text is the thread's error unless it is given. */
int kvp_session_send(struct kvp_session *session, struct iovec *parts, int nr_parts, int fd);
int kvp_session_reply(struct kvp_session *session, struct kvp_wire_reply reply, const char *text);

/* A reply with @err and @text, if the socket takes it at once. */
void kvp_native_say_farewell(int fd, int err, const char *text);

/* Waits until the client is done with @nr_notes since the session began. */
int kvp_session_await_notes(struct kvp_session *session, uint64_t nr_notes);

/* Waits for a free note, unless there is one. */
int kvp_session_await_slot(struct kvp_session *session);

/* That, and posts the result of the request's next item, which has no value. */
int kvp_session_settle(struct kvp_session *session, int status, uint64_t value_bytes);

/* ---- hello.c ---- */

/* Answers the hello. -ECONNREFUSED if the answer was a refusal. */
int kvp_session_greet(struct kvp_session *session);

/* ---- blocks.c, get.c and put.c ---- */

int kvp_serve_blocks(struct kvp_session *session, uint32_t body_bytes);
int kvp_serve_get(struct kvp_session *session);
int kvp_serve_put(struct kvp_session *session);

/* The batch of @nr_items from the request's next one on. */
struct kvp_block_batch kvp_request_slice(struct kvp_request *request, uint32_t nr_items);

/* Runs such a batch. If that fails as a whole, each item says so. */
int kvp_session_run_batch(struct kvp_session *session, struct kvp_block_batch *batch);

/* ---- room.c ---- */

/* Charges the tenant, if need be with what idle sessions have. -ENOMEM after a while. */
int kvp_session_claim(struct kvp_session *session, uint64_t len_bytes);

/* Lets the window reach @wish_bytes as far as that is fair. Returns whether it has @need_bytes. */
bool kvp_session_widen(struct kvp_session *session, uint64_t need_bytes, uint64_t wish_bytes);

/* The same, but it waits for the client and for memory. Returns 1 if it has them, and 0 if not. */
int kvp_session_provide(struct kvp_session *session, uint64_t need_bytes, uint64_t wish_bytes);

#endif
