/* pass.c - set a round's units up for recall, choose their pages, and merge the results. */
#include "pager/recall/pass.h"

#include <math.h>
#include <stdatomic.h>

#include "pager/carving.h"
#include "pager/courier.h"

/* The mean is only near what was skipped, which does best with less than its whole weight. */
#define STAND_IN_SHARE 0.6f

static uint64_t floats_bytes(uint64_t nr_floats)
{
	return kvp_round_up(nr_floats * sizeof(float), 64);
}

static uint64_t partial_bytes(const struct kvp_attn *attn, const struct kvp_attn_unit *unit)
{
	size_t nr_rows = kvp_unit_rows(attn, unit);

	return floats_bytes(nr_rows * attn->layout.value_dim) + floats_bytes(nr_rows);
}

static uint64_t queries_bytes(const struct kvp_attn *attn, const struct kvp_attn_unit *unit)
{
	return unit->queries.on_device ? kvp_rows_bytes(unit->queries, unit->nr_queries,
							attn->group, attn->layout.key_dim) :
					 0;
}

static uint64_t piece_pages(const struct kvp_table *hot)
{
	return kvp_min(kvp_round_up(kvp_archive_table(hot)->nr_pages, 4), KVP_PIECE_PAGES);
}

uint64_t kvp_recalling_bytes(const struct kvp_attn *attn, const struct kvp_table *hot,
			     const struct kvp_attn_unit *unit)
{
	uint64_t entry_bytes = sizeof(struct kvp_page_ref) + sizeof(struct kvp_page_extra) +
			       attn->layout.page_tokens * sizeof(uint32_t);

	return kvp_round_up(sizeof(struct kvp_recalling), 64) + queries_bytes(attn, unit) +
	       2 * partial_bytes(attn, unit) + kvp_choice_bytes(attn, hot, unit) +
	       piece_pages(hot) * entry_bytes;
}

/* Has @unit write to a partial result, which it returns. */
static struct kvp_recall_part redirect(const struct kvp_attn *attn, struct kvp_attn_unit *unit,
				       struct kvp_carving *room)
{
	uint32_t dim = attn->layout.value_dim;
	size_t nr_rows = kvp_unit_rows(attn, unit);
	struct kvp_recall_part part = { .output = kvp_carve_packed(room,
								   floats_bytes(nr_rows * dim)) };

	part.log_sum_exp = kvp_carve_packed(room, floats_bytes(nr_rows));
	unit->output = (struct kvp_rows){ part.output, (int64_t)attn->group * dim, dim,
					  KVP_FORMAT_F32, false };
	unit->log_sum_exp = part.log_sum_exp;
	unit->log_sum_exp_pitch = attn->group;
	return part;
}

static void place(const struct kvp_batch *batch, struct kvp_recalling *own,
		  struct kvp_carving *room)
{
	const struct kvp_attn *attn = &batch->attn;
	uint64_t nr_entries = piece_pages(own->hot);

	own->unit = *own->hot_unit;
	own->unit.sink_logits = NULL;
	own->unit.keeps_weights = false;
	own->unit.end_slot = 0;
	kvp_unit_set_pages(attn, kvp_archive_table(own->hot), &own->unit);
	own->hot_part = redirect(attn, own->hot_unit, room);
	own->chosen_part = redirect(attn, &own->unit, room);
	own->choice = (struct kvp_choice){
		.attn = attn,
		.unit = &own->unit,
		.hot = own->hot,
		.layer = batch->layer - batch->model->layers,
		.hot_sums = own->hot_part.log_sum_exp,
	};
	kvp_choice_place(&own->choice,
			 kvp_carve_packed(room, kvp_choice_bytes(attn, own->hot, &own->unit)));
	own->refs = kvp_carve_packed(room, nr_entries * sizeof(*own->refs));
	own->extras = kvp_carve_packed(room, nr_entries * sizeof(*own->extras));
	own->positions =
		kvp_carve_packed(room, nr_entries * attn->layout.page_tokens * sizeof(uint32_t));
}

