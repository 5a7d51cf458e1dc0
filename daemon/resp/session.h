/*
 * session.h - one connection's conversation.
 *
 * It advances in turns, on one thread at a time. A turn on its tenant's loop never waits: it
 * stops at what would, and a worker takes the next turn, in which the same code may wait.
 * No turn waits for the socket. A command stays in the input until it is done, so whatever
 * stops is simply run again, from @resume_bytes if it has many keys.
 */
#ifndef KVP_DAEMON_RESP_SESSION_H
#define KVP_DAEMON_RESP_SESSION_H

#include "daemon/peer.h"
#include "daemon/resp/buffer.h"
#include "daemon/resp/parse.h"
#include "daemon/resp/record.h"

/* The output has this much room whenever a command begins. Only values take more. */
#define KVP_RESP_REPLY_BYTES 6144
/* Copying more at once would hold a loop's other peers up. */
#define KVP_RESP_LOOP_COPY_BYTES (4 * MIB)

/* What a tenant's sessions share. */
struct kvp_resp_home {
	struct kvp_tenant *tenant; /* NULL for peers that have not logged in */
	struct kvp_namespace *space;
	struct kvp_resp_pool pool;
	pthread_mutex_t noting; /* keeps a record and its note together; for workers alone */
	_Atomic uint32_t nr_sessions;
	_Atomic uint32_t nr_wide; /* sockets; see kvp_resp_widen() */
	uint64_t stall_ns;
	bool has_store;
};

/* Why a turn, or a part of one, has ended. */
enum kvp_resp_stop {
	KVP_RESP_GO_ON,
	KVP_RESP_WANTS_INPUT,
	KVP_RESP_BACKED_UP, /* the peer has to read first, though it may send more meanwhile */
	KVP_RESP_CLOGGED, /* it has to read first */
	KVP_RESP_WANTS_ROOM, /* which other connections have */
	KVP_RESP_WANTS_WORKER,
	KVP_RESP_YIELDS,
	KVP_RESP_MOVES, /* its peer has another tenant now */
	KVP_RESP_ENDS,
};

enum kvp_resp_phase {
	KVP_RESP_DIRECT,
	KVP_RESP_QUEUEING, /* after MULTI: commands stay in the input */
	KVP_RESP_DOOMED, /* likewise, but one has been refused, so none stays */
	KVP_RESP_REPLAYING, /* they are run, up to EXEC */
};

struct kvp_resp_session {
	struct kvp_peer *peer;
	struct kvp_resp_home *home;
	struct kvp_resp_home *widened_by; /* or NULL */
	uint64_t id;
	char name[256];
	uint32_t nr_failed_logins;
	bool speaks_resp3;
	bool is_ending; /* once its output is sent */
	bool is_broken; /* none can be */
	bool has_hung_up;
	bool is_tcp; /* once that is known */

	/* The turn. */
	struct kvp_resp_rules rules;
	uint64_t work_bytes; /* done so far, with an allowance for each key */
	bool may_wait;
	bool is_readable;
	bool is_blocked; /* the socket has refused output */
	bool holds_replies; /* a few, which it has left to kvp_resp_send_held() */

	/* The transaction. */
	enum kvp_resp_phase phase;
	uint64_t queued_bytes; /* the current command begins after these */
	uint32_t nr_queued;

	/* The current command. */
	struct kvp_resp_scan scan;
	uint64_t resume_bytes; /* where its next key is, from its first; see kvp_resp_request */
	int64_t tally;
	uint64_t unwanted_bytes; /* of a dropped value, yet to arrive */
	uint64_t promised_bytes; /* see session_input.c */
	bool is_admitted;
	bool is_dropped; /* a value found no buffer, so its keys are deleted instead */
	bool has_begun; /* its reply */

	/* For its loop's clock. */
	uint64_t moved_bytes; /* through the socket, since the latest tick */
	uint64_t waited_ns; /* for room, as the first in line or while it held buffers */

	struct kvp_resp_buffer in, out;
};

/* A whole command. */
struct kvp_resp_request {
	enum kvp_resp_verb verb;
	uint32_t nr_args; /* after its name */
	const char *args, *end; /* for kvp_resp_next_arg() */
	uint64_t len_bytes; /* in the input */
	bool is_inline; /* so its arguments are elsewhere */
};

void kvp_resp_session_init(struct kvp_resp_session *session, struct kvp_peer *peer, uint64_t id);
/* Also ends its peer. */
void kvp_resp_session_end(struct kvp_resp_session *session);

/* Never gives KVP_RESP_GO_ON. Whatever it gives, output that is left waits for the socket. */
enum kvp_resp_stop kvp_resp_turn(struct kvp_resp_session *session, bool may_wait, bool is_readable);
enum kvp_resp_stop kvp_resp_send_held(struct kvp_resp_session *session);

/* Between turns, for a slow peer: takes back its promise, and the memory that it is not using. */
void kvp_resp_session_slim(struct kvp_resp_session *session);

/* ---- session_input.c ---- */

/* Reads once. With @is_backlog, the input already has commands that cannot run yet. */
enum kvp_resp_stop kvp_resp_receive(struct kvp_resp_session *session, bool is_backlog);
void kvp_resp_withdraw_promise(struct kvp_resp_session *session);

