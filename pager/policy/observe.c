/* observe.c - show a policy what is appended, and what attention pays to it. */
#include "pager/policy/observe.h"

#include <math.h>

#include "pager/abi.h"
#include "pager/policy/parts.h"

/* The queries' power is taken from a step's last ones, and then from one in a few. */
#define POWER_QUERIES 64
#define POWER_INTERVAL 8
#define POWER_HORIZON 256

static uint32_t first_scored(const struct kvp_seq *seq)
{
	const struct kvp_scorer_ops *scorer = seq->policy->spec.scorer;

	if (!scorer || !seq->step_tokens)
		return KVP_NO_TOKEN;
	return kvp_max(scorer->first_observed ? scorer->first_observed(seq) : 0, seq->nr_tokens);
}

uint32_t kvp_observe_first(const struct kvp_table *table, uint32_t layer)
{
	const struct kvp_ledger *ledger = table->ledger;

	/* An engine that asks twice does not vote twice. */
	return kvp_max(first_scored(table->seq),
		       ledger->observed_layer == layer ? ledger->observed_end : 0);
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
	*nr_queries = seq->policy ? kvp_excess(kvp_step_end(seq), first_scored(seq)) : 0;
	if (seq->policy && seq->tables->ledger->query_power)
		*nr_queries = kvp_max(*nr_queries, kvp_min(seq->step_tokens, POWER_QUERIES));
	return kvp_seq_leave(seq, 0);
}

static void note_power(struct kvp_ledger *ledger, const struct kvp_attn *attn,
		       struct kvp_rows query)
{
	float row[KVP_LAYOUT_MAX_DIM], power[KVP_LAYOUT_MAX_DIM] = { 0 };
	float gain = attn->scale * attn->scale / (float)attn->group, total = 0, rate;
	uint32_t dim = attn->layout.key_dim;

	for (uint32_t head = 0; head < attn->group; head++) {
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

static bool wants_power(const struct kvp_table *table, uint32_t position)
{
	const struct kvp_seq *seq = table->seq;

	return table->ledger->query_power && position >= seq->nr_tokens &&
	       position + POWER_QUERIES >= kvp_step_end(seq) &&
	       (table->ledger->nr_power_samples < POWER_QUERIES || position % POWER_INTERVAL == 0);
}

void kvp_observe(struct kvp_table *table, uint32_t layer, const struct kvp_attn *attn,
		 const struct kvp_attn_unit *unit)
{
	uint32_t first = kvp_observe_first(table, layer);
	struct kvp_ledger *ledger = table->ledger;
	struct kvp_sight sight = {
		.table = table,
		.spec = &table->seq->policy->spec,
		.history = &table->seq->policy->history,
		.layer = layer,
		.nr_rows = attn->group,
		.nr_slots = unit->end_page * kvp_page_tokens(table),
	};

	for (uint32_t query = 0; query < unit->nr_queries; query++) {
		sight.position = unit->position + query;
		if (wants_power(table, sight.position))
			note_power(ledger, attn, kvp_rows_at(unit->queries, query, 0));
		if (sight.position < first)
			continue;
		sight.weights = kvp_attn_weights(attn, unit, query);
		sight.output = kvp_rows_at(unit->output, query, 0);
		sight.spec->scorer->observe(&sight);
		ledger->nr_observed++;
		ledger->observed_layer = layer;
		ledger->observed_end = sight.position + 1;
	}
}

void kvp_observe_arrivals(struct kvp_seq *seq, uint32_t index, uint32_t nr_tokens,
			  struct kvp_rows keys, struct kvp_rows values)
{
	const struct kvp_scorer_ops *scorer = seq->policy->spec.scorer;
	const struct kvp_layer *layer = &seq->model->layers[index];
	float key[KVP_LAYOUT_MAX_DIM], value[KVP_LAYOUT_MAX_DIM];
	struct kvp_arrival arrival = {
		.size = sizeof(arrival),
		.layer = index,
		.key_dim = layer->layout.key_dim,
		.value_dim = layer->layout.value_dim,
		.key = key,
		.value = value,
	};

	if (!scorer || !scorer->arrive)
		return;
	pthread_mutex_unlock(&seq->pager->lock);
	for (; arrival.head < layer->nr_kv_heads; arrival.head++) {
		struct kvp_table *table = &seq->tables[layer->first_stream + arrival.head];

		for (uint32_t t = 0; t < nr_tokens; t++) {
			arrival.position = table->nr_tokens - nr_tokens + t;
			arrival.token_id = seq->token_ids ? seq->token_ids[arrival.position] :
							    KVP_TOKEN_UNKNOWN;
			kvp_convert(key, KVP_FORMAT_F32, kvp_rows_at(keys, t, arrival.head).data,
				    keys.format, arrival.key_dim);
			kvp_convert(value, KVP_FORMAT_F32,
				    kvp_rows_at(values, t, arrival.head).data, values.format,
				    arrival.value_dim);
			scorer->arrive(table, table->nr_slots - nr_tokens + t, &arrival);
		}
	}
	pthread_mutex_lock(&seq->pager->lock);
}
