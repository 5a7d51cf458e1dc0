/* courier.c - run calls on all nodes at once. */
#include "daemon/remote/courier.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>

#include "base/error.h"
#include "daemon/remote/tier.h"
#include "pager/hosting.h"

/* A connection that has gone stale, MOVED and ASK may each take one. */
#define MAX_HOPS 5
/* A node has the timeout for each so many bytes: long values get through, and trickles do not. */
#define STRIDE_BYTES MIB
#define WINDOW_SHARE 64
#define MAX_WINDOW_BYTES (8 * MIB)
#define STALE_NS (10 * KVP_SECOND_NS)

struct flight {
	int node;
	uint64_t deadline_ns;
	uint64_t stride_end_bytes;
};

/* One attempt at the calls that are pending. */
struct hop {
	struct kvp_courier *courier;
	struct flight flights[KVP_MAX_NODES];
	uint32_t nr_flights;
	bool is_unreachable[KVP_MAX_NODES];
};

struct kvp_courier *kvp_courier_create(struct kvp_remote *remote)
{
	struct kvp_courier *courier = calloc(1, sizeof(*courier));

	if (!courier)
		return NULL;
	courier->remote = remote;
	for (int node = 0; node < KVP_MAX_NODES; node++)
		courier->lines[node].fd = -1;
	return courier;
}

/* ---- The buffer ---- */

static void release_buffer(struct kvp_courier *courier)
{
	free(courier->buffer);
	if (courier->buffer_bytes)
		kvp_pager_uncharge(courier->remote->tenant->pager, courier->buffer_bytes);
	courier->buffer = NULL;
	courier->buffer_bytes = 0;
}

void kvp_courier_free(struct kvp_courier *courier)
{
	if (!courier)
		return;
	for (int node = 0; node < KVP_MAX_NODES; node++)
		kvp_line_close(&courier->lines[node]);
	release_buffer(courier);
	free(courier);
}

uint64_t kvp_courier_window_bytes(const struct kvp_courier *courier)
{
	return kvp_min(courier->remote->tenant->ram_bytes / WINDOW_SHARE, MAX_WINDOW_BYTES);
}

/* Not as a connection's buffer: clients that have used up that share would starve the tier. */
bool kvp_courier_reserve(struct kvp_courier *courier, uint64_t len_bytes)
{
	if (len_bytes <= courier->buffer_bytes)
		return true;
	release_buffer(courier);
	if (kvp_pager_charge(courier->remote->tenant->pager, len_bytes))
		return false;
	courier->buffer_bytes = len_bytes;
	courier->buffer = malloc(len_bytes);
	if (!courier->buffer)
		release_buffer(courier);
	return courier->buffer;
}

void kvp_courier_rest(struct kvp_courier *courier)
{
	if (courier->buffer_bytes > kvp_courier_window_bytes(courier))
		release_buffer(courier);
	courier->used_ns = kvp_now_ns();
}

bool kvp_courier_is_stale(const struct kvp_courier *courier)
{
	return kvp_now_ns() > courier->used_ns + STALE_NS;
}

/* ---- Failures ---- */

static void blame(struct kvp_remote *remote, int node, uint64_t serial, int err)
{
	if (!kvp_nodes_mark_down(remote->nodes, node, serial, kvp_error_message()))
		return;
	kvp_count(err == -ETIMEDOUT ? &remote->counters.timeouts : &remote->counters.errors, 1);
	kvp_keeper_alert(remote->keeper);
}

/* Every call may be repeated, so those on a connection that was merely stale stay pending. */
static void abandon(struct kvp_courier *courier, int node, int err)
{
	struct kvp_line *line = &courier->lines[node];

	kvp_line_close(line);
	if (line->is_reused && (err == -ECONNRESET || err == -EPIPE))
		return;
	if (err != -ECANCELED)
		blame(courier->remote, node, line->serial, err);
	for (struct kvp_call *call = line->first; call; call = call->next)
		call->outcome = KVP_CALL_FAILED;
}

/* ---- Replies ---- */

static bool is_unusable(const char *error)
{
	static const char *const codes[] = { "NOAUTH", "LOADING", "BUSY", "DENIED", "MASTERDOWN" };

	for (size_t i = 0; i < ARRAY_SIZE(codes); i++)
		if (kvp_error_is(error, codes[i]))
			return true;
	/* It says so unasked, and hangs up. */
	return strstr(error, "ERR max number of clients") == error;
}

static void take_error(struct kvp_remote *remote, int node, struct kvp_call *call,
		       const char *error)
{
	struct kvp_redirect redirect;

	if (kvp_error_is(error, "WRONGTYPE")) {
		call->outcome = KVP_CALL_WRONG_TYPE;
	} else if (kvp_redirect_parse(error, &redirect)) {
		call->node = kvp_nodes_redirect(remote->nodes, node, &redirect);
		call->is_asking = !redirect.is_final;
		call->outcome = call->node == KVP_NO_NODE ? KVP_CALL_FAILED : KVP_CALL_PENDING;
		if (redirect.is_final)
			kvp_keeper_alert(remote->keeper);
	} else {
		call->outcome = KVP_CALL_FAILED;
		kvp_count(&remote->counters.errors, 1);
		kvp_nodes_note_refusal(remote->nodes, node, error);
	}
}

static int take_reply(struct kvp_remote *remote, int node, struct kvp_call *call, redisReply *reply)
{
	int err = 0;

	call->outcome = KVP_CALL_DONE;
	if (reply->type == REDIS_REPLY_ERROR && is_unusable(reply->str)) {
		call->outcome = KVP_CALL_FAILED;
		err = kvp_fail(-EACCES, "%.200s", reply->str);
	} else if (call->is_check) {
		call->reply = reply;
		return 0;
	} else if (reply->type == REDIS_REPLY_ERROR) {
		take_error(remote, node, call, reply->str);
	} else if (reply->type == REDIS_REPLY_INTEGER && !call->sink) {
		call->result = reply->integer;
	}
	freeReplyObject(reply);
	return err;
}