/* ---- session_output.c ---- */

/* Sends the output and then @parts, and keeps what the socket does not take, for which there is
 * room. parts[0] is its own. */
void kvp_resp_send(struct kvp_resp_session *session, struct iovec *parts, uint32_t nr_parts);
void kvp_resp_flush(struct kvp_resp_session *session);

/*
 * Lets the socket take a large reply whole, which saves copying its rest into the output. The
 * kernel's memory is charged to nobody, so only a few of a tenant's sockets are widened.
 */
void kvp_resp_widen(struct kvp_resp_session *session);

/* Makes room for @len_bytes of output. */
enum kvp_resp_stop kvp_resp_reserve(struct kvp_resp_session *session, uint64_t len_bytes);

/* A line such as "$12\r\n". Returns its length. */
#define KVP_RESP_HEAD_BYTES 24
uint32_t kvp_resp_format_head(char *head, char mark, int64_t number);

void kvp_resp_reply_raw(struct kvp_resp_session *session, const void *bytes, uint64_t len_bytes);
void kvp_resp_reply_head(struct kvp_resp_session *session, char mark, int64_t number);
void kvp_resp_reply_bytes(struct kvp_resp_session *session, const struct kvp_bytes *bytes);
void kvp_resp_reply_text(struct kvp_resp_session *session, const char *text);
void kvp_resp_reply_map(struct kvp_resp_session *session, uint32_t nr_pairs);
void kvp_resp_reply_nil(struct kvp_resp_session *session);
void kvp_resp_reply_ok(struct kvp_resp_session *session);
/* It begins with its code, such as ERR. */
__attribute__((format(printf, 2, 3))) void kvp_resp_reply_error(struct kvp_resp_session *session,
								const char *format, ...);

/* Ends the session with this thread's error message, when no true reply can be given. */
enum kvp_resp_stop kvp_resp_give_up(struct kvp_resp_session *session);

/* ---- dispatch.c ---- */

/* Runs the commands that have arrived. */
enum kvp_resp_stop kvp_resp_run(struct kvp_resp_session *session);

/* Answers the current command with this thread's error message, and has the rest of it skipped. */
void kvp_resp_refuse(struct kvp_resp_session *session, const char *code);

/* Steps to the next command, if it is whole, has the same verb and may be run in one batch. */
bool kvp_resp_look_ahead(const struct kvp_resp_session *session, struct kvp_resp_request *request);

/* The current command is done, and with it those up to @len_bytes. */
void kvp_resp_finish(struct kvp_resp_session *session, uint64_t len_bytes);

/* ---- Commands ---- */

/* These finish the command themselves. */
enum kvp_resp_stop kvp_resp_get(struct kvp_resp_session *session,
				const struct kvp_resp_request *request);
enum kvp_resp_stop kvp_resp_mget(struct kvp_resp_session *session,
				 const struct kvp_resp_request *request);
enum kvp_resp_stop kvp_resp_set(struct kvp_resp_session *session,
				const struct kvp_resp_request *request);
enum kvp_resp_stop kvp_resp_mset(struct kvp_resp_session *session,
				 const struct kvp_resp_request *request);

/* EXISTS, DEL, UNLINK, STRLEN, TTL, PTTL and TYPE. */
enum kvp_resp_stop kvp_resp_inspect(struct kvp_resp_session *session,
				    const struct kvp_resp_request *request);

/* Those about the connection, and those about the server. They only reply. */
void kvp_resp_greet(struct kvp_resp_session *session, const struct kvp_resp_request *request);
void kvp_resp_report(struct kvp_resp_session *session, const struct kvp_resp_request *request);

/* Runs leading items of a put or a delete, at least one unless it stops, and counts them. */
enum kvp_resp_stop kvp_resp_change(struct kvp_resp_session *session, struct kvp_block_batch *batch,
				   uint32_t *nr_done);

/* What HELLO and INFO tell the clients that choose their commands by it. */
#define KVP_RESP_REDIS_VERSION "7.0.0"

static inline struct kvp_block_batch kvp_resp_batch(const struct kvp_resp_session *session,
						    enum kvp_block_op op,
						    struct kvp_block_item *items, uint32_t nr_items)
{
	return (struct kvp_block_batch)KVP_INIT(kvp_block_batch, .op = op,
						.space = session->home->space, .items = items,
						.nr_items = nr_items);
}

static inline struct kvp_block_item kvp_resp_item(struct kvp_bytes key)
{
	return (struct kvp_block_item)KVP_INIT(kvp_block_item, .key = kvp_resp_record_name(&key));
}

/* A record from a time of a larger quota, which no buffer could pass on, counts as absent. */
static inline bool kvp_resp_is_servable(const struct kvp_resp_session *session,
					uint64_t record_bytes)
{
	return record_bytes <= session->rules.max_value_bytes + KVP_RESP_MAX_TRAILER_BYTES;
}

/* A key takes about as long as a copy of this many bytes. */
#define KVP_RESP_KEY_WORK_BYTES 2048

#endif
