/*
 * exchange.c - one request about blocks.
 *
 * The daemon owns the window, and says in notes where each value is or is to go. A note is
 * copied before it is checked, and nothing of the window is touched except by a note.
 */
#include "pager/client/exchange.h"

#include "pager/cache/keys.h"
#include "pager/values/segments.h"

/* A copy shows the daemon this often that it is going on. */
#define STEP_BYTES MIB

struct progress {
	struct kvp_connection *connection;
	struct kvp_exchange *exchange;
	struct kvp_job *job;
	uint32_t end;
	uint32_t next_grant; /* the first item of a put that has neither a place nor a result */
	uint64_t nr_posted; /* as last seen */
	bool has_ended;
};

static uint64_t room_bytes(const struct kvp_job *job, uint32_t index)
{
	return kvp_segments_bytes(kvp_job_item(job, index), job->batch.op);
}

/* ---- The request ---- */

static struct kvp_wire_blocks describe(const struct progress *progress)
{
	const struct kvp_job *job = progress->job;
	const struct kvp_namespace *space = job->batch.space;
	const struct kvp_bytes *parent =
		job->next ? &kvp_job_item(job, job->next - 1)->key : &job->batch.parent;
	struct kvp_wire_blocks blocks = {
		.op = job->batch.op,
		.flags = job->batch.flags,
		.hint = job->batch.hint,
		.nr_items = progress->end - job->next,
		.space = { space->node.key, space->id },
		.has_parent = job->batch.flags & KVP_BLOCKS_CHAIN && parent->data,
	};

	if (blocks.has_parent)
		blocks.parent = kvp_key_of_value(&space->node.key, parent);
	kvp_wire_swap_blocks(&blocks);
	return blocks;
}

static int send_request(const struct progress *progress)
{
	const struct kvp_job *job = progress->job;
	struct kvp_wire_item items[KVP_WIRE_MAX_ITEMS];
	struct kvp_wire_blocks blocks = describe(progress);
	struct kvp_wire_header header = kvp_wire_header(
		KVP_WIRE_BLOCKS, sizeof(blocks) + (progress->end - job->next) * sizeof(*items));
	struct iovec parts[3] = { { &header, sizeof(header) }, { &blocks, sizeof(blocks) } };
	struct kvp_connection *connection = progress->connection;
	uint32_t index = job->next;
	int err = 0;

	do {
		uint32_t count = 0;

		for (; count < ARRAY_SIZE(items) && index < progress->end; count++, index++) {
			items[count].key = kvp_key_of_value(&job->batch.space->node.key,
							    &kvp_job_item(job, index)->key);
			items[count].len_bytes = htole64(room_bytes(job, index));
		}
		parts[2] = (struct iovec){ items, count * sizeof(*items) };
		if (count == progress->end - job->next &&
		    kvp_link_leave_letter(&connection->link, connection->board, parts,
					  ARRAY_SIZE(parts)))
			break;
		err = kvp_connection_send(connection, parts, ARRAY_SIZE(parts));
	} while (!err && index < progress->end);
	connection->is_sent = !err;
	return err;
}

/* ---- Waiting ---- */

/* A message in the place of notes refuses the request, or says why the connection ends. */
static int await_step(struct progress *progress)
{
	struct kvp_exchange *exchange = progress->exchange;
	struct kvp_wire_reply reply;
	int err = kvp_connection_wait(progress->connection);

	if (err <= 0)
		return err;
	err = kvp_connection_read_reply(progress->connection, &reply, NULL);
	if (err)
		return err;
	if (!reply.status)
		return kvp_fail(-EPROTO, "it sent a reply in the place of notes");
	if (reply.status != -ENOMEM || progress->end - progress->job->next <= KVP_WIRE_MAX_ITEMS)
		return kvp_fail(-EPIPE, "it ended the connection: %s", kvp_error_message());
	exchange->lacked_memory = progress->has_ended = true;
	return 0;
}

/* ---- Values ---- */

static void give_value(struct progress *progress, const struct kvp_wire_note *note)
{
	struct kvp_connection *connection = progress->connection;
	struct kvp_segment_cursor cursor = {
		kvp_job_item(progress->job, progress->next_grant++)->segments, 0
	};

	for (uint64_t done_bytes = 0; done_bytes < note->len_bytes; done_bytes += STEP_BYTES) {
		if (done_bytes)
			kvp_link_step(&connection->link);
		kvp_segments_copy(&cursor, connection->window + note->offset + done_bytes,
				  kvp_min(note->len_bytes - done_bytes, STEP_BYTES), true);
	}
}

