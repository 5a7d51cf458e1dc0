/*
 * server.c - give each native connection a thread, and keep waiting clients informed.
 *
 * A session's thread may be stuck in a flush or behind the disk. The keeper, a thread of the
 * server, sends its client pulses meanwhile, so that a busy daemon is not taken for a hung one.
 */
#include <sodium.h>
#include <stdlib.h>
#include <time.h>

#include "daemon/log.h"
#include "daemon/native/session.h"

#define TICK_NS 20000000
/* Each pulse wakes a client, on a machine that is probably busy. */
#define PULSES_PER_DEADLINE 16

struct kvp_native {
	/* Constant. */
	uint64_t stall_ns;
	uint64_t instance;
	pthread_t keeper;

	_Atomic bool is_resting; /* the keeper, until a turn begins */

	pthread_mutex_t lock; /* all that follows */
	pthread_cond_t changed;
	struct kvp_list sessions;
	struct kvp_list ended; /* sessions whose threads are yet to be joined */
	struct kvp_list households;
	bool is_closing;
};

/* ---- Turns ---- */

void kvp_session_begin_turn(struct kvp_session *session)
{
	struct kvp_native *server = session->server;

	if (session->link.peer)
		atomic_store_explicit(&session->deadline_ns,
				      kvp_wire_load(&session->link.peer->deadline_ns),
				      memory_order_relaxed);
	session->turn++;
	if (!server->is_resting || !atomic_exchange(&server->is_resting, false))
		return;
	pthread_mutex_lock(&server->lock);
	pthread_cond_signal(&server->changed);
	pthread_mutex_unlock(&server->lock);
}

/* The lock keeps a pulse out of the middle of a long message. */
void kvp_session_end_turn(struct kvp_session *session, bool will_send)
{
	if (session->turn % 2)
		session->turn++;
	if (will_send) {
		pthread_mutex_lock(&session->server->lock);
		pthread_mutex_unlock(&session->server->lock);
	}
}

/* Returns whether any session has had a turn since the last time, or has one. */
static bool send_pulses(struct kvp_native *server)
{
	bool is_busy = false;

	kvp_list_for_each(at, &server->sessions) {
		struct kvp_session *session = container_of(at, struct kvp_session, server_link);
		uint64_t turn = session->turn;

		if (turn != session->seen_turn) {
			session->silent_ticks = 0;
		} else if (turn % 2 && ++session->silent_ticks * TICK_NS >=
					       session->deadline_ns / PULSES_PER_DEADLINE) {
			kvp_link_signal(session->peer->fd, KVP_WIRE_PULSE);
			session->silent_ticks = 0;
		}
		is_busy |= turn % 2 || turn != session->seen_turn;
		session->seen_turn = turn;
	}
	return is_busy;
}

/* ---- Threads ---- */

static void session_free(struct kvp_session *session)
{
	pthread_mutex_destroy(&session->window.lock);
	free(session);
}

static void join_ended(struct kvp_native *server)
{
	while (!kvp_list_empty(&server->ended)) {
		struct kvp_list ended;

		kvp_list_init(&ended);
		kvp_list_splice(&ended, &server->ended);
		pthread_mutex_unlock(&server->lock);
		kvp_list_for_each_safe(at, &ended) {
			struct kvp_session *session =
				container_of(at, struct kvp_session, server_link);

			pthread_join(session->thread, NULL);
			session_free(session);
		}
		pthread_mutex_lock(&server->lock);
	}
}

/* It says that it rests before its last look, so a turn that begins meanwhile wakes it. */
static void *keep(void *arg)
{
	struct kvp_native *server = arg;
	uint64_t next_ns = 0;

	pthread_mutex_lock(&server->lock);
	for (join_ended(server); !server->is_closing || !kvp_list_empty(&server->sessions);
	     join_ended(server)) {
		if (kvp_now_ns() >= next_ns) {
			bool was_resting = server->is_resting;

			next_ns = kvp_now_ns() + TICK_NS;
			if (send_pulses(server))
				server->is_resting = false;
			else if (!was_resting)
				server->is_resting = true;
			else
				next_ns = 0;
		}
		if (next_ns)
			kvp_wait_until(&server->changed, &server->lock, next_ns);
		else
			pthread_cond_wait(&server->changed, &server->lock);
	}
	pthread_mutex_unlock(&server->lock);
	return NULL;
}

