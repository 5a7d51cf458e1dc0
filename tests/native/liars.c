/* liars.c - a client against a mock daemon that breaks the protocol. */
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "tests/native/fixture.h"

#define WINDOW_BYTES (64 * KIB)
#define FILE_BYTES (KVP_WIRE_WINDOW_OFFSET + WINDOW_BYTES)
#define ROOM_BYTES 1000
#define RESULT(...) \
	{ \
		.kind = KVP_NOTE_RESULT, __VA_ARGS__ \
	}
#define GRANT(...) \
	{ \
		.kind = KVP_NOTE_GRANT, __VA_ARGS__ \
	}

/* How the mock departs from an honest daemon. It posts its notes, and then an end. */
struct script {
	const char *cause; /* in the client's message; NULL if it times out or succeeds */
	uint32_t version;
	bool is_unsealed, is_short, lacks_file;
	enum kvp_block_op op;
	uint32_t reply_bytes; /* that a reply in the place of notes claims to have */
	int32_t reply_status;
	struct kvp_wire_note notes[2];
	uint64_t nr_extra_notes;
	bool never_fills, revokes;
	enum kvp_wire_type chatter; /* sent every few milliseconds in the place of an answer */
	uint64_t chatter_ns; /* and then a reply. 0: for ever */
};

struct mock {
	const struct script *script;
	struct test_daemon folder;
	int listener;
	pthread_t thread;
	struct kvp_link link;
	struct kvp_wire_board *board;
};

static bool take_message(int fd)
{
	struct kvp_wire_header header;
	char body[512];

	if (recv(fd, &header, sizeof(header), MSG_WAITALL) != sizeof(header))
		return false;
	require(!kvp_wire_decode_header(&header) && header.body_bytes <= sizeof(body));
	return !header.body_bytes || recv(fd, body, header.body_bytes, MSG_WAITALL) > 0;
}

static void welcome(struct mock *mock)
{
	const struct script *script = mock->script;
	struct kvp_wire_welcome body = { .version = script->version ? script->version : 1,
					 .max_items = KVP_WIRE_MAX_ITEMS,
					 .max_probe_items = KVP_WIRE_MAX_ITEMS,
					 .file_bytes = FILE_BYTES + script->is_short,
					 .instance = 1 };
	struct kvp_wire_header header = kvp_wire_header(KVP_WIRE_WELCOME, sizeof(body));
	struct iovec parts[] = { { &header, sizeof(header) }, { &body, sizeof(body) } };
	int fd = memfd_create("mock", MFD_CLOEXEC | MFD_ALLOW_SEALING);

	require(fd >= 0 && !ftruncate(fd, FILE_BYTES));
	require(script->is_unsealed || !fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK));
	mock->board = mmap(NULL, FILE_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	require(mock->board != MAP_FAILED);
	pattern_fill((char *)mock->board + KVP_WIRE_WINDOW_OFFSET, WINDOW_BYTES, 0, 1);
	kvp_wire_swap_welcome(&body);
	kvp_link_send(&mock->link, parts, ARRAY_SIZE(parts), script->lacks_file ? -1 : fd);
	close(fd);
}

static void post_notes(struct mock *mock)
{
	const struct script *script = mock->script;
	struct kvp_wire_board *board = mock->board;
	uint64_t count = 0;

	for (; count < ARRAY_SIZE(script->notes) && script->notes[count].kind; count++) {
		board->notes[count] = script->notes[count];
		kvp_wire_swap_note(&board->notes[count]);
	}
	board->notes[count++].kind = htole32(KVP_NOTE_END);
	kvp_wire_store(&board->daemon.is_revoked, script->revokes);
	kvp_wire_store(&board->daemon.filled_bytes, script->never_fills ? 10 : UINT64_MAX);
	kvp_wire_store(&board->daemon.notes, count + script->nr_extra_notes);
	kvp_link_signal(mock->link.fd, KVP_WIRE_NUDGE);
}

static void answer(struct mock *mock)
{
	const struct script *script = mock->script;
	uint64_t end_ns = script->chatter_ns ? kvp_now_ns() + script->chatter_ns : UINT64_MAX;
	struct {
		struct kvp_wire_header header;
		struct kvp_wire_reply reply;
	} message = { .header = kvp_wire_header(KVP_WIRE_REPLY, script->reply_bytes),
		      .reply.status = (int32_t)htole32(script->reply_status) };

	while (script->chatter && kvp_now_ns() < end_ns) {
		kvp_link_signal(mock->link.fd, script->chatter);
		if (poll(&(struct pollfd){ .fd = mock->link.fd, .events = POLLIN }, 1, 2))
			return;
	}
	if (script->reply_bytes)
		send_bytes(mock->link.fd, &message, sizeof(message));
	else
		post_notes(mock);
}

