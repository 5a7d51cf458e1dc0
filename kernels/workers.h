/* workers.h - run one function on several threads, ours or the engine's. */
#ifndef KVP_KERNELS_WORKERS_H
#define KVP_KERNELS_WORKERS_H

#include <stdint.h>

/*
 * Work, in multiply-adds, that is worth a thread: about 10 microseconds, which
 * is what waking one costs.
 */
#define KVP_THREAD_WORK (1u << 18)

struct kvp_executor {
	/* Calls @work(@arg) on between one and @nr_threads threads, and waits for them. */
	void (*run)(void *context, void (*work)(void *arg), void *arg, uint32_t nr_threads);
	void *context;
	uint32_t nr_threads;
};

/* @work takes tasks until none is left, so it is complete on any number of threads. */
static inline void kvp_execute(const struct kvp_executor *executor, void (*work)(void *arg),
			       void *arg, uint64_t nr_useful_threads)
{
	uint32_t nr_threads =
		nr_useful_threads < executor->nr_threads ? nr_useful_threads : executor->nr_threads;

	if (nr_threads > 1)
		executor->run(executor->context, work, arg, nr_threads);
	else
		work(arg);
}

struct kvp_workers;

/* @nr_threads counts the caller. Threads start when they are first needed. */
int kvp_workers_create(uint32_t nr_threads, struct kvp_workers **out);
void kvp_workers_destroy(struct kvp_workers *workers);

/* An executor's run(). While the pool serves one caller, others work alone. */
void kvp_workers_run(void *workers, void (*work)(void *arg), void *arg, uint32_t nr_threads);

#endif
