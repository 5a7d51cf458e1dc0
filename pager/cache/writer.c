/* writer.c - write published blocks to their backing. */
#include "pager/cache/writer.h"

#include <stdlib.h>

#include "pager/cache/column.h"
#include "pager/cache/relay.h"
#include "pager/cache/share.h"
#include "pager/cache/storage.h"

/* Reads come first, so few writes are ever in flight. */
#define NR_SLOTS 4
/* Surveyed at once. */
#define RUN_BLOCKS 256

struct job {
	struct kvp_list link;
	struct kvp_chain chain; /* from the prefix's start; holds its namespace */
	uint32_t first; /* the blocks before this needed nothing in @era */
	uint64_t era;
	uint64_t generation;
	struct kvp_seq *carrier; /* some of the chain's blocks, in order; NULL if none is left */
	uint32_t nr_done; /* of the carrier's */
	uint32_t nr_recalled; /* blocks that a sequence could wait for no longer */
	bool has_relay; /* the writer's suits it */
	bool is_busy; /* the carrier cannot be taken away */
	struct kvp_key keys[];
};

struct kvp_writer {
	struct kvp_pager *pager;
	pthread_t thread;
	pthread_cond_t wanted;
	struct kvp_list jobs;
	uint64_t nr_submitted;
	uint64_t nr_finished;
	struct kvp_relay *relay; /* only while there are jobs */
	struct kvp_first_error failure; /* for the next flush */
	bool has_complained;
	bool stopping;
};

static size_t job_bytes(uint32_t nr_blocks)
{
	return sizeof(struct job) + nr_blocks * sizeof(struct kvp_key);
}

static void mark_blocks(const struct kvp_seq *carrier, bool writing)
{
	for (uint32_t i = 0; i < carrier->lineage->nr_links; i++)
		if (carrier->lineage->links[i].block)
			carrier->lineage->links[i].block->writing = writing;
}

/* Once is enough to say that something is wrong; the counter says how often. */
static void decline(struct kvp_writer *writer, uint32_t nr_blocks, int err)
{
	struct kvp_pager *pager = writer->pager;

	kvp_error_set("a published prefix did not reach the %s: %s", pager->cache->backing->name,
		      kvp_error_message());
	kvp_first_error_note(&writer->failure, err);
	pager->stats.blocks_declined += nr_blocks;
	if (writer->has_complained)
		return;
	writer->has_complained = true;
	pthread_mutex_unlock(&pager->lock);
	kvp_pager_log(pager, KVP_LOG_WARNING, "%s", kvp_error_message());
	pthread_mutex_lock(&pager->lock);
}

static void reap(struct kvp_writer *writer, struct kvp_relay_slot *slot)
{
	int err = kvp_relay_wait(slot);

	slot->err = 0;
	if (!err || err == -ESTALE)
		return;
	kvp_error_set("a block of %s was refused: %s", kvp_size_format(slot->buffer.iov_len).text,
		      err == -ENOTCONN ? "there was no answer" : kvp_strerror(err));
	decline(writer, 1, err);
}

static bool is_current(const struct job *job)
{
	return job->generation == job->chain.space->generation;
}

static uint32_t nr_left(const struct job *job)
{
	return job->carrier ? job->carrier->lineage->nr_links - job->nr_done : 0;
}

static void drop_carrier(struct job *job)
{
	if (!job->carrier)
		return;
	mark_blocks(job->carrier, false);
	kvp_seq_destroy(job->carrier);
	job->carrier = NULL;
}

static void close_relay(struct kvp_writer *writer)
{
	kvp_relay_close(writer->relay);
	writer->relay = NULL;
}

/* For a job's first write. */
static int fit_relay(struct kvp_writer *writer, const struct job *job)
{
	uint64_t block_bytes = kvp_packed_bytes(job->carrier->model);
	uint32_t nr_slots = kvp_min(nr_left(job), NR_SLOTS);

	if (writer->relay && (writer->relay->slots->buffer.iov_len != block_bytes ||
			      writer->relay->nr_slots < nr_slots))
		close_relay(writer);
	return writer->relay ?
		       0 :
		       kvp_relay_create(writer->pager, block_bytes, nr_slots, &writer->relay);
}

