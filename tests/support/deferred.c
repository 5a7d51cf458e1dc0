/* deferred.c - a backend that is as awkward as the seam allows. */
#include "tests/support/deferred.h"

#include <sys/mman.h>

#include "base/list.h"
#include "kernels/kernel.h"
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
	struct kvp_list queues[KVP_NR_QUEUES];
	struct kvp_list transfers[KVP_NR_DIRECTIONS];
	struct kvp_backend_counters counters;
	uint64_t last_fence;
	unsigned int until_failure;
};

struct work {
	struct kvp_list link;
	uint64_t fence;
	uint64_t after;
	void (*run)(struct deferred *deferred, struct work *work);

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

/* Host memory stays as it is. */
static void *reach(struct deferred *deferred, const void *address)
{
	kvp_list_for_each_item(region, &deferred->regions, struct region,
			       link) if ((uintptr_t)address - (uintptr_t)region->address <
					 region->len_bytes) return region->bytes +
		((const char *)address - region->address);
	return (void *)address;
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

/* The newest that may run. */
static struct work *next_work(struct deferred *deferred, uint64_t fence)
{
	struct work *heads[KVP_NR_QUEUES], *next = NULL;
	uint64_t oldest = UINT64_MAX;
	size_t nr_heads = 0;

	for (size_t i = 0; i < KVP_NR_QUEUES; i++)
		if (!kvp_list_empty(&deferred->queues[i]))
			heads[nr_heads++] = kvp_list_first(&deferred->queues[i], struct work, link);
	for (size_t i = 0; i < nr_heads; i++)
		oldest = kvp_min(oldest, heads[i]->fence);
	for (size_t i = 0; i < nr_heads; i++)
		if (heads[i]->fence <= fence && heads[i]->after < oldest &&
		    (!next || heads[i]->fence > next->fence))
			next = heads[i];
	return next;
}

static bool run_up_to(struct deferred *deferred, uint64_t fence)
{
	struct work *work;
	bool ran = false;

	for (; (work = next_work(deferred, fence)); ran = true) {
		kvp_list_remove(&work->link);
		work->run(deferred, work);
		free(work->snapshot);
		free(work);
	}
	return ran;
}

static int deferred_wait(struct kvp_backend *backend, uint64_t fence)
{
	struct deferred *deferred = deferred_of(backend);

	pthread_mutex_lock(&deferred->lock);
	deferred->counters.host_syncs += run_up_to(deferred, fence);
	pthread_mutex_unlock(&deferred->lock);
	return 0;
}

static bool deferred_is_reached(struct kvp_backend *backend, uint64_t fence)
{
	struct deferred *deferred = deferred_of(backend);
	bool reached;

	pthread_mutex_lock(&deferred->lock);
	reached = !next_work(deferred, fence);
	pthread_mutex_unlock(&deferred->lock);
	return reached;
}

static int deferred_alloc(struct kvp_backend *backend, size_t len_bytes, void **out)
{
	struct deferred *deferred = deferred_of(backend);
	struct region *region = test_alloc(0, sizeof(*region));

	region->len_bytes = len_bytes;
	region->address = mmap(NULL, len_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	region->bytes = aligned_alloc(256, kvp_round_up(len_bytes, 256));
	require(region->address != MAP_FAILED && region->bytes);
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

	require(region->address == work->to &&
		(!work->len_bytes || region->len_bytes == work->len_bytes));
	kvp_list_remove(&region->link);
	munmap(region->address, region->len_bytes);
	free(region->bytes);
	free(region);
}

static void deferred_free(struct kvp_backend *backend, void *base, size_t len_bytes, uint64_t fence)
{
	enqueue(deferred_of(backend), &(struct kvp_order){ KVP_QUEUE_TRANSFER, .fence = fence },
		(struct work){ .run = run_free, .to = base, .len_bytes = len_bytes });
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

static int deferred_dma_alloc(struct kvp_backend *backend, size_t len_bytes, void **out)
{
	(void)backend;
	*out = aligned_alloc(4096, kvp_round_up(len_bytes, 4096));
	require(*out);
	return 0;
}

static void deferred_dma_free(struct kvp_backend *backend, void *base, size_t len_bytes)
{
	(void)backend, (void)len_bytes;
	free(base);
}

static void run_copies(struct deferred *deferred, struct work *work)
{
	const struct kvp_copy *copies = work->snapshot;

	for (const struct kvp_copy *copy = copies; copy < copies + work->len_bytes / sizeof(*copy);
	     copy++) {
		if (copy->from)
			memcpy(reach(deferred, copy->to), reach(deferred, copy->from),
			       copy->len_bytes);
		else
			memset(reach(deferred, copy->to), 0, copy->len_bytes);
	}
}

static struct work copy_work(const struct kvp_copy *copies, uint32_t nr_copies)
{
	struct work work = { .run = run_copies, .len_bytes = nr_copies * sizeof(*copies) };

	work.snapshot = memcpy(test_alloc(nr_copies, sizeof(*copies)), copies, work.len_bytes);
	return work;
}

static int deferred_copy(struct kvp_backend *backend, struct kvp_order *order,
			 const struct kvp_copy *copies, uint32_t nr_copies)
{
	int err = injected_failure(backend);

	if (!err)
		enqueue(deferred_of(backend), order, copy_work(copies, nr_copies));
	return err;
}

static int deferred_start_transfer(struct kvp_backend *backend, enum kvp_direction direction,
				   uint64_t fence, const struct kvp_copy *copies,
				   uint32_t nr_copies)
{
	int err = injected_failure(backend);
	struct work *work;

	if (err)
		return err;
	require(nr_copies <= KVP_MAX_TRANSFER_COPIES);
	work = test_alloc(0, sizeof(*work));
	*work = copy_work(copies, nr_copies);
	work->after = fence;
	kvp_list_add_tail(&deferred_of(backend)->transfers[direction], &work->link);
	return 0;
}

static int deferred_wait_transfer(struct kvp_backend *backend, enum kvp_direction direction)
{
	struct deferred *deferred = deferred_of(backend);
	struct work *work = kvp_list_first(&deferred->transfers[direction], struct work, link);

	require(!kvp_list_empty(&deferred->transfers[direction]));
	kvp_list_remove(&work->link);
	pthread_mutex_lock(&deferred->lock);
	run_up_to(deferred, work->after);
	run_copies(deferred, work);
	pthread_mutex_unlock(&deferred->lock);
	free(work->snapshot);
	free(work);
	return 0;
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
	*rows = (struct kvp_rows){ to, dim, 0, rows->format, false };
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
	move->to.data = reach(deferred, move->to.data);
	kvp_page_move(deferred->kernel, &work->attn.layout, move);
}

static int deferred_move(struct kvp_backend *backend, struct kvp_order *order,
			 const struct kvp_layout *layout, const struct kvp_move *moves,
			 uint32_t nr_moves)
{
	struct work work = { .run = run_move, .attn.layout = *layout };
	int err = injected_failure(backend);

	for (uint32_t i = 0; !err && i < nr_moves; i++) {
		work.snapshot = memcpy(test_alloc(0, sizeof(*moves)), &moves[i], sizeof(*moves));
		enqueue(deferred_of(backend), order, work);
	}
	return err;
}

/* Checksums of the entries that it was told of. */
struct table_copy {
	uint32_t nr_entries;
	uint64_t sums[];
};

static uint64_t entry_sum(const struct kvp_attn_piece *piece, size_t index, size_t page_tokens)
{
	const struct kvp_page_ref *ref = &piece->pages[index];
	uint64_t sum = kvp_mix64(kvp_mix64((uintptr_t)ref->data + ref->format) + ref->nr_tokens);

	if (!piece->extras)
		return sum + ref->position;
	sum = kvp_mix64(sum + (uintptr_t)piece->extras[index].scales) +
	      piece->extras[index].nr_holes;
	for (size_t slot = index * page_tokens; slot < index * page_tokens + ref->nr_tokens; slot++)
		sum = sum * 31 + piece->positions[slot] +
		      (piece->shifts ? (uint64_t)piece->shifts[slot] << 32 : 0);
	return sum;
}

/* Fails the test if an entry has changed unannounced. */
static void refresh_copy(struct deferred *deferred, const struct kvp_attn_piece *piece,
			 const struct kvp_refresh *refresh, size_t page_tokens)
{
	const struct kvp_span *span = refresh->stale, *end = span + refresh->nr_stale;
	struct table_copy *copy = *refresh->copy;
	uint32_t nr_entries = copy ? copy->nr_entries : 0;

	if (refresh->nr_entries > nr_entries) {
		copy = *refresh->copy =
			realloc(copy, sizeof(*copy) + refresh->nr_entries * sizeof(uint64_t));
		require(copy);
		while (nr_entries < refresh->nr_entries)
			copy->sums[nr_entries++] = 0;
		copy->nr_entries = nr_entries;
	}
	pthread_mutex_lock(&deferred->lock);
	for (uint32_t i = piece->first_page; i < piece->first_page + piece->nr_pages; i++) {
		uint64_t sum = entry_sum(piece, i - piece->first_page, page_tokens);

		span += span < end && i >= span->end;
		if (span < end && i >= span->first) {
			copy->sums[i] = sum;
			deferred->counters.table_upload_bytes += sizeof(struct kvp_page_ref);
		}
		require_msg(copy->sums[i] == sum, "T5: entry %u of %u", i, refresh->nr_entries);
	}
	pthread_mutex_unlock(&deferred->lock);
}

static void deferred_forget(struct kvp_backend *backend, void *copy)
{
	(void)backend;
	free(copy);
}

static void run_accumulate(struct deferred *deferred, struct work *work)
{
	struct kvp_page_ref *refs = work->snapshot;

	for (uint32_t i = 0; i < work->piece.nr_pages; i++)
		refs[i].data = deferred_resolve(&deferred->backend, refs[i].data);
	work->unit.state = deferred_resolve(&deferred->backend, work->unit.state);
	work->piece.unit = &work->unit;
	work->piece.pages = refs;
	kvp_attn_accumulate(&work->attn, deferred->kernel, &serial, &work->piece, 1);
}

static int deferred_accumulate(struct kvp_backend *backend, struct kvp_order *order,
			       const struct kvp_attn *attn, const struct kvp_executor *executor,
			       const struct kvp_attn_piece *pieces,
			       const struct kvp_refresh *refreshes, uint32_t nr_pieces)
{
	int err = injected_failure(backend);

	(void)executor;
	for (const struct kvp_attn_piece *piece = pieces; !err && piece < pieces + nr_pieces;
	     piece++) {
		struct work work = {
			.run = run_accumulate, .attn = *attn, .unit = *piece->unit, .piece = *piece
		};

		refresh_copy(deferred_of(backend), piece, &refreshes[piece - pieces],
			     attn->layout.page_tokens);
		work.snapshot = test_alloc(piece->nr_pages, sizeof(*piece->pages));
		memcpy(work.snapshot, piece->pages, piece->nr_pages * sizeof(*piece->pages));
		enqueue(deferred_of(backend), order, work);
	}
	return err;
}

static void run_finish(struct deferred *deferred, struct work *work)
{
	struct kvp_attn_unit *unit = &work->unit;
	float *weights = unit->weights;

	unit->state = reach(deferred, unit->state);
	unit->weights = NULL;
	kvp_attn_finish(&work->attn, &serial, unit, 1);
	if (weights)
		memcpy(weights, kvp_attn_weights(&work->attn, unit, 0),
		       sizeof(float) * unit->nr_queries * work->attn.group *
			       (unit->end_page - unit->first_page) * work->attn.layout.page_tokens);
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

static void deferred_count(struct kvp_backend *backend, struct kvp_backend_counters *out)
{
	pthread_mutex_lock(&deferred_of(backend)->lock);
	*out = deferred_of(backend)->counters;
	pthread_mutex_unlock(&deferred_of(backend)->lock);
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
	for (size_t i = 0; i < KVP_NR_QUEUES; i++)
		kvp_list_init(&deferred->queues[i]);
	for (size_t i = 0; i < KVP_NR_DIRECTIONS; i++)
		kvp_list_init(&deferred->transfers[i]);
	return &deferred->backend;
}
