/* loan.c - read values where they lie in RAM. */
#include "pager/values/loan.h"

#include "pager/cache/keys.h"
#include "pager/values/value.h"

struct terms {
	uint64_t max_bytes; /* nothing more is lent once these are */
	uint64_t room_bytes; /* nothing is lent that would pass these */
	bool only_hits;
};

/* Returns false if the item is left for a slower tier, or for more room. */
static bool lend(const struct kvp_block_batch *batch, struct kvp_block_item *item,
		 const struct kvp_key *key, const struct terms *terms, struct kvp_value **loan)
{
	struct kvp_pager *pager = batch->space->pager;
	struct kvp_store *store = pager->cache->store;
	struct kvp_value *value = *loan = kvp_value_find(pager, key);

	if (!value) {
		if (terms->only_hits)
			return false;
		item->value_bytes = store ? kvp_store_probe(store, key, NULL) : 0;
		item->status = item->value_bytes ? -EAGAIN : -ENOENT;
		pager->stats.blocks_missed += !item->value_bytes;
		return !item->value_bytes;
	}
	item->value_bytes = value->len_bytes;
	item->status = value->len_bytes > terms->room_bytes ? -ERANGE : 0;
	if (item->status)
		return false;
	kvp_entry_get(pager, &value->entry);
	if (!(batch->flags & (KVP_BLOCKS_CHAIN | KVP_BLOCKS_PEEK)))
		kvp_values_note_request(pager, key, (enum kvp_hint)batch->hint);
	pager->stats.blocks_hit_memory++;
	return true;
}

static uint32_t take(struct kvp_block_batch *batch, struct terms terms, struct kvp_value **loans)
{
	struct kvp_pager *pager = batch->space->pager;
	uint32_t nr_keys = kvp_min(batch->nr_items, KVP_MAX_LOANS), count = 0;
	struct kvp_key keys[KVP_MAX_LOANS];

	for (uint32_t i = 0; i < nr_keys; i++)
		keys[i] = kvp_key_of_value(&batch->space->node.key, &batch->items[i].key);
	pthread_mutex_lock(&pager->lock);
	kvp_values_prefetch(pager, keys, nr_keys);
	for (; count < nr_keys && terms.max_bytes &&
	       lend(batch, &batch->items[count], &keys[count], &terms, &loans[count]);
	     count++) {
		terms.max_bytes = kvp_excess(terms.max_bytes, batch->items[count].value_bytes);
		terms.room_bytes -= batch->items[count].value_bytes;
	}
	pthread_mutex_unlock(&pager->lock);
	return count;
}

uint32_t kvp_loans_take(struct kvp_block_batch *batch, uint64_t max_bytes, bool only_hits,
			struct kvp_value **loans)
{
	return take(batch, (struct terms){ max_bytes, UINT64_MAX, only_hits }, loans);
}

uint32_t kvp_loans_take_within(struct kvp_block_batch *batch, uint64_t room_bytes,
			       struct kvp_value **loans)
{
	return take(batch, (struct terms){ UINT64_MAX, room_bytes, false }, loans);
}

void kvp_loans_return(struct kvp_pager *pager, struct kvp_value *const *loans, uint32_t nr_loans)
{
	pthread_mutex_lock(&pager->lock);
	for (uint32_t i = 0; i < nr_loans; i++)
		if (loans[i])
			kvp_value_put(pager, loans[i]);
	kvp_pager_leave(pager);
}

uint32_t kvp_loan_parts(struct kvp_value *loan, uint64_t offset_bytes, struct iovec *parts,
			uint32_t max_parts)
{
	uint64_t left_bytes = kvp_excess(loan->len_bytes, offset_bytes);
	uint32_t count = 0;

	if (!left_bytes || !max_parts)
		return 0;
	if (kvp_value_is_short(loan->len_bytes)) {
		*parts = (struct iovec){ (char *)loan + KVP_VALUE_HEADER_BYTES + offset_bytes,
					 left_bytes };
		return 1;
	}
	kvp_list_for_each_item(extent, &loan->extents, struct kvp_extent, link) {
		uint64_t len_bytes =
			kvp_min(left_bytes, kvp_excess(kvp_extent_bytes(extent), offset_bytes));

		if (len_bytes)
			parts[count++] =
				(struct iovec){ (char *)kvp_extent_data(extent) + offset_bytes,
						len_bytes };
		offset_bytes = kvp_excess(offset_bytes, kvp_extent_bytes(extent));
		left_bytes -= len_bytes;
		if (count == max_parts)
			break;
	}
	return count;
}

void kvp_loan_copy_tail(struct kvp_value *loan, void *tail, uint32_t len_bytes)
{
	struct iovec part;

	for (char *to = tail; kvp_loan_parts(loan, loan->len_bytes - len_bytes, &part, 1);
	     to += part.iov_len, len_bytes -= part.iov_len)
		memcpy(to, part.iov_base, part.iov_len);
}
