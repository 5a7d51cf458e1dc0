/*
 * connection.h - one connection of a client, from its hello to its end.
 *
 * One thread uses it at a time. After any error it is fit only to be closed. -ETIMEDOUT means
 * that the daemon was silent, and -EPIPE that it has gone. Messages call the daemon "it".
 */
#ifndef KVP_PAGER_CLIENT_CONNECTION_H
#define KVP_PAGER_CLIENT_CONNECTION_H

#include "base/list.h"
#include "pager/client/address.h"
#include "pager/client/link.h"

/* For a request that may keep a daemon busy for as long as it says that it is. */
#define KVP_ENDLESS_PATIENCE (UINT64_MAX / 4)

struct kvp_connection {
	const struct kvp_address *address;
	struct kvp_list pool_link;
	uint64_t epoch;
	enum kvp_wire_role role;
	struct kvp_wire_welcome welcome;
	bool was_refused; /* the error is the daemon's own */

	struct kvp_wire_board *board;
	char *window;
	uint64_t window_bytes;
	uint64_t nr_notes; /* that we are done with */
	uint64_t filled_bytes; /* of the values among them */

	/* Of the request under way. */
	uint64_t patience_ns; /* with a daemon that sends pulses, but nothing else */
	uint64_t heard_ns;
	uint64_t moved_ns;
	bool is_overdue;
	bool is_sent; /* whole */

	struct kvp_link link;
};

/* Connects and says hello. It waits only for room in the backlog, and only with @may_wait. */
int kvp_connection_dial(const struct kvp_address *address, enum kvp_wire_role role, uint64_t epoch,
			bool may_wait, struct kvp_connection **out);

/* Takes the welcome. Without @may_wait, -EAGAIN says that it may yet come. */
int kvp_connection_greet(struct kvp_connection *connection, bool may_wait);

void kvp_connection_close(struct kvp_connection *connection);

/* Starts the clocks of a request. */
void kvp_connection_begin(struct kvp_connection *connection, uint64_t patience_ns);

/* Restarts them: the request has come closer to its end. */
static inline void kvp_connection_moved(struct kvp_connection *connection)
{
	connection->moved_ns = 0;
}

/* Sends all of @parts, and uses them up. */
int kvp_connection_send(struct kvp_connection *connection, struct iovec *parts, int nr_parts);

/* Waits for a change on the board. Returns 1 if a message has begun to arrive instead. */
int kvp_connection_wait(struct kvp_connection *connection);

/*
 * Reads a reply. Its status is not this call's, but its text becomes the thread's error message
 * if that is not 0. Otherwise *@text, which is optional, gets it, and the caller frees that.
 */
int kvp_connection_read_reply(struct kvp_connection *connection, struct kvp_wire_reply *reply,
			      char **text);

/* Sends one message, and reads the reply to it. */
int kvp_connection_ask(struct kvp_connection *connection, enum kvp_wire_type type,
		       const struct kvp_bytes *body, struct kvp_wire_reply *reply, char **text);

#endif
