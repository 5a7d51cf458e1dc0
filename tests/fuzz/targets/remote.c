/*
 * remote.c - whatever a server replies, a line gives each call one reply or fails with the cause,
 * the map of slots stays whole, and only an intact header or marker is taken.
 *
 * The line is given one end of a socket pair. No node that a reply names is connected to.
 */
#include <sys/socket.h>
#include <unistd.h>

#include "daemon/remote/line.h"
#include "tests/fuzz/harness/fuzz.h"

#define VALUE_BYTES 100

enum {
	SLOTS,
	MARKER,
	HEADER,
	LENGTH,
	NR_CALLS
};

static const struct kvp_key key = { { 7 } };
static struct kvp_url url;

static void check_owner(struct kvp_nodes *nodes, uint16_t slot, const struct kvp_node_name *name)
{
	int owner = kvp_nodes_owner(nodes, slot);

	require(slot < KVP_NR_SLOTS && owner >= 0 && owner < KVP_MAX_NODES && name->port);
	require(!*name->host || kvp_is_host(name->host, strlen(name->host)));
}

static void take_reply(struct kvp_nodes *nodes, const struct kvp_call *call,
		       const redisReply *reply)
{
	struct kvp_redirect redirect;
	struct kvp_slot_range range;

	require(call->result <= call->sink_bytes);
	if (call->is_check) {
		kvp_nodes_set_map(nodes, 0, reply);
		for (size_t i = 0; i < reply->elements; i++)
			if (kvp_slot_range_parse(reply->element[i], &range))
				check_owner(nodes, range.last, &range.primary);
	} else if (reply->type == REDIS_REPLY_ERROR && kvp_redirect_parse(reply->str, &redirect)) {
		int node = kvp_nodes_redirect(nodes, 0, &redirect);

		if (redirect.is_final) {
			check_owner(nodes, redirect.slot, &redirect.to);
			require(kvp_nodes_owner(nodes, redirect.slot) == node);
		}
	}
}

static void check_records(const struct kvp_call *calls, uint64_t stored_bytes)
{
	struct kvp_marker marker;
	struct kvp_header header;

	if (kvp_marker_decode(calls[MARKER].sink, calls[MARKER].result, &key, 0, &marker))
		require(marker.epoch == 3);
	if (kvp_header_decode(calls[HEADER].sink, stored_bytes, &key, &header))
		require(header.value_bytes == VALUE_BYTES && header.checksum == 5);
}

static int take_replies(struct kvp_line *line, struct kvp_nodes *nodes, uint64_t *stored_bytes)
{
	static char scratch[KVP_PIECE_BYTES];
	int err = kvp_line_receive(line, scratch);

	while (!err) {
		struct kvp_call *call;
		redisReply *reply;

		err = kvp_line_next(line, &call, &reply);
		if (!call)
			break;
		require(call->outcome == KVP_CALL_PENDING);
		call->outcome = KVP_CALL_DONE;
		take_reply(nodes, call, reply);
		*stored_bytes = reply->integer;
		freeReplyObject(reply);
	}
	return err;
}

static void run(struct input input)
{
	uint8_t mode = take_number(&input, 1);
	const struct kvp_server_key name = { "k", 0 };
	struct kvp_nodes *nodes = kvp_nodes_create(&url, "fuzz");
	struct kvp_call calls[NR_CALLS];
	struct kvp_greeting greeting;
	uint64_t stored_bytes = 0;
	struct kvp_line line;
	int ends[2], err = 0;

	require(nodes && !socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends));
	line = (struct kvp_line){ .fd = ends[0] };
	require_ok(kvp_greeting_init(&greeting, &url));
	require_ok(kvp_line_begin(&line, &(struct kvp_target){ 0 }, &greeting));
	line.nr_greetings = mode & 1 ? 2 : 0;
	kvp_call_slots(&calls[SLOTS], 0);
	kvp_call_read(&calls[MARKER], &name, 0, allocate(KVP_MARKER_BYTES + 1),
		      KVP_MARKER_BYTES + 1);
	kvp_call_read(&calls[HEADER], &name, 0, allocate(KVP_HEADER_BYTES), KVP_HEADER_BYTES);
	kvp_call_on_key(&calls[LENGTH], "STRLEN", &name);
	calls[LENGTH].is_asking = mode & 2;
	for (int i = 0; i < NR_CALLS; i++)
		kvp_line_add(&line, &calls[i]);
	while (!err && line.first && input.len_bytes) {
		struct input part = take_bytes(&input, 5 + mode / 4 * 4);

		require_ok(kvp_line_send(&line));
		require(write(ends[1], part.at, part.len_bytes) == (ssize_t)part.len_bytes);
		err = take_replies(&line, nodes, &stored_bytes);
	}
	require_cause(err);
	check_records(calls, stored_bytes);
	require(kvp_nodes_census(nodes).nr_up <= kvp_nodes_census(nodes).nr_nodes);
	kvp_line_end(&line);
	kvp_line_close(&line);
	close(ends[1]);
	free(calls[MARKER].sink);
	free(calls[HEADER].sink);
	kvp_nodes_free(nodes);
}

static void start(void)
{
	uint8_t marker[KVP_MARKER_BYTES], header[KVP_HEADER_BYTES];
	struct stream seed;

	require_ok(kvp_url_parse("unix://:secret@/unused?db=1", &url));
	kvp_marker_encode(marker, &key, 0, 3);
	kvp_header_encode(header, &key, &(struct kvp_header){ VALUE_BYTES, .checksum = 5 });
	stream_open(&seed);
	fprintf(seed.out, "0*0\r\n$%zu\r\n", sizeof(marker));
	fwrite(marker, sizeof(marker), 1, seed.out);
	fprintf(seed.out, "\r\n$%zu\r\n", sizeof(header));
	fwrite(header, sizeof(header), 1, seed.out);
	fprintf(seed.out, "\r\n:%d\r\n", KVP_HEADER_BYTES + VALUE_BYTES);
	stream_add_as_seed(&seed);
}

const struct target remote_target = {
	.name = "remote",
	.quick_runs = 1000,
	.max_bytes = 1024,
	.seeds = TEXTS("2*2\r\n*3\r\n:0\r\n:99\r\n*2\r\n$9\r\n127.0.0.1\r\n:7000\r\n"
		       "*3\r\n:100\r\n:163\r\n*2\r\n$-1\r\n:7001\r\n"
		       "-MOVED 5 [::1]:7002\r\n-ASK 6 :7003\r\n+OK\r\n-WRONGTYPE no\r\n",
		       "\5+OK\r\n+OK\r\n-ERR no cluster\r\n$0\r\n\r\n$-1\r\n:0\r\n"),
	.words = TEXTS("\r\n", "*1\r\n", "*-1\r\n", "2147483647", "16383", "-WRONGPASS "),
	.start = start,
	.run = run,
};
