/* write.c - the writer's thread: take changes in order, and apply each once it is written. */
#include "blockstore/store/cursor.h"
#include "blockstore/store/internal.h"

#define QUIET_NS UINT64_C(1000000000)
#define MAX_DIRTY_NS UINT64_C(5000000000)
/* Values evict after they are written, as in an ideal cache, up to this share of the capacity. */
#define OVERDRAFT_SHARE 32
/* A flush lets this many later requests share its commit. */
#define MAX_RIDERS 32
#define RIDER_BYTES (64 * KIB)

static void end_value(struct kvp_store *store, const struct kvp_key *key)
{
	struct kvp_stored *entry = kvp_store_find(store, key);

	if (entry)
		kvp_store_end(store, entry);
}

static void finish_change(struct kvp_store *store, struct kvp_store_req *req)
{
	if (req->work.change.is_latest)
		kvp_index_remove(&store->latest, &req->work.change.node);
	req->work.change.is_latest = false;
	while (req->work.change.nr_readers)
		pthread_cond_wait(&store->writer.wake, &store->lock);
	kvp_store_finish(store, req);
}

static void publish(struct kvp_store *store, struct kvp_store_req *req)
{
	struct kvp_stored *entry = req->work.entry;

	entry->rank.stamp = req->stamp;
	kvp_index_add(&store->index, &entry->node);
	kvp_ranking_add(store->ranking, &entry->rank);
	kvp_store_enliven(store, entry);
	store->stats.put_bytes += req->work.len_bytes;
	kvp_store_trim(store, 0);
}

void kvp_store_apply(struct kvp_store *store)
{
	struct kvp_store_writer *writer = &store->writer;

	while (!kvp_list_empty(&writer->started)) {
		struct kvp_store_req *req = kvp_store_req_of(writer->started.next);

		if (req->work.change.end_ticket > writer->nr_reaped)
			return;
		kvp_list_remove(&req->link);
		end_value(store, &req->key);
		if (req->work.entry) {
			writer->started_bytes -= kvp_store_cost(store, req->work.len_bytes);
			if (req->work.err)
				kvp_store_end(store, req->work.entry);
			else
				publish(store, req);
		}
		finish_change(store, req);
	}
}

static void write_piece(struct kvp_store *store, struct kvp_piece *piece,
			struct kvp_store_cursor *cursor)
{
	const struct kvp_stored *entry = kvp_piece_entry(piece);
	uint64_t salt = kvp_disk_salt(&entry->node.key, entry->sequence), checksum = 0;
	uint64_t offset = kvp_disk_region_offset(&store->root, piece->region) + piece->offset_bytes;
	bool packed = kvp_disk_is_packed(piece->value_bytes);

	for (uint32_t at = 0; at < piece->len_bytes;) {
		uint32_t len_bytes = kvp_min(piece->len_bytes - at, MAX_TRANSFER_BYTES);
		struct iovec run = { 0 };
		bool direct;

		if (!packed)
			run = kvp_cursor_take_pages(cursor, len_bytes);
		direct = run.iov_len;
		if (direct)
			kvp_store_append_pages(store, offset + at, run);
		else
			run = kvp_store_append_copy(store, offset + at, len_bytes, packed);
		pthread_mutex_unlock(&store->lock);
		if (!direct)
			kvp_cursor_read(cursor, run.iov_base, run.iov_len);
		checksum +=
			kvp_disk_checksum(salt, piece->start_bytes + at, run.iov_base, run.iov_len);
		pthread_mutex_lock(&store->lock);
		at += run.iov_len;
		if (!packed)
			kvp_store_issue(store, false);
	}
	piece->checksum = checksum;
}

/* A page can be added to only between its writes. For a tiny value that is worth the wait. */
static void await_begun_page(struct kvp_store *store, uint32_t len_bytes)
{
	struct kvp_store_writer *writer = &store->writer;

	if (!writer->open && len_bytes <= -writer->end_offset % DISK_PAGE)
		kvp_store_drain(store);
}

/* Finds a cell and room for the next piece of @req, from @start_bytes on. */
static int prepare_piece(struct kvp_store *store, struct kvp_store_req *req, uint32_t start_bytes,
			 struct kvp_place *place)
{
	uint32_t len_bytes = req->work.len_bytes;
	bool packed = kvp_disk_is_packed(len_bytes);
	/* Only the page that was appended last can be added to, so packed values stay together. */
	enum kvp_stream stream =
		packed ? KVP_STREAM_FRESH : kvp_store_stream_for(store, req->stamp);

