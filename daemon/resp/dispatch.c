/* dispatch.c - take commands from the input, and run each or queue it for EXEC. */
#include <errno.h>

#include "base/error.h"
#include "daemon/resp/session.h"

/* About half a millisecond, after which the loop's other peers have their turns. */
#define TURN_WORK_BYTES MIB
/* A full transaction still has room for its EXEC. */
#define EXEC_BYTES 32

static const char *current(const struct kvp_resp_session *session)
{
	return session->in.data + session->in.start + session->queued_bytes;
}

static uint64_t arrived_bytes(const struct kvp_resp_session *session)
{
	return kvp_resp_buffer_used(&session->in) - session->queued_bytes;
}

void kvp_resp_finish(struct kvp_resp_session *session, uint64_t len_bytes)
{
	if (session->phase == KVP_RESP_QUEUEING) {
		session->queued_bytes += len_bytes;
	} else {
		kvp_resp_buffer_consume(&session->in, len_bytes);
		kvp_resp_withdraw_promise(session);
		session->is_admitted = false;
	}
	session->scan = (struct kvp_resp_scan){ 0 };
	session->resume_bytes = session->tally = 0;
	session->is_dropped = session->has_begun = false;
	session->work_bytes += KVP_RESP_KEY_WORK_BYTES;
}

static void drop_queue(struct kvp_resp_session *session, enum kvp_resp_phase phase)
{
	kvp_resp_buffer_consume(&session->in, session->queued_bytes);
	session->queued_bytes = session->nr_queued = 0;
	session->phase = phase;
}

void kvp_resp_refuse(struct kvp_resp_session *session, const char *code)
{
	kvp_resp_reply_error(session, "%s %s", code, kvp_error_message());
	session->scan.is_refused = true;
	if (session->phase == KVP_RESP_QUEUEING)
		drop_queue(session, KVP_RESP_DOOMED);
}

static struct kvp_resp_request request_of(const struct kvp_resp_scan *scan, const char *bytes)
{
	return (struct kvp_resp_request){ scan->verb, scan->nr_args - 1,
					  bytes + scan->args_offset_bytes, bytes + scan->len_bytes,
					  .len_bytes = scan->len_bytes };
}

bool kvp_resp_look_ahead(const struct kvp_resp_session *session, struct kvp_resp_request *request)
{
	uint64_t before_bytes = request->len_bytes,
		 left_bytes = arrived_bytes(session) - before_bytes;
	const char *next = request->end;
	struct kvp_resp_scan scan = { 0 };

	if (request->is_inline || session->is_dropped || !left_bytes || *next != '*' ||
	    kvp_resp_scan(&scan, next, left_bytes, &session->rules) != KVP_RESP_WHOLE ||
	    scan.verb != request->verb)
		return false;
	*request = request_of(&scan, next);
	request->len_bytes += before_bytes;
	return true;
}

/* SAVE and the flushes, which wait for the disk. The remote tier has no records to drop. */
static void administer(struct kvp_resp_session *session, const struct kvp_resp_request *request)
{
	struct kvp_resp_home *home = session->home;
	const char *at = request->args;

	if (request->nr_args) {
		struct kvp_bytes mode = kvp_resp_next_arg(&at);

		if (at < request->end ||
		    !(kvp_resp_is_word(&mode, "sync") || kvp_resp_is_word(&mode, "async"))) {
			kvp_resp_reply_error(session, "ERR syntax error");
			return;
		}
	}
	if (request->verb == KVP_RESP_SAVE ? kvp_tenant_flush(home->tenant) :
					     kvp_namespace_invalidate(home->space))
		kvp_resp_reply_error(session, "ERR %s", kvp_error_message());
	else
		kvp_resp_reply_ok(session);
}

static enum kvp_resp_stop execute(struct kvp_resp_session *session,
				  const struct kvp_resp_request *request)
{
	switch (request->verb) {
	case KVP_RESP_GET:
		return kvp_resp_get(session, request);
	case KVP_RESP_MGET:
		return kvp_resp_mget(session, request);
	case KVP_RESP_SET:
	case KVP_RESP_SETEX:
	case KVP_RESP_PSETEX:
		return kvp_resp_set(session, request);
	case KVP_RESP_MSET:
		return kvp_resp_mset(session, request);
	case KVP_RESP_SAVE:
	case KVP_RESP_FLUSHALL:
	case KVP_RESP_FLUSHDB:
		if (!session->may_wait)
			return KVP_RESP_WANTS_WORKER;
		administer(session, request);
		break;
	case KVP_RESP_INFO:
	case KVP_RESP_COMMAND:
	case KVP_RESP_CONFIG:
		kvp_resp_report(session, request);
		break;
	default:
		if (kvp_resp_syntax[request->verb].last_key)
			return kvp_resp_inspect(session, request);
		kvp_resp_greet(session, request);
	}
	kvp_resp_finish(session, request->len_bytes);
	if (session->is_ending)
		return KVP_RESP_ENDS;
	return session->peer->tenant == session->home->tenant ? KVP_RESP_GO_ON : KVP_RESP_MOVES;
}

