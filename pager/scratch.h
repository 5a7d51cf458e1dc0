/* scratch.h - working memory for one round of attention or compression. Getting it may sleep. */
#ifndef KVP_PAGER_SCRATCH_H
#define KVP_PAGER_SCRATCH_H

#include "pager/pager.h"

struct kvp_scratch {
	void *data;
	uint64_t len_bytes;
	uint64_t excess_bytes; /* beyond the allowance, and counted as metadata */
};

/* In the host's memory, 64-byte aligned. */
int kvp_scratch_get(struct kvp_pager *pager, uint64_t len_bytes, struct kvp_scratch *out);
/* The same beside the allowance, so that its holder may go on to wait for that. */
int kvp_scratch_overdraw(struct kvp_pager *pager, uint64_t len_bytes, struct kvp_scratch *out);
void kvp_scratch_put(struct kvp_pager *pager, const struct kvp_scratch *scratch);

/* The same two for those who do not hold the lock. */
static inline int kvp_scratch_get_unlocked(struct kvp_pager *pager, uint64_t len_bytes,
					   struct kvp_scratch *out)
{
	int err;

	pthread_mutex_lock(&pager->lock);
	err = kvp_scratch_get(pager, len_bytes, out);
	pthread_mutex_unlock(&pager->lock);
	return err;
}

static inline void kvp_scratch_put_unlocked(struct kvp_pager *pager,
					    const struct kvp_scratch *scratch)
{
	pthread_mutex_lock(&pager->lock);
	kvp_scratch_put(pager, scratch);
	pthread_mutex_unlock(&pager->lock);
}

/* In the backend's, for the work that goes by @order between the two. */
int kvp_state_get(struct kvp_pager *pager, struct kvp_order *order, uint64_t len_bytes,
		  struct kvp_scratch *out);
int kvp_state_overdraw(struct kvp_pager *pager, struct kvp_order *order, uint64_t len_bytes,
		       struct kvp_scratch *out);
void kvp_state_put(struct kvp_pager *pager, struct kvp_order *order,
		   const struct kvp_scratch *scratch);

#endif
