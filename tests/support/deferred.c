/* deferred.c - a backend that is as awkward as the seam allows. */
#include "kernels/kernel.h"
#include "tests/support/deferred_kernels.h"
#include "tests/support/inject.h"

void *deferred_resolve(struct kvp_backend *backend, const void *address)
{
	(void)backend;
	return device_reach(address, 0);
}

void deferred_fail_nth(struct kvp_backend *backend, unsigned int nth)
{
	device_lock();
	deferred_of(backend)->until_failure = nth;
	device_unlock();
}

bool deferred_stop_failing(struct kvp_backend *backend)
{
	bool has_failed;

	device_lock();
	has_failed = !deferred_of(backend)->until_failure;
	deferred_of(backend)->until_failure = 0;
	device_unlock();
	return has_failed;
}

unsigned int deferred_nr_pieces(struct kvp_backend *backend)
{
	unsigned int nr_pieces;

	device_lock();
	nr_pieces = deferred_of(backend)->nr_pieces;
	device_unlock();
	return nr_pieces;
}

int deferred_admit(struct kvp_backend *backend)
{
	struct deferred *deferred = deferred_of(backend);
	bool fails;

	device_lock();
	deferred->nr_pieces++;
	fails = deferred->until_failure && !--deferred->until_failure;
	device_unlock();
	return fails ? kvp_fail(-EIO, "the backend refused work") : 0;
}

static int deferred_wait(struct kvp_backend *backend, uint64_t fence)
{
	device_lock();
	deferred_of(backend)->counters.host_syncs += !device_is_reached(fence);
	device_run_up_to(fence);
	device_unlock();
	return 0;
}

static bool deferred_is_reached(struct kvp_backend *backend, uint64_t fence)
{
	(void)backend;
	return device_is_reached(fence);
}

static int allocate(struct kvp_backend *backend, enum memory_kind kind, size_t len_bytes,
		    void **out)
{
	if (inject_strikes(FAULT_RESOURCE))
		return kvp_fail(-ENOMEM, "the device refused memory");
	*out = device_alloc(kind, len_bytes, backend);
	return 0;
}

static int deferred_alloc(struct kvp_backend *backend, size_t len_bytes, void **out)
{
	return allocate(backend, MEMORY_POOL, len_bytes, out);
}

struct free_work {
	struct work work;
	void *base;
	size_t len_bytes;
};

static struct work *free_work(void (*run)(struct work *work), void *base, size_t len_bytes)
{
	struct free_work *own = work_create(sizeof(*own), run);

	own->base = base;
	own->len_bytes = len_bytes;
	return &own->work;
}

static void run_free(struct work *work)
{
	const struct free_work *own = container_of(work, struct free_work, work);

	device_free(MEMORY_POOL, own->base, own->len_bytes);
}

static void deferred_free(struct kvp_backend *backend, void *base, size_t len_bytes, uint64_t fence)
{
	(void)backend;
	device_after(fence, free_work(run_free, base, len_bytes));
}

static int deferred_scratch_alloc(struct kvp_backend *backend, struct kvp_order *order,
				  size_t len_bytes, void **out)
{
	(void)order;
	return deferred_alloc(backend, len_bytes, out);
}

static void deferred_scratch_free(struct kvp_backend *backend, struct kvp_order *order, void *base)
{
	deferred_free(backend, base, 0, order->fence);
}

static void run_forget(struct work *work)
{
	free(container_of(work, struct free_work, work)->base);
}

static void deferred_forget(struct kvp_backend *backend, void *copy)
{
	(void)backend;
	device_after(KVP_FENCE_ALL, free_work(run_forget, copy, 0));
}

static int deferred_dma_alloc(struct kvp_backend *backend, size_t len_bytes, void **out)
{
	return allocate(backend, MEMORY_DMA, len_bytes, out);
}

