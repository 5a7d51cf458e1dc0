/* shelf.c - a store under test, and values whose every byte follows from a few numbers. */
#include "tests/store/shelf.h"

#include <stdio.h>
#include <unistd.h>

#define NR_AT_ONCE 64

struct kvp_key key_of(uint32_t id)
{
	uint64_t random = kvp_mix64(id), words[4];
	struct kvp_key key;

	for (size_t i = 0; i < ARRAY_SIZE(words); i++)
		words[i] = kvp_random(&random);
	memcpy(key.bytes, words, sizeof(key));
	memcpy(key.bytes + sizeof(key) - sizeof(id), &id, sizeof(id));
	return key;
}

struct kvp_space_id space_of(uint32_t id)
{
	return (struct kvp_space_id){ .digest[15] = id % NR_SPACES };
}

static uint64_t seed_of(struct value value)
{
	return kvp_mix64((uint64_t)value.id << 32 | value.version) | 1;
}

/* These two touch only their own thread's data, and are most of a sanitizer's time. */
__attribute__((no_sanitize("thread", "undefined"))) void value_write(struct value value, void *data)
{
	uint64_t seed = seed_of(value), word = seed;
	size_t at = 0;

	for (; at + sizeof(word) <= value.len_bytes; at += sizeof(word), word += seed)
		memcpy((char *)data + at, &word, sizeof(word));
	memcpy((char *)data + at, &word, value.len_bytes - at);
}

__attribute__((no_sanitize("thread", "undefined"))) bool value_matches(struct value value,
								       const void *data)
{
	uint64_t seed = seed_of(value), word = seed, found;
	size_t at = 0;

	for (; at + sizeof(word) <= value.len_bytes; at += sizeof(word), word += seed) {
		memcpy(&found, (const char *)data + at, sizeof(found));
		if (found != word)
			return false;
	}
	return !memcmp((const char *)data + at, &word, value.len_bytes - at);
}

static void keep_line(void *context, const char *message)
{
	struct shelf *shelf = context;
	size_t len;

	pthread_mutex_lock(&shelf->log_lock);
	len = strlen(shelf->log);
	snprintf(shelf->log + len, sizeof(shelf->log) - len, "%s\n", message);
	pthread_mutex_unlock(&shelf->log_lock);
}

bool shelf_has_logged(struct shelf *shelf, const char *text)
{
	bool found = false;

	for (int i = 0; i < 10000 && !found; i++) {
		pthread_mutex_lock(&shelf->log_lock);
		found = strstr(shelf->log, text);
		pthread_mutex_unlock(&shelf->log_lock);
		if (!found)
			usleep(1000);
	}
	return found;
}

struct shelf *shelf_create(enum backing backing, uint64_t size_bytes)
{
	struct shelf *shelf = test_alloc(1, sizeof(*shelf));

	pthread_mutex_init(&shelf->log_lock, NULL);
	shelf->config = (struct kvp_store_config){
		.dir = shelf->dir,
		.size_bytes = size_bytes,
		.memory_bytes = 16 * MIB,
		.log = keep_line,
		.log_context = shelf,
	};
	if (backing == IN_MEMORY) {
		shelf->disk = disk_create(4 * size_bytes, size_bytes);
		return shelf;
	}
	snprintf(shelf->dir, sizeof(shelf->dir), "%s/store-XXXXXX", test_dir());
	require(mkdtemp(shelf->dir));
	snprintf(shelf->path, sizeof(shelf->path), "%s/" KVP_STORE_FILE, shelf->dir);
	if (backing == ON_THREADS || kvp_io_open_uring(&shelf->config.io))
		require_ok(kvp_io_open_threads(&shelf->config.io));
	return shelf;
}

int shelf_open(struct shelf *shelf)
{
	if (!shelf->disk)
		return kvp_store_open(&shelf->config, &shelf->store);
	return kvp_store_open_on(&shelf->config, &shelf->tuning, &shelf->disk->medium,
				 &shelf->store);
}

struct shelf *shelf_start(enum backing backing, uint64_t size_bytes)
{
	struct shelf *shelf = shelf_create(backing, size_bytes);

	require_ok(shelf_open(shelf));
	return shelf;
}

int shelf_close(struct shelf *shelf)
{
	struct kvp_store *store = shelf->store;

	shelf->store = NULL;
	return store ? kvp_store_close(store) : 0;
}

void shelf_reopen(struct shelf *shelf)
{
	require_ok(shelf_close(shelf));
	require_ok(shelf_open(shelf));
	shelf_validate(shelf);
}

void shelf_crash(struct shelf *shelf)
{
	disk_cut(shelf->disk);
	shelf_close(shelf);
	disk_restart(shelf->disk);
	require_ok(shelf_open(shelf));
	shelf_validate(shelf);
}

