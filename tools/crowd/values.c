/*
 * values.c - requests by the block interface, with values that describe themselves.
 *
 * A value's first word is its version. Its length and all its other bytes follow from that and
 * its key, so a torn, cut or misdirected one is seen. Shared values have only version 1.
 */
#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>

#include "tools/crowd/client.h"
#include "tools/load/payload.h"

#define MAX_ITEMS KVP_CROWD_BATCH_ITEMS
#define WORD_BYTES sizeof(uint64_t)
#define MIN_VALUE_BYTES (WORD_BYTES + 1)
#define SHARED_VERSION 1
/* A chain's first so many blocks are the same for all that have its prompt. */
#define COMMON_BLOCKS 4
#define NR_ENDINGS 16
#define QUEUE_ONE_IN 4
#define ODD_FLAG_ONE_IN 16

struct batch {
	struct kvp_crowd_thread *thread;
	struct kvp_namespace *space;
	uint32_t nr_items;
	uint64_t keys[MAX_ITEMS];
	uint64_t salt; /* of the values, which the same key in another namespace lacks */
	struct kvp_block_item items[MAX_ITEMS];
	struct kvp_segment segments[MAX_ITEMS][2];
};

static uint64_t *buffer_of(const struct batch *batch, uint32_t index)
{
	return batch->thread->buffers + index * batch->thread->buffer_words;
}

static uint64_t value_state(const struct batch *batch, uint32_t index, uint64_t version)
{
	return kvp_mix64(kvp_mix64(kvp_mix64(batch->salt) + batch->keys[index]) + version);
}

/* Half are the longest, as an engine's blocks are. The rest are spread over every magnitude. */
static uint64_t value_bytes(const struct batch *batch, uint32_t index, uint64_t version)
{
	uint64_t max_bytes = batch->thread->board->config->block_bytes;
	uint64_t state = ~value_state(batch, index, version);
	double len_bytes = pow((double)max_bytes, 2 * kvp_random_unit(&state));

	return kvp_clamp((uint64_t)len_bytes, MIN_VALUE_BYTES, max_bytes);
}

/* In one segment or two. */
static void set_item(struct batch *batch, uint32_t index, uint64_t len_bytes)
{
	uint64_t cut = kvp_random_below(&batch->thread->rng, 2 * len_bytes + 1);
	char *data = (char *)buffer_of(batch, index);

	if (!cut || cut > len_bytes)
		cut = len_bytes;
	batch->segments[index][0] = (struct kvp_segment){ data, cut };
	batch->segments[index][1] = (struct kvp_segment){ data + cut, len_bytes - cut };
	batch->items[index] = (struct kvp_block_item)KVP_INIT(
		kvp_block_item, .key = { &batch->keys[index], sizeof(batch->keys[index]) },
		.segments = batch->segments[index], .nr_segments = (cut > 0) + (cut < len_bytes));
}

static void prepare_put(struct batch *batch, uint32_t index, uint64_t version)
{
	uint64_t len_bytes = value_bytes(batch, index, version), *words = buffer_of(batch, index);

	words[0] = version;
	kvp_payload_fill(words + 1, len_bytes - WORD_BYTES, value_state(batch, index, version));
	if (batch->thread->board->config->wrong_byte)
		((uint8_t *)words)[len_bytes - 1] ^= 1;
	set_item(batch, index, len_bytes);
}

/* Or a get that wrote nothing could pass, on what a put of @version left here. */
static void prepare_get(struct batch *batch, uint32_t index, uint64_t version)
{
	memset(buffer_of(batch, index), 0, value_bytes(batch, index, version));
	set_item(batch, index, batch->thread->board->config->block_bytes);
}

static int run_queued(struct kvp_block_queue *queue, struct kvp_block_batch *request)
{
	struct kvp_block_batch *reaped = NULL;
	int err = kvp_block_queue_submit(queue, request);
	int count = err ? err : kvp_block_queue_reap(queue, &reaped, 1, -1);

	if (count < 0)
		return count;
	return reaped == request ? 0 : kvp_fail(-EIO, "a queue did not hand its batch back");
}

static bool status_is_allowed(enum kvp_block_op op, int status)
{
	if (op == KVP_BLOCK_PROBE || op == KVP_BLOCK_GET)
		return !status || status == -ENOENT;
	if (op == KVP_BLOCK_PUT && (status == -ENOMEM || status == -ENOSPC))
		return true;
	return !status || status == -ENOTCONN;
}

static void count_item(struct kvp_board *board, enum kvp_block_op op, int status)
{
	board->counts[KVP_COUNT_PUT_BLOCKS] += op == KVP_BLOCK_PUT;
	if (status && status != -ENOENT)
		board->counts[status == -ENOTCONN ? KVP_COUNT_UNANSWERED_BLOCKS :
						    KVP_COUNT_DECLINED_BLOCKS]++;
}

