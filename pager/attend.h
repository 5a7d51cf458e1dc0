/* attend.h - one call of kvp_attend(), between checking its arguments and running it. */
#ifndef KVP_PAGER_ATTEND_H
#define KVP_PAGER_ATTEND_H

#include "pager/policy/policy.h"
#include "pager/recall/recall.h"
#include "pager/scratch.h"

struct kvp_batch {
	struct kvp_pager *pager;
	const struct kvp_model *model;
	const struct kvp_layer *layer;
	struct kvp_attn attn;
	struct kvp_executor executor;
	const float *sink_logits;
	char *items;
	size_t item_bytes;
	uint32_t nr_items;
	kvp_expand_fn *expand;
	void *expand_context;

	/* For a batch that is a part of another. */
	uint32_t first_item; /* among the caller's */
	uint32_t nr_later; /* tokens after the queries */
	struct kvp_order *order; /* optional: the work goes by it */
};

static inline struct kvp_attend_item *kvp_batch_item(const struct kvp_batch *batch, uint32_t index)
{
	return (struct kvp_attend_item *)(void *)(batch->items + index * batch->item_bytes);
}

static inline uint32_t kvp_batch_item_tokens(const struct kvp_batch *batch,
					     const struct kvp_attend_item *item)
{
	return item->seq->tables[batch->layer->first_stream].nr_tokens;
}

static inline struct kvp_order kvp_item_order(const struct kvp_attend_item *item)
{
	return kvp_seq_order(item->seq, item->queries.memory || item->output.memory);
}

/* The sequence whose tables an item attends through. Masses need every weight, so it is exact. */
static inline struct kvp_seq *kvp_item_source(const struct kvp_attend_item *item)
{
	const struct kvp_recall *recall = item->seq->recall;

	if (recall && item->seq->policy->history.has_lost &&
	    (recall->summary == KVP_SUMMARY_NONE || item->page_mass || item->token_mass))
		return recall->archive;
	return item->seq;
}

static inline uint32_t kvp_batch_lanes(const struct kvp_batch *batch,
				       const struct kvp_attn_unit *unit)
{
	/* The budget cuts such a batch's queries, and must not change the lanes by that. */
	return batch->pager->backend->ops->lanes(&batch->attn, unit,
						 batch->order ? 1 : batch->executor.nr_threads);
}

static inline size_t kvp_batch_state_bytes(const struct kvp_batch *batch,
					   const struct kvp_attn_unit *unit)
{
	return batch->pager->backend->ops->state_bytes(&batch->attn, unit);
}

/* The unit for all queries of an item and its first KV head, or what is wrong with the item. */
int kvp_batch_unit(const struct kvp_batch *batch, const struct kvp_attend_item *item,
		   struct kvp_attn_unit *out);

/* Leaves out the unit's first @nr_queries, and moves it on by @nr_heads query heads. */
void kvp_unit_skip(struct kvp_attn_unit *unit, uint32_t nr_queries, size_t nr_heads);

/* The lowest position that any of its queries sees. */
uint32_t kvp_unit_first_seen(const struct kvp_attn *attn, const struct kvp_attn_unit *unit);

/* Sets the pages of @table that the unit's queries see. */
void kvp_unit_set_pages(const struct kvp_attn *attn, const struct kvp_table *table,
			struct kvp_attn_unit *unit);

/* Gives the units their state, for the work that goes by @order. May sleep. */
int kvp_batch_get_state(const struct kvp_batch *batch, struct kvp_order *order,
			struct kvp_attn_unit *const *units, uint32_t nr_units,
			struct kvp_scratch *out);

/* Queues the writing of the units' results. Drops the lock meanwhile. */
int kvp_batch_finish(const struct kvp_batch *batch, struct kvp_order *order,
		     const struct kvp_attn_unit *units, uint32_t nr_units);

/* Runs checked items whose turns are held, and sets their statuses. May sleep. */
int kvp_batch_run(const struct kvp_batch *batch);

#endif
