/* read.c - copy a sequence's contents back out. */
#include "pager/read.h"

#include "pager/abi.h"
#include "pager/gather.h"
#include "pager/latent/latent.h"
#include "pager/recall/recall.h"
#include "pager/scan.h"

#define BATCH_PAGES 32

struct reader {
	struct kvp_scan scan;
	const struct kvp_layout *layout;
	const struct kvp_table *first_table;
	uint32_t first_token;
	uint32_t end_token;
	struct kvp_rows keys;
	struct kvp_rows values;
};

static struct kvp_page_io page_io(const struct reader *reader, const struct kvp_table *table,
				  uint32_t index)
{
	const struct kvp_page_ref *ref = &table->refs[index];
	uint32_t first = kvp_max(ref->position, reader->first_token);
	uint32_t end = kvp_min(ref->position + ref->nr_tokens, reader->end_token);
	int64_t head = table - reader->first_table;

	return (struct kvp_page_io){
		.page = ref->data,
		.format = ref->format,
		.first_slot = first - ref->position,
		.nr_slots = end - first,
		.keys = kvp_optional_rows_at(reader->keys, first - reader->first_token, head),
		.values = kvp_optional_rows_at(reader->values, first - reader->first_token, head),
	};
}

static int load_runs(struct kvp_scan *scan, const struct kvp_run *runs, uint32_t nr_runs)
{
	const struct reader *reader = container_of(scan, struct reader, scan);
	struct kvp_backend *backend = scan->pager->backend;
	struct kvp_page_io ios[BATCH_PAGES];
	int err = 0;

	for (const struct kvp_run *run = runs; run < runs + nr_runs; run++) {
		for (uint32_t done = 0; !err && done < run->nr_pages; done += BATCH_PAGES) {
			uint32_t nr_ios = kvp_min(run->nr_pages - done, BATCH_PAGES);

			for (uint32_t i = 0; i < nr_ios; i++)
				ios[i] = page_io(reader, scan->ranges[run->range].table,
						 run->first_page + done + i);
			err = backend->ops->load(backend, &scan->order, reader->layout, ios,
						 nr_ios);
		}
	}
	return err;
}

static int check_held(uint32_t first, uint32_t nr_tokens, uint32_t held_first, uint32_t held_end)
{
	if (first < held_first || first > held_end || nr_tokens > held_end - first)
		return kvp_fail(-ERANGE,
				"cannot read %u tokens from position %u: what is held starts at %u "
				"and ends before %u",
				nr_tokens, first, held_first, held_end);
	return 0;
}

int kvp_read_in_order(struct kvp_table *tables, uint32_t nr_tables, const struct kvp_layout *layout,
		      const struct kvp_reading *reading)
{
	struct reader reader = {
		.scan = { .pager = tables->seq->pager,
			  .order = kvp_seq_order(
				  tables->seq->owner ? tables->seq->owner : tables->seq,
				  reading->keys.on_device || reading->values.on_device),
			  .visit = load_runs },
		.layout = layout,
		.first_table = tables,
		.first_token = reading->first,
		.end_token = reading->first + reading->nr_tokens,
		.keys = reading->keys,
		.values = reading->values,
	};
	int err;

	if (reading->order)
		reader.scan.order = *reading->order;
	err = kvp_scan_tables(&reader.scan, tables, nr_tables, reader.first_token,
			      reader.end_token);
	if (reading->order)
		*reading->order = reader.scan.order;
	return kvp_reading_is_for_host(reading) ? kvp_scan_complete(&reader.scan, err) : err;
}

/* The part of @whole that lies at the positions [@first, @end), which may be empty. */
static struct kvp_reading part_of(const struct kvp_reading *whole, uint32_t first, uint32_t end)
{
	const uint32_t whole_end = whole->first + whole->nr_tokens;

	first = kvp_clamp(first, whole->first, whole_end);
	return (struct kvp_reading){
		.first = first,
		.nr_tokens = kvp_excess(kvp_min(end, whole_end), first),
		.keys = kvp_optional_rows_at(whole->keys, first - whole->first, 0),
		.values = kvp_optional_rows_at(whole->values, first - whole->first, 0),
	};
}

static int read_around_latents(struct kvp_seq *seq, const struct kvp_layer *layer,
			       const struct kvp_reading *reading)
{
	const uint32_t index = layer - seq->model->layers, end = seq->latent->nr_tokens;
	const uint32_t first = kvp_min(seq->policy->spec.sinks, end);
	const struct kvp_reading sinks = part_of(reading, 0, first);
	const struct kvp_reading latents = part_of(reading, first, end);
	const struct kvp_reading recent = part_of(reading, end, KVP_MAX_TOKENS);
	int err = sinks.nr_tokens ? kvp_read_kept(seq, layer, &sinks) : 0;

	if (!err && latents.nr_tokens)
		err = kvp_latent_read(seq, index, 0, layer->nr_kv_heads, &latents);
	return err || !recent.nr_tokens ? err : kvp_read_kept(seq, layer, &recent);
}

int kvp_read_layer(struct kvp_seq *seq, const struct kvp_layer *layer, uint32_t first,
		   uint32_t nr_tokens, const struct kvp_tensor *keys,
		   const struct kvp_tensor *values)
{
	struct kvp_table *tables = &kvp_seq_in_order(seq)->tables[layer->first_stream];
	struct kvp_reading reading = { .first = first, .nr_tokens = nr_tokens };
	int err = check_held(first, nr_tokens, tables->first_page * seq->model->page_tokens,
			     tables->nr_tokens);

	if (!err)
		err = kvp_abi_layer_rows(seq->model, layer, keys, values, &reading.keys,
					 &reading.values);
	if (err || !nr_tokens)
		return err;
	if (kvp_seq_has_latents(seq))
		return read_around_latents(seq, layer, &reading);
	/* Until then its tokens are where they were appended, and need no listing. */
	if (tables->ledger && (seq->policy->history.has_lost || seq->policy->pruning))
		return kvp_read_kept(seq, layer, &reading);
	return kvp_read_in_order(tables, layer->nr_kv_heads, &layer->layout, &reading);
}

int kvp_seq_read(struct kvp_seq *seq, uint32_t index, uint32_t first, uint32_t nr_tokens,
		 const struct kvp_tensor *keys, const struct kvp_tensor *values)
{
	const struct kvp_layer *layer;
	int err = kvp_seq_enter(seq);

	if (err)
		return err;
	err = kvp_model_layer(seq->model, index, &layer);
	if (!err)
		err = kvp_seq_check_intact(seq);
	if (!err)
		err = kvp_abi_check_latent(layer, values);
	if (!err)
		err = kvp_read_layer(seq, layer, first, nr_tokens, keys, values);
	return kvp_seq_leave(seq, err);
}

int kvp_seq_read_tokens(struct kvp_seq *seq, uint32_t first, uint32_t nr_tokens, int32_t *token_ids)
{
	int err = kvp_abi_require(token_ids, "token_ids");

	if (!err)
		err = kvp_seq_enter(seq);
	if (err)
		return err;
	err = check_held(first, nr_tokens, 0, seq->nr_tokens);
	for (uint32_t i = 0; !err && i < nr_tokens; i++)
		token_ids[i] = seq->token_ids ? seq->token_ids[first + i] : KVP_TOKEN_UNKNOWN;
	return kvp_seq_leave(seq, err);
}
