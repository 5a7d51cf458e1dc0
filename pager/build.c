/* build.c - have a device make new pages in batches, and judge them later. */
#include "pager/build.h"

#include <assert.h>
#include <string.h>

#include "pager/budget.h"
#include "pager/pin.h"
#include "pager/room.h"
#include "pager/soundness.h"

struct shadow {
	struct kvp_new_page page; /* its picks have the slots that they had then */
	uint32_t index; /* its entry then */
	uint64_t *picks;
	struct kvp_coding_error *errors;
};

/* The shadows' errors follow it, and then their picks. */
struct build_letter {
	struct kvp_letter letter;
	struct kvp_recoder recoder;
	uint64_t page_bytes;
	uint32_t nr_shadows;
	struct shadow shadows[];
};

static uint32_t count_quantized(const struct kvp_new_page *pages, uint32_t nr_pages)
{
	uint32_t count = 0;

	for (uint32_t i = 0; i < nr_pages; i++)
		count += kvp_format_is_quantized(pages[i].format);
	return count;
}

static struct build_letter *create_letter(const struct kvp_recoder *recoder, uint32_t nr_shadows)
{
	size_t page_tokens = kvp_page_tokens(recoder->table), nr_tokens = nr_shadows * page_tokens;
	size_t head_bytes =
		kvp_round_up(sizeof(struct build_letter) + nr_shadows * sizeof(struct shadow), 64);
	struct build_letter *build = kvp_letter_create(
		recoder->table->seq,
		head_bytes + nr_tokens * (sizeof(struct kvp_coding_error) + sizeof(uint64_t)),
		KVP_URGENCY_BUILD);
	struct kvp_coding_error *errors;

	if (!build)
		return NULL;
	errors = (void *)((char *)build + head_bytes);
	build->recoder = (struct kvp_recoder){ recoder->table, recoder->ladder,
					       .sharers_follow = recoder->sharers_follow };
	build->page_bytes = build->nr_shadows = 0;
	for (uint32_t i = 0; i < nr_shadows; i++)
		build->shadows[i] = (struct shadow){
			.errors = errors + i * page_tokens,
			.picks = (uint64_t *)(void *)(errors + nr_tokens) + i * page_tokens,
		};
	return build;
}

/* Whether there is room for the pages and their entries until the lock is next dropped. */
static bool admit(struct kvp_recoder *recoder, const struct kvp_new_page *pages, uint32_t nr_pages)
{
	struct kvp_table *table = recoder->table;
	uint32_t capacity = kvp_recode_capacity(recoder, nr_pages);
	struct kvp_demand demand = {
		.metadata_bytes = kvp_recode_metadata(table, nr_pages, capacity),
		.holds_scratch = true,
	};

	for (uint32_t i = 0; i < nr_pages; i++)
		demand.page_bytes += kvp_table_class(table, pages[i].format)->frame_bytes;
	demand.pinned_bytes = table->seq->pinned ? demand.page_bytes : 0;
	return !kvp_budget_admit(table->seq->pager, &demand) && !kvp_table_resize(table, capacity);
}

static bool can_start(const struct kvp_table *table, const struct kvp_new_page *page)
{
	struct kvp_class *class = kvp_table_class(table, page->format);
	struct kvp_need need = { .class = class,
				 .nr_frames = 1,
				 .dirty_bytes = class->frame_bytes,
				 .metadata_bytes = kvp_metadata_cost(sizeof(struct kvp_page)) };

	return kvp_picks_are_mapped(table, page->picks, page->nr_picks) &&
	       kvp_room_ready(table->seq->pager, &need);
}

/* Makes the placed entry @index a shadow. Returns where its errors go. */
static struct kvp_coding_error *add_shadow(struct build_letter *build,
					   const struct kvp_new_page *page, uint32_t index)
{
	struct shadow *shadow = &build->shadows[build->nr_shadows++];
	struct kvp_table *table = build->recoder.table;
	uint32_t *positions = table->ledger->positions + (size_t)index * kvp_page_tokens(table);

	shadow->page = *page;
	shadow->page.picks = memcpy(shadow->picks, page->picks, page->nr_picks * sizeof(uint64_t));
	shadow->index = index;
	for (uint32_t i = 0; i < page->nr_picks; i++)
		positions[i] = kvp_pick_position(page->picks[i]) | KVP_HOLE;
	table->refs[index].nr_tokens = table->ledger->extras[index].nr_holes = page->nr_picks;
	table->ledger->extras[index].owner_bits = KVP_PAGE_SHADOW;
	build->page_bytes += kvp_entry_class(table, index)->frame_bytes;
	return shadow->errors;
}

