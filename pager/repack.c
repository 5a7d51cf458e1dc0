/* repack.c - decide which tokens go into which new pages. */
#include "pager/repack.h"

#include <assert.h>
#include <string.h>

#include "base/order.h"
#include "pager/build.h"
#include "pager/calibrate.h"

/* Each rung and one format beside the ladder, refused or not. */
#define MAX_GROUPS (2 * (KVP_MAX_RUNGS + 1))

/* Pages whose tokens can be mixed without changing a format. */
struct group {
	uint8_t format;
	bool refused;
	bool loses_tokens; /* to another group */
	uint32_t nr_pages; /* in which tokens stay */
	uint32_t nr_staying;
	uint32_t nr_arriving; /* includes those of dissolved pages, once they are chosen */

	/* Pages with fewer staying tokens than this are dissolved, and some with so many. */
	uint32_t dissolved_fill;
	uint32_t nr_dissolved_at_fill;

	uint64_t *picks; /* for the new pages */
	uint32_t nr_picks;
	struct kvp_scales *scales; /* if they share a block of their own */
};

struct plan {
	struct kvp_repack *repack;
	struct kvp_table *table;
	struct group groups[MAX_GROUPS];
	uint32_t nr_groups;
	bool has_dead_pages;
};

static struct group *group_for(struct plan *plan, uint8_t format, bool refused)
{
	struct group *group = plan->groups;

	for (; group < plan->groups + plan->nr_groups; group++)
		if (group->format == format && group->refused == refused)
			return group;
	assert(plan->nr_groups < MAX_GROUPS);
	plan->nr_groups++;
	*group = (struct group){ .format = format, .refused = refused };
	return group;
}

static struct group *group_of(struct plan *plan, uint32_t index)
{
	return group_for(plan, plan->table->refs[index].format,
			 plan->table->ledger->extras[index].owner_bits & KVP_PAGE_REFUSED);
}

/* The format that the slot's token is to change to, or 0. */
static uint8_t wish_at(const struct plan *plan, uint32_t slot)
{
	const uint8_t *wishes = plan->repack->wishes;

	return wishes && !(plan->table->ledger->positions[slot] & KVP_HOLE) ? wishes[slot] : 0;
}

/* Also leaves the number of tokens that stay in each page in repack->spare. */
static void take_stock(struct plan *plan)
{
	const struct kvp_table *table = plan->table;
	uint32_t page_tokens = kvp_page_tokens(table);

	for (uint32_t i = 0; i < table->nr_pages; i++) {
		uint32_t nr_staying = kvp_ledger_live(table, i);
		struct group *group = group_of(plan, i);

		plan->has_dead_pages |= !nr_staying;
		/* Counted as empty, it is neither spare nor dissolved. */
		if (table->ledger->extras[i].owner_bits & KVP_PAGE_FROZEN) {
			plan->repack->spare[i] = 0;
			continue;
		}
		for (uint32_t slot = i * page_tokens;
		     plan->repack->wishes && slot < (i + 1) * page_tokens; slot++) {
			if (!wish_at(plan, slot))
				continue;
			group_for(plan, wish_at(plan, slot), false)->nr_arriving++;
			group->loses_tokens = true;
			nr_staying--;
		}
		group->nr_pages += nr_staying > 0;
		group->nr_staying += nr_staying;
		plan->repack->spare[i] = nr_staying;
	}
}

/* The emptiest pages go first: they free the most for the least copying. */
static void choose_dissolved(struct plan *plan, struct group *group)
{
	uint32_t page_tokens = kvp_page_tokens(plan->table), nr_pages = group->nr_pages;
	uint32_t nr_needed = kvp_div_up(group->nr_staying + group->nr_arriving, page_tokens);
	/* Pages of the table's own format are the dear ones, and few. */
	bool tight = !plan->repack->spare_share ||
		     (group->loses_tokens && group->format == plan->table->format);
	uint32_t tolerance = tight ? 0 : (nr_needed + 8) / plan->repack->spare_share;
	uint32_t nr_with_fill[KVP_LAYOUT_MAX_TOKENS + 1];

	/* Segments have ranges of their own, so mixing them would code their tokens again. */
	if (kvp_format_scheme(group->format) == KVP_SCHEME_RANGED ||
	    nr_pages + kvp_div_up(group->nr_arriving, page_tokens) <= nr_needed + tolerance)
		return;
	memset(nr_with_fill, 0, sizeof(nr_with_fill));
	for (uint32_t i = 0; i < plan->table->nr_pages; i++)
		nr_with_fill[plan->repack->spare[i]] += group_of(plan, i) == group;
	group->dissolved_fill = 1;
	while (nr_pages + kvp_div_up(group->nr_arriving, page_tokens) > nr_needed + tolerance / 4) {
		while (group->nr_dissolved_at_fill == nr_with_fill[group->dissolved_fill]) {
			group->dissolved_fill++;
			group->nr_dissolved_at_fill = 0;
		}
		group->nr_dissolved_at_fill++;
		group->nr_arriving += group->dissolved_fill;
		nr_pages--;
	}
}

static bool is_dissolved(struct group *group, uint32_t fill)
{
	if (fill != group->dissolved_fill || !group->nr_dissolved_at_fill)
		return fill < group->dissolved_fill;
	group->nr_dissolved_at_fill--;
	return true;
}

