/* recode.c - move some of a table's tokens into one new page. */
#include "pager/recode.h"

#include <float.h>
#include <math.h>
#include <string.h>

#include "base/order.h"
#include "pager/background.h"
#include "pager/budget.h"
#include "pager/calibrate.h"
#include "pager/room.h"

/* Relative errors, well above those of Gaussian channels: .008, .11 and .35 to .7. */
static const float error_limits[KVP_NR_CODES] = { 0, 0.05f, 0.3f, 0.9f };
/* In nats. Keys that are coded well can still be ruinous under very large queries. */
static const float logit_limits[KVP_NR_CODES] = { 0, 1.5f, 1.5f, 5 };

static uint32_t entry_of(const struct kvp_table *table, uint64_t pick)
{
	return kvp_pick_slot(pick) / kvp_page_tokens(table);
}

/* The scales that most of the picks have, or NULL. Tokens that keep theirs keep their bits. */
static struct kvp_scales *usual_scales(const struct kvp_table *table,
				       const struct kvp_new_page *page, bool *unanimous)
{
	struct kvp_scales *leader = NULL;
	uint32_t lead = 0;

	for (uint32_t i = 0; i < page->nr_picks; i++) {
		struct kvp_scales *scales =
			table->ledger->extras[entry_of(table, page->picks[i])].scales;

		if (!lead)
			leader = scales;
		lead += scales == leader ? 1 : -1;
	}
	*unanimous = lead == page->nr_picks;
	return leader;
}

/* *@made is set, as is page->scales, if they are new. */
static int choose_scales(const struct kvp_recoder *recoder, struct kvp_new_page *page,
			 struct kvp_scales **made)
{
	enum kvp_scheme scheme = kvp_format_scheme(page->format);
	struct kvp_table *table = recoder->table;
	bool unanimous;
	int err;

	page->scales = usual_scales(table, page, &unanimous);
	if (page->scales && (unanimous || scheme == KVP_SCHEME_ROTATED))
		return 0;
	if (scheme == KVP_SCHEME_ROTATED) {
		err = kvp_calibrate_stream(table, &recoder->staging);
		page->scales = table->ledger->scales;
		return err;
	}
	err = kvp_calibrate_ranges(table, &recoder->staging, scheme, page->picks, page->nr_picks,
				   made);
	page->scales = *made;
	return err;
}

/*
 * Each token's error counts against its own size, so a huge one cannot hide
 * what it does to the others. A tiny one counts against the median.
 */
static bool side_is_sound(const float *energies, const float *errors, uint32_t nr_tokens,
			  float limit)
{
	uint64_t keys[KVP_LAYOUT_MAX_TOKENS];
	float least, sum = 0;

	for (uint32_t i = 0; i < nr_tokens; i++)
		keys[i] = kvp_float_bits(energies[i]);
	least = fmaxf(kvp_float_from_bits(kvp_select(keys, nr_tokens, nr_tokens / 2)), FLT_MIN);
	for (uint32_t i = 0; i < nr_tokens; i++)
		sum += errors[i] / (energies[i] > least ? energies[i] : least);
	return sum <= limit * limit * (float)nr_tokens;
}

static bool is_sound(const struct kvp_recoder *recoder, const struct kvp_new_page *page,
		     const struct kvp_coding_error *errors)
{
	const struct kvp_spread *spread = &recoder->table->ledger->spread;
	enum kvp_code keys = kvp_format_keys(page->format),
		      values = kvp_format_values(page->format);
	float energies[KVP_LAYOUT_MAX_TOKENS], changes[KVP_LAYOUT_MAX_TOKENS];
	float given = recoder->ladder->max_error, key_error = 0;

	for (uint32_t i = 0; i < page->nr_picks; i++) {
		energies[i] = errors[i].key_energy;
		changes[i] = errors[i].key_error;
		key_error += changes[i] / (float)page->nr_picks;
	}
	if (keys &&
	    !side_is_sound(energies, changes, page->nr_picks, given ? given : error_limits[keys]))
		return false;
	if (keys && !given &&
	    key_error * spread->logits > logit_limits[keys] * logit_limits[keys] * spread->keys)
		return false;
	for (uint32_t i = 0; i < page->nr_picks; i++) {
		energies[i] = errors[i].value_energy;
		changes[i] = errors[i].value_error;
	}
	return !values || side_is_sound(energies, changes, page->nr_picks,
					given ? given : error_limits[values]);
}

static uint8_t fallback(const struct kvp_recoder *recoder, const struct kvp_new_page *page)
{
	uint8_t source = recoder->table->refs[entry_of(recoder->table, page->picks[0])].format;
	const struct kvp_ladder *ladder = recoder->ladder;

	/* Keys that were coded ahead of their values cannot regain what they lost. */
	if (source != page->format && kvp_format_keys(source) && !kvp_format_values(source) &&
	    kvp_format_keys(source) == kvp_format_keys(page->format))
		return source;
	for (uint32_t rung = 1; rung < ladder->nr_rungs; rung++)
		if (ladder->formats[rung] == page->format)
			return ladder->formats[rung - 1];
	return ladder->formats[0];
}

/* Fills the staging page, in a better format if need be. */
static int stage(const struct kvp_recoder *recoder, struct kvp_new_page *page)
{
	struct kvp_coding_error errors[KVP_LAYOUT_MAX_TOKENS];

	for (;;) {
		bool quantized = kvp_format_is_quantized(page->format);
		struct kvp_coded_page to = { recoder->staging.page, quantized ? page->scales : NULL,
					     page->format };
		int err = kvp_gather(recoder->table, page->picks, page->nr_picks, &to,
				     quantized ? errors : NULL);

		if (err || !quantized || is_sound(recoder, page, errors))
			return err;
		page->format = fallback(recoder, page);
		page->refused = true;
	}
}