static void post(struct build_letter *build, uint64_t fence, int err)
{
	struct kvp_mail *mail = kvp_seq_mail(build->letter.seq);

	if (!build->nr_shadows) {
		kvp_dma_put(build->letter.seq->pager, build, 0);
		return;
	}
	mail->shadow_bytes += err ? 0 : build->page_bytes;
	kvp_letter_post(&build->letter, &mail->builds, fence, err);
}

/* Queues the first of the admitted pages, as far as that takes no wait. Returns how many. */
static int start_admitted(struct kvp_recoder *recoder, const struct kvp_new_page *pages,
			  uint32_t nr_pages, struct build_letter *build)
{
	struct kvp_order order = { .queue = KVP_QUEUE_COMPUTE };
	struct kvp_gathering gatherings[KVP_MAX_GATHERINGS];
	struct kvp_table *table = recoder->table;
	uint32_t entries[KVP_MAX_GATHERINGS], n = 0;
	int err = 0;

	for (; n < nr_pages && can_start(table, &pages[n]) &&
	       !kvp_recode_place(recoder, &pages[n], &entries[n]);
	     n++)
		gatherings[n] =
			kvp_new_page_gathering(&pages[n], table->refs[entries[n]].data,
					       kvp_format_is_quantized(pages[n].format) ?
						       add_shadow(build, &pages[n], entries[n]) :
						       NULL);
	if (n)
		err = kvp_gather_mapped(table, gatherings, n, &order);
	for (uint32_t i = 0; i < n; i++) {
		if (err)
			kvp_recode_vacate(recoder, entries[i]);
		else if (!gatherings[i].errors)
			kvp_recode_adopt(recoder, &pages[i], entries[i]);
	}
	if (build)
		post(build, order.fence, err);
	return err ? err : (int)n;
}

/* Whether the first page's sources are mapped, or now are. */
static bool read_sources(struct kvp_table *table, const struct kvp_new_page *pages,
			 uint32_t nr_pages)
{
	struct kvp_gathering sources[KVP_MAX_GATHERINGS];

	if (kvp_picks_are_mapped(table, pages->picks, pages->nr_picks))
		return true;
	for (uint32_t i = 0; i < nr_pages; i++)
		sources[i] = kvp_new_page_gathering(&pages[i], NULL, NULL);
	kvp_gather_read_ahead(table, sources, nr_pages);
	return kvp_picks_are_mapped(table, pages->picks, pages->nr_picks);
}

/* Needs the lock. Returns how many of the first pages it has queued, or an error. */
static int start(struct kvp_recoder *recoder, const struct kvp_new_page *pages, uint32_t nr_pages)
{
	if (!read_sources(recoder->table, pages, nr_pages))
		return 0;
	for (; nr_pages; nr_pages /= 2) {
		uint32_t nr_shadows = count_quantized(pages, nr_pages);
		struct build_letter *build = nr_shadows ? create_letter(recoder, nr_shadows) : NULL;

		if ((build || !nr_shadows) && admit(recoder, pages, nr_pages))
			return start_admitted(recoder, pages, nr_pages, build);
		if (build)
			kvp_dma_put(recoder->table->seq->pager, build, 0);
	}
	return 0;
}

static int recode_unlocked(struct kvp_recoder *recoder, const struct kvp_new_page *page)
{
	struct kvp_pager *pager = recoder->table->seq->pager;
	int err;

	pthread_mutex_unlock(&pager->lock);
	err = kvp_recode(recoder, page);
	pthread_mutex_lock(&pager->lock);
	return err;
}

/* Brings the shadow's entry and slots up to date. False if a truncation has dropped it. */
static bool locate(const struct kvp_table *table, struct shadow *shadow)
{
	uint32_t page_tokens = kvp_page_tokens(table), nr_left = table->nr_pages;
	uint32_t mark = kvp_pick_position(shadow->picks[0]) | KVP_HOLE;

	/* Entries move down, but for the last. Tokens keep their places within pages. */
	shadow->index = kvp_min(shadow->index, table->nr_pages - 1);
	for (; nr_left; nr_left--) {
		if ((table->ledger->extras[shadow->index].owner_bits & KVP_PAGE_SHADOW) &&
		    table->ledger->positions[(size_t)shadow->index * page_tokens] == mark)
			break;
		shadow->index = (shadow->index ? shadow->index : table->nr_pages) - 1;
	}
	if (!nr_left)
		return false;
	shadow->page.nr_picks = table->refs[shadow->index].nr_tokens;
	for (uint32_t i = 0; i < shadow->page.nr_picks; i++) {
		uint32_t position = kvp_pick_position(shadow->picks[i]);
		uint32_t slot = kvp_ledger_find(table, position, kvp_pick_slot(shadow->picks[i]),
						page_tokens);

		assert(slot != KVP_NO_TOKEN); /* S2 */
		shadow->picks[i] = kvp_pick(position, slot);
	}
	return true;
}

