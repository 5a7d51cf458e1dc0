/* summarize.c - read an archive's new pages, from any tier, and add them to the digests. */
#include "kernels/bounds.h"
#include "kernels/kernel.h"
#include "pager/calibrate.h"
#include "pager/read.h"
#include "pager/recall/recall.h"

/* Of keys at a time: enough for reads that a disk serves at full speed. */
#define MAX_BATCH_BYTES MIB

static uint32_t full_pages(const struct kvp_table *table)
{
	return table->nr_tokens / kvp_page_tokens(table);
}

static uint32_t next_page(const struct kvp_table *hot)
{
	return kvp_max(kvp_digest_of(hot)->nr_pages, kvp_archive_table(hot)->first_page);
}

static uint64_t page_keys_bytes(const struct kvp_layout *layout)
{
	return (uint64_t)layout->page_tokens * layout->key_dim * sizeof(float);
}

/* Called without the lock. */
static void encode(const struct kvp_table *hot, const struct kvp_folio *batch, const float *keys,
		   uint8_t *out)
{
	const struct kvp_coding_ops *coding = hot->seq->pager->host_kernel->coding;
	const struct kvp_layout *layout = &hot->ledger->layer->layout;
	struct kvp_channels channels;

	if (batch->scales)
		kvp_scales_widen(batch->scales, layout, KVP_SCHEME_ROTATED, coding->convert,
				 &channels);
	for (uint32_t i = 0; i < batch->nr_pages; i++, out += batch->page_bytes) {
		if (batch->scales)
			kvp_sketch_page(coding, layout, &channels, keys, out);
		else
			kvp_bounds_page(layout, keys, (void *)out);
		keys += page_keys_bytes(layout) / sizeof(*keys);
	}
}

static int add_batch(struct kvp_table *hot, const struct kvp_folio *batch, float *keys)
{
	const struct kvp_layout *layout = &hot->ledger->layer->layout;
	const struct kvp_reading reading = {
		.first = batch->first_page * layout->page_tokens,
		.nr_tokens = batch->nr_pages * layout->page_tokens,
		.keys = kvp_float_rows(keys, layout->key_dim),
	};
	struct kvp_pager *pager = hot->seq->pager;
	uint8_t *summaries;
	int err = kvp_read_in_order(kvp_archive_table(hot), 1, layout, &reading);

	if (!err)
		err = kvp_digest_extend(pager, kvp_digest_of(hot), batch, &summaries);
	if (err)
		return err;
	pthread_mutex_unlock(&pager->lock);
	encode(hot, batch, keys, summaries);
	pthread_mutex_lock(&pager->lock);
	kvp_digest_of(hot)->nr_pages = batch->first_page + batch->nr_pages;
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

static int summarize_stream(struct kvp_table *hot)
{
	const struct kvp_layout *layout = &hot->ledger->layer->layout;
	enum kvp_summary summary = hot->seq->recall->summary;
	struct kvp_folio batch = { .page_bytes = kvp_summary_bytes(summary, layout) };
	struct kvp_pager *pager = hot->seq->pager;
	uint64_t wanted_bytes = (full_pages(hot) - next_page(hot)) * page_keys_bytes(layout);
	uint64_t most_bytes = kvp_min(pager->plan.scratch_bytes / 2, MAX_BATCH_BYTES);
	struct kvp_scratch scratch;
	int err = kvp_scratch_get(
		pager,
		kvp_max(kvp_min(wanted_bytes, most_bytes) / 64 * 64, kvp_staging_bytes(layout)),
		&scratch);

	if (err)
		return err;
	kvp_digest_cut(pager, kvp_digest_of(hot), kvp_archive_table(hot)->first_page, KVP_NO_PAGE);
	if (summary == KVP_SUMMARY_SKETCH)
		err = find_scales(hot, &scratch, &batch.scales);
	while (!err && next_page(hot) < full_pages(hot)) {
		batch.first_page = next_page(hot);
		batch.nr_pages = kvp_min(full_pages(hot) - batch.first_page,
					 scratch.len_bytes / page_keys_bytes(layout));
		err = add_batch(hot, &batch, scratch.data);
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
		if (next_page(hot) < full_pages(hot))
			kvp_first_error_note(&failure, summarize_stream(hot));
	return kvp_first_error_raise(&failure);
}
