/* calibrate.c - fit the scales of quantized pages to a table's own tokens. */
#include "pager/calibrate.h"

#include <math.h>
#include <stdalign.h>

#include "pager/budget.h"

/* RoPE slowly turns the channels with the largest means, so scales go stale with distance. */
#define REFIT_TOKENS 4096

static int fit(struct kvp_table *table, const struct kvp_staging *staging, enum kvp_scheme scheme,
	       uint32_t nr_rows, struct kvp_scales **out)
{
	const struct kvp_ledger *ledger = table->ledger;
	uint32_t len_bytes = kvp_scales_bytes(&ledger->layer->layout, scheme);
	struct kvp_pager *pager = table->seq->pager;
	struct kvp_demand demand = {
		.metadata_bytes = kvp_metadata_cost(len_bytes),
		.from_reserve = true,
		.holds_scratch = true,
	};
	struct kvp_scales *scales;
	int err;

	pthread_mutex_lock(&pager->lock);
	err = kvp_budget_admit(pager, &demand);
	scales = err ? NULL : kvp_scales_create(pager, len_bytes);
	pthread_mutex_unlock(&pager->lock);
	if (!scales)
		return err ? err : -ENOMEM;
	kvp_scales_fit(scales, &ledger->layer->layout, scheme, staging->keys, staging->values,
		       nr_rows, ledger->nr_power_samples ? ledger->query_power : NULL);
	*out = scales;
	return 0;
}

/* Spread evenly over the tokens from position @first on. */
static uint32_t sample(const struct kvp_table *table, uint32_t first, uint64_t *picks)
{
	const uint32_t *positions = table->ledger->positions;
	uint64_t nr_eligible = 0, nr_passed = 0;
	uint32_t nr_picks = 0;

	for (uint32_t slot = 0; slot < table->nr_slots; slot++)
		nr_eligible += positions[slot] >= first && positions[slot] < KVP_HOLE;
	for (uint32_t slot = 0; slot < table->nr_slots; slot++)
		if (positions[slot] >= first && positions[slot] < KVP_HOLE &&
		    ++nr_passed * KVP_SAMPLE_TOKENS >= (nr_picks + 1) * nr_eligible)
			picks[nr_picks++] = kvp_pick(positions[slot], slot);
	return nr_picks;
}

static void measure_spread(struct kvp_ledger *ledger)
{
	const struct kvp_layout *layout = &ledger->layer->layout;
	struct kvp_spread spread = { 0 };
	struct kvp_channels channels;

	kvp_scales_read(ledger->scales, layout, KVP_SCHEME_ROTATED, &channels);
	for (uint32_t c = 0; c < layout->key_dim; c++) {
		float variance = channels.key_scale[c] * channels.key_scale[c];

		spread.keys += variance;
		spread.logits += ledger->nr_power_samples ? variance * ledger->query_power[c] : 0;
	}
	for (uint32_t c = 0; c < layout->value_dim; c++)
		spread.values += channels.value_scale[c] * channels.value_scale[c];
	ledger->spread = spread;
}

static bool is_due(const struct kvp_table *table)
{
	const struct kvp_ledger *ledger = table->ledger;

	return !ledger->scales ||
	       table->nr_tokens - ledger->fitted_at >= kvp_min(ledger->fitted_at, REFIT_TOKENS);
}

static uint32_t choose_sample(const struct kvp_table *table, uint64_t *picks)
{
	uint32_t nr_picks =
		table->ledger->scales ? sample(table, table->ledger->fitted_at, picks) : 0;

	return nr_picks < KVP_SAMPLE_TOKENS / 4 ? sample(table, 0, picks) : nr_picks;
}

/* To the staging's rows, which are a sample from when the table had @nr_tokens. */
static int refit(struct kvp_table *table, const struct kvp_staging *staging, uint32_t nr_rows,
		 uint32_t nr_tokens)
{
	struct kvp_ledger *ledger = table->ledger;
	struct kvp_pager *pager = table->seq->pager;
	struct kvp_scales *scales;
	int err = fit(table, staging, KVP_SCHEME_ROTATED, nr_rows, &scales);

	if (err)
		return err;
	pthread_mutex_lock(&pager->lock);
	kvp_scales_put(pager, ledger->scales);
	ledger->scales = scales;
	kvp_ledger_count_scales(table);
	pthread_mutex_unlock(&pager->lock);
	ledger->fitted_at = nr_tokens;
	measure_spread(ledger);
	return 0;
}

