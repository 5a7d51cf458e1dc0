/* loop.c - give connections their turns, and watch over those that hold buffers. */
#include "daemon/resp/loop.h"

#include <errno.h>
#include <event2/event.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/error.h"
#include "daemon/resp/crew.h"

#define TICK_NS UINT64_C(100000000)
#define SPARE_NS (10 * TICK_NS)
/* The most that a peer may stall while others wait for buffers. */
#define PRESSED_STALL_NS (15 * TICK_NS)
/* A peer that moves less in a tick is slow. */
#define BRISK_BYTES (64 * KIB)
/* Held replies wait for about this much of others' work: 64 small commands. */
#define HOLDING_WORK_BYTES (256 * KIB)
/* A client's next command comes within this, if it was waiting for the reply. */
#define POLL_NS 50000
#define MAX_POLL_PENALTY 255

struct kvp_resp_loop {
	struct kvp_resp_home home;
	struct kvp_resp_crew crew;
	void (*route)(struct kvp_server *server, struct kvp_resp_conn *conn);
	struct kvp_server *server;
	pthread_t thread;
	int bell;

	/* Its thread's. */
	struct event_base *base;
	struct event *rung, *tick, *round_end;
	struct kvp_list conns;
	struct kvp_list line; /* for room */
	struct kvp_list holding; /* those whose replies go out at the round's end */
	uint64_t held_work_bytes;
	uint32_t poll_penalty, nr_polls_to_skip;
	bool has_served; /* since it began to poll */
	bool is_ticking;
	bool has_stopped;

	pthread_mutex_t lock; /* the rest */
	struct kvp_list inbox;
	bool is_stopping;
};

static void free_event(struct event *event)
{
	if (event)
		event_free(event);
}

static void detach(struct kvp_resp_conn *conn)
{
	kvp_resp_withdraw_promise(&conn->session);
	free_event(conn->readable);
	free_event(conn->writable);
	free_event(conn->again);
	kvp_list_remove(&conn->link);
	kvp_list_remove(&conn->queue_link);
	conn->loop->home.nr_sessions--;
	conn->loop = NULL;
}

static void end(struct kvp_resp_conn *conn)
{
	if (conn->loop)
		detach(conn);
	kvp_resp_session_end(&conn->session);
	free(conn);
}

/* Tells a connection of this thread's error, and ends it. */
static void dismiss(struct kvp_resp_conn *conn)
{
	kvp_resp_give_up(&conn->session);
	kvp_resp_flush(&conn->session);
	end(conn);
}

static int watch(struct event *event, bool *is_pending, bool wanted)
{
	if (*is_pending == wanted)
		return 0;
	*is_pending = wanted;
	return wanted ? event_add(event, NULL) : event_del(event);
}

static bool holds_buffers(const struct kvp_resp_conn *conn)
{
	return conn->session.in.pool || conn->session.out.pool;
}

static void start_ticking(struct kvp_resp_loop *loop)
{
	if (!loop->is_ticking)
		loop->is_ticking =
			!evtimer_add(loop->tick, (&(struct timeval){ .tv_usec = TICK_NS / 1000 }));
}

/* Arranges what the latest turn has asked for. It may free the connection. */
static void follow(struct kvp_resp_conn *conn)
{
	struct kvp_resp_loop *loop = conn->loop;
	enum kvp_resp_stop stop = conn->stop;
	/* Taking the event away for one round of the loop would cost two system calls. */
	bool reads = stop == KVP_RESP_WANTS_INPUT || stop == KVP_RESP_BACKED_UP ||
		     (stop == KVP_RESP_YIELDS && conn->reads);

	if (stop != KVP_RESP_WANTS_ROOM)
		kvp_list_remove(&conn->queue_link);
	if (stop == KVP_RESP_WANTS_ROOM || holds_buffers(conn) || loop->home.pool.has_eased)
		start_ticking(loop);
	if (stop == KVP_RESP_ENDS || watch(conn->readable, &conn->reads, reads) ||
	    watch(conn->writable, &conn->writes,
		  stop != KVP_RESP_WANTS_WORKER && kvp_resp_buffer_used(&conn->session.out)) ||
	    (stop == KVP_RESP_YIELDS && evtimer_add(conn->again, &(struct timeval){ 0 }))) {
		end(conn);
	} else if (stop == KVP_RESP_MOVES) {
		detach(conn);
		loop->route(loop->server, conn);
	} else if (stop == KVP_RESP_WANTS_ROOM && kvp_list_empty(&conn->queue_link)) {
		kvp_list_add_tail(&loop->line, &conn->queue_link);
	} else if (stop == KVP_RESP_WANTS_WORKER) {
		evtimer_del(conn->again);
		conn->is_away = true;
		if (kvp_resp_crew_give(&loop->crew, &conn->queue_link))
			dismiss(conn);
	}
}

