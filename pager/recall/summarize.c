/* summarize.c - read an archive's new pages, from any tier, and add them to the digests. */
#include <math.h>

#include "kernels/bounds.h"
#include "kernels/floats.h"
#include "kernels/kernel.h"
#include "pager/calibrate.h"
#include "pager/read.h"
#include "pager/recall/recall.h"

/* RoPE turns the mean key, so sketches are centred on that of a few hundred tokens. */
#define FOLIO_TOKENS 512

static uint64_t page_rows_bytes(const struct kvp_layout *layout)
{
	return (uint64_t)layout->page_tokens * (layout->key_dim + layout->value_dim) *
	       sizeof(float);
}

uint32_t kvp_folio_pages(const struct kvp_table *hot)
{
	const struct kvp_layout *layout = &hot->ledger->layer->layout;

	return kvp_clamp(hot->seq->pager->plan.scratch_bytes / page_rows_bytes(layout), 1,
			 FOLIO_TOKENS / layout->page_tokens);
}

/* Moves @mean, which is of @count rows, by the finite ones of @rows. Returns the new count. */
KVP_WIDE_LOOPS static uint32_t add_to_mean(float *mean, uint32_t count, const float *rows,
					   size_t nr_rows, size_t dim)
{
	double sums[KVP_LAYOUT_MAX_DIM];

	for (size_t c = 0; c < dim; c++)
		sums[c] = (double)mean[c] * count;
	for (; nr_rows--; rows += dim) {
		if (!isfinite(kvp_floats_peak(rows, dim)))
			continue;
		count++;
		for (size_t c = 0; c < dim; c++)
			sums[c] += rows[c];
	}
	for (size_t c = 0; c < dim; c++)
		mean[c] = (float)(sums[c] / (double)kvp_max(count, 1));
	return kvp_min(count, KVP_MAX_TOKENS);
}

static void fill_sketches(const struct kvp_table *hot, struct kvp_folio *folio, const float *keys)
{
	const struct kvp_coding_ops *coding = hot->seq->pager->host_kernel->coding;
	const struct kvp_layout *layout = &hot->ledger->layer->layout;
	const size_t dim = layout->key_dim, page_tokens = layout->page_tokens;
	struct kvp_channels channels;

	kvp_scales_widen(folio->scales, layout, KVP_SCHEME_ROTATED, coding->convert, &channels);
	add_to_mean(channels.key_offset, 0, keys, folio->nr_pages * page_tokens, dim);
	for (size_t c = 0; c < dim; c++) {
		folio->centre[c] = kvp_float_to_f16(
			kvp_float_clamp(channels.key_offset[c], -KVP_F16_MAX, KVP_F16_MAX));
		channels.key_offset[c] = kvp_f16_to_float(folio->centre[c]);
	}
	for (size_t i = 0; i < folio->nr_pages; i++)
		kvp_sketch_page(coding, layout, &channels, keys + i * page_tokens * dim,
				kvp_folio_summaries(folio, layout) + i * kvp_sketch_bytes(layout));
}

static void fill_bounds(const struct kvp_layout *layout, struct kvp_folio *folio, const float *keys)
{
	for (size_t i = 0; i < folio->nr_pages; i++)
		kvp_bounds_page(layout, keys + i * layout->page_tokens * layout->key_dim,
				(void *)(kvp_folio_summaries(folio, layout) +
					 i * kvp_bounds_bytes(layout)));
}

