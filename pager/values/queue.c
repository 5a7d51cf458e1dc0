/*
 * queue.c - run batches on worker threads, and hand them back.
 *
 * One job of a queue issues its items at a time, which keeps their order. Workers take a
 * step of each runnable job in turn, and never wait on behalf of one. With a daemon, each
 * queue has a runner instead: a thread that runs its jobs in turn, and does wait.
 */
#include <stdlib.h>
#include <sys/eventfd.h>
#include <time.h>
#include <unistd.h>

#include "pager/abi.h"
#include "pager/cache/share.h"
#include "pager/client/batch.h"
#include "pager/values/job.h"

/* A queue has the first from the start, so it works however full RAM gets. */
#define MIN_SPARE_TASKS 4
#define MAX_SPARE_TASKS 64
#define MAX_MERGED_TASKS 64
#define TASK_BYTES kvp_metadata_cost(sizeof(struct task))
#define QUEUE_BYTES kvp_metadata_cost(sizeof(struct kvp_block_queue))

struct kvp_block_queue {
	/* Constant. */
	struct kvp_pager *pager;
	int fd;

	struct kvp_list link;
	struct kvp_list issuing; /* the first has the desk */
	struct kvp_list finished;
	struct kvp_list spare;
	uint64_t nr_under_way;
	uint32_t nr_spare;
	pthread_cond_t has_finished;
	struct kvp_desk desk;

	pthread_t runner;
	pthread_cond_t has_work;
	bool has_runner;
	bool is_hushed;
};

struct task {
	struct kvp_job job;
	struct kvp_block_queue *queue;
	struct kvp_list link; /* one of its queue's lists, or none */
	struct kvp_list run_link;
	bool is_running;
};

/* ---- Workers ---- */

static void finish(struct task *task)
{
	struct kvp_block_queue *queue = task->queue;

	kvp_job_end(&task->job);
	if (kvp_list_empty(&queue->finished))
		eventfd_write(queue->fd, 1);
	kvp_list_add_tail(&queue->finished, &task->link);
	queue->nr_under_way--;
	pthread_cond_broadcast(&queue->has_finished);
}

static void resume_task(struct kvp_job *job)
{
	struct task *task = container_of(job, struct task, job);
	struct kvp_values *values = kvp_values_of(job->pager);

	if (task->is_running || !kvp_list_empty(&task->run_link))
		return;
	/* A step would only find that out. After additions it has upkeep to do, which may sleep. */
	if (kvp_job_is_done(job) && !job->has_added) {
		finish(task);
		return;
	}
	kvp_list_add_tail(&values->runnable, &task->run_link);
	pthread_cond_signal(&values->work);
}

static void pass_desk(struct kvp_block_queue *queue)
{
	struct task *task = kvp_list_first(&queue->issuing, struct task, link);

	if (kvp_list_empty(&queue->issuing))
		return;
	kvp_job_take_desk(&task->job, &queue->desk);
	resume_task(&task->job);
}

static void run_step(struct task *task)
{
	struct kvp_job *job = &task->job;
	bool had_desk = job->window, goes_on;

	task->is_running = true;
	goes_on = kvp_job_step(job);
	task->is_running = false;
	if (had_desk && !job->window) {
		kvp_list_remove(&task->link);
		pass_desk(task->queue);
	}
	if (kvp_job_is_done(job))
		finish(task);
	else if (goes_on)
		kvp_list_add_tail(&kvp_values_of(job->pager)->runnable, &task->run_link);
}

static void *work(void *arg);

static int start_worker(struct kvp_pager *pager)
{
	struct kvp_values *values = kvp_values_of(pager);
	int err = kvp_thread_start(&values->workers[values->nr_workers], "kvp-blocks", work, pager);

	values->nr_workers += !err;
	return err;
}

/* Two at least, so that one long copy holds up no other queue. Fewer will do if that fails. */
static void call_for_help(struct kvp_pager *pager)
{
	const struct kvp_values *values = kvp_values_of(pager);

	if (!kvp_list_empty(&values->runnable) && !values->nr_idle_workers &&
	    values->nr_workers < kvp_clamp(pager->nr_threads, 2, KVP_MAX_BLOCK_WORKERS))
		start_worker(pager);
}

static void *work(void *arg)
{
	struct kvp_pager *pager = arg;
	struct kvp_values *values;

	pthread_mutex_lock(&pager->lock);
	values = kvp_values_of(pager);
	while (!values->stopping) {
		struct task *task = kvp_list_first(&values->runnable, struct task, run_link);

		if (kvp_list_empty(&values->runnable)) {
			values->nr_idle_workers++;
			pthread_cond_wait(&values->work, &pager->lock);
			values->nr_idle_workers--;
			continue;
		}
		kvp_list_remove(&task->run_link);
		call_for_help(pager);
		run_step(task);
		pthread_cond_broadcast(&pager->progress);
	}
	pthread_mutex_unlock(&pager->lock);
	return NULL;
}

/* ---- Runners ---- */

