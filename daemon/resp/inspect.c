/* inspect.c - the commands that need to know of a key, but not its value. */
#include <assert.h>
#include <errno.h>

#include "daemon/resp/session.h"
#include "pager/values/hurry.h"

/* How long a value that EXISTS has reported is the last to be evicted. */
#define SPARE_SECONDS 10

static_assert(KVP_GLANCE_TAIL_BYTES == KVP_RESP_FOOTER_BYTES, "a glance shows the footer");

static bool read_note(struct kvp_resp_session *session, const struct kvp_bytes *record_name,
		      struct kvp_glance *glance)
{
	const struct kvp_segment footer = { glance->tail, sizeof(glance->tail) };
	char name[KVP_MAX_KEY_BYTES];
	struct kvp_block_item item =
		KVP_INIT(kvp_block_item, .key = kvp_resp_note_name(record_name, name),
			 .segments = &footer, .nr_segments = 1);
	struct kvp_block_batch batch = kvp_resp_batch(session, KVP_BLOCK_GET, &item, 1);

	return !kvp_blocks_run(&batch) && !item.status && item.value_bytes == footer.len_bytes;
}

/* It is read into the output's room, and stays in RAM if there is room there. */
static enum kvp_resp_stop read_record(struct kvp_resp_session *session,
				      const struct kvp_bytes *name, struct kvp_glance *glance)
{
	struct kvp_segment room;
	struct kvp_block_item item =
		KVP_INIT(kvp_block_item, .key = *name, .segments = &room, .nr_segments = 1);
	struct kvp_block_batch batch = kvp_resp_batch(session, KVP_BLOCK_GET, &item, 1);

	do {
		enum kvp_resp_stop stop = kvp_resp_reserve(session, glance->value_bytes);

		if (stop)
			return stop;
		room = (struct kvp_segment){ session->out.data + session->out.end,
					     glance->value_bytes };
		if (kvp_blocks_run(&batch))
			return kvp_resp_give_up(session);
		glance->value_bytes = item.value_bytes;
	} while (item.status == -ERANGE && kvp_resp_is_servable(session, item.value_bytes));
	if (item.status)
		glance->value_bytes = 0;
	if (kvp_resp_has_footer(glance->value_bytes))
		memcpy(glance->tail, (char *)room.data + item.value_bytes - sizeof(glance->tail),
		       sizeof(glance->tail));
	return KVP_RESP_GO_ON;
}

static enum kvp_resp_stop find(struct kvp_resp_session *session, struct kvp_block_item *item,
			       uint16_t spare_seconds, struct kvp_resp_facts *facts)
{
	struct kvp_block_batch probe = kvp_resp_batch(session, KVP_BLOCK_PROBE, item, 1);
	enum kvp_cache_tier tier = KVP_CACHE_RAM;
	uint64_t began_ns = kvp_now_ns();
	struct kvp_glance glance, again;
	bool must_read;

	kvp_value_glance(probe.space, &item->key, spare_seconds, &glance);
	if (!kvp_resp_is_servable(session, glance.value_bytes))
		glance.value_bytes = 0;
	/* Some clients hang at a nil after EXISTS, and only a read tells that a record is intact.
	 */
	must_read = spare_seconds && glance.value_bytes && !glance.is_in_ram;
	if (must_read || (kvp_resp_has_footer(glance.value_bytes) && !glance.has_tail)) {
		if (!session->may_wait)
			return KVP_RESP_WANTS_WORKER;
		if (must_read || !kvp_resp_is_noted(glance.value_bytes) ||
		    !read_note(session, &item->key, &glance)) {
			enum kvp_resp_stop stop = read_record(session, &item->key, &glance);

			if (stop)
				return stop;
			/* It may be in RAM now. */
			kvp_value_glance(probe.space, &item->key, spare_seconds, &again);
		}
		tier = KVP_CACHE_DISK;
	}
	*facts = kvp_resp_record_facts(glance.value_bytes, glance.tail);
	item->status = facts->exists ? 0 : -ENOENT;
	if (spare_seconds)
		kvp_tenant_count(session->home->tenant, &probe, 1, tier, began_ns);
	return KVP_RESP_GO_ON;
}

static int64_t time_left(const struct kvp_resp_facts *facts, uint64_t unit_ms)
{
	if (!facts->deadline_ms)
		return facts->exists ? -1 : -2;
	return (kvp_excess(facts->deadline_ms, kvp_resp_wall_ms()) + unit_ms / 2) / unit_ms;
}

static void answer(struct kvp_resp_session *session, enum kvp_resp_verb verb,
		   const struct kvp_resp_facts *last)
{
	const char *type = last->exists ? "+string\r\n" : "+none\r\n";

	if (verb == KVP_RESP_TYPE)
		kvp_resp_reply_raw(session, type, strlen(type));
	else if (verb == KVP_RESP_STRLEN)
		kvp_resp_reply_head(session, ':', last->len_bytes);
	else if (verb == KVP_RESP_TTL || verb == KVP_RESP_PTTL)
		kvp_resp_reply_head(session, ':', time_left(last, verb == KVP_RESP_TTL ? 1000 : 1));
	else
		kvp_resp_reply_head(session, ':', session->tally);
}

/* One key at a time. Even an absent one is deleted: a restart could bring it back. */
enum kvp_resp_stop kvp_resp_inspect(struct kvp_resp_session *session,
				    const struct kvp_resp_request *request)
{
	const char *at = request->args + session->resume_bytes;
	struct kvp_block_item item = kvp_resp_item(kvp_resp_next_arg(&at));
	struct kvp_block_batch deletion = kvp_resp_batch(session, KVP_BLOCK_DELETE, &item, 1);
	struct kvp_resp_facts facts = { 0 };
	enum kvp_resp_stop stop =
		find(session, &item, request->verb == KVP_RESP_EXISTS ? SPARE_SECONDS : 0, &facts);
	uint32_t nr_done;

	if (!stop && (request->verb == KVP_RESP_DEL || request->verb == KVP_RESP_UNLINK))
		stop = kvp_resp_change(session, &deletion, &nr_done);
	if (stop)
		return stop;
	session->tally += facts.exists;
	session->resume_bytes = at - request->args;
	/* An inline command is translated again for each key. */
	session->work_bytes +=
		KVP_RESP_KEY_WORK_BYTES + (request->is_inline ? 16 * request->len_bytes : 0);
	if (at == request->end) {
		answer(session, request->verb, &facts);
		kvp_resp_finish(session, request->len_bytes);
	}
	return KVP_RESP_GO_ON;
}
