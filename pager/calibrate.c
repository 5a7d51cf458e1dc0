/* calibrate.c - fit the scales of quantized pages to a table's own tokens. */
#include "pager/calibrate.h"

#include <math.h>
#include <string.h>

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

int kvp_calibrate_stream(struct kvp_table *table, const struct kvp_staging *staging)
{
	struct kvp_ledger *ledger = table->ledger;
	struct kvp_pager *pager = table->seq->pager;
	uint32_t nr_new = table->nr_tokens - ledger->fitted_at, nr_picks = 0;
	uint64_t picks[KVP_SAMPLE_TOKENS];
	struct kvp_scales *scales;
	int err;

	if (ledger->scales && nr_new < kvp_min(ledger->fitted_at, REFIT_TOKENS))
		return 0;
	if (ledger->scales)
		nr_picks = sample(table, ledger->fitted_at, picks);
	if (nr_picks < KVP_SAMPLE_TOKENS / 4)
		nr_picks = sample(table, 0, picks);
	err = kvp_gather_rows(table, picks, nr_picks, staging->page, staging->keys,
			      staging->values);
	if (!err)
		err = fit(table, staging, KVP_SCHEME_ROTATED, nr_picks, &scales);
	if (err)
		return err;
	pthread_mutex_lock(&pager->lock);
	kvp_scales_put(pager, ledger->scales);
	ledger->scales = scales;
	kvp_ledger_count_scales(table);
	pthread_mutex_unlock(&pager->lock);
	ledger->fitted_at = table->nr_tokens;
	measure_spread(ledger);
	return 0;
}

/* Rows 0 and 1 are each channel's least and greatest finite value; the next @nr_rows are new. */
static void widen(float *rows, uint32_t nr_rows, size_t dim)
{
	for (const float *row = rows + 2 * dim; nr_rows--; row += dim) {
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
	for (uint32_t done = 0; done < nr_picks; done += layout->page_tokens) {
		uint32_t nr_rows = kvp_min(nr_picks - done, layout->page_tokens);
		int err = kvp_gather_rows(table, picks + done, nr_rows, staging->page,
					  staging->keys + 2 * key_dim,
					  staging->values + 2 * value_dim);

		if (err)
			return err;
		widen(staging->keys, nr_rows, key_dim);
		widen(staging->values, nr_rows, value_dim);
	}
	return fit(table, staging, scheme, 2, out);
}
