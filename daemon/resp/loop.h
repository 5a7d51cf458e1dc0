/* loop.h - the thread that serves one tenant's connections, or those that have none. */
#ifndef KVP_DAEMON_RESP_LOOP_H
#define KVP_DAEMON_RESP_LOOP_H

#include "daemon/resp/session.h"

struct kvp_resp_loop;

/* All but its session is its loop's. */
struct kvp_resp_conn {
	struct kvp_resp_loop *loop; /* NULL between loops */
	struct kvp_list link; /* its loop's connections */
	struct kvp_list queue_link; /* in an inbox, the crew's list, the line, or holding */
	struct event *readable, *writable, *again;
	enum kvp_resp_stop stop; /* of its latest turn */
	uint64_t still_ns; /* it has held buffers, and moved no byte */
	bool reads, writes; /* those events are pending */
	bool is_away; /* with the crew, whose alone the session and stop then are */
	struct kvp_resp_session session;
};

/* @route takes over a connection whose peer has another tenant now. */
int kvp_resp_loop_start(struct kvp_tenant *tenant, uint64_t stall_ns,
			void (*route)(struct kvp_server *, struct kvp_resp_conn *),
			struct kvp_server *server, struct kvp_resp_loop **out);

/* Any thread may call it, until the loop is destroyed. */
void kvp_resp_loop_post(struct kvp_resp_loop *loop, struct kvp_resp_conn *conn);

/* A connection may have buffers of another loop's, so each step is for all loops before the next.
 */
void kvp_resp_loop_stop(struct kvp_resp_loop *loop);
void kvp_resp_loop_empty(struct kvp_resp_loop *loop);
void kvp_resp_loop_destroy(struct kvp_resp_loop *loop);

#endif