/* From a device, by way of a loan, to @to. */
static int fetch_queries(struct kvp_recall_pass *pass, struct kvp_order *order, char *to,
			 uint64_t len_bytes)
{
	const struct kvp_attn *attn = &pass->batch->attn;
	struct kvp_pager *pager = pass->batch->pager;
	struct kvp_courier courier;
	char *loan, *at;
	int err = kvp_dma_borrow(pager, len_bytes, (void **)&loan);

	if (err)
		return err;
	pthread_mutex_unlock(&pager->lock);
	kvp_courier_init(&courier, pager, *order);
	at = loan;
	kvp_for_each_recalling(own, pass) {
		struct kvp_rows *queries = &own->unit.queries;

		if (!queries->on_device)
			continue;
		at = kvp_courier_fetch(&courier, at, queries, own->unit.nr_queries, attn->group,
				       attn->layout.key_dim);
		queries->data = to + ((char *)queries->data - loan);
		own->hot_unit->queries = *queries;
	}
	if (!kvp_courier_flush(&courier, true))
		memcpy(to, loan, len_bytes);
	*order = courier.order;
	pthread_mutex_lock(&pager->lock);
	kvp_dma_return(pager, loan);
	return courier.err;
}

int kvp_recall_pass_open(struct kvp_recall_pass *pass, const struct kvp_batch *batch,
			 struct kvp_scan *scan, struct kvp_attn_unit *units)
{
	uint64_t len_bytes = 0, fetched_bytes = 0;
	struct kvp_carving room;
	int err;

	*pass = (struct kvp_recall_pass){ .batch = batch };
	for (uint32_t i = 0; i < scan->nr_ranges; i++)
		if (kvp_table_recalls(scan->ranges[i].table))
			len_bytes +=
				kvp_recalling_bytes(&batch->attn, scan->ranges[i].table, &units[i]);
	err = len_bytes ? kvp_scratch_overdraw(batch->pager, len_bytes, &pass->scratch) : 0;
	if (err || !len_bytes)
		return err;
	pass->units = pass->scratch.data;
	for (uint32_t i = 0; i < scan->nr_ranges; i++)
		if (kvp_table_recalls(scan->ranges[i].table))
			pass->units[pass->nr_units++] =
				(struct kvp_recalling){ scan->ranges[i].table, &units[i],
							&scan->errors[i], .given = units[i] };
	room = (struct kvp_carving){ pass->scratch.data,
				     kvp_round_up(pass->nr_units * sizeof(*pass->units), 64) };
	kvp_for_each_recalling(own, pass) {
		place(batch, own, &room);
		fetched_bytes += queries_bytes(&batch->attn, &own->given);
	}
	return fetched_bytes ?
		       fetch_queries(pass, &scan->order, kvp_carve_packed(&room, fetched_bytes),
				     fetched_bytes) :
		       0;
}

struct job {
	struct kvp_recall_pass *pass;
	atomic_uint next;
};

static void choose_for_units(void *arg)
{
	struct job *job = arg;
	uint32_t index;

	while ((index = atomic_fetch_add(&job->next, 1)) < job->pass->nr_units)
		if (!*job->pass->units[index].err)
			kvp_choose_pages(&job->pass->units[index].choice);
}

/* Called without the lock. A token's estimate costs a row about as much as 8 multiply-adds. */
static void choose(struct kvp_recall_pass *pass)
{
	struct job job = { .pass = pass };
	uint64_t work = 0;

	kvp_for_each_recalling(own, pass)
		work += 8 * kvp_unit_rows(&pass->batch->attn, &own->unit) * own->hot->nr_tokens;
	kvp_execute(&pass->batch->executor, choose_for_units, &job,
		    kvp_min(pass->nr_units, work / KVP_THREAD_WORK));
}

/* Adds tokens whose log-sum-exp is @sum, and whose output is @other, to a row of @part. */
static void add_part(struct kvp_recall_part part, size_t row, size_t dim, const float *other,
		     float sum)
{
	float own_sum = part.log_sum_exp[row], top = own_sum > sum ? own_sum : sum;
	float own_weight = expf(own_sum - top), weight = expf(sum - top);
	float total = own_weight + weight, *output = part.output + row * dim;

	if (sum == -INFINITY)
		return;
	own_weight /= total;
	weight /= total;
	for (size_t c = 0; c < dim; c++)
		output[c] = own_weight * output[c] + weight * other[c];
	part.log_sum_exp[row] = top + logf(total);
}

/*
 * Into the hot part. The head's mean value stands in for what was skipped. If what was read
 * weighs less than was expected, the rest is taken to fall as short.
 */
