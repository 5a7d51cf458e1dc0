/* relay.h - buffers in which packed blocks pass between sequences and the store. */
#ifndef KVP_PAGER_CACHE_RELAY_H
#define KVP_PAGER_CACHE_RELAY_H

#include "pager/cache/cache.h"

struct kvp_relay_slot {
	struct kvp_store_req req;
	struct kvp_relay *relay;
	struct iovec buffer;
	uint32_t index; /* its owner's: the block that it is for. At first UINT32_MAX */
	int err; /* of its latest request; -ETIMEDOUT as soon as that is overdue */
	bool busy; /* the store has it */
};

struct kvp_relay {
	struct kvp_pager *pager;
	void *memory;
	uint64_t memory_bytes;
	uint32_t refs; /* its owner and its busy slots */
	uint32_t nr_slots;
	struct kvp_relay_slot slots[];
};

/* With up to @nr_slots buffers of @block_bytes, as the budget allows. May sleep. */
int kvp_relay_create(struct kvp_pager *pager, uint64_t block_bytes, uint32_t nr_slots,
		     struct kvp_relay **out);

/* It is freed once the store has given every buffer back. NULL is ignored. */
void kvp_relay_put(struct kvp_relay *relay);

/* A get or a put of the whole buffer. The caller holds the store. */
void kvp_relay_submit(struct kvp_relay_slot *slot, enum kvp_store_op op,
		      const struct kvp_namespace *space, const struct kvp_key *key,
		      struct kvp_stamp stamp);

/* Sleeps until its request has ended or is overdue, and returns the result. */
int kvp_relay_wait(struct kvp_relay_slot *slot);

#endif
