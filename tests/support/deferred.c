/* deferred.c - a backend that is as awkward as the seam allows. */
#include "tests/support/deferred.h"

#include <sys/mman.h>

#include "base/list.h"
#include "tests/support/test.h"

struct region {
	struct kvp_list link;
	char *address; /* what the pager gets: PROT_NONE */
	char *bytes;
	size_t len_bytes;
};

struct deferred {
	struct kvp_backend backend;
	const struct kvp_kernel *kernel;
	pthread_mutex_t lock; /* recursive; the rest, and all frames' bytes */
	struct kvp_list regions;
	struct kvp_list queues[2];
	uint64_t last_fence;
	unsigned int until_failure;
};

struct work {
	struct kvp_list link;
	uint64_t fence;
	uint64_t after;
	void (*run)(struct deferred *deferred, struct work *work);

	enum kvp_copy direction;
	void *to;
	const void *from;
	size_t len_bytes;
	struct kvp_attn attn;
	struct kvp_page_io io;
	struct kvp_attn_unit unit;
	struct kvp_attn_piece piece;
	void *snapshot; /* of arguments that may change once the hook returns */
};

static const struct kvp_executor serial = { .nr_threads = 1 };

static struct deferred *deferred_of(struct kvp_backend *backend)
{
	return container_of(backend, struct deferred, backend);
}

static struct region *region_of(struct deferred *deferred, const char *address)
{
	kvp_list_for_each(at, &deferred->regions) {
		struct region *region = container_of(at, struct region, link);

		if (address >= region->address && address < region->address + region->len_bytes)
			return region;
	}
	require_msg(false, "%p is not in a live arena", (const void *)address);
}

void *deferred_resolve(struct kvp_backend *backend, const void *address)
{
	struct deferred *deferred = deferred_of(backend);
	struct region *region;

	pthread_mutex_lock(&deferred->lock);
	region = region_of(deferred, address);
	pthread_mutex_unlock(&deferred->lock);
	return region->bytes + ((const char *)address - region->address);
}

void deferred_fail_nth(struct kvp_backend *backend, unsigned int nth)
{
	pthread_mutex_lock(&deferred_of(backend)->lock);
	deferred_of(backend)->until_failure = nth;
	pthread_mutex_unlock(&deferred_of(backend)->lock);
}

static void enqueue(struct deferred *deferred, struct kvp_order *order, struct work model)
{
	struct work *work = test_alloc(0, sizeof(*work));

	*work = model;
	pthread_mutex_lock(&deferred->lock);
	work->after = kvp_min(order->fence, deferred->last_fence);
	work->fence = order->fence = ++deferred->last_fence;
	kvp_list_add_tail(&deferred->queues[order->queue], &work->link);
	pthread_mutex_unlock(&deferred->lock);
}

static int injected_failure(struct kvp_backend *backend)
{
	struct deferred *deferred = deferred_of(backend);
	bool fails;

	pthread_mutex_lock(&deferred->lock);
	fails = deferred->until_failure && !--deferred->until_failure;
	pthread_mutex_unlock(&deferred->lock);
	return fails ? kvp_fail(-EIO, "the backend refused work") : 0;
}

static struct work *next_work(struct deferred *deferred, uint64_t fence)
{
	struct work *older = NULL, *newer = NULL;

	for (size_t i = 0; i < ARRAY_SIZE(deferred->queues); i++) {
		struct work *head = kvp_list_first(&deferred->queues[i], struct work, link);

		if (kvp_list_empty(&deferred->queues[i]) || head->fence > fence)
			continue;
		if (!older || head->fence < older->fence) {
			newer = older;
			older = head;
		} else {
			newer = head;
		}
	}
	return newer && newer->after < older->fence ? newer : older;
}

static int deferred_wait(struct kvp_backend *backend, uint64_t fence)
{
	struct deferred *deferred = deferred_of(backend);
	struct work *work;

	pthread_mutex_lock(&deferred->lock);
	while ((work = next_work(deferred, fence))) {
		kvp_list_remove(&work->link);
		work->run(deferred, work);
		free(work->snapshot);
		free(work);
	}
	pthread_mutex_unlock(&deferred->lock);
	return 0;
}

