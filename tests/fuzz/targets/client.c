/*
 * client.c - whatever a daemon answers, the library gives a documented status, and writes only
 * bytes of the window, within the caller's segments.
 *
 * An input is all that the daemon ever says, and is there before the client asks: options, a
 * count of notes, the calls to make, the notes, and the bytes on the socket.
 */
#include "pager/client/client.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "pager/client/link.h"
#include "tests/fuzz/harness/fuzz.h"

#define AS_OPERATOR 1
#define WITHOUT_SEALS 2
#define WITHOUT_FILE 4
#define IS_REVOKED 8
#define FILLS_LITTLE 16
#define OVERCOUNTS 32

#define WINDOW_BYTES 8192
#define FILE_BYTES (KVP_WIRE_WINDOW_OFFSET + WINDOW_BYTES)
#define FILLER 0x5a
#define NR_CALLS 4
#define NR_ITEMS 2
#define ROOM_BYTES 300

/* After enum kvp_block_op. */
enum {
	FLUSH = KVP_BLOCK_DELETE + 1,
	INVALIDATE,
	NR_KINDS
};

static int make_file(uint8_t options, uint8_t nr_notes, struct input notes)
{
	int fd = memfd_create("window", MFD_CLOEXEC | MFD_ALLOW_SEALING);
	struct kvp_wire_board *board;

	require(!ftruncate(fd, FILE_BYTES));
	require(options & WITHOUT_SEALS || !fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK));
	board = mmap(NULL, FILE_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	require(board != MAP_FAILED);
	memset((char *)board + KVP_WIRE_WINDOW_OFFSET, FILLER, WINDOW_BYTES);
	memcpy(board->notes, notes.at, notes.len_bytes);
	kvp_wire_store(&board->daemon.notes, nr_notes + (options & OVERCOUNTS ? 250 : 0));
	kvp_wire_store(&board->daemon.filled_bytes, options & FILLS_LITTLE ? 150 : UINT64_MAX);
	kvp_wire_store(&board->daemon.is_revoked, options & IS_REVOKED);
	munmap(board, FILE_BYTES);
	return fd;
}

static void run_batch(struct kvp_namespace *space, enum kvp_block_op op)
{
	struct kvp_segment segments[NR_ITEMS][2];
	struct kvp_block_item items[NR_ITEMS];
	struct kvp_block_batch batch = KVP_INIT(kvp_block_batch, .op = op, .space = space,
						.items = items, .nr_items = NR_ITEMS);
	bool is_write = op == KVP_BLOCK_PUT || op == KVP_BLOCK_DELETE;

	for (int i = 0; i < NR_ITEMS; i++) {
		for (int j = 0; j < 2; j++)
			segments[i][j] =
				(struct kvp_segment){ memset(allocate(ROOM_BYTES / 2),
							     is_write ? FILLER : 0, ROOM_BYTES / 2),
						      ROOM_BYTES / 2 };
		items[i] =
			(struct kvp_block_item)KVP_INIT(kvp_block_item, .key = { &"ab"[i], 1 },
							.segments = segments[i], .nr_segments = 2);
	}
	require_ok(kvp_blocks_run(&batch));
	for (int i = 0; i < NR_ITEMS; i++) {
		uint64_t len_bytes = items[i].value_bytes;
		int status = items[i].status;

		if (is_write)
			require(!status || status == -ENOTCONN || status == -ENOMEM ||
				status == -ENOSPC);
		else if (status == -ERANGE)
			require(op == KVP_BLOCK_GET && len_bytes > ROOM_BYTES);
		else
			require(status ? status == -ENOENT && !len_bytes : len_bytes > 0);
		require(len_bytes <=
			(op == KVP_BLOCK_GET && !status ? ROOM_BYTES : KVP_MAX_VALUE_BYTES));
		for (uint64_t at = 0; op == KVP_BLOCK_GET && !status && at < ROOM_BYTES; at++)
			require(((uint8_t *)segments[i][at / (ROOM_BYTES / 2)]
					 .data)[at % (ROOM_BYTES / 2)] ==
				(at < len_bytes ? FILLER : 0));
		free(segments[i][0].data);
		free(segments[i][1].data);
	}
}

static void act_as_engine(struct input calls)
{
	const struct kvp_config config =
		KVP_INIT(kvp_config, .ram_bytes = 16 * MIB, .nr_threads = 1, .daemon = "/unused");
	const struct kvp_namespace_desc desc = KVP_INIT(kvp_namespace_desc, .weights = { "w", 1 });
	struct kvp_namespace *space;
	struct kvp_pager *pager;
	int err = kvp_pager_open(&config, &pager);

	require_cause(err);
	if (err)
		return;
	require_ok(kvp_namespace_open(pager, &desc, &space));
	while (calls.len_bytes) {
		uint32_t kind = take_number(&calls, 1) % NR_KINDS;

		kvp_error_set("%s", "");
		err = kind == FLUSH	 ? kvp_pager_flush(pager) :
		      kind == INVALIDATE ? kvp_namespace_invalidate(space) :
					   0;
		require(err <= 0);
		require_cause(err);
		if (kind && kind < FLUSH)
			run_batch(space, kind);
	}
	kvp_namespace_close(space);
	kvp_pager_close(pager);
}