/* Items [@first, @end). Returns how many of them led with status 0, or an error. */
static int run(struct batch *batch, enum kvp_block_op op, uint32_t flags, uint32_t first,
	       uint32_t end)
{
	struct kvp_crowd_thread *thread = batch->thread;
	enum kvp_call call = KVP_CALL_PROBE + (op - KVP_BLOCK_PROBE);
	struct kvp_block_batch request =
		KVP_INIT(kvp_block_batch, .op = op, .flags = flags, .space = batch->space,
			 .items = batch->items + first, .nr_items = end - first);
	int err;

	if (first && flags & KVP_BLOCKS_CHAIN)
		request.parent = batch->items[first - 1].key;
	if (op == KVP_BLOCK_GET)
		thread->session->nr_gets += request.nr_items;
	kvp_seat_begin(thread->seat, call);
	err = kvp_random_below(&thread->rng, QUEUE_ONE_IN) ? kvp_blocks_run(&request) :
							     run_queued(thread->queue, &request);
	kvp_seat_end(thread->seat, thread->board);
	for (uint32_t i = first; !err && i < end; i++) {
		int status = batch->items[i].status;

		if (!status_is_allowed(op, status))
			return kvp_fail(-EIO, "a %s gave the status %d (%s)", kvp_call_names[call],
					status, kvp_strerror(status));
		count_item(thread->board, op, status);
		thread->session->nr_gets -= op == KVP_BLOCK_GET && status;
	}
	return err ? err : (int)request.nr_leading;
}

/* @flaw is what is wrong with its version, if anything. */
static void verify(const struct batch *batch, uint32_t index, const char *flaw)
{
	struct kvp_crowd_thread *thread = batch->thread;
	uint64_t len_bytes = batch->items[index].value_bytes;
	const uint64_t *words = buffer_of(batch, index);
	char message[200];

	if (len_bytes != value_bytes(batch, index, words[0]))
		flaw = "with another length";
	else if (!kvp_payload_matches(words + 1, len_bytes - WORD_BYTES,
				      value_state(batch, index, words[0])))
		flaw = "with other bytes";
	if (!flaw)
		return;
	thread->board->counts[KVP_COUNT_WRONG_BLOCKS]++;
	snprintf(message, sizeof(message),
		 "mismatch in %s key %" PRIx64 " of thread %td: it gave version %" PRIu64 ", %s",
		 batch->space == thread->own ? "mutable" : "shared", batch->keys[index],
		 thread->seat - thread->board->seats, words[0], flaw);
	kvp_board_complain(thread->board, message);
}

static void draw_chain(struct batch *batch)
{
	uint64_t *rng = &batch->thread->rng, prompt = kvp_crowd_draw_prompt(batch->thread);
	uint64_t ending = 1 + kvp_random_below(rng, NR_ENDINGS);

	batch->nr_items = 1 + kvp_random_below(rng, MAX_ITEMS);
	for (uint32_t i = 0; i < batch->nr_items; i++) {
		batch->keys[i] = prompt << 16 | (i < COMMON_BLOCKS ? 0 : ending << 8) | i;
		set_item(batch, i, 0);
	}
}

/* Returns how many lead, or an error. */
static int get_chain(struct batch *batch, uint32_t nr_cached)
{
	int nr_leading;

	for (uint32_t i = 0; i < nr_cached; i++)
		prepare_get(batch, i, SHARED_VERSION);
	nr_leading = run(batch, KVP_BLOCK_GET, KVP_BLOCKS_CHAIN, 0, nr_cached);
	for (uint32_t i = 0; nr_leading >= 0 && i < nr_cached; i++) {
		if (batch->items[i].status)
			continue;
		batch->thread->board->counts[KVP_COUNT_HIT_BLOCKS]++;
		verify(batch, i,
		       *buffer_of(batch, i) == SHARED_VERSION ? NULL : "which was never put");
	}
	return nr_leading;
}

int kvp_crowd_serve_chain(struct kvp_crowd_thread *thread)
{
	struct batch batch = { thread, thread->session->shared,
			       .salt = thread->board->config->seed };
	int count;

	draw_chain(&batch);
	thread->board->counts[KVP_COUNT_BLOCKS] += batch.nr_items;
	count = run(&batch, KVP_BLOCK_PROBE, KVP_BLOCKS_CHAIN, 0, batch.nr_items);
	if (count > 0)
		count = get_chain(&batch, count);
	if (count >= 0 && count < (int)batch.nr_items) {
		for (uint32_t i = count; i < batch.nr_items; i++)
			prepare_put(&batch, i, SHARED_VERSION);
		count = run(&batch, KVP_BLOCK_PUT, KVP_BLOCKS_CHAIN, count, batch.nr_items);
	}
	return count < 0 ? count : 0;
}

