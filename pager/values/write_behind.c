/* write_behind.c - write values from RAM to the store. */
#include "pager/values/write_behind.h"

#include "pager/cache/storage.h"
#include "pager/values/value_room.h"

struct kvp_write_behind {
	struct kvp_record record;
	struct kvp_store_req req;
	struct kvp_pager *pager;
	struct kvp_value *value; /* NULL for a delete */
	struct iovec single;
};

struct kvp_write_behind *kvp_write_behind_create(struct kvp_pager *pager)
{
	struct kvp_record *record = kvp_values_borrow(pager, sizeof(struct kvp_write_behind));

	return record ? container_of(record, struct kvp_write_behind, record) : NULL;
}

void kvp_write_behind_free(struct kvp_pager *pager, struct kvp_write_behind *write)
{
	if (write)
		kvp_values_repay(pager, &write->record, sizeof(*write));
}

static void write_done(struct kvp_store_req *req, int err)
{
	struct kvp_write_behind *write = container_of(req, struct kvp_write_behind, req);
	struct kvp_pager *pager = write->pager;

	if (err)
		kvp_error_set("a value did not reach the store: %s", kvp_error_message());
	pthread_mutex_lock(&pager->lock);
	kvp_first_error_note(&kvp_values_of(pager)->failure, err);
	if (write->value) {
		pager->stats.blocks_declined += err != 0;
		kvp_value_detach(req, &write->single);
		write->value->writing = false;
		kvp_value_put(pager, write->value);
	}
	kvp_write_behind_free(pager, write);
	pager->cache->nr_writing--;
	kvp_values_of(pager)->nr_writes--;
	kvp_storage_put(pager);
	kvp_pager_leave(pager);
}

void kvp_write_behind_start(struct kvp_write_behind *write, struct kvp_job *job,
			    struct kvp_value *value)
{
	struct kvp_pager *pager = job->pager;

	write->req = (struct kvp_store_req){ .op = KVP_STORE_PUT,
					     .flags = job->batch.flags & KVP_BLOCKS_CHAIN ?
							      KVP_STORE_IMMUTABLE :
							      0,
					     .space = job->batch.space->id,
					     .key = value->entry.node.key,
					     .stamp = value->entry.rank.stamp,
					     .done = write_done };
	write->pager = pager;
	if (job->batch.hint != KVP_REUSE_NEVER &&
	    kvp_value_attach(value, &write->req, &write->single)) {
		write->value = value;
		value->writing = true;
		kvp_entry_get(pager, &value->entry);
	} else {
		write->value = NULL;
		write->req.op = KVP_STORE_DELETE;
		write->req.flags = write->req.nr_segments = 0;
	}
	pager->cache->nr_writing++;
	kvp_values_of(pager)->nr_writes++;
	kvp_storage_hold(pager);
	kvp_store_submit(job->store, &write->req);
}