/* It serves one connection, and one request on it. */
static void *serve(void *arg)
{
	struct mock *mock = arg;
	int fd = accept4(mock->listener, NULL, NULL, SOCK_CLOEXEC);

	require(fd >= 0 && !close(mock->listener) && take_message(fd));
	kvp_link_init(&mock->link, fd);
	welcome(mock);
	if (take_message(fd))
		answer(mock);
	take_message(fd);
	munmap(mock->board, FILE_BYTES);
	close(fd);
	return NULL;
}

static void mock_start(struct mock *mock, const struct script *script)
{
	struct sockaddr_un name = { .sun_family = AF_UNIX };

	mock->script = script;
	daemon_prepare(&mock->folder, NULL);
	memcpy(name.sun_path, mock->folder.socket, sizeof(name.sun_path));
	mock->listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
	require(!bind(mock->listener, (struct sockaddr *)&name, sizeof(name)));
	require(!listen(mock->listener, 4) && !pthread_create(&mock->thread, NULL, serve, mock));
}

static void mock_finish(struct mock *mock)
{
	pthread_join(mock->thread, NULL);
	daemon_finish(&mock->folder);
}

static const struct script bad_welcomes[] = {
	{ "chose protocol version 7", .version = 7 },
	{ "unsealed", .is_unsealed = true },
	{ "too short", .is_short = true },
	{ "missing", .lacks_file = true },
};

START_TEST(test_a_bad_welcome_fails_the_opening_and_leaks_no_descriptor)
{
	const struct test_daemon self = { .pid = getpid() };
	uint32_t nr_descriptors = daemon_nr_descriptors(&self);
	struct kvp_config config;
	struct kvp_pager *pager;
	struct mock mock;

	mock_start(&mock, &bad_welcomes[_i]);
	config = attach_config(mock.folder.socket, NULL, GENEROUS_NS);
	require_error(kvp_pager_open(&config, &pager), -ENOTCONN, bad_welcomes[_i].cause);
	mock_finish(&mock);
	require(daemon_nr_descriptors(&self) == nr_descriptors);
}
END_TEST

static const struct script bad_answers[] = {
	{ "does not fit", .notes = { RESULT(.len_bytes = ROOM_BYTES + 1) } },
	{ "does not fit", .notes = { RESULT(.offset = WINDOW_BYTES - 9, .len_bytes = 10) } },
	{ "does not fit", .notes = { RESULT(.offset = UINT64_MAX - 4, .len_bytes = 10) } },
	{ "does not fit", .notes = { RESULT(.len_bytes = 0) } },
	{ "does not fit", .notes = { RESULT(.status = 1, .len_bytes = 10) } },
	{ "does not fit", .notes = { RESULT(.status = -ERANGE, .len_bytes = 10) } },
	{ "does not fit", .notes = { GRANT(.len_bytes = ROOM_BYTES) } },
	{ "does not fit", .op = KVP_BLOCK_PUT, .notes = { GRANT(.len_bytes = ROOM_BYTES + 1) } },
	{ "does not fit", .op = KVP_BLOCK_PUT,
	  .notes = { GRANT(.offset = WINDOW_BYTES, .len_bytes = ROOM_BYTES) } },
	{ "more notes", .op = KVP_BLOCK_PUT,
	  .notes = { GRANT(.len_bytes = ROOM_BYTES), GRANT(.len_bytes = ROOM_BYTES) } },
	{ "never given", .op = KVP_BLOCK_PUT, .notes = { RESULT(.status = 0) } },
	{ "more notes", .notes = { RESULT(.status = -ENOENT), RESULT(.len_bytes = 10) } },
	{ .cause = "before its last item" },
	{ "impossible", .notes = { RESULT(.len_bytes = 10) }, .nr_extra_notes = KVP_WIRE_NOTES },
	{ "took its shared memory back", .notes = { RESULT(.len_bytes = 10) }, .revokes = true },
	{ "for a reply", .reply_bytes = UINT32_MAX },
	{ "in the place of notes", .reply_bytes = sizeof(struct kvp_wire_reply) },
	{ "Input/output error", .reply_bytes = sizeof(struct kvp_wire_reply),
	  .reply_status = -EIO },
	{ .notes = { RESULT(.len_bytes = ROOM_BYTES) }, .never_fills = true },
	{ .chatter = KVP_WIRE_NUDGE },
	{ .chatter = KVP_WIRE_PULSE },
};

