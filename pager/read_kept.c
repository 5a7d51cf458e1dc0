/* read_kept.c - read back what a lossy policy has kept. */
#include "base/order.h"
#include "pager/abi.h"
#include "pager/fault.h"
#include "pager/gather.h"
#include "pager/latent/latent.h"
#include "pager/read.h"
#include "pager/recall/recall.h"
#include "pager/scratch.h"

/* One table's tokens by rising position. While it is open, the lock is dropped. */
struct listing {
	struct kvp_table *table;
	struct kvp_scratch scratch;
	struct kvp_staging staging;
	uint64_t *picks;
	uint32_t nr_picks;
};

static int open_listing(struct listing *listing, struct kvp_table *table,
			const struct kvp_layout *layout)
{
	uint64_t picks_bytes = kvp_round_up((table->nr_slots + UINT64_C(1)) * sizeof(uint64_t), 64);
	struct kvp_pager *pager = table->seq->pager;
	int err = kvp_scratch_get(pager, 2 * picks_bytes + kvp_staging_bytes(layout),
				  &listing->scratch);
	char *memory;

	if (err)
		return err;
	pthread_mutex_unlock(&pager->lock);
	memory = listing->scratch.data;
	listing->table = table;
	listing->picks = (void *)memory;
	listing->staging =
		kvp_staging_at(memory + 2 * picks_bytes, kvp_staging_bytes(layout), layout);
	listing->nr_picks = kvp_pick_all(table, listing->picks);
	kvp_sort(listing->picks, (void *)(memory + picks_bytes), listing->nr_picks);
	return 0;
}

static void close_listing(const struct listing *listing)
{
	struct kvp_pager *pager = listing->table->seq->pager;

	pthread_mutex_lock(&pager->lock);
	kvp_scratch_put(pager, &listing->scratch);
}

static int check_kept(const struct kvp_table *table, uint32_t head, uint32_t first,
		      uint32_t nr_tokens)
{
	uint32_t nr_kept = 0;

	for (uint32_t slot = 0; slot < table->nr_slots; slot++)
		nr_kept += table->ledger->positions[slot] - first < nr_tokens;
	if (nr_kept < nr_tokens)
		return kvp_fail(
			-ERANGE,
			"cannot read %u tokens from position %u: head %u has evicted %u of them",
			nr_tokens, first, head, nr_tokens - nr_kept);
	return 0;
}

int kvp_read_kept(struct kvp_seq *seq, const struct kvp_layer *layer,
		  const struct kvp_reading *reading)
{
	uint32_t first = reading->first, nr_tokens = reading->nr_tokens;
	struct kvp_table *tables = &seq->tables[layer->first_stream];
	const struct kvp_layout *layout = &layer->layout;
	int err = 0;

	for (uint32_t head = 0; !err && head < layer->nr_kv_heads; head++)
		err = check_kept(&tables[head], head, first, nr_tokens);
	for (uint32_t head = 0; !err && head < layer->nr_kv_heads; head++) {
		struct listing listing;
		const uint64_t *picks;

		err = open_listing(&listing, &tables[head], layout);
		if (err)
			break;
		for (picks = listing.picks; kvp_pick_position(*picks) < first;)
			picks++;
		err = kvp_gather_rows(listing.table, picks, nr_tokens, &listing.staging,
				      kvp_optional_rows_at(reading->keys, 0, head),
				      kvp_optional_rows_at(reading->values, 0, head));
		close_listing(&listing);
	}
	return err;
}

static uint32_t shift_of(const struct kvp_table *table, uint64_t pick)
{
	return table->ledger && table->ledger->has_shifts ?
		       table->ledger->shifts[kvp_pick_slot(pick)] :
		       0;
}

/* Needs the lock, for the tier. */
static struct kvp_kept_token describe(const struct kvp_table *table, uint64_t pick)
{
	uint32_t index = kvp_pick_slot(pick) / kvp_page_tokens(table);
	uint8_t format = table->refs[index].format;

	return (struct kvp_kept_token){
		.position = kvp_pick_position(pick),
		.shift = shift_of(table, pick),
		.score = table->ledger ? kvp_policy_score(table, kvp_pick_slot(pick)) : 0,
		.key_bits = kvp_code_bits(kvp_format_keys(format), kvp_format_type(format)),
		.value_bits = kvp_code_bits(kvp_format_values(format), kvp_format_type(format)),
		.tier = kvp_entry_tier(table, index),
	};
}

/* Takes no scratch, so it works however full the pager is. */
static int read_exact_head(struct kvp_table *table, const struct kvp_layout *layout,
			   struct kvp_kept_token *tokens, float *keys, float *values)
{
	const struct kvp_reading reading = {
		.first = table->first_page * layout->page_tokens,
		.nr_tokens = kvp_table_kept_tokens(table),
		.keys = kvp_float_rows(keys, layout->key_dim),
		.values = kvp_float_rows(values, layout->value_dim),
	};

