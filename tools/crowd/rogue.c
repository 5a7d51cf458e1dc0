/*
 * rogue.c - a client that is slow or malformed, in another way on each connection.
 *
 * It starts from a correct hello and request, so that it gets deep into the daemon. Its name and
 * its namespace are random, so no change to them can touch what another client has stored.
 */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/random.h"
#include "base/util.h"
#include "pager/client/wire.h"
#include "tools/crowd/client.h"
#include "tools/process.h"

#define MAX_ITEMS 8
#define POLL_US 2000
#define FLOOD_REQUESTS 1000
#define LONG_HOLD_ONE_IN 32
#define SHORT_HOLD_SECONDS 0.05

enum misdeed {
	MISDEED_NOISE,
	MISDEED_CUT, /* stops anywhere, even before its first byte */
	MISDEED_DRIBBLE,
	MISDEED_GARBLE,
	MISDEED_ABANDON, /* asks, and neither takes its results nor gives its values */
	MISDEED_FLOOD, /* the same many times over */
	MISDEED_SCRIBBLE, /* over the memory that it shares with the daemon */
	NR_MISDEEDS,
};

struct rogue {
	struct kvp_board *board;
	uint64_t rng;
	int fd;
	uint8_t script[KVP_WIRE_MAX_HELLO_BYTES + KIB];
	uint32_t hello_bytes, len_bytes;
};

static void fill_noise(struct rogue *rogue, void *data, size_t len_bytes)
{
	for (size_t i = 0; i < len_bytes; i++)
		((uint8_t *)data)[i] = (uint8_t)kvp_random(&rogue->rng);
}

static void add(struct rogue *rogue, const void *data, uint32_t len_bytes)
{
	memcpy(rogue->script + rogue->len_bytes, data, len_bytes);
	rogue->len_bytes += len_bytes;
}

static void add_header(struct rogue *rogue, enum kvp_wire_type type, uint32_t body_bytes)
{
	struct kvp_wire_header header = kvp_wire_header(type, body_bytes);

	add(rogue, &header, sizeof(header));
}

static void add_hello(struct rogue *rogue)
{
	const char *password = rogue->board->config->password ? rogue->board->config->password : "";
	uint32_t password_bytes = strnlen(password, KVP_WIRE_MAX_PASSWORD_BYTES);
	struct kvp_wire_hello hello = { KVP_WIRE_MIN_VERSION, KVP_WIRE_MAX_VERSION,
					KVP_WIRE_ROLE_CACHE, password_bytes, .epoch = 1 };

	fill_noise(rogue, hello.client_id, sizeof(hello.client_id));
	kvp_wire_swap_hello(&hello);
	add_header(rogue, KVP_WIRE_HELLO, sizeof(hello) + password_bytes);
	add(rogue, &hello, sizeof(hello));
	add(rogue, password, password_bytes);
	rogue->hello_bytes = rogue->len_bytes;
}

/* Half are puts, for which the daemon sets room aside. */
static void add_request(struct rogue *rogue)
{
	uint32_t nr_items = 1 + kvp_random_below(&rogue->rng, MAX_ITEMS);
	uint32_t op = KVP_BLOCK_PROBE + kvp_random_below(&rogue->rng, 6);
	struct kvp_wire_blocks blocks = { op > KVP_BLOCK_DELETE ? KVP_BLOCK_PUT : op,
					  .nr_items = nr_items };
	bool has_values = blocks.op == KVP_BLOCK_PUT || blocks.op == KVP_BLOCK_GET;
	struct kvp_wire_item item;

	fill_noise(rogue, &blocks.space.key, sizeof(blocks.space.key));
	memcpy(blocks.space.id.digest, blocks.space.key.bytes, sizeof(blocks.space.id.digest));
	kvp_wire_swap_blocks(&blocks);
	add_header(rogue, KVP_WIRE_BLOCKS, sizeof(blocks) + nr_items * sizeof(item));
	add(rogue, &blocks, sizeof(blocks));
	for (uint32_t i = 0; i < nr_items; i++) {
		uint64_t len_bytes =
			1 + kvp_random_below(&rogue->rng, rogue->board->config->block_bytes);

		fill_noise(rogue, &item.key, sizeof(item.key));
		item.len_bytes = htole64(has_values ? len_bytes : 0);
		add(rogue, &item, sizeof(item));
	}
}

/* It never waits for the daemon, which may be stopped. */
static bool say(struct rogue *rogue, const void *data, uint32_t len_bytes)
{
	return send(rogue->fd, data, len_bytes, MSG_DONTWAIT | MSG_NOSIGNAL) == (ssize_t)len_bytes;
}