/* Finds an entry and a free frame. They are the caller's until it next drops the lock. */
static int make_room(struct kvp_recoder *recoder, struct kvp_class *class, bool frees_sources)
{
	struct kvp_table *table = recoder->table;
	struct kvp_pager *pager = table->seq->pager;
	struct kvp_demand demand = { .page_bytes = class->frame_bytes,
				     .from_reserve = frees_sources,
				     .holds_scratch = true };
	struct kvp_need need = { .class = class,
				 .nr_frames = 1,
				 .dirty_bytes = class->frame_bytes };
	uint32_t capacity = table->capacity;

	while (recoder->first_vacant < table->nr_pages && table->pages[recoder->first_vacant])
		recoder->first_vacant++;
	if (recoder->first_vacant == capacity)
		capacity += 2 + capacity / 64;
	need.metadata_bytes = demand.metadata_bytes = kvp_metadata_cost(sizeof(struct kvp_page)) +
						      kvp_table_cost(table, capacity) -
						      kvp_table_cost(table, table->capacity);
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

static void transfer_slots(struct kvp_recoder *recoder, const struct kvp_new_page *page,
			   uint32_t index)
{
	struct kvp_table *table = recoder->table;
	struct kvp_ledger *ledger = table->ledger;

	for (uint32_t i = 0; i < page->nr_picks; i++) {
		uint32_t from = kvp_pick_slot(page->picks[i]),
			 to = index * kvp_page_tokens(table) + i;
		uint32_t source = entry_of(table, page->picks[i]);

		ledger->positions[to] = ledger->positions[from];
		if (ledger->has_shifts)
			ledger->shifts[to] = ledger->shifts[from];
		memcpy(kvp_ledger_state(ledger, to), kvp_ledger_state(ledger, from),
		       ledger->nr_words * sizeof(uint32_t));
		kvp_ledger_punch(table, from);
		if (!kvp_ledger_live(table, source)) {
			kvp_table_vacate(table, source);
			recoder->first_vacant = kvp_min(recoder->first_vacant, source);
		}
	}
	ledger->nr_tokens += page->nr_picks;
}

static void count_page(const struct kvp_table *table, const struct kvp_new_page *page)
{
	struct kvp_stats *stats = &table->seq->pager->stats;
	bool changed = false;

	for (uint32_t i = 0; i < page->nr_picks; i++)
		changed |= table->refs[entry_of(table, page->picks[i])].format != page->format;
	stats->pages_quantized += changed;
	stats->pages_repacked += !changed;
}

/* Needs the lock. Copies the staging page into a frame, by @order. */
static int install(struct kvp_recoder *recoder, const struct kvp_new_page *page,
		   struct kvp_order *order)
{
	struct kvp_table *table = recoder->table;
	struct kvp_pager *pager = table->seq->pager;
	struct kvp_class *class = kvp_table_class(table, page->format);
	int err = make_room(recoder, class,
			    recoder->sharers_follow ||
				    table->pages[entry_of(table, page->picks[0])]->refs == 1);
	uint32_t index = recoder->first_vacant;

	if (!err)
		err = kvp_table_place(table, index, page->format);
	if (err)
		return err;
	table->nr_slots = table->nr_pages * kvp_page_tokens(table);
	kvp_page_attach(pager, table->pages[index], kvp_frame_take(&pager->pool, class, NULL),
			KVP_FRAME_DIRTY);
	kvp_entry_set(table, index, KVP_ENTRY_MAPPED);
	order->fence = table->fence;
	err = pager->backend->ops->copy(
		pager->backend, order,
		&(struct kvp_copy){
			kvp_frame_data(table->pages[index]->frame), recoder->staging.page,
			kvp_coded_page_bytes(&table->ledger->layer->layout, page->format) },
		1);
	if (err) {
		kvp_table_vacate(table, index);
		return err;
	}
	table->fence = order->fence;
	table->refs[index].nr_tokens = page->nr_picks;
	table->ledger->extras[index] = (struct kvp_page_extra){
		.scales =
			kvp_format_is_quantized(page->format) ? kvp_scales_get(page->scales) : NULL,
		.owner_bits = page->refused ? KVP_PAGE_REFUSED : 0,
	};
	count_page(table, page);
	transfer_slots(recoder, page, index);
	kvp_background_poke(pager);
	return 0;
}

int kvp_recode(struct kvp_recoder *recoder, const struct kvp_new_page *wanted)
{
	struct kvp_pager *pager = recoder->table->seq->pager;
	struct kvp_order order = { .queue = KVP_QUEUE_COMPUTE };
	struct kvp_new_page page = *wanted;
	struct kvp_scales *made = NULL;
	int err = 0, wait_err;

	if (kvp_format_is_quantized(page.format) && !page.scales)
		err = choose_scales(recoder, &page, &made);
	if (!err)
		err = stage(recoder, &page);
	pthread_mutex_lock(&pager->lock);
	if (!err)
		err = install(recoder, &page, &order);
	pager->stats.pages_promoted += !err && page.format != wanted->format;
	kvp_scales_put(pager, made);
	pthread_mutex_unlock(&pager->lock);
	/* The staging page is about to be used again. */
	wait_err = order.fence ? pager->backend->ops->wait(pager->backend, order.fence) : 0;
	return err ? err : wait_err;
}
