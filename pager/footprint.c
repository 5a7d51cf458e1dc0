/* footprint.c - what one sequence takes. */
#include "pager/abi.h"
#include "pager/budget.h"
#include "pager/cache/lineage.h"
#include "pager/latent/latent.h"
#include "pager/policy/parts.h"
#include "pager/recall/twin.h"

uint64_t kvp_seq_page_bytes(const struct kvp_seq *seq)
{
	uint64_t bytes = 0;

	for (uint32_t i = 0; i < seq->model->nr_streams; i++)
		bytes += seq->tables[i].page_bytes;
	return bytes;
}

uint64_t kvp_seq_metadata_bytes(const struct kvp_seq *seq)
{
	uint64_t bytes = kvp_metadata_cost(kvp_seq_bytes(seq->model)) +
			 kvp_metadata_cost(seq->token_capacity * sizeof(*seq->token_ids)) +
			 kvp_lineage_bytes(seq) +
			 (seq->policy ? kvp_metadata_cost(seq->policy->len_bytes) : 0);

	for (uint32_t i = 0; i < seq->model->nr_streams; i++) {
		const struct kvp_table *table = &seq->tables[i];

		bytes += kvp_table_cost(table, table->capacity) +
			 (table->nr_pages - table->first_page) *
				 kvp_metadata_cost(sizeof(struct kvp_page)) +
			 (table->ledger ? table->ledger->scales_bytes : 0);
	}
	return bytes;
}

uint64_t kvp_seq_full_footprint(const struct kvp_seq *seq)
{
	uint64_t bytes = kvp_seq_metadata_bytes(seq);

	for (const struct kvp_table *table = seq->tables;
	     table < seq->tables + seq->model->nr_streams; table++)
		bytes += table->page_bytes +
			 (table->nr_pages - table->first_page) * sizeof(struct kvp_frame);
	return bytes;
}

uint64_t kvp_seq_dense_16bit_bytes(const struct kvp_seq *seq)
{
	return seq->nr_tokens *
	       (seq->model->token_bytes / kvp_format_bytes(seq->model->format) * 2);
}

static void add_tables(const struct kvp_seq *seq, struct kvp_seq_stats *stats)
{
	stats->page_bytes += kvp_seq_page_bytes(seq);
	for (uint32_t i = 0; i < seq->model->nr_streams; i++) {
		const struct kvp_table *table = &seq->tables[i];

		stats->resident_bytes += table->kept_bytes;
		stats->footprint_bytes +=
			table->kept_bytes + table->nr_kept * sizeof(struct kvp_frame);
	}
}

static void discount_twins(const struct kvp_table *hot, struct kvp_seq_stats *stats)
{
	for (uint32_t i = 0; i < hot->nr_pages; i++) {
		uint32_t twin = kvp_twin_of(hot, i);

		if (twin == KVP_NO_PAGE)
			continue;
		stats->page_bytes -= hot->class->frame_bytes;
		if (!kvp_entry_is_kept(kvp_entry_state(hot, i)))
			continue;
		if (kvp_entry_is_kept(kvp_entry_state(kvp_archive_table(hot), twin))) {
			stats->resident_bytes -= hot->class->frame_bytes;
			stats->footprint_bytes -=
				hot->class->frame_bytes + sizeof(struct kvp_frame);
		} else {
			stats->spilled_bytes -= hot->class->frame_bytes;
		}
	}
}

static void add_archive(const struct kvp_seq *seq, struct kvp_seq_stats *stats)
{
	const struct kvp_recall *recall = seq->recall;

	add_tables(recall->archive, stats);
	stats->metadata_bytes += kvp_recall_metadata_bytes(seq);
	stats->summary_bytes = kvp_recall_summary_bytes(seq);
	stats->pages_refaulted = recall->nr_refaults;
	stats->refault_bytes = recall->refault_bytes;
	if (recall->is_active && kvp_ratio_limit(seq))
		stats->footprint_bytes += kvp_recall_staging_bytes(seq);
	for (uint32_t i = 0; i < seq->model->nr_streams; i++) {
		const struct kvp_table *table = &recall->archive->tables[i];

		stats->archived_tokens += kvp_table_kept_tokens(table);
		stats->spilled_bytes += table->page_bytes - table->kept_bytes;
		discount_twins(&seq->tables[i], stats);
	}
}

static void add_latents(const struct kvp_seq *seq, struct kvp_seq_stats *stats)
{
	add_tables(seq->latent, stats);
	stats->metadata_bytes += kvp_seq_metadata_bytes(seq->latent);
	stats->projection_bytes = seq->policy->spec.projections->len_bytes;
	for (uint32_t i = 0; i < seq->model->nr_streams; i++)
		stats->latent_tokens += kvp_latent_count(seq, seq->model->streams[i].layer);
	stats->kept_tokens += stats->latent_tokens;
}

int kvp_seq_stats(struct kvp_seq *seq, struct kvp_seq_stats *out)
{
	struct kvp_seq_stats stats = { 0 };
	int err = kvp_seq_enter(seq);

	if (err)
		return err;
	stats.nr_tokens = seq->nr_tokens;
	stats.nr_streams = seq->model->nr_streams;
	stats.logical_bytes = seq->nr_tokens * seq->model->token_bytes;
	stats.dense_16bit_bytes = kvp_seq_dense_16bit_bytes(seq);
	stats.metadata_bytes = kvp_seq_metadata_bytes(seq);
	add_tables(seq, &stats);
	if (seq->recall)
		add_archive(seq, &stats);
	if (seq->latent)
		add_latents(seq, &stats);
	stats.footprint_bytes += stats.metadata_bytes;
	for (uint32_t i = 0; i < seq->model->nr_streams; i++)
		stats.kept_tokens += kvp_table_kept_tokens(&seq->tables[i]);
	return kvp_seq_leave(seq, kvp_abi_export(out, &stats, sizeof(stats), "kvp_seq_stats"));
}
