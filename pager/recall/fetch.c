/* fetch.c - attend to the chosen pages of a round, which one scan reads from any tier. */
#include "pager/recall/pass.h"

struct fetch {
	struct kvp_scan scan;
	const struct kvp_batch *batch;
	struct kvp_recalling *owners[KVP_SCAN_MAX_RANGES];
};

/* The unit's pages are the chosen ones, numbered from 0. Hot tokens are holes in them. */
static struct kvp_attn_piece make_piece(const struct kvp_recalling *own, uint32_t first,
					uint32_t nr_pages)
{
	const struct kvp_table *archived = kvp_archive_table(own->hot);
	const size_t page_tokens = kvp_page_tokens(archived);

	for (size_t i = 0; i < nr_pages; i++) {
		const struct kvp_page_ref *ref = &archived->refs[own->choice.pages[first + i]];
		uint32_t *positions = own->positions + i * page_tokens, nr_holes = 0;

		for (uint32_t slot = 0; slot < page_tokens; slot++) {
			uint32_t position = ref->position + slot;
			uint32_t is_hole = own->choice.masks[position / KVP_TILE_TOKENS] >>
						   position % KVP_TILE_TOKENS &
					   1;

			positions[slot] = slot < ref->nr_tokens ? position | is_hole * KVP_HOLE :
								  KVP_NO_TOKEN;
			nr_holes += slot < ref->nr_tokens && is_hole;
		}
		own->refs[i] = (struct kvp_page_ref){ .data = ref->data,
						      .nr_tokens = ref->nr_tokens,
						      .format = ref->format };
		own->extras[i] = (struct kvp_page_extra){ .nr_holes = nr_holes };
	}
	return (struct kvp_attn_piece){ &own->unit, own->refs,	 first,
					nr_pages,   own->extras, .positions = own->positions };
}

static int accumulate(struct kvp_scan *scan, const struct kvp_run *runs, uint32_t nr_runs)
{
	const struct fetch *fetch = container_of(scan, struct fetch, scan);
	struct kvp_backend *backend = scan->pager->backend;
	struct kvp_attn_piece pieces[KVP_SCAN_MAX_RANGES];
	struct kvp_refresh refreshes[KVP_SCAN_MAX_RANGES];
	int err = 0;

	for (uint32_t done = 0; !err; done += KVP_PIECE_PAGES) {
		uint32_t nr_pieces = 0;

		for (const struct kvp_run *run = runs; run < runs + nr_runs; run++) {
			struct kvp_recalling *own = fetch->owners[run->range];
			uint32_t first = run->first_page + done;
			uint32_t nr_pages =
				kvp_min(kvp_excess(run->nr_pages, done), KVP_PIECE_PAGES);

			if (!nr_pages)
				continue;
			pieces[nr_pieces] = make_piece(own, first, nr_pages);
			refreshes[nr_pieces++] = (struct kvp_refresh){
				&own->copy, own->unit.end_page, 1, { { first, first + nr_pages } }
			};
		}
		if (!nr_pieces)
			break;
		err = backend->ops->accumulate(backend, &scan->order, &fetch->batch->attn,
					       &fetch->batch->executor, pieces,
					       backend->host_memory ? NULL : refreshes, nr_pieces);
	}
	return err;
}

static void count(const struct kvp_batch *batch, const struct kvp_recalling *own)
{
	const struct kvp_table *archived = kvp_archive_table(own->hot);
	struct kvp_recall *recall = own->hot->seq->recall;
	struct kvp_stats *stats = &batch->pager->stats;
	uint64_t nr_absent = 0;

	for (uint32_t i = 0; i < own->choice.nr_pages; i++)
		nr_absent += !archived->pages[own->choice.pages[i]]->frame;
	if (recall->summary == KVP_SUMMARY_SKETCH)
		stats->recall_rows += kvp_unit_rows(&batch->attn, &own->unit);
	stats->pages_recalled += own->choice.nr_pages;
	stats->pages_refaulted += nr_absent;
	stats->refault_bytes += nr_absent * archived->class->frame_bytes;
	recall->nr_refaults += nr_absent;
	recall->refault_bytes += nr_absent * archived->class->frame_bytes;
}

static void add_range(struct fetch *fetch, struct kvp_recalling *own)
{
	struct kvp_scan *scan = &fetch->scan;

	own->unit.first_page = 0;
	own->unit.end_page = own->choice.nr_pages;
	own->unit.nr_lanes = kvp_batch_lanes(fetch->batch, &own->unit);
	if (!scan->nr_ranges || fetch->owners[scan->nr_ranges - 1]->hot->seq != own->hot->seq)
		scan->window_bytes += kvp_recall_staging_bytes(own->hot->seq);
	fetch->owners[scan->nr_ranges] = own;
	scan->ranges[scan->nr_ranges++] =
		(struct kvp_range){ kvp_archive_table(own->hot), 0, own->choice.nr_pages,
				    own->choice.pages };
}

/* Writes the partial results of the units that had all their pages. */
static int finish(struct fetch *fetch)
{
	struct kvp_scan *scan = &fetch->scan;
	struct kvp_attn_unit units[KVP_SCAN_MAX_RANGES];
	uint32_t nr_units = 0;

	for (uint32_t i = 0; i < scan->nr_ranges; i++) {
		*fetch->owners[i]->err = scan->errors[i];
		if (!scan->errors[i])
			units[nr_units++] = fetch->owners[i]->unit;
	}
	return kvp_scan_complete(scan,
				 kvp_batch_finish(fetch->batch, &scan->order, units, nr_units));
}

int kvp_recall_fetch(struct kvp_recall_pass *pass, struct kvp_order *order)
{
	const struct kvp_batch *batch = pass->batch;
	struct fetch fetch = { { batch->pager, .order = *order, .visit = accumulate },
			       .batch = batch };
	struct kvp_attn_unit *units[KVP_SCAN_MAX_RANGES];
	struct kvp_scan *scan = &fetch.scan;
	struct kvp_scratch state;
	int scan_err = 0, err;

	kvp_for_each_recalling(own, pass) {
		if (*own->err)
			continue;
		count(batch, own);
		units[scan->nr_ranges] = &own->unit;
		if (own->choice.nr_pages)
			add_range(&fetch, own);
	}
	if (!scan->nr_ranges)
		return 0;
	err = kvp_batch_get_state(batch, &scan->order, units, scan->nr_ranges, &state);
	if (!err) {
		scan_err = kvp_scan_run(scan);
		err = finish(&fetch);
		kvp_state_put(batch->pager, &scan->order, &state);
	}
	for (uint32_t i = 0; i < scan->nr_ranges; i++) {
		if (fetch.owners[i]->copy)
			batch->pager->backend->ops->forget(batch->pager->backend,
							   fetch.owners[i]->copy);
		if (err)
			*fetch.owners[i]->err = err;
	}
	*order = scan->order;
	return err ? err : scan_err;
}