/* Returns whether it waits for room. */
static bool serve(struct kvp_resp_conn *conn, bool is_readable)
{
	struct kvp_resp_loop *loop = conn->loop;
	enum kvp_resp_stop stop;

	if (conn->session.holds_replies)
		kvp_list_remove(&conn->queue_link);
	stop = conn->stop = kvp_resp_turn(&conn->session, false,
					  is_readable || conn->stop == KVP_RESP_WANTS_ROOM);
	loop->has_served = true;
	loop->held_work_bytes += conn->session.work_bytes;
	if (conn->session.holds_replies) {
		kvp_list_remove(&conn->queue_link);
		kvp_list_add_tail(&loop->holding, &conn->queue_link);
		event_active(loop->round_end, 0, 0);
	} else {
		follow(conn);
	}
	return stop == KVP_RESP_WANTS_ROOM;
}

/* A client with many connections is then woken once for all of them, and not for each. */
static void send_held(struct kvp_resp_loop *loop)
{
	loop->held_work_bytes = 0;
	kvp_list_for_each_safe(at, &loop->holding) {
		struct kvp_resp_conn *conn = container_of(at, struct kvp_resp_conn, queue_link);

		conn->stop = kvp_resp_send_held(&conn->session);
		follow(conn);
	}
}

/* What has come free goes to those in line, before another turn can take it. */
static void serve_line(struct kvp_resp_loop *loop)
{
	if (!loop->home.pool.has_eased)
		return;
	start_ticking(loop);
	kvp_list_for_each_safe(at, &loop->line)
		if (serve(container_of(at, struct kvp_resp_conn, queue_link), false))
			break;
	loop->home.pool.has_eased = false;
}

static void on_ready(evutil_socket_t fd, short what, void *arg)
{
	struct kvp_resp_conn *conn = arg;
	struct kvp_resp_loop *loop = conn->loop;

	(void)fd;
	/* One that has yielded has a single turn in each round. */
	if (conn->stop != KVP_RESP_YIELDS || what == EV_TIMEOUT)
		serve(conn, what != EV_WRITE);
	if (loop->held_work_bytes >= HOLDING_WORK_BYTES)
		send_held(loop);
	serve_line(loop);
}

static void on_round_end(evutil_socket_t fd, short what, void *loop)
{
	(void)fd, (void)what;
	send_held(loop);
	serve_line(loop);
}

/* On the crew's threads. */
static void take_waiting_turn(struct kvp_list *piece)
{
	struct kvp_resp_conn *conn = container_of(piece, struct kvp_resp_conn, queue_link);

	conn->stop = kvp_resp_turn(&conn->session, true, true);
	kvp_resp_loop_post(conn->loop, conn);
}

/* ---- The clock ---- */

static void oversee(struct kvp_resp_conn *conn, uint64_t stall_ns)
{
	struct kvp_resp_session *session = &conn->session;
	bool awaits_peer = conn->stop != KVP_RESP_WANTS_ROOM && conn->stop != KVP_RESP_YIELDS;

	if (awaits_peer && session->moved_bytes < BRISK_BYTES)
		kvp_resp_session_slim(session);
	conn->still_ns = awaits_peer && holds_buffers(conn) && !session->moved_bytes ?
				 conn->still_ns + TICK_NS :
				 0;
	session->moved_bytes = 0;
	if (conn->still_ns >= stall_ns) {
		kvp_error_set("it has held buffers for %.1f s without moving a byte",
			      conn->still_ns / 1e9);
		kvp_peer_blame(session->peer, KVP_OFFENCE_STALLED);
		end(conn);
	}
}

