/* observe.c - show a policy what attention pays to its tokens. */
#include "pager/policy/observe.h"

#include <math.h>

#include "pager/abi.h"
#include "pager/policy/parts.h"

/* The queries' power is taken from a step's last ones, and then from one in a few. */
#define POWER_QUERIES 64
#define POWER_INTERVAL 8
#define POWER_HORIZON 256

static bool is_thinned(const struct kvp_seq *seq)
{
	const struct kvp_scorer_ops *scorer = seq->policy->spec.scorer;

	return scorer && seq->step_tokens < scorer->interval;
}

static uint32_t first_scored(const struct kvp_seq *seq, uint32_t layer)
{
	const struct kvp_scorer_ops *scorer = seq->policy->spec.scorer;
	uint32_t start = seq->nr_tokens, end = kvp_step_end(seq);
	/* Layers take turns, so that every step has about as much mail. */
	uint32_t phase = kvp_policy_learns_by_mail(seq) ? layer : 0;

	if (!scorer || !seq->step_tokens)
		return KVP_NO_TOKEN;
	if (is_thinned(seq))
		return (start + phase) / scorer->interval == (end + phase) / scorer->interval ?
			       KVP_NO_TOKEN :
			       end - 1;
	return kvp_max(scorer->first_observed ? scorer->first_observed(seq) : 0, start);
}

uint32_t kvp_observe_first(const struct kvp_table *table, uint32_t layer)
{
	const struct kvp_ledger *ledger = table->ledger;

	/* An engine that asks twice does not vote twice. */
	return kvp_max(first_scored(table->seq, layer),
		       ledger->observed_layer == layer ? ledger->observed_end : 0);
}

static uint32_t observed_queries(const struct kvp_seq *seq)
{
	uint32_t nr_queries = kvp_excess(kvp_step_end(seq), first_scored(seq, 0));

	if (kvp_seq_mail(seq) && is_thinned(seq))
		nr_queries = 1;
	if (seq->tables->ledger->query_power)
		nr_queries = kvp_max(nr_queries, kvp_min(seq->step_tokens, POWER_QUERIES));
	return nr_queries;
}

uint32_t kvp_observe_prompt(struct kvp_seq *seq, uint32_t nr_tokens)
{
	uint32_t nr_queries;

	seq->policy->history.expected_end = nr_tokens;
	seq->step_tokens = nr_tokens;
	kvp_policy_begin(seq);
	nr_queries = observed_queries(seq);
	seq->step_tokens = 0;
	return nr_queries;
}

int kvp_step_observed_queries(struct kvp_seq *seq, uint32_t *nr_queries)
{
	int err = kvp_abi_require(nr_queries, "nr_queries");

	if (!err)
		err = kvp_seq_enter(seq);
	if (err)
		return err;
	if (!seq->step_tokens)
		return kvp_seq_leave(seq, kvp_fail(-EINVAL, "no step is open"));
	*nr_queries = seq->policy ? observed_queries(seq) : 0;
	return kvp_seq_leave(seq, 0);
}

static void note_power(const struct kvp_lesson *lesson, struct kvp_rows query)
{
	struct kvp_ledger *ledger = lesson->table->ledger;
	float row[KVP_LAYOUT_MAX_DIM], power[KVP_LAYOUT_MAX_DIM] = { 0 };
	float gain = lesson->scale * lesson->scale / (float)lesson->group, total = 0, rate;
	uint32_t dim = ledger->layer->layout.key_dim;

	for (uint32_t head = 0; head < lesson->group; head++) {
		kvp_convert(row, KVP_FORMAT_F32, kvp_rows_at(query, 0, head).data, query.format,
			    dim);
		for (uint32_t c = 0; c < dim; c++)
			power[c] += gain * row[c] * row[c];
	}
	for (uint32_t c = 0; c < dim; c++)
		total += power[c];
	if (!isfinite(total))
		return;
	ledger->nr_power_samples = kvp_min(ledger->nr_power_samples + 1, POWER_HORIZON);
	rate = 1 / (float)ledger->nr_power_samples;
	for (uint32_t c = 0; c < dim; c++)
		ledger->query_power[c] = ledger->query_power[c] * (1 - rate) + rate * power[c];
}

static bool wants_power(const struct kvp_ledger *ledger, uint32_t position)
{
	return ledger->nr_power_samples < POWER_QUERIES || position % POWER_INTERVAL == 0;
}

/* Mail that is still unread can only make it want fewer. */
static uint32_t first_sampled(const struct kvp_table *table, uint32_t position, uint32_t end)
{
	const struct kvp_seq *seq = table->seq;

	if (!table->ledger->query_power)
		return end;
	position = kvp_max(kvp_max(position, seq->nr_tokens),
			   kvp_excess(kvp_step_end(seq), POWER_QUERIES));
	while (position < end && !wants_power(table->ledger, position))
		position++;
	return kvp_min(position, end);
}

struct kvp_lesson kvp_lesson_of(struct kvp_table *table, uint32_t layer,
				const struct kvp_attn *attn, const struct kvp_attn_unit *unit)
{
	struct kvp_lesson lesson = {
		.table = table,
		.layer = layer,
		.group = attn->group,
		.scale = attn->scale,
		.position = unit->position,
		.end = unit->position + unit->nr_queries,
		.first_scored =
			unit->keeps_weights ? kvp_observe_first(table, layer) : KVP_NO_TOKEN,
		.previous_end = table->ledger->observed_end,
		.nr_slots = unit->end_page * kvp_page_tokens(table),
	};

	lesson.first_sampled = first_sampled(table, lesson.position, lesson.end);
	if (lesson.first_sampled < lesson.end)
		lesson.queries =
			kvp_rows_at(unit->queries, lesson.first_sampled - lesson.position, 0);
	if (lesson.first_scored < lesson.end && table->seq->policy->spec.scorer->reads_output)
		lesson.output = unit->output;
	return lesson;
}

void kvp_lesson_count(const struct kvp_lesson *lesson)
{
	if (lesson->first_scored >= lesson->end)
		return;
	lesson->table->ledger->observed_layer = lesson->layer;
	lesson->table->ledger->observed_end = lesson->end;
}

void kvp_observe(const struct kvp_lesson *lesson)
{
	struct kvp_table *table = lesson->table;
	struct kvp_ledger *ledger = table->ledger;
	struct kvp_sight sight = {
		.table = table,
		.spec = &table->seq->policy->spec,
		.history = &table->seq->policy->history,
		.layer = lesson->layer,
		.previous_end = lesson->previous_end,
		.nr_rows = lesson->group,
		.nr_slots = lesson->nr_slots,
	};

	for (uint32_t at = lesson->first_sampled; at < lesson->end; at++)
		if (wants_power(ledger, at))
			note_power(lesson,
				   kvp_rows_at(lesson->queries, at - lesson->first_sampled, 0));
	for (uint32_t at = kvp_max(lesson->first_scored, lesson->position); at < lesson->end;
	     at++) {
		uint32_t query = at - lesson->position;

		sight.position = at;
		sight.weights = lesson->weights + (size_t)query * sight.nr_rows * sight.nr_slots;
		sight.output = kvp_optional_rows_at(lesson->output, query, 0);
		sight.spec->scorer->observe(&sight);
		ledger->nr_observed++;
		sight.previous_end = at + 1;
	}
}