/* Into the staging's rows from @first_row on. */
static int read_rows(struct kvp_table *table, const struct kvp_staging *staging, size_t first_row,
		     const uint64_t *picks, uint32_t nr_picks)
{
	const struct kvp_layout *layout = &table->ledger->layer->layout;

	return kvp_gather_rows(
		table, picks, nr_picks, staging,
		kvp_float_rows(staging->keys + first_row * layout->key_dim, layout->key_dim),
		kvp_float_rows(staging->values + first_row * layout->value_dim, layout->value_dim));
}

int kvp_calibrate_stream(struct kvp_table *table, const struct kvp_staging *staging)
{
	uint64_t picks[KVP_SAMPLE_TOKENS];
	uint32_t nr_picks;
	int err;

	if (!is_due(table))
		return 0;
	nr_picks = choose_sample(table, picks);
	err = read_rows(table, staging, 0, picks, nr_picks);
	return err ? err : refit(table, staging, nr_picks, table->nr_tokens);
}

struct sample_letter {
	struct kvp_letter letter;
	struct kvp_table *table;
	uint32_t nr_picks;
	uint32_t nr_tokens; /* in the table */
	alignas(64) char pages[]; /* of f32 */
};

static void unpack_sample(struct sample_letter *sample, const struct kvp_staging *staging)
{
	const struct kvp_layout *layout = &sample->table->ledger->layer->layout;
	char *page = sample->pages;

	for (uint32_t done = 0; done < sample->nr_picks; done += layout->page_tokens) {
		struct kvp_page_io io = {
			.page = page,
			.format = KVP_FORMAT_F32,
			.nr_slots = kvp_min(sample->nr_picks - done, layout->page_tokens),
			.keys = kvp_rows_at(kvp_float_rows(staging->keys, layout->key_dim), done,
					    0),
			.values = kvp_rows_at(kvp_float_rows(staging->values, layout->value_dim),
					      done, 0),
		};

		kvp_page_load(layout, &io);
		page += kvp_page_bytes(layout, KVP_FORMAT_F32);
	}
}

/* If this fails, the scales stay due. */
static void read_sample(struct kvp_letter *letter)
{
	struct sample_letter *sample = container_of(letter, struct sample_letter, letter);
	const struct kvp_layout *layout = &sample->table->ledger->layer->layout;
	struct kvp_pager *pager = letter->seq->pager;
	struct kvp_staging staging;
	struct kvp_scratch scratch;

	sample->table->ledger->awaits_sample = false;
	if (kvp_scratch_get_unlocked(pager, kvp_staging_bytes(layout), &scratch))
		return;
	staging = kvp_staging_at(scratch.data, scratch.len_bytes, layout);
	unpack_sample(sample, &staging);
	(void)refit(sample->table, &staging, sample->nr_picks,
		    kvp_min(sample->nr_tokens, letter->length));
	kvp_scratch_put_unlocked(pager, &scratch);
}

static int send_sample(struct sample_letter *sample, struct kvp_order *order)
{
	const struct kvp_layout *layout = &sample->table->ledger->layer->layout;
	struct kvp_gathering pages[KVP_SAMPLE_TOKENS / KVP_TILE_TOKENS];
	uint64_t picks[KVP_SAMPLE_TOKENS];
	uint32_t n = 0;

	sample->nr_picks = choose_sample(sample->table, picks);
	sample->nr_tokens = sample->table->nr_tokens;
	for (uint32_t done = 0; done < sample->nr_picks; done += pages[n++].nr_picks)
		pages[n] = (struct kvp_gathering){
			picks + done,
			kvp_min(sample->nr_picks - done, layout->page_tokens),
			.to = { sample->pages + n * kvp_page_bytes(layout, KVP_FORMAT_F32), NULL,
				KVP_FORMAT_F32 },
		};
	return kvp_gather(sample->table, pages, n, order);
}