static void deferred_dma_free(struct kvp_backend *backend, void *base, size_t len_bytes)
{
	(void)backend;
	device_free(MEMORY_DMA, base, len_bytes);
}

static bool is_guests(const void *address, size_t len_bytes)
{
	return address && len_bytes && device_kind(address, len_bytes) == MEMORY_GUEST;
}

static int deferred_copy(struct kvp_backend *backend, struct kvp_order *order,
			 const struct kvp_copy *copies, uint32_t nr_copies)
{
	int err = deferred_admit(backend);

	for (const struct kvp_copy *copy = copies; copy < copies + nr_copies; copy++)
		require_msg(!(is_guests(copy->to, copy->len_bytes) ||
			      is_guests(copy->from, copy->len_bytes)) ||
				    order->queue == KVP_QUEUE_CALLER,
			    "the caller's memory is copied outside its stream");
	if (!err)
		device_submit(order, copy_work(copies, nr_copies));
	return err;
}

static int deferred_start_transfer(struct kvp_backend *backend, enum kvp_direction direction,
				   uint64_t fence, const struct kvp_copy *copies,
				   uint32_t nr_copies)
{
	struct kvp_list *transfers = &deferred_of(backend)->transfers[direction];
	bool to_host = direction == KVP_TO_HOST;
	int err = deferred_admit(backend), nr_open = 0;
	struct work *work;

	kvp_list_for_each(at, transfers)
		nr_open++;
	require(nr_open < KVP_MAX_TRANSFERS && nr_copies <= KVP_MAX_TRANSFER_COPIES);
	for (const struct kvp_copy *copy = copies; copy < copies + nr_copies; copy++)
		require(device_kind(to_host ? copy->to : copy->from, copy->len_bytes) ==
				MEMORY_DMA &&
			device_kind(to_host ? copy->from : copy->to, copy->len_bytes) ==
				MEMORY_POOL);
	if (err)
		return err;
	work = copy_work(copies, nr_copies);
	work->after = fence;
	kvp_list_add_tail(transfers, &work->link);
	return 0;
}

static int deferred_wait_transfer(struct kvp_backend *backend, enum kvp_direction direction)
{
	work_run(work_take(&deferred_of(backend)->transfers[direction]));
	return 0;
}

static void deferred_count(struct kvp_backend *backend, struct kvp_backend_counters *out)
{
	device_lock();
	*out = deferred_of(backend)->counters;
	device_unlock();
}

static void deferred_destroy(struct kvp_backend *backend)
{
	device_run_up_to(KVP_FENCE_ALL);
	require_msg(!device_owns(backend), "an arena, scratch or DMA memory was never freed");
	free(deferred_of(backend));
}

struct kvp_backend *deferred_open(void)
{
	struct deferred *deferred = test_alloc(0, sizeof(*deferred));

	deferred->ops = (struct kvp_backend_ops){
		.alloc = deferred_alloc,
		.free = deferred_free,
		.copy = deferred_copy,
		.wait = deferred_wait,
		.destroy = deferred_destroy,
		.lanes = kvp_attn_lanes,
		.state_bytes = kvp_attn_state_bytes,
		.is_reached = deferred_is_reached,
		.scratch_alloc = deferred_scratch_alloc,
		.scratch_free = deferred_scratch_free,
		.forget = deferred_forget,
		.dma_alloc = deferred_dma_alloc,
		.dma_free = deferred_dma_free,
		.start_transfer = deferred_start_transfer,
		.wait_transfer = deferred_wait_transfer,
		.count = deferred_count,
	};
	deferred_add_kernels(&deferred->ops);
	require_ok(kvp_kernel_find(NULL, &deferred->kernel));
	deferred->backend = (struct kvp_backend){ &deferred->ops, deferred->kernel->name,
						  .host_memory = false };
	for (size_t i = 0; i < KVP_NR_DIRECTIONS; i++)
		kvp_list_init(&deferred->transfers[i]);
	return &deferred->backend;
}
