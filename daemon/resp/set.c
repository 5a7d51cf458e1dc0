/* set.c - SET and its relatives. A value that the cache declines is acknowledged all the same. */
#include "base/error.h"
#include "daemon/resp/session.h"
#include "pager/values/hurry.h"

#define MAX_PAIRS 64

struct pair {
	struct kvp_bytes key, value;
	uint64_t deadline_ms;
};

/* Pairs that take one batch. */
struct puts {
	uint32_t count;
	uint64_t len_bytes;
	enum {
		RECORDS,
		NOTED_RECORD,
		DELETE
	} kind; /* only the first comes in numbers */
	uint64_t ends[MAX_PAIRS]; /* the caller's */
	struct kvp_block_item items[MAX_PAIRS];
	struct kvp_segment segments[MAX_PAIRS][2];
	uint8_t trailers[MAX_PAIRS][KVP_RESP_MAX_TRAILER_BYTES];
};

enum kvp_resp_stop kvp_resp_change(struct kvp_resp_session *session, struct kvp_block_batch *batch,
				   uint32_t *nr_done)
{
	uint64_t began_ns = kvp_now_ns();

	if (session->may_wait) {
		/* After an error the earlier values are still there, so it cannot be acknowledged.
		 */
		*nr_done = kvp_tenant_run(session->home->tenant, batch) ? 0 : batch->nr_items;
		return *nr_done ? KVP_RESP_GO_ON : kvp_resp_give_up(session);
	}
	*nr_done = kvp_blocks_hurry(batch);
	kvp_tenant_count(session->home->tenant, batch, *nr_done, KVP_CACHE_RAM, began_ns);
	return *nr_done ? KVP_RESP_GO_ON : KVP_RESP_WANTS_WORKER;
}

/* Returns whether it was added, and another may be. */
static bool add_pair(const struct kvp_resp_session *session, struct puts *puts,
		     const struct pair *pair, uint64_t end)
{
	uint32_t i = puts->count;
	uint32_t trailer_bytes =
		kvp_resp_trailer_write(puts->trailers[i], pair->value.len_bytes, pair->deadline_ms);
	bool deletes = session->is_dropped ||
		       (pair->deadline_ms && pair->deadline_ms <= kvp_resp_wall_ms());
	bool is_noted = session->home->has_store &&
			kvp_resp_is_noted(pair->value.len_bytes + trailer_bytes);

	if (i && (deletes || is_noted))
		return false;
	puts->kind = deletes ? DELETE : is_noted ? NOTED_RECORD : RECORDS;
	puts->segments[i][0] =
		(struct kvp_segment){ (void *)pair->value.data, pair->value.len_bytes };
	puts->segments[i][1] = (struct kvp_segment){ puts->trailers[i], trailer_bytes };
	puts->items[i] = kvp_resp_item(pair->key);
	puts->items[i].segments = puts->segments[i];
	puts->items[i].nr_segments = 2;
	puts->ends[i] = end;
	puts->len_bytes += pair->value.len_bytes;
	return ++puts->count < MAX_PAIRS && puts->kind == RECORDS && puts->len_bytes < MIB;
}

/* In this order, a note that is there is its record's, wherever a crash cuts in. */
static enum kvp_resp_stop put_noted(struct kvp_resp_session *session, struct kvp_block_batch *batch,
				    uint32_t *nr_done)
{
	const struct kvp_segment *trailer = &batch->items->segments[1];
	const struct kvp_segment footer = { (char *)trailer->data + trailer->len_bytes -
						    KVP_RESP_FOOTER_BYTES,
					    KVP_RESP_FOOTER_BYTES };
	char name[KVP_MAX_KEY_BYTES];
	struct kvp_block_item item =
		KVP_INIT(kvp_block_item, .key = kvp_resp_note_name(&batch->items->key, name),
			 .segments = &footer, .nr_segments = 1);
	struct kvp_block_batch note = kvp_resp_batch(session, KVP_BLOCK_DELETE, &item, 1);
	enum kvp_resp_stop stop;

	pthread_mutex_lock(&session->home->noting);
	stop = kvp_blocks_run(&note) ? kvp_resp_give_up(session) :
				       kvp_resp_change(session, batch, nr_done);
	note.op = KVP_BLOCK_PUT;
	if (!stop && kvp_blocks_run(&note))
		stop = kvp_resp_give_up(session);
	pthread_mutex_unlock(&session->home->noting);
	return stop;
}

static enum kvp_resp_stop run_puts(struct kvp_resp_session *session, struct puts *puts,
				   uint32_t *nr_done)
{
	struct kvp_block_batch batch =
		kvp_resp_batch(session, puts->kind == DELETE ? KVP_BLOCK_DELETE : KVP_BLOCK_PUT,
			       puts->items, puts->count);

	if (!session->may_wait &&
	    (puts->kind == NOTED_RECORD || puts->len_bytes > KVP_RESP_LOOP_COPY_BYTES))
		return KVP_RESP_WANTS_WORKER;
	session->work_bytes += puts->len_bytes + puts->count * KVP_RESP_KEY_WORK_BYTES;
	return puts->kind == NOTED_RECORD ? put_noted(session, &batch, nr_done) :
					    kvp_resp_change(session, &batch, nr_done);
}

