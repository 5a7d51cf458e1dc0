/* convoy.c - take a relay's requests to the daemon. */
#include "pager/cache/convoy.h"

#include <stdlib.h>

#include "pager/cache/share.h"
#include "pager/values/blocks.h"

/* The daemon works on the others while one batch is being packed or unpacked. */
#define NR_BATCHES 4

/* What a slot needs beside its item. The batch and the parent are for one that starts there. */
struct berth {
	struct kvp_block_name name;
	struct kvp_block_name parent;
	struct kvp_segment segment;
	struct kvp_block_batch batch;
};

struct kvp_convoy {
	struct kvp_block_queue *queue;
	struct kvp_relay_slot *first; /* of those that wait to be sent */
	uint32_t nr_waiting;
	struct berth *berths; /* [nr_slots], as is the next */
	struct kvp_block_item items[];
};

static size_t convoy_bytes(const struct kvp_relay *relay)
{
	return sizeof(struct kvp_convoy) +
	       relay->nr_slots * (sizeof(struct kvp_block_item) + sizeof(struct berth));
}

static uint64_t convoy_cost(const struct kvp_relay *relay)
{
	return kvp_metadata_cost(convoy_bytes(relay));
}

static void convoy_free(struct kvp_relay *relay, struct kvp_convoy *convoy)
{
	free(convoy);
	kvp_cache_uncharge(relay->pager, convoy_cost(relay));
}

static int convoy_create(struct kvp_relay *relay)
{
	struct kvp_pager *pager = relay->pager;
	struct kvp_convoy *convoy = calloc(1, convoy_bytes(relay));
	int err;

	if (!convoy) {
		kvp_system_refused(convoy_bytes(relay));
		return -ENOMEM;
	}
	err = kvp_cache_charge(pager, convoy_cost(relay));
	if (err) {
		free(convoy);
		return err;
	}
	convoy->berths = (void *)(convoy->items + relay->nr_slots);
	kvp_pager_leave(pager);
	err = kvp_block_queue_create(pager, &convoy->queue);
	pthread_mutex_lock(&pager->lock);
	if (err) {
		convoy_free(relay, convoy);
		return err;
	}
	kvp_block_queue_hush(convoy->queue);
	relay->convoy = convoy;
	return 0;
}

static void describe(struct kvp_relay_slot *slot)
{
	struct kvp_relay *relay = slot->relay;
	struct berth *berth = &relay->convoy->berths[slot - relay->slots];

	berth->segment = (struct kvp_segment){ slot->buffer.iov_base, slot->buffer.iov_len };
	relay->convoy->items[slot - relay->slots] = (struct kvp_block_item)KVP_INIT(
		kvp_block_item, .key = kvp_block_name(&berth->name, slot->order.key),
		.segments = &berth->segment, .nr_segments = 1);
}

static struct kvp_block_batch *make_batch(struct kvp_relay_slot *first, uint32_t nr_slots)
{
	struct kvp_relay *relay = first->relay;
	struct berth *berth = &relay->convoy->berths[first - relay->slots];
	const struct kvp_relay_order *order = &first->order;

	for (uint32_t i = 0; i < nr_slots; i++)
		describe(first + i);
	berth->batch = (struct kvp_block_batch)KVP_INIT(
		kvp_block_batch, .op = order->op, .flags = KVP_BLOCKS_CHAIN, .hint = order->hint,
		.space = order->space, .items = &relay->convoy->items[first - relay->slots],
		.nr_items = nr_slots, .context = first);
	if (order->parent)
		berth->batch.parent = kvp_block_name(&berth->parent, order->parent);
	return &berth->batch;
}

/* A get must not overtake an invalidation, nor a put follow one. */
static bool is_outdated(const struct kvp_relay_order *order)
{
	order->space->pager->cache->backing->refresh(order->space);
	return order->generation != order->space->generation ||
	       (order->op == KVP_BLOCK_GET && order->space->nr_invalidating);
}

static void send_waiting(struct kvp_relay *relay)
{
	struct kvp_convoy *convoy = relay->convoy;
	struct kvp_relay_slot *first = convoy->first;
	uint32_t nr_slots = convoy->nr_waiting;
	int err = -ESTALE;

	convoy->nr_waiting = 0;
	if (nr_slots && !is_outdated(&first->order)) {
		kvp_pager_leave(relay->pager);
		err = kvp_block_queue_submit(convoy->queue, make_batch(first, nr_slots));
		pthread_mutex_lock(&relay->pager->lock);
	}
	for (uint32_t i = 0; err && i < nr_slots; i++)
		kvp_relay_settle(first + i, err, 0);
}

static bool continues(const struct kvp_convoy *convoy, const struct kvp_relay_slot *slot)
{
	return convoy->nr_waiting && slot == convoy->first + convoy->nr_waiting &&
	       slot->order.parent == slot[-1].order.key;
}

void kvp_convoy_submit(struct kvp_relay_slot *slot)
{
	struct kvp_relay *relay = slot->relay;
	int err = relay->convoy ? 0 : convoy_create(relay);

	if (err) {
		kvp_relay_settle(slot, err, 0);
		return;
	}
	if (!continues(relay->convoy, slot)) {
		send_waiting(relay);
		relay->convoy->first = slot;
	}
	if (++relay->convoy->nr_waiting >= relay->nr_slots / NR_BATCHES)
		send_waiting(relay);
}

/* For puts that another client's invalidation may have overtaken. */
static void withdraw(struct kvp_block_batch *batch)
{
	struct kvp_pager *pager = batch->space->pager;

	batch->op = KVP_BLOCK_DELETE;
	kvp_pager_leave(pager);
	(void)!kvp_blocks_run(batch);
	pthread_mutex_lock(&pager->lock);
}

static void settle(struct kvp_block_batch *batch)
{
	struct kvp_relay_slot *first = batch->context;
	bool is_stale = is_outdated(&first->order);

	if (is_stale && batch->op == KVP_BLOCK_PUT)
		withdraw(batch);
	for (uint32_t i = 0; i < batch->nr_items; i++)
		kvp_relay_settle(first + i, is_stale ? -ESTALE : batch->items[i].status,
				 batch->items[i].value_bytes);
}

void kvp_convoy_await(struct kvp_relay_slot *slot)
{
	struct kvp_relay *relay = slot->relay;
	struct kvp_convoy *convoy = relay->convoy;
	struct kvp_block_batch *batches[NR_BATCHES];
	int nr_batches;

	if (convoy->nr_waiting && slot >= convoy->first &&
	    slot < convoy->first + convoy->nr_waiting) {
		send_waiting(relay);
		return;
	}
	kvp_pager_leave(relay->pager);
	nr_batches = kvp_block_queue_reap(convoy->queue, batches, NR_BATCHES, -1);
	pthread_mutex_lock(&relay->pager->lock);
	for (int i = 0; i < nr_batches; i++)
		settle(batches[i]);
}

void kvp_convoy_abandon(struct kvp_relay *relay)
{
	if (!relay->convoy)
		return;
	kvp_pager_leave(relay->pager);
	kvp_block_queue_free(relay->convoy->queue);
	pthread_mutex_lock(&relay->pager->lock);
	convoy_free(relay, relay->convoy);
}
