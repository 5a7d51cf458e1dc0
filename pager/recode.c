/* recode.c - move some of a table's tokens into one new page. */
#include "pager/recode.h"

#include <string.h>

#include "pager/background.h"
#include "pager/budget.h"
#include "pager/calibrate.h"
#include "pager/room.h"
#include "pager/soundness.h"

/* The scales that most of the picks have, or NULL. Tokens that keep theirs keep their bits. */
static struct kvp_scales *usual_scales(const struct kvp_table *table,
				       const struct kvp_new_page *page, bool *unanimous)
{
	struct kvp_scales *leader = NULL;
	uint32_t lead = 0;

	for (uint32_t i = 0; i < page->nr_picks; i++) {
		struct kvp_scales *scales =
			table->ledger->extras[kvp_pick_entry(table, page->picks[i])].scales;

		if (!lead)
			leader = scales;
		lead += scales == leader ? 1 : -1;
	}
	*unanimous = lead == page->nr_picks;
	return leader;
}

/* Leaves page->scales NULL if it needs ranges of its own. */
static int choose_shared_scales(const struct kvp_recoder *recoder, struct kvp_new_page *page)
{
	struct kvp_table *table = recoder->table;
	bool unanimous;
	int err;

	page->scales = usual_scales(table, page, &unanimous);
	if (kvp_format_scheme(page->format) != KVP_SCHEME_ROTATED) {
		page->scales = unanimous ? page->scales : NULL;
		return 0;
	}
	if (page->scales)
		return 0;
	err = recoder->lags && table->ledger->scales ?
		      kvp_calibrate_by_mail(table) :
		      kvp_calibrate_stream(table, &recoder->staging);
	page->scales = table->ledger->scales;
	return err;
}

static bool lacks_scales(const struct kvp_new_page *page)
{
	return kvp_format_is_quantized(page->format) && !page->scales;
}

/* Pages whose picks follow each other are read together. Returns the end of such a run. */
static uint32_t run_end(const struct kvp_recoder *recoder, const struct kvp_new_page *pages,
			uint32_t first, uint32_t nr_pages)
{
	uint32_t page_tokens = kvp_page_tokens(recoder->table), end = first + 1;

	nr_pages = kvp_min(nr_pages, first + recoder->staging.nr_rows / page_tokens);
	while (end < nr_pages && lacks_scales(&pages[end]) &&
	       pages[end].format == pages[first].format &&
	       pages[end].picks == pages[end - 1].picks + page_tokens)
		end++;
	return end;
}

int kvp_recode_choose_scales(const struct kvp_recoder *recoder, struct kvp_new_page *pages,
			     uint32_t nr_pages, struct kvp_scales **made)
{
	int err = 0;

	for (uint32_t i = 0; !err && i < nr_pages; i++)
		if (lacks_scales(&pages[i]))
			err = choose_shared_scales(recoder, &pages[i]);
	for (uint32_t i = 0; !err && i < nr_pages; i++) {
		if (lacks_scales(&pages[i]) && !made[i]) {
			const struct kvp_new_page *last =
				&pages[run_end(recoder, pages, i, nr_pages) - 1];

			err = kvp_calibrate_pages(
				recoder->table, &recoder->staging,
				kvp_format_scheme(pages[i].format), pages[i].picks,
				last->picks + last->nr_picks - pages[i].picks, &made[i]);
		}
		pages[i].scales = made[i] ? made[i] : pages[i].scales;
	}
	return err;
}

uint32_t kvp_recode_capacity(struct kvp_recoder *recoder, uint32_t nr_pages)
{
	const struct kvp_table *table = recoder->table;
	uint32_t index;

	while (recoder->first_vacant < table->nr_pages && table->pages[recoder->first_vacant])
		recoder->first_vacant++;
	for (index = recoder->first_vacant; nr_pages && index < table->capacity; index++)
		nr_pages -= index >= table->nr_pages || !table->pages[index];
	return table->capacity + (nr_pages ? nr_pages + 1 + table->capacity / 64 : 0);
}