	for (;;) {
		int err = start_bytes ? kvp_store_need_cells(store, 1) : 0;

		if (!err)
			err = kvp_store_place(store, stream, len_bytes - start_bytes, packed,
					      place);
		if (err != -EAGAIN)
			return err;
		/* The file system may just have taken capacity away. */
		if (kvp_store_cost(store, len_bytes) > kvp_store_capacity(store))
			return -ENOSPC;
		err = kvp_store_reclaim(store);
		if (err)
			return err;
	}
}

static void write_value(struct kvp_store *store, struct kvp_store_req *req)
{
	struct kvp_store_cursor cursor = { req->segments, 0 };

	for (uint32_t at = 0; at < req->work.len_bytes && !req->work.err;) {
		struct kvp_piece *piece;
		struct kvp_place place;
		int err = prepare_piece(store, req, at, &place);

		if (err) {
			kvp_store_req_fail(req, err, "the store could not make room for the value");
			return;
		}
		if (!at)
			req->work.change.first_ticket = store->writer.nr_issued;
		piece = kvp_store_new_piece(store, req->work.entry);
		piece->start_bytes = at;
		kvp_store_attach(store, piece, place);
		store->regions[place.region].nr_writing++;
		write_piece(store, piece, &cursor);
		at += place.len_bytes;
	}
}

/* Keeps what is being written, and not yet paid for, within the room that is left for cleaning. */
static void admit(struct kvp_store *store, struct kvp_store_req *req)
{
	uint64_t cost_bytes = kvp_store_cost(store, req->work.len_bytes);
	uint64_t capacity_bytes = kvp_store_capacity(store);
	uint64_t allowed_bytes = capacity_bytes + capacity_bytes / OVERDRAFT_SHARE;
	struct kvp_stored *old;

	while (store->used_bytes + store->writer.started_bytes + cost_bytes > allowed_bytes) {
		if (kvp_store_reap(store, true))
			continue;
		old = kvp_store_find(store, &req->key);
		if (old && !store->nr_stale)
			kvp_store_drop(store, old, true);
		else if (!kvp_store_evict(store))
			return;
	}
}

/* Whether the put names a value that is there. */
static bool is_redundant(struct kvp_store *store, struct kvp_store_req *req)
{
	struct kvp_stored *entry;

	if (!(req->flags & KVP_STORE_IMMUTABLE) || !req->work.change.follows || req->work.err)
		return false;
	kvp_store_drain(store);
	entry = kvp_store_find(store, &req->key);
	if (!entry || !kvp_stored_is_visible(entry))
		return false;
	kvp_ranking_remove(store->ranking, &entry->rank);
	entry->rank.stamp = req->stamp;
	kvp_ranking_add(store->ranking, &entry->rank);
	return true;
}

static void make_entry(struct kvp_store *store, struct kvp_store_req *req)
{
	admit(store, req);
	await_begun_page(store, req->work.len_bytes);
	if (kvp_store_is_cramped(store)) {
		kvp_store_drain(store);
		kvp_store_fit_index(store);
	}
	if (!kvp_store_need_cells(store, 1))
		req->work.entry =
			kvp_store_new_entry(store, &req->space, &req->key, req->work.len_bytes);
	if (!req->work.entry) {
		kvp_store_req_fail(req, -ENOMEM, "the store could not index the value");
		return;
	}
	req->work.entry->sequence = store->root.next_sequence++;
	store->writer.started_bytes += kvp_store_cost(store, req->work.len_bytes);
}

/* A put or a delete. */
static void start_change(struct kvp_store *store, struct kvp_store_req *req)
{
	struct kvp_store_writer *writer = &store->writer;

	if (req->work.len_bytes && is_redundant(store, req)) {
		finish_change(store, req);
		return;
	}
	if (req->work.len_bytes && !store->failure && kvp_store_may_grow(store))
		kvp_store_grow(store);
	if (req->work.len_bytes)
		kvp_store_check_put(store, req, req->work.len_bytes);
	if (req->work.len_bytes && !req->work.err)
		make_entry(store, req);
	kvp_list_add_tail(&writer->started, &req->link);
	if (req->work.entry) {
		req->work.change.first_ticket = req->work.change.end_ticket = UINT64_MAX;
		write_value(store, req);
		req->work.change.end_ticket = writer->nr_issued + (writer->open != NULL);
	}
	kvp_store_apply(store);
}

