/* courier.h - bring one call's rows from a device to DMA memory, in as few copies as it can. */
#ifndef KVP_PAGER_COURIER_H
#define KVP_PAGER_COURIER_H

#include "pager/seq.h"

#define KVP_COURIER_COPIES 256

struct kvp_courier {
	struct kvp_pager *pager;
	struct kvp_order order;
	struct kvp_list letters; /* that the copies fill, to be posted as news */
	int err; /* the first; nothing is queued after it */
	uint32_t nr_copies;
	struct kvp_copy copies[KVP_COURIER_COPIES];
};

/* These are called without the lock. */
void kvp_courier_init(struct kvp_courier *courier, struct kvp_pager *pager, struct kvp_order order);
void kvp_courier_copy(struct kvp_courier *courier, void *to, const void *from, size_t len_bytes);

/* The size of [@nr_tokens][@nr_heads][@dim] of @rows when dense, as a multiple of 64. */
static inline uint64_t kvp_rows_bytes(struct kvp_rows rows, uint64_t nr_tokens, uint32_t nr_heads,
				      uint32_t dim)
{
	return kvp_round_up(nr_tokens * nr_heads * dim * kvp_format_bytes(rows.format), 64);
}

/* Copies *@rows, from either memory, to @to and points them there. Returns the copy's end. */
char *kvp_courier_fetch(struct kvp_courier *courier, char *to, struct kvp_rows *rows,
			uint32_t nr_tokens, uint32_t nr_heads, uint32_t dim);

/* Queues the copies so far and, with @waits, waits for the order. Returns the first error. */
int kvp_courier_flush(struct kvp_courier *courier, bool waits);

/* Needs the lock. After the last flush, posts the letters. */
void kvp_courier_post(struct kvp_courier *courier);

#endif
