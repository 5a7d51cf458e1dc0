/* mover.c - a thread that copies between a device and RAM, in one direction. */
#include "pager/mover.h"

#include <errno.h>
#include <stdlib.h>

/* 80 microseconds of a fast link: more would only keep a fault waiting for its neighbours. */
#define BATCH_BYTES (4 * MIB)

struct kvp_mover {
	struct kvp_backend *backend;
	enum kvp_direction direction;
	pthread_t thread;

	pthread_mutex_t lock; /* the next three; innermost */
	pthread_cond_t wanted;
	struct kvp_list waiting;
	bool stopping;

	/* The thread's own: a ring of the batches that have been started. */
	struct kvp_list batches[KVP_MAX_TRANSFERS];
	uint32_t oldest;
	uint32_t nr_open;
};

static void complete(struct kvp_list *batch, int err)
{
	struct kvp_first_error failure = { 0 };

	kvp_first_error_note(&failure, err);
	while (!kvp_list_empty(batch)) {
		struct kvp_haul *haul = kvp_list_first(batch, struct kvp_haul, link);

		kvp_list_remove(&haul->link);
		haul->done(haul, kvp_first_error_raise(&failure));
	}
}

/* Sleeps only if nothing is open. Returns false when it is time to stop. */
static bool fill(struct kvp_mover *mover, struct kvp_list *batch)
{
	uint64_t nr_copies = 0, bytes = 0;

	pthread_mutex_lock(&mover->lock);
	while (kvp_list_empty(&mover->waiting) && !mover->nr_open && !mover->stopping)
		pthread_cond_wait(&mover->wanted, &mover->lock);
	while (!kvp_list_empty(&mover->waiting) && bytes < BATCH_BYTES) {
		struct kvp_haul *haul = kvp_list_first(&mover->waiting, struct kvp_haul, link);

		nr_copies += haul->nr_copies;
		if (nr_copies > KVP_MAX_TRANSFER_COPIES)
			break;
		bytes += haul->nr_copies * haul->copies->len_bytes;
		kvp_list_remove(&haul->link);
		kvp_list_add_tail(batch, &haul->link);
	}
	pthread_mutex_unlock(&mover->lock);
	return nr_copies || mover->nr_open;
}

static void start(struct kvp_mover *mover, struct kvp_list *batch)
{
	struct kvp_copy copies[KVP_MAX_TRANSFER_COPIES];
	uint32_t nr_copies = 0;
	uint64_t fence = 0;
	int err;

	kvp_list_for_each_item(haul, batch, struct kvp_haul, link) {
		memcpy(copies + nr_copies, haul->copies, haul->nr_copies * sizeof(*copies));
		nr_copies += haul->nr_copies;
		fence = kvp_max(fence, haul->fence);
	}
	err = mover->backend->ops->start_transfer(mover->backend, mover->direction, fence, copies,
						  nr_copies);
	if (err)
		complete(batch, err);
	else
		mover->nr_open++;
}

static void finish_oldest(struct kvp_mover *mover)
{
	complete(&mover->batches[mover->oldest],
		 mover->backend->ops->wait_transfer(mover->backend, mover->direction));
	mover->oldest = (mover->oldest + 1) % KVP_MAX_TRANSFERS;
	mover->nr_open--;
}

static void *run(void *arg)
{
	struct kvp_mover *mover = arg;

	for (;;) {
		struct kvp_list *batch =
			&mover->batches[(mover->oldest + mover->nr_open) % KVP_MAX_TRANSFERS];
		bool has_more;

		if (!fill(mover, batch))
			return NULL;
		has_more = !kvp_list_empty(batch);
		if (has_more)
			start(mover, batch);
		if (!has_more || mover->nr_open == KVP_MAX_TRANSFERS)
			finish_oldest(mover);
	}
}

static void destroy(struct kvp_mover *mover)
{
	pthread_cond_destroy(&mover->wanted);
	pthread_mutex_destroy(&mover->lock);
	free(mover);
}

int kvp_mover_start(struct kvp_backend *backend, enum kvp_direction direction,
		    struct kvp_mover **out)
{
	struct kvp_mover *mover = calloc(1, sizeof(*mover));
	int err;

	if (!mover)
		return kvp_fail(-ENOMEM, "the system refused memory for a thread");
	mover->backend = backend;
	mover->direction = direction;
	pthread_mutex_init(&mover->lock, NULL);
	pthread_cond_init(&mover->wanted, NULL);
	kvp_list_init(&mover->waiting);
	for (size_t i = 0; i < KVP_MAX_TRANSFERS; i++)
		kvp_list_init(&mover->batches[i]);
	err = kvp_thread_start(&mover->thread,
			       direction == KVP_TO_HOST ? "kvp-offload" : "kvp-onload", run, mover);
	if (err)
		destroy(mover);
	else
		*out = mover;
	return err;
}

void kvp_mover_stop(struct kvp_mover *mover)
{
	if (!mover)
		return;
	pthread_mutex_lock(&mover->lock);
	mover->stopping = true;
	pthread_cond_signal(&mover->wanted);
	pthread_mutex_unlock(&mover->lock);
	pthread_join(mover->thread, NULL);
	destroy(mover);
}

void kvp_mover_submit(struct kvp_mover *mover, struct kvp_haul *haul)
{
	pthread_mutex_lock(&mover->lock);
	kvp_list_add_tail(&mover->waiting, &haul->link);
	pthread_cond_signal(&mover->wanted);
	pthread_mutex_unlock(&mover->lock);
}
