/* attend_report.c - pass on the weights of units whose slots are not their positions. */
#include <stdatomic.h>

#include "pager/attend.h"
#include "pager/policy/observe.h"

/* Weights that are worth a thread: about 10 microseconds. */
#define THREAD_WEIGHTS (1u << 16)

struct job {
	const struct kvp_batch *batch;
	const struct kvp_watched *watched;
	uint32_t nr_watched;
	atomic_uint next;
};

static void add_masses(const struct kvp_batch *batch, const struct kvp_watched *watched)
{
	const struct kvp_attend_item *item = watched->item;
	const struct kvp_table *table = watched->table;
	const struct kvp_attn_unit *unit = watched->unit;
	uint32_t page_tokens = kvp_page_tokens(table), nr_slots = unit->end_page * page_tokens;
	size_t head = table - &item->seq->tables[batch->layer->first_stream];
	size_t nr_pages = kvp_div_up(table->nr_tokens, page_tokens);

	for (uint32_t query = 0; query < unit->nr_queries; query++) {
		const float *weights = kvp_attn_weights(&batch->attn, unit, query);

		for (uint32_t slot = 0; slot < nr_slots; slot++) {
			uint32_t position = table->ledger->positions[slot];
			float mass = 0;

			if (position & KVP_HOLE)
				continue;
			for (size_t row = 0; row < batch->attn.group; row++)
				mass += weights[row * nr_slots + slot];
			if (item->token_mass)
				item->token_mass[head * table->nr_tokens + position] += mass;
			if (item->page_mass)
				item->page_mass[head * nr_pages + position / page_tokens] += mass;
		}
	}
}

static void report_units(void *arg)
{
	struct job *job = arg;
	const struct kvp_batch *batch = job->batch;
	uint32_t index;

	while ((index = atomic_fetch_add(&job->next, 1)) < job->nr_watched) {
		const struct kvp_watched *watched = &job->watched[index];

		if (watched->item->token_mass || watched->item->page_mass)
			add_masses(batch, watched);
		kvp_observe(watched->table, batch->layer - batch->model->layers, &batch->attn,
			    watched->unit);
	}
}

void kvp_batch_report(const struct kvp_batch *batch, const struct kvp_watched *watched,
		      uint32_t nr_watched)
{
	struct job job = { .batch = batch, .watched = watched, .nr_watched = nr_watched };
	uint64_t nr_weights = 0;

	for (uint32_t i = 0; i < nr_watched; i++)
		if (watched[i].unit->keeps_weights)
			nr_weights += (uint64_t)watched[i].unit->nr_queries * batch->attn.group *
				      watched[i].table->nr_slots;
	kvp_execute(&batch->executor, report_units, &job,
		    kvp_min(nr_watched, nr_weights / THREAD_WEIGHTS));
}