static void add_tombstone(struct kvp_store *store, const struct kvp_space_id *id)
{
	struct kvp_disk_root *root = &store->root;
	uint32_t i = 0;

	while (i < root->nr_tombstones && memcmp(&root->tombstones[i].space, id, sizeof(*id)) != 0)
		i++;
	root->nr_tombstones += i == root->nr_tombstones;
	root->tombstones[i] = (struct kvp_disk_tombstone){ *id, root->next_sequence };
	kvp_store_touch(store, NULL);
}

static void invalidate(struct kvp_store *store, struct kvp_store_req *req)
{
	struct kvp_store_space *space;

	kvp_store_drain(store);
	if (store->root.nr_tombstones == KVP_DISK_TOMBSTONES) {
		while (store->nr_stale)
			kvp_store_sweep_and_pause(store);
		kvp_store_commit(store);
	}
	space = kvp_store_find_space(store, &req->space);
	if (space) {
		kvp_index_remove(&store->spaces, &space->node);
		space->invalidated = true;
		store->nr_stale += space->nr_values;
		store->stats.nr_values -= space->nr_values;
		store->stats.value_bytes -= space->value_bytes;
		add_tombstone(store, &req->space);
	}
	kvp_list_remove(&req->work.second_link);
	kvp_store_finish(store, req);
}

static void start_next(struct kvp_store *store)
{
	struct kvp_store_req *req = kvp_store_req_of(store->writer.queue.next);

	kvp_list_remove(&req->link);
	if (req->work.len_bytes) {
		store->writer.nr_queued--;
		store->writer.queued_bytes -= kvp_store_cost(store, req->work.len_bytes);
	}
	if (req->op == KVP_STORE_FLUSH)
		kvp_list_add_tail(&store->writer.flushes, &req->link);
	else if (req->op == KVP_STORE_INVALIDATE)
		invalidate(store, req);
	else
		start_change(store, req);
}

static void flush(struct kvp_store *store)
{
	struct kvp_store_writer *writer = &store->writer;
	int err;

	for (int i = 0; i < MAX_RIDERS && !kvp_list_empty(&writer->queue) &&
			kvp_store_req_of(writer->queue.next)->work.len_bytes <= RIDER_BYTES;
	     i++)
		start_next(store);
	err = kvp_store_commit(store);
	kvp_list_for_each_safe(at, &writer->flushes) {
		kvp_list_remove(at);
		kvp_store_req_fail(kvp_store_req_of(at), err, "the store could not sync");
		kvp_store_finish(store, kvp_store_req_of(at));
	}
}

/* When it should commit by itself, or 0. */
static uint64_t commit_time(const struct kvp_store *store, uint64_t busy_ns)
{
	if (!store->dirty_ns || store->failure)
		return 0;
	return kvp_min(kvp_max(busy_ns, store->dirty_ns) + QUIET_NS,
		       store->dirty_ns + MAX_DIRTY_NS);
}

void *kvp_store_write(void *arg)
{
	struct kvp_store *store = arg;
	struct kvp_store_writer *writer = &store->writer;
	uint64_t busy_ns = 0;

	pthread_mutex_lock(&store->lock);
	while (!store->stopping) {
		uint64_t now_ns = kvp_now_ns(), commit_ns = commit_time(store, busy_ns);

		if (kvp_store_reap(store, false))
			continue;
		if (store->memory_stale) {
			kvp_store_fit_memory(store);
		} else if (!kvp_list_empty(&writer->flushes) ||
			   (commit_ns && now_ns >= commit_ns)) {
			flush(store);
		} else if (!kvp_list_empty(&writer->queue)) {
			start_next(store);
			busy_ns = now_ns;
		} else if (writer->open) {
			kvp_store_issue(store, true);
		} else if (store->nr_stale) {
			kvp_store_sweep_and_pause(store);
		} else {
			kvp_store_bury(store);
			writer->is_idle = true;
			kvp_store_wait_until(store, &writer->wake, commit_ns);
			writer->is_idle = false;
		}
	}
	kvp_store_commit(store);
	pthread_mutex_unlock(&store->lock);
	return NULL;
}
