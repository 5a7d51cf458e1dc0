/* scheduler.c - decide what each worker does next. */
#include "tools/load/scheduler.h"

#include <errno.h>
#include <stdlib.h>
#include <time.h>

#include "base/random.h"
#include "tools/load/distribution.h"

#define NEVER UINT64_MAX
/* The clock may stand still just short of a timer; do not spin on it. */
#define MIN_SLEEP_NS 100000

int kvp_scheduler_init(struct kvp_scheduler *scheduler, const struct kvp_load_config *config)
{
	*scheduler = (struct kvp_scheduler){
		.config = config,
		.sequences = calloc(config->nr_sequences, sizeof(*scheduler->sequences)),
		.timers = calloc(config->nr_sequences, sizeof(*scheduler->timers)),
		.rng = kvp_mix64(~config->seed),
	};
	if (!scheduler->sequences || !scheduler->timers) {
		free(scheduler->timers);
		free(scheduler->sequences);
		return -ENOMEM;
	}
	pthread_mutex_init(&scheduler->lock, NULL);
	pthread_cond_init(&scheduler->changed, NULL);
	kvp_list_init(&scheduler->vacant);
	kvp_list_init(&scheduler->decoding);
	for (uint32_t i = 0; i < config->nr_sequences; i++)
		kvp_list_add_tail(&scheduler->vacant, &scheduler->sequences[i].node);
	return 0;
}

void kvp_scheduler_destroy(struct kvp_scheduler *scheduler)
{
	pthread_cond_destroy(&scheduler->changed);
	pthread_mutex_destroy(&scheduler->lock);
	free(scheduler->timers);
	free(scheduler->sequences);
}

static void push_timer(struct kvp_scheduler *scheduler, struct kvp_load_seq *seq)
{
	struct kvp_load_seq **heap = scheduler->timers;
	uint32_t at = scheduler->nr_timers++;

	for (; at && heap[(at - 1) / 2]->due_ns > seq->due_ns; at = (at - 1) / 2)
		heap[at] = heap[(at - 1) / 2];
	heap[at] = seq;
}

static struct kvp_load_seq *pop_timer(struct kvp_scheduler *scheduler)
{
	struct kvp_load_seq **heap = scheduler->timers;
	struct kvp_load_seq *first = heap[0], *last = heap[--scheduler->nr_timers];
	uint32_t at = 0;

	for (uint32_t child = 1; child < scheduler->nr_timers; child = 2 * at + 1) {
		if (child + 1 < scheduler->nr_timers &&
		    heap[child + 1]->due_ns < heap[child]->due_ns)
			child++;
		if (last->due_ns <= heap[child]->due_ns)
			break;
		heap[at] = heap[child];
		at = child;
	}
	heap[at] = last;
	return first;
}

static struct kvp_load_seq *peek(struct kvp_list *list)
{
	return kvp_list_empty(list) ? NULL : kvp_list_first(list, struct kvp_load_seq, node);
}

static struct kvp_load_seq *pop(struct kvp_list *list)
{
	struct kvp_load_seq *seq = peek(list);

	if (seq)
		kvp_list_remove(&seq->node);
	return seq;
}

static bool is_open_loop(const struct kvp_load_config *config)
{
	return config->arrivals_per_second > 0;
}

static struct kvp_load_seq *arrive_locked(struct kvp_scheduler *scheduler, uint64_t asked_ns)
{
	struct kvp_load_seq *seq = pop(&scheduler->vacant);

	if (!seq)
		return NULL;
	seq->id = scheduler->nr_arrivals++;
	seq->asked_ns = asked_ns;
	/* Arrivals keep their own pace, so those that find no room wait without a queue. */
	if (is_open_loop(scheduler->config))
		scheduler->next_arrival_ns += kvp_draw_delay_ns(
			&scheduler->rng, 1 / scheduler->config->arrivals_per_second);
	return seq;
}

uint32_t kvp_scheduler_nr_initial(const struct kvp_load_config *config)
{
	return is_open_loop(config) ? 1 : config->nr_sequences;
}

struct kvp_load_seq *kvp_scheduler_take_initial(struct kvp_scheduler *scheduler)
{
	struct kvp_load_seq *seq = NULL;

	pthread_mutex_lock(&scheduler->lock);
	if (!scheduler->stopped &&
	    scheduler->nr_arrivals < kvp_scheduler_nr_initial(scheduler->config))
		seq = arrive_locked(scheduler, KVP_UNTIMED);
	pthread_mutex_unlock(&scheduler->lock);
	return seq;
}