/* ---- Transactions ---- */

static void control(struct kvp_resp_session *session, const struct kvp_resp_request *request)
{
	enum kvp_resp_phase phase = session->phase;
	enum kvp_resp_verb verb = request->verb;

	if (phase == KVP_RESP_REPLAYING) {
		session->phase = verb == KVP_RESP_EXEC ? KVP_RESP_DIRECT : phase;
	} else if (verb == KVP_RESP_MULTI && phase == KVP_RESP_DIRECT) {
		kvp_resp_reply_ok(session);
		session->phase = KVP_RESP_QUEUEING;
	} else if (verb == KVP_RESP_MULTI) {
		kvp_resp_reply_error(session, "ERR MULTI calls can not be nested");
	} else if (phase == KVP_RESP_DIRECT) {
		kvp_resp_reply_error(session, "ERR %s without MULTI",
				     verb == KVP_RESP_EXEC ? "EXEC" : "DISCARD");
	} else if (verb == KVP_RESP_EXEC && phase == KVP_RESP_QUEUEING) {
		kvp_resp_reply_head(session, '*', session->nr_queued);
		session->queued_bytes = session->nr_queued = 0;
		session->phase = KVP_RESP_REPLAYING;
		kvp_resp_finish(session, 0);
		return;
	} else {
		if (verb == KVP_RESP_EXEC)
			kvp_resp_reply_error(
				session,
				"EXECABORT Transaction discarded because of previous errors.");
		else
			kvp_resp_reply_ok(session);
		drop_queue(session, KVP_RESP_DIRECT);
	}
	kvp_resp_finish(session, request->len_bytes);
}

static void enqueue(struct kvp_resp_session *session, const struct kvp_resp_request *request)
{
	if (kvp_resp_syntax[request->verb].is_open || request->verb == KVP_RESP_SAVE) {
		kvp_error_set("Command not allowed inside a transaction");
		kvp_resp_refuse(session, "ERR");
	} else if (session->queued_bytes > session->rules.max_command_bytes) {
		kvp_error_set("the transaction is longer than the limit of %s",
			      kvp_size_format(session->rules.max_command_bytes).text);
		kvp_resp_refuse(session, "ERR");
	} else {
		kvp_resp_reply_raw(session, "+QUEUED\r\n", 9);
		session->nr_queued++;
	}
	kvp_resp_finish(session, request->len_bytes);
}

static enum kvp_resp_stop take(struct kvp_resp_session *session,
			       const struct kvp_resp_request *request)
{
	enum kvp_resp_verb verb = request->verb;

	if (verb == KVP_RESP_MULTI || verb == KVP_RESP_EXEC || verb == KVP_RESP_DISCARD)
		control(session, request);
	else if (verb != KVP_RESP_QUIT &&
		 (session->phase == KVP_RESP_QUEUEING || session->phase == KVP_RESP_DOOMED))
		enqueue(session, request);
	else
		return execute(session, request);
	return KVP_RESP_GO_ON;
}

/* ---- Verdicts ---- */

/* If its credentials would do but for a limit, the peer hears of that. */
static enum kvp_resp_stop demand_login(struct kvp_resp_session *session)
{
	int err = kvp_peer_login(session->peer, NULL, NULL);

	if (!err) {
		session->scan = (struct kvp_resp_scan){ 0 };
		return KVP_RESP_MOVES;
	}
	if (err != -EUSERS)
		kvp_error_set("Authentication required.");
	kvp_resp_refuse(session, err == -EUSERS ? "ERR" : "NOAUTH");
	return KVP_RESP_GO_ON;
}

static enum kvp_resp_stop reject(struct kvp_resp_session *session, enum kvp_resp_verdict verdict,
				 enum kvp_resp_verb verb)
{
	/* Clients take any answer to EXEC for the end of the transaction. */
	bool aborts = verdict == KVP_RESP_UNFIT && verb == KVP_RESP_EXEC;