/* The carrier's next block, which has @key. Any sleep may cost the job its carrier. */
static int write_block(struct kvp_writer *writer, struct job *job, const struct kvp_key *key)
{
	struct kvp_relay_order order = {
		.op = KVP_BLOCK_PUT,
		.hint = job->chain.hint,
		.space = job->chain.space,
		.generation = job->generation,
		.key = key,
		.parent = key == job->keys ? NULL : key - 1,
	};
	struct kvp_relay_slot *slot;
	int err = job->has_relay ? 0 : fit_relay(writer, job);

	if (err)
		return err;
	job->has_relay = true;
	slot = &writer->relay->slots[job->nr_done % writer->relay->nr_slots];
	reap(writer, slot);
	kvp_cache_maintain(writer->pager);
	if (!job->carrier)
		return 0;
	job->is_busy = true;
	err = kvp_column_pack(job->carrier, job->nr_done, slot->buffer.iov_base);
	job->is_busy = false;
	if (err)
		return err;
	order.stamp = job->carrier->lineage->links[job->nr_done++].block->entry.rank.stamp;
	/* C4: an invalidation that came meanwhile has reached the store already. */
	if (is_current(job))
		kvp_relay_submit(slot, &order);
	return 0;
}

static int write_run(struct kvp_writer *writer, struct job *job, uint32_t first)
{
	struct kvp_chain run = job->chain;
	bool has[RUN_BLOCKS];
	int err;

	run.keys += first;
	run.parent = first ? run.keys - 1 : NULL;
	run.nr_blocks = kvp_min(run.nr_blocks - first, RUN_BLOCKS);
	err = writer->pager->cache->backing->survey(&run, has);
	for (uint32_t i = 0; !err && i < run.nr_blocks && nr_left(job) && is_current(job); i++) {
		const struct kvp_link *link = &job->carrier->lineage->links[job->nr_done];

		if (!kvp_key_equal(&link->key, &run.keys[i]))
			continue;
		if (has[i] || !link->block)
			job->nr_done++;
		else
			err = write_block(writer, job, &run.keys[i]);
	}
	return err;
}

/* An empty run is surveyed too: that finds out whether the backing is there. */
static void write_from(struct kvp_writer *writer, struct job *job, uint32_t first)
{
	int err = 0;

	while (!err && is_current(job) && !job->nr_recalled) {
		err = write_run(writer, job, first);
		first += RUN_BLOCKS;
		if (first >= job->chain.nr_blocks)
			break;
	}
	if (err && nr_left(job))
		decline(writer, nr_left(job), err);
	if (job->nr_recalled)
		decline(writer, job->nr_recalled,
			kvp_fail(-ENOTCONN, "a sequence had waited too long for its memory"));
	job->nr_done += nr_left(job);
	for (uint32_t i = 0; job->has_relay && i < writer->relay->nr_slots; i++)
		reap(writer, &writer->relay->slots[i]);
}

/* Has the carrier use all that memory has of the chain, as far as there is room. */
static void reload(struct job *job)
{
	struct kvp_seq *carrier = job->carrier;
	int err = 0;

	job->is_busy = true;
	mark_blocks(carrier, false);
	kvp_seq_set_length(carrier, 0);
	for (uint32_t i = 0; (!err || err == -ENOENT) && i < job->chain.nr_blocks; i++)
		err = kvp_column_share(carrier, &job->keys[i], carrier->model->page_tokens, NULL);
	job->nr_done = 0;
	job->is_busy = job->has_relay = false;
}

static void write_job(struct kvp_writer *writer, struct job *job)
{
	const struct kvp_cache *cache = writer->pager->cache;

	write_from(writer, job, job->first);
	if (job->era == cache->era || cache->is_cut_off || !job->carrier || !is_current(job))
		return;
	/* This may have been the sequence's last publication. */
	reload(job);
	write_from(writer, job, 0);
}

static void finish_job(struct kvp_writer *writer, struct job *job)
{
	struct kvp_pager *pager = writer->pager;

	kvp_list_remove(&job->link);
	drop_carrier(job);
	kvp_namespace_put(job->chain.space);
	kvp_cache_uncharge(pager, kvp_metadata_cost(job_bytes(job->chain.nr_blocks)));
	free(job);
	if (kvp_list_empty(&writer->jobs))
		close_relay(writer);
	writer->nr_finished++;
	pager->cache->nr_writing--;
	kvp_storage_put(pager);
}

static void *run(void *arg)
{
	struct kvp_writer *writer = arg;
	struct kvp_pager *pager = writer->pager;

	pthread_mutex_lock(&pager->lock);
	while (!writer->stopping) {
		struct job *job;

		if (kvp_list_empty(&writer->jobs)) {
			pthread_cond_wait(&writer->wanted, &pager->lock);
			continue;
		}
		job = kvp_list_first(&writer->jobs, struct job, link);
		/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): a finished job has left the list */
		write_job(writer, job);
		finish_job(writer, job);
		kvp_pager_leave(pager);
		pthread_mutex_lock(&pager->lock);
	}
	pthread_mutex_unlock(&pager->lock);
	return NULL;
}