static int take_replies(struct kvp_courier *courier, int node)
{
	struct kvp_line *line = &courier->lines[node];
	int err = kvp_line_receive(line, courier->scratch);

	while (!err) {
		struct kvp_call *call;
		redisReply *reply;

		err = kvp_line_next(line, &call, &reply);
		if (!call)
			break;
		err = take_reply(courier->remote, node, call, reply);
	}
	return err;
}

/* ---- A hop ---- */

static bool take_off(struct hop *hop, int node, bool even_if_down)
{
	struct kvp_remote *remote = hop->courier->remote;
	struct kvp_target target;
	int err;

	if (!kvp_nodes_target(remote->nodes, node, &target) || !(target.is_up || even_if_down))
		return false;
	err = kvp_line_begin(&hop->courier->lines[node], &target, &remote->greeting);
	if (err)
		blame(remote, node, target.serial, err);
	else
		hop->flights[hop->nr_flights++] = (struct flight){ .node = node };
	return !err;
}

static void route(struct hop *hop, struct kvp_call *call)
{
	struct kvp_courier *courier = hop->courier;
	int node = call->node;

	if (node == KVP_NO_NODE)
		node = kvp_nodes_owner(courier->remote->nodes, call->slot);
	if (node != KVP_NO_NODE && !courier->lines[node].parser && !hop->is_unreachable[node])
		hop->is_unreachable[node] = !take_off(hop, node, call->is_check);
	if (node == KVP_NO_NODE || hop->is_unreachable[node])
		call->outcome = KVP_CALL_FAILED;
	else
		kvp_line_add(&courier->lines[node], call);
}

/* Only silence counts against a node, so that it is not blamed when we were the slow ones. */
static int serve(struct kvp_courier *courier, struct flight *flight, short events,
		 uint64_t polled_ns)
{
	struct kvp_line *line = &courier->lines[flight->node];
	uint64_t timeout_ns = courier->remote->timeout_ns;
	int err = events & ~POLLOUT ? take_replies(courier, flight->node) : 0;

	if (!err && events)
		err = kvp_line_send(line);
	if (line->moved_bytes >= flight->stride_end_bytes) {
		flight->stride_end_bytes = line->moved_bytes + STRIDE_BYTES;
		flight->deadline_ns = kvp_now_ns() + timeout_ns;
	}
	if (!err && !events && polled_ns >= flight->deadline_ns)
		err = kvp_fail(-ETIMEDOUT, "it did not answer within %g ms", timeout_ns / 1e6);
	return err;
}

/* Returns false if the tier is closing. */
static bool await(const struct hop *hop, struct pollfd *polls)
{
	uint64_t deadline_ns = UINT64_MAX, wait_ms;

	for (uint32_t i = 0; i < hop->nr_flights; i++) {
		const struct kvp_line *line = &hop->courier->lines[hop->flights[i].node];

		polls[i] =
			(struct pollfd){ .fd = line->fd,
					 .events = POLLIN |
						   (kvp_line_wants_to_send(line) ? POLLOUT : 0) };
		deadline_ns = kvp_min(deadline_ns, hop->flights[i].deadline_ns);
	}
	polls[hop->nr_flights] = (struct pollfd){ hop->courier->remote->closing_fd, POLLIN, 0 };
	wait_ms = kvp_div_up(kvp_excess(deadline_ns, kvp_now_ns()), 1000000);
	while (poll(polls, hop->nr_flights + 1, kvp_min(wait_ms, INT32_MAX)) < 0 && errno == EINTR)
		continue;
	return !polls[hop->nr_flights].revents;
}

static void fly(struct hop *hop)
{
	struct pollfd polls[KVP_MAX_NODES + 1];
	struct kvp_courier *courier = hop->courier;
	uint64_t polled_ns = 0;
	bool is_open = true;

	for (uint32_t i = 0; i < hop->nr_flights; i++)
		polls[i].revents = POLLOUT;
	for (;;) {
		for (uint32_t i = hop->nr_flights; i--;) {
			struct flight *flight = &hop->flights[i];
			int err = is_open ? serve(courier, flight, polls[i].revents, polled_ns) :
					    -ECANCELED;

			if (err)
				abandon(courier, flight->node, err);
			if (err || !courier->lines[flight->node].first) {
				kvp_line_end(&courier->lines[flight->node]);
				*flight = hop->flights[--hop->nr_flights];
			}
		}
		if (!hop->nr_flights)
			return;
		polled_ns = kvp_now_ns();
		is_open = await(hop, polls);
	}
}

bool kvp_courier_run(struct kvp_courier *courier)
{
	struct kvp_call *end = courier->calls + courier->nr_calls;
	uint32_t nr_hops = 0;

	courier->nr_calls = 0;
	for (; nr_hops < MAX_HOPS; nr_hops++) {
		struct hop hop = { .courier = courier };

		for (struct kvp_call *call = courier->calls; call < end; call++)
			if (call->outcome == KVP_CALL_PENDING)
				route(&hop, call);
		if (!hop.nr_flights)
			return nr_hops;
		fly(&hop);
	}
	for (struct kvp_call *call = courier->calls; call < end; call++) {
		if (call->outcome == KVP_CALL_PENDING) {
			call->outcome = KVP_CALL_FAILED;
			kvp_count(&courier->remote->counters.errors, 1);
		}
	}
	return true;
}
