/* greet.c - the commands about the connection itself, of which handshakes are made. */
#include <errno.h>

#include "base/error.h"
#include "daemon/resp/session.h"

/* Guessing passwords takes new connections, as it does for a peer that has no tenant. */
#define MAX_FAILED_LOGINS 8
#define MAX_ARGS 6

/* No command here has more. */
struct args {
	uint32_t count;
	struct kvp_bytes at[MAX_ARGS];
};

/* These two reply only if they fail. */
static bool log_in(struct kvp_resp_session *session, const struct kvp_bytes *user,
		   const struct kvp_bytes *password)
{
	int err = kvp_peer_login(session->peer, user, password);

	if (err) {
		kvp_resp_reply_error(session, "%s %s", err == -EACCES ? "WRONGPASS" : "ERR",
				     kvp_error_message());
		session->is_ending = ++session->nr_failed_logins >= MAX_FAILED_LOGINS;
	}
	return !err;
}

static bool check_name(struct kvp_resp_session *session, const struct kvp_bytes *name)
{
	const char *text = name->data;
	bool is_fit = name->len_bytes < sizeof(session->name);

	for (uint64_t i = 0; is_fit && i < name->len_bytes; i++)
		is_fit = text[i] > ' ' && text[i] <= '~';
	if (!is_fit)
		kvp_resp_reply_error(
			session,
			"ERR a client's name has up to %zu printable characters, and no spaces",
			sizeof(session->name) - 1);
	return is_fit;
}

static void set_name(struct kvp_resp_session *session, const struct kvp_bytes *name)
{
	*(char *)mempcpy(session->name, name->data, name->len_bytes) = 0;
}

static void introduce(struct kvp_resp_session *session)
{
	static const char *const texts[] = { "server",	"kvpager",
					     "version", KVP_RESP_REDIS_VERSION,
					     "mode",	"standalone",
					     "role",	"master" };

	kvp_resp_reply_map(session, ARRAY_SIZE(texts) / 2 + 3);
	for (size_t i = 0; i < ARRAY_SIZE(texts); i++)
		kvp_resp_reply_text(session, texts[i]);
	kvp_resp_reply_text(session, "proto");
	kvp_resp_reply_head(session, ':', 2 + session->speaks_resp3);
	kvp_resp_reply_text(session, "id");
	kvp_resp_reply_head(session, ':', session->id);
	kvp_resp_reply_text(session, "modules");
	kvp_resp_reply_head(session, '*', 0);
}

static void hello(struct kvp_resp_session *session, const struct args *args)
{
	const struct kvp_bytes *user = NULL, *name = NULL;
	int64_t version = 2 + session->speaks_resp3;

	if (args->count && !kvp_resp_integer(args->at, &version)) {
		kvp_resp_reply_error(session, "ERR the protocol version is not an integer");
		return;
	}
	if (version < 2 || version > 3) {
		kvp_resp_reply_error(session, "NOPROTO unsupported protocol version");
		return;
	}
	for (uint32_t i = 1; i < args->count; i += 2) {
		if (kvp_resp_is_word(&args->at[i], "auth") && i + 2 < args->count) {
			user = &args->at[++i];
		} else if (kvp_resp_is_word(&args->at[i], "setname") && i + 1 < args->count) {
			name = &args->at[i + 1];
		} else {
			kvp_resp_reply_error(session, "ERR syntax error in HELLO's option '%s'",
					     kvp_resp_excerpt(&args->at[i]).text);
			return;
		}
	}
	if ((name && !check_name(session, name)) || (user && !log_in(session, user, user + 1)))
		return;
	if (!session->peer->tenant) {
		kvp_resp_reply_error(
			session,
			"NOAUTH log in first, or add AUTH and a user and password to HELLO");
		return;
	}
	if (name)
		set_name(session, name);
	session->speaks_resp3 = version == 3;
	introduce(session);
}

static bool is_call(const struct args *args, const char *subcommand, uint32_t count)
{
	return args->count == count && kvp_resp_is_word(args->at, subcommand);
}

static void client(struct kvp_resp_session *session, const struct args *args)
{
	if (is_call(args, "setname", 2)) {
		if (!check_name(session, &args->at[1]))
			return;
		set_name(session, &args->at[1]);
		kvp_resp_reply_ok(session);
	} else if (is_call(args, "getname", 1)) {
		if (*session->name)
			kvp_resp_reply_text(session, session->name);
		else
			kvp_resp_reply_nil(session);
	} else if (is_call(args, "id", 1)) {
		kvp_resp_reply_head(session, ':', session->id);
	} else if (is_call(args, "setinfo", 3)) {
		kvp_resp_reply_ok(session);
	} else {
		kvp_resp_reply_error(
			session,
			"ERR unknown subcommand '%s', or the wrong number of arguments for it; "
			"CLIENT has ID, GETNAME, SETNAME and SETINFO",
			kvp_resp_excerpt(args->at).text);
	}
}

static void select_database(struct kvp_resp_session *session, const struct kvp_bytes *arg)
{
	int64_t index;

	if (!kvp_resp_integer(arg, &index))
		kvp_resp_reply_error(session, "ERR value is not an integer or out of range");
	else if (index)
		kvp_resp_reply_error(session, "ERR DB index is out of range");
	else
		kvp_resp_reply_ok(session);
}

static uint32_t most_args(enum kvp_resp_verb verb)
{
	return verb == KVP_RESP_PING ? 1 : verb == KVP_RESP_AUTH ? 2 : MAX_ARGS;
}

void kvp_resp_greet(struct kvp_resp_session *session, const struct kvp_resp_request *request)
{
	struct args args = { .count = request->nr_args };
	enum kvp_resp_verb verb = request->verb;
	const char *at = request->args;

	if (args.count > most_args(verb)) {
		kvp_resp_reply_error(session, "ERR wrong number of arguments for '%s' command",
				     kvp_resp_syntax[verb].name);
		return;
	}
	for (uint32_t i = 0; i < args.count; i++)
		args.at[i] = kvp_resp_next_arg(&at);
	if (verb == KVP_RESP_PING && !args.count) {
		kvp_resp_reply_raw(session, "+PONG\r\n", 7);
	} else if (verb == KVP_RESP_PING || verb == KVP_RESP_ECHO) {
		kvp_resp_reply_bytes(session, args.at);
	} else if (verb == KVP_RESP_HELLO) {
		hello(session, &args);
	} else if (verb == KVP_RESP_CLIENT) {
		client(session, &args);
	} else if (verb == KVP_RESP_SELECT) {
		select_database(session, args.at);
	} else if (verb == KVP_RESP_QUIT) {
		kvp_resp_reply_ok(session);
		session->is_ending = true;
	} else if (log_in(session, args.count == 2 ? args.at : NULL, &args.at[args.count == 2])) {
		kvp_resp_reply_ok(session);
	}
}
