/* report.c - INFO, CONFIG and COMMAND. A peer learns only of its own tenant. */
#include <fnmatch.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

#include "base/error.h"
#include "daemon/resp/session.h"

/* These are matched against every name, so their number is bounded. */
#define MAX_NAMES 32

static bool has_word(const struct kvp_resp_request *request, const char *word)
{
	for (const char *at = request->args; at < request->end;) {
		struct kvp_bytes arg = kvp_resp_next_arg(&at);

		if (kvp_resp_is_word(&arg, word))
			return true;
	}
	return false;
}

struct info {
	const struct kvp_resp_request *request;
	bool has_all;
	size_t len_bytes;
	char text[2048];
};

__attribute__((format(printf, 3, 4))) static void add_section(struct info *info, const char *name,
							      const char *format, ...)
{
	size_t room_bytes = sizeof(info->text) - info->len_bytes;
	char lines[512];
	va_list args;

	if (!info->has_all && !has_word(info->request, name))
		return;
	va_start(args, format);
	vsnprintf(lines, sizeof(lines), format, args);
	va_end(args);
	info->len_bytes +=
		kvp_min(room_bytes - 1,
			snprintf(info->text + info->len_bytes, room_bytes, "%s# %c%s\r\n%s",
				 info->len_bytes ? "\r\n" : "", *name & ~0x20, name + 1, lines));
}

static void reply_info(struct kvp_resp_session *session, const struct kvp_resp_request *request)
{
	const struct kvp_tenant_counters *counters = &session->home->tenant->counters;
	uint64_t nr_misses = counters->failed_blocks[KVP_BLOCK_GET - 1];
	struct kvp_stats stats = { .size = sizeof(stats) };
	struct info info = { request, .has_all = !request->nr_args || has_word(request, "all") ||
						 has_word(request, "default") ||
						 has_word(request, "everything") };

	if (kvp_pager_stats(session->home->tenant->pager, &stats)) {
		kvp_resp_reply_error(session, "ERR %s", kvp_error_message());
		return;
	}
	add_section(&info, "server",
		    "redis_version:" KVP_RESP_REDIS_VERSION
		    "\r\nredis_mode:standalone\r\nkvpager_version:%s\r\n",
		    kvp_version());
	add_section(&info, "clients", "connected_clients:%u\r\n",
		    (uint32_t)session->home->nr_sessions);
	add_section(&info, "memory",
		    "used_memory:%" PRIu64 "\r\nmaxmemory:%" PRIu64
		    "\r\nmem_clients_normal:%" PRIu64 "\r\n",
		    stats.resident_bytes, stats.budget_bytes,
		    (uint64_t)session->home->pool.lent_bytes);
	add_section(&info, "persistence",
		    "loading:0\r\nstore_size_bytes:%" PRIu64 "\r\nstore_block_bytes:%" PRIu64
		    "\r\nstore_read_bytes:%" PRIu64 "\r\n",
		    stats.store_size_bytes, stats.store_block_bytes, stats.store_read_bytes);
	add_section(&info, "stats",
		    "keyspace_hits:%" PRIu64 "\r\nkeyspace_misses:%" PRIu64
		    "\r\nevicted_keys:%" PRIu64 "\r\n",
		    kvp_excess(counters->blocks[KVP_BLOCK_GET - 1], nr_misses), nr_misses,
		    session->home->has_store ? stats.store_evictions : stats.blocks_evicted);
	add_section(&info, "replication", "role:master\r\nconnected_slaves:0\r\n");
	add_section(&info, "cluster", "cluster_enabled:0\r\n");
	kvp_resp_reply_text(session, info.text);
}

static bool matches_any(const char *at, const char *end, const char *name)
{
	while (at < end) {
		struct kvp_bytes arg = kvp_resp_next_arg(&at);
		char pattern[64] = "";

		if (arg.len_bytes < sizeof(pattern) &&
		    !fnmatch(memcpy(pattern, arg.data, arg.len_bytes), name, FNM_CASEFOLD))
			return true;
	}
	return false;
}