	for (uint32_t i = 0; tokens && i < reading.nr_tokens; i++)
		tokens[i] = describe(table, kvp_pick(reading.first + i, reading.first + i));
	return reading.nr_tokens && (keys || values) ?
		       kvp_read_in_order(table, 1, layout, &reading) :
		       0;
}

static int read_head(struct kvp_table *table, const struct kvp_layer *layer,
		     struct kvp_kept_token *tokens, float *keys, float *values)
{
	struct listing listing;
	/* The scores are to be up to date. */
	int err = tokens ? kvp_mail_read(table->seq, true) : 0;

	if (!err)
		err = open_listing(&listing, table, &layer->layout);
	if (err)
		return err;
	pthread_mutex_lock(&table->seq->pager->lock);
	for (uint32_t i = 0; tokens && i < listing.nr_picks; i++)
		tokens[i] = describe(table, listing.picks[i]);
	pthread_mutex_unlock(&table->seq->pager->lock);
	if (keys || values)
		err = kvp_gather_rows(table, listing.picks, listing.nr_picks, &listing.staging,
				      kvp_float_rows(keys, layer->layout.key_dim),
				      kvp_float_rows(values, layer->layout.value_dim));
	for (uint32_t i = 0; !err && keys && i < listing.nr_picks; i++)
		if (shift_of(table, listing.picks[i]))
			kvp_rope_shift(layer->rope, keys + (size_t)i * layer->layout.key_dim,
				       shift_of(table, listing.picks[i]));
	close_listing(&listing);
	return err;
}

/* Called without the lock. Writes hot tokens over the archive's rows, which start at @first. */
static int overlay_rows(const struct listing *listing, uint32_t first, float *keys, float *values)
{
	const struct kvp_layout *layout = &listing->table->ledger->layer->layout;
	const struct kvp_staging *staging = &listing->staging;
	const size_t key_dim = layout->key_dim, value_dim = layout->value_dim;
	int err = 0;

	for (uint32_t i = 0; !err && i < listing->nr_picks; i++) {
		size_t row = i % staging->nr_rows;
		size_t place = kvp_pick_position(listing->picks[i]) - first;

		if (!row)
			err = kvp_gather_rows(listing->table, listing->picks + i,
					      kvp_min(listing->nr_picks - i, staging->nr_rows),
					      staging, kvp_float_rows(staging->keys, key_dim),
					      kvp_float_rows(staging->values, value_dim));
		if (keys)
			memcpy(keys + place * key_dim, staging->keys + row * key_dim,
			       key_dim * sizeof(*keys));
		if (values)
			memcpy(values + place * value_dim, staging->values + row * value_dim,
			       value_dim * sizeof(*values));
	}
	return err;
}

/* Called without the lock. */
static void mark_archived(const struct kvp_table *hot, struct kvp_kept_token *tokens, float *values)
{
	const struct kvp_table *archived = kvp_archive_table(hot);
	const size_t dim = hot->ledger->layer->layout.value_dim;
	const struct kvp_digest *digest = kvp_digest_of(hot);

	for (uint32_t i = 0; i < kvp_table_kept_tokens(archived); i++) {
		uint32_t page = archived->first_page + i / kvp_page_tokens(hot);
		uint8_t flags = KVP_KEPT_ARCHIVED;

		if (page < digest->nr_pages && !(digest->heat[page] & KVP_HEAT_CHOSEN))
			flags |= KVP_KEPT_SKIPPED | (digest->nr_values ? KVP_KEPT_MEAN : 0);
		if (tokens)
			tokens[i].flags = flags;
		if (values && (flags & KVP_KEPT_MEAN))
			memcpy(values + i * dim, digest->mean_value, dim * sizeof(*values));
	}
}

static int read_recalling_head(struct kvp_table *hot, const struct kvp_layer *layer,
			       struct kvp_kept_token *tokens, float *keys, float *values)
{
	struct kvp_table *archived = kvp_archive_table(hot);
	uint32_t first = archived->first_page * layer->layout.page_tokens;
	struct listing listing;
	int err = tokens ? kvp_mail_read(hot->seq, true) : 0;

	if (!err)
		err = read_exact_head(archived, &layer->layout, tokens, keys, values);
	if (!err)
		err = open_listing(&listing, hot, &layer->layout);
	if (err)
		return err;
	for (; listing.nr_picks && kvp_pick_position(*listing.picks) < first; listing.nr_picks--)
		listing.picks++;
	mark_archived(hot, tokens, values);
	pthread_mutex_lock(&hot->seq->pager->lock);
	for (uint32_t i = 0; tokens && i < listing.nr_picks; i++)
		tokens[kvp_pick_position(listing.picks[i]) - first] =
			describe(hot, listing.picks[i]);
	pthread_mutex_unlock(&hot->seq->pager->lock);
	if (keys || values)
		err = overlay_rows(&listing, first, keys, values);
	close_listing(&listing);
	return err;
}

