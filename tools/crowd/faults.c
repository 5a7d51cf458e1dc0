/* faults.c - kill and stop the load's own children at random. */
#include <signal.h>
#include <sys/wait.h>

#include "base/random.h"
#include "base/util.h"
#include "tools/crowd/crowd.h"
#include "tools/process.h"

#define NEVER UINT64_MAX
#define LONG_STOP_ONE_IN 6

static bool befalls_daemon(enum kvp_fault fault)
{
	return fault == KVP_FAULT_KILL_DAEMON || fault == KVP_FAULT_STOP_DAEMON;
}

/* The last third is left to one daemon, or it would have had no time to leak. */
static uint64_t closes_ns(const struct kvp_crowd *crowd, enum kvp_fault fault)
{
	return crowd->ends_ns -
	       (befalls_daemon(fault) ? (crowd->ends_ns - crowd->started_ns) / 3 : 0);
}

static uint64_t draw_up_to_ns(struct kvp_crowd *crowd, double seconds)
{
	return kvp_seconds_ns(seconds * kvp_random_unit(&crowd->rng));
}

static void plan(struct kvp_crowd *crowd, enum kvp_fault fault, uint64_t now_ns)
{
	double mean_seconds = crowd->config->fault_seconds[fault];
	uint64_t due_ns = now_ns + draw_up_to_ns(crowd, 2 * mean_seconds);

	crowd->due_ns[fault] =
		mean_seconds != 0 && due_ns < closes_ns(crowd, fault) ? due_ns : NEVER;
}

void kvp_faults_plan(struct kvp_crowd *crowd)
{
	for (int fault = 0; fault < KVP_NR_FAULTS; fault++)
		plan(crowd, fault, crowd->started_ns);
}

/* Most end around the deadline. Some last so long that a call which waits for them has hung. */
static uint64_t draw_end_of_stop(struct kvp_crowd *crowd, enum kvp_fault fault)
{
	const struct kvp_crowd_config *config = crowd->config;
	uint64_t length_ns = kvp_random_below(&crowd->rng, LONG_STOP_ONE_IN) ?
				     draw_up_to_ns(crowd, 2 * config->deadline_seconds) :
				     kvp_seconds_ns(1.1 * config->hang_seconds);

	return kvp_min(kvp_now_ns() + length_ns, closes_ns(crowd, fault));
}

static void set_resumed(struct kvp_crowd *crowd, uint32_t index, uint64_t resumed_ns)
{
	struct kvp_seat *seats = kvp_board_seats(crowd->board, index);

	for (uint32_t i = 0; i < crowd->config->nr_threads; i++)
		seats[i].resumed_ns = resumed_ns;
}

static int kill_client(struct kvp_crowd *crowd, uint32_t index)
{
	struct kvp_member *member = &crowd->members[index];
	struct kvp_seat *seats = kvp_board_seats(crowd->board, index);
	int status = kvp_process_kill(&member->pid);

	if (!WIFSIGNALED(status) || WTERMSIG(status) != SIGKILL)
		return kvp_crowd_blame(crowd, index, status);
	for (uint32_t i = 0; i < crowd->config->nr_threads; i++)
		seats[i].call_began_ns = seats[i].resumed_ns = 0;
	member->resumes_ns = 0;
	return kvp_crowd_spawn(crowd, index);
}

static void stop_client(struct kvp_crowd *crowd, uint32_t index)
{
	set_resumed(crowd, index, UINT64_MAX);
	kvp_process_signal(crowd->members[index].pid, SIGSTOP);
	crowd->members[index].resumes_ns = draw_end_of_stop(crowd, KVP_FAULT_STOP_CLIENT);
}

static int inflict(struct kvp_crowd *crowd, enum kvp_fault fault)
{
	uint32_t index = kvp_random_below(&crowd->rng, crowd->config->nr_clients);

	crowd->nr_faults[fault]++;
	switch (fault) {
	case KVP_FAULT_KILL_CLIENT:
		return kill_client(crowd, index);
	case KVP_FAULT_STOP_CLIENT:
		stop_client(crowd, index);
		return 0;
	case KVP_FAULT_KILL_DAEMON:
		crowd->daemon_returns_ns = kvp_min(
			kvp_now_ns() + draw_up_to_ns(crowd, crowd->config->deadline_seconds / 2),
			closes_ns(crowd, fault));
		return kvp_target_kill(&crowd->target);
	default:
		kvp_process_signal(crowd->target.child, SIGSTOP);
		crowd->daemon_returns_ns = draw_end_of_stop(crowd, fault);
		return 0;
	}
}

/* Those that were to last until @until_ns at most. */
static int lift(struct kvp_crowd *crowd, uint64_t until_ns)
{
	struct kvp_target *target = &crowd->target;

	for (uint32_t i = 0; i < crowd->config->nr_clients; i++) {
		struct kvp_member *member = &crowd->members[i];

		if (!member->resumes_ns || member->resumes_ns > until_ns)
			continue;
		kvp_process_signal(member->pid, SIGCONT);
		set_resumed(crowd, i, kvp_now_ns());
		member->resumes_ns = 0;
	}
	if (!crowd->daemon_returns_ns || crowd->daemon_returns_ns > until_ns)
		return 0;
	crowd->daemon_returns_ns = 0;
	if (!target->child)
		return kvp_target_start(target);
	kvp_process_signal(target->child, SIGCONT);
	if (target->started_ns)
		target->started_ns = kvp_now_ns();
	return 0;
}

int kvp_faults_lift(struct kvp_crowd *crowd)
{
	return lift(crowd, NEVER);
}

int kvp_faults_inflict(struct kvp_crowd *crowd)
{
	uint64_t now_ns = kvp_now_ns();
	int err = lift(crowd, now_ns);

	for (int fault = 0; !err && fault < KVP_NR_FAULTS; fault++) {
		/* The daemon has one at a time, so that no kill cuts a long stop short. */
		if (crowd->due_ns[fault] > now_ns ||
		    (befalls_daemon(fault) && crowd->daemon_returns_ns))
			continue;
		err = inflict(crowd, fault);
		plan(crowd, fault, befalls_daemon(fault) ? crowd->daemon_returns_ns : now_ns);
	}
	return err;
}
