/*
 * client.c - one client process of the load.
 *
 * It opens a pager, serves requests for a while, closes it, and starts over. Each close must
 * leave the process as it was, so that leaks show even in a client that will be killed.
 */
#include "tools/crowd/client.h"

#include <errno.h>
#include <malloc.h>
#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/random.h"
#include "base/util.h"
#include "cli/text.h"
#include "tools/crowd/census.h"

#define MEAN_SESSION_NS 15e9
#define MAX_WARNINGS 3
#define POLL_US 5000
/* What the allocator keeps at hand for threads, and the C library for itself. */
#define HEAP_SLACK_BYTES (256 * KIB)
/* The program, stacks, the verifier, and memory that is shared with the daemon. */
#define RESIDENT_SLACK_BYTES (48 * MIB)

struct client {
	struct kvp_board *board;
	struct kvp_session session;
	struct kvp_crowd_thread *threads; /* [nr_threads] */
	uint64_t rng;

	/* What has gone on the board, of this session. */
	struct kvp_stats counted;
	uint64_t nr_pages;
	bool disconnected;
};

uint32_t kvp_crowd_draw_prompt(struct kvp_crowd_thread *thread)
{
	double unit = kvp_random_unit(&thread->rng);

	return (uint32_t)(unit * unit * thread->board->config->nr_prompts);
}

/* A daemon that the load itself disturbs is no news. */
static void log_message(void *context, enum kvp_log_level level, const char *message)
{
	struct kvp_board *board = context;
	const double *faults = board->config->fault_seconds;

	(void)level;
	if (faults[KVP_FAULT_KILL_DAEMON] + faults[KVP_FAULT_STOP_DAEMON] != 0)
		return;
	if (board->nr_warnings++ < MAX_WARNINGS)
		kvp_complain("load", message);
}

static int open_namespace(struct kvp_session *session, uint64_t owner, struct kvp_namespace **out)
{
	static const char name[] = "kvpager load --daemon";
	const struct kvp_crowd_config *config = session->board->config;
	const uint64_t layout[] = { config->seed, config->block_bytes, config->wrong_token,
				    config->wrong_byte };
	const struct kvp_namespace_desc desc =
		KVP_INIT(kvp_namespace_desc, .weights = { name, sizeof(name) },
			 .layout = { layout, sizeof(layout) }, .salt = { &owner, sizeof(owner) });

	return kvp_namespace_open(session->pager, &desc, out);
}

static int open_session(struct client *client)
{
	struct kvp_board *board = client->board;
	const struct kvp_crowd_config *config = board->config;
	const struct kvp_config pager_config =
		KVP_INIT(kvp_config, .nr_threads = 1, .ram_bytes = config->ram_bytes,
			 .disk_dir = config->disk_dir, .disk_bytes = config->disk_bytes,
			 .daemon = config->socket, .daemon_password = config->password,
			 .daemon_deadline_ns = kvp_seconds_ns(config->deadline_seconds),
			 .log = log_message, .log_context = board);
	struct kvp_session *session = &client->session;
	int err = kvp_pager_open(&pager_config, &session->pager);

	if (!err)
		err = kvp_geometry_create_model(&config->geometry, session->pager, &session->model);
	if (!err)
		err = open_namespace(session, 0, &session->shared);
	for (uint32_t i = 0; !err && i < config->nr_threads; i++) {
		struct kvp_crowd_thread *thread = &client->threads[i];

		kvp_ledger_inherit(&thread->seat->ledger);
		memset(thread->seqs, 0, config->nr_sequences * sizeof(*thread->seqs));
		err = open_namespace(session, board->nonce + (thread->seat - board->seats),
				     &thread->own);
		if (!err)
			err = kvp_block_queue_create(session->pager, &thread->queue);
	}
	return err;
}

static int count_progress(struct client *client)
{
	_Atomic uint64_t *counts = client->board->counts;
	struct kvp_stats now = { .size = sizeof(now) }, *then = &client->counted;
	uint64_t nr_gets = client->session.nr_gets, nr_pages;
	int err = kvp_pager_stats(client->session.pager, &now);

	if (err)
		return err;
	nr_pages = kvp_excess(now.blocks_hit_store, kvp_max(nr_gets, client->session.nr_gets));
	counts[KVP_COUNT_DAEMON_PAGES] += kvp_excess(nr_pages, client->nr_pages);
	client->nr_pages = kvp_max(nr_pages, client->nr_pages);
	counts[KVP_COUNT_SENT_BYTES] += now.daemon_sent_bytes - then->daemon_sent_bytes;
	counts[KVP_COUNT_RECEIVED_BYTES] += now.daemon_received_bytes - then->daemon_received_bytes;
	counts[KVP_COUNT_CONNECTION_FAILURES] += now.daemon_failures - then->daemon_failures;
	client->disconnected |= now.daemon_failures != then->daemon_failures;
	if (client->disconnected && now.daemon_connected) {
		counts[KVP_COUNT_RECONNECTS]++;
		client->disconnected = false;
	}
	*then = now;
	if (now.resident_peak_bytes > now.budget_bytes)
		return kvp_fail(-EIO, "its pager exceeded its RAM budget");
	return 0;
}