/* Moves the elements of @array from number @at on up by @nr_places. It may be NULL. */
static void open_gap(void *array, size_t element_bytes, uint32_t nr_elements, uint32_t at,
		     uint32_t nr_places)
{
	if (array)
		memmove((char *)array + (at + nr_places) * element_bytes,
			(char *)array + at * element_bytes, (nr_elements - at) * element_bytes);
}

static void describe_latents(const struct kvp_table *table, struct kvp_span span,
			     struct kvp_kept_token *tokens)
{
	uint32_t slot = KVP_NO_TOKEN;

	for (uint32_t position = span.first; position < span.end; position++, tokens++) {
		slot = kvp_feed_slot(table, position, slot + 1);
		*tokens = describe(table, kvp_pick(position, slot));
		tokens->flags = KVP_KEPT_LATENT;
	}
}

/* The latents go between the sinks and the recent tokens. Their first slice speaks for all. */
static int read_projected_head(struct kvp_seq *seq, uint32_t index, uint32_t head,
			       struct kvp_kept_token *tokens, float *keys, float *values)
{
	const struct kvp_layer *layer = &seq->model->layers[index];
	struct kvp_table *exact = &seq->tables[layer->first_stream + head];
	const struct kvp_span span = kvp_latent_span(seq, index);
	const uint32_t nr_sinks = kvp_min(seq->policy->spec.sinks, span.end);
	const uint32_t nr_exact = exact->ledger->nr_tokens, nr_latents = span.end - span.first;
	const uint32_t key_dim = layer->layout.key_dim, value_dim = layer->layout.value_dim;
	const struct kvp_reading reading = {
		.first = span.first,
		.nr_tokens = nr_latents,
		.keys = kvp_optional_rows_at(kvp_float_rows(keys, key_dim), nr_sinks, 0),
		.values = kvp_optional_rows_at(kvp_float_rows(values, value_dim), nr_sinks, 0),
	};
	int err = read_head(exact, layer, tokens, keys, values);

	if (err || !nr_latents)
		return err;
	open_gap(tokens, sizeof(*tokens), nr_exact, nr_sinks, nr_latents);
	open_gap(keys, key_dim * sizeof(*keys), nr_exact, nr_sinks, nr_latents);
	open_gap(values, value_dim * sizeof(*values), nr_exact, nr_sinks, nr_latents);
	if (tokens)
		describe_latents(kvp_feed_of(seq->latent, index, 0).tables, span,
				 tokens + nr_sinks);
	return keys || values ? kvp_latent_read(seq, index, head, 1, &reading) : 0;
}

int kvp_seq_read_head(struct kvp_seq *seq, uint32_t index, uint32_t head, uint32_t capacity,
		      struct kvp_kept_token *tokens, float *keys, float *values,
		      uint32_t *nr_tokens)
{
	const struct kvp_layer *layer;
	struct kvp_table *table;
	int err = kvp_abi_require(nr_tokens, "nr_tokens");

	if (!err)
		err = kvp_seq_enter(seq);
	if (err)
		return err;
	err = kvp_model_layer(seq->model, index, &layer);
	if (!err && head >= layer->nr_kv_heads)
		err = kvp_fail(-EINVAL, "there is no head %u among the %u KV heads of layer %u",
			       head, layer->nr_kv_heads, index);
	if (!err && layer->latent_dim && (keys || values))
		err = kvp_fail(-ENOTSUP, "layer %u holds latents; kvp_seq_read() gives them",
			       index);
	if (!err)
		err = kvp_seq_check_intact(seq);
	if (err)
		return kvp_seq_leave(seq, err);

	table = &kvp_seq_in_order(seq)->tables[layer->first_stream + head];
	*nr_tokens = kvp_table_kept_tokens(table) + kvp_latent_count(seq, index);
	if (!tokens && !keys && !values)
		return kvp_seq_leave(seq, 0);
	if (*nr_tokens > capacity)
		err = kvp_fail(-ERANGE, "the head holds %u tokens, but there is room for %u",
			       *nr_tokens, capacity);
	else if (seq->latent)
		err = read_projected_head(seq, index, head, tokens, keys, values);
	else if (seq->recall && seq->recall->summary != KVP_SUMMARY_NONE)
		err = read_recalling_head(&seq->tables[layer->first_stream + head], layer, tokens,
					  keys, values);
	else if (table->ledger)
		err = read_head(table, layer, tokens, keys, values);
	else
		err = read_exact_head(table, &layer->layout, tokens, keys, values);
	return kvp_seq_leave(seq, err);
}
