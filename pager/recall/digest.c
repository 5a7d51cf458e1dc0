/* digest.c - add, share and cut the folios of a stream's summaries. */
#include "pager/recall/digest.h"

#include "kernels/bounds.h"
#include "kernels/sketch.h"
#include "pager/budget.h"

uint32_t kvp_summary_bytes(enum kvp_summary summary, const struct kvp_layout *layout)
{
	if (summary == KVP_SUMMARY_NONE)
		return 0;
	return summary == KVP_SUMMARY_SKETCH ? kvp_sketch_bytes(layout) : kvp_bounds_bytes(layout);
}

uint32_t kvp_folio_bytes(enum kvp_summary summary, const struct kvp_layout *layout,
			 uint32_t nr_pages)
{
	return sizeof(struct kvp_folio) + nr_pages * kvp_summary_bytes(summary, layout) +
	       (summary == KVP_SUMMARY_SKETCH ? layout->key_dim * sizeof(uint16_t) : 0);
}

static uint64_t list_bytes(uint32_t nr_folios)
{
	return nr_folios * sizeof(void *);
}

uint64_t kvp_digest_share_bytes(const struct kvp_digest *parent)
{
	return kvp_metadata_cost(list_bytes(parent->nr_folios)) +
	       kvp_metadata_cost(parent->nr_pages);
}

/* Scales count with the first of the folios that share them. */
static uint64_t cost_of(const struct kvp_digest *digest, uint32_t index)
{
	const struct kvp_folio *folio = digest->folios[index];
	bool has_own_scales =
		folio->scales && (!index || folio->scales != digest->folios[index - 1]->scales);

	return kvp_metadata_cost(folio->len_bytes) +
	       (has_own_scales ? kvp_metadata_cost(folio->scales->len_bytes) : 0);
}

/* New pages are cold. */
static int set_pages(struct kvp_pager *pager, struct kvp_digest *digest, uint32_t nr_pages)
{
	int err = kvp_metadata_resize(pager, &digest->heat, digest->nr_pages, nr_pages);

	if (!err && nr_pages > digest->nr_pages)
		memset(digest->heat + digest->nr_pages, 0, nr_pages - digest->nr_pages);
	if (!err)
		digest->nr_pages = nr_pages;
	return err;
}

static int set_folios(struct kvp_pager *pager, struct kvp_digest *digest, uint32_t nr_folios)
{
	int err = kvp_metadata_resize(pager, &digest->folios, list_bytes(digest->nr_folios),
				      list_bytes(nr_folios));

	if (!err)
		digest->nr_folios = nr_folios;
	return err;
}

/* Both or neither. */
static int grow(struct kvp_pager *pager, struct kvp_digest *digest, uint32_t nr_pages,
		uint32_t nr_folios)
{
	uint32_t former_pages = digest->nr_pages;
	int err = set_pages(pager, digest, nr_pages);

	if (!err)
		err = set_folios(pager, digest, nr_folios);
	if (err)
		set_pages(pager, digest, former_pages);
	return err;
}

int kvp_digest_share(struct kvp_pager *pager, struct kvp_digest *digest,
		     const struct kvp_digest *parent)
{
	int err = grow(pager, digest, parent->nr_pages, parent->nr_folios);

	if (err)
		return err;
	for (uint32_t i = 0; i < parent->nr_folios; i++) {
		digest->folios[i] = parent->folios[i];
		digest->folios[i]->refs++;
	}
	if (parent->nr_pages)
		memcpy(digest->heat, parent->heat, parent->nr_pages);
	digest->nr_values = parent->nr_values;
	digest->folio_bytes = parent->folio_bytes;
	return 0;
}

static void folio_put(struct kvp_pager *pager, struct kvp_folio *folio)
{
	if (--folio->refs)
		return;
	kvp_scales_put(pager, folio->scales);
	kvp_metadata_free(pager, folio, folio->len_bytes);
}

void kvp_digest_cut(struct kvp_pager *pager, struct kvp_digest *digest, uint32_t first_page,
		    uint32_t end_page)
{
	uint32_t nr_kept = 0;

	if (!first_page && end_page && end_page >= digest->nr_pages)
		return;
	set_pages(pager, digest, kvp_min(digest->nr_pages, end_page));
	digest->folio_bytes = 0;
	for (uint32_t i = 0; i < digest->nr_folios; i++) {
		struct kvp_folio *folio = digest->folios[i];

		if (folio->first_page < digest->nr_pages &&
		    folio->first_page + folio->nr_pages > first_page) {
			digest->folios[nr_kept] = folio;
			digest->folio_bytes += cost_of(digest, nr_kept++);
		} else {
			folio_put(pager, folio);
		}
	}
	set_folios(pager, digest, nr_kept);
	if (!digest->nr_pages)
		digest->nr_values = 0;
}

int kvp_digest_add(struct kvp_pager *pager, struct kvp_digest *digest,
		   const struct kvp_folio *wanted, struct kvp_folio **out)
{
	uint32_t end_page = wanted->first_page + wanted->nr_pages, index = digest->nr_folios;
	bool replaces = index && digest->folios[index - 1]->first_page == wanted->first_page;
	struct kvp_demand demand = {
		.metadata_bytes = kvp_metadata_cost(wanted->len_bytes) +
				  kvp_metadata_cost(list_bytes(1)) +
				  kvp_metadata_cost(end_page - digest->nr_pages),
		.holds_scratch = true,
	};
	struct kvp_folio *folio;
	int err = kvp_budget_admit(pager, &demand);

	if (err)
		return err;
	index -= replaces;
	folio = kvp_metadata_alloc(pager, wanted->len_bytes);
	if (!folio)
		return -ENOMEM;
	if (grow(pager, digest, end_page, index + 1)) {
		kvp_metadata_free(pager, folio, wanted->len_bytes);
		return -ENOMEM;
	}
	*folio = *wanted;
	folio->refs = 1;
	kvp_scales_get(folio->scales);
	if (replaces) {
		digest->folio_bytes -= cost_of(digest, index);
		folio_put(pager, digest->folios[index]);
	}
	*out = digest->folios[index] = folio;
	digest->folio_bytes += cost_of(digest, index);
	return 0;
}