static int serve_one(struct kvp_crowd_thread *thread)
{
	static int (*const kinds[])(struct kvp_crowd_thread *) = {
		kvp_crowd_serve_prompt,
		kvp_crowd_serve_chain,
		kvp_crowd_serve_own,
		kvp_crowd_serve_own,
	};
	double think_us = thread->board->config->think_seconds * 1e6;
	int err = kinds[kvp_random_below(&thread->rng, ARRAY_SIZE(kinds))](thread);

	thread->board->counts[KVP_COUNT_REQUESTS]++;
	if (think_us != 0)
		usleep((useconds_t)(2 * think_us * kvp_random_unit(&thread->rng)));
	return err;
}

/* The daemon is well by the time that the run ends, so every pager must find its way back. */
static int await_daemon(struct kvp_crowd_thread *thread)
{
	double seconds = thread->board->config->hang_seconds;
	uint64_t limit_ns = kvp_now_ns() + kvp_seconds_ns(seconds);

	for (;;) {
		bool late = kvp_now_ns() > limit_ns, answered;
		int err = kvp_crowd_ping(thread, &answered);

		if (err || answered)
			return err;
		if (late)
			return kvp_fail(-ENOTCONN, "the daemon has not answered it for %g s",
					seconds);
		usleep(POLL_US);
	}
}

static void *serve(void *context)
{
	struct kvp_crowd_thread *thread = context;
	struct client *client = container_of(thread->session, struct client, session);
	int err = 0;

	while (!err && !thread->board->ending && kvp_now_ns() < thread->session->ends_ns) {
		err = serve_one(thread);
		if (!err && thread->leads)
			err = count_progress(client);
	}
	if (!err && thread->board->ending)
		err = await_daemon(thread);
	if (err)
		kvp_seat_fail(thread->seat);
	return NULL;
}

static int run_threads(struct client *client)
{
	uint32_t nr_running = 1;
	int err = 0;

	while (!err && nr_running < client->board->config->nr_threads) {
		struct kvp_crowd_thread *thread = &client->threads[nr_running];

		err = kvp_thread_start(&thread->thread, "kvp-client", serve, thread);
		nr_running += !err;
	}
	if (!err)
		serve(client->threads);
	while (--nr_running)
		pthread_join(client->threads[nr_running].thread, NULL);
	return err ? err : count_progress(client);
}

static int run_session(struct client *client)
{
	struct kvp_seat *seat = client->threads->seat;
	double length_ns = -MEAN_SESSION_NS * log1p(-kvp_random_unit(&client->rng));
	struct kvp_first_error failure = { 0 };

	client->session = (struct kvp_session){ .board = client->board,
						.name = kvp_random(&client->rng),
						.ends_ns = kvp_now_ns() + (uint64_t)length_ns };
	client->counted = (struct kvp_stats){ 0 };
	client->nr_pages = 0;
	client->disconnected = false;
	kvp_seat_begin(seat, KVP_CALL_OPEN);
	kvp_first_error_note(&failure, open_session(client));
	kvp_seat_end(seat, client->board);
	if (!failure.err)
		kvp_first_error_note(&failure, run_threads(client));
	kvp_seat_begin(seat, KVP_CALL_CLOSE);
	kvp_pager_close(client->session.pager);
	kvp_seat_end(seat, client->board);
	return kvp_first_error_raise(&failure);
}

static uint64_t heap_bytes(void)
{
	struct mallinfo2 heap = mallinfo2();

	return heap.uordblks + heap.hblkhd;
}

static void note_peak(_Atomic uint64_t *peak, uint64_t value)
{
	uint64_t seen = *peak;

	while (value > seen && !atomic_compare_exchange_weak(peak, &seen, value))
		;
}