int kvp_calibrate_by_mail(struct kvp_table *table)
{
	const struct kvp_layout *layout = &table->ledger->layer->layout;
	struct kvp_order order = { .queue = KVP_QUEUE_COMPUTE };
	struct kvp_seq *seq = table->seq;
	struct sample_letter *sample;
	int err;

	if (table->ledger->awaits_sample || !is_due(table))
		return 0;
	pthread_mutex_lock(&seq->pager->lock);
	sample = kvp_letter_create(seq,
				   sizeof(*sample) +
					   kvp_div_up(KVP_SAMPLE_TOKENS, layout->page_tokens) *
						   kvp_page_bytes(layout, KVP_FORMAT_F32),
				   KVP_URGENCY_TOKENS);
	pthread_mutex_unlock(&seq->pager->lock);
	if (!sample)
		return 0;
	sample->letter.read = read_sample;
	sample->table = table;
	err = send_sample(sample, &order);
	table->ledger->awaits_sample = !err;
	pthread_mutex_lock(&seq->pager->lock);
	kvp_letter_post(&sample->letter, &kvp_seq_mail(seq)->news, order.fence, err);
	pthread_mutex_unlock(&seq->pager->lock);
	return err;
}

/* Rows 0 and 1 are each channel's least and greatest finite value. Those from @first are new. */
static void widen(float *rows, size_t first, uint32_t nr_rows, size_t dim)
{
	for (const float *row = rows + first * dim; nr_rows--; row += dim) {
		for (size_t c = 0; c < dim; c++) {
			if (!isfinite(row[c]))
				continue;
			rows[c] = row[c] < rows[c] ? row[c] : rows[c];
			rows[dim + c] = row[c] > rows[dim + c] ? row[c] : rows[dim + c];
		}
	}
}

static void start_ranges(float *rows, size_t dim)
{
	for (size_t c = 0; c < dim; c++) {
		rows[c] = INFINITY;
		rows[dim + c] = -INFINITY;
	}
}

/* Ranges depend on the extremes alone, so two rows stand for any number of tokens. */
int kvp_calibrate_ranges(struct kvp_table *table, const struct kvp_staging *staging,
			 enum kvp_scheme scheme, const uint64_t *picks, uint32_t nr_picks,
			 struct kvp_scales **out)
{
	const struct kvp_layout *layout = &table->ledger->layer->layout;
	size_t key_dim = layout->key_dim, value_dim = layout->value_dim;

	start_ranges(staging->keys, key_dim);
	start_ranges(staging->values, value_dim);
	for (uint32_t done = 0; done < nr_picks; done += staging->nr_rows) {
		uint32_t nr_rows = kvp_min(nr_picks - done, staging->nr_rows);
		int err = read_rows(table, staging, 2, picks + done, nr_rows);

		if (err)
			return err;
		widen(staging->keys, 2, nr_rows, key_dim);
		widen(staging->values, 2, nr_rows, value_dim);
	}
	return fit(table, staging, scheme, 2, out);
}

int kvp_calibrate_pages(struct kvp_table *table, const struct kvp_staging *staging,
			enum kvp_scheme scheme, const uint64_t *picks, uint32_t nr_picks,
			struct kvp_scales **out)
{
	const struct kvp_layout *layout = &table->ledger->layer->layout;
	int err = read_rows(table, staging, 2, picks, nr_picks);

	for (uint32_t done = 0; !err && done < nr_picks; done += layout->page_tokens) {
		uint32_t nr_rows = kvp_min(nr_picks - done, layout->page_tokens);

		start_ranges(staging->keys, layout->key_dim);
		start_ranges(staging->values, layout->value_dim);
		widen(staging->keys, 2 + done, nr_rows, layout->key_dim);
		widen(staging->values, 2 + done, nr_rows, layout->value_dim);
		err = fit(table, staging, scheme, 2, out++);
	}
	return err;
}
