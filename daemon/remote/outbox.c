/* outbox.c - write blocks behind. Lock order: the outbox's, then the table of spaces'. */
#include "daemon/remote/outbox.h"

#include <errno.h>
#include <stdlib.h>

#include "base/error.h"
#include "daemon/remote/tier.h"
#include "daemon/remote/upload.h"

/* Of the RAM quota. */
#define QUEUE_SHARE 128
#define MAX_QUEUE_BYTES (16 * MIB)

struct entry {
	struct kvp_list link;
	struct kvp_shared_space *space; /* held */
	uint64_t len_bytes;
	char name[];
};

struct kvp_outbox {
	struct kvp_remote *remote;
	struct kvp_courier
		*courier; /* the thread's; NULL while there has long been nothing to do */
	pthread_t thread;

	pthread_mutex_t lock;
	pthread_cond_t wanted, progressed;
	struct kvp_list queue; /* a round stays at its front until it is over */
	const struct kvp_shared_space *round_space; /* or NULL */
	uint64_t queue_bytes;
	uint64_t nr_added, nr_done;
	bool is_stopping;
};

static uint64_t entry_cost(uint64_t name_bytes)
{
	return sizeof(struct entry) + name_bytes + 16;
}

static bool add_locked(struct kvp_outbox *outbox, struct kvp_shared_space *space,
		       const struct kvp_bytes *name, uint64_t limit_bytes)
{
	struct entry *entry;

	if (outbox->queue_bytes + entry_cost(name->len_bytes) > limit_bytes ||
	    !(entry = malloc(sizeof(*entry) + name->len_bytes)))
		return false;
	kvp_space_hold(space);
	entry->space = space;
	entry->len_bytes = name->len_bytes;
	memcpy(entry->name, name->data, name->len_bytes);
	kvp_list_add_tail(&outbox->queue, &entry->link);
	outbox->queue_bytes += entry_cost(name->len_bytes);
	outbox->nr_added++;
	return true;
}

static void finish_locked(struct kvp_outbox *outbox, uint64_t count)
{
	kvp_list_for_each_safe(at, &outbox->queue) {
		struct entry *entry = container_of(at, struct entry, link);

		if (!count--)
			break;
		kvp_list_remove(at);
		outbox->queue_bytes -= entry_cost(entry->len_bytes);
		outbox->nr_done++;
		kvp_space_put(entry->space);
		free(entry);
	}
	outbox->round_space = NULL;
	pthread_cond_broadcast(&outbox->progressed);
}

/* A full queue declines the newest, since a chain's end is of no use without its start. */
void kvp_outbox_add(struct kvp_outbox *outbox, struct kvp_shared_space *space,
		    const struct kvp_block_batch *batch)
{
	struct kvp_remote *remote = outbox->remote;
	uint64_t limit_bytes = kvp_min(remote->tenant->ram_bytes / QUEUE_SHARE, MAX_QUEUE_BYTES);
	uint64_t nr_declined = 0;

	pthread_mutex_lock(&outbox->lock);
	for (uint32_t i = 0; i < batch->nr_items; i++)
		nr_declined += batch->items[i].status ||
			       !add_locked(outbox, space, &batch->items[i].key, limit_bytes);
	pthread_cond_signal(&outbox->wanted);
	pthread_mutex_unlock(&outbox->lock);
	kvp_count(&remote->counters.blocks_declined, nr_declined);
}

static void run_round_locked(struct kvp_outbox *outbox)
{
	struct kvp_shared_space *space = kvp_list_first(&outbox->queue, struct entry, link)->space;
	struct kvp_bytes names[KVP_ROUND_BLOCKS];
	uint32_t count = 0;

	kvp_list_for_each(at, &outbox->queue) {
		const struct entry *entry = container_of(at, struct entry, link);

		if (count == KVP_ROUND_BLOCKS || entry->space != space)
			break;
		names[count++] = (struct kvp_bytes){ entry->name, entry->len_bytes };
	}
	outbox->round_space = space;
	pthread_mutex_unlock(&outbox->lock);
	if (outbox->courier || (outbox->courier = kvp_courier_create(outbox->remote))) {
		kvp_upload(outbox->courier, space, names, count);
		kvp_courier_rest(outbox->courier);
	} else {
		kvp_count(&outbox->remote->counters.blocks_declined, count);
	}
	pthread_mutex_lock(&outbox->lock);
	finish_locked(outbox, count);
}

