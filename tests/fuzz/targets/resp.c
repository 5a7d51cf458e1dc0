/*
 * resp.c - a conversation with a real tenant gives whole replies, the same ones however it is
 * split, and leaves no buffer behind.
 *
 * This file stands in for the event loop, so that the splits are exact. In an input, BULK and a
 * byte stand for that many KiB.
 */
#include <unistd.h>

#include "daemon/resp/session.h"
#include "tests/fuzz/harness/daemon.h"

#define BULK "\xff"
#define MAX_BULK_BYTES (300 * KIB)
#define MAX_WRITES 48

static struct kvp_daemon *server;
/* The last is for peers without a tenant. */
static struct kvp_resp_home homes[NR_TENANTS + 1];

static void collect(int fd, FILE *replies)
{
	static char bytes[64 * KIB];
	ssize_t len_bytes;

	while ((len_bytes = read(fd, bytes, sizeof(bytes))) > 0)
		fwrite(bytes, 1, len_bytes, replies);
}

/* Returns false once the session has ended. */
static bool take_turns(struct kvp_resp_session *session, int fd, FILE *replies)
{
	enum kvp_resp_stop stop = KVP_RESP_YIELDS;

	do {
		for (session->home = homes; session->home->tenant != session->peer->tenant;)
			session->home++;
		stop = kvp_resp_turn(session, stop == KVP_RESP_WANTS_WORKER, true);
		if (session->holds_replies)
			stop = kvp_resp_send_held(session);
		require(stop != KVP_RESP_WANTS_ROOM);
		collect(fd, replies);
	} while (stop != KVP_RESP_ENDS &&
		 (stop != KVP_RESP_WANTS_INPUT || kvp_resp_buffer_used(&session->out)));
	return stop != KVP_RESP_ENDS;
}

static void converse(const struct stream *commands, bool is_stranger, size_t step_bytes,
		     struct stream *replies)
{
	static struct kvp_resp_session session;
	bool is_open = true;
	int fd;

	for (int i = 0; i < NR_TENANTS; i++)
		require_ok(kvp_namespace_invalidate(homes[i].space));
	stream_open(replies);
	kvp_resp_session_init(&session, daemon_admit(server, KVP_PROTOCOL_RESP, is_stranger, &fd),
			      1);
	(void)kvp_peer_login(session.peer, NULL, NULL);
	for (size_t done = 0; is_open && done < commands->len_bytes;) {
		ssize_t sent = write(fd, commands->bytes + done,
				     kvp_min(step_bytes, commands->len_bytes - done));

		done += sent > 0 ? sent : 0;
		is_open = take_turns(&session, fd, replies->out);
	}
	shutdown(fd, SHUT_WR);
	while (is_open)
		is_open = take_turns(&session, fd, replies->out);
	kvp_resp_session_end(&session);
	close(fd);
	fflush(replies->out);
	for (int i = 0; i < NR_TENANTS; i++)
		require(!homes[i].pool.lent_bytes && !homes[i].pool.promised_bytes);
}

/* Text of the peer's in an error must not begin a line of its own. */
static void check_replies(const struct stream *replies)
{
	const char *at = replies->bytes, *end = at + replies->len_bytes;
	long nr_owed = 0;

	while (at < end) {
		long number = strtol(at + 1, NULL, 10);
		char mark = *at;

		at += strcspn(at, "\r\n");
		require(strchr("+-:$*%_", mark) && !strncmp(at, "\r\n", 2));
		at += 2;
		nr_owed -= nr_owed > 0;
		if (mark == '*' || mark == '%')
			nr_owed += mark == '%' ? 2 * number : number;
		if (mark == '$' && number >= 0) {
			require(number + 2 <= end - at && !strncmp(at + number, "\r\n", 2));
			at += number + 2;
		}
	}
	require(!nr_owed);
}

static bool has_figures(const struct stream *replies)
{
	return memmem(replies->bytes, replies->len_bytes, "used_memory:", 12) ||
	       memmem(replies->bytes, replies->len_bytes, "keyspace_hits:", 14);
}