/* It follows the daemon's own copy closely, so that the two overlap. */
static int take_value(struct progress *progress, const struct kvp_wire_note *note)
{
	struct kvp_connection *connection = progress->connection;
	struct kvp_segment_cursor cursor = {
		kvp_job_item(progress->job, progress->job->next)->segments, 0
	};
	uint64_t done_bytes = 0;

	while (done_bytes < note->len_bytes) {
		uint64_t ready_bytes =
			kvp_excess(kvp_wire_load(&connection->board->daemon.filled_bytes),
				   connection->filled_bytes + done_bytes);
		int err = ready_bytes ? 0 : await_step(progress);

		if (err)
			return err;
		if (!ready_bytes)
			continue;
		ready_bytes =
			kvp_min(kvp_min(ready_bytes, note->len_bytes - done_bytes), STEP_BYTES);
		kvp_segments_copy(&cursor, connection->window + note->offset + done_bytes,
				  ready_bytes, false);
		done_bytes += ready_bytes;
		if (done_bytes % STEP_BYTES < ready_bytes)
			kvp_link_step(&connection->link);
		kvp_connection_moved(connection);
	}
	connection->filled_bytes += note->len_bytes;
	return 0;
}

/* ---- Notes ---- */

/*
 * The daemon revokes a window before it frees the memory, which then reads as zeros. The store
 * keeps the value's loads before the load of that flag.
 */
static int finish_note(struct kvp_connection *connection)
{
	atomic_store(&connection->board->client.notes, htole64(++connection->nr_notes));
	if (kvp_wire_load(&connection->board->daemon.is_revoked))
		return kvp_fail(-EPIPE, "it took its shared memory back");
	kvp_link_step(&connection->link);
	kvp_connection_moved(connection);
	return 0;
}

static int follow_grant(struct progress *progress, const struct kvp_wire_note *note)
{
	int err;

	give_value(progress, note);
	err = finish_note(progress->connection);
	kvp_link_offer(&progress->connection->link);
	return err;
}

static int follow_result(struct progress *progress, const struct kvp_wire_note *note)
{
	struct kvp_job *job = progress->job;
	bool has_value = job->batch.op == KVP_BLOCK_GET && !note->status;
	int err = 0;

	if (job->batch.op == KVP_BLOCK_PUT && progress->next_grant == job->next) {
		if (!note->status)
			return kvp_fail(-EPROTO, "it accepted a value that it was never given");
		progress->next_grant++;
	}
	if (has_value)
		err = take_value(progress, note);
	if (!err)
		err = finish_note(progress->connection);
	if (err)
		return err;
	if (has_value)
		kvp_link_offer(&progress->connection->link);
	if (!note->status)
		progress->exchange->moved_bytes +=
			has_value ? note->len_bytes : room_bytes(job, job->next);
	kvp_job_settle(job, job->next++, note->status, note->len_bytes);
	return 0;
}

static int follow_end(struct progress *progress, const struct kvp_wire_note *note)
{
	if (progress->job->next != progress->end)
		return kvp_fail(-EPROTO, "it ended a request before its last item");
	progress->exchange->birth = note->offset;
	progress->exchange->generation = note->len_bytes;
	progress->has_ended = true;
	return finish_note(progress->connection);
}

static int follow_note(struct progress *progress)
{
	struct kvp_connection *connection = progress->connection;
	const volatile struct kvp_wire_note *shared =
		&connection->board->notes[connection->nr_notes % KVP_WIRE_NOTES];
	struct kvp_wire_note note = { shared->kind, shared->status, shared->offset,
				      shared->len_bytes, 0 };
	uint32_t index;

	kvp_wire_swap_note(&note);
	if (note.kind == KVP_NOTE_END)
		return follow_end(progress, &note);
	index = note.kind == KVP_NOTE_GRANT ? progress->next_grant : progress->job->next;
	if (index == progress->end)
		return kvp_fail(-EPROTO, "it posted more notes than the request has items");
	if (kvp_wire_check_note(&note, progress->job->batch.op, room_bytes(progress->job, index),
				connection->window_bytes))
		return -EPROTO;
	return note.kind == KVP_NOTE_GRANT ? follow_grant(progress, &note) :
					     follow_result(progress, &note);
}

static int advance(struct progress *progress)
{
	struct kvp_connection *connection = progress->connection;

	if (progress->nr_posted == connection->nr_notes)
		progress->nr_posted = kvp_wire_load(&connection->board->daemon.notes);
	if (progress->nr_posted - connection->nr_notes > KVP_WIRE_NOTES)
		return kvp_fail(-EPROTO, "its count of notes is impossible");
	return progress->nr_posted == connection->nr_notes ? await_step(progress) :
							     follow_note(progress);
}

int kvp_exchange_run(struct kvp_connection *connection, void *arg)
{
	struct kvp_exchange *exchange = arg;
	struct kvp_job *job = exchange->job;
	uint32_t max_items = kvp_min(exchange->max_items, connection->welcome.max_probe_items);
	struct progress progress = { .connection = connection,
				     .exchange = exchange,
				     .job = job,
				     .end = kvp_min(job->next + max_items, job->batch.nr_items),
				     .next_grant = job->next,
				     .nr_posted = connection->nr_notes };
	int err = send_request(&progress);

	exchange->instance = connection->welcome.instance;
	while (!err && !progress.has_ended)
		err = advance(&progress);
	if (err && kvp_link_is_letter_waiting(&connection->link))
		connection->is_sent = false;
	return err;
}