static void idle_locked(struct kvp_outbox *outbox)
{
	if (!outbox->courier) {
		pthread_cond_wait(&outbox->wanted, &outbox->lock);
	} else if (!kvp_courier_is_stale(outbox->courier)) {
		kvp_wait_until(&outbox->wanted, &outbox->lock, kvp_now_ns() + KVP_SECOND_NS);
	} else {
		pthread_mutex_unlock(&outbox->lock);
		kvp_courier_free(outbox->courier);
		outbox->courier = NULL;
		pthread_mutex_lock(&outbox->lock);
	}
}

static void *run(void *arg)
{
	struct kvp_outbox *outbox = arg;

	pthread_mutex_lock(&outbox->lock);
	while (!outbox->is_stopping) {
		if (outbox->nr_done == outbox->nr_added)
			idle_locked(outbox);
		else
			run_round_locked(outbox);
	}
	finish_locked(outbox, UINT64_MAX);
	pthread_mutex_unlock(&outbox->lock);
	return NULL;
}

static void destroy(struct kvp_outbox *outbox)
{
	kvp_courier_free(outbox->courier);
	pthread_cond_destroy(&outbox->wanted);
	pthread_cond_destroy(&outbox->progressed);
	pthread_mutex_destroy(&outbox->lock);
	free(outbox);
}

int kvp_outbox_start(struct kvp_remote *remote, struct kvp_outbox **out)
{
	struct kvp_outbox *outbox = calloc(1, sizeof(*outbox));
	int err;

	if (!outbox)
		return kvp_fail(-ENOMEM, "the system refused memory for the remote tier");
	outbox->remote = remote;
	pthread_mutex_init(&outbox->lock, NULL);
	pthread_cond_init(&outbox->wanted, NULL);
	pthread_cond_init(&outbox->progressed, NULL);
	kvp_list_init(&outbox->queue);
	err = kvp_thread_start(&outbox->thread, "kvp-uploader", run, outbox);
	if (err)
		destroy(outbox);
	else
		*out = outbox;
	return err;
}

void kvp_outbox_stop(struct kvp_outbox *outbox)
{
	if (!outbox)
		return;
	pthread_mutex_lock(&outbox->lock);
	outbox->is_stopping = true;
	pthread_cond_signal(&outbox->wanted);
	pthread_mutex_unlock(&outbox->lock);
	pthread_join(outbox->thread, NULL);
	destroy(outbox);
}

void kvp_outbox_flush(struct kvp_outbox *outbox, uint64_t deadline_ns)
{
	pthread_mutex_lock(&outbox->lock);
	for (uint64_t goal = outbox->nr_added;
	     outbox->nr_done < goal &&
	     kvp_wait_until(&outbox->progressed, &outbox->lock, deadline_ns);)
		continue;
	pthread_mutex_unlock(&outbox->lock);
}

void kvp_outbox_await_round(struct kvp_outbox *outbox, const struct kvp_shared_space *space)
{
	pthread_mutex_lock(&outbox->lock);
	for (uint64_t nr_done = outbox->nr_done;
	     outbox->round_space == space && outbox->nr_done == nr_done;)
		pthread_cond_wait(&outbox->progressed, &outbox->lock);
	pthread_mutex_unlock(&outbox->lock);
}

uint64_t kvp_outbox_nr_pending(struct kvp_outbox *outbox)
{
	uint64_t count;

	pthread_mutex_lock(&outbox->lock);
	count = outbox->nr_added - outbox->nr_done;
	pthread_mutex_unlock(&outbox->lock);
	return count;
}