/* On failure its tokens stay as they were. */
static int rebuild(struct kvp_recoder *recoder, struct shadow *shadow)
{
	struct kvp_scales *scales = kvp_scales_get(shadow->page.scales);
	int result;

	kvp_recode_vacate(recoder, shadow->index);
	kvp_page_promote(recoder, &shadow->page);
	result = start(recoder, &shadow->page, 1);
	if (!result)
		result = recode_unlocked(recoder, &shadow->page);
	kvp_scales_put(recoder->table->seq->pager, scales);
	return result < 0 ? result : 0;
}

static int finish_shadow(struct kvp_recoder *recoder, struct shadow *shadow)
{
	struct kvp_pager *pager = recoder->table->seq->pager;
	bool found, sound;

	pthread_mutex_unlock(&pager->lock);
	found = locate(recoder->table, shadow);
	sound = found && kvp_page_is_sound(recoder, &shadow->page, shadow->errors);
	pthread_mutex_lock(&pager->lock);
	if (sound)
		kvp_recode_adopt(recoder, &shadow->page, shadow->index);
	return found && !sound ? rebuild(recoder, shadow) : 0;
}

static struct build_letter *letter_at(struct kvp_list *at)
{
	return container_of(at, struct build_letter, letter.link);
}

/* A table's letters are mostly neighbours, so it is tidied once. The @open one is not. */
static void finish_letters(struct kvp_list *letters, const struct kvp_table *open,
			   struct kvp_first_error *failure)
{
	kvp_list_for_each(at, letters) {
		struct build_letter *build = letter_at(at);
		struct kvp_table *table = build->recoder.table;

		kvp_seq_mail(table->seq)->shadow_bytes -= build->page_bytes;
		for (uint32_t i = 0; i < build->nr_shadows; i++)
			kvp_first_error_note(failure,
					     finish_shadow(&build->recoder, &build->shadows[i]));
		if (table != open &&
		    (at->next == letters || letter_at(at->next)->recoder.table != table))
			kvp_ledger_tidy(table);
	}
}

/* @open is a table that is being repacked, so that its slots must stay; or NULL. */
static int finish(struct kvp_seq *seq, bool waits, const struct kvp_table *open)
{
	struct kvp_first_error failure = { 0 };
	struct kvp_list letters;
	int err;

	do {
		err = kvp_mail_take(seq->pager, &kvp_seq_mail(seq)->builds, waits, &letters);
		kvp_first_error_note(&failure, err);
		finish_letters(&letters, open, &failure);
		kvp_mail_free(seq->pager, &letters);
	} while (!err && waits && kvp_builds_pending(seq));
	return kvp_first_error_raise(&failure);
}

int kvp_builds_finish(struct kvp_seq *seq, bool waits)
{
	int err;

	if (!kvp_builds_pending(seq))
		return 0;
	err = finish(seq, waits, NULL);
	kvp_pin_recount(seq);
	return err;
}

int kvp_build(struct kvp_recoder *recoder, const struct kvp_new_page *pages, uint32_t nr_pages)
{
	struct kvp_seq *seq = recoder->table->seq;
	struct kvp_pager *pager = seq->pager;
	int result = 0;

	pthread_mutex_lock(&pager->lock);
	for (uint32_t done = 0; result >= 0 && done < nr_pages; done += result) {
		bool crowds = !recoder->lags && kvp_builds_pending(seq) &&
			      kvp_seq_mail(seq)->shadow_bytes >= pager->plan.reserve_bytes;

		result = crowds ? 0 : start(recoder, pages + done, nr_pages - done);
		if (!result && kvp_builds_pending(seq)) {
			result = finish(seq, true, recoder->table);
			recoder->first_vacant = 0;
		} else if (!result) {
			result = recode_unlocked(recoder, pages + done);
			result = result ? result : 1;
		}
	}
	pthread_mutex_unlock(&pager->lock);
	return result < 0 ? result : 0;
}
