/*
 * line.h - one connection, which pipelines calls and never blocks.
 *
 * Between kvp_line_begin() and kvp_line_end() it has calls and a parser. Otherwise it is at
 * most a socket on which nothing is under way. Errors come with a message.
 */
#ifndef KVP_DAEMON_REMOTE_LINE_H
#define KVP_DAEMON_REMOTE_LINE_H

#include "daemon/remote/call.h"
#include "daemon/remote/nodes.h"

/* What a new connection says first: AUTH and SELECT, as far as the URL needs them. */
struct kvp_greeting {
	char text[2 * sizeof(struct kvp_credential) + 128];
	uint32_t text_bytes;
	bool has_login;
	bool has_database;
};

int kvp_greeting_init(struct kvp_greeting *greeting, const struct kvp_url *url);

struct kvp_line {
	int fd; /* -1 while it is closed */
	uint64_t serial; /* its target's */
	bool is_reused; /* so its server may simply have closed it for being idle */

	const struct kvp_greeting *greeting;
	uint32_t greeting_sent_bytes;
	uint32_t nr_greetings; /* replies to await before any call is sent */

	redisReader *parser;
	redisReplyObjectFunctions builders;
	const redisReplyObjectFunctions *own_builders; /* the parser's */
	struct kvp_call *first, *last; /* unanswered */
	struct kvp_call *unsent;
	uint64_t sent_bytes; /* of that */
	bool has_asked; /* the first call's ASKING is answered */
	bool is_oversized; /* an array was, which is why the parser failed */
	uint64_t unparsed_bytes; /* fed since the latest reply */
	uint64_t moved_bytes; /* either way */
};

/* Connects, unless it is connected to that target already. */
int kvp_line_begin(struct kvp_line *line, const struct kvp_target *target,
		   const struct kvp_greeting *greeting);
void kvp_line_add(struct kvp_line *line, struct kvp_call *call);

bool kvp_line_wants_to_send(const struct kvp_line *line);
int kvp_line_send(struct kvp_line *line);

/* Reads from the socket once, by way of @scratch, which has room for a piece. */
int kvp_line_receive(struct kvp_line *line, char *scratch);

/* The next call that has its reply, or NULL. A string is in its sink. The caller frees *@reply. */
int kvp_line_next(struct kvp_line *line, struct kvp_call **call, redisReply **reply);

/* Closes it too if calls are unanswered. */
void kvp_line_end(struct kvp_line *line);
void kvp_line_close(struct kvp_line *line);

#endif
