/* verbs.c - the table of commands. */
#include "daemon/resp/verbs.h"

const struct kvp_resp_syntax kvp_resp_syntax[KVP_RESP_NR_VERBS] = {
	[KVP_RESP_GET] = { "get", 2, .last_key = 1 },
	[KVP_RESP_SET] = { "set", -3, .last_key = 1, .value = 2 },
	[KVP_RESP_EXISTS] = { "exists", -2, .last_key = -1 },
	[KVP_RESP_DEL] = { "del", -2, .last_key = -1 },
	[KVP_RESP_MGET] = { "mget", -2, .last_key = -1 },
	[KVP_RESP_MSET] = { "mset", -3, .last_key = -1, .value = 2 },
	[KVP_RESP_SETEX] = { "setex", 4, .last_key = 1, .value = 3 },
	[KVP_RESP_PSETEX] = { "psetex", 4, .last_key = 1, .value = 3 },
	[KVP_RESP_UNLINK] = { "unlink", -2, .last_key = -1 },
	[KVP_RESP_STRLEN] = { "strlen", 2, .last_key = 1 },
	[KVP_RESP_TTL] = { "ttl", 2, .last_key = 1 },
	[KVP_RESP_PTTL] = { "pttl", 2, .last_key = 1 },
	[KVP_RESP_TYPE] = { "type", 2, .last_key = 1 },
	[KVP_RESP_PING] = { "ping", .arity = -1 },
	[KVP_RESP_MULTI] = { "multi", .arity = 1 },
	[KVP_RESP_EXEC] = { "exec", .arity = 1 },
	[KVP_RESP_DISCARD] = { "discard", .arity = 1 },
	[KVP_RESP_ECHO] = { "echo", .arity = 2 },
	[KVP_RESP_INFO] = { "info", .arity = -1 },
	[KVP_RESP_AUTH] = { "auth", -2, .is_open = true },
	[KVP_RESP_HELLO] = { "hello", -1, .is_open = true },
	[KVP_RESP_CLIENT] = { "client", .arity = -2 },
	[KVP_RESP_SELECT] = { "select", .arity = 2 },
	[KVP_RESP_COMMAND] = { "command", .arity = -1 },
	[KVP_RESP_CONFIG] = { "config", .arity = -2 },
	[KVP_RESP_QUIT] = { "quit", -1, .is_open = true },
	[KVP_RESP_SAVE] = { "save", .arity = 1 },
	[KVP_RESP_FLUSHALL] = { "flushall", .arity = -1 },
	[KVP_RESP_FLUSHDB] = { "flushdb", .arity = -1 },
};

bool kvp_resp_is_word(const struct kvp_bytes *arg, const char *word)
{
	const char *text = arg->data;

	for (uint64_t i = 0; i < arg->len_bytes; i++)
		if (!word[i] ||
		    word[i] != (text[i] >= 'A' && text[i] <= 'Z' ? text[i] | 0x20 : text[i]))
			return false;
	return !word[arg->len_bytes];
}

enum kvp_resp_verb kvp_resp_verb_find(const struct kvp_bytes *name)
{
	enum kvp_resp_verb verb = 0;

	while (verb < KVP_RESP_NR_VERBS && !kvp_resp_is_word(name, kvp_resp_syntax[verb].name))
		verb++;
	return verb;
}

bool kvp_resp_verb_takes(enum kvp_resp_verb verb, uint32_t nr_args)
{
	const struct kvp_resp_syntax *syntax = &kvp_resp_syntax[verb];

	return syntax->arity < 0 ? nr_args >= (uint32_t)-syntax->arity :
				   nr_args == (uint32_t)syntax->arity;
}

bool kvp_resp_arg_is_value(enum kvp_resp_verb verb, uint32_t index)
{
	const struct kvp_resp_syntax *syntax = &kvp_resp_syntax[verb];

	return syntax->value && (syntax->last_key < 0 ? index % 2 == 0 : index == syntax->value);
}
