/* deferred_device.c - the memory and queues behind the deferred backend and its guests. */
#include "tests/support/deferred_device.h"

#include <sys/mman.h>

/* NaN in every format. */
#define POISON 0xff

struct region {
	struct kvp_list link;
	char *address; /* what its owner gets: PROT_NONE, but for DMA memory */
	char *bytes;
	size_t len_bytes;
	enum memory_kind kind;
	const void *owner;
};

static struct {
	pthread_mutex_t lock;
	struct kvp_list regions; /* the latest used first */
	struct kvp_list queues;
	struct queue own_queues[KVP_NR_QUEUES]; /* the caller's is the default stream */
	struct kvp_list afterwards;
	uint64_t last_fence;
} device = { .lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP };

void device_lock(void)
{
	pthread_mutex_lock(&device.lock);
	if (device.regions.next)
		return;
	kvp_list_init(&device.regions);
	kvp_list_init(&device.queues);
	kvp_list_init(&device.afterwards);
	for (size_t i = 0; i < KVP_NR_QUEUES; i++) {
		kvp_list_init(&device.own_queues[i].works);
		kvp_list_add(&device.queues, &device.own_queues[i].link);
	}
}

void device_unlock(void)
{
	pthread_mutex_unlock(&device.lock);
}

void *device_alloc(enum memory_kind kind, size_t len_bytes, const void *owner)
{
	struct region *region = test_alloc(0, sizeof(*region));
	void *bytes, *address;

	require(!posix_memalign(&bytes, kind == MEMORY_DMA ? 4096 : 256, len_bytes));
	address = kind == MEMORY_DMA ?
			  bytes :
			  mmap(NULL, len_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	require(address != MAP_FAILED);
	*region = (struct region){
		.address = address, memset(bytes, POISON, len_bytes), len_bytes, kind, owner
	};
	device_lock();
	kvp_list_add(&device.regions, &region->link);
	device_unlock();
	return address;
}

/* Needs the lock. */
static struct region *region_of(const void *address, size_t len_bytes)
{
	kvp_list_for_each(at, &device.regions) {
		struct region *region = container_of(at, struct region, link);
		size_t offset = (uintptr_t)address - (uintptr_t)region->address;

		if (offset >= region->len_bytes)
			continue;
		require_msg(len_bytes <= region->len_bytes - offset,
			    "%zu bytes at %p pass the end of their block", len_bytes, address);
		kvp_list_remove(at);
		kvp_list_add(&device.regions, at);
		return region;
	}
	require_msg(false, "work cannot reach %p: it is the host's, or was freed", address);
}

void device_free(enum memory_kind kind, void *base, size_t len_bytes)
{
	struct region *region;

	device_lock();
	region = region_of(base, 0);
	kvp_list_remove(&region->link);
	device_unlock();
	require(region->address == base && region->kind == kind &&
		(!len_bytes || region->len_bytes == len_bytes));
	if (kind == MEMORY_DMA) {
		memset(base, POISON, region->len_bytes);
		__asm__ volatile("" : : "r"(base) : "memory"); /* or the stores count as dead */
	} else {
		munmap(base, region->len_bytes);
	}
	free(region->bytes);
	free(region);
}

bool device_owns(const void *owner)
{
	bool owns = false;

	device_lock();
	kvp_list_for_each(at, &device.regions)
		owns |= container_of(at, struct region, link)->owner == owner;
	device_unlock();
	return owns;
}

void *device_reach(const void *address, size_t len_bytes)
{
	const struct region *region;
	char *bytes;

	device_lock();
	region = region_of(address, len_bytes);
	bytes = region->bytes + ((const char *)address - region->address);
	device_unlock();
	return bytes;
}

enum memory_kind device_kind(const void *address, size_t len_bytes)
{
	enum memory_kind kind;

	device_lock();
	kind = region_of(address, len_bytes)->kind;
	device_unlock();
	return kind;
}

void *work_create(size_t len_bytes, void (*run)(struct work *work))
{
	struct work *work = test_alloc(0, len_bytes);

	kvp_list_init(&work->link);
	work->run = run;
	return work;
}

struct snapshot {
	struct snapshot *next;
	max_align_t data[];
};

void *work_snapshot(struct work *work, const void *data, size_t len_bytes)
{
	struct snapshot *snapshot;

	if (!data)
		return NULL;
	snapshot = malloc(sizeof(*snapshot) + len_bytes);
	require(snapshot);
	snapshot->next = work->snapshots;
	work->snapshots = snapshot;
	return memcpy(snapshot->data, data, len_bytes);
}

void work_run(struct work *work)
{
	device_lock();
	device_run_up_to(work->after);
	work->run(work);
	device_unlock();
	for (struct snapshot *snapshot = work->snapshots, *next; snapshot; snapshot = next) {
		next = snapshot->next;
		free(snapshot);
	}
	free(work);
}

struct copy_work {
	struct work work;
	const struct kvp_copy *copies;
	uint32_t nr_copies;
};

/* Backwards, since they have no order. */
static void run_copies(struct work *work)
{
	const struct copy_work *own = container_of(work, struct copy_work, work);

	for (uint32_t i = own->nr_copies; i--;) {
		const struct kvp_copy *copy = &own->copies[i];
		size_t len_bytes = copy->len_bytes;

		if (len_bytes && copy->from)
			memcpy(device_reach(copy->to, len_bytes),
			       device_reach(copy->from, len_bytes), len_bytes);
		else if (len_bytes)
			memset(device_reach(copy->to, len_bytes), 0, len_bytes);
	}
}

struct work *copy_work(const struct kvp_copy *copies, uint32_t nr_copies)
{
	struct copy_work *own = work_create(sizeof(*own), run_copies);

	own->copies = work_snapshot(&own->work, copies, nr_copies * sizeof(*copies));
	own->nr_copies = nr_copies;
	return &own->work;
}

/* The queue's oldest fence that is not reached, or KVP_FENCE_ALL. */
static uint64_t next_fence(struct queue *queue)
{
	kvp_list_for_each(at, &queue->works)
		if (container_of(at, struct work, link)->fence)
			return container_of(at, struct work, link)->fence;
	return KVP_FENCE_ALL;
}

/* The newest of those that stand in the way of @fence. */
static struct queue *queue_before(uint64_t fence)
{
	struct queue *newest = NULL;
	uint64_t highest = 0;

	kvp_list_for_each(at, &device.queues) {
		uint64_t next = next_fence(container_of(at, struct queue, link));

		if (next <= kvp_min(fence, device.last_fence) && next > highest) {
			newest = container_of(at, struct queue, link);
			highest = next;
		}
	}
	return newest;
}

struct work *work_take(struct kvp_list *works)
{
	struct work *work = kvp_list_first(works, struct work, link);

	require(!kvp_list_empty(works));
	works->next = work->link.next;
	works->next->prev = works;
	return work;
}

static void run_first(struct queue *queue)
{
	/* It must count as pending while what it waits for runs. */
	device_run_up_to(kvp_list_first(&queue->works, struct work, link)->after);
	work_run(work_take(&queue->works));
	while (!kvp_list_empty(&device.afterwards) &&
	       !queue_before(kvp_list_first(&device.afterwards, struct work, link)->after))
		work_run(work_take(&device.afterwards));
}

bool device_is_reached(uint64_t fence)
{
	bool reached;

	device_lock();
	reached = !queue_before(fence);
	device_unlock();
	return reached;
}

void device_run_up_to(uint64_t fence)
{
	struct queue *queue;

	device_lock();
	while ((queue = queue_before(fence)))
		run_first(queue);
	device_unlock();
}

void device_submit(struct kvp_order *order, struct work *work)
{
	struct queue *queue = order->queue == KVP_QUEUE_CALLER ? order->stream : NULL;

	device_lock();
	work->after = kvp_min(order->fence, device.last_fence);
	work->fence = order->fence = ++device.last_fence;
	kvp_list_add_tail(&(queue ? queue : &device.own_queues[order->queue])->works, &work->link);
	device_unlock();
}

void device_after(uint64_t fence, struct work *work)
{
	device_lock();
	work->after = kvp_min(fence, device.last_fence);
	if (queue_before(fence))
		kvp_list_add_tail(&device.afterwards, &work->link);
	else
		work_run(work);
	device_unlock();
}

void queue_open(struct queue *queue)
{
	kvp_list_init(&queue->works);
	device_lock();
	kvp_list_add(&device.queues, &queue->link);
	device_unlock();
}

void queue_drain(struct queue *queue)
{
	device_lock();
	while (!kvp_list_empty(&queue->works))
		run_first(queue);
	device_unlock();
}

void queue_close(struct queue *queue)
{
	device_lock();
	queue_drain(queue);
	kvp_list_remove(&queue->link);
	device_unlock();
}