/* Of another's daemon, all that is known is that it has lived as long as the connections. */
static uint64_t current_era(const struct kvp_crowd_thread *thread)
{
	struct kvp_stats stats = { .size = sizeof(stats) };

	if (thread->board->config->program)
		return thread->board->era;
	if (kvp_pager_stats(thread->session->pager, &stats))
		return KVP_NO_ERA;
	return kvp_mix64(thread->session->name + stats.daemon_connects + stats.daemon_failures);
}

/* Distinct ones, since a ledger follows one write of a key at a time. */
static struct batch draw_own_keys(struct kvp_crowd_thread *thread, uint32_t max_items)
{
	uint32_t first = kvp_random_below(&thread->rng, KVP_LEDGER_KEYS);
	struct batch batch = {
		.thread = thread,
		.space = thread->own,
		.nr_items = 1 + kvp_random_below(&thread->rng, max_items),
		.salt = thread->board->nonce + (thread->seat - thread->board->seats),
	};

	for (uint32_t i = 0; i < batch.nr_items; i++)
		batch.keys[i] = (first + i) % KVP_LEDGER_KEYS;
	return batch;
}

static uint32_t draw_flags(struct kvp_crowd_thread *thread)
{
	uint32_t draw = kvp_random_below(&thread->rng, ODD_FLAG_ONE_IN);

	return (draw == 0 ? KVP_BLOCKS_PEEK : 0) | (draw == 1 ? KVP_BLOCKS_DIRECT : 0);
}

static int write_own(struct batch *batch, enum kvp_block_op op, uint32_t flags)
{
	struct kvp_ledger *ledger = &batch->thread->seat->ledger;
	uint64_t era = current_era(batch->thread);
	int count;

	for (uint32_t i = 0; i < batch->nr_items; i++) {
		uint64_t version = kvp_ledger_issue(ledger, batch->keys[i]);

		if (op == KVP_BLOCK_PUT)
			prepare_put(batch, i, version);
		else
			set_item(batch, i, 0);
	}
	count = run(batch, op, flags, 0, batch->nr_items);
	for (uint32_t i = 0; count >= 0 && i < batch->nr_items; i++)
		if (batch->items[i].status != -ENOTCONN)
			kvp_ledger_answered(ledger, batch->keys[i], era);
	return count < 0 ? count : 0;
}

static int read_own(struct batch *batch, uint32_t flags)
{
	const struct kvp_ledger *ledger = &batch->thread->seat->ledger;
	uint64_t era;
	int count;

	for (uint32_t i = 0; i < batch->nr_items; i++)
		prepare_get(batch, i, ledger->entries[batch->keys[i]].issued);
	count = run(batch, KVP_BLOCK_GET, flags, 0, batch->nr_items);
	era = current_era(batch->thread);
	for (uint32_t i = 0; count >= 0 && i < batch->nr_items; i++) {
		if (batch->items[i].status)
			continue;
		batch->thread->board->counts[KVP_COUNT_MUTABLE_HITS]++;
		verify(batch, i,
		       kvp_ledger_judge(ledger, batch->keys[i], *buffer_of(batch, i), era));
	}
	return count < 0 ? count : 0;
}

/* A loss fails only one flush of a pager, so one thread makes them all, and only it is assured. */
static void flush(struct kvp_crowd_thread *thread)
{
	int err;

	if (!thread->leads)
		return;
	kvp_seat_begin(thread->seat, KVP_CALL_FLUSH);
	err = kvp_pager_flush(thread->session->pager);
	kvp_seat_end(thread->seat, thread->board);
	kvp_ledger_flushed(&thread->seat->ledger, !err);
	thread->board->counts[KVP_COUNT_FLUSHES_FAILED] += err != 0;
}

static void invalidate(struct kvp_crowd_thread *thread)
{
	int err;

	kvp_seat_begin(thread->seat, KVP_CALL_INVALIDATE);
	err = kvp_namespace_invalidate(thread->own);
	kvp_seat_end(thread->seat, thread->board);
	if (!err)
		kvp_ledger_invalidated(&thread->seat->ledger);
}

int kvp_crowd_serve_own(struct kvp_crowd_thread *thread)
{
	struct batch batch = draw_own_keys(thread, MAX_ITEMS / 2);
	uint32_t per_mille = kvp_random_below(&thread->rng, 1000);

	if (per_mille < 550)
		return read_own(&batch, draw_flags(thread));
	if (per_mille < 900)
		return write_own(&batch, KVP_BLOCK_PUT, draw_flags(thread));
	if (per_mille < 975)
		return write_own(&batch, KVP_BLOCK_DELETE, 0);
	if (per_mille < 998)
		flush(thread);
	else
		invalidate(thread);
	return 0;
}

int kvp_crowd_ping(struct kvp_crowd_thread *thread, bool *answered)
{
	struct batch batch = draw_own_keys(thread, 1);
	int err = write_own(&batch, KVP_BLOCK_DELETE, 0);

	*answered = !err && !batch.items[0].status;
	return err;
}
