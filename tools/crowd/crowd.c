/* crowd.c - start the clients of kvpager load --daemon, watch them, and see them off. */
#include "tools/crowd/crowd.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/random.h"
#include "base/util.h"
#include "tools/crowd/client.h"
#include "tools/load/interrupt.h"
#include "tools/process.h"

#define TICK_US 2000
/* In units of --hang. A client finishes its request, finds the daemon, closes and counts. */
#define LEAVING_HANGS 6

int kvp_crowd_spawn(struct kvp_crowd *crowd, uint32_t index)
{
	uint64_t seed = kvp_random(&crowd->rng);
	pid_t *pid = &crowd->members[index].pid;
	int err = kvp_process_fork(pid);

	if (err || *pid)
		return err;
	if (index < crowd->config->nr_clients)
		kvp_crowd_client(crowd->board, index, seed);
	else
		kvp_crowd_rogue(crowd->board, seed);
	/* Not _exit(), so that a sanitizer has its say. */
	exit(EXIT_SUCCESS);
}

static int check_seats(const struct kvp_crowd *crowd, uint32_t index)
{
	const struct kvp_crowd_config *config = crowd->config;
	const struct kvp_seat *seats;

	if (index >= config->nr_clients)
		return 0;
	seats = kvp_board_seats(crowd->board, index);
	for (const struct kvp_seat *seat = seats; seat < seats + config->nr_threads; seat++) {
		uint64_t waited_ns = kvp_seat_waited_ns(seat);

		if (seat->failed)
			return kvp_fail(-EIO, "client %u: %.480s", index, seat->failure);
		if (waited_ns > kvp_seconds_ns(config->hang_seconds))
			return kvp_fail(-ETIMEDOUT,
					"a hang: client %u has been in its %s call for %.1f s",
					index, kvp_call_names[seat->call], (double)waited_ns / 1e9);
	}
	return 0;
}

int kvp_crowd_blame(const struct kvp_crowd *crowd, uint32_t index, int status)
{
	int err = check_seats(crowd, index);

	return err ? err :
		     kvp_fail(-EIO, "%s %u %s",
			      index < crowd->config->nr_clients ? "client" : "rogue client", index,
			      kvp_process_describe_end(status).text);
}

static int watch(struct kvp_crowd *crowd)
{
	int err = kvp_target_watch(&crowd->target);

	for (uint32_t i = 0; !err && i < crowd->nr_members; i++) {
		int status;

		if (kvp_process_ended(&crowd->members[i].pid, &status) &&
		    (status || !crowd->board->ending))
			err = kvp_crowd_blame(crowd, i, status);
		else
			err = check_seats(crowd, i);
	}
	return err;
}

static void show_progress(struct kvp_crowd *crowd)
{
	const uint64_t *faults = crowd->nr_faults;
	char status[160];

	snprintf(status, sizeof(status),
		 "%.0f s: %" PRIu64 " requests, %" PRIu64 " verified; %" PRIu64
		 " clients and %" PRIu64 " daemons killed",
		 (double)(kvp_now_ns() - crowd->started_ns) / 1e9,
		 crowd->board->counts[KVP_COUNT_REQUESTS], kvp_board_verified(crowd->board),
		 faults[KVP_FAULT_KILL_CLIENT], faults[KVP_FAULT_KILL_DAEMON]);
	kvp_progress_show(&crowd->progress, status, false);
}

/* A short run on a slow machine goes on until it has shown something. */
static bool is_over(const struct kvp_crowd *crowd, uint64_t now_ns)
{
	const _Atomic uint64_t *counts = crowd->board->counts;
	bool shown = counts[KVP_COUNT_DAEMON_PAGES] && counts[KVP_COUNT_HIT_BLOCKS];

	return kvp_interrupts_seen() ||
	       now_ns >= crowd->ends_ns + (shown ? 0 : kvp_seconds_ns(crowd->config->hang_seconds));
}

static int serve(struct kvp_crowd *crowd)
{
	uint64_t now_ns;
	int err = 0;

	crowd->started = true;
	crowd->started_ns = crowd->progress.shown_ns = kvp_now_ns();
	crowd->ends_ns = crowd->started_ns + kvp_seconds_ns(crowd->config->seconds);
	kvp_faults_plan(crowd);
	for (uint32_t i = 0; !err && i < crowd->nr_members; i++)
		err = kvp_crowd_spawn(crowd, i);
	do {
		usleep(TICK_US);
		now_ns = kvp_now_ns();
		if (!err)
			err = watch(crowd);
		if (!err)
			err = kvp_faults_inflict(crowd);
		show_progress(crowd);
	} while (!err && !is_over(crowd, now_ns));
	crowd->interrupted = kvp_interrupts_seen();
	crowd->serving_ns = kvp_now_ns() - crowd->started_ns;
	return err;
}

static bool any_running(const struct kvp_crowd *crowd)
{
	for (uint32_t i = 0; i < crowd->nr_members; i++)
		if (crowd->members[i].pid)
			return true;
	return false;
}

static int tick(struct kvp_crowd *crowd)
{
	usleep(TICK_US);
	return kvp_interrupts_seen() < 2 ? watch(crowd) : kvp_fail(-EINTR, "interrupted");
}

static int see_off(struct kvp_crowd *crowd)
{
	int err = kvp_faults_lift(crowd);
	uint64_t limit_ns;

	while (!err && crowd->target.started_ns)
		err = tick(crowd);
	crowd->board->ending = true;
	limit_ns = kvp_now_ns() + LEAVING_HANGS * kvp_seconds_ns(crowd->config->hang_seconds);
	while (!err && any_running(crowd))
		err = kvp_now_ns() < limit_ns ?
			      tick(crowd) :
			      kvp_fail(-ETIMEDOUT, "a hang: a client has not ended");
	return err ? err : kvp_target_finish(&crowd->target);
}

void kvp_crowd_run(struct kvp_crowd *crowd)
{
	const struct kvp_crowd_config *config = crowd->config;
	int err = kvp_target_open(&crowd->target, crowd->board);

	crowd->rng = kvp_mix64(config->seed);
	crowd->nr_members = config->nr_clients + config->nr_rogues;
	crowd->members = calloc(crowd->nr_members, sizeof(*crowd->members));
	kvp_progress_init(&crowd->progress, config->quiet);
	if (!crowd->members)
		err = kvp_fail(-ENOMEM, "no memory for the load's clients");
	if (!err)
		err = serve(crowd);
	if (!err)
		err = see_off(crowd);
	kvp_first_error_note(&crowd->failure, err);
	for (uint32_t i = 0; crowd->members && i < crowd->nr_members; i++)
		kvp_process_kill(&crowd->members[i].pid);
	free(crowd->members);
	kvp_progress_destroy(&crowd->progress);
	if (crowd->started && kvp_crowd_failure(crowd))
		kvp_target_show_log(&crowd->target);
	kvp_target_close(&crowd->target);
}
