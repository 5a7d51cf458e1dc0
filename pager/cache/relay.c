/* relay.c - buffers in which packed blocks pass between sequences and their backing. */
#include "pager/cache/relay.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "base/pages.h"
#include "pager/cache/share.h"

/* Enough in flight to keep a disk busy, and little enough to be set up in a moment. */
#define MAX_BYTES (16 * MIB)
#define MAX_SLOTS 32
#define RAM_SHARE 16

static size_t relay_bytes(uint32_t nr_slots)
{
	return sizeof(struct kvp_relay) + nr_slots * sizeof(struct kvp_relay_slot);
}

static uint64_t cost(uint32_t nr_slots, uint64_t memory_bytes)
{
	return relay_bytes(nr_slots) + memory_bytes;
}

static uint32_t slots_to_take(const struct kvp_pager *pager, uint64_t pitch_bytes)
{
	uint64_t share_bytes = kvp_budget_ram_bytes(pager) / RAM_SHARE;

	/* Two let the copying of one block overlap the disk's work on the next. */
	return kvp_clamp(kvp_min(share_bytes, kvp_max(MAX_BYTES, 2 * pitch_bytes)) / pitch_bytes, 1,
			 MAX_SLOTS);
}

int kvp_relay_create(struct kvp_pager *pager, uint64_t block_bytes, uint32_t nr_slots,
		     struct kvp_relay **out)
{
	uint64_t pitch_bytes = kvp_round_up(block_bytes, KVP_STORE_ALIGN_BYTES), memory_bytes;
	struct kvp_relay *relay;
	void *memory;
	int err;

	nr_slots = kvp_clamp(nr_slots, 1, slots_to_take(pager, pitch_bytes));
	while ((err = kvp_cache_charge(pager, cost(nr_slots, nr_slots * pitch_bytes))))
		if (!(nr_slots /= 2))
			return err;
	memory_bytes = nr_slots * pitch_bytes;
	relay = calloc(1, relay_bytes(nr_slots));
	memory = relay ? kvp_pages_map(memory_bytes) : NULL;
	if (!memory) {
		free(relay);
		kvp_cache_uncharge(pager, cost(nr_slots, memory_bytes));
		return kvp_system_refused(memory_bytes);
	}
	*relay = (struct kvp_relay){ pager, memory, memory_bytes, .refs = 1, .nr_slots = nr_slots };
	for (uint32_t i = 0; i < nr_slots; i++)
		relay->slots[i] = (struct kvp_relay_slot){
			.relay = relay,
			.buffer = { (char *)memory + i * pitch_bytes, block_bytes },
			.index = UINT32_MAX,
		};
	*out = relay;
	return 0;
}

void kvp_relay_put(struct kvp_relay *relay)
{
	if (--relay->refs)
		return;
	munmap(relay->memory, relay->memory_bytes);
	kvp_cache_uncharge(relay->pager, cost(relay->nr_slots, relay->memory_bytes));
	free(relay);
}

void kvp_relay_close(struct kvp_relay *relay)
{
	if (!relay)
		return;
	if (relay->pager->cache->backing->abandon)
		relay->pager->cache->backing->abandon(relay);
	kvp_relay_put(relay);
}

void kvp_relay_submit(struct kvp_relay_slot *slot, const struct kvp_relay_order *order)
{
	slot->order = *order;
	slot->err = 0;
	slot->busy = true;
	slot->relay->pager->cache->backing->submit(slot);
}

void kvp_relay_settle(struct kvp_relay_slot *slot, int err, uint64_t value_bytes)
{
	if (!err && slot->order.op == KVP_BLOCK_GET && value_bytes != slot->buffer.iov_len)
		err = -ENOENT;
	slot->err = err;
	slot->busy = false;
}

int kvp_relay_wait(struct kvp_relay_slot *slot)
{
	while (slot->busy && !slot->err)
		slot->relay->pager->cache->backing->await(slot);
	return slot->err;
}