/* ---- Arguments. Each returns false with this thread's error message set ---- */

struct expiry {
	const char *option;
	int64_t unit_ms;
	bool is_relative;
};

static const struct expiry expiries[] = {
	{ "ex", 1000, true }, { "px", 1, true }, { "exat", 1000, false }, { "pxat", 1, false }
};

static bool parse_deadline(const struct kvp_bytes *arg, const struct expiry *expiry,
			   enum kvp_resp_verb verb, uint64_t *deadline_ms)
{
	int64_t number;

	if (!kvp_resp_integer(arg, &number))
		return kvp_fail(false, "value is not an integer or out of range");
	if (number <= 0 || __builtin_mul_overflow(number, expiry->unit_ms, &number) ||
	    __builtin_add_overflow(number, expiry->is_relative ? (int64_t)kvp_resp_wall_ms() : 0,
				   &number))
		return kvp_fail(false, "invalid expire time in '%s' command",
				kvp_resp_syntax[verb].name);
	*deadline_ms = number;
	return true;
}

static bool parse_options(const char *at, const char *end, uint64_t *deadline_ms)
{
	static const char *const conditions[] = { "nx", "xx", "get", "keepttl", "ifeq" };
	const struct expiry *expiry = NULL;
	struct kvp_bytes amount;

	while (at < end) {
		struct kvp_bytes option = kvp_resp_next_arg(&at);
		const struct expiry *named = NULL;

		for (size_t i = 0; i < ARRAY_SIZE(conditions); i++)
			if (kvp_resp_is_word(&option, conditions[i]))
				return kvp_fail(false,
						"SET's option %s is not supported, since the "
						"earlier value may have been evicted",
						kvp_resp_excerpt(&option).text);
		for (size_t i = 0; i < ARRAY_SIZE(expiries); i++)
			named = kvp_resp_is_word(&option, expiries[i].option) ? &expiries[i] :
										named;
		if (!named || (expiry && expiry != named) || at == end)
			return kvp_fail(false, "syntax error");
		expiry = named;
		amount = kvp_resp_next_arg(&at);
	}
	return !expiry || parse_deadline(&amount, expiry, KVP_RESP_SET, deadline_ms);
}

static bool parse_set(const struct kvp_resp_request *request, struct pair *pair)
{
	const char *at = request->args;
	struct kvp_bytes amount;

	*pair = (struct pair){ .key = kvp_resp_next_arg(&at) };
	if (request->verb == KVP_RESP_SET) {
		pair->value = kvp_resp_next_arg(&at);
		return parse_options(at, request->end, &pair->deadline_ms);
	}
	amount = kvp_resp_next_arg(&at);
	pair->value = kvp_resp_next_arg(&at);
	return parse_deadline(&amount, &expiries[request->verb == KVP_RESP_PSETEX], request->verb,
			      &pair->deadline_ms);
}

enum kvp_resp_stop kvp_resp_set(struct kvp_resp_session *session,
				const struct kvp_resp_request *request)
{
	struct kvp_resp_request next = *request;
	enum kvp_resp_stop stop;
	uint32_t nr_done = 0;
	struct pair pair;
	struct puts puts;

	if (!parse_set(request, &pair)) {
		kvp_resp_reply_error(session, "ERR %s", kvp_error_message());
		kvp_resp_finish(session, request->len_bytes);
		return KVP_RESP_GO_ON;
	}
	puts.count = puts.len_bytes = 0;
	while (add_pair(session, &puts, &pair, next.len_bytes) &&
	       kvp_resp_look_ahead(session, &next) && parse_set(&next, &pair))
		;
	stop = run_puts(session, &puts, &nr_done);
	if (stop)
		return stop;
	for (uint32_t i = 0; i < nr_done; i++)
		kvp_resp_reply_ok(session);
	kvp_resp_finish(session, puts.ends[nr_done - 1]);
	return KVP_RESP_GO_ON;
}

enum kvp_resp_stop kvp_resp_mset(struct kvp_resp_session *session,
				 const struct kvp_resp_request *request)
{
	const char *at = request->args + session->resume_bytes;
	struct pair pair = { 0 };
	enum kvp_resp_stop stop;
	uint32_t nr_done = 0;
	struct puts puts;

	/* Only now, so that it does not doom a transaction. */
	if (request->nr_args % 2) {
		kvp_resp_reply_error(session, "ERR wrong number of arguments for 'mset' command");
		kvp_resp_finish(session, request->len_bytes);
		return KVP_RESP_GO_ON;
	}
	puts.count = puts.len_bytes = 0;
	do {
		pair.key = kvp_resp_next_arg(&at);
		pair.value = kvp_resp_next_arg(&at);
	} while (add_pair(session, &puts, &pair, at - request->args) && at < request->end);
	stop = run_puts(session, &puts, &nr_done);
	if (stop)
		return stop;
	session->resume_bytes = puts.ends[nr_done - 1];
	if (request->args + session->resume_bytes == request->end) {
		kvp_resp_reply_ok(session);
		kvp_resp_finish(session, request->len_bytes);
	}
	return KVP_RESP_GO_ON;
}