static void expand(struct input input, struct stream *commands)
{
	size_t left_bytes = MAX_BULK_BYTES;

	stream_open(commands);
	while (input.len_bytes) {
		int byte = (int)take_number(&input, 1);
		size_t len_bytes = byte == (uint8_t)*BULK ?
					   kvp_min(take_number(&input, 1) * KIB, left_bytes) :
					   0;

		left_bytes -= len_bytes;
		fprintf(commands->out, "%*s", (int)len_bytes, "");
		if (!len_bytes)
			fputc(byte, commands->out);
	}
	fflush(commands->out);
}

static void run(struct input input)
{
	uint8_t mode = take_number(&input, 1);
	struct stream commands, whole, split;
	bool is_stranger = mode & 1;

	expand(input, &commands);
	converse(&commands, is_stranger, SIZE_MAX, &whole);
	converse(&commands, is_stranger, commands.len_bytes / MAX_WRITES + 1 + mode / 2 % 8,
		 &split);
	check_replies(&whole);
	check_replies(&split);
	require(has_figures(&whole) || (split.len_bytes == whole.len_bytes &&
					!memcmp(split.bytes, whole.bytes, whole.len_bytes)));
	stream_close(&split);
	stream_close(&whole);
	stream_close(&commands);
}

static void stop(void)
{
	for (int i = 0; i < NR_TENANTS; i++) {
		kvp_resp_pool_destroy(&homes[i].pool);
		kvp_namespace_close(homes[i].space);
	}
}

static void start(void)
{
	server = daemon_start();
	for (int i = 0; i <= NR_TENANTS; i++) {
		struct kvp_resp_home *home = &homes[i];

		home->tenant = i < NR_TENANTS ? server->tenants[i] : NULL;
		home->stall_ns = UINT64_MAX / 4;
		/* So that one tenant's large records get notes. */
		home->has_store = i == 1;
		kvp_resp_pool_init(&home->pool, home->tenant);
		pthread_mutex_init(&home->noting, NULL);
		if (home->tenant)
			require_ok(kvp_resp_open_namespace(home->tenant->pager, &home->space));
	}
	atexit(stop);
}

#define GET_K "*2\r\n$3\r\nGET\r\n$1\r\nk\r\n"
#define SET_K "*3\r\n$3\r\nSET\r\n$1\r\nk\r\n"

const struct target resp_target = {
	.name = "resp",
	.quick_runs = 500,
	.max_bytes = 1024,
	.seeds = TEXTS(
		"0" SET_K "$1\r\nv\r\n" SET_K "$15\r\nfifteen letters\r\n" GET_K GET_K,
		"0set a 1 ex 9\nsetex b 5 2\npsetex c 1 3\nset d 4 pxat 1\nset d 5 nx\n"
		"mset e 6 f 7\nmget a x\nttl a\npttl b\nstrlen c\ntype d\nexists a a\n"
		"del a\nunlink b\nget a\n",
		"0multi\nset a 1\n" GET_K
		"multi\nexec\nmulti\nsave\nexec\nmulti\nping\ndiscard\nexec\n",
		"1get a\nauth no\nhello 3 auth b pb setname me\nget a\nauth pa\nhello 2\nquit\n",
		"0client id\nclient setname n\nclient getname\nclient setinfo a b\nselect 0\n"
		"echo x\nping y\nconfig get *m*\ncommand count\ncommand info get no\ncommand\n"
		"flushall sync\nsave\n",
		"0info\ninfo server\n",
		"3auth pb\n*4\r\n$5\r\nSETEX\r\n$1\r\nk\r\n$1\r\n9\r\n$131072\r\n" BULK
		"\x80\r\n" GET_K "mget k k\nttl k\nauth pa\n" GET_K,
		"2multi\n" SET_K "$20480\r\n" BULK "\x14\r\nexec\n*2\r\n$3\r\nGET\r\n$5120\r\n" BULK
		"\x05\r\n" GET_K),
	.words = TEXTS("\r\n", "\nmulti\n", "\nexec\n", GET_K, "*0\r\n", "flushdb", "exat",
		       "default", "9223372036854775807", "$4194305\r\n", BULK, "\"\\r\\n\""),
	.start = start,
	.run = run,
};
