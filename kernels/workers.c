/*
 * workers.c - the pager's own pool of attention threads.
 *
 * The caller works too, and waits only for helpers that have joined in: one
 * that wakes late finds the job closed. Waiting spins briefly before it
 * sleeps, since the next layer's call often comes sooner than a wake-up would.
 */
#include "kernels/workers.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/util.h"

#define SPIN_NS 50000

struct kvp_workers {
	pthread_mutex_t lock; /* everything; the atomics are also polled without it */
	pthread_cond_t posted;
	pthread_cond_t finished;
	void (*work)(void *arg); /* NULL while the pool is free */
	void *arg;
	atomic_uint nr_seats; /* helpers that may still join */
	atomic_uint nr_working;
	bool stopping;
	uint32_t nr_started;
	uint32_t max_started;
	pthread_t threads[];
};

/* Drops the lock until @counter is zero or not, as @want_zero says, but only briefly. */
static void spin_locked(struct kvp_workers *workers, atomic_uint *counter, bool want_zero)
{
	uint64_t deadline = kvp_now_ns() + SPIN_NS;

	pthread_mutex_unlock(&workers->lock);
	do {
		while ((atomic_load(counter) == 0) != want_zero && kvp_now_ns() < deadline)
			;
		/* Sleeping on the lock would undo the spinning; its holder is about to leave. */
		if (!pthread_mutex_trylock(&workers->lock))
			return;
	} while (kvp_now_ns() < deadline);
	pthread_mutex_lock(&workers->lock);
}

static void *help(void *arg)
{
	struct kvp_workers *workers = arg;

	pthread_mutex_lock(&workers->lock);
	while (!workers->stopping) {
		if (!workers->nr_seats) {
			pthread_cond_wait(&workers->posted, &workers->lock);
			continue;
		}
		workers->nr_seats--;
		workers->nr_working++;
		pthread_mutex_unlock(&workers->lock);
		workers->work(workers->arg);
		pthread_mutex_lock(&workers->lock);
		/* Returning means that no task is left for anyone. */
		workers->nr_seats = 0;
		if (!--workers->nr_working)
			pthread_cond_signal(&workers->finished);
		spin_locked(workers, &workers->nr_seats, false);
	}
	pthread_mutex_unlock(&workers->lock);
	return NULL;
}

int kvp_workers_create(uint32_t nr_threads, struct kvp_workers **out)
{
	struct kvp_workers *workers = calloc(1, sizeof(*workers) + nr_threads * sizeof(pthread_t));

	if (!workers)
		return kvp_fail(-ENOMEM, "out of memory for the thread pool");
	pthread_mutex_init(&workers->lock, NULL);
	pthread_cond_init(&workers->posted, NULL);
	pthread_cond_init(&workers->finished, NULL);
	workers->max_started = nr_threads - 1;
	*out = workers;
	return 0;
}

void kvp_workers_destroy(struct kvp_workers *workers)
{
	pthread_mutex_lock(&workers->lock);
	workers->stopping = true;
	pthread_cond_broadcast(&workers->posted);
	pthread_mutex_unlock(&workers->lock);
	for (uint32_t i = 0; i < workers->nr_started; i++)
		pthread_join(workers->threads[i], NULL);
	pthread_cond_destroy(&workers->finished);
	pthread_cond_destroy(&workers->posted);
	pthread_mutex_destroy(&workers->lock);
	free(workers);
}

static void start_helpers_locked(struct kvp_workers *workers, uint32_t nr_helpers)
{
	while (workers->nr_started < kvp_min(nr_helpers, workers->max_started)) {
		/* Fewer threads are only slower. */
		if (kvp_thread_start(&workers->threads[workers->nr_started], "kvp-attend", help,
				     workers))
			workers->max_started = workers->nr_started;
		else
			workers->nr_started++;
	}
}

void kvp_workers_run(void *context, void (*work)(void *arg), void *arg, uint32_t nr_threads)
{
	struct kvp_workers *workers = context;

	pthread_mutex_lock(&workers->lock);
	if (workers->work) {
		pthread_mutex_unlock(&workers->lock);
		work(arg);
		return;
	}
	start_helpers_locked(workers, nr_threads - 1);
	workers->work = work;
	workers->arg = arg;
	workers->nr_seats = nr_threads - 1;
	pthread_cond_broadcast(&workers->posted);
	pthread_mutex_unlock(&workers->lock);

	work(arg);

	pthread_mutex_lock(&workers->lock);
	workers->nr_seats = 0;
	if (workers->nr_working)
		spin_locked(workers, &workers->nr_working, true);
	while (workers->nr_working)
		pthread_cond_wait(&workers->finished, &workers->lock);
	workers->work = NULL;
	pthread_mutex_unlock(&workers->lock);
}