static void collect_picks(struct plan *plan)
{
	const struct kvp_table *table = plan->table;
	const uint32_t *positions = table->ledger->positions;
	uint32_t page_tokens = kvp_page_tokens(table);
	uint64_t *picks = plan->repack->picks;

	for (struct group *group = plan->groups; group < plan->groups + plan->nr_groups; group++) {
		group->picks = picks;
		picks += group->nr_arriving;
	}
	for (uint32_t i = 0; i < table->nr_pages; i++) {
		struct group *own = group_of(plan, i);
		bool dissolved = is_dissolved(own, plan->repack->spare[i]);

		if ((table->ledger->extras[i].owner_bits & KVP_PAGE_FROZEN) ||
		    (!dissolved && plan->repack->spare[i] == kvp_ledger_live(table, i)))
			continue;
		for (uint32_t slot = i * page_tokens; slot < (i + 1) * page_tokens; slot++) {
			uint8_t wish = wish_at(plan, slot);
			struct group *group = wish ? group_for(plan, wish, false) : own;

			if (wish || (dissolved && !(positions[slot] & KVP_HOLE)))
				group->picks[group->nr_picks++] = kvp_pick(positions[slot], slot);
		}
	}
	for (struct group *group = plan->groups; group < plan->groups + plan->nr_groups; group++)
		kvp_sort(group->picks, plan->repack->spare, group->nr_picks);
}

/* Groups advance together through the positions, so that old pages come free as new ones fill. */
static struct group *oldest_group(struct plan *plan)
{
	struct group *oldest = NULL;

	for (struct group *group = plan->groups; group < plan->groups + plan->nr_groups; group++)
		if (group->nr_picks && (!oldest || *group->picks < *oldest->picks))
			oldest = group;
	return oldest;
}

static int next_page(struct plan *plan, struct group *group, struct kvp_new_page *page)
{
	int err = 0;

	if (kvp_format_scheme(group->format) == KVP_SCHEME_RANGED && !group->scales)
		err = kvp_calibrate_ranges(plan->table, &plan->repack->recoder.staging,
					   KVP_SCHEME_RANGED, group->picks, group->nr_picks,
					   &group->scales);
	*page = (struct kvp_new_page){
		.picks = group->picks,
		.nr_picks = kvp_min(group->nr_picks, kvp_page_tokens(plan->table)),
		.format = group->format,
		.refused = group->refused,
		.scales = group->scales,
	};
	group->picks += page->nr_picks;
	group->nr_picks -= page->nr_picks;
	return err;
}

/* A device takes many at once. The host is better off with each page while it is in the cache. */
static int write_pages(struct plan *plan)
{
	struct kvp_recoder *recoder = &plan->repack->recoder;
	struct kvp_pager *pager = plan->table->seq->pager;
	uint32_t most = pager->backend->host_memory ? 1 : KVP_MAX_GATHERINGS, nr_pages = 0;
	struct kvp_new_page pages[KVP_MAX_GATHERINGS];
	struct kvp_scales *made[KVP_MAX_GATHERINGS];
	struct group *group;
	int err = 0;

	for (; !err && nr_pages < most && (group = oldest_group(plan)); nr_pages++) {
		err = next_page(plan, group, &pages[nr_pages]);
		made[nr_pages] = NULL;
	}
	if (!err)
		err = kvp_recode_choose_scales(recoder, pages, nr_pages, made);
	if (!err)
		err = pager->backend->host_memory ? kvp_recode(recoder, pages) :
						    kvp_build(recoder, pages, nr_pages);
	pthread_mutex_lock(&pager->lock);
	for (uint32_t i = 0; i < nr_pages; i++)
		kvp_scales_put(pager, made[i]);
	pthread_mutex_unlock(&pager->lock);
	return err;
}

static void drop_dead_pages(struct kvp_table *table)
{
	pthread_mutex_lock(&table->seq->pager->lock);
	for (uint32_t i = 0; i < table->nr_pages; i++)
		if (!kvp_ledger_live(table, i))
			kvp_table_vacate(table, i);
	pthread_mutex_unlock(&table->seq->pager->lock);
}

int kvp_repack(struct kvp_repack *repack)
{
	struct kvp_table *table = repack->recoder.table;
	struct kvp_pager *pager = table->seq->pager;
	struct plan plan;
	struct group *group;
	int err = 0;

	plan.repack = repack;
	plan.table = table;
	plan.nr_groups = 0;
	plan.has_dead_pages = false;
	take_stock(&plan);
	repack->changed = plan.has_dead_pages;
	for (group = plan.groups; group < plan.groups + plan.nr_groups; group++) {
		choose_dissolved(&plan, group);
		repack->changed |= group->nr_arriving > 0;
	}
	if (!repack->changed)
		return 0;

	collect_picks(&plan);
	drop_dead_pages(table);
	repack->recoder.first_vacant = 0;
	while (!err && oldest_group(&plan))
		err = write_pages(&plan);
	pthread_mutex_lock(&pager->lock);
	for (group = plan.groups; group < plan.groups + plan.nr_groups; group++)
		kvp_scales_put(pager, group->scales);
	kvp_ledger_tidy(table);
	pthread_mutex_unlock(&pager->lock);
	return err;
}
