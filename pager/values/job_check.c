/* job_check.c - refuse a malformed batch before any of it is done. */
#include "pager/abi.h"
#include "pager/values/job.h"

#define ALL_FLAGS (KVP_BLOCKS_CHAIN | KVP_BLOCKS_PEEK | KVP_BLOCKS_DIRECT)

static bool is_key(const struct kvp_bytes *key)
{
	return key->data && key->len_bytes && key->len_bytes <= KVP_MAX_KEY_BYTES;
}

static int check_segments(const struct kvp_block_item *item, uint32_t index, uint32_t op)
{
	uint64_t total_bytes = 0;

	if (item->nr_segments && !item->segments)
		return kvp_fail(-EINVAL, "item %u has %u segments, but their array is NULL", index,
				item->nr_segments);
	for (uint32_t i = 0; i < item->nr_segments; i++) {
		const struct kvp_segment *segment = &item->segments[i];

		if (segment->len_bytes && !segment->data)
			return kvp_fail(-EINVAL, "segment %u of item %u has a length but no data",
					i, index);
		if (segment->len_bytes > PTRDIFF_MAX - total_bytes ||
		    segment->len_bytes > UINTPTR_MAX - (uintptr_t)segment->data)
			return kvp_fail(-EINVAL, "the length of segment %u of item %u overflows", i,
					index);
		total_bytes += segment->len_bytes;
	}
	if (op == KVP_BLOCK_PUT && (!total_bytes || total_bytes > KVP_MAX_VALUE_BYTES))
		return kvp_fail(-EINVAL, "item %u has a value of %llu bytes; a value has 1 to %u",
				index, (unsigned long long)total_bytes, KVP_MAX_VALUE_BYTES);
	return 0;
}

static int check_item(const struct kvp_job *job, uint32_t index)
{
	const struct kvp_block_item *item = kvp_job_item(job, index);
	struct kvp_block_item known;
	uint32_t op = job->batch.op;

	if (item->size != job->item_bytes)
		return kvp_fail(-EINVAL, "item %u has the size %u, but the first has %u", index,
				item->size, job->item_bytes);
	if (item->size > sizeof(known) &&
	    kvp_abi_import(&known, sizeof(known), item, "kvp_block_item"))
		return -E2BIG;
	if (item->reserved)
		return kvp_fail(-EINVAL, "the reserved field of item %u is set", index);
	if (!is_key(&item->key))
		return kvp_fail(-EINVAL, "the key of item %u is NULL or not of 1 to %d bytes",
				index, KVP_MAX_KEY_BYTES);
	return op == KVP_BLOCK_GET || op == KVP_BLOCK_PUT ? check_segments(item, index, op) : 0;
}

static int check_header(const struct kvp_block_batch *batch)
{
	bool has_parent = batch->parent.data || batch->parent.len_bytes;

	if (batch->op < KVP_BLOCK_PROBE || batch->op > KVP_BLOCK_DELETE)
		return kvp_fail(-EINVAL, "the batch has the unknown operation %u", batch->op);
	if (batch->flags & ~ALL_FLAGS)
		return kvp_fail(-EINVAL, "the batch's flags %#x include unknown ones",
				batch->flags);
	if (batch->hint > KVP_REUSE_NEVER)
		return kvp_fail(-EINVAL, "the batch has the unknown hint %u", batch->hint);
	if (batch->nr_items > KVP_MAX_BATCH_BLOCKS)
		return kvp_fail(-EINVAL, "%u items are more than a batch's limit of %u",
				batch->nr_items, KVP_MAX_BATCH_BLOCKS);
	if (has_parent && !(batch->flags & KVP_BLOCKS_CHAIN))
		return kvp_fail(-EINVAL, "the batch has a parent, but not KVP_BLOCKS_CHAIN");
	if (has_parent && !is_key(&batch->parent))
		return kvp_fail(-EINVAL, "the batch's parent is NULL or not of 1 to %d bytes",
				KVP_MAX_KEY_BYTES);
	return kvp_abi_require(batch->space, "the batch's namespace");
}

int kvp_job_check(struct kvp_job *job, struct kvp_block_batch *theirs)
{
	struct kvp_block_batch *batch = &job->batch;
	int err;

	*job = (struct kvp_job){ .theirs = theirs };
	err = kvp_abi_import(batch, sizeof(*batch), theirs, "kvp_block_batch");
	if (!err)
		err = check_header(batch);
	if (!err && batch->nr_items)
		err = kvp_abi_check_items(batch->items, sizeof(*batch->items), "kvp_block_item");
	if (err)
		return err;
	job->pager = batch->space->pager;
	job->item_bytes = batch->nr_items ? batch->items->size : 0;
	for (uint32_t i = 0; !err && i < batch->nr_items; i++)
		err = check_item(job, i);
	return err;
}