static void act_as_operator(void)
{
	char *reply = NULL;
	int err = kvp_client_control("/unused", NULL, 0, "{}", &reply);

	require(err <= 0 && !err == (reply != NULL));
	require_cause(err);
	free(reply);
}

static void run(struct input input)
{
	uint8_t options = take_number(&input, 1), nr_notes = take_number(&input, 1);
	struct input calls = take_bytes(&input, NR_CALLS);
	int file = make_file(options, nr_notes,
			     take_bytes(&input, nr_notes * sizeof(struct kvp_wire_note)));
	struct kvp_link link;
	int ends[2];

	require(!socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends));
	kvp_link_init(&link, ends[0]);
	require(kvp_link_send(&link, &(struct iovec){ (void *)input.at, input.len_bytes }, 1,
			      options & WITHOUT_FILE ? -1 : file) == (ssize_t)input.len_bytes);
	shutdown(ends[0], SHUT_WR);
	close(file);
	fence_dialled_fd = ends[1];
	if (options & AS_OPERATOR)
		act_as_operator();
	else
		act_as_engine(calls);
	require_msg(fcntl(ends[1], F_GETFD) < 0, "the client has left its socket open");
	close(ends[0]);
}

static void add_message(FILE *out, enum kvp_wire_type type, const void *body, size_t body_bytes)
{
	const struct kvp_wire_header header = kvp_wire_header(type, body_bytes);

	fwrite(&header, sizeof(header), 1, out);
	fwrite(body, 1, body_bytes, out);
}

static void add_script(const uint8_t *head, const struct kvp_wire_note *notes, int32_t status)
{
	const struct kvp_wire_welcome welcome = { 1, KVP_WIRE_MAX_ITEMS, KVP_WIRE_MAX_PROBE_ITEMS,
						  .file_bytes = FILE_BYTES, .instance = 1 };
	const struct {
		struct kvp_wire_reply reply;
		char text[8];
	} answer = { { status, .birth = 1, .count = 1 }, "because" };
	struct stream seed;

	stream_open(&seed);
	fwrite(head, 1, 2 + NR_CALLS, seed.out);
	fwrite(notes, sizeof(*notes), head[1], seed.out);
	add_message(seed.out, KVP_WIRE_PULSE, "", 0);
	add_message(seed.out, KVP_WIRE_WELCOME, &welcome, sizeof(welcome));
	for (int i = 0; i < 2; i++)
		add_message(seed.out, KVP_WIRE_REPLY, &answer, sizeof(answer));
	stream_add_as_seed(&seed);
}

static void start(void)
{
	static const struct kvp_wire_note reads[] = {
		{ KVP_NOTE_RESULT, 0, 64, 200, 0 },    { KVP_NOTE_RESULT, -ERANGE, 0, 400, 0 },
		{ KVP_NOTE_END, 0, 1, 0, 0 },	       { KVP_NOTE_RESULT, 0, 0, 9, 0 },
		{ KVP_NOTE_RESULT, -ENOENT, 0, 0, 0 }, { KVP_NOTE_END, 0, 1, 1, 0 },
	};
	static const struct kvp_wire_note writes[] = {
		{ KVP_NOTE_GRANT, 0, 4096, ROOM_BYTES, 0 },
		{ KVP_NOTE_RESULT, 0, 0, 0, 0 },
		{ KVP_NOTE_RESULT, -ENOMEM, 0, 0, 0 },
		{ KVP_NOTE_END, 0, 1, 0, 0 },
	};

	add_script(
		(uint8_t[]){ 0, ARRAY_SIZE(reads), KVP_BLOCK_GET, KVP_BLOCK_PROBE, INVALIDATE, 0 },
		reads, 0);
	add_script((uint8_t[]){ 0, ARRAY_SIZE(writes), KVP_BLOCK_PUT, FLUSH, KVP_BLOCK_DELETE, 0 },
		   writes, -EIO);
	add_script((uint8_t[]){ AS_OPERATOR, 0, 0, 0, 0, 0 }, reads, 0);
}

const struct target client_target = {
	.name = "client",
	.quick_runs = 1500,
	.max_bytes = 1024,
	.words = TEXTS("KVPN"),
	.start = start,
	.run = run,
};