uint64_t kvp_recode_metadata(const struct kvp_table *table, uint32_t nr_pages, uint32_t capacity)
{
	return nr_pages * kvp_metadata_cost(sizeof(struct kvp_page)) +
	       kvp_table_cost(table, capacity) - kvp_table_cost(table, table->capacity);
}

int kvp_recode_place(struct kvp_recoder *recoder, const struct kvp_new_page *page, uint32_t *out)
{
	struct kvp_table *table = recoder->table;
	struct kvp_pager *pager = table->seq->pager;
	uint32_t index;
	int err;

	kvp_recode_capacity(recoder, 0);
	index = recoder->first_vacant;
	err = kvp_table_place(table, index, page->format);
	if (err)
		return err;
	table->nr_slots = table->nr_pages * kvp_page_tokens(table);
	kvp_page_attach(pager, table->pages[index],
			kvp_frame_take(&pager->pool, kvp_entry_class(table, index), NULL),
			KVP_FRAME_DIRTY);
	kvp_entry_set(table, index, KVP_ENTRY_MAPPED);
	if (kvp_format_is_quantized(page->format))
		table->ledger->extras[index].scales = kvp_scales_get(page->scales);
	*out = index;
	return 0;
}

void kvp_recode_vacate(struct kvp_recoder *recoder, uint32_t index)
{
	kvp_table_vacate(recoder->table, index);
	recoder->first_vacant = kvp_min(recoder->first_vacant, index);
}

static void count_page(const struct kvp_table *table, const struct kvp_new_page *page)
{
	struct kvp_stats *stats = &table->seq->pager->stats;
	bool changed = false;

	for (uint32_t i = 0; i < page->nr_picks; i++)
		changed |=
			table->refs[kvp_pick_entry(table, page->picks[i])].format != page->format;
	stats->pages_quantized += changed;
	stats->pages_repacked += !changed;
	stats->pages_promoted += page->promoted;
}

void kvp_recode_adopt(struct kvp_recoder *recoder, const struct kvp_new_page *page, uint32_t index)
{
	struct kvp_table *table = recoder->table;
	struct kvp_ledger *ledger = table->ledger;

	count_page(table, page);
	table->refs[index].nr_tokens = page->nr_picks;
	ledger->extras[index].nr_holes = 0;
	ledger->extras[index].owner_bits = page->refused ? KVP_PAGE_REFUSED : 0;
	kvp_entry_touch(table, index);
	for (uint32_t i = 0; i < page->nr_picks; i++) {
		uint32_t from = kvp_pick_slot(page->picks[i]),
			 to = index * kvp_page_tokens(table) + i;
		uint32_t source = kvp_pick_entry(table, page->picks[i]);

		ledger->positions[to] = ledger->positions[from];
		if (ledger->has_shifts)
			ledger->shifts[to] = ledger->shifts[from];
		memcpy(kvp_ledger_state(ledger, to), kvp_ledger_state(ledger, from),
		       ledger->nr_words * sizeof(uint32_t));
		kvp_ledger_punch(table, from);
		if (!kvp_ledger_live(table, source))
			kvp_recode_vacate(recoder, source);
	}
	ledger->nr_tokens += page->nr_picks;
	kvp_background_poke(table->seq->pager);
}

/* One page on its way, by way of a bay. */
struct staged {
	struct kvp_recoder *recoder;
	struct kvp_new_page page;
	struct kvp_order order;
	struct kvp_bay bay;
	struct kvp_coding_error *errors;
};

/* Fills the bay's page, in a better format if need be. */
static int stage(struct staged *staged)
{
	const struct kvp_recoder *recoder = staged->recoder;
	struct kvp_new_page *page = &staged->page;

	for (;; kvp_page_promote(recoder, page)) {
		struct kvp_gathering gathering =
			kvp_new_page_gathering(page, staged->bay.pages, staged->errors);
		int err = kvp_gather(recoder->table, &gathering, 1, &staged->order);

		if (!gathering.errors)
			return err;
		err = kvp_order_wait(recoder->table->seq->pager->backend, &staged->order, err);
		if (err || kvp_page_is_sound(recoder, page, staged->errors))
			return err;
	}
}