static void dribble(struct rogue *rogue)
{
	for (uint32_t at = 0; at < rogue->len_bytes && !rogue->board->ending; at++) {
		if (!say(rogue, rogue->script + at, 1))
			return;
		usleep(kvp_random_below(&rogue->rng, POLL_US));
	}
}

static void garble(struct rogue *rogue)
{
	for (uint32_t count = 1 + kvp_random_below(&rogue->rng, 4); count; count--)
		fill_noise(rogue, rogue->script + kvp_random_below(&rogue->rng, rogue->len_bytes),
			   1);
}

static void flood(struct rogue *rogue)
{
	for (int i = 0; i < FLOOD_REQUESTS; i++)
		if (!say(rogue, rogue->script + rogue->hello_bytes,
			 rogue->len_bytes - rogue->hello_bytes))
			return;
}

/* The descriptor that comes with the welcome, or -1. */
static int receive_file(struct rogue *rogue)
{
	union {
		struct cmsghdr header;
		char bytes[CMSG_SPACE(sizeof(int))];
	} control = { 0 };
	char first;
	struct iovec part = { &first, 1 };
	struct msghdr message = { .msg_iov = &part,
				  .msg_iovlen = 1,
				  .msg_control = &control,
				  .msg_controllen = sizeof(control) };
	const struct timeval timeout = { .tv_usec = 200000 };
	int fd = -1;

	setsockopt(rogue->fd, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof(timeout));
	if (recvmsg(rogue->fd, &message, MSG_CMSG_CLOEXEC) > 0 && message.msg_controllen &&
	    control.header.cmsg_type == SCM_RIGHTS)
		memcpy(&fd, CMSG_DATA(&control.header), sizeof(fd));
	return fd;
}

/* Small numbers pass for progress, and large ones should not. */
static void scribble(struct rogue *rogue)
{
	const size_t nr_words = 2 * sizeof(struct kvp_wire_side) / sizeof(uint64_t);
	int fd = receive_file(rogue);
	_Atomic uint64_t *words = fd < 0 ? MAP_FAILED :
					   mmap(NULL, sizeof(struct kvp_wire_board),
						PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	struct kvp_wire_header nudge = kvp_wire_header(KVP_WIRE_NUDGE, 0);

	if (fd >= 0)
		close(fd);
	if (words == MAP_FAILED)
		return;
	for (int round = 0; round < 8; round++) {
		uint32_t shift = kvp_random_below(&rogue->rng, 4) ? 61 : 0;

		for (size_t i = 0; i < nr_words; i++)
			kvp_wire_store(&words[i], kvp_random(&rogue->rng) >> shift);
		say(rogue, &nudge, sizeof(nudge));
		usleep(POLL_US);
	}
	munmap(words, sizeof(struct kvp_wire_board));
}

static void misbehave(struct rogue *rogue, enum misdeed misdeed)
{
	rogue->len_bytes = 0;
	add_hello(rogue);
	add_request(rogue);
	if (misdeed == MISDEED_NOISE)
		fill_noise(rogue, rogue->script, rogue->len_bytes);
	if (misdeed == MISDEED_CUT)
		rogue->len_bytes = kvp_random_below(&rogue->rng, rogue->len_bytes);
	if (misdeed == MISDEED_GARBLE)
		garble(rogue);
	if (misdeed == MISDEED_DRIBBLE)
		dribble(rogue);
	else
		say(rogue, rogue->script, rogue->len_bytes);
	if (misdeed == MISDEED_FLOOD)
		flood(rogue);
	if (misdeed == MISDEED_SCRIBBLE)
		scribble(rogue);
}

/* At times for so long that a client which had to wait for it has hung. */
static void hold(struct rogue *rogue)
{
	double seconds = kvp_random_below(&rogue->rng, LONG_HOLD_ONE_IN) ?
				 SHORT_HOLD_SECONDS * kvp_random_unit(&rogue->rng) :
				 1.1 * rogue->board->config->hang_seconds;
	uint64_t until_ns = kvp_now_ns() + kvp_seconds_ns(seconds);

	do
		usleep(5 * POLL_US);
	while (!rogue->board->ending && kvp_now_ns() < until_ns);
}

void kvp_crowd_rogue(struct kvp_board *board, uint64_t seed)
{
	struct rogue rogue = { .board = board, .rng = seed };

	do {
		if (kvp_socket_connect(board->config->socket, &rogue.fd)) {
			usleep(10 * POLL_US);
			continue;
		}
		board->counts[KVP_COUNT_ROGUE_CONNECTIONS]++;
		misbehave(&rogue, kvp_random_below(&rogue.rng, NR_MISDEEDS));
		hold(&rogue);
		close(rogue.fd);
	} while (!board->ending);
}
