/* attend_report.c - pass on the weights of a round's units whose slots are not their positions. */
#include "pager/attend_report.h"

#include <stdatomic.h>

#include "pager/policy/policy.h"

/* Weights that are worth a thread: about 10 microseconds. */
#define THREAD_WEIGHTS (1u << 16)

enum {
	BY_PAGE,
	BY_TOKEN,
	NR_MASSES
};

#define for_each_watched(watched, report) \
	for (struct kvp_watched * (watched) = (report)->watched; \
	     (watched) < (report)->watched + (report)->nr_watched; (watched)++)

void kvp_report_start(struct kvp_report *report, const struct kvp_batch *batch)
{
	report->batch = batch;
	report->loan = NULL;
	report->nr_watched = 0;
}

static struct kvp_mass mass_of(float *masses, size_t head, size_t nr_columns, bool on_device)
{
	float *given = masses ? masses + head * nr_columns : NULL;

	return (struct kvp_mass){ given, on_device ? NULL : given, nr_columns * sizeof(float) };
}

void kvp_report_watch(struct kvp_report *report, const struct kvp_attend_item *item,
		      struct kvp_table *table, struct kvp_attn_unit *unit, const int *err)
{
	const struct kvp_batch *batch = report->batch;
	struct kvp_watched *watched = &report->watched[report->nr_watched];
	size_t head = table - &item->seq->tables[batch->layer->first_stream];
	bool on_device = unit->output.on_device, has_masses = item->page_mass || item->token_mass;

	*watched = (struct kvp_watched){
		.unit = unit,
		.err = err,
		.keeps_weights = unit->keeps_weights,
		.by_mail = on_device && !has_masses && kvp_policy_learns_by_mail(item->seq),
		.lesson = kvp_lesson_of(table, batch->layer - batch->model->layers, &batch->attn,
					unit),
		.masses = { mass_of(item->page_mass, head,
				    kvp_div_up(table->nr_tokens, kvp_page_tokens(table)),
				    on_device),
			    mass_of(item->token_mass, head, table->nr_tokens, on_device) },
	};
	report->nr_watched += has_masses || !kvp_lesson_is_empty(&watched->lesson);
}

static uint64_t weights_bytes(const struct kvp_watched *watched)
{
	return watched->keeps_weights ? kvp_lesson_weights(&watched->lesson) * sizeof(float) : 0;
}

static uint64_t copy_bytes(const struct kvp_mass *mass)
{
	return mass->given && mass->given != mass->sums ? kvp_round_up(mass->len_bytes, 64) : 0;
}

static uint64_t loan_bytes(const struct kvp_watched *watched)
{
	if (watched->by_mail)
		return 0;
	return weights_bytes(watched) + kvp_lesson_rows_bytes(&watched->lesson) +
	       copy_bytes(&watched->masses[BY_PAGE]) + copy_bytes(&watched->masses[BY_TOKEN]);
}

/* Returns the end of its part. */
static char *share_loan(struct kvp_watched *watched, char *at)
{
	watched->unit->weights = watched->keeps_weights ? (void *)at : NULL;
	watched->rows = at + weights_bytes(watched);
	at = watched->rows + kvp_lesson_rows_bytes(&watched->lesson);
	for (struct kvp_mass *mass = watched->masses; mass < watched->masses + NR_MASSES; mass++) {
		if (copy_bytes(mass))
			mass->sums = (void *)at;
		at += copy_bytes(mass);
	}
	return at;
}

int kvp_report_prepare(struct kvp_report *report)
{
	struct kvp_pager *pager = report->batch->pager;
	uint64_t len_bytes = 0;
	char *at;
	int err = 0;

	if (pager->backend->host_memory)
		return 0;
	for_each_watched(watched, report) {
		len_bytes += loan_bytes(watched);
		if (watched->by_mail) {
			watched->letter = kvp_lesson_address(&watched->lesson);
			watched->unit->weights = watched->lesson.weights;
			watched->unit->keeps_weights = watched->lesson.weights;
		} else if (!err) {
			/* It is older. */
			err = kvp_mail_read(watched->lesson.table->seq, true);
		}
	}
	if (!err && len_bytes)
		err = kvp_dma_borrow(pager, len_bytes, &report->loan);
	at = report->loan;
	for_each_watched(watched, report)
		if (at && !watched->by_mail)
			at = share_loan(watched, at);
	return err;
}