static void keep_warning(void *text, enum kvp_log_level level, const char *message)
{
	if (level == KVP_LOG_WARNING && !*(char *)text)
		snprintf(text, KVP_MESSAGE_BYTES, "%s", message);
}

/* Gives the status of one item, whose buffer is longer than it says. */
static int run_against(const struct script *script, uint64_t deadline_ns, char *warning)
{
	struct kvp_config config;
	struct attached client;
	struct parcel *parcel;
	struct mock mock;
	int status;

	mock_start(&mock, script);
	config = attach_config(mock.folder.socket, NULL, deadline_ns);
	config.store_deadline_ns = deadline_ns;
	config.log = keep_warning;
	config.log_context = warning;
	client = attach_with(&config);
	parcel = parcel_create(client.space, script->op ? script->op : KVP_BLOCK_GET, 0, 1,
			       2 * ROOM_BYTES);
	pattern_fill(parcel->data + ROOM_BYTES, ROOM_BYTES, 0, 2);
	parcel->segments->len_bytes = parcel->len_bytes = ROOM_BYTES;
	require_ok(kvp_blocks_run(&parcel_fill(parcel, 3)->batch));
	status = parcel->batch.items->status;
	require(status || parcel_check(parcel, 1));
	require(pattern_is(parcel->data + ROOM_BYTES, ROOM_BYTES, 0, 2));
	parcel_free(parcel);
	kvp_pager_close(client.pager);
	mock_finish(&mock);
	return status;
}

START_TEST(test_the_mock_is_believed_while_it_is_honest)
{
	const struct script honest = { .notes = { RESULT(.len_bytes = ROOM_BYTES) } };
	char warning[KVP_MESSAGE_BYTES] = "";

	require(!run_against(&honest, GENEROUS_NS, warning));
}
END_TEST

START_TEST(test_a_bad_answer_is_a_miss_and_stays_inside_the_callers_buffer)
{
	const struct script *script = &bad_answers[_i];
	char warning[KVP_MESSAGE_BYTES] = "";

	require(run_against(script, script->cause ? GENEROUS_NS : BRIEF_NS / 4, warning) ==
		(script->op == KVP_BLOCK_PUT ? -ENOTCONN : -ENOENT));
	require_msg(strstr(warning, script->cause ? script->cause : "blocks miss"), "%s", warning);
}
END_TEST

/* A loaded machine may keep the mock from its pulses, so it gets longer deadlines until it can. */
START_TEST(test_a_flush_outlasts_the_deadline_while_there_are_pulses)
{
	int err = -ENOTCONN;

	for (uint64_t deadline_ns = BRIEF_NS; err && deadline_ns < 64 * BRIEF_NS;
	     deadline_ns *= 2) {
		const struct script busy = { .chatter = KVP_WIRE_PULSE,
					     .chatter_ns = 3 * deadline_ns,
					     .reply_bytes = sizeof(struct kvp_wire_reply) };
		struct kvp_config config;
		struct attached client;
		struct mock mock;

		mock_start(&mock, &busy);
		config = attach_config(mock.folder.socket, NULL, deadline_ns);
		config.store_deadline_ns = 1;
		client = attach_with(&config);
		err = kvp_pager_flush(client.pager);
		kvp_pager_close(client.pager);
		mock_finish(&mock);
	}
	require(!err);
}
END_TEST

void add_native_liar_tests(TCase *tcase)
{
	tcase_add_loop_test(tcase, test_a_bad_welcome_fails_the_opening_and_leaks_no_descriptor, 0,
			    ARRAY_SIZE(bad_welcomes));
	tcase_add_test(tcase, test_the_mock_is_believed_while_it_is_honest);
	tcase_add_loop_test(tcase, test_a_bad_answer_is_a_miss_and_stays_inside_the_callers_buffer,
			    0, ARRAY_SIZE(bad_answers));
	tcase_add_test(tcase, test_a_flush_outlasts_the_deadline_while_there_are_pulses);
}