/* A sanitizer has threads and a heap of its own, and looks for leaks itself. */
static int find_leak(struct kvp_board *board, const struct kvp_census *before, uint64_t heap_limit)
{
	static const char who[] = "with its pager closed, it";
	const struct kvp_crowd_config *config = board->config;
	uint64_t own_bytes = config->nr_threads *
			     (KVP_CROWD_BATCH_ITEMS * config->block_bytes + RESIDENT_SLACK_BYTES);
	struct kvp_census after;
	int err;

	if (!kvp_census_take(getpid(), &after))
		return kvp_fail(-EIO, "cannot read /proc/%d", getpid());
	note_peak(&board->peak_rss_bytes, after.peak_resident_bytes);
	err = kvp_census_check(who, "descriptors", after.descriptors, before->descriptors);
	if (!err)
		err = kvp_census_check(who, "shared mappings", after.shared_mappings,
				       before->shared_mappings);
	if (err || after.sanitized)
		return err;
	err = kvp_census_check(who, "threads", after.threads, before->threads);
	if (!err)
		err = kvp_census_check(who, "bytes of heap", heap_bytes(), heap_limit);
	return err ? err :
		     kvp_census_check("at its peak, it", "resident bytes",
				      after.peak_resident_bytes, config->ram_bytes + own_bytes);
}

/* The kernel may list a thread for a moment after it has been joined. */
static int audit(struct kvp_board *board, const struct kvp_census *before, uint64_t heap_limit)
{
	int err = find_leak(board, before, heap_limit);

	for (int i = 0; err && i < board->config->hang_seconds * 1e6 / 2 / POLL_US; i++) {
		usleep(POLL_US);
		err = find_leak(board, before, heap_limit);
	}
	board->counts[KVP_COUNT_PAGERS_AUDITED]++;
	return err;
}

static int run_sessions(struct client *client)
{
	struct kvp_board *board = client->board;
	uint64_t heap_limit = heap_bytes() + HEAP_SLACK_BYTES * board->config->nr_threads;
	struct kvp_census before;
	int err = 0;

	if (!kvp_census_take(getpid(), &before))
		return kvp_fail(-EIO, "cannot read /proc/%d", getpid());
	do {
		err = run_session(client);
		if (!err)
			err = audit(board, &before, heap_limit);
	} while (!err && !board->ending);
	return err;
}

static int thread_init(struct kvp_crowd_thread *thread, struct client *client,
		       struct kvp_seat *seat)
{
	struct kvp_board *board = client->board;
	const struct kvp_crowd_config *config = board->config;
	uint64_t buffer_words = kvp_div_up(config->block_bytes, sizeof(uint64_t));

	*thread = (struct kvp_crowd_thread){
		.session = &client->session,
		.board = board,
		.seat = seat,
		.leads = thread == client->threads,
		.rng = kvp_random(&client->rng),
		.token_ids = calloc(config->context, sizeof(*thread->token_ids)),
		.seqs = calloc(config->nr_sequences, sizeof(*thread->seqs)),
		.buffers = calloc(KVP_CROWD_BATCH_ITEMS * buffer_words, sizeof(uint64_t)),
		.buffer_words = buffer_words,
	};
	if (!thread->token_ids || !thread->seqs || !thread->buffers ||
	    kvp_piece_init(&thread->piece, &config->geometry) ||
	    kvp_verifier_init(&thread->verifier, &config->geometry, &board->verdicts, thread->rng))
		return kvp_fail(-ENOMEM, "no memory for the load's own buffers");
	return 0;
}

static void thread_destroy(struct kvp_crowd_thread *thread)
{
	kvp_verifier_destroy(&thread->verifier);
	kvp_piece_destroy(&thread->piece);
	free(thread->buffers);
	free(thread->seqs);
	free(thread->token_ids);
}

void kvp_crowd_client(struct kvp_board *board, uint32_t index, uint64_t seed)
{
	uint32_t nr_threads = board->config->nr_threads;
	struct kvp_seat *seats = kvp_board_seats(board, index);
	struct client client = { .board = board,
				 .threads = calloc(nr_threads, sizeof(*client.threads)),
				 .rng = seed };
	int err = client.threads ? 0 : kvp_fail(-ENOMEM, "no memory for its threads");

	for (uint32_t i = 0; !err && i < nr_threads; i++)
		err = thread_init(&client.threads[i], &client, &seats[i]);
	if (err || run_sessions(&client))
		kvp_seat_fail(seats);
	for (uint32_t i = 0; client.threads && i < nr_threads; i++)
		thread_destroy(&client.threads[i]);
	free(client.threads);
}