void kvp_report_locate(struct kvp_report *report)
{
	for_each_watched(watched, report)
		if (watched->unit->keeps_weights)
			watched->lesson.weights =
				kvp_attn_weights(&report->batch->attn, watched->unit, 0);
}

static void add_masses(const struct kvp_watched *watched)
{
	const struct kvp_lesson *lesson = &watched->lesson;
	float *by_page = watched->masses[BY_PAGE].sums, *by_token = watched->masses[BY_TOKEN].sums;
	uint32_t page_tokens = kvp_page_tokens(lesson->table), nr_slots = lesson->nr_slots;
	const float *weights = lesson->weights;

	for (uint32_t query = lesson->position; query < lesson->end; query++) {
		for (uint32_t slot = 0; slot < nr_slots; slot++) {
			uint32_t position = lesson->table->ledger->positions[slot];
			float mass = 0;

			if (position & KVP_HOLE)
				continue;
			for (size_t row = 0; row < lesson->group; row++)
				mass += weights[row * nr_slots + slot];
			if (by_token)
				by_token[position] += mass;
			if (by_page)
				by_page[position / page_tokens] += mass;
		}
		weights += (size_t)lesson->group * nr_slots;
	}
}

static bool is_at_hand(const struct kvp_watched *watched)
{
	return !watched->by_mail && !*watched->err;
}

struct job {
	const struct kvp_report *report;
	atomic_uint next;
};

static void report_units(void *arg)
{
	struct job *job = arg;
	uint32_t index;

	while ((index = atomic_fetch_add(&job->next, 1)) < job->report->nr_watched) {
		const struct kvp_watched *watched = &job->report->watched[index];

		if (!is_at_hand(watched))
			continue;
		if (watched->masses[BY_PAGE].given || watched->masses[BY_TOKEN].given)
			add_masses(watched);
		kvp_observe(&watched->lesson);
		kvp_lesson_count(&watched->lesson);
	}
}

static void report_at_hand(struct kvp_report *report)
{
	struct job job = { .report = report };
	uint64_t nr_weights = 0;

	for_each_watched(watched, report)
		if (is_at_hand(watched))
			nr_weights += weights_bytes(watched) / sizeof(float);
	kvp_execute(&report->batch->executor, report_units, &job,
		    kvp_min(report->nr_watched, nr_weights / THREAD_WEIGHTS));
}

/* Earlier rounds may have added to a device's masses, so they go both ways. */
static void carry_masses(struct kvp_report *report, struct kvp_courier *courier, bool back)
{
	for_each_watched(watched, report) {
		for (int i = 0; is_at_hand(watched) && i < NR_MASSES; i++) {
			const struct kvp_mass *mass = &watched->masses[i];

			if (copy_bytes(mass))
				kvp_courier_copy(courier, back ? mass->given : mass->sums,
						 back ? mass->sums : mass->given, mass->len_bytes);
		}
	}
}

/* Called without the lock. */
static void report_from_device(struct kvp_report *report, struct kvp_courier *courier)
{
	for_each_watched(watched, report) {
		if (is_at_hand(watched)) {
			kvp_lesson_fetch(&watched->lesson, watched->rows, courier);
		} else if (watched->letter && !*watched->err) {
			kvp_lesson_send(watched->letter, courier);
			watched->letter = NULL;
		}
	}
	carry_masses(report, courier, false);
	if (kvp_courier_flush(courier, report->loan) || !report->loan)
		return;
	report_at_hand(report);
	carry_masses(report, courier, true);
	kvp_courier_flush(courier, true);
}

int kvp_report_end(struct kvp_report *report, struct kvp_order *order, int err)
{
	struct kvp_pager *pager = report->batch->pager;
	struct kvp_courier courier;

	if (!report->nr_watched)
		return err;
	kvp_courier_init(&courier, pager, *order);
	courier.err = err;
	pthread_mutex_unlock(&pager->lock);
	if (err)
		kvp_courier_flush(&courier, report->loan);
	else if (pager->backend->host_memory)
		report_at_hand(report);
	else
		report_from_device(report, &courier);
	pthread_mutex_lock(&pager->lock);
	*order = courier.order;
	kvp_courier_post(&courier);
	for_each_watched(watched, report)
		if (watched->letter)
			kvp_lesson_discard(watched->letter, order->fence);
	if (report->loan)
		kvp_dma_return(pager, report->loan);
	return courier.err;
}
