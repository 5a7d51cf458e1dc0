/* notify.c - the thread that runs callbacks. */
#include <stdarg.h>
#include <stdio.h>

#include "blockstore/store/internal.h"

void kvp_store_finish(struct kvp_store *store, struct kvp_store_req *req)
{
	kvp_list_add_tail(&store->notifier.finished, &req->link);
	pthread_cond_signal(&store->notifier.wake);
}

/* A burst loses its later lines. The counters have them all. */
void kvp_store_log(struct kvp_store *store, const char *format, ...)
{
	struct kvp_store_notifier *notifier = &store->notifier;
	va_list args;

	if (!store->config.log || notifier->nr_lines == NR_LOG_LINES)
		return;
	va_start(args, format);
	vsnprintf(notifier->lines[notifier->nr_lines++], LOG_LINE_BYTES, format, args);
	va_end(args);
	pthread_cond_signal(&notifier->wake);
}

void kvp_store_deliver_log(struct kvp_store *store)
{
	struct kvp_store_notifier *notifier = &store->notifier;

	for (uint32_t i = 0; i < notifier->nr_lines; i++) {
		pthread_mutex_unlock(&store->lock);
		store->config.log(store->config.log_context, notifier->lines[i]);
		pthread_mutex_lock(&store->lock);
	}
	notifier->nr_lines = 0;
}

static void call_back(struct kvp_store_req *req)
{
	int err = req->work.err;

	if (err == -ENOENT || err == -ERANGE || err == -EINVAL)
		kvp_error_set("%s", req->work.cause);
	else if (err)
		kvp_error_set("%s: %s", req->work.cause, kvp_strerror(err));
	req->done(req, err);
}

static void deliver(struct kvp_store *store)
{
	struct kvp_list overdue, finished;
	uint64_t nr_finished = 0;

	kvp_list_init(&overdue);
	kvp_list_splice(&overdue, &store->notifier.overdue);
	kvp_list_init(&finished);
	kvp_list_splice(&finished, &store->notifier.finished);
	pthread_mutex_unlock(&store->lock);
	kvp_list_for_each(at, &overdue) {
		struct kvp_store_req *req =
			container_of(at, struct kvp_store_req, work.second_link);

		req->overdue(req);
	}
	kvp_list_for_each_safe(at, &finished) {
		kvp_list_init(at);
		call_back(kvp_store_req_of(at));
		nr_finished++;
	}
	pthread_mutex_lock(&store->lock);
	store->nr_requests -= nr_finished;
	if (!store->nr_requests)
		pthread_cond_broadcast(&store->settled);
}

void *kvp_store_notify(void *arg)
{
	struct kvp_store *store = arg;
	struct kvp_store_notifier *notifier = &store->notifier;

	pthread_mutex_lock(&store->lock);
	while (!store->stopping) {
		if (notifier->nr_lines)
			kvp_store_deliver_log(store);
		else if (!kvp_list_empty(&notifier->finished) ||
			 !kvp_list_empty(&notifier->overdue))
			deliver(store);
		else
			pthread_cond_wait(&notifier->wake, &store->lock);
	}
	pthread_mutex_unlock(&store->lock);
	return NULL;
}