/* Small batches go together, which saves round trips and keeps the daemon's disk busy. */
static uint32_t gather(struct kvp_block_queue *queue, struct kvp_job **jobs)
{
	uint32_t nr_jobs = 0, nr_items = 0;

	kvp_list_for_each_item(task, &queue->issuing, struct task, link) {
		if (nr_jobs == MAX_MERGED_TASKS ||
		    (nr_jobs && !kvp_client_may_merge(jobs[0], &task->job, nr_items)))
			break;
		jobs[nr_jobs++] = &task->job;
		nr_items += task->job.batch.nr_items;
	}
	return nr_jobs;
}

static void *carry(void *arg)
{
	struct kvp_block_queue *queue = arg;
	struct kvp_pager *pager = queue->pager;
	struct kvp_job *jobs[MAX_MERGED_TASKS];

	pthread_mutex_lock(&pager->lock);
	while (queue->has_runner) {
		uint32_t nr_jobs = gather(queue, jobs);

		if (!nr_jobs) {
			pthread_cond_wait(&queue->has_work, &pager->lock);
			continue;
		}
		pthread_mutex_unlock(&pager->lock);
		kvp_client_run_merged(jobs, nr_jobs);
		pthread_mutex_lock(&pager->lock);
		for (uint32_t i = 0; i < nr_jobs; i++) {
			struct task *task = container_of(jobs[i], struct task, job);

			kvp_list_remove(&task->job.issue_link);
			kvp_list_remove(&task->link);
			finish(task);
		}
		pthread_cond_broadcast(&pager->progress);
	}
	pthread_mutex_unlock(&pager->lock);
	return NULL;
}

/* May sleep. */
static void dismiss_runner(struct kvp_block_queue *queue)
{
	queue->has_runner = false;
	pthread_cond_signal(&queue->has_work);
	pthread_mutex_unlock(&queue->pager->lock);
	pthread_join(queue->runner, NULL);
	pthread_mutex_lock(&queue->pager->lock);
}

/* ---- Tasks ---- */

/* May sleep. */
static int add_spare(struct kvp_block_queue *queue)
{
	struct task *task;
	int err = kvp_cache_charge(queue->pager, TASK_BYTES);

	if (err)
		return err;
	task = malloc(sizeof(*task));
	if (!task) {
		kvp_cache_uncharge(queue->pager, TASK_BYTES);
		return kvp_system_refused(TASK_BYTES);
	}
	kvp_list_add(&queue->spare, &task->link);
	queue->nr_spare++;
	return 0;
}

static void task_free(struct kvp_pager *pager, struct task *task)
{
	free(task);
	kvp_cache_uncharge(pager, TASK_BYTES);
}

static void retire(struct kvp_block_queue *queue, struct task *task)
{
	if (queue->nr_spare >= MAX_SPARE_TASKS) {
		task_free(queue->pager, task);
		return;
	}
	kvp_list_add(&queue->spare, &task->link);
	queue->nr_spare++;
}

static int submit(struct kvp_block_queue *queue, const struct kvp_job *job)
{
	struct task *task;
	int err = queue->nr_spare ? 0 : add_spare(queue);

	if (err)
		return err;
	task = kvp_list_first(&queue->spare, struct task, link);
	kvp_list_remove(&task->link);
	queue->nr_spare--;
	*task = (struct task){ .job = *job, .queue = queue };
	task->job.resume = resume_task;
	task->job.is_uncounted = queue->is_hushed;
	kvp_list_init(&task->run_link);
	err = kvp_job_begin(&task->job);
	if (err) {
		retire(queue, task);
		return err;
	}
	queue->nr_under_way++;
	kvp_list_add_tail(&queue->issuing, &task->link);
	if (queue->has_runner)
		pthread_cond_signal(&queue->has_work);
	else if (queue->issuing.next == &task->link)
		pass_desk(queue);
	call_for_help(queue->pager);
	return 0;
}

int kvp_block_queue_submit(struct kvp_block_queue *queue, struct kvp_block_batch *batch)
{
	struct kvp_job job;
	int err = kvp_abi_require(queue, "the queue");

	if (!err)
		err = kvp_job_check(&job, batch);
	if (!err && job.pager != queue->pager)
		err = kvp_fail(-EINVAL,
			       "the batch's namespace and the queue are of different pagers");
	if (!err)
		err = kvp_pager_enter(queue->pager);
	if (err)
		return err;
	err = submit(queue, &job);
	kvp_pager_leave(queue->pager);
	return err;
}

static void await_first(struct kvp_block_queue *queue, int32_t timeout_ms)
{
	uint64_t limit_ns = kvp_now_ns() + (uint64_t)timeout_ms * 1000000;
	pthread_mutex_t *lock = &queue->pager->lock;

	while (kvp_list_empty(&queue->finished) && queue->nr_under_way) {
		if (timeout_ms < 0)
			pthread_cond_wait(&queue->has_finished, lock);
		else if (!kvp_wait_until(&queue->has_finished, lock, limit_ns))
			return;
	}
}

