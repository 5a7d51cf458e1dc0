/*
 * native.c - a real session answers any messages as docs/protocol.md says, or ends with the cause.
 * A get gives what was put, and an ended session leaves no buffer behind.
 *
 * An input is a byte of options, and then messages, each after a byte of options of its own.
 */
#include <sys/mman.h>
#include <unistd.h>

#include "daemon/change.h"
#include "pager/client/link.h"
#include "tests/fuzz/harness/daemon.h"

#define IS_STRANGER 1

#define AS_LETTER 1
#define IN_TWO_PARTS 2
#define THEN_SCRIBBLES 4 /* over a word of the board, which the next nine bytes give */
#define AT_LENGTH 8 /* with its items repeated, as often as the next byte says */

#define MAX_MOVED_BYTES (6 * MIB)
#define MAX_PUTS 64
#define FILE_BYTES (KVP_WIRE_WINDOW_OFFSET + (uint64_t)KVP_MAX_VALUE_BYTES)

/* The latest change to a key. Of one that is not here, an earlier input may have left anything. */
struct change {
	struct kvp_wire_space space;
	struct kvp_key key;
	uint64_t len_bytes; /* 0 for a delete */
};

struct client {
	struct kvp_link link;
	struct kvp_wire_board *board;
	uint64_t nr_notes, filled_bytes, moved_bytes;
	struct change changes[MAX_PUTS];
	uint32_t nr_changes;
};

static struct kvp_daemon *server;
static struct kvp_server *sessions;

/* These return false once the connection has ended. */
static bool send_all(struct client *client, const void *bytes, size_t len_bytes)
{
	struct iovec part = { (void *)bytes, len_bytes };

	while (part.iov_len) {
		if (kvp_link_send(&client->link, &part, 1, -1) < 0)
			return false;
		if (part.iov_len)
			kvp_link_wait_to_send(&client->link, KVP_LINK_FOREVER);
	}
	return true;
}

static bool receive(struct client *client, void *bytes, size_t len_bytes)
{
	for (size_t done = 0;;) {
		done += kvp_link_take(&client->link, (char *)bytes + done, len_bytes - done);
		if (done == len_bytes)
			return true;
		if (kvp_link_wait(&client->link, false, KVP_LINK_FOREVER))
			return false;
	}
}

static void take_welcome(struct client *client, const char *body, uint32_t body_bytes)
{
	struct kvp_wire_welcome welcome;

	require_ok(kvp_wire_decode_welcome(body, body_bytes, &welcome));
	require(!client->board && !welcome.file_bytes == (client->link.passed_fd < 0));
	if (!welcome.file_bytes)
		return;
	client->board = mmap(NULL, FILE_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED,
			     client->link.passed_fd, 0);
	require(client->board != MAP_FAILED && welcome.file_bytes == FILE_BYTES);
	client->link.own = &client->board->client;
	client->link.peer = &client->board->daemon;
}

/* Returns the message's type, or 0 at the connection's end. */
static uint32_t take_message(struct client *client)
{
	struct kvp_wire_header header;
	struct kvp_wire_reply reply;
	char *body;

	if (!receive(client, &header, sizeof(header)))
		return 0;
	require_ok(kvp_wire_decode_header(&header));
	body = allocate(header.body_bytes + 1);
	require(receive(client, body, header.body_bytes));
	if (header.type == KVP_WIRE_WELCOME) {
		take_welcome(client, body, header.body_bytes);
	} else if (header.type != KVP_WIRE_NUDGE && header.type != KVP_WIRE_PULSE) {
		require(header.type == KVP_WIRE_REPLY && header.body_bytes >= sizeof(reply));
		require_ok(kvp_wire_decode_reply(memcpy(&reply, body, sizeof(reply))));
		require_msg(!reply.status || body[sizeof(reply)], "a refusal names no cause");
	}
	free(body);
	return header.type;
}

static bool await_answer(struct client *client)
{
	uint32_t type;

	while ((type = take_message(client)) == KVP_WIRE_NUDGE || type == KVP_WIRE_PULSE)
		;
	return type;
}