/* Those in line may hold what the first is waiting for, so their patience runs out too. */
static void age_line(struct kvp_resp_loop *loop)
{
	kvp_list_for_each(at, &loop->line) {
		struct kvp_resp_conn *conn = container_of(at, struct kvp_resp_conn, queue_link);

		kvp_resp_buffer_trim(&conn->session.in);
		if (at == loop->line.next || holds_buffers(conn))
			conn->session.waited_ns += TICK_NS;
	}
}

static void on_tick(evutil_socket_t fd, short what, void *arg)
{
	struct kvp_resp_loop *loop = arg;
	uint64_t stall_ns = loop->home.stall_ns;

	(void)fd, (void)what;
	loop->is_ticking = false;
	if (!kvp_list_empty(&loop->line))
		stall_ns = kvp_min(stall_ns, PRESSED_STALL_NS);
	age_line(loop);
	kvp_list_for_each_safe(at, &loop->conns)
		if (!container_of(at, struct kvp_resp_conn, link)->is_away)
			oversee(container_of(at, struct kvp_resp_conn, link), stall_ns);
	kvp_list_for_each_safe(at, &loop->line)
		serve(container_of(at, struct kvp_resp_conn, queue_link), false);
	/* What is lent is read first, since a worker that returns it adds a spare. */
	if (loop->home.pool.lent_bytes |
	    kvp_resp_pool_age(&loop->home.pool, kvp_excess(kvp_now_ns(), SPARE_NS)))
		start_ticking(loop);
}

/* ---- Arrivals ---- */

/* It may wait, but before the loop has anyone else to serve. */
static int open_home(struct kvp_resp_home *home)
{
	struct kvp_stats stats = { .size = sizeof(stats) };
	int err;

	if (!home->tenant || home->space)
		return 0;
	err = kvp_pager_stats(home->tenant->pager, &stats);
	home->has_store = stats.store_size_bytes;
	return err ? err : kvp_resp_open_namespace(home->tenant->pager, &home->space);
}

static int attach(struct kvp_resp_loop *loop, struct kvp_resp_conn *conn)
{
	int fd = conn->session.peer->fd;

	conn->loop = loop;
	conn->session.home = &loop->home;
	conn->reads = conn->writes = false;
	conn->readable = event_new(loop->base, fd, EV_READ | EV_PERSIST, on_ready, conn);
	conn->writable = event_new(loop->base, fd, EV_WRITE | EV_PERSIST, on_ready, conn);
	conn->again = evtimer_new(loop->base, on_ready, conn);
	kvp_list_add_tail(&loop->conns, &conn->link);
	loop->home.nr_sessions++;
	if (!conn->readable || !conn->writable || !conn->again)
		return kvp_fail(-ENOMEM, "the system refused memory for a connection");
	return open_home(&loop->home);
}

static void on_rung(evutil_socket_t fd, short what, void *arg)
{
	struct kvp_resp_loop *loop = arg;
	struct kvp_list arrivals;
	eventfd_t count;

	(void)what;
	eventfd_read(fd, &count);
	kvp_list_init(&arrivals);
	pthread_mutex_lock(&loop->lock);
	loop->has_stopped = loop->is_stopping;
	if (loop->has_stopped)
		event_base_loopbreak(loop->base);
	else
		kvp_list_splice(&arrivals, &loop->inbox);
	pthread_mutex_unlock(&loop->lock);
	kvp_list_for_each_safe(at, &arrivals) {
		struct kvp_resp_conn *conn = container_of(at, struct kvp_resp_conn, queue_link);

		kvp_list_remove(at);
		conn->is_away = false;
		if (conn->loop)
			follow(conn);
		else if (attach(loop, conn))
			dismiss(conn);
		else
			serve(conn, true);
	}
	serve_line(loop);
}

void kvp_resp_loop_post(struct kvp_resp_loop *loop, struct kvp_resp_conn *conn)
{
	pthread_mutex_lock(&loop->lock);
	kvp_list_add_tail(&loop->inbox, &conn->queue_link);
	pthread_mutex_unlock(&loop->lock);
	eventfd_write(loop->bell, 1);
}

/* ---- Its life ---- */

/*
 * Falling asleep and being woken take longer than most commands. Polling in vain doubles the
 * number of rounds that go without, so a quiet or crowded machine pays next to nothing.
 */