static int add_folio(struct kvp_table *hot, const struct kvp_folio *wanted, float *keys)
{
	const struct kvp_layout *layout = &hot->ledger->layer->layout;
	const size_t nr_tokens = (size_t)wanted->nr_pages * layout->page_tokens;
	const size_t nr_known =
		(size_t)(kvp_first_unsummarized(hot) - wanted->first_page) * layout->page_tokens;
	float *values = wanted->scales ? keys + nr_tokens * layout->key_dim : NULL;
	const struct kvp_reading reading = {
		.first = wanted->first_page * layout->page_tokens,
		.nr_tokens = nr_tokens,
		.keys = kvp_float_rows(keys, layout->key_dim),
		.values = kvp_float_rows(values, layout->value_dim),
	};
	struct kvp_digest *digest = kvp_digest_of(hot);
	struct kvp_pager *pager = hot->seq->pager;
	struct kvp_folio *folio;
	int err = kvp_read_in_order(kvp_archive_table(hot), 1, layout, &reading);

	if (!err)
		err = kvp_digest_add(pager, digest, wanted, &folio);
	if (err)
		return err;
	pthread_mutex_unlock(&pager->lock);
	if (values) {
		fill_sketches(hot, folio, keys);
		digest->nr_values = add_to_mean(digest->mean_value, digest->nr_values,
						values + nr_known * layout->value_dim,
						nr_tokens - nr_known, layout->value_dim);
	} else {
		fill_bounds(layout, folio, keys);
	}
	pthread_mutex_lock(&pager->lock);
	return 0;
}

/* Sketches share the scales of the hot tokens' quantized pages. */
static int find_scales(struct kvp_table *hot, const struct kvp_scratch *scratch,
		       struct kvp_scales **out)
{
	struct kvp_staging staging =
		kvp_staging_at(scratch->data, scratch->len_bytes, &hot->ledger->layer->layout);
	struct kvp_pager *pager = hot->seq->pager;
	int err;

	pthread_mutex_unlock(&pager->lock);
	err = kvp_calibrate_stream(hot, &staging);
	pthread_mutex_lock(&pager->lock);
	*out = hot->ledger->scales;
	return err;
}

/* A last folio that is short is made again, with the new pages. */
static uint32_t first_to_read(const struct kvp_table *hot, uint32_t most_pages)
{
	const struct kvp_digest *digest = kvp_digest_of(hot);
	uint32_t first = digest->nr_folios ? digest->folios[digest->nr_folios - 1]->first_page : 0;

	return first >= kvp_archive_table(hot)->first_page &&
			       kvp_first_unsummarized(hot) - first < most_pages ?
		       first :
		       kvp_first_unsummarized(hot);
}

static int summarize_stream(struct kvp_table *hot, struct kvp_first_error *failure)
{
	const struct kvp_layout *layout = &hot->ledger->layer->layout;
	enum kvp_summary summary = hot->seq->recall->summary;
	struct kvp_pager *pager = hot->seq->pager;
	uint32_t most_pages = kvp_folio_pages(hot), first;
	struct kvp_folio wanted = { 0 };
	struct kvp_scratch scratch;
	int err = kvp_scratch_get(
		pager, kvp_max(most_pages * page_rows_bytes(layout), kvp_staging_bytes(layout)),
		&scratch);

	if (err)
		return err;
	kvp_digest_cut(pager, kvp_digest_of(hot), kvp_archive_table(hot)->first_page, KVP_NO_PAGE);
	if (summary == KVP_SUMMARY_SKETCH)
		err = find_scales(hot, &scratch, &wanted.scales);
	first = first_to_read(hot, most_pages);
	while (!err && first < kvp_full_pages(hot)) {
		wanted.first_page = first;
		wanted.nr_pages = kvp_min(kvp_full_pages(hot) - first, most_pages);
		wanted.len_bytes = kvp_folio_bytes(summary, layout, wanted.nr_pages);
		err = add_folio(hot, &wanted, scratch.data);
		/* A damaged page among those that it had must not keep new ones from summaries. */
		if (err && first < kvp_first_unsummarized(hot)) {
			kvp_first_error_note(failure, err);
			err = 0;
		}
		first = kvp_first_unsummarized(hot);
	}
	kvp_scratch_put(pager, &scratch);
	return err;
}

int kvp_summarize(struct kvp_seq *seq)
{
	struct kvp_first_error failure = { 0 };

	if (!seq->recall->is_active || seq->recall->summary == KVP_SUMMARY_NONE)
		return 0;
	for (struct kvp_table *hot = seq->tables; hot < seq->tables + seq->model->nr_streams; hot++)
		if (kvp_unsummarized_pages(hot))
			kvp_first_error_note(&failure, summarize_stream(hot, &failure));
	return kvp_first_error_raise(&failure);
}
