/* buffer.c - grow and shrink buffers at their tenant's cost. */
#include "daemon/resp/buffer.h"

#include <errno.h>
#include <sys/mman.h>

#include "base/error.h"

#define STEP_BYTES (32 * KIB)

/* A mapping in the pool begins with this. */
struct spare {
	struct kvp_list link;
	uint64_t capacity;
	uint64_t needed_ns;
};

void kvp_resp_pool_init(struct kvp_resp_pool *pool, struct kvp_tenant *tenant)
{
	*pool = (struct kvp_resp_pool){ .tenant = tenant };
	pthread_mutex_init(&pool->lock, NULL);
	kvp_list_init(&pool->spares);
}

void kvp_resp_pool_destroy(struct kvp_resp_pool *pool)
{
	kvp_resp_pool_age(pool, UINT64_MAX);
	pthread_mutex_destroy(&pool->lock);
}

static void unmap(struct kvp_resp_pool *pool, void *data, uint64_t len_bytes)
{
	munmap(data, len_bytes);
	kvp_tenant_uncharge(pool->tenant, len_bytes);
}

bool kvp_resp_pool_age(struct kvp_resp_pool *pool, uint64_t since_ns)
{
	struct kvp_list aged;
	bool has_spares;

	kvp_list_init(&aged);
	pthread_mutex_lock(&pool->lock);
	kvp_list_for_each_safe(at, &pool->spares) {
		if (container_of(at, struct spare, link)->needed_ns < since_ns) {
			kvp_list_remove(at);
			kvp_list_add(&aged, at);
		}
	}
	has_spares = !kvp_list_empty(&pool->spares);
	pthread_mutex_unlock(&pool->lock);
	kvp_list_for_each_safe(at, &aged)
		unmap(pool, at, container_of(at, struct spare, link)->capacity);
	return has_spares;
}

/* The latest that suits @goal_bytes, or else the smallest that has them, or else the largest. */
static struct spare *take_spare(struct kvp_resp_pool *pool, uint64_t least_bytes,
				uint64_t goal_bytes)
{
	struct spare *best = NULL;

	pthread_mutex_lock(&pool->lock);
	kvp_list_for_each(at, &pool->spares) {
		struct spare *spare = container_of(at, struct spare, link);

		if (spare->capacity >= least_bytes &&
		    (!best ||
		     (best->capacity < goal_bytes ?
			      spare->capacity > best->capacity :
			      spare->capacity >= goal_bytes && spare->capacity < best->capacity)))
			best = spare;
		if (best && best->capacity >= goal_bytes && best->capacity <= 2 * goal_bytes)
			break;
	}
	if (best)
		kvp_list_remove(&best->link);
	pthread_mutex_unlock(&pool->lock);
	return best;
}

void kvp_resp_buffer_init(struct kvp_resp_buffer *buffer)
{
	buffer->data = buffer->own;
	buffer->start = buffer->end = 0;
	buffer->capacity = sizeof(buffer->own);
	buffer->pool = NULL;
}

void kvp_resp_buffer_compact(struct kvp_resp_buffer *buffer)
{
	if (buffer->start)
		memmove(buffer->data, buffer->data + buffer->start, kvp_resp_buffer_used(buffer));
	buffer->end -= buffer->start;
	buffer->start = 0;
}

static void note_return(struct kvp_resp_pool *pool, uint64_t len_bytes)
{
	pool->lent_bytes -= len_bytes;
	pool->has_eased = true;
}

/* Moves the contents to other memory, which is @pool's unless that is NULL. */
static void rehouse(struct kvp_resp_buffer *buffer, struct kvp_resp_pool *pool, char *data,
		    uint64_t capacity)
{
	memcpy(data, buffer->data + buffer->start, kvp_resp_buffer_used(buffer));
	if (buffer->pool) {
		struct spare *spare = (void *)buffer->data;

		*spare = (struct spare){ .capacity = buffer->capacity,
					 .needed_ns = buffer->needed_ns };
		pthread_mutex_lock(&buffer->pool->lock);
		kvp_list_add(&buffer->pool->spares, &spare->link);
		pthread_mutex_unlock(&buffer->pool->lock);
		note_return(buffer->pool, buffer->capacity);
	}
	if (pool)
		pool->lent_bytes += capacity;
	buffer->data = data;
	buffer->end -= buffer->start;
	buffer->start = 0;
	buffer->capacity = capacity;
	buffer->pool = pool;
}

