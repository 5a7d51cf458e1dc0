/* arrivals.c - show a scorer the tokens that are appended. */
#include "pager/policy/arrivals.h"

#include <stdalign.h>

#include "pager/policy/parts.h"

static const struct kvp_layer *layer_of(const struct kvp_arrivals *arrivals)
{
	return &arrivals->seq->model->layers[arrivals->layer];
}

/* Where the token is unless a compression has come since. */
static uint32_t slot_as_appended(const struct kvp_table *table, uint32_t position)
{
	return table->nr_slots - (table->nr_tokens - position);
}

/* Called without the lock, with rows that the host can read. */
static void show(const struct kvp_arrivals *arrivals)
{
	struct kvp_seq *seq = arrivals->seq;
	const struct kvp_layer *layer = layer_of(arrivals);
	struct kvp_rows keys = arrivals->keys, values = arrivals->values;
	float key[KVP_LAYOUT_MAX_DIM], value[KVP_LAYOUT_MAX_DIM];
	struct kvp_arrival arrival = {
		.size = sizeof(arrival),
		.layer = arrivals->layer,
		.key_dim = layer->layout.key_dim,
		.value_dim = layer->layout.value_dim,
		.key = keys.data ? key : NULL,
		.value = value,
	};

	for (; arrival.head < layer->nr_kv_heads; arrival.head++) {
		struct kvp_table *table = &seq->tables[layer->first_stream + arrival.head];

		for (uint32_t t = 0; t < arrivals->nr_tokens; t++) {
			uint32_t slot;

			arrival.position = arrivals->position + t;
			slot = kvp_ledger_find(table, arrival.position,
					       slot_as_appended(table, arrival.position), 1);
			if (slot == KVP_NO_TOKEN)
				continue;
			arrival.token_id = seq->token_ids ? seq->token_ids[arrival.position] :
							    KVP_TOKEN_UNKNOWN;
			if (keys.data)
				kvp_convert(key, KVP_FORMAT_F32,
					    kvp_rows_at(keys, t, arrival.head).data, keys.format,
					    arrival.key_dim);
			kvp_convert(value, KVP_FORMAT_F32,
				    kvp_rows_at(values, t, arrival.head).data, values.format,
				    arrival.value_dim);
			seq->policy->spec.scorer->arrive(table, slot, &arrival);
		}
	}
}

static uint64_t rows_bytes(const struct kvp_arrivals *arrivals, uint32_t nr_tokens)
{
	const struct kvp_layer *layer = layer_of(arrivals);

	return kvp_rows_bytes(arrivals->keys, arrivals->keys.data ? nr_tokens : 0,
			      layer->nr_kv_heads, layer->layout.key_dim) +
	       kvp_rows_bytes(arrivals->values, nr_tokens, layer->nr_kv_heads,
			      layer->layout.value_dim);
}

static void fetch(struct kvp_arrivals *arrivals, char *to, struct kvp_courier *courier)
{
	const struct kvp_layer *layer = layer_of(arrivals);

	to = kvp_courier_fetch(courier, to, &arrivals->values, arrivals->nr_tokens,
			       layer->nr_kv_heads, layer->layout.value_dim);
	if (arrivals->keys.data)
		kvp_courier_fetch(courier, to, &arrivals->keys, arrivals->nr_tokens,
				  layer->nr_kv_heads, layer->layout.key_dim);
}

/* In parts that leave most of the heap to others. */
static int fetch_and_show(const struct kvp_arrivals *arrivals, struct kvp_courier *courier)
{
	struct kvp_pager *pager = courier->pager;
	uint32_t nr_at_once = kvp_clamp(pager->plan.dma_bytes / 8 / rows_bytes(arrivals, 1), 1,
					arrivals->nr_tokens);
	void *loan;
	int err = kvp_dma_borrow(pager, rows_bytes(arrivals, nr_at_once), &loan);

	if (err)
		return err;
	pthread_mutex_unlock(&pager->lock);
	for (uint32_t done = 0; !err && done < arrivals->nr_tokens; done += nr_at_once) {
		struct kvp_arrivals part = *arrivals;

		part.position += done;
		part.nr_tokens = kvp_min(nr_at_once, arrivals->nr_tokens - done);
		part.keys = kvp_optional_rows_at(part.keys, done, 0);
		part.values = kvp_rows_at(part.values, done, 0);
		fetch(&part, loan, courier);
		err = kvp_courier_flush(courier, true);
		if (!err)
			show(&part);
	}
	pthread_mutex_lock(&pager->lock);
	kvp_dma_return(pager, loan);
	return err;
}

struct arrivals_letter {
	struct kvp_letter letter;
	struct kvp_arrivals arrivals;
	alignas(64) char rows[];
};

static void read_arrivals(struct kvp_letter *letter)
{
	struct kvp_arrivals *arrivals =
		&container_of(letter, struct arrivals_letter, letter)->arrivals;

	arrivals->nr_tokens =
		kvp_min(arrivals->nr_tokens, kvp_excess(letter->length, arrivals->position));
	show(arrivals);
}

/* The scorer's guess stands until the letter is read, or for good if there is no room for one. */
static void send(const struct kvp_arrivals *arrivals, struct kvp_courier *courier)
{
	const struct kvp_layer *layer = layer_of(arrivals);
	struct kvp_seq *seq = arrivals->seq;
	struct kvp_table *tables = &seq->tables[layer->first_stream];
	struct arrivals_letter *sent = kvp_letter_create_or_collect(
		seq, sizeof(*sent) + rows_bytes(arrivals, arrivals->nr_tokens), KVP_URGENCY_TOKENS);

	pthread_mutex_unlock(&seq->pager->lock);
	for (struct kvp_table *table = tables; table < tables + layer->nr_kv_heads; table++)
		for (uint32_t t = 0; t < arrivals->nr_tokens; t++)
			seq->policy->spec.scorer->guess(
				table, slot_as_appended(table, arrivals->position + t));
	if (sent) {
		sent->letter.read = read_arrivals;
		sent->arrivals = *arrivals;
		fetch(&sent->arrivals, sent->rows, courier);
		kvp_list_add_tail(&courier->letters, &sent->letter.link);
	}
	pthread_mutex_lock(&seq->pager->lock);
}

int kvp_arrivals_report(struct kvp_arrivals arrivals, struct kvp_courier *courier)
{
	struct kvp_seq *seq = arrivals.seq;
	const struct kvp_spec *spec = &seq->policy->spec;
	int err;

	seq->policy->history.on_device = arrivals.values.on_device;
	if (!spec->scorer || !spec->scorer->arrive || !arrivals.nr_tokens ||
	    (spec->user_scorer && !spec->user_scorer->first_score))
		return 0;
	/* Only a user's scorer reads them. */
	if (!spec->user_scorer)
		arrivals.keys = (struct kvp_rows){ .format = arrivals.keys.format };
	if (kvp_policy_learns_by_mail(seq)) {
		send(&arrivals, courier);
		return 0;
	}
	err = kvp_mail_read(seq, true);
	if (err || arrivals.keys.on_device || arrivals.values.on_device)
		return err ? err : fetch_and_show(&arrivals, courier);
	pthread_mutex_unlock(&seq->pager->lock);
	show(&arrivals);
	pthread_mutex_lock(&seq->pager->lock);
	return 0;
}