static void *run(void *arg)
{
	struct kvp_session *session = arg;
	struct kvp_native *server = session->server;
	struct kvp_peer *peer = session->peer;

	kvp_session_run(session);
	pthread_mutex_lock(&server->lock);
	kvp_list_remove(&session->server_link);
	kvp_list_add_tail(&server->ended, &session->server_link);
	pthread_cond_signal(&server->changed);
	pthread_mutex_unlock(&server->lock);
	kvp_peer_end(peer);
	return NULL;
}

struct kvp_household *kvp_session_find_household(struct kvp_session *session)
{
	struct kvp_native *server = session->server;
	struct kvp_household *found = NULL;

	pthread_mutex_lock(&server->lock);
	kvp_list_for_each(at, &server->households) {
		struct kvp_household *household =
			container_of(at, struct kvp_household, server_link);

		if (household->tenant == session->peer->tenant)
			found = household;
	}
	if (!found && (found = kvp_household_create(session->peer->tenant)))
		kvp_list_add(&server->households, &found->server_link);
	pthread_mutex_unlock(&server->lock);
	return found;
}

/* ---- For the listener ---- */

static void refuse(int fd, const char *reason)
{
	kvp_native_say_farewell(fd, -EUSERS, reason);
}

static int start_session(struct kvp_native *server, struct kvp_peer *peer)
{
	struct kvp_session *session = calloc(1, sizeof(*session));
	int err;

	if (!session)
		return kvp_fail(-ENOMEM, "the system refused memory for a connection");
	session->server = server;
	session->peer = peer;
	session->stall_ns = server->stall_ns;
	session->instance = server->instance;
	pthread_mutex_init(&session->window.lock, NULL);
	kvp_link_init(&session->link, peer->fd);
	pthread_mutex_lock(&server->lock);
	err = kvp_thread_start(&session->thread, "kvp-native", run, session);
	if (err)
		session_free(session);
	else
		kvp_list_add_tail(&server->sessions, &session->server_link);
	pthread_mutex_unlock(&server->lock);
	return err;
}

static void adopt(struct kvp_server *server, struct kvp_peer *peer)
{
	if (!start_session((struct kvp_native *)server, peer))
		return;
	kvp_log_sparingly("%s: %s", peer->label, kvp_error_message());
	refuse(peer->fd, kvp_error_message());
	kvp_peer_end(peer);
}

static void destroy(struct kvp_native *server)
{
	kvp_list_for_each_safe(at, &server->households)
		kvp_household_destroy(container_of(at, struct kvp_household, server_link));
	pthread_cond_destroy(&server->changed);
	pthread_mutex_destroy(&server->lock);
	free(server);
}

static int open_server(const struct kvp_server_config *config, struct kvp_server **out)
{
	struct kvp_native *server = calloc(1, sizeof(*server));
	int err;

	if (!server)
		return kvp_fail(-ENOMEM, "the system refused memory for a server");
	server->stall_ns = config->stall_ns;
	randombytes_buf(&server->instance, sizeof(server->instance));
	server->instance |= 1;
	pthread_mutex_init(&server->lock, NULL);
	pthread_cond_init(&server->changed, NULL);
	kvp_list_init(&server->sessions);
	kvp_list_init(&server->ended);
	kvp_list_init(&server->households);
	err = kvp_thread_start(&server->keeper, "kvp-keeper", keep, server);
	if (err)
		destroy(server);
	else
		*out = (struct kvp_server *)server;
	return err;
}

static void close_server(struct kvp_server *opaque)
{
	struct kvp_native *server = (struct kvp_native *)opaque;

	pthread_mutex_lock(&server->lock);
	server->is_closing = true;
	kvp_list_for_each(at, &server->sessions)
		kvp_session_dismiss(container_of(at, struct kvp_session, server_link));
	pthread_cond_signal(&server->changed);
	pthread_mutex_unlock(&server->lock);
	pthread_join(server->keeper, NULL);
	destroy(server);
}

const struct kvp_server_ops kvp_native_server = {
	.open = open_server,
	.adopt = adopt,
	.refuse = refuse,
	.close = close_server,
};
