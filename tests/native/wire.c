/* wire.c - the bytes that docs/protocol.md promises, from a client that shares no code with ours.
 */
#include <sys/mman.h>
#include <sys/socket.h>

#include "tests/native/fixture.h"

#define BOARD_DAEMON_NOTES 8
#define BOARD_FILLED 16
#define BOARD_DAEMON_LETTERS 32
#define BOARD_DAEMON_ASLEEP 64
#define BOARD_CLIENT_STEPS 128
#define BOARD_CLIENT_NOTES 136
#define BOARD_CLIENT_LETTERS 160
#define BOARD_LETTER_BYTES 168
#define BOARD_NOTES 256
#define BOARD_LETTER 8448
#define WINDOW 65536

struct plain {
	int fd;
	uint8_t *file;
	uint64_t nr_notes;
};

static uint64_t number(const uint8_t *bytes, int len_bytes)
{
	uint64_t value = 0;

	while (len_bytes--)
		value = value << 8 | bytes[len_bytes];
	return value;
}

static _Atomic uint64_t *word(const struct plain *plain, size_t offset)
{
	return (void *)(plain->file + offset);
}

static void say(const struct plain *plain, uint8_t type, const void *body, uint8_t len_bytes)
{
	const uint8_t header[16] = { 'K', 'V', 'P', 'N', type, [8] = len_bytes };

	send_bytes(plain->fd, header, sizeof(header));
	send_bytes(plain->fd, body, len_bytes);
}

static void greet(struct plain *plain)
{
	static const uint8_t hello[40] = { [0] = 1, [4] = 1, [8] = 1 };
	union {
		struct cmsghdr header;
		char bytes[CMSG_SPACE(sizeof(int))];
	} control;
	uint8_t header[16], body[48];
	struct msghdr message = { .msg_iov = &(struct iovec){ header, sizeof(header) },
				  .msg_iovlen = 1 };
	int fd;

	say(plain, 1, hello, sizeof(hello));
	do {
		message.msg_control = &control;
		message.msg_controllen = sizeof(control);
		require(recvmsg(plain->fd, &message, 0) == sizeof(header));
	} while (header[4] == 5);
	require(!memcmp(header, "KVPN\2\0\0\0\x30\0\0\0\0\0\0", 16) && message.msg_controllen);
	require(recv(plain->fd, body, sizeof(body), MSG_WAITALL) == sizeof(body));
	require(number(body, 4) == 1 && number(body + 4, 4) == 256 && number(body + 8, 4) == 8192);
	require(number(body + 16, 8) == 8 * MIB);
	memcpy(&fd, control.bytes + CMSG_LEN(0), sizeof(fd));
	require(ftruncate(fd, 0) && errno == EPERM);
	plain->file = mmap(NULL, number(body + 24, 8), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	require(plain->file != MAP_FAILED && !close(fd));
}

/* One item, in the namespace whose key and id are zeros. */
static void request(const struct plain *plain, uint8_t op, uint8_t key, uint8_t len_bytes)
{
	const uint8_t body[112 + 40] = { [0] = op, [12] = 1, [112] = key, [144] = len_bytes };

	say(plain, 6, body, sizeof(body));
}

/* A probe of one item. */
static void leave_letter(const struct plain *plain, uint64_t count, uint8_t key, uint64_t len_bytes)
{
	const uint8_t letter[16 + 112 + 40] = {
		'K', 'V', 'P', 'N', 6, [8] = 152, [16] = 1, [28] = 1, [128] = key
	};

	memcpy(plain->file + BOARD_LETTER, letter, sizeof(letter));
	*word(plain, BOARD_LETTER_BYTES) = htole64(len_bytes);
	*word(plain, BOARD_CLIENT_LETTERS) = htole64(count);
	say(plain, 4, "", 0);
	await_condition(le64toh(*word(plain, BOARD_DAEMON_LETTERS)) == count);
}

/* Returns the note's place in the window. */
static uint8_t *expect_note(struct plain *plain, uint32_t kind, int32_t status, uint64_t len_bytes)
{
	const uint8_t *note = plain->file + BOARD_NOTES + 32 * plain->nr_notes;

	await_condition(le64toh(*word(plain, BOARD_DAEMON_NOTES)) > plain->nr_notes);
	require(number(note, 4) == kind && (int32_t)number(note + 4, 4) == status);
	require(number(note + 16, 8) == len_bytes);
	return plain->file + WINDOW + (kind == 3 ? 0 : number(note + 8, 8));
}

static void finish_note(struct plain *plain)
{
	*word(plain, BOARD_CLIENT_NOTES) = htole64(++plain->nr_notes);
	*word(plain, BOARD_CLIENT_STEPS) = htole64(plain->nr_notes);
	if (atomic_exchange(word(plain, BOARD_DAEMON_ASLEEP), 0))
		say(plain, 4, "", 0);
}

static void finish_request(struct plain *plain)
{
	finish_note(plain);
	expect_note(plain, 3, 0, 0);
	finish_note(plain);
}

START_TEST(test_a_client_that_follows_the_document_puts_and_gets)
{
	struct test_daemon daemon;
	struct plain plain = { 0 };
	const uint8_t *value;

	launch(&daemon, NULL, "--ram 32M");
	plain.fd = dial(daemon.socket);
	greet(&plain);

	request(&plain, 3, 'k', 6);
	memcpy(expect_note(&plain, 2, 0, 6), "hello", 6);
	finish_note(&plain);
	expect_note(&plain, 1, 0, 0);
	finish_request(&plain);

	request(&plain, 2, 'k', 200);
	value = expect_note(&plain, 1, 0, 6);
	await_condition(le64toh(*word(&plain, BOARD_FILLED)) == 6);
	require(!memcmp(value, "hello", 6));
	finish_request(&plain);

	leave_letter(&plain, 1, 'k', 168);
	expect_note(&plain, 1, 0, 6);
	finish_request(&plain);

	request(&plain, 2, 'k', 5);
	expect_note(&plain, 1, -34, 6);
	finish_request(&plain);
	request(&plain, 4, 'k', 0);
	expect_note(&plain, 1, 0, 0);
	finish_request(&plain);
	request(&plain, 1, 'k', 0);
	expect_note(&plain, 1, -2, 0);
	finish_request(&plain);

	/* The daemon reads no further than a letter's place, whose zeros are no message. */
	leave_letter(&plain, 2, 'k', UINT64_MAX);
	require_error(await_farewell(plain.fd), -EPROTO, "native protocol");
	close(plain.fd);
	daemon_finish(&daemon);
}
END_TEST

void add_native_wire_tests(TCase *tcase)
{
	tcase_add_test(tcase, test_a_client_that_follows_the_document_puts_and_gets);
}
