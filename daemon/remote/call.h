/* call.h - one command, and what came of it. */
#ifndef KVP_DAEMON_REMOTE_CALL_H
#define KVP_DAEMON_REMOTE_CALL_H

#include <hiredis/hiredis.h>
#include <stdbool.h>

#include "daemon/remote/format.h"

/* Values are read in pieces, so no string on a server can make hiredis buffer more. */
#define KVP_PIECE_BYTES (64u << 10)

enum kvp_outcome {
	KVP_CALL_PENDING,
	KVP_CALL_DONE,
	KVP_CALL_WRONG_TYPE,
	KVP_CALL_FAILED, /* refused, or not answered */
};

struct kvp_call {
	char text[160]; /* all but the payload */
	uint32_t text_bytes;
	uint32_t sink_bytes;
	const void *payload;
	uint64_t payload_bytes;
	void *sink; /* for a string */
	uint16_t slot;
	int16_t node; /* KVP_NO_NODE: the slot's */
	bool is_asking;
	bool is_check; /* goes to a node that is down too, and keeps its reply */
	struct kvp_call *next; /* on its line */

	enum kvp_outcome outcome;
	uint64_t result; /* an integer, or the length of a string */
	redisReply *reply; /* a check's, errors included, for its caller to free */
};

/* @verb with the key alone. */
void kvp_call_on_key(struct kvp_call *call, const char *verb, const struct kvp_server_key *key);

/* Up to @len_bytes, which is at most a piece. An absent key gives none. */
void kvp_call_read(struct kvp_call *call, const struct kvp_server_key *key, uint64_t offset_bytes,
		   void *sink, uint32_t len_bytes);

/* @verb is SET or SETNX. */
void kvp_call_write(struct kvp_call *call, const char *verb, const struct kvp_server_key *key,
		    const void *payload, uint64_t len_bytes);

void kvp_call_ping(struct kvp_call *call, int node);
void kvp_call_slots(struct kvp_call *call, int node);

#endif
