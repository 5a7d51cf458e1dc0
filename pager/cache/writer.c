/* writer.c - write published blocks to the store. */
#include "pager/cache/writer.h"

#include <stdlib.h>

#include "pager/cache/column.h"
#include "pager/cache/relay.h"
#include "pager/cache/share.h"
#include "pager/cache/storage.h"

/* Reads come first, so few writes are ever in flight. */
#define NR_SLOTS 4

struct job {
	struct kvp_list link;
	struct kvp_seq *carrier;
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

#define JOB_BYTES kvp_metadata_cost(sizeof(struct job))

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

	kvp_error_set("a published prefix did not reach the store: %s", kvp_error_message());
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
	if (!err)
		return;
	kvp_error_set("a block of %s was refused: %s", kvp_size_format(slot->buffer.iov_len).text,
		      kvp_strerror(err));
	decline(writer, 1, err);
}

static int write_block(struct kvp_writer *writer, struct kvp_seq *carrier, uint32_t index)
{
	struct kvp_relay_slot *slot = &writer->relay->slots[index % writer->relay->nr_slots];
	const struct kvp_lineage *lineage = carrier->lineage;
	const struct kvp_block *block = lineage->links[index].block;
	int err;

	if (!block || !kvp_lineage_is_current(lineage) ||
	    kvp_store_probe(writer->pager->cache->store, &block->entry.node.key, NULL))
		return 0;
	reap(writer, slot);
	kvp_cache_maintain(writer->pager);
	err = kvp_column_pack(carrier, index, slot->buffer.iov_base);
	/* C4: an invalidation that came meanwhile has reached the store already. */
	if (!err && kvp_lineage_is_current(lineage))
		kvp_relay_submit(slot, KVP_STORE_PUT, lineage->space, &block->entry.node.key,
				 block->entry.rank.stamp);
	return err;
}

static void write_carrier(struct kvp_writer *writer, struct kvp_seq *carrier)
{
	uint64_t block_bytes = kvp_packed_bytes(carrier->model);
	uint32_t nr_blocks = carrier->lineage->nr_links;
	uint32_t nr_slots = kvp_min(nr_blocks, NR_SLOTS);
	int err = 0;

	if (writer->relay && (writer->relay->slots->buffer.iov_len != block_bytes ||
			      writer->relay->nr_slots < nr_slots)) {
		kvp_relay_put(writer->relay);
		writer->relay = NULL;
	}
	if (!writer->relay)
		err = kvp_relay_create(writer->pager, block_bytes, nr_slots, &writer->relay);
	if (err) {
		decline(writer, nr_blocks, err);
		return;
	}
	for (uint32_t i = 0; !err && i < nr_blocks; i++)
		if ((err = write_block(writer, carrier, i)))
			decline(writer, nr_blocks - i, err);
	for (uint32_t i = 0; i < writer->relay->nr_slots; i++)
		reap(writer, &writer->relay->slots[i]);
}

static void finish_job(struct kvp_writer *writer, struct job *job)
{
	struct kvp_pager *pager = writer->pager;

	kvp_list_remove(&job->link);
	mark_blocks(job->carrier, false);
	kvp_seq_destroy(job->carrier);
	free(job);
	kvp_cache_uncharge(pager, JOB_BYTES);
	if (kvp_list_empty(&writer->jobs)) {
		kvp_relay_put(writer->relay);
		writer->relay = NULL;
	}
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
		write_carrier(writer, job->carrier);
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

int kvp_writer_submit(struct kvp_seq *carrier)
{
	struct kvp_pager *pager = carrier->pager;
	struct kvp_cache *cache = pager->cache;
	struct job *job = calloc(1, sizeof(*job));
	int err = job ? 0 : kvp_system_refused(sizeof(*job));

	if (!err && !cache->writer)
		err = start(pager);
	if (!err)
		err = kvp_cache_charge(pager, JOB_BYTES);
	if (err || !job || !cache->writer) {
		pager->stats.blocks_declined += carrier->lineage->nr_links;
		kvp_seq_destroy(carrier);
		free(job);
		return err;
	}
	job->carrier = carrier;
	/* Only now: others leave such blocks to this job, and their flush must wait for it. */
	mark_blocks(carrier, true);
	kvp_storage_hold(pager);
	cache->nr_writing++;
	cache->writer->nr_submitted++;
	kvp_list_add_tail(&cache->writer->jobs, &job->link);
	pthread_cond_signal(&cache->writer->wanted);
	return 0;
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