/* Until @word is at least @wanted. A reply in the place of notes ends the request. */
static bool await_count(struct client *client, const _Atomic uint64_t *word, uint64_t wanted)
{
	while (kvp_wire_load(word) < wanted) {
		uint32_t type = KVP_WIRE_NUDGE;

		if (kvp_link_unread_bytes(&client->link))
			type = take_message(client);
		else if (kvp_link_wait(&client->link, true, KVP_LINK_FOREVER))
			return false;
		if (type != KVP_WIRE_NUDGE && type != KVP_WIRE_PULSE)
			return false;
	}
	return true;
}

static struct change *find_change(struct client *client, const struct change *wanted)
{
	for (struct change *at = client->changes; at < client->changes + client->nr_changes; at++)
		if (!memcmp(&at->space.key, &wanted->space.key, sizeof(at->space.key)) &&
		    kvp_key_equal(&at->key, &wanted->key))
			return at;
	return NULL;
}

static uint8_t filler(const struct kvp_key *key, uint64_t len_bytes)
{
	return key->bytes[0] + 3 * key->bytes[31] + 7 * len_bytes;
}

static void remember(struct client *client, const struct kvp_wire_blocks *blocks,
		     const struct kvp_wire_item *item, int status)
{
	struct change change = { blocks->space, item->key,
				 blocks->op == KVP_BLOCK_PUT ? item->len_bytes : 0 };
	struct change *known = find_change(client, &change);

	/* A chain's put leaves a value that is there. */
	if (status == -ENOTCONN || (change.len_bytes && blocks->flags & KVP_BLOCKS_CHAIN)) {
		if (known)
			*known = client->changes[--client->nr_changes];
	} else if (known) {
		*known = change;
	} else if (client->nr_changes < MAX_PUTS) {
		client->changes[client->nr_changes++] = change;
	}
}

static void take_result(struct client *client, const struct kvp_wire_blocks *blocks,
			const struct kvp_wire_item *item, const struct kvp_wire_note *note)
{
	const struct change *known =
		find_change(client, &(struct change){ blocks->space, item->key, 0 });
	const uint8_t *value = (uint8_t *)client->board + KVP_WIRE_WINDOW_OFFSET + note->offset;

	if (blocks->op == KVP_BLOCK_PUT || blocks->op == KVP_BLOCK_DELETE) {
		remember(client, blocks, item, note->status);
		return;
	}
	require(!known || !note->len_bytes || note->len_bytes == known->len_bytes);
	if (blocks->op == KVP_BLOCK_PROBE || note->status)
		return;
	client->filled_bytes += note->len_bytes;
	client->moved_bytes += note->len_bytes;
	require(await_count(client, &client->board->daemon.filled_bytes, client->filled_bytes));
	require(!known || (*value == filler(&item->key, note->len_bytes) &&
			   !memcmp(value, value + 1, note->len_bytes - 1)));
}

static bool follow_notes(struct client *client, const char *body, uint32_t body_bytes)
{
	const struct kvp_wire_item *items = (const void *)(body + sizeof(struct kvp_wire_blocks));
	struct kvp_wire_board *board = client->board;
	uint32_t nr_results = 0, nr_granted = 0;
	struct kvp_wire_blocks blocks;
	struct kvp_wire_note note = { 0 };

	while (note.kind != KVP_NOTE_END) {
		uint32_t index;

		if (client->moved_bytes > MAX_MOVED_BYTES ||
		    !await_count(client, &board->daemon.notes, client->nr_notes + 1))
			return false;
		require(body_bytes >= sizeof(blocks));
		require_ok(
			kvp_wire_decode_blocks(memcpy(&blocks, body, sizeof(blocks)), body_bytes));
		note = board->notes[client->nr_notes % KVP_WIRE_NOTES];
		index = note.kind == KVP_NOTE_GRANT ? nr_granted++ : nr_results++;
		nr_granted = kvp_max(nr_granted, nr_results);
		require(note.kind == KVP_NOTE_END ? index == blocks.nr_items :
						    index < blocks.nr_items);
		if (note.kind != KVP_NOTE_END)
			require_ok(kvp_wire_check_note(&note, blocks.op, items[index].len_bytes,
						       KVP_MAX_VALUE_BYTES));
		if (note.kind == KVP_NOTE_GRANT) {
			memset((char *)board + KVP_WIRE_WINDOW_OFFSET + note.offset,
			       filler(&items[index].key, note.len_bytes), note.len_bytes);
			client->moved_bytes += note.len_bytes;
		} else if (note.kind == KVP_NOTE_RESULT) {
			take_result(client, &blocks, &items[index], &note);
		}
		kvp_wire_store(&board->client.notes, ++client->nr_notes);
		kvp_link_step(&client->link);
	}
	kvp_link_wake(&client->link);
	return true;
}

