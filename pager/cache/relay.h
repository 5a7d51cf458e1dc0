/* relay.h - buffers in which packed blocks pass between sequences and their backing. */
#ifndef KVP_PAGER_CACHE_RELAY_H
#define KVP_PAGER_CACHE_RELAY_H

#include "pager/cache/backing.h"

/* A get or a put of a whole buffer. What it points to stays until the relay's owner has its end. */
struct kvp_relay_order {
	enum kvp_block_op op;
	enum kvp_hint hint;
	struct kvp_namespace *space;
	uint64_t generation; /* of the namespace, that the block belongs to */
	const struct kvp_key *key;
	const struct kvp_key *parent; /* NULL for a prefix's first block */
	struct kvp_stamp stamp;
};

struct kvp_relay_slot {
	struct kvp_relay_order order;
	struct kvp_store_req req; /* the store's */
	struct kvp_relay *relay;
	struct iovec buffer;
	uint32_t index; /* its owner's: the block that it is for. At first UINT32_MAX */
	int err; /* of its latest request; -ETIMEDOUT as soon as that is overdue */
	bool busy; /* the backing has it */
};

struct kvp_relay {
	struct kvp_pager *pager;
	void *memory;
	uint64_t memory_bytes;
	uint32_t refs; /* its owner and the store's requests */
	uint32_t nr_slots;
	struct kvp_convoy *convoy; /* the daemon's; NULL until it is needed */
	struct kvp_relay_slot slots[];
};

/* With up to @nr_slots buffers of @block_bytes, as the budget allows. May sleep. */
int kvp_relay_create(struct kvp_pager *pager, uint64_t block_bytes, uint32_t nr_slots,
		     struct kvp_relay **out);

/*
 * For its owner. It is freed once the backing has given every buffer back.
 * NULL is ignored. May sleep.
 */
void kvp_relay_close(struct kvp_relay *relay);

/* The caller holds the backing. May sleep. */
void kvp_relay_submit(struct kvp_relay_slot *slot, const struct kvp_relay_order *order);

/* Sleeps until its request has ended or is overdue, and returns the result. */
int kvp_relay_wait(struct kvp_relay_slot *slot);

/* For the backing: ends a slot's request, and drops a reference. */
void kvp_relay_settle(struct kvp_relay_slot *slot, int err, uint64_t value_bytes);
void kvp_relay_put(struct kvp_relay *relay);

#endif
