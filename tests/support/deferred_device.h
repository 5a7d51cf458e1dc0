/* deferred_device.h - the memory and queues behind the deferred backend and its guests. */
#ifndef KVP_TESTS_SUPPORT_DEFERRED_DEVICE_H
#define KVP_TESTS_SUPPORT_DEFERRED_DEVICE_H

#include "base/list.h"
#include "tests/support/deferred.h"
#include "tests/support/test.h"

/* All functions here take this lock, which is recursive. Work runs under it. */
void device_lock(void);
void device_unlock(void);

enum memory_kind {
	MEMORY_POOL, /* frames and scratch */
	MEMORY_GUEST,
	MEMORY_DMA,
};

/* Filled with NaN. @owner is only for device_owns(). */
void *device_alloc(enum memory_kind kind, size_t len_bytes, const void *owner);
/* @len_bytes is checked unless it is 0. */
void device_free(enum memory_kind kind, void *base, size_t len_bytes);
bool device_owns(const void *owner);

/* These fail the test unless work can reach all of the range. */
void *device_reach(const void *address, size_t len_bytes);
enum memory_kind device_kind(const void *address, size_t len_bytes);

/* Work and its snapshots are freed once it has run. */
struct work {
	struct kvp_list link;
	uint64_t fence; /* 0 for a guest's, which is not on the timeline */
	uint64_t after;
	void (*run)(struct work *work);
	void *snapshots;
};

void *work_create(size_t len_bytes, void (*run)(struct work *work));
/* A copy that lives as long as @work; NULL of NULL. */
void *work_snapshot(struct work *work, const void *data, size_t len_bytes);
/* The first of a list. */
struct work *work_take(struct kvp_list *works);
void work_run(struct work *work);

struct work *copy_work(const struct kvp_copy *copies, uint32_t nr_copies);

struct queue {
	struct kvp_list link;
	struct kvp_list works;
};

void queue_open(struct queue *queue);
/* Both run what it holds, and of other queues only what that depends on. */
void queue_drain(struct queue *queue);
void queue_close(struct queue *queue);

/* As a hook does. A stream is a struct queue. */
void device_submit(struct kvp_order *order, struct work *work);
/* Runs @work at once when @fence is reached, but does nothing to get there. */
void device_after(uint64_t fence, struct work *work);

bool device_is_reached(uint64_t fence);
void device_run_up_to(uint64_t fence);

#endif