/* Gives the next message, or what there is of it. */
static void build_message(struct input *input, uint8_t options, struct stream *message)
{
	uint32_t nr_copies = options & AT_LENGTH ? take_number(input, 1) : 0;
	struct input head = take_bytes(input, sizeof(struct kvp_wire_header)), peek = head, body;
	struct kvp_wire_header *header;

	take_bytes(&peek, offsetof(struct kvp_wire_header, body_bytes));
	body = take_bytes(input, take_number(&peek, 4));
	stream_open(message);
	fwrite(head.at, 1, head.len_bytes, message->out);
	fwrite(body.at, 1, body.len_bytes, message->out);
	take_bytes(&body, sizeof(struct kvp_wire_blocks));
	for (uint32_t i = 0; i < nr_copies; i++)
		fwrite(body.at, 1, body.len_bytes, message->out);
	fflush(message->out);
	header = (void *)message->bytes;
	if (nr_copies && body.len_bytes) {
		header->body_bytes += nr_copies * body.len_bytes;
		((struct kvp_wire_blocks *)(header + 1))->nr_items *= nr_copies + 1;
	}
}

static bool deliver(struct client *client, const struct stream *message, uint8_t options)
{
	const struct iovec whole = { message->bytes, message->len_bytes };
	size_t first_bytes =
		options & IN_TWO_PARTS ? kvp_min(options / 16 * 9, message->len_bytes) : 0;

	if (options & AS_LETTER && client->board &&
	    kvp_link_leave_letter(&client->link, client->board, &whole, 1))
		return true;
	return send_all(client, message->bytes, first_bytes) &&
	       send_all(client, message->bytes + first_bytes, message->len_bytes - first_bytes);
}

static void restore_budgets(void)
{
	for (uint32_t i = 0; i < NR_TENANTS; i++)
		if (server->tenants[i]->ram_bytes != KVP_TENANT_MIN_RAM_BYTES)
			require_ok(kvp_change_ram(server, NULL,
						  NR_TENANTS * KVP_TENANT_MIN_RAM_BYTES));
}

static bool exchange(struct client *client, struct input *input)
{
	uint8_t options = take_number(input, 1);
	struct kvp_wire_header header = { 0 };
	struct stream message;
	bool goes_on;

	build_message(input, options, &message);
	memcpy(&header, message.bytes, kvp_min(message.len_bytes, sizeof(header)));
	/* A nudge has no answer, so nothing would say when its letter has been taken. */
	goes_on = deliver(client, &message, header.type == KVP_WIRE_NUDGE ? 0 : options) &&
		  message.len_bytes == sizeof(header) + header.body_bytes;
	if (options & THEN_SCRIBBLES && client->board) {
		size_t word = take_number(input, 1) % (2 * sizeof(struct kvp_wire_side) / 8);

		kvp_wire_store((_Atomic uint64_t *)client->board + word, take_number(input, 8));
		kvp_link_step(&client->link);
		goes_on = false;
	}
	if (goes_on && header.type == KVP_WIRE_BLOCKS && client->board)
		goes_on = follow_notes(client, message.bytes + sizeof(header), header.body_bytes);
	else if (goes_on && header.type != KVP_WIRE_NUDGE)
		goes_on = await_answer(client);
	stream_close(&message);
	restore_budgets();
	return goes_on;
}

static void run(struct input input)
{
	static struct client client;
	bool is_stranger = take_number(&input, 1) & IS_STRANGER;
	int fd;

	kvp_native_server.adopt(sessions,
				daemon_admit(server, KVP_PROTOCOL_NATIVE, is_stranger, &fd));
	client = (struct client){ 0 };
	kvp_link_init(&client.link, fd);
	client.link.expects_fd = true;
	while (input.len_bytes && exchange(&client, &input))
		;
	shutdown(fd, SHUT_WR);
	/* What is on the board no longer counts, and a nap on it would only delay the end. */
	if (client.board) {
		kvp_wire_store(&client.link.own->mail, ++client.link.nr_mailed);
		kvp_link_step(&client.link);
		kvp_link_wake(&client.link);
	}
	client.link.own = client.link.peer = NULL;
	while (take_message(&client))
		;
	close(fd);
	if (client.board)
		require(!munmap(client.board, FILE_BYTES) && !close(client.link.passed_fd));
	restore_budgets();
	for (uint32_t i = 0; i < NR_TENANTS; i++)
		require(!server->tenants[i]->counters.buffer_bytes);
}

