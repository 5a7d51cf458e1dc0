/* verbs.h - the commands that are known, and the shape of their arguments. */
#ifndef KVP_DAEMON_RESP_VERBS_H
#define KVP_DAEMON_RESP_VERBS_H

#include <stdbool.h>

#include "pager/kvpager.h"

/* The busiest come first. */
enum kvp_resp_verb {
	KVP_RESP_GET,
	KVP_RESP_SET,
	KVP_RESP_EXISTS,
	KVP_RESP_DEL,
	KVP_RESP_MGET,
	KVP_RESP_MSET,
	KVP_RESP_SETEX,
	KVP_RESP_PSETEX,
	KVP_RESP_UNLINK,
	KVP_RESP_STRLEN,
	KVP_RESP_TTL,
	KVP_RESP_PTTL,
	KVP_RESP_TYPE,
	KVP_RESP_PING,
	KVP_RESP_MULTI,
	KVP_RESP_EXEC,
	KVP_RESP_DISCARD,
	KVP_RESP_ECHO,
	KVP_RESP_INFO,
	KVP_RESP_AUTH,
	KVP_RESP_HELLO,
	KVP_RESP_CLIENT,
	KVP_RESP_SELECT,
	KVP_RESP_COMMAND,
	KVP_RESP_CONFIG,
	KVP_RESP_QUIT,
	KVP_RESP_SAVE,
	KVP_RESP_FLUSHALL,
	KVP_RESP_FLUSHDB,
	KVP_RESP_NR_VERBS,
};

/* Arguments count from the command's name, which is 0. */
struct kvp_resp_syntax {
	const char *name;
	int8_t arity; /* negative: at least so many */
	int8_t last_key; /* the first is 1. 0: it has none. -1: they go on to the end */
	uint8_t value; /* the argument that is a value, or 0. If keys go on, every other one is */
	bool is_open; /* to a peer that has not logged in */
};

extern const struct kvp_resp_syntax kvp_resp_syntax[KVP_RESP_NR_VERBS];

/* Whether @arg is @word, which is in lower case, in any case. */
bool kvp_resp_is_word(const struct kvp_bytes *arg, const char *word);

/* KVP_RESP_NR_VERBS if there is none. */
enum kvp_resp_verb kvp_resp_verb_find(const struct kvp_bytes *name);

bool kvp_resp_verb_takes(enum kvp_resp_verb verb, uint32_t nr_args);
bool kvp_resp_arg_is_value(enum kvp_resp_verb verb, uint32_t index);

#endif