static uint64_t charged_bytes(const struct kvp_resp_buffer *buffer)
{
	return buffer->pool ? buffer->capacity : 0;
}

/* What is mapped already moves without a copy. ThreadSanitizer hears only of mmap(). */
static int enlarge(struct kvp_resp_buffer *buffer, struct kvp_resp_pool *pool, uint64_t capacity)
{
	uint64_t added_bytes = capacity - charged_bytes(buffer);
	char *data;

	if (kvp_tenant_charge(pool->tenant, added_bytes))
		return -ENOMEM;
	data = mmap(NULL, capacity, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (data == MAP_FAILED ||
	    (buffer->pool && mremap(buffer->data, buffer->capacity, capacity,
				    MREMAP_MAYMOVE | MREMAP_FIXED, data) == MAP_FAILED)) {
		/* A failed mremap() may have given the new addresses up, so they are left alone. */
		kvp_tenant_uncharge(pool->tenant, added_bytes);
		return kvp_fail(-ENOMEM, "the system refused memory for a buffer");
	}
	if (buffer->pool) {
		pool->lent_bytes += added_bytes;
		buffer->data = data;
		buffer->capacity = capacity;
		kvp_resp_buffer_compact(buffer);
	} else {
		rehouse(buffer, pool, data, capacity);
	}
	buffer->needed_ns = kvp_now_ns();
	return 0;
}

static bool is_within_limit(const struct kvp_resp_pool *pool, uint64_t added_bytes)
{
	return pool->tenant->counters.buffer_bytes + added_bytes <=
	       kvp_tenant_buffer_limit(pool->tenant);
}

int kvp_resp_buffer_grow(struct kvp_resp_buffer *buffer, struct kvp_resp_pool *pool,
			 const struct kvp_resp_growth *growth)
{
	uint64_t capacity = kvp_round_up(growth->capacity, STEP_BYTES);
	uint64_t goal_bytes = kvp_max(capacity, growth->goal_bytes);
	uint64_t added_bytes = capacity - charged_bytes(buffer);
	struct spare *spare;

	if (growth->is_backlog &&
	    pool->lent_bytes + added_bytes > kvp_tenant_buffer_limit(pool->tenant) / 2)
		return -ENOMEM;
	spare = take_spare(pool, capacity, goal_bytes);
	if (spare) {
		uint64_t needed_ns =
			goal_bytes >= spare->capacity / 4 ? kvp_now_ns() : spare->needed_ns;

		rehouse(buffer, pool, (char *)spare, spare->capacity);
		buffer->needed_ns = needed_ns;
		return 0;
	}
	/* One that is too small goes in its stead, so that spares never outnumber their users. */
	while ((growth->may_wait || !is_within_limit(pool, added_bytes)) &&
	       (spare = take_spare(pool, 0, 0))) {
		unmap(pool, spare, spare->capacity);
		if (is_within_limit(pool, added_bytes))
			break;
	}
	if (!is_within_limit(pool, added_bytes))
		return -ENOMEM;
	return growth->may_wait ? enlarge(buffer, pool, capacity) : -EAGAIN;
}

void kvp_resp_buffer_release(struct kvp_resp_buffer *buffer)
{
	if (buffer->pool)
		rehouse(buffer, NULL, buffer->own, sizeof(buffer->own));
}

void kvp_resp_buffer_trim(struct kvp_resp_buffer *buffer)
{
	uint64_t capacity = kvp_round_up(kvp_resp_buffer_used(buffer) + 1, STEP_BYTES);

	if (!buffer->pool || buffer->capacity <= 2 * capacity)
		return;
	kvp_resp_buffer_compact(buffer);
	unmap(buffer->pool, buffer->data + capacity, buffer->capacity - capacity);
	note_return(buffer->pool, buffer->capacity - capacity);
	buffer->capacity = capacity;
}

int kvp_resp_buffer_transfer(struct kvp_resp_buffer *buffer, struct kvp_resp_pool *pool)
{
	int err;

	if (!buffer->pool || buffer->pool == pool)
		return 0;
	kvp_resp_buffer_trim(buffer);
	if (!is_within_limit(pool, buffer->capacity))
		kvp_resp_pool_age(pool, UINT64_MAX);
	err = kvp_tenant_charge(pool->tenant, buffer->capacity);
	if (err)
		return err;
	kvp_tenant_uncharge(buffer->pool->tenant, buffer->capacity);
	note_return(buffer->pool, buffer->capacity);
	pool->lent_bytes += buffer->capacity;
	buffer->pool = pool;
	return 0;
}