void kvp_scheduler_start(struct kvp_scheduler *scheduler, struct kvp_gate *gate)
{
	pthread_mutex_lock(&scheduler->lock);
	scheduler->gate = gate;
	scheduler->nr_owed = kvp_scheduler_nr_initial(scheduler->config);
	scheduler->deadline_wall_ns = kvp_now_ns() + (uint64_t)(scheduler->config->seconds * 1e9);
	pthread_mutex_unlock(&scheduler->lock);
}

static uint32_t take_batch_locked(struct kvp_scheduler *scheduler, struct kvp_load_seq **batch)
{
	uint32_t count = 0;

	while (count < scheduler->config->batch && peek(&scheduler->decoding))
		batch[count++] = pop(&scheduler->decoding);
	scheduler->nr_owed = kvp_excess(scheduler->nr_owed, count);
	return count;
}

static void sleep_locked(struct kvp_scheduler *scheduler, uint64_t duration_ns)
{
	uint64_t wall_ns = kvp_now_ns();
	uint64_t left_ns = kvp_excess(scheduler->deadline_wall_ns, wall_ns);
	uint64_t until_ns = wall_ns + kvp_min(kvp_max(duration_ns, MIN_SLEEP_NS), left_ns);

	kvp_wait_until(&scheduler->changed, &scheduler->lock, until_ns);
}

/* Returns 0 after sleeping, if nothing is due. */
static uint32_t take_due_locked(struct kvp_scheduler *scheduler, struct kvp_load_seq **batch)
{
	uint64_t now_ns = kvp_gate_clock_ns(scheduler->gate);
	uint64_t arrival_ns = peek(&scheduler->vacant) ? scheduler->next_arrival_ns : NEVER;
	uint64_t timer_ns = scheduler->nr_timers ? scheduler->timers[0]->due_ns : NEVER;
	struct kvp_load_seq *decoder = peek(&scheduler->decoding);
	/* When all end together, the first newcomer must get going, or the rest have no parent. */
	bool awaits_parent = scheduler->config->fork_rate > 0 && !decoder && timer_ns <= now_ns;

	if (arrival_ns <= now_ns && !awaits_parent) {
		*batch = arrive_locked(scheduler,
				       is_open_loop(scheduler->config) ? arrival_ns : now_ns);
		return 1;
	}
	if (decoder && decoder->due_ns <= timer_ns)
		return take_batch_locked(scheduler, batch);
	if (timer_ns <= now_ns) {
		*batch = pop_timer(scheduler);
		return 1;
	}
	sleep_locked(scheduler, kvp_min(arrival_ns, timer_ns) - now_ns);
	return 0;
}

uint32_t kvp_scheduler_take(struct kvp_scheduler *scheduler, struct kvp_load_seq **batch)
{
	uint32_t count = 0;

	pthread_mutex_lock(&scheduler->lock);
	/* The initial sequences head the queue until each has had a step. */
	if (scheduler->nr_owed && !scheduler->stopped)
		count = take_batch_locked(scheduler, batch);
	while (!count && !scheduler->stopped && kvp_now_ns() < scheduler->deadline_wall_ns)
		count = take_due_locked(scheduler, batch);
	pthread_mutex_unlock(&scheduler->lock);
	return count;
}

struct kvp_load_seq *kvp_scheduler_take_parent(struct kvp_scheduler *scheduler)
{
	struct kvp_load_seq *seq;

	pthread_mutex_lock(&scheduler->lock);
	seq = pop(&scheduler->decoding);
	pthread_mutex_unlock(&scheduler->lock);
	return seq;
}

void kvp_scheduler_put(struct kvp_scheduler *scheduler, struct kvp_load_seq **batch, uint32_t count)
{
	uint64_t now_ns;

	pthread_mutex_lock(&scheduler->lock);
	now_ns = scheduler->gate ? kvp_gate_clock_ns(scheduler->gate) : 0;
	for (uint32_t i = 0; i < count; i++) {
		struct kvp_load_seq *seq = batch[i];

		seq->due_ns = kvp_max(seq->due_ns, now_ns);
		if (seq->stage == KVP_STAGE_VACANT)
			kvp_list_add(&scheduler->vacant, &seq->node);
		else if (seq->stage == KVP_STAGE_DECODE)
			kvp_list_add_tail(&scheduler->decoding, &seq->node);
		else
			push_timer(scheduler, seq);
	}
	pthread_cond_broadcast(&scheduler->changed);
	pthread_mutex_unlock(&scheduler->lock);
}

void kvp_scheduler_stop(struct kvp_scheduler *scheduler)
{
	pthread_mutex_lock(&scheduler->lock);
	scheduler->stopped = true;
	pthread_cond_broadcast(&scheduler->changed);
	pthread_mutex_unlock(&scheduler->lock);
}