static bool poll_briefly(struct kvp_resp_loop *loop)
{
	uint64_t end_ns;

	if (loop->nr_polls_to_skip) {
		loop->nr_polls_to_skip--;
		return false;
	}
	end_ns = kvp_now_ns() + POLL_NS;
	loop->has_served = false;
	do
		event_base_loop(loop->base, EVLOOP_ONCE | EVLOOP_NONBLOCK);
	while (!loop->has_served && !loop->has_stopped && kvp_now_ns() < end_ns);
	if (loop->has_served)
		loop->poll_penalty /= 2;
	else
		loop->nr_polls_to_skip = loop->poll_penalty =
			kvp_min(2 * loop->poll_penalty + 1, MAX_POLL_PENALTY);
	return loop->has_served || loop->has_stopped;
}

static void *run(void *arg)
{
	struct kvp_resp_loop *loop = arg;

	while (!loop->has_stopped)
		if (!poll_briefly(loop))
			event_base_loop(loop->base, EVLOOP_ONCE);
	return NULL;
}

static bool open_events(struct kvp_resp_loop *loop)
{
	struct event_config *config = event_config_new();

	if (!config)
		return false;
	event_config_set_flag(config, EVENT_BASE_FLAG_NOLOCK);
	loop->base = event_base_new_with_config(config);
	event_config_free(config);
	if (!loop->base)
		return false;
	loop->rung = event_new(loop->base, loop->bell, EV_READ | EV_PERSIST, on_rung, loop);
	loop->tick = evtimer_new(loop->base, on_tick, loop);
	loop->round_end = event_new(loop->base, -1, 0, on_round_end, loop);
	return loop->rung && loop->tick && loop->round_end && !event_add(loop->rung, NULL);
}

int kvp_resp_loop_start(struct kvp_tenant *tenant, uint64_t stall_ns,
			void (*route)(struct kvp_server *, struct kvp_resp_conn *),
			struct kvp_server *server, struct kvp_resp_loop **out)
{
	struct kvp_resp_loop *loop = malloc(sizeof(*loop));

	if (!loop)
		return kvp_fail(-ENOMEM, "the system refused memory for a RESP loop");
	*loop = (struct kvp_resp_loop){ .home = { tenant, .stall_ns = stall_ns },
					.route = route,
					.server = server,
					.bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK) };
	kvp_resp_pool_init(&loop->home.pool, tenant);
	pthread_mutex_init(&loop->home.noting, NULL);
	kvp_resp_crew_init(&loop->crew, take_waiting_turn);
	kvp_list_init(&loop->conns);
	kvp_list_init(&loop->line);
	kvp_list_init(&loop->holding);
	pthread_mutex_init(&loop->lock, NULL);
	kvp_list_init(&loop->inbox);
	if (loop->bell >= 0 && open_events(loop) &&
	    !kvp_thread_start(&loop->thread, "kvp-resp", run, loop)) {
		*out = loop;
		return 0;
	}
	kvp_resp_crew_destroy(&loop->crew);
	kvp_resp_loop_destroy(loop);
	return kvp_fail(-ENOMEM, "the system refused a thread or a descriptor for a RESP loop");
}

void kvp_resp_loop_stop(struct kvp_resp_loop *loop)
{
	pthread_mutex_lock(&loop->lock);
	loop->is_stopping = true;
	pthread_mutex_unlock(&loop->lock);
	eventfd_write(loop->bell, 1);
	pthread_join(loop->thread, NULL);
	kvp_resp_crew_destroy(&loop->crew);
}

void kvp_resp_loop_empty(struct kvp_resp_loop *loop)
{
	kvp_list_for_each_safe(at, &loop->conns)
		end(container_of(at, struct kvp_resp_conn, link));
	kvp_list_for_each_safe(at, &loop->inbox)
		end(container_of(at, struct kvp_resp_conn, queue_link));
}

void kvp_resp_loop_destroy(struct kvp_resp_loop *loop)
{
	free_event(loop->rung);
	free_event(loop->tick);
	free_event(loop->round_end);
	if (loop->base)
		event_base_free(loop->base);
	if (loop->bell >= 0)
		close(loop->bell);
	kvp_resp_pool_destroy(&loop->home.pool);
	kvp_namespace_close(loop->home.space);
	pthread_mutex_destroy(&loop->home.noting);
	pthread_mutex_destroy(&loop->lock);
	free(loop);
}