int kvp_block_queue_reap(struct kvp_block_queue *queue, struct kvp_block_batch **batches,
			 uint32_t max_batches, int32_t timeout_ms)
{
	int err = kvp_abi_require(queue, "the queue"), nr_reaped = 0;
	eventfd_t count;

	if (!err)
		err = kvp_abi_require(batches, "batches");
	if (!err && (!max_batches || max_batches > INT32_MAX))
		err = kvp_fail(-EINVAL, "max_batches is %u; it must be 1 to %d", max_batches,
			       INT32_MAX);
	if (!err)
		err = kvp_pager_enter(queue->pager);
	if (err)
		return err;
	if (timeout_ms)
		await_first(queue, timeout_ms);
	kvp_list_for_each_safe(at, &queue->finished) {
		struct task *task = container_of(at, struct task, link);

		kvp_list_remove(at);
		batches[nr_reaped++] = task->job.theirs;
		retire(queue, task);
		if ((uint32_t)nr_reaped == max_batches)
			break;
	}
	if (nr_reaped && kvp_list_empty(&queue->finished))
		eventfd_read(queue->fd, &count);
	kvp_pager_leave(queue->pager);
	return nr_reaped;
}

/* ---- Queues ---- */

static void free_tasks(struct kvp_pager *pager, struct kvp_list *tasks)
{
	kvp_list_for_each_safe(at, tasks)
		task_free(pager, container_of(at, struct task, link));
}

static void queue_destroy(struct kvp_block_queue *queue)
{
	struct kvp_pager *pager = queue->pager;

	if (queue->has_runner)
		dismiss_runner(queue);
	free_tasks(pager, &queue->finished);
	free_tasks(pager, &queue->spare);
	if (queue->fd >= 0)
		close(queue->fd);
	pthread_cond_destroy(&queue->has_work);
	pthread_cond_destroy(&queue->has_finished);
	kvp_list_remove(&queue->link);
	free(queue);
	kvp_cache_uncharge(pager, QUEUE_BYTES);
}

static int queue_start(struct kvp_block_queue *queue, struct kvp_pager *pager)
{
	int err = 0;

	queue->pager = pager;
	kvp_list_init(&queue->issuing);
	kvp_list_init(&queue->finished);
	kvp_list_init(&queue->spare);
	kvp_list_add(&kvp_values_of(pager)->queues, &queue->link);
	pthread_cond_init(&queue->has_finished, NULL);
	pthread_cond_init(&queue->has_work, NULL);
	queue->fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
	if (queue->fd < 0) {
		err = -errno;
		return kvp_fail(err, "cannot make a descriptor for the queue: %s",
				kvp_strerror(err));
	}
	while (!err && queue->nr_spare < MIN_SPARE_TASKS)
		err = add_spare(queue);
	if (!err && pager->client) {
		err = kvp_thread_start(&queue->runner, "kvp-client", carry, queue);
		queue->has_runner = !err;
		return err;
	}
	return err || kvp_values_of(pager)->nr_workers ? err : start_worker(pager);
}

static int queue_create(struct kvp_pager *pager, struct kvp_block_queue **out)
{
	struct kvp_block_queue *queue;
	int err = kvp_values_start(pager);

	if (!err)
		err = kvp_cache_charge(pager, QUEUE_BYTES);
	if (err)
		return err;
	queue = calloc(1, sizeof(*queue));
	if (!queue) {
		kvp_cache_uncharge(pager, QUEUE_BYTES);
		return kvp_system_refused(QUEUE_BYTES);
	}
	err = queue_start(queue, pager);
	if (err)
		queue_destroy(queue);
	else
		*out = queue;
	return err;
}

int kvp_block_queue_create(struct kvp_pager *pager, struct kvp_block_queue **out)
{
	int err = kvp_abi_require(out, "out");

	if (!err)
		err = kvp_pager_enter(pager);
	if (err)
		return err;
	err = queue_create(pager, out);
	kvp_pager_leave(pager);
	return err;
}

void kvp_block_queue_free(struct kvp_block_queue *queue)
{
	struct kvp_pager *pager = queue ? queue->pager : NULL;

	if (!pager || kvp_pager_enter(pager))
		return;
	while (queue->nr_under_way)
		pthread_cond_wait(&queue->has_finished, &pager->lock);
	queue_destroy(queue);
	kvp_pager_leave(pager);
}

void kvp_block_queue_hush(struct kvp_block_queue *queue)
{
	queue->is_hushed = true;
}

int kvp_block_queue_fd(const struct kvp_block_queue *queue)
{
	return queue ? queue->fd : kvp_abi_require(queue, "the queue");
}

void kvp_queues_stop(struct kvp_pager *pager)
{
	struct kvp_values *values = kvp_values_of(pager);

	kvp_list_for_each_safe(at, &values->queues)
		queue_destroy(container_of(at, struct kvp_block_queue, link));
	values->stopping = true;
	pthread_cond_broadcast(&values->work);
	pthread_mutex_unlock(&pager->lock);
	for (uint32_t i = 0; i < values->nr_workers; i++)
		pthread_join(values->workers[i], NULL);
	pthread_mutex_lock(&pager->lock);
}