void shelf_destroy(struct shelf *shelf)
{
	shelf_close(shelf);
	if (shelf->disk) {
		disk_destroy(shelf->disk);
	} else {
		kvp_io_close(shelf->config.io);
		remove(shelf->path);
		require_msg(!rmdir(shelf->dir), "the store left more than its one file");
	}
	pthread_mutex_destroy(&shelf->log_lock);
	free(shelf);
}

struct kvp_store_stats shelf_stats(struct shelf *shelf)
{
	struct kvp_store_stats stats;

	kvp_store_stats(shelf->store, &stats);
	return stats;
}

static void call_done(struct kvp_store_req *req, int err)
{
	struct call *call = container_of(req, struct call, req);

	call->err = err;
	if (err)
		snprintf(call->message, sizeof(call->message), "%s", kvp_error_message());
	sem_post(&call->done);
}

static void call_overdue(struct kvp_store_req *req)
{
	sem_post(&container_of(req, struct call, req)->overdue);
}

struct call *call_create(enum kvp_store_op op, struct value value)
{
	struct call *call = malloc(sizeof(*call));

	require(call);
	call->req = (struct kvp_store_req){
		.op = op,
		.space = space_of(value.id),
		.key = key_of(value.id),
		.segments = &call->whole,
		.nr_segments = 1,
		.done = call_done,
		.overdue = call_overdue,
	};
	call->whole = (struct iovec){ NULL, value.len_bytes };
	if (value.len_bytes)
		require(!posix_memalign(&call->whole.iov_base, KVP_STORE_ALIGN_BYTES,
					value.len_bytes));
	if (value.len_bytes && op == KVP_STORE_PUT)
		value_write(value, call->whole.iov_base);
	sem_init(&call->done, 0, 0);
	sem_init(&call->overdue, 0, 0);
	return call;
}

struct call *call_submit(struct shelf *shelf, struct call *call)
{
	if (call->req.op == KVP_STORE_PUT && !call->req.stamp.time)
		call->req.stamp.time = __atomic_add_fetch(&shelf->clock, 1, __ATOMIC_RELAXED);
	kvp_store_submit(shelf->store, &call->req);
	return call;
}

int call_wait(struct call *call)
{
	while (sem_wait(&call->done))
		continue;
	return call->err ? kvp_fail(call->err, "%s", call->message) : 0;
}

void call_free(struct call *call)
{
	sem_destroy(&call->done);
	sem_destroy(&call->overdue);
	free(call->whole.iov_base);
	free(call);
}

int call_finish(struct call *call)
{
	int err = call_wait(call);

	call_free(call);
	return err;
}

int shelf_do(struct shelf *shelf, enum kvp_store_op op, uint32_t id)
{
	return call_finish(call_submit(shelf, call_create(op, (struct value){ .id = id })));
}

int shelf_put(struct shelf *shelf, struct value value)
{
	return call_finish(call_submit(shelf, call_create(KVP_STORE_PUT, value)));
}

static int finish_get(struct call *call, struct value value)
{
	int err = call_wait(call);

	require_msg(err ? err != -ERANGE :
			  call->req.value_bytes == value.len_bytes &&
				    value_matches(value, call->whole.iov_base),
		    "key %u does not hold version %u", value.id, value.version);
	call_free(call);
	return err;
}

int shelf_get(struct shelf *shelf, struct value value)
{
	return finish_get(call_submit(shelf, call_create(KVP_STORE_GET, value)), value);
}

uint64_t shelf_probe(struct shelf *shelf, uint32_t id)
{
	struct kvp_key key = key_of(id);

	return kvp_store_probe(shelf->store, &key, NULL);
}

static uint32_t do_many(struct shelf *shelf, enum kvp_store_op op, struct value first,
			uint32_t count)
{
	struct call *calls[NR_AT_ONCE];
	uint32_t nr_done = 0;

	for (uint32_t i = 0; i < count + NR_AT_ONCE; i++) {
		struct value value = { first.id + i, first.version, first.len_bytes };
		struct value older = { value.id - NR_AT_ONCE, first.version, first.len_bytes };
		struct call **call = &calls[i % NR_AT_ONCE];

		if (i >= NR_AT_ONCE)
			nr_done += !(op == KVP_STORE_GET ? finish_get(*call, older) :
							   call_finish(*call));
		if (i < count)
			*call = call_submit(shelf, call_create(op, value));
	}
	return nr_done;
}

void shelf_put_many(struct shelf *shelf, struct value first, uint32_t count)
{
	require_msg(do_many(shelf, KVP_STORE_PUT, first, count) == count, "a put failed: %s",
		    kvp_error_message());
}

uint32_t shelf_count(struct shelf *shelf, struct value first, uint32_t count)
{
	return do_many(shelf, KVP_STORE_GET, first, count);
}
