/* store.c - take requests, and answer from the index as the waiting changes will leave it. */
#include "blockstore/store/internal.h"

/* No value may need more than this share of the memory for its pieces. */
#define PIECES_SHARE 8

/* What a key holds now: a put that has not been applied, or an entry, or nothing. */
struct holder {
	struct kvp_store_req *put;
	struct kvp_stored *entry;
	uint32_t len_bytes;
};

void kvp_store_wait_until(struct kvp_store *store, pthread_cond_t *cond, uint64_t time_ns)
{
	if (time_ns)
		kvp_wait_until(cond, &store->lock, time_ns);
	else
		pthread_cond_wait(cond, &store->lock);
}

static struct kvp_store_req *latest_change(struct kvp_store *store, const struct kvp_key *key)
{
	struct kvp_index_node *node = kvp_index_find(&store->latest, key);

	return node ? container_of(node, struct kvp_store_req, work.change.node) : NULL;
}

static bool is_invalidated_after(struct kvp_store *store, const struct kvp_space_id *space,
				 uint64_t order)
{
	kvp_list_for_each(at, &store->invalidations) {
		struct kvp_store_req *req =
			container_of(at, struct kvp_store_req, work.second_link);

		if (req->work.change.order > order && !memcmp(&req->space, space, sizeof(*space)))
			return true;
	}
	return false;
}

static struct holder look_up(struct kvp_store *store, const struct kvp_key *key)
{
	struct kvp_store_req *put = latest_change(store, key);
	struct kvp_stored *entry = put ? NULL : kvp_store_find(store, key);

	if (put && put->work.len_bytes && !put->work.err &&
	    !is_invalidated_after(store, &put->space, put->work.change.order))
		return (struct holder){ .put = put, .len_bytes = put->work.len_bytes };
	if (entry && kvp_stored_is_visible(entry) &&
	    !is_invalidated_after(store, &entry->space->id, 0))
		return (struct holder){ .entry = entry, .len_bytes = entry->piece.value_bytes };
	return (struct holder){ 0 };
}

static void restamp(struct kvp_store *store, struct holder holder, struct kvp_stamp stamp)
{
	if (holder.put)
		holder.put->stamp = stamp;
	if (holder.entry) {
		kvp_ranking_remove(store->ranking, &holder.entry->rank);
		holder.entry->rank.stamp = stamp;
		kvp_ranking_add(store->ranking, &holder.entry->rank);
	}
}

/* Stops counting beyond the longest value. */
static uint64_t segments_bytes(const struct kvp_store_req *req)
{
	uint64_t len_bytes = 0;

	for (uint32_t i = 0; i < req->nr_segments; i++)
		len_bytes += kvp_min(req->segments[i].iov_len, KVP_STORE_MAX_VALUE_BYTES + 1);
	return len_bytes;
}

static void take_get(struct kvp_store *store, struct kvp_store_req *req, uint64_t len_bytes)
{
	struct holder holder = look_up(store, &req->key);

	req->value_bytes = req->work.len_bytes = holder.len_bytes;
	if (!holder.len_bytes)
		kvp_store_req_fail(req, -ENOENT, "the store has no value under that key");
	else if (len_bytes < holder.len_bytes)
		kvp_store_req_fail(req, -ERANGE, "the value is longer than the room for it");
	if (req->work.err) {
		kvp_store_finish(store, req);
		return;
	}
	req->work.entry = holder.entry;
	req->work.get.source = holder.put;
	if (holder.put)
		holder.put->work.change.nr_readers++;
	else
		holder.entry->nr_readers++;
	/* That drops the lock, and the get may be done before it is back: closing must wait for us.
	 */
	store->nr_requests++;
	kvp_store_begin_get(store, req);
	if (!--store->nr_requests)
		pthread_cond_broadcast(&store->settled);
}

