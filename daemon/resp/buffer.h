/*
 * buffer.h - a connection's buffers, and the pool of its tenant that they grow from.
 *
 * A buffer starts in a little memory of its own, so that small commands never wait for any.
 * Larger memory is charged to the tenant, and lies in the pool for a moment after its use:
 * charging may wait, and fresh pages cost more than the copy into them.
 */
#ifndef KVP_DAEMON_RESP_BUFFER_H
#define KVP_DAEMON_RESP_BUFFER_H

#include "base/list.h"
#include "daemon/tenant.h"

#define KVP_RESP_OWN_BYTES 16384

struct kvp_resp_pool {
	struct kvp_tenant *tenant;
	_Atomic uint64_t lent_bytes;
	_Atomic uint64_t promised_bytes;
	_Atomic bool has_eased; /* either has fallen, since its loop last cleared this */
	pthread_mutex_t lock; /* the list alone */
	struct kvp_list spares;
};

/* Its contents are [start, end) of data. */
struct kvp_resp_buffer {
	char *data;
	uint64_t start, end, capacity;
	struct kvp_resp_pool *pool; /* NULL while data is its own */
	uint64_t needed_ns; /* when most of the pool's memory was last called for */
	char own[KVP_RESP_OWN_BYTES];
};

void kvp_resp_pool_init(struct kvp_resp_pool *pool, struct kvp_tenant *tenant);
void kvp_resp_pool_destroy(struct kvp_resp_pool *pool);

/* Frees the spares that have not been needed since @since_ns. Returns whether any is left. */
bool kvp_resp_pool_age(struct kvp_resp_pool *pool, uint64_t since_ns);

void kvp_resp_buffer_init(struct kvp_resp_buffer *buffer);

static inline uint64_t kvp_resp_buffer_used(const struct kvp_resp_buffer *buffer)
{
	return buffer->end - buffer->start;
}

static inline uint64_t kvp_resp_buffer_room(const struct kvp_resp_buffer *buffer)
{
	return buffer->capacity - buffer->end;
}

static inline void kvp_resp_buffer_consume(struct kvp_resp_buffer *buffer, uint64_t len_bytes)
{
	buffer->start += len_bytes;
	if (buffer->start == buffer->end)
		buffer->start = buffer->end = 0;
}

void kvp_resp_buffer_compact(struct kvp_resp_buffer *buffer);

struct kvp_resp_growth {
	uint64_t capacity; /* the least, and the most that is newly charged */
	uint64_t goal_bytes; /* a spare of this size would be better */
	bool is_backlog; /* for a peer that does not read, which gets only half of the limit */
	bool may_wait;
};

/* Also compacts it. -EAGAIN if it would have to wait, or -ENOMEM. */
int kvp_resp_buffer_grow(struct kvp_resp_buffer *buffer, struct kvp_resp_pool *pool,
			 const struct kvp_resp_growth *growth);

/* Goes back to its own memory, which the contents fit. */
void kvp_resp_buffer_release(struct kvp_resp_buffer *buffer);

/* Keeps no more than twice its contents. */
void kvp_resp_buffer_trim(struct kvp_resp_buffer *buffer);

/* Has another tenant pay for it. May wait. */
int kvp_resp_buffer_transfer(struct kvp_resp_buffer *buffer, struct kvp_resp_pool *pool);

#endif