static int start(struct kvp_pager *pager)
{
	struct kvp_writer *writer = calloc(1, sizeof(*writer));
	int err;

	if (!writer)
		return kvp_system_refused(sizeof(*writer));
	writer->pager = pager;
	kvp_list_init(&writer->jobs);
	pthread_cond_init(&writer->wanted, NULL);
	err = kvp_thread_start(&writer->thread, "kvp-publish", run, writer);
	if (err) {
		pthread_cond_destroy(&writer->wanted);
		free(writer);
		return err;
	}
	pager->cache->writer = writer;
	return 0;
}

/* Its memory is charged. */
static void enqueue(struct job *job, const struct kvp_lineage *lineage, uint32_t first)
{
	struct kvp_pager *pager = lineage->space->pager;
	struct kvp_writer *writer = pager->cache->writer;

	job->chain.space = kvp_namespace_get(lineage->space);
	job->chain.keys = job->keys;
	job->first = first;
	job->era = lineage->era;
	job->generation = lineage->generation;
	for (uint32_t i = 0; i < job->chain.nr_blocks; i++)
		job->keys[i] = lineage->links[i].key;
	/* Only now: others leave such blocks to this job, and their flush must wait for it. */
	if (job->carrier)
		mark_blocks(job->carrier, true);
	kvp_storage_hold(pager);
	pager->cache->nr_writing++;
	writer->nr_submitted++;
	kvp_list_add_tail(&writer->jobs, &job->link);
	pthread_cond_signal(&writer->wanted);
}

int kvp_writer_submit(const struct kvp_lineage *lineage, uint32_t first, uint32_t end,
		      enum kvp_hint hint, struct kvp_seq *carrier)
{
	struct kvp_pager *pager = lineage->space->pager;
	struct job *job = calloc(1, job_bytes(end));
	int err = job ? 0 : kvp_system_refused(job_bytes(end));

	if (!err && !pager->cache->writer)
		err = start(pager);
	if (!err)
		err = kvp_cache_charge(pager, kvp_metadata_cost(job_bytes(end)));
	if (!err && job && pager->cache->writer) {
		job->chain.nr_blocks = end;
		job->chain.hint = hint;
		job->carrier = carrier;
		enqueue(job, lineage, first);
		return 0;
	}
	if (carrier) {
		pager->stats.blocks_declined += carrier->lineage->nr_links;
		kvp_seq_destroy(carrier);
	}
	free(job);
	return err;
}

/* Returns whether that let go of any block. */
static bool recall(struct kvp_writer *writer)
{
	bool any = false;

	kvp_list_for_each_safe(at, &writer->jobs) {
		struct job *job = container_of(at, struct job, link);

		if (!job->carrier || job->is_busy)
			continue;
		job->nr_recalled = nr_left(job);
		drop_carrier(job);
		any = true;
	}
	return any;
}

void kvp_writer_await_memory(struct kvp_pager *pager, uint64_t *since_ns)
{
	uint64_t patience_ns = pager->cache->backing->patience_ns(pager), now_ns = kvp_now_ns();
	struct kvp_writer *writer = pager->cache->writer;

	if (!*since_ns)
		*since_ns = now_ns;
	if (now_ns - *since_ns < patience_ns)
		kvp_wait_until(&pager->progress, &pager->lock,
			       *since_ns + kvp_min(patience_ns, UINT64_MAX - *since_ns));
	else if (!patience_ns || !writer || !recall(writer))
		kvp_pager_sleep(pager);
}

void kvp_writer_drain(struct kvp_pager *pager)
{
	struct kvp_writer *writer = pager->cache->writer;
	uint64_t nr_submitted = writer ? writer->nr_submitted : 0;

	while (writer && writer->nr_finished < nr_submitted)
		kvp_pager_sleep(pager);
}

int kvp_writer_take_failure(struct kvp_pager *pager)
{
	struct kvp_writer *writer = pager->cache->writer;
	int err = writer ? kvp_first_error_raise(&writer->failure) : 0;

	if (err)
		writer->failure.err = 0;
	return err;
}

void kvp_writer_stop(struct kvp_pager *pager)
{
	struct kvp_writer *writer = pager->cache->writer;

	if (!writer)
		return;
	writer->stopping = true;
	pthread_cond_signal(&writer->wanted);
	pthread_mutex_unlock(&pager->lock);
	pthread_join(writer->thread, NULL);
	pthread_mutex_lock(&pager->lock);
	pthread_cond_destroy(&writer->wanted);
	free(writer);
	pager->cache->writer = NULL;
}