static void reply_config(struct kvp_resp_session *session, const char *patterns, const char *end)
{
	char ram[24], value[24];
	const char *const settings[][2] = { { "appendonly", "no" }, { "databases", "1" },
					    { "maxmemory", ram },   { "proto-max-bulk-len", value },
					    { "save", "" },	    { "timeout", "0" } };
	uint32_t count = 0;

	snprintf(ram, sizeof(ram), "%" PRIu64, (uint64_t)session->home->tenant->ram_bytes);
	snprintf(value, sizeof(value), "%" PRIu64, session->rules.max_value_bytes);
	for (size_t i = 0; i < ARRAY_SIZE(settings); i++)
		count += matches_any(patterns, end, settings[i][0]);
	kvp_resp_reply_map(session, count);
	for (size_t i = 0; i < ARRAY_SIZE(settings); i++) {
		if (matches_any(patterns, end, settings[i][0])) {
			kvp_resp_reply_text(session, settings[i][0]);
			kvp_resp_reply_text(session, settings[i][1]);
		}
	}
}

/* Its name, arity, flags, keys, and four lists that we leave empty. */
static void describe(struct kvp_resp_session *session, enum kvp_resp_verb verb)
{
	const struct kvp_resp_syntax *syntax = &kvp_resp_syntax[verb];

	if (verb == KVP_RESP_NR_VERBS) {
		kvp_resp_reply_nil(session);
		return;
	}
	kvp_resp_reply_head(session, '*', 10);
	kvp_resp_reply_text(session, syntax->name);
	kvp_resp_reply_head(session, ':', syntax->arity);
	kvp_resp_reply_head(session, '*', 0);
	kvp_resp_reply_head(session, ':', syntax->last_key != 0);
	kvp_resp_reply_head(session, ':', syntax->last_key);
	kvp_resp_reply_head(session, ':', (syntax->last_key != 0) + (verb == KVP_RESP_MSET));
	for (int i = 0; i < 4; i++)
		kvp_resp_reply_head(session, '*', 0);
}

static void reply_commands(struct kvp_resp_session *session, const char *names, uint32_t nr_names)
{
	kvp_resp_reply_head(session, '*', nr_names ? nr_names : KVP_RESP_NR_VERBS);
	for (enum kvp_resp_verb verb = 0; !nr_names && verb < KVP_RESP_NR_VERBS; verb++)
		describe(session, verb);
	for (uint32_t i = 0; i < nr_names; i++) {
		struct kvp_bytes name = kvp_resp_next_arg(&names);

		describe(session, kvp_resp_verb_find(&name));
	}
}

void kvp_resp_report(struct kvp_resp_session *session, const struct kvp_resp_request *request)
{
	const char *at = request->args;
	const struct kvp_bytes sub =
		request->nr_args ? kvp_resp_next_arg(&at) : (struct kvp_bytes){ "info", 4 };
	bool is_config = request->verb == KVP_RESP_CONFIG;

	if (request->nr_args > MAX_NAMES)
		kvp_resp_reply_error(session, "ERR '%s' takes up to %d arguments",
				     kvp_resp_syntax[request->verb].name, MAX_NAMES);
	else if (request->verb == KVP_RESP_INFO)
		reply_info(session, request);
	else if (is_config && kvp_resp_is_word(&sub, "get") && at < request->end)
		reply_config(session, at, request->end);
	else if (!is_config && kvp_resp_is_word(&sub, "info"))
		reply_commands(session, at, kvp_excess(request->nr_args, 1));
	else if (!is_config && kvp_resp_is_word(&sub, "count") && at == request->end)
		kvp_resp_reply_head(session, ':', KVP_RESP_NR_VERBS);
	else
		kvp_resp_reply_error(
			session,
			"ERR unknown subcommand '%s', or the wrong number of arguments for it; %s",
			kvp_resp_excerpt(&sub).text,
			is_config ? "CONFIG has only GET" : "COMMAND has COUNT and INFO");
}