static int deferred_alloc(struct kvp_backend *backend, size_t len_bytes, void **out)
{
	struct deferred *deferred = deferred_of(backend);
	struct region *region = test_alloc(0, sizeof(*region));

	region->len_bytes = len_bytes;
	region->address = mmap(NULL, len_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	region->bytes = test_alloc(len_bytes, 1);
	require(region->address != MAP_FAILED);
	memset(region->bytes, 0xff, len_bytes); /* NaN in every format */
	pthread_mutex_lock(&deferred->lock);
	kvp_list_add(&deferred->regions, &region->link);
	pthread_mutex_unlock(&deferred->lock);
	*out = region->address;
	return 0;
}

static void run_free(struct deferred *deferred, struct work *work)
{
	struct region *region = region_of(deferred, work->to);

	require(region->address == work->to && region->len_bytes == work->len_bytes);
	kvp_list_remove(&region->link);
	munmap(region->address, region->len_bytes);
	free(region->bytes);
	free(region);
}

static void deferred_free(struct kvp_backend *backend, void *base, size_t len_bytes, uint64_t fence)
{
	enqueue(deferred_of(backend), &(struct kvp_order){ KVP_QUEUE_TRANSFER, fence },
		(struct work){ .run = run_free, .to = base, .len_bytes = len_bytes });
}

static void run_copy(struct deferred *deferred, struct work *work)
{
	if (work->direction != KVP_COPY_FRAME_TO_HOST)
		work->to = deferred_resolve(&deferred->backend, work->to);
	if (work->direction != KVP_COPY_HOST_TO_FRAME)
		work->from = deferred_resolve(&deferred->backend, work->from);
	memcpy(work->to, work->from, work->len_bytes);
}

static int deferred_copy(struct kvp_backend *backend, struct kvp_order *order,
			 enum kvp_copy direction, void *to, const void *from, size_t len_bytes)
{
	int err = injected_failure(backend);

	if (!err)
		enqueue(deferred_of(backend), order,
			(struct work){ .run = run_copy,
				       .direction = direction,
				       .to = to,
				       .from = from,
				       .len_bytes = len_bytes });
	return err;
}

static void run_store(struct deferred *deferred, struct work *work)
{
	work->io.page = deferred_resolve(&deferred->backend, work->io.page);
	kvp_page_store(&work->attn.layout, &work->io);
}

/* Copies the rows to @to, dense, and points them there. Returns the end of the copy. */
static char *snapshot_rows(char *to, struct kvp_rows *rows, uint32_t nr_rows, uint32_t dim)
{
	size_t row_bytes = dim * kvp_format_bytes(rows->format);

	for (uint32_t t = 0; t < nr_rows; t++)
		memcpy(to + t * row_bytes, kvp_rows_at(*rows, t, 0).data, row_bytes);
	*rows = (struct kvp_rows){ to, dim, 0, rows->format };
	return to + (size_t)nr_rows * dim * sizeof(float);
}

static int deferred_store(struct kvp_backend *backend, struct kvp_order *order,
			  const struct kvp_layout *layout, const struct kvp_page_io *ios,
			  uint32_t nr_ios)
{
	int err = injected_failure(backend);

	for (uint32_t i = 0; !err && i < nr_ios; i++) {
		struct work work = { .run = run_store, .attn.layout = *layout, .io = ios[i] };
		char *values;

		work.snapshot = test_alloc(kvp_page_bytes(layout, KVP_FORMAT_F32), 1);
		values = snapshot_rows(work.snapshot, &work.io.keys, work.io.nr_slots,
				       layout->key_dim);
		snapshot_rows(values, &work.io.values, work.io.nr_slots, layout->value_dim);
		enqueue(deferred_of(backend), order, work);
	}
	return err;
}

static void run_load(struct deferred *deferred, struct work *work)
{
	work->io.page = deferred_resolve(&deferred->backend, work->io.page);
	kvp_page_load(&work->attn.layout, &work->io);
}

static int deferred_load(struct kvp_backend *backend, struct kvp_order *order,
			 const struct kvp_layout *layout, const struct kvp_page_io *ios,
			 uint32_t nr_ios)
{
	int err = injected_failure(backend);

	for (uint32_t i = 0; !err && i < nr_ios; i++)
		enqueue(deferred_of(backend), order,
			(struct work){ .run = run_load, .attn.layout = *layout, .io = ios[i] });
	return err;
}

static void run_move(struct deferred *deferred, struct work *work)
{
	struct kvp_move *move = work->snapshot;

	move->from.data = deferred_resolve(&deferred->backend, move->from.data);
	kvp_page_move(deferred->kernel, &work->attn.layout, move);
}

static int deferred_move(struct kvp_backend *backend, struct kvp_order *order,
			 const struct kvp_layout *layout, const struct kvp_move *move)
{
	struct work work = { .run = run_move, .attn.layout = *layout };
	int err = injected_failure(backend);

	if (err)
		return err;
	work.snapshot = memcpy(test_alloc(0, sizeof(*move)), move, sizeof(*move));
	enqueue(deferred_of(backend), order, work);
	return 0;
}

static void run_accumulate(struct deferred *deferred, struct work *work)
{
	struct kvp_page_ref *refs = work->snapshot;

	for (uint32_t i = 0; i < work->piece.nr_pages; i++)
		refs[i].data = deferred_resolve(&deferred->backend, refs[i].data);
	work->piece.unit = &work->unit;
	work->piece.pages = refs;
	kvp_attn_accumulate(&work->attn, deferred->kernel, &serial, &work->piece, 1);
}

static int deferred_accumulate(struct kvp_backend *backend, struct kvp_order *order,
			       const struct kvp_attn *attn, const struct kvp_executor *executor,
			       const struct kvp_attn_piece *pieces, uint32_t nr_pieces)
{
	int err = injected_failure(backend);

	(void)executor;
	for (const struct kvp_attn_piece *piece = pieces; !err && piece < pieces + nr_pieces;
	     piece++) {
		struct work work = {
			.run = run_accumulate, .attn = *attn, .unit = *piece->unit, .piece = *piece
		};

		work.snapshot = test_alloc(piece->nr_pages, sizeof(*piece->pages));
		memcpy(work.snapshot, piece->pages, piece->nr_pages * sizeof(*piece->pages));
		enqueue(deferred_of(backend), order, work);
	}
	return err;
}

static void run_finish(struct deferred *deferred, struct work *work)
{
	(void)deferred;
	kvp_attn_finish(&work->attn, &serial, &work->unit, 1);
}

static int deferred_finish(struct kvp_backend *backend, struct kvp_order *order,
			   const struct kvp_attn *attn, const struct kvp_executor *executor,
			   const struct kvp_attn_unit *units, uint32_t nr_units)
{
	int err = injected_failure(backend);

	(void)executor;
	for (uint32_t i = 0; !err && i < nr_units; i++)
		enqueue(deferred_of(backend), order,
			(struct work){ .run = run_finish, .attn = *attn, .unit = units[i] });
	return err;
}

static void deferred_destroy(struct kvp_backend *backend)
{
	struct deferred *deferred = deferred_of(backend);

	deferred_wait(backend, KVP_FENCE_ALL);
	require_msg(kvp_list_empty(&deferred->regions), "an arena was never freed");
	pthread_mutex_destroy(&deferred->lock);
	free(deferred);
}

struct kvp_backend *deferred_open(void)
{
	static const struct kvp_backend_ops ops = {
		.alloc = deferred_alloc,
		.free = deferred_free,
		.copy = deferred_copy,
		.store = deferred_store,
		.load = deferred_load,
		.move = deferred_move,
		.accumulate = deferred_accumulate,
		.finish = deferred_finish,
		.wait = deferred_wait,
		.destroy = deferred_destroy,
	};
	struct deferred *deferred = test_alloc(0, sizeof(*deferred));
	pthread_mutexattr_t recursive;

	require_ok(kvp_kernel_find(NULL, &deferred->kernel));
	deferred->backend =
		(struct kvp_backend){ &ops, deferred->kernel->name, .host_memory = false };
	pthread_mutexattr_init(&recursive);
	pthread_mutexattr_settype(&recursive, PTHREAD_MUTEX_RECURSIVE);
	pthread_mutex_init(&deferred->lock, &recursive);
	pthread_mutexattr_destroy(&recursive);
	kvp_list_init(&deferred->regions);
	kvp_list_init(&deferred->queues[0]);
	kvp_list_init(&deferred->queues[1]);
	return &deferred->backend;
}