static void merge(const struct kvp_attn *attn, struct kvp_recalling *own)
{
	const size_t dim = attn->layout.value_dim;
	const float *sums = own->hot_part.log_sum_exp;

	for (size_t row = 0; row < kvp_unit_rows(attn, &own->unit); row++) {
		struct kvp_expectation expected = own->choice.expected[row];
		float hot_sum = sums[row], skipped;

		if (own->choice.nr_pages)
			add_part(own->hot_part, row, dim, own->chosen_part.output + row * dim,
				 own->chosen_part.log_sum_exp[row]);
		if (!expected.skipped || !isfinite(hot_sum))
			continue;
		skipped = expected.skipped / fmaxf(expf(sums[row] - hot_sum), 1 + expected.chosen);
		own->skipped_mass += skipped / (1 + skipped);
		if (own->choice.may_stand_in)
			add_part(own->hot_part, row, dim, kvp_digest_of(own->hot)->mean_value,
				 sums[row] + logf(STAND_IN_SHARE * skipped));
	}
}

/* Converts floats into the caller's memory or, for a device's, by way of @loan. */
static void deliver(struct kvp_courier *courier, struct kvp_carving *loan, struct kvp_rows to,
		    const float *from, size_t nr_elements)
{
	size_t len_bytes = nr_elements * kvp_format_bytes(to.format);
	void *staged = to.on_device ? kvp_carve_packed(loan, kvp_round_up(len_bytes, 4)) : to.data;

	kvp_convert(staged, to.format, from, KVP_FORMAT_F32, nr_elements);
	if (to.on_device)
		kvp_courier_copy(courier, to.data, staged, len_bytes);
}

static void deliver_unit(const struct kvp_attn *attn, const struct kvp_recalling *own,
			 struct kvp_courier *courier, struct kvp_carving *loan)
{
	const struct kvp_attn_unit *given = &own->given;
	const size_t dim = attn->layout.value_dim, group = attn->group;
	const size_t nr_together = given->output.head_stride == (int64_t)dim ? group : 1;
	const struct kvp_rows sums = { given->log_sum_exp, given->log_sum_exp_pitch, 0,
				       KVP_FORMAT_F32, given->output.on_device };

	for (uint32_t query = 0; query < given->nr_queries; query++) {
		for (uint32_t row = 0; row < group; row += nr_together)
			deliver(courier, loan, kvp_rows_at(given->output, query, row),
				own->hot_part.output + (query * group + row) * dim,
				nr_together * dim);
		if (sums.data)
			deliver(courier, loan, kvp_rows_at(sums, query, 0),
				own->hot_part.log_sum_exp + query * group, group);
	}
}

static int write_outputs(struct kvp_recall_pass *pass, struct kvp_order *order)
{
	const struct kvp_attn *attn = &pass->batch->attn;
	struct kvp_pager *pager = pass->batch->pager;
	struct kvp_courier courier;
	uint64_t len_bytes = 0;
	struct kvp_carving loan = { 0 };
	int err;

	kvp_for_each_recalling(own, pass)
		len_bytes += own->given.output.on_device ? partial_bytes(attn, &own->given) : 0;
	err = len_bytes ? kvp_dma_borrow(pager, len_bytes, (void **)&loan.base) : 0;
	if (err)
		return err;
	pthread_mutex_unlock(&pager->lock);
	kvp_courier_init(&courier, pager, *order);
	kvp_for_each_recalling(own, pass) {
		if (*own->err)
			continue;
		merge(attn, own);
		deliver_unit(attn, own, &courier, &loan);
	}
	kvp_courier_flush(&courier, loan.base);
	*order = courier.order;
	pthread_mutex_lock(&pager->lock);
	if (loan.base)
		kvp_dma_return(pager, loan.base);
	return courier.err;
}

int kvp_recall_pass_run(struct kvp_recall_pass *pass, struct kvp_order *order)
{
	struct kvp_pager *pager = pass->batch->pager;
	int fetch_err, err;

	if (!pass->nr_units)
		return 0;
	pthread_mutex_unlock(&pager->lock);
	choose(pass);
	pthread_mutex_lock(&pager->lock);
	fetch_err = kvp_recall_fetch(pass, order);
	err = write_outputs(pass, order);
	kvp_for_each_recalling(own, pass) {
		pager->stats.recall_skipped_ppm += llround(own->skipped_mass * 1e6);
		*own->err = *own->err ? *own->err : err;
	}
	return err ? err : fetch_err;
}

void kvp_recall_pass_close(struct kvp_recall_pass *pass)
{
	if (pass->scratch.data)
		kvp_scratch_put(pass->batch->pager, &pass->scratch);
}
