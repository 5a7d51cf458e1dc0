/* archive.c - the life of a sequence's archive, and what it costs. */
#include "pager/budget.h"
#include "pager/policy/parts.h"
#include "pager/recall/twin.h"

/* Of a ratio's bytes. A disk needs some tens of reads in flight. */
#define STAGING_SHARE 48
#define MIN_STAGING_FRAMES 4

static uint64_t own_bytes(const struct kvp_model *model)
{
	uint64_t bytes = sizeof(struct kvp_recall) + model->nr_streams * sizeof(struct kvp_digest);

	for (uint32_t i = 0; i < model->nr_streams; i++)
		bytes += model->layers[model->streams[i].layer].layout.value_dim * sizeof(float);
	return bytes;
}

uint64_t kvp_recall_bytes(const struct kvp_model *model, const struct kvp_seq *parent)
{
	uint64_t bytes =
		kvp_metadata_cost(own_bytes(model)) + kvp_metadata_cost(kvp_seq_bytes(model));

	for (uint32_t i = 0; parent && i < model->nr_streams; i++) {
		const struct kvp_table *table = &parent->recall->archive->tables[i];

		bytes += kvp_table_cost(table, table->nr_pages) +
			 kvp_digest_share_bytes(&parent->recall->digests[i]);
	}
	return bytes;
}

static enum kvp_summary summary_for(const struct kvp_spec *spec)
{
	if (!spec->preset->is_auto)
		return KVP_SUMMARY_BOUNDS;
	return spec->tolerance ? KVP_SUMMARY_SKETCH : KVP_SUMMARY_NONE;
}

int kvp_recall_attach(struct kvp_seq *seq)
{
	struct kvp_recall *recall = kvp_metadata_alloc(seq->pager, own_bytes(seq->model));
	int err = recall ? kvp_seq_create_hidden(seq->model, &recall->archive) : -ENOMEM;
	float *means;

	if (err) {
		if (recall)
			kvp_metadata_free(seq->pager, recall, own_bytes(seq->model));
		return err;
	}
	recall->summary = summary_for(&seq->policy->spec);
	recall->archive->owner = seq;
	means = (void *)&recall->digests[seq->model->nr_streams];
	for (uint32_t i = 0; i < seq->model->nr_streams; i++) {
		recall->archive->tables[i].format = seq->tables[i].format;
		recall->archive->tables[i].class = seq->tables[i].class;
		recall->digests[i].mean_value = means;
		means += seq->tables[i].ledger->layer->layout.value_dim;
	}
	seq->recall = recall;
	return 0;
}

void kvp_recall_detach(struct kvp_seq *seq)
{
	kvp_seq_destroy(seq->recall->archive);
	kvp_metadata_free(seq->pager, seq->recall, own_bytes(seq->model));
	seq->recall = NULL;
}

int kvp_recall_share(struct kvp_seq *child, const struct kvp_seq *parent)
{
	struct kvp_recall *recall = child->recall;
	const struct kvp_recall *source = parent->recall;
	int err = 0;

	recall->archive->nr_tokens = parent->nr_tokens;
	for (uint32_t i = 0; !err && i < child->model->nr_streams; i++) {
		memcpy(recall->digests[i].mean_value, source->digests[i].mean_value,
		       parent->tables[i].ledger->layer->layout.value_dim * sizeof(float));
		err = kvp_table_fit(&recall->archive->tables[i], &source->archive->tables[i]);
		if (!err)
			err = kvp_digest_share(child->pager, &recall->digests[i],
					       &source->digests[i]);
	}
	recall->is_active = source->is_active;
	recall->least_heat = source->least_heat;
	recall->room_bytes = source->room_bytes;
	return err;
}

void kvp_recall_set_length(struct kvp_seq *seq, uint32_t nr_tokens)
{
	struct kvp_recall *recall = seq->recall;

	kvp_seq_set_length(recall->archive, nr_tokens);
	if (nr_tokens && nr_tokens >= seq->nr_tokens)
		return;
	for (uint32_t i = 0; i < seq->model->nr_streams; i++)
		kvp_digest_cut(seq->pager, &recall->digests[i], 0,
			       nr_tokens / seq->model->page_tokens);
	/* What a window had left behind may be in view again. */
	recall->is_active = nr_tokens > seq->policy->history.lowest_evicted;
}

uint64_t kvp_recall_summary_bytes(const struct kvp_seq *seq)
{
	uint64_t bytes = 0;

	for (uint32_t i = 0; i < seq->model->nr_streams; i++)
		bytes += seq->recall->digests[i].folio_bytes +
			 kvp_digest_share_bytes(&seq->recall->digests[i]);
	return bytes;
}

uint64_t kvp_recall_metadata_bytes(const struct kvp_seq *seq)
{
	return kvp_metadata_cost(own_bytes(seq->model)) +
	       kvp_seq_metadata_bytes(seq->recall->archive) + kvp_recall_summary_bytes(seq);
}

uint64_t kvp_recall_staging_bytes(const struct kvp_seq *seq)
{
	uint64_t limit_bytes = kvp_ratio_limit(seq);
	uint64_t least_bytes = (uint64_t)MIN_STAGING_FRAMES * seq->tables->class->frame_bytes;

	return kvp_min(limit_bytes ? kvp_max(limit_bytes / STAGING_SHARE, least_bytes) : UINT64_MAX,
		       seq->pager->plan.window_bytes);
}

static uint64_t unsummarized_bytes(const struct kvp_table *hot)
{
	const struct kvp_layout *layout = &hot->ledger->layer->layout;
	const struct kvp_digest *digest = kvp_digest_of(hot);
	enum kvp_summary summary = hot->seq->recall->summary;
	uint64_t nr_pages = kvp_unsummarized_pages(hot);

	if (summary == KVP_SUMMARY_NONE)
		return 0;
	return nr_pages * (kvp_summary_bytes(summary, layout) + sizeof(*digest->heat)) +
	       kvp_div_up(nr_pages, kvp_folio_pages(hot)) *
		       (kvp_metadata_cost(kvp_folio_bytes(summary, layout, 0)) + sizeof(void *)) +
	       (digest->nr_folios ? 0 : kvp_scales_bytes(layout, KVP_SCHEME_ROTATED));
}

uint64_t kvp_recall_fixed_bytes(const struct kvp_seq *seq)
{
	uint64_t metadata_bytes = kvp_recall_metadata_bytes(seq);
	uint64_t frame_bytes = kvp_recall_staging_bytes(seq);

	for (const struct kvp_table *hot = seq->tables; hot < seq->tables + seq->model->nr_streams;
	     hot++) {
		metadata_bytes += unsummarized_bytes(hot);
		if (!kvp_next_step_twins(hot))
			frame_bytes += hot->class->frame_bytes + sizeof(struct kvp_frame);
	}
	/* The limit leaves a margin for arenas, which metadata has no need of. */
	return frame_bytes + (uint64_t)((double)metadata_bytes / KVP_POOL_MARGIN);
}