void kvp_store_check_put(struct kvp_store *store, struct kvp_store_req *req, uint64_t len_bytes)
{
	uint64_t max_pieces = store->limit_bytes / PIECES_SHARE / sizeof(struct kvp_stored);

	if (!len_bytes)
		kvp_store_req_fail(req, -EINVAL, "a value cannot be empty");
	else if (len_bytes > KVP_STORE_MAX_VALUE_BYTES)
		kvp_store_req_fail(req, -EFBIG, "a value cannot be longer than 256 MiB");
	else if (store->failure)
		kvp_store_req_fail(req, store->failure,
				   "the store takes no values since a sync failed");
	else if (len_bytes / store->root.region_bytes > max_pieces)
		kvp_store_req_fail(req, -EFBIG, "the store has too little memory for the value");
	else if (kvp_store_cost(store, len_bytes) <= kvp_store_capacity(store) ||
		 kvp_store_may_grow(store))
		req->work.len_bytes = len_bytes;
	else if (!store->full_ns)
		kvp_store_req_fail(req, -EFBIG, "the store is too small for the value");
	else
		kvp_store_req_fail(req, -ENOSPC, "the store cannot grow to hold the value");
}

static void queue(struct kvp_store *store, struct kvp_store_req *req)
{
	req->work.change.order = ++store->nr_changes;
	kvp_list_add_tail(&store->writer.queue, &req->link);
	pthread_cond_signal(&store->writer.wake);
}

static void take_change(struct kvp_store *store, struct kvp_store_req *req)
{
	struct kvp_store_req *earlier = latest_change(store, &req->key);

	if (earlier) {
		kvp_index_remove(&store->latest, &earlier->work.change.node);
		earlier->work.change.is_latest = false;
	}
	req->work.change.follows = earlier;
	req->work.change.is_latest = true;
	req->work.change.node.key = req->key;
	kvp_index_add(&store->latest, &req->work.change.node);
	if (store->latest.nr_entries > 4 * store->latest.nr_buckets)
		kvp_store_fit_buckets(store, &store->latest, store->latest.nr_entries / 2);
	queue(store, req);
}

static void take_put(struct kvp_store *store, struct kvp_store_req *req, uint64_t len_bytes)
{
	struct holder holder = { 0 };

	if (req->flags & KVP_STORE_IMMUTABLE)
		holder = look_up(store, &req->key);
	if (holder.entry) {
		restamp(store, holder, req->stamp);
		kvp_store_finish(store, req);
		return;
	}
	kvp_store_check_put(store, req, len_bytes);
	if (req->work.len_bytes) {
		store->writer.nr_queued++;
		store->writer.queued_bytes += kvp_store_cost(store, len_bytes);
	}
	take_change(store, req);
}

void kvp_store_submit(struct kvp_store *store, struct kvp_store_req *req)
{
	bool has_value = req->op == KVP_STORE_GET || req->op == KVP_STORE_PUT;
	uint64_t len_bytes = has_value ? segments_bytes(req) : 0;

	memset(&req->work, 0, sizeof(req->work));
	pthread_mutex_lock(&store->lock);
	store->nr_requests++;
	switch (req->op) {
	case KVP_STORE_GET:
		take_get(store, req, len_bytes);
		break;
	case KVP_STORE_PUT:
		take_put(store, req, len_bytes);
		break;
	case KVP_STORE_DELETE:
		take_change(store, req);
		break;
	case KVP_STORE_INVALIDATE:
		kvp_list_add_tail(&store->invalidations, &req->work.second_link);
		queue(store, req);
		break;
	case KVP_STORE_FLUSH:
		queue(store, req);
		break;
	default:
		kvp_store_req_fail(req, -EINVAL, "the store does not know that operation");
		kvp_store_finish(store, req);
	}
	pthread_mutex_unlock(&store->lock);
}

uint64_t kvp_store_probe(struct kvp_store *store, const struct kvp_key *key,
			 const struct kvp_stamp *stamp)
{
	struct holder holder;

	pthread_mutex_lock(&store->lock);
	holder = look_up(store, key);
	if (stamp)
		restamp(store, holder, *stamp);
	pthread_mutex_unlock(&store->lock);
	return holder.len_bytes;
}

void kvp_store_stats(struct kvp_store *store, struct kvp_store_stats *out)
{
	pthread_mutex_lock(&store->lock);
	*out = store->stats;
	out->size_bytes = store->root.size_bytes;
	out->capacity_bytes = kvp_store_capacity(store);
	out->memory_bytes = kvp_store_memory(store);
	pthread_mutex_unlock(&store->lock);
}
