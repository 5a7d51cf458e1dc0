/* slots.h - read what a cluster says about its slots. Pure functions. */
#ifndef KVP_DAEMON_REMOTE_SLOTS_H
#define KVP_DAEMON_REMOTE_SLOTS_H

#include <hiredis/hiredis.h>

#include "daemon/remote/url.h"

#define KVP_NR_SLOTS 16384

/* Of the keys that have @tag between braces. */
uint16_t kvp_slot_of_tag(const char *tag);

/*
 * Both parsers return false for what is malformed or names no known endpoint.
 * An empty host stands for that of the node that answered.
 */

struct kvp_redirect {
	struct kvp_node_name to;
	uint16_t slot;
	bool is_final; /* MOVED rather than ASK */
};

bool kvp_redirect_parse(const char *error, struct kvp_redirect *out);

struct kvp_slot_range {
	struct kvp_node_name primary;
	uint16_t first, last;
};

/* One element of the reply to CLUSTER SLOTS. */
bool kvp_slot_range_parse(const redisReply *reply, struct kvp_slot_range *out);

/* Whether the first word of @error is @code. */
bool kvp_error_is(const char *error, const char *code);

#endif