/* Finds an entry and a free frame. They are the caller's until it next drops the lock. */
static int make_room(struct kvp_recoder *recoder, struct kvp_class *class, bool frees_sources)
{
	struct kvp_table *table = recoder->table;
	struct kvp_pager *pager = table->seq->pager;
	uint32_t capacity = kvp_recode_capacity(recoder, 1);
	struct kvp_demand demand = { .page_bytes = class->frame_bytes,
				     .metadata_bytes = kvp_recode_metadata(table, 1, capacity),
				     .from_reserve = frees_sources,
				     .holds_scratch = true };
	struct kvp_need need = { .class = class,
				 .nr_frames = 1,
				 .dirty_bytes = class->frame_bytes,
				 .metadata_bytes = demand.metadata_bytes };

	for (;;) {
		int err = kvp_budget_admit(pager, &demand);

		if (!err && kvp_room_ready(pager, &need))
			return kvp_table_resize(table, capacity);
		if (!err)
			err = kvp_room_wait(pager, &need);
		if (err)
			return err;
	}
}

/* Needs the lock. Copies the bay's page into a frame. A twin stays archived, so frees none. */
static int install(struct staged *staged)
{
	struct kvp_recoder *recoder = staged->recoder;
	const struct kvp_new_page *page = &staged->page;
	struct kvp_table *table = recoder->table;
	struct kvp_backend *backend = table->seq->pager->backend;
	uint32_t index;
	int err = make_room(recoder, kvp_table_class(table, page->format),
			    recoder->sharers_follow ||
				    table->pages[kvp_pick_entry(table, page->picks[0])]->refs == 1);

	if (!err)
		err = kvp_recode_place(recoder, page, &index);
	if (err)
		return err;
	staged->order.fence = kvp_max(staged->order.fence, table->fence);
	err = backend->ops->copy(
		backend, &staged->order,
		&(struct kvp_copy){
			kvp_frame_data(table->pages[index]->frame), staged->bay.pages,
			kvp_coded_page_bytes(&table->ledger->layer->layout, page->format) },
		1);
	table->fence = staged->order.fence;
	if (err)
		kvp_recode_vacate(recoder, index);
	else
		kvp_recode_adopt(recoder, page, index);
	return err;
}

static int stage_and_install(struct staged *staged)
{
	const struct kvp_recoder *recoder = staged->recoder;
	struct kvp_pager *pager = recoder->table->seq->pager;
	int err = kvp_bay_open(&staged->bay, recoder->table, &recoder->staging, 1, &staged->order);

	if (!err)
		err = stage(staged);
	if (!err) {
		pthread_mutex_lock(&pager->lock);
		err = install(staged);
		pthread_mutex_unlock(&pager->lock);
	}
	kvp_bay_close(&staged->bay, pager, &staged->order);
	return err;
}

int kvp_recode(struct kvp_recoder *recoder, const struct kvp_new_page *page)
{
	struct kvp_pager *pager = recoder->table->seq->pager;
	struct kvp_coding_error errors[KVP_LAYOUT_MAX_TOKENS];
	struct staged staged = { recoder, *page, { .queue = KVP_QUEUE_COMPUTE }, .errors = errors };
	void *loan;
	int err;

	if (pager->backend->host_memory)
		return stage_and_install(&staged);
	pthread_mutex_lock(&pager->lock);
	err = kvp_dma_borrow(pager, page->nr_picks * sizeof(*errors), &loan);
	pthread_mutex_unlock(&pager->lock);
	if (err)
		return err;
	staged.errors = loan;
	err = stage_and_install(&staged);
	pthread_mutex_lock(&pager->lock);
	kvp_dma_return(pager, loan);
	pthread_mutex_unlock(&pager->lock);
	return err;
}
