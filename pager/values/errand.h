/*
 * errand.h - the requests that jobs make to the store, but for writes behind.
 *
 * They come from a small pool, so that the store serves jobs while sequences have all the RAM.
 */
#ifndef KVP_PAGER_VALUES_ERRAND_H
#define KVP_PAGER_VALUES_ERRAND_H

#include "pager/values/job.h"
#include "pager/values/value.h"

struct kvp_errand {
	struct kvp_store_req req;
	struct kvp_pager *pager;
	struct kvp_list link; /* the spare ones, or its job's landed ones */
	struct kvp_job *job; /* NULL if none waits for it */
	uint32_t index; /* of its item */
	uint64_t len_bytes;

	/* For a read into RAM. */
	struct kvp_value *value;
	struct iovec single;
	struct kvp_index_node node;
	uint64_t generation;
	bool promotes; /* it is among the promotions */
	bool is_overdue;
};

/* Sizes the pool for the budget. An error means that it lacks even its least. May sleep. */
int kvp_errands_start(struct kvp_pager *pager);
/* Whether that has left the pool with its least, after which it never has to sleep. */
bool kvp_errands_are_started(const struct kvp_pager *pager);
/* Frees what a lowered budget no longer calls for. Returns whether there was any. */
bool kvp_errands_trim(struct kvp_pager *pager);
void kvp_errands_destroy(struct kvp_pager *pager);

/*
 * An errand for the job's next item, with its request addressed. If it is NULL, the job
 * will be woken. Those with no deadline leave a part of the pool to those that have one.
 */
struct kvp_errand *kvp_errand_take(struct kvp_job *job, enum kvp_store_op op, bool has_deadline);

/* Makes the segments of the job's next item the request's. */
void kvp_errand_lend_segments(struct kvp_errand *errand, const struct kvp_job *job);

/* The job is not done until the errand is dismissed. */
void kvp_errand_send(struct kvp_errand *errand, struct kvp_job *job, uint64_t len_bytes);
void kvp_errand_dismiss(struct kvp_errand *errand);

/* Back to the pool, whether or not it was sent. */
void kvp_errand_release(struct kvp_errand *errand);

/* For callbacks, which are called without the lock. Takes it. */
struct kvp_errand *kvp_errand_enter(struct kvp_store_req *req);

/* No read that is under way may bring the key's value into RAM (J2). */
void kvp_errands_supersede(struct kvp_values *values, const struct kvp_key *key);

/* That, and removes the value that RAM has. */
void kvp_values_forget(struct kvp_pager *pager, const struct kvp_key *key);

void kvp_errands_wake_waiters(struct kvp_values *values);

#endif