/* ---- Seeds ---- */

static void add_message(FILE *out, uint8_t options, enum kvp_wire_type type, const void *body,
			size_t body_bytes)
{
	const struct kvp_wire_header header = kvp_wire_header(type, body_bytes);

	fputc(options, out);
	if (options & AT_LENGTH)
		fputc(127, out);
	fwrite(&header, sizeof(header), 1, out);
	fwrite(body, 1, body_bytes, out);
}

static void begin_seed(struct stream *seed, enum kvp_wire_role role, bool is_stranger)
{
	const struct {
		struct kvp_wire_hello hello;
		char password[8];
	} body = { { 1, 1, role, .password_bytes = is_stranger ? 2 : 0 }, "pb" };

	stream_open(seed);
	fputc(is_stranger, seed->out);
	add_message(seed->out, 0, KVP_WIRE_HELLO, &body, sizeof(body));
}

static void add_request(FILE *out, uint8_t options, enum kvp_block_op op, uint32_t flags,
			uint64_t len_bytes)
{
	const struct {
		struct kvp_wire_blocks blocks;
		struct kvp_wire_item items[3];
	} body = { { op, flags, .nr_items = 3 },
		   { { { { 1 } }, len_bytes }, { { { 2 } }, 100 }, { { { 3 } }, 5000 } } };

	add_message(out, options, KVP_WIRE_BLOCKS, &body, sizeof(body));
}

static void add_seeds(void)
{
	static const char *const requests[] = { "{\"command\":\"stat\",\"tenant\":\"a\"}",
						"{\"command\":\"set\",\"ram_bytes\":40000000}" };
	struct stream seed;

	begin_seed(&seed, KVP_WIRE_ROLE_CACHE, false);
	for (enum kvp_block_op op = KVP_BLOCK_DELETE; op >= KVP_BLOCK_PROBE; op--)
		add_request(seed.out, op % 2 ? AS_LETTER : IN_TWO_PARTS | 32, op, 0, 70000);
	stream_add_as_seed(&seed);

	begin_seed(&seed, KVP_WIRE_ROLE_CACHE, true);
	add_request(seed.out, 0, KVP_BLOCK_PUT, KVP_BLOCKS_CHAIN, 600000);
	add_request(seed.out, 0, KVP_BLOCK_GET, KVP_BLOCKS_CHAIN, 1 << 28);
	add_request(seed.out, AT_LENGTH, KVP_BLOCK_PROBE, KVP_BLOCKS_CHAIN, 0);
	add_message(seed.out, 0, KVP_WIRE_NUDGE, "", 0);
	add_message(seed.out, 0, KVP_WIRE_FLUSH, "", 0);
	add_message(seed.out, 0, KVP_WIRE_INVALIDATE, &(struct kvp_wire_space){ 0 },
		    sizeof(struct kvp_wire_space));
	add_request(seed.out, THEN_SCRIBBLES, KVP_BLOCK_PUT, 0, 1);
	fputs("\x11\x02", seed.out);
	stream_add_as_seed(&seed);

	for (int i = 0; i < 2; i++) {
		begin_seed(&seed, KVP_WIRE_ROLE_CONTROL, i);
		for (size_t j = 0; j < ARRAY_SIZE(requests); j++)
			add_message(seed.out, 0, KVP_WIRE_CONTROL, requests[j],
				    strlen(requests[j]));
		stream_add_as_seed(&seed);
	}
}

static void stop(void)
{
	kvp_native_server.close(sessions);
}

static void start(void)
{
	server = daemon_start();
	require_ok(kvp_native_server.open(
		&(struct kvp_server_config){ server->tenants, NR_TENANTS, UINT64_MAX / 4 },
		&sessions));
	atexit(stop);
	add_seeds();
}

const struct target native_target = {
	.name = "native",
	.quick_runs = 300,
	.max_bytes = 2048,
	.words = TEXTS("KVPN", "\"tenant\":\"b\",", "9223372036854775807"),
	.start = start,
	.run = run,
};