	if (verdict == KVP_RESP_NEEDS_LOGIN)
		return demand_login(session);
	if (verdict == KVP_RESP_MALFORMED) {
		kvp_resp_reply_error(session, "ERR Protocol error: %s", kvp_error_message());
		kvp_peer_blame(session->peer, KVP_OFFENCE_MALFORMED);
		return KVP_RESP_ENDS;
	}
	kvp_resp_refuse(session, aborts ? "EXECABORT" : "ERR");
	if (aborts)
		drop_queue(session, KVP_RESP_DIRECT);
	if (verdict != KVP_RESP_TOO_LARGE)
		return KVP_RESP_GO_ON;
	kvp_peer_blame(session->peer, KVP_OFFENCE_LIMIT);
	return session->home->tenant ? KVP_RESP_GO_ON : KVP_RESP_ENDS;
}

/* Not inlined, which keeps its large frame from the usual path. */
__attribute__((noinline)) static enum kvp_resp_stop run_inline(struct kvp_resp_session *session)
{
	char translated[KVP_RESP_TRANSLATED_BYTES];
	uint64_t line_bytes = 0, len_bytes;
	struct kvp_resp_scan scan = { 0 };
	enum kvp_resp_stop stop = KVP_RESP_GO_ON;
	enum kvp_resp_verdict verdict = kvp_resp_translate(current(session), arrived_bytes(session),
							   &line_bytes, translated, &len_bytes);

	if (verdict == KVP_RESP_PARTIAL)
		return KVP_RESP_WANTS_INPUT;
	if (verdict == KVP_RESP_WHOLE)
		verdict = kvp_resp_scan(&scan, translated, len_bytes, &session->rules);
	if (verdict == KVP_RESP_WHOLE) {
		struct kvp_resp_request request = request_of(&scan, translated);

		request.len_bytes = line_bytes;
		request.is_inline = true;
		return take(session, &request);
	}
	if (verdict != KVP_RESP_NOTHING)
		stop = reject(session, verdict, scan.verb);
	if (!stop)
		kvp_resp_finish(session, line_bytes);
	return stop;
}

static enum kvp_resp_stop run_array(struct kvp_resp_session *session)
{
	struct kvp_resp_scan *scan = &session->scan;
	struct kvp_resp_rules rules = session->rules;
	struct kvp_resp_request request;
	enum kvp_resp_verdict verdict;

	rules.max_command_bytes =
		kvp_max(kvp_excess(rules.max_command_bytes, session->queued_bytes), EXEC_BYTES);
	verdict = kvp_resp_scan(scan, current(session), arrived_bytes(session), &rules);
	switch (verdict) {
	case KVP_RESP_WHOLE:
		request = request_of(scan, current(session));
		return take(session, &request);
	case KVP_RESP_NOTHING:
		kvp_resp_finish(session, scan->len_bytes);
		return KVP_RESP_GO_ON;
	case KVP_RESP_PARTIAL:
		if (scan->is_refused) {
			kvp_resp_buffer_consume(&session->in, scan->len_bytes);
			scan->len_bytes = 0;
		}
		return KVP_RESP_WANTS_INPUT;
	default:
		return reject(session, verdict, scan->verb);
	}
}

static enum kvp_resp_stop run_next(struct kvp_resp_session *session)
{
	enum kvp_resp_stop stop;

	if (session->is_broken)
		return KVP_RESP_ENDS;
	if (!arrived_bytes(session) && !session->is_readable)
		return KVP_RESP_WANTS_INPUT;
	if (session->work_bytes >= TURN_WORK_BYTES)
		return KVP_RESP_YIELDS;
	if (!arrived_bytes(session))
		return KVP_RESP_WANTS_INPUT;
	/* Blank lines and nested MULTIs pass no other check. */
	if (session->queued_bytes >
	    session->rules.max_command_bytes + 2 * KVP_RESP_MAX_INLINE_BYTES)
		drop_queue(session, KVP_RESP_DOOMED);
	stop = kvp_resp_reserve(session, KVP_RESP_REPLY_BYTES);
	if (stop)
		return stop;
	return session->scan.nr_args || *current(session) == '*' ? run_array(session) :
								   run_inline(session);
}

enum kvp_resp_stop kvp_resp_run(struct kvp_resp_session *session)
{
	enum kvp_resp_stop stop;

	while (!(stop = run_next(session)))
		;
	return stop;
}
